//! `storage.json`, in a container's snapshot directory: the settings that are not in the
//! container's spec, and that hold from one of its tasks to the next.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use smolder_config::{Attachment, NetworkRules};

use crate::files::{read_json, write_json};

const FILE_NAME: &str = "storage.json";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
enum Format {
    #[default]
    #[serde(rename = "smolder-storage-1")]
    V1,
}

/// The storage settings that a container is to have.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct StorageConfig {
    format: Format,
    /// The path rules that `smolder gate` has set.
    pub gates: Vec<Gate>,
    /// The bind mounts whose destinations lead through a symbolic link. Each pair is the destination in
    /// the spec, and the path at which the guest really has the mount.
    pub aliases: Vec<(PathBuf, PathBuf)>,
    /// The drives, once one has been attached or detached. This list then replaces the annotations'.
    pub drives: Option<Vec<Attachment>>,
    /// The upper's size, once it has been resized. This size then replaces the annotations'.
    pub upper_bytes: Option<u64>,
    /// The size of the guest's memory, while it is larger than the size that the annotations give it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_mib: Option<u32>,
    /// The staged directories. They are stored for the times when the container has no task to ask.
    pub staged: Vec<Staged>,
    /// The network rules, once `smolder network` has changed them. They then replace the annotations'.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network: Option<NetworkRules>,
    /// The sets of network rules that a clone has from its checkpoint, in addition to its own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inherited_network: Vec<NetworkRules>,
}

/// A rule for a path in the container, and for everything beneath that path.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gate {
    /// The absolute path in the container.
    pub path: PathBuf,
    /// What the container may do there.
    pub access: Access,
}

/// What a [`Gate`] lets the container do.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Access {
    /// The container may read and write, even beneath a stricter gate.
    Allow,
    /// The container may only read.
    ReadOnly,
    /// The container may neither read nor write.
    Deny,
}

/// A bind mount whose changes stay in the guest until they are applied.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Staged {
    /// The mount's destination in the container.
    pub path: PathBuf,
    /// The directory on the host.
    pub source: PathBuf,
}

impl StorageConfig {
    /// Reads the settings from a container's snapshot directory. Without the file, they are the defaults.
    pub fn load(snapshot: &Path) -> io::Result<Self> {
        match read_json(snapshot, FILE_NAME) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::default()),
            result => result,
        }
    }

    /// Writes the settings to a container's snapshot directory, atomically and durably.
    pub fn save(&self, snapshot: &Path) -> io::Result<()> {
        write_json(snapshot, FILE_NAME, self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::files::assert_round_trip;

    #[test]
    fn the_released_format_keeps_its_field_names() {
        assert_round_trip::<StorageConfig>(
            r#"{"format":"smolder-storage-1",
            "gates":[{"path":"/a","access":"read-only"},{"path":"/a/b","access":"allow"},
                {"path":"/c","access":"deny"}],
            "aliases":[["/var/run/x","/run/x"]],"drives":[{"name":"d","path":"/d","readonly":true}],
            "upper_bytes":1048576,"staged":[{"path":"/work","source":"/home/me/work"}]}"#,
        );
        assert_round_trip::<StorageConfig>(
            r#"{"format":"smolder-storage-1","gates":[],"aliases":[],"drives":null,"upper_bytes":null,
            "staged":[]}"#,
        );
    }
}
