//! Runs the real critest under runc and then under Smolder, in parts so that several labs can share the work.
//!
//! A spec that passes under runc must pass under Smolder, unless it is in `skips.txt`. A spec in `skips.txt`
//! must not pass.

mod images;
mod orders;
mod resume;
mod storage;

use std::collections::BTreeMap;
use std::io::Write;
use std::process::Command;

use serde_json::Value;
use smolder_tests::cri::Registry;
use smolder_tests::host::processes;
use smolder_tests::*;

macro_rules! parts {
    ($($name:ident: $pattern:literal,)*) => {
        const PARTS: &[&str] = &[$($pattern),*];
        $(
            #[test]
            fn $name() {
                compare(PARTS.iter().position(|part| *part == $pattern).unwrap());
            }
        )*
    };
}

// A spec belongs to the first part that matches its name.
parts! {
    streams: "Streaming|Multiple Containers",
    namespaces: "NamespaceOption|NoNewPrivs|SeccompProfilePath",
    security: "Security Context",
    mounts: "Container Mount|Container OOM|Image Volume",
    pods: r"\] PodSandbox|Networking",
    containers: r"\] Container",
    the_rest: ".",
}

/// Runs one part under the runtime `handler`, and returns each spec's state and failure message by its name.
fn run(handler: &str, part: usize) -> BTreeMap<String, (String, String)> {
    let report = format!("/var/tmp/critest-{handler}-{part}.json");
    let mut command = Command::new("critest");
    command.args(["-runtime-handler", handler, "-ginkgo.json-report", &report, "-ginkgo.timeout", "3h"]);
    command
        .args(["-ginkgo.focus", PARTS[part]])
        .args(PARTS[..part].iter().flat_map(|earlier| ["-ginkgo.skip", earlier]));
    let output = command.output().unwrap();
    let report: Value =
        serde_json::from_slice(&std::fs::read(report).unwrap_or_else(|_| panic!("{output:?}"))).unwrap();
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let describe = |spec: &Value| {
        let above = spec["ContainerHierarchyTexts"].as_array().into_iter().flatten();
        let name: Vec<_> = above.chain([&spec["LeafNodeText"]]).map(text).collect();
        (name.join(" "), (text(&spec["State"]), text(&spec["Failure"]["Message"])))
    };
    report[0]["SpecReports"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|spec| spec["LeafNodeType"] == "It")
        .map(describe)
        .collect()
}

/// Runs one part under both runtimes, and asserts that they differ in exactly the specs of `skips.txt`.
fn compare(part: usize) {
    let (registry, _undo) = Registry::start(false);
    images::add_all(&registry);
    let [runc, smolder] = ["runc", "smolder"].map(|handler| run(handler, part));
    sh("crictl rmp -af");
    eventually("no VM is left", || {
        processes("firecracker").is_empty() && processes("containerd-shim").is_empty()
    });

    let skips = include_str!("skips.txt").lines().filter(|line| !line.starts_with('#'));
    let skips: Vec<_> = skips.filter_map(|line| Some(line.split_once(" | ")?.0)).collect();
    let mut report = std::io::stdout();
    let mut surprises = Vec::new();
    for (name, (state, message)) in &runc {
        let (ours, our_message) = &smolder[name];
        if state != "skipped" || !message.is_empty() {
            writeln!(report, "\nspec: runc {state}, smolder {ours}: {name}").unwrap();
        }
        if state == "passed" && (ours == "passed") == skips.iter().any(|skip| name.ends_with(skip)) {
            surprises.push(format!("{name}: {ours}: {our_message}"));
        }
    }
    assert!(
        runc.values().any(|(state, _)| state == "passed"),
        "nothing passed under runc: {:?}",
        runc.values().find(|(state, _)| state == "failed")
    );
    assert!(surprises.is_empty(), "{}", surprises.join("\n\n"));
}
