//! The fields of an OCI spec that no client has a flag for.

use serde_json::{Value, json};
use smolder_tests::*;

/// Starts `script` in busybox, with a spec that `edit` has changed. The root filesystem lasts as long as the directory.
fn start_with(
    runtime: Runtime,
    script: &str,
    edit: impl FnOnce(&mut Value),
) -> (Container, tempfile::TempDir) {
    let dir = tempfile::tempdir_in("/var/tmp").unwrap();
    let (root, file) = (dir.path().join("root"), dir.path().join("config.json"));
    sh(&format!("mkdir {root:?}; tar xOf /opt/lab/images/busybox.tar busybox.layer.gz | tar xz -C {root:?}"));
    let container = Container::named();
    let mut spec: Value = serde_json::from_str(&sh("ctr oci spec")).unwrap();
    spec["root"]["path"] = json!(root);
    spec["process"]["args"] = json!(["/bin/sh", "-c", format!("{script}; echo ready; exec sleep infinity")]);
    spec["process"]["env"] = json!(["PATH=/bin"]);
    spec["linux"]["cgroupsPath"] = json!(format!("/default/{}", container.id));
    edit(&mut spec);
    std::fs::write(&file, spec.to_string()).unwrap();
    let log = container.log_path();
    sh(&format!(
        "{} -d --log-uri file://{} --config {file:?} {}",
        runtime.ctr_run(),
        log.display(),
        container.id
    ));
    container.await_log("ready");
    (container, dir)
}

fn push(list: &mut Value, item: Value) {
    list.as_array_mut().unwrap().push(item);
}

// The lab has runc 1.1, which ignores these fields.
#[test]
fn a_process_gets_its_scheduler_io_priority_and_personality() {
    tidy(|| {
        let script = "cut -d' ' -f19,41 /proc/self/stat; ionice -p $$; uname -m";
        let (container, _root) = start_with(Runtime::Smolder, script, |spec| {
            spec["process"]["scheduler"] = json!({"policy": "SCHED_BATCH", "nice": 7});
            spec["process"]["ioPriority"] = json!({"class": "IOPRIO_CLASS_BE", "priority": 6});
            spec["linux"]["personality"] = json!({"domain": "LINUX32"});
        });
        assert_eq!(container.log(), "7 3\nbest-effort: prio 6\ni686\nready\n");
        assert_eq!(container.exec("cut -d' ' -f19,41 /proc/self/stat; uname -m").ok(), "7 3\ni686");
        drop(container);
    });
}

// The lab has runc 1.1, which has no time namespaces.
#[test]
fn a_time_namespace_has_its_offsets() {
    tidy(|| {
        let script = "[ $(cut -d. -f1 /proc/uptime) -ge 1000000000 ] && echo later";
        let (container, _root) = start_with(Runtime::Smolder, script, |spec| {
            push(&mut spec["linux"]["namespaces"], json!({"type": "time"}));
            spec["linux"]["timeOffsets"] = json!({"boottime": {"secs": 1_000_000_000}});
        });
        assert_eq!((container.log(), container.exec(script).ok()), ("later\nready\n".into(), "later".into()));
        drop(container);
    });
}

#[test]
fn an_exec_starts_at_the_pid_limit() {
    tidy(|| {
        let (container, _root) = start_with(Runtime::Smolder, ":", |spec| {
            spec["linux"]["resources"]["pids"] = json!({"limit": 8})
        });
        container.exec("for _ in 1 2 3 4 5 6; do sleep infinity > /dev/null 2>&1 & done").ok();
        sh(&container.exec_command("-d", "exec sleep infinity"));
        assert_eq!(container.exec("echo in").ok(), "in");
        drop(container);
    });
}

under_both! {
    fn tmpcopyup_and_the_kernels_own_filesystems_are_mounted(runtime) {
        let script = "head -1 /etc/group; stat -fc %T /etc /ram; stat -c %a /etc/passwd; grep -c ' /sys/fs/bpf bpf ' /proc/mounts";
        let (container, _root) = start_with(runtime, script, |spec| {
            push(&mut spec["mounts"], json!({"destination": "/etc", "type": "tmpfs", "source": "tmpfs", "options": ["tmpcopyup"]}));
            push(&mut spec["mounts"], json!({"destination": "/ram", "type": "ramfs", "source": "ramfs"}));
            push(&mut spec["mounts"], json!({"destination": "/sys/fs/bpf", "type": "bpf", "source": "bpf"}));
        });
        assert!(container.log().starts_with("root:x:0:\ntmpfs\n") && container.log().ends_with("644\n1\nready\n"), "{}", container.log());
        drop(container);
    }
}
