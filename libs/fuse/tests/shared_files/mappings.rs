//! Files that programs map by themselves.

use std::fs;

use tempfile::{TempDir, tempdir};

use crate::guest::Guest;
use crate::python::Python;

const ENODEV: &str = "No such device";
const EIO: &str = "Input/output error";

/// Makes a directory with `file`, which is two pages of dots.
fn share() -> TempDir {
    let dir = tempdir().unwrap();
    fs::write(dir.path().join("file"), [b'.'; 8192]).unwrap();
    dir
}

/// Returns all that the host's file has besides its dots.
fn written(dir: &TempDir) -> String {
    fs::read_to_string(dir.path().join("file")).unwrap().replace('.', "")
}

#[test]
fn one_guest_at_a_time_maps_a_file() {
    let dir = share();
    let guests = [(); 2].map(|()| Guest::new(dir.path()));
    let [mut first, mut sibling] = [(); 2].map(|()| guests[0].python());
    let mut second = guests[1].python();
    first.run("map_file(); m[0:1] = b'a'");
    assert_eq!(second.eval("map_file()"), ENODEV);
    second.run("f = open('other', 'w+b'); f.truncate(1); mmap.mmap(f.fileno(), 0)");
    sibling.run("map_file(); m[1:2] = m[0:1].upper()");
    first.run("m.close()");
    assert_eq!(second.eval("map_file()"), ENODEV);
    sibling.run("m.close()");
    second.eventually("map_file()");
    second.run("m[2:3] = m[0:1]; m.flush()");
    assert_eq!(first.eval("map_file()"), ENODEV);
    assert_eq!(written(&dir), "aAa");
}

#[test]
fn a_second_guest_still_reads_writes_locks_and_maps_for_reading() {
    let dir = share();
    let guests = [(); 2].map(|()| Guest::new(dir.path()));
    let [mut first, mut second] = guests.each_ref().map(Guest::python);
    first.run("f = open_file(); f.write(b'a')");
    second.run("f = open_file(); os.pwrite(f.fileno(), b'b', 1); fcntl.lockf(f, fcntl.LOCK_EX); f.close()");
    first.run("os.pwrite(f.fileno(), b'c', 2)");
    for read in [
        "open_file().read(3)",
        "mmap.mmap((g := open_file()).fileno(), 0, access=mmap.ACCESS_COPY)[:3]",
        "mmap.mmap((g := open('file')).fileno(), 0, access=mmap.ACCESS_READ)[:3]",
    ] {
        assert_eq!(second.eval(&format!("print({read})")), "b'abc'");
    }
    Python::start(dir.path()).run("fcntl.lockf(f := open_file(), fcntl.LOCK_EX | fcntl.LOCK_NB)");
}

#[test]
fn two_guests_append_to_one_log() {
    let dir = share();
    let guests = [(); 2].map(|()| Guest::new(dir.path()));
    let mut processes = guests.each_ref().map(Guest::python);
    processes.iter_mut().for_each(|process| process.run("f = open('file', 'a+b', buffering=0)"));
    processes[0].send("for _ in range(500): f.write(b'a')");
    processes[1].send("for _ in range(500): f.write(b'b')");
    assert_eq!(processes.each_mut().map(Python::result), [""; 2]);
    assert_eq!(['a', 'b'].map(|letter| written(&dir).matches(letter).count()), [500; 2]);
}

#[test]
fn a_guest_cannot_map_a_file_that_the_host_has_locked() {
    let dir = share();
    let guest = Guest::new(dir.path());
    let mut host = Python::start(dir.path());
    let mut process = guest.python();
    host.run("map_file(); fcntl.lockf(f := open_file(), fcntl.LOCK_SH, 1)");
    assert_eq!(process.eval("map_file()"), ENODEV);
    drop(host);
    process.eventually("map_file()");
}

#[test]
fn a_guests_own_lock_does_not_keep_it_from_mapping() {
    let dir = share();
    let guest = Guest::new(dir.path());
    guest.python().run("fcntl.lockf(f := open('file'), fcntl.LOCK_SH); map_file()");
}

#[test]
fn a_mapped_page_does_not_overwrite_what_the_host_has_written() {
    for host_write in ["map_file(); m[1:2] = b'b'", "os.pwrite((f := open_file()).fileno(), b'b', 1)"] {
        let dir = share();
        let guest = Guest::new(dir.path());
        let mut process = guest.python();
        process.run("map_file(); m[0:1] = b'a'; m.flush()");
        Python::start(dir.path()).run(host_write);
        process.run("m[4096:4097] = b'c'; m.flush()");
        assert_eq!(process.eval("m[2:3] = b'x'; m.flush()"), EIO);
        assert_eq!(written(&dir), "abc");
        process.run("m.close(); map_file(); m[5000:5001] = b'd'; m[0:1] = b'A'; m.flush()");
        assert_eq!(written(&dir), "Abcd");
    }
}

#[test]
fn a_guests_own_changes_never_make_its_write_back_fail() {
    let dir = share();
    let local = share();
    let guest = Guest::new(dir.path());
    let seed = std::env::var("SEED").unwrap_or("1".into());
    let script = format!("SEED = {seed}; exec({:?})", include_str!("operations.py"));
    guest.python().run(&script);
    Python::start(local.path()).run(&script);
    assert!(fs::read(dir.path().join("file")).unwrap() == fs::read(local.path().join("file")).unwrap());
}

#[test]
fn a_restored_guest_keeps_its_mapping_and_has_it_alone() {
    let dir = share();
    let guests = [(); 2].map(|()| Guest::new(dir.path()));
    let [mut first, mut second] = guests.each_ref().map(Guest::python);
    first.run("map_file(); m[0:1] = b'a'");
    second.run("f = open_file()");
    // The second guest is restored while nobody has the file, and still must not take it from the first.
    guests[0].restore(guests[0].save(), || guests[1].restore(guests[1].save(), || ()));
    assert_eq!(second.eval("f.close(); map_file()"), ENODEV);
    first.run("m[1:2] = b'b'; m.flush()");
    assert_eq!(written(&dir), "ab");
}

#[test]
fn a_clone_writes_to_its_sources_file_but_not_through_the_mapping() {
    let dir = share();
    let [clone, source] = [(); 2].map(|()| Guest::new(dir.path()));
    let [mut in_clone, mut in_source] = [&clone, &source].map(Guest::python);
    in_clone.run("map_file(); f = open_file(); m[0:1] = b'a'; m.flush()");
    clone.restore(clone.save(), || in_source.run("map_file(); m[1:2] = b'b'; m.flush()"));
    in_clone.run("os.pwrite(f.fileno(), b'c', 4096)");
    assert_eq!(in_clone.eval("m[2:3] = b'x'; m.flush()"), EIO);
    drop(in_source);
    clone.restore(clone.save(), || ());
    assert_eq!(in_clone.eval("m[2:3] = b'x'; m.flush()"), EIO);
    assert_eq!(written(&dir), "abc");
}
