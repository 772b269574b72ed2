//! Clones, which are containers that start from a checkpoint.

use std::collections::BTreeSet;

use smolder_tests::host::{Undo, with_cni};

use super::*;
use crate::hooks;

#[test]
fn each_clone_has_its_own_identity_and_its_own_writes() {
    test(|| {
        let _network = with_cni();
        let source = start_repl("--cni");
        eval(&source, "n=kept; mkdir /www; httpd -h /www");
        let clones = [(); 2].map(|()| Container::named());
        assert_eq!(
            sh(&format!("smolder fork {} {} {}", source.id, clones[0].id, clones[1].id)),
            format!("{}\n{}", clones[0].id, clones[1].id)
        );
        let all = [&source, &clones[0], &clones[1]];
        let identity = "echo $n; hostname; cat /sys/class/net/eth0/address; head -c 16 /dev/urandom | md5sum; hostname >> /www/index.html";
        let words: Vec<_> = all
            .iter()
            .flat_map(|one| eval(one, identity).lines().map(String::from).collect::<Vec<_>>())
            .collect();
        assert_eq!(
            (words.iter().filter(|word| *word == "kept").count(), BTreeSet::from_iter(&words).len()),
            (3, 10),
            "{words:?}"
        );
        let pages: Vec<_> = (2..5).map(|host| sh(&format!("curl -sf 10.9.0.{host}"))).collect();
        assert_eq!(pages, ["smolder", &clones[0].id, &clones[1].id]);

        // The checkpoint is of another sandbox, so the clone keeps its own hostname and address.
        clones[1].roll_back(&checkpoint_names()[0]).ok();
        eval(&clones[1], "echo again $(hostname) > /www/index.html");
        assert_eq!(sh("curl -sf 10.9.0.4"), format!("again {}", clones[1].id));
        try_sh(&format!("smolder fork {} {}", source.id, clones[0].id))
            .fails_with("already such a container");
        assert_eq!(eval(&clones[0], "echo $n"), "kept");
    });
}

#[test]
fn a_clone_starts_from_its_checkpoint_once_and_then_from_its_own_state() {
    test(|| {
        let source = start_repl("--memory-limit 209715200");
        eval(&source, "n=kept");
        source.checkpoint("base");
        drop(source);
        let clone = clone_of("base", "--annotation smolder.ttl=1h");
        assert_eq!(eval(&clone, "echo $n; n=own; echo own > /note"), "kept");
        assert!(
            clone.field("deadline_unix_millis").is_u64() && !clone.task("metrics").ok().contains("209715200")
        );
        clone.smolder("standby").ok();
        clone.kill_shim();
        clone.task("start -d --null-io").ok();
        assert_eq!(eval(&clone, "echo $n"), "own");
        clone.checkpoint("child");
        assert_eq!(json("smolder log --json")[1]["parent"], "base");

        clone.task("rm -f");
        assert_eq!(clone.task("start").status, 1, "its own command runs");
    });
}

#[test]
fn a_clone_that_is_larger_than_its_own_spec_would_make_it_can_be_forked() {
    test(|| {
        let source = start_repl("");
        eval(&source, "n=kept");
        source.checkpoint("base");
        let clone = clone_of("base", "--memory-limit 67108864");
        let second_clone = Container::named();
        sh(&format!("smolder fork {} {}", clone.id, second_clone.id));
        assert_eq!(
            (eval(&second_clone, "echo $n"), second_clone.field("guest_memory_bytes")),
            ("kept".into(), (2_u64 << 30).into())
        );
    });
}

#[test]
fn a_clone_never_has_more_than_its_spec_allows() {
    test(|| {
        let _dirs = Undo("rm -r /tmp/{mine,yours}".into());
        sh("cd /tmp; mkdir mine yours; echo mine > mine/f; echo yours, now > yours/f");
        let bind = |source: &str, mode: &str| {
            format!("--mount type=bind,src=/tmp/{source},dst=/data,options=rbind:{mode}")
        };
        let fitting = format!("--cap-add CAP_SYS_ADMIN {}", bind("yours", "ro"));
        let source = start_repl(&format!("--cap-add CAP_SYS_ADMIN {}", bind("mine", "rw")));
        assert_eq!(eval(&source, "cat /data/f"), "mine");
        source.checkpoint("base");
        for (flags, cause) in [
            (bind("mine", "rw"), "it has CAP_SYS_ADMIN, which the container does not"),
            ("--cap-add CAP_SYS_ADMIN".into(), "it has a bind mount on /data"),
            (format!("{fitting} --read-only"), "the container has a read-only root"),
            (format!("{fitting} --seccomp"), "the seccomp profile"),
            (format!("{fitting} --user 1000"), "the user 0"),
            (format!("{fitting} --annotation smolder.memory=256MiB"), "its memory is 2 GiB"),
        ] {
            Runtime::Smolder
                .run(&format!("--annotation smolder.from=base {flags}"), "true")
                .fails_with(cause);
        }
        let from = "--annotation smolder.from=base";
        try_sh(&Runtime::Smolder.command(&format!("{from} {fitting}"), PYTHON, "true"))
            .fails_with("it is of another image");

        let clone = clone_of("base", &fitting);
        eventually("the clone sees its own directory", || eval(&clone, "cat /data/f") == "yours, now");
        assert!(eval(&clone, "mount -o remount,rw /data; touch /data/new").contains("Read-only"));
        assert_eq!(sh("cd /tmp; ls mine yours | xargs"), "mine: f yours: f");
    });
}

#[test]
fn another_user_counts_against_a_clones_spec_while_it_has_a_process() {
    test(|| {
        let source = Runtime::Smolder.idle("--user 1000");
        sh(&source.exec_command("--user 0", "sleep infinity >/dev/null 2>&1 & echo $! > /daemon"));
        source.checkpoint("daemon");
        Runtime::Smolder
            .run("--user 1000 --annotation smolder.from=daemon", "true")
            .fails_with("it has the user 0");
        sh(&source.exec_command("--user 0", "kill $(cat /daemon)"));
        source.checkpoint("clean");
        assert_eq!(clone_of("clean", "--user 1000").exec("id -u").ok(), "1000");
    });
}

#[test]
fn a_checkpoint_is_visible_only_in_its_namespace_and_keeps_its_image() {
    test(|| {
        let _namespace =
            Undo("export CONTAINERD_NAMESPACE=other; smolder prune --all; ctr namespace rm other".into());
        start_repl("").checkpoint("base");
        let other = |script: &str| try_sh(&format!("export CONTAINERD_NAMESPACE=other; {script}"));
        other("ctr images import --snapshotter smolder /opt/lab/images/busybox.tar").ok();
        other(&Runtime::Smolder.command("--annotation smolder.from=base", BUSYBOX, "true"))
            .fails_with("there is no checkpoint base in namespace \"other\"");
        assert_eq!(other("smolder log --json").ok(), "[]");

        let layers = || {
            other("ctr leases create --id collect >&2; ctr leases rm --sync collect >&2; ctr snapshots --snapshotter smolder ls | wc -l").ok()
        };
        other(&format!(
            "{} -d {BUSYBOX} box sleep infinity; smolder checkpoint box kept; ctr task rm -f box; ctr container rm box; ctr images rm --sync {BUSYBOX}",
            Runtime::Smolder.ctr_run()
        )).ok();
        assert_eq!((layers(), other("ctr content ls -q | wc -l").ok() == "0"), ("2".into(), false));
        other("smolder forget kept").ok();
        assert_eq!(layers(), "1");
    });
}

/// A network is set up in a `createRuntime` hook. Here each clone's hook waits for the other's to begin.
#[test]
fn clones_of_one_checkpoint_set_up_their_networks_side_by_side() {
    test(|| {
        let arrivals = tempfile::tempdir().unwrap();
        let rendezvous = format!(
            "cd {}; touch $$
            until set -- *; (($# == 2)); do
                ((SECONDS < 50)) || {{ echo the other clone never reached its hook >&2; exit 1; }}
                sleep .2
            done",
            arrivals.path().display()
        );
        let _hooks = hooks::install(&["createRuntime"], &rendezvous);
        Runtime::Smolder.idle("").checkpoint("base");
        let clones = std::thread::scope(|scope| {
            let starts = [(); 2].map(|()| scope.spawn(|| clone_of("base", hooks::DEVICE)));
            starts.map(|start| start.join().unwrap())
        });
        assert_eq!(clones.each_ref().map(Container::status), ["RUNNING"; 2]);
    });
}
