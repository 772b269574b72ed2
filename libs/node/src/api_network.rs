//! The network of the sandboxes that the HTTP API creates.
//!
//! Each sandbox has a link of its own to the host, so no two share a segment. An OCI hook in the sandbox's spec adds and
//! removes that link, whichever program starts or ends the task. The firewall rules cover the whole subnet, so that
//! no start has to wait for iptables.

use std::io::Read;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use smolder_config::Config;

use crate::cni::{Network, PLUGIN_DIR};
use crate::error::{Context, Error, Result};

/// Where CNI's own releases, Debian and Fedora put the plugins.
const PLUGIN_DIRS: [&str; 3] = [PLUGIN_DIR, "/usr/lib/cni", "/usr/libexec/cni"];
/// The arguments of iptables that mark a rule as Smolder's.
const COMMENT: &str = "-m comment --comment smolder-serve";

/// Checks that the CNI plugins are installed, and adds the firewall rules that are missing.
pub fn prepare_host(config: &Config) -> Result<()> {
    network(config)?;
    let subnet = config.serve.subnet.trunc();
    let replies = "--ctstate RELATED,ESTABLISHED";
    // The first rule keeps other sandboxes and other machines from connecting to a sandbox. The rules that accept come
    // last, so the operator's own rules keep their effect.
    let rules = [
        ("filter", "-I", format!("FORWARD -d {subnet} -m conntrack ! {replies} -j REJECT")),
        ("filter", "-A", format!("FORWARD -s {subnet} -j ACCEPT")),
        ("filter", "-A", format!("FORWARD -d {subnet} -m conntrack {replies} -j ACCEPT")),
        ("nat", "-A", format!("POSTROUTING -s {subnet} ! -d {subnet} -j MASQUERADE")),
    ];
    for (table, action, rule) in rules {
        if iptables(table, &format!("-C {rule} {COMMENT}")).is_err() {
            iptables(table, &format!("{action} {rule} {COMMENT}"))?;
        }
    }
    Ok(())
}

/// Removes the rules that [`prepare_host`] has added for any subnet, and returns whether there were any.
pub fn remove_firewall_rules() -> Result<bool> {
    let mut has_removed = false;
    for table in ["filter", "nat"] {
        // A host without a working iptables has no such rules.
        let listing = iptables(table, "-S").unwrap_or_default();
        for rule in listing.lines().filter(|rule| rule.contains(COMMENT)) {
            iptables(table, &rule.replacen("-A", "-D", 1))?;
            has_removed = true;
        }
    }
    Ok(has_removed)
}

/// Does the work of the OCI hook, given the container's OCI state.
pub fn run_hook(config: &Config, namespace: &str, state: impl Read) -> Result<()> {
    let state: Value = serde_json::from_reader(state)?;
    let id = format!("{namespace}-{}", state["id"].as_str().unwrap_or_default());
    match state["pid"].as_u64().and_then(|pid| pid.try_into().ok()) {
        Some(pid @ 1..) => network(config)?.add(&id, pid)?,
        _ => network(config)?.delete(&id, None),
    }
    Ok(())
}

fn network(config: &Config) -> Result<Network> {
    let has_plugins = |dir: &&Path| ["ptp", "host-local"].iter().all(|plugin| dir.join(plugin).exists());
    let plugin_dir = PLUGIN_DIRS.map(Path::new).into_iter().find(has_plugins).ok_or_else(|| {
        Error::precondition(format_args!(
            "the CNI plugins ptp and host-local are missing; install them in {PLUGIN_DIR}"
        ))
    })?;
    let plugin = json!({
        "cniVersion": "1.0.0",
        "name": "smolder",
        "type": "ptp",
        "ipam": {
            "type": "host-local",
            "subnet": config.serve.subnet.trunc().to_string(),
            "routes": [{"dst": "0.0.0.0/0"}],
            "dataDir": config.addresses(),
        },
    });
    Ok(Network::new(plugin_dir, vec![plugin]))
}

fn iptables(table: &str, arguments: &str) -> Result<String> {
    let output = Command::new("iptables").args(["-w", "-t", table]).args(arguments.split(' ')).output();
    let output = output.context("cannot run iptables")?;
    if !output.status.success() {
        return Err(Error::Program(format!("iptables: {}", String::from_utf8_lossy(&output.stderr).trim())));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
