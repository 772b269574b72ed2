//! A `root` on ext4 moves into a backing file, with all that it holds.

use smolder_tests::host::{ROOT, Undo, await_snapshotter, with_settings};
use smolder_tests::*;

const SERVICES: &str = "containerd smolder-snapshotter";
const BOUND: &str = "/run/smolder/root.xfs";

/// Gives containerd and Smolder empty directories on ext4, until the result is dropped.
fn on_ext4() -> Undo {
    // The lab's own `root` may have a backing file too, whose bind mount is put aside meanwhile.
    sh(&format!(
        "systemctl stop {SERVICES}; if [ -e {BOUND} ]; then touch /run/aside; mount --bind {BOUND} /run/aside; fi
        mkdir /var/tmp/root; mount --bind --make-private /var/tmp/root {ROOT}; mount -t tmpfs tmpfs /var/lib/containerd
        systemctl start {SERVICES}"
    ));
    Undo(format!(
        "systemctl stop {SERVICES}; umount /var/lib/containerd; umount -l {ROOT} {BOUND} || true
        if [ -e {ROOT}/root.xfs ]; then umount -l {ROOT}; fi; rm -r /var/tmp/root
        if [ -e /run/aside ]; then mount --bind /run/aside {BOUND}; umount /run/aside; rm /run/aside; else rm -f {BOUND}; fi
        systemctl start {SERVICES}; until ctr snapshots --snapshotter smolder ls; do sleep 1; done"
    ))
}

fn filesystem() -> String {
    sh(&format!("findmnt -no FSTYPE {ROOT} | tail -1"))
}

fn restart_snapshotter() {
    sh("systemctl restart smolder-snapshotter");
    await_snapshotter();
}

#[test]
fn a_sleeper_a_checkpoint_a_volume_and_a_drive_on_ext4_move_into_a_backing_file() {
    let turned_off = with_settings("backing_file = false");
    let _ext4 = on_ext4();
    await_snapshotter();
    sh("ctr images import --snapshotter smolder /opt/lab/images/busybox.tar
        smolder volume create data --size 16m; smolder drive create team --size 16m");
    let container =
        Runtime::Smolder.idle("--annotation smolder.volume.data=/v --annotation smolder.drive.team=/d");
    let write =
        |text: &str| container.exec(&format!("echo {text} | tee /file /dev/shm/file /v/file /d/file")).ok();
    let read = || container.exec("echo $(cat /file /dev/shm/file /v/file /d/file)").ok();
    write("first");
    container.checkpoint("first");
    write("second");
    assert!(container.snapshot_bytes() > 50 << 20);

    drop(turned_off);
    restart_snapshotter();
    assert_eq!(filesystem(), "ext4");
    assert!(try_sh("smolder doctor").stdout.contains("reboot the host. smolder-snapshotter then moves"));

    // A reboot ends the shim and takes the mounts away.
    container.kill_shim();
    sh(&format!("systemctl stop smolder-snapshotter; findmnt -lno TARGET | grep ^{ROOT}/ | xargs umount"));
    restart_snapshotter();
    assert_eq!(filesystem(), "xfs");
    assert_eq!(sh("ls -A /var/tmp/root; smolder verify"), "root.xfs\n2 of 2 files are sound");
    container.start_again();
    assert_eq!(read(), "second second second second");
    container.roll_back("first").ok();
    assert_eq!(read(), "first first first second");
    assert!(container.snapshot_bytes() < 16 << 20);
}
