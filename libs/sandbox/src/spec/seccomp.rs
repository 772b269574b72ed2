//! Compiles an OCI seccomp profile into a classic BPF program, with the meaning that runc gives the profile.
//!
//! The program finds the system call by binary search, and then tries that call's rules in order.

use std::collections::BTreeMap;

use oci_spec::runtime::{
    Arch, LinuxSeccomp, LinuxSeccompAction as Action, LinuxSeccompArg, LinuxSeccompFilterFlag as Flag,
    LinuxSeccompOperator as Operator, LinuxSyscall,
};
use smolder_proto::Seccomp;

use crate::error::{Error, Result};

/// The kernel's limit on the length of a program.
const MAX_INSTRUCTIONS: usize = 4096;
const MAX_ARGUMENTS: u32 = 6;
const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;
const AUDIT_ARCH_I386: u32 = 0x4000_0003;
/// System calls of the x32 ABI have this bit in their number. The guest's kernel has that ABI turned off.
const X32_SYSCALL_BIT: u32 = 0x4000_0000;
const RETURN_ENOSYS: u32 = libc::SECCOMP_RET_ERRNO | libc::ENOSYS.cast_unsigned();
const FILTER_FLAG_LOG: u32 = 2;
const FILTER_FLAG_SPEC_ALLOW: u32 = 4;

// Offsets in `seccomp_data`, which is the program's input.
const NUMBER_OFFSET: u32 = 0;
const ARCH_OFFSET: u32 = 4;
const ARGUMENTS_OFFSET: u32 = 16;

// Opcodes of classic BPF. Each works on the accumulator and a constant operand.
const LOAD: u16 = 0x20;
const AND: u16 = 0x54;
const JUMP: u16 = 0x05;
const IF_EQUAL: u16 = 0x15;
const IF_GREATER: u16 = 0x25;
const IF_AT_LEAST: u16 = 0x35;
const RETURN: u16 = 0x06;

/// The multiplexing system calls of 32-bit x86, each with the calls that it can make. The multiplexer's first
/// argument is a call's position in the list, in which `-` marks an unused position.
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

/// One instruction of classic BPF, as in the kernel's `sock_filter`.
#[derive(Clone, Copy, PartialEq)]
struct Instruction {
    opcode: u16,
    skip_if_true: u8,
    skip_if_false: u8,
    operand: u32,
}

impl Instruction {
    fn statement(opcode: u16, operand: u32) -> Self {
        Self::branch(opcode, operand, 0, 0)
    }

    fn branch(opcode: u16, operand: u32, skip_if_true: u8, skip_if_false: u8) -> Self {
        Self { opcode, skip_if_true, skip_if_false, operand }
    }

    /// Returns an unconditional jump over `code`, which may be longer than a branch can skip.
    fn jump_over(code: &[Self]) -> Self {
        Self::statement(JUMP, code.len().try_into().unwrap_or(u32::MAX))
    }

    fn encode(self) -> Vec<u8> {
        let skips = [self.skip_if_true, self.skip_if_false];
        [&self.opcode.to_le_bytes()[..], &skips, &self.operand.to_le_bytes()].concat()
    }
}

/// A comparison of one masked argument of a system call with a value.
#[derive(Clone, Copy)]
struct Condition {
    argument: u32,
    operator: Operator,
    mask: u64,
    value: u64,
}

/// The action for a system call whose arguments meet all of the conditions.
struct Rule {
    conditions: Vec<Condition>,
    action: u32,
}

/// The rules of each system call, by the call's name.
type Rules<'a> = BTreeMap<&'a str, Vec<Rule>>;

/// Compiles `profile` into the filter and the flags that `seccomp(2)` takes.
pub fn compile(profile: &LinuxSeccomp) -> Result<Seccomp> {
    let default = return_value(profile.default_action(), profile.default_errno_ret())?;
    let mut rules = collect_rules(profile, default)?;

    let mut program = vec![Instruction::statement(LOAD, ARCH_OFFSET)];
    let x86_64_number = |name: &str| name.parse().ok().map(|call: syscalls::x86_64::Sysno| call.id());
    program.extend(compile_architecture(AUDIT_ARCH_X86_64, &rules, x86_64_number, default));
    if profile.architectures().iter().flatten().any(|&arch| arch == Arch::ScmpArchX86) {
        add_multiplexer_rules(&mut rules);
        let x86_number = |name: &str| name.parse().ok().map(|call: syscalls::x86::Sysno| call.id());
        program.extend(compile_architecture(AUDIT_ARCH_I386, &rules, x86_number, default));
    }
    // A call of any other architecture kills the thread.
    program.push(Instruction::statement(RETURN, libc::SECCOMP_RET_KILL_THREAD));
    if program.len() > MAX_INSTRUCTIONS {
        return Err(Error::invalid("the seccomp profile needs more than the kernel's 4096 instructions"));
    }
    Ok(Seccomp {
        filter: program.into_iter().flat_map(Instruction::encode).collect(),
        flags: filter_flags(profile),
    })
}

fn filter_flags(profile: &LinuxSeccomp) -> u32 {
    // As under runc, a profile without flags leaves the mitigation of speculative store bypass as it is.
    let Some(flags) = profile.flags() else { return FILTER_FLAG_SPEC_ALLOW };
    flags.iter().fold(0, |bits, flag| match flag {
        Flag::SeccompFilterFlagLog => bits | FILTER_FLAG_LOG,
        Flag::SeccompFilterFlagSpecAllow => bits | FILTER_FLAG_SPEC_ALLOW,
        // These have no effect, because the process has one thread and no listener when it loads the filter.
        Flag::SeccompFilterFlagTsync | Flag::SeccompFilterFlagWaitKillableRecv => bits,
    })
}

/// Returns the value that a filter returns for `action`.
fn return_value(action: Action, errno: Option<u32>) -> Result<u32> {
    let errno = errno.unwrap_or(libc::EPERM.cast_unsigned()) & libc::SECCOMP_RET_DATA;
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

/// Groups the profile's rules by system call, without the rules whose action is the `default`.
fn collect_rules(profile: &LinuxSeccomp, default: u32) -> Result<Rules<'_>> {
    let mut rules = Rules::new();
    for entry in profile.syscalls().iter().flatten() {
        let action = return_value(entry.action(), entry.errno_ret())?;
        let alternatives = alternatives(entry)?;
        for name in entry.names() {
            // A call gets an entry even without a rule, because the profile shows that it knows the call.
            let call_rules = rules.entry(name).or_default();
            if action != default {
                // More rules than this cannot fit in a program, so a huge profile need not be expanded in memory.
                let room = MAX_INSTRUCTIONS + 1 - call_rules.len();
                let rule = |conditions: &Vec<Condition>| Rule { conditions: conditions.clone(), action };
                call_rules.extend(alternatives.iter().take(room).map(rule));
            }
        }
    }
    Ok(rules)
}

/// Returns the sets of conditions under which an entry of the profile applies.
///
/// All of the entry's conditions must hold, unless two of them test one argument. Then any one condition suffices.
fn alternatives(entry: &LinuxSyscall) -> Result<Vec<Vec<Condition>>> {
    let conditions = entry.args().iter().flatten().map(condition).collect::<Result<Vec<_>>>()?;
    let tested_arguments = conditions.iter().fold(0_u8, |bits, condition| bits | 1 << condition.argument);
    if tested_arguments.count_ones() as usize == conditions.len() {
        return Ok(vec![conditions]);
    }
    Ok(conditions.into_iter().map(|condition| vec![condition]).collect())
}

fn condition(spec: &LinuxSeccompArg) -> Result<Condition> {
    let argument = u32::try_from(spec.index())
        .ok()
        .filter(|&index| index < MAX_ARGUMENTS)
        .ok_or_else(|| Error::invalid("a seccomp rule tests an argument beyond the sixth"))?;
    let (mask, value) = match spec.op() {
        Operator::ScmpCmpMaskedEq => (spec.value(), spec.value_two().unwrap_or(0) & spec.value()),
        _ => (u64::MAX, spec.value()),
    };
    Ok(Condition { argument, operator: spec.op(), mask, value })
}

/// Applies the action of each multiplexed call's first rule to the same call made through its multiplexer.
fn add_multiplexer_rules(rules: &mut Rules) {
    for (multiplexer, calls) in MULTIPLEXED {
        for (value, call) in (0..).zip(calls.split(' ')) {
            let Some(&Rule { action, .. }) = rules.get(call).and_then(|rules| rules.first()) else {
                continue;
            };
            let selects_call =
                Condition { argument: 0, operator: Operator::ScmpCmpMaskedEq, mask: 0xffff, value };
            rules.entry(multiplexer).or_default().push(Rule { conditions: vec![selects_call], action });
        }
    }
}

/// Returns the code for the calls of the architecture `arch`. The code expects a call's architecture in the
/// accumulator, and falls through if that is not `arch`.
fn compile_architecture(
    arch: u32,
    rules: &Rules,
    number_of: impl Fn(&str) -> Option<i32>,
    default: u32,
) -> Vec<Instruction> {
    let always = |action| vec![Instruction::statement(RETURN, action)];
    let calls: BTreeMap<_, _> =
        rules.iter().filter_map(|(name, rules)| Some((number_of(name)?.cast_unsigned(), rules))).collect();

    // Each entry has the code for the range of call numbers from its key up to the next key.
    let mut ranges = BTreeMap::from([(0, always(default)), (X32_SYSCALL_BIT, always(RETURN_ENOSYS))]);
    for (&number, rules) in &calls {
        ranges.insert(number, compile_call(rules, arch == AUDIT_ARCH_X86_64, default));
        ranges.insert(number + 1, always(default));
    }
    // A call that is newer than all calls in an allow-list fails with ENOSYS, so that libc falls back to an older one.
    let is_allow_list = !matches!(
        default & libc::SECCOMP_RET_ACTION_FULL,
        libc::SECCOMP_RET_ALLOW | libc::SECCOMP_RET_LOG | libc::SECCOMP_RET_TRACE
    );
    if is_allow_list && let Some(newest) = calls.keys().last() {
        ranges.insert(newest + 1, always(RETURN_ENOSYS));
    }
    let mut ranges: Vec<_> = ranges.into_iter().collect();
    ranges.dedup_by(|(_, later), (_, earlier)| later == earlier);

    let body = [vec![Instruction::statement(LOAD, NUMBER_OFFSET)], binary_search(&ranges)].concat();
    [vec![Instruction::branch(IF_EQUAL, arch, 1, 0), Instruction::jump_over(&body)], body].concat()
}

/// Returns code that finds the range which contains the call number in the accumulator, and runs that range's code.
fn binary_search(ranges: &[(u32, Vec<Instruction>)]) -> Vec<Instruction> {
    if let [(_, code)] = ranges {
        return code.clone();
    }
    let (low, high) = ranges.split_at(ranges.len() / 2);
    let (first_high_number, _) = high[0];
    let low_code = binary_search(low);
    let choice =
        vec![Instruction::branch(IF_AT_LEAST, first_high_number, 0, 1), Instruction::jump_over(&low_code)];
    [choice, low_code, binary_search(high)].concat()
}

/// Returns the code for one system call. As in libseccomp, a rule without conditions overrides all other rules.
fn compile_call(rules: &[Rule], is_64_bit: bool, default: u32) -> Vec<Instruction> {
    if let Some(rule) = rules.iter().find(|rule| rule.conditions.is_empty()) {
        return vec![Instruction::statement(RETURN, rule.action)];
    }
    let mut code: Vec<_> = rules.iter().flat_map(|rule| compile_rule(rule, is_64_bit)).collect();
    code.push(Instruction::statement(RETURN, default));
    code
}

/// Returns code that returns the rule's action if its conditions hold, and otherwise falls through.
fn compile_rule(rule: &Rule, is_64_bit: bool) -> Vec<Instruction> {
    // The code is built from its end, because each condition must know how much code follows it.
    let mut code = vec![Instruction::statement(RETURN, rule.action)];
    for &condition in &rule.conditions {
        let following = code.len().try_into().expect("a rule has at most six short conditions");
        code = [compile_condition(condition, is_64_bit, following), code].concat();
    }
    code
}

/// Returns code that falls through if the condition holds, and otherwise also skips the `following` instructions.
fn compile_condition(condition: Condition, is_64_bit: bool, following: u8) -> Vec<Instruction> {
    use Operator::*;
    const LOW: u32 = 0;
    const HIGH: u32 = 1;
    let Condition { argument, operator, mask, value } = condition;
    let (comparison, if_true, if_false) = match operator {
        ScmpCmpEq | ScmpCmpMaskedEq => (IF_EQUAL, 0, following),
        ScmpCmpNe => (IF_EQUAL, following, 0),
        ScmpCmpGt => (IF_GREATER, 0, following),
        ScmpCmpLe => (IF_GREATER, following, 0),
        ScmpCmpGe => (IF_AT_LEAST, 0, following),
        ScmpCmpLt => (IF_AT_LEAST, following, 0),
    };
    let word_of = |number: u64, word: u32| (number >> (32 * word) & 0xffff_ffff) as u32;
    let load_masked = |word| {
        let offset = ARGUMENTS_OFFSET + 8 * argument + 4 * word;
        [Instruction::statement(LOAD, offset), Instruction::statement(AND, word_of(mask, word))]
    };
    let mut code = Vec::new();
    if is_64_bit {
        // Unequal high words decide the comparison, and skip the three instructions for the low words.
        code.extend(load_masked(HIGH));
        if comparison != IF_EQUAL {
            code.push(Instruction::branch(IF_GREATER, word_of(value, HIGH), if_true + 4, 0));
        }
        code.push(Instruction::branch(IF_EQUAL, word_of(value, HIGH), 0, if_false + 3));
    }
    code.extend(load_masked(LOW));
    code.push(Instruction::branch(comparison, word_of(value, LOW), if_true, if_false));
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

    /// Interprets `filter` for one system call, and returns the action that the kernel would take.
    fn run(filter: &[u8], arch: u32, call: u32, args: [u64; 6]) -> u32 {
        let data = [
            [call, arch, 0, 0].map(u32::to_le_bytes).as_flattened(),
            args.map(u64::to_le_bytes).as_flattened(),
        ]
        .concat();
        let mut next = 0;
        let mut value = 0;
        loop {
            let [code, _, yes, no, operand @ ..] = filter.as_chunks::<8>().0[next];
            let operand = u32::from_le_bytes(operand);
            let branch = |holds| usize::from(if holds { yes } else { no });
            next += 1;
            match code.into() {
                LOAD => value = u32::from_le_bytes(data.as_chunks().0[operand as usize / 4]),
                AND => value &= operand,
                JUMP => next += operand as usize,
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
                run(&filter, AUDIT_ARCH_X86_64, 1, [0, first, 0, 0, 0, second]),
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
                false => RETURN_ENOSYS,
            };
            assert_eq!(run(&filter, AUDIT_ARCH_X86_64, call.cast_unsigned(), [0; 6]), expected, "{call}");
        }
        assert_eq!(run(&filter, AUDIT_ARCH_I386, 1, [0; 6]), libc::SECCOMP_RET_KILL_THREAD);
    }

    #[test]
    fn a_denied_call_cannot_be_made_through_another_abi() {
        let rule = json!({"names": ["connect"], "action": "SCMP_ACT_ERRNO"});
        let filter = filter(
            json!({"defaultAction": "SCMP_ACT_ALLOW", "architectures": ["SCMP_ARCH_X86"], "syscalls": [rule]}),
        );
        assert_eq!(run(&filter, AUDIT_ARCH_X86_64, 42, [0; 6]), DENY);
        assert_eq!(run(&filter, AUDIT_ARCH_X86_64, X32_SYSCALL_BIT | 42, [0; 6]), RETURN_ENOSYS);
        assert_eq!(run(&filter, AUDIT_ARCH_I386, 362, [0; 6]), DENY);
        assert_eq!(run(&filter, AUDIT_ARCH_I386, 102, [3 | 1 << 32, 0, 0, 0, 0, 0]), DENY);
        assert_eq!(run(&filter, AUDIT_ARCH_I386, 102, [2, 0, 0, 0, 0, 0]), ALLOW);
    }
}
