//! The steps that show that kubelet's care for the node goes on while Smolder pods run.

use std::panic::{AssertUnwindSafe, catch_unwind};

use smolder_tests::cluster::Cluster;

use crate::on_node;
use crate::pods::assert_summary_has_container;

/// A CNI plugin that redirects the pod's traffic, as those of Istio and Linkerd do.
const MESH_PLUGIN: &str = r#"#!/bin/sh
[ $CNI_COMMAND = ADD ] || exit 0
nsenter --net=$CNI_NETNS iptables -t nat -A OUTPUT -p tcp -j REDIRECT --to-ports 15001
exec python3 -c 'import json, sys; json.dump(json.load(sys.stdin)["prevResult"], sys.stdout)'"#;
const NETWORK: &str = "/etc/cni/net.d/0-pods.conflist";

/// Runs three pods of `image` that write too much, beside the Smolder pod `frugal`, which stays within its limit.
fn assert_hoarders_are_evicted(cluster: &Cluster, image: &str) {
    cluster.sh(&format!(
        "sed 's|IMAGE|{image}|' $REPO/tests/tests/kubernetes/manifests/hoarders.yaml | kubectl apply -f -"
    ));
    for (pod, reason) in [
        ("runc-volume", "EmptyDir volume"),
        ("smolder-volume", "EmptyDir volume"),
        ("smolder-root", "ephemeral"),
    ] {
        cluster.sh(&format!(
            "await shows 'Evicted.*{reason}' field pod/{pod} '.status.reason}} {{.status.message'"
        ));
    }
    cluster.sh("kubectl delete pods -l hoarder; kubectl exec frugal -- true");
}

pub fn pods_that_write_too_much_are_evicted(cluster: &Cluster) {
    cluster.sh("apply frugal; ready pod/frugal");
    assert_hoarders_are_evicted(cluster, "busybox:1.37");
}

pub fn a_lower_memory_limit_never_leaves_a_guest_too_little_of_the_node(cluster: &Cluster) {
    let patch = r#"{"spec": {"containers": [{"name": "c", "resources": {"limits": {"memory": "128Mi"}}}]}}"#;
    cluster.sh(&format!(
        "apply resized; ready pod/in-place pod/restarted
        for pod in in-place restarted; do kubectl patch pod $pod --subresource resize --patch '{patch}'; done
        await shows 'cannot shrink' field pod/in-place .status.conditions
        await shows 134217728 inside restarted c 'cat /sys/fs/cgroup/memory.max'"
    ));
    on_node("systemctl daemon-reload");
    for pod in ["in-place", "restarted"] {
        let uid = cluster.sh(&format!("field pod/{pod} .metadata.uid")).replace('-', "_");
        let limit = on_node(&format!("cat /sys/fs/cgroup/kubepods.slice/*/*{uid}.slice/memory.max"));
        let guest = crate::pods::inspect(pod)["guest_memory_bytes"].as_u64().unwrap();
        assert!(limit.parse::<u64>().unwrap() > guest, "{pod}: {limit} for a guest of {guest}");
    }
    cluster.sh("kubectl delete --wait=false pod in-place restarted");
}

pub fn a_pods_guest_grows_and_shrinks_with_its_limit(cluster: &Cluster) {
    let guest_mib = || crate::pods::inspect("elastic")["guest_memory_bytes"].as_u64().unwrap() >> 20;
    let resize = |mib: u64| {
        let patch = format!(
            r#"{{"spec": {{"containers": [{{"name": "c", "resources": {{"limits": {{"memory": "{mib}Mi"}}}}}}]}}}}"#
        );
        cluster.sh(&format!(
            "kubectl patch pod elastic --subresource resize --patch '{patch}'
            await shows {mib}Mi field pod/elastic '.status.containerStatuses[0].resources.limits.memory'"
        ));
    };
    cluster.sh("apply elastic; ready pod/elastic; inside elastic c 'echo kept > /file'");
    let first_mib = guest_mib();
    resize(512);
    assert_eq!(guest_mib(), first_mib + 256);
    cluster.sh("inside elastic c 'dd if=/dev/zero of=/dev/null bs=400M count=1'");
    resize(256);
    assert_eq!(guest_mib(), first_mib);
    assert_eq!(
        cluster.sh("inside elastic c 'cat /file /sys/fs/cgroup/memory.max'"),
        format!("kept\n{}", 256 << 20)
    );
    cluster.sh("kubectl delete --wait=false pod elastic");
}

pub fn a_pod_that_would_bypass_its_mesh_is_refused(cluster: &Cluster) {
    on_node(&format!(
        r#"install /dev/stdin /opt/cni/bin/mesh <<< {}; cp {NETWORK} /tmp/network
        sed -i 's/{{"type": "portmap"/{{"type": "mesh"}}, &/' {NETWORK}"#,
        smolder_tests::shell::quote(MESH_PLUGIN)
    ));
    let outcome = cluster.try_sh(
        "apply meshed; await shows 'firewall rules that a CNI plugin' kubectl describe pod meshed; kubectl delete pod meshed",
    );
    on_node(&format!("cp /tmp/network {NETWORK}; rm /tmp/network /opt/cni/bin/mesh"));
    outcome.ok();
}

/// An ambient mesh adds its rules to a pod that already runs.
pub fn a_pod_that_joins_a_mesh_later_is_ended(cluster: &Cluster) {
    for iptables in ["iptables-nft", "iptables-legacy"] {
        cluster.sh("apply meshed; ready pod/meshed");
        let sandbox = on_node("crictl pods -q --name meshed --state ready");
        let pid = on_node(&format!("ctr -n k8s.io task ls | awk '$1 == \"{sandbox}\" {{print $2}}'"));
        on_node(&format!("nsenter -t {pid} -n {iptables} -S; sleep 12; test -e /proc/{pid}"));
        on_node(&format!(
            "nsenter -t {pid} -n {iptables} -t nat -A OUTPUT -p tcp -j REDIRECT --to-ports 15001"
        ));
        smolder_tests::eventually("the pod has been ended", || {
            on_node(&format!("journalctl -u containerd | grep {sandbox} | grep -c 'firewall rules' || true; test ! -e /proc/{pid} || echo 0"))
                .lines()
                .all(|count| count != "0")
        });
        cluster.sh("kubectl delete pod meshed");
    }
}

/// The setting stays on for the steps that follow.
pub fn pods_start_on_a_node_that_discards_unpacked_layers(cluster: &Cluster) {
    cluster.sh("apply frugal; ready pod/frugal");
    let doctor = on_node(
        r#"printf '%s # stand-ins\n' "[plugins.'io.containerd.cri.v1.images']" 'discard_unpacked_layers = true' \
            >> /etc/containerd/config.toml
        smolder doctor || true"#,
    );
    assert!(doctor.contains("discard_unpacked_layers was turned on"), "{doctor}");
    on_node("smolder install --kernel-root / --firecracker /opt/lab/firecracker; smolder doctor");
    assert_hoarders_are_evicted(cluster, "discarded:1");
    let layers = "ctr -n k8s.io images check name==docker.io/library/discarded:1";
    assert!(on_node(layers).contains("incomplete"));
}

pub fn runc_pods_start_while_the_snapshotter_is_down(cluster: &Cluster) {
    on_node("systemctl stop smolder-snapshotter smolder-diff.service");
    let outcome = cluster
        .try_sh("kubectl run unharmed --image discarded:2 --command sleep infinity; ready pod/unharmed");
    let summary = catch_unwind(AssertUnwindSafe(|| assert_summary_has_container(cluster, "unharmed")));
    on_node("systemctl start smolder-snapshotter");
    outcome.ok();
    summary.unwrap();
    cluster.sh("kubectl delete pod unharmed --now");
}

/// Kubelet learns of a shutdown by a signal of logind's, which this step sends itself so that the node stays up.
pub fn a_graceful_node_shutdown_lets_a_sleeping_pod_finish(cluster: &Cluster) {
    let announce = |is_shutting_down: bool| {
        on_node(&format!(
            "busctl emit /org/freedesktop/login1 org.freedesktop.login1.Manager PrepareForShutdown b {is_shutting_down}"
        ))
    };
    cluster.sh("apply graceful; ready pod/graceful");
    assert_eq!(cluster.sh("field pod/bystander .status.containerStatuses[0].restartCount"), "0");
    on_node("smolder standby default/graceful; systemd-inhibit --list | grep kubelet");
    announce(true);
    cluster.sh("await shows 'node shutdown' field pod/graceful .status.message");
    assert_eq!(on_node("cat /var/tmp/graceful/state; rm -r /var/tmp/graceful"), "saved");
    cluster.sh("await shows 'Failed|Succeeded' field pod/bystander .status.phase");
    announce(false);
    cluster.sh(
        "ready node/localhost; kubectl delete pods --all; kubectl -n smolder-system delete pods --all
        apply bystander; ready pod/bystander; kubectl -n smolder-system rollout status daemonset/smolder-install",
    );
}
