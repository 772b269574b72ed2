//! The memory that a pod uses beyond its containers, which the RuntimeClass declares as its overhead.

use std::fs;

use smolder_tests::cri::Registry;
use smolder_tests::host::{Undo, read_counter};
use smolder_tests::{BUSYBOX, sh};

use crate::Row;
use crate::footprint::{all_processes, mib};

/// Returns the memory of the sandbox's processes with their page tables, but without the guest's memory.
fn host_overhead_bytes() -> u64 {
    let mut kib = 0;
    for process in all_processes() {
        let mut is_guest = false;
        for line in fs::read_to_string(process.join("smaps")).unwrap().lines() {
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                [range, .., file] if range.contains('-') => is_guest = file == "/memory",
                ["Pss:", size, _] if !is_guest => kib += size.parse::<u64>().unwrap(),
                _ => {}
            }
        }
        kib += read_counter(&process.join("status"), "VmPTE:");
    }
    kib << 10
}

/// Returns, in MiB, the guest memory that its kernel and the guest agent use, and the overhead on the host.
fn overhead(guest_mib: u32) -> [f64; 2] {
    let _pods = Undo("crictl rmp -af; rm /tmp/pod.json /tmp/container.json".into());
    let available = sh(&format!(
        r#"cd /tmp; echo '{{"metadata": {{"name": "a", "namespace": "b", "uid": "c"}}, "annotations": {{"smolder.memory": "{guest_mib}m"}}}}' > pod.json
        echo '{{"metadata": {{"name": "a"}}, "image": {{"image": "{BUSYBOX}"}}, "command": ["sleep", "infinity"]}}' > container.json
        container=$(crictl -t 5m run --no-pull --runtime smolder container.json pod.json)
        crictl exec $container awk '/MemAvailable/ {{print $2}}' /proc/meminfo"#
    ));
    [f64::from(guest_mib) - mib(available.parse::<u64>().unwrap() << 10), mib(host_overhead_bytes())]
}

pub fn measure() -> Vec<Row> {
    let _node = Registry::start(false);
    let [small, host] = overhead(240);
    let [large, _] = overhead(2048);
    let manifest = include_str!("../../../../deploy/runtimeclass.yaml");
    let declared = manifest
        .lines()
        .find_map(|line| line.trim().strip_prefix("memory: ")?.strip_suffix("Mi")?.parse().ok());
    vec![
        Row::Amount("kept by a guest of 240 MiB, MiB", small, None),
        Row::Amount("kept by a guest of 2 GiB, MiB", large, None),
        Row::Amount("on the host beside the guest, MiB", host, None),
        Row::Amount("overhead with the small guest, MiB", small + host, Some(declared.expect("it is in Mi"))),
    ]
}
