//! Binds a restored guest, while it is still frozen, to a task that did not see it freeze.

use smolder_proto::{Limits, Reattach, Resize, Setting, StreamBinding, request};

use crate::agent::Positions;
use crate::error::Result;
use crate::sandbox::OWN;
use crate::sandbox::owner::Sandbox;
use crate::vm::Timings;

/// What holds where a container has no limit. The checkpoint's may have had one.
const NO_LIMITS: [(&str, &str); 5] = [
    ("memory.max", "max"),
    ("memory.high", "max"),
    ("memory.low", "0"),
    ("pids.max", "max"),
    ("cpu.max", "max"),
];

/// What a guest is to the task.
#[derive(Clone, Copy, PartialEq)]
pub enum Kin {
    /// Its own, as of an earlier time.
    Own,
    /// That of the container's last task.
    Sleeper,
    Stranger,
}

impl Sandbox {
    /// `processes` has those that go on with their streams, by their IDs in the guest and in the task.
    pub fn expect_adoption(&mut self, kin: Kin, processes: &[(u32, u32)], mut positions: Positions) {
        let handover = |&(process, renumbered): &(u32, u32)| StreamBinding {
            process,
            renumbered,
            streams: positions.remove(&renumbered).unwrap_or_default(),
        };
        self.descent.adoption = Some(Reattach {
            streams: self.containers[OWN].processes.first().spec.streams.clone(),
            processes: processes.iter().map(handover).collect(),
            keeps_network: kin == Kin::Own,
            hostname: if kin == Kin::Stranger { self.descent.hostname.clone() } else { String::new() },
        });
        if kin != Kin::Sleeper {
            self.catch_up();
        }
    }

    /// Limits and the sizes of terminals are the task's, and do not go back.
    fn catch_up(&mut self) {
        let Ok((key, subject)) = self.subject() else { return };
        let lifted =
            NO_LIMITS.into_iter().filter(|(name, _)| subject.limits.iter().all(|set| set.name != *name));
        let lifted = lifted.map(|(name, value)| Setting { name: name.into(), value: value.into() });
        let limits = request::Kind::Update(Limits { files: lifted.chain(subject.limits.clone()).collect() });
        let sizes = subject.processes.running().chain([subject.processes.first()]).filter_map(|process| {
            let size = process.spec.terminal.filter(|size| size.columns > 0)?;
            Some(request::Kind::Resize(Resize { process: process.spec.id, ..size }))
        });
        Vec::from_iter(sizes.chain([limits])).into_iter().for_each(|request| self.notify(&key, request));
    }

    pub async fn adopt(&mut self, laps: &mut Timings) -> Result<()> {
        let Some(adopt) = self.descent.adoption.take() else { return Ok(()) };
        let keeps_network = adopt.keeps_network;
        self.link.call(request::Kind::Reattach(adopt)).await?;
        if !keeps_network {
            crate::sandbox::boot::tell(&self.link, self.network.rejoin().await?).await?;
        }
        laps.lap("adopt");
        Ok(())
    }
}
