//! The containers of a pod state that have lost their processes in a crash. Each starts afresh with the files that it had.

use std::fs::File;
use std::io;
use std::sync::Arc;

use smolder_vm_snapshot::pod_files::ListedContainer;
use smolder_vm_snapshot::{CrashedContainer, PodState, SnapshotDir};

use super::directories::{ArchiveWriter, Contents, ImageVolumes};
use crate::error::Result;
use crate::vm::MAX_POD_SLOTS;

/// The crashed containers that have yet to start in this pod.
#[derive(Clone, Default)]
pub struct CrashedContainers(Vec<Crashed>);

#[derive(Clone)]
pub struct Crashed {
    /// `journal` and `image_volumes` hold the open archives whose numbers are in this record.
    pub record: CrashedContainer,
    journal: Option<Contents>,
    pub image_volumes: ImageVolumes,
}

impl Crashed {
    pub fn journal(&self) -> Option<Arc<File>> {
        self.journal.as_ref()?.archive().map(|(_, file)| file)
    }
}

impl CrashedContainers {
    /// Takes the crashed containers of a pod state, whose record may have come from the bucket. This blocks.
    pub fn load(state: &PodState, files: &SnapshotDir) -> io::Result<Self> {
        if state.containers.len() + state.crashed_containers.len() > MAX_POD_SLOTS as usize {
            return Err(io::Error::other("its record is damaged"));
        }
        let load = |record: &CrashedContainer| {
            Ok(Crashed {
                record: record.clone(),
                journal: record.journal.map(|number| Contents::open(files, number)).transpose()?,
                image_volumes: ImageVolumes::load(&record.image_volumes, files)?,
            })
        };
        state.crashed_containers.iter().map(load).collect::<io::Result<_>>().map(Self)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|crashed| crashed.record.name.as_str())
    }

    pub fn get(&self, name: &str) -> Option<&Crashed> {
        self.0.iter().find(|crashed| crashed.record.name == name)
    }

    pub fn remove(&mut self, name: &str) {
        self.0.retain(|crashed| crashed.record.name != name);
    }

    /// Returns the containers as the list of the pod's files has them.
    pub fn listed(&self) -> impl Iterator<Item = ListedContainer> {
        self.0.iter().map(|Crashed { record, image_volumes, .. }| ListedContainer {
            name: record.name.clone(),
            image: record.image.clone(),
            disk_sha256: record.disk_sha256.clone(),
            disk: None,
            journal: record.journal,
            image_volumes: image_volumes.sources(),
        })
    }

    /// Copies the containers' archives, and returns the records for a new pod state.
    pub async fn save(&self, archives: &mut ArchiveWriter) -> Result<Vec<CrashedContainer>> {
        let mut records = Vec::new();
        for crashed in &self.0 {
            let journal = match &crashed.journal {
                Some(journal) => Some(archives.add(journal.clone()).await?),
                None => None,
            };
            let image_volumes = crashed.image_volumes.save(archives).await?;
            records.push(CrashedContainer { journal, image_volumes, ..crashed.record.clone() });
        }
        Ok(records)
    }
}
