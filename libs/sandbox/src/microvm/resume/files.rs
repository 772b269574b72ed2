//! Keeps the node's [copy of a running pod's files](smolder_vm_snapshot::pod_files) current, so that a crash of the pod loses only its
//! processes and its latest changes.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use smolder_proto::Track;
use smolder_proto::request::Kind;
use smolder_vm_snapshot::pod_files::{FileList, ListedContainer, PodFiles};

use super::directories::ImageVolumes;
use super::explain;
use super::held::Held;
use crate::agent::AgentClient;
use crate::containers::{Container, Containers, JournalState, JournalWriter, sync_millis};
use crate::error::{Context, Result};
use crate::microvm::resources::HostResources;
use crate::task::blocking;

const ACTION: &str = "keep the pod's files on the node";

/// The journals of a pod's containers, by the containers' names.
pub struct Journals {
    files: PodFiles,
    by_name: BTreeMap<String, Journal>,
}

#[derive(Default)]
struct Journal {
    state: Rc<JournalState>,
    /// The disk of the container's image, if it is a converted root filesystem. Such a disk has another name on each node.
    converted_disk: Option<PathBuf>,
}

impl Journals {
    /// Takes the files of a pod whose guest has the containers `names` already.
    pub fn new(files: PodFiles, names: Vec<String>) -> Self {
        Self { files, by_name: names.into_iter().map(|name| (name, Journal::default())).collect() }
    }

    /// Notes the image of a container that has adopted a held one, and that goes on with its journal.
    pub fn adopt(&mut self, container: &Container) {
        let converted_disk = container.upper.written_back_to().map(|_| container.boot.image_disk.clone());
        self.by_name.entry(container.name.clone()).or_default().converted_disk = converted_disk;
    }

    /// Gives a new container a copy of the journal in `source`, or else an empty journal.
    pub async fn create(&mut self, container: &Container, source: Option<Arc<File>>) -> Result<()> {
        self.by_name.remove(&container.name);
        self.adopt(container);
        let files = self.files.clone();
        let name = container.name.clone();
        blocking(move || files.replace_journal(&name, source.as_deref())).await.context(ACTION)
    }

    pub async fn remove(&mut self, name: &str) -> Result<()> {
        self.by_name.remove(name);
        remove_journal(&self.files, name).await
    }

    /// Returns the image disk of a held container. Until the container has been adopted, only the pod's last state has that disk.
    fn disk_of_held(&self, held: &Held) -> Option<PathBuf> {
        let of_state = (!held.is_own).then(|| self.files.linked_disk(held.record.number));
        self.converted_disk(&held.record.name).or(of_state)
    }

    fn converted_disk(&self, name: &str) -> Option<PathBuf> {
        self.by_name.get(name)?.converted_disk.clone()
    }
}

async fn remove_journal(files: &PodFiles, name: &str) -> Result<()> {
    let files = files.clone();
    let name = name.to_owned();
    blocking(move || files.remove_journal(&name)).await.context(ACTION)
}

/// Returns a writer and a client for each container in the guest, if the pod's uppers are saved in the background.
pub fn journal_writers(
    resources: &HostResources,
    containers: &Containers,
) -> Vec<(JournalWriter, AgentClient)> {
    let is_tracked = containers.pod_sync_interval().is_some() && resources.agent.speaks_version_6();
    let Some(resume) = resources.resume.as_ref().filter(|_| is_tracked) else { return Vec::new() };
    let held = resume.held.iter().map(|held| (&held.record.name, held.record.number));
    let living = containers
        .living_pod_containers()
        .map(|(_, container)| (&container.name, container.agent.container()));
    let numbers: BTreeMap<_, _> = held.chain(living).collect();
    let Journals { files, by_name } = &resume.journals;
    let writer = |(name, number): (&String, u32)| {
        let state = Rc::clone(&by_name.get(name)?.state);
        let writer = JournalWriter::for_pod_container(
            files.journal_dir(name),
            state,
            &resources.vm_size,
            &resources.spec.config,
        );
        Some((writer, resources.agent.for_container(number)))
    };
    numbers.into_iter().filter_map(writer).collect()
}

/// Gives a new container the upper that it had before a crash, if there is one, and has the guest track the upper's changes. The
/// container's root must be mounted.
pub async fn restore_upper(resources: &HostResources, container: &Container) -> Result<()> {
    let Some(resume) = &resources.resume else { return Ok(()) };
    let files = &resume.journals.files;
    let mut base_commit = 0;
    if resume.crashed.get(&container.name).is_some_and(|crashed| crashed.journal().is_some()) {
        let restored =
            container.upper.restore_from(files.journal_dir(&container.name), &container.agent).await;
        base_commit = restored.map_err(|error| explain(resources, error))?;
    }
    match super::sync_interval(resources) {
        // A journal that nothing keeps current would bring back old files after a crash.
        None => remove_journal(files, &container.name).await,
        interval => {
            container
                .agent
                .execute(Kind::Track(Track { sync_millis: sync_millis(interval), base_commit }))
                .await
        }
    }
}

/// Durably records where the pod's files are. The list has the held and the crashed containers, and those in `running`.
pub async fn write_list(resources: &HostResources, running: Vec<&Container>) -> Result<()> {
    let Some(resume) = &resources.resume else { return Ok(()) };
    let held = resume.held.iter().map(|held| ListedContainer {
        name: held.record.name.clone(),
        image: held.record.image.clone(),
        disk_sha256: held.record.absent_disk_sha256.clone(),
        disk: resume.journals.disk_of_held(held),
        journal: None,
        image_volumes: held.image_volumes.sources(),
    });
    let running = running.into_iter().map(|container| ListedContainer {
        name: container.name.clone(),
        image: container.image.clone(),
        disk_sha256: None,
        disk: resume.journals.converted_disk(&container.name),
        journal: None,
        image_volumes: ImageVolumes::of(container).sources(),
    });
    // A container that is about to start is still among the held or the crashed ones, so the later entry replaces the earlier.
    let listed = held.chain(resume.crashed.listed()).chain(running);
    let by_name: BTreeMap<_, _> = listed.map(|container| (container.name.clone(), container)).collect();
    let empty_dirs = resume.empty_dirs.sources();
    let list = FileList::new(resources.env.task.id.clone(), by_name.into_values().collect(), empty_dirs);
    let files = resume.journals.files.clone();
    blocking(move || files.write_list(&list)).await.context(ACTION)
}

/// Keeps kubelet and containerd from deleting the directories of a pod that is stopping, even if the shim is killed during the save.
pub async fn move_directories(resources: &HostResources) {
    move_with(resources, PodFiles::move_directories).await;
}

/// Keeps containerd from deleting the `VOLUME`s of a container that has just been held. When kubelet evicts a pod from a node that is short
/// of resources, it removes each container at once, before the pod has been saved.
pub async fn move_image_volumes(resources: &HostResources, container: &Container) {
    let volumes = ImageVolumes::of(container).sources();
    move_with(resources, move |files| files.move_image_volumes(&volumes)).await;
}

/// A failure is only logged, because the save also finds a directory that has not been moved.
async fn move_with(
    resources: &HostResources,
    work: impl FnOnce(&PodFiles) -> io::Result<()> + Send + 'static,
) {
    let Some(files) = resources.resume.as_ref().map(|resume| resume.journals.files.clone()) else { return };
    if let Err(error) = blocking(move || work(&files)).await {
        tracing::warn!("cannot move the pod's directories: {error}");
    }
}
