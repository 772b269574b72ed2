//! Restarts and crashes of the programs around a task.

use smolder_tests::host::{await_snapshotter, processes};
use smolder_tests::*;

under_both! {
    fn a_restart_of_containerd_loses_no_task(runtime) {
        let script = "echo kept > /note; trap 'exit 5' TERM; echo ready; sleep 1000 & wait";
        let [running, paused, exiting] = [(); 3].map(|()| runtime.start("", script));
        [&running, &paused, &exiting].iter().for_each(|container| container.await_log("ready"));
        paused.task("pause").ok();
        sh("systemctl kill -s KILL --kill-whom=main containerd; systemctl restart containerd");
        assert_eq!([running.status(), paused.status()], ["RUNNING", "PAUSED"]);

        paused.task("resume").ok();
        for container in [&running, &paused] {
            assert_eq!(container.exec("cat /note").ok(), "kept");
        }
        exiting.task("kill").ok();
        assert_eq!(exiting.wait(), 5);
    }
}

#[test]
fn an_exit_while_containerd_is_down_is_not_lost() {
    tidy(|| {
        use containerd_shim_protos::api::KillRequest;
        let container = Runtime::Smolder.idle("");
        let restart = host::Undo("systemctl start containerd".into());
        sh("systemctl stop containerd");
        let kill = KillRequest { id: container.id.clone(), signal: 9, ..Default::default() };
        container.shim().kill(container::call_context(), &kill).unwrap();
        container.wait();
        drop(restart);
        assert_eq!(container.status(), "STOPPED");
        container.assert_removed_with(137);
    });
}

#[test]
fn a_crash_of_the_snapshotter_disturbs_no_container() {
    tidy(|| {
        let containers = [Runtime::Smolder, Runtime::RuncOnSmolderSnapshots].map(|runtime| runtime.idle(""));
        sh("systemctl kill -s KILL smolder-snapshotter; systemctl restart smolder-snapshotter");
        await_snapshotter();
        for container in &containers {
            container.exec("cat /bin/busybox > /dev/null").ok();
        }
        assert_eq!(Runtime::Smolder.run("", "echo new").ok(), "new");
    });
}

#[test]
fn a_killed_vmm_or_task_pid_stops_the_task() {
    tidy(|| {
        for name in ["firecracker", "smolder-task"] {
            let container = Runtime::Smolder.idle("");
            let [victim] = &processes(name)[..] else { panic!("not one {name}") };
            sh(&format!("kill -KILL {}", victim.file_name().unwrap().display()));
            assert_eq!(container.wait(), 137);
        }
    });
}

#[test]
fn a_killed_shim_leaves_nothing_behind() {
    for verb in ["ps", "pause"] {
        tidy(|| {
            let container = Runtime::Smolder.idle("");
            container.task(verb).ok();
            container.kill_shim();
            assert!(!container.cgroup().exists());
        });
    }
}

/// With the slow hook, containerd stops waiting for Create, and removes the bundle before the shim has ended.
#[test]
fn an_interrupted_start_leaves_nothing_behind() {
    for hook in ["true", "while [ -e config.json ]; do sleep .5; done"] {
        tidy(|| {
            let container = Container::named();
            let _hooks = crate::hooks::install(&["createRuntime"], hook);
            let run = format!(
                "{} -d {} {BUSYBOX} {} sleep 1000",
                Runtime::Smolder.ctr_run(),
                crate::hooks::DEVICE,
                container.id
            );
            // The cgroup is the first thing that Create makes.
            sh(&format!(
                "{run} & until [ -e {} ]; do sleep .02; done; kill -KILL $!",
                container.cgroup().display()
            ));
            // If Create won the race there is a task, which is removed with the container as usual.
            eventually("the task exists or its shim has ended", || {
                container.status() != "ABSENT" || processes("containerd-shim").is_empty()
            });
        });
    }
}

/// The wrapper starts the shim and never reports its address, so containerd is still waiting when the client dies.
#[test]
fn a_shim_that_containerd_never_connects_to_ends() {
    tidy(|| {
        let container = Container::named();
        let _wrapper = host::Undo("rm -f /opt/lab/slow-shim /run/shim-started".into());
        sh(&format!(
            r#"cat > /opt/lab/slow-shim <<'SCRIPT'
#!/bin/sh
case "$*" in *start) ;; *) exec containerd-shim-smolder-v2 "$@" ;; esac
containerd-shim-smolder-v2 "$@" >/dev/null && touch /run/shim-started && exec sleep 1000
SCRIPT
            chmod +x /opt/lab/slow-shim
            ctr run -d --snapshotter smolder --runtime /opt/lab/slow-shim {BUSYBOX} {} true &
            until [ -e /run/shim-started ]; do kill -0 $!; sleep .1; done; kill -KILL $!"#,
            container.id
        ));
        eventually("the shim has ended", || processes("containerd-shim").is_empty());
    });
}

#[test]
fn sigkill_does_not_wait_in_line_for_a_guest_that_has_stopped_answering() {
    tidy(|| {
        let restore = host::with_short_guest_timeout();
        let container = Runtime::Smolder.idle("");
        drop(restore);
        sh(&format!("kill -STOP {}", processes("firecracker")[0].file_name().unwrap().display()));
        // If the shim served the forty signals below in turn before the SIGKILL, the test would time out.
        let shim = container.shim();
        let id = &container.id;
        let term =
            containerd_shim_protos::api::KillRequest { id: id.clone(), signal: 15, ..Default::default() };
        let short_timeout =
            || containerd_shim_protos::ttrpc::context::with_duration(std::time::Duration::from_millis(50));
        (0..40).for_each(|_| assert!(shim.kill(short_timeout(), &term).is_err()));
        container.task("kill -s KILL");
        assert_eq!(container.wait(), 137);
    });
}
