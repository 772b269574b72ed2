//! The CPU template with which guests boot.

use serde_json::Value;
use smolder_config::Config;

use crate::error::{Context, Error, Result};

/// The setting `cpu_template`, with its file read.
#[derive(Debug)]
pub(super) enum CpuTemplate {
    None,
    /// The name of a template that is built into Firecracker.
    Static(String),
    Custom(Value),
}

impl CpuTemplate {
    pub fn load(config: &Config) -> Result<Self> {
        match &config.cpu_template {
            None => Ok(Self::None),
            Some(smolder_config::CpuTemplate::Static(name)) => Ok(Self::Static(name.clone())),
            Some(smolder_config::CpuTemplate::Custom(path)) => {
                let text = std::fs::read_to_string(path)
                    .context(format_args!("read the CPU template {}", path.display()))?;
                let parsed = serde_json::from_str(text.trim_start_matches('\u{feff}'));
                parsed.map(Self::Custom).map_err(|error| {
                    Error::Invalid(format!("the CPU template {} is not JSON: {error}", path.display()))
                })
            }
        }
    }

    pub fn static_name(&self) -> Option<&str> {
        if let Self::Static(name) = self { Some(name) } else { None }
    }
}
