//! A guest of three blocks, whose records are in the first and whose kernel is a seeded model.

use std::os::unix::fs::MetadataExt;

use super::*;

const BYTES: u64 = 3 * BLOCK;
const PAGES: usize = 3 * BLOCK_PAGES;
const RECORD_PAGES: usize = PAGES * 64 / 4096;
const MARK: i32 = -7;

struct Guest {
    bytes: Vec<u8>,
    dirty: BTreeSet<usize>,
    free: Vec<bool>,
}

impl Guest {
    fn new() -> Self {
        Self { bytes: vec![0; index(BYTES)], dirty: BTreeSet::new(), free: vec![false; PAGES] }
    }

    fn write(&mut self, at: usize, bytes: &[u8]) {
        self.bytes[at..][..bytes.len()].copy_from_slice(bytes);
        self.dirty.extend(at / 4096..(at + bytes.len()).div_ceil(4096));
    }

    fn mark(&mut self, page: usize, mark: i32, order: u64) {
        self.write(page * 64 + 48, mark.as_bytes());
        self.write(page * 64 + 40, order.as_bytes());
    }

    /// Writes to some of 16 pages, and then frees them all or takes them into use.
    fn step(&mut self, random: &mut fastrand::Rng) {
        let (first, is_freed) = (random.usize(RECORD_PAGES / 16..PAGES / 16) * 16, random.bool());
        for page in (first..first + 16).filter(|&page| self.free[page] || random.bool()).collect::<Vec<_>>() {
            self.write(page * 4096, &[random.u8(..3); 4096]);
        }
        self.mark(first, if is_freed { MARK } else { 0 }, 4);
        self.free[first..first + 16].fill(is_freed);
    }

    fn changes(&mut self) -> File {
        let changes = tempfile::tempfile().unwrap();
        changes.set_len(BYTES).unwrap();
        for page in std::mem::take(&mut self.dirty) {
            changes.write_all_at(&self.bytes[page * 4096..][..4096], offset(0, page)).unwrap();
        }
        changes
    }
}

fn blank() -> Memory {
    let blocks = (0..3).map(|block| Some(block * 64 * BLOCK_PAGES as u64)).collect();
    let map = PageMap { record_bytes: 64, mark_at: 48, mark: MARK, order_at: 40, blocks };
    Memory::blank(tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap(), map, BYTES).unwrap()
}

fn stored(memory: &Memory) -> Vec<u8> {
    let mut bytes = vec![0; index(BYTES)];
    memory.pages.read_exact_at(&mut bytes, 0).unwrap();
    bytes
}

#[test]
fn pages_in_use_are_kept_and_freed_ones_go_even_if_work_is_cut_short_or_repeated() {
    let (mut random, mut guest, memory) = (fastrand::Rng::with_seed(1), Guest::new(), blank());
    for round in 0..40 {
        (0..30).for_each(|_| guest.step(&mut random));
        let changes = guest.changes();
        for _ in 0..random.usize(1..3) {
            let patience = std::cell::Cell::new(random.i32(0..20));
            memory.merge(&changes).unwrap();
            memory.punch_free_pages(|| patience.replace(patience.get() - 1) <= 0).unwrap();
        }
        memory.verify(BYTES).unwrap();
        let stored = stored(&memory);
        let mut pages = stored.chunks(4096).zip(guest.bytes.chunks(4096)).zip(&guest.free);
        assert!(pages.all(|((stored, true_bytes), &free)| free || stored == true_bytes), "round {round}");
    }
    memory.punch_free_pages(|| false).unwrap();
    let held =
        smolder_sparse::extents(&memory.pages, 0..BYTES).flat_map(|extent| extent.unwrap().step_by(4096));
    assert_eq!(held.filter(|&at| guest.free[index(at / PAGE)]).count(), 0);
    assert!(guest.free.iter().filter(|&&free| free).count() > 1000);
}

#[test]
fn forged_records_free_nothing_beyond_their_block() {
    let (mut guest, memory) = (Guest::new(), blank());
    guest.write(BLOCK_PAGES * 4096, &vec![1; 2 * BLOCK_PAGES * 4096]);
    for (page, order) in [(1024, 11), (1025, 10), (2047, 1), (2048, u64::MAX)] {
        guest.mark(page, MARK, order);
    }
    memory.merge(&guest.changes()).and_then(|()| memory.punch_free_pages(|| false)).unwrap();
    assert!(stored(&memory) == guest.bytes);
}

#[test]
fn a_changed_byte_a_lost_page_and_a_cut_are_each_noticed() {
    type Damage = fn(&File);
    let damages: [(Damage, &str); 3] = [
        (|file| file.write_all_at(&[9], BLOCK + 5000).unwrap(), "the page at byte 4198400 does not match"),
        (|file| file.write_all_at(&[0; 4096], BLOCK).unwrap(), "the page at byte 4194304 does not match"),
        (|file| file.set_len(2 * BLOCK).unwrap(), "it or its checksums have the wrong length"),
    ];
    for (damage, message) in damages {
        let (mut guest, memory) = (Guest::new(), blank());
        guest.write(index(BLOCK), &[1; 8192]);
        memory.merge(&guest.changes()).unwrap();
        damage(&memory.pages);
        assert!(memory.verify(BYTES).unwrap_err().to_string().starts_with(message));
    }
}

#[test]
fn a_page_that_is_as_it_was_is_not_written() {
    let (mut guest, memory) = (Guest::new(), blank());
    guest.write(index(BLOCK), &[1; 8192]);
    let changes = guest.changes();
    memory.merge(&changes).unwrap();
    memory.pages.set_modified(std::time::UNIX_EPOCH).unwrap();
    memory.merge(&changes).unwrap();
    assert_eq!(memory.pages.metadata().unwrap().mtime(), 0);
}

#[test]
fn what_a_process_has_mapped_in_is_recorded() {
    let program = File::open("/proc/self/exe").unwrap();
    let touched = working_set::record(std::process::id(), &program).unwrap();
    let length = program.metadata().unwrap().len().next_multiple_of(PAGE);
    assert!(!touched.is_empty() && touched.iter().all(|range| range.end <= length));
    assert_eq!(working_set::record(std::process::id(), &blank().pages).unwrap(), []);
}
