//! Tests that translate whole specs.

use serde_json::{Value, json};
use smolder_config::{Config, Size};
use smolder_proto::{Root, Setting};

use super::plan::{SandboxPlan, plan};
use super::pod::{self, BindSource};
use super::resources::{Bandwidth, resources};
use crate::error::Result;
use crate::stdio::Stdio;

/// Plans a minimal spec in which the field at the slash-separated path `pointer` is set to `value`.
fn plan_with(pointer: &str, value: Value) -> Result<SandboxPlan> {
    let namespaces = ["pid", "ipc", "uts", "mount", "network"].map(|kind| json!({"type": kind}));
    let mut spec = json!({
        "ociVersion": "1.2.0",
        "process": {"user": {"uid": 0, "gid": 0}, "args": ["true"], "cwd": "/"},
        "linux": {"namespaces": namespaces},
    });
    *pointer.split('/').fold(&mut spec, |parent, key| &mut parent[key]) = value;
    plan(
        &serde_json::from_value(spec).unwrap(),
        None,
        &Config::default(),
        None,
        Root::default(),
        &Stdio::default(),
    )
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    for (pointer, value, message) in [
        ("linux/namespaces", json!([{"type": "pid"}]), "the host's net namespace"),
        (
            "linux/devices",
            json!([{"path": "/dev/kvm", "type": "c", "major": 10, "minor": 232}]),
            "host devices",
        ),
        ("linux/resources", json!({"blockIO": {"weight": 10}}), "block I/O"),
        ("linux/resources", json!({"unified": {"memory.max/../../x": "1"}}), "not a cgroup file"),
        ("linux/resources", json!({"unified": {"cgroup.procs": "1"}}), "cgroup.procs"),
        ("linux/resources", json!({"cpu": {"quota": 9_900_000}}), "vCPUs for this CPU limit is 99"),
        ("linux/sysctl", json!({"net/../../sysrq-trigger": "b"}), "not the name of a sysctl"),
        ("linux/seccomp", json!({"defaultAction": "SCMP_ACT_NOTIFY"}), "SCMP_ACT_NOTIFY"),
        ("hooks", json!({"startContainer": [{"path": "/bin/true"}]}), "startContainer hooks"),
        (
            "mounts",
            json!([{"destination": "/mnt", "source": "/", "options": ["rbind", "rshared"]}]),
            "use rslave (on \"/mnt\")",
        ),
        ("mounts", json!([{"destination": "/mnt", "source": "/dev/ptmx", "type": "bind"}]), "host devices"),
        (
            "mounts",
            json!([{"destination": "/mnt", "source": "/", "options": ["bind", "idmap"]}]),
            "\"idmap\"",
        ),
        ("mounts", json!([{"destination": "/mnt", "type": "nfs"}]), "mounts of type \"nfs\""),
        (
            "mounts",
            json!([{"destination": "/m", "source": "/", "options": ["bind", "ro", "rslave"]}]),
            "would be writable",
        ),
        ("process/args", json!([]), "no command"),
        ("process/user/uid", json!(u32::MAX), "not a user"),
        ("process/apparmorProfile", json!("default"), "AppArmor"),
        ("annotations", json!({"smolder.cpu": "2"}), "unknown annotation \"smolder.cpu\""),
    ] {
        let error = plan_with(pointer, value).err().expect(pointer).to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn limits_size_the_guest_and_split_between_it_and_the_host() {
    let limits = json!({"memory": {"limit": 100 << 20}, "pids": {"limit": -1}, "cpu": {"quota": 150_000, "shares": 1024, "cpus": "0"}});
    let plan = plan_with("linux/resources", limits).unwrap();
    let format_files =
        |files: &[Setting]| files.iter().map(|f| format!("{}={}", f.name, f.value)).collect::<Vec<_>>();
    assert_eq!((plan.vm_size.cpus, plan.vm_size.memory_mib), (2, 256));
    assert_eq!(
        format_files(&plan.container.container.limits.unwrap().files),
        ["memory.max=104857600", "pids.max=max", "cpu.max=150000 100000"]
    );
    assert_eq!(format_files(&plan.container.resources.host), ["cpu.weight=100", "cpuset.cpus=0"]);
}

#[test]
fn mount_options_split_into_flags_data_and_propagation() {
    let options = ["ro", "nosuid", "size=1m", "rw", "rprivate", "mode=700"];
    let plan =
        plan_with("mounts", json!([{"destination": "x", "type": "tmpfs", "options": options}])).unwrap();
    let mount = &plan.container.container.mounts[0];
    assert_eq!(
        (&*mount.destination, u64::from(mount.flags), &*mount.data),
        ("/x", libc::MS_NOSUID, "size=1m,mode=700,nr_inodes=4096")
    );
    assert_eq!(u64::from(mount.propagation), libc::MS_PRIVATE | libc::MS_REC);
}

#[test]
fn block_io_limits_put_the_upper_on_disk_and_the_lowest_holds() {
    let devices = [0, 900, 300].map(|rate| json!({"major": 8, "minor": 0, "rate": rate}));
    let plan = plan_with("linux/resources", json!({"blockIO": {"throttleWriteBpsDevice": devices}})).unwrap();
    let rates = plan.container.resources.disk_rates;
    assert!(plan.vm_size.upper.is_on_disk);
    assert_eq!((rates.write.bytes, rates.write.requests, rates.read.bytes), (Some(300), None, None));
}

#[test]
fn an_update_of_half_a_cpu_limit_keeps_the_other_half() {
    let mut bandwidth = Bandwidth::default();
    for (cpu, expected) in [
        (json!({"quota": 20_000}), "20000 100000"),
        (json!({"period": 50_000}), "20000 50000"),
        (json!({"quota": -1}), "max 50000"),
    ] {
        let updated = resources(&serde_json::from_value(json!({"cpu": cpu})).unwrap(), bandwidth).unwrap();
        assert_eq!(updated.guest.files[0].value, expected);
        bandwidth = updated.bandwidth;
    }
}

#[test]
fn only_a_pods_own_empty_dir_is_writable_on_the_host_when_it_is_mounted_read_only() {
    let pods = tempfile::tempdir().unwrap();
    let spec = json!({"ociVersion": "1.2.0", "annotations": {"io.kubernetes.cri.sandbox-uid": "ours"}});
    let spec = serde_json::from_value(spec).unwrap();
    for (uid, expected) in [("ours", BindSource::EmptyDir), ("theirs", BindSource::HostPath)] {
        let source = pods.path().join(uid).join("volumes/kubernetes.io~empty-dir/data");
        std::fs::create_dir_all(&source).unwrap();
        assert_eq!(pod::classify_source(&source, &spec, Size(1)).unwrap(), expected);
    }
}

#[test]
fn the_security_context_keeps_the_strings_that_checkpoints_store() {
    let mounts = json!([{"destination": "/x", "type": "tmpfs", "options": ["nosuid", "mode=700"]}]);
    let security = plan_with("mounts", mounts).unwrap().container.security;
    let tmpfs = "a tmpfs mount on /x with mode=700";
    assert!(security.privileges.iter().eq([tmpfs, "the group 0", "the user 0"]), "{:?}", security.privileges);
    let restrictions = [tmpfs, "nosuid on /x", "the device rules 4f53cda18c2baa0c0354bb5f"];
    assert!(security.restrictions.iter().eq(restrictions), "{:?}", security.restrictions);
}
