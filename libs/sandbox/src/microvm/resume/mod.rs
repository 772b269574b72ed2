//! Lets a pod with `smolder.resume` continue the pod state that the last pod of its name has left, and leave the next one.
//!
//! | When | What happens |
//! |---|---|
//! | The sandbox is created | It claims the name, and restores the state's guest with every container held |
//! | The first container is created | The emptyDirs get their files back |
//! | A container is created | It *adopts* the held container of its name, if there is one |
//! | A container starts | The state is *spent*, so that no other pod can continue it. An adopted container thaws |
//! | A container writes files | Its journal on the node follows them, unless its upper is on disk |
//! | The pod goes into standby | The guest and the directories become a state on this node, which is spent at the wake |
//! | A container is told to stop | It is held, and its `VOLUME`s are moved to where containerd does not delete them |
//! | The sandbox stops | The emptyDirs are moved likewise. The guest and the directories become the new state, and the name is released |
//! | The pod crashes | The directories are moved. They and the journals, or the disk of the uppers, become a *files-only state*, with which the next pod's containers start afresh |
//!
//! Until the state is spent, a failure leaves it as it was for another pod. A spent checkpoint stays on the node until the pod has
//! saved a newer one, so that the operator can recover it after a crash.

mod adopt;
mod command;
mod crashed;
mod deadlocks;
mod directories;
mod files;
mod held;
mod init_containers;
mod name;
mod save;
mod upper_disk;

use std::io;
use std::time::Duration;

use smolder_config::VmSize;
use smolder_vm_snapshot::{PodState, StateDir, StateRecord};

pub use self::adopt::{prepare_create, prepare_start};
use self::crashed::CrashedContainers;
use self::deadlocks::DeadlockWatch;
use self::directories::EmptyDirs;
use self::files::Journals;
pub use self::files::{journal_writers, move_directories, move_image_volumes, restore_upper};
use self::held::HeldContainers;
use self::init_containers::InitContainers;
use self::name::ClaimedName;
use self::save::StandbySave;
pub use self::save::{save, save_in_standby};
use super::memory;
use super::resources::HostResources;
use super::restore::plan::{check_security_and_mounts, check_size};
use super::source::CheckpointSource;
use crate::containers::{Container, Containers};
use crate::error::{Error, Result};
use crate::id::ContainerId;
use crate::task::blocking;
use crate::text::printable;

/// What a pod with `smolder.resume` has beyond other pods.
pub struct Resume {
    pub name: ClaimedName,
    pub held: HeldContainers,
    pub init_containers: InitContainers,
    pub standby_save: StandbySave,
    pub deadlocks: DeadlockWatch,
    crashed: CrashedContainers,
    journals: Journals,
    empty_dirs: EmptyDirs,
    /// Whether the name's last state has been marked as used. This is also set when the first container of a pod with no state starts.
    is_spent: bool,
}

impl Resume {
    /// Returns whether the pod has done work that only a new state would keep.
    pub fn has_run(&self) -> bool {
        self.is_spent
    }
}

/// Claims the pod's name, if it has `smolder.resume`. Returns the checkpoint that the pod is to continue, if its state has one.
pub async fn open_state(
    resources: &mut HostResources,
    containers: &mut Containers,
) -> Result<Option<CheckpointSource>> {
    let Some(annotation) = &resources.spec.settings.resume else { return Ok(None) };
    containers.mark_resumable(sync_interval(resources));
    let name = ClaimedName::lock(&resources.spec, annotation).await?;
    resources.resume = Some(Resume {
        journals: Journals::new(name.dir().files(), Vec::new()),
        name,
        held: HeldContainers::default(),
        crashed: CrashedContainers::default(),
        init_containers: InitContainers::default(),
        standby_save: StandbySave::default(),
        deadlocks: DeadlockWatch::default(),
        empty_dirs: EmptyDirs::default(),
        is_spent: false,
    });
    let resume = resources.resume.as_ref().expect("it has just been set");
    resources.host.cleanup.record_state_dir(resume.name.dir())?;
    resources.env.cancellation.run(resume.name.claim(&resources.spec)).await?;
    load_state(resources, containers).await.map_err(|error| explain(resources, error))
}

/// Returns the longest time by which the journals of the pod's containers may lag, or `None` if they have none.
fn sync_interval(resources: &HostResources) -> Option<Duration> {
    resources.spec.schedule.upper_sync.filter(|_| !resources.vm_size.upper.is_on_disk)
}

/// A pod state whose files are open.
struct OpenState {
    record: StateRecord,
    /// A files-only state has no checkpoint.
    checkpoint: Option<CheckpointSource>,
    held: HeldContainers,
    crashed: CrashedContainers,
    /// The names of the containers that go on with their journals.
    journaled: Vec<String>,
    empty_dirs: EmptyDirs,
}

impl OpenState {
    /// Opens the state of `dir`, if there is one, without the containers `except`. This also prepares the directory for the pod's files,
    /// and blocks.
    fn open(dir: &StateDir, except: &[String], keeps_journals: bool) -> io::Result<Option<Self>> {
        let Some(mut record) = dir.record()? else { return dir.files().reset(&[]).map(|()| None) };
        leave_out(&mut record.pod, except);
        let state = dir.open()?;
        let containers = record.pod.containers.iter().filter(|_| keeps_journals);
        let names: Vec<_> = containers.map(|container| container.name.clone()).collect();
        dir.files().reset(&names)?;
        dir.files().link_archives(&state.files, record.pod.archives)?;
        for container in
            record.pod.containers.iter().filter(|container| container.absent_disk_sha256.is_none())
        {
            dir.files().link_disk(&state.files, container.number)?;
        }
        Ok(Some(Self {
            held: HeldContainers::load(&record.pod, &state.files)?,
            crashed: CrashedContainers::load(&record.pod, &state.files)?,
            journaled: names,
            empty_dirs: EmptyDirs::load(&record.pod, &state.files)?,
            checkpoint: record.has_guest.then(|| CheckpointSource::load(String::new(), state)).transpose()?,
            record,
        }))
    }
}

async fn load_state(
    resources: &mut HostResources,
    containers: &mut Containers,
) -> Result<Option<CheckpointSource>> {
    let name = &resources.resume.as_ref().expect("the name has been claimed").name;
    let dir = name.dir().clone();
    let except = resources.spec.settings.resume_except.clone();
    let keeps_journals = containers.pod_sync_interval().is_some();
    let state =
        blocking(move || OpenState::open(&dir, &except, keeps_journals)).await.map_err(Error::Store)?;
    match state.as_ref().and_then(|state| state.checkpoint.as_ref()) {
        Some(checkpoint) => {
            check_guest(resources, containers, checkpoint)?;
            resources.pod_warning = describe_unused_size(&resources.vm_size, checkpoint);
        }
        None => {
            let warning = name.crash_warning(state.as_ref().map(|state| &state.record)).await;
            resources.pod_warning = warning.inspect(|warning| tracing::warn!("{warning}"));
        }
    }
    upper_disk::prepare(resources, containers, state.as_ref().map(|state| &state.record.pod)).await?;
    let Some(state) = state else { return Ok(None) };
    let resume = resources.resume.as_mut().expect("the name has been claimed");
    resume.held = state.held;
    resume.crashed = state.crashed;
    resume.journals = Journals::new(resume.name.dir().files(), state.journaled);
    resume.empty_dirs = state.empty_dirs;
    resume.init_containers = InitContainers::new(state.record.pod.init_containers);
    Ok(state.checkpoint)
}

/// Checks that the pod allows all that the state's guest has.
fn check_guest(resources: &HostResources, containers: &Containers, source: &CheckpointSource) -> Result<()> {
    check_security_and_mounts(containers, containers.sandbox(), source)?;
    // The guest is compared with the largest size that this pod could grow to. Its upper keeps any size that it has been given.
    let largest = memory::size_for_limits(&resources.vm_size, u64::MAX, memory::pod_ceiling(resources));
    let memory_mib = largest.memory_mib.max(resources.vm_size.memory_mib);
    check_size(VmSize { memory_mib, upper: source.record.vm_size(&source.manifest).upper, ..largest }, source)
}

/// Returns a warning if a new guest for the pod would be larger than the state's guest can become.
fn describe_unused_size(wanted: &VmSize, source: &CheckpointSource) -> Option<String> {
    let saved = source.record.vm_size(&source.manifest);
    (wanted.cpus > saved.cpus || wanted.memory_mib > saved.max_memory_mib()).then(|| {
        format!(
            "this pod goes on in the last pod's guest, which has {} vCPUs and at most {} MiB; a new guest would have {} and {} MiB",
            saved.cpus,
            saved.max_memory_mib(),
            wanted.cpus,
            wanted.memory_mib
        )
    })
}

/// Makes the containers with these names start afresh. The guest ends any container that the shim does not bind to.
fn leave_out(state: &mut PodState, names: &[String]) {
    state.containers.retain(|container| !names.contains(&container.name));
    state.crashed_containers.retain(|container| !names.contains(&container.name));
    state.init_containers.retain(|container| !names.contains(&container.name));
    state.drop_unneeded_init_containers();
}

/// Returns the error for a pod that cannot continue its state because of `cause`, which may quote the state's record.
pub fn explain(resources: &HostResources, cause: Error) -> Error {
    let Some(resume) = &resources.resume else { return cause };
    let name = resume.name.dir().name();
    Error::Invalid(printable(&format!(
        "cannot continue the state {name}: {cause}; the state is kept, and `smolder state rm {name}` deletes it"
    )))
}

/// Returns the pod containers that have started and have not exited.
fn running_containers(containers: &Containers) -> impl Iterator<Item = &Container> {
    let living = containers.living_pod_containers().map(|(_, container)| container);
    living.filter(|container| container.processes.init().is_running())
}

/// Notes that a container has ended while its pod goes on. As under runc, its files end with it.
pub async fn note_exit(
    resources: &mut HostResources,
    containers: &Containers,
    id: &ContainerId,
    status: u32,
) {
    let container = &containers[id];
    // A container that was adopted but never started is still held, and keeps its files.
    let Some(resume) = resources.resume.as_mut().filter(|_| !container.is_held) else { return };
    if status == 0 {
        resume.init_containers.note_success(container);
    }
    let mut noted = resume.journals.remove(&container.name).await;
    if resume.is_spent {
        let others = running_containers(containers).filter(|other| other.name != container.name);
        noted = noted.and(files::write_list(resources, others.collect()).await);
    }
    if let Err(error) = noted {
        tracing::warn!("{error}");
    }
}

/// Names the uppers again after a rollback, because the checkpoint's disk may have other names or none.
pub async fn note_rollback(resources: &HostResources, containers: &Containers) {
    let running: Vec<_> = running_containers(containers).collect();
    if let Err(error) = upper_disk::name_uppers(resources, &running).await {
        tracing::error!("a crash may lose the container's files: {error}");
    }
}

/// Refuses a checkpoint or a rollback while the guest has a container without a task, or its disk has the upper of such a container.
pub fn refuse_while_holding(resources: &HostResources) -> Result<()> {
    let Some(resume) = &resources.resume else { return Ok(()) };
    if !resume.held.is_empty()
        || (resources.vm_size.upper.is_on_disk && resume.crashed.names().next().is_some())
    {
        return Err(Error::WrongState("the pod holds a stopped container for smolder.resume"));
    }
    Ok(())
}

/// Asks for the state of a suspended pod to be saved, unless the pod has done no work yet.
pub fn request_standby_save(resources: &mut HostResources) {
    if let Some(resume) = resources.resume.as_mut().filter(|resume| resume.has_run()) {
        resume.standby_save.request();
    }
}

/// Makes sure that no other pod continues what this pod has saved in standby, because its guest is about to run or to end for good.
pub async fn revoke_standby_save(resources: &mut HostResources) -> Result<()> {
    let Some(resume) = &mut resources.resume else { return Ok(()) };
    if resume.standby_save.cancel().await {
        resume.is_spent = true;
        resume.name.spend().await?;
        resume.standby_save.note_spent();
    }
    Ok(())
}

/// Removes every state of a pod that is meant to end for good. If a container of its state has yet to start, the pod counts as crashed
/// instead, because that container may only have been refused.
pub async fn discard_state(resources: &mut HostResources) -> Result<()> {
    revoke_standby_save(resources).await?;
    let Some(resume) = &resources.resume else { return Ok(()) };
    if resume.held.has_waiting() || resume.crashed.names().next().is_some() {
        return Ok(());
    }
    resume.name.remove_used_and_files().await
}

/// Lets the next pod take the name. A failed push is tried again, because a drained node may be deleted soon.
pub async fn release(resources: &mut HostResources) {
    let Some(mut resume) = resources.resume.take() else { return };
    resume.standby_save.wait().await;
    resources.env.status.update(|status| status.is_releasing_state = true);
    let patience = if resume.has_run() { resources.spec.config.timeouts.snapshot.0 } else { Duration::ZERO };
    resume.name.release(patience).await;
}
