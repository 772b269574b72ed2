//! A pod's volumes, drives, staged directories and upper.

use smolder_tests::cri::Registry;
use smolder_tests::host::Undo;
use smolder_tests::*;

/// Defines `pod NAMESPACE NAME ANNOTATIONS`, which sets `pod`, and `start [MOUNTS]`, which sets `last`. Both take the
/// insides of JSON. `inside CONTAINER SCRIPT` runs a script.
const PRELUDE: &str = r#"mkdir /var/tmp/pods; cd /var/tmp/pods
    crictl() { command crictl -t 5m "$@"; }
    smolder() { command smolder -n k8s.io "$@"; }
    pod() {
        echo '{"metadata": {"name": "'$2'", "namespace": "'$1'", "uid": "'$1$2'"}, "annotations": {'"$3"'},
            "linux": {"cgroup_parent": "/storage", "security_context": {"namespace_options": {"pid": 1}}}}' > pod.json
        pod=$(crictl runp --runtime smolder pod.json)
    }
    start() {
        echo '{"metadata": {"name": "c'$SRANDOM'"}, "image": {"image": "localhost/busybox:lab"}, "command": ["sleep", "infinity"],
            "mounts": ['"${1:-}"'], "linux": {"security_context": {"namespace_options": {"pid": 1}}}}' > container.json
        last=$(crictl create --no-pull $pod container.json pod.json) && crictl start $last > /dev/null
    }
    inside() { crictl exec $1 sh -ec "$2"; }
    stop() { crictl stop -t 0 $1 > /dev/null; }
    remove() { crictl rmp -f $pod > /dev/null; }
    refusal() { { "${@:2}" 2>&1 || true; } | grep -om1 "$1" | sed -n 1p; }
"#;

/// Runs `script` after [`PRELUDE`], removes all that it has made, and returns its output.
fn on_a_node(script: &str) -> String {
    let _node = Registry::start(false);
    let _pods = Undo(
        "crictl -t 5m rmp -af; rmdir /sys/fs/cgroup/storage; rm -r /var/tmp/pods
        for kind in volume drive checkpoint; do rm -rf /var/lib/smolder/${kind}s/k8s.io; done"
            .into(),
    );
    sh(&format!("{PRELUDE}{script}"))
}

#[test]
fn a_pods_containers_share_the_volumes_and_drives_of_its_own_namespace() {
    let script = r#"smolder volume create team/data --size 16m; smolder drive create team/files; smolder drive create team/later
        storage='"smolder.volume.data": "/data", "smolder.drive.files": "/files"'
        refusal 'there is no drive other/files' pod other a "$storage"
        pod team a "$storage"; start; first=$last; start
        refusal 'its own Kubernetes namespace' smolder drive attach team/a other/files /other
        inside $first 'echo volume > /data/f; echo drive > /files/f'; inside $last 'cat /data/f /files/f'
        smolder drive attach team/a later /later; inside $first 'echo later > /later/f'; inside $last 'cat /later/f'
        smolder drive detach team/a later; inside $last 'ls /later'
        stop $first; smolder checkpoint team/a one; inside $last 'echo changed > /data/f'
        smolder rollback team/a one 2> /dev/null; smolder standby team/a; inside $last 'cat /data/f /files/f; echo last > /data/f'
        remove; pod team b "$storage"', "smolder.from": "one"'; start; inside $last 'cat /data/f; echo clone > /data/f'
        remove; pod team c "$storage"; start; inside $last 'cat /data/f'; smolder volume ls | awk 'NR > 1 {print $1}'"#;
    let expected = "there is no drive other/files\nits own Kubernetes namespace\nvolume\ndrive\nlater\nteam/one\n\
        volume\ndrive\nvolume\nlast\nteam/data";
    assert_eq!(on_a_node(script), expected);
}

#[test]
fn a_staged_volume_is_shared_by_the_pods_containers_and_outlasts_them() {
    let script = r#"mkdir repo; echo host > repo/f; at() { echo '{"host_path": "/var/tmp/pods/repo", "container_path": "'$1'"}'; }
        pod team a '"smolder.staged": "/src"'
        refusal 'has no volume on' start "$(at /scr)"
        start; sidecar=$last; start "$(at /src)"; inside $last 'echo staged > /src/f'; stop $last
        start "$(at /src)"; inside $last 'cat /src/f'; cat repo/f
        smolder diff team/a /src | awk '{print $1, $4}'; smolder apply team/a; cat repo/f
        echo again > repo/f; until [[ $(inside $last 'cat /src/f') == again ]]; do sleep .2; done
        stop $sidecar; inside $last 'echo kept > /src/g'; smolder checkpoint team/a one; inside $last 'rm /src/g'
        smolder rollback team/a one 2> /dev/null; stop $last; echo new > repo/h; start "$(at /src)"; inside $last 'cat /src/*'"#;
    let expected =
        "has no volume on\nstaged\nhost\nchanged /src/f\nchanged /src/f\nstaged\nteam/one\nagain\nkept\nnew";
    assert_eq!(on_a_node(script), expected);
}

#[test]
fn each_container_of_a_pod_has_its_own_upper_on_disk_which_ends_with_it() {
    let script = r#"pod team a '"smolder.upper": "disk", "smolder.upper.size": "64m"'; start; first=$last; start
        inside $first 'head -c 40000000 /dev/zero > /f; sync; stat -f -c %S /'; inside $last 'test ! -e /f; echo mine > /f'
        inside $last 'dd if=/dev/zero of=/g bs=1M count=40 2>&1 || true; rm /g' | grep -o 'No space left'
        stop $first; until inside $last 'head -c 40000000 /dev/zero > /g' 2> /dev/null; do sleep .5; done
        smolder checkpoint team/a one; inside $last 'rm /f'; smolder rollback team/a one 2> /dev/null; inside $last 'cat /f'"#;
    assert_eq!(on_a_node(script), "4096\nNo space left\nteam/one\nmine");
}

#[test]
fn a_pods_spilled_files_survive_standby_and_a_rollback() {
    let script = r#"pod team a '"smolder.upper.memory": "4m"'; start
        inside $last 'head -c 3000000 /dev/urandom > /seed; for n in 1 2 3 4; do cp /seed /$n; done'
        # Asking for statistics this often must not put the spilling off.
        until (($(smolder inspect --json team/a | grep -oP '"spill_bytes": *\K\d+') > 8000000)); do sleep .5; done
        smolder checkpoint team/a one; inside $last 'rm /1 /2'; smolder rollback team/a one 2> /dev/null; smolder standby team/a
        inside $last 'for n in 1 2 3 4; do cmp /seed /$n; done; echo same'"#;
    assert_eq!(on_a_node(script), "team/one\nsame");
}
