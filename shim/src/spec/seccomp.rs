//! An OCI seccomp profile as a classic BPF program, with the meaning that runc gives it.
//!
//! The program finds the system call by binary search, and then tries its rules in order.

use std::collections::BTreeMap;

use oci_spec::runtime::{
    Arch, LinuxSeccomp, LinuxSeccompAction as Action, LinuxSeccompArg, LinuxSeccompFilterFlag as Flag,
    LinuxSeccompOperator as Operator,
};
use smolder_proto::Seccomp;

use crate::error::{Error, Result};

const MAX_INSTRUCTIONS: usize = 4096;
const X86_64: u32 = 0xc000_003e;
const X86: u32 = 0x4000_0003;
/// Calls of the x32 ABI have this bit in their number. The guest's kernel has that ABI off.
const X32: u32 = 0x4000_0000;
const NO_SUCH_CALL: u32 = libc::SECCOMP_RET_ERRNO | libc::ENOSYS.cast_unsigned();

/// On 32-bit x86 these calls are also reached through one other, by their position in the list.
const MULTIPLEXED: [(&str, &str); 2] = [
    (
        "socketcall",
        "- socket bind connect listen accept getsockname getpeername socketpair send recv sendto recvfrom \
         shutdown setsockopt getsockopt sendmsg recvmsg accept4 recvmmsg sendmmsg",
    ),
    (
        "ipc",
        "- semop semget semctl semtimedop - - - - - - msgsnd msgrcv msgget msgctl - - - - - - shmat shmdt shmget shmctl",
    ),
];

/// Opcode, how far to skip if true and if false, operand.
#[derive(Clone, Copy, PartialEq)]
struct Instruction(u16, u8, u8, u32);

const LOAD: u16 = 0x20;
const AND: u16 = 0x54;
const SKIP: u16 = 0x05;
const IF_EQUAL: u16 = 0x15;
const IF_GREATER: u16 = 0x25;
const IF_AT_LEAST: u16 = 0x35;
const RETURN: u16 = 0x06;

#[derive(Clone, Copy)]
struct Condition {
    index: u32,
    operator: Operator,
    mask: u64,
    value: u64,
}

#[derive(Clone)]
struct Rule {
    conditions: Vec<Condition>,
    action: u32,
}

fn action(action: Action, errno: Option<u32>) -> Result<u32> {
    let errno = errno.unwrap_or(libc::EPERM.cast_unsigned()) & 0xffff;
    Ok(match action {
        Action::ScmpActAllow => libc::SECCOMP_RET_ALLOW,
        Action::ScmpActLog => libc::SECCOMP_RET_LOG,
        Action::ScmpActErrno => libc::SECCOMP_RET_ERRNO | errno,
        Action::ScmpActTrace => libc::SECCOMP_RET_TRACE | errno,
        Action::ScmpActTrap => libc::SECCOMP_RET_TRAP,
        Action::ScmpActKill | Action::ScmpActKillThread => libc::SECCOMP_RET_KILL_THREAD,
        Action::ScmpActKillProcess => libc::SECCOMP_RET_KILL_PROCESS,
        Action::ScmpActNotify => {
            return Err(Error::Unsupported("SCMP_ACT_NOTIFY: its listener is outside the VM".into()));
        }
    })
}

fn condition(spec: &LinuxSeccompArg) -> Result<Condition> {
    let index = u32::try_from(spec.index()).ok().filter(|&index| index < 6);
    let index = index.ok_or_else(|| Error::invalid("a seccomp rule tests an argument beyond the sixth"))?;
    let (mask, value) = match spec.op() {
        Operator::ScmpCmpMaskedEq => (spec.value(), spec.value_two().unwrap_or(0) & spec.value()),
        _ => (u64::MAX, spec.value()),
    };
    Ok(Condition { index, operator: spec.op(), mask, value })
}

pub fn compile(profile: &LinuxSeccomp) -> Result<Seccomp> {
    let default = action(profile.default_action(), profile.default_errno_ret())?;
    let mut rules: BTreeMap<&str, Vec<Rule>> = BTreeMap::new();
    for entry in profile.syscalls().iter().flatten() {
        let action = action(entry.action(), entry.errno_ret())?;
        let conditions = entry.args().iter().flatten().map(condition).collect::<Result<Vec<_>>>()?;
        // Conditions must all hold, unless two are on one argument: then any may.
        let tested = conditions.iter().fold(0_u8, |tested, condition| tested | 1 << condition.index);
        let size = if tested.count_ones() as usize == conditions.len() { conditions.len() } else { 1 };
        let mut alternatives: Vec<_> = conditions.chunks(size.max(1)).map(<[_]>::to_vec).collect();
        alternatives.resize(alternatives.len().max(1), Vec::new());
        for name in entry.names() {
            let known = rules.entry(name).or_default();
            let new =
                alternatives.iter().filter(|_| action != default).take(MAX_INSTRUCTIONS + 1 - known.len());
            known.extend(
                new.map(|conditions| Rule { conditions: conditions.clone(), action }).collect::<Vec<_>>(),
            );
        }
    }

    let mut program = vec![Instruction(LOAD, 0, 0, 4)];
    let wide = |name: &str| name.parse().ok().map(|call: syscalls::x86_64::Sysno| call.id());
    program.extend(architecture(X86_64, &rules, wide, default));
    if profile.architectures().iter().flatten().any(|&arch| arch == Arch::ScmpArchX86) {
        add_multiplexed(&mut rules);
        let narrow = |name: &str| name.parse().ok().map(|call: syscalls::x86::Sysno| call.id());
        program.extend(architecture(X86, &rules, narrow, default));
    }
    program.push(Instruction(RETURN, 0, 0, libc::SECCOMP_RET_KILL_THREAD));
    if program.len() > MAX_INSTRUCTIONS {
        return Err(Error::invalid("the seccomp profile needs more than the kernel's 4096 instructions"));
    }

    let flags = profile.flags().iter().flatten().fold(0, |flags, flag| match flag {
        Flag::SeccompFilterFlagLog => flags | 2,
        Flag::SeccompFilterFlagSpecAllow => flags | 4,
        // The process has one thread, and no listener.
        Flag::SeccompFilterFlagTsync | Flag::SeccompFilterFlagWaitKillableRecv => flags,
    });
    let encode = |Instruction(code, yes, no, operand)| {
        [&code.to_le_bytes()[..], &[yes, no], &operand.to_le_bytes()].concat()
    };
    // Like runc, leave speculation as it is unless the profile has flags of its own.
    Ok(Seccomp {
        filter: program.into_iter().flat_map(encode).collect(),
        flags: profile.flags().as_ref().map_or(4, |_| flags),
    })
}

fn add_multiplexed(rules: &mut BTreeMap<&str, Vec<Rule>>) {
    for (multiplexer, calls) in MULTIPLEXED {
        for (value, call) in (0..).zip(calls.split(' ')) {
            let Some(action) = rules.get(call).and_then(|rules| rules.first()).map(|rule| rule.action) else {
                continue;
            };
            let conditions =
                vec![Condition { index: 0, operator: Operator::ScmpCmpMaskedEq, mask: 0xffff, value }];
            rules.entry(multiplexer).or_default().push(Rule { conditions, action });
        }
    }
}

/// Runs with the architecture loaded, and falls through if that is another.
fn architecture(
    arch: u32,
    rules: &BTreeMap<&str, Vec<Rule>>,
    number: impl Fn(&str) -> Option<i32>,
    default: u32,
) -> Vec<Instruction> {
    let only = |action| vec![Instruction(RETURN, 0, 0, action)];
    let calls = rules.iter().filter_map(|(name, rules)| Some((number(name)?.cast_unsigned(), rules)));
    let calls: BTreeMap<_, _> = calls.collect();

    // Each range of numbers begins at its key.
    let mut ranges = BTreeMap::from([(0, only(default)), (X32, only(NO_SUCH_CALL))]);
    for (&number, rules) in &calls {
        ranges.insert(number, decide(rules, arch == X86_64, default));
        ranges.insert(number + 1, only(default));
    }
    // A call newer than all that an allow-list knows looks absent, so that libc falls back to an older one.
    let permissive = matches!(
        default & 0xffff_0000,
        libc::SECCOMP_RET_ALLOW | libc::SECCOMP_RET_LOG | libc::SECCOMP_RET_TRACE
    );
    if let Some(newest) = calls.keys().last().filter(|_| !permissive) {
        ranges.insert(newest + 1, only(NO_SUCH_CALL));
    }
    let mut ranges: Vec<_> = ranges.into_iter().collect();
    ranges.dedup_by(|later, earlier| later.1 == earlier.1);

    let body = [vec![Instruction(LOAD, 0, 0, 0)], search(&ranges)].concat();
    [vec![Instruction(IF_EQUAL, 1, 0, arch), skip(&body)], body].concat()
}

fn skip(code: &[Instruction]) -> Instruction {
    Instruction(SKIP, 0, 0, code.len().try_into().unwrap_or(u32::MAX))
}

fn search(ranges: &[(u32, Vec<Instruction>)]) -> Vec<Instruction> {
    if let [(_, code)] = ranges {
        return code.clone();
    }
    let (low, high) = ranges.split_at(ranges.len() / 2);
    let low_code = search(low);
    [vec![Instruction(IF_AT_LEAST, 0, 1, high[0].0), skip(&low_code)], low_code, search(high)].concat()
}

/// One call's rules. As in libseccomp, one without conditions overrides all the others.
fn decide(rules: &[Rule], wide: bool, default: u32) -> Vec<Instruction> {
    if let Some(rule) = rules.iter().find(|rule| rule.conditions.is_empty()) {
        return vec![Instruction(RETURN, 0, 0, rule.action)];
    }
    let one = |rule: &Rule| {
        rule.conditions.iter().fold(vec![Instruction(RETURN, 0, 0, rule.action)], |rest, &condition| {
            [test(condition, wide, rest.len().try_into().expect("six short tests at most")), rest].concat()
        })
    };
    rules.iter().flat_map(one).chain([Instruction(RETURN, 0, 0, default)]).collect()
}

/// Falls through if the condition holds, and otherwise skips `rest` instructions more.
fn test(Condition { index, operator, mask, value }: Condition, wide: bool, rest: u8) -> Vec<Instruction> {
    use Operator::*;
    let (comparison, (yes, no)) = match operator {
        ScmpCmpEq | ScmpCmpMaskedEq => (IF_EQUAL, (0, rest)),
        ScmpCmpNe => (IF_EQUAL, (rest, 0)),
        ScmpCmpGt => (IF_GREATER, (0, rest)),
        ScmpCmpLe => (IF_GREATER, (rest, 0)),
        ScmpCmpGe => (IF_AT_LEAST, (0, rest)),
        ScmpCmpLt => (IF_AT_LEAST, (rest, 0)),
    };
    let half = |number: u64, which: u32| (number >> (32 * which) & 0xffff_ffff) as u32;
    let load = |which| {
        [Instruction(LOAD, 0, 0, 16 + 8 * index + 4 * which), Instruction(AND, 0, 0, half(mask, which))]
    };
    let mut code = Vec::new();
    if wide {
        code.extend(load(1));
        if comparison != IF_EQUAL {
            code.push(Instruction(IF_GREATER, yes + 4, 0, half(value, 1)));
        }
        code.push(Instruction(IF_EQUAL, 0, no + 3, half(value, 1)));
    }
    code.extend(load(0));
    code.push(Instruction(comparison, yes, no, half(value, 0)));
    code
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const ALLOW: u32 = libc::SECCOMP_RET_ALLOW;
    const DENY: u32 = libc::SECCOMP_RET_ERRNO | 1;

    fn filter(profile: serde_json::Value) -> Vec<u8> {
        compile(&serde_json::from_value(profile).unwrap()).unwrap().filter
    }

    /// What the kernel would decide.
    fn run(filter: &[u8], arch: u32, call: u32, args: [u64; 6]) -> u32 {
        let data = [
            [call, arch, 0, 0].map(u32::to_le_bytes).as_flattened(),
            args.map(u64::to_le_bytes).as_flattened(),
        ]
        .concat();
        let (mut next, mut value) = (0, 0);
        loop {
            let [code, _, yes, no, operand @ ..] = filter.as_chunks::<8>().0[next];
            let operand = u32::from_le_bytes(operand);
            let branch = |holds| usize::from(if holds { yes } else { no });
            next += 1;
            match code.into() {
                LOAD => value = u32::from_le_bytes(data.as_chunks().0[operand as usize / 4]),
                AND => value &= operand,
                SKIP => next += operand as usize,
                IF_EQUAL => next += branch(value == operand),
                IF_GREATER => next += branch(value > operand),
                IF_AT_LEAST => next += branch(value >= operand),
                RETURN => return operand,
                other => panic!("opcode {other}"),
            }
        }
    }

    #[test]
    fn every_comparison_agrees_with_arithmetic() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut number = move || (random.u64(..3) << 32) + [0, 1, 2, 0xffff_ffff][random.usize(..4)];
        type Holds = fn(&u64, &u64) -> bool;
        let operators: [(_, Holds); 6] = [
            ("EQ", u64::eq),
            ("NE", u64::ne),
            ("LT", u64::lt),
            ("LE", u64::le),
            ("GT", u64::gt),
            ("GE", u64::ge),
        ];
        for (name, holds) in operators.iter().cycle().take(3000) {
            let [bound, mask, wanted, first, second] = std::array::from_fn(|_| number());
            let args = json!([
                {"index": 1, "op": format!("SCMP_CMP_{name}"), "value": bound},
                {"index": 5, "op": "SCMP_CMP_MASKED_EQ", "value": mask, "valueTwo": wanted},
            ]);
            let rule = json!({"names": ["write"], "action": "SCMP_ACT_ALLOW", "args": args});
            let filter = filter(json!({"defaultAction": "SCMP_ACT_ERRNO", "syscalls": [rule]}));
            let expected = if holds(&first, &bound) && second & mask == wanted & mask { ALLOW } else { DENY };
            assert_eq!(
                run(&filter, X86_64, 1, [0, first, 0, 0, 0, second]),
                expected,
                "{first} {second} {args}"
            );
        }
    }

    #[test]
    fn an_allow_list_allows_exactly_its_calls_and_hides_newer_ones() {
        let mut random = fastrand::Rng::with_seed(3);
        let allowed: Vec<_> =
            syscalls::x86_64::Sysno::iter().filter(|call| call.id() < 440 && random.bool()).collect();
        let names: Vec<_> = allowed.iter().map(|call| call.name()).chain(["no_such_call"]).collect();
        let filter = filter(
            json!({"defaultAction": "SCMP_ACT_ERRNO", "syscalls": [{"names": names, "action": "SCMP_ACT_ALLOW"}]}),
        );
        for call in 0..500 {
            let expected = match allowed.iter().any(|allowed| allowed.id() == call) {
                true => ALLOW,
                false if call < allowed.last().unwrap().id() => DENY,
                false => NO_SUCH_CALL,
            };
            assert_eq!(run(&filter, X86_64, call.cast_unsigned(), [0; 6]), expected, "{call}");
        }
        assert_eq!(run(&filter, X86, 1, [0; 6]), libc::SECCOMP_RET_KILL_THREAD);
    }

    #[test]
    fn a_denied_call_cannot_be_made_through_another_abi() {
        let rule = json!({"names": ["connect"], "action": "SCMP_ACT_ERRNO"});
        let filter = filter(
            json!({"defaultAction": "SCMP_ACT_ALLOW", "architectures": ["SCMP_ARCH_X86"], "syscalls": [rule]}),
        );
        assert_eq!(run(&filter, X86_64, 42, [0; 6]), DENY);
        assert_eq!(run(&filter, X86_64, X32 | 42, [0; 6]), NO_SUCH_CALL);
        assert_eq!(run(&filter, X86, 362, [0; 6]), DENY);
        assert_eq!(run(&filter, X86, 102, [3 | 1 << 32, 0, 0, 0, 0, 0]), DENY);
        assert_eq!(run(&filter, X86, 102, [2, 0, 0, 0, 0, 0]), ALLOW);
    }
}
