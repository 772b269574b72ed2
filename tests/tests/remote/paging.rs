//! Clones that start before their checkpoint has arrived.

use std::time::Duration;

use smolder_test_s3::Fault;
use smolder_tests::fleet::Host;
use smolder_tests::{BUSYBOX, eventually};

use crate::{COUNTER, seeded, two_hosts};

/// Prints the next number and the digest of a file, both from the guest's memory.
const ASK: &str = "'echo > /in; echo $(cat /out) $(md5sum < /random)'";

/// Pushes the checkpoint `warm`, and returns the digest that its clones must print.
fn push_warm(host: &Host) -> String {
    push_warm_after(host, "true")
}

/// Does what [`push_warm`] does, but runs `script` in the container before the checkpoint.
fn push_warm_after(host: &Host, script: &str) -> String {
    host.sh(&format!(
        "run {BUSYBOX} box sh -c '{COUNTER}'; inside box 'head -c 8000000 /dev/urandom > /random; {script}'"
    ));
    let answer = host.sh(&format!("inside box {ASK}"));
    host.sh("smolder checkpoint box warm; remove box; smolder push warm");
    answer.strip_prefix("1 ").unwrap().into()
}

fn clone(id: &str) -> String {
    format!("run --annotation smolder.from=warm {BUSYBOX} {id}")
}

#[test]
fn a_clone_starts_from_the_bucket_and_needs_it_no_more_once_all_has_arrived() {
    let fleet = two_hosts();
    let [one, two] = &fleet.hosts;
    let digest = push_warm(one);
    two.try_sh(&format!("run --annotation smolder.from=absent {BUSYBOX} absent"))
        .fails_with("cannot be fetched from the bucket");

    fleet.server.plan(None);
    two.sh(&format!("{} & {}; wait $!", clone("first"), clone("second")));
    assert_eq!(two.sh(&format!("inside first {ASK}")), format!("2 {digest}"));
    two.sh("smolder checkpoint first child; smolder standby second; smolder log | grep -q warm");
    eventually("the working set is recorded", || fleet.server.count("fleet/default/working-sets") == 1);
    let chunks = fleet.server.count("fleet/default/chunks");
    let traffic = fleet.server.plan(Some((Fault::CutOff, 1)));
    assert!(traffic.requests < chunks * 3 / 2, "two clones made {traffic:?} for {chunks} chunks");

    assert_eq!(two.sh(&format!("inside first {ASK}")), format!("3 {digest}"));
    assert_eq!(two.sh(&format!("smolder rollback first child; inside first {ASK}")), format!("3 {digest}"));
    assert_eq!(two.sh(&format!("inside second {ASK}")), format!("2 {digest}"));
    assert_eq!(fleet.server.traffic().requests, 0);
    // The first new clone waits for the bucket until its timeout. The next one has no need to.
    two.configure(r#"timeout = "15s""#);
    for (id, cause) in [("third", "fleet/default/"), ("fourth", "still does not answer")] {
        assert_eq!(two.sh(&format!("{}; inside {id} {ASK}", clone(id))), format!("2 {digest}"));
        let warning = two.sh("journalctl -u containerd --since -2min | grep 'cached one is used' | tail -1");
        assert!(warning.contains(cause), "{warning}");
    }
    two.sh(&format!(
        "run --log-uri file:///tmp/fifth.log --annotation smolder.from=warm {BUSYBOX} fifth
        await grep 'smolder: warning: .*cached one is used' /tmp/fifth.log; rm /tmp/fifth.log /run/smolder/bucket-outage"
    ));
}

#[test]
fn the_cache_follows_the_bucket_and_its_ceiling_and_a_shutdown_waits_for_a_clones_memory() {
    let fleet = two_hosts();
    let [one, two] = &fleet.hosts;
    let digest = push_warm(one);
    let cached = || two.sh("smolder log | awk 'NR > 1 {print $1}'");

    two.sh(&clone("early"));
    assert_eq!(cached(), "", "the checkpoint has arrived before the shutdown");
    two.sh("smolder prepare-shutdown; pkill -9 -f '^[^ ]*containerd-shim-smolder-v2 .*-namespace'");
    two.sh("await ctr task start -d --null-io early");
    assert_eq!(two.sh(&format!("inside early {ASK}; remove early")), format!("2 {digest}"));
    assert_eq!(cached(), "warm");

    one.sh("smolder forget --remote warm; smolder forget warm");
    let digest = push_warm(one);
    let start_and_fill = |name: &str| {
        let run = format!("run --annotation smolder.from={name} {BUSYBOX} box");
        two.sh(&format!("{run}; inside box {ASK}; smolder standby box; remove box"))
    };
    // The bucket's first answer is slow, and the clone must still get the new checkpoint.
    fleet.server.plan(Some((Fault::Delay(Duration::from_secs(8)), 1)));
    std::thread::scope(|scope| {
        let answer = scope.spawn(|| start_and_fill("warm"));
        eventually("the bucket has been asked twice", || fleet.server.traffic().requests > 1);
        fleet.server.plan(None);
        assert_eq!(answer.join().unwrap(), format!("2 {digest}"));
    });

    // The cache now has room for one such checkpoint, and not for two.
    let bytes: u64 =
        two.sh("du -sB1 /var/lib/smolder/checkpoints/default/warm/memory | cut -f1").parse().unwrap();
    two.configure(&format!(r#"cache_size = "{}""#, bytes * 7 / 4));
    one.sh(&format!("{}; smolder checkpoint box other; remove box; smolder push other", clone("box")));
    assert_eq!(start_and_fill("other"), format!("2 {digest}"));
    assert_eq!(cached(), "other");
}

#[test]
fn a_failing_store_ends_a_clone_with_the_reason_and_never_gives_it_wrong_memory() {
    let (fleet, mut random) = (two_hosts(), seeded());
    let [one, two] = &fleet.hosts;
    let digest = push_warm(one);
    two.configure(r#"timeout = "15s""#);
    // No checkpoint fits in this cache, so each clone needs the bucket again.
    two.configure(r#"cache_size = "1m""#);
    let start_and_ask = format!("{}; inside box {ASK}", clone("box"));
    let clean_up = "remove box; smolder prune";

    // A start takes about twenty requests before the guest runs, and the guest then needs hundreds.
    let silence = Fault::Delay(Duration::from_secs(20));
    for (fault, steps) in [
        (Fault::CutOff, 1..8),
        (Fault::CutOff, 40..200),
        (Fault::Alter, 1..8),
        (Fault::Alter, 40..200),
        (silence, 40..200),
    ] {
        let step = random.usize(steps);
        fleet.server.plan(Some((fault, step)));
        let outcome = two.try_sh(&start_and_ask);
        assert!(outcome.status != 0 && outcome.stdout.is_empty(), "{fault:?} at {step}: {outcome:?}");
        let reason = outcome.stderr + &two.try_sh("field box failure").stdout;
        println!("seen: {fault:?} at {step}: {reason}");
        assert!(reason.contains("be fetched") && reason.contains("fleet/default/"), "{fault:?} at {step}");
        fleet.server.plan(None);
        two.sh(clean_up);
    }

    fleet.server.plan(Some((Fault::Truncate, random.usize(40..200))));
    assert_eq!(two.sh(&start_and_ask), format!("2 {digest}"));
    two.sh("pkill -9 -f '^smolder transfer'");
    assert!(two.sh("until field box failure | grep .; do sleep .5; done").contains("be fetched"));
    two.sh(clean_up);

    fleet.server.plan(Some((Fault::Throttle, random.usize(1..200))));
    assert_eq!(two.sh(&start_and_ask), format!("2 {digest}"));
    fleet.server.plan(None);
    assert_eq!(two.sh(&format!("smolder standby box; inside box {ASK}")), format!("3 {digest}"));
    assert_eq!(two.sh("smolder log --json; ls /var/lib/smolder/pulls"), "[]");
}

#[test]
fn a_clone_outlives_a_forget_of_its_checkpoint_and_keeps_its_files_through_a_shutdown_in_an_outage() {
    let fleet = two_hosts();
    let [one, two] = &fleet.hosts;
    // Neither a start nor a save reads this file, so its pages are still arriving after both.
    let digest = push_warm_after(one, "head -c 60000000 /dev/urandom > /dev/shm/unread");
    two.configure(r#"timeout = "15s""#);
    two.configure(r#"cache_size = "1m""#);
    // The store is slow, so that each clone is still paging when the next step comes.
    let start_paging = |id: &str| {
        fleet.server.plan(Some((Fault::Delay(Duration::from_millis(300)), 1)));
        two.sh(&format!("{} sleep infinity", clone(id)));
    };

    start_paging("early");
    two.sh("inside early 'echo kept > /file; sync'");
    fleet.server.plan(Some((Fault::CutOff, 1)));
    two.try_sh("smolder prepare-shutdown");
    assert!(two.sh("field early failure").contains("fetched"));
    fleet.server.plan(None);
    two.sh("ctr task rm -f early; ctr task start -d --null-io early");
    assert_eq!(
        two.sh("inside early 'echo $(cat /file; md5sum < /random)'; remove early; smolder prune > /dev/null"),
        format!("kept {digest}")
    );

    start_paging("late");
    fleet.server.plan(None);
    one.sh("smolder forget --remote warm");
    assert_eq!(two.sh(&format!("smolder standby late; inside late {ASK}")), format!("2 {digest}"));
}
