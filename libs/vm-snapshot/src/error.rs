//! The reasons for which a snapshot cannot be used. Each travels inside an [`io::Error`].

use std::ffi::OsString;
use std::io::{self, ErrorKind};

use smolder_config::Size;
use smolder_firecracker::Version;

/// A snapshot or an export does not hold what was written to it.
#[derive(Debug, thiserror::Error)]
pub enum Damage {
    /// The file of this name does not match its checksum.
    #[error("{0} is damaged: it does not match its checksum")]
    Checksum(String),
    /// The JSON file of this name does not parse.
    #[error("{0} is damaged, or of a later release: {1}")]
    Unreadable(String, serde_json::Error),
    /// Something has written to the checkpoint's writable disk of this name.
    #[error("{0} is damaged: its size or its time has changed")]
    DiskChanged(String),
    /// A diff file is not as long as the memory file that it is to be merged into.
    #[error("{diff} or {memory} is damaged: their lengths differ")]
    DiffLength {
        /// The name of the diff file.
        diff: String,
        /// The name of the memory file.
        memory: &'static str,
    },
    /// A snapshot's memory failed its verification.
    #[error("{memory} or {checksums} is damaged: {cause}")]
    Memory {
        /// The name of the memory file.
        memory: &'static str,
        /// The name of the file of its checksums.
        checksums: &'static str,
        /// What the verification found.
        cause: io::Error,
    },
    /// A memory file, or the file of its checksums, is not as long as the guest's memory requires.
    #[error("the memory or its checksums have the wrong length")]
    MemoryLength,
    /// The page at this offset of a memory file does not match its checksum.
    #[error("the page at byte {0} does not match its checksum")]
    Page(u64),
    /// A file does not begin as an export does.
    #[error("it is not an exported checkpoint")]
    NotAnExport,
    /// An export breaks its format in this way.
    #[error("it is damaged or cut short: {0}")]
    Export(String),
}

/// A snapshot is whole, but this host or this release of Smolder cannot load it.
#[derive(Debug, thiserror::Error)]
pub enum Incompatibility {
    /// The snapshot was made on another model of CPU.
    #[error("it slept on the CPU model {snapshot:?}, and this host has {host:?}")]
    Cpu {
        /// The model on which the snapshot was made.
        snapshot: String,
        /// This host's model.
        host: String,
    },
    /// This host's CPU lacks these flags, which the CPU had on which the guest booted.
    #[error("it needs the CPU flags {0:.200?}, which this host lacks")]
    CpuFlags(String),
    /// The guest agent in the snapshot speaks an older protocol than this release supports.
    #[error(
        "its guest agent speaks protocol {found}, and this release of Smolder needs {min} or later; \
         make it again from its image"
    )]
    AgentTooOld {
        /// The version of the protocol that the guest agent speaks.
        found: u32,
        /// The oldest version that is supported.
        min: u32,
    },
    /// The guest agent in the snapshot speaks a later protocol than this release knows.
    #[error("it slept under a later release of Smolder")]
    AgentTooNew,
    /// An export has a later format than this release knows.
    #[error("it was exported by a later release of Smolder")]
    ExportTooNew,
    /// This version of Firecracker writes wrong diff files for a guest of this size.
    #[error("Firecracker {0} corrupts the snapshots of guests over 3 GiB; upgrade it")]
    CorruptsDiffs(Version),
}

/// A request about a checkpoint is refused.
#[derive(Debug, thiserror::Error)]
pub enum CheckpointError {
    /// This text is not a valid name.
    #[error(
        "{0:.120?} cannot name a checkpoint: use up to 100 letters, digits, dots, dashes and underscores, \
         beginning with a letter or digit"
    )]
    InvalidName(String),
    /// The checkpoint of this name belongs to another Kubernetes namespace than the sandbox does.
    #[error("the checkpoint {0} is not of this sandbox's Kubernetes namespace")]
    OtherNamespace(String),
    /// The containerd namespace, which is the second field, has no checkpoint of this name.
    #[error("there is no checkpoint {0} in namespace {1:?}; see `smolder log`")]
    NotFound(String, OsString),
    /// A checkpoint of this name exists already.
    #[error("there is already a checkpoint {0}; choose another name, or forget that one")]
    AlreadyExists(String),
    /// All checkpoints together would take more disk space than the configuration allows.
    #[error("checkpoints would take {needed}, and limits.checkpoints is {limit}; forget or prune some")]
    OverQuota {
        /// The space that they would take.
        needed: Size,
        /// The configured limit.
        limit: Size,
    },
    /// An export alone unpacks to more than a configured limit.
    #[error("it unpacks to more than limits.{key}, which is {limit}")]
    ImportOverQuota {
        /// The limit's key in the section `[limits]`.
        key: &'static str,
        /// The limit's value.
        limit: Size,
    },
    /// The pod state of this name is locked.
    #[error("the state {0} is in use on this node, by another pod or by a `smolder` command")]
    StateInUse(String),
}

impl Damage {
    /// Returns the damage that `error` reports, if it reports any.
    pub fn of(error: &io::Error) -> Option<&Self> {
        error.get_ref()?.downcast_ref()
    }
}

impl Incompatibility {
    /// Returns the incompatibility that `error` reports, if it reports one.
    pub fn of(error: &io::Error) -> Option<&Self> {
        error.get_ref()?.downcast_ref()
    }
}

impl From<Damage> for io::Error {
    fn from(damage: Damage) -> Self {
        Self::new(ErrorKind::InvalidData, damage)
    }
}

impl From<Incompatibility> for io::Error {
    fn from(incompatibility: Incompatibility) -> Self {
        Self::other(incompatibility)
    }
}

impl From<CheckpointError> for io::Error {
    fn from(error: CheckpointError) -> Self {
        use CheckpointError::*;
        let kind = match error {
            InvalidName(_) | OtherNamespace(_) => ErrorKind::InvalidInput,
            NotFound(..) => ErrorKind::NotFound,
            AlreadyExists(_) => ErrorKind::AlreadyExists,
            OverQuota { .. } | ImportOverQuota { .. } => ErrorKind::QuotaExceeded,
            StateInUse(_) => ErrorKind::ResourceBusy,
        };
        Self::new(kind, error)
    }
}
