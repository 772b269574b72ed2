//! A sandbox's storage beyond its image and its bind mounts, and the verbs for it.
//!
//! Gates and drives are the container's: they last from task to task, and a guest that comes back from a checkpoint is
//! brought into line with them before it thaws. Volumes and the upper are the guest's, and go back with it.

mod changes;
mod disks;
mod drives;
mod gates;
mod images;
mod resize;
mod staged;

use std::path::PathBuf;
use std::time::SystemTime;

use smolder_config::{Attachment, Config, Portion, Size};
use smolder_proto::control::{self, Changes, ReadChangesRequest};
use smolder_proto::{Freeze, Gate, Refusal, request};
use smolder_store::{Drive, Drives, StorageConfig};
use smolder_vm_snapshot::StorageState;
use tokio::sync::{mpsc, oneshot};
use tonic::{Status, Streaming};

use super::order::Order;
use super::owner::Sandbox;
use crate::error::{Context, Error, Result, blocking};
use crate::spec::SandboxPlan;
use crate::vm;

pub enum Chore {
    Read(ReadChangesRequest, mpsc::Sender<Result<Changes, Status>>),
    Write(Box<Streaming<Changes>>),
    Reset,
    Resize(String),
    Gate(Gate, oneshot::Sender<Gate>),
    Refusals(oneshot::Sender<Vec<Refusal>>),
    Attach(control::Attachment),
    Detach(String),
}

pub struct Storage {
    /// The container's snapshot.
    folder: PathBuf,
    pub arrangement: StorageConfig,
    pub volumes: Vec<Attachment>,
    /// Those that it is to have.
    pub drives: Vec<(Attachment, Drive)>,
    /// What the guest has.
    pub fittings: StorageState,
    /// The sizes that its disks' filesystems are known to fill.
    filled: Vec<u64>,
    /// What its tmpfs mounts may hold.
    scratch_bytes: u64,
    /// The latest, oldest first. Those from before `created` are a checkpoint's.
    refusals: Vec<Refusal>,
    created: SystemTime,
    has_had_gates: bool,
    /// The guest has come back with gates, and the file server must learn where its bind mounts are.
    is_unsettled: bool,
}

impl Chore {
    pub fn only_looks(&self) -> bool {
        matches!(self, Self::Read(..) | Self::Refusals(_))
    }
}

impl Storage {
    /// Gives the plan the size that the upper was last given.
    pub async fn open(config: &Config, order: &Order, plan: &mut SandboxPlan) -> Result<Self> {
        let (folder, asked) = (order.rootfs.sandboxes.with_file_name(""), &plan.settings.storage);
        let arrangement = StorageConfig::load(&folder).context("read the snapshot")?;
        let resize = |bytes| config.resize(&plan.vm_size, Portion::Bytes(Size(bytes))).ok();
        plan.vm_size.upper = arrangement.upper_bytes.and_then(resize).unwrap_or(plan.vm_size.upper);
        let mut drives = Vec::new();
        for attachment in arrangement.drives.as_ref().unwrap_or(&asked.drives) {
            drives.push((
                attachment.clone(),
                drives::open(Drives::new(config, &order.name.namespace), attachment).await?,
            ));
        }
        Ok(Self {
            folder,
            arrangement,
            volumes: asked.volumes.clone(),
            drives,
            fittings: StorageState { staged: asked.staged.clone(), ..StorageState::default() },
            filled: Vec::new(),
            scratch_bytes: plan.container.scratch.bytes,
            refusals: Vec::new(),
            created: SystemTime::now(),
            has_had_gates: false,
            is_unsettled: false,
        })
    }

    /// For a guest that has just been given its container.
    pub fn forget_the_guest(&mut self) {
        (self.fittings.gates, self.filled) = Default::default();
    }

    /// For a guest that has run before. It has the same staged directories, or it would not fit.
    pub fn take_fittings(&mut self, StorageState { gates, drives, .. }: StorageState) {
        self.is_unsettled = !gates.is_empty();
        (self.fittings.gates, self.fittings.drives, self.filled) = (gates, drives, Vec::new());
    }

    /// Whether the guest has the gates and the drives that it is to have.
    pub fn is_in_the_guest(&self) -> bool {
        !self.is_unsettled
            && self.fittings.gates == self.arrangement.gates
            && self.fittings.drives.len() == self.drives.len()
            && self.mounted_shares().len() == self.drives.len()
    }
}

impl Sandbox {
    pub async fn do_chore(&mut self, chore: Chore) -> Result<()> {
        let done = match chore {
            Chore::Read(request, sink) => self.read_changes(request, sink).await,
            Chore::Write(changes) => self.write_changes(*changes).await,
            Chore::Reset => self.reset().await,
            Chore::Resize(size) => self.resize_upper(&size).await,
            Chore::Gate(gate, sender) => self.set_gate(gate).await.map(|gate| drop(sender.send(gate))),
            Chore::Refusals(sender) => {
                self.collect_refusals().await.map(|()| drop(sender.send(self.storage.refusals.clone())))
            }
            Chore::Attach(drive) => self.attach(drive).await,
            Chore::Detach(name) => self.detach(&name).await,
        };
        self.describe_storage();
        done
    }

    /// For a guest that stands still.
    pub async fn furnish(&mut self) -> Result<()> {
        self.mount_drives().await?;
        if self.storage.fittings.gates.is_empty() && self.storage.arrangement.gates.is_empty() {
            return Ok(());
        }
        self.apply_gates().await
    }

    /// Stops its processes until [`Self::go_on`], which must follow even if this fails.
    pub async fn stand_still(&self) -> Result<()> {
        let still = self.link.call(request::Kind::Freeze(Freeze {})).await;
        still.map(drop).map_err(|error| Error::Guest(format!("a process did not stop: {error}")))
    }

    fn go_on(&mut self) -> Result<()> {
        self.restart_idleness();
        vm::wake(Vec::new()).map(|wake| self.link.send(wake))
    }

    async fn rearrange(&mut self, change: impl FnOnce(&mut StorageConfig)) -> Result<()> {
        let (mut next, folder) = (self.storage.arrangement.clone(), self.storage.folder.clone());
        change(&mut next);
        if next != self.storage.arrangement {
            let saved = blocking(move || next.save(&folder).map(|()| next));
            self.storage.arrangement = saved.await.context("write to the snapshot")?;
        }
        Ok(())
    }

    pub fn describe_storage(&self) {
        let Storage { arrangement, volumes, drives, fittings, .. } = &self.storage;
        let show = |attachment: &Attachment| control::Attachment {
            name: attachment.name.to_string(),
            path: attachment.path.to_string_lossy().into(),
            readonly: attachment.readonly,
        };
        self.describe(|description| {
            description.swap_bytes = self.beginning.root.swap_bytes;
            description.gates = arrangement.gates.iter().map(gates::as_message).collect();
            description.volumes = volumes.iter().map(show).collect();
            description.drives = drives.iter().map(|(attachment, _)| show(attachment)).collect();
            description.staged = fittings.staged.iter().map(|path| path.to_string_lossy().into()).collect();
        });
    }
}
