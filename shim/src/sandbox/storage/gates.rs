//! Gates. The guest's kernel keeps those on its own filesystems, and the file server those on the host's.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use smolder_config::container_path;
use smolder_fuse::gates::{self as host, Rule};
use smolder_proto::{Gates, Nothing, Refusal, errand};
use smolder_storage::{Access, Arrangement, Gate};

use crate::error::{Error, Result, within};
use crate::files::Share;
use crate::link::Link;
use crate::sandbox::OWN;
use crate::sandbox::owner::{Machine, Sandbox};

const MOST_GATES: usize = 256;
const MOST_REFUSALS: usize = 1000;

pub fn as_message(gate: &Gate) -> smolder_proto::Gate {
    let access = match gate.access {
        Access::Allow => smolder_proto::Access::Allow,
        Access::ReadOnly => smolder_proto::Access::ReadOnly,
        Access::Deny => smolder_proto::Access::Deny,
    };
    smolder_proto::Gate { path: gate.path.to_string_lossy().into(), access: access.into() }
}

/// The one that decides for `path`.
fn nearest<'a>(gates: &'a [Gate], path: &Path) -> Option<&'a Gate> {
    gates.iter().filter(|gate| path.starts_with(&gate.path)).max_by_key(|gate| gate.path.as_os_str().len())
}

/// A gate is on the host's files, so it holds in each share that has them.
fn host_rules(Arrangement { gates, aliases, .. }: &Arrangement, shares: &[(usize, Share)]) -> Vec<Rule> {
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

fn path_from_the_guest(bytes: Option<&Vec<u8>>) -> Result<PathBuf> {
    let text = bytes.and_then(|bytes| str::from_utf8(bytes).ok());
    container_path(text.ok_or_else(|| Error::invalid("the path leads to one that is not UTF-8"))?)
        .map_err(Error::Invalid)
}

impl Sandbox {
    /// A pod's own container only holds its namespaces.
    fn gated(&self) -> Vec<Link> {
        let gated = self
            .containers
            .iter()
            .filter(|(key, container)| (*key == OWN) != self.is_pod && !container.has_ended());
        // The first gate has the kernel read its own types.
        gated.map(|(_, container)| container.link.with_timeout(self.config.timeouts.boot.0)).collect()
    }

    pub async fn gate_on_the_host(&mut self) -> Result<()> {
        self.storage.has_had_gates = true;
        let rules = host_rules(&self.storage.arrangement, &self.all_shares()?);
        let Some(server) = &mut self.attachments.shares else { return Ok(()) };
        within(self.link.timeout(), "the file server's answer", server.gate(&rules)).await
    }

    /// For containers that stand still or have not started.
    pub async fn apply_gates(&mut self) -> Result<()> {
        let places: Vec<_> = self.all_shares()?.into_iter().map(|(_, share)| share.destination).collect();
        let gates = Gates {
            gates: self.storage.arrangement.gates.iter().map(as_message).collect(),
            places: places.iter().map(|place| place.to_string_lossy().into()).collect(),
        };
        let mut aliases = Vec::new();
        for link in self.gated() {
            let resolved = link.errand(errand::Kind::Gates(gates.clone())).await?.paths;
            let resolved = places
                .iter()
                .zip(&resolved)
                .filter_map(|(place, to)| Some((place.clone(), path_from_the_guest(Some(to)).ok()?)));
            aliases.extend(resolved.filter(|(place, to)| place != to));
        }
        self.storage.fittings.gates.clone_from(&self.storage.arrangement.gates);
        self.storage.is_unsettled = false;
        self.rearrange(|arrangement| arrangement.aliases = aliases).await?;
        self.gate_on_the_host().await
    }

    /// For a new container, which has none of its own.
    pub async fn inherit_gates(&mut self, gates: &[Gate]) -> Result<()> {
        let is_sound = |gate: &Gate| container_path(&gate.path).is_ok();
        if gates.len() > MOST_GATES || !gates.iter().all(is_sound) {
            return Err(Error::invalid("the checkpoint's gates are damaged"));
        }
        self.rearrange(|arrangement| {
            if arrangement.gates.is_empty() {
                arrangement.gates = gates.into();
            }
        })
        .await
    }

    pub(super) async fn set_gate(&mut self, gate: smolder_proto::Gate) -> Result<smolder_proto::Gate> {
        let access = match smolder_proto::Access::try_from(gate.access).map_err(Error::invalid)? {
            smolder_proto::Access::Allow => Access::Allow,
            smolder_proto::Access::ReadOnly => Access::ReadOnly,
            smolder_proto::Access::Deny => Access::Deny,
        };
        let (path, link) =
            (container_path(&gate.path).map_err(Error::Invalid)?, self.subject()?.1.link.clone());
        let before = self.storage.arrangement.gates.clone();
        let set = async {
            self.stand_still().await?;
            let path = match before.iter().any(|old| old.path == path) {
                true => path,
                false => {
                    path_from_the_guest(link.errand(errand::Kind::Resolve(gate.path)).await?.paths.first())?
                }
            };
            let (gate, mut gates) = (Gate { path, access }, before.clone());
            gates.retain(|old| old.path != gate.path);
            // One that allows is only an exception to another.
            if access != Access::Allow
                || nearest(&gates, &gate.path).is_some_and(|above| above.access != Access::Allow)
            {
                gates.push(gate.clone());
            }
            if gates.len() > MOST_GATES {
                return Err(Error::Limit("a sandbox can have 256 gates"));
            }
            gates.sort_by(|a, b| a.path.cmp(&b.path));
            self.rearrange(|arrangement| arrangement.gates = gates).await?;
            self.apply_gates().await.map(|()| as_message(&gate))
        };
        let set = set.await;
        if set.is_err() && self.storage.arrangement.gates != before {
            let _ = self.rearrange(|arrangement| arrangement.gates = before).await;
            let _ = self.apply_gates().await;
        }
        self.go_on().and(set)
    }

    /// A sleeping guest is not woken, and so tells the same again next time.
    pub async fn collect_refusals(&mut self) -> Result<()> {
        if !self.storage.has_had_gates && self.storage.arrangement.gates.is_empty() {
            return Ok(());
        }
        let (shares, links, mut all) = (self.all_shares()?, self.gated(), Vec::new());
        if let Some(server) = &mut self.attachments.shares {
            for refused in within(self.link.timeout(), "the file server's answer", server.refused()).await? {
                let place = |(number, share): &(usize, Share)| {
                    Some(share.destination.join(refused.path.strip_prefix(number.to_string()).ok()?))
                };
                let Some(path) = shares.iter().find_map(place) else { continue };
                let gate = nearest(&self.storage.arrangement.gates, &path).map_or(&*path, |gate| &gate.path);
                let name = path
                    .strip_prefix(gate)
                    .ok()
                    .filter(|rest| rest.iter().next().is_some())
                    .map(Path::as_os_str);
                let [gate, name] = [Some(gate.as_os_str()), name.or(path.file_name())]
                    .map(|text| text.map_or(&[][..], OsStr::as_bytes).into());
                all.push(Refusal {
                    unix_nanos: refused.unix_nanos,
                    operation: refused.operation,
                    gate,
                    name,
                    program: Vec::new(),
                    by_host: true,
                });
            }
        }
        let asked = async {
            for link in links {
                let told = link.errand(errand::Kind::Refusals(Nothing {})).await?.refusals;
                all.extend(
                    told.into_iter().take(MOST_REFUSALS).map(|refusal| Refusal { by_host: false, ..refusal }),
                );
            }
            Ok(())
        };
        let asked = if let Machine::Awake(_) = self.machine { asked.await } else { self.peek(asked).await };
        let since =
            self.storage.created.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos();
        let is_sound = |refusal: &Refusal| {
            refusal.operation.len() + refusal.gate.len() + refusal.name.len() + refusal.program.len() < 8192
        };
        let refusals = &mut self.storage.refusals;
        refusals.extend(
            all.into_iter().filter(|refusal| u128::from(refusal.unix_nanos) >= since && is_sound(refusal)),
        );
        // Each side has its own share, so that the guest cannot crowd the host's out.
        refusals.sort_by_key(|refusal| std::cmp::Reverse(refusal.unix_nanos));
        refusals.dedup();
        let mut counts = [0; 2];
        refusals.retain(|refusal| {
            counts[usize::from(refusal.by_host)] += 1;
            counts[usize::from(refusal.by_host)] <= MOST_REFUSALS
        });
        refusals.reverse();
        asked
    }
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
    let mut arrangement = Arrangement::default();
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
