//! The swap areas on the spill file.
//!
//! A swap area costs the kernel three bytes of memory for each page, used or not. So a guest begins with one small
//! area, and adds further ones as partitions when it needs them.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsFd;

use anyhow::{Context, Result};

use crate::{disks, swap, sys};

/// An area is at least this large, unless it is the last that fits.
const MIN_GROWTH_BYTES: u64 = 4 << 30;

pub struct Areas {
    disk: String,
    /// The number of each area's partition, and its place on the disk. The areas lie one after another.
    partitions: Vec<(u8, Range<u64>)>,
    last_number: u8,
}

impl Areas {
    /// Turns on the first area, which has the first `bytes` of the disk with this number.
    pub fn enable(disk: u32, bytes: u64) -> Result<Self> {
        let mut areas = Self { disk: disks::device_path(disk), partitions: Vec::new(), last_number: 0 };
        areas.add(0..bytes).map(|()| areas)
    }

    pub fn bytes(&self) -> u64 {
        self.partitions.iter().map(|(_, range)| range.end - range.start).sum()
    }

    /// Adds an area that at least doubles the swap, as far as a spill file of `capacity` bytes has room.
    pub fn grow(&mut self, capacity: u64) -> Result<()> {
        let start = self.bytes();
        let end = capacity.min(start + start.max(MIN_GROWTH_BYTES));
        if start < end { self.add(start..end) } else { Ok(()) }
    }

    /// Replaces the areas by one of the same size at `offset`. The kernel moves their pages through memory.
    pub fn move_to(&mut self, offset: u64) -> Result<()> {
        let bytes = self.bytes();
        let old = std::mem::take(&mut self.partitions);
        self.add(offset..offset + bytes)?;
        for (number, _) in old {
            swap::disable(&format!("{}{number}", self.disk))?;
            sys::set_partition(File::open(&self.disk)?.as_fd(), number, None)?;
        }
        Ok(())
    }

    fn add(&mut self, range: Range<u64>) -> Result<()> {
        let number = self.last_number.checked_add(1).context("the spill file has had too many areas")?;
        let disk = File::open(&self.disk)?;
        sys::set_partition(disk.as_fd(), number, Some(range.clone()))
            .context("cannot divide the spill file")?;
        if let Err(error) = swap::enable(&format!("{}{number}", self.disk), range.end - range.start, None) {
            sys::set_partition(disk.as_fd(), number, None)?;
            return Err(error);
        }
        self.last_number = number;
        self.partitions.push((number, range));
        Ok(())
    }
}
