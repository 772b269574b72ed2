//! Loads a container's path rules into the kernel, and collects the denials.

use std::collections::VecDeque;
use std::ffi::CStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, ensure};
use smolder_bpf::Map;
use smolder_proto::Refusal;

use super::program::{self, HOOKS, Maps, RuleValue};
use super::rules::RuleSet;
use crate::{cgroup, sys};

const MAX_RULES: u32 = 1 << 16;
/// How many denials are kept. Beyond this, the oldest are dropped.
const MAX_DENIALS: u32 = 1000;

/// The eBPF programs and maps of one container. The rules apply until this value is dropped.
pub struct Enforcer {
    maps: Maps,
    _links: Vec<OwnedFd>,
    /// The rules that the kernel's map holds.
    rules: RuleSet,
    /// The denials that have been taken from the kernel's queue, and not yet reported.
    denials: VecDeque<Refusal>,
}

impl Enforcer {
    /// Attaches the programs for the container with this number, with no rules.
    pub fn start(container: u32) -> Result<Self> {
        const REQUIREMENTS: &str =
            "gates need a guest kernel of 6.9 or later, with BTF and the BPF security module";
        ensure!(sys::is_bpf_lsm_active(), REQUIREMENTS);
        let maps = Maps { rules: Map::hash(MAX_RULES)?, denials: Map::queue(MAX_DENIALS)? };
        let cgroup_id = cgroup::path_of(container).metadata()?.ino();
        let links = program::attach(cgroup_id, &maps).context(REQUIREMENTS)?;
        Ok(Self { maps, _links: links, rules: RuleSet::default(), denials: VecDeque::new() })
    }

    /// Replaces the rules. The change is not atomic, so the container must be frozen.
    pub fn replace_rules(&mut self, rules: RuleSet) -> Result<()> {
        self.collect_denials();
        for (index, (key, rule)) in (0..).zip(rules.iter()) {
            self.maps.rules.insert(key, &RuleValue { flags: rule.flags, index })?;
        }
        let old_rules = std::mem::replace(&mut self.rules, rules);
        for (key, _) in old_rules.iter().filter(|(key, _)| !self.rules.contains(key)) {
            self.maps.rules.remove(key)?;
        }
        Ok(())
    }

    /// Returns the denials since the last call, oldest first.
    pub fn take_denials(&mut self) -> Vec<Refusal> {
        self.collect_denials();
        self.denials.drain(..).collect()
    }

    /// Empties the kernel's queue. This must precede each change of the rules, because the queue names a
    /// rule by its index.
    fn collect_denials(&mut self) {
        let paths: Vec<_> = self.rules.iter().map(|(_, rule)| rule.path.as_os_str().as_bytes()).collect();
        for denial in std::iter::from_fn(|| self.maps.denials.pop()).take(MAX_DENIALS as usize) {
            self.denials.push_back(Refusal {
                unix_nanos: denial.unix_nanos,
                operation: HOOKS[denial.hook_index as usize].operation.into(),
                gate: paths.get(denial.rule_index as usize).map_or_else(Vec::new, |path| path.to_vec()),
                name: until_nul(&denial.file_name),
                program: until_nul(&denial.comm),
                by_host: false,
            });
        }
        self.denials.drain(..self.denials.len().saturating_sub(MAX_DENIALS as usize));
    }
}

fn until_nul(bytes: &[u8]) -> Vec<u8> {
    CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_bytes().to_vec()
}
