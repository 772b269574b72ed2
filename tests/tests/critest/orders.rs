//! Orders of events that critest leaves out: a pod's containers start and end while its VM is suspended or
//! dies.

use smolder_tests::cri::Registry;
use smolder_tests::host::{Undo, processes};
use smolder_tests::*;

/// A script that starts a pod, and defines the shell functions `start`, `ended` and `state`.
const PRELUDE: &str = r#"cd /tmp; crictl() { command crictl -t 5m "$@"; }
    echo '{"metadata": {"name": "a", "namespace": "b", "uid": "c"}, "linux": {"cgroup_parent": "/orders", "security_context": {"namespace_options": {"pid": 1}}}}' > pod.json
    pod=$(crictl runp --runtime smolder pod.json) count=0
    # Each container binds a file of its own, as under kubelet for the termination message.
    start() {
        count=$((count + 1)); touch /tmp/note$count
        echo '{"metadata": {"name": "c'$count'"}, "image": {"image": "localhost/busybox:lab"}, "command": ["sh", "-c", "'"$1"'"],
            "mounts": [{"host_path": "/tmp/note'$count'", "container_path": "/note"}],
            "linux": {"security_context": {"namespace_options": {"pid": 1}}}}' > container.json
        last=$(crictl create --no-pull $pod container.json pod.json); crictl start $last > /dev/null
    }
    ended() { until [[ $(crictl inspect -o go-template --template '{{.status.state}} {{.status.exitCode}}' $1) =~ EXITED\ (.*) ]]; do sleep .5; done; echo ${BASH_REMATCH[1]}; }
    state() { smolder ls -A | awk '/ b\/a / {print $4}'; }
"#;

/// Runs `script` after [`PRELUDE`], removes the pod, and returns the script's output.
fn in_a_pod(script: &str) -> String {
    let _node = Registry::start(false);
    let pods = Undo(
        "crictl -t 5m rmp -af; rmdir /sys/fs/cgroup/orders; rm -f /tmp/{pod.json,container.json,note*}"
            .into(),
    );
    let output = sh(&format!("{PRELUDE}{script}"));
    drop(pods);
    let is_gone = |name| processes(name).is_empty();
    eventually("the pod's processes are gone", || {
        ["firecracker", "containerd-shim", "smolder-task", "smolder-files"].map(is_gone) == [true; 4]
    });
    output
}

#[test]
fn a_crash_loop_leaks_nothing() {
    let script = r#"start 'exec sleep infinity'; steady=$last
        held() {
            ended $last > /dev/null; wc -l < /proc/$(pgrep smolder-files)/mounts; ls /proc/$(pgrep firecracker)/fd | wc -l
            crictl exec $steady awk '/^Shmem:/ {print int($2 / 2048)}' /proc/meminfo
        }
        crash='dd if=/dev/zero of=/f bs=1M count=4; echo x > /note; sleep 1000 & exit 3'
        start "$crash"; before=$(held)
        for _ in {1..13}; do start "$crash"; until [[ -s note$count ]]; do sleep .1; done; done
        diff <(echo "$before") <(held) >&2; ended $last"#;
    assert_eq!(in_a_pod(script), "3");
}

#[test]
fn a_sleeping_pod_loses_a_container_without_waking_and_wakes_for_a_new_one() {
    let script = "start 'echo kept > /f; exec sleep infinity'; steady=$last; start 'exec sleep infinity'
        smolder standby b/a; crictl stop -t 0 $last > /dev/null; ended $last; crictl stats $steady > /dev/null; state
        start 'exit 4'; ended $last; crictl exec $steady cat /f";
    assert_eq!(in_a_pod(script), "137\nstandby\n4\nkept");
}

#[test]
fn a_forwarded_connection_delivers_all_of_its_input_after_the_server_has_stopped_writing() {
    let script = "start 'nc -l -p 9000 < /dev/null | (sleep 5; wc -c > /note)'
        until crictl exec $last netstat -ltn | grep -q :9000; do sleep .5; done
        nsenter --net=$(echo /run/netns/cni-*) bash -c 'head -c 12000000 /dev/zero > /dev/tcp/127.0.0.1/9000'
        ended $last > /dev/null; cat note1";
    assert_eq!(in_a_pod(script), "12000000");
}

#[test]
fn a_host_path_gives_an_unprivileged_container_the_guests_device() {
    let script = r#"echo '{"metadata": {"name": "c"}, "image": {"image": "localhost/busybox:lab"},
            "command": ["sh", "-c", "exec 3<> /dev/fuse 4<> /dev/net/tun"],
            "mounts": [{"host_path": "/dev/fuse", "container_path": "/dev/fuse"},
                {"host_path": "/dev/net/tun", "container_path": "/dev/net/tun"}],
            "linux": {"security_context": {"run_as_user": {"value": 1000}, "namespace_options": {"pid": 1}}}}' > container.json
        last=$(crictl create --no-pull $pod container.json pod.json); crictl start $last > /dev/null; ended $last"#;
    assert_eq!(in_a_pod(script), "0");
}

#[test]
fn the_death_of_a_pods_vm_or_shim_ends_every_container() {
    for victim in ["$(pgrep firecracker)", "$(pgrep containerd-shim)"] {
        let script = format!(
            "start 'exec sleep infinity'; first=$last; start 'exec sleep infinity'; kill -KILL {victim}
            ended $first > /dev/null; ended $last > /dev/null; until [[ $(crictl pods -q --state notready) ]]; do sleep .5; done; echo ended"
        );
        assert_eq!(in_a_pod(&script), "ended");
    }
}

#[test]
fn a_pods_vm_is_in_its_cgroup_and_its_containers_limits_must_fit_together() {
    let script = r#"start 'exec sleep infinity'; first=$last; start 'exec sleep infinity'
        grep -c ^0::/orders/$pod /proc/$(pgrep firecracker)/cgroup
        resize() { { crictl update "${@:2}" $1 2>&1 > /dev/null && echo fits; } | grep -om1 'fits$\|cannot grow' | head -1 || true; }
        for limit in '--memory 1000000000' '--cpu-period 100000 --cpu-quota 50000'; do resize $first $limit; resize $last $limit; done
        resize $last --memory 1500000000; resize $last --cpu-period 100000 --cpu-quota 60000
        resize $first --memory 400000000; resize $last --memory 1500000000"#;
    assert_eq!(in_a_pod(script), "1\nfits\nfits\nfits\nfits\ncannot grow\ncannot grow\nfits\nfits");
}
