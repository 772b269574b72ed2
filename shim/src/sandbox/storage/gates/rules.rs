//! From gates on a container's paths to the file server's rules. This file has no effects.

use std::path::{Path, PathBuf};

use smolder_fuse::gates::{self as host, Rule};
use smolder_store::{Access, Gate, StorageConfig};

use crate::spec::Share;

/// The one that decides for `path`.
pub fn nearest<'a>(gates: &'a [Gate], path: &Path) -> Option<&'a Gate> {
    gates.iter().filter(|gate| path.starts_with(&gate.path)).max_by_key(|gate| gate.path.as_os_str().len())
}

/// A gate is on the host's files, so it holds in each share that has them.
pub fn host_rules(
    StorageConfig { gates, aliases, .. }: &StorageConfig,
    shares: &[(usize, Share)],
) -> Vec<Rule> {
    let mut on_host = Vec::new();
    for (_, Share { source, destination, .. }) in shares {
        let others = aliases.iter().filter(|(typed, _)| typed == destination).map(|(_, place)| place);
        for place in others.chain([destination]) {
            on_host.extend(nearest(gates, place).map(|gate| (source.clone(), gate.access)));
            on_host.extend(
                gates
                    .iter()
                    .filter_map(|gate| Some((source.join(gate.path.strip_prefix(place).ok()?), gate.access))),
            );
        }
    }
    let on_host = on_host.into_iter().map(|(path, access)| {
        let access = match access {
            Access::Allow => host::Access::Allow,
            Access::ReadOnly => host::Access::ReadOnly,
            Access::Deny => host::Access::Deny,
        };
        (path.components().collect::<PathBuf>(), access)
    });
    let (on_host, mut rules): (Vec<_>, _) = (on_host.collect(), Vec::new());
    for (number, Share { source, .. }) in shares {
        let rule = |rest: &Path, access| Rule {
            path: Path::new(&number.to_string()).join(rest).components().collect(),
            access,
        };
        let above = on_host.iter().filter(|(path, _)| source.starts_with(path));
        rules.extend(
            above
                .map(|(path, access)| (path.as_os_str().len(), *access))
                .max()
                .map(|(_, access)| rule("".as_ref(), access)),
        );
        rules.extend(
            on_host.iter().filter_map(|(path, access)| Some(rule(path.strip_prefix(source).ok()?, *access))),
        );
    }
    rules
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
    let mut arrangement = StorageConfig::default();
    arrangement.aliases = vec![("/var/run/c".into(), "/run/c".into())];
    arrangement.gates = [("/a/x", Access::Deny), ("/run", Access::ReadOnly)]
        .map(|(path, access)| Gate { path: path.into(), access })
        .into();
    let rules = host_rules(&arrangement, &Vec::from_iter(shares.into_iter().enumerate()));
    let mut rules: Vec<_> =
        rules.iter().map(|rule| format!("{} {:?}", rule.path.display(), rule.access)).collect();
    rules.dedup();
    assert_eq!(rules, ["0/x Deny", "1 Deny", "2 ReadOnly"]);
}
