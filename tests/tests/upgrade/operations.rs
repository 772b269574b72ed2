//! The operations that must work on a sandbox whichever versions its shim and its guest agent have.

use smolder_tests::{sh, try_sh};

use crate::notes;
use crate::sandbox::{Sandbox, json, shared_dir};

/// Uses a running sandbox from [`Sandbox::create`] in every common way, and ends its task.
pub fn use_in_every_way(sandbox: &Sandbox) {
    sandbox.assert_knows_secret();
    inspect(sandbox);
    exec(sandbox);
    use_bind_mount(sandbox);
    checkpoint_and_roll_back(sandbox);
    suspend_and_wake(sandbox);
    fork(sandbox);
    set_gate(sandbox);
    stop_and_start(sandbox);
}

fn inspect(sandbox: &Sandbox) {
    let fields = json(&format!("smolder inspect --json {}", sandbox.id));
    assert_eq!(fields["state"], "running");
    assert_eq!(fields["pid"], sandbox.pids().task_pid);
    assert!(fields["memory_bytes"].as_u64().unwrap() > 0, "{fields:#}");
    assert!(json("smolder ls -q --json").as_array().unwrap().contains(&fields["id"]));
    sandbox.smolder("console").ok();
    assert!(sandbox.task("metrics").ok().contains("memory.usage"));
    sandbox.task("ps").ok();
}

fn exec(sandbox: &Sandbox) {
    let command = sandbox.exec_command("", "read line; echo out $line; echo err >&2; exit 7");
    let outcome = try_sh(&format!("echo input | {command}"));
    assert_eq!((outcome.status, &*outcome.stdout, &*outcome.stderr), (7, "out input\n", "err\n"));

    sandbox.eval("echo to the log >&4");
    sandbox.await_log("to the log");
}

/// Writes through a descriptor that was opened before the upgrade, and reads a file that the host adds.
fn use_bind_mount(sandbox: &Sandbox) {
    let shared = shared_dir(&sandbox.id);
    sh(&format!("echo from the host > {shared}/added"));
    assert_eq!(sandbox.eval("echo from the guest >&3; cat /shared/added"), "from the host");
    assert_eq!(sh(&format!("cat {shared}/log")), "from the guest");
}

fn checkpoint_and_roll_back(sandbox: &Sandbox) {
    let name = format!("{}-upgraded", sandbox.id);
    sandbox.eval("n=kept; echo kept > /work/file");
    sandbox.checkpoint(&name);

    sandbox.eval("n=lost; echo lost > /work/file; touch /work/extra; rm /etc/group");
    assert_eq!(
        sandbox.diff("/etc /work"),
        ["deleted /etc/group", "added /work", "added /work/extra", "added /work/file"]
    );
    assert_eq!(sandbox.cli("undo", "/etc/group").ok(), "restored /etc/group");
    assert_eq!(sandbox.diff(&format!("--since {name}")), ["added /work/extra", "changed /work/file"]);

    sandbox.roll_back(&name).ok();
    assert_eq!(sandbox.eval("echo $n; cat /work/*"), "kept\nkept");
}

fn suspend_and_wake(sandbox: &Sandbox) {
    sandbox.smolder("standby").ok();
    assert_eq!(sandbox.diff("/work"), ["added /work", "added /work/file"]);
    assert_eq!(sandbox.field("state"), "standby");
    sandbox.smolder("wake").ok();
    sandbox.cycle();
    sandbox.assert_knows_secret();
}

fn fork(sandbox: &Sandbox) {
    let clone = Sandbox::open(&format!("{}-fork", sandbox.id));
    sandbox.cli("fork", &clone.id).ok();
    assert_eq!(clone.eval("echo $secret $n"), format!("{} kept", notes::read(&sandbox.id)));
}

fn set_gate(sandbox: &Sandbox) {
    sandbox.cli("gate", "/work/file deny").ok();
    sandbox.exec("cat /work/file").fails_with("Permission denied");
    sandbox.cli("gate", "/work/file allow").ok();
}

/// Has the old guest agent save the upper, and a new guest read it.
fn stop_and_start(sandbox: &Sandbox) {
    sandbox.task("kill -s KILL").ok();
    assert_eq!(sandbox.wait(), 137);
    sandbox.assert_removed_with(137);
    sandbox.start();
    assert_eq!(sandbox.eval("echo ${secret:-fresh}; cat /work/file"), "fresh\nkept");
}
