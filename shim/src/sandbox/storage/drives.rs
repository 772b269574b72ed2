//! Drives are shares that come and go while the guest runs.

use smolder_config::{Attachment, MAX_DRIVES, StorageName};
use smolder_proto::{control, fs_request};
use smolder_store::{Drive, Drives};

use super::Storage;
use crate::error::{Error, Result, blocking, with_timeout};
use crate::sandbox::owner::Sandbox;
use crate::spec::Share;
use crate::spec::storage::drive_mount;

/// It may be on a network.
pub async fn open(drives: Drives, attachment: &Attachment) -> Result<Drive> {
    let name = attachment.name.clone();
    blocking(move || drives.open(&name)).await.map_err(Error::Store)
}

fn share((attachment, drive): &(Attachment, Drive)) -> Share {
    let Attachment { path, readonly, .. } = attachment.clone();
    Share { source: drive.files.clone(), destination: path, readonly, recursive: false, follows_host: false }
}

impl Storage {
    /// Of the drives that the guest has and is to keep.
    pub fn mounted_shares(&self) -> Vec<(usize, Share)> {
        let find = |(number, mounted): &(usize, Attachment)| {
            Some((*number, share(self.drives.iter().find(|(wanted, _)| wanted == mounted)?)))
        };
        self.fittings.drives.iter().filter_map(find).collect()
    }
}

impl Sandbox {
    pub(super) async fn attach(&mut self, drive: control::Attachment) -> Result<()> {
        if self.is_pod {
            return Err(Error::Unsupported(
                "drives in a pod; give it a PersistentVolume or a hostPath".into(),
            ));
        }
        let attachment = Attachment::new(&drive.name, &drive.path, drive.readonly).map_err(Error::Invalid)?;
        if let Some((had, _)) = self.storage.drives.iter().find(|(had, _)| had.name == attachment.name) {
            return Err(Error::Invalid(format!("it already has the drive {}, on {:?}", had.name, had.path)));
        }
        if self.storage.drives.len() == MAX_DRIVES {
            return Err(Error::Limit("a sandbox can have 32 drives"));
        }
        let drive = open(Drives::new(&self.config, &self.name.namespace), &attachment).await?;
        self.storage.drives.push((attachment, drive));
        let attached = self.change_drives().await;
        if attached.is_err() {
            self.storage.drives.pop();
            self.change_drives().await?;
        }
        attached
    }

    pub(super) async fn detach(&mut self, name: &str) -> Result<()> {
        let name: StorageName = name.parse().map_err(Error::Invalid)?;
        let place = self.storage.drives.iter().position(|(had, _)| had.name == name);
        let place = place.ok_or_else(|| Error::NotFound(format!("it does not have the drive {name}")))?;
        let (path, drives) = (&self.storage.drives[place].0.path, &self.storage.drives);
        if let Some((inner, _)) =
            drives.iter().find(|(other, _)| other.name != name && other.path.starts_with(path))
        {
            return Err(Error::Invalid(format!(
                "the drive {} is mounted in it; detach that first",
                inner.name
            )));
        }
        let _held_until_it_is_gone = self.storage.drives.remove(place);
        self.change_drives().await
    }

    async fn change_drives(&mut self) -> Result<()> {
        let changed = async {
            self.stand_still().await?;
            self.furnish().await
        };
        changed.await.and(self.go_on())?;
        let drives = self.storage.drives.iter().map(|(attachment, _)| attachment.clone()).collect();
        self.rearrange(|arrangement| arrangement.drives = Some(drives)).await
    }

    /// Brings the guest's drives into line. The host takes one away whether or not the guest then unmounts it.
    pub(super) async fn mount_drives(&mut self) -> Result<()> {
        let kept: Vec<_> = self.storage.mounted_shares().into_iter().map(|(number, _)| number).collect();
        for (number, old) in self
            .storage
            .fittings
            .drives
            .clone()
            .into_iter()
            .rev()
            .filter(|(number, _)| !kept.contains(number))
        {
            let unmounted =
                self.link.errand(fs_request::Kind::Detach(old.path.to_string_lossy().into())).await;
            self.storage.fittings.drives.retain(|(other, _)| *other != number);
            self.withdraw(number).await.and(unmounted)?;
        }
        for place in 0..self.storage.drives.len() {
            let (attachment, share) =
                (self.storage.drives[place].0.clone(), share(&self.storage.drives[place]));
            if self.storage.fittings.drives.iter().any(|(_, mounted)| *mounted == attachment) {
                continue;
            }
            if self.attachments.shares.is_none() {
                self.start_server(&[], Default::default(), None).await?;
            }
            let number = self.attachments.roster.as_mut().expect("it has a server").add(&share, 0).await?;
            if let Err(error) =
                self.link.errand(fs_request::Kind::Attach(drive_mount(number, &attachment))).await
            {
                return self.withdraw(number).await.and(Err(error));
            }
            self.storage.fittings.drives.push((number, attachment));
        }
        Ok(())
    }

    /// A server that began after a drive was detached never had its share.
    async fn withdraw(&mut self, number: usize) -> Result<()> {
        let (Some(server), Some(roster)) = (&mut self.attachments.shares, &mut self.attachments.roster)
        else {
            return Ok(());
        };
        let Ok(mount) = server.find(number) else { return Ok(()) };
        roster.release(0, Some(number)).await?;
        with_timeout(self.link.timeout(), "the file server's answer", server.withdraw(mount)).await
    }
}
