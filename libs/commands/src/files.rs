//! The requests about files. Each has a thread of its own, so its client blocks.
//!
//! As in E2B, the work is done with the server's own privileges. The request's user only owns what is created.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, Write as _};
use std::os::unix::fs::{chown, fchown};
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use smolder_proto::MAX_DATA_BYTES;
use smolder_proto::commands::event::Kind;
use smolder_proto::commands::{Chunk, ListDir, Move, Write};
use walkdir::WalkDir;

use crate::accounts::User;
use crate::client::Client;
use crate::entry;
use crate::failure::{Context, Result, failure};
use crate::identity::Identity;

/// One request about files.
pub struct FileRequest<'a> {
    pub client: &'a mut Client,
    pub identity: &'a Identity,
}

impl FileRequest<'_> {
    pub fn stat(&mut self, path: &str) -> Result<()> {
        self.send_entry(&self.identity.resolve(path))
    }

    pub fn list(&mut self, request: &ListDir) -> Result<()> {
        let root = self.identity.resolve(&request.path);
        fs::read_dir(&root).context(format_args!("list {root:?}"))?;
        let walk =
            WalkDir::new(&root).min_depth(1).max_depth(request.depth.max(1) as usize).sort_by_file_name();
        for found in walk {
            let described = found
                .map_err(io::Error::from)
                .and_then(|found| entry::describe(found.path(), &self.identity.accounts));
            match described {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                described => {
                    self.client.send_now(Kind::Entry(described.context(format_args!("list {root:?}"))?))?
                }
            }
        }
        Ok(())
    }

    pub fn make_dir(&mut self, path: &str) -> Result<()> {
        let path = self.identity.resolve(path);
        if path.is_dir() {
            return Err(failure(Errno::EXIST, format_args!("the directory {path:?} already exists")));
        }
        create_dirs(&path, &self.identity.user)?;
        self.send_entry(&path)
    }

    pub fn rename(&mut self, request: &Move) -> Result<()> {
        let source = self.identity.resolve(&request.source);
        let destination = self.identity.resolve(&request.destination);
        let action = format!("move {source:?} to {destination:?}");
        fs::symlink_metadata(&source).context(&action)?;
        self.create_parent(&destination)?;
        fs::rename(&source, &destination).context(&action)?;
        self.send_entry(&destination)
    }

    pub fn remove(&mut self, path: &str) -> Result<()> {
        // An empty path would be the working directory, and is more likely an unset variable.
        if path.is_empty() {
            return Err(failure(Errno::INVAL, "the path to remove is empty"));
        }
        let path = self.identity.resolve(path);
        let removed = match fs::symlink_metadata(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            Ok(metadata) if metadata.is_dir() => fs::remove_dir_all(&path),
            _ => fs::remove_file(&path),
        };
        removed.context(format_args!("remove {path:?}"))
    }

    pub fn read(&mut self, path: &str) -> Result<()> {
        let path = self.identity.resolve(path);
        let action = format!("read {path:?}");
        let file = open_regular_file(&path, OFlags::RDONLY).context(&action)?;
        self.send_entry(&path)?;
        loop {
            let mut bytes = Vec::with_capacity(MAX_DATA_BYTES);
            if (&file).take(MAX_DATA_BYTES as u64).read_to_end(&mut bytes).context(&action)? == 0 {
                return Ok(());
            }
            self.client.send_now(Kind::Data(bytes))?;
        }
    }

    /// Writes a file in place, so that it keeps its owner, its mode and its links. If the upload breaks off, a new file is
    /// removed again, and an existing file keeps its contents.
    pub fn write(&mut self, request: &Write) -> Result<()> {
        let path = self.identity.resolve(&request.path);
        let action = format!("write {path:?}");
        self.create_parent(&path)?;
        let first = self.next_chunk().context(&action)?;
        let is_new = fs::symlink_metadata(&path).is_err();
        let file = open_regular_file(&path, OFlags::WRONLY | OFlags::CREATE).context(&action)?;
        let User { uid, gid, .. } = self.identity.user;
        let owned = if is_new && !is_own(uid) { fchown(&file, Some(uid), Some(gid)) } else { Ok(()) };
        let written = owned
            .and_then(|()| self.replace_contents(first, &file, &path))
            .and_then(|()| entry::replace_metadata(&file, &path, &request.metadata));
        if written.is_err() && is_new {
            let _ = fs::remove_file(&path);
        }
        written.context(&action)?;
        self.send_entry(&path)
    }

    /// A file that has contents is changed only when the whole upload has arrived in an unnamed file beside it, and when
    /// there is space for the upload in the file itself.
    fn replace_contents(&mut self, first: Vec<u8>, mut file: &File, path: &Path) -> io::Result<()> {
        if file.metadata()?.len() == 0 {
            return self.copy_chunks(first, file);
        }
        let mut upload = tempfile::tempfile_in(path.parent().unwrap_or(path))?;
        self.copy_chunks(first, &upload)?;
        let length = upload.stream_position()?;
        if length > 0 {
            rustix::fs::fallocate(file, rustix::fs::FallocateFlags::KEEP_SIZE, 0, length)?;
        }
        upload.rewind()?;
        io::copy(&mut upload, &mut file)?;
        file.set_len(length)
    }

    fn copy_chunks(&mut self, mut chunk: Vec<u8>, mut file: &File) -> io::Result<()> {
        while !chunk.is_empty() {
            file.write_all(&chunk)?;
            chunk = self.next_chunk()?;
        }
        Ok(())
    }

    fn next_chunk(&mut self) -> io::Result<Vec<u8>> {
        Ok(self.client.receive::<Chunk>().ok_or(Errno::PIPE)?.bytes)
    }

    fn create_parent(&self, path: &Path) -> Result<()> {
        path.parent().map_or(Ok(()), |parent| create_dirs(parent, &self.identity.user))
    }

    fn send_entry(&mut self, path: &Path) -> Result<()> {
        let entry = entry::describe(path, &self.identity.accounts).context(format_args!("find {path:?}"))?;
        self.client.send(Kind::Entry(entry));
        Ok(())
    }
}

fn is_own(uid: u32) -> bool {
    uid == rustix::process::geteuid().as_raw()
}

/// Opening a FIFO could wait for ever, and a device could have no end.
fn open_regular_file(path: &Path, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::from(0o666))?);
    match file.metadata()?.file_type() {
        kind if kind.is_file() => Ok(file),
        kind if kind.is_dir() => Err(Errno::ISDIR.into()),
        _ => Err(io::Error::other("it is not a regular file")),
    }
}

/// Creates a directory and those above it that are missing, all for `owner`.
fn create_dirs(path: &Path, owner: &User) -> Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|dir| !dir.is_dir()).collect();
    for dir in missing.into_iter().rev() {
        let created = match fs::create_dir(dir) {
            Ok(()) if !is_own(owner.uid) => chown(dir, Some(owner.uid), Some(owner.gid)),
            // Another request has created it meanwhile.
            Err(_) if dir.is_dir() => Ok(()),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Err(Errno::NOTDIR.into()),
            created => created,
        };
        created.context(format_args!("create the directory {dir:?}"))?;
    }
    Ok(())
}
