//! The options that annotations, profiles and the `[defaults]` section can each set.

use std::time::Duration;

use serde::Deserialize;

use crate::error::{SettingError, check_range};
use crate::network::{NetworkRules, RuleList};
use crate::units::{Delay, MIB, Percent, Portion, Size, Span};

const MIN_DELAY: Span = Span(Duration::from_millis(100));
/// Ten years.
const MAX_DELAY: Span = Span(Duration::from_secs(10 * 31_557_600));
const DEFAULT_UPPER_SYNC: Delay = Delay::After(Span(Duration::from_secs(30)));
const MIN_NETWORK_RATE: Size = Size(1 << 10);
const MAX_NETWORK_RATE: Size = Size(1 << 40);
const DEFAULT_IDLE_CPU_PERCENT: u8 = 5;

/// The options from one source. An option that the source does not set is `None`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Options {
    pub cpus: Option<u64>,
    pub memory: Option<Size>,
    /// The annotation is `smolder.memory.max`. In TOML, `memory` cannot be both a size and a table.
    pub memory_max: Option<Size>,
    pub upper: UpperOptions,
    standby: StandbyOptions,
    ttl: Option<Delay>,
    swap: Option<Portion>,
    network: NetworkOptions,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct NetworkOptions {
    /// Only a profile has rules here. The rules in annotations are kept apart, because both sets of rules apply.
    allow: Option<RuleList>,
    deny: Option<RuleList>,
    /// The bytes per second of each interface, in each direction.
    rate: Option<Size>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct UpperOptions {
    pub kind: Option<UpperKind>,
    pub size: Option<Portion>,
    pub inodes: Option<u64>,
    pub memory: Option<Portion>,
    sync: Option<Delay>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct StandbyOptions {
    after: Option<Delay>,
    cpu: Option<Percent>,
    timers: Option<Timers>,
}

/// When the timers of a sandbox's processes keep the sandbox awake, or wake it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum Timers {
    /// They do so while a peer has a connection open.
    #[default]
    Connected,
    /// They always do so.
    Always,
    /// They never do so.
    Never,
}

impl TryFrom<String> for Timers {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.trim().to_lowercase().as_str() {
            "connected" => Ok(Self::Connected),
            "always" => Ok(Self::Always),
            "never" => Ok(Self::Never),
            _ => Err(format!("{text:?} is not \"connected\", \"always\" or \"never\"")),
        }
    }
}

/// Where a guest keeps its upper.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) enum UpperKind {
    Tmpfs,
    Disk,
}

impl TryFrom<String> for UpperKind {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.trim().to_lowercase().as_str() {
            "tmpfs" => Ok(Self::Tmpfs),
            "disk" => Ok(Self::Disk),
            _ => Err(format!("{text:?} is not \"tmpfs\" or \"disk\"")),
        }
    }
}

/// When a sandbox goes into standby, when its upper is saved, and when it ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Schedule {
    /// How long the sandbox must be idle before it goes into standby. With `None`, it never does by itself.
    pub standby_after: Option<Duration>,
    /// The use of one CPU, in percent, up to which the sandbox counts as idle.
    pub idle_cpu: u8,
    /// When timers keep the sandbox awake, or wake it.
    pub timers: Timers,
    /// The lifetime of the sandbox, awake or suspended, if it has one.
    pub ttl: Option<Duration>,
    /// The most time by which the host's copy of an upper in a tmpfs lags. With `None`, it does not follow at all.
    pub upper_sync: Option<Duration>,
}

impl Options {
    /// Returns the options of the profile `agent`, which exists without being configured.
    pub fn agent_profile() -> Self {
        let after = Some(Delay::After(Span(Duration::from_secs(15))));
        let deny = Some("host, neighbours, private".parse().expect("these rules are valid"));
        Self {
            standby: StandbyOptions { after, ..StandbyOptions::default() },
            network: NetworkOptions { allow: None, deny, rate: None },
            ..Self::default()
        }
    }

    pub fn network_rules(&self) -> NetworkRules {
        let NetworkOptions { allow, deny, .. } = self.network.clone();
        NetworkRules { allow: allow.unwrap_or_default(), deny: deny.unwrap_or_default() }
    }

    /// Sets the option of the annotation `smolder.NAME`. Returns false if `name` is none of these options.
    pub fn set(&mut self, name: &str, text: &str) -> Result<bool, String> {
        match name {
            "cpus" => self.cpus = Some(parse_count(text)?),
            "memory" => self.memory = Some(text.parse()?),
            "memory.max" => self.memory_max = Some(text.parse()?),
            "upper" => self.upper.kind = Some(text.to_owned().try_into()?),
            "upper.size" => self.upper.size = Some(text.parse()?),
            "upper.inodes" => self.upper.inodes = Some(parse_count(text)?),
            "upper.memory" => self.upper.memory = Some(text.parse()?),
            "upper.sync" => self.upper.sync = Some(text.parse()?),
            "standby.after" => self.standby.after = Some(text.parse()?),
            "standby.cpu" => self.standby.cpu = Some(text.parse()?),
            "standby.timers" => self.standby.timers = Some(text.to_owned().try_into()?),
            "network.rate" => self.network.rate = Some(text.parse()?),
            "ttl" => self.ttl = Some(text.parse()?),
            "swap" => self.swap = Some(text.parse()?),
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Returns these options, with each one that is not set taken from `fallback`. Of two network rates, the lower
    /// one holds, so that an annotation cannot raise the operator's.
    pub fn or(&self, fallback: &Self) -> Self {
        Self {
            cpus: self.cpus.or(fallback.cpus),
            memory: self.memory.or(fallback.memory),
            memory_max: self.memory_max.or(fallback.memory_max),
            upper: UpperOptions {
                kind: self.upper.kind.or(fallback.upper.kind),
                size: self.upper.size.or(fallback.upper.size),
                inodes: self.upper.inodes.or(fallback.upper.inodes),
                memory: self.upper.memory.or(fallback.upper.memory),
                sync: self.upper.sync.or(fallback.upper.sync),
            },
            standby: StandbyOptions {
                after: self.standby.after.or(fallback.standby.after),
                cpu: self.standby.cpu.or(fallback.standby.cpu),
                timers: self.standby.timers.or(fallback.standby.timers),
            },
            ttl: self.ttl.or(fallback.ttl),
            swap: self.swap.or(fallback.swap),
            network: NetworkOptions {
                allow: self.network.allow.clone().or_else(|| fallback.network.allow.clone()),
                deny: self.network.deny.clone().or_else(|| fallback.network.deny.clone()),
                rate: self.network.rate.into_iter().chain(fallback.network.rate).min(),
            },
        }
    }

    /// Checks the options of standby, of saves and of the TTL, and returns the schedule that they give.
    pub fn schedule(&self) -> Result<Schedule, SettingError> {
        Ok(Schedule {
            standby_after: check_delay("smolder.standby.after", self.standby.after)?,
            idle_cpu: self.standby.cpu.map_or(DEFAULT_IDLE_CPU_PERCENT, |percent| percent.0),
            timers: self.standby.timers.unwrap_or_default(),
            ttl: check_delay("smolder.ttl", self.ttl)?,
            upper_sync: check_delay("smolder.upper.sync", self.upper.sync.or(Some(DEFAULT_UPPER_SYNC)))?,
        })
    }

    /// Returns the limit on each network interface in bytes per second, if there is one.
    pub fn network_rate(&self) -> Result<Option<u64>, SettingError> {
        let check = |rate| check_range("smolder.network.rate", rate, MIN_NETWORK_RATE, MAX_NETWORK_RATE);
        Ok(self.network.rate.map(check).transpose()?.map(|rate| rate.0))
    }

    /// Returns the bytes of swap for a guest with this much `memory`, rounded down to a whole MiB.
    pub fn swap_bytes(&self, memory: Size) -> Result<u64, SettingError> {
        let swap = self.swap.map_or(Size(0), |swap| swap.of(memory));
        if swap != Size(0) {
            check_range("smolder.swap", swap, Size(MIB), Size(2 * memory.0))?;
        }
        Ok(swap.0 / MIB * MIB)
    }
}

fn parse_count(text: &str) -> Result<u64, String> {
    text.trim().parse().map_err(|_| format!("{text:?} is not a whole number"))
}

fn check_delay(name: &'static str, delay: Option<Delay>) -> Result<Option<Duration>, SettingError> {
    match delay {
        Some(Delay::After(span)) => Ok(Some(check_range(name, span, MIN_DELAY, MAX_DELAY)?.0)),
        Some(Delay::Never) | None => Ok(None),
    }
}
