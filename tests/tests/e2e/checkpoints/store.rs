//! `smolder log`, `forget`, `df` and `prune`, and the size limit `limits.checkpoints`.

use smolder_tests::host::Undo;

use super::*;

#[test]
fn the_log_is_a_tree_whose_sizes_follow_what_was_written() {
    test(|| {
        let container = start_repl("");
        let unrelated = start_repl("");
        unrelated.checkpoint("elsewhere");
        container.checkpoint("root");
        container.checkpoint("trunk");
        eval(&container, "dd if=/dev/urandom of=/bulk bs=1M count=24");
        container.checkpoint("heavy");
        container.checkpoint("tip");
        container.roll_back("trunk").ok();
        container.checkpoint("side");
        let tree =
            || sh(&format!(r"smolder log {} | tail -n +2 | sed -E 's/ +[0-9.]+ .?i?B .*//'", container.id));
        assert_eq!(tree(), "root\ntrunk\n├─ heavy\n│  tip\n└─ side (current)");
        let log = json(&format!("smolder log --json {}", container.id));
        let mib = |n: usize| log[n]["bytes"].as_u64().unwrap() >> 20;
        assert!((24..36).contains(&mib(2)) && mib(3) < 8 && mib(4) < 8, "{log}");

        let sum = {
            container.roll_back("tip").ok();
            eval(&container, "md5sum /bulk")
        };
        try_sh("smolder forget trunk absent heavy").fails_with("there is no checkpoint absent");
        assert_eq!(tree(), "root\n├─ tip (current)\n└─ side");
        assert_eq!(eval(&clone_of("tip", ""), "md5sum /bulk"), sum);
        let id = container.id.clone();
        drop(container);
        assert_eq!(sh(&format!("smolder log {id} | wc -l")), "4");
    });
}

#[test]
fn the_ceiling_holds_and_prune_makes_room() {
    test(|| {
        let used = || json("smolder df --json")["checkpoint_bytes"].as_u64().unwrap();
        assert_eq!(used(), 0);
        let gone = start_repl("");
        gone.checkpoint("named");
        eval(&gone, "dd if=/dev/urandom of=/bulk bs=1M count=24");
        let orphan = gone.smolder("checkpoint").ok();
        drop(gone);

        let _restore = Undo("mv /tmp/config.toml /etc/smolder/config.toml".into());
        let ceiling = used() + (20 << 20);
        sh(&format!(
            "cp /etc/smolder/config.toml /tmp; printf '[limits]\\ncheckpoints = {ceiling}' >> /etc/smolder/config.toml"
        ));
        let container = start_repl("");
        let unnamed = container.smolder("checkpoint").ok();
        eval(&container, "n=kept; dd if=/dev/urandom of=/bulk bs=1M count=20");
        container.smolder("checkpoint").fails_with("limits.checkpoints is");
        assert!(used() <= ceiling);

        assert_eq!([sh("smolder prune --older-than 1h"), sh("smolder prune --dry-run")], ["", &orphan]);
        assert_eq!((sh("smolder prune"), checkpoint_names()), (orphan, vec!["named".into(), unnamed]));
        container.checkpoint("fits");
        assert_eq!(eval(&clone_of("fits", ""), "echo $n"), "kept");
    });
}

/// A clone whose files have never been saved starts from its checkpoint again after a crash.
#[test]
fn prune_spares_a_checkpoint_while_a_clone_needs_it() {
    test(|| {
        let source = Runtime::Smolder.idle("");
        source.exec("echo kept > /work").ok();
        let clone = Container::named();
        sh(&format!("smolder fork {} {}", source.id, clone.id));
        drop(source);
        assert_eq!(sh("smolder prune"), "");

        clone.kill_shim();
        clone.task("start -d --null-io").ok();
        assert_eq!(clone.exec("cat /work").ok(), "kept");
        drop(clone);
        sh("smolder prune");
        assert_eq!(checkpoint_names(), [""; 0]);
    });
}
