//! An orderly `systemctl reboot`, with sandboxes that are awake and have synced nothing.

use smolder_tests::*;

use crate::NERDCTL;

/// The two cgroup drivers. systemd itself kills the processes of a scope, early in a shutdown.
const DRIVERS: [&str; 2] = ["cgroupfs", "systemd"];
/// Keeps a number in its memory, and writes the number to a file when it is sent SIGUSR1.
const PROGRAM: &str =
    "n=$RANDOM; echo $n > /first; trap \"echo $n > /again\" USR1; while :; do sleep 1000 & wait $!; done";

#[test]
fn before() {
    for driver in DRIVERS {
        sh(&format!(
            "{NERDCTL} --cgroup-manager {driver} run -d --runtime io.containerd.smolder.v2 --name {driver} --network none \
                {BUSYBOX} sh -c '{PROGRAM}'
            nerdctl exec {driver} sh -c 'until [ -s /first ]; do sleep .1; done; cp /first /work'"
        ));
    }
    assert_eq!(sh("smolder ls | grep -c running"), "2");
}

#[test]
fn after() {
    assert_eq!(
        sh("smolder ls | grep -c stored"),
        "2",
        "{}",
        sh("journalctl -b -1 -u smolder-sandboxes || true")
    );
    for driver in DRIVERS {
        sh(&format!(
            "{NERDCTL} start {driver}; nerdctl kill -s USR1 {driver}
            nerdctl exec {driver} sh -c 'until [ -s /again ]; do sleep .1; done; cmp /work /again && cmp /work /first'
            {NERDCTL} rm -f {driver}"
        ));
    }
}
