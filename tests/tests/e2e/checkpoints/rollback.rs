//! What a checkpoint leaves running, and what a rollback restores.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use smolder_tests::host::{Undo, with_cni};
use smolder_tests::shell::TIMEOUT;

use super::*;

/// A client that stays attached to a shell.
struct AttachedShell {
    client: Child,
    output: BufReader<std::process::ChildStdout>,
}

impl AttachedShell {
    fn spawn(command: &str) -> Self {
        let mut child = Command::new("sh");
        let mut child = child
            .args(["-c", &format!("exec {command}")])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        Self { client: child, output }
    }

    /// Sends one line to the shell, and returns the next line of output.
    fn ask(&mut self, line: &str) -> String {
        writeln!(self.client.stdin.as_ref().unwrap(), "{line}").unwrap();
        self.output.by_ref().lines().next().unwrap().unwrap()
    }

    /// Waits for the client to end, with its stdin still open, and returns its exit status.
    fn status(mut self) -> Option<i32> {
        let _stdin = self.client.stdin.take();
        self.client.wait().unwrap().code()
    }
}

#[test]
fn a_vmm_waits_for_the_next_rollback_only_while_the_sandbox_runs() {
    tidy(|| {
        let _checkpoints = with_checkpoints();
        let container = start_repl("");
        let vmms = || host::processes("firecracker");
        eval(&container, "n=1");
        assert_eq!(vmms().len(), 1);
        container.checkpoint("one");
        let successor = container.await_successor();
        eval(&container, "n=2");
        container.roll_back("one").ok();
        assert!(successor.join("root/vmstate").exists());
        assert_eq!(eval(&container, "echo $n; n=3"), "1");

        host::signal(&container.await_successor(), rustix::process::Signal::KILL);
        container.roll_back("one").ok();
        assert_eq!(eval(&container, "echo $n"), "1");
        container.await_successor();
        container.pause();
        assert_eq!(vmms().len(), 0);
        container.resume();
        container.checkpoint("two");
        container.await_successor();
        container.kill_shim();
    });
}

#[test]
fn the_task_and_its_clients_stay_and_later_execs_end() {
    test(|| {
        let container = Container::named();
        let mut init =
            AttachedShell::spawn(&format!("{} {BUSYBOX} {} sh", Runtime::Smolder.ctr_run(), container.id));
        assert_eq!(init.ask("n=1; seq 5 > /lines; exec 3< /lines; read line <&3; echo $line"), "1");
        let [mut early, mut ended] =
            [(); 2].map(|()| AttachedShell::spawn(&container.exec_command("", "sh")));
        assert_eq!([early.ask("m=1; echo $m"), ended.ask("echo here")], ["1", "here"]);
        let pid = container.pids().task_pid;
        let count_lines = |pid| sh(&format!("cat /proc/{pid}/root/lines | wc -l"));
        assert_eq!(count_lines(pid), "5");

        container.checkpoint("one");
        let bulk = "head -c 700000 /dev/zero | tr '\\0' x; echo";
        assert_eq!(init.ask(&format!("n=2; read line <&3; echo 6 >> /lines; {bulk}")).len(), 700_000);
        assert_eq!([early.ask("m=2; echo $m"), ended.ask("echo bye; exit 7")], ["2", "bye"]);
        assert_eq!((ended.status(), count_lines(pid)), (Some(7), "6".into()));
        container.checkpoint("two");
        let mut late = AttachedShell::spawn(&container.exec_command("", "sh"));
        late.ask("echo");

        container.roll_back("one").ok();
        assert_eq!(late.status(), Some(137));
        assert_eq!([init.ask("read line <&3; echo $n $line"), early.ask("echo $m")], ["1 2", "1"]);
        assert_eq!(
            (container.pids().task_pid, count_lines(pid), container.status()),
            (pid, "5".into(), "RUNNING".into())
        );
        assert_eq!(init.ask(bulk).len(), 700_000);
        assert_eq!(init.ask(&format!("x={}; echo ${{#x}}", "y".repeat(300_000))), "300000");

        container.smolder("standby").ok();
        container.roll_back("two").ok();
        assert_eq!([init.ask("read line <&3; echo $n $line"), early.ask("echo $m; exit 3")], ["2 3", "2"]);
        assert_eq!((early.status(), container.field("checkpoint")), (Some(3), "two".into()));
        init.ask("echo; exit 5");
        assert_eq!(init.status(), Some(5));
    });
}

#[test]
fn bind_mounts_and_limits_stay_as_they_are() {
    test(|| {
        let _dir = Undo("rm -r /tmp/shared".into());
        sh("mkdir /tmp/shared; seq 3 > /tmp/shared/lines");
        let hosts = "--mount type=bind,src=/etc/hosts,dst=/etc/hosts,options=rbind:ro";
        let container = start_repl_in(
            PYTHON,
            &format!("{hosts} --mount type=bind,src=/tmp/shared,dst=/shared,options=rbind:rw"),
        );
        assert_eq!(eval(&container, "exec 3< /shared/lines; flock 3; read line <&3; echo $line"), "1");
        container.checkpoint("open");
        eval(&container, "exec 3<&-; echo later > /shared/note");
        sh("flock -n /tmp/shared/lines true");
        let limit = r#"{"memory": {"limit": 104857600}}"#;
        let mut request =
            containerd_shim_protos::api::UpdateTaskRequest { id: container.id.clone(), ..Default::default() };
        request.resources.mut_or_insert_default().value = limit.into();
        container.shim().update(container::call_context(), &request).unwrap();

        let rolled_back = container.roll_back("open");
        assert!(rolled_back.stderr.contains("have not rolled back: /shared\n"), "{rolled_back:?}");
        assert_eq!(eval(&container, "read line <&3; echo $line; cat /shared/note"), "2\nlater");
        assert_eq!(try_sh("flock -n /tmp/shared/lines true").status, 1);
        assert!(container.task("metrics").ok().contains("104857600"));
    });
}

#[test]
fn deleted_files_that_are_open_come_back_after_a_rollback_a_crash_in_standby_and_an_export() {
    test(|| {
        let _dirs = Undo("rm -rf /var/tmp/scratch /var/tmp/config /var/tmp/open.smolder".into());
        sh("mkdir /var/tmp/scratch /var/tmp/config
            (head -c 70M /dev/zero; echo end) | tee /var/tmp/scratch/file > /var/tmp/config/file; echo old >> /var/tmp/config/file");
        let mounts = "--mount type=bind,src=/var/tmp/scratch,dst=/scratch,options=rbind:rw \
            --mount type=bind,src=/var/tmp/config,dst=/config,options=rbind:ro";
        let container = start_repl(mounts);
        eval(&container, "exec 5<> /scratch/file 6< /config/file; rm /scratch/file");
        sh("rm /var/tmp/config/file");
        let read = "echo $(tail -c 4 /proc/1/fd/5) $(tail -c 4 /proc/1/fd/6) $(sh -c 'echo > /proc/1/fd/6' 2> /dev/null || echo refused)";
        container.checkpoint("open");
        eval(&container, "echo new >> /proc/1/fd/5; exec 6<&-");
        container.roll_back("open");
        assert_eq!(container.exec(read).ok(), "end old refused");

        container.snapshot_bytes();
        container.kill_shim();
        container.start_again();
        assert_eq!(container.exec(read).ok(), "end old refused");

        sh(
            "smolder export open /var/tmp/open.smolder; smolder forget open; smolder import /var/tmp/open.smolder",
        );
        let clone = Runtime::Smolder.start(&format!("{mounts} --annotation smolder.from=open"), "exit 1");
        assert_eq!(clone.exec(read).ok(), "end old refused");
        assert_eq!(sh("ls -A /var/tmp/scratch /var/tmp/config | grep -c file || true"), "0");
    });
}

#[test]
fn a_mount_without_room_for_a_deleted_file_refuses_a_clone_and_lets_a_rollback_go_on() {
    test(|| {
        let _dir = Undo("umount -l /var/tmp/small; rmdir /var/tmp/small".into());
        sh("mkdir /var/tmp/small; mount -t tmpfs -o size=3m small /var/tmp/small");
        let mount = "--mount type=bind,src=/var/tmp/small,dst=/small,options=rbind:rw";
        let container = start_repl(mount);
        eval(&container, "head -c 2000000 /dev/urandom > /small/file; exec 5< /small/file; rm /small/file");
        container.checkpoint("open");
        Runtime::Smolder
            .run(&format!("{mount} --annotation smolder.from=open"), "true")
            .fails_with("No space left");

        eval(&container, "exec 5<&-");
        eventually("the file is gone", || {
            try_sh("head -c 2000000 /dev/zero > /var/tmp/small/other").status == 0
        });
        container.roll_back("open");
        container.exec("wc -c < /proc/1/fd/5").fails_with("Stale file handle");
        sh("rm /var/tmp/small/other");
        container.roll_back("open");
        assert_eq!(container.exec("wc -c < /proc/1/fd/5").ok(), "2000000");
    });
}

#[test]
fn a_symlink_with_which_the_guest_replaces_a_bind_mounts_source_is_not_followed() {
    test(|| {
        let _dir = Undo("rm -r /tmp/shared /tmp/private".into());
        sh("mkdir -p /tmp/shared/cache /tmp/private");
        let container = start_repl(
            "--mount type=bind,src=/tmp/shared,dst=/w,options=rbind:rw \
            --mount type=bind,src=/tmp/shared/cache,dst=/cache,options=rbind:rw",
        );
        container.checkpoint("before");
        eval(&container, "n=on; mv /w/cache /w/old; ln -s /tmp/private /w/cache");
        container.roll_back("before").fails_with("so nothing is rolled back");
        try_sh(&format!("smolder fork {} twin", container.id)).fails_with("now leads out of");
        assert_eq!(eval(&container, "echo $n"), "on");
    });
}

/// Some releases of Firecracker leave a frame that arrives just after one snapshot out of the next snapshot.
#[test]
fn a_connection_survives_and_its_unread_data_is_in_the_checkpoint() {
    test(|| {
        let _network = with_cni();
        let script = "mkfifo /in /out /go; nc -l -p 7 -e sh -c 'echo hello; read go < /go; head -n 40 > /got; echo bye' &";
        let container = Runtime::Smolder.start(
            "--cni",
            &format!("{script} {}", smolder_tests::repl::REPL_SCRIPT.split_once("; ").unwrap().1),
        );
        let mut client = None;
        eventually("the server listens", || {
            client = TcpStream::connect("10.9.0.2:7").ok();
            client.is_some()
        });
        let mut client = BufReader::new(client.unwrap());
        client.get_ref().set_read_timeout(Some(TIMEOUT)).and(client.get_ref().set_nodelay(true)).unwrap();
        assert_eq!(client.by_ref().lines().next().unwrap().unwrap(), "hello");

        container.checkpoint("before");
        let lines: Vec<_> = (0..40).map(|n| format!("{n}").repeat(400)).collect();
        lines.iter().for_each(|line| client.get_mut().write_all(format!("{line}\n").as_bytes()).unwrap());
        eventually("the lines have arrived", || {
            eval(&container, "netstat -tn").contains(&(lines.concat().len() + 40).to_string())
        });
        container.checkpoint("unread");
        eval(&container, "echo > /go");
        assert_eq!(client.by_ref().lines().next().unwrap().unwrap(), "bye");

        container.roll_back("unread").ok();
        assert_eq!(
            eval(&container, "echo > /go; until [ -s /got ]; do sleep .1; done; sleep 1; cat /got"),
            lines.join("\n")
        );
        sh("curl -s --max-time 60 10.9.0.2:9 || [[ $? == 7 ]]");
    });
}

#[test]
fn a_refused_checkpoint_or_rollback_leaves_the_sandbox_running() {
    test(|| {
        let container = start_repl("");
        let small = start_repl("--annotation smolder.memory=256MiB");
        eval(&small, "n=1");
        container.checkpoint("large");
        try_sh(&format!("smolder checkpoint {} large", small.id)).fails_with("already a checkpoint large");
        for name in ["../up", "''", "a/b", "'a b'"] {
            let refused = try_sh(&format!("smolder checkpoint {} {name}", small.id));
            assert!(
                refused.status == 1
                    && (refused.stderr.contains("cannot name") || refused.stderr.contains("Kubernetes")),
                "{refused:?}"
            );
        }
        small.roll_back("absent").fails_with("there is no checkpoint absent");
        small.roll_back("large").fails_with("its guest has 1 vCPUs, 2048 MiB");

        small.pause();
        small.checkpoint("paused");
        small.roll_back("paused").fails_with("paused");
        assert_eq!(small.status(), "PAUSED");
        small.resume();
        assert_eq!(eval(&small, "echo $n"), "1");
        container.roll_back("paused").ok();
        assert_eq!(
            (eval(&container, "echo $n"), container.field("guest_memory_bytes")),
            ("1".into(), (256 << 20).into())
        );
    });
}

#[test]
fn the_tree_search_in_the_manual_finds_its_way() {
    let manual = include_str!("../../../../docs/checkpoints.md");
    let script = manual.split("```bash\n").nth(1).unwrap().split("```").next().unwrap();
    test(|| {
        assert_eq!(
            sh(&format!("bash -c {} search {BUSYBOX}", quote(script))).lines().next(),
            Some("1 +3 *2 = 8")
        )
    });
}
