//! The name of a checkpoint.

use std::ffi::OsStr;
use std::fmt;
use std::io;

use crate::error::CheckpointError;

const MAX_COMPONENT_BYTES: usize = 100;

/// The name of a checkpoint. A pod's checkpoint belongs to the pod's Kubernetes namespace, and its name is
/// written `NAMESPACE/NAME`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    /// The Kubernetes namespace, if the checkpoint is a pod's.
    pub kubernetes: Option<String>,
    local: String,
}

/// Returns whether `text` may stand on one side of a name's slash.
fn is_valid_component(text: &str) -> bool {
    text.len() <= MAX_COMPONENT_BYTES
        && text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.chars().all(|character| character.is_ascii_alphanumeric() || "_.-".contains(character))
}

impl Name {
    /// Parses `NAME` or `NAMESPACE/NAME`.
    pub fn parse(text: &str) -> io::Result<Self> {
        let (kubernetes, local) = match text.split_once('/') {
            Some((namespace, local)) => (Some(namespace), local),
            None => (None, text),
        };
        if !is_valid_component(local) || !kubernetes.is_none_or(is_valid_component) {
            return Err(CheckpointError::InvalidName(text.into()).into());
        }
        Ok(Self { kubernetes: kubernetes.map(Into::into), local: local.into() })
    }

    /// Parses a name for a sandbox that is in the given Kubernetes namespace, or in none. The name may leave
    /// that namespace out, and may not name another.
    pub fn within(kubernetes: Option<&str>, text: &str) -> io::Result<Self> {
        let name = Self::parse(text)?;
        match (kubernetes, name.kubernetes.as_deref()) {
            (Some(own), None) => Self::parse(&format!("{own}/{text}")),
            (own, named) if own == named => Ok(name),
            _ => Err(CheckpointError::OtherNamespace(name.to_string()).into()),
        }
    }

    /// Returns the name without its Kubernetes namespace.
    pub fn local(&self) -> &str {
        &self.local
    }

    /// Returns the name of the checkpoint's directory, which has a plus sign in place of the slash.
    pub fn to_dir_name(&self) -> String {
        self.to_string().replace('/', "+")
    }

    /// Returns the name of the checkpoint in the directory `dir_name`, unless no checkpoint has such a one.
    pub(crate) fn from_dir_name(dir_name: &OsStr) -> Option<Self> {
        Self::parse(&dir_name.to_str()?.replace('+', "/")).ok()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(namespace) = &self.kubernetes {
            write!(f, "{namespace}/")?;
        }
        f.write_str(&self.local)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_lead_out_of_its_directory() {
        let too_long = "a".repeat(101);
        for text in ["", ".", "..", "../a", "a/../b", "a/b/c", "a+b", "-a", ".passing-1", "a\n", &too_long] {
            assert!(Name::parse(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn a_sandbox_names_only_checkpoints_of_its_own_kubernetes_namespace() {
        let within = |namespace, text| Name::within(namespace, text).ok().map(|name| name.to_string());
        assert_eq!(within(Some("a"), "x").as_deref(), Some("a/x"));
        assert_eq!(within(Some("a"), "a/x").as_deref(), Some("a/x"));
        assert_eq!(within(Some("a"), "b/x"), None);
        assert_eq!(within(None, "a/x"), None);
    }
}
