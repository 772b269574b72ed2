//! What is known of one sandbox. A serialized [`Sandbox`] is the released `--json` object.

use std::time::Instant;

use serde::{Serialize, Serializer};
use smolder_config::VmSize;
use smolder_proto::Access;
use smolder_proto::control::{self, Description, Wakening};

use crate::key::Key;

/// A sandbox as it was at one instant.
#[derive(Clone, Debug, Serialize)]
pub struct Sandbox {
    /// The containerd namespace and the ID.
    #[serde(flatten)]
    pub key: Key,
    /// The nerdctl name, or a pod's `namespace/pod`.
    pub name: Option<String>,
    /// The state.
    pub state: State,
    /// What the shim reported.
    #[serde(flatten)]
    pub stats: Stats,
    /// Why the shim did not answer, if the state is [`State::Unreachable`].
    #[serde(skip)]
    pub unreachable_reason: Option<String>,
    /// When the shim answered. Each sandbox has its own time, since a slow shim stretches a listing over
    /// seconds.
    #[serde(skip)]
    pub observed_at: Instant,
}

/// What a shim reports of its sandbox. Every field is `None` if no shim answered.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Stats {
    /// The task's PID on the host.
    pub pid: Option<u32>,
    /// The number of vCPUs.
    pub cpus: Option<u32>,
    /// The size of the guest's memory.
    pub guest_memory_bytes: Option<u64>,
    /// The smallest size of the guest's memory, if that size can change.
    pub guest_memory_min_bytes: Option<u64>,
    /// The largest size of the guest's memory, if that size can change.
    pub guest_memory_max_bytes: Option<u64>,
    /// The memory that the containers use in the guest.
    pub memory_bytes: Option<u64>,
    /// The part of that memory which holds files.
    #[serde(skip)]
    pub file_memory_bytes: Option<u64>,
    /// The CPU time that the containers have used in the guest.
    pub cpu_micros: Option<u64>,
    /// The space used in the upper.
    pub upper_bytes: Option<u64>,
    /// The inodes used in the upper.
    pub upper_inodes: Option<u64>,
    /// The size of the upper.
    pub upper_limit_bytes: Option<u64>,
    /// The most inodes that the upper can have.
    pub upper_limit_inodes: Option<u64>,
    /// The memory that the sandbox uses on the host.
    pub host_memory_bytes: Option<u64>,
    /// The disk space that only the sandbox's VM snapshot holds.
    pub snapshot_bytes: Option<u64>,
    /// The idle time after which the sandbox goes into standby.
    pub standby_after_millis: Option<u64>,
    /// What last kept the sandbox out of standby, if it is running.
    pub awake_reason: Option<String>,
    /// The time at which `smolder.ttl` runs out.
    pub deadline_unix_millis: Option<u64>,
    /// How often the sandbox went into standby or was paused.
    pub sleeps: Option<u64>,
    /// How often the sandbox woke or was resumed.
    pub wakes: Option<u64>,
    /// How many packets and DNS queries the network rules have denied.
    pub network_denials: Option<u64>,
    /// The most recent wake.
    pub last_wake: Option<Wake>,
    /// Why the last sleep, wake or background save failed, or why Smolder ended the task.
    pub failure: Option<String>,
    /// The checkpoint that the sandbox last made, was rolled back to, or started from.
    pub checkpoint: Option<String>,
    /// Where the upper is: `tmpfs` or `disk`.
    pub upper: Option<&'static str>,
    /// How much of the upper stays in memory, if the rest spills.
    pub upper_memory_bytes: Option<u64>,
    /// The disk space that the spill file takes.
    pub spill_bytes: Option<u64>,
    /// The most time by which the host's copy of the upper lags.
    pub upper_sync_millis: Option<u64>,
    /// After a crash, the time that the container's files were restored from.
    pub files_as_of_unix_millis: Option<u64>,
    /// The size of the guest's swap.
    pub swap_bytes: Option<u64>,
    /// The most memory that files have taken in the guest.
    pub peak_scratch_bytes: Option<u64>,
    /// The most memory that processes have taken in the guest.
    pub peak_process_bytes: Option<u64>,
    /// A guest memory size that would hold both peaks.
    pub suggested_memory_bytes: Option<u64>,
    /// The gates on the container's paths.
    pub gates: Option<Vec<Gate>>,
    /// The attached volumes.
    pub volumes: Option<Vec<Attachment>>,
    /// The attached drives.
    pub drives: Option<Vec<Attachment>>,
    /// The container's paths of the staged directories.
    pub staged: Option<Vec<String>>,
    /// How many paths in the staged directories have changes that are not applied. Only
    /// [`count_unapplied`](crate::changes::count_unapplied) sets it.
    pub unapplied: Option<u64>,
}

/// A rule for what a container may do with a path.
#[derive(Clone, Debug, Serialize)]
pub struct Gate {
    /// The path in the container.
    pub path: String,
    /// The access, as [`access_name`] writes it.
    pub access: &'static str,
}

/// A volume or a drive that a sandbox has mounted.
#[derive(Clone, Debug, Serialize)]
pub struct Attachment {
    /// The name of the volume or drive.
    pub name: String,
    /// The mount point in the container.
    pub path: String,
    /// Whether the mount is read-only.
    pub readonly: bool,
}

/// The cause and the timings of one wake.
#[derive(Clone, Debug, Serialize)]
pub struct Wake {
    /// What woke the sandbox.
    pub cause: String,
    /// When the sandbox woke.
    pub at_unix_millis: u64,
    /// The sum of the phases' durations.
    pub total_micros: u64,
    /// The phases, in order.
    pub phases: Vec<Phase>,
}

/// One step of a wake.
#[derive(Clone, Debug, Serialize)]
pub struct Phase {
    /// The step's name.
    pub name: String,
    /// The step's duration.
    pub micros: u64,
}

/// The state of a sandbox as users see it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    /// The task is created and not started.
    Created,
    /// The guest runs.
    Running,
    /// The VM is suspended until something needs it.
    Standby,
    /// The VM is suspended until the task is resumed.
    Paused,
    /// The task has ended and is not yet deleted.
    Stopped,
    /// The VM is suspended and has no shim.
    Stored,
    /// The shim did not answer.
    Unreachable,
    /// The shim reported a state that this release does not know.
    Unknown,
}

/// Returns the word by which users name an access.
pub fn access_name(access: Access) -> &'static str {
    match access {
        Access::Allow => "allow",
        Access::ReadOnly => "ro",
        Access::Deny => "deny",
    }
}

impl State {
    /// Every state.
    pub const ALL: [Self; 8] = {
        use State::*;
        [Created, Running, Standby, Paused, Stopped, Stored, Unreachable, Unknown]
    };

    /// Returns the word by which users know the state.
    pub fn name(self) -> &'static str {
        match self {
            Self::Created => "created",
            Self::Running => "running",
            Self::Standby => "standby",
            Self::Paused => "paused",
            Self::Stopped => "stopped",
            Self::Stored => "stored",
            Self::Unreachable => "unreachable",
            Self::Unknown => "unknown",
        }
    }
}

impl Serialize for State {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

impl From<control::State> for State {
    fn from(state: control::State) -> Self {
        match state {
            control::State::Created => Self::Created,
            control::State::Running => Self::Running,
            control::State::Standby => Self::Standby,
            control::State::Paused => Self::Paused,
            control::State::Stopped => Self::Stopped,
            control::State::Unspecified => Self::Unknown,
        }
    }
}

impl Sandbox {
    fn without_stats(key: Key, state: State) -> Self {
        let stats = Stats::default();
        Self { key, name: None, state, stats, unreachable_reason: None, observed_at: Instant::now() }
    }

    /// Creates a sandbox that is suspended on disk and has no shim.
    pub fn stored(key: Key) -> Self {
        Self::without_stats(key, State::Stored)
    }

    pub(crate) fn without_task(key: Key, name: Option<String>) -> Self {
        Self { name, ..Self::without_stats(key, State::Stopped) }
    }

    /// Whether the sandbox is known to have a staged directory.
    pub fn has_staged_dirs(&self) -> bool {
        self.stats.staged.as_ref().is_some_and(|paths| !paths.is_empty())
    }

    pub(crate) fn unreachable(key: Key, reason: String) -> Self {
        Self { unreachable_reason: Some(reason), ..Self::without_stats(key, State::Unreachable) }
    }

    /// Creates a sandbox from its shim's answer.
    pub fn from_description(key: Key, description: Description) -> Self {
        let state = description.state().into();
        let name = non_empty(description.name.clone());
        Self { name, stats: description.into(), ..Self::without_stats(key, state) }
    }
}

impl From<Description> for Stats {
    fn from(description: Description) -> Self {
        let peak_scratch = description.peak_scratch_bytes;
        let peak_process = description.peak_process_bytes;
        // Processes always take some memory, so a peak of zero means that the guest has reported none.
        let has_peaks = peak_process > 0;
        Self {
            pid: Some(description.pid),
            cpus: Some(description.cpus),
            guest_memory_bytes: Some(description.guest_memory_bytes),
            guest_memory_min_bytes: description.guest_memory_min_bytes,
            guest_memory_max_bytes: description.guest_memory_max_bytes,
            memory_bytes: Some(description.memory_bytes),
            file_memory_bytes: Some(description.file_memory_bytes),
            cpu_micros: Some(description.cpu_micros),
            upper_bytes: Some(description.upper_bytes),
            upper_inodes: Some(description.upper_inodes),
            upper_limit_bytes: Some(description.upper_limit_bytes),
            upper_limit_inodes: Some(description.upper_limit_inodes),
            host_memory_bytes: Some(description.host_memory_bytes),
            snapshot_bytes: description.snapshot_bytes,
            standby_after_millis: description.standby_after_millis,
            awake_reason: non_empty(description.awake_reason),
            deadline_unix_millis: description.deadline_unix_millis,
            sleeps: Some(description.sleeps),
            wakes: Some(description.wakes),
            network_denials: description.network_denials,
            last_wake: description.last_wake.map(Wake::from),
            failure: non_empty(description.failure),
            checkpoint: non_empty(description.checkpoint),
            upper: Some(if description.upper_is_on_disk { "disk" } else { "tmpfs" }),
            upper_memory_bytes: description.upper_memory_bytes,
            spill_bytes: Some(description.spill_bytes),
            upper_sync_millis: description.upper_sync_millis,
            files_as_of_unix_millis: description.files_as_of_unix_millis,
            swap_bytes: Some(description.swap_bytes),
            peak_scratch_bytes: has_peaks.then_some(peak_scratch),
            peak_process_bytes: has_peaks.then_some(peak_process),
            suggested_memory_bytes: has_peaks.then(|| VmSize::memory_for_peaks(peak_scratch, peak_process).0),
            gates: Some(description.gates.into_iter().map(Gate::from).collect()),
            volumes: Some(description.volumes.into_iter().map(Attachment::from).collect()),
            drives: Some(description.drives.into_iter().map(Attachment::from).collect()),
            staged: Some(description.staged),
            unapplied: None,
        }
    }
}

impl From<smolder_proto::Gate> for Gate {
    fn from(gate: smolder_proto::Gate) -> Self {
        Self { access: access_name(gate.access()), path: gate.path }
    }
}

impl From<control::Attachment> for Attachment {
    fn from(control::Attachment { name, path, readonly }: control::Attachment) -> Self {
        Self { name, path, readonly }
    }
}

impl From<Wakening> for Wake {
    fn from(Wakening { cause, at_unix_millis, phases }: Wakening) -> Self {
        let total_micros = phases.iter().map(|phase| phase.micros).fold(0, u64::saturating_add);
        let phases =
            phases.into_iter().map(|control::Phase { name, micros }| Phase { name, micros }).collect();
        Self { cause, at_unix_millis, total_micros, phases }
    }
}

fn non_empty(text: String) -> Option<String> {
    (!text.is_empty()).then_some(text)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn example(id: &str, name: &str) -> Sandbox {
        let phases = [("load", 1500), ("agent", 500)]
            .map(|(name, micros)| control::Phase { name: name.into(), micros })
            .into();
        let description = Description {
            name: name.into(),
            state: control::State::Standby.into(),
            memory_bytes: 3 << 20,
            cpu_micros: 2_500_000,
            upper_limit_bytes: 1 << 30,
            wakes: 2,
            last_wake: Some(Wakening { cause: "packet".into(), at_unix_millis: 7, phases }),
            ..Description::default()
        };
        Sandbox::from_description(Key::new("default", id).unwrap(), description)
    }

    #[test]
    fn json_has_the_fields_of_a_description() {
        let phases = json!([{"name": "load", "micros": 1500}, {"name": "agent", "micros": 500}]);
        let last_wake =
            json!({"cause": "packet", "at_unix_millis": 7, "total_micros": 2000, "phases": phases});
        let expected = json!({
            "namespace": "default", "id": "a", "name": null, "state": "standby", "pid": 0, "cpus": 0,
            "guest_memory_bytes": 0, "guest_memory_min_bytes": null, "guest_memory_max_bytes": null,
            "memory_bytes": 3 << 20, "cpu_micros": 2_500_000,
            "upper_bytes": 0, "upper_inodes": 0, "upper_limit_bytes": 1 << 30, "upper_limit_inodes": 0,
            "host_memory_bytes": 0, "snapshot_bytes": null, "standby_after_millis": null,
            "deadline_unix_millis": null, "sleeps": 0, "wakes": 2, "failure": null,
            "checkpoint": null, "upper": "tmpfs", "swap_bytes": 0, "peak_scratch_bytes": null, "peak_process_bytes": null,
            "upper_memory_bytes": null, "spill_bytes": 0, "upper_sync_millis": null, "files_as_of_unix_millis": null,
            "suggested_memory_bytes": null, "gates": [], "volumes": [], "drives": [], "staged": [],
            "unapplied": null, "network_denials": null, "awake_reason": null, "last_wake": last_wake,
        });
        assert_eq!(json!(example("a", "")), expected);

        let stored = json!(Sandbox::stored(Key::new("default", "a").unwrap()));
        assert!(stored.as_object().unwrap().keys().eq(expected.as_object().unwrap().keys()));
        assert_eq!((&stored["state"], &stored["memory_bytes"]), (&json!("stored"), &json!(null)));
    }
}
