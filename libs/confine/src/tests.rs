//! Each test plays a parser that has been taken over, or one that fails.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixDatagram;
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

use crate::*;

const ALL: [Access; 3] = [Access::Files, Access::ReadDirectories, Access::WriteDirectories];

/// Tries everything that a parser might, in the directory `dir`, and returns what has worked.
fn try_everything((dir, input, outside): (Fd, Fd, String)) -> io::Result<String> {
    let path = dir.path();
    let attempts = [
        ("read", fs::read(path.join("file")).is_ok()),
        ("write", fs::write(path.join("file"), "changed").is_ok()),
        ("remove", fs::remove_file(path.join("other")).is_ok()),
        ("input", fs::write(input.path(), "changed").is_ok()),
        ("absolute", Path::new(&outside).exists()),
        ("parent", path.join("../outside").exists()),
        ("link", path.join("link").exists()),
        ("procfs", Path::new("/proc/self/fd/../status").exists()),
        ("device", File::open(path.join("null")).is_ok()),
        ("socket", UnixDatagram::unbound().is_ok()),
        (
            "signal",
            rustix::process::test_kill_process_group(rustix::process::Pid::INIT)
                != Err(rustix::io::Errno::NOSYS),
        ),
        (
            "mount",
            rustix::mount::mount("none", "/", "tmpfs", rustix::mount::MountFlags::empty(), None).is_ok(),
        ),
        ("thread", std::thread::spawn(|| ()).join().is_ok()),
    ];
    Ok(Vec::from_iter(attempts.iter().filter(|(_, has_worked)| *has_worked).map(|(name, _)| *name)).join(" "))
}

#[test]
fn a_parser_can_do_only_what_its_access_allows() {
    let root = tempfile::tempdir().unwrap();
    let [dir, outside] = ["dir", "outside"].map(|name| root.path().join(name));
    fs::create_dir(&dir).unwrap();
    for file in [&outside, &dir.join("file"), &dir.join("other")] {
        fs::write(file, "").unwrap();
    }
    std::os::unix::fs::symlink(&outside, dir.join("link")).unwrap();
    mknodat(CWD, dir.join("null"), FileType::CharacterDevice, Mode::from_raw_mode(0o666), makedev(1, 3))
        .unwrap();

    let worked = ALL.map(|access| {
        run(
            access,
            (Fd::open(&dir).unwrap(), Fd::open(&outside).unwrap(), outside.display().to_string()),
            try_everything,
        )
        .unwrap()
    });
    assert_eq!(worked, ["thread", "read thread", "read write remove thread"]);
}

#[test]
fn a_parser_is_not_root_and_ends_when_its_output_is_dropped() {
    let mut output =
        stream(Access::Files, (), |((), pipe)| io::copy(&mut io::repeat(7), &mut &*pipe).map(drop)).unwrap();
    output.read_exact(&mut [0]).unwrap();
    let pid = fs::read_to_string("/proc/thread-self/children").unwrap().trim().parse().unwrap();
    assert!(is_own_process(pid));
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    for line in [
        "Name:\tsmolder-parser",
        "Uid:\t65534\t65534\t65534\t65534",
        "CapPrm:\t0000000000000000",
        "Seccomp:\t2",
    ] {
        assert!(status.contains(line), "{status}");
    }
    drop(output);
    assert!(!Path::new(&format!("/proc/{pid}")).exists() && !is_own_process(pid));
}

#[test]
fn a_failure_follows_the_output_and_keeps_its_kind() {
    let mut output = stream(Access::Files, (), |((), pipe)| {
        (&*pipe).write_all(b"begun")?;
        Err(io::Error::new(ErrorKind::StorageFull, "no\x1broom"))
    })
    .unwrap();
    let mut text = Vec::new();
    let error = output.read_to_end(&mut text).unwrap_err();
    assert_eq!(
        (&text[..], error.kind(), &*error.to_string()),
        (&b"begun"[..], ErrorKind::StorageFull, "no room")
    );
}

#[test]
fn a_panic_or_a_crash_is_an_error() {
    let panic = run(Access::Files, (), |()| -> io::Result<()> { panic!("out of range") });
    assert!(panic.unwrap_err().to_string().contains("out of range"));
    let crash = run(Access::Files, (), |()| -> io::Result<()> { std::process::abort() });
    assert!(crash.unwrap_err().to_string().contains("has ended without a result (signal"));
}

#[test]
fn a_parser_takes_more_files_than_fit_in_one_message() {
    let files = Vec::from_iter((0..300).map(|_| Fd::from(tempfile::tempfile().unwrap())));
    assert_eq!(run(Access::Files, files, |files| Ok(files.len())).unwrap(), 300);
}
