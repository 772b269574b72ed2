//! Fuzzes the fetch of a files-only pod state. An input is the JSON of its header, which the runs of two archives follow.

use std::io;
use std::os::unix::fs::MetadataExt;

use serde_json::json;
use smolder_config::{Config, MIB, Size};
use smolder_vm_snapshot::archive::{FilesReader, end_runs, write_run};
use smolder_vm_snapshot::{Image, Name, PodState, StateDir};

const RUN: [u8; 8192] = [7; 8192];

pub fn seeds() -> Vec<Vec<u8>> {
    let container =
        json!({"name": "app", "image": Image::default(), "journal": 0, "image_volumes": [["/volume", 1]]});
    let pod = json!({"containers": [], "crashed_containers": [container], "empty_dirs": [], "archives": 2, "next_share": 0});
    let record = json!({"format": "smolder-files-state-1", "unix_millis": 1, "sandbox": "pod", "pod": pod, "lost_directories": ["data"]});
    vec![json!({"record": record, "archive_bytes": [12288, 81920]}).to_string().into()]
}

pub fn run(header: &[u8]) -> bool {
    let root = tempfile::tempdir().unwrap();
    let config = Config { root: root.path().into(), reserve: Size(MIB), ..Config::default() };
    let dir = StateDir::new(&config, Name::parse("team/agent").unwrap());
    let _lock = dir.lock().unwrap();
    if fetch(header, &dir, &config).is_err() {
        assert!(dir.record().unwrap().is_none());
        return false;
    }
    let record = dir.record().unwrap().unwrap();
    assert!(
        !record.has_guest
            && record.pod.containers.is_empty()
            && record.pod.archives <= PodState::MAX_ARCHIVES
    );
    let state = dir.open().unwrap();
    for name in (0..record.pod.archives).map(smolder_vm_snapshot::files::archive_name) {
        assert!(state.files.path(&name).metadata().unwrap().blocks() * 512 <= MIB);
    }
    true
}

fn fetch(header: &[u8], dir: &StateDir, config: &Config) -> io::Result<()> {
    let mut frame = [&(header.len() as u64).to_le_bytes(), header].concat();
    for _archive in 0..2 {
        write_run(&mut frame, 4096, &RUN)?;
        end_runs(&mut frame)?;
    }
    let temporary = dir.create_temporary()?;
    FilesReader::from_frame(&frame[..])?.ok_or(io::ErrorKind::InvalidData)?.unpack(&temporary, config)?;
    dir.commit(temporary)
}
