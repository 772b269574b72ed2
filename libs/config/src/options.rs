//! One sandbox's settings. An annotation wins over its profile, that over the container's
//! limits, and those over the configured defaults.

use std::str::FromStr;
use std::time::Duration;

use serde::Deserialize;

use crate::file::Config;
use crate::storage::Storage;
use crate::units::{GIB, MIB, Percent, Portion, Size, Span, Term};

pub(crate) const LEAST_MEMORY: Size = Size(128 * MIB);
const LEAST_UPPER: Size = Size(MIB);
const LEAST_DISK: Size = Size(16 * MIB);
const DEFAULT_DISK: Size = Size(16 * GIB);
const LEAST_INODES: u64 = 64;
const SHORTEST_TERM: Span = Span(Duration::from_millis(100));
const MAX_TERM: Span = Span(Duration::from_secs(10 * 31_557_600));

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub(crate) cpus: Option<u64>,
    pub(crate) memory: Option<Size>,
    upper: UpperSettings,
    standby: StandbySettings,
    ttl: Option<Term>,
    swap: Option<Portion>,
    /// The checkpoint to start from. Only annotations give these two.
    #[serde(skip)]
    pub from: Option<String>,
    #[serde(skip)]
    pub storage: Storage,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct StandbySettings {
    after: Option<Term>,
    cpu: Option<Percent>,
}

/// When a sandbox goes to sleep, and when it ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Schedule {
    pub standby_after: Option<Duration>,
    /// The share of one CPU, in percent, up to which it counts as idle.
    pub idle_cpu: u8,
    pub ttl: Option<Duration>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct UpperSettings {
    kind: Option<Medium>,
    size: Option<Portion>,
    inodes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
enum Medium {
    Tmpfs,
    Disk,
}

impl TryFrom<String> for Medium {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.trim().to_lowercase().as_str() {
            "tmpfs" => Ok(Self::Tmpfs),
            "disk" => Ok(Self::Disk),
            _ => Err(format!("{text:?} is not \"tmpfs\" or \"disk\"")),
        }
    }
}

/// The guest that a container gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VmSize {
    pub cpus: u8,
    pub memory_mib: u32,
    pub upper: Upper,
}

/// The limits of an upper.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Upper {
    pub size: Size,
    pub inodes: u64,
    pub is_on_disk: bool,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SettingError {
    #[error(
        "unknown annotation {0:?}; the known ones are smolder.cpus, smolder.memory, smolder.upper, \
         smolder.upper.size, smolder.upper.inodes, smolder.standby.after, smolder.standby.cpu, \
         smolder.ttl, smolder.from, smolder.swap, smolder.staged, smolder.volume.NAME, smolder.drive.NAME \
         and smolder.profile"
    )]
    Unknown(String),

    #[error("{0}: {1}")]
    Malformed(String, String),
    #[error("{name} is {value}, and must be from {least} to {most}")]
    OutOfRange { name: &'static str, value: String, least: String, most: String },
}

pub(crate) fn within<T: PartialOrd + ToString>(
    name: &'static str,
    value: T,
    least: T,
    most: T,
) -> Result<T, SettingError> {
    if least <= value && value <= most {
        return Ok(value);
    }
    let [value, least, most] = [value, least, most].map(|bound| bound.to_string());
    Err(SettingError::OutOfRange { name, value, least, most })
}

fn parse<T: FromStr<Err = String>>(key: &str, text: &str) -> Result<Option<T>, SettingError> {
    text.parse().map(Some).map_err(|cause| SettingError::Malformed(key.into(), cause))
}

fn count(key: &str, text: &str) -> Result<Option<u64>, SettingError> {
    let malformed = |_| SettingError::Malformed(key.into(), format!("{text:?} is not a whole number"));
    text.trim().parse().map(Some).map_err(malformed)
}

impl Settings {
    /// Reads the `smolder.*` annotations and the profile that they name.
    pub fn from_annotations<'a>(
        config: &Config,
        annotations: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<Self, SettingError> {
        let mut own = Self::default();
        let mut profile = Self::default();
        let mut seen = Vec::new();
        for (key, text) in annotations {
            let lower = key.trim().to_lowercase();
            let Some(name) = lower.strip_prefix("smolder.") else { continue };
            let malformed = |cause| SettingError::Malformed(key.into(), cause);
            match name {
                "cpus" => own.cpus = count(key, text)?,
                "memory" => own.memory = parse(key, text)?,
                "upper.size" => own.upper.size = parse(key, text)?,
                "upper.inodes" => own.upper.inodes = count(key, text)?,
                "standby.after" => own.standby.after = parse(key, text)?,
                "standby.cpu" => own.standby.cpu = parse(key, text)?,
                "ttl" => own.ttl = parse(key, text)?,
                "from" => own.from = Some(text.trim().into()),
                "swap" => own.swap = parse(key, text)?,
                "upper" => own.upper.kind = Some(text.to_owned().try_into().map_err(malformed)?),
                "profile" => {
                    profile = config.profile(text.trim()).ok_or_else(|| {
                        SettingError::Malformed(
                            key.into(),
                            format!("the configuration has no profile {text:?}"),
                        )
                    })?;
                }
                _ if own.storage.take(name, text).map_err(malformed)? => {}
                _ => return Err(SettingError::Unknown(key.into())),
            }
            if seen.contains(&lower) {
                return Err(SettingError::Malformed(lower, "given twice, in different letter case".into()));
            }
            seen.push(lower);
        }
        Ok(own.or(&profile))
    }

    fn or(&self, other: &Self) -> Self {
        Self {
            cpus: self.cpus.or(other.cpus),
            memory: self.memory.or(other.memory),
            upper: UpperSettings {
                kind: self.upper.kind.or(other.upper.kind),
                size: self.upper.size.or(other.upper.size),
                inodes: self.upper.inodes.or(other.upper.inodes),
            },
            standby: StandbySettings {
                after: self.standby.after.or(other.standby.after),
                cpu: self.standby.cpu.or(other.standby.cpu),
            },
            ttl: self.ttl.or(other.ttl),
            swap: self.swap.or(other.swap),
            storage: self.storage.clone(),
            from: self.from.clone(),
        }
    }

    /// Checks a guest that already has its size, as a checkpoint's does. Annotations can only narrow the limits.
    pub fn allow(&self, config: &Config, vm_size: &VmSize) -> Result<(), SettingError> {
        let (memory, limits) = (Size(u64::from(vm_size.memory_mib) * MIB), &config.limits);
        let most =
            self.memory.map_or(limits.memory, |asked| Size(asked.min(limits.memory).0.next_multiple_of(MIB)));
        let cpus = self.cpus.unwrap_or(u64::MAX).min(limits.cpus.into());
        within("its number of vCPUs", vm_size.cpus.into(), 1, cpus)?;
        within("its memory", memory, LEAST_MEMORY, most)?;
        let room = if vm_size.upper.is_on_disk { limits.disk_upper_size } else { memory };
        let most = self.upper.size.map_or(room, |asked| asked.of(memory).min(room));
        within("its upper", vm_size.upper.size, LEAST_UPPER, most)?;
        let most = self.upper.inodes.unwrap_or(u64::MAX).min(room.0 / 1024);
        within("its upper's inodes", vm_size.upper.inodes, LEAST_INODES, most).map(drop)
    }
}

impl Upper {
    /// Checks a tmpfs upper's limits. An inode costs about 1 KiB that `size` does not count, so
    /// the default is one per 4 KiB, which is as many as can hold data.
    pub fn new(size: Size, inodes: Option<u64>, most: Size) -> Result<Self, SettingError> {
        let size = within("smolder.upper.size", size, LEAST_UPPER, most)?;
        let inodes = inodes.unwrap_or(size.0 / 4096);
        let inodes = within("smolder.upper.inodes", inodes, LEAST_INODES, most.0 / 1024)?;
        Ok(Self { size, inodes, is_on_disk: false })
    }

    /// In ext4 an inode takes room whether or not it is used, so there are fewer.
    fn on_disk(size: Size, inodes: Option<u64>, most: Size) -> Result<Self, SettingError> {
        let size = Size(within("smolder.upper.size", size, LEAST_DISK, most)?.0 / MIB * MIB);
        let inodes =
            within("smolder.upper.inodes", inodes.unwrap_or(size.0 / 16384), LEAST_INODES, size.0 / 4096)?;
        Ok(Self { size, inodes, is_on_disk: true })
    }
}

impl VmSize {
    /// What the guest's kernel and agent keep for themselves: a fixed part, and page structures.
    fn overhead(memory: u64) -> u64 {
        96 * MIB + memory / 32
    }

    /// The highest memory limit that a container in this guest can reach.
    pub fn container_memory(&self) -> Size {
        let memory = u64::from(self.memory_mib) * MIB;
        Size((memory - Self::overhead(memory)) / MIB * MIB)
    }

    /// What its tmpfs mounts may hold together. In the smallest guests that is what they have by default.
    pub fn scratch_capacity(&self) -> Size {
        self.container_memory().max(Size(u64::from(self.memory_mib) * MIB / 2 + 64 * MIB))
    }

    /// A guest with a quarter to spare at these peaks, and in whose default upper the first would fit.
    pub fn memory_for_peaks(scratch: u64, processes: u64) -> Size {
        let spare = |bytes: u64| bytes.saturating_add(bytes / 4);
        Self::memory_for(spare(scratch.saturating_add(processes)).max(spare(scratch).saturating_mul(2)))
    }

    /// The guest for a memory limit, in coarse steps because each size needs a template.
    pub(crate) fn memory_for(limit: u64) -> Size {
        let limit = limit.min(u64::MAX / 64).next_multiple_of(MIB);
        let needed = (limit + Self::overhead(0)) * 32 / 31 + 1;
        Size(needed.next_multiple_of(if needed <= GIB { 128 * MIB } else { 512 * MIB }).max(256 * MIB))
    }
}

impl Config {
    /// `agent` is there without being configured, and the file's keys for it win over its own.
    fn profile(&self, name: &str) -> Option<Settings> {
        let configured = self.profiles.get(name).cloned();
        if name != "agent" {
            return configured;
        }
        let standby = StandbySettings { after: Some(Term::After(Span(Duration::from_secs(15)))), cpu: None };
        Some(configured.unwrap_or_default().or(&Settings { standby, ..Settings::default() }))
    }

    pub fn schedule(&self, settings: &Settings) -> Result<Schedule, SettingError> {
        let chosen = settings.or(&self.defaults);
        let bounded = |name, term| match term {
            Some(Term::After(span)) => within(name, span, SHORTEST_TERM, MAX_TERM).map(|span| Some(span.0)),
            Some(Term::Never) | None => Ok(None),
        };
        Ok(Schedule {
            standby_after: bounded("smolder.standby.after", chosen.standby.after)?,
            idle_cpu: chosen.standby.cpu.map_or(5, |share| share.0),
            ttl: bounded("smolder.ttl", chosen.ttl)?,
        })
    }

    /// In bytes, and 0 for none.
    pub fn swap(&self, settings: &Settings, vm_size: &VmSize) -> Result<u64, SettingError> {
        let memory = Size(u64::from(vm_size.memory_mib) * MIB);
        match settings.swap.or(self.defaults.swap).map(|swap| swap.of(memory)) {
            None | Some(Size(0)) => Ok(0),
            Some(swap) => {
                within("smolder.swap", swap, Size(MIB), Size(2 * memory.0)).map(|swap| swap.0 / MIB * MIB)
            }
        }
    }

    /// The upper of `shape` at another size. Its inodes follow that, unless they were chosen.
    pub fn resize(&self, vm_size: &VmSize, size: Portion) -> Result<Upper, SettingError> {
        let (memory, upper) = (Size(u64::from(vm_size.memory_mib) * MIB), vm_size.upper);
        let size = size.of(memory);
        if upper.is_on_disk {
            // They grow with it.
            let inodes = u128::from(upper.inodes) * u128::from(size.0) / u128::from(upper.size.0);
            let inodes = u64::try_from(inodes).unwrap_or(u64::MAX).min(size.0 / 4096);
            return Upper::on_disk(size, Some(inodes), self.limits.disk_upper_size);
        }
        Upper::new(size, Some(upper.inodes).filter(|&inodes| inodes != upper.size.0 / 4096), memory)
    }

    pub(crate) fn default_memory(&self) -> Size {
        self.defaults.memory.unwrap_or(Size(2 * GIB).min(self.limits.memory))
    }

    /// Sizes the guest of a container that has these limits, in whole CPUs and bytes.
    pub fn vm_size(
        &self,
        settings: &Settings,
        cpu_limit: Option<u64>,
        memory_limit: Option<u64>,
    ) -> Result<VmSize, SettingError> {
        let from_limits =
            Settings { cpus: cpu_limit, memory: memory_limit.map(VmSize::memory_for), ..Settings::default() };
        let chosen = settings.or(&from_limits).or(&self.defaults);

        let name = match (settings.cpus, cpu_limit) {
            (None, Some(_)) => "the number of vCPUs for this CPU limit",
            _ => "smolder.cpus",
        };
        let cpus = within(name, chosen.cpus.unwrap_or(1), 1, self.limits.cpus.into())?;
        let name = match (settings.memory, memory_limit) {
            (None, Some(_)) => "the guest for this memory limit",
            _ => "smolder.memory",
        };
        let memory = chosen.memory.unwrap_or(self.default_memory());
        let memory = within(name, memory, LEAST_MEMORY, self.limits.memory)?;
        let size = chosen.upper.size.map(|size| size.of(memory));
        let upper = match (chosen.upper.kind, self.limits.disk_upper_size) {
            (Some(Medium::Disk), most) => {
                Upper::on_disk(size.unwrap_or(DEFAULT_DISK.min(most)), chosen.upper.inodes, most)?
            }
            _ => Upper::new(size.unwrap_or(Size(memory.0 / 2)), chosen.upper.inodes, memory)?,
        };
        Ok(VmSize {
            cpus: cpus.try_into().expect("within limits.cpus"),
            memory_mib: memory.0.div_ceil(MIB).try_into().expect("within limits.memory"),
            upper,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn vm_size(annotations: &[(&str, &str)], memory_limit: Option<u64>) -> Result<VmSize, SettingError> {
        let config =
            Config::parse("[defaults]\ncpus = 2\n[profiles.small]\nmemory = \"256m\"\ncpus = 3").unwrap();
        config.vm_size(&Settings::from_annotations(&config, annotations.iter().copied())?, None, memory_limit)
    }

    #[test]
    fn the_default_guest_has_half_its_memory_as_upper() {
        let upper = Upper { size: Size(GIB), inodes: 262_144, is_on_disk: false };
        assert_eq!(vm_size(&[("other.tool", "x")], None), Ok(VmSize { cpus: 2, memory_mib: 2048, upper }));
    }

    #[test]
    fn an_annotation_beats_its_profile_which_beats_the_limits() {
        let vm_size = vm_size(&[("smolder.profile", "small"), ("Smolder.CPUs", " 4")], Some(GIB)).unwrap();
        assert_eq!((vm_size.cpus, vm_size.memory_mib), (4, 256));
    }

    #[test]
    fn a_guest_always_has_room_for_the_limit_it_was_sized_for() {
        for limit in (1..30 * GIB).step_by(7_777_777) {
            let vm_size = vm_size(&[], Some(limit)).unwrap();
            assert!(vm_size.container_memory().0 >= limit, "{limit}: {vm_size:?}");
        }
        assert_eq!(vm_size(&[], Some(64 * MIB)).unwrap().memory_mib, 256);
        assert!(vm_size(&[], Some(u64::MAX)).is_err());
    }

    #[test]
    fn the_agent_profile_sleeps_after_15_s_unless_told_otherwise() {
        let after = |file: &str, annotations: &[(&str, &str)]| {
            let config = Config::parse(file).unwrap();
            let settings = Settings::from_annotations(&config, annotations.iter().copied()).unwrap();
            config.schedule(&settings).map(|schedule| schedule.standby_after.map(|after| after.as_secs()))
        };
        let agent = ("smolder.profile", "agent");
        assert_eq!(after("", &[]), Ok(None));
        assert_eq!(after("[profiles.agent]\ncpus = 2", &[agent]), Ok(Some(15)));
        assert_eq!(after("[profiles.agent]\nstandby.after = \"1M\"", &[agent]), Ok(Some(60)));
        assert_eq!(after("", &[agent, ("smolder.standby.after", " Never")]), Ok(None));
        let refusal = after("", &[("smolder.standby.after", "0s")]).unwrap_err().to_string();
        assert_eq!(refusal, "smolder.standby.after is 0s, and must be from 100ms to 10years");
    }

    #[test]
    fn no_annotation_lets_a_checkpoint_past_the_limits() {
        let (config, fits) = (Config::default(), vm_size(&[], None).unwrap());
        for (key, vm_size) in [
            ("smolder.cpus", VmSize { cpus: 33, ..fits }),
            ("smolder.memory", VmSize { memory_mib: 33 << 10, ..fits }),
            ("smolder.upper.inodes", VmSize { upper: Upper { inodes: 3 << 20, ..fits.upper }, ..fits }),
        ] {
            let settings = Settings::from_annotations(&config, [(key, "18446744073709551615")]).unwrap();
            assert_eq!(settings.allow(&config, &fits), Ok(()), "{key}");
            assert!(settings.allow(&config, &vm_size).is_err(), "{key}");
        }
    }

    #[test]
    fn a_bad_annotation_is_named() {
        for (key, value, message) in [
            ("smolder.memroy", "1g", "unknown annotation \"smolder.memroy\""),
            ("smolder.memory", "1m", "smolder.memory is 1 MiB, and must be from 128 MiB to 32 GiB"),
            ("smolder.cpus", "0", "smolder.cpus is 0, and must be from 1 to 32"),
            ("smolder.cpus", "1.5", "smolder.cpus: \"1.5\" is not a whole number"),
            ("smolder.upper.size", "3g", "smolder.upper.size is 3 GiB, and must be from 1 MiB to 2 GiB"),
            ("smolder.upper.size", "1m,mode=777", "smolder.upper.size: \"1m,mode=777\" is not a size"),
            ("smolder.upper.inodes", "0", "smolder.upper.inodes is 0"),
            ("smolder.upper", "tape", "smolder.upper: \"tape\" is not \"tmpfs\" or \"disk\""),
            ("smolder.volume.../x", "/a", "smolder.volume.../x: \"../x\" is not a name"),
            ("smolder.drive.a", "a", "smolder.drive.a: \"a\" is not an absolute path"),
            ("smolder.drive.a", "/a/../b", "smolder.drive.a: \"/a/../b\" is not an absolute path"),
            ("smolder.drive.a", "//:RO", "smolder.drive.a: it cannot take the place of the root"),
            ("smolder.volume.a", "/a:noexec", "smolder.volume.a: \"/a:noexec\" is not /path"),
            ("smolder.staged", " ", "smolder.staged: it takes from 1 to 16 paths"),
            ("smolder.swap", "lots", "smolder.swap: \"lots\" is not a size"),
            ("smolder.ttl", "60", "smolder.ttl: \"60\" is not a duration"),
            ("smolder.standby.cpu", "101%", "smolder.standby.cpu: \"101%\" is not a whole percentage"),
            ("smolder.profile", "huge", "smolder.profile: the configuration has no profile \"huge\""),
        ] {
            let error = vm_size(&[(key, value)], None).unwrap_err().to_string();
            assert!(error.starts_with(message), "{error}");
        }
        assert!(vm_size(&[("smolder.cpus", "1"), ("SMOLDER.cpus", "2")], None).is_err());
    }
}
