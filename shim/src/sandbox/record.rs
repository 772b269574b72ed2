//! What a sleeping sandbox leaves for a later shim, and how that one takes it over.
//!
//! A task does not outlive its shim or its host. Its snapshot does, and the container's next task
//! continues it: Create checks it, and Start restores it with that task's streams and network.

use std::fs::{self, File};
use std::path::Path;

use serde::{Deserialize, Serialize};
use smolder_config::{Shape, Size, Upper};
use smolder_proto::{Adopt, request};

use super::owner::{Machine, Sandbox};
use super::{FIRST, OWN};
use crate::error::{Doing, Error, Result, blocking};
use crate::files::{Share, Shares};
use crate::host::absent;

/// The file server's state.
const SHARES: &str = "shares";

#[derive(Serialize, Deserialize)]
enum Format {
    #[serde(rename = "smolder-sleep-1")]
    V1,
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    format: Format,
    first_guest_pid: u32,
    last_process_id: u32,
    upper_bytes: u64,
    upper_inodes: u64,
    deadline_unix_millis: Option<u64>,
}

impl Record {
    /// Returns its bytes, once what goes with it is durable. The guest must be frozen.
    pub async fn store(self, shares: Option<&mut Shares>, folder: &Path) -> Result<Vec<u8>> {
        if let Some(shares) = shares {
            // A save that was given up on may still write to the last file.
            let path = folder.join(SHARES);
            let created = absent(fs::remove_file(&path)).and_then(|()| File::create_new(&path));
            shares.save(created.doing("save the state of the bind mounts")?).await?;
            blocking(move || File::open(path)?.sync_all())
                .await
                .doing("save the state of the bind mounts")?;
        }
        serde_json::to_vec(&self).doing("describe the snapshot")
    }
}

impl Sandbox {
    /// A pod has none: kubelet never starts a sandbox twice.
    pub fn record(&mut self) -> Option<Record> {
        let record = Record {
            format: Format::V1,
            first_guest_pid: self.container(OWN).processes.get(FIRST).guest_pid(),
            last_process_id: self.link.last_process_id(),
            upper_bytes: self.shape.upper.size.0,
            upper_inodes: self.shape.upper.inodes,
            deadline_unix_millis: self.published.borrow().description.deadline_unix_millis,
        };
        (!self.is_pod).then_some(record)
    }

    /// In place of a boot. Returns the first process's PID in the guest.
    pub async fn take_over(&mut self, shares: &[Share]) -> Result<u32> {
        let folder = self.host.footprint.folder.clone();
        let kept = |error: Error| {
            Error::Guest(format!(
                "cannot continue the container where it slept: {error}; its snapshot is kept, and if you move {} \
                 away the container starts afresh",
                folder.display()
            ))
        };
        self.snapshot.verify().await.map_err(kept)?;
        let files = &self.snapshot.files;
        let stored = files.manifest().and_then(|manifest| Ok((manifest, files.record::<Record>()?)));
        let (manifest, record) = stored.doing("read the snapshot").map_err(kept)?;
        let saved = (!shares.is_empty()).then(|| File::open(folder.join(SHARES))).transpose();
        self.share(shares, saved.doing("open the state of its bind mounts").map_err(kept)?)
            .await
            .map_err(kept)?;
        self.connect().await?;
        if self.network.cards() != manifest.cards {
            let (then, now) = (manifest.cards, self.network.cards());
            return Err(kept(Error::Invalid(format!("it was on {then} networks, and is now on {now}"))));
        }

        let upper = Upper { size: Size(record.upper_bytes), inodes: record.upper_inodes };
        self.shape = Shape { cpus: manifest.cpus, memory_mib: manifest.memory_mib, upper };
        self.container(OWN).upper.size = upper;
        self.link.continue_after(record.last_process_id);
        self.describe(|description| description.deadline_unix_millis = record.deadline_unix_millis);
        self.machine = Machine::asleep();
        Ok(record.first_guest_pid)
    }

    /// Binds the restored guest, which is still frozen, to this task.
    pub async fn adopt(&mut self) -> Result<()> {
        let streams = self.container(OWN).processes.get(FIRST).spec.streams.clone();
        self.link.call(request::Kind::Adopt(Adopt { streams })).await?;
        self.network.join(&self.link).await
    }
}
