//! Writes a checkpoint as an export.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::format::{MAX_RUN_BYTES, end_runs, write_first_line, write_part, write_run};
use super::header::{Header, disk_sha256};
use crate::checkpoint::Checkpoint;
use crate::files::{DISK, MODULES, SHARES, SPILL, STATE, archive_name, state};
use crate::manifest::Manifest;
use crate::memory::{Memory, PAGE, PageMap};
use crate::record::Record;

/// All that an export needs of a checkpoint, read or held open, so that the checkpoint may be removed.
struct Contents {
    record: Record,
    manifest: Manifest,
    map: PageMap,
    vm_state: Vec<u8>,
    /// The file server's state is in `shares_file` if its length is a whole number of pages, and otherwise in `shares_state`.
    shares_state: Vec<u8>,
    shares_file: Option<File>,
    memory: Memory,
    image_disk: File,
    writable_disks: Vec<File>,
    spill: Option<File>,
    modules: Option<File>,
    pod_files: Vec<File>,
}

impl Contents {
    /// Takes the contents of a checkpoint and releases its lock, so that a slow reader of the export delays
    /// nobody.
    fn take(checkpoint: Checkpoint) -> io::Result<Self> {
        let mut record = checkpoint.record()?;
        checkpoint.make_loadable()?;

        let files = &checkpoint.files;
        let mut pod_file_names = Vec::from_iter(record.guest.is_pod().then(|| DISK.to_owned()));
        if let Some(state) = &mut record.guest.pod_state {
            pod_file_names.extend((0..state.archives).map(archive_name));
            for container in
                state.containers.iter_mut().filter(|container| container.absent_disk_sha256.is_none())
            {
                container.absent_disk_sha256 =
                    Some(disk_sha256(&File::open(files.image_disk(container.number))?)?);
            }
        }
        let manifest = files.manifest()?;
        let (shares_state, shares_file) = match File::open(files.path(SHARES)) {
            Err(error) if error.kind() == ErrorKind::NotFound => (Vec::new(), None),
            Ok(file) if file.metadata()?.len().is_multiple_of(PAGE) => (Vec::new(), Some(file)),
            _ => (fs::read(files.path(SHARES))?, None),
        };
        let writable_disks = (0..manifest.writable_disks)
            .map(|index| File::open(files.writable_disk(index)))
            .collect::<io::Result<_>>()?;
        Ok(Self {
            modules: manifest.has_modules.then(|| File::open(files.path(MODULES))).transpose()?,
            pod_files: pod_file_names
                .iter()
                .map(|name| File::open(files.path(name)))
                .collect::<io::Result<_>>()?,
            image_disk: File::open(files.image_disk(record.guest.image_slot()))?,
            record,
            manifest,
            map: state::page_map(files.dir())?,
            vm_state: fs::read(files.path(STATE))?,
            shares_state,
            shares_file,
            memory: files.memory()?,
            writable_disks,
            spill: files.path(SPILL).exists().then(|| File::open(files.path(SPILL))).transpose()?,
        })
    }
}

/// Takes the contents of an export, in order.
pub trait Sink {
    /// Takes the first three parts of the frame: the header and the two states. The runs that follow have at most
    /// `page_bytes` in all.
    fn head(&mut self, bytes: &[u8], page_bytes: u64) -> io::Result<()>;
    /// Takes the next run of pages of the current file.
    fn run(&mut self, offset: u64, pages: &[u8]) -> io::Result<()>;
    /// Ends the current file. The first file is the guest's memory, and the disks follow.
    fn end_file(&mut self) -> io::Result<()>;
}

/// Writes the frame of an export.
pub(super) struct FrameSink<W, P> {
    frame: W,
    progress: P,
    done_bytes: u64,
    page_bytes: u64,
}

impl<W, P> FrameSink<W, P> {
    pub fn new(frame: W, progress: P) -> Self {
        Self { frame, progress, done_bytes: 0, page_bytes: 0 }
    }
}

impl<W: Write, P: FnMut(u64, u64)> Sink for FrameSink<W, P> {
    fn head(&mut self, bytes: &[u8], page_bytes: u64) -> io::Result<()> {
        self.page_bytes = page_bytes;
        self.frame.write_all(bytes)
    }

    fn run(&mut self, offset: u64, pages: &[u8]) -> io::Result<()> {
        self.done_bytes += pages.len() as u64;
        (self.progress)(self.done_bytes, self.page_bytes);
        write_run(&mut self.frame, offset, pages)
    }

    fn end_file(&mut self) -> io::Result<()> {
        end_runs(&mut self.frame)
    }
}

/// Writes `checkpoint` to `output` as an export that bears the name `name`. `progress` is told how many
/// bytes of pages have been written, and how many there are at the most.
pub fn write(
    checkpoint: Checkpoint,
    name: &str,
    mut output: impl Write,
    progress: impl FnMut(u64, u64),
) -> io::Result<()> {
    let contents = Contents::take(checkpoint)?;
    write_first_line(&mut output)?;
    let mut frame = zstd::Encoder::new(output, 1)?;
    frame.include_checksum(true)?;
    send_contents(contents, name, &mut FrameSink::new(&mut frame, progress))?;
    frame.finish()?.flush()
}

/// Passes an export's uncompressed contents to `sink`.
pub fn send(checkpoint: Checkpoint, name: &str, sink: &mut dyn Sink) -> io::Result<()> {
    send_contents(Contents::take(checkpoint)?, name, sink)
}

fn send_contents(contents: Contents, name: &str, sink: &mut dyn Sink) -> io::Result<()> {
    let Contents {
        record,
        manifest,
        map,
        vm_state,
        shares_state,
        shares_file,
        memory,
        image_disk,
        writable_disks,
        spill,
        modules,
        pod_files,
    } = contents;
    let disks: Vec<_> =
        writable_disks.iter().chain(&spill).chain(&modules).chain(&pod_files).chain(&shares_file).collect();
    let length = |disk: &File| disk.metadata().map(|metadata| metadata.len());
    let mut header = Header {
        name: name.into(),
        record,
        manifest,
        map,
        disk_sha256: disk_sha256(&image_disk)?,
        page_bytes: memory.held_bytes()?,
        writable_disk_bytes: writable_disks.iter().map(length).collect::<io::Result<_>>()?,
        spill_bytes: spill.as_ref().map(length).transpose()?,
        modules_bytes: modules.as_ref().map(length).transpose()?,
        modules_sha256: modules.as_ref().map(disk_sha256).transpose()?,
        pod_file_bytes: pod_files.iter().map(length).collect::<io::Result<_>>()?,
        shares_state_bytes: shares_file.as_ref().map(length).transpose()?,
    };
    let data = disks.iter().copied().map(data_ranges).collect::<io::Result<Vec<_>>>()?;
    header.page_bytes += data.iter().flatten().map(|range| range.end - range.start).sum::<u64>();

    let mut head = Vec::new();
    for part in [&serde_json::to_vec(&header)?, &vm_state, &shares_state] {
        write_part(&mut head, part)?;
    }
    sink.head(&head, header.page_bytes)?;
    memory.read(header.manifest.memory_bytes(), |offset, pages| sink.run(offset, pages))?;
    sink.end_file()?;
    disks.iter().zip(&data).try_for_each(|(disk, ranges)| send_ranges(disk, ranges, sink))
}

/// Returns the ranges of whole pages in which a disk has data.
pub(super) fn data_ranges(disk: &File) -> io::Result<Vec<Range<u64>>> {
    let to_pages = |extent: Range<u64>| extent.start / PAGE * PAGE..extent.end.next_multiple_of(PAGE);
    let extents = smolder_sparse::extents(disk, 0..u64::MAX).collect::<io::Result<Vec<_>>>()?;
    Ok(smolder_sparse::merge_ranges(extents.into_iter().map(to_pages)))
}

/// Passes `ranges` of `file` to `sink` as one file, in runs that each fit one part.
pub fn send_ranges(file: &File, ranges: &[Range<u64>], sink: &mut dyn Sink) -> io::Result<()> {
    for range in ranges {
        let mut start = range.start;
        while start < range.end {
            let length = MAX_RUN_BYTES.min(range.end - start);
            let mut pages = vec![0; usize::try_from(length).expect("a run is at most 1 MiB")];
            file.read_exact_at(&mut pages, start)?;
            sink.run(start, &pages)?;
            start += length;
        }
    }
    sink.end_file()
}
