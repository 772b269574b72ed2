//! Writes the parts of a frame, which is not trusted, to files.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use smolder_config::{Config, Limits, MIB};
use smolder_store::reserve::Reserve;

use super::format::{damaged, read_part, read_run};
use crate::error::CheckpointError;
use crate::files::dir::{Dir, make_readonly};
use crate::files::{SHARES, STATE};
use crate::memory::PAGE;

/// Firecracker loads no larger state.
const MAX_VM_STATE_BYTES: u64 = 10_000_000;
const MAX_SHARES_STATE_BYTES: u64 = 256 * MIB;

/// Writes the parts after the header to files, within the bounds that the header and the configuration set.
pub struct Unpacker<'a, F, P> {
    frame: F,
    dir: Dir<'a>,
    limits: &'a Limits,
    reserve: Reserve,
    /// The bytes that have been written to files so far.
    stored_bytes: u64,
    max_page_bytes: u64,
    /// The bytes of pages that have been read so far, including pages of zeros.
    page_bytes: u64,
    progress: P,
}

impl<'a, F: Read, P: FnMut(u64, u64)> Unpacker<'a, F, P> {
    /// Takes a frame whose header has been read, and which may have `max_page_bytes` in its runs.
    pub fn new(frame: F, dir: Dir<'a>, config: &'a Config, max_page_bytes: u64, progress: P) -> Self {
        let reserve = Reserve::new(config);
        Self {
            frame,
            dir,
            limits: &config.limits,
            reserve,
            stored_bytes: 0,
            max_page_bytes,
            page_bytes: 0,
            progress,
        }
    }

    /// Unpacks the VM's state and, if there is one, the file server's.
    pub fn unpack_states(&mut self) -> io::Result<()> {
        let vm_state = read_part(&mut self.frame, MAX_VM_STATE_BYTES)?;
        let shares_state = read_part(&mut self.frame, MAX_SHARES_STATE_BYTES)?;
        self.charge(vm_state.len() + shares_state.len())?;
        self.dir.write_synced(STATE, &vm_state)?;
        if !shares_state.is_empty() {
            self.dir.write_synced(SHARES, &shares_state)?;
        }
        Ok(())
    }

    /// Creates the file `name` with this length, and fills it with the next list of runs.
    pub fn unpack_sparse_file(&mut self, name: &str, length: u64) -> io::Result<File> {
        let file = self.dir.create(name)?;
        file.set_len(length)?;
        self.read_runs(length, |unpacker, offset, pages| {
            unpacker.reserve.check_free_space()?;
            for (data_offset, data) in without_zero_pages(pages, offset) {
                unpacker.charge(data.len())?;
                file.write_all_at(data, data_offset)?;
            }
            Ok(())
        })?;
        Ok(file)
    }

    pub fn unpack_readonly_file(&mut self, name: &str, length: u64) -> io::Result<()> {
        let file = self.unpack_sparse_file(name, length)?;
        make_readonly(&file)?;
        file.sync_all()
    }

    /// Checks each run in the next list, which is for a file of this length, and passes it to `take` with its offset.
    pub fn read_runs(
        &mut self,
        length: u64,
        take: impl Fn(&mut Self, u64, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut previous_end = 0;
        while let Some((offset, pages)) = read_run(&mut self.frame)? {
            let run_bytes = pages.len() as u64;
            self.page_bytes += run_bytes;
            let is_valid = offset >= previous_end
                && offset.is_multiple_of(PAGE)
                && run_bytes.is_multiple_of(PAGE)
                && offset.checked_add(run_bytes).is_some_and(|end| end <= length)
                && self.page_bytes <= self.max_page_bytes;
            if !is_valid {
                return Err(damaged("a run of pages is out of place"));
            }
            take(self, offset, &pages)?;
            previous_end = offset + run_bytes;
            (self.progress)(self.page_bytes, self.max_page_bytes);
        }
        Ok(())
    }

    /// Reads to the end of the frame, which is where zstd verifies the frame's checksum.
    pub fn finish(mut self) -> io::Result<()> {
        if self.frame.read(&mut [0]).map_err(damaged)? > 0 {
            return Err(damaged("something follows its end"));
        }
        Ok(())
    }

    /// Counts bytes that are about to be written, and fails if they exceed a limit.
    fn charge(&mut self, bytes: usize) -> Result<(), CheckpointError> {
        self.stored_bytes += bytes as u64;
        for (key, limit) in
            [("import_size", Some(self.limits.import_size)), ("checkpoints", self.limits.checkpoints)]
        {
            if let Some(limit) = limit.filter(|limit| self.stored_bytes > limit.0) {
                return Err(CheckpointError::ImportOverQuota { key, limit });
            }
        }
        Ok(())
    }
}

/// Returns the parts of a run that are not pages of zeros, each with its offset. Zeros compress to almost
/// nothing, so a small export could otherwise fill the disk. The holes of a new file read as zeros anyway.
pub fn without_zero_pages(pages: &[u8], offset: u64) -> impl Iterator<Item = (u64, &[u8])> {
    let is_zero = |page: &[u8; 4096]| *page == [0; 4096];
    let (pages, _) = pages.as_chunks();
    let mut next_offset = offset;
    pages.chunk_by(move |a, b| is_zero(a) == is_zero(b)).filter_map(move |group| {
        let bytes = group.as_flattened();
        let group_offset = next_offset;
        next_offset += bytes.len() as u64;
        (!is_zero(&group[0])).then_some((group_offset, bytes))
    })
}
