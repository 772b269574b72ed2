//! Compressed swap in the guest's own memory, on a zram device.

use std::ffi::CStr;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};

use crate::sys;

const DEVICE: &CStr = c"/dev/zram0";
const PAGE_BYTES: u64 = 4096;

// The layout of the kernel's `union swap_header`, which fills the first page.
const HEADER_INFO_OFFSET: u64 = 1024;
const HEADER_VERSION: u32 = 1;
const MAGIC: &[u8] = b"SWAPSPACE2";
const MAGIC_OFFSET: u64 = PAGE_BYTES - MAGIC.len() as u64;

/// Turns on swap that holds `bytes` before compression.
pub fn enable(bytes: u64) -> Result<()> {
    fs::write("/sys/block/zram0/disksize", bytes.to_string()).context("the guest's kernel has no zram")?;
    // Data that does not compress must not fill the memory that the swap is meant to free.
    fs::write("/sys/block/zram0/mem_limit", (rustix::system::sysinfo().totalram / 2).to_string())?;
    // Reading ahead saves seeks, and zram has none.
    fs::write("/proc/sys/vm/page-cluster", "0")?;
    let device = File::options().write(true).open(DEVICE.to_str()?)?;
    write_header(&device, bytes)?;
    sys::swapon(DEVICE).context("cannot turn the swap on")
}

/// Does the work of `mkswap`.
fn write_header(device: &File, bytes: u64) -> Result<()> {
    let last_page = u32::try_from(bytes / PAGE_BYTES - 1)?;
    let info = [HEADER_VERSION, last_page].map(u32::to_le_bytes);
    device.write_all_at(info.as_flattened(), HEADER_INFO_OFFSET)?;
    device.write_all_at(MAGIC, MAGIC_OFFSET)?;
    Ok(device.sync_all()?)
}
