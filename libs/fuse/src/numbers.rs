//! The inode numbers that the client sees. It sees one filesystem where we may have several, and
//! programs such as SQLite take a changed number to mean that their file was replaced.

use std::collections::{HashMap, HashSet};

pub type Device = (u32, u32);

#[derive(Default)]
pub struct Numbers {
    /// Each device's place is mixed into the numbers of its inodes.
    places: Vec<(Device, u32)>,
    /// Restored inodes that go by the number that they had before, and the set of those numbers.
    kept: HashMap<u64, u64>,
    taken: HashSet<u64>,
}

impl Numbers {
    pub fn place(&mut self, device: Device) -> u32 {
        self.place_or(device, 0)
    }

    /// A new device gets the first free place from `wanted` on.
    fn place_or(&mut self, device: Device, mut wanted: u32) -> u32 {
        if let Some(&(_, place)) = self.places.iter().find(|(known, _)| *known == device) {
            return place;
        }
        while self.places.iter().any(|&(_, place)| place == wanted) {
            wanted = wanted.wrapping_add(1);
        }
        self.places.push((device, wanted));
        wanted
    }

    pub fn shown(&mut self, device: Device, inode: u64) -> u64 {
        let mut number = mix(self.place(device), inode);
        if let Some(&kept) = self.kept.get(&number) {
            return kept;
        }
        // Two files with one number would pass for the same. The step leads far from real numbers.
        while self.taken.contains(&number) {
            number = number.wrapping_add(0x9e37_79b9_7f4a_7c15);
        }
        number
    }

    /// Has an inode go on as `shown`. Its device gets its old `place` back under any new device
    /// number, so that the files that the client has forgotten keep their numbers too.
    pub fn keep(&mut self, device: Device, inode: u64, place: u32, shown: u64) {
        let number = mix(self.place_or(device, place), inode);
        if number != shown {
            self.kept.insert(number, shown);
            self.taken.insert(shown);
        }
    }
}

fn mix(place: u32, inode: u64) -> u64 {
    inode ^ (u64::from(place).reverse_bits() >> 1)
}
