//! Checkpoints: how a sandbox makes one, and how it goes on from one, its own or another's.
//!
//! A checkpoint has the whole guest. What the shim holds for the guest is brought into line with it
//! afterwards: the streams go on where they are, and the file server begins again from its state of then.

mod adopt;
mod bake;
mod fork;
mod make;
mod rollback;
mod source;

use std::path::PathBuf;

use smolder_config::Settings;
use smolder_proto::{Inspect, Reattach, request};
use smolder_vm_snapshot::{CheckpointStore, GuestMetadata, Lineage, Name, SecurityContext, random_id};

pub use self::adopt::Kin;
pub use self::source::Source;
use super::OWN;
use super::container::Container;
use super::create::Order;
use super::owner::{Machine, Sandbox};
use crate::error::{Error, Result};
use crate::spec;

/// In the folder that containerd gives for a task's checkpoint.
const ARCHIVE: &str = "checkpoint.smolder";

/// What is to become of a checkpoint. An empty name is for Smolder to choose.
pub enum Wish {
    Keep(String),
    Bake(String),
    /// For containerd, in this folder.
    Archive(PathBuf),
}

/// Where a sandbox stands among checkpoints.
pub struct Descent {
    /// Tells this task's checkpoints from all others.
    task: String,
    lineage: Lineage,
    branch: String,
    /// The destinations of its own bind mounts, in the order in which the guest numbers them.
    pub binds: Vec<PathBuf>,
    kubernetes: Option<String>,
    /// What another's guest is called when it comes here.
    hostname: String,
    /// For a pod, the checkpoint that its one container starts from.
    pub from: Option<String>,
    /// For the guest that is restored next.
    adoption: Option<Reattach>,
}

impl Descent {
    pub fn new(order: &Order, settings: &Settings, binds: Vec<PathBuf>) -> Self {
        let hostname = order.spec.hostname().clone().filter(|name| !name.is_empty());
        Self {
            task: random_id(),
            lineage: Lineage::default(),
            branch: random_id(),
            binds,
            kubernetes: spec::pod::kubernetes_namespace(&order.spec).map(Into::into),
            hostname: hostname.unwrap_or_else(|| order.name.id.chars().take(64).collect()),
            from: settings.from.clone().filter(|_| spec::pod::is_sandbox(&order.spec)),
            adoption: None,
        }
    }
}

impl Sandbox {
    fn shelf(&self) -> CheckpointStore {
        CheckpointStore::new(&self.config, &self.name.namespace)
    }

    fn checkpoint_name(&self, text: &str) -> Result<Name> {
        Name::within(self.descent.kubernetes.as_deref(), text).map_err(Error::Store)
    }

    /// The container that a checkpoint is of: the sandbox's own, or a pod's only one.
    pub fn subject(&self) -> Result<(String, &Container)> {
        match self.living_members().collect::<Vec<_>>()[..] {
            _ if !self.is_pod => Ok((OWN.into(), &self.containers[OWN])),
            [(key, member)] => Ok((key.clone(), member)),
            _ => Err(Error::WrongState("this is for pods in which exactly one container runs")),
        }
    }

    /// What the specs allow `subject`.
    fn granted(&self, subject: &Container) -> SecurityContext {
        let (mut grants, own) = (subject.grants.clone(), &self.containers[OWN].grants);
        if self.is_pod {
            grants.privileges.extend(own.privileges.iter().map(|power| format!("{power} for the pod")));
            grants.restrictions.extend(own.restrictions.iter().map(|term| format!("{term} for the pod")));
        }
        grants
    }

    /// An exec as another user, as for a set-up, stops counting once it has left no process.
    pub async fn recount_users(&mut self) {
        let is_awake = matches!(self.machine, Machine::Awake(_));
        for container in self.containers.values_mut().filter(|c| is_awake && !c.further_users.is_empty()) {
            let inspect =
                Inspect { users: container.further_users.iter().copied().collect(), ..Inspect::default() };
            if let Ok(answer) = container.link.call(request::Kind::Inspect(inspect)).await {
                container.further_users.retain(|user| answer.users.contains(user));
            }
        }
    }

    pub fn heritage(&self) -> GuestMetadata {
        let subject = self.subject().map_or(&self.containers[OWN], |(_, subject)| subject);
        let mut grants = self.granted(subject);
        grants.privileges.extend(subject.further_powers.iter().cloned());
        grants.privileges.extend(subject.further_users.iter().copied().map(spec::user));
        GuestMetadata {
            lineage: self.descent.lineage.clone(),
            security: grants,
            bind_mounts: self.descent.binds.clone(),
            storage: self.storage.fittings.clone(),
        }
    }

    /// For a guest that is restored as of the checkpoint `name`, or some time after it.
    pub fn descend_from(&mut self, heritage: GuestMetadata, name: String) {
        (self.descent.lineage, self.descent.binds, self.descent.branch) =
            (heritage.lineage, heritage.bind_mounts, random_id());
        self.storage.take_fittings(heritage.storage);
        self.describe(|description| description.checkpoint = name);
    }
}
