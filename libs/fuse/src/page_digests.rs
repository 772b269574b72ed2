//! Keeps the write-back of a mapped page from undoing what another party has written to that page.
//!
//! A client writes a mapped page back whole, with all the bytes that it once read and never changed. So the
//! server keeps a digest of each page as the client last read or wrote it, and compares that with the file
//! before a write-back. A page that has no digest is always written.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::OwnedFd;

use rustix::io::{Errno, Result, pread};
use xxhash_rust::xxh64::xxh64;

const PAGE_BYTES: usize = 4096;
/// The most digests of all files together. They cover 1 GiB, and take less than 10 MiB.
const MAX_PAGES: usize = 1 << 18;

/// The digests, by node and then by the offset of the page.
#[derive(Default)]
pub struct PageDigests {
    by_node: HashMap<u64, BTreeMap<u64, u64>>,
    /// The number of digests in `by_node`.
    page_count: usize,
}

/// The part of a write that falls within one page.
struct Part<'a> {
    /// The offset of the page in the file.
    page: u64,
    /// The offset of `bytes` in the page.
    start: usize,
    bytes: &'a [u8],
}

/// Returns the offset of the page that includes `offset`.
fn page_of(offset: u64) -> u64 {
    offset - offset % PAGE_BYTES as u64
}

/// Splits the bytes that belong at `offset` at the boundaries of pages.
fn parts(mut offset: u64, mut rest: &[u8]) -> impl Iterator<Item = Part<'_>> {
    std::iter::from_fn(move || {
        let page = page_of(offset);
        let start = usize::try_from(offset - page).ok()?;
        let bytes = rest.split_off(..rest.len().min(PAGE_BYTES - start))?;
        offset = offset.checked_add(bytes.len() as u64)?;
        (!bytes.is_empty()).then_some(Part { page, start, bytes })
    })
}

/// Reads a page. What lies beyond the end of the file reads as zeros, as it does in a mapping.
fn read_page(file: &OwnedFd, page: u64) -> Result<[u8; PAGE_BYTES]> {
    let mut contents = [0; PAGE_BYTES];
    pread(file, &mut contents[..], page)?;
    Ok(contents)
}

fn digest(contents: &[u8]) -> u64 {
    xxh64(contents, 0)
}

impl Part<'_> {
    fn is_whole_page(&self) -> bool {
        self.bytes.len() == PAGE_BYTES
    }

    /// Returns the digest of a page that had `contents` before this part was written to it.
    fn digest_over(&self, mut contents: [u8; PAGE_BYTES]) -> u64 {
        contents[self.start..][..self.bytes.len()].copy_from_slice(self.bytes);
        digest(&contents)
    }
}

impl PageDigests {
    /// Notes that the client asked for `size` bytes for its page cache, and got `bytes`.
    pub fn note_read(&mut self, node: u64, offset: u64, size: u64, bytes: &[u8]) {
        if offset != page_of(offset) {
            return;
        }
        // The pages that lie beyond the end of the file get no new digests.
        self.forget(node, offset, offset.saturating_add(size));
        for part in parts(offset, bytes) {
            self.insert(node, part.page, part.digest_over([0; PAGE_BYTES]));
        }
    }

    /// Has `write` store mapped pages. Fails with `EIO` instead if another party has changed one of them.
    pub fn write_back(
        &mut self,
        file: &OwnedFd,
        node: u64,
        offset: u64,
        bytes: &[u8],
        write: impl FnOnce() -> Result<usize>,
    ) -> Result<usize> {
        for part in parts(offset, bytes) {
            let Some(known) = self.get(node, part.page) else { continue };
            let contents = read_page(file, part.page)?;
            let current = digest(&contents);
            if current != known && current != part.digest_over(contents) {
                return Err(Errno::IO);
            }
        }
        self.write_through(file, node, offset, bytes, write)
    }

    /// Has `write` store bytes that the client also has in its page cache, and updates the digests.
    pub fn write_through(
        &mut self,
        file: &OwnedFd,
        node: u64,
        offset: u64,
        bytes: &[u8],
        write: impl FnOnce() -> Result<usize>,
    ) -> Result<usize> {
        // If another party has changed the rest of a page that is written in part, the client's copy is still
        // out of date afterwards. Such a page keeps its old digest.
        let mut up_to_date = Vec::new();
        for part in parts(offset, bytes).filter(|part| !part.is_whole_page()) {
            let Some(known) = self.get(node, part.page) else { continue };
            let contents = read_page(file, part.page)?;
            if digest(&contents) == known {
                up_to_date.push((part.page, contents));
            }
        }
        let written = write()?;
        for part in parts(offset, &bytes[..written]) {
            if part.is_whole_page() {
                self.insert(node, part.page, digest(part.bytes));
            } else if let Some(&(_, contents)) = up_to_date.iter().find(|(page, _)| *page == part.page) {
                self.insert(node, part.page, part.digest_over(contents));
            } else if written < bytes.len() {
                self.forget(node, part.page, part.page + 1);
            }
        }
        Ok(written)
    }

    /// Forgets the page that includes `offset`, and all later pages.
    pub fn forget_from(&mut self, node: u64, offset: u64) {
        self.forget(node, page_of(offset), u64::MAX);
    }

    /// Forgets the pages that begin at `start` or later, and before `end`.
    fn forget(&mut self, node: u64, start: u64, end: u64) {
        let Some(pages) = self.by_node.get_mut(&node) else { return };
        while let Some((&page, _)) = pages.range(start..end).next() {
            pages.remove(&page);
            self.page_count -= 1;
        }
        if pages.is_empty() {
            self.by_node.remove(&node);
        }
    }

    fn get(&self, node: u64, page: u64) -> Option<u64> {
        self.by_node.get(&node)?.get(&page).copied()
    }

    /// Stores a digest. If there are too many, the file that has the most loses all of its own.
    fn insert(&mut self, node: u64, page: u64, digest: u64) {
        let is_new = self.by_node.entry(node).or_default().insert(page, digest).is_none();
        self.page_count += usize::from(is_new);
        if self.page_count > MAX_PAGES
            && let Some((&largest, _)) = self.by_node.iter().max_by_key(|(_, pages)| pages.len())
        {
            self.forget_from(largest, 0);
        }
    }
}
