//! SQLite databases. A party that is refused tries again for ten seconds, so the tests let several try at once.

use std::path::Path;

use rustix::mount::{MountFlags, UnmountFlags, mount_bind, mount_remount, unmount};
use tempfile::{TempDir, tempdir};

use crate::guest::Guest;
use crate::python::Python;

/// SQLite's message for `SQLITE_PROTOCOL`.
const REFUSED: &str = "locking protocol";
const IO_ERROR: &str = "disk I/O error";

/// A read-only bind mount of a directory.
struct ReadOnly(TempDir);

impl ReadOnly {
    fn of(dir: &Path) -> Self {
        let mount_point = tempdir().unwrap();
        mount_bind(dir, mount_point.path()).unwrap();
        mount_remount(mount_point.path(), MountFlags::BIND | MountFlags::RDONLY, "").unwrap();
        Self(mount_point)
    }
}

impl Drop for ReadOnly {
    fn drop(&mut self) {
        unmount(self.0.path(), UnmountFlags::DETACH).unwrap();
    }
}

fn rows_on_host(dir: &TempDir) -> String {
    Python::start(dir.path()).eval("connect(); rows()")
}

/// Has each process add 1 to a counter 50 times, all at once, and checks that no addition is lost.
fn count_together(processes: &mut [Python], mode: &str) {
    processes[0].run(&format!("connect('{mode}'); insert('0')"));
    for process in processes.iter_mut() {
        process.run(&format!("connect('{mode}'); db.execute('pragma mmap_size=1000000')"));
    }
    for process in processes.iter_mut() {
        process.send("for _ in range(50): db.execute('update t set v = cast(v + 1 as text)')");
    }
    for process in processes.iter_mut() {
        assert_eq!(process.result(), "");
    }
    let total = (processes.len() * 50).to_string();
    for process in processes {
        assert_eq!(process.eval("rows()"), total);
    }
}

#[test]
fn whoever_comes_second_to_a_wal_database_is_refused_and_no_row_is_lost() {
    let dirs = [(); 2].map(|()| tempdir().unwrap());
    let read_only = ReadOnly::of(dirs[1].path());
    let guests = [dirs[0].path(), dirs[0].path(), dirs[1].path(), read_only.0.path()].map(Guest::new);
    let mut firsts = [guests[0].python(), Python::start(dirs[1].path())];
    let mut seconds =
        [guests[1].python(), Python::start(dirs[0].path()), guests[2].python(), guests[3].python()];

    firsts.iter_mut().for_each(|first| first.run("connect(); insert('a')"));
    seconds.iter_mut().for_each(|second| second.send("connect(); insert('b')"));
    assert_eq!(seconds.each_mut().map(Python::result), [REFUSED; 4]);
    seconds.iter_mut().for_each(|second| second.run("db.close()"));
    firsts.iter_mut().for_each(|first| first.run("insert('c'); db.close()"));
    assert_eq!(dirs.each_ref().map(rows_on_host), ["ac"; 2]);
}

#[test]
fn a_second_party_goes_on_when_the_first_closes_or_dies() {
    let dir = tempdir().unwrap();
    let guests = [(); 2].map(|()| Guest::new(dir.path()));
    let mut first = guests[0].python();
    let mut second = guests[1].python();
    let mut host = Python::start(dir.path());
    first.run("connect(); insert('a')");
    second.send("connect(); insert('c')");
    first.run("insert('b'); db.close()");
    assert_eq!(second.result(), "");
    host.send("connect(); insert('e')");
    second.run("insert('d')");
    drop(second);
    assert_eq!(host.result(), "");
    first.send("connect(); insert('g'); rows()");
    host.run("insert('f'); db.close()");
    assert_eq!(first.result(), "abcdefg");
}

#[test]
fn the_processes_of_one_guest_share_a_wal_database() {
    let dir = tempdir().unwrap();
    let guest = Guest::new(dir.path());
    count_together(&mut [(); 4].map(|()| guest.python()), "wal");
    assert_eq!(rows_on_host(&dir), "200");
}

#[test]
fn guests_and_the_host_share_a_database_with_a_rollback_journal() {
    let dir = tempdir().unwrap();
    let guests = [(); 2].map(|()| Guest::new(dir.path()));
    count_together(&mut [guests[0].python(), guests[1].python(), Python::start(dir.path())], "delete");
}

#[test]
fn a_read_only_guest_reads_a_wal_that_nobody_has_open() {
    let dir = tempdir().unwrap();
    Python::start(dir.path()).run("connect(); insert('a')");
    let read_only = ReadOnly::of(dir.path());
    let guest = Guest::new(read_only.0.path());
    assert_eq!(guest.python().eval("connect(); rows()"), "a");
}

#[test]
fn a_restored_guest_goes_on_with_an_unchanged_database_and_has_it_alone() {
    let dir = tempdir().unwrap();
    let guest = Guest::new(dir.path());
    let [mut writer, mut reader] = [(); 2].map(|()| guest.python());
    writer.run("connect(); insert('a'); db.execute('begin'); insert('b')");
    assert_eq!(reader.eval("connect(); db.execute('begin'); rows()"), "a");
    guest.restore(guest.save(), || ());

    let mut host = Python::start(dir.path());
    let lock = "fcntl.lockf(open('db-shm'), fcntl.LOCK_SH | fcntl.LOCK_NB, 1, 128)";
    assert_eq!(host.eval(lock), "Resource temporarily unavailable");
    writer.run("db.execute('commit'); db.close()");
    assert_eq!(reader.eval("db.execute('commit'); rows(); db.close()"), "ab");
    assert_eq!(rows_on_host(&dir), "ab");
}

/// The restored guest stands for a clone, and the process on the host for its source.
#[test]
fn a_clone_can_neither_finish_its_transaction_nor_remove_the_wal() {
    let dir = tempdir().unwrap();
    let clone = Guest::new(dir.path());
    let [mut writer, mut idle] = [(); 2].map(|()| clone.python());
    let mut source = Python::start(dir.path());
    writer.run("connect(); insert('a')");
    idle.run("connect()");
    writer.run("db.execute('begin'); insert('x')");
    clone.restore(clone.save(), || assert_eq!(source.eval("connect(); rows()"), "a"));

    source.run("insert('b')");
    assert_eq!(writer.eval("db.execute('commit')"), IO_ERROR);
    source.run("insert('c')");
    drop(source);
    writer.run("db.close()");
    idle.run("db.close()");
    assert_eq!(idle.eval("connect(); insert('d'); rows()"), "abcd");
}

/// The restored guest has a wal-index from before a commit, as it has after a rollback.
#[test]
fn a_guest_that_is_restored_after_a_commit_must_open_the_database_again() {
    let dir = tempdir().unwrap();
    let guest = Guest::new(dir.path());
    let mut process = guest.python();
    process.run("connect(); insert('a')");
    guest.restore(guest.save(), || Python::start(dir.path()).run("connect(); insert('b')"));
    assert_eq!(process.eval("insert('x')"), REFUSED);
    assert_eq!(process.eval("db.close(); connect(); insert('c'); rows()"), "abc");
}
