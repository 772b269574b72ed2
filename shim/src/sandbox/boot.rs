//! A guest that starts from a blank template: at Create, and again for a reset.

use std::path::PathBuf;

use smolder_proto::{Limits, Root, Start, StreamBinding, request};
use smolder_vm_snapshot::GuestMetadata;

use super::container::Container;
use super::owner::Sandbox;
use super::tunnels::Tunnels;
use super::{OWN, Phase};
use crate::error::{Error, Result};
use crate::spec;
use crate::vm::{self, DeviceMap, Timings, Vm, template};

/// What the sandbox's own container starts as.
pub struct Beginning {
    pub root: Root,
    pub container: smolder_proto::Container,
    /// The image's.
    pub disk: PathBuf,
}

impl Container {
    /// Returns its first process's PID in the guest.
    pub async fn enter_the_guest(&self, root: Root, container: smolder_proto::Container) -> Result<u32> {
        let (upper_bytes, upper_inodes) = (self.upper.size.size.0, self.upper.size.inodes);
        self.link.call(request::Kind::MountRoot(Root { upper_bytes, upper_inodes, ..root })).await?;
        self.upper.seed().await?;
        let created = self.link.call(request::Kind::Create(Box::new(container))).await?;
        Ok(created.pids.first().copied().unwrap_or_default())
    }
}

impl Sandbox {
    pub fn devices(&self) -> DeviceMap {
        DeviceMap::new(self.network.nic_count(), self.is_pod, self.stores())
    }

    /// Returns the first process's PID in the guest.
    pub async fn boot(&mut self) -> Result<u32> {
        self.hold_volumes().await?;
        let container = self.lay_out().await?;
        self.connect().await?;
        self.restore_blank().await?;
        crate::sandbox::boot::tell(&self.link, self.network.join().await?).await?;
        if self.is_pod {
            self.attachments.tunnels = Some(Tunnels::listen(&self.host).await?);
            if self.idleness.is_some() {
                self.network.watch_probes(&self.host, self.link.activity()).await?;
            }
        }
        self.populate(container).await
    }

    /// Prepares the host's side of its files, and returns the container with its drives among its mounts.
    async fn lay_out(&mut self) -> Result<smolder_proto::Container> {
        let mut container = self.beginning.container.clone();
        let drives = self.storage.drives.iter().map(|(attachment, _)| attachment.clone());
        self.storage.fittings.drives = (self.descent.binds.len()..).zip(drives).collect();
        for (share, drive) in &self.storage.fittings.drives {
            spec::storage::insert(&mut container.mounts, spec::storage::drive_mount(*share, drive))?;
        }
        self.make_upper_disk().await?;
        self.survey_staged().await?;
        self.share(false).await.map(|()| container)
    }

    async fn restore_blank(&mut self) -> Result<()> {
        template::obtain(&self.config, &self.vm_size, self.devices(), &self.beginning.disk, &self.host)
            .await?;
        let vm = Vm::restore(&self.snapshot, &self.host, &self.link, &mut Timings::start()).await?;
        self.run_on(vm);
        self.link.call(vm::wake(Vec::new())?).await.map(drop)
    }

    async fn populate(&mut self, container: smolder_proto::Container) -> Result<u32> {
        let guest_pid = self.containers[OWN].enter_the_guest(self.beginning.root, container).await?;
        self.storage.forget_the_guest();
        if !self.is_pod && !self.storage.arrangement.gates.is_empty() {
            self.apply_gates().await?;
        }
        self.fill_disks().await.map(|()| guest_pid)
    }

    /// The task goes on, with its PID, its streams and its network. A failure once the old guest has ended ends the task.
    pub async fn reset(&mut self) -> Result<()> {
        if self.is_pod {
            return Err(Error::Unsupported(
                "resetting a pod; kill its container, which then restarts afresh".into(),
            ));
        }
        if !self.containers[OWN].processes.first().is_running() {
            return Err(Error::finished());
        }
        self.check_sources(&[])?;
        self.verify_image(&self.beginning.disk, &self.containers[OWN].image.disk).await?;
        self.flush_volumes().await;
        match self.begin_again().await {
            Ok(()) => Ok(()),
            Err(error) => self.fail("reset it", error).await,
        }
    }

    async fn begin_again(&mut self) -> Result<()> {
        let first = self.containers[OWN].processes.first().spec.clone();
        let (process, streams) =
            (first.id, self.abandon_guest().await?.remove(&first.id).unwrap_or_default());
        self.link.hold(Some(process));
        self.snapshot.abandon().await?;
        let own = self.container(OWN);
        own.upper.discard().await?;
        own.processes.end_all_but(&[]).await;
        own.further_users.clear();
        own.further_powers.clear();
        let (binds, files) =
            (own.shares.iter().map(|(_, share)| share.destination.clone()).collect(), own.limits.clone());
        self.descend_from(GuestMetadata { bind_mounts: binds, ..GuestMetadata::default() }, String::new());

        let container = smolder_proto::Container {
            init: Some(first),
            limits: Some(Limits { files }),
            ..self.lay_out().await?
        };
        self.restore_blank().await?;
        crate::sandbox::boot::tell(&self.link, self.network.rejoin().await?).await?;
        self.network.release_traffic().await;
        let guest_pid = self.populate(container).await?;
        self.containers[OWN].processes.first().set_guest_pid(guest_pid);
        self.link
            .call(request::Kind::BindStreams(StreamBinding { process, renumbered: process, streams }))
            .await?;
        self.link.hold(None);
        self.attachments.view.iter_mut().for_each(|view| view.reconnect(&self.link));
        self.link.call(request::Kind::Start(Start {})).await?;
        self.restart_idleness();
        self.enter(Phase::Running);
        Ok(())
    }
}

pub async fn tell(link: &crate::agent::AgentClient, network: Option<smolder_proto::Network>) -> Result<()> {
    let Some(network) = network else { return Ok(()) };
    link.call(request::Kind::Network(network)).await.map(drop).map_err(|error| match error {
        Error::Guest(cause) => Error::Guest(format!("cannot set up the guest's network: {cause}")),
        error => error,
    })
}
