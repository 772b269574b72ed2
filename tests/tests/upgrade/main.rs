//! Checks that everything which the last release made still works after an upgrade to the working tree.
//!
//! Each subject is a module with two tests. `hack/test upgrade` installs the release in a fresh lab and runs
//! every `before`, which leaves containers and files behind on purpose. It then installs the working tree and
//! runs every `after`, which uses and removes what its `before` left. [`nothing_is_left`] runs last.
//!
//! A task keeps its shim through an upgrade, and a guest keeps its agent for as long as its memory lives. So
//! the `after` tests cover three combinations of programs:
//!
//! | Sandbox | CLI | Shim | Guest agent |
//! |---|---|---|---|
//! | Its task began before the upgrade | New | Old | Old |
//! | Restored from a snapshot or checkpoint of the release | New | New | Old |
//! | Started afresh on files that the release saved | New | New | New |

mod checkpoints;
mod images;
mod lifecycle;
mod notes;
mod operations;
mod programs;
mod sandbox;
mod storage;

use smolder_tests::host::{ROOT, collect_garbage, list, processes};
use smolder_tests::{eventually, sh};

/// Checks that the new programs have released all that the old programs acquired.
#[test]
fn nothing_is_left() {
    assert_eq!(sh("ctr containers ls -q"), "");
    assert_eq!(sh("smolder ls --json"), "[]");
    sh("smolder prune --all");
    collect_garbage();

    for name in ["firecracker", "smolder-task", "smolder-files", "containerd-shim"] {
        eventually(&format!("no {name} runs"), || processes(name).is_empty());
    }
    eventually("no snapshot holds a sandbox", || {
        !list(format!("{ROOT}/snapshots")).iter().any(|snapshot| snapshot.join("sandboxes").exists())
    });
    eventually("no image is mounted", || !sh("cat /proc/mounts").contains("erofs"));
    let leftovers = sh(&format!(
        "shopt -s nullglob; echo {ROOT}/{{checkpoints,volumes,drives}}/default/* /run/smolder/sandboxes/default/* \
        /sys/fs/cgroup/default/*/ /sys/fs/fuse/connections/* /sys/class/net/veth*"
    ));
    assert_eq!(leftovers, "");
}
