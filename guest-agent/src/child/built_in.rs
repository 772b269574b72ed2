//! The two programs that a container's process can run without any file of the image: an init, and the command server.
//!
//! Such a process stays a copy of the agent. It is therefore made undumpable, which keeps the container's other
//! processes out of its memory.

use std::ffi::CStr;
use std::fs;
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::process::{DumpableBehavior, WaitOptions, set_dumpable_behavior};
use smolder_proto::{Container, Process};

use super::channel::Channel;
use super::paths::ensure_file;
use crate::sys;

/// Where a file is created before it is mounted in its place. A container's `/dev` is a tmpfs.
const TEMPORARY_FILE: &str = "/dev/.smolder";

/// Gives a container with the built-in init its `/etc/hosts` and `/etc/resolv.conf`. They are mounts, so they do not count
/// as changes to the image.
pub fn mount_network_files(container: &Container, name_servers: &[String]) -> Result<()> {
    let hosts = format!("127.0.0.1 localhost\n::1 localhost\n127.0.1.1 {}\n", container.hostname);
    let resolv_conf = name_servers.iter().map(|server| format!("nameserver {server}\n")).collect();
    for (path, text) in [("/etc/hosts", hosts), ("/etc/resolv.conf", resolv_conf)] {
        let mount = || -> Result<()> {
            ensure_file(path.as_ref())?;
            fs::write(TEMPORARY_FILE, text)?;
            rustix::fs::chmod(TEMPORARY_FILE, 0o644.into())?;
            rustix::mount::mount_bind(TEMPORARY_FILE, path)?;
            Ok(fs::remove_file(TEMPORARY_FILE)?)
        };
        mount().with_context(|| format!("cannot mount {path}"))?;
    }
    Ok(())
}

/// Reaps orphans until the host asks the container to stop, and returns the exit status.
pub fn run_init() -> Result<i32> {
    hide_as(c"smolder-init")?;
    let signals = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGINT, Signal::SIGTERM]);
    signals.thread_block()?;
    let queue = SignalFd::with_flags(&signals, SfdFlags::empty())?;
    loop {
        while let Ok(Some(_)) = rustix::process::wait(WaitOptions::NOHANG) {}
        match queue.read_signal() {
            // A signal from outside the PID namespace has no sender.
            Ok(Some(signal)) if signal.ssi_pid == 0 && signal.ssi_signo != Signal::SIGCHLD as u32 => {
                return Ok(128 + signal.ssi_signo.cast_signed());
            }
            Ok(_) | Err(nix::errno::Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
}

/// Serves the connections that the agent passes on `channel`, and returns the exit status.
pub fn run_command_server(spec: &Process, channel: &Channel) -> Result<i32> {
    hide_as(c"smolder-agent")?;
    sys::ignore_sigpipe();
    smolder_commands::serve(channel.as_fd(), &spec.env, spec.cwd.clone().into())?;
    Ok(0)
}

fn hide_as(name: &CStr) -> Result<()> {
    rustix::thread::set_name(name)?;
    Ok(set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}
