//! Lets a pod with `smolder.resume` continue the pod state that the last pod of its name has left, and leave the next one.
//!
//! | When | What happens |
//! |---|---|
//! | The sandbox is created | It claims the name, and restores the state's guest with every container held |
//! | The first container is created | The emptyDirs get their files back |
//! | A container is created | It *adopts* the held container of its name, if there is one |
//! | An adopted container starts | The state is *spent*, so that no other pod can continue it, and the container thaws |
//! | The pod goes into standby | The guest and the directories become a state on this node, which is spent at the wake |
//! | A container is told to stop | It is held |
//! | The sandbox stops | The guest and the directories become the new state, and the name is released |
//!
//! Until the state is spent, a failure leaves it as it was for another pod. A spent state stays on the node until the pod has
//! saved a newer one, so that the operator can recover it after a crash.

mod adopt;
mod directories;
mod held;
mod init_containers;
mod name;
mod save;

use std::io;
use std::time::Duration;

use smolder_config::VmSize;
use smolder_vm_snapshot::PodState;

pub use self::adopt::{prepare_create, prepare_start};
use self::directories::EmptyDirs;
use self::held::HeldContainers;
use self::init_containers::InitContainers;
use self::name::ClaimedName;
use self::save::StandbySave;
pub use self::save::{save, save_in_standby};
use super::memory;
use super::resources::HostResources;
use super::restore::plan::{check_security_and_mounts, check_size};
use super::source::CheckpointSource;
use crate::containers::Containers;
use crate::error::{Error, Result};
use crate::task::blocking;
use crate::text::printable;

/// What a pod with `smolder.resume` has beyond other pods.
pub struct Resume {
    pub name: ClaimedName,
    pub held: HeldContainers,
    pub init_containers: InitContainers,
    pub standby_save: StandbySave,
    empty_dirs: EmptyDirs,
    /// Whether the name's last state has been marked as used. This is also set when the first container of a pod with no state starts.
    is_spent: bool,
}

impl Resume {
    /// Returns whether the pod has done work that only a new state would keep.
    pub fn has_run(&self) -> bool {
        self.is_spent || self.held.has_own()
    }
}

/// Claims the pod's name, if it has `smolder.resume`. Returns the state that the pod is to continue, if there is one.
pub async fn open_state(
    resources: &mut HostResources,
    containers: &mut Containers,
) -> Result<Option<CheckpointSource>> {
    let Some(annotation) = &resources.spec.settings.resume else { return Ok(None) };
    containers.mark_resumable();
    let name = ClaimedName::lock(&resources.spec, annotation).await?;
    resources.resume = Some(Resume {
        name,
        held: HeldContainers::default(),
        init_containers: InitContainers::default(),
        standby_save: StandbySave::default(),
        empty_dirs: EmptyDirs::default(),
        is_spent: false,
    });
    let resume = resources.resume.as_ref().expect("it has just been set");
    resources.env.cancellation.run(resume.name.claim(&resources.spec)).await?;
    load_state(resources, containers).await.map_err(|error| explain(resources, error))
}

async fn load_state(
    resources: &mut HostResources,
    containers: &Containers,
) -> Result<Option<CheckpointSource>> {
    let dir = resources.resume.as_ref().expect("the name has been claimed").name.dir().clone();
    let except = resources.spec.settings.resume_except.clone();
    let load = move || -> io::Result<_> {
        let Some(record) = dir.record()? else { return Ok(None) };
        let mut state = record.guest.pod_state.ok_or_else(|| io::Error::other("it is not a pod state"))?;
        leave_out(&mut state, &except);
        let source = CheckpointSource::load(String::new(), dir.open()?)?;
        let files = &source.checkpoint.files;
        Ok(Some((HeldContainers::load(&state, files)?, EmptyDirs::load(&state, files)?, state, source)))
    };
    let Some((held, empty_dirs, state, source)) = blocking(load).await.map_err(Error::Store)? else {
        let resume = resources.resume.as_ref().expect("the name has been claimed");
        resources.pod_warning =
            resume.name.recovery_warning().await.inspect(|warning| tracing::warn!("{warning}"));
        return Ok(None);
    };
    check_security_and_mounts(containers, containers.sandbox(), &source)?;
    // The guest is compared with the largest size that this pod could grow to. Its upper keeps any size that it has been given.
    let largest = memory::size_for_limits(&resources.vm_size, u64::MAX, memory::pod_ceiling(resources));
    let memory_mib = largest.memory_mib.max(resources.vm_size.memory_mib);
    check_size(
        VmSize { memory_mib, upper: source.record.vm_size(&source.manifest).upper, ..largest },
        &source,
    )?;
    let resume = resources.resume.as_mut().expect("the name has been claimed");
    resume.held = held;
    resume.empty_dirs = empty_dirs;
    resume.init_containers = InitContainers::new(state.init_containers);
    Ok(Some(source))
}

/// Makes the containers with these names start afresh. The guest ends any container that the shim does not bind to.
fn leave_out(state: &mut PodState, names: &[String]) {
    state.containers.retain(|container| !names.contains(&container.name));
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

/// Refuses a checkpoint or a rollback while the guest has a container without a task.
pub fn refuse_while_holding(resources: &HostResources) -> Result<()> {
    if resources.resume.as_ref().is_some_and(|resume| !resume.held.is_empty()) {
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

/// Removes every state of a pod that is meant to end for good.
pub async fn discard_state(resources: &mut HostResources) -> Result<()> {
    revoke_standby_save(resources).await?;
    let Some(resume) = &resources.resume else { return Ok(()) };
    resume.name.remove_used().await
}

/// Lets the next pod take the name. A failed push is tried again, because a drained node may be deleted soon.
pub async fn release(resources: &mut HostResources) {
    let Some(mut resume) = resources.resume.take() else { return };
    resume.standby_save.wait().await;
    resources.env.status.update(|status| status.is_releasing_state = true);
    let patience = if resume.has_run() { resources.spec.config.timeouts.snapshot.0 } else { Duration::ZERO };
    resume.name.release(patience).await;
}
