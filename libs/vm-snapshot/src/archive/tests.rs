//! Tests of the import, with a script in place of Firecracker.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::PathBuf;

use sha2::{Digest, Sha256};
use smolder_config::{Config, GIB, MIB, Settings, Size};
use tempfile::TempDir;

use super::format::{end_runs, write_first_line, write_part, write_run};
use super::{Header, Reader};
use crate::memory::PageMap;
use crate::{Checkpoint, Manifest, Record};

/// A host with an empty image disk, on which checkpoints may take 4 MiB.
struct Host {
    config: Config,
    root: TempDir,
}

impl Host {
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        let program = root.path().join("firecracker");
        fs::write(&program, "#!/bin/sh\necho v1.12.1").unwrap();
        fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
        fs::write(root.path().join("disk"), "").unwrap();

        let mut config = Config { root: root.path().into(), ..Config::default() };
        config.paths.firecracker = program.clone();
        config.paths.jailer = program;
        config.limits.checkpoints = Some(Size(4 * MIB));
        Self { config, root }
    }

    fn import_dir(&self) -> PathBuf {
        self.root.path().join("imported")
    }

    /// Makes the export of a guest whose upper is on a disk of `upper_disk_bytes`. The guest's memory and
    /// that disk each begin with `pages`.
    fn export(&self, upper_disk_bytes: u64, shares_state: &[u8], pages: &[u8]) -> Vec<u8> {
        let vm_size = self.config.vm_size(&Settings::default(), None, None).unwrap();
        let mut record = Record::default();
        record.guest.upper_bytes = GIB;
        record.guest.upper_inodes = 64;
        record.guest.upper_is_on_disk = true;
        let header = Header {
            spill_bytes: None,
            modules_bytes: None,
            modules_sha256: None,
            pod_file_bytes: Vec::new(),
            shares_state_bytes: None,
            name: String::new(),
            record,
            manifest: Manifest::new(&self.config.paths.firecracker, &vm_size, 1, [0, 1]).unwrap(),
            map: PageMap::default(),
            disk_sha256: hex::encode(Sha256::digest("")),
            page_bytes: 2 * pages.len() as u64,
            writable_disk_bytes: vec![upper_disk_bytes],
        };

        let mut export = Vec::new();
        write_first_line(&mut export).unwrap();
        let mut frame = zstd::Encoder::new(export, 1).unwrap();
        for part in [&serde_json::to_vec(&header).unwrap(), &b"state"[..], shares_state] {
            write_part(&mut frame, part).unwrap();
        }
        for _file in ["memory", "upper"] {
            for (index, run) in (0..).zip(pages.chunks(1 << 20)) {
                write_run(&mut frame, index * MIB, run).unwrap();
            }
            end_runs(&mut frame).unwrap();
        }
        frame.finish().unwrap()
    }

    fn import(&self, export: &[u8]) -> io::Result<Checkpoint> {
        let disk = self.root.path().join("disk");
        let path = self.root.path().join("export");
        fs::write(&path, export)?;
        let reader = Reader::open(File::open(path)?)?;
        let checkpoint = Checkpoint::create_temporary(self.import_dir())?;
        let mismatches = reader.header.mismatches(&self.config, Some(&disk), false)?;
        if !mismatches.is_empty() {
            return Err(io::Error::other(mismatches.join("; ")));
        }
        reader.unpack(&checkpoint, &self.config, Some(&disk), |_, _| {})?;
        Ok(checkpoint)
    }
}

#[test]
fn an_import_stores_no_zeros_and_stays_within_the_limits() {
    let host = Host::new();
    let mut pages = vec![0; 16 << 20];
    pages[4095] = 1;
    pages[3 << 20] = 2;

    let checkpoint = host.import(&host.export(GIB, b"", &pages)).unwrap();
    checkpoint.files.verify().unwrap();
    for path in [checkpoint.files.memory_path(), checkpoint.files.writable_disk(0)] {
        let file = File::open(path).unwrap();
        let mut read = vec![9; pages.len()];
        file.read_exact_at(&mut read, 0).unwrap();
        assert!(read == pages);
        let stored = file.metadata().unwrap().blocks() * 512;
        assert!(stored < MIB, "{stored}");
    }
    drop(checkpoint);

    for (export, message) in [
        (host.export(GIB, b"", &vec![1; 3 << 20]), "limits.checkpoints, which is 4 MiB"),
        (host.export(GIB, &pages, b""), "limits.checkpoints, which is 4 MiB"),
        (host.export(65 * GIB, b"", b""), "limits.disk_upper_size is 64 GiB"),
    ] {
        let error = host.import(&export).map(drop).unwrap_err().to_string();
        assert!(error.contains(message) && !host.import_dir().exists(), "{error}");
    }
}

#[test]
fn an_import_is_bounded_by_its_own_limit_and_by_the_reserve() {
    let mut host = Host::new();
    host.config.limits.checkpoints = None;
    let export = host.export(GIB, b"", &vec![1; 3 << 20]);
    for (import_size, reserve, message) in [
        (5 * MIB, MIB, "limits.import_size, which is 5 MiB"),
        (7 * MIB, u64::MAX, "No space left for new work"),
    ] {
        host.config.limits.import_size = Size(import_size);
        host.config.reserve = Size(reserve);
        let error = host.import(&export).map(drop).unwrap_err().to_string();
        assert!(error.contains(message) && !host.import_dir().exists(), "{error}");
    }
    host.config.reserve = Size(MIB);
    host.import(&export).unwrap();
}
