//! What `smolder` does with Docker's containers.

use smolder_tests::host::Undo;
use smolder_tests::scenario::with_prelude;
use smolder_tests::*;

fn assert_prints(script: &str, output: &str) {
    tidy(|| {
        let _checkpoints = Undo("smolder -n moby prune --all".into());
        assert_eq!(sh(&with_prelude(Runtime::Smolder, &format!("CLIENT=docker; {script}"))), output);
    });
}

#[test]
fn clones_are_dockers_own_containers() {
    let script = r#"later docker network rm named; quietly network create named; NET=named
        idle -v /data -p 127.0.0.1:8080:80; inside 'echo file > /f; echo memory > /dev/shm/f; echo volume > /data/f'
        later docker rm -f twin; smolder fork box twin > /dev/null
        docker exec twin sh -ec 'cat /f /dev/shm/f /data/f; [ $(hostname) = $(cat /etc/hostname) ]; ping -qc1 box > /dev/null'
        smolder ls | grep -cE ' (box|twin) '; docker cp -q twin:/f .; cat f"#;
    assert_prints(script, "file\nmemory\nvolume\n2\nfile");
}

#[test]
fn docker_sees_a_rollback() {
    let script = "idle; inside 'echo old > /f'; smolder checkpoint box old > /dev/null; inside 'echo new > /f; touch /g; rm /bin/vi'
        quietly pause box; quietly unpause box; smolder rollback box old > /dev/null; docker cp -q box:/f .; cat f
        quietly stop box; export_box; tar tf all.tar | grep -xE 'f|g|bin/vi'";
    assert_prints(script, "old\nbin/vi\nf");
}

#[test]
fn staged_changes_are_applied_after_the_container_has_stopped() {
    let script = r#"later docker rm box; mkdir repo
        run --name box --network none -v "$PWD/repo:/src" --annotation smolder.staged=/src $BUSYBOX sh -c 'echo work > /src/f'
        ls repo; smolder apply box > /dev/null; cat repo/f"#;
    assert_prints(script, "work");
}

#[test]
fn a_killed_shim_leaves_docker_its_mount_and_the_files() {
    let script = "idle; inside 'echo kept > /f; echo memory > /dev/shm/f'; smolder standby box
        kill -KILL $(pgrep -f '^[^ ]*containerd-shim-smolder-v2 -namespace moby'); docker wait box; docker cp -q box:/f .; cat f
        quietly start box; inside 'cat /dev/shm/f'";
    assert_prints(script, "137\nkept\nmemory");
}

#[test]
fn network_rules_cover_dockers_name_server_and_follow_a_fork() {
    let script = r#"later docker network rm named; quietly network create named; NET=named
        NAME=peer start 'exec httpd -f' --network-alias alias --stop-signal KILL; idle --annotation smolder.network.deny=all
        reach() { docker exec $1 sh -c 'for name in peer alias; do wget -qO- $name/etc/group 2>&1 | head -1; done'; }
        smolder network box --allow peer > /dev/null; reach box
        later docker rm -f twin; smolder fork box twin > /dev/null; reach twin"#;
    assert_prints(script, &["root:x:0:\nwget: bad address 'alias'"; 2].join("\n"));
}
