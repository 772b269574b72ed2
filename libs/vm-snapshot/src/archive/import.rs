//! Reads an export, which is not trusted, into a temporary checkpoint.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use smolder_config::{Config, Limits, MIB};
use smolder_confine::{Access, Fd, Output};
use smolder_firecracker::Version;
use smolder_store::integrity;
use smolder_store::reserve::Reserve;

use super::format::{damaged, read_first_line, read_part, read_run};
use super::header::Header;
use crate::checkpoint::Checkpoint;
use crate::error::CheckpointError;
use crate::files::dir::{Dir, make_readonly};
use crate::files::{
    DIFF, DISK, MODULES, SHARES, SPILL, STATE, archive_name, image_disk_name, writable_disk_name,
};
use crate::memory::PAGE;
use crate::record::Guest;

const COPY_BUFFER_BYTES: usize = 256 << 10;
const MAX_HEADER_BYTES: u64 = 8 * MIB;
/// Firecracker loads no larger state.
const MAX_VM_STATE_BYTES: u64 = 10_000_000;
const MAX_SHARES_STATE_BYTES: u64 = 256 * MIB;

/// An export whose header has been read. `F` is the rest of its frame, decompressed.
pub struct Reader<F> {
    /// The header. An importer may change its record before it calls [`Self::unpack`].
    pub header: Header,
    frame: F,
}

impl Reader<Output> {
    /// Reads an export as far as the end of its header. A parser process decompresses it.
    pub fn open(mut input: File) -> io::Result<Self> {
        read_first_line(&mut input)?;
        Self::from_frame(smolder_confine::stream(Access::Files, Fd::from(input), |(input, pipe)| {
            let frame = zstd::Decoder::new(&*input)?;
            io::copy(&mut BufReader::with_capacity(COPY_BUFFER_BYTES, frame), &mut &*pipe).map(drop)
        })?)
    }
}

impl<F: Read> Reader<F> {
    /// Reads the header from a frame that is not compressed.
    pub fn from_frame(mut frame: F) -> io::Result<Self> {
        let header = Header::parse(&read_part(&mut frame, MAX_HEADER_BYTES)?)?;
        Ok(Self { header, frame })
    }

    /// Reads the rest of the export into `temporary`, which is loadable only if this succeeds.
    ///
    /// The caller must have found no [`Header::mismatches`]. `disk` is the host's disk of the checkpoint's
    /// image, and is `None` only for a pod state.
    /// `progress` is told how many bytes of pages have been read, and how many there are at the most.
    pub fn unpack(
        self,
        temporary: &Checkpoint,
        config: &Config,
        disk: Option<&Path>,
        progress: impl FnMut(u64, u64),
    ) -> io::Result<()> {
        let Header {
            mut record,
            mut manifest,
            map,
            page_bytes,
            writable_disk_bytes,
            spill_bytes,
            modules_bytes,
            pod_file_bytes,
            shares_state_bytes,
            ..
        } = self.header;
        let files = &temporary.files;
        let mut unpacker = Unpacker {
            frame: self.frame,
            dir: files.dir(),
            limits: &config.limits,
            reserve: Reserve::new(config),
            stored_bytes: 0,
            max_page_bytes: page_bytes,
            page_bytes: 0,
            progress,
        };
        unpacker.unpack_states()?;
        // The memory arrives as a diff file. That needs no sync, because its merge is synced.
        let diff_bytes =
            unpacker.unpack_sparse_file(DIFF, manifest.memory_bytes())?.metadata()?.blocks() * 512;
        for (index, length) in (0..).zip(writable_disk_bytes) {
            unpacker.unpack_sparse_file(&writable_disk_name(index), length)?.sync_all()?;
        }
        if let Some(length) = spill_bytes {
            unpacker.unpack_sparse_file(SPILL, length)?.sync_all()?;
        }
        if let Some(length) = modules_bytes {
            if files.dir().has(MODULES) {
                unpacker.read_runs(length, |_, _, _| Ok(()))?;
            } else {
                unpacker.unpack_readonly_file(MODULES, length)?;
            }
        }
        let pod_file_names = [DISK.to_owned()].into_iter().chain((0..).map(archive_name));
        for (name, length) in pod_file_names.zip(pod_file_bytes) {
            unpacker.unpack_readonly_file(&name, length)?;
        }
        if let Some(length) = shares_state_bytes {
            unpacker.unpack_sparse_file(SHARES, length)?.sync_all()?;
        }
        unpacker.finish()?;

        files.copy_programs(&config.paths)?;
        manifest.firecracker = Version::of(&config.paths.firecracker).map_err(io::Error::other)?;
        link_image_disks(files.dir(), &record.guest, manifest.pod_slots, disk)?;
        // The merge copies the diff file.
        Reserve::new(config).check_free_space_for(diff_bytes)?;
        files.init_base(&manifest, map)?;
        // A task that took the checkpoint for its own would skip the checks that it makes of another's.
        record.guest.task.clear();
        temporary.write_record(&record)
    }
}

/// Links the host's `disk` into the slot of the record's image. A pod's other slots get empty files, so that the guest cannot
/// read another image's bytes from them.
fn link_image_disks(dir: Dir, guest: &Guest, pod_slots: u32, disk: Option<&Path>) -> io::Result<()> {
    if guest.is_pod() {
        integrity::record(&dir.open(DISK)?)?;
    }
    for slot in 1..=pod_slots {
        make_readonly(&dir.create(&image_disk_name(slot))?)?;
    }
    if guest.pod_state.is_some() {
        return Ok(());
    }
    dir.link(disk.ok_or(io::ErrorKind::InvalidInput)?, &image_disk_name(guest.image_slot()))
}

/// Writes the parts after the header to files, within the bounds that the header and the configuration set.
struct Unpacker<'a, F, P> {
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

impl<F: Read, P: FnMut(u64, u64)> Unpacker<'_, F, P> {
    /// Unpacks the VM's state and, if there is one, the file server's.
    fn unpack_states(&mut self) -> io::Result<()> {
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
    fn unpack_sparse_file(&mut self, name: &str, length: u64) -> io::Result<File> {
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

    fn unpack_readonly_file(&mut self, name: &str, length: u64) -> io::Result<()> {
        let file = self.unpack_sparse_file(name, length)?;
        make_readonly(&file)?;
        file.sync_all()
    }

    /// Checks each run in the next list, which is for a file of this length, and passes it to `take` with its offset.
    fn read_runs(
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
    fn finish(mut self) -> io::Result<()> {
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
