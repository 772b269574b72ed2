//! Fuzzes the import of a checkpoint. The steps are those of `smolder import`, with a script in place of
//! Firecracker. This target needs root.

mod export;
mod verify;

use std::fs;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::Path;

use smolder_config::{Config, MIB, Size};
use smolder_vm_snapshot::{Checkpoint, CheckpointStore, Name, archive};

use self::export::{Export, IMAGE_DISK};
use self::verify::{sorted_names, verify};

/// The script that stands in for Firecracker and its jailer. It only reports a version.
const PROGRAM: &str = "#!/bin/sh\necho v1.12.1";

pub fn seeds() -> Vec<Vec<u8>> {
    [
        "p|99|1\np\nr|0|2|7\nr|9|200|0\nr|32767|1|8\np",
        "/manifest/stores|2\n/stores|[16777216,8192]\n/record/guest/upper_is_on_disk|true\np|9\np|9|2\nr|1|1|1\np\nr|5|3|2\np\nr|1|1|3\np",
        "/map|{\"record_bytes\":64,\"mark_at\":0,\"mark\":16843009,\"order_at\":56,\"blocks\":[64,null]}\np\np\nr|0|1|1\nr|1024|1|2\np",
        "/name|\"a.b\"\n/manifest/memory_mib|129\n/manifest/cpus|2\n/manifest/cards|8\n/page_bytes|4096\n/record/guest/task|\"t\"\np\np\nr|3|1|1\np",
        "/record/heritage/fittings/drives|[[1,{\"name\":\"d\",\"path\":\"/d\",\"readonly\":true}]]\n/record/heritage/lineage|[[\"a\",1]]\np\np\np\n%|0\nz|0|\n!|0|",
    ]
    .map(Vec::from)
    .into()
}

pub fn run(input: &[u8]) -> bool {
    let root = tempfile::tempdir().unwrap();
    let program = root.path().join("firecracker");
    let disk = root.path().join("disk");
    let store = root.path().join("checkpoints/default");
    fs::write(&program, PROGRAM).unwrap();
    fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
    fs::write(&disk, IMAGE_DISK).unwrap();
    fs::create_dir_all(&store).unwrap();

    let mut config = Config { root: root.path().into(), ..Config::default() };
    config.paths.firecracker = program.clone();
    config.paths.jailer = program.clone();
    config.limits.cpus = 4;
    config.limits.checkpoints = Some(Size(2 * MIB));

    let export = Export::from_recipe(input, &config);
    let imported = import(&export.file, &config, &disk);

    // An import changes nothing outside its checkpoint, and one that fails leaves nothing behind.
    assert_eq!(sorted_names(root.path()), ["checkpoints", "disk", "firecracker"]);
    assert_eq!(sorted_names(&config.checkpoints()), ["default"]);
    assert_eq!([&program, &disk].map(|path| fs::read_to_string(path).unwrap()), [PROGRAM, IMAGE_DISK]);
    let checkpoints = u64::from(imported.is_ok());
    assert_eq!(sorted_names(&store).len() as u64, checkpoints);
    assert_eq!(disk.metadata().unwrap().nlink(), 1 + checkpoints);

    let Ok(checkpoint) = imported else { return false };
    verify(checkpoint, &export.contents, &config);
    true
}

fn import(file: &[u8], config: &Config, disk: &Path) -> io::Result<Checkpoint> {
    let reader = archive::Reader::open(file_with(file))?;
    let name = Name::within(None, &reader.header.name)?;
    if !reader.header.mismatches(config, Some(disk), false)?.is_empty() {
        return Err(io::ErrorKind::Unsupported.into());
    }
    let store = CheckpointStore::new(config, "default");
    let mut checkpoint = store.create_temporary()?;
    reader.unpack(&checkpoint, config, Some(disk), |done, total| assert!(done <= total))?;
    store.commit(&mut checkpoint, &name)?;
    Ok(checkpoint)
}

fn file_with(bytes: &[u8]) -> fs::File {
    let file = tempfile::tempfile().unwrap();
    file.write_all_at(bytes, 0).unwrap();
    file
}
