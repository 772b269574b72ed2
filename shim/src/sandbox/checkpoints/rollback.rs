//! Puts a checkpoint's guest in the place of a task's own.
//!
//! All that can be refused is refused while the old guest still runs. A failure after that ends the
//! task, and leaves the checkpoint as it was.

use smolder_proto::control::RollbackResponse;
use smolder_vm_snapshot::PodContainer;

use super::Kin;
use super::source::Source;
use crate::activity::WakeReason;
use crate::agent::Positions;
use crate::error::{Context, Error, Result};
use crate::sandbox::container::Container;
use crate::sandbox::owner::{Machine, Sandbox};
use crate::sandbox::{Life, OWN, Phase};
use crate::spec;
use crate::spec::Share;

/// A member's shares, under the numbers that the checkpoint's guest has for their destinations.
fn renumber(shares: &[(usize, Share)], then: &PodContainer) -> Option<Vec<(usize, Share)>> {
    let mut renumbered: Vec<(usize, Share)> = Vec::new();
    for (destination, number) in &then.shares {
        let (_, share) = shares.iter().find(|(_, share)| share.destination == *destination)?;
        let differs = |other: &Share| (&other.source, other.readonly) != (&share.source, share.readonly);
        if renumbered.iter().any(|(same, other)| same == number && differs(other)) {
            return None;
        }
        renumbered.push((*number, share.clone()));
    }
    Some(renumbered)
}

impl Sandbox {
    pub async fn roll_back(&mut self, name: &str) -> Result<RollbackResponse> {
        let source = self.open_checkpoint(name).await?;
        self.go_back_to(source).await
    }

    /// For a pod's container that is to be a clone.
    pub async fn start_from(&mut self, name: &str) -> Result<()> {
        let source = self.open_checkpoint(name).await?;
        self.kin(&source, self.subject()?.1)?;
        self.inherit_gates(&source.record.metadata.storage.gates).await?;
        self.go_back_to(source).await.map(drop)
    }

    async fn go_back_to(&mut self, source: Source) -> Result<RollbackResponse> {
        let (key, subject) = self.subject()?;
        let kin = self.kin(&source, subject)?;
        let member = source.record.guest.pod_container.as_ref();
        let shares = member.map_or(Some(subject.shares.clone()), |then| renumber(&subject.shares, then));
        let shares = shares.ok_or_else(|| source.misfit("it has one volume where this container has two"))?;
        let binds = shares
            .iter()
            .map(|(_, share)| &share.destination)
            .filter(|path| !self.storage.fittings.staged.contains(path));
        let binds = binds.chain(self.storage.drives.iter().map(|(drive, _)| &drive.path));
        let bind_mounts = binds.map(|path| path.to_string_lossy().into()).collect();
        let volumes = self
            .storage
            .volumes
            .iter()
            .filter(|volume| !volume.readonly)
            .map(|volume| volume.name.to_string())
            .collect();
        let drive = member.map_or(0, |then| then.number);
        self.verify_image(&source.checkpoint.files.image_disk(drive), &subject.image.disk).await?;

        self.check_sources(&shares)?;
        self.check_disks(&source)?;
        self.stage_disks(&source).await?;
        self.container(&key).shares = shares;
        if let Err(error) = self.replace_guest(&key, source, kin).await {
            return self.fail("roll back", error).await;
        }
        let woken = self.wake(WakeReason::Rollback).await;
        if let (Err(error), Phase::Standby) = (&woken, self.phase()) {
            self.lose(&error.to_string()).await;
        }
        woken.map(|()| RollbackResponse { bind_mounts, volumes })
    }

    /// Refuses a checkpoint that does not fit.
    fn kin(&self, source: &Source, subject: &Container) -> Result<Kin> {
        let (guest, first) = (&source.record.guest, subject.processes.first());
        if !first.is_running() && first.life() != Life::Created {
            return Err(Error::finished());
        }
        let is_same_member =
            guest.pod_container.as_ref().is_none_or(|then| then.init_process_id == first.spec.id);
        if guest.task == self.descent.task && is_same_member {
            return Ok(Kin::Own);
        }
        self.check_fit(source, subject)?;
        self.check_cards(&source.manifest).map_err(|error| source.misfit(error))?;
        let (then, now) = (source.record.vm_size(&source.manifest), self.vm_size);
        if then.cpus > now.cpus || then.memory_mib > now.memory_mib || then.upper.size > now.upper.size {
            return Err(source.misfit(format_args!(
                "its guest has {} vCPUs, {} MiB and an upper of {}, and this one only {}, {} MiB and {}",
                then.cpus, then.memory_mib, then.upper.size, now.cpus, now.memory_mib, now.upper.size
            )));
        }
        Ok(Kin::Stranger)
    }

    /// A new file server is to have these and the sandbox's own.
    pub fn check_sources(&self, shares: &[(usize, Share)]) -> Result<()> {
        shares.iter().chain(&self.containers[OWN].shares).try_for_each(|(_, share)| {
            share
                .open()
                .map(drop)
                .context(format_args!("share {:?} again, so nothing is rolled back", share.source))
        })
    }

    /// Ends the guest and its file server, and leaves the sandbox in standby with no guest to wake.
    pub async fn abandon_guest(&mut self) -> Result<Positions> {
        if let Machine::Awake(_) = self.machine {
            let _ = self.collect_refusals().await;
        }
        let positions = self.link.cut().await;
        let (machine, shares) =
            (std::mem::replace(&mut self.machine, Machine::asleep()), self.attachments.shares.take());
        let is_awake = matches!(machine, Machine::Awake(_));
        self.enter(Phase::Standby);
        let vm_ended = async {
            if let Machine::Awake(vm) = machine {
                vm.end().await;
            }
        };
        // It holds the locks that the next one is to take.
        let shares_ended = async {
            if let Some(shares) = shares {
                shares.end().await;
            }
        };
        let held = async { if is_awake { self.network.hold_traffic(&self.host).await } else { Ok(()) } };
        tokio::join!(vm_ended, shares_ended, held).2.map(|()| positions)
    }

    /// Leaves the sandbox in standby, with the checkpoint as its snapshot.
    async fn replace_guest(&mut self, key: &str, source: Source, kin: Kin) -> Result<()> {
        let positions = self.abandon_guest().await?;

        self.snapshot.become_like(&source.checkpoint).await?;
        self.swap_disks().await?;
        if !self.storage.fittings.staged.is_empty() {
            self.inherit_survey(&source).await?;
        }
        let Source { name, record, manifest, checkpoint } = source;
        drop(checkpoint);
        self.set_vm_size(record.vm_size(&manifest));
        if self.storage.arrangement.upper_bytes.is_some() {
            self.keep_upper_size().await?;
        }
        let mut powers = record.metadata.security.privileges.clone();
        self.descend_from(record.metadata, name);
        self.attachments.view.iter_mut().for_each(|view| view.reconnect(&self.link));
        self.attachments.tunnels.iter_mut().for_each(|tunnels| tunnels.close_all());

        let (guest, own) = (record.guest, self.containers[OWN].processes.first());
        own.set_guest_pid(guest.init_guest_pid);
        let mut processes = vec![(own.spec.id, own.spec.id)];
        let subject = self.containers.get_mut(key).expect("it is the subject");
        // A reset may have forgotten these. The users count only while they have a process.
        guest.users.iter().for_each(|&user| _ = powers.remove(&spec::user(user)));
        subject.further_powers.extend(powers);
        subject.further_users.extend(guest.users);
        if let Some(then) = guest.pod_container {
            subject.link = self.link.for_container(then.number);
            subject.upper.link = subject.link.clone();
            subject.processes.first().set_guest_pid(then.init_guest_pid);
            processes.push((then.init_process_id, subject.processes.first().spec.id));
        }
        let kept = if kin == Kin::Own { guest.running } else { Vec::new() };
        subject.processes.end_all_but(&kept).await;
        let running =
            subject.processes.running().map(|process| process.spec.id).filter(|id| kept.contains(id));
        processes.extend(running.map(|id| (id, id)));
        self.expect_adoption(kin, &processes, positions);
        self.share(true).await
    }
}
