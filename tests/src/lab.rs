//! Reaches a lab from the development machine.

use crate::shell::{quote, sh};

/// A lab that is up.
#[derive(Clone)]
pub struct Lab {
    ssh_config: String,
}

impl Lab {
    /// Returns the lab that `hack/test` or `hack/bench` has chosen.
    pub fn chosen() -> Self {
        Self { ssh_config: std::env::var("LAB_SSH_CONFIG").expect("use hack/test or hack/bench") }
    }

    /// Returns the lab with this number.
    pub fn numbered(number: u32) -> Self {
        Self {
            ssh_config: format!("{}/lab{number}/ssh_config", std::env::var("CACHE").expect("use hack/test")),
        }
    }

    /// Returns the start of an `ssh` command, in which the lab has the name `lab`.
    pub fn ssh(&self) -> String {
        format!("ssh -F {}", quote(&self.ssh_config))
    }

    /// Returns the command that runs `script` in the lab.
    pub fn command(&self, script: &str) -> String {
        format!("{} lab {}", self.ssh(), quote(&format!("exec bash -euo pipefail -c {}", quote(script))))
    }

    /// Runs `script` in the lab, asserts that it succeeded, and returns its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        sh(&self.command(script))
    }
}
