//! A process's program, user and privileges.

use oci_spec::runtime::{Capabilities as Named, LinuxCapabilities, PosixRlimitType, Process as Spec};
use rustix::thread::CapabilitySet;
use smolder_proto::{Capabilities, Process, Resize, Rlimit};

use super::{filled, refuse};
use crate::error::{Error, Result};
use crate::stdio::Stdio;

/// Clients ask for these by themselves on a host with AppArmor, to keep a container from the host's
/// kernel. A VM does that.
const NEEDLESS_PROFILES: [&str; 5] =
    ["", "unconfined", "nerdctl-default", "docker-default", "cri-containerd.apparmor.d"];

/// Leaves the ID for the sandbox to choose.
pub fn process(spec: &Spec, stdio: &Stdio) -> Result<Process> {
    refuse([
        (
            spec.apparmor_profile().as_deref().is_some_and(|name| !NEEDLESS_PROFILES.contains(&name)),
            "custom AppArmor profiles",
        ),
        (filled(spec.selinux_label()), "SELinux labels"),
        (spec.scheduler().is_some(), "process.scheduler"),
        (spec.io_priority().is_some(), "process.ioPriority"),
        (spec.exec_cpu_affinity().is_some(), "process.execCPUAffinity"),
    ])?;
    let args = spec.args().clone().filter(|args| !args.is_empty());
    let args = args.ok_or_else(|| {
        Error::invalid("there is no command: the image has no entrypoint, and none was given")
    })?;
    let env = spec.env().clone().unwrap_or_default();
    if let Some(entry) = env.iter().find(|entry| entry.find('=').is_none_or(|at| at == 0)) {
        return Err(Error::Invalid(format!("the environment variable {entry:?} is not NAME=VALUE")));
    }
    if !spec.cwd().is_absolute() {
        return Err(Error::Invalid(format!(
            "the working directory {:?} is not an absolute path",
            spec.cwd()
        )));
    }
    let user = spec.user();
    let groups = user.additional_gids().clone().unwrap_or_default();
    // To setuid, this one means "stay root".
    if [user.uid(), user.gid()].iter().chain(&groups).any(|&id| id == u32::MAX) {
        return Err(Error::invalid("4294967295 is not a user or group ID"));
    }
    let size = spec.console_size().unwrap_or_default();
    let cells = |count: u64| {
        u16::try_from(count).map(u32::from).map_err(|_| Error::invalid("the terminal is too large"))
    };
    let size = Resize { columns: cells(size.width())?, rows: cells(size.height())?, process: 0 };
    let rlimits = spec.rlimits().iter().flatten();
    Ok(Process {
        id: 0,
        args,
        env,
        cwd: spec.cwd().to_string_lossy().into(),
        uid: user.uid(),
        gid: user.gid(),
        groups,
        umask: user.umask().unwrap_or(0o022),
        capabilities: spec.capabilities().as_ref().map(capabilities).transpose()?,
        rlimits: rlimits
            .map(|l| Rlimit { resource: resource(l.typ()), soft: l.soft(), hard: l.hard() })
            .collect(),
        no_new_privileges: spec.no_new_privileges().unwrap_or(false),
        oom_score_adj: spec.oom_score_adj().unwrap_or(0),
        terminal: stdio.terminal.then_some(size),
        streams: stdio.streams().map(|(stream, _)| stream.into()).collect(),
    })
}

fn capabilities(spec: &LinuxCapabilities) -> Result<Capabilities> {
    let mask = |named: &Option<Named>| {
        named.iter().flatten().try_fold(0, |mask, name| match CapabilitySet::from_name(&name.to_string()) {
            Some(capability) => Ok(mask | capability.bits()),
            None => Err(Error::Unsupported(format!("the capability {name}"))),
        })
    };
    Ok(Capabilities {
        bounding: mask(spec.bounding())?,
        effective: mask(spec.effective())?,
        permitted: mask(spec.permitted())?,
        inheritable: mask(spec.inheritable())?,
        ambient: mask(spec.ambient())?,
    })
}

fn resource(kind: PosixRlimitType) -> u32 {
    use PosixRlimitType::*;
    match kind {
        RlimitCpu => libc::RLIMIT_CPU,
        RlimitFsize => libc::RLIMIT_FSIZE,
        RlimitData => libc::RLIMIT_DATA,
        RlimitStack => libc::RLIMIT_STACK,
        RlimitCore => libc::RLIMIT_CORE,
        RlimitRss => libc::RLIMIT_RSS,
        RlimitNproc => libc::RLIMIT_NPROC,
        RlimitNofile => libc::RLIMIT_NOFILE,
        RlimitMemlock => libc::RLIMIT_MEMLOCK,
        RlimitAs => libc::RLIMIT_AS,
        RlimitLocks => libc::RLIMIT_LOCKS,
        RlimitSigpending => libc::RLIMIT_SIGPENDING,
        RlimitMsgqueue => libc::RLIMIT_MSGQUEUE,
        RlimitNice => libc::RLIMIT_NICE,
        RlimitRtprio => libc::RLIMIT_RTPRIO,
        RlimitRttime => libc::RLIMIT_RTTIME,
    }
}
