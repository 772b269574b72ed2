//! The setting `cpu_template`, which hides features of the host's CPU from guests.

use std::path::PathBuf;

use serde::Deserialize;

/// The names of the templates that are built into Firecracker for x86.
const STATIC_NAMES: [&str; 5] = ["C3", "T2", "T2A", "T2CL", "T2S"];

/// One of Firecracker's CPU templates.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub enum CpuTemplate {
    /// The built-in template of this name.
    Static(String),
    /// The template in this JSON file.
    Custom(PathBuf),
}

impl TryFrom<String> for CpuTemplate {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let text = text.trim();
        if text.starts_with('/') {
            return Ok(Self::Custom(text.into()));
        }
        let name = STATIC_NAMES.into_iter().find(|name| name.eq_ignore_ascii_case(text));
        name.map(|name| Self::Static(name.into())).ok_or_else(|| {
            format!("{text:?} is neither an absolute path nor one of {}", STATIC_NAMES.join(", "))
        })
    }
}
