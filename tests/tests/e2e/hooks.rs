//! OCI hooks, which reach the spec here as those of a CDI device.

use serde_json::json;
use smolder_tests::host::Undo;
use smolder_tests::*;

pub const DEVICE: &str = "--device smolder.test/hooks=all";
const LOG: &str = "/tmp/hooks";

/// Each hook logs its name and its state's status, if it is in the host's network namespace. The
/// one named `failing` then fails.
fn install_hooks(failing: &str) -> Undo {
    let script = format!(
        r#"[ /proc/1/ns/net -ef /proc/self/ns/net ] && [[ $(</dev/stdin) =~ \"status\":\"([a-z]+) ]] && echo $0 $MARK ${{BASH_REMATCH[1]}} >> {LOG}
        [ $0 != '{failing}' ] || {{ echo it broke >&2; exit 3; }}"#
    );
    install(&["prestart", "createRuntime", "poststart", "poststop"], &script)
}

/// Gives [`DEVICE`] these hooks, each of which runs `script` with its name as `$0`.
pub fn install(names: &[&str], script: &str) -> Undo {
    let hooks = names.iter().map(
        |name| json!({"hookName": name, "path": "/bin/bash", "args": ["bash", "-c", script, name], "env": ["MARK=x"]}),
    );
    let devices = json!([{"name": "all", "containerEdits": {"hooks": hooks.collect::<Vec<_>>()}}]);
    std::fs::create_dir_all("/etc/cdi").unwrap();
    let spec = json!({"cdiVersion": "0.5.0", "kind": "smolder.test/hooks", "devices": devices});
    std::fs::write("/etc/cdi/hooks.json", spec.to_string()).unwrap();
    Undo(format!("rm -rf /etc/cdi {LOG}"))
}

under_both! {
    fn hooks_run_on_the_host_in_order(runtime) {
        let _hooks = install_hooks("");
        runtime.run(DEVICE, "true").ok();
        assert_eq!(sh(&format!("cut -d' ' -f1,2 {LOG}")), "prestart x\ncreateRuntime x\npoststart x\npoststop x");
        assert_eq!(sh(&format!("sed -n '2p;4p' {LOG} | cut -d' ' -f3")), "creating\nstopped");
    }

    fn a_hook_that_fails_fails_the_create_and_poststop_still_runs(runtime) {
        let _hooks = install_hooks("createRuntime");
        runtime.run(DEVICE, "true").fails_with("it broke");
        assert_eq!(sh(&format!("cut -d' ' -f1 {LOG}")), "prestart\ncreateRuntime\npoststop");
    }
}

#[test]
fn poststop_runs_once_after_a_killed_shim() {
    tidy(|| {
        let _hooks = install_hooks("");
        let container = Runtime::Smolder.idle(DEVICE);
        sh(&format!("kill -KILL {}", container.pids().shim_pid));
        eventually("containerd gives the task up", || container.status() == "ABSENT");
        assert_eq!(sh(&format!("grep -c poststop {LOG}")), "1");
    });
}
