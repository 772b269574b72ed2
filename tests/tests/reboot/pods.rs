//! A pod with `smolder.resume` that is running when its node shuts down.

use smolder_tests::cri::{RESUME_CLEAN_UP, RESUME_PRELUDE, Registry};
use smolder_tests::host::Undo;
use smolder_tests::*;

#[test]
fn before() {
    // The node must stay as it is until the reboot. The next test takes it down.
    std::mem::forget(Registry::start(false));
    assert_eq!(sh(&format!("{RESUME_PRELUDE} pod one; start app; count $last")), "1 1");
}

#[test]
fn after() {
    sh("sed -i '/# stand-ins$/d' /etc/containerd/config.toml");
    let _node = Registry::start(false);
    let _pods = Undo(RESUME_CLEAN_UP.into());
    assert_eq!(sh(&format!("{RESUME_PRELUDE} pod two; start app; count $last")), "2 1 2");
}
