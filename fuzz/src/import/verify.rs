//! Checks an imported checkpoint against the export that it came from.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use serde_json::{Value, json};
use smolder_config::{Config, MIB};
use smolder_vm_snapshot::{Checkpoint, archive};

const ZERO_PAGE: [u8; 4096] = [0; 4096];

/// The contents of an export's frame that have not been read yet.
struct Frame<'a>(&'a [u8]);

impl<'a> Frame<'a> {
    fn number(&mut self) -> u64 {
        u64::from_le_bytes(self.0.split_off(..8).unwrap().try_into().unwrap())
    }

    fn part(&mut self) -> &'a [u8] {
        let length = self.number().try_into().unwrap();
        self.0.split_off(..length).unwrap()
    }

    /// Reads the runs of one file, and returns its pages that are not zeros, by offset.
    fn pages(&mut self) -> BTreeMap<u64, &'a [u8]> {
        let mut pages = BTreeMap::new();
        while let run @ [_, ..] = self.part() {
            let offsets = (self.number()..).step_by(4096);
            pages.extend(offsets.zip(run.chunks(4096)).filter(|(_, page)| *page != ZERO_PAGE));
        }
        pages
    }
}

/// Returns the names of a directory's entries, sorted.
pub fn sorted_names(dir: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// Asserts that `checkpoint` is within the limits, holds what the frame had before any damage to the
/// compressed file, and can be loaded and exported again.
pub fn verify(checkpoint: Checkpoint, frame_contents: &[u8], config: &Config) {
    check_limits(&checkpoint, config);
    check_contents(&checkpoint, Frame(frame_contents));
    checkpoint.files.verify().unwrap();
    let mut exported = Vec::new();
    archive::write(checkpoint, "a", &mut exported, |_, _| {}).unwrap();
    archive::Reader::open(super::file_with(&exported)).unwrap();
}

fn check_limits(checkpoint: &Checkpoint, config: &Config) {
    let files = &checkpoint.files;
    let guest = checkpoint.record().unwrap().guest;
    let manifest = files.manifest().unwrap();
    assert!(guest.task.is_empty() && guest.pod_container.is_none() && manifest.pod_slots == 0);
    assert!((1..=config.limits.cpus).contains(&manifest.cpus));
    let largest = u64::from(checkpoint.record().unwrap().vm_size(&manifest).max_memory_mib()) * MIB;
    assert!(
        (128 * MIB..=config.limits.memory.0).contains(&largest)
            && manifest.memory_bytes() <= largest + largest / 64
    );

    let allocated_bytes = |name: &String| files.path(name).metadata().unwrap().blocks() * 512;
    let total: u64 = sorted_names(&files.0).iter().filter(|name| *name != "disk").map(allocated_bytes).sum();
    assert!(total <= config.limits.checkpoints.unwrap().0);
}

fn check_contents(checkpoint: &Checkpoint, mut frame: Frame) {
    let files = &checkpoint.files;
    let header: Value = serde_json::from_slice(frame.part()).unwrap_or_default();
    for name in ["vmstate", "shares"] {
        assert!(fs::read(files.path(name)).unwrap_or_default() == frame.part(), "{name} differs");
    }
    // With a page map, an import leaves out the pages that the guest had freed.
    let may_lack_pages = header["map"]["blocks"] != json!([]);
    check_pages(&files.memory_path(), &frame.pages(), may_lack_pages);
    for index in 0..files.manifest().unwrap().writable_disks {
        check_pages(&files.writable_disk(index), &frame.pages(), false);
    }
}

/// Asserts that the sparse file at `path` has the `sent` pages, and no other data.
fn check_pages(path: &Path, sent: &BTreeMap<u64, &[u8]>, may_lack_pages: bool) {
    let file = File::open(path).unwrap();
    let mut stored = BTreeMap::new();
    for offset in smolder_sparse::extents(&file, 0..u64::MAX).flat_map(|extent| extent.unwrap().step_by(4096))
    {
        file.read_exact_at(stored.entry(offset).or_insert(ZERO_PAGE), offset).unwrap();
    }
    // A filesystem whose holes are larger than a page stores zeros around the data, but only there.
    assert!(stored.is_empty() || !sent.is_empty(), "zeros take space");
    stored.retain(|_, page| *page != ZERO_PAGE);
    assert!(stored.iter().all(|(offset, page)| sent.get(offset) == Some(&&page[..])), "a page differs");
    assert!(stored.len() == sent.len() || may_lack_pages, "a page is missing");
}
