//! The inode numbers that the client sees.
//!
//! The client sees one filesystem where the server may have several, so the real numbers could collide.
//! And the numbers must outlast a restore, because programs such as SQLite take a changed number to mean
//! that their file was replaced.

use std::collections::{HashMap, HashSet};

/// The major and minor number of a filesystem's device.
pub type Device = (u32, u32);

/// The step by which a number that is taken is changed. It leads far away from real inode numbers.
const COLLISION_STEP: u64 = 0x9e37_79b9_7f4a_7c15;

/// Maps the server's devices and inode numbers to the client's inode numbers.
#[derive(Default)]
pub struct InodeNumbers {
    /// The index that each device has been given, which is mixed into the numbers of its inodes.
    device_indexes: Vec<(Device, u32)>,
    /// For each restored inode that would get a new number, that new number and the old one that it keeps.
    restored: HashMap<u64, u64>,
    /// The old numbers in `restored`, which no other inode may get.
    reserved: HashSet<u64>,
}

impl InodeNumbers {
    /// Returns the index of a device. A new device gets the first free index.
    pub fn device_index(&mut self, device: Device) -> u32 {
        self.device_index_from(device, 0)
    }

    /// Returns the number by which the client knows an inode.
    pub fn client_number(&mut self, device: Device, inode: u64) -> u64 {
        let mut number = mix(self.device_index(device), inode);
        if let Some(&old_number) = self.restored.get(&number) {
            return old_number;
        }
        // The client would take two files with one number for the same file.
        while self.reserved.contains(&number) {
            number = number.wrapping_add(COLLISION_STEP);
        }
        number
    }

    /// Has a restored inode keep the number `client_number`. Its device gets `device_index` back even if the
    /// device has a new major or minor, so that files which the client has forgotten keep their numbers too.
    pub fn restore(&mut self, device: Device, inode: u64, device_index: u32, client_number: u64) {
        let number = mix(self.device_index_from(device, device_index), inode);
        if number != client_number {
            self.restored.insert(number, client_number);
            self.reserved.insert(client_number);
        }
    }

    /// Returns the index of a device. A new device gets the first free index from `wanted` on.
    fn device_index_from(&mut self, device: Device, mut wanted: u32) -> u32 {
        if let Some(&(_, index)) = self.device_indexes.iter().find(|(known, _)| *known == device) {
            return index;
        }
        while self.device_indexes.iter().any(|&(_, index)| index == wanted) {
            wanted = wanted.wrapping_add(1);
        }
        self.device_indexes.push((device, wanted));
        wanted
    }
}

/// Puts a device's index into the high bits of an inode number, which real numbers seldom use.
fn mix(device_index: u32, inode: u64) -> u64 {
    inode ^ (u64::from(device_index).reverse_bits() >> 1)
}
