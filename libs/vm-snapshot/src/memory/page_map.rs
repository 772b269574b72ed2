//! Finds the pages that a guest's kernel had free at the instant of a snapshot.
//!
//! Linux keeps a `struct page` for each page. In the first page of each free run, its buddy allocator sets
//! a marker and the run's order. Reading those from the snapshot, as crash dump tools do, takes none of the
//! guest's time and cannot race with the guest. A guest that forges them loses only its own memory.
//!
//! The memory that a guest has offline counts as free too. The kernel records that for each *section* of 128 MiB.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, IntoBytes};

use super::blocks::{BLOCK_PAGES, PageFlags, pages_to_bytes};
use super::vmcoreinfo::{GuestKernel, SECTION_BLOCKS, SECTION_IS_ONLINE};

/// How far the free memory that a new map finds may be from what the guest reported. The pages on the
/// per-CPU lists, and what the guest did after its report, come to less.
const MAX_FREE_DIFFERENCE: u64 = 16 << 20;

/// Where a memory file has the guest's `struct page`s, and how they are laid out.
///
/// A map holds for a template and for all snapshots that descend from it. The default finds no free page.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PageMap {
    /// The size of a `struct page`.
    #[serde(rename = "record_bytes")]
    struct_bytes: u8,
    /// The offset of the field that holds the buddy marker.
    #[serde(rename = "mark_at")]
    marker_offset: u8,
    /// The value which that field has in the first page of a free run.
    #[serde(rename = "mark")]
    buddy_marker: i32,
    /// The offset of the field that holds a free run's order: the logarithm of its number of pages.
    #[serde(rename = "order_at")]
    order_offset: u8,
    /// For each block, the offset of its `struct page`s in the memory file, if they are contiguous there.
    blocks: Vec<Option<u64>>,
    /// For each section, the offset of its flags in the memory file. This is empty unless the guest takes memory offline.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    sections: Vec<u64>,
    /// Whether the guest is known to have booted with `init_on_free=0`. Release 0.1.0 left that choice to
    /// the guest's kernel, and ignores this field.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_init_on_free_off: bool,
}

impl PageMap {
    /// Makes the map of a guest that has only just booted, with `init_on_free=0`. `files` holds, by path,
    /// the contents of the guest's `/proc/iomem`, `/proc/meminfo` and `/sys/kernel/vmcoreinfo`.
    ///
    /// The map is checked against the kernel's own count of free memory, so a kernel that keeps its pages in
    /// another way is refused and not misread. `offline_bytes` is how much memory the guest has offline.
    pub fn from_vmcoreinfo(
        memory: &File,
        files: &BTreeMap<String, String>,
        offline_bytes: u64,
    ) -> Result<Self, String> {
        let map = Self::locate(memory, files, offline_bytes > 0)
            .ok_or("the guest's kernel does not describe its memory")?;
        let found = map.free_bytes(memory).map_err(|error| error.to_string())?;
        let reported = reported_free_bytes(files).unwrap_or(0) + offline_bytes;
        if reported.abs_diff(found) > MAX_FREE_DIFFERENCE {
            return Err(format!(
                "the guest's kernel has {reported} bytes free, and its records show {found}"
            ));
        }
        Ok(map)
    }

    /// Returns whether the map can find free pages, which the default map cannot.
    pub fn is_known(&self) -> bool {
        !self.blocks.is_empty()
    }

    /// Returns whether the guest's kernel may zero each page that it frees, and later hand that page out
    /// without zeroing it again.
    pub(super) fn may_need_zeroed_free_pages(&self) -> bool {
        !self.is_init_on_free_off
    }

    /// Flags the free pages of a block. `read` fills a buffer from an offset in the guest's memory.
    pub(super) fn free_pages(
        &self,
        block: u64,
        read: impl Fn(&mut [u8], u64) -> io::Result<()>,
    ) -> io::Result<PageFlags> {
        if let Some(&offset) =
            usize::try_from(block / SECTION_BLOCKS).ok().and_then(|section| self.sections.get(section))
        {
            let mut flags = 0_u64;
            read(flags.as_mut_bytes(), offset)?;
            if flags & SECTION_IS_ONLINE == 0 {
                return Ok([true; BLOCK_PAGES]);
            }
        }
        let mut free = [false; BLOCK_PAGES];
        let Some(&Some(offset)) = usize::try_from(block).ok().and_then(|block| self.blocks.get(block)) else {
            return Ok(free);
        };
        let struct_bytes = usize::from(self.struct_bytes);
        let mut structs = vec![0; struct_bytes * BLOCK_PAGES];
        read(&mut structs, offset)?;

        let mut page = 0;
        while page < BLOCK_PAGES {
            match self.free_run_length(&structs[page * struct_bytes..][..struct_bytes]) {
                // A real free run is aligned to its length, and so ends within its block.
                Some(length) if page % length == 0 => {
                    free[page..page + length].fill(true);
                    page += length;
                }
                _ => page += 1,
            }
        }
        Ok(free)
    }

    /// Returns the number of pages in the free run that begins with this `struct page`, if one does.
    fn free_run_length(&self, page_struct: &[u8]) -> Option<usize> {
        let (marker, _) = i32::read_from_prefix(page_struct.get(self.marker_offset.into()..)?).ok()?;
        let (order, _) = u64::read_from_prefix(page_struct.get(self.order_offset.into()..)?).ok()?;
        (marker == self.buddy_marker && order <= BLOCK_PAGES.ilog2().into()).then(|| 1 << order)
    }

    fn free_bytes(&self, memory: &File) -> io::Result<u64> {
        let mut pages = 0;
        for block in 0..self.blocks.len() as u64 {
            let free = self.free_pages(block, |bytes, offset| memory.read_exact_at(bytes, offset))?;
            pages += free.iter().filter(|&&is_free| is_free).count();
        }
        Ok(pages_to_bytes(pages))
    }

    fn locate(memory: &File, files: &BTreeMap<String, String>, has_offline_memory: bool) -> Option<Self> {
        let kernel =
            GuestKernel::new(memory, files.get("/proc/iomem")?, files.get("/sys/kernel/vmcoreinfo")?)?;
        let struct_bytes = kernel.value("SIZE(page)")?;
        Some(Self {
            struct_bytes,
            marker_offset: kernel.value("OFFSET(page._mapcount)")?,
            buddy_marker: kernel.value("NUMBER(PAGE_BUDDY_MAPCOUNT_VALUE)")?,
            order_offset: kernel.value("OFFSET(page.private)")?,
            blocks: kernel.page_struct_offsets(struct_bytes.into())?,
            sections: if has_offline_memory { kernel.section_offsets()? } else { Vec::new() },
            is_init_on_free_off: true,
        })
    }
}

/// Returns `MemFree` of the guest's `/proc/meminfo`, in bytes.
fn reported_free_bytes(files: &BTreeMap<String, String>) -> Option<u64> {
    let value = files.get("/proc/meminfo")?.lines().find_map(|line| line.strip_prefix("MemFree:"))?;
    let kib: u64 = value.split_whitespace().next()?.parse().ok()?;
    Some(kib << 10)
}
