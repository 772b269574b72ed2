//! From the snapshot to the guest: what an earlier task saved, and what host tools have written.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use smolder_erofs::Replay;
use smolder_proto::{Piece, Stage, WriteFiles, WriteUpper, fs_request, request};
use smolder_upper::{Pieces, batch};

use super::{Upper, blob_name};
use crate::error::{Context, Error, Result, blocking};
use crate::host::ignore_not_found;
use crate::rootfs::Writable;

impl Upper {
    /// Gives a new guest its staged directories, and all that is in the snapshot.
    pub async fn seed(&self) -> Result<()> {
        for (tree, &share) in (1..).zip(&self.staged) {
            let share = share.try_into().map_err(Error::invalid)?;
            self.link.errand(fs_request::Kind::Stage(Stage { tree, share })).await?;
        }
        let Some(writable) = &self.writable else { return Ok(()) };
        for tree in self.trees() {
            match File::open(writable.dir.join(blob_name(tree))) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                blob => {
                    let (blob, limits) = (blob.context("open the saved files")?, self.blob_limits());
                    let replay = blocking(move || Replay::of(blob, limits)).await.map_err(io::Error::other);
                    self.send_upper(tree, replay.context("read the saved files")?).await?;
                }
            }
        }
        if let Some(upper) = self.written_on_host()? {
            self.absorb(upper).await?;
        }
        Ok(())
    }

    /// The snapshot's own upper, if there is anything in it.
    pub fn written_on_host(&self) -> Result<Option<PathBuf>> {
        let Some(Writable { upper, .. }) = &self.writable else { return Ok(None) };
        Ok(fs::read_dir(upper).context("read the snapshot")?.next().map(|_| upper.clone()))
    }

    /// Once the guest has the host's writes, they would only hide its later changes to the same files.
    /// They are saved with the rest before they are cleared, so no failure loses them.
    pub async fn absorb(&self, upper: PathBuf) -> Result<()> {
        self.send_upper(0, Pieces::of(&[&upper]).context("read the snapshot")?).await?;
        self.fetch(0).await?;
        blocking(move || clear(&upper)).await.context("clear the snapshot's upper")
    }

    /// For a guest that has those files already.
    pub async fn discard_written(&self) -> Result<()> {
        let Some(upper) = self.written_on_host()? else { return Ok(()) };
        blocking(move || clear(&upper)).await.context("clear the snapshot's upper")
    }

    /// For a reset: nothing that it has saved is to come back.
    pub async fn discard(&self) -> Result<()> {
        let Some(Writable { dir: folder, .. }) = &self.writable else { return Ok(()) };
        let removed =
            self.trees().try_for_each(|tree| ignore_not_found(fs::remove_file(folder.join(blob_name(tree)))));
        removed.context("remove the saved files")?;
        self.discard_written().await
    }

    async fn send_upper(
        &self,
        tree: u32,
        mut rest: impl Iterator<Item = io::Result<Piece>> + Send + 'static,
    ) -> Result<()> {
        let mut from_start = true;
        loop {
            let pieces;
            (pieces, rest) = blocking(move || (batch(&mut rest), rest)).await;
            let pieces = pieces.context("read the snapshot")?;
            let is_last = pieces.is_empty();
            let sent = if tree == 0 {
                self.link.call(request::Kind::WriteUpper(WriteUpper { pieces })).await
            } else {
                let write = WriteFiles { tree, from_start: std::mem::take(&mut from_start), pieces };
                self.link.with_timeout(self.timeout).errand(fs_request::Kind::Write(write)).await
            };
            sent.map_err(|error| match error {
                Error::Guest(cause) => Error::Guest(format!(
                    "cannot give the guest the container's files: {cause} (if a file that was copied in is too \
                     large for smolder.upper.size, copy an empty one over it)"
                )),
                error => error,
            })?;
            if is_last {
                return Ok(());
            }
        }
    }
}

fn clear(folder: &Path) -> io::Result<()> {
    fs::read_dir(folder)?.try_for_each(|entry| match entry? {
        entry if entry.file_type()?.is_dir() => fs::remove_dir_all(entry.path()),
        entry => fs::remove_file(entry.path()),
    })
}
