//! `push` and `pull`.

use std::time::Duration;

use serde_json::Value;
use smolder_test_s3::{Fault, SECRET};
use smolder_tests::fleet::Host;
use smolder_tests::{BUSYBOX, eventually};

use crate::{COUNTER, seeded, two_hosts};

/// A `credential_process` that asks the S3 server for a temporary key which may only get and list objects.
const READER: &str = r#"policy='{"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": ["s3:GetObject", "s3:ListBucket"], "Resource": ["arn:aws:s3:::*"]}]}'
reply=$(curl -sSf --aws-sigv4 aws:amz:us-east-1:sts --user "$SECRET:$SECRET" 127.0.0.1:9000 \
    -d 'Action=AssumeRole&Version=2011-06-15' --data-urlencode "Policy=$policy") || exit
printf '{"Version": 1'
for name in AccessKeyId SecretAccessKey SessionToken Expiration; do
    printf ', "%s": "%s"' $name "$(grep -oP "<$name>\K[^<]+" <<< "$reply")"
done
echo '}'"#;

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

    two.sh(&format!("run {flags} --annotation smolder.from=first {BUSYBOX} box"));
    assert_eq!(two.sh(count), "1 2 1 2");
    two.sh("inside box 'head -c 1048576 /dev/urandom > /more'; smolder checkpoint box second; remove box");
    let second = push(two, "second");
    assert!(second["sent_bytes"].as_u64().unwrap() < first["sent_bytes"].as_u64().unwrap() / 3);

    assert_eq!(one.sh("smolder log --remote | cut -d' ' -f1"), "CHECKPOINT\nfirst\nsecond");
    assert_eq!(one.sh("smolder -n other log --remote --json"), "[]");
    one.configure(r#"keep_forgotten = "0s""#);
    one.sh("smolder forget --remote first");
    assert!(one.sh("smolder pull second renamed 2>&1").contains("pulled 100% of"));
    assert!(two.sh("smolder push second 2>&1").contains("pushed "));
    one.sh("smolder forget --remote second");
    assert_eq!(fleet.server.count("fleet/default/chunks"), 0);
    one.sh(&format!("run {flags} --annotation smolder.from=renamed {BUSYBOX} box"));
    assert_eq!(one.sh(count), "1 2 3 1 2 3");
    assert_eq!(one.sh(digest), spilled);
    one.sh("remove box");
}

#[test]
fn a_killed_push_or_pull_leaves_no_checkpoint_and_goes_on_later() {
    let (fleet, mut random) = (two_hosts(), seeded());
    let [one, two] = &fleet.hosts;
    // A push of this checkpoint makes about 3,000 requests, and a pull about half as many.
    let mut kill_midway = |host: &Host, verb: &str| {
        let step = random.usize(900..1100);
        fleet.server.plan(Some((Fault::Delay(Duration::from_millis(100)), 1)));
        host.sh(&format!("setsid smolder {verb} a &> /dev/null < /dev/null &"));
        eventually("the transfer has got far enough", || fleet.server.traffic().requests >= step);
        host.sh(&format!("pkill -9 -f '^smolder {verb}'"));
        fleet.server.plan(None);
    };
    one.sh(&format!("run {BUSYBOX} box sleep infinity; inside box 'echo kept > /file'; smolder checkpoint box a; remove box"));
    kill_midway(one, "push");
    two.try_sh("smolder pull a").fails_with("has no checkpoint");
    two.try_sh("smolder prune --remote").fails_with("was interrupted");
    let pushed = push(one, "a");
    assert!(pushed["sent_chunks"].as_u64().unwrap() < pushed["chunks"].as_u64().unwrap() * 9 / 10);

    kill_midway(two, "pull");
    assert_eq!(two.sh("smolder log --json"), "[]");
    assert_eq!(two.sh("smolder pull a; ls /var/lib/smolder/pulls"), "a");
    two.sh(&format!("run --annotation smolder.from=a {BUSYBOX} box"));
    assert_eq!(two.sh("inside box 'cat /file'; remove box"), "kept");
}

#[test]
fn a_prune_that_gets_sigterm_removes_its_lock() {
    let fleet = two_hosts();
    let [one, _] = &fleet.hosts;
    one.sh(&format!(
        "run {BUSYBOX} box sleep infinity; smolder checkpoint box a; remove box; smolder push a"
    ));
    one.configure(r#"keep_forgotten = "0s""#);
    fleet.server.plan(Some((Fault::Delay(Duration::from_secs(1)), 1)));
    one.sh("setsid smolder forget --remote a &> /var/tmp/prune.log < /dev/null &");
    eventually("the prune has its lock", || fleet.server.count("fleet/default/locks") > 0);
    one.sh(
        "pkill -TERM -f '^smolder forget'; while pgrep -f '^smolder forget' > /dev/null; do sleep .2; done",
    );
    fleet.server.plan(None);
    assert!(one.sh("cat /var/tmp/prune.log; rm /var/tmp/prune.log").contains("interrupted"));
    assert_eq!(fleet.server.count("fleet/default/locks"), 0);
    assert_eq!(push(one, "a")["sent_chunks"], 0);
}

#[test]
fn a_host_with_read_only_credentials_fetches_and_is_told_which_image_it_lacks() {
    let fleet = two_hosts();
    let [one, two] = &fleet.hosts;
    one.sh(&format!(
        "run {BUSYBOX} box sleep infinity; inside box 'echo kept > /file'; smolder checkpoint box a; remove box; smolder push a
        nerdctl() {{ command nerdctl --snapshotter smolder \"$@\"; }}
        nerdctl run --net none --name base {BUSYBOX} touch /only; nerdctl commit base localhost/only:1; nerdctl rm base
        run localhost/only:1 box sleep infinity; smolder checkpoint box b; remove box; smolder push b
        smolder forget b; nerdctl rmi localhost/only:1"
    ));
    two.sh(&format!("cat > ~/.aws/reader << 'SCRIPT'\nSECRET={SECRET}\n{READER}\nSCRIPT"));
    two.sh("rm ~/.aws/credentials; printf '[default]\\ncredential_process = bash /root/.aws/reader\\n' > ~/.aws/config");

    two.try_sh("smolder pull b").fails_with("localhost/only:1");
    two.try_sh(&format!("run --annotation smolder.from=b {BUSYBOX} lacking")).fails_with("localhost/only:1");
    two.sh(&format!("run --annotation smolder.from=a {BUSYBOX} box"));
    assert_eq!(
        two.sh("inside box 'cat /file'; smolder checkpoint box c; smolder pull a copy"),
        "kept\nc\ncopy"
    );
    two.try_sh("smolder push c").fails_with("AccessDenied");
}

#[test]
fn a_damaged_manifest_in_one_kubernetes_namespace_does_not_stop_the_prune_of_another() {
    let fleet = two_hosts();
    let host = &fleet.hosts[0];
    for key in ["a/forgotten/1-damaged", &format!("b/chunks/{:064}", 0)] {
        host.sh(&format!(
            "curl -sSf --aws-sigv4 aws:amz:us-east-1:s3 --user {SECRET}:{SECRET} -X PUT -d '' \
                -H \"x-amz-content-sha256: UNSIGNED-PAYLOAD\" 127.0.0.1:9000/bucket/fleet/k8s.io/pods/{key}"
        ));
    }
    assert_eq!(fleet.server.count("fleet/k8s.io/pods/b/chunks"), 1);
    host.try_sh("smolder -n k8s.io prune --remote").fails_with("in the Kubernetes namespace a: ");
    assert_eq!(fleet.server.count("fleet/k8s.io/pods/b/chunks"), 0);
}
