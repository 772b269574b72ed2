//! A container's process between its fork and its program. The order of the steps is runc's.

mod channel;
mod devices;
mod identity;
mod program;
pub mod rootfs;
mod terminal;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::{env, fs};

use anyhow::{Context, Result};
use rustix::fs::Mode;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use rustix::thread::{ThreadNameSpaceType as Namespace, move_into_thread_name_spaces};
use smolder_proto::{Container, Process, Seccomp};

pub use self::channel::Channel;
use self::program::Program;
use crate::sys;

#[derive(Clone, Copy)]
pub enum Role<'a> {
    /// Makes the container's namespaces and mounts, and waits for Start.
    First(First<'a>),
    /// Joins the process with this pidfd.
    Later { beside: BorrowedFd<'a>, seccomp: Option<&'a Seccomp> },
}

#[derive(Clone, Copy)]
pub struct First<'a> {
    pub container: &'a Container,
    pub root: &'a str,
    /// For a member: the pidfds of the processes whose IPC and UTS namespaces, and whose PID namespace, it joins.
    pub pod: Option<BorrowedFd<'a>>,
    pub pids_of: Option<BorrowedFd<'a>>,
}

/// Returns the child's PID and pidfd, and the channel on which it will report.
pub fn fork(
    spec: &Process,
    role: Role,
    stdio: [OwnedFd; 3],
    cgroup: BorrowedFd,
) -> Result<(Pid, OwnedFd, Channel)> {
    let (ours, theirs) = Channel::pair()?;
    let (born_beside, namespaces) = match role {
        Role::First(First { pod, pids_of, .. }) => {
            use libc::{CLONE_NEWCGROUP, CLONE_NEWIPC, CLONE_NEWNS, CLONE_NEWPID, CLONE_NEWUTS};
            let own = pod.map_or(CLONE_NEWIPC | CLONE_NEWUTS, |_| 0) | pids_of.map_or(CLONE_NEWPID, |_| 0);
            (pids_of, CLONE_NEWNS | CLONE_NEWCGROUP | own)
        }
        Role::Later { beside, .. } => (Some(beside), 0),
    };
    let forked = match born_beside {
        None => sys::fork(cgroup, namespaces),
        // A PID namespace is entered only by being born in it.
        Some(beside) => {
            let agent = pidfd_open(Pid::INIT, PidfdFlags::empty())?;
            move_into_thread_name_spaces(beside, Namespace::PROCESS_ID).context("the container is ending")?;
            let forked = sys::fork(cgroup, namespaces);
            if !matches!(forked, Ok(None)) {
                move_into_thread_name_spaces(agent.as_fd(), Namespace::PROCESS_ID)?;
            }
            forked
        }
    };
    match forked.context("cannot start a process in the container (is it at its PID or memory limit?)")? {
        Some((pid, pidfd)) => Ok((pid, pidfd, ours)),
        None => {
            let status = match prepare(spec, role, stdio, &theirs) {
                Ok(program) => run(&program, spec, role, &theirs),
                Err(error) => theirs.report_failure(&error),
            };
            sys::exit_now(status)
        }
    }
}

impl Role<'_> {
    fn load_seccomp(self) -> Result<()> {
        let seccomp = match self {
            Role::First(first) => first.container.seccomp.as_ref(),
            Role::Later { seccomp, .. } => seccomp,
        };
        let load = |seccomp: &Seccomp| smolder_bpf::seccomp::load(&seccomp.filter, seccomp.flags);
        seccomp.map_or(Ok(()), load).context("cannot load the seccomp filter")
    }
}

fn prepare(spec: &Process, role: Role, stdio: [OwnedFd; 3], channel: &Channel) -> Result<Program> {
    if spec.oom_score_adj != 0 {
        fs::write("/proc/self/oom_score_adj", spec.oom_score_adj.to_string())
            .context("cannot set oomScoreAdj")?;
    }
    let of_a_pod = Namespace::INTER_PROCESS_COMMUNICATION | Namespace::HOST_NAME_AND_NIS_DOMAIN_NAME;
    let joined = match role {
        Role::First(first) => first.pod.map(|pod| (pod, of_a_pod)),
        Role::Later { beside, .. } => Some((beside, of_a_pod | Namespace::MOUNT | Namespace::CONTROL_GROUP)),
    };
    if let Some((beside, namespaces)) = joined {
        move_into_thread_name_spaces(beside, namespaces).context("cannot join the container")?;
    }
    set_stdio(stdio.each_ref().map(AsFd::as_fd))?;
    drop(stdio);
    sys::close_all_but(channel.as_fd())?;
    rustix::process::setsid()?;
    rustix::process::umask(Mode::empty());

    if let Role::First(first) = role {
        rootfs::enter(first.root, first.container, spec)?;
    }
    let terminal = spec.terminal.map(|size| terminal::open(&size, spec.uid, matches!(role, Role::First(_))));
    let terminal = terminal.transpose().context("cannot open a terminal")?;
    if let Role::First(first) = role {
        rootfs::seal(first.container)?;
    }

    rustix::process::umask(Mode::from_raw_mode(spec.umask));
    sys::restore_sigpipe();
    let env = program::environment(spec);
    // Root may enter what the user may not, and the other way round.
    let entered = env::set_current_dir(&spec.cwd);
    identity::set_rlimits(spec)?;
    if spec.no_new_privileges {
        rustix::thread::set_no_new_privs(true)?;
    } else {
        // Without no_new_privs, loading a filter takes a capability that is about to go.
        role.load_seccomp()?;
    }
    identity::assume(spec)?;
    entered
        .or_else(|_| env::set_current_dir(&spec.cwd))
        .with_context(|| format!("cannot enter {:?}", spec.cwd))?;
    let program = Program::find(&spec.args, env)?;
    channel.report_ready(terminal)?;
    Ok(program)
}

/// Returns only on failure. The shim has been told of success by now, so like runc this says why on stderr.
fn run(program: &Program, spec: &Process, role: Role, channel: &Channel) -> i32 {
    if matches!(role, Role::First(_)) && !channel.await_release() {
        return 1;
    }
    let filtered = if spec.no_new_privileges { role.load_seccomp() } else { Ok(()) };
    let error = filtered.map_or_else(|error| error, |()| program.execute());
    let _ = rustix::io::write(rustix::stdio::stderr(), format!("{error:#}\n").as_bytes());
    255
}

fn set_stdio([stdin, stdout, stderr]: [BorrowedFd; 3]) -> Result<()> {
    rustix::stdio::dup2_stdin(stdin)?;
    rustix::stdio::dup2_stdout(stdout)?;
    Ok(rustix::stdio::dup2_stderr(stderr)?)
}
