//! The two halves of a test around a power cut, which `hack/test reboot` makes between them.

use smolder_tests::host::{ROOT, list};
use smolder_tests::*;

const LABEL: &str = "--snapshotter-label containerd.io/snapshot/smolder.upper.size=8m";

#[test]
fn before() {
    let (runc, smolder) = (Runtime::RuncOnSmolderSnapshots.ctr_run(), Runtime::Smolder.ctr_run());
    let count = "sh -c 'echo >> /runs; wc -l < /runs; sync'";
    assert_eq!(
        sh(&format!("{runc} {BUSYBOX} on-disk {count}; {runc} {LABEL} {BUSYBOX} on-tmpfs {count}")),
        "1\n1"
    );
    sh(&format!("{smolder} -d --null-io {BUSYBOX} asleep sleep 1000; ctr task pause asleep"));
}

#[test]
fn after() {
    assert!(
        std::fs::read_to_string("/proc/mounts").unwrap().contains("erofs"),
        "the image was not mounted again"
    );
    let containers = ["on-disk", "on-tmpfs", "asleep"].map(|id| Container { id: id.into() });
    assert_eq!(containers[0].task("start").ok(), "2");
    assert_eq!(containers[1].task("start").ok(), "1");
    containers[2].task("start -d --null-io").ok();
    containers[2].exec("true").ok();
    assert_eq!(sh(&Runtime::Smolder.command("", PYTHON, "python3 -c 'print(6 * 7)'")), "42");
    assert_eq!(list(format!("{ROOT}/templates")).len(), 1, "templates of the last boot remain");

    drop(containers);
    eventually("nothing is left", || {
        let has_sandboxes = |snapshot: &std::path::PathBuf| snapshot.join("sandboxes").exists();
        !list(format!("{ROOT}/snapshots")).iter().any(has_sandboxes)
            && !std::fs::read_to_string("/proc/mounts").unwrap().contains("erofs")
    });
}
