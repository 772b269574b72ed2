//! Translates a process's command, user, limits and privileges.

use oci_spec::runtime::{self as oci, LinuxCapabilities, PosixRlimit, PosixRlimitType};
use rustix::thread::CapabilitySet;
use smolder_proto::{Capabilities, Process, Resize, Rlimit};

use super::oci::{is_custom_selinux_label, refuse_unsupported};
use super::scheduling;
use crate::error::{Error, Result};
use crate::stdio::Stdio;

/// The AppArmor profiles that are accepted and ignored. On a host with AppArmor, clients ask for these by default,
/// to protect the host's kernel from the container. The VM gives that protection.
const IGNORED_APPARMOR_PROFILES: [&str; 5] =
    ["", "unconfined", "nerdctl-default", "docker-default", "cri-containerd.apparmor.d"];
const DEFAULT_UMASK: u32 = 0o022;

/// Translates the spec of an init process or an exec. The result's ID is 0, for the sandbox to replace.
pub fn process(spec: &oci::Process, stdio: &Stdio) -> Result<Process> {
    refuse_unsupported_fields(spec)?;
    let Some(args) = spec.args().clone().filter(|args| !args.is_empty()) else {
        return Err(Error::invalid("there is no command: the image has no entrypoint, and none was given"));
    };
    let env = environment(spec)?;
    let cwd = spec.cwd();
    if !cwd.is_absolute() {
        return Err(Error::Invalid(format!("the working directory {cwd:?} is not an absolute path")));
    }
    let user = spec.user();
    let groups = user.additional_gids().clone().unwrap_or_default();
    // The system calls that set IDs take this value as "no change", which would leave the process as root.
    if [user.uid(), user.gid()].iter().chain(&groups).any(|&id| id == u32::MAX) {
        return Err(Error::invalid("4294967295 is not a user or group ID"));
    }
    let terminal_size = terminal_size(spec)?;
    Ok(Process {
        id: 0,
        args,
        env,
        cwd: cwd.to_string_lossy().into(),
        uid: user.uid(),
        gid: user.gid(),
        groups,
        umask: user.umask().unwrap_or(DEFAULT_UMASK),
        capabilities: spec.capabilities().as_ref().map(capability_sets).transpose()?,
        rlimits: spec.rlimits().iter().flatten().map(rlimit).collect(),
        no_new_privileges: spec.no_new_privileges().unwrap_or(false),
        oom_score_adj: spec.oom_score_adj().unwrap_or(0),
        terminal: stdio.terminal.then_some(terminal_size),
        streams: stdio.streams().map(|(stream, _)| stream.into()).collect(),
        scheduler: spec.scheduler().as_ref().map(scheduling::scheduler).transpose()?,
        io_priority: spec.io_priority().as_ref().map(scheduling::io_priority).transpose()?,
    })
}

fn refuse_unsupported_fields(spec: &oci::Process) -> Result<()> {
    let apparmor_profile = spec.apparmor_profile().as_deref().unwrap_or_default();
    refuse_unsupported([
        (!IGNORED_APPARMOR_PROFILES.contains(&apparmor_profile), "custom AppArmor profiles"),
        (is_custom_selinux_label(spec.selinux_label().as_deref()), "custom SELinux labels"),
        (spec.exec_cpu_affinity().is_some(), "process.execCPUAffinity, which names the host's CPUs"),
    ])
}

fn environment(spec: &oci::Process) -> Result<Vec<String>> {
    let env = spec.env().clone().unwrap_or_default();
    if let Some(entry) =
        env.iter().find(|entry| entry.split_once('=').is_none_or(|(name, _)| name.is_empty()))
    {
        return Err(Error::Invalid(format!("the environment variable {entry:?} is not NAME=VALUE")));
    }
    Ok(env)
}

fn terminal_size(spec: &oci::Process) -> Result<Resize> {
    let size = spec.console_size().unwrap_or_default();
    let cells = |count: u64| {
        u16::try_from(count).map(u32::from).map_err(|_| Error::invalid("the terminal is too large"))
    };
    Ok(Resize { columns: cells(size.width())?, rows: cells(size.height())?, process: 0 })
}

fn capability_sets(spec: &LinuxCapabilities) -> Result<Capabilities> {
    Ok(Capabilities {
        bounding: capability_mask(spec.bounding())?,
        effective: capability_mask(spec.effective())?,
        permitted: capability_mask(spec.permitted())?,
        inheritable: capability_mask(spec.inheritable())?,
        ambient: capability_mask(spec.ambient())?,
    })
}

fn capability_mask(names: &Option<oci::Capabilities>) -> Result<u64> {
    let mut mask = 0;
    for name in names.iter().flatten() {
        let capability = CapabilitySet::from_name(&name.to_string())
            .ok_or_else(|| Error::Unsupported(format!("the capability {name}")))?;
        mask |= capability.bits();
    }
    Ok(mask)
}

fn rlimit(spec: &PosixRlimit) -> Rlimit {
    Rlimit { resource: rlimit_resource(spec.typ()), soft: spec.soft(), hard: spec.hard() }
}

/// Returns the number by which `setrlimit` knows a resource.
fn rlimit_resource(kind: PosixRlimitType) -> u32 {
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
