//! Where a process has mapped a memory file.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

/// A part of a file that a process has mapped.
pub struct Mapping {
    /// The address at which the part begins in the process.
    address: u64,
    pub offsets: Range<u64>,
}

impl Mapping {
    /// Returns the parts of `file` that the process `pid` has mapped.
    pub fn all(pid: u32, file: &File) -> io::Result<Vec<Self>> {
        let inode = file.metadata()?.ino();
        let maps = fs::read_to_string(format!("/proc/{pid}/maps"))?;
        Ok(maps.lines().filter_map(|line| Self::parse(line, inode)).collect())
    }

    /// Does what [`Self::all`] does, but leaves out each part of which the process has touched a page.
    pub fn untouched(pid: u32, file: &File) -> io::Result<Vec<Self>> {
        let inode = file.metadata()?.ino();
        let mut untouched = Vec::new();
        let mut current = None;
        // Each mapping has its line of `maps`, and then a line for each of its counters.
        for line in fs::read_to_string(format!("/proc/{pid}/smaps"))?.lines() {
            match line.strip_prefix("Rss:") {
                Some(resident) => untouched.extend(current.take().filter(|_| resident.trim() == "0 kB")),
                None => current = current.or_else(|| Self::parse(line, inode)),
            }
        }
        Ok(untouched)
    }

    /// Returns the address in the process of an offset within [`Self::offsets`].
    pub fn address_of(&self, offset: u64) -> u64 {
        self.address + offset - self.offsets.start
    }

    /// Parses a line of `/proc/PID/maps`, if that line maps the file with this inode number.
    fn parse(line: &str, inode: u64) -> Option<Self> {
        let [addresses, _, offset, _, mapped_inode, ..] = line.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        if mapped_inode.parse() != Ok(inode) {
            return None;
        }
        let parse_hex = |text| u64::from_str_radix(text, 16).ok();
        let (start, end) = addresses.split_once('-')?;
        let address = parse_hex(start)?;
        let length = parse_hex(end)? - address;
        let offset = parse_hex(offset)?;
        Some(Self { address, offsets: offset..offset + length })
    }
}
