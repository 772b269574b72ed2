//! A VM that has been loaded from a snapshot, and the ways in which it writes the next one.

use std::fs::File;
use std::io;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smolder_firecracker::models::{MemoryBackend, VmState};
use smolder_firecracker::{Console, Version};
use smolder_store::backing::Claim;
use smolder_vm_snapshot::files::{DIFF, MEMORY, MODULES, SPILL, STATE, image_disk_name, writable_disk_name};
use tokio::net::UnixListener;
use tokio::task::JoinSet;

use super::balloon::{Balloon, Hold};
use super::clock::ClockTimer;
use super::dirty_pages::DirtyPages;
use super::load::{self, Loaded};
use super::paging::Paging;
use super::rates::{Limited, Rates};
use super::snapshot::Snapshot;
use super::spill::SpillFile;
use super::successor::Successor;
use super::vmm::{JailedProcess, Launch, Purpose, Vmm, anonymous_bytes};
use super::working_set::{WORKING_SET_WINDOW, WorkingSetRecorder};
use crate::agent::{AgentClient, GuestStats, Thaw};
use crate::error::{Context, Error, Result, VmError};
use crate::host::Host;
use crate::task::{BoxFuture, blocking};
use crate::time::Timings;

/// A running Firecracker VM. Dropping it kills the VMM.
pub struct Vm {
    vmm: Vmm,
    firecracker: Version,
    /// The memory file that Firecracker has mapped, unless the memory comes from a pager.
    memory: Option<Arc<File>>,
    /// This task drops the snapshot's own memory file from the page cache, if Firecracker has mapped the origin's file instead.
    _eviction: Option<JoinSet<()>>,
    paging: Option<Paging>,
    memory_bytes: u64,
    writable_disk_bytes: Vec<u64>,
    spill_bytes: Option<u64>,
    dirty_pages: DirtyPages,
    working_set: WorkingSetRecorder,
    clock_timer: Rc<ClockTimer>,
    balloon: Balloon,
    /// Whether the guest has taken memory offline, whose pages this VMM still has.
    has_shrunk: bool,
}

/// The options for restoring a sandbox's own VM. An inspection VM uses the default.
#[derive(Default)]
pub struct RestoreOptions<'a> {
    pub rates: Rates,
    /// This runs when the snapshot has been loaded, before the guest can write to its spill file.
    pub before_running: Option<BoxFuture<Result<()>>>,
    pub successor: Option<&'a mut Successor>,
}

/// The disks that a VM writes to.
pub struct VmDisks {
    pub writable: Vec<PathBuf>,
    /// The spill file, which must exist if the guest has one.
    pub spill: SpillFile,
}

/// What a VM needs in order to write a snapshot.
pub struct SnapshotContext<'a> {
    pub snapshot: &'a mut Snapshot,
    pub host: &'a Host,
    pub agent: &'a AgentClient,
    /// How long Firecracker may take to write the snapshot.
    pub timeout: Duration,
}

impl Vm {
    /// Starts a VMM in `host`'s jail and loads `snapshot` into it.
    ///
    /// The guest is connected to `agent` when this returns. Its containers stay frozen until a Wake request.
    pub async fn restore(
        snapshot: &Snapshot,
        disks: &VmDisks,
        RestoreOptions { rates, before_running, successor }: RestoreOptions<'_>,
        host: &Host,
        agent: &AgentClient,
        timings: &mut Timings,
    ) -> Result<Self> {
        let mut started = match successor {
            Some(successor) => successor.take(host, snapshot.dir()).await,
            None => None,
        };
        if started.is_none() {
            started = start_during_merge(snapshot, host).await;
        }
        let shared = snapshot.prepare_load().await?;
        let _room = snapshot.make_room_for_jail().await;
        let dir = snapshot.dir();
        let manifest = dir.check_page_map().and_then(|()| dir.manifest()).context("read the snapshot")?;
        timings.end_step("prepare");

        let mut paging = snapshot.pager().map(|pager| Paging::begin(Arc::clone(pager), agent));
        let (memory_path, memory, backend) = match snapshot.pager() {
            Some(pager) => (pager.socket(), None, MemoryBackend::Uffd(MEMORY)),
            None => {
                let file = File::open(dir.memory_path()).context("read the snapshot")?;
                (dir.memory_path(), Some(Arc::new(file)), MemoryBackend::File(MEMORY))
            }
        };
        let mut files = vec![(dir.path(STATE), STATE.into()), (memory_path, MEMORY.into())];
        files.extend((0..=manifest.pod_slots).map(|slot| (dir.image_disk(slot), image_disk_name(slot))));
        files.extend(
            (0..).zip(&disks.writable).map(|(index, disk)| (disk.clone(), writable_disk_name(index))),
        );
        let spill = manifest.has_spill_file.then(|| disks.spill.path().to_owned());
        files.extend(spill.clone().map(|spill| (spill, SPILL.into())));
        files.extend(manifest.has_modules.then(|| (dir.path(MODULES), MODULES.into())));
        let grant = |disks: &[PathBuf]| grant_disks(disks, host.uid).context("give Firecracker its disks");
        let writable_disk_bytes = grant(&disks.writable)?;
        let spill_bytes = grant(spill.as_slice())?.pop();
        let shared = shared.filter(|_| started.as_ref().is_none_or(JailedProcess::can_share_memory));
        let launch = Launch {
            host,
            cgroup: &host.cleanup.cgroup,
            programs: dir,
            files: &files,
            purpose: shared.as_ref().map_or(Purpose::Load, Purpose::LoadShared),
            limiters: &rates.limiters(&manifest),
            has_balloon: manifest.has_balloon,
            api_timeout: agent.extended_timeout(),
        };
        let clock_timer = Rc::new(ClockTimer::start().context("start a timer")?);
        let load =
            load::load(launch, started, (manifest.firecracker, backend), before_running, agent, timings);
        let Loaded { vmm, is_shared } = match &mut paging {
            Some(paging) => paging.watch(load).await?,
            None => load.await?,
        };
        if shared.is_some() && !is_shared {
            snapshot.forget_origin();
        }
        let shared = shared.filter(|_| is_shared);
        let memory = shared.as_ref().map(|shared| Arc::clone(shared.origin_file())).or(memory);

        Ok(Self {
            working_set: memory
                .clone()
                .map(|memory| WorkingSetRecorder::start(vmm.pid(), memory))
                .unwrap_or_default(),
            memory,
            _eviction: shared.map(|shared| shared.evict_own_file_after(WORKING_SET_WINDOW)),
            paging,
            vmm,
            firecracker: manifest.firecracker,
            memory_bytes: manifest.memory_bytes(),
            writable_disk_bytes,
            spill_bytes,
            dirty_pages: DirtyPages::Tracked,
            clock_timer,
            balloon: Balloon::default(),
            has_shrunk: false,
        })
    }

    /// From now on, gives the memory that the guest frees back to the host, if the guest has a balloon.
    pub fn start_balloon(&mut self, agent: &AgentClient) {
        if let Some(api) = self.vmm.take_balloon_api() {
            self.balloon = Balloon::start(api, agent.clone(), self.vmm.pid(), self.memory.clone());
        }
    }

    /// Has the guest empty its balloon, which stays empty until the result is dropped.
    pub async fn hold_balloon(&self) -> Result<Hold> {
        self.balloon.hold().await
    }

    pub fn note_shrink(&mut self) {
        self.has_shrunk = true;
    }

    pub fn has_shrunk(&self) -> bool {
        self.has_shrunk
    }

    pub fn firecracker(&self) -> Version {
        self.firecracker
    }

    /// Returns the sizes that the writable disks had when Firecracker opened them.
    pub fn writable_disk_bytes(&self) -> &[u64] {
        &self.writable_disk_bytes
    }

    /// Returns the length that the spill file had when Firecracker opened it, if the guest has one.
    pub fn spill_bytes(&self) -> Option<u64> {
        self.spill_bytes
    }

    /// Waits until it is time to compare the guest's clock with the host's.
    pub fn clock_check_due(&self) -> impl Future<Output = io::Result<()>> + use<> {
        let timer = Rc::clone(&self.clock_timer);
        async move { timer.due().await }
    }

    pub fn console(&self) -> Console {
        self.vmm.console()
    }

    /// Puts an image's disk in a pod slot that the guest is not using, and returns the disk's size.
    pub async fn insert_image(&mut self, snapshot: &Snapshot, slot: u32, disk: &Path) -> Result<u64> {
        let name = image_disk_name(slot);
        let link = || -> io::Result<u64> {
            let path = snapshot.dir().set_image_disk(slot, disk)?;
            self.vmm.replace_file(&path, &name)?;
            Ok(path.metadata()?.len())
        };
        let bytes = link().context("give the guest the image")?;
        self.vmm.api().reopen_drive(&name).await?;
        Ok(bytes)
    }

    pub fn set_oom_score_adj(&self, score: i32) -> Result<()> {
        let path = format!("/proc/{}/oom_score_adj", self.vmm.pid());
        std::fs::write(path, score.to_string()).context("set Firecracker's OOM score")
    }

    /// Waits for Firecracker to exit by itself, and returns a message that says how it ended.
    pub async fn exited(&mut self) -> String {
        let report = self.vmm.exited().await;
        let pager_failure = self.paging.as_ref().and_then(Paging::failure);
        pager_failure.map_or_else(|| format!("Firecracker {report}"), |failure| failure.to_string())
    }

    /// Starts to limit the rates of these devices, and to lift the limits of the others.
    pub fn limit_rates(&self, limited: Limited) {
        drop(self.vmm.throttle().set(limited));
    }

    /// Stops the guest at once. [`Self::end`] waits for the VMM to be gone.
    pub fn kill(&self) {
        self.vmm.kill();
    }

    /// Kills the VMM, waits for it, and removes its jail.
    pub async fn end(self) {
        drop(self.balloon);
        self.vmm.end().await;
    }

    /// Kills the VMM, and leaves the wait for it to `successor`.
    pub fn give_way_to(self, successor: &mut Successor) {
        drop(self.balloon);
        successor.follow(self.vmm.into_killed());
    }

    /// Freezes the guest and writes a durable snapshot. The VM is left paused, for the caller to end.
    ///
    /// `save` runs once the containers are frozen, and is told whether their uppers may have unsaved changes. `record` runs
    /// once the VM is paused. It returns the suspend record, with which a later task can continue
    /// the guest, or `None` if no later task will. Returns the guest's last statistics, with `cgroup_files`.
    pub async fn suspend(
        &mut self,
        mut context: SnapshotContext<'_>,
        cgroup_files: &[&str],
        save: impl AsyncFnOnce(bool),
        record: impl Future<Output = Result<Option<Vec<u8>>>>,
    ) -> Result<GuestStats, VmError> {
        let _hold = self.prepare_snapshot(&mut context).await?;
        let (stats, listener) = self.freeze_and_pause(context.agent, cgroup_files, save).await?;
        let Err(error) = self.write_and_commit(&mut context, record).await else { return Ok(stats) };
        if let Err(fault) = self.resume(&listener, context.agent).await {
            return Err(VmError::Fatal(Error::Vmm(format!("{error}; then {fault}"))));
        }
        Err(self.thaw_after(context.agent, error))
    }

    /// Adds a memory layer to the snapshot and lets the guest run on. `while_paused` runs while the VM is paused.
    /// Returns for how long the containers were stopped.
    pub async fn checkpoint(
        &mut self,
        mut context: SnapshotContext<'_>,
        while_paused: impl Future<Output = Result<()>>,
    ) -> Result<Duration, VmError> {
        context.agent.drop_page_cache().await?;
        let _hold = self.prepare_snapshot(&mut context).await?;
        let stopped_at = Instant::now();
        let (_, listener) = self.freeze_and_pause(context.agent, &[], async |_| {}).await?;
        let (written, other_work) = tokio::join!(self.write_snapshot(&context), while_paused);
        self.resume(&listener, context.agent).await.map_err(VmError::Fatal)?;
        drop(listener);
        let thawed = context.agent.wake(Vec::new(), Thaw::Now).await;
        let stopped_for = stopped_at.elapsed();
        self.vmm.unlink_outputs();
        written.and(other_work).and(thawed)?;
        context.snapshot.push_layer().await?;
        self.dirty_pages = DirtyPages::Tracked;
        Ok(stopped_for)
    }

    /// Writes a snapshot of a guest that has not thawed since it was restored. The caller ends the VM next.
    pub async fn snapshot_frozen(&mut self, mut context: SnapshotContext<'_>) -> Result<()> {
        let _hold = self.prepare_snapshot(&mut context).await?;
        self.vmm.api().set_state(VmState::Paused).await?;
        self.write_snapshot(&context).await
    }

    /// Has the guest empty its balloon, and makes the files for a snapshot. The caller keeps the result until the snapshot is over.
    async fn prepare_snapshot(&mut self, context: &mut SnapshotContext<'_>) -> Result<(Hold, Option<Claim>)> {
        let hold = self.balloon.hold().await?;
        if !context.snapshot.prepare_write().await? {
            self.dirty_pages = DirtyPages::Unknown;
        }
        let is_whole = self.dirty_pages == DirtyPages::Unknown;
        let most_bytes = if is_whole { self.memory_bytes } else { anonymous_bytes(self.vmm.pid())? };
        let claim = context.snapshot.claim_room(most_bytes).await;
        let dir = context.snapshot.dir();
        let keeps_diff = self.dirty_pages == DirtyPages::PartlyInDiffFile;
        dir.create_outputs(context.host.uid, keeps_diff).context("begin the snapshot")?;
        self.vmm.link_outputs(dir).inspect_err(|_| self.vmm.unlink_outputs())?;
        Ok((hold, claim))
    }

    /// Freezes the containers, quiesces the link and pauses the vCPUs. Returns the guest's statistics, and the listener
    /// to which the agent connects if the VM is resumed.
    async fn freeze_and_pause(
        &mut self,
        agent: &AgentClient,
        cgroup_files: &[&str],
        save: impl AsyncFnOnce(bool),
    ) -> Result<(GuestStats, UnixListener), VmError> {
        let quiesced = async {
            save(agent.freeze().await?).await;
            // The port opens only now, because a running container could connect in the agent's place.
            let listener = self.vmm.listen_for_agent()?;
            Ok((agent.quiesce(cgroup_files).await?, listener))
        };
        let quiesced = quiesced.await.map_err(|error| self.thaw_after(agent, error))?;
        self.vmm.api().set_state(VmState::Paused).await.map_err(|error| VmError::Fatal(error.into()))?;
        Ok(quiesced)
    }

    async fn write_and_commit(
        &mut self,
        context: &mut SnapshotContext<'_>,
        record: impl Future<Output = Result<Option<Vec<u8>>>>,
    ) -> Result<()> {
        let dir = context.snapshot.dir().clone();
        let stage_record = async {
            let Some(record) = record.await? else { return Ok(false) };
            let dir = dir.clone();
            blocking(move || dir.stage_suspend_record(&record)).await.context("store the snapshot")?;
            Ok(true)
        };
        let working_set = self.working_set.take();
        let (written, has_record, working_set) =
            tokio::join!(self.write_snapshot(context), stage_record, working_set);
        if let Some(working_set) = working_set {
            context.snapshot.set_working_set(working_set);
        }
        let has_record = written.and(has_record)?;
        let reserve = context.snapshot.reserve().clone();
        let commit = move || {
            dir.reserve_for_merge(&reserve)?;
            if has_record {
                dir.commit_suspend_record().inspect_err(|_| dir.cancel_reservation())
            } else {
                Ok(())
            }
        };
        blocking(commit).await.context("store the snapshot")
    }

    async fn write_snapshot(&mut self, context: &SnapshotContext<'_>) -> Result<()> {
        self.vmm.throttle().set(Limited::Nothing).await?;
        let dir = context.snapshot.dir();
        let before = std::mem::replace(&mut self.dirty_pages, DirtyPages::Unknown);
        let diff = File::open(dir.path(DIFF)).context("begin the snapshot")?;
        let written = self.vmm.create_snapshot(before.snapshot_type(), context.timeout).await;
        if before == DirtyPages::Tracked && written.is_ok() {
            self.dirty_pages = DirtyPages::PartlyInDiffFile;
            return Ok(());
        }

        let memory_bytes = self.memory_bytes;
        let judge = move || (before.after_snapshot(written.as_ref().copied(), &diff, memory_bytes), written);
        let (after, written) = blocking(judge).await;
        self.dirty_pages = after;
        if self.dirty_pages == DirtyPages::PartlyInDiffFile {
            return Ok(());
        }
        let _ = dir.discard_diff();
        written?;
        Err(Error::Vmm("it lost track of changed pages when an earlier snapshot failed; try again".into()))
    }

    /// Resumes the vCPUs and accepts the agent's new connection. Even a failed snapshot resets the old connection.
    async fn resume(&mut self, listener: &UnixListener, agent: &AgentClient) -> Result<()> {
        self.vmm.throttle().set(Limited::Network).await?;
        self.vmm.api().set_state(VmState::Resumed).await?;
        agent.attach(self.vmm.accept_agent(listener, agent.timeout()).await?);
        Ok(())
    }

    /// Lets the containers run again after `cause` has prevented a snapshot.
    fn thaw_after(&self, agent: &AgentClient, cause: Error) -> VmError {
        self.vmm.unlink_outputs();
        agent.thaw().map_or_else(VmError::Fatal, |()| VmError::Recoverable(cause))
    }
}

/// Starts a VMM if the snapshot is being merged, so that the start and the merge overlap. After a failure, the VMM is started as usual.
async fn start_during_merge(snapshot: &Snapshot, host: &Host) -> Option<JailedProcess> {
    if !snapshot.is_merging() || !snapshot.has_room_for_jail() {
        return None;
    }
    JailedProcess::start(host, host.jail(), &host.cleanup.cgroup, snapshot.dir(), Purpose::LoadEither)
        .await
        .ok()
}

/// Lets `uid` write to the disks, and returns their sizes.
fn grant_disks(disks: &[PathBuf], uid: u32) -> io::Result<Vec<u64>> {
    let grant = |disk: &PathBuf| {
        chown(disk, Some(uid), None)?;
        Ok(disk.metadata()?.len())
    };
    disks.iter().map(grant).collect()
}
