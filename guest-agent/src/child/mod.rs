//! A container's process between its fork and its `execve`. The steps are in the same order as runc's.

mod built_in;
mod channel;
mod copy_up;
mod credentials;
mod devices;
pub mod mounts;
mod paths;
mod program;
mod stdio;
pub mod terminal;

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::{env, fs, io};

use anyhow::{Context, Result};
use nix::sched::CloneFlags;
use rustix::fs::Mode;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use rustix::thread::{
    LinkNameSpaceType, ThreadNameSpaceType as Namespace, move_into_link_name_space,
    move_into_thread_name_spaces,
};
use smolder_proto::{BUILT_IN_INIT, Container, Process, Seccomp};

pub use self::channel::{Channel, Report};
pub use self::credentials::resource_by_number;
use self::program::Program;
use crate::sys::{self, Child};
use crate::{cgroup, saves};

/// The exit status of a child that did not get as far as running its program.
const SETUP_FAILED: i32 = 1;
/// The exit status of a child whose program could not be run, as in runc.
const EXEC_FAILED: i32 = 255;

/// What a new process is to its container.
#[derive(Clone, Copy)]
pub enum Role<'a> {
    /// The init process, which creates the container's namespaces and mounts, and then waits for Start.
    Init(Init<'a>),
    /// An exec, which joins the namespaces of the process with the pidfd `init`. The command server is set up as an exec
    /// is, but runs no program.
    Exec { init: BorrowedFd<'a>, inherited: &'a Inherited, is_command_server: bool },
}

/// What a process does once it has been set up.
enum Task {
    Program(Program),
    BuiltInInit,
    CommandServer,
}

/// The settings of a container that apply to its execs as well as to its init process.
#[derive(Default)]
pub struct Inherited {
    seccomp: Option<Seccomp>,
    intercepts_sync: bool,
    has_time_namespace: bool,
    has_32_bit_personality: bool,
}

impl From<&Container> for Inherited {
    fn from(spec: &Container) -> Self {
        Self {
            seccomp: spec.seccomp.clone(),
            intercepts_sync: spec.intercepts_sync,
            has_time_namespace: spec.time_offsets.is_some(),
            has_32_bit_personality: spec.has_32_bit_personality,
        }
    }
}

/// What an init process needs to create its container.
#[derive(Clone, Copy)]
pub struct Init<'a> {
    pub container: &'a Container,
    pub inherited: &'a Inherited,
    /// The mount point of the container's root.
    pub rootfs: &'a str,
    /// For a pod container: a pidfd of the sandbox container, whose IPC and UTS namespaces it joins.
    pub sandbox_container: Option<BorrowedFd<'a>>,
    /// A pidfd of a process in the PID namespace to join. With `None`, the container gets its own.
    pub pid_namespace: Option<BorrowedFd<'a>>,
}

impl<'a> Role<'a> {
    fn is_init(self) -> bool {
        matches!(self, Self::Init(_))
    }

    fn inherited(self) -> &'a Inherited {
        let (Self::Init(Init { inherited, .. }) | Self::Exec { inherited, .. }) = self;
        inherited
    }

    /// Returns the namespaces that the fork creates.
    fn new_namespaces(self) -> CloneFlags {
        let Self::Init(init) = self else { return CloneFlags::empty() };
        let mut flags = CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWCGROUP;
        if init.sandbox_container.is_none() {
            flags |= CloneFlags::CLONE_NEWIPC | CloneFlags::CLONE_NEWUTS;
        }
        if init.pid_namespace.is_none() {
            flags |= CloneFlags::CLONE_NEWPID;
        }
        flags
    }

    /// Returns a pidfd of a process in the existing PID namespace that the child is forked into.
    fn pid_namespace(self) -> Option<BorrowedFd<'a>> {
        match self {
            Self::Init(init) => init.pid_namespace,
            Self::Exec { init, .. } => Some(init),
        }
    }

    /// In the child: joins the existing namespaces other than the PID namespace.
    fn join_namespaces(self) -> Result<()> {
        let ipc_and_uts = Namespace::INTER_PROCESS_COMMUNICATION | Namespace::HOST_NAME_AND_NIS_DOMAIN_NAME;
        let (pidfd, namespaces) = match self {
            Self::Init(Init { sandbox_container: None, .. }) => return Ok(()),
            Self::Init(Init { sandbox_container: Some(pidfd), .. }) => (pidfd, ipc_and_uts),
            Self::Exec { init, inherited, .. } => {
                let mut namespaces = ipc_and_uts | Namespace::MOUNT | Namespace::CONTROL_GROUP;
                if inherited.has_time_namespace {
                    namespaces |= Namespace::from_bits_retain(LinkNameSpaceType::Time as u32);
                }
                (init, namespaces)
            }
        };
        move_into_thread_name_spaces(pidfd, namespaces).context("cannot join the container")
    }

    /// In the child: loads the container's seccomp filter, if it has one.
    fn load_seccomp(self) -> Result<()> {
        let Some(seccomp) = &self.inherited().seccomp else { return Ok(()) };
        smolder_bpf::seccomp::load(&seccomp.filter, seccomp.flags).context("cannot load the seccomp filter")
    }
}

/// Forks a child that sets itself up and runs the program of `spec`. Returns the child, and the channel on
/// which it reports how its set-up went.
pub fn fork(spec: &Process, role: Role, stdio: [OwnedFd; 3], cgroup: BorrowedFd) -> Result<(Child, Channel)> {
    let (agent_end, child_end) = Channel::pair()?;
    let mut forked = fork_into_namespaces(role, cgroup);
    // As under runc, an exec may exceed the container's PID limit. The kernel checks a fork, but not a move.
    let must_move = !role.is_init() && forked.as_ref().is_err_and(is_at_pid_limit);
    if must_move {
        forked = fork_into_namespaces(role, File::open(cgroup::ROOT)?.as_fd());
    }
    if let Some(child) = forked? {
        return Ok((child, agent_end));
    }
    let moved = if must_move { cgroup::enter(cgroup) } else { Ok(()) };
    let status = match moved.and_then(|()| set_up(spec, role, stdio, &child_end)) {
        Ok(task) => run(&task, spec, role, &child_end),
        Err(error) => {
            child_end.report_failure(&error);
            SETUP_FAILED
        }
    };
    sys::exit_immediately(status)
}

fn is_at_pid_limit(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::WouldBlock)
}

/// Forks into the role's PID namespace and new namespaces. Returns `None` in the child.
fn fork_into_namespaces(role: Role, cgroup: BorrowedFd) -> Result<Option<Child>> {
    let forked = match role.pid_namespace() {
        None => sys::fork(cgroup, role.new_namespaces()),
        // `setns` changes the PID namespace only for later children, so the agent calls it around the fork.
        Some(pidfd) => {
            let agent = pidfd_open(Pid::INIT, PidfdFlags::empty())?;
            move_into_thread_name_spaces(pidfd, Namespace::PROCESS_ID).context("the container is ending")?;
            let forked = sys::fork(cgroup, role.new_namespaces());
            let is_child = matches!(forked, Ok(None));
            if !is_child {
                move_into_thread_name_spaces(agent.as_fd(), Namespace::PROCESS_ID)?;
            }
            forked
        }
    };
    forked.context("cannot start a process in the container")
}

/// In the child: does everything that can fail the Create or Exec request, and then reports success.
fn set_up(spec: &Process, role: Role, stdio: [OwnedFd; 3], channel: &Channel) -> Result<Task> {
    let is_built_in_init =
        role.is_init() && spec.args.first().is_some_and(|program| program == BUILT_IN_INIT);
    if spec.oom_score_adj != 0 {
        fs::write("/proc/self/oom_score_adj", spec.oom_score_adj.to_string())
            .context("cannot set oomScoreAdj")?;
    }
    role.join_namespaces()?;
    if let Role::Init(Init { container: Container { time_offsets: Some(offsets), .. }, .. }) = role {
        enter_new_time_namespace(offsets).context("cannot set the time namespace up")?;
    }
    set_execution_attributes(spec, role)?;
    stdio::redirect(stdio.each_ref().map(AsFd::as_fd))?;
    drop(stdio);
    sys::close_all_except(vec![channel.as_fd().as_raw_fd()])?;
    if role.inherited().intercepts_sync {
        channel.send_sync_listener(&saves::load_sync_filter()?)?;
    }
    rustix::process::setsid()?;
    rustix::process::umask(Mode::empty());

    if let Role::Init(init) = role {
        mounts::enter_rootfs(init.rootfs, init.container, spec)?;
        if is_built_in_init {
            built_in::mount_network_files(init.container, &spec.args[1..])?;
        }
    }
    let terminal = match &spec.terminal {
        Some(size) => Some(terminal::open(size, spec.uid, role.is_init()).context("cannot open a terminal")?),
        None => None,
    };
    if let Role::Init(init) = role {
        mounts::apply_masks(init.container)?;
    }

    rustix::process::umask(Mode::from_raw_mode(spec.umask));
    sys::restore_sigpipe();
    let env = program::environment(spec);
    // Root may be able to enter a directory that the user cannot, and the other way round, so both try.
    let entered_as_root = env::set_current_dir(&spec.cwd).is_ok();
    drop_privileges(spec, role)?;
    if !entered_as_root {
        env::set_current_dir(&spec.cwd).with_context(|| format!("cannot enter {:?}", spec.cwd))?;
    }
    let task = match role {
        Role::Exec { is_command_server: true, .. } => Task::CommandServer,
        _ if is_built_in_init => Task::BuiltInInit,
        _ => Task::Program(Program::find(&spec.args, env)?),
    };
    channel.report_ready(terminal)?;
    Ok(task)
}

/// A time namespace's offsets can be set only while no process is in it, so the fork cannot create it.
fn enter_new_time_namespace(offsets: &str) -> Result<()> {
    nix::sched::unshare(CloneFlags::from_bits_retain(libc::CLONE_NEWTIME))?;
    fs::write("/proc/self/timens_offsets", offsets)?;
    let namespace = File::open("/proc/self/ns/time_for_children")?;
    Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Time))?)
}

fn set_execution_attributes(spec: &Process, role: Role) -> Result<()> {
    if let Some(scheduler) = &spec.scheduler {
        sys::set_scheduler(scheduler).context("cannot set the scheduler")?;
    }
    if let Some(priority) = spec.io_priority {
        sys::set_io_priority(priority).context("cannot set the I/O priority")?;
    }
    if role.inherited().has_32_bit_personality {
        sys::set_32_bit_personality().context("cannot set the personality")?;
    }
    Ok(())
}

fn drop_privileges(spec: &Process, role: Role) -> Result<()> {
    credentials::set_rlimits(spec)?;
    if spec.no_new_privileges {
        rustix::thread::set_no_new_privs(true)?;
    } else {
        // Without no_new_privs, loading a filter needs CAP_SYS_ADMIN, which the process is about to lose.
        role.load_seccomp()?;
    }
    credentials::switch_user(spec)
}

/// In the child: does the task, after Start if this is an init process. Returns an exit status, unless a program
/// has replaced the process.
///
/// The shim has already been told of success, so the reason for a failure goes to stderr, as with runc.
fn run(task: &Task, spec: &Process, role: Role, channel: &Channel) -> i32 {
    if role.is_init() && !channel.wait_for_start() {
        return SETUP_FAILED;
    }
    let confined = if spec.no_new_privileges { role.load_seccomp() } else { Ok(()) };
    let outcome = confined.and_then(|()| match task {
        Task::Program(program) => program.exec().map(|never| match never {}),
        Task::BuiltInInit => built_in::run_init(),
        Task::CommandServer => built_in::run_command_server(spec, channel),
    });
    outcome.unwrap_or_else(|error| {
        let _ = rustix::io::write(rustix::stdio::stderr(), format!("{error:#}\n").as_bytes());
        EXEC_FAILED
    })
}
