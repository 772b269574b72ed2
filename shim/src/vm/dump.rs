//! Has Firecracker write a VM's state and its changed pages, for a sleep or for a checkpoint.

use std::time::{Duration, Instant};

use smolder_config::Timeouts;
use smolder_proto::{Freeze, Quiesce, Response, request};
use tokio::net::UnixListener;

use super::{Snapshot, Vm, api, wake};
use crate::agent::AgentClient;
use crate::containerd::METRIC_FILES;
use crate::error::{Context, Error, Result, blocking};
use crate::host::Host;

/// Where it is known which pages differ from the memory file and its layers.
#[derive(Clone, Copy, PartialEq)]
pub enum Changes {
    InFirecracker,
    /// And in the file that a snapshot which failed has left.
    AlsoInFile,
    Lost,
}

/// Why a VM gave no snapshot.
pub enum Unslept {
    /// It is running as before.
    Running(Error),
    /// And it could not be made to go on either.
    Lost(Error),
}

pub struct Occasion<'a> {
    pub snapshot: &'a mut Snapshot,
    pub host: &'a Host,
    pub link: &'a AgentClient,
    pub timeouts: &'a Timeouts,
}

impl Vm {
    /// Freezes the guest and snapshots it. It is left paused: the caller ends it with [`Self::end`].
    /// `record` runs once the guest is frozen, and gives what else a later shim would need to know,
    /// if one is to continue it.
    pub async fn sleep(
        &mut self,
        mut at: Occasion<'_>,
        record: impl Future<Output = Result<Option<Vec<u8>>>>,
    ) -> Result<Response, Unslept> {
        self.get_ready(&mut at).await?;
        let ((frozen, listener), files) = (self.halt(&at, &METRIC_FILES).await?, at.snapshot.files.clone());
        let drafted = async {
            let Some(record) = record.await? else { return Ok(false) };
            let files = files.clone();
            blocking(move || files.stage_suspend_record(&record).map(|()| true))
                .await
                .context("store the snapshot")
        };
        self.sleepy.notify_one();
        let mut touched = std::mem::take(&mut self.touched);
        let (written, drafted, touched) = tokio::join!(self.write(&at), drafted, touched.join_next());
        if let Some(Ok(Ok(touched))) = touched {
            at.snapshot.touched = touched.into();
        }
        let committed = async {
            let has_record = written.and(drafted)?;
            blocking(move || {
                files
                    .check_free_space()
                    .and_then(|()| if has_record { files.commit_suspend_record() } else { Ok(()) })
            })
            .await
            .context("store the snapshot")
        };
        let Err(error) = committed.await else { return Ok(frozen) };
        self.go_on(&listener, at.link)
            .await
            .map_err(|fault| Unslept::Lost(Error::Vmm(format!("{error}; then {fault}"))))?;
        Err(self.thaw(at.link, error))
    }

    /// Adds a layer to the snapshot, and returns for how long the containers were stopped.
    /// `meanwhile` runs while they are.
    pub async fn checkpoint(
        &mut self,
        mut at: Occasion<'_>,
        meanwhile: impl Future<Output = Result<()>>,
    ) -> Result<Duration, Unslept> {
        self.get_ready(&mut at).await?;
        let stopped = Instant::now();
        let (_, listener) = self.halt(&at, &[]).await?;
        let (written, done) = tokio::join!(self.write(&at), meanwhile);
        self.go_on(&listener, at.link).await.map_err(Unslept::Lost)?;
        drop(listener);
        let thawed = at.link.call(wake(Vec::new()).map_err(Unslept::Lost)?).await;
        let stop = stopped.elapsed();
        self.vmm.unshare();
        written.and(done).and(thawed).and_then(|_| at.snapshot.stack()).map_err(Unslept::Running)?;
        self.changes = Changes::InFirecracker;
        Ok(stop)
    }

    /// Snapshots a guest that has not thawed since it was restored, and that is to be ended next.
    pub async fn dump(&mut self, mut at: Occasion<'_>) -> Result<(), Unslept> {
        self.get_ready(&mut at).await?;
        self.vmm.api.set_running(false, at.link.timeout()).await.map_err(Unslept::Lost)?;
        self.write(&at).await.map_err(Unslept::Lost)
    }

    async fn get_ready(&mut self, at: &mut Occasion<'_>) -> Result<(), Unslept> {
        if !at.snapshot.make_way().await.map_err(Unslept::Running)? {
            self.changes = Changes::Lost;
        }
        let expected = at.snapshot.files.create_outputs(at.host.uid, self.changes == Changes::AlsoInFile);
        let shared = expected.context("begin the snapshot").and_then(|()| self.vmm.share(&at.snapshot.files));
        shared.map_err(|error| self.running_still(error))
    }

    /// Stops the containers, silences the link and pauses the VM. Returns their PIDs and these cgroup
    /// files, and the port that the agent will call if it runs again.
    async fn halt(&mut self, at: &Occasion<'_>, files: &[&str]) -> Result<(Response, UnixListener), Unslept> {
        let frozen = async {
            let still = at.link.call(request::Kind::Freeze(Freeze {})).await;
            still.map_err(|error| Error::Guest(format!("a process did not stop: {error}")))?;
            // Not before, or a container could call it in the agent's place.
            let listener = self.vmm.listen()?;
            let files = files.iter().map(|&name| name.into()).collect();
            Ok((at.link.call(request::Kind::Quiesce(Quiesce { files })).await?, listener))
        };
        let frozen = frozen.await.map_err(|error| self.thaw(at.link, error))?;
        self.vmm.api.set_running(false, at.link.timeout()).await.map_err(Unslept::Lost)?;
        Ok(frozen)
    }

    async fn write(&mut self, at: &Occasion<'_>) -> Result<()> {
        let before = std::mem::replace(&mut self.changes, Changes::Lost);
        let written = self.vmm.api.snapshot(before != Changes::Lost, at.timeouts.snapshot.0).await;
        match &written {
            Ok(()) => self.changes = Changes::AlsoInFile,
            Err(error) if api::kept_dirty_pages(error) => self.changes = before,
            Err(_) => {}
        }
        if self.changes != Changes::AlsoInFile {
            let _ = at.snapshot.files.discard_diff();
        }
        written
    }

    /// Even a failed snapshot has reset the guest's connections.
    async fn go_on(&mut self, listener: &UnixListener, link: &AgentClient) -> Result<()> {
        self.vmm.api.set_running(true, link.timeout()).await?;
        self.vmm.accept(listener, link.timeout()).await.map(|connection| link.attach(connection))
    }

    /// Does not wait: a guest that was too busy to freeze in time thaws when it gets to this.
    fn thaw(&self, link: &AgentClient, cause: Error) -> Unslept {
        wake(Vec::new()).map_or_else(Unslept::Lost, |wake| {
            link.send(wake);
            self.running_still(cause)
        })
    }

    fn running_still(&self, cause: Error) -> Unslept {
        self.vmm.unshare();
        Unslept::Running(cause)
    }
}
