//! Changes the size of the guest's memory, by taking its memory blocks online and offline.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::memory::read_meminfo;
use crate::sys::with_alarm;

const BLOCKS: &str = "/sys/devices/system/memory";
const BLOCK_KIB: u64 = 128 << 10;
/// The memory that must stay available after a block has gone offline.
const MIN_AVAILABLE_KIB: u64 = 32 << 10;
/// The kernel retries for ever to move a pinned page, so taking a block offline times out.
const OFFLINE_TIMEOUT_SECONDS: u32 = 20;

/// Takes blocks online or offline until `count` of them are offline. If too few can go offline, none does.
pub fn set_offline_count(count: usize) -> Result<()> {
    let (offline, mut online) = list().context("this guest's kernel cannot take memory offline")?;
    if let Some(surplus) = offline.get(count..) {
        return surplus.iter().try_for_each(Block::take_online).context("cannot take memory online");
    }
    // The kernel keeps none of its own data in a movable block, so those blocks are tried first.
    online.sort_by_cached_key(|block| !block.is_movable());
    let mut taken = Vec::new();
    let result = take_offline(online, count - offline.len(), &mut taken);
    if result.is_err() {
        taken.iter().try_for_each(Block::take_online)?;
    }
    result
}

/// Takes `count` of the `candidates` offline, and adds those to `taken`.
fn take_offline(candidates: Vec<Block>, count: usize, taken: &mut Vec<Block>) -> Result<()> {
    for block in candidates {
        let [available_kib] = read_meminfo(["MemAvailable:"])?;
        ensure!(available_kib >= BLOCK_KIB + MIN_AVAILABLE_KIB, "too much of its memory is in use");
        match block.take_offline() {
            Ok(()) => taken.push(block),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => break,
            // The kernel refuses a block that holds its own data.
            Err(_) => {}
        }
        if taken.len() == count {
            break;
        }
    }
    ensure!(taken.len() == count, "its kernel cannot move enough of its memory");
    Ok(())
}

/// Returns the offline blocks and the online blocks, each from the highest address down.
fn list() -> io::Result<(Vec<Block>, Vec<Block>)> {
    let mut numbers = Vec::new();
    for entry in fs::read_dir(BLOCKS)? {
        numbers.extend(
            entry?.file_name().to_str().and_then(|name| name.strip_prefix("memory")?.parse::<u32>().ok()),
        );
    }
    numbers.sort_unstable();
    let blocks = numbers.into_iter().rev().map(|number| Block(format!("{BLOCKS}/memory{number}").into()));
    Ok(blocks.partition(|block| block.has("state", "offline")))
}

/// A block's directory in sysfs.
struct Block(PathBuf);

impl Block {
    fn has(&self, file: &str, value: &str) -> bool {
        fs::read_to_string(self.0.join(file)).is_ok_and(|text| text.trim() == value)
    }

    fn is_movable(&self) -> bool {
        self.has("valid_zones", "Movable")
    }

    fn take_online(&self) -> io::Result<()> {
        fs::write(self.0.join("state"), "online_movable")
    }

    fn take_offline(&self) -> io::Result<()> {
        let mut state = File::options().write(true).open(self.0.join("state"))?;
        // `write_all` would repeat a write that the alarm has interrupted.
        with_alarm(OFFLINE_TIMEOUT_SECONDS, || state.write(b"offline"))?.map(drop)
    }
}
