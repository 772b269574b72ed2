//! Runs a command on a pseudo-terminal, as if a person had typed it.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Child, Command};

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use crate::shell::TIMEOUT;

/// A pseudo-terminal, and the command that runs on it.
pub struct Terminal {
    master: File,
    child: Child,
}

impl Terminal {
    /// Starts `command` in a new session, on a terminal of the given size.
    pub fn run(command: &str, rows: u16, columns: u16) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(openpt(flags).unwrap());
        unlockpt(&master).unwrap();
        set_size(&master, rows, columns);
        let peer = || ioctl_tiocgptpeer(&master, flags).unwrap();
        let timeout = TIMEOUT.as_secs().to_string();
        let mut child = Command::new("setsid");
        child.args(["-cw", "timeout", "--foreground", "-sKILL", &timeout, "bash", "-c", command]);
        let child = child.stdin(peer()).stdout(peer()).stderr(peer()).spawn().unwrap();
        Self { master, child }
    }

    /// Changes the terminal's size.
    pub fn resize(&self, rows: u16, columns: u16) {
        set_size(&self.master, rows, columns);
    }

    /// Sends `keys` as the user's input.
    pub fn type_in(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    /// Reads the terminal's output until `text` has appeared.
    #[track_caller]
    pub fn expect(&mut self, text: &str) {
        let mut seen = Vec::new();
        let mut byte = [0];
        while !seen.ends_with(text.as_bytes()) {
            let read = self.master.read_exact(&mut byte);
            assert!(read.is_ok(), "expected {text:?}, and saw {:?}", String::from_utf8_lossy(&seen));
            seen.extend(byte);
        }
    }

    /// Waits for the command to end, and returns its exit status.
    pub fn status(mut self) -> Option<i32> {
        self.child.wait().unwrap().code()
    }
}

fn set_size(master: &File, ws_row: u16, ws_col: u16) {
    tcsetwinsize(master, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
}
