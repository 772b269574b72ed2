//! A sandbox's VM. It only ever starts from a [`Snapshot`], and ends in one or for good.

mod api;
mod console;
mod laps;
mod snapshot;
pub mod template;
mod vmm;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustix::rand::{GetRandomFlags, getrandom};
use smolder_config::Timeouts;
use smolder_proto::{Answer, Freeze, Request, Still, Wake, request};
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;

pub use self::api::Devices;
pub use self::laps::Laps;
use self::snapshot::Manifest;
use self::snapshot::files::{MEMORY, STATE, drive_name};
pub use self::snapshot::{Progress, Snapshot};
use self::vmm::Vmm;
use crate::containerd::METRIC_FILES;
use crate::error::{Doing, Error, Result, blocking};
use crate::host::Host;
use crate::link::Link;

/// The pages that a guest touches in this time are read ahead when it next wakes.
const WAKING: Duration = Duration::from_secs(2);

pub struct Vm {
    vmm: Vmm,
    changes: Changes,
    touched: JoinSet<io::Result<Vec<Range<u64>>>>,
    sleepy: Arc<Notify>,
}

/// Where it is known which pages differ from the memory file.
#[derive(Clone, Copy, PartialEq)]
enum Changes {
    InFirecracker,
    /// And in the file that a sleep which failed has left.
    AlsoInFile,
    Lost,
}

/// Why a VM did not go to sleep.
pub enum Unslept {
    /// It is running as before.
    Running(Error),
    /// And it could not be made to go on either.
    Lost(Error),
}

impl Vm {
    /// Returns a guest that is connected to `link` but still frozen: [`wake`] comes next.
    pub async fn restore(snapshot: &Snapshot, host: &Host, link: &Link, laps: &mut Laps) -> Result<Self> {
        snapshot.ready().await?;
        let (files, memory) = (&snapshot.files, snapshot.files.memory_path());
        let Manifest { firecracker, slots, .. } = files.manifest().doing("read the snapshot")?;
        laps.lap("prepare");
        let mut linked = vec![(files.path(STATE), STATE.into()), (memory.clone(), MEMORY.into())];
        linked.extend((0..=slots).map(|drive| (files.drive(drive), drive_name(drive))));
        let mut vmm = Vmm::launch(host, &host.footprint.cgroup, &files.0, &linked).await?;
        laps.lap("spawn");
        let connected = async {
            let listener = vmm.listen()?;
            vmm.api.load(firecracker, link.timeout()).await?;
            laps.lap("load");
            vmm.accept(&listener, link.timeout()).await
        };
        match connected.await {
            Ok(connection) => link.attach(connection),
            Err(error) => return Err(vmm.fail(error).await),
        }
        laps.lap("connect");

        let (mut touched, sleepy) = (JoinSet::new(), Arc::new(Notify::new()));
        let (pid, cut_short) = (vmm.pid(), Arc::clone(&sleepy));
        touched.spawn(async move {
            let _ = tokio::time::timeout(WAKING, cut_short.notified()).await;
            blocking(move || smolder_memory::touched::record(pid, &File::open(memory)?)).await
        });
        Ok(Self { vmm, changes: Changes::InFirecracker, touched, sleepy })
    }

    /// Freezes the guest and snapshots it. It is left paused: the caller ends it with [`Self::end`].
    /// `record` runs once the guest is frozen, and gives what else a later shim would need to know,
    /// if one is to continue it.
    pub async fn sleep(
        &mut self,
        snapshot: &mut Snapshot,
        host: &Host,
        link: &Link,
        timeouts: &Timeouts,
        record: impl Future<Output = Result<Option<Vec<u8>>>>,
    ) -> Result<Answer, Unslept> {
        if !snapshot.make_way().await.map_err(Unslept::Running)? {
            self.changes = Changes::Lost;
        }
        let expected = snapshot.files.expect(host.uid, self.changes == Changes::AlsoInFile);
        let shared = expected.doing("begin the snapshot").and_then(|()| self.vmm.share(&snapshot.files));
        let listener = shared.and_then(|()| self.vmm.listen()).map_err(|error| self.running_still(error))?;
        let frozen = match freeze(link).await {
            Ok(frozen) => frozen,
            Err(error) => return Err(self.thaw(link, error)),
        };
        self.vmm.api.set_running(false, link.timeout()).await.map_err(Unslept::Lost)?;
        let Err(error) = self.write(snapshot, timeouts, record).await else { return Ok(frozen) };
        // Even a failed snapshot has reset the guest's connections.
        let reconnected = async {
            self.vmm.api.set_running(true, link.timeout()).await?;
            self.vmm.accept(&listener, link.timeout()).await
        };
        link.attach(
            reconnected.await.map_err(|fault| Unslept::Lost(Error::Vmm(format!("{error}; then {fault}"))))?,
        );
        Err(self.thaw(link, error))
    }

    async fn write(
        &mut self,
        snapshot: &mut Snapshot,
        timeouts: &Timeouts,
        record: impl Future<Output = Result<Option<Vec<u8>>>>,
    ) -> Result<()> {
        let (before, files) = (std::mem::replace(&mut self.changes, Changes::Lost), snapshot.files.clone());
        let drafted = async {
            let Some(record) = record.await? else { return Ok(false) };
            let files = files.clone();
            blocking(move || files.draft_record(&record).map(|()| true)).await.doing("store the snapshot")
        };
        self.sleepy.notify_one();
        let written = self.vmm.api.snapshot(before != Changes::Lost, timeouts.snapshot.0);
        let (written, drafted, touched) = tokio::join!(written, drafted, self.touched.join_next());
        if let Some(Ok(Ok(touched))) = touched {
            snapshot.touched = touched.into();
        }
        match &written {
            Ok(()) => self.changes = Changes::AlsoInFile,
            Err(error) if api::kept_dirty_pages(error) => self.changes = before,
            Err(_) => {}
        }
        if self.changes != Changes::AlsoInFile {
            let _ = snapshot.files.discard_changes();
        }
        let has_record = written.and(drafted)?;
        blocking(move || files.check_room().and_then(|()| if has_record { files.commit() } else { Ok(()) }))
            .await
            .doing("store the snapshot")
    }

    /// Does not wait: a guest that was too busy to freeze in time thaws when it gets to this.
    fn thaw(&self, link: &Link, cause: Error) -> Unslept {
        wake(Vec::new()).map_or_else(Unslept::Lost, |wake| {
            link.tell(wake);
            self.running_still(cause)
        })
    }

    fn running_still(&self, cause: Error) -> Unslept {
        self.vmm.unshare();
        Unslept::Running(cause)
    }

    /// Puts the image's `disk` in a drive that the guest is not using, and returns its size.
    pub async fn insert(&mut self, snapshot: &Snapshot, drive: u32, disk: &Path, link: &Link) -> Result<u64> {
        let linked = snapshot.files.set_drive(drive, disk).and_then(|path| {
            self.vmm.replace(&path, &drive_name(drive))?;
            Ok(path.metadata()?.len())
        });
        let bytes = linked.doing("give the guest the image")?;
        self.vmm.api.reopen_drive(drive, link.timeout()).await.map(|()| bytes)
    }

    pub fn set_oom_score(&self, score: i32) -> Result<()> {
        let path = format!("/proc/{}/oom_score_adj", self.vmm.pid());
        std::fs::write(path, score.to_string()).doing("set Firecracker's OOM score")
    }

    /// Returns when Firecracker has exited by itself, with its last words.
    pub async fn died(&mut self) -> String {
        self.vmm.died().await
    }

    /// Stops the guest now. [`Self::end`] waits for that.
    pub fn kill(&mut self) {
        self.vmm.kill();
    }

    pub async fn end(self) {
        self.vmm.end().await;
    }

    /// The last of what Firecracker and the guest's serial console wrote.
    pub fn serial(&self) -> watch::Receiver<Vec<u8>> {
        self.vmm.serial()
    }
}

/// Stops the containers and silences the link. Returns their PIDs and cgroup files.
async fn freeze(link: &Link) -> Result<Answer> {
    link.call(request::Kind::Still(Still {}))
        .await
        .map_err(|error| Error::Guest(format!("a process did not stop: {error}")))?;
    link.call(request::Kind::Freeze(Freeze { files: METRIC_FILES.map(Into::into).into() })).await
}

/// The request that gives a frozen guest the time, fresh randomness and what it missed, and thaws it.
pub fn wake(missed: Vec<Request>) -> Result<request::Kind> {
    let mut entropy = vec![0; 32];
    getrandom(&mut entropy[..], GetRandomFlags::empty()).doing("get random bytes")?;
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let unix_nanos = now.as_nanos().try_into().unwrap_or(u64::MAX);
    Ok(request::Kind::Wake(Wake { unix_nanos, entropy, missed }))
}
