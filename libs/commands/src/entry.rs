//! Describes a file, and reads and writes its metadata.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::UNIX_EPOCH;

use rustix::buffer::spare_capacity;
use rustix::fs::{XattrFlags, fremovexattr, fsetxattr, getxattr, listxattr};
use smolder_proto::commands::Entry;

use crate::accounts::Accounts;

const METADATA_PREFIX: &str = "user.e2b.";
/// Longer values are left out of an entry, and so are all values if the list of names is longer.
const MAX_XATTR_BYTES: usize = 8 << 10;
/// Values beyond this many are left out, so that every entry fits in an event.
const MAX_METADATA_BYTES: usize = 64 << 10;

pub fn describe(path: &Path, accounts: &Accounts) -> io::Result<Entry> {
    let own = fs::symlink_metadata(path)?;
    let mut mode = own.mode();
    let mut target = None;
    if own.is_symlink() {
        mode = fs::metadata(path).map_or(mode, |target| target.mode());
        target = Some(fs::canonicalize(path).or_else(|_| fs::read_link(path))?.to_string_lossy().into());
    }
    let modified = own.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default();
    Ok(Entry {
        path: path.to_string_lossy().into(),
        mode,
        size: own.len(),
        owner: accounts.user_name(own.uid()),
        group: accounts.group_name(own.gid()),
        modified_unix_nanos: modified.as_nanos().try_into().unwrap_or(u64::MAX),
        target,
        metadata: read_metadata(path),
    })
}

/// Gives the open file at `path` this metadata and no other.
pub fn replace_metadata(file: &File, path: &Path, metadata: &BTreeMap<String, String>) -> io::Result<()> {
    for key in metadata_keys(path).iter().filter(|key| !metadata.contains_key(*key)) {
        fremovexattr(file, format!("{METADATA_PREFIX}{key}"))?;
    }
    for (key, value) in metadata {
        fsetxattr(file, format!("{METADATA_PREFIX}{key}"), value.as_bytes(), XattrFlags::empty())?;
    }
    Ok(())
}

fn read_metadata(path: &Path) -> BTreeMap<String, String> {
    let mut total_bytes = 0;
    let read = |key: String| {
        let mut value = Vec::with_capacity(MAX_XATTR_BYTES);
        getxattr(path, format!("{METADATA_PREFIX}{key}"), spare_capacity(&mut value)).ok()?;
        total_bytes += value.len();
        (total_bytes <= MAX_METADATA_BYTES).then(|| (key, String::from_utf8_lossy(&value).into()))
    };
    metadata_keys(path).into_iter().filter_map(read).collect()
}

/// A filesystem without extended attributes has no metadata.
fn metadata_keys(path: &Path) -> Vec<String> {
    let mut names = Vec::with_capacity(MAX_XATTR_BYTES);
    let _ = listxattr(path, spare_capacity(&mut names));
    let names = String::from_utf8_lossy(&names);
    names.split('\0').filter_map(|name| name.strip_prefix(METADATA_PREFIX)).map(Into::into).collect()
}
