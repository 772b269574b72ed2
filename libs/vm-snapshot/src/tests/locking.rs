//! Tests of who waits for whom when several programs use one checkpoint.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Barrier;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use smolder_config::Config;
use tempfile::TempDir;

use super::model::{Model, assert_holds, booted_snapshot, write_diff};
use crate::files::DISK;
use crate::{CheckpointStore, Name, Record, archive};

/// How long a step that must not block may take.
const TIMEOUT: Duration = Duration::from_secs(10);
/// How long a step must stay unfinished to count as blocked.
const BLOCKED: Duration = Duration::from_millis(200);

/// A store with one checkpoint that has not been merged yet.
struct Fixture {
    store: CheckpointStore,
    name: Name,
    dir: PathBuf,
    model: Model,
    _root: TempDir,
}

impl Fixture {
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        let mut random = fastrand::Rng::with_seed(4);
        let mut model = Model::new();
        let sandbox = booted_snapshot(&root.path().join("sandbox"), &mut model, &mut random);
        fs::write(sandbox.path(DISK), "image").unwrap();
        write_diff(&sandbox, &mut model, &mut random);
        sandbox.push_layer().unwrap();

        let config = Config { root: root.path().into(), ..Config::default() };
        let store = CheckpointStore::new(&config, "default");
        let name = Name::parse("source").unwrap();
        let mut checkpoint = store.create_temporary().unwrap();
        checkpoint.files.link_layers_from(&sandbox).unwrap();
        checkpoint.write_record(&Record::default()).unwrap();
        store.commit(&mut checkpoint, &name).unwrap();
        assert!(!checkpoint.files.is_merged());
        Self { store, name, dir: checkpoint.files.0.clone(), model, _root: root }
    }

    /// Runs `work` on another thread, and returns the channel on which its result arrives.
    fn spawn<T: Send + 'static>(
        &self,
        work: impl FnOnce(&CheckpointStore, &Name) -> T + Send + 'static,
    ) -> Receiver<T> {
        let store = self.store.clone();
        let name = self.name.clone();
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || drop(sender.send(work(&store, &name))));
        receiver
    }

    /// Does on another thread what a clone does before it links to the checkpoint.
    fn spawn_clone(&self) -> Receiver<io::Result<()>> {
        self.spawn(|store, name| store.open(name)?.make_loadable())
    }
}

#[test]
fn a_clone_does_not_wait_for_another_clone() {
    let fixture = Fixture::new();
    let _other_clone = fixture.store.open(&fixture.name).unwrap();
    fixture.spawn_clone().recv_timeout(TIMEOUT).unwrap().unwrap();
}

#[test]
fn clones_that_start_together_share_one_whole_merge() {
    const CLONES: usize = 8;
    let fixture = Fixture::new();
    let start = Barrier::new(CLONES);
    let clone = || {
        start.wait();
        let checkpoint = fixture.store.open(&fixture.name).unwrap();
        checkpoint.make_loadable().unwrap();
        assert!(checkpoint.files.is_merged() && !checkpoint.files.path("changes.0").exists());
        assert_holds(&checkpoint.files, &fixture.model);
        let memory = checkpoint.files.memory_path().metadata().unwrap();
        (memory.ino(), memory.modified().unwrap())
    };
    let seen = thread::scope(|scope| {
        let clones: [_; CLONES] = std::array::from_fn(|_| scope.spawn(clone));
        clones.map(|clone| clone.join().unwrap())
    });
    assert_eq!(seen, [seen[0]; CLONES]);
}

#[test]
fn a_stalled_export_holds_up_neither_a_clone_nor_a_removal() {
    let fixture = Fixture::new();
    // An export opens its checkpoint before its output, and opening a FIFO waits for a reader.
    let exported = fixture.store.open(&fixture.name).unwrap();
    fixture.spawn_clone().recv_timeout(TIMEOUT).unwrap().unwrap();

    let (mut reader, writer) = io::pipe().unwrap();
    let (resume, stall) = mpsc::channel::<()>();
    let export = thread::spawn(move || archive::write(exported, "", writer, |_, _| _ = stall.recv()));
    reader.read_exact(&mut [0]).unwrap();
    fixture.spawn_clone().recv_timeout(TIMEOUT).unwrap().unwrap();
    fixture.spawn(CheckpointStore::remove).recv_timeout(TIMEOUT).unwrap().unwrap();

    drop(resume);
    io::copy(&mut reader, &mut io::sink()).unwrap();
    export.join().unwrap().unwrap();
}

#[test]
fn a_removal_waits_for_each_reader() {
    let fixture = Fixture::new();
    let reader = fixture.store.open(&fixture.name).unwrap();
    let removal = fixture.spawn(CheckpointStore::remove);
    assert!(removal.recv_timeout(BLOCKED).is_err());
    reader.make_loadable().unwrap();

    drop(reader);
    removal.recv_timeout(TIMEOUT).unwrap().unwrap();
    let error = fixture.store.open(&fixture.name).map(drop).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::NotFound);
}

/// A shim of release 0.1.0 merges, reads and removes a checkpoint under the directory's exclusive lock.
#[test]
fn readers_and_a_released_shim_exclude_each_other() {
    let fixture = Fixture::new();
    let released_shim = File::open(&fixture.dir).unwrap();
    let reader = fixture.store.open(&fixture.name).unwrap();
    assert!(released_shim.try_lock().is_err());
    drop(reader);

    released_shim.lock().unwrap();
    let clone = fixture.spawn_clone();
    assert!(clone.recv_timeout(BLOCKED).is_err());
    drop(released_shim);
    clone.recv_timeout(TIMEOUT).unwrap().unwrap();
}

#[test]
fn a_temporary_checkpoint_is_removed_only_when_nobody_has_it() {
    let fixture = Fixture::new();
    let in_use = fixture.store.create_temporary().unwrap();
    let abandoned = fixture.dir.with_file_name(".passing-crashed");
    fs::create_dir(&abandoned).unwrap();
    fixture.store.remove_abandoned().unwrap();
    assert!(in_use.files.0.exists() && fixture.dir.exists());
    assert!(!abandoned.exists());
}
