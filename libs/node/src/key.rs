//! The identity of a sandbox. Its parts become parts of paths, so they are validated when they are made.

use serde::Serialize;

/// A single path component: text that names one entry of a directory, and so cannot lead out of it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Component(String);

/// What identifies a sandbox on a node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Key {
    /// The containerd namespace.
    pub namespace: Component,
    /// The ID of the container, or of the pod's sandbox container.
    pub id: Component,
}

impl Component {
    /// Returns `None` if the text is not a single path component.
    pub fn new(text: &str) -> Option<Self> {
        let is_valid = !matches!(text, "" | "." | "..") && !text.contains(['/', '\0']);
        is_valid.then(|| Self(text.to_owned()))
    }

    /// Returns the text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Key {
    /// Returns `None` if either part is not a single path component.
    pub fn new(namespace: &str, id: &str) -> Option<Self> {
        Some(Self { namespace: Component::new(namespace)?, id: Component::new(id)? })
    }

    /// Returns the ID, cut to 12 digits as nerdctl does if it is a generated one. IDs that people choose stay
    /// whole, since they may differ only at their ends.
    pub fn short_id(&self) -> &str {
        let id = self.id.as_str();
        let is_generated = id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        if is_generated { &id[..12] } else { id }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_part_leads_out_of_its_directory() {
        for text in ["", ".", "..", "../a", "/a", "a/b", "a\0"] {
            assert_eq!((Key::new(text, "a"), Key::new("a", text)), (None, None), "{text:?}");
        }
        assert!(Key::new("k8s.io", "web_1").is_some());
    }

    #[test]
    fn only_a_generated_id_is_shortened() {
        let length = |id: String| Key::new("default", &id).unwrap().short_id().len();
        assert_eq!(["f".repeat(64), "g".repeat(64), "f".repeat(63)].map(length), [12, 64, 63]);
    }
}
