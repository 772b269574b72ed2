//! The gates that a guest has, and the file server's rules that follow from gates. This module has no side
//! effects.

use std::path::{Path, PathBuf};

use smolder_fuse::gates::{self as fuse, Rule};
use smolder_store::{Access, Gate, StorageConfig};

use crate::spec::Share;

/// The gates that the guest's kernel enforces now.
#[derive(Default)]
pub struct AppliedGates {
    gates: Vec<Gate>,
    /// The guest has come from a snapshot with gates. They must be applied again, because only that tells the file
    /// server where the guest has its bind mounts.
    must_reapply: bool,
}

impl AppliedGates {
    pub fn get(&self) -> &[Gate] {
        &self.gates
    }

    pub fn set(&mut self, gates: Vec<Gate>) {
        *self = Self { gates, must_reapply: false };
    }

    pub(super) fn restore(&mut self, gates: Vec<Gate>) {
        *self = Self { must_reapply: !gates.is_empty(), gates };
    }

    pub(super) fn are(&self, wanted: &[Gate]) -> bool {
        !self.must_reapply && self.gates == wanted
    }
}

/// Returns a gate as the agent and the control API describe it.
pub fn gate_message(gate: &Gate) -> smolder_proto::Gate {
    let access = match gate.access {
        Access::Allow => smolder_proto::Access::Allow,
        Access::ReadOnly => smolder_proto::Access::ReadOnly,
        Access::Deny => smolder_proto::Access::Deny,
    };
    smolder_proto::Gate { path: gate.path.to_string_lossy().into(), access: access.into() }
}

/// Returns the gate that decides for `path`, which is the one on its nearest ancestor or on itself.
pub fn nearest_gate<'a>(gates: &'a [Gate], path: &Path) -> Option<&'a Gate> {
    gates.iter().filter(|gate| path.starts_with(&gate.path)).max_by_key(|gate| gate.path.as_os_str().len())
}

/// Returns the file server's rules. A gate protects the host's files, so it holds in every share that has them.
pub fn host_rules(config: &StorageConfig, shares: &[(usize, Share)]) -> Vec<Rule> {
    let gated = gated_host_paths(config, shares);
    let mut rules = Vec::new();
    for (number, Share { source, .. }) in shares {
        let rule = |within: &Path, access| Rule {
            path: Path::new(&number.to_string()).join(within).components().collect(),
            access,
        };
        let above = gated.iter().filter(|(path, _)| source.starts_with(path));
        if let Some((_, access)) = above.map(|(path, access)| (path.as_os_str().len(), *access)).max() {
            rules.push(rule("".as_ref(), access));
        }
        for (path, access) in &gated {
            rules.extend(path.strip_prefix(source).ok().map(|within| rule(within, *access)));
        }
    }
    rules
}

/// Translates the gates from paths in the container to paths on the host.
fn gated_host_paths(config: &StorageConfig, shares: &[(usize, Share)]) -> Vec<(PathBuf, fuse::Access)> {
    let mut gated = Vec::new();
    for (_, Share { source, destination, .. }) in shares {
        let resolved =
            config.aliases.iter().filter(|(typed, _)| typed == destination).map(|(_, resolved)| resolved);
        for mount_point in resolved.chain([destination]) {
            gated.extend(nearest_gate(&config.gates, mount_point).map(|gate| (source.clone(), gate.access)));
            for gate in &config.gates {
                gated.extend(
                    gate.path.strip_prefix(mount_point).ok().map(|within| (source.join(within), gate.access)),
                );
            }
        }
    }
    let convert = |(path, access): (PathBuf, Access)| {
        let access = match access {
            Access::Allow => fuse::Access::Allow,
            Access::ReadOnly => fuse::Access::ReadOnly,
            Access::Deny => fuse::Access::Deny,
        };
        (path.components().collect(), access)
    };
    gated.into_iter().map(convert).collect()
}

#[test]
fn a_gate_holds_in_every_share_of_the_same_files() {
    let share = |source: &str, destination: &str| Share {
        source: source.into(),
        destination: destination.into(),
        readonly: false,
        recursive: true,
        follows_host: false,
    };
    let shares = [share("/p", "/a"), share("/p/x/y", "/b"), share("/q", "/var/run/c"), share("/r", "/d")];
    let mut config = StorageConfig::default();
    config.aliases = vec![("/var/run/c".into(), "/run/c".into())];
    config.gates = [("/a/x", Access::Deny), ("/run", Access::ReadOnly)]
        .map(|(path, access)| Gate { path: path.into(), access })
        .into();
    let rules = host_rules(&config, &Vec::from_iter(shares.into_iter().enumerate()));
    let mut rules: Vec<_> =
        rules.iter().map(|rule| format!("{} {:?}", rule.path.display(), rule.access)).collect();
    rules.dedup();
    assert_eq!(rules, ["0/x Deny", "1 Deny", "2 ReadOnly"]);
}
