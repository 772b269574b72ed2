//! Raises the guest kernel's limits to the host's. The kernel sizes many of them by its memory, which is small.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use nix::sys::resource::{getrlimit, setrlimit};
use smolder_proto::{KernelLimits, Setting};

use crate::child::resource_by_number;
use crate::kmsg;
use crate::network::Network;

/// The file that lists the sysctls which exist only once their module is loaded, with the host's values.
const MODULE_SYSCTLS: &str = "/module-sysctls";

/// Raises each limit that is lower than the host's. The containers inherit the agent's resource limits.
pub fn raise(limits: &KernelLimits, network: &Network) -> Result<()> {
    // Global network sysctls are writable only in the initial namespace. The others must be set in each namespace.
    let missing = network.in_initial_namespace(|| raise_sysctls(&limits.sysctls))?;
    raise_sysctls(&limits.sysctls)?;
    let lines: Vec<_> = missing.iter().map(|sysctl| format!("{} {}\n", sysctl.name, sysctl.value)).collect();
    fs::write(MODULE_SYSCTLS, lines.concat())?;

    for limit in &limits.rlimits {
        let resource =
            resource_by_number(limit.resource).context("the host has an unknown resource limit")?;
        let (soft, hard) = getrlimit(resource)?;
        setrlimit(resource, soft.max(limit.soft), hard.max(limit.hard))
            .with_context(|| format!("cannot raise {resource:?}"))?;
    }
    Ok(())
}

/// Raises the sysctls that have appeared with a module. Each is raised only once, so a container can lower it later.
pub fn raise_for_modules() -> Result<()> {
    let list = fs::read_to_string(MODULE_SYSCTLS).unwrap_or_default();
    let mut remaining = String::new();
    for (name, value) in list.lines().filter_map(|line| line.split_once(' ')) {
        if !raise_sysctl(name, value)? {
            remaining += &format!("{name} {value}\n");
        }
    }
    if remaining != list {
        fs::write(MODULE_SYSCTLS, remaining)?;
    }
    Ok(())
}

/// Raises the sysctls, and returns those that the kernel does not have.
fn raise_sysctls(sysctls: &[Setting]) -> Result<Vec<&Setting>> {
    let mut missing = Vec::new();
    for sysctl in sysctls {
        if !raise_sysctl(&sysctl.name, &sysctl.value)? {
            missing.push(sysctl);
        }
    }
    Ok(missing)
}

/// Raises each number of a sysctl to its counterpart in `floor`. Returns false if the kernel has no such sysctl.
fn raise_sysctl(name: &str, floor: &str) -> Result<bool> {
    let path = Path::new("/proc/sys").join(name);
    let Ok(present) = fs::read_to_string(&path) else { return Ok(false) };
    let (present, floor) = (parse_numbers(&present)?, parse_numbers(floor)?);
    if present.iter().zip(&floor).any(|(present, floor)| present < floor) {
        let raised: Vec<_> = present.iter().zip(&floor).map(|(a, b)| a.max(b).to_string()).collect();
        // The guest's kernel may have another range than the host's. That must not keep every sandbox from starting.
        if let Err(error) = fs::write(path, raised.join(" ")) {
            kmsg::log(&format!("cannot raise {name} to the host's value: {error}"));
        }
    }
    Ok(true)
}

fn parse_numbers(text: &str) -> Result<Vec<i128>> {
    Ok(text.split_whitespace().map(str::parse).collect::<Result<_, _>>()?)
}
