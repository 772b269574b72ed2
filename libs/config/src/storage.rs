//! The storage that annotations attach to a sandbox: volumes, drives and staged directories.

use std::fmt;
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The most volumes of one sandbox. Firecracker has room for 17 devices, and a guest may have 8 NICs.
pub const MAX_VOLUMES: usize = 6;
/// The most drives of one sandbox.
pub const MAX_DRIVES: usize = 32;
const MAX_STAGED: usize = 16;
const MAX_NAME_BYTES: usize = 60;
/// Kubernetes' own limit on the name of a namespace.
const MAX_NAMESPACE_BYTES: usize = 63;
/// Linux's limit on the length of a path, which counts the closing NUL.
const PATH_MAX: usize = 4096;

/// The name of a volume or a drive. It is part of an annotation's key, so its letter case does not count.
///
/// A volume or a drive for pods belongs to one Kubernetes namespace, and its full name is `NAMESPACE/NAME`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct StorageName(String);

impl StorageName {
    /// Returns the full name for a sandbox that is in this Kubernetes namespace, or in none. The name may leave that
    /// namespace out, and may not name another.
    pub fn within(&self, kubernetes: Option<&str>) -> Result<Self, String> {
        match (kubernetes, self.0.split_once('/').map(|(namespace, _)| namespace)) {
            (Some(own), None) => format!("{own}/{self}").parse(),
            (own, named) if own == named => Ok(self.clone()),
            _ => Err(format!("{self} is only for the pods of its own Kubernetes namespace")),
        }
    }
}

impl FromStr for StorageName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_valid = |part: &str, max_bytes| {
            part.len() <= max_bytes
                && part.starts_with(|first: char| first.is_ascii_alphanumeric())
                && part
                    .chars()
                    .all(|character| character.is_ascii_alphanumeric() || "_.-".contains(character))
        };
        let (namespace, name) = text.split_once('/').unzip();
        if !is_valid(name.unwrap_or(text), MAX_NAME_BYTES)
            || !namespace.is_none_or(|namespace| is_valid(namespace, MAX_NAMESPACE_BYTES))
        {
            return Err(format!(
                "{text:.80?} is not a name: use up to {MAX_NAME_BYTES} letters, digits, dots, dashes and \
                 underscores, beginning with a letter or digit"
            ));
        }
        Ok(Self(text.to_lowercase()))
    }
}

impl TryFrom<String> for StorageName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for StorageName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Checks an absolute path in a container, and returns it without doubled or trailing slashes.
pub fn container_path(text: impl AsRef<Path>) -> Result<PathBuf, String> {
    let path = text.as_ref();
    let bytes = path.as_os_str().as_encoded_bytes();
    let is_valid = path.is_absolute()
        && path.components().all(|component| component != Component::ParentDir)
        && !bytes.contains(&0)
        && bytes.len() < PATH_MAX;
    if !is_valid {
        return Err(format!("{:.200?} is not an absolute path without \"..\"", path.to_string_lossy()));
    }
    Ok(path.components().collect())
}

/// A volume or a drive, and where a container has it mounted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    /// The name of the volume or the drive.
    pub name: StorageName,
    /// The mount's destination in the container.
    pub path: PathBuf,
    /// Whether the container may only read it.
    pub readonly: bool,
}

impl Attachment {
    /// Parses an annotation's value: `/path`, `/path:ro` or `/path:rw`.
    pub fn parse(name: &str, value: &str) -> Result<Self, String> {
        let (path, readonly) = match value.trim().rsplit_once(':') {
            None => (value.trim(), false),
            Some((path, mode)) if mode.eq_ignore_ascii_case("ro") => (path, true),
            Some((path, mode)) if mode.eq_ignore_ascii_case("rw") => (path, false),
            Some(_) => return Err(format!("{value:.200?} is not /path, /path:ro or /path:rw")),
        };
        Self::new(name, path, readonly)
    }

    /// Checks a name and a destination.
    pub fn new(name: &str, path: &str, readonly: bool) -> Result<Self, String> {
        let path = container_path(path)?;
        let name = name.parse()?;
        if path.parent().is_none() {
            return Err("it cannot take the place of the root".into());
        }
        Ok(Self { name, path, readonly })
    }
}

/// The storage that a sandbox's annotations ask for. Each list is sorted by path.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Storage {
    /// The volumes of `smolder.volume.NAME`.
    pub volumes: Vec<Attachment>,
    /// The drives of `smolder.drive.NAME`.
    pub drives: Vec<Attachment>,
    /// The destinations of the bind mounts that `smolder.staged` names.
    pub staged: Vec<PathBuf>,
}

impl Storage {
    /// Gives the volumes and the drives their [full names](StorageName::within).
    pub fn qualify_names(&mut self, kubernetes: Option<&str>) -> Result<(), String> {
        for attachment in self.volumes.iter_mut().chain(&mut self.drives) {
            attachment.name = attachment.name.within(kubernetes)?;
        }
        Ok(())
    }

    /// Applies the annotation `smolder.NAME`. Returns false if `name` is not about storage.
    pub(crate) fn set(&mut self, name: &str, text: &str) -> Result<bool, String> {
        match name.split_once('.') {
            Some(("volume", volume)) => attach(&mut self.volumes, MAX_VOLUMES, volume, text)?,
            Some(("drive", drive)) => attach(&mut self.drives, MAX_DRIVES, drive, text)?,
            None if name == "staged" => self.staged = parse_staged(text)?,
            _ => return Ok(false),
        }
        Ok(true)
    }
}

/// Adds an attachment to a sorted list, which may hold up to `max`.
fn attach(attachments: &mut Vec<Attachment>, max: usize, name: &str, value: &str) -> Result<(), String> {
    if attachments.len() == max {
        return Err(format!("a sandbox can have {max} of these"));
    }
    attachments.push(Attachment::parse(name, value)?);
    attachments.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(())
}

/// Parses a list of paths. `ctr` and nerdctl split a flag's value at commas, so a colon separates paths too.
fn parse_staged(text: &str) -> Result<Vec<PathBuf>, String> {
    let items = text.split([',', ':']).map(str::trim).filter(|item| !item.is_empty());
    let mut paths = items.take(MAX_STAGED + 1).map(container_path).collect::<Result<Vec<_>, _>>()?;
    if !(1..=MAX_STAGED).contains(&paths.len()) {
        return Err(format!("it takes from 1 to {MAX_STAGED} paths"));
    }
    paths.sort();
    paths.dedup();
    Ok(paths)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sandbox_names_only_storage_of_its_own_kubernetes_namespace() {
        let within = |namespace, text: &str| {
            Some(text.parse::<StorageName>().ok()?.within(namespace).ok()?.to_string())
        };
        assert_eq!(within(Some("a"), "X").as_deref(), Some("a/x"));
        assert_eq!(within(Some("a"), "a/x").as_deref(), Some("a/x"));
        assert_eq!(within(None, "x").as_deref(), Some("x"));
        for (namespace, text) in
            [(Some("a"), "b/x"), (None, "a/x"), (Some("a"), "a/../x"), (Some("a"), "b+x"), (Some(""), "x")]
        {
            assert_eq!(within(namespace, text), None, "{text}");
        }
    }
}
