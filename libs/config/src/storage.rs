//! What annotations attach to a sandbox: volumes, drives and staged directories.

use std::fmt;
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Firecracker has 17 devices, and a guest may have 8 network cards.
pub const MAX_VOLUMES: usize = 6;
pub const MAX_DRIVES: usize = 32;
const MAX_STAGED: usize = 16;

/// Of a volume or a drive. Letter case does not count, as in the annotation that it is part of.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct StorageName(String);

impl FromStr for StorageName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_name = text.len() <= 60
            && text.starts_with(|first: char| first.is_ascii_alphanumeric())
            && text.chars().all(|character| character.is_ascii_alphanumeric() || "_.-".contains(character));
        let rule = "up to 60 letters, digits, dots, dashes and underscores, beginning with a letter or digit";
        is_name
            .then(|| Self(text.to_lowercase()))
            .ok_or_else(|| format!("{text:.80?} is not a name: use {rule}"))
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

/// An absolute path in a container, without doubled or trailing slashes.
pub fn container_path(text: impl AsRef<Path>) -> Result<PathBuf, String> {
    let path = text.as_ref();
    let bytes = path.as_os_str().as_encoded_bytes();
    let is_plain = !path.components().any(|part| part == Component::ParentDir) && !bytes.contains(&0);
    if !path.is_absolute() || !is_plain || bytes.len() >= 4096 {
        return Err(format!("{:.200?} is not an absolute path without \"..\"", path.to_string_lossy()));
    }
    Ok(path.components().collect())
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    pub name: StorageName,
    pub path: PathBuf,
    pub readonly: bool,
}

impl Attachment {
    /// `place` is `/path`, `/path:ro` or `/path:rw`.
    pub fn parse(name: &str, place: &str) -> Result<Self, String> {
        let (path, readonly) = match place.trim().rsplit_once(':') {
            None => (place.trim(), false),
            Some((path, mode)) if mode.eq_ignore_ascii_case("ro") => (path, true),
            Some((path, mode)) if mode.eq_ignore_ascii_case("rw") => (path, false),
            Some(_) => return Err(format!("{place:.200?} is not /path, /path:ro or /path:rw")),
        };
        Self::new(name, path, readonly)
    }

    pub fn new(name: &str, path: &str, readonly: bool) -> Result<Self, String> {
        let path = Some(container_path(path)?).filter(|path| path.parent().is_some());
        Ok(Self { name: name.parse()?, path: path.ok_or("it cannot take the place of the root")?, readonly })
    }
}

/// Each in the order of its paths.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Storage {
    pub volumes: Vec<Attachment>,
    pub drives: Vec<Attachment>,
    pub staged: Vec<PathBuf>,
}

impl Storage {
    /// `name` is what follows `smolder.`. Returns whether it is one of these.
    pub(crate) fn take(&mut self, name: &str, text: &str) -> Result<bool, String> {
        let (list, most, name) = match name.split_once('.') {
            Some(("volume", name)) => (&mut self.volumes, MAX_VOLUMES, name),
            Some(("drive", name)) => (&mut self.drives, MAX_DRIVES, name),
            _ if name == "staged" => return self.stage(text).map(|()| true),
            _ => return Ok(false),
        };
        if list.len() == most {
            return Err(format!("a sandbox can have {most} of these"));
        }
        list.push(Attachment::parse(name, text)?);
        list.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(true)
    }

    /// `ctr` and nerdctl split a flag's value at commas, so a colon will do as well.
    fn stage(&mut self, text: &str) -> Result<(), String> {
        let paths = text.split([',', ':']).map(str::trim).filter(|path| !path.is_empty());
        self.staged = paths.take(MAX_STAGED + 1).map(container_path).collect::<Result<_, _>>()?;
        if !(1..=MAX_STAGED).contains(&self.staged.len()) {
            return Err(format!("it takes from 1 to {MAX_STAGED} paths"));
        }
        self.staged.sort();
        self.staged.dedup();
        Ok(())
    }
}
