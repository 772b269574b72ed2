//! Reads an export, which is not trusted, into a temporary checkpoint.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use smolder_config::Config;
use smolder_confine::{Access, Fd, Output};
use smolder_firecracker::Version;
use smolder_store::integrity;
use smolder_store::reserve::Reserve;

use super::format::{MAX_HEADER_BYTES, read_first_line, read_part};
use super::header::Header;
use super::unpacker::Unpacker;
use crate::checkpoint::Checkpoint;
use crate::files::dir::{Dir, make_readonly};
use crate::files::{DIFF, DISK, MODULES, SHARES, SPILL, archive_name, image_disk_name, writable_disk_name};
use crate::record::Guest;

const COPY_BUFFER_BYTES: usize = 256 << 10;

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
        let mut unpacker = Unpacker::new(self.frame, files.dir(), config, page_bytes, progress);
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
