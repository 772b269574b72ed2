//! A pseudo-terminal from the container's own `/dev/pts`.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::Result;
use rustix::process::{Uid, ioctl_tiocsctty};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, ptsname, unlockpt};
use smolder_proto::Resize;

/// Makes it this process's terminal and standard streams, and returns the agent's side.
pub fn open(size: &Resize, owner: u32, as_console: bool) -> Result<OwnedFd> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let controller = openpt(flags)?;
    unlockpt(&controller)?;
    crate::process::set_size(controller.as_fd(), size)?;
    let terminal = ioctl_tiocgptpeer(&controller, flags)?;
    rustix::fs::fchown(&terminal, Some(Uid::from_raw(owner)), None)?;
    ioctl_tiocsctty(&terminal)?;
    if as_console {
        File::create("/dev/console")?;
        rustix::mount::mount_bind(ptsname(&controller, [])?, c"/dev/console")?;
    }
    super::set_stdio([terminal.as_fd(); 3])?;
    Ok(controller)
}
