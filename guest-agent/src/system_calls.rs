//! Reads from `/proc` which system call each thread of a process is in.

use std::fs;

use nix::unistd::Pid;

/// What a thread is doing.
#[derive(Debug, PartialEq)]
pub enum ThreadState {
    Running,
    InCall(Call),
    /// The thread is stopped outside a system call, or runs a 32-bit program, whose calls have other numbers.
    Other,
}

/// A system call that a thread waits in, or that the freezer has interrupted.
#[derive(Debug, PartialEq)]
pub struct Call {
    pub number: i64,
    pub arguments: [u64; 6],
}

impl ThreadState {
    /// Parses a thread's `syscall` file, which has the call's number, its arguments, the stack pointer and the program
    /// counter.
    pub fn parse(text: &str) -> Self {
        let mut words = text.split_whitespace();
        let Some(Ok(number)) = words.next().map(str::parse) else {
            return if text.starts_with("running") { Self::Running } else { Self::Other };
        };
        let registers: Vec<_> =
            words.filter_map(|word| u64::from_str_radix(word.trim_start_matches("0x"), 16).ok()).collect();
        match registers.split_first_chunk() {
            Some((&arguments, &[stack_pointer, _])) if stack_pointer > u32::MAX.into() => {
                Self::InCall(Call { number, arguments })
            }
            _ => Self::Other,
        }
    }
}

/// Lists the threads of a process, each with its ID. A process that has exited has none.
pub fn threads_of(pid: u32) -> impl Iterator<Item = (Pid, ThreadState)> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    threads.filter_map(|thread| {
        let id = Pid::from_raw(thread.file_name().to_str()?.parse().ok()?);
        Some((id, ThreadState::parse(&fs::read_to_string(thread.path().join("syscall")).ok()?)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_call_of_a_64_bit_program_is_reported() {
        let call = Call { number: 270, arguments: [4, 0, 0, 0, 0x7ffd, 0] };
        let text = "270 0x4 0x0 0x0 0x0 0x7ffd 0x0 0x7ffc00000000 0x401000\n";
        assert_eq!(ThreadState::parse(text), ThreadState::InCall(call));
        assert_eq!(ThreadState::parse(&text.replace("0x7ffc00000000", "0xffd00000")), ThreadState::Other);
        assert_eq!(ThreadState::parse("-1 0x7ffc00000000 0x2\n"), ThreadState::Other);
        assert_eq!(ThreadState::parse("running\n"), ThreadState::Running);
    }
}
