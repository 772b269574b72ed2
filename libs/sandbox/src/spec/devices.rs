//! Compiles the spec's device rules to an eBPF program for the container's cgroup.
//!
//! Containers usually have `CAP_MKNOD`, so only this filter keeps them from the guest's own disks,
//! console and kernel log.

use oci_spec::runtime::{LinuxDeviceCgroup, LinuxDeviceType};
use smolder_bpf::asm::Register::{self, R0, R1, R2, R3, R4, R5};
use smolder_bpf::asm::{Assembler, Condition, Size};

use crate::error::{Error, Result};

// The kernel's `BPF_DEVCG_DEV_*` and `BPF_DEVCG_ACC_*`.
const TYPE_BLOCK: i32 = 1;
const TYPE_CHAR: i32 = 2;
const ACCESS_MKNOD: i32 = 1;
const ACCESS_READ: i32 = 2;
const ACCESS_WRITE: i32 = 4;
const ACCESS_ALL: i32 = ACCESS_MKNOD | ACCESS_READ | ACCESS_WRITE;

/// The major and minor numbers of the character devices that every runtime allows.
const DEFAULT_DEVICES: [(i32, Option<i32>); 9] = [
    (1, Some(3)),    // null
    (1, Some(5)),    // zero
    (1, Some(7)),    // full
    (1, Some(8)),    // random
    (1, Some(9)),    // urandom
    (5, Some(0)),    // tty
    (5, Some(2)),    // ptmx
    (136, None),     // every pseudo-terminal
    (10, Some(200)), // tun
];

// The registers that hold the request while the rules are tested.
const ACCESS: Register = R2;
const TYPE: Register = R3;
const MAJOR: Register = R4;
const MINOR: Register = R5;

/// One device rule. A type, major or minor of `None` matches any device.
struct Rule {
    allow: bool,
    device_type: Option<i32>,
    major: Option<i32>,
    minor: Option<i32>,
    access: i32,
}

impl Rule {
    fn parse(spec: &LinuxDeviceCgroup) -> Result<Self> {
        let invalid = || Error::Invalid(format!("bad device rule {spec:?}"));
        let device_type = match spec.typ() {
            None | Some(LinuxDeviceType::A) => None,
            Some(LinuxDeviceType::B) => Some(TYPE_BLOCK),
            Some(LinuxDeviceType::C) => Some(TYPE_CHAR),
            Some(_) => return Err(invalid()),
        };
        // A negative number is a wildcard.
        let parse_number = |number: Option<i64>| match number {
            Some(number @ 0..) => i32::try_from(number).map(Some).map_err(|_| invalid()),
            _ => Ok(None),
        };
        let mut access = 0;
        for letter in spec.access().as_deref().unwrap_or("rwm").chars() {
            access |= match letter {
                'm' => ACCESS_MKNOD,
                'r' => ACCESS_READ,
                'w' => ACCESS_WRITE,
                _ => return Err(invalid()),
            };
        }
        let major = parse_number(spec.major())?;
        let minor = parse_number(spec.minor())?;
        Ok(Self { allow: spec.allow(), device_type, major, minor, access })
    }

    fn matches_every_device(&self) -> bool {
        self.device_type.is_none() && self.major.is_none() && self.minor.is_none()
    }

    /// Appends code that exits with the rule's verdict if the rule matches, and otherwise falls through.
    fn assemble(&self, asm: &mut Assembler) {
        let next_rule = asm.new_label();
        for (register, expected) in [(MINOR, self.minor), (MAJOR, self.major), (TYPE, self.device_type)] {
            if let Some(expected) = expected {
                asm.jump32_if(register, Condition::NotEqual, expected, next_rule);
            }
        }
        if self.allow {
            // An allow rule matches only if it covers all of the requested access.
            asm.jump32_if(ACCESS, Condition::AnyBitSet, !self.access & ACCESS_ALL, next_rule);
        } else {
            // A deny rule matches if it covers any of the requested access.
            let matched = asm.new_label();
            asm.jump32_if(ACCESS, Condition::AnyBitSet, self.access, matched);
            asm.jump(next_rule);
            asm.bind(matched);
        }
        asm.mov32(R0, i32::from(self.allow));
        asm.exit();
        asm.bind(next_rule);
    }
}

/// Returns whether the last rule for all devices allows every access, as in a privileged container.
pub fn allows_all_devices(spec: &[LinuxDeviceCgroup]) -> bool {
    let mut rules = spec.iter().filter_map(|rule| Rule::parse(rule).ok());
    rules.rfind(Rule::matches_every_device).is_some_and(|rule| rule.allow && rule.access == ACCESS_ALL)
}

/// Compiles the device filter. The last rule that matches decides, and a request that matches no rule
/// is denied. Creating any node, and using the default devices, is always allowed.
pub fn filter(spec: &[LinuxDeviceCgroup]) -> Result<Vec<u8>> {
    let mut rules = spec.iter().map(Rule::parse).collect::<Result<Vec<_>>>()?;
    rules.push(Rule { allow: true, device_type: None, major: None, minor: None, access: ACCESS_MKNOD });
    for (major, minor) in DEFAULT_DEVICES {
        let device_type = Some(TYPE_CHAR);
        rules.push(Rule { allow: true, device_type, major: Some(major), minor, access: ACCESS_ALL });
    }

    let mut asm = Assembler::new();
    load_request(&mut asm);
    for rule in rules.iter().rev() {
        rule.assemble(&mut asm);
    }
    asm.mov32(R0, 0);
    asm.exit();
    Ok(asm.finish())
}

/// Appends code that unpacks the context, `struct bpf_cgroup_dev_ctx`, into registers. The context's three
/// words are `access << 16 | type`, the major number and the minor number.
fn load_request(asm: &mut Assembler) {
    asm.load(Size::U32, ACCESS, R1, 0);
    asm.rsh32(ACCESS, 16);
    asm.load(Size::U32, TYPE, R1, 0);
    asm.and32(TYPE, 0xffff);
    asm.load(Size::U32, MAJOR, R1, 4);
    asm.load(Size::U32, MINOR, R1, 8);
}
