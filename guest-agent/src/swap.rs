//! Compressed swap, in the guest's own memory.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};

use crate::sys;

const DEVICE: &std::ffi::CStr = c"/dev/zram0";

pub fn enable(bytes: u64) -> Result<()> {
    fs::write("/sys/block/zram0/disksize", bytes.to_string()).context("the guest's kernel has no zram")?;
    // What does not compress must not take all of the memory that it was to spare.
    fs::write("/sys/block/zram0/mem_limit", (rustix::system::sysinfo().totalram / 2).to_string())?;
    // There is no seek to save by reading ahead.
    fs::write("/proc/sys/vm/page-cluster", "0")?;
    let device = File::options().write(true).open(DEVICE.to_str()?)?;
    // The header's version, its last page, and its mark.
    device.write_all_at([1, u32::try_from(bytes / 4096 - 1)?].map(u32::to_le_bytes).as_flattened(), 1024)?;
    device.write_all_at(b"SWAPSPACE2", 4086).and_then(|()| device.sync_all())?;
    sys::swap_on(DEVICE).context("cannot turn the swap on")
}
