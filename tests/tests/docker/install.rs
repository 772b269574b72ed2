//! `smolder install` on a host whose only containerd is the one that dockerd starts.

use smolder_tests::host::{Undo, await_snapshotter};
use smolder_tests::scenario::with_prelude;
use smolder_tests::*;

const UNINSTALL: &str = "until /opt/lab/package/smolder uninstall; do sleep 1; done";
const INSTALL: &str = "/opt/lab/package/smolder install --kernel-root / --firecracker /opt/lab/firecracker";
const DOCKERD: &str = "systemd-run --collect -qu docker --service-type notify -p TimeoutStartSec=300 dockerd";

#[test]
fn smolder_finds_the_containerd_that_dockerd_runs() {
    sh(&format!("{UNINSTALL}; systemctl stop docker containerd"));
    let restore = Undo(format!(
        "{UNINSTALL}; systemctl stop docker; systemctl start containerd; {INSTALL}
        {DOCKERD} --containerd /run/containerd/containerd.sock"
    ));
    sh(&format!("{DOCKERD}; {INSTALL}"));
    assert!(sh("smolder doctor --run").contains("which Docker runs"));
    let script = "CLIENT=docker; idle; inside 'echo kept > /f'; later docker rm -f twin; smolder fork box twin > /dev/null
        docker exec twin cat /f";
    assert_eq!(sh(&with_prelude(Runtime::Smolder, script)), "kept");
    sh("smolder -n moby prune --all");
    drop(restore);
    await_snapshotter();
}
