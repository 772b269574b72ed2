//! The paths of an installation on this host.

use std::path::{Path, PathBuf};

use smolder_config::installation::DEFAULT_PREFIX;
use smolder_config::{Config, Paths};

pub const SHIM: &str = "containerd-shim-smolder-v2";
pub const SNAPSHOTTER: &str = "smolder-snapshotter";
pub const GUEST_AGENT: &str = "smolder-agent";
pub const PROGRAMS: [&str; 4] = ["smolder", SNAPSHOTTER, SHIM, GUEST_AGENT];

pub struct Installation {
    pub config: Config,
    /// The directory whose `bin` and `lib/smolder` hold Smolder's files.
    pub prefix: PathBuf,
    /// Whether containerd reaches the differ through its proxy, which needs systemd.
    pub has_diff_proxy: bool,
}

impl Installation {
    /// Describes the installation that this host has, or would have by default.
    pub fn current(config: Config) -> Self {
        Self {
            config,
            prefix: smolder_config::installation::prefix(),
            has_diff_proxy: crate::units::has_diff_proxy(),
        }
    }

    pub fn program(&self, name: &str) -> PathBuf {
        self.prefix.join("bin").join(name)
    }

    /// Returns the directory that holds Firecracker and the guest's files.
    pub fn home(&self) -> PathBuf {
        self.prefix.join(Paths::HOME)
    }

    /// Returns the shim's path, if that is not in the usual directory and so may not be on containerd's PATH.
    pub fn unusual_shim(&self) -> Option<PathBuf> {
        (self.prefix != Path::new(DEFAULT_PREFIX)).then(|| self.program(SHIM))
    }

    /// Returns the socket on which containerd reaches the differ.
    pub fn differ_socket(&self) -> PathBuf {
        if self.has_diff_proxy { self.config.diff_proxy_socket() } else { self.config.socket() }
    }
}
