//! What the gates have refused, gathered from the file server and from the guest.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::SystemTime;

use smolder_proto::{Empty, Refusal, fs_request};

use super::rules::nearest;
use crate::error::{Result, with_timeout};
use crate::sandbox::owner::{Machine, Sandbox};
use crate::spec::Share;

const MAX_REFUSALS: usize = 1000;

impl Sandbox {
    /// A sleeping guest is not woken, and so tells the same again next time.
    pub async fn collect_refusals(&mut self) -> Result<()> {
        if !self.storage.has_had_gates && self.storage.arrangement.gates.is_empty() {
            return Ok(());
        }
        let (shares, links, mut all) = (self.all_shares()?, self.gated(), Vec::new());
        if let Some(server) = &mut self.attachments.shares {
            for refused in
                with_timeout(self.link.timeout(), "the file server's answer", server.take_denials()).await?
            {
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
                let told = link.errand(fs_request::Kind::Refusals(Empty {})).await?.refusals;
                all.extend(
                    told.into_iter().take(MAX_REFUSALS).map(|refusal| Refusal { by_host: false, ..refusal }),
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
            counts[usize::from(refusal.by_host)] <= MAX_REFUSALS
        });
        refusals.reverse();
        asked
    }
}
