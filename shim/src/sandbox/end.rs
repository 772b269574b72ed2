//! Whatever ends the VM (the first process's exit, a kill, a crash of Firecracker, a guest that
//! breaks the protocol) goes through [`Sandbox::finish`], which reports the exits and releases all
//! that the sandbox holds. Delete then only forgets the task. A sleeping guest's snapshot is
//! released with it only if the task was killed on purpose, and its files are saved.

use tokio::time::Instant;

use super::owner::{Machine, Sandbox};
use super::{KILLED, OWN, Phase};
use crate::error::blocking;
use crate::network::Network;

impl Sandbox {
    /// The exit is reported only once the container's files are safe.
    pub async fn end(&mut self, status: u32) {
        let has_run = !matches!(self.phase(), Phase::Created | Phase::Stored);
        self.flush_volumes().await;
        let is_saved = has_run && (self.containers[OWN].ephemeral || self.save_at_the_end().await);
        if is_saved
            && self.phase().is_asleep()
            && let Err(error) = self.snapshot.spend()
        {
            tracing::error!("{error}");
        }
        self.finish(status).await;
    }

    pub async fn lose(&mut self, cause: &str) {
        tracing::error!("the sandbox is lost: {cause}");
        self.describe(|description| description.failure = cause.into());
        self.finish(KILLED).await;
    }

    pub async fn finish(&mut self, status: u32) {
        if let Machine::Awake(vm) = &mut self.machine {
            vm.kill();
        }
        // Nothing more is to be asked of the guest.
        self.containers.values_mut().for_each(|container| container.overdue = Some(Instant::now()));
        for key in self.living_members().map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            self.end_member(&key, KILLED).await;
        }
        self.container(OWN).processes.all_exited(status).await;
        self.enter(Phase::Stopped);
        self.release().await;
    }

    pub async fn release(&mut self) {
        let machine = std::mem::replace(&mut self.machine, Machine::Gone);
        let shares = std::mem::take(&mut self.attachments).shares;
        let shares_ended = async {
            if let Some(shares) = shares {
                shares.end().await;
            }
        };
        let vm_ended = async {
            if let Machine::Awake(vm) = machine {
                vm.end().await;
            }
        };
        self.network = Network::default();
        self.storage.drives.clear();
        self.container(OWN).snapshotter = None;
        tokio::join!(vm_ended, shares_ended, self.host.placeholder.end(), self.snapshot.quiesce());
        let footprint = self.host.cleanup.clone();
        if let Err(error) = blocking(move || footprint.release()).await {
            tracing::warn!("{error}; the shim's delete command will try again");
        }
    }
}
