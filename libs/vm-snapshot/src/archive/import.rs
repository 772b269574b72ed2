//! `smolder-export-1`: a checkpoint as one file, for another host.
//!
//! It is that line and then one zstd frame with its checksum. The frame holds parts, each behind its
//! length: a header in JSON, the VM's state, the state of its bind mounts, and then runs of pages in
//! order, each followed by its offset. An empty part ends those, and the runs of each writable
//! drive follow in the same way. Numbers are eight little-endian bytes.
//!
//! The reader trusts none of it. The file names no path and brings no program: Firecracker and the
//! image are the host's own, and the two states are parsed only by processes that are confined.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::memory::{PAGE, PageMap};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use smolder_config::{Config, MIB, Settings, Size};
use smolder_firecracker::Version;

use crate::files::{DIFF, PAGE_MAP, SHARES, STATE, image_disk_name, writable_disk_name, write_durably};
use crate::manifest::{host_cpu, host_kernel};
use crate::{Checkpoint, Manifest, Record, ignore_not_found};

const NAME: &[u8] = b"smolder-export-";
const VERSION: &[u8] = b"1\n";
const MAX_HEADER: u64 = 8 * MIB;
/// Firecracker's own limit.
const MAX_STATE: u64 = 10_000_000;
const MAX_SHARES: u64 = 256 * MIB;
const MAX_RUN: u64 = MIB;
/// Firecracker has no more interrupts.
const MAX_DEVICES: u32 = 17;

#[derive(Serialize, Deserialize)]
pub struct Header {
    /// The checkpoint's, unless it had none.
    pub name: String,
    pub record: Record,
    manifest: Manifest,
    map: PageMap,
    disk_sha256: String,
    /// The most that all the runs come to.
    pub page_bytes: u64,
    /// The size of each writable drive.
    #[serde(default)]
    stores: Vec<u64>,
}

pub struct Reader<R> {
    pub header: Header,
    frame: zstd::Decoder<'static, BufReader<R>>,
}

fn digest(disk: File) -> io::Result<String> {
    let (mut disk, mut hash) = (BufReader::with_capacity(1 << 18, disk), Sha256::new());
    while let bytes @ [_, ..] = disk.fill_buf()? {
        hash.update(bytes);
        let length = bytes.len();
        disk.consume(length);
    }
    Ok(hex::encode(hash.finalize()))
}

/// A drive's data, in runs of whole pages.
fn runs(store: &File) -> impl Iterator<Item = io::Result<Range<u64>>> {
    let split = |extent: Range<u64>| {
        let (start, end) = (extent.start / PAGE * PAGE, extent.end.next_multiple_of(PAGE));
        (0..(end - start).div_ceil(MAX_RUN))
            .map(move |n| start + n * MAX_RUN)
            .map(move |at| Ok(at..end.min(at + MAX_RUN)))
    };
    smolder_sparse::extents(store, 0..u64::MAX).flat_map(move |extent| {
        let (whole, failure) = extent.map_or_else(|error| (0..0, Some(Err(error))), |extent| (extent, None));
        split(whole).chain(failure)
    })
}

fn put(frame: &mut impl Write, part: &[u8]) -> io::Result<()> {
    frame.write_all(&(part.len() as u64).to_le_bytes()).and_then(|()| frame.write_all(part))
}

/// `progress` is told how many bytes of memory are done, and of how many.
pub fn write(
    checkpoint: Checkpoint,
    name: &str,
    mut to: impl Write,
    mut progress: impl FnMut(u64, u64),
) -> io::Result<()> {
    let (files, record) = (&checkpoint.files, checkpoint.record()?);
    if record.guest.pod_container.is_some() {
        return Err(io::Error::new(ErrorKind::Unsupported, "a pod's checkpoint cannot be exported"));
    }
    checkpoint.make_loadable()?;
    let (memory, manifest, map) = (files.memory()?, files.manifest()?, files.parse(PAGE_MAP)?);
    let (disk, state, mut shares) =
        (File::open(files.image_disk(0))?, fs::read(files.path(STATE))?, Vec::new());
    ignore_not_found(fs::read(files.path(SHARES)).map(|saved| shares = saved))?;
    let stores = (0..manifest.writable_disks)
        .map(|store| File::open(files.writable_disk(store)))
        .collect::<io::Result<Vec<_>>>()?;
    // A slow reader must hold up no rollback.
    drop(checkpoint);
    let (disk_sha256, mut page_bytes, mut sizes) = (digest(disk)?, memory.held_bytes()?, Vec::new());
    for store in &stores {
        sizes.push(store.metadata()?.len());
        page_bytes += runs(store).map(|run| run.map(|run| run.end - run.start)).sum::<io::Result<u64>>()?;
    }
    let header = Header { name: name.into(), record, manifest, map, disk_sha256, page_bytes, stores: sizes };
    to.write_all(&[NAME, VERSION].concat())?;
    let mut frame = zstd::Encoder::new(to, 1)?;
    frame.include_checksum(true)?;
    put(&mut frame, &serde_json::to_vec(&header)?)?;
    put(&mut frame, &state).and_then(|()| put(&mut frame, &shares))?;
    let mut done = 0;
    let mut put_run = |frame: &mut zstd::Encoder<_>, offset: u64, pages: &[u8]| {
        done += pages.len() as u64;
        progress(done, header.page_bytes);
        put(frame, pages).and_then(|()| frame.write_all(&offset.to_le_bytes()))
    };
    memory.read(header.manifest.memory_bytes(), |offset, pages| put_run(&mut frame, offset, pages))?;
    put(&mut frame, &[])?;
    for store in &stores {
        for run in runs(store) {
            let run = run?;
            let mut pages = vec![0; usize::try_from(run.end - run.start).expect("a run is short")];
            store
                .read_exact_at(&mut pages, run.start)
                .and_then(|()| put_run(&mut frame, run.start, &pages))?;
        }
        put(&mut frame, &[])?;
    }
    frame.finish()?.flush()
}

fn damaged(cause: impl std::fmt::Display) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("it is damaged or cut short: {cause}"))
}

fn number(frame: &mut impl Read) -> io::Result<u64> {
    let mut bytes = [0; 8];
    frame.read_exact(&mut bytes).map(|()| u64::from_le_bytes(bytes)).map_err(damaged)
}

fn part(frame: &mut impl Read, longest: u64) -> io::Result<Vec<u8>> {
    let length =
        Some(number(frame)?).filter(|&length| length <= longest).and_then(|length| length.try_into().ok());
    let mut part = vec![0; length.ok_or_else(|| damaged("a part is too long"))?];
    frame.read_exact(&mut part).map(|()| part).map_err(damaged)
}

/// The parts of a run that are not pages of zeros, with their offsets. Zeros cost an export next to
/// nothing, and the holes of a new file read the same.
fn without_zeros(pages: &[u8], mut offset: u64) -> impl Iterator<Item = (u64, &[u8])> {
    let is_zero = |page: &[u8; 4096]| *page == [0; 4096];
    pages.as_chunks().0.chunk_by(move |a, b| is_zero(a) == is_zero(b)).filter_map(move |alike| {
        let (at, bytes) = (offset, alike.as_flattened());
        offset += bytes.len() as u64;
        (!is_zero(&alike[0])).then_some((at, bytes))
    })
}

/// `6.12` of `6.12.48+deb13-amd64`.
fn series(kernel: &str) -> Vec<&str> {
    kernel.split('.').take(2).collect()
}

impl Header {
    /// Each reason why this host cannot load it. `disk` is that of the image, if the host has one.
    pub fn mismatches(
        &self,
        config: &Config,
        disk: Option<&Path>,
        any_kernel: bool,
    ) -> io::Result<Vec<String>> {
        let (manifest, image) = (&self.manifest, &self.record.image);
        let (cpu, kernel) = (host_cpu()?, host_kernel());
        let firecracker = Version::of(&config.paths.firecracker).map_err(io::Error::other)?;
        let mut found = Vec::new();
        if manifest.host_cpu != cpu {
            found.push(format!(
                "it needs the CPU model {:.60?}, and this host has {cpu:?}",
                manifest.host_cpu
            ));
        }
        if !firecracker.loads_snapshots_of(manifest.firecracker)
            || firecracker.corrupts_diffs(manifest.memory_mib)
        {
            found.push(format!(
                "it needs Firecracker {}, and this host has {firecracker}",
                manifest.firecracker
            ));
        }
        if series(&manifest.host_kernel) != series(&kernel) && !any_kernel {
            found.push(format!(
                "it was made under the host kernel {:.60?}, and this host has {kernel:?}",
                manifest.host_kernel
            ));
        }
        if manifest.agent_protocol > smolder_proto::VERSION {
            found.push("it needs a later release of Smolder".into());
        }
        match disk.map(|disk| File::open(disk).and_then(digest)).transpose()? {
            Some(digest) if digest == self.disk_sha256 => {}
            Some(_) => found.push(format!("its image {:.200?} differs from this host's", image.reference)),
            None => found.push(format!(
                "it needs the image {:.200?} with the layers {:.80?}; pull that with --snapshotter smolder",
                image.reference, image.chain
            )),
        }
        if let Err(error) = Settings::default().allow(config, &self.record.vm_size(manifest)) {
            found.push(error.to_string());
        }
        // The record only states the upper's size. This is the file that the guest gets.
        let (upper, most) = (self.stores.first().copied().map(Size), config.limits.disk_upper_size);
        if let Some(upper) = upper.filter(|&upper| self.record.guest.upper_is_on_disk && upper > most) {
            found.push(format!("its upper's disk has {upper}, and limits.disk_upper_size is {most}"));
        }
        Ok(found)
    }
}

impl<R: Read> Reader<R> {
    /// Reads only the header.
    pub fn open(mut from: R) -> io::Result<Self> {
        let mut line = Vec::new();
        from.by_ref().take((NAME.len() + VERSION.len()) as u64).read_to_end(&mut line)?;
        match line.strip_prefix(NAME) {
            Some(VERSION) => {}
            Some(_) => return Err(io::Error::other("it was exported by a later release of Smolder")),
            None => return Err(io::Error::new(ErrorKind::InvalidData, "it is not an exported checkpoint")),
        }
        let mut frame = zstd::Decoder::new(from)?;
        let header: Header = serde_json::from_slice(&part(&mut frame, MAX_HEADER)?).map_err(damaged)?;
        if header.manifest.pod_slots > 0
            || header.manifest.nics > MAX_DEVICES as usize
            || header.stores.len() != header.manifest.writable_disks as usize
            || header.stores.len() > MAX_DEVICES as usize
            || header.stores.iter().any(|&bytes| bytes > smolder_store::disk::MAX_BYTES)
            || header.page_bytes > header.manifest.memory_bytes() + header.stores.iter().sum::<u64>()
            || header.record.guest.pod_container.is_some()
        {
            return Err(damaged("its header is out of range"));
        }
        Ok(Self { header, frame })
    }

    /// Fills `draft`, once there are no [`Header::mismatches`]. It is loadable only if all was sound.
    pub fn unpack(
        mut self,
        draft: &Checkpoint,
        config: &Config,
        disk: &Path,
        mut progress: impl FnMut(u64, u64),
    ) -> io::Result<()> {
        let (files, Header { mut record, mut manifest, map, page_bytes, stores, .. }) =
            (&draft.files, self.header);
        let mut stored = 0;
        let mut charge = |bytes: &[u8]| {
            stored += bytes.len() as u64;
            let Some(most) = config.limits.checkpoints.filter(|most| stored > most.0) else { return Ok(()) };
            let message = format!("it unpacks to more than limits.checkpoints, which is {most}");
            Err(io::Error::new(ErrorKind::QuotaExceeded, message))
        };
        let (state, shares) = (part(&mut self.frame, MAX_STATE)?, part(&mut self.frame, MAX_SHARES)?);
        charge(&state).and_then(|()| charge(&shares))?;
        write_durably(&files.path(STATE), &state)?;
        if !shares.is_empty() {
            write_durably(&files.path(SHARES), &shares)?;
        }
        let (mut done, stores) = (0, (0..).map(writable_disk_name).zip(stores));
        for (name, bytes) in [(DIFF.to_owned(), manifest.memory_bytes())].into_iter().chain(stores) {
            let (file, mut end) = (files.create(&name)?, 0);
            file.set_len(bytes)?;
            while let pages @ [_, ..] = &part(&mut self.frame, MAX_RUN)?[..] {
                let (offset, length) = (number(&mut self.frame)?, pages.len() as u64);
                done += length;
                let is_inside = offset.checked_add(length).is_some_and(|last| last <= bytes);
                if offset < end || (offset | length) % PAGE != 0 || !is_inside || done > page_bytes {
                    return Err(damaged("a run of pages is out of place"));
                }
                for (at, data) in without_zeros(pages, offset) {
                    charge(data).and_then(|()| file.write_all_at(data, at))?;
                }
                end = offset + length;
                progress(done, page_bytes);
            }
            // The changes are synced when they have been merged.
            if name != DIFF {
                file.sync_all()?;
            }
        }
        // The frame's checksum is met only at its end.
        if self.frame.read(&mut [0]).map_err(damaged)? > 0 {
            return Err(damaged("something follows its end"));
        }
        files.copy_programs(&config.paths)?;
        manifest.firecracker = Version::of(&config.paths.firecracker).map_err(io::Error::other)?;
        fs::hard_link(disk, files.path(&image_disk_name(0)))?;
        files.init_base(&manifest, map)?;
        // No task may take it for its own, and so skip the checks that it makes of another's.
        record.guest.task.clear();
        draft.write_record(&record)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{MetadataExt, PermissionsExt};

    use smolder_config::GIB;

    use super::*;

    /// Of a guest with an upper on disk. Its memory and its upper each begin with `pages`.
    fn export(config: &Config, upper_file: u64, shares: &[u8], pages: &[u8]) -> Vec<u8> {
        let vm_size = config.vm_size(&Settings::default(), None, None).unwrap();
        let mut record = Record::default();
        let guest = &mut record.guest;
        (guest.upper_bytes, guest.upper_inodes, guest.upper_is_on_disk) = (GIB, 64, true);
        let header = Header {
            name: String::new(),
            record,
            manifest: Manifest::new(&config.paths.firecracker, &vm_size, 1, [0, 1]).unwrap(),
            map: PageMap::default(),
            disk_sha256: hex::encode(Sha256::digest("")),
            page_bytes: 2 * pages.len() as u64,
            stores: vec![upper_file],
        };
        let mut frame = zstd::Encoder::new([NAME, VERSION].concat(), 1).unwrap();
        for part in [&serde_json::to_vec(&header).unwrap(), &b"state"[..], shares] {
            put(&mut frame, part).unwrap();
        }
        for _ in 0..2 {
            for (n, run) in (0..).zip(pages.chunks(1 << 20)) {
                put(&mut frame, run).and_then(|()| frame.write_all(&(n * MIB).to_le_bytes())).unwrap();
            }
            put(&mut frame, &[]).unwrap();
        }
        frame.finish().unwrap()
    }

    #[test]
    fn an_import_stores_no_zeros_and_stays_within_the_limits() {
        let (root, mut config) = (tempfile::tempdir().unwrap(), Config::default());
        let [program, disk, folder] = ["firecracker", "disk", "draft"].map(|name| root.path().join(name));
        fs::write(&program, "#!/bin/sh\necho v1.12.1").and(fs::write(&disk, "")).unwrap();
        fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
        (config.paths.firecracker, config.paths.jailer) = (program.clone(), program);
        config.limits.checkpoints = Some(Size(4 * MIB));
        let import = |export: Vec<u8>| {
            let (reader, draft) = (Reader::open(&export[..])?, Checkpoint::create_temporary(folder.clone())?);
            match &reader.header.mismatches(&config, Some(&disk), false)?[..] {
                [] => reader.unpack(&draft, &config, &disk, |_, _| {}).map(|()| draft),
                found => Err(io::Error::other(found.join("; "))),
            }
        };

        let mut pages = vec![0; 16 << 20];
        (pages[4095], pages[3 << 20]) = (1, 2);
        let draft = import(export(&config, GIB, b"", &pages)).unwrap();
        draft.files.verify().unwrap();
        for path in [draft.files.memory_path(), draft.files.writable_disk(0)] {
            let (file, mut read) = (File::open(path).unwrap(), vec![9; pages.len()]);
            file.read_exact_at(&mut read, 0).unwrap();
            assert!(read == pages);
            let stored = file.metadata().unwrap().blocks() * 512;
            assert!(stored < MIB, "{stored}");
        }
        drop(draft);

        for (export, message) in [
            (export(&config, GIB, b"", &vec![1; 3 << 20]), "limits.checkpoints, which is 4 MiB"),
            (export(&config, GIB, &pages, b""), "limits.checkpoints, which is 4 MiB"),
            (export(&config, 65 * GIB, b"", b""), "limits.disk_upper_size is 64 GiB"),
        ] {
            let error = import(export).map(drop).unwrap_err().to_string();
            assert!(error.contains(message) && !folder.exists(), "{error}");
        }
    }
}
