//! What a VM cannot honour is refused, with the reason and what to do instead.

use smolder_tests::*;

#[test]
fn each_is_refused_at_create() {
    for (script, message) in [
        ("NET=host once true", "the host's net namespace, which is outside the VM; use a bridge network"),
        ("once true --pid host", "the host's pid namespace, which is outside the VM; use exec"),
        ("once true --device /dev/kvm", "host devices, which are outside the VM"),
        ("mkfifo fifo; once true -v $PWD/fifo:/s", "cannot lead out of a VM; use a Unix socket"),
    ] {
        tidy(|| try_sh(&crate::with_prelude(Runtime::Smolder, script)).fails_with(message));
    }
}
