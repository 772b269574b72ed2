//! Makes the container of a new sandbox.
//!
//! The spec is that of `ctr run`, so a checkpoint of such a container fits it. A client chooses only the image, the size,
//! the environment and the network rules. Nothing that it sends becomes a mount, a capability or an annotation's name.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};
use smolder_config::names::RUNTIME;
use smolder_config::{Config, MIB, installation, name_servers};
use smolder_containerd::{Any, Container, Runtime};
use smolder_node::images::Image;
use smolder_proto::{BUILT_IN_INIT, DEFAULT_USER_VARIABLE};

use crate::error::{Error, Result};
use crate::record::{EXTENSION, Record};

/// The profile that has the network rules and the idle time of every sandbox.
pub const PROFILE: (&str, &str) = ("smolder.profile", "agent");
const SPEC_TYPE: &str = "types.containerd.io/opencontainers/runtime-spec/1/Spec";
/// All sandboxes have one hostname, so that a clone's `/etc/hosts` stays true.
const HOSTNAME: &str = "sandbox";
const DEFAULT_PATH: &str = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// A container of more than 4 MiB could be stored but not read, and would break every listing of its namespace.
const MAX_SPEC_BYTES: usize = 1 << 20;
const HOOK_TIMEOUT_SECONDS: u32 = 120;
const CAPABILITIES: &str = "CHOWN DAC_OVERRIDE FSETID FOWNER MKNOD NET_RAW SETGID SETUID SETFCAP SETPCAP \
    NET_BIND_SERVICE SYS_CHROOT KILL AUDIT_WRITE";
/// The destination, the type, the source and the options of each mount.
const MOUNTS: [[&str; 4]; 7] = [
    ["/proc", "proc", "proc", "nosuid,noexec,nodev"],
    ["/dev", "tmpfs", "tmpfs", "nosuid,strictatime,mode=755,size=65536k"],
    ["/dev/pts", "devpts", "devpts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5"],
    ["/dev/shm", "tmpfs", "shm", "nosuid,noexec,nodev,mode=1777,size=65536k"],
    ["/dev/mqueue", "mqueue", "mqueue", "nosuid,noexec,nodev"],
    ["/sys", "sysfs", "sysfs", "nosuid,noexec,nodev,ro"],
    ["/run", "tmpfs", "tmpfs", "nosuid,strictatime,mode=755,size=65536k"],
];
const MASKED_PATHS: [&str; 3] = ["/proc/kcore", "/proc/keys", "/sys/firmware"];
const READONLY_PATHS: [&str; 5] = ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"];

/// What a sandbox starts from.
#[derive(Clone)]
pub struct Origin {
    pub image: Image,
    pub checkpoint: Option<String>,
}

pub fn container(config: &Config, namespace: &str, record: &Record, origin: &Origin) -> Result<Container> {
    let mounts = MOUNTS.map(|[destination, kind, source, options]| {
        json!({"destination": destination, "type": kind, "source": source, "options": Vec::from_iter(options.split(','))})
    });
    let hook = json!([{
        "path": installation::prefix().join("bin/smolder"),
        "args": ["smolder", "--namespace", namespace, "network-hook"],
        "timeout": HOOK_TIMEOUT_SECONDS,
    }]);
    let namespaces = ["pid", "ipc", "uts", "mount", "network"].map(|kind| json!({"type": kind}));
    let spec = json!({
        "ociVersion": "1.2.0",
        "process": process(config, record, &origin.image),
        "root": {"path": "rootfs"},
        "hostname": HOSTNAME,
        "mounts": mounts,
        "hooks": {"createRuntime": hook, "poststop": hook},
        "annotations": annotations(record, origin)?,
        "linux": {
            "cgroupsPath": format!("/{namespace}/{}", record.id),
            "namespaces": namespaces,
            "resources": {"devices": [{"allow": false, "access": "rwm"}]},
            "maskedPaths": MASKED_PATHS,
            "readonlyPaths": READONLY_PATHS,
        },
    });
    let spec = spec.to_string();
    if spec.len() > MAX_SPEC_BYTES {
        return Err(Error::invalid("the image's configuration is larger than 1 MiB"));
    }
    Ok(Container {
        id: record.id.clone(),
        image: origin.image.reference.clone(),
        runtime: Some(Runtime { name: RUNTIME.into(), options: None }),
        spec: Some(Any { type_url: SPEC_TYPE.into(), value: spec.into() }),
        snapshotter: origin.image.snapshotter.clone(),
        snapshot_key: record.id.clone(),
        extensions: [(EXTENSION.into(), record.to_extension())].into(),
        ..Container::default()
    })
}

/// The init process runs as root, and so does the command server. The image's user is the default for commands.
fn process(config: &Config, record: &Record, image: &Image) -> Value {
    let name_servers = name_servers::of_host().into_iter().chain(config.network.resolvers.iter().copied());
    let args: Vec<_> =
        [BUILT_IN_INIT.into()].into_iter().chain(name_servers.map(|server| server.to_string())).collect();
    let mut env = vec![DEFAULT_PATH.to_owned()];
    env.extend(image.config.env.iter().flatten().cloned());
    let user = image.config.user.iter().filter(|user| !user.is_empty());
    env.extend(user.map(|user| format!("{DEFAULT_USER_VARIABLE}={user}")));
    env.extend(record.env.iter().map(|(name, value)| format!("{name}={value}")));
    let capabilities: Vec<_> = CAPABILITIES.split(' ').map(|name| format!("CAP_{name}")).collect();
    json!({
        "user": {"uid": 0, "gid": 0},
        "args": args,
        "env": env,
        "cwd": Path::new("/").join(image.config.working_dir.as_deref().unwrap_or_default()),
        "capabilities": {"bounding": capabilities, "effective": capabilities, "permitted": capabilities},
    })
}

fn annotations(record: &Record, origin: &Origin) -> Result<BTreeMap<&'static str, String>> {
    let rules = record.network.rules()?;
    let annotations = [
        (PROFILE.0, Some(PROFILE.1.into())),
        // A client that has started a background job expects it to go on, whether or not the client stays connected.
        ("smolder.standby.timers", Some("always".into())),
        ("smolder.cpus", Some(record.size.cpus.to_string())),
        ("smolder.memory", Some((u64::from(record.size.memory_mib) * MIB).to_string())),
        ("smolder.upper.size", Some(record.size.disk_bytes.to_string())),
        ("smolder.network.allow", rules.allow),
        ("smolder.network.deny", rules.deny),
        ("smolder.from", origin.checkpoint.clone()),
    ];
    Ok(annotations.into_iter().filter_map(|(name, value)| Some((name, value?))).collect())
}
