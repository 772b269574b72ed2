//! The parts of a spec that only Kubernetes pods have.
//!
//! containerd's CRI plugin writes one spec for the sandbox (pause) container, which only holds the pod's
//! namespaces, and one for each pod container.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use oci_spec::runtime::LinuxNamespaceType::{self, Ipc, Network, Pid};
use oci_spec::runtime::Spec;
use smolder_config::{PodResources, Size};

use super::oci::{Namespace, annotation, namespace};
use super::share::Share;
use crate::error::{Context, Error, Result};

/// The name of the directory in which kubelet keeps a pod's emptyDir volumes.
const EMPTY_DIR_PLUGIN: &str = "kubernetes.io~empty-dir";
/// The CPU shares that Kubernetes gives for a request of one CPU.
const SHARES_PER_CPU: u64 = 1024;

fn cri_annotation<'a>(spec: &'a Spec, name: &str) -> Option<&'a str> {
    annotation(spec, &format!("io.kubernetes.cri.{name}"))
}

/// Returns whether `spec` is for a pod's sandbox (pause) container.
pub fn is_sandbox(spec: &Spec) -> bool {
    cri_annotation(spec, "container-type") == Some("sandbox")
}

/// Returns the ID of the sandbox that a pod's container belongs to.
pub fn sandbox_id(spec: &Spec) -> Option<&str> {
    cri_annotation(spec, "sandbox-id")
}

/// Returns the pod's Kubernetes namespace, if `spec` is for a pod's sandbox (pause) container.
pub fn kubernetes_namespace(spec: &Spec) -> Option<&str> {
    cri_annotation(spec, "sandbox-namespace").filter(|_| is_sandbox(spec))
}

/// Returns the directory of the pod's logs, in which each container has a directory with the container's name.
pub fn log_dir(spec: &Spec) -> Option<PathBuf> {
    cri_annotation(spec, "sandbox-log-directory").map(PathBuf::from).filter(|dir| dir.is_absolute())
}

pub fn container_name(spec: &Spec) -> Option<&str> {
    cri_annotation(spec, "container-name").filter(|name| !name.contains(['/', '.']))
}

/// Returns the name by which a pod container's manifest refers to its image.
pub fn image_name(spec: &Spec) -> Option<&str> {
    cri_annotation(spec, "image-name")
}

/// Returns the UID of the pod's Kubernetes object.
pub fn uid(spec: &Spec) -> Option<&str> {
    cri_annotation(spec, "sandbox-uid")
}

/// Returns the directory of the emptyDirs of the pod with this UID, if `source` is one of kubelet's files for that pod.
pub fn empty_dirs_beside(source: &Path, uid: &str) -> Option<PathBuf> {
    let pod = source.ancestors().filter(|dir| dir.file_name() == Some(uid.as_ref())).last()?;
    Some(pod.join("volumes").join(EMPTY_DIR_PLUGIN))
}

/// Returns the name of the emptyDir that `share` has as a whole, if the share has the usual options.
pub fn empty_dir_name(share: &Share) -> Option<&str> {
    let is_usual =
        share.source.parent()?.ends_with(EMPTY_DIR_PLUGIN) && !share.follows_host && !share.readonly;
    share.source.file_name()?.to_str().filter(|_| is_usual)
}

/// Returns whether `source` holds a `VOLUME` of an image. containerd keeps such a volume at `CRI/containers/ID/volumes/NAME`.
pub fn is_image_volume(source: &Path) -> bool {
    source.ancestors().nth(3).is_some_and(|dir| dir.ends_with("io.containerd.grpc.v1.cri/containers"))
}

/// Returns the pod's name in the form `NAMESPACE/POD`.
pub(super) fn name(spec: &Spec) -> Option<String> {
    Some(format!("{}/{}", cri_annotation(spec, "sandbox-namespace")?, cri_annotation(spec, "sandbox-name")?))
}

/// Returns the sums of the requests and limits of the pod's containers. `ceiling` is the host's memory limit for
/// the whole pod.
pub(super) fn resources(spec: &Spec, ceiling: Option<u64>) -> PodResources {
    let number = |name| cri_annotation(spec, name)?.parse::<u64>().ok().filter(|&number| number > 0);
    let bandwidth = number("sandbox-cpu-quota").zip(number("sandbox-cpu-period"));
    PodResources {
        cpu_request: number("sandbox-cpu-shares").map_or(0, |shares| shares.div_ceil(SHARES_PER_CPU)),
        cpu_limit: bandwidth.map(|(quota, period)| quota.div_ceil(period)),
        memory_limit: number("sandbox-memory"),
        ceiling,
    }
}

/// Refuses a pod that shares one of the host's namespaces. The message names the field of the pod's manifest,
/// because users read it in `kubectl describe`.
pub(super) fn refuse_host_namespaces(spec: &Spec) -> Result<()> {
    for (kind, field) in [(Network, "hostNetwork"), (Pid, "hostPID"), (Ipc, "hostIPC")] {
        if namespace(spec, kind) == Namespace::Host {
            return Err(Error::Unsupported(format!(
                "{field}: the pod runs in a VM, and that namespace is outside it"
            )));
        }
    }
    Ok(())
}

/// Opens the network namespace that CNI has set up, if the spec names one.
pub(super) fn open_network_namespace(spec: &Spec) -> Result<Option<File>> {
    const ACTION: &str = "open the pod's network namespace";
    let Namespace::Join(path) = namespace(spec, Network) else { return Ok(None) };
    let network = File::open(path).context(ACTION)?;
    let host_inode = fs::metadata("/proc/self/ns/net").context(ACTION)?.ino();
    if network.metadata().is_ok_and(|metadata| metadata.ino() == host_inode) {
        return Err(Error::Unsupported("the host's network namespace, which is outside the VM".into()));
    }
    Ok(Some(network))
}

/// Returns the PID of the task whose namespace of this type a pod container joins, from `/proc/PID/ns/TYPE`.
pub(super) fn namespace_owner(spec: &Spec, kind: LinuxNamespaceType) -> Result<Option<u32>> {
    let Namespace::Join(path) = namespace(spec, kind) else { return Ok(None) };
    let pid = path.strip_prefix("/proc").ok().and_then(|rest| rest.iter().next()?.to_str()?.parse().ok());
    pid.map(Some).ok_or_else(|| Error::Unsupported(format!("joining {path:?}, which is outside the VM")))
}

/// Returns whether the directory `source` is deleted with the pod: an emptyDir, a subPath of one, or an image's `VOLUME`.
pub(super) fn is_deleted_with_pod(source: &Path, spec: &Spec) -> bool {
    is_image_volume(source) || pod_volume_root(source, spec).is_some_and(|root| root.is_dir())
}

/// What the source of a bind mount is, which decides how the guest gets it.
#[derive(Debug, PartialEq)]
pub(super) enum BindSource {
    /// An ordinary host path, which becomes a share.
    HostPath,
    /// An emptyDir on the host's disk, which becomes a share. The emptyDir belongs to the whole pod, so the guest
    /// may write to the share even if this container mounts it read-only.
    EmptyDir,
    /// One of the pod's tmpfs mounts on the host, which a tmpfs in the guest replaces.
    Tmpfs {
        /// `NAME/PATH`: the name is the same in every pod that has the volume, and the path is a subPath in the tmpfs.
        source: String,
        /// The mount options of the guest's tmpfs.
        options: String,
    },
}

/// Classifies the source of a bind mount. `max_size` bounds the size of a tmpfs.
pub(super) fn classify_source(source: &Path, spec: &Spec, max_size: Size) -> Result<BindSource> {
    let Some(root) = pod_volume_root(source, spec) else { return Ok(BindSource::HostPath) };
    let (Ok(metadata), Ok(filesystem)) = (fs::metadata(&root), rustix::fs::statfs(&root)) else {
        return Ok(BindSource::HostPath);
    };
    let is_mount_point = fs::metadata(root.join("..")).is_ok_and(|parent| parent.dev() != metadata.dev());
    if filesystem.f_type != libc::TMPFS_MAGIC || !is_mount_point {
        return Ok(if root == source { BindSource::EmptyDir } else { BindSource::HostPath });
    }

    // Kubelet bind-mounts a subPath elsewhere, so only its inode tells which directory of the volume it is.
    let dir = fs::metadata(source).ok().and_then(|metadata| find_dir(&root, metadata.ino()));
    let sub_path = dir.as_ref().and_then(|dir| dir.strip_prefix(&root).ok()?.to_str());
    let sub_path =
        sub_path.ok_or_else(|| Error::Invalid(format!("{source:?} is not a directory of its volume")))?;
    let size = match filesystem.f_blocks.saturating_mul(filesystem.f_bsize.cast_unsigned()) {
        0 => max_size.0,
        host_size => host_size.min(max_size.0),
    };
    let mode = metadata.mode() & 0o7777;
    let is_empty_dir = root.parent().is_some_and(|plugin| plugin.ends_with(EMPTY_DIR_PLUGIN));
    let prefix = if is_empty_dir { "empty-dir-" } else { "" };
    Ok(BindSource::Tmpfs {
        source: format!("{prefix}{}/{sub_path}", root.file_name().unwrap_or_default().display()),
        options: format!("size={size},mode={mode:o},uid={},gid={}", metadata.uid(), metadata.gid()),
    })
}

/// Returns the root of the pod's own Kubernetes volume that `source` would be part of, judging by the path alone.
///
/// Kubelet keeps a volume at `POD/volumes/PLUGIN/NAME`, and a subPath at `POD/volume-subpaths/NAME/CONTAINER/NUMBER`.
/// containerd keeps the pod's `/dev/shm` at `SANDBOX/shm`.
fn pod_volume_root(source: &Path, spec: &Spec) -> Option<PathBuf> {
    let is_named_by = |dir: &Path, annotation| {
        cri_annotation(spec, annotation).is_some_and(|name| dir.file_name() == Some(name.as_ref()))
    };
    match source.ancestors().collect::<Vec<_>>()[..] {
        [_, plugin, _, pod, ..] if plugin.ends_with(EMPTY_DIR_PLUGIN) && is_named_by(pod, "sandbox-uid") => {
            Some(source.into())
        }
        [_, sandbox, ..] if is_named_by(sandbox, "sandbox-id") && source.ends_with("shm") => {
            Some(source.into())
        }
        [_, _, volume, subpaths, pod, ..]
            if subpaths.ends_with("volume-subpaths") && is_named_by(pod, "sandbox-uid") =>
        {
            Some(pod.join("volumes").join(EMPTY_DIR_PLUGIN).join(volume.file_name().unwrap_or_default()))
        }
        _ => None,
    }
}

/// Searches the tree at `dir` for the directory with this inode number.
///
/// The search needs no bound, because only kubelet writes to the host's tmpfs, and only the directories of subPaths.
fn find_dir(dir: &Path, inode: u64) -> Option<PathBuf> {
    if fs::symlink_metadata(dir).ok().filter(fs::Metadata::is_dir)?.ino() == inode {
        return Some(dir.into());
    }
    fs::read_dir(dir).ok()?.flatten().find_map(|entry| find_dir(&entry.path(), inode))
}
