//! The steps that run pods. Their manifests are in `manifests/`.

use std::time::Duration;

use serde_json::Value;
use smolder_tests::eventually;

use smolder_tests::cluster::{Cluster, free_ports};

use crate::on_node;

pub fn inspect(pod: &str) -> Value {
    serde_json::from_str(&on_node(&format!("smolder inspect --json default/{pod}"))).unwrap()
}

pub fn the_examples_run_in_the_pods_cgroup(cluster: &Cluster) {
    cluster.sh("kubectl apply -f $REPO/deploy/examples; kubectl rollout status deployment/web");
    let job = cluster
        .sh("kubectl wait --for condition=Complete --timeout 4m job/untrusted; kubectl logs job/untrusted");
    assert!(job.contains("pci=off"), "{job}");

    let web = inspect(&cluster.sh("kubectl get pods -l app=web -o jsonpath={.items[0].metadata.name}"));
    assert_eq!((&web["cpus"], &web["guest_memory_bytes"]), (&1.into(), &(240 << 20).into()));
    let cgroup = on_node(&format!(
        "smolder -n k8s.io wake {}; cd /sys/fs/cgroup$(cut -d: -f3 /proc/$(pgrep firecracker | head -1)/cgroup); pwd; cat ../memory.max",
        web["id"]
    ));
    assert!(cgroup.contains("/kubepods-burstable-pod") && cgroup.ends_with(".scope\n268435456"), "{cgroup}");
    let stats = "from_kubelet /metrics/resource";
    cluster.sh(&format!(
        r#"await shows 'container_memory_working_set_bytes\{{container="web"[^}}]*\}} [1-9]' {stats}"#
    ));
    assert_summary_has_container(cluster, "web");
    cluster.sh("kubectl delete --wait=false -f $REPO/deploy/examples");
}

/// Kubelet's eviction manager reads the same summary, so an error here stops eviction on the whole node.
pub fn assert_summary_has_container(cluster: &Cluster, name: &str) {
    eventually(&format!("kubelet's /stats/summary answers, and has the container {name}"), || {
        let outcome = cluster.try_sh("sleep 1; from_kubelet /stats/summary");
        let summary: Value = serde_json::from_str(&outcome.stdout).unwrap_or_default();
        let pods = summary["pods"].as_array().into_iter().flatten();
        let mut containers = pods.filter_map(|pod| pod["containers"].as_array()).flatten();
        containers.any(|container| container["name"] == name)
    });
}

pub fn two_containers_share_their_volumes_and_kubectl_reaches_them(cluster: &Cluster) {
    on_node("rm -rf /var/tmp/duo; mkdir -m 777 /var/tmp/duo");
    cluster.sh("apply duo; ready pod/duo");
    let server = "id; hostname; cat /config/greeting /greeting /secret/word /pod/note; echo; stat -Lc '%g %a' /secret/word /disk
        echo shared > /dev/shm/f; echo kept > /claim/f; echo private > /tmp/f; (echo through > /disk/fifo &) > /dev/null 2>&1
        readlink /proc/self/ns/ipc > /disk/ipc; grep -c ^ey /projected/token";
    assert_eq!(
        cluster.sh(&format!("inside duo server {}", smolder_tests::shell::quote(server))),
        "uid=1000 gid=1000 groups=1000,2000\nduo\nhellohellofirstone\n2000 440\n2000 2777\n1"
    );
    let helper = r#"cat /which; echo; cat /dev/shm/f /host/f /disk/fifo /memory/site/index.html; wget -qO- 127.0.0.1:8080
        [ $(readlink /proc/self/ns/ipc) = $(cat /disk/ipc) ]; stat -fc "%T %b" /memory; ls /tmp; pidof httpd || echo apart
        for path in /tmp /disk /host; do touch $path/x 2>&1 | grep -c Read-only; done"#;
    assert_eq!(
        cluster.sh(&format!("inside duo helper '{helper}'")),
        "other\nshared\nkept\nthrough\na page\na page\ntmpfs 2048\napart\n1\n1\n1"
    );
    assert_eq!(on_node("find /var/lib/kubelet/pods -name index.html"), "");

    cluster.sh(
        r#"kubectl patch configmap duo -p '{"data": {"greeting": "bye"}}'; kubectl patch secret duo -p '{"stringData": {"word": "second"}}'
        kubectl annotate --overwrite pod/duo note=two
        await shows byesecondtwosecond inside duo server 'cat /config/greeting /secret/word /pod/note /projected/word'"#,
    );
    let [port] = free_ports();
    let forwarded = cluster.sh(&format!(
        "kubectl port-forward pod/duo {port}:8080 > /dev/null & trap 'kill %1' EXIT
        head -c 300000 /dev/urandom > large; kubectl cp large duo:/site/large -c server; kubectl cp duo:/site/large back -c server > /dev/null
        await curl -f 127.0.0.1:{port}; curl -sf 127.0.0.1:{port}/large | cmp - large; cmp back large; curl -sf 127.0.0.1:{port}"
    ));
    assert_eq!(forwarded, "a page");
    let debugged = cluster.sh(
        "kubectl debug duo -q -c late --image busybox:1.37 --target server --profile restricted -- pidof httpd
        await shows . field pod/duo .status.ephemeralContainerStatuses[0].state.terminated; kubectl logs duo -c late",
    );
    assert!(debugged.parse::<u32>().is_ok(), "{debugged}");

    let restarted = cluster.sh(
        "printf 'typed\ncrash\n' | kubectl attach -qi duo -c helper > /dev/null || true
        await shows 1 field pod/duo .status.containerStatuses[0].restartCount; ready pod/duo
        field pod/duo '.status.containerStatuses[0].lastState.terminated.exitCode'; field pod/duo .status.containerStatuses[1].restartCount
        kubectl logs duo -c helper --previous; kubectl logs duo -c server; inside duo helper 'cat /dev/shm/f'",
    );
    assert_eq!(restarted, "3\n0\ngot typed\ngot crash\nserving\nshared");
    cluster.sh("kubectl delete pod duo");
    assert_eq!(on_node("cat /var/tmp/duo/end; rm -r /var/tmp/duo"), "preStop\nterm");
}

pub fn a_job_tells_how_its_containers_ended(cluster: &Cluster) {
    let ended = cluster.sh(
        r#"apply ends; kubectl wait --for condition=Failed --timeout 4m job/ends > /dev/null
        field $(kubectl get pods -l job-name=ends -o name) 'range .status.containerStatuses[*].state.terminated}{.exitCode} {.reason} {.message};{end'"#,
    );
    assert_eq!(ended, "42 Error /bin/busybox sleep infinity ;137 OOMKilled ;");
}

pub fn disk_slots_are_reused_and_one_container_too_many_is_refused(cluster: &Cluster) {
    let running = cluster.sh(
        "apply crowd; await shows 'a pod can run 12 containers at once' kubectl describe pod crowd
        await shows StartError field pod/crowd .status.containerStatuses[*].state.terminated.reason
        field pod/crowd .status.containerStatuses[*].state.running.startedAt | wc -w; kubectl logs crowd -c first; echo
        inside crowd c12 'echo alive'; kubectl delete pod crowd > /dev/null",
    );
    assert_eq!(running, "12\nother\nalive");
}

pub fn what_is_outside_the_vm_is_refused_with_a_reason(cluster: &Cluster) {
    cluster.sh("apply refused");
    for (pod, reason) in [
        ("hostnetwork", "Smolder does not support hostNetwork"),
        ("hostpid", "Smolder does not support hostPID"),
        ("hostipc", "Smolder does not support hostIPC"),
        ("greedy", "smolder.cpus is 17, and must be from 1 to 16"),
        ("device", "Smolder does not support host devices"),
    ] {
        cluster.sh(&format!(
            "await shows '{reason}' kubectl describe pod {pod}; kubectl delete --wait=false pod {pod}"
        ));
    }
}

pub fn a_pod_rolls_back_and_others_of_its_namespace_start_from_it(cluster: &Cluster) {
    let apply = |name: &str, annotation: &str, namespace: &str| {
        let manifest = "$REPO/tests/tests/kubernetes/manifests/agent.yaml";
        cluster.sh(&format!(
            "sed 's/NAME/{name}/; s|ANNOTATION|{annotation}|' {manifest} | kubectl -n {namespace} apply -f -"
        ));
    };
    let page =
        |pod: &str| on_node(&format!("curl -sf {}", cluster.sh(&format!("field pod/{pod} .status.podIP"))));
    apply("source", "", "default");
    cluster.sh("ready pod/source; await inside source web 'pidof httpd'");
    let secret = page("source");
    on_node("smolder gate default/source /etc/group deny");
    assert_eq!(on_node("smolder checkpoint default/source warm"), "default/warm");
    apply("clone", "smolder.from: warm", "default");
    apply("stranger", "smolder.from: default/warm", "kube-public");

    cluster.sh("inside source web 'echo changed | tee /dev/shm/index.html > /work/note'");
    on_node("smolder rollback default/source warm");
    assert_eq!(
        (page("source"), cluster.sh("inside source web 'cat /work/note'")),
        (secret.clone(), "changed".into())
    );
    assert_eq!(
        cluster.sh("ready pod/clone; inside clone web 'hostname; ls /work; touch /work/own'"),
        "clone"
    );
    assert_eq!(page("clone"), secret);
    assert!(on_node("smolder diff default/source").is_empty());
    on_node(
        "smolder gate default/clone /work ro; smolder gate default/clone /etc/passwd deny; smolder resize default/clone --upper 64m",
    );
    let script = "echo new > /new; for f in /work/own /etc/passwd /etc/group; do rm -f $f 2>/dev/null || echo kept; done";
    assert_eq!(cluster.sh(&format!("inside clone web '{script}'")), "kept\nkept\nkept");
    assert_eq!(on_node("smolder undo default/clone / --to warm"), "removed  /new");
    assert_eq!(on_node("smolder bake default/source clean"), "removed /dev/shm/index.html\ndefault/clean");
    assert_eq!(page("source"), secret);
    cluster.sh("await shows 'not of this sandbox.s Kubernetes namespace' kubectl -n kube-public describe pod stranger");
    cluster.sh("kubectl -n kube-public delete pod stranger; kubectl delete pod source clone");
    on_node("smolder forget default/warm default/clean");
}

pub fn a_pod_sleeps_under_probes_and_through_restarts_and_an_upgrade(cluster: &Cluster) {
    cluster.sh("apply sleeper; ready pod/sleeper");
    let curl = format!("curl -sf {}", cluster.sh("field pod/sleeper .status.podIP"));
    let secret = on_node(&curl);
    // This closure returns how often the pod has woken.
    let await_standby = || {
        let mut seen = Value::Null;
        eventually("the pod is in standby", || {
            std::thread::sleep(Duration::from_secs(2));
            seen = inspect("sleeper");
            seen["state"] == "standby"
        });
        seen["wakes"].take()
    };
    let assert_healthy = || {
        let health = "field pod/sleeper .status.containerStatuses[0].ready; field pod/sleeper .status.containerStatuses[0].restartCount";
        assert_eq!(cluster.sh(health), "true\n0");
    };
    let answered = || {
        let metrics = cluster
            .sh(r#"from_kubelet /metrics/probes | grep '^prober_probe_total.*pod="sleeper".*successful'"#);
        metrics.lines().map(|line| line.rsplit(' ').next().unwrap().parse::<u32>().unwrap()).min().unwrap()
    };

    let wakes = await_standby();
    let before = answered();
    eventually("each probe has been answered five times more", || {
        std::thread::sleep(Duration::from_secs(3));
        answered() >= before + 5
    });
    assert_eq!(await_standby(), wakes);
    assert_healthy();
    assert_eq!(
        (on_node(&curl), inspect("sleeper")["last_wake"]["cause"].take()),
        (secret.clone(), "packet".into())
    );

    // Kubelet fetches a new service account token when it restarts, as it does when a token is about to
    // expire.
    let token = || cluster.sh("inside sleeper web 'cat /var/run/secrets/kubernetes.io/serviceaccount/token'");
    let first_token = token();
    let wakes = await_standby();
    on_node("systemctl restart containerd kubelet");
    cluster.sh("deploy 'images: [{name: localhost/smolder-installer, newTag: next}]'");
    on_node("! cmp -s {/opt/lab/package,/usr/local/bin}/containerd-shim-smolder-v2");
    cluster.sh("ready pod/sleeper");
    assert_eq!(await_standby(), wakes);
    assert_eq!(cluster.sh("inside sleeper web 'cat /dev/shm/index.html'"), secret);
    assert_ne!(token(), first_token);
    assert_healthy();

    await_standby();
    cluster.sh("kubectl delete pod sleeper");
    assert_eq!(on_node("grep -c url:/stop /var/tmp/sleeper/requests; rm -r /var/tmp/sleeper"), "1");
}

pub fn a_probe_that_is_under_way_at_a_standby_does_not_wake_the_pod(cluster: &Cluster) {
    cluster.sh("apply probed; ready pod/probed");
    // A probe that was cut off would time out after 9 s, and the shim forgets its connection after 10 s.
    on_node("smolder standby default/probed; sleep 20");
    let pod = inspect("probed");
    assert_eq!((&pod["state"], &pod["wakes"]), (&"standby".into(), &0.into()));
    cluster.sh("kubectl delete pod probed");
}

pub fn a_sidecar_runs_on_and_a_restarted_container_must_pass_its_own_probe(cluster: &Cluster) {
    cluster.sh("apply relapse; ready pod/relapse");
    let restarted = cluster.sh(
        "inside relapse web 'touch /work/broken; killall httpd' || true
        await shows 1 field pod/relapse .status.containerStatuses[0].restartCount
        await shows 'refused|^true' bash -c 'kubectl get pod relapse -o jsonpath={.status.containerStatuses[0].ready}; kubectl events --for pod/relapse'
        field pod/relapse .status.containerStatuses[0].ready; field pod/relapse .status.initContainerStatuses[0].restartCount
        inside relapse sidecar 'ls /work'; kubectl delete pod relapse > /dev/null",
    );
    assert_eq!(restarted, "false\n0\nbroken");
}

pub fn a_pod_that_cannot_reach_its_node_still_answers_the_nodes_probes(cluster: &Cluster) {
    let outcome =
        cluster.try_sh("apply confined; ready pod/confined; inside confined c 'nc 10.8.0.1 22 < /dev/null'");
    outcome.fails_with("Connection refused");
    assert!(on_node("smolder network default/confined --log").contains("the profile denies host"));
    cluster.sh("kubectl delete pod confined");
}
