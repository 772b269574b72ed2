//! Reads the kernel limits that a container would have under runc, for a guest to raise its own to.

use std::fs;
use std::io;
use std::path::Path;
use std::process::Command;

use rustix::process::{Resource, getrlimit, setrlimit};
use smolder_proto::{KernelLimits, Rlimit, Setting};

/// The sysctls that a kernel sizes by its memory or its CPUs, and those that operators raise for their workloads.
const SYSCTLS: [&str; 37] = [
    "fs/aio-max-nr",
    "fs/epoll/max_user_watches",
    "fs/fanotify/max_user_marks",
    "fs/file-max",
    "fs/inotify/max_queued_events",
    "fs/inotify/max_user_instances",
    "fs/inotify/max_user_watches",
    "fs/mount-max",
    "fs/nr_open",
    "fs/pipe-max-size",
    "kernel/keys/maxbytes",
    "kernel/keys/maxkeys",
    "kernel/pid_max",
    "kernel/pty/max",
    "kernel/threads-max",
    "net/core/netdev_max_backlog",
    "net/core/rmem_default",
    "net/core/rmem_max",
    "net/core/somaxconn",
    "net/core/wmem_default",
    "net/core/wmem_max",
    "net/ipv4/tcp_max_orphans",
    "net/ipv4/tcp_max_syn_backlog",
    "net/ipv4/tcp_max_tw_buckets",
    "net/ipv4/tcp_mem",
    "net/ipv4/tcp_rmem",
    "net/ipv4/tcp_wmem",
    "net/ipv4/udp_mem",
    "user/max_cgroup_namespaces",
    "user/max_ipc_namespaces",
    "user/max_mnt_namespaces",
    "user/max_net_namespaces",
    "user/max_pid_namespaces",
    "user/max_time_namespaces",
    "user/max_user_namespaces",
    "user/max_uts_namespaces",
    "vm/max_map_count",
];

/// The host has this sysctl only once it has loaded the module.
const CONNTRACK_MAX: &str = "net/netfilter/nf_conntrack_max";
/// Its default on a host with more than 4 GiB. A guest gets at least this, so that the limits, and with them the
/// templates, do not change when the host loads the module.
const MIN_CONNTRACK_MAX: u64 = 262_144;

/// The resource limits that a container inherits from its shim, unless its spec sets them.
/// Each has its name in a systemd unit beside it.
const RESOURCES: [(Resource, &str); 5] = [
    (Resource::Nofile, "LimitNOFILE"),
    (Resource::Nproc, "LimitNPROC"),
    (Resource::Sigpending, "LimitSIGPENDING"),
    (Resource::Memlock, "LimitMEMLOCK"),
    (Resource::Msgqueue, "LimitMSGQUEUE"),
];

/// Returns the host's limits. A sysctl that the host's kernel lacks is left out.
pub fn of_host() -> KernelLimits {
    let conntrack_max = read_sysctl(CONNTRACK_MAX).and_then(|sysctl| sysctl.value.parse().ok());
    let conntrack_max = conntrack_max.unwrap_or(0).max(MIN_CONNTRACK_MAX);
    let mut sysctls: Vec<_> = SYSCTLS.into_iter().filter_map(read_sysctl).collect();
    sysctls.push(Setting { name: CONNTRACK_MAX.into(), value: conntrack_max.to_string() });
    KernelLimits { sysctls, rlimits: RESOURCES.map(|(resource, _)| read_rlimit(resource)).into() }
}

/// Gives this process the resource limits that a shim gets from a containerd in the systemd unit `unit`.
///
/// containerd's own process does not show them, because Go raises its limit on open files and lowers it again for its children.
pub fn adopt_from_unit(unit: &str) -> io::Result<()> {
    let output = Command::new("systemctl").args(["show", "--", unit]).output()?;
    let properties = String::from_utf8_lossy(&output.stdout);
    let max_open_files = read_sysctl("fs/nr_open").and_then(|sysctl| sysctl.value.parse::<u64>().ok());
    for (resource, name) in RESOURCES {
        let [current, maximum] = ["Soft=", "="].map(|suffix| {
            let value = properties.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(suffix))?;
            // The value `infinity` becomes `None`. For open files, systemd takes the kernel's maximum instead.
            let ceiling = max_open_files.filter(|_| resource == Resource::Nofile);
            Some(value.parse().ok().into_iter().chain(ceiling).min())
        });
        if let (Some(current), Some(maximum)) = (current, maximum) {
            setrlimit(resource, rustix::process::Rlimit { current, maximum })?;
        }
    }
    Ok(())
}

fn read_sysctl(name: &str) -> Option<Setting> {
    let value = fs::read_to_string(Path::new("/proc/sys").join(name)).ok()?;
    Some(Setting { name: name.into(), value: value.trim().into() })
}

fn read_rlimit(resource: Resource) -> Rlimit {
    let limit = getrlimit(resource);
    Rlimit {
        resource: resource as u32,
        soft: limit.current.unwrap_or(u64::MAX),
        hard: limit.maximum.unwrap_or(u64::MAX),
    }
}
