//! What the `smolder` command reports about sandboxes.

use serde_json::Value;
use smolder_tests::*;

#[test]
fn smolder_describes_a_running_or_suspended_sandbox_and_never_wakes_it() {
    tidy(|| {
        let script = r"head -c 3145728 /dev/zero > /f; printf 'mine \033[2J\n' > /dev/kmsg; echo ready; exec sleep infinity";
        let container = Runtime::Smolder.start("--privileged --annotation smolder.profile=agent", script);
        let id = &container.id;
        container.await_log("ready");
        container.smolder("standby").ok();
        container.smolder("wake").ok();
        let listed = || serde_json::from_str::<Value>(&sh("smolder ls --json")).unwrap()[0].take();
        let awake = listed();
        let number = |name: &str| awake[name].as_u64().unwrap();
        assert_eq!((&awake["id"], number("standby_after_millis")), (&id.as_str().into(), 15_000));
        assert_eq!((number("upper_bytes"), number("upper_limit_bytes")), (3 << 20, 16 << 30));
        assert_eq!(number("pid"), u64::from(container.pids().task_pid));
        assert!(number("memory_bytes") > 3 << 20 && number("host_memory_bytes") > 1 << 20, "{awake}");
        let phases = awake["last_wake"]["phases"].as_array().unwrap();
        let names: Vec<_> = phases.iter().map(|phase| phase["name"].as_str().unwrap()).collect();
        assert_eq!(names, ["queue", "prepare", "spawn", "load", "connect", "network", "thaw"]);

        let assert_console_has_the_log = || {
            let log = container.smolder("console").ok();
            assert!(
                log.contains("] Linux version") && log.contains("] mine ") && !log.contains('\x1b'),
                "{log}"
            );
        };
        assert_console_has_the_log();
        let bytes = container.snapshot_bytes();
        let before = listed();
        assert_eq!((&before["state"], &before["upper_bytes"]), (&"standby".into(), &awake["upper_bytes"]));
        assert!(sh("smolder top -i 2 --interval 100ms").matches("standby").count() == 2);
        assert!(sh(&format!("smolder inspect {}", &id[..5])).contains("connect"));
        let metrics = sh("smolder metrics --listen 127.0.0.1:9199 >&- 2>&- & trap 'kill $!' EXIT
            curl -sf --retry 99 --retry-delay 1 --retry-connrefused 127.0.0.1:9199/metrics");
        let metric =
            |name: &str| metrics.lines().find_map(|line| line.strip_prefix(name)?.rsplit(' ').next());
        assert_eq!(metric(r#"smolder_sandboxes{state="standby"}"#), Some("1"), "{metrics}");
        assert_eq!(metric("smolder_sandbox_snapshot_bytes{"), Some(&*bytes.to_string()), "{metrics}");
        assert_console_has_the_log();
        assert_eq!((&listed()["state"], &listed()["wakes"]), (&before["state"], &before["wakes"]));

        try_sh("setpriv --reuid 1000 smolder ls").fails_with("needs root");
        assert_eq!(sh(&format!("stat -c %a:%u /run/smolder/sandboxes/default/{id}.sock")), "600:0");
        try_sh(&format!("smolder -n other wake {id}")).fails_with("no sandbox");
        assert_eq!(
            sh(
                "source <(smolder completions bash); COMP_WORDS=(smolder sta) COMP_CWORD=1; _smolder smolder sta smolder; echo $COMPREPLY"
            ),
            "standby"
        );
    });
}

#[test]
fn the_console_tells_why_a_guest_died() {
    tidy(|| {
        let container = Runtime::Smolder.start("--privileged", "echo c > /proc/sysrq-trigger");
        assert_eq!(container.wait(), 137);
        assert!(container.smolder("console").ok().contains("Kernel panic"));
    });
}

#[test]
fn with_json_an_error_is_json_with_a_code() {
    let outcome = try_sh("smolder inspect --json nonesuch");
    assert_eq!((outcome.status, &*outcome.stdout), (1, ""));
    let report: Value = serde_json::from_str(&outcome.stderr).unwrap_or_else(|_| panic!("{outcome:?}"));
    assert_eq!(report["error"]["code"], "not_found");
    assert!(report["error"]["message"].as_str().unwrap().contains("nonesuch"), "{report}");
}
