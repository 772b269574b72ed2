//! The configuration file. Every key is optional, and an unknown one is an error.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use serde::Deserialize;

use crate::settings::Settings;
use crate::units::{GIB, Size, Span};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Layers, disks, templates and VM snapshots.
    pub root: PathBuf,
    /// Sockets.
    pub state: PathBuf,
    /// Where drives are kept, if not under `root`.
    pub drives: Option<PathBuf>,
    /// Whether to refuse an image whose files have changed.
    pub verify: bool,
    /// Otherwise each sandbox boots a guest of its own.
    pub share_templates: bool,
    pub containerd_address: PathBuf,
    /// A sandbox's UID and GID are this plus its shim's PID.
    pub first_uid: u32,
    pub paths: Paths,
    pub defaults: Settings,
    pub profiles: BTreeMap<String, Settings>,
    pub limits: Limits,
    pub timeouts: Timeouts,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Paths {
    pub firecracker: PathBuf,
    pub jailer: PathBuf,
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub cpus: u8,
    pub memory: Size,
    pub host_upper_size: Size,
    pub disk_upper_size: Size,
    pub layer_size: Size,
    pub image_entries: u32,
    pub templates: u16,
    /// The disk space of all checkpoints together.
    pub checkpoints: Option<Size>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Timeouts {
    /// For a template's guest to boot.
    pub boot: Span,
    /// For the guest agent to answer.
    pub guest: Span,
    /// For Firecracker to write a snapshot, or a guest to send its upper.
    pub snapshot: Span,
}

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot read {0}: {1}")]
    Read(PathBuf, io::Error),
    #[error("{0}: {1}")]
    Invalid(PathBuf, String),
}

impl Default for Config {
    fn default() -> Self {
        Self {
            root: "/var/lib/smolder".into(),
            state: "/run/smolder".into(),
            drives: None,
            verify: false,
            share_templates: true,
            containerd_address: "/run/containerd/containerd.sock".into(),
            first_uid: 0x7000_0000,
            paths: Paths::default(),
            defaults: Settings::default(),
            profiles: BTreeMap::new(),
            limits: Limits::default(),
            timeouts: Timeouts::default(),
        }
    }
}

impl Paths {
    /// Where `smolder install` puts them.
    pub const HOME: &str = "/usr/local/lib/smolder";
}

impl Default for Paths {
    fn default() -> Self {
        let home = Path::new(Self::HOME);
        Self {
            firecracker: home.join("firecracker"),
            jailer: home.join("jailer"),
            kernel: home.join("vmlinux"),
            initramfs: home.join("initramfs"),
        }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            cpus: Self::MAX_CPUS,
            memory: Size(32 * GIB),
            host_upper_size: Size(8 * GIB),
            disk_upper_size: Size(64 * GIB),
            layer_size: Size(32 * GIB),
            image_entries: 2_000_000,
            templates: 16,
            checkpoints: None,
        }
    }
}

impl Limits {
    /// Firecracker's own limit.
    const MAX_CPUS: u8 = 32;
}

impl Default for Timeouts {
    fn default() -> Self {
        let seconds = |n| Span(Duration::from_secs(n));
        Self { boot: seconds(60), guest: seconds(20), snapshot: seconds(600) }
    }
}

impl Config {
    pub const PATH: &str = "/etc/smolder/config.toml";

    /// Reads the file that `SMOLDER_CONFIG` names, or else the usual one if it is there.
    pub fn load() -> Result<Self, ConfigError> {
        match std::env::var_os("SMOLDER_CONFIG") {
            Some(path) => Self::read(path.as_ref()),
            None => Self::read_optional(Self::PATH.as_ref()),
        }
    }

    fn read_optional(path: &Path) -> Result<Self, ConfigError> {
        match Self::read(path) {
            Err(ConfigError::Read(_, error)) if error.kind() == io::ErrorKind::NotFound => {
                Ok(Self::default())
            }
            read => read,
        }
    }

    pub fn read(path: &Path) -> Result<Self, ConfigError> {
        let text = fs::read_to_string(path).map_err(|error| ConfigError::Read(path.into(), error))?;
        Self::parse(&text).map_err(|cause| ConfigError::Invalid(path.into(), cause))
    }

    pub fn socket(&self) -> PathBuf {
        self.state.join("snapshotter.sock")
    }

    /// Holds a folder for each namespace, and that an `ID.sock` for each sandbox's control API.
    pub fn control_sockets(&self) -> PathBuf {
        self.state.join("sandboxes")
    }

    /// Holds a folder for each namespace.
    pub fn checkpoints(&self) -> PathBuf {
        self.root.join("checkpoints")
    }

    /// And so do these two.
    pub fn volumes(&self) -> PathBuf {
        self.root.join("volumes")
    }

    pub fn drives(&self) -> PathBuf {
        self.drives.clone().unwrap_or_else(|| self.root.join("drives"))
    }

    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        // One line, since the message travels through containerd to a client's terminal.
        let config: Self = toml::from_str(text).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            format!("line {}: {}", before.matches('\n').count() + 1, error.message())
        })?;
        config.check()?;
        Ok(config)
    }

    fn check(&self) -> Result<(), String> {
        let require = |holds: bool, rule: &str| if holds { Ok(()) } else { Err(rule.to_owned()) };
        let Paths { firecracker, jailer, kernel, initramfs } = &self.paths;
        for path in [
            &self.root,
            &self.state,
            &self.drives(),
            &self.containerd_address,
            firecracker,
            jailer,
            kernel,
            initramfs,
        ] {
            require(path.is_absolute(), &format!("{path:?} must be an absolute path"))?;
        }
        require(
            !self.root.to_string_lossy().contains([',', ':', '\\']),
            "root goes into mount options, so it cannot hold a comma, a colon or a backslash",
        )?;
        require(
            (65536..=0x7fbf_ffff).contains(&self.first_uid),
            "first_uid must be from 65536 to 2143289343",
        )?;
        require((1..=Limits::MAX_CPUS).contains(&self.limits.cpus), "limits.cpus must be from 1 to 32")?;
        require(self.limits.memory <= Size(512 * GIB), "limits.memory must be at most 512 GiB")?;
        require(
            self.limits.disk_upper_size <= Size(1024 * GIB),
            "limits.disk_upper_size must be at most 1 TiB",
        )?;
        require(self.limits.templates > 0, "limits.templates must be at least 1")?;
        let Timeouts { boot, guest, snapshot } = self.timeouts;
        let sane = Duration::from_millis(1)..=Duration::from_secs(86_400);
        require(
            [boot, guest, snapshot].iter().all(|t| sane.contains(&t.0)),
            "timeouts must be from 1ms to 24h",
        )?;

        let check = |settings| {
            self.vm_size(settings, None, None)
                .and_then(|vm_size| self.swap(settings, &vm_size))
                .and(self.schedule(settings))
        };
        check(&self.defaults).map_err(|error| format!("[defaults]: {error}"))?;
        for (name, profile) in &self.profiles {
            check(profile).map_err(|error| format!("[profiles.{name}]: {error}"))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "root = \"/srv/smolder\"\n[defaults]\nmemory = \"1GiB\"\nupper.size = \"25%\"\n";

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        let saved = format!("\u{feff}{}", CLEAN.replace('\n', "\r\n").replace("1GiB", "1024m"));
        assert_eq!(Config::parse(&saved).unwrap(), Config::parse(CLEAN).unwrap());
        assert_eq!(Config::parse(CLEAN).unwrap().root, Path::new("/srv/smolder"));
    }

    #[test]
    fn a_mistake_is_named_with_its_place() {
        for (text, message) in [
            (
                "\n[limits]\nmemroy = \"1g\"",
                "line 3: unknown field `memroy`, expected one of `cpus`, `memory`",
            ),
            ("[defaults]\nmemory = \"lots\"", "line 2: \"lots\" is not a size"),
            ("[timeouts]\nboot = 30", "line 2: \"30\" is not a duration"),
            ("[defaults]\nmemory = 512", "[defaults]: smolder.memory is 512 bytes"),
            ("[profiles.big]\nmemory = \"1t\"", "[profiles.big]: smolder.memory is 1 TiB"),
            ("root = \"/a,upperdir=/etc\"", "root goes into mount options"),
            ("state = \"run\"", "\"run\" must be an absolute path"),
            ("first_uid = 0", "first_uid must be"),
        ] {
            let error = Config::parse(text).unwrap_err();
            assert!(error.starts_with(message), "{error}");
        }
    }

    #[test]
    fn the_manual_shows_the_real_defaults() {
        let manual = include_str!("../../../docs/configuration.md");
        let example = manual.split("```toml").nth(1).unwrap().split("```").next().unwrap();
        assert_eq!(Config::parse(example).unwrap(), Config::default());
    }
}
