//! A mount namespace's table.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

/// The source that a staged directory's overlay is listed with.
pub const STAGED: &str = "staged";

#[derive(Clone, Default)]
pub struct Mounted {
    pub id: u64,
    /// As the kernel numbers it for itself.
    pub device: u64,
    pub point: PathBuf,
    pub kind: String,
    pub source: String,
}

/// A space, a tab, a newline and a backslash are each a backslash and three octal digits.
fn unescape(field: &[u8]) -> Option<PathBuf> {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut path = parts.next()?.to_vec();
    for part in parts {
        path.push(u8::from_str_radix(str::from_utf8(part.get(..3)?).ok()?, 8).ok()?);
        path.extend(&part[3..]);
    }
    Some(OsString::from_vec(path).into())
}

impl Mounted {
    /// From a `mountinfo` file.
    pub fn list(table: &[u8]) -> Vec<Self> {
        let parse = |line: &[u8]| {
            let fields: Vec<_> = line.split(|&byte| byte == b' ').collect();
            let text = |n: usize| str::from_utf8(fields.get(n)?).ok();
            let (dash, (major, minor)) =
                (fields.iter().position(|field| field == b"-")?, text(2)?.split_once(':')?);
            Some(Self {
                id: text(0)?.parse().ok()?,
                device: major.parse::<u64>().ok()? << 20 | minor.parse::<u64>().ok()?,
                point: unescape(fields.get(4)?)?,
                kind: text(dash + 1)?.into(),
                source: text(dash + 2).unwrap_or_default().into(),
            })
        };
        table.split(|&byte| byte == b'\n').filter_map(parse).collect()
    }

    /// The one that `path` is on.
    pub fn holding<'a>(mounts: &'a [Self], path: &Path) -> Option<&'a Self> {
        mounts
            .iter()
            .filter(|mount| path.starts_with(&mount.point))
            .max_by_key(|mount| mount.point.as_os_str().len())
    }

    /// Whether it holds files, and the guest's kernel keeps those itself.
    pub fn is_the_guests(&self) -> bool {
        matches!(&*self.kind, "overlay" | "tmpfs" | "ext4")
    }
}
