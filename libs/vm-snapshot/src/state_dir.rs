//! What one node has under one name of `smolder.resume`, at `states/NAMESPACE+NAME`.
//!
//! | Entry | Holds |
//! |---|---|
//! | `state/` | The pod state. Before any of its containers runs again, a checkpoint becomes `used/`, and a files-only state is removed |
//! | `files/` | The [`PodFiles`]. If their pod ends and there is no `state/`, they become the state |
//! | `moved/` | The links to the pod's [moved directories](crate::moved_dirs) |
//! | `used/` | The state that the present pod has continued. That pod's next save removes it |
//! | `recoverable/` | A state that was used by a pod which then ended without a save. Only `smolder state recover` lets a pod continue it |
//! | `claim.json` | This node's side of the claim in the bucket, if there is a bucket |
//!
//! The shim of the pod that has the name keeps the directory locked. That keeps a second pod on this node from taking the name.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::{Deserialize, Serialize};
use smolder_config::Config;
use smolder_store::layout::store::STATES;
use smolder_store::{create_locked, ignore_not_found, sync_dirs, write_atomically};

use crate::checkpoint::Checkpoint;
use crate::error::CheckpointError;
use crate::moved_dirs::MovedDirs;
use crate::name::Name;
use crate::pod_files::PodFiles;
use crate::state_record::{StateRecord, is_files_only};
use crate::store::entries;

const STATE: &str = "state";
const FILES: &str = "files";
const MOVED: &str = "moved";
const USED: &str = "used";
const RECOVERABLE: &str = "recoverable";
const TEMPORARY: &str = "state.new";
const REMOVED: &str = "removed";
const CLAIM: &str = "claim.json";

#[derive(Clone, Default, Serialize, Deserialize)]
enum Format {
    #[default]
    #[serde(rename = "smolder-claim-1")]
    V1,
}

/// What a node knows of its own claim to a name in the bucket.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LocalClaim {
    format: Format,
    /// The random text by which the bucket's claim names this node as its owner.
    pub token: String,
    /// Whether the bucket's claim has been seen to have the token.
    pub is_confirmed: bool,
    /// Whether this node has pushed its state, and has begun to release the claim.
    pub is_released: bool,
    /// Whether a pod has continued the state that the bucket has, so that no other pod may.
    pub is_spent: bool,
}

impl LocalClaim {
    /// Makes a claim that the bucket does not know yet.
    pub fn new(token: String) -> Self {
        Self { token, ..Self::default() }
    }
}

/// The directory of one name. Only the holder of [`Self::lock`] may change it.
#[derive(Clone)]
pub struct StateDir {
    name: Name,
    path: PathBuf,
}

impl StateDir {
    /// Names the directory, which need not exist.
    pub fn new(config: &Config, name: Name) -> Self {
        Self { path: config.root.join(STATES).join(name.to_dir_name()), name }
    }

    /// Returns the directory whose [`Self::path`] is `path`.
    pub fn at(path: PathBuf) -> Option<Self> {
        Some(Self { name: Name::from_dir_name(path.file_name()?)?, path })
    }

    /// Lists this node's directories.
    pub fn all(config: &Config) -> io::Result<Vec<Self>> {
        Ok(entries(&config.root.join(STATES))?.into_iter().filter_map(Self::at).collect())
    }

    /// Returns the name.
    pub fn name(&self) -> &Name {
        &self.name
    }

    /// Returns the directory's path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Creates and locks the directory, or fails with `ResourceBusy`.
    pub fn lock(&self) -> io::Result<File> {
        let locked = create_locked(&self.path, |dir| Ok(dir.try_lock()?));
        locked.map_err(|error| match error.kind() {
            ErrorKind::WouldBlock => CheckpointError::StateInUse(self.name.to_string()).into(),
            _ => error,
        })
    }

    /// Reads the state's record, if there is a state.
    pub fn record(&self) -> io::Result<Option<StateRecord>> {
        self.record_in(STATE)
    }

    /// Reads the record of the recoverable state, if there is one.
    pub fn recoverable_record(&self) -> io::Result<Option<StateRecord>> {
        self.record_in(RECOVERABLE)
    }

    /// Returns when the recoverable state became recoverable, if there is one. Its expiry counts from then.
    pub fn recoverable_since_unix_millis(&self) -> Option<u64> {
        let renamed_at = self.path.join(RECOVERABLE).metadata().ok()?.ctime();
        Some(renamed_at.cast_unsigned().saturating_mul(1000))
    }

    /// Opens the state, which must exist.
    pub fn open(&self) -> io::Result<Checkpoint> {
        Checkpoint::open(self.path.join(STATE))
    }

    /// Returns the directory for the files of the pod that has the name.
    pub fn files(&self) -> PodFiles {
        PodFiles { dir: self.path.join(FILES), moved: MovedDirs(self.path.join(MOVED)) }
    }

    /// Creates an empty checkpoint for [`Self::commit`].
    pub fn create_temporary(&self) -> io::Result<Checkpoint> {
        Checkpoint::create_temporary(self.path.join(TEMPORARY))
    }

    /// Makes `temporary` the state, durably, in place of any earlier one. Its files must have been synced.
    pub fn commit(&self, temporary: Checkpoint) -> io::Result<()> {
        temporary.files.sync_dir()?;
        // Dropping `temporary` removes the earlier state, which gets its path.
        self.exchange_state_with(&temporary.files.0)?;
        self.remove_entry(USED)
    }

    /// Removes the state durably, if there is one. No pod may be running under the name.
    pub fn remove_state(&self) -> io::Result<()> {
        // The files are older than the state, and would otherwise take its place.
        self.remove_entry(FILES)?;
        self.remove_entry(STATE)
    }

    /// Durably removes all that would bring back a part of the present pod after a crash.
    pub fn remove_used_and_files(&self) -> io::Result<()> {
        self.remove_entry(USED)?;
        self.remove_entry(FILES)
    }

    /// Removes the recoverable state durably, if there is one.
    pub fn remove_recoverable(&self) -> io::Result<()> {
        self.remove_entry(RECOVERABLE)
    }

    /// Returns whether a pod has run under the name and has left no state yet. That pod is either running or has crashed.
    pub fn is_unsettled(&self) -> bool {
        !self.path.join(STATE).exists() && (self.files().has_list() || self.path.join(USED).exists())
    }

    /// Returns whether a pod has ended, or is ending, and its directories have yet to be copied into a state.
    pub fn has_waiting_directories(&self) -> bool {
        self.is_unsettled() && self.files().moved.has_any()
    }

    /// Deals with what the last pod has left. If that pod has crashed, its files become the state, and the state that it had continued
    /// becomes recoverable. This also removes what an interrupted save or removal has left. No pod may be running under the name.
    pub fn settle(&self) -> io::Result<()> {
        // If the directories cannot be moved, they are archived where they are.
        let _ = self.move_directories();
        [TEMPORARY, REMOVED]
            .iter()
            .try_for_each(|entry| ignore_not_found(fs::remove_dir_all(self.path.join(entry))))?;
        if self.path.join(STATE).try_exists()? {
            // The journals stay beside a state, so that the next pod on this node has only its changes to add to them.
            self.files().remove_upper_disk()?;
            self.remove_entry(USED)?;
        } else {
            self.move_entry(USED, RECOVERABLE)?;
            self.make_state_of_files().map_err(|error| {
                let advice = format!(
                    "`smolder state rm {}` deletes those files and every state of this name",
                    self.name
                );
                io::Error::new(
                    error.kind(),
                    format!("cannot keep the files of the pod that has crashed: {error}; {advice}"),
                )
            })?;
            self.remove_entry(FILES)?;
        }
        self.files().moved.retain(&[])
    }

    /// Moves a crashed pod's directories to where they can wait for [`Self::settle`], unless another process has the lock.
    pub fn move_directories_unless_locked(&self) -> io::Result<()> {
        if self.is_unsettled() { self.unless_locked(Self::move_directories) } else { Ok(()) }
    }

    /// Lists the directories whose pods are running or have crashed.
    pub fn unsettled(config: &Config) -> io::Result<Vec<Self>> {
        Ok(Self::all(config)?.into_iter().filter(Self::is_unsettled).collect())
    }

    /// Does [`Self::settle`], unless a pod has the name.
    pub fn settle_unless_locked(&self) -> io::Result<()> {
        self.unless_locked(Self::settle)
    }

    /// Makes the recoverable state the one that the next pod continues, as if it had been saved at `unix_millis`. The present state, if
    /// there is one, becomes recoverable.
    pub fn recover(&self, unix_millis: u64) -> io::Result<()> {
        StateRecord::set_time(&self.path.join(RECOVERABLE), unix_millis)?;
        self.exchange_state_with(&self.path.join(RECOVERABLE))
    }

    /// Records durably that a pod is about to continue the state.
    pub fn spend(&self) -> io::Result<()> {
        if let Some(mut claim) = self.claim()?.filter(|claim| !claim.is_spent) {
            claim.is_spent = true;
            self.set_claim(&claim)?;
        }
        // A files-only state need not become `used/`, because `files/` has its contents.
        if is_files_only(&self.path.join(STATE)) {
            self.remove_entry(STATE)
        } else {
            self.move_entry(STATE, USED)
        }
    }

    /// Reads this node's side of the claim, if it has one.
    pub fn claim(&self) -> io::Result<Option<LocalClaim>> {
        match fs::read(self.path.join(CLAIM)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            json => Ok(Some(serde_json::from_slice(&json?)?)),
        }
    }

    /// Stores this node's side of the claim durably.
    pub fn set_claim(&self, claim: &LocalClaim) -> io::Result<()> {
        write_atomically(&self.path.join(CLAIM), &serde_json::to_vec(claim)?)?;
        sync_dirs(&self.path, 3)
    }

    /// Records that the name is used without a bucket, so that what the bucket has does not count as newer.
    pub fn detach_from_bucket(&self) -> io::Result<()> {
        self.claim()?.map_or(Ok(()), |claim| {
            self.set_claim(&LocalClaim { is_confirmed: false, is_released: false, ..claim })
        })
    }

    /// Removes the directory with all that it holds.
    pub fn remove(&self) -> io::Result<()> {
        [FILES, USED, RECOVERABLE, STATE].into_iter().try_for_each(|entry| self.remove_entry(entry))?;
        self.files().moved.retain(&[])?;
        fs::remove_dir_all(&self.path)
    }

    fn unless_locked(&self, work: fn(&Self) -> io::Result<()>) -> io::Result<()> {
        match self.lock() {
            Err(error) if error.kind() == ErrorKind::ResourceBusy => Ok(()),
            locked => locked.and_then(|_lock| work(self)),
        }
    }

    fn move_directories(&self) -> io::Result<()> {
        if self.is_unsettled() { self.files().move_directories() } else { Ok(()) }
    }

    fn make_state_of_files(&self) -> io::Result<()> {
        if !self.files().has_list() {
            return Ok(());
        }
        let temporary = self.create_temporary()?;
        if self.files().write_state(&temporary.files)? { self.commit(temporary) } else { Ok(()) }
    }

    fn record_in(&self, entry: &str) -> io::Result<Option<StateRecord>> {
        let path = self.path.join(entry);
        match StateRecord::read(&path) {
            // A reader that lacks the lock may have come just as the entry was being moved, so the directory is checked afterwards.
            Err(_) if !path.try_exists()? => Ok(None),
            record => record.map(Some),
        }
    }

    /// Durably makes the directory at `path` the state. An earlier state moves to `path`.
    fn exchange_state_with(&self, path: &Path) -> io::Result<()> {
        let state = self.path.join(STATE);
        let flags = if state.try_exists()? { RenameFlags::EXCHANGE } else { RenameFlags::NOREPLACE };
        renameat_with(CWD, path, CWD, state, flags)?;
        sync_dirs(&self.path, 3)
    }

    /// If the entry `from` exists, durably puts it in the place of `to`.
    fn move_entry(&self, from: &str, to: &str) -> io::Result<()> {
        if self.path.join(from).try_exists()? {
            self.remove_entry(to)?;
            fs::rename(self.path.join(from), self.path.join(to))?;
        }
        sync_dirs(&self.path, 1)
    }

    /// Removes an entry durably. It is renamed first, so that a crash leaves no part of it.
    fn remove_entry(&self, entry: &str) -> io::Result<()> {
        if !self.path.join(entry).try_exists()? {
            return Ok(());
        }
        let removed = self.path.join(REMOVED);
        ignore_not_found(fs::remove_dir_all(&removed))?;
        fs::rename(self.path.join(entry), &removed)?;
        sync_dirs(&self.path, 1)?;
        fs::remove_dir_all(removed)
    }
}
