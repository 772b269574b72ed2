//! The resource limits that a container has now.

use smolder_proto::Setting;

use crate::spec::{Bandwidth, ContainerSpec, Resources};

/// The values of a cgroup's files when it has no limit.
const NO_LIMITS: [(&str, &str); 5] = [
    ("memory.max", "max"),
    ("memory.high", "max"),
    ("memory.low", "0"),
    ("pids.max", "max"),
    ("cpu.max", "max"),
];

pub struct Limits {
    /// The files of the container's cgroup in the guest, as they were last written.
    guest_files: Vec<Setting>,
    /// The settings that are enforced on the host. For a pod container, these are its CPU sets.
    host_files: Vec<Setting>,
    bandwidth: Bandwidth,
    memory: Option<u64>,
    oom_score_adj: i32,
}

/// Adds `new` to `settings`, in the place of settings with the same names.
fn merge(settings: &mut Vec<Setting>, new: &[Setting]) {
    settings.retain(|old| new.iter().all(|new| new.name != old.name));
    settings.extend_from_slice(new);
}

impl Limits {
    pub(super) fn new(spec: &ContainerSpec) -> Self {
        Self {
            guest_files: spec.container.limits.clone().unwrap_or_default().files,
            host_files: spec.resources.host.clone(),
            bandwidth: spec.resources.bandwidth,
            memory: spec.resources.memory,
            oom_score_adj: spec.oom_score_adj,
        }
    }

    pub fn bandwidth(&self) -> Bandwidth {
        self.bandwidth
    }

    pub fn memory(&self) -> Option<u64> {
        self.memory
    }

    pub fn oom_score_adj(&self) -> i32 {
        self.oom_score_adj
    }

    pub fn host_files(&self) -> &[Setting] {
        &self.host_files
    }

    /// Returns the limits for a new guest.
    pub fn for_new_guest(&self) -> smolder_proto::Limits {
        smolder_proto::Limits { files: self.guest_files.clone() }
    }

    /// Returns the limits for a guest from a checkpoint. They lift each limit that the checkpoint may have and that
    /// the container does not.
    pub fn for_restored_guest(&self) -> smolder_proto::Limits {
        let mut files =
            Vec::from(NO_LIMITS.map(|(name, value)| Setting { name: name.into(), value: value.into() }));
        merge(&mut files, &self.guest_files);
        smolder_proto::Limits { files }
    }

    /// Records the part of an update that is enforced on the host.
    pub fn update_host(&mut self, update: &Resources) {
        merge(&mut self.host_files, &update.host);
    }

    /// Records the part of an update that is enforced in the guest.
    pub fn update_guest(&mut self, update: &Resources) {
        merge(&mut self.guest_files, &update.guest.files);
        self.bandwidth = update.bandwidth;
        self.memory = update.memory.or(self.memory);
    }
}
