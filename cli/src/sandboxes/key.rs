//! What identifies a sandbox. Its parts go into paths, so they are checked as they are made.

use serde::Serialize;

/// Text that names one entry of a folder, and so cannot lead out of it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Component(String);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Key {
    pub namespace: Component,
    pub id: Component,
}

impl Component {
    pub fn new(text: &str) -> Option<Self> {
        (!matches!(text, "" | "." | "..") && !text.contains(['/', '\0'])).then(|| Self(text.to_owned()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Key {
    pub fn new(namespace: &str, id: &str) -> Option<Self> {
        Some(Self { namespace: Component::new(namespace)?, id: Component::new(id)? })
    }

    /// Only a generated ID is cut, as nerdctl cuts it: one that a person chose may differ only at its end.
    pub fn short_id(&self) -> &str {
        let id = self.id.as_str();
        if id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit()) { &id[..12] } else { id }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_part_leads_out_of_its_folder() {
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
