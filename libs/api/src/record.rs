//! What the API knows of a sandbox beyond its spec. The record is an extension of the sandbox's container in containerd.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use smolder_containerd::{Any, Container};

use crate::error::{Error, Result};
use crate::network::Network;
use crate::time::millis_after;

/// The name of the extension.
pub const EXTENSION: &str = "smolder.api";
/// The most bytes in each field whose contents a client chooses. Every request reads the whole record.
const MAX_FIELD_BYTES: usize = 64 << 10;

#[derive(Clone, Default, Serialize, Deserialize)]
pub enum Format {
    #[default]
    #[serde(rename = "smolder-api-1")]
    V1,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Record {
    pub format: Format,
    pub id: String,
    /// The name that the sandbox's creator gave for its image or checkpoint.
    pub template: String,
    /// The secret from which the sandbox's tokens are derived.
    pub secret: String,
    pub size: SandboxSize,
    pub metadata: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
    pub network: Network,
    pub started_unix_millis: u64,
    /// The lifetime that the sandbox was created with. An automatic resume gives it this lifetime again.
    pub timeout_seconds: u32,
    /// When the sandbox is killed or paused, unless it is paused already.
    pub end_unix_millis: u64,
    /// `None` if the sandbox is killed at its end.
    pub auto_pause: Option<PauseMode>,
    pub auto_resume: bool,
    /// For how long the sandbox is kept while it is paused. `None` means for ever.
    pub retention_seconds: Option<u32>,
    /// The checkpoints that forks of this sandbox have made. The next fork removes those whose clones are gone.
    pub fork_checkpoints: Vec<String>,
    pub state: State,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct SandboxSize {
    pub cpus: u8,
    pub memory_mib: u32,
    pub disk_bytes: u64,
}

/// What a pause keeps.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PauseMode {
    FilesAndMemory,
    Files,
}

/// The state that the API has last been asked for.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// The sandbox has not been given to its client yet. If the server dies meanwhile, the next server removes it.
    #[default]
    Creating,
    Running,
    Paused {
        since_unix_millis: u64,
    },
    /// The sandbox is being removed. If the server dies meanwhile, the next server finishes the removal.
    Killed,
}

/// Refuses a value that is too large for a record. `name` is the client's name for it.
pub fn check_size(name: &str, value: &impl Serialize) -> Result<()> {
    if serde_json::to_vec(value).map_err(Error::invalid)?.len() > MAX_FIELD_BYTES {
        return Err(Error::invalid(format_args!("{name} is larger than 64 KiB")));
    }
    Ok(())
}

impl PauseMode {
    /// Interprets E2B's field `memory`.
    pub fn keeping_memory(memory: Option<bool>) -> Self {
        if memory == Some(false) { Self::Files } else { Self::FilesAndMemory }
    }
}

impl Record {
    /// Returns `None` if the API has not created the container. `smolder fork` copies extensions, so the ID must match too.
    pub fn of(container: &Container) -> Option<Self> {
        let parsed = serde_json::from_slice::<Self>(&container.extensions.get(EXTENSION)?.value);
        let record = parsed
            .inspect_err(|error| tracing::error!(id = container.id, %error, "cannot read a record"))
            .ok()?;
        (record.id == container.id).then_some(record)
    }

    pub fn to_extension(&self) -> Any {
        Any {
            type_url: EXTENSION.into(),
            value: serde_json::to_vec(self).expect("a record can be serialized"),
        }
    }

    /// Returns whether clients can see the sandbox.
    pub fn is_live(&self) -> bool {
        matches!(self.state, State::Running | State::Paused { .. })
    }

    pub fn is_paused(&self) -> bool {
        matches!(self.state, State::Paused { .. })
    }

    /// Returns when the server must next pause or remove the sandbox.
    pub fn due_unix_millis(&self) -> Option<u64> {
        match self.state {
            State::Creating | State::Running => Some(self.end_unix_millis),
            State::Paused { since_unix_millis } => {
                Some(millis_after(since_unix_millis, self.retention_seconds?))
            }
            State::Killed => Some(0),
        }
    }
}
