//! Sleeping sandboxes whose memory moves to the bucket.

use smolder_test_s3::Fault;
use smolder_tests::fleet::Fleet;
use smolder_tests::lab::Lab;
use smolder_tests::{BUSYBOX, eventually};

use crate::seeded;

/// Puts the sandbox `box` to sleep, and waits until its snapshot has left the disk.
const OFFLOAD: &str = "smolder standby box; is_small() { bytes=$(field box snapshot_bytes); [[ $bytes == [1-9]* ]] && ((bytes < 2000000)); }; await is_small";
const REQUEST: &str = "curl -sf -m 200 127.0.0.1:8080/file | md5sum";

#[test]
fn a_long_sleeper_leaves_the_disk_and_wakes_on_a_packet() {
    let (fleet, mut random) = (Fleet::start([Lab::numbered(1)]), seeded());
    let [host] = &fleet.hosts;
    host.configure(r#"offload_after = "2s""#);
    host.configure(r#"timeout = "15s""#);
    let digest = host.sh(&format!(
        "nerdctl --snapshotter smolder run -d --runtime io.containerd.smolder.v2 --name box -p 127.0.0.1:8080:80 {BUSYBOX} \
            sh -c 'head -c 4000000 /dev/urandom > /dev/shm/file; exec httpd -f -h /dev/shm' > /dev/null
        await curl -sfI 127.0.0.1:8080/file; {REQUEST}"
    ));
    host.sh(OFFLOAD);
    assert_eq!(fleet.server.count("fleet/default/sleepers"), 1);
    assert_eq!(host.sh(REQUEST), digest);
    eventually("the bucket's copy is deleted", || fleet.server.count("fleet/default/sleepers") == 0);

    // A wake cancels an offload that is under way.
    fleet.server.plan(Some((Fault::Delay(std::time::Duration::from_millis(500)), 1)));
    host.sh("smolder standby box");
    let step = random.usize(1..40);
    eventually("the offload has begun", || fleet.server.traffic().requests >= step);
    assert_eq!(host.sh(REQUEST), digest);

    fleet.server.plan(None);
    host.sh(OFFLOAD);
    for fault in [Fault::CutOff, Fault::Alter] {
        fleet.server.plan(Some((fault, random.usize(1..20))));
        host.try_sh("smolder wake box").fails_with("its memory is in the bucket");
        assert_eq!(host.sh("field box state"), "standby");
    }

    // The container's next task finds the memory too, and a reply that breaks off only delays it.
    fleet.server.plan(Some((Fault::Truncate, random.usize(1..40))));
    host.sh("pkill -9 -f '^[^ ]*containerd-shim-smolder-v2 .*-namespace'; is_stored() { smolder ls | grep stored; }; await is_stored");
    assert_eq!(host.sh(&format!("await nerdctl start box; {REQUEST}")), digest);
    host.sh(&format!("{OFFLOAD}; nerdctl rm -f box; smolder tidy"));
    eventually("the bucket is empty", || fleet.server.count("fleet/default/sleepers") == 0);
}

#[test]
fn a_paused_sandbox_with_spilled_files_survives_a_killed_and_a_throttled_offload() {
    let (fleet, mut random) = (Fleet::start([Lab::numbered(1)]), seeded());
    let [host] = &fleet.hosts;
    host.configure(r#"offload_after = "2s""#);
    host.sh(&format!("run --annotation smolder.upper.memory=4m {BUSYBOX} box sleep infinity"));
    let check = "inside box 'md5sum < /spilled'";
    let digest = host.sh(&format!("inside box 'head -c 16000000 /dev/urandom > /spilled'; {check}"));

    fleet.server.plan(Some((Fault::Delay(std::time::Duration::from_millis(500)), 1)));
    host.sh("ctr task pause box");
    let step = random.usize(1..200);
    eventually("the offload has got far enough", || fleet.server.traffic().requests >= step);
    host.sh("pkill -9 -f '^smolder transfer'");
    fleet.server.plan(None);
    assert_eq!(host.sh(&format!("ctr task resume box; {check}")), digest);

    let step = random.usize(1..200);
    fleet.server.plan(Some((Fault::CutOff, step)));
    host.sh("ctr task pause box");
    eventually("the offload has been cut off", || fleet.server.traffic().requests > step);
    assert_eq!(host.sh(&format!("ctr task resume box; {check}")), digest);

    fleet.server.plan(Some((Fault::Throttle, random.usize(1..200))));
    host.sh(&OFFLOAD.replace("smolder standby", "ctr task pause"));
    let spill_kib = "du -k /var/lib/smolder/snapshots/*/sandboxes/default+box/spill | cut -f1";
    eventually("the spilled files have left", || host.sh(spill_kib).parse::<u64>().unwrap() < 1000);

    fleet.server.plan(Some((Fault::Delay(std::time::Duration::from_millis(500)), 1)));
    std::thread::scope(|scope| {
        let resume = scope.spawn(|| host.try_sh("ctr task resume box"));
        let step = random.usize(10..200);
        eventually("the fetch has got far enough", || fleet.server.traffic().requests >= step);
        host.sh("pkill -9 -f '^smolder transfer'");
        resume.join().unwrap().fails_with("its memory is in the bucket");
    });
    fleet.server.plan(None);
    assert_eq!(host.sh(&format!("ctr task resume box; {check}")), digest);
}
