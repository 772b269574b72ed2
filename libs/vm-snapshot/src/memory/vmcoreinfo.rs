//! Makes the [`PageMap`] of a guest that has only booted, from the note that Linux keeps for crash
//! dump tools (its `Documentation/admin-guide/kdump/vmcoreinfo.rst`) and its page tables.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use zerocopy::IntoBytes;

use crate::memory::{BLOCK, BLOCK_PAGES, PAGE, PageMap};

/// `__START_KERNEL_map`
const KERNEL_TEXT: u64 = 0xffff_ffff_8000_0000;
/// Free pages on the CPUs' own lists, and what the guest did after it gave its figure, come to less.
const TOLERANCE: u64 = 16 << 20;

struct Guest<'a> {
    file: &'a File,
    /// Its physical memory, which the file holds end to end.
    regions: Vec<Range<u64>>,
}

struct Tables {
    root: u64,
    levels: u32,
}

fn hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.trim().trim_start_matches("0x"), 16).ok()
}

impl<'a> Guest<'a> {
    /// Firecracker leaves a gap for devices below 4 GiB, whose size differs between its releases.
    fn new(file: &'a File, iomem: &str) -> Option<Self> {
        let range = |line: &str| {
            let (start, last) = line.strip_suffix(" : System RAM")?.split_once('-')?;
            Some(hex(start)?..hex(last)? + 1)
        };
        let mut regions: Vec<_> =
            iomem.lines().filter_map(range).filter(|range| range.start >= 1 << 32).collect();
        let high = regions.iter().map(|range| range.end - range.start).sum();
        regions.insert(0, 0..file.metadata().ok()?.len().checked_sub(high)?);
        Some(Self { file, regions })
    }

    fn offset(&self, physical: u64) -> Option<u64> {
        let at = self.regions.iter().position(|region| region.contains(&physical))?;
        let before: u64 = self.regions[..at].iter().map(|region| region.end - region.start).sum();
        Some(before + physical - self.regions[at].start)
    }

    fn word(&self, physical: u64) -> Option<u64> {
        let mut word = 0_u64;
        self.file.read_exact_at(word.as_mut_bytes(), self.offset(physical)?).ok().map(|()| word)
    }

    /// Returns the physical address, and how many bytes follow it in the same page of any size.
    fn translate(&self, tables: &Tables, address: u64) -> Option<(u64, u64)> {
        const PRESENT: u64 = 1;
        const HUGE: u64 = 1 << 7;
        let mut table = tables.root;
        for shift in (0..tables.levels).rev().map(|level| 12 + 9 * level) {
            let entry =
                self.word(table + (address >> shift & 511) * 8).filter(|entry| entry & PRESENT != 0)?;
            table = entry & 0x000f_ffff_ffff_f000;
            if shift == 12 || entry & HUGE != 0 {
                let within = address % (1 << shift);
                return Some(((table >> shift << shift) + within, (1 << shift) - within));
            }
        }
        None
    }
}

impl PageMap {
    /// `files` are those of the agent's Survey. The result is checked against the kernel's own count
    /// of free memory, so a kernel that keeps its records in another way is refused and not misread.
    pub fn from_vmcoreinfo(memory: &File, files: &BTreeMap<String, String>) -> Result<Self, String> {
        let map = Self::locate(memory, files).ok_or("the guest's kernel does not describe its memory")?;
        let mut found = 0;
        for block in 0..map.blocks.len() as u64 {
            let free = map.free_in(block, |bytes, at| memory.read_exact_at(bytes, at));
            found +=
                free.map_err(|error| error.to_string())?.iter().filter(|&&free| free).count() as u64 * PAGE;
        }
        let stated = || {
            let figure =
                files.get("/proc/meminfo")?.lines().find_map(|line| line.strip_prefix("MemFree:"))?;
            Some(figure.split_whitespace().next()?.parse::<u64>().ok()? << 10)
        };
        match stated().unwrap_or(0) {
            stated if stated.abs_diff(found) <= TOLERANCE => Ok(map),
            stated => {
                Err(format!("the guest's kernel has {stated} bytes free, and its records show {found}"))
            }
        }
    }

    fn locate(memory: &File, files: &BTreeMap<String, String>) -> Option<Self> {
        let guest = Guest::new(memory, files.get("/proc/iomem")?)?;
        // It is an ELF note: a header and a name, and then a page of text at the most.
        let at = guest.offset(hex(files.get("/sys/kernel/vmcoreinfo")?.split(' ').next()?)?)? + 24;
        let mut note = [0; 4096];
        memory.read_exact_at(&mut note, at).ok()?;
        let note = String::from_utf8_lossy(&note);
        let note: BTreeMap<_, _> = note.lines().filter_map(|line| line.split_once('=')).collect();
        let number = |name| note.get(name)?.parse::<i64>().ok();
        let small = |name| u8::try_from(number(name)?).ok();

        let root = hex(note.get("SYMBOL(init_top_pgt)")?)?.checked_sub(KERNEL_TEXT)?;
        let tables = Tables {
            root: root.checked_add_signed(number("NUMBER(phys_base)")?)?,
            levels: if number("NUMBER(pgtable_l5_enabled)") == Some(1) { 5 } else { 4 },
        };
        let follow = |address| guest.word(guest.translate(&tables, address)?.0);
        let first_section = follow(hex(note.get("SYMBOL(mem_section)")?)?)?;
        // The records of all pages are one array. This pointer to it has flags in its low bits.
        let records = follow(first_section + u64::from(small("OFFSET(mem_section.section_mem_map)")?))? & !63;

        let record_bytes = small("SIZE(page)")?;
        let records_of = |physical: u64| {
            let (start, rest) =
                guest.translate(&tables, records + physical / PAGE * u64::from(record_bytes))?;
            guest.offset(start).filter(|_| rest >= u64::from(record_bytes) * BLOCK_PAGES as u64)
        };
        let (last, others) = guest.regions.split_last()?;
        if others.iter().any(|region| region.end % BLOCK != 0) || last.start % BLOCK != 0 {
            return None;
        }
        let blocks =
            guest.regions.iter().flat_map(|region| region.clone().step_by(crate::memory::index(BLOCK)));
        Some(Self {
            record_bytes,
            mark_at: small("OFFSET(page._mapcount)")?,
            mark: number("NUMBER(PAGE_BUDDY_MAPCOUNT_VALUE)")?.try_into().ok()?,
            order_at: small("OFFSET(page.private)")?,
            blocks: blocks.map(records_of).collect(),
        })
    }
}
