//! Bind mounts across pauses, a source that hangs, and the confinement of the file server.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::process::{Child, Command, Stdio};

use containerd_shim_protos::api::{KillRequest, StateRequest};
use smolder_tests::host::{Undo, processes, read_counter, with_checkpoints};
use smolder_tests::shell::quote;
use smolder_tests::*;

fn bind(dir: &tempfile::TempDir, options: &str) -> String {
    format!("--mount type=bind,src={},dst=/mnt,options=rbind:{options}", dir.path().display())
}

#[test]
fn random_operations_with_pauses_among_them_match_a_local_directory() {
    tidy(|| {
        let seed = std::env::var("SEED").unwrap_or("1".into());
        let script = quote(include_str!("operations.py"));
        let [local, shared] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let expected = sh(&format!("python3 -c {script} {} {seed} 600 600", local.path().display()));
        assert!(expected.matches("None").count() > 50, "{expected}");

        let script = format!("exec python3 -c {script} /mnt {seed} 600 100");
        let container = Runtime::Smolder.start_in(PYTHON, &bind(&shared, "rw"), &script);
        let proceed = KillRequest { id: container.id.clone(), signal: 10, ..Default::default() };
        for stride in 1..6 {
            container.await_log(&format!("\n{} ", stride * 100 - 1));
            // The first pause falls between two operations, and each later pause falls wherever the script
            // then is.
            if stride == 1 {
                container.cycle();
            }
            container.shim().kill(container::call_context(), &proceed).unwrap();
            if stride < 5 {
                container.await_log(&format!("\n{} ", stride * 100));
                container.cycle();
            }
        }
        assert_eq!(container.wait(), 0, "{}", container.log());
        let log = container.log();
        log.lines().zip(expected.lines()).for_each(|(actual, expected)| assert_eq!(actual, expected));
        assert_eq!(log.lines().count(), 600);
        let tree = |dir: &tempfile::TempDir| {
            let list = "find . -mindepth 1 -printf '%p %y %m %U %n %l\n' | sort; find . -type f -exec md5sum {} + | sort";
            sh(&format!("cd {}; {list}", dir.path().display()))
        };
        assert_eq!(tree(&shared), tree(&local));
    });
}

#[test]
fn a_process_can_splice_between_a_bind_mount_and_its_standard_streams() {
    tidy(|| {
        let dir = tempfile::tempdir().unwrap();
        sh(&format!("cd {}; for n in $(seq 100 199); do echo $n > $n; done", dir.path().display()));
        // busybox's cat uses sendfile, which holds the pipe's lock while it reads the file.
        for flags in ["", "--annotation smolder.staged=/mnt"] {
            let output = Runtime::Smolder.run(&format!("{} {flags}", bind(&dir, "rw")), "cat /mnt/*").ok();
            assert_eq!(output, sh("seq 100 199"));
        }
        let program = "import os\nfile = os.open('/mnt/input', os.O_WRONLY | os.O_CREAT)\nwhile os.splice(0, file, 4096): pass";
        let container = Runtime::Smolder.start_in(PYTHON, &bind(&dir, "rw"), "exec sleep infinity");
        let (id, program) = (&container.id, quote(program));
        sh(&format!("seq 50000 | ctr task exec --exec-id splice {id} python3 -Sc {program}"));
        sh(&format!("seq 50000 | cmp - {}/input", dir.path().display()));
    });
}

#[test]
fn busy_files_bypass_the_shim_and_lose_nothing_at_a_pause_or_a_checkpoint() {
    tidy(|| {
        let _checkpoints = with_checkpoints();
        let dir = tempfile::tempdir().unwrap();
        sh(&format!("head -c 2000000 /dev/urandom > {}/source", dir.path().display()));
        let script = "cd /mnt; while cp source copy && cmp source copy; do echo copied; done";
        let container = Runtime::Smolder.start(&bind(&dir, "rw"), script);
        let await_copies = |count: usize| {
            let wanted = container.log().lines().count() + count;
            eventually("the copies go on", || container.log().lines().count() >= wanted);
        };
        let shim_io = format!("/proc/{}/io", container.pids().shim_pid);
        for round in 0..4 {
            await_copies(1);
            let written = || read_counter(shim_io.as_ref(), "wchar:");
            let before = written();
            await_copies(2);
            assert!(written() - before < 500_000, "the shim has relayed {} bytes", written() - before);
            if round % 2 == 0 { container.cycle() } else { container.checkpoint(&format!("round{round}")) }
        }
        await_copies(2);
        assert!(container.log().lines().all(|line| line == "copied"), "{}", container.log());
    });
}

under_both! {
    fn an_unnamed_file_gets_a_name_only_when_it_is_linked(runtime) {
        let dir = tempfile::tempdir().unwrap();
        let program = "import os
file = os.open('/mnt', os.O_TMPFILE | os.O_RDWR, 0o640); os.write(file, b'text'); print(os.listdir('/mnt'))
os.link(f'/proc/self/fd/{file}', 'named', dst_dir_fd=os.open('/mnt', os.O_RDONLY))";
        assert_eq!(sh(&runtime.command(&bind(&dir, "rw"), PYTHON, &format!("python3 -Sc {}", quote(program)))), "[]");
        assert_eq!(sh(&format!("cd {}; stat -c %a named; cat named", dir.path().display())), "640\ntext");
    }

    fn a_working_directory_an_open_file_and_a_wait_for_a_lock_survive_a_pause(runtime) {
        let dir = tempfile::tempdir().unwrap();
        let lock = fs::File::create(dir.path().join("lock")).unwrap();
        lock.lock().unwrap();
        let script = "import fcntl, os
os.mkdir('/mnt/d'); os.chdir('/mnt/d'); f = open('f', 'w'); print('waiting', flush=True)
fcntl.flock(os.open('/mnt/lock', os.O_RDWR), fcntl.LOCK_EX); f.write(str(os.listdir())); f.close()";
        let container = runtime.start_in(PYTHON, &bind(&dir, "rw"), &format!("exec python3 -c {}", quote(script)));
        container.exec("until grep -q '^73 ' /proc/1/syscall; do sleep .2; done").ok();
        container.task("pause").ok();
        fs::rename(dir.path().join("d"), dir.path().join("moved")).unwrap();
        container.task("resume").ok();
        assert_eq!(container.status(), "RUNNING");
        drop(lock);
        assert_eq!(container.wait(), 0, "{}", container.log());
        assert_eq!(fs::read_to_string(dir.path().join("moved/f")).unwrap(), "['f']");
    }
}

#[test]
fn a_privileged_guest_can_neither_write_to_a_read_only_share_nor_make_a_device() {
    tidy(|| {
        let [readonly, writable] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let flags = [bind(&readonly, "ro"), bind(&writable, "rw").replace("/mnt", "/rw")].join(" ");
        let inner = writable.path().join("in");
        fs::create_dir(&inner).unwrap();
        let flags = format!("{flags} --mount type=bind,src={},dst=/rw/in,options=rbind:ro", inner.display());
        let script = "umount /rw/in; touch /rw/in/f 2>&1; mount -o remount,bind,rw /mnt; grep -c ' /mnt fuse rw' /proc/mounts; touch /mnt/f 2>&1; mknod /rw/disk b 8 0 2>&1; ls /mnt /rw";
        assert_eq!(
            Runtime::Smolder.run(&format!("--cap-add CAP_SYS_ADMIN {flags}"), script).ok(),
            "touch: /rw/in/f: Read-only file system\n1\ntouch: /mnt/f: Read-only file system\nmknod: /rw/disk: Operation not permitted\n/mnt:\n\n/rw:\nin"
        );
    });
}

#[test]
fn the_server_sees_only_its_shares_and_its_death_stops_the_task() {
    tidy(|| {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("f"), "").unwrap();
        let container = Runtime::Smolder.idle(&bind(&dir, "rw"));
        let [server] = &processes("smolder-files")[..] else { panic!("not one server") };
        let inspect = "find root/; grep -E '^(CapEff|Seccomp|NoNewPrivs):' status; cat cgroup; stat -c %i cwd/ cwd/.. | uniq | wc -l";
        assert_eq!(
            sh(&format!("cd {}; {inspect}", server.display())),
            format!(
                "root/\nroot/0\nroot/0/f\nCapEff:\t00000000800000db\nNoNewPrivs:\t1\nSeccomp:\t2\n0::/default/{}\n1",
                container.id
            )
        );
        sh(&format!("kill -KILL {}", server.file_name().unwrap().display()));
        assert_eq!(container.wait(), 137);
    });
}

/// A FUSE filesystem that can be made to hang, as NFS does when its server is away.
struct HangingFilesystem {
    mount_point: tempfile::TempDir,
    server: Child,
    /// A mount of fusectl, the kernel's filesystem that describes each FUSE connection.
    fusectl: tempfile::TempDir,
    connection: u32,
}

impl HangingFilesystem {
    fn mount() -> Self {
        let mount_point = tempfile::tempdir().unwrap();
        let mut command = Command::new("python3");
        command.args(["-c", include_str!("empty_fuse.py")]).arg(mount_point.path());
        let mut server = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(server.stdout.take().unwrap()).lines();
        assert_eq!(output.next().unwrap().unwrap(), "mounted");
        let connection = rustix::fs::minor(mount_point.path().metadata().unwrap().dev());
        let fusectl = tempfile::tempdir().unwrap();
        sh(&format!("mount -t fusectl fusectl {}", fusectl.path().display()));
        Self { mount_point, server, fusectl, connection }
    }

    /// Stops the server until the result is dropped.
    fn hang(&self) -> Undo {
        sh(&format!("kill -STOP {}", self.server.id()));
        Undo(format!("kill -CONT {}", self.server.id()))
    }

    fn has_waiting_request(&self) -> bool {
        let waiting = self.fusectl.path().join(format!("{}/waiting", self.connection));
        fs::read_to_string(waiting).unwrap().trim() != "0"
    }
}

impl Drop for HangingFilesystem {
    fn drop(&mut self) {
        let _ = self.server.kill().and_then(|()| self.server.wait());
        for dir in [&self.mount_point, &self.fusectl] {
            try_sh(&format!("umount --lazy --no-canonicalize {}", dir.path().display()));
        }
    }
}

#[test]
fn the_shim_answers_while_a_rollback_waits_for_a_bind_mounts_source() {
    tidy(|| {
        let _checkpoints = with_checkpoints();
        let filesystem = HangingFilesystem::mount();
        let source = filesystem.mount_point.path().join("source");
        let flags = format!("--mount type=bind,src={},dst=/mnt,options=rbind:rw", source.display());
        let container = Runtime::Smolder.idle(&flags);
        container.checkpoint("base");

        std::thread::scope(|scope| {
            let hang = filesystem.hang();
            let rollback = scope.spawn(|| container.roll_back("base"));
            eventually("the rollback waits for the source", || filesystem.has_waiting_request());
            let state = StateRequest { id: container.id.clone(), ..Default::default() };
            container.shim().state(container::call_context(), &state).expect("the shim answers State");
            assert_eq!(container.field("state"), "running");
            assert!(!rollback.is_finished());
            drop(hang);
            rollback.join().unwrap().ok();
        });
    });
}
