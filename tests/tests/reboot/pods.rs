//! A pod with `smolder.resume` that is running when its node shuts down, and is then in standby at a power cut. Another pod is
//! awake at that power cut.

use smolder_tests::cri::{RESUME_CLEAN_UP, RESUME_PRELUDE, Registry};
use smolder_tests::host::Undo;
use smolder_tests::*;

#[test]
fn before() {
    // The node must stay as it is until the reboot. The next test takes it down.
    std::mem::forget(Registry::start(false));
    assert_eq!(sh(&format!("{RESUME_PRELUDE} pod one; start app; count $last")), "1 1");
}

fn start_registry_again() -> (Registry, Undo) {
    sh("sed -i '/# stand-ins$/d' /etc/containerd/config.toml");
    Registry::start(false)
}

/// The `sync` is for containerd's files. The standby after it must be durable by itself.
#[test]
fn between() {
    std::mem::forget(start_registry_again());
    let script = r#"annotation='"smolder.resume": "awake"' pod awake; start app; awake=$last; inside 'echo data > /data/file'
        pod two; start app; sync; count $last; smolder standby team/two; crictl exec $awake sh -c 'echo own > /own; sync'
        until journalctl -b -u containerd | grep 'msg=save-state.*cause=standby' > /dev/null; do sleep .2; done"#;
    assert_eq!(sh(&format!("{RESUME_PRELUDE} {script}")), "2 1 2");
}

#[test]
fn after() {
    let _node = start_registry_again();
    let _pods = Undo(RESUME_CLEAN_UP.into());
    assert_eq!(sh(&format!("{RESUME_PRELUDE} pod three; start app; count $last")), "3 1 2 3");
    // Kubelet deletes the emptyDir of a pod that was evicted while its node was down.
    let script = r#"rm -r awake; annotation='"smolder.resume": "awake"' pod next; start app; inside 'cat /own /data/file'"#;
    assert_eq!(sh(&format!("{RESUME_PRELUDE} {script}")), "own\ndata");
}
