//! Writes a pod state: when the pod stops, and each time that it goes into standby.
//!
//! The state of a pod in standby lets the next pod go on after a power cut or a killed shim. That state is spent before the guest wakes.

use std::cell::Cell;
use std::rc::Rc;

use smolder_vm_snapshot::{Checkpoint, Origin, PodState, Record, StateDir};
use tokio::task::JoinSet;

use super::crashed::CrashedContainers;
use super::directories::{ArchiveWriter, EmptyDirs};
use super::held::HeldContainers;
use super::running_containers;
use crate::containers::Containers;
use crate::error::{Context, Error, Result};
use crate::log::Operation;
use crate::microvm::checkpoint;
use crate::microvm::resources::HostResources;
use crate::task::blocking;

/// A new pod state that has the guest, and still lacks the archives of the pod's directories.
struct NewState {
    dir: StateDir,
    temporary: Checkpoint,
    record: Record,
    state: PodState,
    held: HeldContainers,
    crashed: CrashedContainers,
    empty_dirs: EmptyDirs,
}

/// The progress of the save that follows a standby. The archives are written in the background, so that a wake need not wait for them.
#[derive(Default)]
pub struct StandbySave {
    is_due: bool,
    /// This is true from the start of a save until the guest wakes.
    is_current: Rc<Cell<bool>>,
    /// Whether a task has begun to commit its state, which must then be spent before the guest runs.
    is_stored: Rc<Cell<bool>>,
    task: JoinSet<()>,
}

impl NewState {
    /// Links the suspended guest into a new state. The containers that still run are recorded as held.
    async fn begin(resources: &mut HostResources, containers: &Containers) -> Result<Self> {
        let resume = resources.resume.as_mut().expect("only a pod with smolder.resume is saved");
        resume.standby_save.wait().await;
        let dir = resume.name.dir().clone();
        let empty_dirs = resume.empty_dirs.clone();
        let mut held = resume.held.clone();
        for container in running_containers(containers) {
            held.hold(container);
        }
        let crashed = resume.crashed.clone();
        let state = PodState {
            init_containers: resume.init_containers.records(),
            next_share: resources.file_server.as_ref().map_or(0, |server| server.next_share_number()),
            ..PodState::default()
        };

        let temporary = {
            let dir = dir.clone();
            blocking(move || dir.create_temporary()).await.context("begin the pod's state")?
        };
        checkpoint::share_suspended(resources, &temporary).await?;
        let temporary = checkpoint::link_snapshot(resources, temporary).await?;
        let lineage = resources.history.next_on_branch();
        let mut record =
            checkpoint::record_for(resources, containers, containers.sandbox(), lineage, Origin::default());
        // The next pod's annotations replace this pod's. Only the rules that a command has set go on.
        let stored = resources.storage.config.get();
        record.metadata.network = stored.inherited_network.iter().chain(&stored.network).cloned().collect();
        Ok(Self { dir, temporary, record, state, held, crashed, empty_dirs })
    }

    async fn add_archives(&mut self) -> Result<()> {
        let mut archives = ArchiveWriter::new(self.dir.files(), self.temporary.files.clone());
        self.state.containers = self.held.save(&mut archives).await?;
        self.state.crashed_containers = self.crashed.save(&mut archives).await?;
        self.state.drop_unneeded_init_containers();
        self.state.empty_dirs = self.empty_dirs.save(&mut archives).await?;
        self.state.archives = archives.count();
        Ok(())
    }

    async fn commit(self) -> Result<()> {
        let Self { dir, temporary, mut record, state, .. } = self;
        record.guest.pod_state = Some(state);
        let commit = move || temporary.write_record(&record).and_then(|()| dir.commit(temporary));
        blocking(commit).await.context("store the pod's state")
    }
}

impl StandbySave {
    /// Asks for a save, because the guest has been suspended, or the settings of the suspended guest have changed.
    pub fn request(&mut self) {
        self.is_due = true;
    }

    /// Waits until a save has been requested and the last one has ended. Dropping the future loses nothing.
    pub async fn due(&mut self) {
        self.wait().await;
        if !self.is_due {
            std::future::pending().await
        }
    }

    /// Waits for the background work of the last save.
    pub async fn wait(&mut self) {
        self.task.join_next().await;
    }

    /// Gives up the save that is due or under way. Returns whether a state has been stored, which the caller must then spend.
    pub async fn cancel(&mut self) -> bool {
        self.is_due = false;
        self.is_current.set(false);
        if self.is_stored.get() {
            self.wait().await;
        }
        self.is_stored.get()
    }

    pub fn note_spent(&self) {
        self.is_stored.set(false);
    }
}

/// Stores the suspended guest and the pod's directories as this node's state of the pod's name.
pub async fn save(resources: &mut HostResources, containers: &Containers) -> Result<()> {
    let mut state = NewState::begin(resources, containers).await?;
    state.add_archives().await?;
    state.commit().await
}

/// Begins to do what [`save`] does, for a pod that may wake again. A failure is only reported, because the pod still has its guest.
pub async fn save_in_standby(resources: &mut HostResources, containers: &Containers) {
    let log = Operation::begin("save-state", "standby");
    let reserve = resources.snapshot.reserve().clone();
    let state = match blocking(move || reserve.check_free_space()).await {
        Ok(()) => NewState::begin(resources, containers).await,
        Err(error) => Err(Error::Store(error)),
    };
    let status = resources.env.status.clone();
    let save = &mut resources.resume.as_mut().expect("only a pod with smolder.resume is saved").standby_save;
    save.is_due = false;
    save.is_current.set(true);
    let is_current = Rc::clone(&save.is_current);
    let is_stored = Rc::clone(&save.is_stored);
    let finish = async move {
        let mut state = state?;
        let archived = state.add_archives().await;
        if !is_current.get() {
            return Ok(false);
        }
        archived?;
        is_stored.set(true);
        state.commit().await.map(|()| true)
    };
    save.task.spawn_local(async move {
        match finish.await {
            Ok(false) => {}
            Ok(true) => log.succeeded(),
            Err(error) => {
                status.update(|status| {
                    status.failure =
                        format!("cannot save the pod's state, so a crash would lose its processes: {error}")
                });
                let _ = log.end::<()>(Err(error));
            }
        }
    });
}
