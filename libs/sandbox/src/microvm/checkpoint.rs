//! Makes a checkpoint. It is a temporary directory within the sandbox's own until all of it is durable, and then gets
//! its name by one rename.

use std::fs::{self, File};
use std::io::{self, BufWriter};
use std::path::PathBuf;
use std::time::Duration;

use smolder_proto::request::Kind;
use smolder_proto::{Flush, MoveSpill};
use smolder_store::ignore_not_found;
use smolder_store::layout::snapshot::{APPLIED, BASELINE};
use smolder_store::time::now_millis;
use smolder_vm_snapshot::files::SHARES;
use smolder_vm_snapshot::{
    Checkpoint, Guest, Lineage, Name, Origin, PodContainer, Record, archive, random_id,
};

use super::inspect::{InspectedDisks, Inspection, InspectionJail};
use super::resources::HostResources;
use super::source::ARCHIVE;
use super::suspend::release_traffic_after_snapshot;
use super::{metadata, resume};
use crate::agent::{AgentClient, BakeReport};
use crate::containers::{Container, Containers, room_bytes};
use crate::error::{Context, Error, Result, VmError};
use crate::host::{TEMPORARY_SNAPSHOT, create_private_dir};
use crate::request::{CheckpointKind, CheckpointReport};
use crate::task::blocking;
use crate::text::printable;
use crate::vm::{Snapshot, SnapshotContext, SpillFile, Vm};

/// The most removed paths, and the most warnings, that are passed on from a guest's report of a bake.
const MAX_REPORT_LINES: usize = 1000;
/// How long a kill lets a captured checkpoint wait for the store's lock, before the checkpoint is given up.
const STORE_LOCK_GRACE: Duration = Duration::from_secs(5);

/// A checkpoint that has the guest's state, and is not stored yet. Dropping it removes its files.
pub(crate) struct Capture {
    checkpoint: Checkpoint,
    destination: Destination,
    report: CheckpointReport,
}

enum Destination {
    Store { name: Name, is_unnamed: bool, is_baked: bool },
    Archive(PathBuf),
}

/// Refuses containerd's own checkpoints for a sandbox with volumes. containerd does not say whether it restores the same
/// container or a copy, so the shim could not decide between using the real volumes and copying them.
pub fn refuse_volumes_for_containerd(resources: &HostResources) -> Result<()> {
    if resources.storage.disks.volumes().is_empty() {
        return Ok(());
    }
    Err(Error::Unsupported(
        "containerd's checkpoints of a sandbox with a volume; use `smolder checkpoint`".into(),
    ))
}

/// Refuses a checkpoint that cannot be made.
pub fn check(resources: &HostResources, containers: &Containers, kind: &CheckpointKind) -> Result<()> {
    resume::refuse_while_holding(resources)?;
    let (_, workload) = containers.workload()?;
    if !workload.processes.init().is_running() {
        return Err(Error::WrongState("the container is not running"));
    }
    let staged = &resources.storage.staged;
    if staged.shares_of(workload).len() != staged.paths().len() {
        return Err(Error::WrongState("the pod's container does not mount the pod's staged directories"));
    }
    match destination(resources, kind)? {
        Destination::Archive(_) if containers.is_pod() => {
            Err(Error::Unsupported("containerd's checkpoints of a pod; use `smolder checkpoint`".into()))
        }
        Destination::Archive(_) => refuse_volumes_for_containerd(resources),
        Destination::Store { name, is_baked, .. } => {
            resources.spec.checkpoint_store().check_free(&name).map_err(Error::Store)?;
            if is_baked
                && (resources.storage.disks.count() > 0 || containers.sandbox().boot.root.swap_bytes > 0)
            {
                let what = "baking a sandbox with swap, a volume or its upper on disk, where what is removed would linger";
                return Err(Error::Unsupported(what.into()));
            }
            Ok(())
        }
    }
}

fn destination(resources: &HostResources, kind: &CheckpointKind) -> Result<Destination> {
    let (text, is_baked) = match kind {
        CheckpointKind::Archive(dir) => return Ok(Destination::Archive(dir.clone())),
        CheckpointKind::Plain(text) => (text, false),
        CheckpointKind::Baked(text) => (text, true),
    };
    let is_unnamed = text.is_empty();
    let name =
        resources.spec.checkpoint_name(&if is_unnamed { generate_name(resources) } else { text.clone() })?;
    Ok(Destination::Store { name, is_unnamed, is_baked })
}

fn generate_name(resources: &HostResources) -> String {
    match resources.spec.short_name() {
        "" => format!("{:.12}-{:.8}", resources.env.task.id, random_id()),
        name => format!("{name:.60}-{:.8}", random_id()),
    }
}

/// Copies the state of the guest, which is running if there is a `vm` and is suspended otherwise.
pub async fn capture(
    resources: &mut HostResources,
    containers: &mut Containers,
    vm: Option<&mut Vm>,
    kind: &CheckpointKind,
) -> Result<Capture, VmError> {
    let destination = destination(resources, kind)?;
    let reserve = resources.snapshot.reserve().clone();
    blocking(move || reserve.check_room_for_new_work()).await.map_err(Error::Store)?;
    resources.finish_paging().await?;
    resources.fetch_offloaded().await?;
    let is_suspended = vm.is_none();
    if !is_suspended {
        containers.forget_departed_users().await;
    }
    // The background merge may be working on the last temporary checkpoint, if that could not be stored.
    resources.snapshot.wait_until_idle().await;
    let dir = resources.host.cleanup.dir.join(TEMPORARY_SNAPSHOT);
    let checkpoint =
        blocking(move || Checkpoint::create_temporary(dir)).await.context("begin the checkpoint")?;
    let mut report = CheckpointReport::default();
    match vm {
        Some(vm) => report.stopped_for = add_layer(resources, vm, &checkpoint).await?,
        None => share_suspended(resources, &checkpoint).await?,
    }
    let mut checkpoint = link_snapshot(resources, checkpoint).await?;

    let is_baked = matches!(kind, CheckpointKind::Baked(_));
    if is_baked || (is_suspended && containers.workload()?.1.upper.has_host_writes().await?) {
        checkpoint = amend(resources, containers, checkpoint, is_baked, &mut report).await?;
    }
    Ok(Capture { checkpoint, destination, report })
}

/// Snapshots the running guest as a new memory layer, and copies its disks and its file server's state as of the
/// same instant. Returns for how long the containers were stopped.
async fn add_layer(
    resources: &mut HostResources,
    vm: &mut Vm,
    checkpoint: &Checkpoint,
) -> Result<Duration, VmError> {
    let must_hold_traffic = vm.firecracker().misses_received_frames();
    let timeout = resources.spec.config.timeouts.snapshot.0;
    let spill = resources.spill_file();
    let reserve = resources.snapshot.reserve().clone();
    let added = async {
        if must_hold_traffic {
            resources.network.hold_traffic(&resources.host).await?;
        }
        let shares_state = resources.snapshot.dir().path(SHARES);
        let while_paused = async {
            resources.storage.disks.copy_to(checkpoint.files.clone()).await?;
            copy_spill_file(spill, checkpoint).await?;
            match &mut resources.file_server {
                Some(server) => server.save_state(shares_state, room_bytes(&reserve), timeout).await,
                None => Ok(()),
            }
        };
        let context = SnapshotContext {
            snapshot: &mut resources.snapshot,
            host: &resources.host,
            agent: &resources.agent,
            timeout,
        };
        vm.checkpoint(context, while_paused).await
    };
    let added = added.await;
    if must_hold_traffic {
        release_traffic_after_snapshot(resources, vm).await;
    }
    added.map_err(|error| match error {
        VmError::Recoverable(error) => {
            Error::Transition(format!("no checkpoint was made, and the task is still running: {error}"))
                .into()
        }
        fatal @ VmError::Fatal(_) => fatal,
    })
}

/// Lets a checkpoint share the suspended guest's memory, and copies the guest's disks.
pub async fn share_suspended(resources: &mut HostResources, checkpoint: &Checkpoint) -> Result<()> {
    resources.snapshot.share_as_base().await?;
    resources.storage.disks.copy_to(checkpoint.files.clone()).await?;
    copy_spill_file(resources.spill_file(), checkpoint).await?;
    // A pod does not save its file server's state when it is suspended.
    if let Some(server) = resources.file_server.as_mut().filter(|_| resources.spec.is_pod) {
        resources.snapshot.dir().forget_shares_checksum().context("store the checkpoint")?;
        server
            .save_state(
                resources.snapshot.dir().path(SHARES),
                room_bytes(resources.snapshot.reserve()),
                resources.spec.config.timeouts.snapshot.0,
            )
            .await?;
    }
    Ok(())
}

async fn copy_spill_file(spill: SpillFile, checkpoint: &Checkpoint) -> Result<()> {
    if !spill.is_used() {
        return Ok(());
    }
    let copy = SpillFile::of(&checkpoint.files);
    blocking(move || spill.copy_to(&copy)).await.context("copy its spill file")
}

/// Syncs the checkpoint's disks, and links the sandbox's snapshot and baseline into it.
pub async fn link_snapshot(resources: &HostResources, checkpoint: Checkpoint) -> Result<Checkpoint> {
    let snapshot = resources.snapshot.dir().clone();
    let disks = resources.storage.disks.count();
    let baseline = resources.storage.staged.baseline().to_owned();
    let applied = resources.storage.staged.applied();
    let link = move || {
        sync_disks(&checkpoint, disks)?;
        ignore_not_found(fs::hard_link(applied, checkpoint.files.path(APPLIED)))?;
        ignore_not_found(fs::hard_link(baseline, checkpoint.files.path(BASELINE)))?;
        checkpoint.files.link_layers_from(&snapshot).map(|()| checkpoint)
    };
    blocking(link).await.context("store the checkpoint")
}

fn sync_disks(checkpoint: &Checkpoint, count: u32) -> io::Result<()> {
    SpillFile::of(&checkpoint.files).sync()?;
    (0..count).try_for_each(|index| File::open(checkpoint.files.writable_disk(index))?.sync_all())
}

/// Runs the checkpoint of a suspended guest in an inspection VM, to give it the files that were copied into the
/// container during the suspend, and to clean it if `is_baked` is set. The sandbox's own snapshot is only read.
async fn amend(
    resources: &HostResources,
    containers: &Containers,
    checkpoint: Checkpoint,
    is_baked: bool,
    report: &mut CheckpointReport,
) -> Result<Checkpoint> {
    if is_baked && !checkpoint.files.knows_free_pages().context("read the snapshot")? {
        return Err(Error::Unsupported(
            "baking with this guest kernel, whose freed memory it cannot find".into(),
        ));
    }
    let spill = SpillFile::of(&checkpoint.files);
    let spill_bytes = resources
        .spill_bytes()
        .map(|bytes| spill.path().metadata().map_or(bytes, |file| file.len().max(bytes)));
    if let Some(bytes) = spill_bytes {
        // A bake moves the spilled pages to the second half and back.
        spill.extend(2 * bytes).context("grow the spill file")?;
    }
    let timeouts = &resources.spec.config.timeouts;
    let mut snapshot = Snapshot::new(checkpoint.files.0.clone(), resources.snapshot.reserve().clone(), None);
    let mut inspection = Inspection::start(
        &resources.host,
        InspectionJail::Transition,
        &snapshot,
        InspectedDisks::Amended,
        timeouts,
    )
    .await?;
    let amended = async {
        let guest = resources.with_file_timeout(inspection.agent());
        let cleaned = amend_guest(&guest, containers, is_baked).await?;
        if let Some(bytes) = spill_bytes.filter(|_| is_baked && spill.is_used()) {
            scrub_spill_file(&guest, &spill, bytes).await?;
        }
        inspection.write_snapshot(&mut snapshot, timeouts).await.map(|()| cleaned)
    };
    let amended = amended.await;
    if let Some(cleaned) = inspection.end(amended).await? {
        report_bake(resources, cleaned, report);
    }
    let disks = resources.storage.disks.count();
    let merge = move || {
        match spill_bytes {
            Some(bytes) if spill.is_used() => spill.truncate(bytes)?,
            _ => spill.remove()?,
        }
        sync_disks(&checkpoint, disks)?;
        let memory = checkpoint.files.merge()?;
        memory.punch_free_pages(|| false)?;
        if is_baked {
            memory.punch_zero_pages()?;
        }
        checkpoint.files.commit_merge(&memory).map(|()| checkpoint)
    };
    blocking(merge).await.context("store the checkpoint")
}

/// Erases the freed pages from a baked guest's spill file. The caller has extended the file to twice `bytes`.
///
/// The host cannot tell which parts of the file are in use. So the guest moves all its pages to the second half, the
/// first half is erased, and the pages move back.
async fn scrub_spill_file(guest: &AgentClient, spill: &SpillFile, bytes: u64) -> Result<()> {
    guest.execute(Kind::MoveSpill(MoveSpill { offset: bytes })).await?;
    let spill = spill.clone();
    blocking(move || spill.erase_start(bytes)).await.context("erase the spill file")?;
    guest.execute(Kind::MoveSpill(MoveSpill { offset: 0 })).await?;
    // The moves have freed memory that held pages of files.
    guest.bake().await.map(drop)
}

async fn amend_guest(
    guest: &AgentClient,
    containers: &Containers,
    is_baked: bool,
) -> Result<Option<BakeReport>> {
    let (_, workload) = containers.workload()?;
    workload.upper.copy_host_writes(&guest.for_container(workload.agent.container())).await?;
    // Writing to an upper on disk has thawed its filesystem, and a snapshot needs that frozen.
    if workload.upper.size().is_on_disk {
        guest.execute(Kind::Flush(Flush {})).await?;
    }
    if is_baked { guest.bake().await.map(Some) } else { Ok(None) }
}

fn report_bake(resources: &HostResources, cleaned: BakeReport, report: &mut CheckpointReport) {
    let quote =
        |lines: &[String]| Vec::from_iter(lines.iter().take(MAX_REPORT_LINES).map(|line| printable(line)));
    report.removed = quote(&cleaned.removed);
    report.removed_count = cleaned.removed_count;
    // The agent cannot enter a staged directory without the file server, which an inspection VM does not have.
    for path in resources.storage.staged.paths() {
        let warning = format!("{} is staged and is not cleaned: every clone has its changes", path.display());
        report.warnings.push(printable(&warning));
    }
    report.warnings.extend(quote(&cleaned.warnings));
}

/// Stores a captured checkpoint. `is_running` says whether the sandbox's guest is running.
pub async fn commit(
    resources: &mut HostResources,
    containers: &mut Containers,
    is_running: bool,
    Capture { checkpoint, destination, mut report }: Capture,
) -> Result<CheckpointReport> {
    let described = describe_image(resources, containers).await;
    let (name, is_unnamed, is_baked) = match destination {
        Destination::Store { name, is_unnamed, is_baked } => (name, is_unnamed, is_baked),
        // An archive needs the image's names only for messages, so a failure to look them up does not matter.
        Destination::Archive(dir) => {
            let record =
                record(resources, containers, resources.history.next_off_branch(), Origin::default());
            return write_archive(resources, is_running, checkpoint, record, dir).await.map(|()| report);
        }
    };
    let history = &resources.history;
    let lineage = if is_baked { history.next_off_branch() } else { history.next_on_branch() };
    let record =
        record(resources, containers, lineage.clone(), Origin { is_unnamed, is_baked, ..Origin::default() });
    report.name = name.to_string();

    // While the store is locked, no `prune` can release the image's lease before this checkpoint has its name.
    let store = resources.spec.checkpoint_store();
    let locking = store.clone();
    let lock = blocking(move || locking.lock());
    let lock = resources.env.cancellation.run_with_grace(STORE_LOCK_GRACE, lock).await?;
    let leased = resources.env.frontend.lease_image(&resources.spec.config, &record.image);
    if let Err(error) = async {
        described?;
        if record.image.chain.is_empty() { Ok(()) } else { leased.await }
    }
    .await
    {
        report.warnings.push(format!("its image is not safe from containerd's collector: {error}"));
    }
    let store_checkpoint = move || {
        let mut checkpoint = checkpoint;
        let stored = lock.and_then(|_lock| {
            checkpoint.write_record(&record)?;
            store.commit(&mut checkpoint, &name)
        });
        (checkpoint, stored)
    };
    let (checkpoint, stored) = blocking(store_checkpoint).await;
    // The memory layers are merged even if the checkpoint could not be stored, or they would pile up.
    if is_running && !is_baked {
        resources.snapshot.rebase_on(checkpoint);
    }
    stored.map_err(|error| {
        Error::Store(io::Error::new(error.kind(), format!("cannot keep the checkpoint: {error}")))
    })?;
    if !is_baked {
        resources.history.advance(lineage, report.name.clone());
    }
    Ok(report)
}

async fn write_archive(
    resources: &HostResources,
    is_running: bool,
    checkpoint: Checkpoint,
    record: Record,
    dir: PathBuf,
) -> Result<()> {
    let layered = is_running.then(|| resources.snapshot.dir().clone());
    let write = move || -> Result<()> {
        create_private_dir(&dir)?;
        let write = || {
            checkpoint.write_record(&record)?;
            checkpoint.make_loadable()?;
            // The checkpoint has been merged anyway, so a running guest's snapshot uses the merged file in place of
            // its memory layers.
            layered.map_or(Ok(()), |snapshot| snapshot.rebase(&checkpoint.files))?;
            let file = File::create(dir.join(ARCHIVE))?;
            archive::write(checkpoint, "", BufWriter::new(&file), |_, _| {})?;
            file.sync_all()
        };
        write().context("write the checkpoint")
    };
    blocking(write).await
}

/// Asks containerd for the names of the workload's image, unless they are known.
async fn describe_image(resources: &HostResources, containers: &mut Containers) -> Result<()> {
    let id = containers.workload()?.0.clone();
    let image = &mut containers[&id].image;
    // Docker's images, and a directory that serves as a root filesystem, are not in containerd.
    if image.chain.is_empty() && resources.spec.has_containerd_snapshot {
        let described =
            resources.env.frontend.describe_image(&resources.spec.config, resources.env.containerd_id(&id));
        *image = smolder_vm_snapshot::Image { disk: image.disk.clone(), ..described.await? };
    }
    Ok(())
}

fn record(resources: &HostResources, containers: &Containers, lineage: Lineage, origin: Origin) -> Record {
    record_for(resources, containers, containers.workload_or_sandbox(), lineage, origin)
}

/// Describes the guest, with `workload` as its container.
pub fn record_for(
    resources: &HostResources,
    containers: &Containers,
    workload: &Container,
    lineage: Lineage,
    origin: Origin,
) -> Record {
    let init = workload.processes.init();
    let pod_container = (workload.agent.container() > 0).then(|| PodContainer {
        number: workload.agent.container(),
        init_process_id: init.guest_id(),
        init_guest_pid: init.guest_pid(),
        shares: workload.share_numbers(),
    });
    let upper = resources.vm_size.upper;
    let guest = Guest {
        task: resources.history.task().into(),
        running: workload.processes.running().map(|process| process.guest_id()).collect(),
        users: workload.privileges.exec_users(),
        init_guest_pid: containers.sandbox().processes.init().guest_pid(),
        memory_mib: resources.vm_size.memory_range.map(|_| resources.vm_size.memory_mib),
        upper_bytes: upper.size.0,
        upper_inodes: upper.inodes,
        upper_is_on_disk: upper.is_on_disk,
        upper_memory_bytes: upper.memory.map(|memory| memory.0),
        pod_container,
        pod_state: None,
    };
    let origin = Origin {
        unix_millis: now_millis(),
        sandbox: resources.env.task.id.clone(),
        sandbox_name: resources.spec.name.clone(),
        ..origin
    };
    let mut metadata = metadata::collect(resources, containers, workload);
    metadata.lineage = lineage;
    Record::new(origin, workload.image.clone(), guest, metadata)
}
