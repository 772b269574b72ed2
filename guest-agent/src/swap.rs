//! Swap devices: any block device, and compressed swap in the guest's own memory.

use std::ffi::CString;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};

use crate::sys;

const ZRAM: &str = "/dev/zram0";
/// The kernel fills the swap device with the highest priority first. Other devices get a negative one.
const ZRAM_PRIORITY: i32 = 100;
const PAGE_BYTES: u64 = 4096;

// The layout of the kernel's `union swap_header`, which fills the first page.
const HEADER_INFO_OFFSET: u64 = 1024;
const HEADER_VERSION: u32 = 1;
const MAGIC: &[u8] = b"SWAPSPACE2";
const MAGIC_OFFSET: u64 = PAGE_BYTES - MAGIC.len() as u64;

/// Turns on compressed swap that holds `bytes` before compression.
pub fn enable_zram(bytes: u64) -> Result<()> {
    fs::write("/sys/block/zram0/disksize", bytes.to_string()).context("the guest's kernel has no zram")?;
    // Data that does not compress must not fill the memory that the swap is meant to free.
    fs::write("/sys/block/zram0/mem_limit", (rustix::system::sysinfo().totalram / 2).to_string())?;
    // Reading ahead saves seeks, and zram has none.
    fs::write("/proc/sys/vm/page-cluster", "0")?;
    enable(ZRAM, bytes, Some(ZRAM_PRIORITY))
}

/// Makes the first `bytes` of `device` swap, and turns that on.
pub fn enable(device: &str, bytes: u64, priority: Option<i32>) -> Result<()> {
    write_header(&File::options().write(true).open(device)?, bytes)?;
    sys::swapon(&CString::new(device)?, priority).context("cannot turn the swap on")
}

/// Moves all pages out of a swap device, and turns it off.
pub fn disable(device: &str) -> Result<()> {
    sys::swapoff(&CString::new(device)?).context("cannot turn the swap off")
}

/// Does the work of `mkswap`.
fn write_header(device: &File, bytes: u64) -> Result<()> {
    let last_page = u32::try_from(bytes / PAGE_BYTES - 1)?;
    let info = [HEADER_VERSION, last_page].map(u32::to_le_bytes);
    device.write_all_at(info.as_flattened(), HEADER_INFO_OFFSET)?;
    device.write_all_at(MAGIC, MAGIC_OFFSET)?;
    Ok(device.sync_all()?)
}
