//! Pods that move between nodes, on a cluster with two real kubelets.

use std::time::Duration;

use serde_json::json;
use smolder_test_s3::Fault;
use smolder_tests::cluster::{Cluster, NODE_NAMES, Smolder};
use smolder_tests::eventually;
use smolder_tests::fleet::Fleet;

use crate::{COUNTER, seeded, two_hosts};

const MANIFEST: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/remote/counter.yaml");

fn start_cluster(fleet: &Fleet<2>) -> Cluster {
    for host in &fleet.hosts {
        host.configure(r#"timeout = "15s""#);
        host.sh(r#"sed -i '/^.timeouts.$/a snapshot = "30s"' /etc/smolder/config.toml"#);
    }
    let labs = fleet.hosts.each_ref().map(|host| host.0.clone());
    let cluster = Cluster::start(env!("CARGO_BIN_EXE_smolder-node"), &labs, Smolder::Installed);
    cluster.sh("kubectl label nodes --all smolder=enabled; kubectl apply -f $REPO/deploy/runtimeclass.yaml; await kubectl get serviceaccount default");
    cluster
}

/// Has the pod count, and checks that both its counters and all its files have reached `count` on the node with this index.
#[track_caller]
fn assert_counts_to(cluster: &Cluster, count: usize, node: usize) {
    cluster.sh("await kubectl get pod/counter-0; ready pod/counter-0");
    let seen = cluster.sh("field pod/counter-0 .spec.nodeName
        inside counter-0 app 'until [ -p /in ]; do sleep .2; done; echo > /in; cat /out
            for file in /disk/log /seeded/log /log; do echo $(cat $file); done; cat /seeded/seed; echo
            test -s /var/run/secrets/kubernetes.io/serviceaccount/token; grep -c $(hostname -i) /etc/hosts'
        kubectl logs counter-0 -c app");
    let numbers = Vec::from_iter((1..=count).map(|number| number.to_string())).join(" ");
    assert_eq!(
        seen,
        format!("{}\n{count}0\n{numbers}\n{numbers}\n{numbers}\nseed\n1\ncount {count}", NODE_NAMES[node])
    );
}

/// Drains the node with this index, so that its pod moves to the other node.
fn drain(cluster: &Cluster, node: usize) {
    cluster.sh(&format!(
        "kubectl uncordon {}; kubectl drain {} --delete-emptydir-data",
        NODE_NAMES[1 - node],
        NODE_NAMES[node]
    ));
}

fn await_event(cluster: &Cluster, pod: &str, pattern: &str) {
    cluster.sh(&format!("await shows '{pattern}' kubectl events --for pod/{pod}"));
}

#[test]
fn a_pod_follows_a_drain_and_no_fault_lets_two_pods_continue_it() {
    let (fleet, mut random) = (two_hosts(), seeded());
    let cluster = start_cluster(&fleet);
    cluster.sh(&format!("kubectl cordon {}; kubectl apply -f {MANIFEST}", NODE_NAMES[1]));
    assert_counts_to(&cluster, 1, 0);

    fleet.server.plan(None);
    let began = std::time::Instant::now();
    drain(&cluster, 0);
    println!("seen: the drain took {:?}", began.elapsed());
    assert_counts_to(&cluster, 2, 1);
    println!("seen: a drain made {:?}", fleet.server.traffic());
    assert_eq!(cluster.sh("inside counter-0 app 'cat /disk/events'"), "init\nstop");

    let overrides =
        format!(r#"{{"spec": {{"runtimeClassName": "smolder", "nodeName": "{}"}}}}"#, NODE_NAMES[0]);
    cluster.sh(&format!("kubectl run twin --image busybox:1.37 --annotations smolder.resume=counter-0 --overrides '{overrides}'"));
    await_event(&cluster, "twin", "counter-0.*still has it");
    cluster.sh("kubectl delete pod twin");

    // The store fails while a sleeping pod is pushed. The old node keeps the state, and no pod starts before it has been pushed.
    fleet.hosts[1].sh("smolder -n k8s.io standby default/counter-0");
    fleet.server.plan(Some((Fault::CutOff, random.usize(1..100))));
    drain(&cluster, 1);
    fleet.server.plan(None);
    await_event(&cluster, "counter-0", "still has it");
    fleet.hosts[1].sh("smolder tidy");
    assert_counts_to(&cluster, 3, 0);

    // Each side is killed during a transfer, and then the store throttles and alters its replies.
    let kill_during_transfer = |host: usize, pattern: &str, step: usize| {
        eventually("a transfer has begun", || {
            fleet.hosts[host].try_sh("pgrep -f '^smolder transfer'").status == 0
        });
        fleet.server.plan(Some((Fault::Delay(Duration::from_millis(200)), 1)));
        eventually("the transfer has got far enough", || fleet.server.traffic().requests >= step);
        fleet.hosts[host].sh(&format!("pkill -9 -f '^{pattern}'"));
    };
    let move_from = |node: usize| {
        fleet.server.plan(Some((Fault::Delay(Duration::from_millis(200)), 1)));
        let [from, to] = [NODE_NAMES[node], NODE_NAMES[1 - node]];
        cluster.sh(&format!(
            "kubectl cordon {from}; kubectl uncordon {to}; kubectl delete --wait=false pod/counter-0"
        ));
    };
    move_from(0);
    kill_during_transfer(0, "smolder transfer", random.usize(1..100));
    fleet.server.plan(None);
    kill_during_transfer(1, "smolder transfer", random.usize(1..100));
    fleet.server.plan(Some((Fault::Alter, 1)));
    await_event(&cluster, "counter-0", "is damaged");
    fleet.server.plan(Some((Fault::Throttle, 600)));
    assert_counts_to(&cluster, 4, 1);

    move_from(1);
    kill_during_transfer(1, "[^ ]*containerd-shim-smolder-v2 ", random.usize(1..100));
    fleet.server.plan(Some((Fault::Truncate, random.usize(1..100))));
    fleet.hosts[1].sh("is_pushed() { smolder tidy; [[ ! -e /var/lib/smolder/states/default+counter-0 ]]; }; await is_pushed");
    cluster.sh(&format!("await shows {} field pod/counter-0 .spec.nodeName", NODE_NAMES[0]));
    assert_counts_to(&cluster, 5, 0);

    let set_image = |image| cluster.sh(&format!("kubectl set image statefulset/counter app={image}"));
    set_image("other");
    await_event(&cluster, "counter-0", "ran another image.*stateful:1");
    set_image("stateful:1");
    cluster.sh("await shows stateful field pod/counter-0 .spec.containers[0].image");
    assert_counts_to(&cluster, 6, 0);

    // Kubelet restarts the pod after its shim is killed, and the pod has its emptyDir still.
    cluster.sh("inside counter-0 app 'rm /seeded/seed; echo part > /part/file; sync'");
    fleet.hosts[0].sh("pkill -9 -f '^[^ ]*containerd-shim-smolder-v2 '");
    cluster.sh(
        "await shows 1 field pod/counter-0 .status.containerStatuses[0].restartCount; ready pod/counter-0",
    );
    let files = "inside counter-0 app 'echo $(cat /disk/log /seeded/log /log /part/file; ls /seeded)'; kubectl logs counter-0 -c app | grep -c 'starts afresh'";
    let kept = format!("{}part log\n1", "1 2 3 4 5 6 ".repeat(3));
    assert_eq!(cluster.sh(files), kept);
    cluster.sh("kubectl delete pod/counter-0; await kubectl get pod/counter-0; ready pod/counter-0");

    // The VM, and then the shim, is killed while its pod is being deleted, so only the files go to the other node.
    for (node, victim) in [(0, "-x firecracker"), (1, "-f '^[^ ]*containerd-shim-smolder-v2 '")] {
        let [from, to] = [NODE_NAMES[node], NODE_NAMES[1 - node]];
        cluster.sh(&format!("kubectl cordon {from}; kubectl uncordon {to}"));
        fleet.hosts[node].sh("pkill -STOP -x firecracker");
        cluster.sh("uid=$(field pod/counter-0 .metadata.uid); kubectl delete --wait=false pod/counter-0
            await shows Killing kubectl get events --field-selector involvedObject.uid=$uid");
        fleet.hosts[node].sh(&format!("pkill -9 {victim}"));
        cluster.sh(&format!("await shows {to} field pod/counter-0 .spec.nodeName"));
        if victim.contains("shim") {
            let listed = fleet.hosts[node].sh("smolder state ls --json");
            assert!(
                listed.contains(r#""saved_unix_millis":null,"on_node":true,"in_bucket":false"#),
                "{listed}"
            );
        }
        fleet.hosts[node].sh("is_pushed() { smolder tidy; ! ls /var/lib/smolder/states/* | grep -qx 'files\\|state'; }; await is_pushed");
        cluster.sh("ready pod/counter-0");
        assert_eq!(cluster.sh(files), kept);
    }

    cluster.sh("kubectl delete --cascade=foreground statefulset/counter");
    assert_eq!(fleet.hosts[1].sh("smolder state ls | awk 'NR > 1 {print $1}'"), "default/counter-0");
    fleet.hosts[1].configure("[resume]\nexpire_after = \"1s\"");
    eventually("the state has expired", || {
        fleet.hosts[1].sh("smolder tidy; smolder state ls --json") == "[]"
    });
    assert_eq!(fleet.server.count("fleet/k8s.io/states/default"), 0);
}

#[test]
fn a_pod_that_kubelet_evicts_goes_on_with_its_volume() {
    let fleet = two_hosts();
    let cluster = start_cluster(&fleet);
    let run = |node: usize, size_limit: &str| {
        let overrides = json!({"spec": {
            "runtimeClassName": "smolder",
            "nodeName": NODE_NAMES[node],
            "volumes": [{"name": "disk", "emptyDir": {"sizeLimit": size_limit}}],
            "containers": [{
                "name": "app",
                "image": "stateful:1",
                "command": ["sh", "-c", COUNTER],
                "volumeMounts": [{"name": "disk", "mountPath": "/disk"}],
            }],
        }});
        cluster.sh(&format!(
            "kubectl run agent --image stateful:1 --annotations smolder.memory=256m --annotations smolder.resume=agent \
                --overrides '{overrides}'; ready pod/agent"
        ));
    };
    let count = "inside agent app 'until [ -p /out ]; do sleep .2; done; echo > /in; cat /out >> /seeded/log; echo $(cat /seeded/log)'";
    run(0, "1Mi");
    assert_eq!(cluster.sh(count), "1");
    cluster.sh("inside agent app 'head -c 2000000 /dev/zero > /disk/large'
        await shows Evicted field pod/agent .status.reason; kubectl delete pod agent");
    run(1, "1Gi");
    assert_eq!(cluster.sh(&format!("{count}; inside agent app 'wc -c < /disk/large'")), "1 2\n2000000");
    cluster.sh("kubectl delete pod agent");
    fleet.hosts[1].sh("smolder state rm default/agent");
}

#[test]
fn a_pod_starts_from_a_pushed_checkpoint_and_a_state_survives_a_change_of_bucket_and_a_lost_node() {
    let fleet = two_hosts();
    let cluster = start_cluster(&fleet);
    let run = |name: &str, node: usize, annotation: &str| {
        let overrides =
            format!(r#"{{"spec": {{"runtimeClassName": "smolder", "nodeName": "{}"}}}}"#, NODE_NAMES[node]);
        cluster.sh(&format!(
            "kubectl run {name} --image busybox:1.37 --annotations smolder.memory=256m --annotations {annotation} \
                --overrides '{overrides}' -- sh -c '{COUNTER}'; ready pod/{name}"
        ));
    };
    let count = |name: &str| {
        cluster
            .sh(&format!("inside {name} {name} 'until [ -p /out ]; do sleep .2; done; echo > /in; cat /out'"))
    };

    run("agent", 0, "smolder.resume=agent");
    assert_eq!(count("agent"), "1");
    fleet.hosts[0].sh("smolder -n k8s.io checkpoint default/agent warm; smolder -n k8s.io push default/warm");
    run("clone", 1, "smolder.from=warm");
    assert_eq!(count("clone"), "2");
    assert_eq!(fleet.hosts[1].sh("smolder -n k8s.io log --remote | awk 'NR > 1 {print $1}'"), "default/warm");

    assert_eq!(count("agent"), "2");
    for host in &fleet.hosts {
        host.sh("sed -i s,bucket/fleet,bucket/other, /etc/smolder/config.toml");
    }
    cluster.sh("kubectl delete pod agent");
    fleet.hosts[0].sh("smolder tidy");
    run("agent", 1, "smolder.resume=agent");
    assert_eq!(count("agent"), "3");

    // The second node cannot push, as if it were gone. The operator gives the name to the first node, and the second node's state loses.
    fleet.server.plan(Some((Fault::CutOff, 1)));
    cluster.sh("kubectl delete pod agent");
    fleet.server.plan(None);
    fleet.hosts[0].sh("smolder state release default/agent");
    assert!(fleet.hosts[1].sh("smolder state ls --json").contains(r#""on_node":false"#));
    run("agent", 0, "smolder.resume=agent");
    assert_eq!(count("agent"), "3");
    assert_eq!(count("agent"), "4");
    cluster.sh("kubectl delete pod agent");
    fleet.hosts[1].sh("smolder tidy");

    // A node that allows less memory than the state has refuses it, and the state is kept.
    fleet.hosts[1].sh(r#"sed -i '1i limits.memory = "192MiB"' /etc/smolder/config.toml"#);
    let overrides =
        format!(r#"{{"spec": {{"runtimeClassName": "smolder", "nodeName": "{}"}}}}"#, NODE_NAMES[1]);
    cluster.sh(&format!(
        "kubectl run small --image busybox:1.37 --annotations smolder.memory=192m --annotations smolder.resume=agent --overrides '{overrides}'"
    ));
    await_event(&cluster, "small", "does not fit this node");
    cluster.sh("kubectl delete pod small");
    fleet.hosts[1].sh("sed -i 1d /etc/smolder/config.toml");
    run("agent", 1, "smolder.resume=agent");
    assert_eq!(count("agent"), "5");

    // The shim of a pod in standby is killed. Kubelet's new sandbox for the same pod goes on, and so does a pod on the other node.
    fleet.hosts[1].sh(
        "smolder -n k8s.io standby default/agent; await test -e /var/lib/smolder/states/default+agent/state",
    );
    fleet.hosts[1].sh("pkill -9 -f '^[^ ]*containerd-shim-smolder-v2 '");
    cluster.sh("await shows 1 field pod/agent .status.containerStatuses[0].restartCount; ready pod/agent");
    assert_eq!(count("agent"), "6");
    // The save outlasts this grace period.
    cluster.sh("kubectl delete --grace-period=1 pod agent");
    run("agent", 0, "smolder.resume=agent");
    assert_eq!(count("agent"), "7");

    // The VM of a pod that is awake is killed. The pod starts afresh with its files, and the operator then has the other node go back to the last state.
    cluster.sh("inside agent agent 'echo kept > /own; sync'");
    fleet.hosts[0].sh("pkill -9 -x firecracker");
    cluster.sh("await shows 1 field pod/agent .status.containerStatuses[0].restartCount; ready pod/agent");
    assert_eq!(count("agent"), "1");
    assert_eq!(cluster.sh("inside agent agent 'cat /own'"), "kept");
    cluster
        .sh("kubectl logs agent | grep -q 'smolder state recover default/agent'; kubectl delete pod agent");
    fleet.hosts[0].sh("smolder tidy; smolder state recover default/agent");
    run("agent", 1, "smolder.resume=agent");
    assert_eq!(count("agent"), "7");
    for host in &fleet.hosts {
        host.sh("smolder -n k8s.io prune --all");
    }
}
