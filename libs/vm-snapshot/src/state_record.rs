//! The record of a pod state, which is one of two kinds.
//!
//! A pod that is saved leaves a checkpoint. A pod that crashes leaves a *files-only state*, which has its archives and a record in the
//! format `smolder-files-state-1`, but no guest.

use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};
use smolder_store::write_atomically;

use crate::checkpoint::{read_record, set_record_time};
use crate::files::dir::Dir;
use crate::pod_state::PodState;

const FILES_RECORD: &str = "files-state.json";

/// What a pod state of either kind says about itself.
pub struct StateRecord {
    /// When the state was saved.
    pub unix_millis: u64,
    /// The ID of the pod's sandbox.
    pub sandbox: String,
    /// The state's containers and directories.
    pub pod: PodState,
    /// Whether the state is a checkpoint. Otherwise it is a files-only state.
    pub has_guest: bool,
    /// The emptyDirs and `VOLUME`s that had been deleted, wholly or in part, before a files-only state was made.
    pub lost_directories: Vec<String>,
}

#[derive(Default, Serialize, Deserialize)]
enum Format {
    #[default]
    #[serde(rename = "smolder-files-state-1")]
    V1,
}

/// The stored record of a files-only state. [`StateRecord`] describes the fields.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct FilesRecord {
    format: Format,
    pub unix_millis: u64,
    pub sandbox: String,
    pub pod: PodState,
    pub lost_directories: Vec<String>,
}

impl StateRecord {
    /// Reads the record of the state in the directory `state`.
    pub(crate) fn read(state: &Path) -> io::Result<Self> {
        if is_files_only(state) {
            let FilesRecord { unix_millis, sandbox, pod, lost_directories, .. } = FilesRecord::read(state)?;
            return Ok(Self { unix_millis, sandbox, pod, has_guest: false, lost_directories });
        }
        let record = read_record(state)?;
        Ok(Self {
            unix_millis: record.origin.unix_millis,
            sandbox: record.origin.sandbox,
            pod: record.guest.pod_state.ok_or_else(|| io::Error::other("it is not a pod state"))?,
            has_guest: true,
            lost_directories: Vec::new(),
        })
    }

    /// Durably changes the time in the record of the state in the directory `state`.
    pub(crate) fn set_time(state: &Path, unix_millis: u64) -> io::Result<()> {
        if !is_files_only(state) {
            return set_record_time(state, unix_millis);
        }
        FilesRecord { unix_millis, ..FilesRecord::read(state)? }.write(state)
    }
}

impl FilesRecord {
    pub fn read(state: &Path) -> io::Result<Self> {
        Ok(serde_json::from_slice(&std::fs::read(state.join(FILES_RECORD))?)?)
    }

    pub fn write(&self, state: &Path) -> io::Result<()> {
        write_atomically(&state.join(FILES_RECORD), &serde_json::to_vec(self)?)?;
        Dir::new(state).sync()
    }
}

/// Returns whether the directory `state` holds a files-only state.
pub(crate) fn is_files_only(state: &Path) -> bool {
    Dir::new(state).has(FILES_RECORD)
}
