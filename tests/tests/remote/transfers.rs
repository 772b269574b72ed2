//! `push` and `pull`.

use serde_json::Value;
use smolder_tests::BUSYBOX;
use smolder_tests::fleet::Host;

use crate::{COUNTER, two_hosts};

fn push(host: &Host, name: &str) -> Value {
    let pushed = host.sh(&format!("smolder push --json {name}"));
    println!("seen: {name}: {}", pushed.split_whitespace().collect::<String>());
    pushed.parse().unwrap()
}

#[test]
fn a_counter_its_files_and_its_volume_go_to_another_host_and_back() {
    let fleet = two_hosts();
    let [one, two] = &fleet.hosts;
    let flags = "--annotation smolder.volume.data=/data --annotation smolder.upper.memory=4m";
    let count = "inside box 'echo > /in; cat /out | tee -a /log >> /data/log; echo $(cat /log /data/log)'";
    let digest = "inside box 'md5sum /spilled'";
    one.sh(&format!("smolder volume create data --size 64m; run {flags} {BUSYBOX} box sh -c '{COUNTER}'"));
    one.sh("inside box 'head -c 16000000 /dev/urandom > /spilled'");
    let spilled = one.sh(digest);
    assert_eq!(one.sh(count), "1 1");
    one.sh("smolder checkpoint box first; remove box; smolder volume rm data");
    let first = push(one, "first");

    two.sh(&format!("smolder pull first; run {flags} --annotation smolder.from=first {BUSYBOX} box"));
    assert_eq!(two.sh(count), "1 2 1 2");
    two.sh("inside box 'head -c 1048576 /dev/urandom > /more'; smolder checkpoint box second; remove box");
    let second = push(two, "second");
    assert!(second["sent_bytes"].as_u64().unwrap() < first["sent_bytes"].as_u64().unwrap() / 3);

    assert_eq!(one.sh("smolder log --remote | cut -d' ' -f1"), "CHECKPOINT\nfirst\nsecond");
    assert_eq!(one.sh("smolder -n other log --remote --json"), "[]");
    one.sh("smolder forget --remote first; smolder pull second renamed; smolder forget --remote second");
    assert_eq!(fleet.server.count("fleet/default/chunks"), 0);
    one.sh(&format!("run {flags} --annotation smolder.from=renamed {BUSYBOX} box"));
    assert_eq!(one.sh(count), "1 2 3 1 2 3");
    assert_eq!(one.sh(digest), spilled);
    one.sh("remove box");
}

#[test]
fn a_killed_push_or_pull_leaves_no_checkpoint_and_goes_on_later() {
    let fleet = two_hosts();
    let [one, two] = &fleet.hosts;
    let kill_half_way = |verb| {
        format!(
            "smolder {verb} a 2>/run/progress & until grep -qs ' [2-7].% ' /run/progress; do kill -0 $!; sleep .1; done; kill -9 $!; rm /run/progress"
        )
    };
    one.sh(&format!("run {BUSYBOX} box sleep infinity; inside box 'echo kept > /file'; smolder checkpoint box a; remove box"));
    one.sh(&kill_half_way("push"));
    two.try_sh("smolder pull a").fails_with("has no checkpoint");
    two.try_sh("smolder prune --remote").fails_with("was interrupted");
    let pushed = push(one, "a");
    assert!(pushed["sent_chunks"].as_u64().unwrap() < pushed["chunks"].as_u64().unwrap() * 4 / 5);

    two.sh(&kill_half_way("pull"));
    assert_eq!(two.sh("smolder log --json"), "[]");
    assert_eq!(two.sh("smolder pull a; ls /var/lib/smolder/pulls"), "a");
    two.sh(&format!("run --annotation smolder.from=a {BUSYBOX} box"));
    assert_eq!(two.sh("inside box 'cat /file'; remove box"), "kept");
}
