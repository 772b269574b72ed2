//! Memory, CPU and PID limits: their effects, their statistics, and updates to them.

use containerd_shim_protos::api;
use containerd_shim_protos::protobuf::well_known_types::any::Any;
use containerd_shim_protos::ttrpc;
use serde_json::{Value, json};
use smolder_tests::container::call_context;
use smolder_tests::*;

fn update(container: &Container, resources: &Value) -> ttrpc::Result<api::Empty> {
    let resources = Some(Any { value: resources.to_string().into(), ..Any::default() }).into();
    container.shim().update(
        call_context(),
        &api::UpdateTaskRequest { id: container.id.clone(), resources, ..Default::default() },
    )
}

fn metrics(container: &Container) -> Value {
    serde_json::from_str(&container.task("metrics --format json").ok()).unwrap()
}

/// Returns a script that uses `mib` MiB of memory for a moment.
fn allocate(mib: u32) -> String {
    format!("exec dd if=/dev/zero of=/dev/null bs={mib}M count=1")
}

under_both! {
    fn going_over_the_memory_limit_is_an_oom_kill_with_its_event(runtime) {
        let container = runtime.idle("--memory-limit 33554432");
        container.exec(&allocate(16)).ok();
        // The listener misses the event until it has subscribed, so the OOM kill is repeated.
        let exec = container.exec_command("", &allocate(64));
        let id = &container.id;
        sh(&format!(
            "events=$(mktemp); ctr events > $events & trap 'kill $!; rm $events' EXIT
            until grep -q '/tasks/oom.*{id}' $events; do {exec} && exit 1 || [ $? = 137 ]; done"
        ));
        assert!(metrics(&container)["memory_events"]["oom_kill"].as_u64() >= Some(1));
        assert_eq!(container.status(), "RUNNING");
        let init = runtime.run("--memory-limit 33554432", &allocate(64));
        assert_eq!(init.status, 137, "{init:?}");
    }

    fn a_cpu_limit_throttles(runtime) {
        let container = runtime.start("--cpus 0.2", "while :; do :; done");
        let sample = || {
            let cpu = &metrics(&container)["cpu"];
            ["nr_periods", "nr_throttled", "usage_usec"].map(|name| cpu[name].as_u64().unwrap_or(0))
        };
        let first = sample();
        // Each period allows 20 ms. Later periods pay for one that overruns, so the mean approaches 20 ms.
        eventually("the container is held to its quota", || {
            let now = sample();
            let [periods, throttled, usage] = [0, 1, 2].map(|n| now[n] - first[n]);
            throttled > 10 && usage < periods * 25_000
        });
    }

    fn update_changes_limits_whether_running_or_paused(runtime) {
        let container = runtime.idle("--memory-limit 33554432");
        update(&container, &json!({"memory": {"limit": 100 << 20, "swap": 100 << 20}, "cpu": {"shares": 2}})).unwrap();
        container.exec(&allocate(64)).ok();
        assert_eq!(std::fs::read_to_string(container.cgroup().join("cpu.weight")).unwrap(), "1\n");

        container.task("pause").ok();
        update(&container, &json!({"pids": {"limit": 12}})).unwrap();
        container.task("resume").ok();
        container.exec("exec >/dev/null; for n in $(seq 20); do sleep 1000 2>&- & done").fails_with("can't fork");
        let metrics = metrics(&container);
        assert_eq!((&metrics["pids"], &metrics["memory"]["usage_limit"]), (&json!({"current": 11, "limit": 12}), &json!(100 << 20)));
        assert!(metrics["memory"]["usage"].as_u64() > Some(0) && metrics["cpu"]["usage_usec"].as_u64() > Some(0));
    }
}

#[test]
fn a_limit_cannot_be_raised_beyond_the_guest() {
    tidy(|| {
        let container = Runtime::Smolder.idle("--memory-limit 33554432");
        let error = update(&container, &json!({"memory": {"limit": 1 << 30}})).unwrap_err().to_string();
        assert!(error.contains("room for 1 CPUs and 152 MiB"), "{error}");
    });
}

#[test]
fn annotations_size_the_guest_and_its_upper() {
    tidy(|| {
        let flags = ["cpus=2", "memory=256Mi", "upper.size=8m", "upper.inodes=100"]
            .map(|a| format!("--annotation smolder.{a}"));
        let script = "nproc; awk '/MemTotal/ {print ($2 > 200000 && $2 < 262144)}' /proc/meminfo; stat -fc '%b %S %c' /
            cat /dev/zero 2>&1 > /big; rm /big; touch $(seq 200) 2>&1 | tail -1";
        let output = Runtime::Smolder.run(&flags.join(" "), script).ok();
        assert!(
            output.starts_with("2\n1\n2048 4096 100\n") && output.matches("No space left").count() == 2,
            "{output}"
        );
        // With no save to make room for, the host's free space does not bound the size.
        let defaults =
            Runtime::Smolder.run("--annotation smolder.upper.sync=never", "nproc; stat -fc '%b %S %c' /");
        assert_eq!(defaults.ok(), "1\n4194304 4096 524288");
    });
}

#[test]
fn the_host_limits_a_sandbox_by_its_guests_size_and_a_full_guest_stays_within_that() {
    tidy(|| {
        for cgroup in ["", "--cgroup system.slice:smolder:limited"] {
            let container = Runtime::Smolder.idle(&format!("--annotation smolder.memory=128m {cgroup}"));
            container.exec("head -c 100000000 /dev/zero > /f").ok();
            container.cycle();
            let files = "cat memory.max cpu.max pids.max; grep -w oom memory.events; grep -w max pids.events";
            let limits = sh(&format!(
                "systemctl daemon-reload; cd /sys/fs/cgroup$(cut -d: -f3 /proc/$(pgrep firecracker)/cgroup); {files}"
            ));
            assert_eq!(limits, format!("{}\n300000 100000\n67\noom 0\nmax 0", (3 * 128 + 512) << 20));

            let own = format!("/smolder/shims/default+{}", container.id);
            let shim = container.pids().shim_pid;
            eventually("the shim has moved", || sh(&format!("cut -d: -f3 /proc/{shim}/cgroup")) == own);
            let limits = sh(&format!("systemctl daemon-reload; cd /sys/fs/cgroup{own}; {files}"));
            assert_eq!(limits, format!("{}\n200000 100000\n1024\noom 0\nmax 0", (2_u64 * 128 + 2048) << 20));
        }
    });
}
