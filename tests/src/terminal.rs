//! A command on a pseudo-terminal, as if a person had typed it.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Child, Command};

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use crate::shell::PATIENCE;

pub struct Terminal {
    screen: File,
    child: Child,
}

impl Terminal {
    pub fn run(command: &str, rows: u16, columns: u16) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let screen = File::from(openpt(flags).unwrap());
        unlockpt(&screen).unwrap();
        set_size(&screen, rows, columns);
        let peer = || ioctl_tiocgptpeer(&screen, flags).unwrap();
        let limit = PATIENCE.as_secs().to_string();
        let mut child = Command::new("setsid");
        child.args(["-cw", "timeout", "--foreground", "-sKILL", &limit, "bash", "-c", command]);
        let child = child.stdin(peer()).stdout(peer()).stderr(peer()).spawn().unwrap();
        Self { screen, child }
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        set_size(&self.screen, rows, columns);
    }

    pub fn type_in(&mut self, keys: &str) {
        self.screen.write_all(keys.as_bytes()).unwrap();
    }

    /// Reads until `text` has appeared.
    #[track_caller]
    pub fn expect(&mut self, text: &str) {
        let (mut seen, mut byte) = (Vec::new(), [0]);
        while !seen.ends_with(text.as_bytes()) {
            let read = self.screen.read_exact(&mut byte);
            assert!(read.is_ok(), "expected {text:?}, and saw {:?}", String::from_utf8_lossy(&seen));
            seen.extend(byte);
        }
    }

    pub fn status(mut self) -> Option<i32> {
        self.child.wait().unwrap().code()
    }
}

fn set_size(screen: &File, ws_row: u16, ws_col: u16) {
    tcsetwinsize(screen, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
}
