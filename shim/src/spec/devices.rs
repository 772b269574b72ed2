//! The spec's device rules as an eBPF program for the container's cgroup. Containers usually have
//! `CAP_MKNOD`, so only this keeps them from the guest's own disk, console and kernel log.

use oci_spec::runtime::{LinuxDeviceCgroup, LinuxDeviceType};

use crate::error::{Error, Result};

const BLOCK: i32 = 1;
const CHAR: i32 = 2;
const MKNOD: i32 = 1;
const READ: i32 = 2;
const WRITE: i32 = 4;

/// What every runtime allows: null, zero, full, random, urandom, tty, ptmx, the ptys and tun.
const ALWAYS: [(i32, Option<i32>); 9] = [
    (1, Some(3)),
    (1, Some(5)),
    (1, Some(7)),
    (1, Some(8)),
    (1, Some(9)),
    (5, Some(0)),
    (5, Some(2)),
    (136, None),
    (10, Some(200)),
];

struct Rule {
    allow: bool,
    /// The type, major and minor that it is for. `None` is any.
    device: [Option<i32>; 3],
    access: i32,
}

const LOAD: u8 = 0x61;
const AND: u8 = 0x54;
const SHIFT_RIGHT: u8 = 0x74;
const SET: u8 = 0xb4;
const SKIP_IF_NOT_EQUAL: u8 = 0x56;
const SKIP_IF_ANY_BIT: u8 = 0x46;
const SKIP: u8 = 0x05;
const EXIT: u8 = 0x95;
/// Registers that hold the request. The type's is followed by the major's and the minor's.
const ACCESS: u8 = 2;
const TYPE: u8 = 3;

fn rule(spec: &LinuxDeviceCgroup) -> Result<Rule> {
    let invalid = || Error::Invalid(format!("bad device rule {spec:?}"));
    let kind = match spec.typ() {
        None | Some(LinuxDeviceType::A) => None,
        Some(LinuxDeviceType::B) => Some(BLOCK),
        Some(LinuxDeviceType::C) => Some(CHAR),
        Some(_) => return Err(invalid()),
    };
    let number = |n: Option<i64>| n.filter(|&n| n >= 0).map(i32::try_from).transpose().map_err(|_| invalid());
    let access =
        spec.access().as_deref().unwrap_or("rwm").chars().try_fold(0, |access, letter| match letter {
            'm' => Ok(access | MKNOD),
            'r' => Ok(access | READ),
            'w' => Ok(access | WRITE),
            _ => Err(invalid()),
        });
    Ok(Rule {
        allow: spec.allow(),
        device: [kind, number(spec.major())?, number(spec.minor())?],
        access: access?,
    })
}

/// As for a privileged container.
pub fn allow_all(spec: &[LinuxDeviceCgroup]) -> bool {
    let for_all = spec.iter().filter_map(|spec| rule(spec).ok()).rfind(|rule| rule.device == [None; 3]);
    for_all.is_some_and(|rule| rule.allow && rule.access == MKNOD | READ | WRITE)
}

/// The last rule that matches decides, and what none matches is denied.
pub fn filter(spec: &[LinuxDeviceCgroup]) -> Result<Vec<u8>> {
    let mut rules = spec.iter().map(rule).collect::<Result<Vec<_>>>()?;
    rules.push(Rule { allow: true, device: [None; 3], access: MKNOD });
    let usual = |(major, minor)| Rule {
        allow: true,
        device: [Some(CHAR), Some(major), minor],
        access: MKNOD | READ | WRITE,
    };
    rules.extend(ALWAYS.map(usual));

    let mut program = vec![
        (LOAD, ACCESS, 1, 0, 0),
        (SHIFT_RIGHT, ACCESS, 0, 0, 16),
        (LOAD, TYPE, 1, 0, 0),
        (AND, TYPE, 0, 0, 0xffff),
        (LOAD, TYPE + 1, 1, 4, 0),
        (LOAD, TYPE + 2, 1, 8, 0),
    ];
    for Rule { allow, device, access } in rules.into_iter().rev() {
        // Written back to front, since every test skips the rest of its rule.
        let mut block = vec![(EXIT, 0, 0, 0, 0), (SET, 0, 0, 0, allow.into())];
        if allow {
            block.push((SKIP_IF_ANY_BIT, ACCESS, 0, 2, !access & (MKNOD | READ | WRITE)));
        } else {
            block.extend([(SKIP, 0, 0, 2, 0), (SKIP_IF_ANY_BIT, ACCESS, 0, 1, access)]);
        }
        for (register, wanted) in (TYPE..).zip(device) {
            let rest = i16::try_from(block.len()).expect("at most seven");
            block.extend(wanted.map(|wanted| (SKIP_IF_NOT_EQUAL, register, 0, rest, wanted)));
        }
        program.extend(block.into_iter().rev());
    }
    program.extend([(SET, 0, 0, 0, 0), (EXIT, 0, 0, 0, 0)]);

    Ok(smolder_bpf::encode(program))
}
