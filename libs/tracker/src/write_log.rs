//! Records where large files are written, so that a save need not read all of such a file to find its changes.
//!
//! A tmpfs does not know which of its pages have changed. So eBPF programs run at the entry of its functions, and
//! mark what happens to the files that are watched. Whatever the programs cannot follow counts as a change to the
//! whole file.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;

use rustix::fs::{SeekFrom, seek};
use smolder_bpf::asm::Register::{self, Fp, R0, R1, R2, R3, R4, R6, R7};
use smolder_bpf::asm::{Assembler, Condition, Helper, Size};
use smolder_bpf::{Btf, Map, Program, ProgramType};

/// The unit in which writes are marked. One call of `shmem_write_end` covers at most one huge page.
const REGION_BYTES: i32 = 2 << 20;
const MAX_FILES: u32 = 4096;
const MAX_MARKS: u32 = 1 << 16;

// A mark is the offset of a region, or else one of these two.
/// The file may have changed anywhere.
const ANYWHERE: i32 = 1;
/// The file may have a shared mapping, through which it can change anywhere from now on.
const MAPPED: i32 = 2;

/// The value of a watched file for which a mark could not be stored.
const INCOMPLETE: i32 = 1;

/// What a program does when its function is entered for a watched file.
#[derive(Clone, Copy)]
enum Action {
    /// Marks the region at the offset that is in the function's next argument.
    MarkRegion,
    Mark(i32),
    /// Marks the file as [`MAPPED`] if it has a shared mapping that may write.
    MarkIfMapped,
}

/// A function of the tmpfs, the structure that one of its arguments points to, and the members that lead from
/// there to the inode.
type Hook = (&'static str, &'static [(&'static str, &'static str)], Action);

const FROM_FILE: &[(&str, &str)] = &[("file", "f_inode")];
const HOOKS: [Hook; 4] = [
    ("shmem_write_end", &[("address_space", "host")], Action::MarkRegion),
    ("shmem_setattr", &[("dentry", "d_inode")], Action::Mark(ANYWHERE)),
    ("shmem_fallocate", FROM_FILE, Action::Mark(ANYWHERE)),
    ("shmem_file_llseek", FROM_FILE, Action::MarkIfMapped),
];
/// A kernel has one of these two functions, depending on its release.
const MMAP_HOOKS: [Hook; 2] = [
    ("shmem_mmap", FROM_FILE, Action::Mark(MAPPED)),
    ("shmem_mmap_prepare", &[("vm_area_desc", "file"), ("file", "f_inode")], Action::Mark(MAPPED)),
];

/// The programs and their maps. The programs run until this is dropped.
pub struct WriteLog {
    /// The watched files, by their inode numbers. A file of another tmpfs with the same number only adds marks.
    files: Map<u64, u64>,
    /// Each key is an inode's number and a mark.
    marks: Map<[u64; 2], u64>,
    programs: Vec<(Program, OwnedFd)>,
    recursion_misses: u64,
    /// The marks that have been taken from the kernel, for each watched file.
    taken: HashMap<u64, HashSet<u64>>,
}

impl WriteLog {
    /// Attaches the programs. This fails if the kernel lacks BTF, or cannot trace these functions.
    pub fn start() -> io::Result<Self> {
        let btf = Btf::from_running_kernel().map_err(io::Error::other)?;
        let mut log = Self {
            files: Map::hash(MAX_FILES)?,
            marks: Map::hash(MAX_MARKS)?,
            programs: Vec::new(),
            recursion_misses: 0,
            taken: HashMap::new(),
        };
        HOOKS.into_iter().try_for_each(|hook| log.attach(&btf, hook))?;
        log.attach(&btf, MMAP_HOOKS[0]).or_else(|_| log.attach(&btf, MMAP_HOOKS[1]))?;
        Ok(log)
    }

    /// Returns the ranges in which `file` may have been written since the last call for it, or `None` if that
    /// may have been anywhere. The first call begins to watch the file.
    pub fn take(&mut self, inode: u64, file: &File) -> io::Result<Option<Vec<Range<u64>>>> {
        let is_complete = self.files.get(&inode) == Some(0);
        if !is_complete && self.files.insert(&inode, &0).is_err() {
            return Ok(None);
        }
        self.taken.entry(inode).or_default();
        // This runs the program that looks for a mapping.
        seek(file, SeekFrom::Start(0))?;
        self.collect_marks()?;

        let marks = self.taken.entry(inode).or_default();
        let taken = std::mem::take(marks);
        let has = |mark: i32| taken.contains(&mark.unsigned_abs().into());
        if has(MAPPED) {
            // The whole file is read next time too, because the mapping may be written to and unmapped before then.
            marks.insert(ANYWHERE.unsigned_abs().into());
        }
        if !is_complete || has(MAPPED) || has(ANYWHERE) {
            return Ok(None);
        }
        Ok(Some(
            taken.iter().map(|&offset| offset..offset + u64::from(REGION_BYTES.unsigned_abs())).collect(),
        ))
    }

    /// Stops watching a file, if it is watched.
    pub fn forget(&mut self, inode: u64) {
        if self.taken.remove(&inode).is_some() {
            let _ = self.files.remove(&inode);
        }
    }

    /// Moves the marks out of the kernel. A write that comes after its mark has been removed makes a new one.
    fn collect_marks(&mut self) -> io::Result<()> {
        let mut keys = Vec::new();
        while let Some(key) = self.marks.next_key(keys.last())? {
            keys.push(key);
        }
        for key @ [inode, mark] in keys {
            self.marks.remove(&key)?;
            self.taken.get_mut(&inode).map(|marks| marks.insert(mark));
        }
        let misses =
            self.programs.iter().map(|(program, _)| program.recursion_misses()).sum::<io::Result<_>>()?;
        if std::mem::replace(&mut self.recursion_misses, misses) != misses {
            for marks in self.taken.values_mut() {
                marks.insert(MAPPED.unsigned_abs().into());
            }
        }
        Ok(())
    }

    fn attach(&mut self, btf: &Btf, (name, members, action): Hook) -> io::Result<()> {
        let function = btf.function(name, members[0].0).map_err(io::Error::other)?;
        let &argument = function.pointer_args.first().ok_or(io::ErrorKind::Unsupported)?;
        let code = self.assemble(btf, argument, members, action)?;
        // The kernel lets a program read its structures only under a GPL-compatible license.
        let program = Program::load(ProgramType::Fentry { btf_id: function.btf_id }, &code, c"Dual MIT/GPL")?;
        let link = program.link(None)?;
        self.programs.push((program, link));
        Ok(())
    }

    fn assemble(
        &self,
        btf: &Btf,
        argument: i16,
        members: &[(&str, &str)],
        action: Action,
    ) -> io::Result<Vec<u8>> {
        // The stack holds the key of a mark.
        const KEY_INODE: i16 = -16;
        const KEY_MARK: i16 = -8;
        const INODE: Register = R6;
        const FILE_VALUE: Register = R7;
        let offset_of = |structure, member| {
            i16::try_from(btf.offset_of(structure, member).map_err(io::Error::other)?)
                .map_err(io::Error::other)
        };
        let point_at_key = |asm: &mut Assembler, register| {
            asm.mov(register, Fp);
            asm.add(register, i32::from(KEY_INODE));
        };
        let mut asm = Assembler::new();
        let done = asm.new_label();

        asm.load(Size::U64, INODE, R1, 8 * argument);
        for &(structure, member) in members {
            asm.load(Size::U64, INODE, INODE, offset_of(structure, member)?);
        }
        match action {
            Action::MarkRegion => {
                asm.load(Size::U64, R0, R1, 8 * (argument + 1));
                asm.and(R0, -REGION_BYTES);
            }
            Action::Mark(mark) => asm.mov(R0, mark),
            Action::MarkIfMapped => {
                asm.load(Size::U64, R0, INODE, offset_of("inode", "i_mapping")?);
                asm.load(Size::U32, R0, R0, offset_of("address_space", "i_mmap_writable")?);
                asm.jump_if(R0, Condition::Equal, 0, done);
                asm.mov(R0, MAPPED);
            }
        }
        asm.store(Size::U64, Fp, KEY_MARK, R0);
        asm.load(Size::U64, R0, INODE, offset_of("inode", "i_ino")?);
        asm.store(Size::U64, Fp, KEY_INODE, R0);

        asm.load_map(R1, &self.files);
        point_at_key(&mut asm, R2);
        asm.call(Helper::MapLookupElem);
        asm.jump_if(R0, Condition::Equal, 0, done);
        asm.mov(FILE_VALUE, R0);

        asm.load_map(R1, &self.marks);
        point_at_key(&mut asm, R2);
        asm.call(Helper::MapLookupElem);
        asm.jump_if(R0, Condition::NotEqual, 0, done);

        // A mark's value is never read, so the start of the key serves as one.
        asm.load_map(R1, &self.marks);
        point_at_key(&mut asm, R2);
        point_at_key(&mut asm, R3);
        asm.mov(R4, 0);
        asm.call(Helper::MapUpdateElem);
        asm.jump_if(R0, Condition::Equal, 0, done);
        asm.store(Size::U64, FILE_VALUE, 0, INCOMPLETE);

        asm.bind(done);
        asm.mov(R0, 0);
        asm.exit();
        Ok(asm.finish())
    }
}
