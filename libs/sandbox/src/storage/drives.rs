//! The drives that a container is to have, and those that its guest has mounted.

use smolder_config::{Attachment, Config, MAX_DRIVES, StorageName};
use smolder_store::{Drive, Drives};

use crate::error::{Error, Result};
use crate::spec::Share;
use crate::task::{blocking, with_timeout};

/// A drive with the place where it is to be mounted. The drive cannot be removed while this exists.
pub struct OpenDrive {
    attachment: Attachment,
    drive: Drive,
}

pub struct DriveSet {
    wanted: Vec<OpenDrive>,
    /// What the guest has mounted, each with the number of its share.
    mounted: Vec<(usize, Attachment)>,
}

impl OpenDrive {
    /// Opens a drive on another thread, since the drives may be on a network filesystem.
    pub async fn open(config: &Config, namespace: &str, attachment: Attachment) -> Result<Self> {
        let drives = Drives::new(config, namespace);
        let name = attachment.name.clone();
        let opened = async { blocking(move || drives.open(&name)).await.map_err(Error::Store) };
        Ok(Self {
            drive: with_timeout(config.timeouts.snapshot.0, "opening a drive", opened).await?,
            attachment,
        })
    }

    fn share(&self) -> Share {
        Share {
            source: self.drive.files.clone(),
            destination: self.attachment.path.clone(),
            readonly: self.attachment.readonly,
            recursive: false,
            follows_host: false,
        }
    }
}

impl DriveSet {
    pub(super) fn new(wanted: Vec<OpenDrive>) -> Self {
        Self { wanted, mounted: Vec::new() }
    }

    /// Returns the drives that the container is to have.
    pub fn attachments(&self) -> Vec<Attachment> {
        self.wanted.iter().map(|drive| drive.attachment.clone()).collect()
    }

    pub fn mounted(&self) -> &[(usize, Attachment)] {
        &self.mounted
    }

    /// Returns the shares of the drives that the guest has mounted and is to keep.
    pub fn shares(&self) -> Vec<(usize, Share)> {
        let share =
            |(number, attachment): &(usize, Attachment)| Some((*number, self.find(attachment)?.share()));
        self.mounted.iter().filter_map(share).collect()
    }

    /// Returns the drives that the guest must unmount. A drive comes before any drive that it is mounted in.
    pub fn unwanted(&self) -> Vec<(usize, Attachment)> {
        self.mounted.iter().rev().filter(|(_, attachment)| self.find(attachment).is_none()).cloned().collect()
    }

    /// Returns the drives that the guest must mount, each with its share.
    pub fn missing(&self) -> Vec<(Attachment, Share)> {
        let missing = self.wanted.iter().filter(|drive| !self.is_mounted(drive));
        missing.map(|drive| (drive.attachment.clone(), drive.share())).collect()
    }

    pub fn is_mounted(&self, drive: &OpenDrive) -> bool {
        self.mounted.iter().any(|(_, mounted)| *mounted == drive.attachment)
    }

    pub(super) fn is_reconciled(&self) -> bool {
        self.unwanted().is_empty() && self.missing().is_empty()
    }

    /// Records that a new guest mounts every drive when it creates its container, with shares from `first_share`.
    pub fn mount_all_at_boot(&mut self, first_share: usize) {
        self.mounted = (first_share..).zip(self.attachments()).collect();
    }

    pub(super) fn restore(&mut self, mounted: Vec<(usize, Attachment)>) {
        self.mounted = mounted;
    }

    pub fn mark_mounted(&mut self, share: usize, attachment: Attachment) {
        self.mounted.push((share, attachment));
    }

    pub fn mark_unmounted(&mut self, share: usize) {
        self.mounted.retain(|(other, _)| *other != share);
    }

    /// Refuses an attachment that cannot be added.
    pub fn check_addable(&self, new: &Attachment) -> Result<()> {
        if let Some(OpenDrive { attachment, .. }) =
            self.wanted.iter().find(|old| old.attachment.name == new.name)
        {
            let Attachment { name, path, .. } = attachment;
            return Err(Error::Invalid(format!("it already has the drive {name}, on {path:?}")));
        }
        if self.wanted.len() == MAX_DRIVES {
            return Err(Error::Limit("a sandbox can have 32 drives"));
        }
        Ok(())
    }

    /// Returns the index of the drive `name`, and refuses a drive that cannot be removed.
    pub fn find_removable(&self, name: &StorageName) -> Result<usize> {
        let attachments = self.attachments();
        let index = attachments.iter().position(|attachment| attachment.name == *name);
        let index = index.ok_or_else(|| Error::NotFound(format!("it does not have the drive {name}")))?;
        let is_inside =
            |other: &&Attachment| other.name != *name && other.path.starts_with(&attachments[index].path);
        match attachments.iter().find(is_inside) {
            Some(inner) => {
                Err(Error::Invalid(format!("the drive {} is mounted in it; detach that first", inner.name)))
            }
            None => Ok(index),
        }
    }

    /// Adds a drive to those that the container is to have, and returns its index.
    pub fn push(&mut self, drive: OpenDrive) -> usize {
        self.wanted.push(drive);
        self.wanted.len() - 1
    }

    pub fn insert(&mut self, index: usize, drive: OpenDrive) {
        self.wanted.insert(index, drive);
    }

    pub fn remove(&mut self, index: usize) -> OpenDrive {
        self.wanted.remove(index)
    }

    fn find(&self, attachment: &Attachment) -> Option<&OpenDrive> {
        self.wanted.iter().find(|drive| drive.attachment == *attachment)
    }
}
