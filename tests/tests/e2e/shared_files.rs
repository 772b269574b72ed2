//! An SQLite database in WAL mode and a mapped file, on a bind mount that several parties use.

use std::fs;

use smolder_tests::host::with_checkpoints;
use smolder_tests::repl::eval;
use smolder_tests::shell::quote;
use smolder_tests::*;

/// SQLite's message for a database that another party has open.
const REFUSED: &str = "locking protocol";

/// Makes a directory with a file to map, and returns it with the flag that mounts it on `/mnt`.
fn share() -> (tempfile::TempDir, String) {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("file"), "....").unwrap();
    let flag = format!("--mount type=bind,src={},dst=/mnt,options=rbind:rw", dir.path().display());
    (dir, flag)
}

/// Starts a container in which [`eval`] runs lines of Python.
fn start_python(flags: &str) -> Container {
    let script = format!("exec python3 -Sc {}", quote(include_str!("shared_files.py")));
    Runtime::Smolder.start_in(PYTHON, flags, &script)
}

#[test]
fn a_wal_database_and_a_mapped_file_belong_to_one_sandbox_at_a_time() {
    tidy(|| {
        let (dir, bind) = share();
        let [first, second] = [(); 2].map(|()| start_python(&bind));
        assert_eq!(eval(&first, "connect(); insert('a'); map_file(); m[0:1] = b'a'"), "");
        first.cycle();

        let on_host = format!(
            "import sqlite3; sqlite3.connect('{}/db').execute('delete from t')",
            dir.path().display()
        );
        std::thread::scope(|scope| {
            scope.spawn(|| try_sh(&format!("python3 -Sc {}", quote(&on_host))).fails_with(REFUSED));
            assert_eq!(eval(&second, "connect(); insert('x')"), REFUSED);
        });
        assert_eq!(eval(&second, "db.close(); map_file()"), "No such device");

        assert_eq!(eval(&first, "insert('b'); db.close(); m.close(); f.close()"), "");
        assert_eq!(eval(&second, "connect(); insert('c'); rows(); print(f.read())"), "abc\nb'a...'");
    });
}

#[test]
fn neither_a_clone_nor_a_rollback_loses_a_row_of_a_wal_database() {
    tidy(|| {
        let _checkpoints = with_checkpoints();
        let (dir, bind) = share();
        let source = start_python(&bind);
        assert_eq!(eval(&source, "connect(); insert('a'); map_file()"), "");
        source.checkpoint("base");
        source.roll_back("base").ok();

        let clone =
            Runtime::Smolder.start_in(PYTHON, &format!("--annotation smolder.from=base {bind}"), "exit 1");
        assert_eq!(eval(&clone, "m[0:1] = b'x'; m.flush()"), "Input/output error");
        assert_eq!(eval(&source, "insert('b'); m[1:2] = b'b'; m.flush()"), "");
        assert_eq!(eval(&clone, "insert('x')"), REFUSED);
        assert_eq!(fs::read_to_string(dir.path().join("file")).unwrap(), ".b..");

        source.roll_back("base").ok();
        assert_eq!(eval(&source, "insert('x')"), REFUSED);
        assert_eq!(eval(&source, "db.close(); connect(); insert('c'); rows()"), "abc");
    });
}
