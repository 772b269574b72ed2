//! Pseudo-terminals, which come from the container's own `/dev/pts`.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::Result;
use rustix::process::{Uid, ioctl_tiocsctty};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, ptsname, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};
use smolder_proto::Resize;

use super::stdio;

/// Opens a terminal as this process's controlling terminal and standard streams, and returns its master side.
///
/// The terminal belongs to the user `owner`. With `is_console`, it also becomes `/dev/console`.
pub fn open(size: &Resize, owner: u32, is_console: bool) -> Result<OwnedFd> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = openpt(flags)?;
    unlockpt(&master)?;
    set_size(master.as_fd(), size)?;
    let terminal = ioctl_tiocgptpeer(&master, flags)?;
    rustix::fs::fchown(&terminal, Some(Uid::from_raw(owner)), None)?;
    ioctl_tiocsctty(&terminal)?;
    if is_console {
        File::create("/dev/console")?;
        rustix::mount::mount_bind(ptsname(&master, [])?, c"/dev/console")?;
    }
    stdio::redirect([terminal.as_fd(); 3])?;
    Ok(master)
}

pub fn set_size(terminal: BorrowedFd, size: &Resize) -> Result<()> {
    let ws_row = size.rows.try_into()?;
    let ws_col = size.columns.try_into()?;
    Ok(tcsetwinsize(terminal, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 })?)
}
