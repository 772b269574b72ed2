//! Pause and resume: a VM becomes a snapshot, and the snapshot a VM.

use super::Phase;
use super::owner::{Machine, Sandbox};
use crate::error::{Error, Result, blocking};
use crate::vm::{self, Unslept, Vm};

impl Sandbox {
    /// Firecracker is ended only once the snapshot is durable, so a failure leaves the task running.
    pub async fn pause(&mut self) -> Result<()> {
        self.enter(Phase::Pausing);
        let Machine::Awake(vm) = &mut self.machine else { unreachable!("a running sandbox is awake") };
        let (snapshot, frozen) = match vm.sleep(&self.host, &self.link, &self.config.timeouts).await {
            Ok(slept) => slept,
            Err(Unslept::Running(error)) => {
                self.enter(Phase::Running);
                return Err(Error::Guest(format!("cannot pause, so the task is still running: {error}")));
            }
            Err(Unslept::Lost(error)) => return self.fail("pause", error).await,
        };
        let asleep = Machine::Asleep { snapshot: snapshot.clone(), missed: Vec::new(), saved: false };
        if let Machine::Awake(vm) = std::mem::replace(&mut self.machine, asleep) {
            let previous = vm.end().await;
            if let Err(error) = blocking(move || previous.remove().and_then(|()| snapshot.evict())).await {
                tracing::warn!("{error}");
            }
        }
        self.network.stand_in(&self.host, true).await;
        self.publish(frozen);
        self.enter(Phase::Paused);
        self.events.paused();
        Ok(())
    }

    /// A snapshot that does not load is kept, and the task stays paused.
    pub async fn resume(&mut self) -> Result<()> {
        let vm = self.restore().await;
        let vm =
            vm.map_err(|error| Error::Guest(format!("cannot resume, so the task is still paused: {error}")))?;
        let Machine::Asleep { missed, .. } =
            std::mem::replace(&mut self.machine, Machine::Awake(Box::new(vm)))
        else {
            unreachable!("a paused sandbox is asleep")
        };
        // From here the container may have run and been heard, so there is no going back to the snapshot.
        self.network.stand_in(&self.host, false).await;
        let woken = async { self.link.call(vm::wake(missed)?).await.map(drop) };
        let outcome = match woken.await {
            Ok(()) => Ok(()),
            Err(error @ Error::Timeout(..)) => {
                Err(Error::Guest(format!("the task is resuming, but {error}")))
            }
            Err(error) => return self.fail("resume", error).await,
        };
        self.enter(Phase::Running);
        self.events.resumed();
        outcome
    }

    /// Returns the guest, still frozen, with what was copied into the container during the pause.
    async fn restore(&self) -> Result<Vm> {
        let Machine::Asleep { snapshot, .. } = &self.machine else {
            unreachable!("a paused sandbox is asleep")
        };
        let restore = || Vm::restore(snapshot.clone(), &self.disk, &self.host, &self.link);
        let Some(written) = self.written_on_host()? else { return restore().await };
        self.network.plug(&self.host, false).await?;
        let absorbed = async {
            let vm = restore().await?;
            if let Err(error) = self.absorb(written).await {
                vm.end().await;
                return Err(error);
            }
            Ok(vm)
        };
        let absorbed = absorbed.await;
        // The guest may now be the only one to have those files, so it goes on even without a network.
        if let Err(error) = self.network.plug(&self.host, true).await {
            tracing::error!("{error}");
        }
        absorbed
    }

    async fn fail(&mut self, verb: &str, error: Error) -> Result<()> {
        let cause = format!("cannot {verb}, and the task has been killed: {error}");
        self.lose(&cause).await;
        Err(Error::Guest(cause))
    }
}
