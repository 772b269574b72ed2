//! What a user of kubectl sees, on one cluster from Smolder's installation to its removal.
//! `hack/test kubernetes [STEP...]` runs the first and the last step, and all or some of the others.

mod node;
mod pods;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::time::Instant;

use smolder_tests::cluster::{Cluster, Smolder};
use smolder_tests::lab::Lab;

use self::node::*;
use self::pods::*;

macro_rules! steps {
    ($($step:ident)*) => { [$((stringify!($step), $step as fn(&Cluster))),*] };
}

/// Runs `script` in the lab, and returns its output.
#[track_caller]
fn on_node(script: &str) -> String {
    Lab::chosen().sh(script)
}

fn smolder_installs_beside_a_running_pod(cluster: &Cluster) {
    cluster.sh("await kubectl get serviceaccount default; apply bystander; ready pod/bystander");
    assert_eq!(on_node("type smolder || echo absent"), "absent");
    cluster.sh("kubectl label node localhost smolder=enabled; deploy");
    assert_eq!(on_node("systemctl is-active smolder-snapshotter"), "active");
}

fn smolder_is_removed_once_its_pods_have_gone_and_leaves_nothing(cluster: &Cluster) {
    cluster.sh("kubectl apply -f $REPO/deploy/examples/web.yaml; kubectl rollout status deployment/web");
    cluster.sh("kubectl label --overwrite node localhost smolder=removed
        await shows 'still use' kubectl -n smolder-system logs daemonset/smolder-uninstall
        kubectl exec deployment/web -- true");
    cluster.sh("kubectl delete --cascade=foreground deployments,jobs --all; kubectl delete pods --field-selector metadata.name!=bystander");
    cluster.sh("kubectl -n smolder-system rollout status daemonset/smolder-uninstall");
    let left = "pgrep -l 'firecracker|smolder' || true; pgrep -f '[c]ontainerd-shim-smolder' || true
        ls /usr/local/bin | grep smolder || true; ls /sys/fs/fuse/connections
        find /run/smolder /var/lib/smolder/snapshots/*/sandboxes /sys/fs/cgroup/smolder/{templates,shims}/*/ 2>/dev/null || true
        grep erofs /proc/mounts || true; find /sys/fs/cgroup/kubepods.slice -name '*.scope' | wc -l; ls /run/netns | wc -l";
    // The two namespaces and the four scopes that remain belong to the bystander pod and the uninstaller's
    // pod.
    smolder_tests::eventually("only two network namespaces are left", || {
        on_node("ls /run/netns | wc -l") == "2"
    });
    assert_eq!(on_node(left), "4\n2");
    let bystander =
        "field pod/bystander .status.containerStatuses[0].restartCount; kubectl exec bystander -- echo alive";
    assert_eq!(cluster.sh(bystander), "0\nalive");
}

fn main() -> ExitCode {
    let steps = steps! {
        smolder_installs_beside_a_running_pod
        the_examples_run_in_the_pods_cgroup
        two_containers_share_their_volumes_and_kubectl_reaches_them
        a_job_tells_how_its_containers_ended
        disk_slots_are_reused_and_one_container_too_many_is_refused
        what_is_outside_the_vm_is_refused_with_a_reason
        a_pod_rolls_back_and_others_of_its_namespace_start_from_it
        a_pod_sleeps_under_probes_and_through_restarts_and_an_upgrade
        a_probe_that_is_under_way_at_a_standby_does_not_wake_the_pod
        a_sidecar_runs_on_and_a_restarted_container_must_pass_its_own_probe
        a_pod_that_cannot_reach_its_node_still_answers_the_nodes_probes
        pods_that_write_too_much_are_evicted
        a_lower_memory_limit_never_leaves_a_guest_too_little_of_the_node
        a_pods_guest_grows_and_shrinks_with_its_limit
        a_pod_that_would_bypass_its_mesh_is_refused
        a_pod_that_joins_a_mesh_later_is_ended
        pods_start_on_a_node_that_discards_unpacked_layers
        runc_pods_start_while_the_snapshotter_is_down
        a_graceful_node_shutdown_lets_a_sleeping_pod_finish
        smolder_is_removed_once_its_pods_have_gone_and_leaves_nothing
    };
    let cluster = Cluster::start(env!("CARGO_BIN_EXE_smolder-node"), &[Lab::chosen()], Smolder::Absent);
    let wanted = Vec::from_iter(std::env::args().skip(1));
    let mut status = ExitCode::SUCCESS;
    for (name, step) in steps {
        if !(wanted.is_empty()
            || name.starts_with("smolder_")
            || wanted.iter().any(|part| name.contains(part)))
        {
            continue;
        }
        let start = Instant::now();
        if catch_unwind(AssertUnwindSafe(|| step(&cluster))).is_ok() {
            println!("test {name} ... ok ({} s)", start.elapsed().as_secs());
        } else {
            println!(
                "{}",
                cluster
                    .try_sh(
                        "kubectl get pods -A; kubectl events -A --types Warning | grep -v ClusterDNS | tail"
                    )
                    .stdout
            );
            println!("test {name} ... FAILED");
            status = ExitCode::FAILURE;
        }
    }
    status
}
