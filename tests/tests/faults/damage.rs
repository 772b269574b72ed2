//! When any file of a snapshot is truncated or altered, the restore is refused with that file's name.

use std::fs::File;
use std::os::unix::fs::FileExt;

use smolder_tests::host::{ROOT, Undo, with_checkpoints};
use smolder_tests::repl::{eval, start_repl};
use smolder_tests::*;

use crate::setting;

const SHARE: &str = "--mount type=bind,src=/etc/hosts,dst=/etc/hosts,options=rbind:ro";
/// The files that both a suspended sandbox and a checkpoint have.
const FILES: [&str; 6] = ["manifest.json", "pagemap.json", "vmstate", "shares", "sums", "memory"];

/// Alters the file `name`, and then truncates it, each time without its extended attributes. Asserts each
/// time that `attempt` fails, and repairs the file.
fn assert_refused(dir: &str, name: &str, attempt: impl Fn() -> Outcome) {
    let path = format!("{dir}/{name}");
    // The file may be a hard link to the template's, so give it an inode of its own first.
    sh(&format!("cp -a {path} {path}.whole; cp -a --remove-destination {path}.whole {path}"));
    let file = File::options().read(true).write(true).open(&path).unwrap();
    let length = file.metadata().unwrap().len();
    let mut random = fastrand::Rng::with_seed(setting("SEED").unwrap_or(0));
    // The guest's kernel is at 16 MiB, so its pages are in use.
    let (offset, named) = match name {
        "memory" => (random.u64(17 << 20..18 << 20), "memory or sums"),
        "sums" => (random.u64(17 << 10..18 << 10), "memory or sums"),
        _ => (random.u64(..length), name),
    };
    for truncate in [false, true] {
        let mut byte = [0];
        file.read_exact_at(&mut byte, offset)
            .and_then(|()| file.write_all_at(&[byte[0] ^ 1], offset))
            .unwrap();
        file.set_len(if truncate { offset + 1 } else { length }).unwrap();
        for attribute in ["user.smolder.checksum", "user.smolder.sound"] {
            let _ = rustix::fs::fremovexattr(&file, attribute);
        }
        attempt().fails_with(&format!("{named} is damaged"));
        sh(&format!("cp -a {path}.whole {path}"));
    }
    sh(&format!("rm {path}.whole"));
}

#[test]
fn a_suspended_sandboxs_damaged_snapshot_is_refused_and_kept() {
    tidy(|| {
        let container = start_repl(SHARE);
        eval(&container, "n=kept");
        container.snapshot_bytes();
        let dir = container.sandbox_dir();
        for name in ["manifest.json", "pagemap.json", "vmstate"] {
            assert_refused(&dir, name, || container.smolder("wake"));
        }
        container.kill_shim();
        for name in FILES.into_iter().chain(["asleep.json", "checksums.json"]) {
            assert_refused(&dir, name, || container.task("start -d --null-io"));
        }
        container.task("start -d --null-io").ok();
        assert_eq!(eval(&container, "echo $n"), "kept");
    });
}

#[test]
fn a_rollback_to_a_damaged_checkpoint_leaves_the_sandbox_running() {
    tidy(|| {
        sh("smolder volume create data --size 16m");
        let _volume = Undo("smolder volume rm data".into());
        let _checkpoints = with_checkpoints();
        let container = start_repl(&format!("{SHARE} --annotation smolder.volume.data=/v"));
        eval(&container, "n=then; echo then > /v/f");
        container.checkpoint("then");
        container.roll_back("then").ok();
        eval(&container, "n=now; echo now > /v/f");
        for name in FILES.into_iter().chain(["checkpoint.json", "store0"]) {
            assert_refused(&format!("{ROOT}/checkpoints/default/then"), name, || container.roll_back("then"));
        }
        assert_eq!(eval(&container, "echo $n; cat /v/f"), "now\nnow");
        container.roll_back("then").ok();
        assert_eq!(eval(&container, "echo $n; cat /v/f"), "then\nthen");
    });
}

#[test]
fn a_suspended_sandbox_checks_the_memory_that_it_shares_with_a_checkpoint() {
    tidy(|| {
        let _checkpoints = with_checkpoints();
        let container = start_repl("");
        eval(&container, "n=kept");
        container.smolder("standby").ok();
        container.checkpoint("asleep");
        let file = File::options()
            .read(true)
            .write(true)
            .open(format!("{}/template-memory", container.sandbox_dir()))
            .unwrap();
        let mut bytes = [0; 6];
        file.read_exact_at(&mut bytes, 17 << 20)
            .and_then(|()| file.write_all_at(b"damage", 17 << 20))
            .unwrap();
        container.smolder("wake").fails_with("template-memory or template-sums is damaged");
        file.write_all_at(&bytes, 17 << 20).unwrap();
        assert_eq!(eval(&container, "echo $n"), "kept");
    });
}

#[test]
fn a_damaged_template_is_built_again() {
    tidy(|| {
        let run = || Runtime::Smolder.run("--annotation smolder.memory=256m", "echo ran").ok();
        let in_template = |script: &str| sh(&format!("cd {ROOT}/templates/*-1-0-0s-1x256; {script}"));
        run();
        for damage in ["truncate -s 9 vmstate", "printf damage | dd of=memory bs=1 seek=17M conv=notrunc"] {
            let made = in_template(&format!("{damage}; stat -c %w ."));
            assert_eq!(run(), "ran");
            assert_ne!(in_template("stat -c %w ."), made);
        }
    });
}
