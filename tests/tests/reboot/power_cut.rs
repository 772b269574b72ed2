//! A power cut, with sandboxes in every state.

use std::path::Path;

use smolder_tests::host::{ROOT, list};
use smolder_tests::*;

use crate::NERDCTL;

const LABEL: &str = "--snapshotter-label containerd.io/snapshot/smolder.upper.size=8m";

const MODEL_LOG: &str = "/var/tmp/model.log";
/// The file that lists the templates from before the power cut.
const OLD_TEMPLATES: &str = "/var/tmp/templates";
const SHARE: &str = "/var/tmp/share";
/// The root filesystem of a container that uses no snapshotter.
const PLAIN_ROOT: &str = "/var/tmp/plain-root";

/// Returns the IDs of the sandboxes that are in standby at the power cut. `SUSPENDED=100` sets their number.
fn suspended_ids() -> Vec<String> {
    let count = std::env::var("SUSPENDED").map_or(2, |count| count.parse().unwrap());
    (0..count).map(|n| format!("idle-{n}")).collect()
}

fn volume(name: &str) -> String {
    format!("--annotation smolder.volume.{name}=/v")
}

/// Connects to the server `web`, and returns the number that it answers.
fn next_count() -> String {
    sh("until head -1 < /dev/tcp/127.0.0.1/8080 | grep .; do sleep .5; done")
}

#[test]
fn before() {
    let runc = Runtime::RuncOnSmolderSnapshots.ctr_run();
    let smolder = Runtime::Smolder.ctr_run();
    let count = "sh -c 'echo >> /runs; wc -l < /runs; sync'";
    assert_eq!(
        sh(&format!("{runc} {BUSYBOX} on-disk {count}; {runc} {LABEL} {BUSYBOX} on-tmpfs {count}")),
        "1\n1"
    );
    sh(&format!("{smolder} -d --null-io {BUSYBOX} paused sleep 1000; ctr task pause paused"));
    sh(&format!(
        "{smolder} -d --null-io {BUSYBOX} woken sleep 1000; ctr task exec --exec-id a woken touch /slept; smolder standby woken; smolder wake woken"
    ));

    // The server counts its clients in its memory, and in a file on the host that it keeps open.
    let server =
        r#"exec 3>> /w/log; n=0; while :; do n=$((n + 1)); echo $n | nc -l -p 80; echo $n >&3; done"#;
    sh(&format!(
        "mkdir {SHARE}; {NERDCTL} run -d --runtime io.containerd.smolder.v2 --name web -p 127.0.0.1:8080:80 -v {SHARE}:/w {BUSYBOX} sh -c '{server}'"
    ));
    assert_eq!([next_count(), next_count()], ["1", "2"]);
    eventually("the server has logged both counts", || sh(&format!("cat {SHARE}/log")) == "1\n2");
    for sandbox in suspended_ids() {
        let script = format!(
            "trap 'echo {sandbox} $secret > /told' USR1; secret=$(cat /proc/sys/kernel/random/uuid); echo {sandbox} $secret > /secret; while :; do sleep 1000 & wait $!; done"
        );
        sh(&format!("{smolder} -d --null-io {BUSYBOX} {sandbox} sh -c {}", shell::quote(&script)));
        sh(&format!(
            "ctr task exec --exec-id a {sandbox} sh -c 'until [ -s /secret ]; do sleep .1; done'; smolder standby {sandbox}"
        ));
    }
    assert_eq!(sh("smolder ls | grep -c standby"), suspended_ids().len().to_string());
    sh(&format!(
        "{NERDCTL} run -d --runtime io.containerd.smolder.v2 --name returning --restart always --network none {BUSYBOX} sleep infinity
        nerdctl exec returning touch /dev/shm/kept; smolder standby returning"
    ));

    for name in ["awake", "asleep"] {
        sh(&format!(
            "smolder volume create {name} --size 16m; {smolder} -d --null-io {} {BUSYBOX} {name} sleep 1000",
            volume(name)
        ));
    }
    sh("ctr task exec --exec-id a asleep sh -c 'echo unsynced > /v/f'; smolder standby asleep");

    sh(&format!("{smolder} -d --null-io --annotation smolder.upper=disk {BUSYBOX} on-own-disk sleep 1000"));
    // This container is still changing its files when the power is cut, so it must outlive the test.
    let busy = std::mem::ManuallyDrop::new(Container { id: "busy".into() });
    model::start(&busy, 1, MODEL_LOG);
    model::await_sync(MODEL_LOG);

    sh(&format!(
        "mkdir {PLAIN_ROOT}; tar xOf /opt/lab/images/busybox.tar busybox.layer.gz | tar xz -C {PLAIN_ROOT}
        ctr run -d --null-io --runtime io.containerd.smolder.v2 --rootfs {PLAIN_ROOT} plain /bin/sleep 1000
        ctr task exec --exec-id a plain /bin/sh -c 'echo synced > /f; /bin/sync'; test ! -e {PLAIN_ROOT}/f"
    ));

    sh(&format!("ls -d {ROOT}/templates/* > {OLD_TEMPLATES}"));

    // The `sync` is for the files of containerd and nerdctl. The two standbys after it, one repeated and one
    // a sandbox's first, must be durable by themselves.
    sh("smolder wake idle-0; sync; smolder standby idle-0; smolder standby web");
    sh("ctr task exec --exec-id a on-own-disk sh -c 'echo synced | dd of=/f conv=fsync'");
    sh("ctr task exec --exec-id a awake sh -c 'echo synced | dd of=/v/f conv=fsync'");
}

#[test]
fn after() {
    assert!(
        std::fs::read_to_string("/proc/mounts").unwrap().contains("erofs"),
        "the image was not mounted again"
    );
    assert_eq!(sh(&format!("cat {PLAIN_ROOT}/f")), "synced", "the boot has not written the files back");
    drop(Container { id: "plain".into() });
    sh(&format!("rm -r {PLAIN_ROOT}"));
    eventually("the restart policy has continued the container", || {
        try_sh("nerdctl exec returning true").status == 0
    });
    sh(&format!("nerdctl exec returning test -e /dev/shm/kept; {NERDCTL} rm -f returning"));
    assert_eq!(sh("smolder ls | grep -c stored"), (suspended_ids().len() + 3).to_string());
    let busy = Container { id: "busy".into() };
    model::assert_recovers(&busy, MODEL_LOG);
    drop(busy);
    std::fs::remove_file(MODEL_LOG).unwrap();
    let on_own_disk = Container { id: "on-own-disk".into() };
    on_own_disk.task("start -d --null-io").ok();
    assert_eq!(on_own_disk.exec("cat /f").ok(), "synced");
    drop(on_own_disk);
    let containers = ["on-disk", "on-tmpfs", "paused", "woken"].map(|id| Container { id: id.into() });
    assert_eq!(containers[0].task("start").ok(), "2");
    assert_eq!(containers[1].task("start").ok(), "1");
    containers[2].task("start -d --null-io").ok();
    assert_eq!(containers[2].field("last_wake")["cause"], "start");
    // A sandbox that was running at the power cut does not go back to its last snapshot.
    containers[3].task("start -d --null-io").ok();
    assert_eq!(containers[3].field("wakes"), 0);
    containers[3].exec("test -e /slept").ok();

    sh(&format!("{NERDCTL} start web"));
    assert_eq!([next_count(), next_count()], ["3", "4"]);
    eventually("the server appends to its log", || sh(&format!("cat {SHARE}/log")) == "1\n2\n3\n4");
    assert_eq!(sh("nerdctl exec web grep -c web /etc/hosts"), "1");
    sh(&format!("{NERDCTL} rm -f web; rm -r {SHARE}"));

    let suspended: Vec<_> = suspended_ids().into_iter().map(|id| Container { id }).collect();
    for sandbox in &suspended {
        sandbox.task("start -d --null-io").ok();
        sandbox.smolder("standby").ok();
    }
    let told = |sandbox: Container| {
        sandbox.task("kill -s USR1").ok();
        let told = sandbox.exec("until [ -s /told ]; do sleep .1; done; cmp /told /secret && cat /told").ok();
        told.strip_prefix(&format!("{} ", sandbox.id)).expect("its own data").to_owned()
    };
    assert_eq!(
        suspended.len(),
        suspended.into_iter().map(told).collect::<std::collections::HashSet<_>>().len()
    );

    assert_eq!(sh(&Runtime::Smolder.command("", PYTHON, "python3 -c 'print(6 * 7)'")), "42");
    let old_templates = sh(&format!("cat {OLD_TEMPLATES}; rm {OLD_TEMPLATES}"));
    assert!(!old_templates.lines().any(|path| Path::new(path).exists()), "templates of the last boot remain");

    let holders = ["awake", "asleep"].map(|id| Container { id: id.into() });
    assert_eq!(Runtime::Smolder.run(&volume("awake"), "cat /v/f").ok(), "synced");
    Runtime::Smolder.run(&volume("asleep"), "true").fails_with("is in use by asleep");
    holders[1].task("start -d --null-io").ok();
    assert_eq!(holders[1].exec("cat /v/f").ok(), "unsynced");
    drop(holders);
    sh("smolder volume rm awake asleep");

    drop(containers);
    eventually("nothing is left", || {
        let has_sandboxes = |snapshot: &std::path::PathBuf| snapshot.join("sandboxes").exists();
        !list(format!("{ROOT}/snapshots")).iter().any(has_sandboxes)
            && !std::fs::read_to_string("/proc/mounts").unwrap().contains("erofs")
    });
}
