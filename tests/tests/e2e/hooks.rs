//! OCI hooks. `ctr` has no flag for hooks, so the tests add them to the spec through a CDI device.

use serde_json::json;
use smolder_tests::host::Undo;
use smolder_tests::*;

/// The flag that gives a container the hooks from [`install`].
pub const DEVICE: &str = "--device smolder.test/hooks=all";
const LOG: &str = "/tmp/hooks";

/// Installs hooks that log their name and the container's status, if they run in the host's network
/// namespace. The hook named `failing` then fails.
fn install_logging_hooks(failing: &str) -> Undo {
    let script = format!(
        r#"[ /proc/1/ns/net -ef /proc/self/ns/net ] && [[ $(</dev/stdin) =~ \"status\":\"([a-z]+) ]] && echo $0 $MARK ${{BASH_REMATCH[1]}} >> {LOG}
        [ $0 != '{failing}' ] || {{ echo it broke >&2; exit 3; }}"#
    );
    install(&["prestart", "createRuntime", "poststart", "poststop"], &script)
}

/// Gives [`DEVICE`] the hooks `names`, each of which runs `script` with its name as `$0`.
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
        let _hooks = install_logging_hooks("");
        runtime.run(DEVICE, "true").ok();
        assert_eq!(sh(&format!("cut -d' ' -f1,2 {LOG}")), "prestart x\ncreateRuntime x\npoststart x\npoststop x");
        assert_eq!(sh(&format!("sed -n '2p;4p' {LOG} | cut -d' ' -f3")), "creating\nstopped");
    }

    fn a_hook_that_fails_fails_the_create_and_poststop_still_runs(runtime) {
        let _hooks = install_logging_hooks("createRuntime");
        runtime.run(DEVICE, "true").fails_with("it broke");
        assert_eq!(sh(&format!("cut -d' ' -f1 {LOG}")), "prestart\ncreateRuntime\npoststop");
    }
}

#[test]
fn poststop_runs_once_after_a_killed_shim() {
    tidy(|| {
        let _hooks = install_logging_hooks("");
        let container = Runtime::Smolder.idle(DEVICE);
        container.kill_shim();
        assert_eq!(sh(&format!("grep -c poststop {LOG}")), "1");
    });
}
