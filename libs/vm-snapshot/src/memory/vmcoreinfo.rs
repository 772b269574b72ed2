//! Reads the structures of an x86-64 guest's kernel from its memory file, as a crash dump tool does.
//!
//! The starting point is the note that Linux keeps for such tools, which its
//! `Documentation/admin-guide/kdump/vmcoreinfo.rst` describes. The guest must have only just booted, so
//! that nothing but the kernel and the guest agent has run in it.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::str::FromStr;

use zerocopy::IntoBytes;

use super::blocks::{BLOCK, BLOCK_PAGES, PAGE, PAGE_BYTES, to_index};

/// The virtual address at which the kernel's image is mapped: `__START_KERNEL_map`.
const KERNEL_TEXT: u64 = 0xffff_ffff_8000_0000;
/// The size of the ELF note's header and name, which come before its text.
const NOTE_HEADER_BYTES: u64 = 24;
/// The low bits of `mem_section.section_mem_map`, which hold flags.
const SECTION_FLAGS: u64 = 63;
/// The flag of a section whose memory is online.
pub const SECTION_IS_ONLINE: u64 = 1 << 2;
const SECTION_BYTES: u64 = 128 << 20;
/// The number of blocks in a section.
pub const SECTION_BLOCKS: u64 = SECTION_BYTES / BLOCK;

/// A guest's kernel, as its memory file shows it.
pub struct GuestKernel<'a> {
    memory: PhysicalMemory<'a>,
    /// The `KEY=VALUE` lines of the vmcoreinfo note.
    note: BTreeMap<String, String>,
}

/// A guest's memory, by physical address.
struct PhysicalMemory<'a> {
    file: &'a File,
    /// The ranges of physical addresses that are RAM. The file holds them end to end.
    regions: Vec<Range<u64>>,
}

/// The kernel's page tables.
struct PageTables {
    /// The physical address of the top table.
    root: u64,
    levels: u32,
}

/// Where a virtual address is in physical memory.
struct Translation {
    physical: u64,
    /// The number of bytes from that address to the end of its page, which may be a huge page.
    contiguous_bytes: u64,
}

fn parse_hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.trim().trim_start_matches("0x"), 16).ok()
}

impl<'a> GuestKernel<'a> {
    /// Finds the note. `iomem` and `vmcoreinfo` are the guest's `/proc/iomem` and `/sys/kernel/vmcoreinfo`.
    pub fn new(file: &'a File, iomem: &str, vmcoreinfo: &str) -> Option<Self> {
        let memory = PhysicalMemory::new(file, iomem)?;
        let note_address = parse_hex(vmcoreinfo.split(' ').next()?)?;
        // The note's text takes a page at the most.
        let mut text = [0; PAGE_BYTES];
        file.read_exact_at(&mut text, memory.file_offset(note_address)? + NOTE_HEADER_BYTES).ok()?;
        let note = String::from_utf8_lossy(&text)
            .lines()
            .filter_map(|line| line.split_once('='))
            .map(|(key, value)| (key.into(), value.into()))
            .collect();
        Some(Self { memory, note })
    }

    /// Returns a decimal value of the note, such as `SIZE(page)`.
    pub fn value<T: FromStr>(&self, key: &str) -> Option<T> {
        self.note.get(key)?.parse().ok()
    }

    /// Returns, for each block of the memory file, the offset in that file of the block's `struct page`s.
    /// A block has no offset if its structures are not contiguous there.
    pub fn page_struct_offsets(&self, struct_bytes: u64) -> Option<Vec<Option<u64>>> {
        if !self.memory.is_aligned(BLOCK) {
            return None;
        }
        let tables = self.page_tables()?;
        let array = self.page_struct_array(&tables)?;
        let offset_for_block = |block_address: u64| {
            let structs = self.memory.translate(&tables, array + block_address / PAGE * struct_bytes)?;
            let is_contiguous = structs.contiguous_bytes >= struct_bytes * BLOCK_PAGES as u64;
            self.memory.file_offset(structs.physical).filter(|_| is_contiguous)
        };
        let blocks = self.memory.regions.iter().flat_map(|region| region.clone().step_by(to_index(BLOCK)));
        Some(blocks.map(offset_for_block).collect())
    }

    /// Returns, for each section of the memory file, the offset in that file of the section's flags.
    pub fn section_offsets(&self) -> Option<Vec<u64>> {
        if !self.memory.is_aligned(SECTION_BYTES) {
            return None;
        }
        let tables = self.page_tables()?;
        let offset_of_flags = |address| {
            let flags = self.section_map_address(&tables, address / SECTION_BYTES)?;
            self.memory.file_offset(flags)
        };
        let sections =
            self.memory.regions.iter().flat_map(|region| region.clone().step_by(to_index(SECTION_BYTES)));
        sections.map(offset_of_flags).collect()
    }

    /// Returns the physical address of a section's `section_mem_map`. The kernel has an array of pointers, each to a page of sections.
    fn section_map_address(&self, tables: &PageTables, section: u64) -> Option<u64> {
        let physical = |address| Some(self.memory.translate(tables, address)?.physical);
        let struct_bytes: u64 = self.value("SIZE(mem_section)")?;
        let per_page = PAGE.checked_div(struct_bytes)?;
        let page = self
            .memory
            .read_word(physical(self.symbol("mem_section")? + section.checked_div(per_page)? * 8)?)?;
        let field_offset: u8 = self.value("OFFSET(mem_section.section_mem_map)")?;
        physical(page + section % per_page * struct_bytes + u64::from(field_offset))
    }

    fn symbol(&self, name: &str) -> Option<u64> {
        parse_hex(self.note.get(&format!("SYMBOL({name})"))?)
    }

    fn page_tables(&self) -> Option<PageTables> {
        let offset_in_kernel = self.symbol("init_top_pgt")?.checked_sub(KERNEL_TEXT)?;
        Some(PageTables {
            root: offset_in_kernel.checked_add_signed(self.value("NUMBER(phys_base)")?)?,
            levels: if self.value("NUMBER(pgtable_l5_enabled)") == Some(1) { 5 } else { 4 },
        })
    }

    /// Returns the virtual address of the one array that holds the `struct page`s of all pages.
    fn page_struct_array(&self, tables: &PageTables) -> Option<u64> {
        Some(self.memory.read_word(self.section_map_address(tables, 0)?)? & !SECTION_FLAGS)
    }
}

impl<'a> PhysicalMemory<'a> {
    /// Firecracker leaves a gap for devices below 4 GiB, whose size differs between its releases. So the
    /// regions above 4 GiB are read from `iomem`, and the rest of the file is the region from address 0.
    fn new(file: &'a File, iomem: &str) -> Option<Self> {
        let parse_ram = |line: &str| {
            let (start, last) = line.strip_suffix(" : System RAM")?.split_once('-')?;
            Some(parse_hex(start)?..parse_hex(last)? + 1)
        };
        let mut regions: Vec<_> =
            iomem.lines().filter_map(parse_ram).filter(|region| region.start >= 1 << 32).collect();
        let high_bytes = regions.iter().map(|region| region.end - region.start).sum();
        let low_bytes = file.metadata().ok()?.len().checked_sub(high_bytes)?;
        regions.insert(0, 0..low_bytes);
        Some(Self { file, regions })
    }

    /// Returns whether each aligned part of the file that has this size is also aligned in physical memory.
    fn is_aligned(&self, bytes: u64) -> bool {
        self.regions.split_last().is_some_and(|(last, others)| {
            last.start % bytes == 0 && others.iter().all(|region| region.end % bytes == 0)
        })
    }

    fn file_offset(&self, physical: u64) -> Option<u64> {
        let index = self.regions.iter().position(|region| region.contains(&physical))?;
        let bytes_before: u64 = self.regions[..index].iter().map(|region| region.end - region.start).sum();
        Some(bytes_before + physical - self.regions[index].start)
    }

    fn read_word(&self, physical: u64) -> Option<u64> {
        let mut word = 0_u64;
        self.file.read_exact_at(word.as_mut_bytes(), self.file_offset(physical)?).ok()?;
        Some(word)
    }

    /// Walks the page tables for a virtual address.
    fn translate(&self, tables: &PageTables, address: u64) -> Option<Translation> {
        const PRESENT: u64 = 1;
        const HUGE: u64 = 1 << 7;
        const ADDRESS_BITS: u64 = 0x000f_ffff_ffff_f000;

        let mut table = tables.root;
        for level in (0..tables.levels).rev() {
            let shift = 12 + 9 * level;
            let index = (address >> shift) & 511;
            let entry = self.read_word(table + index * 8).filter(|entry| entry & PRESENT != 0)?;
            table = entry & ADDRESS_BITS;
            if level == 0 || entry & HUGE != 0 {
                let page_bytes = 1 << shift;
                let within = address % page_bytes;
                let page_start = table - table % page_bytes;
                return Some(Translation {
                    physical: page_start + within,
                    contiguous_bytes: page_bytes - within,
                });
            }
        }
        None
    }
}
