//! Limits on the rates of a guest's disks and network. A busy lab can only slow a transfer, so each test checks a minimum duration.

use smolder_tests::host::with_checkpoints;
use smolder_tests::*;

/// `slow COMMAND` runs a command in the container, and prints "slow" if that took at least three seconds.
const SLOW: &str = r#"slow() { inside "set -e; start=\$(date +%s); $1; [ \$((\$(date +%s) - start)) -lt 3 ] || echo slow"; }"#;

fn smolder(script: &str) -> String {
    sh(&crate::with_prelude(Runtime::Smolder, &format!("{SLOW}\n{script}")))
}

#[test]
fn disk_limits_hold_at_the_start_after_a_wake_and_after_a_checkpoint() {
    let script = "idle --device-write-bps /dev/vda:2mb --device-read-iops /dev/vda:50
        write='dd if=/dev/zero of=/f bs=1M count=10 oflag=direct 2>/dev/null'
        slow \"$write\"; smolder standby box; slow \"$write\"
        smolder checkpoint box limited >/dev/null; quietly update --pids-limit 99 box
        slow 'dd if=/f of=/dev/null bs=4k count=250 iflag=direct 2>/dev/null'";
    tidy(|| {
        let _undo = with_checkpoints();
        assert_eq!(smolder(script), "slow\nslow\nslow");
    });
}

/// At this rate, the container's writes would take an hour.
#[test]
fn a_disk_limit_holds_up_no_checkpoint_save_or_kill_and_does_not_follow_a_checkpoint() {
    let script = "idle --device-write-bps /dev/vda:4kb
        inside 'head -c 16000000 /dev/zero > /first'; smolder checkpoint box limited >/dev/null
        inside 'head -c 16000000 /dev/zero > /third'; nerdctl diff box | grep third
        inside 'head -c 16000000 /dev/zero > /second; sync /second >/dev/null 2>&1 &'
        quietly kill box; nerdctl wait box; nerdctl cp box:/second .; wc -c < second
        NAME=clone idle --annotation smolder.upper=disk --annotation smolder.from=limited
        nerdctl exec clone sh -c 'cp /first /copy; sync; wc -c < /copy'";
    tidy(|| {
        let _undo = with_checkpoints();
        assert_eq!(smolder(script), "A /third\n137\n16000000\n16000000");
    });
}

#[test]
fn a_network_limit_holds_in_both_directions_after_a_wake() {
    let script = "NET=bridge start 'head -c 1300000 /dev/zero > /tmp/f; httpd -h /tmp; exec sleep infinity' --annotation smolder.network.rate=256k
        NAME=peer NET=bridge start 'head -c 1300000 /dev/zero > /tmp/f; httpd -h /tmp; exec sleep infinity'
        address() { nerdctl inspect -f '{{.NetworkSettings.IPAddress}}' $1; }
        own=$(address box); peer=$(address peer); await curl -fI $own/f; await curl -fI $peer/f; smolder standby box
        slow \"wget -qO /dev/null $peer/f\"
        curl -sfo /dev/null -w '%{time_total}' $own/f | awk '$1 >= 3 {print \"slow\"}'";
    tidy(|| assert_eq!(smolder(script), "slow\nslow"));
}
