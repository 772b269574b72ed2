//! `smolder verify`, and the setting `verify = true`.

use smolder_tests::host::{ROOT, await_snapshotter, with_settings};

use super::*;

/// Flips one bit in a part of an EROFS file that nothing reads. A second call flips the bit back.
fn flip(path: &str, keep_mtime: bool) {
    let restore = if keep_mtime { "os.utime(path, ns=(then, then))" } else { "" };
    let script = format!(
        "import os; path = '{path}'; then = os.stat(path).st_mtime_ns; file = os.open(path, os.O_RDWR); \
        os.pwrite(file, bytes([os.pread(file, 1, 9)[0] ^ 1]), 9); {restore}"
    );
    sh(&format!("python3 -c {}", quote(&script)));
}

#[test]
fn a_changed_layer_or_disk_is_named_and_nothing_starts_or_wakes_on_it() {
    tidy(|| {
        let _settings = with_settings("verify = true");
        let container = Runtime::Smolder.idle("");
        let disk = sh(&format!("realpath {}/../../disk", container.sandbox_dir()));
        let blob = format!("{ROOT}/blobs/{}", sh(&format!("cat $(dirname {disk})/blobs")));
        container.pause();
        flip(&disk, false);
        container.task("resume").fails_with("it has changed since it was made");
        flip(&disk, false);
        container.resume();

        flip(&blob, true);
        let verified = try_sh("smolder verify");
        let refused = Runtime::Smolder.run("", "true");
        flip(&blob, true);
        assert!(
            verified.status == 1 && verified.stdout.starts_with(&format!("changed    {blob}\n")),
            "{verified:?}"
        );
        refused.fails_with(&format!("cannot use {blob}: it has changed"));

        sh(&format!("python3 -c \"import os; os.removexattr('{disk}', 'user.smolder.seal')\""));
        let refused = Runtime::Smolder.run("", "true");
        assert!(sh("smolder verify --record").starts_with(&format!("recorded   {disk}\n")));
        refused.fails_with("it has no recorded digest");
        Runtime::Smolder.run("", "true").ok();
    });
}

#[test]
fn the_kernel_guards_layers_and_disks_where_the_filesystem_has_verity() {
    let services = "containerd smolder-snapshotter";
    let state = "/var/lib/containerd /var/lib/smolder";
    let _restore = Undo(format!(
        "systemctl stop {services}; umount -R {state}; rm /var/tmp/verity; systemctl start {services}; until ctr snapshots --snapshotter smolder ls; do sleep 1; done"
    ));
    sh(&format!(
        "systemctl stop {services}; mkfs.ext4 -q -b 4096 -O verity /var/tmp/verity 2g; mount -o loop /var/tmp/verity {ROOT}
        mount -t tmpfs tmpfs /var/lib/containerd; systemctl start {services}"
    ));
    await_snapshotter();
    sh("ctr images import --snapshotter smolder /opt/lab/images/busybox.tar");
    assert_eq!(Runtime::Smolder.run("", "echo runs").ok(), "runs");
    let files = format!("{ROOT}/blobs/* {ROOT}/images/*/disk.erofs");
    assert_eq!(
        sh(&format!("lsattr {files} | cut -d' ' -f1 | grep -c V; smolder verify")),
        "2\n2 of 2 files are sound"
    );
    try_sh(&format!("echo | tee -a {files}")).fails_with("Operation not permitted");
    sh("ctr images rm --sync $(ctr images ls -q)");
}
