//! Tests that the JSON of release 0.1.0 is still read, and is still what gets written.

use std::io::{self, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::model::MANIFEST;
use crate::archive::{Header, Reader};
use crate::cpu::Cpu;
use crate::memory::PageMap;
use crate::{Checkpoint, Incompatibility, Manifest, Record};

const PAGE_MAP: &str = r#"{"record_bytes":64,"mark_at":48,"mark":-268435456,"order_at":40,
    "blocks":[130023424,null]}"#;

const RECORD: &str = r#"{"format":"smolder-checkpoint-1",
    "origin":{"unix_millis":1798528000000,"sandbox":"4f1c","sandbox_name":"web","is_unnamed":false,
        "is_baked":true},
    "image":{"reference":"example.org/app:1","chain":"sha256:aa","target":"sha256:bb","disk":"cc"},
    "guest":{"task":"00112233aabbccdd","running":[1,2],"users":[1000],"first_guest_pid":71,
        "upper_bytes":1073741824,"upper_inodes":262144,"upper_is_on_disk":false,
        "member":{"number":1,"first_process_id":3,"first_guest_pid":90,"shares":[["/etc/hosts",2]]}},
    "heritage":{"lineage":[["00112233aabbccdd",2]],"grants":{"powers":["CAP_KILL"],"terms":["user 0"]},
        "binds":["/data"],
        "fittings":{"gates":[{"path":"/etc","access":"read-only"}],
            "drives":[[1,{"name":"d","path":"/d","readonly":true}]],"staged":["/work"]}}}"#;

/// A manifest from before the release, which lacks the fields that came later.
const OLD_MANIFEST: &str = r#"{"format":"smolder-vm-2","firecracker":[1,12,1],"agent_protocol":4,"cards":1}"#;

/// Asserts that `json` parses as a `T`, and that the `T` serialises to exactly `json` again.
fn assert_round_trip<T: Serialize + DeserializeOwned>(json: &str) {
    let parsed: T = serde_json::from_str(json).unwrap();
    let expected: serde_json::Value = serde_json::from_str(json).unwrap();
    assert_eq!(serde_json::to_value(parsed).unwrap(), expected);
}

#[test]
fn each_released_record_keeps_its_field_names() {
    assert_round_trip::<Manifest>(MANIFEST);
    assert_round_trip::<PageMap>(PAGE_MAP);
    assert_round_trip::<Record>(RECORD);
    assert_round_trip::<Header>(&format!(
        r#"{{"name":"one","record":{RECORD},"manifest":{MANIFEST},"map":{PAGE_MAP},"disk_sha256":"dd",
        "page_bytes":4096,"stores":[16777216]}}"#
    ));
}

#[test]
fn a_manifest_is_refused_only_for_cpu_flags_that_it_records() {
    let mut manifest: Manifest = serde_json::from_str(MANIFEST).unwrap();
    let cpu = Cpu::of_host().unwrap();
    manifest.host_cpu = cpu.model;
    manifest.check_host().unwrap();

    assert!(cpu.flags.contains("sse2"));
    manifest.host_cpu_flags = cpu.flags;
    manifest.check_host().unwrap();
    manifest.host_cpu_flags.insert("avx9000".into());
    let error = manifest.check_host().unwrap_err();
    assert_eq!(error.to_string(), r#"it needs the CPU flags "avx9000", which this host lacks"#);
}

#[test]
fn a_guest_agent_from_before_the_release_is_refused_as_too_old() {
    let assert_too_old = |result: io::Result<()>| {
        let error = result.unwrap_err();
        assert!(matches!(Incompatibility::of(&error), Some(Incompatibility::AgentTooOld { .. })), "{error}");
        assert!(error.to_string().contains("protocol 4, and this release of Smolder needs 5"), "{error}");
    };

    let root = tempfile::tempdir().unwrap();
    let checkpoint = Checkpoint::create_temporary(root.path().join("old")).unwrap();
    let dir = checkpoint.files.dir();
    dir.write_json("manifest.json", OLD_MANIFEST.as_bytes()).unwrap();
    dir.write_json("checkpoint.json", br#"{"format":"smolder-checkpoint-1"}"#).unwrap();
    assert_too_old(checkpoint.files.manifest().map(drop));
    assert_too_old(checkpoint.record().map(drop));

    let header = format!(r#"{{"manifest":{OLD_MANIFEST}}}"#);
    let mut frame = zstd::Encoder::new(b"smolder-export-1\n".to_vec(), 1).unwrap();
    frame.write_all(&(header.len() as u64).to_le_bytes()).unwrap();
    frame.write_all(header.as_bytes()).unwrap();
    let export = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&export, frame.finish().unwrap()).unwrap();
    assert_too_old(Reader::open(export.reopen().unwrap()).map(drop));
}
