//! The pages that a guest used when it last woke, which it is likely to use when it next does.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::{Advice, fadvise};
use zerocopy::IntoBytes;

use crate::memory::{BLOCK, BLOCK_PAGES, PAGE, offset, runs};

/// Beyond this, reading ahead would hold up the pages that the guest is waiting for.
const MAX_BYTES: u64 = 64 << 20;
/// The kernel may cut advice short at its read-ahead size, which is usually this.
const MAX_RUN: usize = 32;

/// The parts of `memory` that the process has mapped in.
pub fn record(pid: u32, memory: &File) -> io::Result<Vec<Range<u64>>> {
    const PRESENT: u64 = 1 << 63;
    let (inode, entries) = (memory.metadata()?.ino(), File::open(format!("/proc/{pid}/pagemap"))?);
    let mapping = |line: &str| {
        let [addresses, _, offset, _, mapped, ..] = line.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        let (start, end) = addresses.split_once('-').filter(|_| mapped.parse() == Ok(inode))?;
        let [start, end, offset] = [start, end, offset].map(|number| u64::from_str_radix(number, 16).ok());
        Some((start?, offset?..offset? + end? - start?))
    };
    let (mut touched, mut room) = (Vec::new(), MAX_BYTES);
    for (address, mapped) in fs::read_to_string(format!("/proc/{pid}/maps"))?.lines().filter_map(mapping) {
        // Most of a guest is holes, and those need no reading.
        let mut position = mapped.start;
        while let Some(data) = smolder_sparse::extents(memory, position..mapped.end).next() {
            let start = data?.start / PAGE * PAGE;
            position = (start + BLOCK).min(mapped.end);
            let mut flags = [0_u64; BLOCK_PAGES];
            let known = &mut flags[..crate::memory::index((position - start) / PAGE)];
            entries.read_exact_at(known.as_mut_bytes(), (address + start - mapped.start) / PAGE * 8)?;
            for run in runs(MAX_RUN, |page| flags[page] & PRESENT != 0) {
                let Some(rest) = room.checked_sub(offset(0, run.len())) else { return Ok(touched) };
                room = rest;
                touched.push(start + offset(0, run.start)..start + offset(0, run.end));
            }
        }
    }
    Ok(touched)
}

/// Begins to read them, and does not wait for the disk.
pub fn read_ahead(memory: &File, touched: &[Range<u64>]) -> io::Result<()> {
    let advise = |range: &Range<u64>| {
        fadvise(memory, range.start, (range.end - range.start).try_into().ok(), Advice::WillNeed)
    };
    Ok(touched.iter().try_for_each(advise)?)
}
