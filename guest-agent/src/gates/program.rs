//! The eBPF that the kernel runs before each use of a file: it goes from that file up through its directories
//! until a gate decides. It sees files as their filesystem names them, so no link, mount or working directory matters.

use std::io;
use std::os::fd::OwnedFd;

use smolder_bpf::{Hook, Instruction, Map, Program, Types, encode};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// What an entry of the table refuses. `WRITE` is the kernel's own bit, for a file's mode and for an access.
pub const WRITE: i32 = 2;
pub const READ: i32 = 4;
/// To rename or remove the entry itself.
pub const MOVE: i32 = 8;
/// Nothing further up is asked.
pub const DECIDES: i32 = 1;

/// The kernel's name for each hook, the log's, and what it needs to be allowed.
pub const HOOKS: [(&str, &str, i32); 16] = [
    ("file_open", "open", READ),
    ("file_permission", "use", READ),
    ("inode_readlink", "readlink", READ),
    ("inode_create", "create", WRITE),
    ("inode_mknod", "create", WRITE),
    ("inode_mkdir", "mkdir", WRITE),
    ("inode_symlink", "symlink", WRITE),
    ("inode_link", "link", WRITE),
    ("inode_unlink", "remove", WRITE),
    ("inode_rmdir", "remove", WRITE | MOVE),
    ("inode_rename", "rename", WRITE | MOVE),
    ("inode_setattr", "change", WRITE),
    ("inode_setxattr", "change", WRITE),
    ("inode_removexattr", "change", WRITE),
    ("inode_set_acl", "change", WRITE),
    ("inode_remove_acl", "change", WRITE),
];

/// A name in a directory. A filesystem's root has only its device.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, IntoBytes, Immutable)]
#[repr(C)]
pub struct Key {
    pub device: u64,
    pub directory: u64,
    pub name: [u8; 256],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Verdict {
    pub refuses: i32,
    pub entry: u32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Refused {
    pub nanos: u64,
    pub entry: u32,
    pub hook: u32,
    pub program: [u8; 16],
    pub name: [u8; 96],
}

pub struct Tables {
    pub verdicts: Map<Key, Verdict>,
    pub refused: Map<(), Refused>,
}

/// Places on the stack.
const KEY: i16 = -272;
const REFUSED: i16 = KEY - 128;
const WORD: i16 = REFUSED - 8;
const FILE: i16 = WORD - 8;
/// Registers that last across calls.
const ARGUMENTS: u8 = 6;
const ENTRY: u8 = 7;
const PARENT: u8 = 8;
const WANTED: u8 = 9;
const STACK: u8 = 10;

const SET: u8 = 0xb7;
const COPY: u8 = 0xbf;
const ADD: u8 = 0x07;
const OR: u8 = 0x47;
const AND: u8 = 0x57;
const LOAD: u8 = 0x79;
const LOAD_HALF: u8 = 0x61;
const STORE: u8 = 0x7b;
const STORE_HALF: u8 = 0x63;
const CLEAR: u8 = 0x7a;
const GO: u8 = 0x05;
const IF_ZERO: u8 = 0x15;
const IF_SAME: u8 = 0x1d;
const IF_NOT_SAME: u8 = 0x5d;
const IF_ANY_BIT: u8 = 0x45;
const IF_ANY_BIT_OF: u8 = 0x4d;
/// The kernel takes this jump when a loop has gone round some millions of times.
const IF_OUT_OF_TIME: u8 = 0xe5;

const LOOK_UP: i32 = 1;
const NAME_THE_PROGRAM: i32 = 16;
const PUSH: i32 = 87;
const READ_BYTES: i32 = 113;
const READ_TEXT: i32 = 115;
const ANCESTOR_CGROUP: i32 = 123;
const TIME: i32 = 208;

/// Where the kernel's structures have these.
struct Offsets {
    parent: i32,
    name: i32,
    inode: i32,
    filesystem: i32,
    number: i32,
    device: i32,
    mode: i32,
    entry: i32,
}

#[derive(Default)]
struct Code(Vec<Instruction>);

impl Code {
    fn add(&mut self, instructions: impl IntoIterator<Item = Instruction>) {
        self.0.extend(instructions);
    }

    fn call(&mut self, helper: i32) {
        self.add([(0x85, 0, 0, 0, helper)]);
    }

    fn point(&mut self, register: u8, place: i16) {
        self.add([(COPY, register, STACK, 0, 0), (ADD, register, 0, 0, place.into())]);
    }

    fn clear(&mut self, places: std::ops::Range<i16>) {
        self.add(places.step_by(8).map(|place| (CLEAR, STACK, 0, place, 0)));
    }

    /// From the address in `from` to the stack. What cannot be read is zeros.
    fn fetch(&mut self, helper: i32, (from, offset): (u8, i32), place: i16, length: i32) {
        self.add([(COPY, 3, from, 0, 0), (ADD, 3, 0, 0, offset), (SET, 2, 0, 0, length)]);
        self.point(1, place);
        self.call(helper);
    }

    fn read(&mut self, to: u8, from: (u8, i32)) {
        self.fetch(READ_BYTES, from, WORD, 8);
        self.add([(LOAD, to, STACK, WORD, 0)]);
    }

    /// Returns the jump, for [`Self::land`].
    fn jump(&mut self, code: u8, first: u8, second: u8, number: i32) -> usize {
        self.add([(code, first, second, 0, number)]);
        self.0.len() - 1
    }

    fn aim(&mut self, jump: usize, target: usize) {
        self.0[jump].3 =
            (target.cast_signed() - jump.cast_signed() - 1).try_into().expect("a program is short");
    }

    fn land(&mut self, jumps: impl IntoIterator<Item = usize>) {
        jumps.into_iter().for_each(|jump| self.aim(jump, self.0.len()));
    }

    fn exit(&mut self, result: i32) {
        self.add([(SET, 0, 0, 0, result), (0x95, 0, 0, 0, 0)]);
    }

    /// Goes on if `ENTRY` allows `WANTED`. Returns the jump for a refusal, which has its verdict in
    /// register 0, and the one for a walk without end.
    fn walk(&mut self, at: &Offsets, tables: &Tables) -> [usize; 2] {
        self.add([(STORE, STACK, ENTRY, FILE, 0)]);
        let endless = self.jump(IF_OUT_OF_TIME, 0, 0, 0);
        self.clear(KEY..0);
        self.read(0, (ENTRY, at.filesystem));
        self.fetch(READ_BYTES, (0, at.device), KEY, 4);
        self.read(PARENT, (ENTRY, at.parent));
        let is_root = self.jump(IF_SAME, ENTRY, PARENT, 0);
        self.read(0, (PARENT, at.inode));
        self.fetch(READ_BYTES, (0, at.number), KEY + 8, 8);
        self.read(0, (ENTRY, at.name));
        self.fetch(READ_TEXT, (0, 0), KEY + 16, 256);
        self.land([is_root]);
        self.add(tables.verdicts.load_into(1));
        self.point(2, KEY);
        self.call(LOOK_UP);
        let no_verdict = self.jump(IF_ZERO, 0, 0, 0);
        self.add([(LOAD_HALF, 1, 0, 0, 0)]);
        let refused = self.jump(IF_ANY_BIT_OF, 1, WANTED, 0);
        let allowed = self.jump(IF_ANY_BIT, 1, 0, DECIDES);
        self.land([no_verdict]);
        let at_the_top = self.jump(IF_SAME, ENTRY, PARENT, 0);
        self.add([(COPY, ENTRY, PARENT, 0, 0), (AND, WANTED, 0, 0, !MOVE)]);
        let again = self.jump(GO, 0, 0, 0);
        self.aim(again, endless);
        self.land([allowed, at_the_top]);
        [refused, endless]
    }

    /// Puts the verdict in register 0 in the queue, in place of the oldest.
    fn log(&mut self, hook: i32, at: &Offsets, tables: &Tables) {
        self.clear(REFUSED..KEY);
        self.add([(LOAD_HALF, 1, 0, 4, 0), (STORE_HALF, STACK, 1, REFUSED + 8, 0)]);
        self.add([(SET, 1, 0, 0, hook), (STORE_HALF, STACK, 1, REFUSED + 12, 0)]);
        self.call(TIME);
        self.add([(STORE, STACK, 0, REFUSED, 0), (SET, 2, 0, 0, 16)]);
        self.point(1, REFUSED + 16);
        self.call(NAME_THE_PROGRAM);
        self.add([(LOAD, 0, STACK, FILE, 0)]);
        self.read(0, (0, at.name));
        self.fetch(READ_TEXT, (0, 0), REFUSED + 32, 96);
        self.add(tables.refused.load_into(1));
        self.point(2, REFUSED);
        self.add([(SET, 3, 0, 0, 2)]);
        self.call(PUSH);
    }
}

/// The hooks hold for the processes under `cgroup`, and for as long as the result is open.
pub fn attach(cgroup: u64, tables: &Tables) -> io::Result<Vec<OwnedFd>> {
    let types = Types::from_running_kernel()?;
    let at = Offsets {
        parent: types.offset("dentry", "d_parent")?,
        name: types.offset("dentry", "d_name")? + types.offset("qstr", "name")?,
        inode: types.offset("dentry", "d_inode")?,
        filesystem: types.offset("dentry", "d_sb")?,
        number: types.offset("inode", "i_ino")?,
        device: types.offset("super_block", "s_dev")?,
        mode: types.offset("file", "f_mode")?,
        entry: types.offset("file", "f_path")? + types.offset("path", "dentry")?,
    };
    let [low, high]: [i32; 2] = zerocopy::transmute!(cgroup);
    let attach = |(number, (name, _, wanted)): (i32, (&str, &str, i32))| {
        let structure = if name.starts_with("file") { "file" } else { "dentry" };
        let (function, places) = types.function(&format!("bpf_lsm_{name}"), structure)?;
        let (mut code, mut refusals) = (Code::default(), Vec::new());
        code.add([(COPY, ARGUMENTS, 1, 0, 0), (SET, 1, 0, 0, 2)]);
        code.call(ANCESTOR_CGROUP);
        code.add([(0x18, 1, 0, 0, low), (0, 0, 0, 0, high)]);
        let is_another = code.jump(IF_NOT_SAME, 0, 1, 0);
        for place in places {
            code.add([(LOAD, ENTRY, ARGUMENTS, 8 * place, 0)]);
            match name {
                "file_open" => code.read(WANTED, (ENTRY, at.mode)),
                "file_permission" => code.add([(LOAD, WANTED, ARGUMENTS, 8 * place + 8, 0)]),
                _ => code.add([(SET, WANTED, 0, 0, 0)]),
            }
            code.add([(AND, WANTED, 0, 0, WRITE), (OR, WANTED, 0, 0, wanted)]);
            if structure == "file" {
                code.read(ENTRY, (ENTRY, at.entry));
            }
            refusals.push(code.walk(&at, tables));
        }
        code.land([is_another]);
        code.exit(0);
        code.land(refusals.iter().map(|[refused, _]| *refused));
        code.log(number, &at, tables);
        code.land(refusals.iter().map(|[_, endless]| *endless));
        code.exit(-libc::EACCES);
        // The kernel takes a security hook only under a licence that goes with its own.
        Program::load(Hook::SECURITY, function, &encode(code.0), c"Dual MIT/GPL")?.link(None)
    };
    (0..).zip(HOOKS).map(attach).collect()
}
