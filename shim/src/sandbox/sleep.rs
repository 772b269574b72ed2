//! Sleep and wake, for a pause and for standby alike: a VM becomes a snapshot, and the snapshot a VM.

use std::time::SystemTime;

use smolder_proto::control::Wakening;
use smolder_proto::{Request, Wake, request};

use super::owner::{Machine, Sandbox};
use super::{OWN, Phase, unix_millis};
use crate::activity::WakeReason;
use crate::error::{Error, Result, with_timeout};
use crate::shares::FileServer;
use crate::vm::{self, Occasion, Timings, Unslept, Vm};

impl Sandbox {
    pub async fn pause(&mut self) -> Result<()> {
        if self.phase() == Phase::Running {
            self.enter(Phase::Pausing);
            self.fall_asleep("pause").await?;
        }
        self.enter(Phase::Paused);
        self.events.paused();
        Ok(())
    }

    /// Firecracker is ended only once the snapshot is durable, so a failure leaves the task running.
    pub async fn fall_asleep(&mut self, verb: &str) -> Result<()> {
        self.recount_users().await;
        let frozen = match self.take_snapshot().await {
            Ok(frozen) => frozen,
            Err(Unslept::Running(error)) => {
                self.let_in_after_a_snapshot().await;
                self.restart_idleness();
                self.enter(Phase::Running);
                return self.note_failure(format!("cannot {verb}, so the task is still running: {error}"));
            }
            Err(Unslept::Lost(error)) => return self.fail(verb, error).await,
        };
        if let Machine::Awake(vm) = std::mem::replace(&mut self.machine, Machine::asleep()) {
            vm.end().await;
        }
        self.snapshot.settle().await;
        self.publish(OWN, frozen);
        self.describe(|description| {
            (description.sleeps, description.failure) = (description.sleeps + 1, String::new())
        });
        Ok(())
    }

    async fn take_snapshot(&mut self) -> Result<smolder_proto::Response, Unslept> {
        self.network.hold_traffic(&self.host).await.map_err(Unslept::Running)?;
        let (record, timeouts) = (self.record(), &self.config.timeouts);
        let stored = async {
            let Some(record) = record else { return Ok(None) };
            record.store(self.attachments.shares.as_mut(), &self.host.cleanup.dir).await.map(Some)
        };
        let stored = with_timeout(timeouts.snapshot.0, "saving the state of the bind mounts", stored);
        let Machine::Awake(vm) = &mut self.machine else { unreachable!("a running sandbox is awake") };
        vm.sleep(
            Occasion { snapshot: &mut self.snapshot, host: &self.host, link: &self.link, timeouts },
            stored,
        )
        .await
    }

    /// For a VM that runs on, with its traffic held.
    pub async fn let_in_after_a_snapshot(&mut self) {
        if matches!(&self.machine, Machine::Awake(vm) if vm.firecracker.misses_received_frames()) {
            self.network.flush_rx_ring();
        }
        self.network.release_traffic().await;
    }

    /// A snapshot that does not load is kept, and the task stays as it was.
    pub async fn wake(&mut self, cause: WakeReason) -> Result<()> {
        let (from, at, mut laps) = (self.phase(), SystemTime::now(), Timings::start());
        let (verb, state) = match from {
            Phase::Paused => ("resume", "the task is still paused"),
            _ if cause == WakeReason::Rollback => ("roll back", "the task has been killed"),
            Phase::Standby => ("wake", "the task is still in standby"),
            _ if !self.host.cleanup.has_suspended_vm() => {
                ("start from the checkpoint", "the task has been killed")
            }
            _ => ("continue the container where it slept", "its snapshot is kept"),
        };
        let vm = match self.restore(&mut laps).await {
            Ok(vm) => vm,
            Err(error) => return self.note_failure(format!("cannot {verb}, so {state}: {error}")),
        };
        let Machine::Asleep { deferred, .. } = self.run_on(vm) else {
            unreachable!("only a sleeper is woken")
        };
        // From here the container may have run and been heard, so this task cannot go back to the
        // snapshot. The next one can, if the guest dies before it has answered.
        self.network.release_traffic().await;
        laps.lap("network");
        let outcome = match self.thaw(deferred).await {
            Ok(()) => Ok(()),
            Err(error @ Error::Timeout(..)) => Err(Error::Guest(format!("the task is waking, but {error}"))),
            Err(error) => return self.fail(verb, error).await,
        };
        if let Err(error) = self.snapshot.spend() {
            return self.fail(verb, error).await;
        }
        laps.lap("thaw");
        if let Err(error) = self.fill_disks().await {
            tracing::error!("{error}");
        }
        let wakening = Wakening { cause: cause.name(), at_unix_millis: unix_millis(at), phases: laps.phases };
        self.describe(|description| {
            description.wakes += 1;
            (description.last_wake, description.failure) = (Some(wakening), String::new());
        });
        // What woke it reaches it only now.
        if !matches!(
            cause,
            WakeReason::Request | WakeReason::Resume | WakeReason::Start | WakeReason::Rollback
        ) {
            cause.report(self.link.activity());
        }
        self.restart_idleness();
        self.enter(Phase::Running);
        if from == Phase::Paused {
            self.events.resumed();
        }
        outcome
    }

    async fn thaw(&mut self, mut deferred: Vec<Request>) -> Result<()> {
        self.part_with_the_snapshot().await?;
        if !self.storage.is_in_the_guest() {
            let waking = Wake { stay_frozen: true, ..vm::waking(std::mem::take(&mut deferred))? };
            let furnished = async {
                self.link.call(request::Kind::Wake(waking)).await?;
                self.furnish().await
            };
            // Not even a timeout may leave it to run without its gates.
            furnished.await.map_err(|error| Error::Guest(error.to_string()))?;
        }
        self.link.call(vm::wake(deferred)?).await.map(drop)
    }

    /// A guest is about to write to its disks, and its snapshot would then no longer fit them.
    async fn part_with_the_snapshot(&mut self) -> Result<()> {
        if self.stores() > 0 {
            self.snapshot.spend()?;
            self.snapshot.await_spending().await?;
        }
        Ok(())
    }

    /// Returns the machine that it had.
    pub fn run_on(&mut self, vm: Vm) -> Machine {
        self.published.send_modify(|published| published.serial = Some(vm.serial()));
        std::mem::replace(&mut self.machine, Machine::Awake(Box::new(vm)))
    }

    /// Returns the guest, still frozen, with what was copied into the container during its sleep.
    async fn restore(&mut self, laps: &mut Timings) -> Result<Vm> {
        let mut written = Vec::new();
        for container in self.containers.values().filter(|container| !container.has_ended()) {
            self.verify_image(
                &self.snapshot.files.image_disk(container.link.container()),
                &container.image.disk,
            )
            .await?;
            written
                .extend(container.upper.written_on_host()?.map(|folder| (container.upper.clone(), folder)));
        }
        let needs_work = !written.is_empty();
        if needs_work {
            self.network.set_link_up(false).await?;
        }
        let restored = async {
            let vm = Vm::restore(&self.snapshot, &self.host, &self.link, laps).await?;
            let prepared = async {
                // The task is about to be ended for that, and only a sleeper keeps its snapshot then.
                if !self.host.placeholder.is_alive()
                    || !self.attachments.shares.iter().all(FileServer::is_alive)
                {
                    return Err(Error::Guest("one of its processes was killed on the host".into()));
                }
                self.adopt(laps).await?;
                for (upper, folder) in written {
                    if upper.size.is_on_disk {
                        self.part_with_the_snapshot().await?;
                    }
                    match upper.absorb(folder).await {
                        // There is no way back, and the files wait for its next start.
                        Err(error) if upper.size.is_on_disk => tracing::error!("{error}"),
                        absorbed => absorbed?,
                    }
                    // It lacks those files.
                    self.snapshot.spend()?;
                }
                Ok(())
            };
            match prepared.await {
                Ok(()) => Ok(vm),
                Err(error) => {
                    vm.end().await;
                    Err(error)
                }
            }
        };
        let restored = restored.await;
        // The guest may now be the only one to have those files, so it goes on even without a network.
        if needs_work && let Err(error) = self.network.set_link_up(true).await {
            tracing::error!("{error}");
        }
        restored
    }

    /// Restores a sleeping guest only to be read. Its containers stay frozen, and its snapshot stays.
    pub async fn peek<T>(&self, read: impl Future<Output = Result<T>>) -> Result<T> {
        self.network.set_link_up(false).await?;
        let looked = async {
            let vm = Vm::restore(&self.snapshot, &self.host, &self.link, &mut Timings::start()).await?;
            let read = read.await;
            vm.end().await;
            self.snapshot.settle().await;
            read
        };
        let looked = looked.await;
        self.network.set_link_up(true).await.and(looked)
    }

    fn note_failure<T>(&self, failure: String) -> Result<T> {
        self.describe(|description| description.failure.clone_from(&failure));
        Err(Error::Guest(failure))
    }

    pub async fn fail<T>(&mut self, verb: &str, error: Error) -> Result<T> {
        let cause = format!("cannot {verb}, and the task has been killed: {error}");
        self.lose(&cause).await;
        self.note_failure(cause)
    }
}
