//! Tests of the memory file, against a model of a guest that has three blocks of memory and keeps its
//! `struct page`s at the start of the first.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};

use serde_json::json;
use zerocopy::IntoBytes;

use super::blocks::{BLOCK, BLOCK_PAGES, PAGE, PAGE_BYTES, pages_to_bytes, to_index};
use super::{ChangedPages, Memory, PageMap, ProcessMemory, working_set};

const BYTES: u64 = 3 * BLOCK;
const PAGES: usize = 3 * BLOCK_PAGES;
/// The layout of the model's `struct page`.
const STRUCT_BYTES: usize = 64;
const MARKER_OFFSET: usize = 48;
const ORDER_OFFSET: usize = 40;
const BUDDY_MARKER: i32 = -7;
/// The number of pages that the `struct page`s take.
const STRUCT_PAGES: usize = PAGES * STRUCT_BYTES / PAGE_BYTES;

struct Guest {
    bytes: Vec<u8>,
    dirty: BTreeSet<usize>,
    free: Vec<bool>,
}

impl Guest {
    fn new() -> Self {
        Self { bytes: vec![0; to_index(BYTES)], dirty: BTreeSet::new(), free: vec![false; PAGES] }
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.bytes[offset..][..bytes.len()].copy_from_slice(bytes);
        self.dirty.extend(offset / PAGE_BYTES..(offset + bytes.len()).div_ceil(PAGE_BYTES));
    }

    fn set_page_struct(&mut self, page: usize, marker: i32, order: u64) {
        self.write(page * STRUCT_BYTES + MARKER_OFFSET, marker.as_bytes());
        self.write(page * STRUCT_BYTES + ORDER_OFFSET, order.as_bytes());
    }

    /// Writes to some pages of a run of 16, and then either frees the run or takes it into use.
    fn step(&mut self, random: &mut fastrand::Rng) {
        let first = random.usize(STRUCT_PAGES / 16..PAGES / 16) * 16;
        let is_freed = random.bool();
        let written: Vec<_> = (first..first + 16).filter(|&page| self.free[page] || random.bool()).collect();
        for page in written {
            self.write(page * PAGE_BYTES, &[random.u8(..3); PAGE_BYTES]);
        }
        self.set_page_struct(first, if is_freed { BUDDY_MARKER } else { 0 }, 4);
        self.free[first..first + 16].fill(is_freed);
    }

    /// Returns a diff file of the pages that were written since the last call.
    fn take_diff(&mut self) -> File {
        let diff = tempfile::tempfile().unwrap();
        diff.set_len(BYTES).unwrap();
        for page in std::mem::take(&mut self.dirty) {
            diff.write_all_at(&self.bytes[page * PAGE_BYTES..][..PAGE_BYTES], pages_to_bytes(page)).unwrap();
        }
        diff
    }
}

/// Returns the model's page map as it is stored.
fn page_map_json() -> serde_json::Value {
    let blocks = [0, 1, 2].map(|block| block * STRUCT_BYTES * BLOCK_PAGES);
    json!({
        "record_bytes": STRUCT_BYTES, "mark_at": MARKER_OFFSET, "mark": BUDDY_MARKER,
        "order_at": ORDER_OFFSET, "blocks": blocks, "is_init_on_free_off": true,
    })
}

fn blank_memory() -> Memory {
    let map = serde_json::from_value(page_map_json()).unwrap();
    Memory::blank(tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap(), map, BYTES).unwrap()
}

fn stored_bytes(memory: &Memory) -> Vec<u8> {
    let mut bytes = vec![0; to_index(BYTES)];
    memory.pages.read_exact_at(&mut bytes, 0).unwrap();
    bytes
}

#[test]
fn pages_in_use_are_kept_and_free_ones_punched_even_if_work_is_interrupted_or_repeated() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut guest = Guest::new();
    let memory = blank_memory();
    for round in 0..40 {
        (0..30).for_each(|_| guest.step(&mut random));
        let diff = guest.take_diff();
        for _ in 0..random.usize(1..3) {
            let steps_left = Cell::new(random.i32(0..20));
            memory.merge(&diff).unwrap();
            memory.punch_free_pages(|| steps_left.replace(steps_left.get() - 1) <= 0).unwrap();
        }
        memory.verify(BYTES).unwrap();
        let stored = stored_bytes(&memory);
        let mut pages = stored.chunks(PAGE_BYTES).zip(guest.bytes.chunks(PAGE_BYTES)).zip(&guest.free);
        assert!(pages.all(|((stored, expected), &is_free)| is_free || stored == expected), "round {round}");
    }

    memory.punch_free_pages(|| false).unwrap();
    let extents = smolder_sparse::extents(&memory.pages, 0..BYTES);
    let allocated = extents.flat_map(|extent| extent.unwrap().step_by(PAGE_BYTES));
    assert_eq!(allocated.filter(|&offset| guest.free[to_index(offset / PAGE)]).count(), 0);
    assert!(guest.free.iter().filter(|&&is_free| is_free).count() > 1000);
}

/// Maps `file` as Firecracker does, for as long as this process lives, and returns the address.
#[expect(unsafe_code)]
fn map_privately(file: &File) -> u64 {
    use rustix::mm::{MapFlags, ProtFlags, mmap};
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel chooses an unused address, and no reference to the mapping is ever made.
    unsafe { mmap(std::ptr::null_mut(), to_index(BYTES), access, MapFlags::PRIVATE, file, 0) }.unwrap() as u64
}

#[test]
fn the_changed_pages_turn_the_original_memory_into_the_present_one() {
    let mut random = fastrand::Rng::with_seed(2);
    let mut guest = Guest::new();
    (0..300).for_each(|_| guest.step(&mut random));
    let memory = blank_memory();
    memory.merge(&guest.take_diff()).unwrap();
    let first_bytes = stored_bytes(&memory);
    let mut changed = ChangedPages::default();
    for round in 0..12 {
        (0..20).for_each(|_| guest.step(&mut random));
        let diff = guest.take_diff();
        changed.add(&diff).unwrap();
        memory.merge(&diff).unwrap();
        // A page of zeros that is in use may be a hole too, as it is after a fetch from the bucket.
        memory.punch_free_pages(|| false).and_then(|()| memory.punch_zero_pages()).unwrap();
        changed.remove_freed(&memory).unwrap();
        let pages_in_use = guest.free.iter().filter(|&&is_free| !is_free).count();
        assert!(changed.bytes() < pages_to_bytes(pages_in_use));

        let original = tempfile::tempfile().unwrap();
        original.write_all_at(&first_bytes, 0).unwrap();
        let process = ProcessMemory::open(std::process::id()).unwrap();
        let copy = || changed.copy_into_process(&memory.pages, &process, &original);
        assert!(copy().is_err(), "the file is not mapped yet");
        let address = map_privately(&original);
        copy().unwrap();
        assert!(copy().is_err(), "the first copy has touched the mapping");

        let mut mapped = vec![0; to_index(BYTES)];
        File::open("/proc/self/mem").unwrap().read_exact_at(&mut mapped, address).unwrap();
        let mut pages = mapped.chunks(PAGE_BYTES).zip(guest.bytes.chunks(PAGE_BYTES)).zip(&guest.free);
        assert!(pages.all(|((mapped, expected), &is_free)| is_free || mapped == expected), "round {round}");
    }
}

/// A kernel with `init_on_free` zeroes a page when it frees it, and hands the page out without another write.
#[test]
fn a_guest_of_the_release_finds_zeros_in_the_pages_that_it_has_freed() {
    let mut released_map = page_map_json();
    released_map.as_object_mut().unwrap().remove("is_init_on_free_off");
    let Memory { pages, checksums, .. } = blank_memory();
    let memory = Memory::new(pages, checksums, serde_json::from_value(released_map).unwrap());

    let mut guest = Guest::new();
    guest.write(to_index(BLOCK), &[1; 2 * PAGE_BYTES]);
    memory.merge(&guest.take_diff()).unwrap();
    guest.write(to_index(BLOCK), &[0; 2 * PAGE_BYTES]);
    guest.set_page_struct(BLOCK_PAGES, BUDDY_MARKER, 1);
    memory.merge(&guest.take_diff()).unwrap();
    guest.set_page_struct(BLOCK_PAGES, 0, 0);
    memory.merge(&guest.take_diff()).unwrap();

    memory.verify(BYTES).unwrap();
    assert!(stored_bytes(&memory) == guest.bytes);
}

#[test]
fn forged_page_structs_free_nothing_beyond_their_block() {
    let mut guest = Guest::new();
    guest.write(to_index(BLOCK), &vec![1; to_index(2 * BLOCK)]);
    for (page, order) in [(1024, 11), (1025, 10), (2047, 1), (2048, u64::MAX)] {
        guest.set_page_struct(page, BUDDY_MARKER, order);
    }
    let memory = blank_memory();
    memory.merge(&guest.take_diff()).unwrap();
    memory.punch_free_pages(|| false).unwrap();
    assert!(stored_bytes(&memory) == guest.bytes);
}

#[test]
fn a_changed_byte_a_lost_page_and_a_truncation_are_each_noticed() {
    type Damage = fn(&File);
    let damages: [(Damage, &str); 3] = [
        (|file| file.write_all_at(&[9], BLOCK + 5000).unwrap(), "the page at byte 4198400 does not match"),
        (|file| file.write_all_at(&[0; 4096], BLOCK).unwrap(), "the page at byte 4194304 does not match"),
        (|file| file.set_len(2 * BLOCK).unwrap(), "the memory or its checksums have the wrong length"),
    ];
    for (damage, message) in damages {
        let mut guest = Guest::new();
        guest.write(to_index(BLOCK), &[1; 8192]);
        let memory = blank_memory();
        memory.merge(&guest.take_diff()).unwrap();
        damage(&memory.pages);
        assert!(memory.verify(BYTES).unwrap_err().to_string().starts_with(message));
    }
}

#[test]
fn an_unchanged_page_is_not_written() {
    let mut guest = Guest::new();
    guest.write(to_index(BLOCK), &[1; 8192]);
    let diff = guest.take_diff();
    let memory = blank_memory();
    memory.merge(&diff).unwrap();
    memory.pages.set_modified(std::time::UNIX_EPOCH).unwrap();
    memory.merge(&diff).unwrap();
    assert_eq!(memory.pages.metadata().unwrap().mtime(), 0);
}

#[test]
fn the_page_map_is_found_through_the_note_and_the_page_tables() {
    // The model's kernel is in its second block, and maps all of memory at `DIRECT` by one page of 1 GiB.
    const DIRECT: u64 = 0xffff_8880_0000_0000;
    let [top_table, huge_table, section_pointer, section, note] = [0, 1, 2, 3, 4].map(|n| BLOCK + n * PAGE);
    let mut guest = Guest::new();
    for (address, word) in [
        (top_table + ((DIRECT >> 39) & 511) * 8, huge_table | 1),
        (huge_table, (1 << 7) | 1),
        (section_pointer, DIRECT + section),
        (section + 8, DIRECT | 0xf),
    ] {
        guest.write(to_index(address), word.as_bytes());
    }
    let text = format!(
        "SYMBOL(init_top_pgt)={:x}\nNUMBER(phys_base)=-4096\nSYMBOL(mem_section)={:x}\n\
         SIZE(mem_section)=16\nOFFSET(mem_section.section_mem_map)=8\nSIZE(page)={STRUCT_BYTES}\n\
         OFFSET(page._mapcount)={MARKER_OFFSET}\nOFFSET(page.private)={ORDER_OFFSET}\n\
         NUMBER(PAGE_BUDDY_MAPCOUNT_VALUE)={BUDDY_MARKER}\n",
        0xffff_ffff_8000_0000 + top_table + 4096,
        DIRECT + section_pointer,
    );
    guest.write(to_index(note + 24), text.as_bytes());
    guest.set_page_struct(2 * BLOCK_PAGES, BUDDY_MARKER, 10);
    let memory = guest.take_diff();

    let probe = |free_kib: u64| {
        let files = BTreeMap::from([
            ("/proc/iomem".into(), "00100000-00bfffff : System RAM\n".into()),
            ("/proc/meminfo".into(), format!("MemFree: {free_kib} kB\n")),
            ("/sys/kernel/vmcoreinfo".into(), format!("{note:#x} 1024\n")),
        ]);
        PageMap::from_vmcoreinfo(&memory, &files, 0).map(|map| serde_json::to_value(map).unwrap())
    };
    assert_eq!(probe(4096), Ok(page_map_json()));
    assert!(probe(32 << 10).unwrap_err().ends_with("its records show 4194304"));
}

#[test]
fn the_working_set_is_what_a_process_has_faulted_in() {
    let program = File::open("/proc/self/exe").unwrap();
    let ranges = working_set::record(std::process::id(), &program).unwrap();
    let length = program.metadata().unwrap().len().next_multiple_of(PAGE);
    assert!(!ranges.is_empty() && ranges.iter().all(|range| range.end <= length));
    assert_eq!(working_set::record(std::process::id(), &blank_memory().pages).unwrap(), []);
}
