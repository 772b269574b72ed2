//! What the specs of a pod have that others do not. containerd's CRI plugin makes them: one for the
//! sandbox, whose container only holds the namespaces, and one for each member.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use oci_spec::runtime::{LinuxNamespaceType as Kind, Spec};
use smolder_config::{PodResources, Size};

use super::namespace;
use crate::error::{Context, Error, Result};

const TMPFS: u64 = 0x0102_1994;
const EMPTY_DIRS: &str = "kubernetes.io~empty-dir";

fn annotation<'a>(spec: &'a Spec, name: &str) -> Option<&'a str> {
    spec.annotations().as_ref()?.get(&format!("io.kubernetes.cri.{name}")).map(String::as_str)
}

pub fn is_sandbox(spec: &Spec) -> bool {
    annotation(spec, "container-type") == Some("sandbox")
}

pub fn sandbox_id(spec: &Spec) -> Option<&str> {
    annotation(spec, "sandbox-id")
}

pub fn kubernetes_namespace(spec: &Spec) -> Option<&str> {
    annotation(spec, "sandbox-namespace").filter(|_| is_sandbox(spec))
}

/// `namespace/pod`
pub fn name(spec: &Spec) -> Option<String> {
    Some(format!("{}/{}", annotation(spec, "sandbox-namespace")?, annotation(spec, "sandbox-name")?))
}

pub fn resources(spec: &Spec, ceiling: Option<u64>) -> PodResources {
    let number = |name| annotation(spec, name)?.parse::<u64>().ok().filter(|&number| number > 0);
    let bandwidth = number("sandbox-cpu-quota").zip(number("sandbox-cpu-period"));
    PodResources {
        cpu_request: number("sandbox-cpu-shares").map_or(0, |shares| shares.div_ceil(1024)),
        cpu_limit: bandwidth.map(|(quota, period)| quota.div_ceil(period)),
        memory_limit: number("sandbox-memory"),
        ceiling,
    }
}

/// In the words of a pod's manifest, since this shows in `kubectl describe`.
pub fn refuse_the_hosts(spec: &Spec) -> Result<()> {
    for (kind, field) in [(Kind::Network, "hostNetwork"), (Kind::Pid, "hostPID"), (Kind::Ipc, "hostIPC")] {
        if namespace(spec, kind).is_none() {
            return Err(Error::Unsupported(format!(
                "{field}: the pod runs in a VM, and that namespace is outside it"
            )));
        }
    }
    Ok(())
}

/// The one that CNI has set up.
pub fn network(spec: &Spec) -> Result<Option<File>> {
    let Some(Some(path)) = namespace(spec, Kind::Network) else { return Ok(None) };
    let open = || Ok::<_, std::io::Error>((File::open(path)?, fs::metadata("/proc/self/ns/net")?.ino()));
    let (network, hosts) = open().context("open the pod's network namespace")?;
    if network.metadata().is_ok_and(|status| status.ino() == hosts) {
        return Err(Error::Unsupported("the host's network namespace, which is outside the VM".into()));
    }
    Ok(Some(network))
}

/// The PID of the task whose namespace of this kind a member joins.
pub fn joined(spec: &Spec, kind: Kind) -> Result<Option<u32>> {
    let Some(Some(path)) = namespace(spec, kind) else { return Ok(None) };
    let pid = path.strip_prefix("/proc").ok().and_then(|rest| rest.iter().next()?.to_str()?.parse().ok());
    pid.map(Some).ok_or_else(|| Error::Unsupported(format!("joining {path:?}, which is outside the VM")))
}

/// What becomes of a bind mount's source.
#[derive(Debug, PartialEq)]
pub enum Volume {
    Share,
    /// It is the pod's own, so the guest may write to it even if this container may not.
    EmptyDir,
    /// A tmpfs in the guest takes the place of one on the host.
    Scratch {
        source: String,
        options: String,
    },
}

/// Only kubelet writes to the host's tmpfs, and only the folders of subPaths.
fn find(folder: &Path, inode: u64) -> Option<PathBuf> {
    if fs::symlink_metadata(folder).ok().filter(fs::Metadata::is_dir)?.ino() == inode {
        return Some(folder.into());
    }
    fs::read_dir(folder).ok()?.flatten().find_map(|entry| find(&entry.path(), inode))
}

/// Goes by kubelet's layout: `POD/volumes/PLUGIN/NAME` and `POD/volume-subpaths/NAME/CONTAINER/NUMBER`.
pub fn volume(source: &Path, spec: &Spec, most: Size) -> Result<Volume> {
    let is = |folder: &Path, name| {
        annotation(spec, name).is_some_and(|name| folder.file_name() == Some(name.as_ref()))
    };
    let above: Vec<_> = source.ancestors().collect();
    let root = match above[..] {
        [_, plugin, _, pod, ..] if plugin.ends_with(EMPTY_DIRS) && is(pod, "sandbox-uid") => source.into(),
        [_, parent, ..] if is(parent, "sandbox-id") && source.ends_with("shm") => source.into(),
        [_, _, name, kind, pod, ..] if kind.ends_with("volume-subpaths") && is(pod, "sandbox-uid") => {
            pod.join("volumes").join(EMPTY_DIRS).join(name.file_name().unwrap_or_default())
        }
        _ => return Ok(Volume::Share),
    };
    let (Ok(top), Ok(filesystem)) = (fs::metadata(&root), rustix::fs::statfs(&root)) else {
        return Ok(Volume::Share);
    };
    let is_own_mount = fs::metadata(root.join("..")).is_ok_and(|parent| parent.dev() != top.dev());
    if filesystem.f_type.cast_unsigned() != TMPFS || !is_own_mount {
        return Ok(if root == source { Volume::EmptyDir } else { Volume::Share });
    }
    let found = fs::metadata(source).ok().and_then(|part| find(&root, part.ino()));
    let path = found.as_ref().and_then(|found| found.strip_prefix(&root).ok()?.to_str());
    let path = path.ok_or_else(|| Error::Invalid(format!("{source:?} is not a folder of its volume")))?;
    let size = filesystem.f_blocks.saturating_mul(filesystem.f_bsize.cast_unsigned());
    let size = if size == 0 { most.0 } else { size.min(most.0) };
    Ok(Volume::Scratch {
        source: format!("{}/{path}", top.dev()),
        options: format!("size={size},mode={:o},uid={},gid={}", top.mode() & 0o7777, top.uid(), top.gid()),
    })
}
