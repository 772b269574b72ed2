//! Gates. The guest's kernel keeps those on its own filesystems, and the file server those on the host's.

mod refusals;
mod rules;

use std::path::PathBuf;

use smolder_config::container_path;
use smolder_proto::{Gates, fs_request};
use smolder_store::{Access, Gate};

use self::rules::{host_rules, nearest};
use crate::agent::AgentClient;
use crate::error::{Error, Result, with_timeout};
use crate::sandbox::OWN;
use crate::sandbox::owner::Sandbox;

const MAX_GATES: usize = 256;

pub fn as_message(gate: &Gate) -> smolder_proto::Gate {
    let access = match gate.access {
        Access::Allow => smolder_proto::Access::Allow,
        Access::ReadOnly => smolder_proto::Access::ReadOnly,
        Access::Deny => smolder_proto::Access::Deny,
    };
    smolder_proto::Gate { path: gate.path.to_string_lossy().into(), access: access.into() }
}

fn path_from_the_guest(bytes: Option<&Vec<u8>>) -> Result<PathBuf> {
    let text = bytes.and_then(|bytes| str::from_utf8(bytes).ok());
    container_path(text.ok_or_else(|| Error::invalid("the path leads to one that is not UTF-8"))?)
        .map_err(Error::Invalid)
}

impl Sandbox {
    /// A pod's own container only holds its namespaces.
    fn gated(&self) -> Vec<AgentClient> {
        let gated = self
            .containers
            .iter()
            .filter(|(key, container)| (*key == OWN) != self.is_pod && !container.has_ended());
        // The first gate has the kernel read its own types.
        gated.map(|(_, container)| container.link.with_timeout(self.config.timeouts.boot.0)).collect()
    }

    pub async fn gate_on_the_host(&mut self) -> Result<()> {
        self.storage.has_had_gates = true;
        let rules = host_rules(&self.storage.arrangement, &self.all_shares()?);
        let Some(server) = &mut self.attachments.shares else { return Ok(()) };
        with_timeout(self.link.timeout(), "the file server's answer", server.set_path_rules(&rules)).await
    }

    /// For containers that stand still or have not started.
    pub async fn apply_gates(&mut self) -> Result<()> {
        let places: Vec<_> = self.all_shares()?.into_iter().map(|(_, share)| share.destination).collect();
        let gates = Gates {
            gates: self.storage.arrangement.gates.iter().map(as_message).collect(),
            places: places.iter().map(|place| place.to_string_lossy().into()).collect(),
        };
        let mut aliases = Vec::new();
        for link in self.gated() {
            let resolved = link.errand(fs_request::Kind::Gates(gates.clone())).await?.paths;
            let resolved = places
                .iter()
                .zip(&resolved)
                .filter_map(|(place, to)| Some((place.clone(), path_from_the_guest(Some(to)).ok()?)));
            aliases.extend(resolved.filter(|(place, to)| place != to));
        }
        self.storage.fittings.gates.clone_from(&self.storage.arrangement.gates);
        self.storage.is_unsettled = false;
        self.rearrange(|arrangement| arrangement.aliases = aliases).await?;
        self.gate_on_the_host().await
    }

    /// For a new container, which has none of its own.
    pub async fn inherit_gates(&mut self, gates: &[Gate]) -> Result<()> {
        let is_sound = |gate: &Gate| container_path(&gate.path).is_ok();
        if gates.len() > MAX_GATES || !gates.iter().all(is_sound) {
            return Err(Error::invalid("the checkpoint's gates are damaged"));
        }
        self.rearrange(|arrangement| {
            if arrangement.gates.is_empty() {
                arrangement.gates = gates.into();
            }
        })
        .await
    }

    pub(super) async fn set_gate(&mut self, gate: smolder_proto::Gate) -> Result<smolder_proto::Gate> {
        let access = match smolder_proto::Access::try_from(gate.access).map_err(Error::invalid)? {
            smolder_proto::Access::Allow => Access::Allow,
            smolder_proto::Access::ReadOnly => Access::ReadOnly,
            smolder_proto::Access::Deny => Access::Deny,
        };
        let (path, link) =
            (container_path(&gate.path).map_err(Error::Invalid)?, self.subject()?.1.link.clone());
        let before = self.storage.arrangement.gates.clone();
        let set = async {
            self.stand_still().await?;
            let path = match before.iter().any(|old| old.path == path) {
                true => path,
                false => path_from_the_guest(
                    link.errand(fs_request::Kind::Resolve(gate.path)).await?.paths.first(),
                )?,
            };
            let (gate, mut gates) = (Gate { path, access }, before.clone());
            gates.retain(|old| old.path != gate.path);
            // One that allows is only an exception to another.
            if access != Access::Allow
                || nearest(&gates, &gate.path).is_some_and(|above| above.access != Access::Allow)
            {
                gates.push(gate.clone());
            }
            if gates.len() > MAX_GATES {
                return Err(Error::Limit("a sandbox can have 256 gates"));
            }
            gates.sort_by(|a, b| a.path.cmp(&b.path));
            self.rearrange(|arrangement| arrangement.gates = gates).await?;
            self.apply_gates().await.map(|()| as_message(&gate))
        };
        let set = set.await;
        if set.is_err() && self.storage.arrangement.gates != before {
            let _ = self.rearrange(|arrangement| arrangement.gates = before).await;
            let _ = self.apply_gates().await;
        }
        self.go_on().and(set)
    }
}
