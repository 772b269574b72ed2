//! A Python process that runs one line at a time, so that a test sets the order of several processes' steps.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// This is held while a child has copies of the servers' descriptors, which keep the servers' locks alive.
pub static SPAWNING: Mutex<()> = Mutex::new(());

pub struct Python {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Python {
    pub fn start(dir: &Path) -> Self {
        let spawning = SPAWNING.lock();
        let mut command = Command::new("python3");
        command.args(["-uSc", include_str!("repl.py")]).current_dir("/");
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut python = Self { output: BufReader::new(child.stdout.take().unwrap()), child };
        python.run("pass");
        drop(spawning);
        python.run(&format!("os.chdir({dir:?})"));
        python
    }

    /// Starts a line, without waiting for its result.
    pub fn send(&mut self, line: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    /// Returns what the next line printed, or the message of its exception.
    pub fn result(&mut self) -> String {
        let mut line = String::new();
        assert_ne!(self.output.read_line(&mut line).unwrap(), 0, "Python has died");
        line.trim_end().into()
    }

    pub fn eval(&mut self, line: &str) -> String {
        self.send(line);
        self.result()
    }

    /// Runs a line that must succeed and print nothing.
    #[track_caller]
    pub fn run(&mut self, line: &str) {
        assert_eq!(self.eval(line), "", "{line}");
    }

    /// Repeats a line until it succeeds. A server learns of a file's last close only after the call has returned.
    #[track_caller]
    pub fn eventually(&mut self, line: &str) {
        let deadline = Instant::now() + Duration::from_secs(10);
        while !self.eval(line).is_empty() {
            assert!(Instant::now() < deadline, "{line} keeps failing");
        }
    }
}

impl Drop for Python {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}
