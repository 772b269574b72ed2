//! Pods with `smolder.resume` on a node that has no bucket.

use serde_json::json;
use smolder_tests::cri::Registry;
use smolder_tests::host::{Undo, fill_disk, with_settings};
use smolder_tests::layers::entry;
use smolder_tests::*;
use tar::EntryType::Regular;

/// Runs `script` after [`cri::RESUME_PRELUDE`], removes all that it has made, and returns its output.
fn on_a_node(script: &str) -> String {
    let _node = Registry::start(false);
    let _pods = Undo(cri::RESUME_CLEAN_UP.into());
    run(script)
}

fn run(script: &str) -> String {
    sh(&format!("{}{script}", cri::RESUME_PRELUDE))
}

#[test]
fn the_next_pod_continues_the_processes_and_the_files_of_the_last() {
    let script = r#"pod one; start app; app=$last; start sidecar; count $app; count $last; count $last
        refusal 'is in use on this node' pod twin
        crictl stop -t 30 $app > /dev/null; crictl inspect -o go-template --template '{{.status.exitCode}}' $app
        remove; pod two; start sidecar; count $last; smolder standby team/two; remove
        pod three; start app; count $last; crictl logs $last; start sidecar; count $last; crictl exec $last cat /data/app"#;
    assert_eq!(
        on_a_node(script),
        "1 1\n1 1\n2 1 2\nis in use on this node\n143\n3 1 2 3\n2 1 2\ncount 2\n4 1 2 3 4\n1\n2"
    );
}

#[test]
fn a_pod_that_does_not_fit_leaves_the_state_and_a_restart_does_not_keep_it() {
    let script = r#"pod one; start app; count $last; remove
        memory=128m refusal 'the state is kept' pod small
        pod two; image=python refusal 'ran another image' start app; remove
        pod three; start app; count $last; crictl stop $last > /dev/null; crictl rm $last > /dev/null; start app; count $last; remove
        smolder state ls | awk 'NR > 1 {print $1}'; smolder state rm team/agent; pod four; start app; count $last"#;
    assert_eq!(
        on_a_node(script),
        "1 1\nthe state is kept\nran another image\n2 1 2\n1 1 2 1\nteam/agent\n1 1"
    );
}

#[test]
fn a_state_stays_in_its_namespace_and_a_change_that_cannot_reach_it_is_named() {
    let script = r#"pod one; start app; count $last; remove
        namespace=other pod stranger; start app; count $last; remove
        for name in two three; do
            memory=384m pod $name; command='sleep infinity' start app; count $last
            refusal 'do not reach them: the command;' crictl logs $last; refusal 'a new guest would have . and 384 MiB' crictl logs $last | wc -l; remove
        done
        pod four; start app; count $last; crictl logs $last 2>&1"#;
    let changed = "do not reach them: the command;\n1";
    assert_eq!(
        on_a_node(script),
        format!("1 1\n1 1\n2 1 2\n{changed}\n3 1 2 3\n{changed}\n4 1 2 3 4\ncount 4")
    );
}

#[test]
fn a_pods_checkpoint_can_be_exported() {
    let script = r#"annotation='"smolder.ttl": "1h"' pod one; start app; count $last; smolder checkpoint team/one warm
        smolder export team/warm warm.smolder; remove; smolder forget team/warm; smolder import warm.smolder
        annotation='"smolder.from": "warm"' pod two; start app; crictl exec $last sh -c 'echo > /in; cat /out'"#;
    assert_eq!(on_a_node(script), "1 1\nteam/warm\nteam/warm\n2");
}

#[test]
fn a_mapped_file_a_fifo_and_a_grown_guest_go_on() {
    let script = r#"memory=384m more='"smolder.memory.max": "1g"' image=python
        command="python3 -c 'import mmap, os; file = os.open(b\\\"/data/map\\\", os.O_RDWR | os.O_CREAT); os.ftruncate(file, 2); \
            page = mmap.mmap(file, 2); os.mkfifo(b\\\"/data/fifo\\\"); page[0] = 97; page[1:] = open(b\\\"/data/fifo\\\").read(1).encode(); page.flush()'"
        pod one; start app; until crictl exec $last test -p /data/fifo 2> /dev/null; do sleep .2; done
        crictl update --memory 600000000 $last > /dev/null; smolder standby team/one; head -c 1 one/volumes/*/data/map; echo; remove
        pod two; command='printf b > /data/fifo; sleep infinity' start new; start app
        until [[ $(tr -d '\0' < two/volumes/*/data/map) == ab ]]; do sleep .2; done; smolder inspect --json team/two | grep -oP 'guest_memory_bytes":\K\d+'"#;
    assert_eq!(on_a_node(script), format!("a\n{}", 768 << 20));
}

#[test]
fn a_pod_in_standby_outlives_its_shim_and_one_that_has_woken_is_repeated_only_on_request() {
    let script = r#"sleep_and_save() { smolder standby team/$1; until has_state; do sleep .2; done; }
        pod one; start app; count $last; sleep_and_save one; count $last; sleep_and_save one; kill_shim
        pod two; start app; count $last; sleep_and_save two; count $last; kill_shim
        pod three; start app; count $last; refusal 'state recover team/agent' crictl logs $last
        refusal 'is in use' smolder state recover team/agent; remove; smolder tidy; smolder state recover team/agent
        pod four; start app; count $last; remove; smolder state recover team/agent
        pod five; start app; count $last"#;
    assert_eq!(
        on_a_node(script),
        "1 1\n2 1 2\n3 1 2 3\n4 1 2 3 4\n1 1 2 3 4 1\nstate recover team/agent\nis in use\n4 1 2 3 4\n2 1 2 3 4 1 2"
    );
}

#[test]
fn the_state_that_a_pod_has_continued_outlives_its_vm_but_not_its_ttl() {
    let script = r#"pod one; start app; count $last; remove; refusal 'no recoverable state' smolder state recover team/agent
        pod two; start app; count $last; kill_vm
        smolder state ls --json | grep -c 'recoverable_unix_millis": *[0-9]'; smolder state recover team/agent
        earlier=$(smolder state ls --json | grep -o 'recoverable_unix_millis":[0-9]*')
        more='"smolder.ttl": "25s"' pod three; start app; count $last; await_end; remove
        [[ $(smolder state ls --json) == *'"saved_unix_millis":null'*"$earlier"* ]]"#;
    assert_eq!(on_a_node(script), "1 1\nno recoverable state\n2 1 2\n1\n2 1 2");
}

/// Does what [`on_a_node`] does, with containers whose image has a `VOLUME` on `/volume`.
fn with_an_image_volume(script: &str) -> String {
    let (registry, _node) = Registry::start(false);
    registry.add(
        "library/seeded",
        &["1"],
        &[entry(Regular, "volume/seed", 0o644, "")],
        json!({"Volumes": {"/volume": {}}}),
    );
    let _pods = Undo(format!("{}; crictl rmi seeded:1", cri::RESUME_CLEAN_UP));
    run(&format!("crictl pull seeded:1 > /dev/null; reference=seeded:1; {script}"))
}

#[test]
fn a_pods_directories_are_kept_however_early_kubelet_deletes_them() {
    let script = r#"write() { inside "echo $1 | tee -a /volume/file /data/file > /dev/null"; }
        show() { inside 'echo $(cat /volume/file /data/file)'; }
        moved() { find /var/tmp/smolder-moved /var/lib/containerd/*.cri/smolder-moved -name file | wc -l; }

        # An eviction removes the container before its pod stops.
        pod one; start app; count $last; write a; crictl stop $last > /dev/null; crictl rm $last > /dev/null; remove; moved
        pod two; start app; count $last; write b; kill_shim; moved

        # The shim is killed during a save, and the pod is deleted without waiting for containerd's clean-up.
        pod three; start app; show; write c; pkill -STOP -x firecracker; crictl stopp $pod &> /dev/null &
        until (($(moved) == 2)); do sleep .2; done; rm -r three/volumes; kill_shim; wait
        pod four; start app; show; moved

        # A container that kubelet restarts has a new VOLUME, and the old one is deleted.
        crictl stop $last > /dev/null; moved; crictl rm $last > /dev/null; start app; moved
        write d; kill_shim; smolder state ls | awk 'NR > 1 {print $1}'; smolder state rm team/agent; moved"#;
    assert_eq!(
        with_an_image_volume(script),
        "1 1\n0\n2 1 2\n2\na b a b\na b c a b c\n0\n1\n0\nteam/agent\n0"
    );
}

#[test]
fn a_crash_keeps_the_files_of_every_container() {
    let script = r#"write() { inside "echo $1 | tee -a /own /volume/file /data/\$NAME.file > /dev/null; rm -f /volume/seed /bin/vi; ${2:-}"; }
        show() { inside 'echo $NAME: $(cat /own /volume/file /data/$NAME.file; ls /volume/seed /bin/vi)' | tail -1; }
        pod one; start side; write a; start app; write a; remove

        # The sidecar is still frozen at the first crash, has not started at the second, and has not started when the pod is saved.
        rm -r /var/lib/smolder/states/*/files
        pod two; start app; show; write b sync; kill_vm
        more='"smolder.upper.sync": "1s"' pod three; start app; show; refusal 'has crashed.*state recover' crictl logs $last | wc -l
        write c 'echo last-of-c > /marker'; until grep -rqs last-of-c /var/lib/smolder/states/*/files; do sleep .2; done
        inside sync; kill_shim
        pod four; start app; show; count $last; remove

        pod five; reference= image=python refusal 'ran another image' start side; crictl rm -a > /dev/null
        start app; count $last; start side; show

        # A container that kubelet restarts does not get its old files back from a later crash.
        crictl stop $last > /dev/null; crictl rm $last > /dev/null; start side; kill_vm
        more='"smolder.resume.except": "app"' pod six; start side; show; start app; show"#;
    assert_eq!(
        with_an_image_volume(script),
        "app: a a a\napp: a b a b a b\n1\napp: a b c a b c a b c\n1 1\nran another image\n2 1 2\nside: a a a\n\
         side: a /bin/vi /volume/seed\napp: a b c /bin/vi /volume/seed"
    );
}

#[test]
fn a_crash_beside_a_frozen_container_keeps_the_newer_files_and_does_not_expire_at_once() {
    let _settings = with_settings(r#"resume.expire_after = "1h""#);
    let script = r#"pod one; start old; inside 'echo old > /data/file'; remove
        pod two; start new; inside 'echo new | tee /own > /data/file; sync'
        touch -d yesterday /var/lib/smolder/states/*/files/{list.json,*/*}; kill_vm
        pod three; start new; inside 'echo $(cat /own /data/file)'"#;
    assert_eq!(on_a_node(script), "new new");
}

#[test]
fn a_crash_after_a_rollback_or_in_a_save_keeps_a_database_whole() {
    let _settings = with_settings("");
    sh(
        r#"sed -i -e '/^.timeouts.$/a snapshot = "30s"' -e 's/^guest = .*/guest = "15s"/' /etc/smolder/config.toml"#,
    );
    let script = r#"image=python
        sql() { crictl exec $last python3 -c 'import os, sqlite3, sys
print(*(sqlite3.connect("/db", isolation_level=None).execute(sys.argv[1]).fetchone() or ["done"])); os.sync()' "$1"; }
        pod one; start app; sql 'create table t as select 1 as n'; smolder checkpoint team/one before > /dev/null
        sql 'insert into t values (2)'; smolder rollback team/one before &> /dev/null; sql 'insert into t values (3)'; kill_vm
        pod two; start app; sql 'select group_concat(n) from t'; sql 'insert into t values (4)'
        pkill -STOP -x firecracker; remove
        pod three; start app; sql 'select group_concat(n) from t'; sql 'pragma integrity_check'"#;
    assert_eq!(on_a_node(script), "done\ndone\ndone\n1,3\ndone\n1,3,4\nok");
}

#[test]
fn a_crash_keeps_the_uppers_on_a_pods_disk() {
    let script = r#"disk='"smolder.upper": "disk", "smolder.upper.size": "64m", "smolder.upper.inodes": "200"'; more=$disk
        write() { inside "echo $1 >> /own; rm -f /bin/vi; sync /own /bin"; }
        show() { inside 'echo $NAME: $(cat /own 2> /dev/null; ls /bin/vi 2> /dev/null)'; }
        fill() { inside 'head -c 36000000 /dev/zero > /large; sync'; }
        pod one; start side; write a; start old; fill; start app; write a; remove

        # The sidecar is still frozen at the first crash, and has not started at the second.
        pod two; start app; write b; kill_vm
        more= refusal 'needs smolder.upper=disk' pod tmpfs
        more='"smolder.upper": "disk", "smolder.upper.size": "32m", "smolder.resume.except": "old"' pod three
        start app; show; write c; until fill > /dev/null; do sleep .5; done; kill_shim

        # A container that is created and never starts leaves its files for the next attempt, through a save too.
        pod four; start app; show; refusal 'holds a stopped container' smolder checkpoint team/four no; create side; crictl rm -f $last > /dev/null; remove
        pod five; start side; show

        # A container that kubelet restarts does not get its old files back, and a rollback's disk is kept too.
        crictl stop $last > /dev/null; crictl rm $last > /dev/null; start side; kill_vm
        more="$disk, \"smolder.resume.except\": \"app\"" pod six; start side; show; write d; smolder checkpoint team/six before > /dev/null
        write e; smolder rollback team/six before &> /dev/null; write f; kill_vm
        pod seven; start side; show; inside 'i=0; while true > /$i; do i=$((i + 1)); done' | grep -o 'No space'; remove
        pod eight; start side; show; remove; find /var/lib/smolder/states -name upper.ext4"#;
    assert_eq!(
        on_a_node(script),
        "needs smolder.upper=disk\napp: a b\napp: a b c\nholds a stopped container\nside: a\nside: /bin/vi\nside: d f\nNo space\nside: d f"
    );
}

#[test]
fn a_ttl_does_not_end_a_container_that_has_yet_to_go_on() {
    let script = r#"pod one; start app; count $last; remove
        more='"smolder.ttl": "15s"' pod two; finish init true; await_end; remove
        smolder state recover team/agent; pod three; start app; count $last"#;
    assert_eq!(on_a_node(script), "1 1\n0\n2 1 2");
}

#[test]
fn a_pod_without_background_saves_gets_no_stale_files_and_a_lost_directory_is_named() {
    let script = r#"pod one; start app; inside 'echo old > /own; sync'; kill_vm
        more='"smolder.upper.sync": "never"' pod two; start app; inside 'cat /own; echo new > /own; sync'
        rm -r two/volumes/*/data; kill_vm
        pod three; start app; inside 'cat /own 2> /dev/null || echo none'; refusal 'deleted with that pod: data' crictl logs $last"#;
    assert_eq!(on_a_node(script), "old\nnone\ndeleted with that pod: data");
}

/// Runs `script` beside a pod whose container `app` is still frozen and holds several locks.
fn beside_frozen_locks(script: &str) -> String {
    let setup = r#"image=python; cat > claim/locks.py << 'PYTHON'
import contextlib, fcntl, os, sqlite3, sys, threading, time
def lock(path, flags=0):
    file = os.open(path, os.O_RDWR | os.O_CREAT)
    (fcntl.lockf if path == "/data/lock" else fcntl.flock)(file, fcntl.LOCK_EX | flags)
    return file
if sys.argv[1] == "keep":
    lock("/data/lock"), lock("/dev/shm/lock"), os.open("/dev/shm/free", os.O_CREAT), os.open("/data/free", os.O_CREAT)
    database = sqlite3.connect("/data/db")
    database.executescript("pragma journal_mode = wal; create table t (n)")
    os.mkdir("/claim/locked")
    time.sleep(1e6)
elif sys.argv[1] == "wait-for-itself":
    os.open("/smolder.awake", os.O_CREAT)
    for path in "/dev/shm/free", "/data/free":
        threading.Timer(25, os.close, [lock(path)]).start()
        lock(path)
elif sys.argv[1] == "query":
    os.open("/smolder.awake", os.O_CREAT)
    for _ in range(35):
        with contextlib.closing(sqlite3.connect("/data/db")) as database:
            database.execute("insert into t values (1)"), database.commit()
        time.sleep(1)
elif sys.argv[1] == "give-up":
    os.open("/smolder.awake", os.O_CREAT)
    for attempt in range(45):
        with contextlib.suppress(BlockingIOError):
            attempt < 13 and lock("/dev/shm/lock", fcntl.LOCK_NB)
        time.sleep(1)
elif sys.argv[1] == "retry-rarely":
    os.open("/smolder.awake", os.O_CREAT)
    for pause in 0, 0, 12, 75:
        time.sleep(pause)
        with contextlib.suppress(BlockingIOError):
            lock("/dev/shm/lock", fcntl.LOCK_NB)
    time.sleep(25)
elif sys.argv[1] == "retry":
    while True:
        with contextlib.suppress(BlockingIOError):
            lock(sys.argv[2], fcntl.LOCK_NB)
        os.closerange(3, 9)
        time.sleep(3)
else:
    lock(sys.argv[1])
PYTHON
        pod one; command='python3 /claim/locks.py keep' start app; until [[ -e claim/locked ]]; do sleep .2; done; remove
        more='"smolder.standby.after": "1s"' pod two"#;
    on_a_node(&format!("{setup}\n{script}"))
}

#[test]
fn an_init_container_that_waits_for_a_frozen_lock_is_killed_with_the_reason() {
    let script = r#"for lock in /data/lock /dev/shm/lock; do
            for mode in '' retry; do
                finish init "python3 /claim/locks.py $mode $lock"
                refusal "lock on ..\?$lock.*frozen container ..\?app" crictl logs $last | wc -l; crictl rm $last > /dev/null
            done
        done"#;
    assert_eq!(beside_frozen_locks(script), ["137\n1"; 4].join("\n"));
}

#[test]
fn an_init_container_that_rarely_retries_a_frozen_lock_is_killed() {
    assert_eq!(beside_frozen_locks("finish rare 'python3 /claim/locks.py retry-rarely'"), "137");
}

#[test]
fn an_init_container_that_does_not_depend_on_a_frozen_lock_runs_to_its_end() {
    let script = r#"finish patient 'python3 /claim/locks.py wait-for-itself'
        finish optional 'python3 /claim/locks.py give-up'
        finish migration 'python3 /claim/locks.py query'
        start app; refusal BlockingIOError python3 -c 'import fcntl, sys; fcntl.lockf(open(sys.argv[1], "a"), fcntl.LOCK_EX | fcntl.LOCK_NB)' two/volumes/*/data/lock"#;
    assert_eq!(beside_frozen_locks(script), "0\n0\n0\nBlockingIOError");
}

#[test]
fn an_init_container_runs_once_and_an_excepted_container_starts_afresh() {
    let script = r#"init='echo init >> /data/inits'
        pod one; finish init "$init"; start app; count $last; start old; count $last; remove
        more='"smolder.resume.except": "other, Old"' pod two; finish init "$init"; start app; count $last; start old; count $last
        finish late 'echo late >> /data/inits'; finish job 'echo job >> /data/inits'; remove
        pod three; command=$init image=python refusal 'ran another image' start init; crictl rm -a > /dev/null
        finish init 'echo changed >> /data/inits'; refusal 'another command' crictl logs $last; start app; finish late 'echo late >> /data/inits'; remove
        more='"smolder.resume.except": "init"' pod four; finish init 'echo new >> /data/inits'; echo $(cat four/volumes/*/data/inits)"#;
    assert_eq!(
        on_a_node(script),
        "0\n1 1\n1 1\n0\n2 1 2\n1 1 1\n0\n0\nran another image\n0\nanother command\n0\n0\ninit late job late new"
    );
}

#[test]
fn a_deleted_file_a_connection_on_localhost_and_the_rules_of_a_pod_go_on() {
    let script = r#"command='echo kept > /data/f; exec 3<> /data/f 4>> /claim/log; rm /data/f; mkfifo /in /out; nc -lp 7 -e cat & \
            until nc 127.0.0.1 7 <> /in 1<> /out; do sleep .2; done'
        ask='until [ -p /out ]; do sleep .2; done; echo $NAME > /in; head -1 /out; echo more >> /proc/1/fd/3; echo $(cat /proc/1/fd/3)
            echo line >> /proc/1/fd/4'
        pod one; start app; inside "$ask"; inside 'echo secret > /data/secret; sleep 1001 > /dev/null 2>&1 &'
        inside 'exec sleep 1002' > /dev/null & until inside 'ps -o args | grep ^sleep.1002' > /dev/null; do sleep .2; done
        smolder gate team/one /data/secret deny > /dev/null; smolder network team/one --deny 192.0.2.7 > /dev/null; remove; wait
        pod two; start app; inside "$ask"; inside 'ps -o args | grep ^sleep.100'
        refusal 'denied\|not permitted' inside 'cat /data/secret' | wc -l; refusal 192.0.2.7 smolder network team/two; wc -l < claim/log"#;
    assert_eq!(on_a_node(script), "app\nkept more\napp\nkept more more\nsleep 1001\n1\n192.0.2.7\n2");
}

#[test]
fn a_save_on_a_full_disk_waits_for_room() {
    let _node = Registry::start(false);
    let _settings = with_settings("");
    let _pods = Undo(cri::RESUME_CLEAN_UP.into());
    sh(r#"sed -i '/^.timeouts.$/a snapshot = "15s"' /etc/smolder/config.toml"#);
    assert_eq!(run("pod one; start app; count $last"), "1 1");
    let full = fill_disk(0);
    let failures =
        "journalctl -u containerd --since -2min | grep 'save-state' | grep -c 'No space left' || true";
    let earlier: u32 = sh(failures).parse().unwrap();
    let stop = std::thread::spawn(|| run("crictl stopp $(crictl pods -q)"));
    eventually("the save has failed for longer than its timeout", || {
        sh(failures).parse::<u32>().unwrap() > earlier + 5
    });
    drop(full);
    stop.join().unwrap();
    assert_eq!(run("crictl rmp -a > /dev/null; pod two; start app; count $last"), "2 1 2");
}

#[test]
fn the_timer_deletes_a_state_that_has_expired() {
    let _settings = with_settings(r#"resume.expire_after = "5s""#);
    let restart = "systemctl daemon-reload; systemctl restart smolder-tidy.timer";
    let _timer = Undo(format!("rm -rf /run/systemd/system/smolder-tidy.timer.d; {restart}"));
    let script = format!(
        r#"pod one; start app; count $last; remove; has_state; mkdir /run/systemd/system/smolder-tidy.timer.d
        printf '[Timer]\nOnUnitInactiveSec=2s\nOnActiveSec=2s\nAccuracySec=1s\n' > /run/systemd/system/smolder-tidy.timer.d/soon.conf
        {restart}; while has_state; do sleep .5; done; pod two; start app; count $last
        smolder standby team/two; until has_state; do sleep .2; done; count $last; kill_vm
        until [[ $(smolder state ls --json) == '[]' ]]; do sleep .5; done; pod three; start app; count $last"#
    );
    assert_eq!(on_a_node(&script), "1 1\n1 1\n2 1 2\n1 1");
}
