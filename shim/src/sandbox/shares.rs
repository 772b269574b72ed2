//! Which shares a sandbox has, and the start of their server: at a boot, for a guest that has run
//! before, and for a first drive.

use std::fs::File;
use std::path::PathBuf;

use smolder_vm_snapshot::files::SHARES;

use super::OWN;
use super::owner::Sandbox;
use crate::error::{Context, Error, Result};
use crate::shares::{FileServer, Share, ShareTable};

impl Sandbox {
    /// Starts the file server, which goes on from the state in the sandbox's folder if the guest `has_run`.
    pub async fn share(&mut self, has_run: bool) -> Result<()> {
        let own = self.own_shares(&self.descent.binds)?;
        let state = self.snapshot.files.path(SHARES);
        // One that was first started for a drive has no state, or only that of drives that are gone.
        let has_state = has_run && (self.is_pod || !own.is_empty() || state.exists());
        let drives = self.storage.mounted_shares();
        if !self.is_pod && own.is_empty() && drives.is_empty() && !has_state {
            return Ok(());
        }
        let saved =
            has_state.then(|| File::open(state)).transpose().context("open the state of its bind mounts")?;
        let member =
            self.living_members().next().map(|(_, member)| (member.link.container(), member.shares.clone()));
        self.start_server(&own, member.unwrap_or((0, drives)), saved).await
    }

    /// `numbered` are the shares that can come and go, and the container that has them.
    pub async fn start_server(
        &mut self,
        own: &[Share],
        (user, numbered): (u32, Vec<(usize, Share)>),
        saved: Option<File>,
    ) -> Result<()> {
        let server = self
            .attachments
            .shares
            .insert(FileServer::start(own, &numbered, saved, &self.host, &self.link).await?);
        server.ready().await?;
        let roster = self
            .attachments
            .roster
            .insert(ShareTable::new(server.pid(), own.len()).context("find the file server")?);
        numbered
            .iter()
            .try_for_each(|(number, share)| roster.enter(*number, share, user))
            .context("share its volumes")?;
        if self.storage.arrangement.gates.is_empty() { Ok(()) } else { self.gate_on_the_host().await }
    }

    /// The sandbox's own shares, in the order of a guest that has them on these destinations.
    pub fn own_shares(&self, destinations: &[PathBuf]) -> Result<Vec<Share>> {
        let mut rest: Vec<_> = self.containers[OWN].shares.iter().map(|(_, share)| share).collect();
        let now: Vec<_> = rest.iter().map(|share| &share.destination).collect();
        let take = |wanted: &PathBuf| {
            Some(rest.remove(rest.iter().position(|share| share.destination == *wanted)?).clone())
        };
        let shares = destinations
            .iter()
            .map(take)
            .collect::<Option<Vec<_>>>()
            .filter(|found| found.len() == now.len());
        shares.ok_or_else(|| {
            Error::Invalid(format!(
                "it is for other mounts: it has {destinations:?}, and now there are {now:?}"
            ))
        })
    }

    /// Each with its number.
    pub fn all_shares(&self) -> Result<Vec<(usize, Share)>> {
        let own = self.own_shares(&self.descent.binds)?.into_iter().enumerate();
        let pod_containers = self.living_members().flat_map(|(_, member)| member.shares.clone());
        Ok(own.chain(pod_containers).chain(self.storage.mounted_shares()).collect())
    }
}
