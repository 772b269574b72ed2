//! The record in the bundle that lets the shim's `delete` command clean up after a killed shim.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use smolder_store::layout::snapshot::{SAVE_SOCKET, SUSPEND_RECORD};
use smolder_store::{ignore_not_found, write_atomically};
use smolder_vm_snapshot::StateDir;

use super::cgroup::Cgroup;
use super::dirs::{
    DELETED_FILES, INSPECTION, JAIL, OLD_JAIL, PAGERS, SUCCESSOR_JAIL, TEMPORARY_SNAPSHOT, remove_tree,
};
use super::shim_cgroup::ShimCgroup;
use crate::error::{Context, Result};

/// The name of the record in the bundle.
const RECORD_FILE: &str = "smolder.json";
/// This link in the bundle of a pod with `smolder.resume` leads to the directory of the pod's state.
const STATE_LINK: &str = "smolder-state";
/// The parent of all template cgroups.
const TEMPLATE_CGROUPS: &str = "smolder/templates";

/// Every resource of a sandbox that would outlast a killed shim.
///
/// The record is written before any of the resources exists, so that `delete` can always release them.
#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "format", rename = "smolder-footprint-1")]
pub struct CleanupRecord {
    bundle: PathBuf,
    /// The sandbox's directory, inside the container's containerd snapshot.
    #[serde(rename = "folder")]
    pub dir: PathBuf,
    /// The cgroup of the sandbox's processes on the host.
    pub cgroup: Cgroup,
    /// The cgroup in which a pod boots a template. All of the node's sandboxes may be waiting for that template,
    /// so the boot must not be slowed by the pod's own limits.
    #[serde(rename = "workshop")]
    template_cgroup: Option<Cgroup>,
    /// The cgroup of the shim itself. A shim of release 0.1.0 has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) shim_cgroup: Option<ShimCgroup>,
}

impl CleanupRecord {
    /// Writes the record of a new sandbox to its `bundle`.
    pub fn record(bundle: &Path, dir: PathBuf, cgroup: Cgroup, is_pod: bool) -> Result<Self> {
        let name = Path::new(dir.file_name().unwrap_or_default());
        let template_cgroup =
            is_pod.then(|| Cgroup::claim(&Path::new(TEMPLATE_CGROUPS).join(name))).transpose()?;
        let shim_cgroup = Some(ShimCgroup::new(name)?);
        let record = Self { bundle: bundle.into(), dir, cgroup, template_cgroup, shim_cgroup };
        let json = serde_json::to_vec(&record).context("write to the bundle")?;
        write_atomically(&bundle.join(RECORD_FILE), &json).context("write to the bundle")?;
        Ok(record)
    }

    /// Reads the record in `bundle`. Returns `None` if none was written, or if it has been released.
    pub fn recorded_in(bundle: &Path) -> Result<Option<Self>> {
        let json = match fs::read(bundle.join(RECORD_FILE)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            read => read.context("read the bundle")?,
        };
        serde_json::from_slice(&json).context("read the bundle")
    }

    /// Records which name of `smolder.resume` the sandbox has.
    pub fn record_state_dir(&self, dir: &StateDir) -> Result<()> {
        std::os::unix::fs::symlink(dir.path(), self.bundle.join(STATE_LINK)).context("write to the bundle")
    }

    /// Returns what [`Self::record_state_dir`] has recorded in `bundle`, if anything.
    pub fn state_dir_recorded_in(bundle: &Path) -> Option<StateDir> {
        StateDir::at(bundle.join(STATE_LINK).read_link().ok()?)
    }

    /// Returns the record of an inspection VM, which shares the sandbox's cgroup and has a subdirectory of its
    /// directory. Nothing is written, because releasing the sandbox also releases the inspection VM.
    pub(super) fn for_inspection(&self, name: &str) -> Self {
        Self { dir: self.dir.join(INSPECTION).join(name), ..self.clone() }
    }

    /// Returns whether the sandbox's directory holds a suspended VM.
    pub fn has_suspended_vm(&self) -> bool {
        self.dir.join(SUSPEND_RECORD).exists()
    }

    /// Removes the sandbox's directory, except for a suspended VM in it.
    ///
    /// The container's next start resumes that VM, which is removed together with the container's containerd
    /// snapshot.
    pub(super) fn clear_dir(&self) -> Result<()> {
        if !self.has_suspended_vm() {
            return remove_tree(&self.dir);
        }
        for name in [JAIL, OLD_JAIL, SUCCESSOR_JAIL, TEMPORARY_SNAPSHOT, INSPECTION, PAGERS, DELETED_FILES] {
            remove_tree(&self.dir.join(name))?;
        }
        ignore_not_found(fs::remove_file(self.dir.join(SAVE_SOCKET))).context("remove the sandbox's socket")
    }

    /// Returns the cgroup in which to boot a template: a new one for a pod, and otherwise the sandbox's own.
    pub async fn create_template_cgroup(&self) -> Result<&Cgroup> {
        let Some(cgroup) = &self.template_cgroup else { return Ok(&self.cgroup) };
        cgroup.create().await?;
        Ok(cgroup)
    }

    /// Kills the processes in a pod's template cgroup, and removes the cgroup if it exists.
    pub fn remove_template_cgroup(&self) -> Result<()> {
        self.template_cgroup.as_ref().map_or(Ok(()), Cgroup::destroy)
    }

    /// Kills the processes left in the cgroups, and removes the cgroups, the directory and the record. Blocks.
    pub fn release(&self) -> Result<()> {
        // The template cgroup is removed even if the sandbox's cgroup cannot be.
        self.cgroup.destroy().and(self.remove_template_cgroup())?;
        self.clear_dir()?;
        self.shim_cgroup.as_ref().map(ShimCgroup::remove).transpose()?;
        // The next container of this name may get the same cgroup, which a later `delete` must not kill.
        ignore_not_found(fs::remove_file(self.bundle.join(RECORD_FILE))).context("write to the bundle")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_record_keeps_its_stored_field_names() {
        let stored = json!({
            "format": "smolder-footprint-1",
            "bundle": "/run/bundle",
            "folder": "/snapshot/sandboxes/pod",
            "cgroup": {"path": "/sys/fs/cgroup/a.slice/p-n.scope", "scope": {"slice": "a.slice", "unit": "p-n.scope"}},
            "workshop": {"path": "/sys/fs/cgroup/smolder/templates/pod", "scope": null},
        });
        let record: CleanupRecord = serde_json::from_value(stored.clone()).unwrap();
        assert_eq!(serde_json::to_value(record).unwrap(), stored);
    }
}
