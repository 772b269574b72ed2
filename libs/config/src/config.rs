//! The configuration file, and the settings of one sandbox.
//!
//! The two types share this file because each needs the other: the configuration holds settings as its
//! defaults and its profiles, and a sandbox's settings are read and checked against the configuration.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::Deserialize;

use crate::cpu_template::CpuTemplate;
use crate::error::{ConfigError, SettingError};
use crate::network::{NetworkConfig, NetworkRules};
use crate::options::{Options, Schedule, UpperKind};
use crate::remote::{RemoteConfig, ResumeConfig};
use crate::sections::{Limits, Paths, Timeouts};
use crate::serve::ServeConfig;
use crate::sizing::{PodResources, SizingPolicy};
use crate::storage::Storage;
use crate::units::{MIB, Portion, Size};
use crate::vm_size::{Upper, VmSize};

/// The values that `first_uid` may have. The highest leaves room below 2^31 for every possible PID.
const FIRST_UIDS: RangeInclusive<u32> = 65536..=0x7fbf_ffff;

/// The configuration file. Every key is optional, and an unknown key is an error.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The directory that holds layers, disks, templates and VM snapshots.
    pub root: PathBuf,
    /// The directory that holds sockets.
    pub state: PathBuf,
    /// The directory that holds drives, if they are not to be under `root`.
    pub drives: Option<PathBuf>,
    /// The disk space under `root` that is set aside for merges, wakes and the saves at a task's end.
    pub reserve: Size,
    /// Whether to move `root` into a file with an XFS filesystem, if its own filesystem has no reflinks.
    pub backing_file: bool,
    /// Whether to refuse an image whose files have changed since they were made.
    pub verify: bool,
    /// How new layers are stored.
    pub compression: Compression,
    /// Whether sandboxes of one size start from one template. If not, each boots a guest of its own.
    pub share_templates: bool,
    /// The CPU template of new guests, if they have one.
    pub cpu_template: Option<CpuTemplate>,
    /// The path of containerd's socket.
    pub containerd_address: PathBuf,
    /// The start of the UIDs and GIDs of sandboxes. A sandbox's are this number plus its shim's PID.
    pub first_uid: u32,
    /// Where Firecracker and the guest's kernel are.
    pub paths: Paths,
    /// The settings of a sandbox for which nothing else gives them.
    pub defaults: Settings,
    /// The sets of settings that `smolder.profile` can name.
    pub profiles: BTreeMap<String, Settings>,
    /// What every sandbox may reach.
    pub network: NetworkConfig,
    /// The upper bounds for all sandboxes.
    pub limits: Limits,
    /// How long the shim waits for a guest or for Firecracker.
    pub timeouts: Timeouts,
    /// The settings of the HTTP API.
    pub serve: ServeConfig,
    /// The bucket for checkpoints, if there is one.
    pub remote: Option<RemoteConfig>,
    /// The settings for pods that have `smolder.resume`.
    pub resume: ResumeConfig,
}

/// The compression of the files in stored layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum Compression {
    /// The files are stored as they are.
    None,
    /// The files are compressed with LZ4.
    Lz4,
}

impl TryFrom<String> for Compression {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.trim().to_lowercase().as_str() {
            "none" => Ok(Self::None),
            "lz4" => Ok(Self::Lz4),
            _ => Err(format!("{text:?} is not \"none\" or \"lz4\"")),
        }
    }
}

/// What a sandbox's annotations ask for, or what a profile or the defaults give.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Options")]
pub struct Settings {
    options: Options,
    /// The checkpoint to start from. Only an annotation can give this.
    pub from: Option<String>,
    /// The name under which a pod's state is kept for the next pod. Only an annotation can give this.
    pub resume: Option<String>,
    /// The names of the containers that start afresh although the pod's state has them. Only an annotation can give these.
    pub resume_except: Vec<String>,
    /// The volumes, drives and staged directories. Only annotations can give these.
    pub storage: Storage,
    /// The network rules in the annotations.
    pub network: NetworkRules,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            root: "/var/lib/smolder".into(),
            state: "/run/smolder".into(),
            drives: None,
            reserve: Size(256 * MIB),
            backing_file: true,
            verify: false,
            compression: Compression::None,
            share_templates: true,
            cpu_template: None,
            containerd_address: crate::installation::containerd_address(),
            first_uid: 0x7000_0000,
            paths: Paths::default(),
            defaults: Settings::default(),
            profiles: BTreeMap::new(),
            network: NetworkConfig::default(),
            limits: Limits::default(),
            timeouts: Timeouts::default(),
            serve: ServeConfig::default(),
            remote: None,
            resume: ResumeConfig::default(),
        }
    }
}

impl Config {
    /// The usual path of the configuration file.
    pub const PATH: &str = "/etc/smolder/config.toml";

    /// Reads the file that `SMOLDER_CONFIG` names, or else [`Self::PATH`]. Only the latter may be missing,
    /// and every key then has its default.
    pub fn load() -> Result<Self, ConfigError> {
        if let Some(path) = std::env::var_os("SMOLDER_CONFIG") {
            return Self::read(path.as_ref());
        }
        match Self::read(Self::PATH.as_ref()) {
            Err(ConfigError::Read(_, error)) if error.kind() == io::ErrorKind::NotFound => {
                Ok(Self::default())
            }
            result => result,
        }
    }

    /// Reads and checks the file at `path`.
    pub fn read(path: &Path) -> Result<Self, ConfigError> {
        let text = fs::read_to_string(path).map_err(|error| ConfigError::Read(path.into(), error))?;
        Self::parse(&text).map_err(|cause| ConfigError::Invalid(path.into(), cause))
    }

    /// Returns the path of the snapshotter's socket.
    pub fn socket(&self) -> PathBuf {
        self.state.join("snapshotter.sock")
    }

    /// Returns the path of the socket of the proxy that stands between containerd and the snapshotter's differ.
    pub fn diff_proxy_socket(&self) -> PathBuf {
        self.state.join("diff.sock")
    }

    /// Returns the directory in which each sandbox serves its control API, at `NAMESPACE/ID.sock`.
    pub fn control_sockets(&self) -> PathBuf {
        self.state.join("sandboxes")
    }

    /// Returns the directory that holds checkpoints, in one directory for each namespace.
    pub fn checkpoints(&self) -> PathBuf {
        self.root.join("checkpoints")
    }

    /// Returns the directory that holds volumes, in one directory for each namespace.
    pub fn volumes(&self) -> PathBuf {
        self.root.join("volumes")
    }

    /// Returns the directory that holds drives, in one directory for each namespace.
    pub fn drives(&self) -> PathBuf {
        self.drives.clone().unwrap_or_else(|| self.root.join("drives"))
    }

    /// Returns the directory that holds the hashes of the HTTP API's keys.
    pub fn keys(&self) -> PathBuf {
        self.root.join("keys")
    }

    /// Returns the directory in which CNI records the addresses of the HTTP API's sandboxes.
    pub fn addresses(&self) -> PathBuf {
        self.state.join("addresses")
    }

    /// Returns the directory of the files that sandboxes lock in order to restore their guests in turn.
    pub fn restore_slots(&self) -> PathBuf {
        self.state.join("restores")
    }

    /// Returns the path of the file whose modification time says when the bucket last failed to answer a new clone.
    pub fn bucket_outage_marker(&self) -> PathBuf {
        self.state.join("bucket-outage")
    }

    /// Sizes the guest of a container that has these resource limits, in whole CPUs and in bytes.
    pub fn vm_size(
        &self,
        settings: &Settings,
        cpu_limit: Option<u64>,
        memory_limit: Option<u64>,
    ) -> Result<VmSize, SettingError> {
        self.sizing().for_container(&settings.options, cpu_limit, memory_limit)
    }

    /// Sizes the guest of a pod.
    pub fn pod_vm_size(&self, settings: &Settings, pod: PodResources) -> Result<VmSize, SettingError> {
        self.sizing().for_pod(&settings.options, pod)
    }

    /// Returns the upper of `vm_size` at another size. The number of inodes follows the size, except in a
    /// tmpfs for which a number was chosen.
    pub fn resize_upper(&self, vm_size: &VmSize, size: Portion) -> Result<Upper, SettingError> {
        let memory = vm_size.memory();
        vm_size.upper.resized(size.of(memory), memory, self.limits.disk_upper_size)
    }

    /// Returns when a sandbox with these settings goes into standby, and when it ends.
    pub fn schedule(&self, settings: &Settings) -> Result<Schedule, SettingError> {
        settings.options.or(&self.defaults.options).schedule()
    }

    /// Returns the bytes per second to which each network interface of a sandbox is limited, if it has a limit.
    pub fn network_rate(&self, settings: &Settings) -> Result<Option<u64>, SettingError> {
        settings.options.or(&self.defaults.options).network_rate()
    }

    /// Returns the bytes of swap that a guest of this size gets, which is 0 for no swap.
    pub fn swap(&self, settings: &Settings, vm_size: &VmSize) -> Result<u64, SettingError> {
        settings.options.or(&self.defaults.options).swap_bytes(vm_size.memory())
    }

    /// Parses and checks the text of a configuration file. An error is a single line, because it travels
    /// through containerd to a client's terminal.
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let config: Self = toml::from_str(text).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            format!("line {}: {}", before.matches('\n').count() + 1, error.message())
        })?;
        config.check()?;
        Ok(config)
    }

    fn sizing(&self) -> SizingPolicy<'_> {
        SizingPolicy { defaults: &self.defaults.options, limits: &self.limits }
    }

    /// Returns the options of a profile. The profile `agent` exists without being configured, and any keys
    /// that the file gives for it override its built-in ones.
    fn profile(&self, name: &str) -> Option<Options> {
        let configured = self.profiles.get(name).map(|profile| profile.options.clone());
        match name {
            "agent" => Some(configured.unwrap_or_default().or(&Options::agent_profile())),
            _ => configured,
        }
    }

    fn check(&self) -> Result<(), String> {
        self.check_paths()?;
        if !FIRST_UIDS.contains(&self.first_uid) {
            return Err(format!("first_uid must be from {} to {}", FIRST_UIDS.start(), FIRST_UIDS.end()));
        }
        self.limits.check()?;
        self.timeouts.check()?;
        self.check_settings(&self.defaults).map_err(|error| format!("[defaults]: {error}"))?;
        if !self.defaults.profile_network().is_empty() {
            return Err("[defaults]: the network rules for every sandbox belong in [network]".into());
        }
        for (name, profile) in &self.profiles {
            self.check_settings(profile).map_err(|error| format!("[profiles.{name}]: {error}"))?;
        }
        Ok(())
    }

    fn check_paths(&self) -> Result<(), String> {
        let Paths { firecracker, jailer, kernel, initramfs, modules } = &self.paths;
        let own_paths = [&self.root, &self.state, &self.drives(), &self.containerd_address];
        for path in own_paths.into_iter().chain([firecracker, jailer, kernel, initramfs, modules]) {
            if !path.is_absolute() {
                return Err(format!("{path:?} must be an absolute path"));
            }
        }
        if self.root.to_string_lossy().contains([',', ':', '\\']) {
            return Err(
                "root goes into mount options, so it cannot hold a comma, a colon or a backslash".into()
            );
        }
        Ok(())
    }

    /// Fails unless a container with no resource limits could start with these settings.
    fn check_settings(&self, settings: &Settings) -> Result<(), SettingError> {
        let vm_size = self.vm_size(settings, None, None)?;
        self.swap(settings, &vm_size)?;
        self.schedule(settings)?;
        self.network_rate(settings)?;
        Ok(())
    }
}

impl From<Options> for Settings {
    fn from(options: Options) -> Self {
        Self { options, ..Self::default() }
    }
}

impl Settings {
    /// Reads the `smolder.*` annotations and the profile that they name. Other annotations are ignored, and
    /// the letter case of a key does not count.
    pub fn from_annotations<'a>(
        config: &Config,
        annotations: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<Self, SettingError> {
        let mut settings = Self::default();
        let mut profile = Options::default();
        let mut seen_keys = Vec::new();
        for (key, text) in annotations {
            let normal_key = key.trim().to_lowercase();
            let Some(name) = normal_key.strip_prefix("smolder.") else { continue };
            let malformed = |cause| SettingError::Malformed(key.into(), cause);
            if name == "profile" {
                let unknown = || malformed(format!("the configuration has no profile {text:?}"));
                profile = config.profile(text.trim()).ok_or_else(unknown)?;
            } else if !settings.set(name, text).map_err(malformed)? {
                return Err(SettingError::Unknown(key.into()));
            }
            if seen_keys.contains(&normal_key) {
                return Err(SettingError::Malformed(
                    normal_key,
                    "given twice, in different letter case".into(),
                ));
            }
            seen_keys.push(normal_key);
        }
        if let Options { memory: Some(memory), memory_max: Some(max), .. } = settings.options
            && max < memory
        {
            return Err(SettingError::Malformed(
                "smolder.memory.max".into(),
                format!("{max} is less than smolder.memory"),
            ));
        }
        settings.options = settings.options.or(&profile);
        Ok(settings)
    }

    /// Chooses an upper on disk for a container that has block I/O limits, and fails if the settings ask for a tmpfs. Writes to a
    /// tmpfs reach the host through background saves, which must keep up with the container and so cannot be limited.
    pub fn keep_upper_on_disk_for_limits(&mut self) -> Result<(), SettingError> {
        if self.options.upper.kind.replace(UpperKind::Disk) == Some(UpperKind::Tmpfs) {
            let cause = "a container with block I/O limits must have its upper on disk";
            return Err(SettingError::Malformed("smolder.upper".into(), cause.into()));
        }
        Ok(())
    }

    /// Returns the network rules of the profile.
    pub fn profile_network(&self) -> NetworkRules {
        self.options.network_rules()
    }

    /// Checks a guest that has its size already, as a checkpoint's has, against the operator's limits.
    /// These settings can only narrow those limits.
    pub fn check_vm_size(&self, config: &Config, vm_size: &VmSize) -> Result<(), SettingError> {
        config.sizing().check(&self.options, vm_size)
    }

    /// Applies the annotation `smolder.NAME`. Returns false if there is no such annotation.
    fn set(&mut self, name: &str, text: &str) -> Result<bool, String> {
        match name {
            "from" => self.from = Some(text.trim().into()),
            "resume" => self.resume = Some(text.trim().into()),
            "resume.except" => {
                self.resume_except = text.split(',').map(|name| name.trim().to_lowercase()).collect()
            }
            "network.allow" => self.network.set_allow(text)?,
            "network.deny" => self.network.deny = text.parse()?,
            _ => return Ok(self.options.set(name, text)? || self.storage.set(name, text)?),
        }
        Ok(true)
    }
}
