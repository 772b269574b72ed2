//! The latest of what a sandbox has been denied.

use std::collections::VecDeque;
use std::time::SystemTime;

const MAX_ENTRIES: usize = 256;

/// The packets or queries for one destination that were denied for one reason.
#[derive(Clone, Debug)]
pub struct Denial {
    /// When the last of them was denied.
    pub time: SystemTime,
    /// How many there were.
    pub count: u64,
    /// `tcp`, `udp`, `icmp`, `dns`, `frame`, or the number of another IP protocol.
    pub protocol: String,
    /// The address and the port, or the name. It has only printable ASCII characters.
    pub destination: String,
    /// Why they were denied.
    pub reason: String,
}

/// A log of limited length, in which a repeated denial takes no new entry.
#[derive(Default)]
pub struct DenialLog {
    entries: VecDeque<Denial>,
    total: u64,
}

impl DenialLog {
    pub(crate) fn add(&mut self, protocol: String, destination: String, reason: String) {
        let is_same = |entry: &Denial| {
            (&entry.destination, &entry.protocol, &entry.reason) == (&destination, &protocol, &reason)
        };
        let earlier = self.entries.iter().rposition(is_same).and_then(|index| self.entries.remove(index));
        if self.entries.len() == MAX_ENTRIES {
            self.entries.pop_front();
        }
        let count = earlier.map_or(0, |entry| entry.count) + 1;
        self.entries.push_back(Denial { time: SystemTime::now(), count, protocol, destination, reason });
        self.total += 1;
    }

    /// Returns the entries, oldest first.
    pub fn entries(&self) -> impl Iterator<Item = &Denial> {
        self.entries.iter()
    }

    /// Returns how many packets and queries have been denied in all.
    pub fn total(&self) -> u64 {
        self.total
    }
}
