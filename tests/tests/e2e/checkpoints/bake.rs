//! `smolder bake`, which makes a checkpoint that is cleaned for others to start from.

use smolder_tests::host::{ROOT, Undo};

use super::*;

/// Returns the names of the checkpoint's files that have `canary` in their bytes.
fn files_containing(name: &str, canary: &str) -> String {
    let search = "import os, sys
def parts(file, at=0):
    try:
        while True:
            start = os.lseek(file, at, os.SEEK_DATA); at = os.lseek(file, start, os.SEEK_HOLE)
            yield os.pread(file, at - start, start)
    except OSError: pass
print(*sorted(name for name in os.listdir() if any(sys.argv[1].encode() in part for part in parts(os.open(name, 0)))))";
    // A checkpoint's files may be merged at any time, unless its directory is locked.
    sh(&format!("cd {ROOT}/checkpoints/default/{name}; flock . python3 -c {} {canary}", quote(search)))
}

#[test]
fn no_canary_is_left_in_a_baked_checkpoint_and_its_source_keeps_everything() {
    test(|| {
        let _dir = Undo("rm -r /tmp/shared".into());
        sh("mkdir /tmp/shared; touch /tmp/shared/host.pid /tmp/shared/.bash_history");
        let flags =
            "--annotation smolder.cpus=2 --mount type=bind,src=/tmp/shared,dst=/tmp/shared,options=rbind:rw";
        let source = start_repl(flags);
        let [kept, deleted, typed] = ["kept", "deleted", "typed"].map(|word| format!("canary-{word}-7c1f9e"));
        source.exec(&format!(
            "mkdir -p /tmp/deep /var/tmp /root; yes {kept} | head -c 300000 | tee /tmp/deep/file /var/tmp/file > /dev/shm/file
            echo {kept} > /tmp/small; echo {kept} > /root/.ash_history; echo 4321 > /run/gone.pid; echo 1 > /run/live.pid
            yes {deleted} | head -c 3000000 > /big; echo {deleted} > /small; sync; rm /big /small; echo stays > /note"
        )).ok();
        sh(&format!("echo {typed} | {}", source.exec_command("", "head -n1 | tee /tmp/typed")));
        eval(&source, "n=live; echo open > /tmp/open; exec 3< /tmp/open");
        source.checkpoint("plain");
        assert_ne!(files_containing("plain", &kept), "");

        let report = json(&format!("smolder bake --json {} clean", source.id));
        let mut removed: Vec<_> =
            report["removed"].as_array().unwrap().iter().map(|path| path.as_str().unwrap()).collect();
        removed.sort_unstable();
        assert_eq!(
            removed.join(" "),
            "/dev/shm/file /root/.ash_history /run/gone.pid /tmp/deep /tmp/deep/file /tmp/open /tmp/small /tmp/typed /var/tmp/file"
        );
        for warning in [
            "/tmp/shared is a link or a bind mount",
            "the removed file /tmp/open open",
            "live processes stay, and every clone has the same: sh (1)",
        ] {
            assert!(report["warnings"].to_string().contains(warning), "{report}");
        }
        assert_eq!([&kept, &deleted, &typed].map(|canary| files_containing("clean", canary)), [""; 3]);
        let zero_pages = "import os
file, at, zeros = os.open('memory', 0), 0, 0
try:
    while True:
        at = os.lseek(file, at, os.SEEK_DATA); zeros += os.pread(file, 4096, at) == bytes(4096); at += 4096
except OSError: print(zeros)";
        // Drop the page cache first, because SEEK_DATA would count a cached hole as data.
        let zeros = format!(
            "sync; echo 1 > /proc/sys/vm/drop_caches; cd {ROOT}/checkpoints/default/clean; python3 -c {}",
            quote(zero_pages)
        );
        assert_eq!(sh(&zeros), "0");

        assert_eq!(eval(&source, "echo $n; cat /tmp/small /tmp/typed"), format!("live\n{kept}\n{typed}"));
        assert_eq!(
            (sh("ls -A /tmp/shared | wc -l"), source.field("checkpoint")),
            ("2".into(), "plain".into())
        );
        let clone = clone_of("clean", flags);
        let seen =
            eval(&clone, "echo $n; cat /note /run/live.pid - <&3; find /tmp /var/tmp /dev/shm -xdev | xargs");
        assert_eq!(seen, "live\nstays\n1\nopen\n/tmp /tmp/shared /var/tmp /dev/shm");
    });
}

#[test]
fn bake_removes_only_sockets_that_nobody_has_bound_and_warns_of_staged_directories() {
    test(|| {
        let script = "import socket, time
live, dead = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
live.bind('/run/live'); live.listen(); dead.bind('/srv/dead'); dead.close()
print('ready', flush=True); live.accept()";
        let staged =
            "--mount type=bind,src=/etc/smolder,dst=/src,options=rbind:rw --annotation smolder.staged=/src";
        let source = Runtime::Smolder.start_in(PYTHON, staged, &format!("exec python3 -c {}", quote(script)));
        source.await_log("ready");
        source.smolder("standby").ok();
        let baked = try_sh(&format!("smolder bake {} clean", source.id));
        assert!(baked.stderr.contains("/src is staged and is not cleaned"), "{baked:?}");
        assert_eq!(baked.ok(), "removed /srv/dead\nclean");
        assert_eq!(source.field("state"), "standby");
        let clone =
            Runtime::Smolder.start_in(PYTHON, &format!("{staged} --annotation smolder.from=clean"), "exit 1");
        clone.exec("test -S /run/live").ok();
        assert_eq!(clone.status(), "RUNNING");
    });
}
