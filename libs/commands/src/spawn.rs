//! Starts a command's process, and signals its session.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Gid, Pid, Signal, Uid, kill_process, kill_process_group};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};
use smolder_proto::commands::event::Kind;
use smolder_proto::commands::{self as proto, Start, TerminalSize};

use crate::accounts::User;
use crate::failure::{Context, Result, failure};
use crate::identity::Identity;

/// E2B's SDKs run every command with this shell.
const BASH: &str = "/bin/bash";
const FALLBACK_SHELL: &str = "/bin/sh";
/// The search path of an image that adds nothing to it.
const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// A login shell's profile may replace `PATH`, so a script begins by putting the command's own `PATH` in front again.
const RESTORE_PATH: &str = r#"PATH="$SMOLDER_PATH:$PATH"; unset SMOLDER_PATH; "#;

/// The server's end of a stream that a command writes.
pub struct Output {
    pub source: OwnedFd,
    /// Makes the event for bytes of this stream.
    pub event: fn(Vec<u8>) -> Kind,
}

/// The server's ends of a command's streams. None of them blocks.
#[derive(Default)]
pub struct Streams {
    pub input: Option<OwnedFd>,
    pub outputs: Vec<Output>,
}

/// Starts a command as the leader of a new session. `env` has the variables that all commands share.
pub fn spawn(
    start: &Start,
    spec: &proto::Command,
    identity: &Identity,
    env: &BTreeMap<String, String>,
) -> Result<(Child, Streams)> {
    let dir = identity.resolve(spec.cwd.as_deref().unwrap_or_default());
    if !dir.is_dir() {
        return Err(failure(Errno::INVAL, format_args!("the working directory {dir:?} does not exist")));
    }
    let mut command = build(spec, &identity.user, env);
    command.current_dir(dir);
    let streams = match &start.terminal {
        Some(size) => connect_terminal(&mut command, size, &identity.user).context("open a terminal")?,
        None => connect_pipes(&mut command, start.has_stdin, &identity.user).context("open a pipe")?,
    };
    enter_session_as(&mut command, &identity.user, start.terminal.is_some());
    let spawned = command.spawn().context(format_args!("run {:?}", spec.program));
    // "Not found" would tell the client that a command with some PID does not exist.
    let child = spawned.map_err(|cause| failure(Errno::INVAL, cause.message))?;
    Ok((child, streams))
}

fn build(spec: &proto::Command, user: &User, env: &BTreeMap<String, String>) -> Command {
    let lacks_bash = spec.program == BASH && !Path::new(BASH).exists();
    let mut command = Command::new(if lacks_bash { FALLBACK_SHELL } else { &spec.program });
    command.env_clear().env("HOME", &user.home).env("USER", &user.name).env("LOGNAME", &user.name);
    command.envs(env).envs(&spec.env);
    let path = spec.env.get("PATH").or(env.get("PATH")).filter(|path| *path != USUAL_PATH);
    match (&spec.args[..], path) {
        ([login, flag, script], Some(path)) if spec.program == BASH && login == "-l" && flag == "-c" => {
            command.env("SMOLDER_PATH", path).args([login, flag, &format!("{RESTORE_PATH}{script}")])
        }
        (args, _) => command.args(args),
    };
    command
}

fn connect_pipes(command: &mut Command, has_stdin: bool, user: &User) -> io::Result<Streams> {
    let pipe = || -> io::Result<_> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        // The command can reopen the pipe, as /dev/stdout for example, only if its user owns the pipe.
        std::os::unix::fs::fchown(&reader, Some(user.uid), None)?;
        Ok((reader, writer))
    };
    let mut streams = Streams::default();
    command.stdin(Stdio::null());
    if has_stdin {
        let (reader, writer) = pipe()?;
        command.stdin(reader);
        streams.input = Some(nonblocking(writer)?);
    }
    let (stdout, stderr) = (pipe()?, pipe()?);
    command.stdout(stdout.1).stderr(stderr.1);
    streams.outputs.push(Output { source: nonblocking(stdout.0)?, event: Kind::Stdout });
    streams.outputs.push(Output { source: nonblocking(stderr.0)?, event: Kind::Stderr });
    Ok(streams)
}

fn connect_terminal(command: &mut Command, size: &TerminalSize, user: &User) -> io::Result<Streams> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = nonblocking(openpt(flags)?)?;
    unlockpt(&master)?;
    resize_terminal(&master, size)?;
    let terminal = ioctl_tiocgptpeer(&master, flags)?;
    std::os::unix::fs::fchown(&terminal, Some(user.uid), None)?;
    command.stdin(terminal.try_clone()?).stdout(terminal.try_clone()?).stderr(terminal);
    Ok(Streams {
        input: Some(master.try_clone()?),
        outputs: vec![Output { source: master, event: Kind::Terminal }],
    })
}

fn nonblocking(fd: OwnedFd) -> io::Result<OwnedFd> {
    rustix::io::ioctl_fionbio(&fd, true)?;
    Ok(fd)
}

pub fn resize_terminal(terminal: impl AsFd, size: &TerminalSize) -> io::Result<()> {
    let cells = |count: u32| u16::try_from(count).or(Err(Errno::INVAL));
    let size =
        Winsize { ws_row: cells(size.rows)?, ws_col: cells(size.columns)?, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(tcsetwinsize(terminal, size)?)
}

#[expect(unsafe_code, reason = "the standard library has no safe way to set a child's session or groups")]
fn enter_session_as(command: &mut Command, user: &User, has_terminal: bool) {
    let uid = Uid::from_raw(user.uid);
    let gid = Gid::from_raw(user.gid);
    let groups: Vec<_> = user.groups.iter().map(|&gid| Gid::from_raw(gid)).collect();
    // A server that is not root cannot set groups. The earlier `fchown` has failed if the user is not the server's own.
    let is_root = rustix::process::geteuid().is_root();
    let enter = move || {
        rustix::process::setsid()?;
        if has_terminal {
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        if is_root {
            set_thread_groups(&groups)?;
            set_thread_gid(gid)?;
        }
        Ok(set_thread_uid(uid)?)
    };
    // SAFETY: the closure only makes system calls. It allocates nothing and takes no lock.
    unsafe { command.pre_exec(enter) };
}

/// Signals every process in the session of `leader`, which must not have been reaped.
pub fn signal_session(leader: Pid, signal: Signal) {
    let _ = kill_process_group(leader, signal);
    // A shell with job control, and programs such as `timeout`, make further groups in the session.
    let names = fs::read_dir("/proc").into_iter().flatten().flatten().map(|entry| entry.file_name());
    for pid in names.filter_map(|name| Pid::from_raw(name.to_str()?.parse().ok()?)) {
        if is_in_other_group(pid, leader) {
            let _ = kill_process(pid, signal);
        }
    }
}

fn is_in_other_group(pid: Pid, leader: Pid) -> bool {
    let stat = fs::read(format!("/proc/{}/stat", pid.as_raw_pid())).unwrap_or_default();
    let stat = String::from_utf8_lossy(&stat);
    // The name in parentheses is followed by the state, the parent, the group and the session.
    let fields: Vec<_> = stat.rsplit(") ").next().unwrap_or_default().split(' ').collect();
    let leader = leader.as_raw_pid().to_string();
    matches!(fields[..], [_, _, group, session, ..] if session == leader && group != leader)
}
