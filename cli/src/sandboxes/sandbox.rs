//! What is known of one sandbox. Serialized, it is the `--json` object, whose fields must keep working.

use std::time::Instant;

use serde::{Serialize, Serializer};
use smolder_config::VmSize;
use smolder_proto::Access;
use smolder_proto::control::{self, Description, Wakening};

use super::key::Key;

#[derive(Clone, Debug, Serialize)]
pub struct Sandbox {
    #[serde(flatten)]
    pub key: Key,
    pub name: Option<String>,
    pub state: State,
    #[serde(flatten)]
    pub figures: Figures,
    /// Why it is unreachable.
    #[serde(skip)]
    pub silence: Option<String>,
    /// Each has its own, since one slow shim stretches a listing over seconds.
    #[serde(skip)]
    pub seen: Instant,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Figures {
    pub pid: Option<u32>,
    pub cpus: Option<u32>,
    pub guest_memory_bytes: Option<u64>,
    pub memory_bytes: Option<u64>,
    pub cpu_micros: Option<u64>,
    pub upper_bytes: Option<u64>,
    pub upper_inodes: Option<u64>,
    pub upper_limit_bytes: Option<u64>,
    pub upper_limit_inodes: Option<u64>,
    pub host_memory_bytes: Option<u64>,
    pub snapshot_bytes: Option<u64>,
    pub standby_after_millis: Option<u64>,
    pub deadline_unix_millis: Option<u64>,
    pub sleeps: Option<u64>,
    pub wakes: Option<u64>,
    pub last_wake: Option<Wake>,
    pub failure: Option<String>,
    pub checkpoint: Option<String>,
    pub upper: Option<&'static str>,
    pub swap_bytes: Option<u64>,
    pub peak_scratch_bytes: Option<u64>,
    pub peak_process_bytes: Option<u64>,
    pub suggested_memory_bytes: Option<u64>,
    pub gates: Option<Vec<Gate>>,
    pub volumes: Option<Vec<Attachment>>,
    pub drives: Option<Vec<Attachment>>,
    pub staged: Option<Vec<String>>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Gate {
    pub path: String,
    pub access: &'static str,
}

#[derive(Clone, Debug, Serialize)]
pub struct Attachment {
    pub name: String,
    pub path: String,
    pub readonly: bool,
}

pub fn access_word(access: Access) -> &'static str {
    match access {
        Access::Allow => "allow",
        Access::ReadOnly => "ro",
        Access::Deny => "deny",
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Wake {
    pub cause: String,
    pub at_unix_millis: u64,
    pub total_micros: u64,
    pub phases: Vec<Phase>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Phase {
    pub name: String,
    pub micros: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Created,
    Running,
    Standby,
    Paused,
    Stopped,
    Stored,
    Unreachable,
    /// One that only a newer shim knows.
    Unknown,
}

impl State {
    pub const ALL: [Self; 8] = {
        use State::*;
        [Created, Running, Standby, Paused, Stopped, Stored, Unreachable, Unknown]
    };

    pub fn word(self) -> &'static str {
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
        serializer.serialize_str(self.word())
    }
}

impl Sandbox {
    fn bare(key: Key, state: State) -> Self {
        Self { key, name: None, state, figures: Figures::default(), silence: None, seen: Instant::now() }
    }

    pub fn stored(key: Key) -> Self {
        Self::bare(key, State::Stored)
    }

    pub fn unreachable(key: Key, why: String) -> Self {
        Self { silence: Some(why), ..Self::bare(key, State::Unreachable) }
    }

    pub fn described(key: Key, description: Description) -> Self {
        let state = match description.state() {
            control::State::Created => State::Created,
            control::State::Running => State::Running,
            control::State::Standby => State::Standby,
            control::State::Paused => State::Paused,
            control::State::Stopped => State::Stopped,
            control::State::Unspecified => State::Unknown,
        };
        let filled = |text: String| (!text.is_empty()).then_some(text);
        let attachments = |list: Vec<control::Attachment>| {
            Some(
                list.into_iter()
                    .map(|control::Attachment { name, path, readonly }| Attachment { name, path, readonly })
                    .collect(),
            )
        };
        // No guest has none, so it is of an earlier release.
        let peaks = Some((description.peak_scratch_bytes, description.peak_process_bytes))
            .filter(|peaks| peaks.1 > 0);
        let gate =
            |gate: &smolder_proto::Gate| Gate { path: gate.path.clone(), access: access_word(gate.access()) };
        let figures = Figures {
            pid: Some(description.pid),
            cpus: Some(description.cpus),
            guest_memory_bytes: Some(description.guest_memory_bytes),
            memory_bytes: Some(description.memory_bytes),
            cpu_micros: Some(description.cpu_micros),
            upper_bytes: Some(description.upper_bytes),
            upper_inodes: Some(description.upper_inodes),
            upper_limit_bytes: Some(description.upper_limit_bytes),
            upper_limit_inodes: Some(description.upper_limit_inodes),
            host_memory_bytes: Some(description.host_memory_bytes),
            snapshot_bytes: description.snapshot_bytes,
            standby_after_millis: description.standby_after_millis,
            deadline_unix_millis: description.deadline_unix_millis,
            sleeps: Some(description.sleeps),
            wakes: Some(description.wakes),
            last_wake: description.last_wake.map(Wake::from),
            failure: filled(description.failure),
            checkpoint: filled(description.checkpoint),
            upper: Some(if description.upper_is_on_disk { "disk" } else { "tmpfs" }),
            swap_bytes: Some(description.swap_bytes),
            peak_scratch_bytes: peaks.map(|(scratch, _)| scratch),
            peak_process_bytes: peaks.map(|(_, processes)| processes),
            suggested_memory_bytes: peaks
                .map(|(scratch, processes)| VmSize::memory_for_peaks(scratch, processes).0),
            gates: Some(description.gates.iter().map(gate).collect()),
            volumes: attachments(description.volumes),
            drives: attachments(description.drives),
            staged: Some(description.staged),
        };
        Self { name: filled(description.name), figures, ..Self::bare(key, state) }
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    impl Sandbox {
        pub fn example(id: &str, name: &str) -> Self {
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
            Self::described(Key::new("default", id).unwrap(), description)
        }
    }

    #[test]
    fn json_has_the_fields_of_a_description() {
        let expected = json!({
            "namespace": "default", "id": "a", "name": null, "state": "standby", "pid": 0, "cpus": 0,
            "guest_memory_bytes": 0, "memory_bytes": 3 << 20, "cpu_micros": 2_500_000,
            "upper_bytes": 0, "upper_inodes": 0, "upper_limit_bytes": 1 << 30, "upper_limit_inodes": 0,
            "host_memory_bytes": 0, "snapshot_bytes": null, "standby_after_millis": null,
            "deadline_unix_millis": null, "sleeps": 0, "wakes": 2, "failure": null,
            "checkpoint": null, "upper": "tmpfs", "swap_bytes": 0, "peak_scratch_bytes": null, "peak_process_bytes": null,
            "suggested_memory_bytes": null, "gates": [], "volumes": [], "drives": [], "staged": [],
            "last_wake": {
                "cause": "packet", "at_unix_millis": 7, "total_micros": 2000,
                "phases": [{"name": "load", "micros": 1500}, {"name": "agent", "micros": 500}],
            },
        });
        assert_eq!(json!(Sandbox::example("a", "")), expected);

        let stored = json!(Sandbox::stored(Key::new("default", "a").unwrap()));
        assert!(stored.as_object().unwrap().keys().eq(expected.as_object().unwrap().keys()));
        assert_eq!((&stored["state"], &stored["memory_bytes"]), (&json!("stored"), &json!(null)));
    }
}
