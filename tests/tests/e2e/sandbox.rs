//! The VM around a container: its jail, its template, and the task's PID.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use smolder_tests::host::{ROOT, list, processes};
use smolder_tests::*;

/// Returns the first word after `name` in a process's `status` file.
fn status_field(process: &Path, name: &str) -> String {
    let status = fs::read_to_string(process.join("status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix(name)).unwrap().split_whitespace().next().unwrap().into()
}

#[test]
fn each_vmm_is_jailed_under_its_own_uid_in_its_containers_cgroup() {
    tidy(|| {
        let containers = [(); 2].map(|()| Runtime::Smolder.idle(""));
        let uids = containers.each_ref().map(|container| {
            let pids = fs::read_to_string(container.cgroup().join("cgroup.procs")).unwrap();
            let is_in_cgroup = |vmm: &std::path::PathBuf| pids.lines().any(|pid| vmm.ends_with(pid));
            let vmm = processes("firecracker").into_iter().find(is_in_cgroup).unwrap();
            // KVM's own helper thread runs no code of Firecracker's.
            for thread in list(vmm.join("task"))
                .iter()
                .filter(|thread| !status_field(thread, "Name:").starts_with("kvm"))
            {
                assert_eq!(
                    [status_field(thread, "Seccomp:"), status_field(thread, "CapEff:")],
                    ["2", "0000000000000000"]
                );
            }
            let network = |process: &Path| fs::read_link(process.join("ns/net")).unwrap();
            assert_eq!(
                network(&vmm),
                network(&Path::new("/proc").join(container.pids().task_pid.to_string()))
            );
            assert_ne!(network(&vmm), network("/proc/self".as_ref()));
            assert_eq!(fs::read_to_string(vmm.join("oom_score_adj")).unwrap(), "0\n");
            assert!(!vmm.join("root/etc").exists());
            for shared in ["disk", "memory", "modules", "vmstate"] {
                let file = fs::metadata(vmm.join("root").join(shared)).unwrap();
                assert_eq!((file.uid(), file.mode() & 0o777), (0, 0o444), "{shared}");
            }
            status_field(&vmm, "Uid:").parse::<u32>().unwrap()
        });
        assert!(uids[0] != uids[1] && uids.iter().all(|&uid| uid >= 0x7000_0000), "{uids:?}");
        assert_eq!(
            containers[0].exec("cd /sys/block; echo *; cat vd[ac]/ro").ok(),
            "vda vdb vdc zram0\n1\n1"
        );
    });
}

#[test]
fn no_pid_of_a_task_leads_to_the_hosts_files_or_processes() {
    tidy(|| {
        let container =
            Runtime::Smolder.start("", "ln -s /etc /link; mknod /null c 1 3; sleep 1000 & echo ready; wait");
        container.await_log("ready");
        let root = format!("/proc/{}/root", container.pids().task_pid);
        assert_eq!(fs::read_to_string(format!("{root}/etc/group")).unwrap(), "root:x:0:\nnogroup:x:65534:\n");
        try_sh(&format!("cat {root}/link/group")).fails_with("Too many levels of symbolic links");
        try_sh(&format!("cat {root}/null")).fails_with("Permission denied");
        try_sh(&format!("{root}/bin/busybox true")).fails_with("Permission denied");
        container.task("pause").ok();
        try_sh(&format!("cat {root}/etc/group")).fails_with("temporarily unavailable");
        let child: u32 =
            container.task("ps").ok().lines().last().unwrap().split(' ').next().unwrap().parse().unwrap();
        assert!(child > 1 << 22, "{child} could be a host's");
    });
}

#[test]
fn ten_racing_starts_build_one_template() {
    tidy(|| {
        sh(&format!("rm -rf {ROOT}/templates/*-1x200"));
        let before = list(format!("{ROOT}/templates")).len();
        // Guests that were restored from one boot have the same kernel log.
        let start = || {
            Runtime::Smolder
                .run("--annotation smolder.memory=200m --cap-add CAP_SYSLOG", "dmesg | grep 'Run /init'")
                .ok()
        };
        let boots = std::thread::scope(|scope| {
            [(); 10].map(|()| scope.spawn(start)).map(|thread| thread.join().unwrap())
        });
        assert!(boots.iter().all(|boot| *boot == boots[0]), "{boots:?}");
        assert_eq!(list(format!("{ROOT}/templates")).len(), before + 1);
    });
}

#[test]
fn a_name_can_be_used_again_while_its_abandoned_create_goes_on() {
    tidy(|| {
        sh(&format!("mkdir -p {ROOT}/templates; rm -rf {ROOT}/templates/*-1x200"));
        let templates = fs::File::open(format!("{ROOT}/templates")).unwrap();
        let container = Container::named();
        templates.lock().unwrap();
        let id = &container.id;
        let run = format!(
            "{} --rm --annotation smolder.memory=200m {BUSYBOX} {id} echo ran",
            Runtime::Smolder.ctr_run()
        );
        sh(&format!("{run} & until grep -q -- '-> FLOCK' /proc/locks; do sleep .1; done; kill -KILL $!"));
        let bundle = Path::new("/run/containerd/io.containerd.runtime.v2.task/default").join(id);
        eventually("containerd gives the task up", || !bundle.exists());
        let sandboxes = sh(&format!("ls -d {ROOT}/snapshots/*/sandboxes/*{id}*"));
        let snapshot = Path::new(&sandboxes).ancestors().nth(2).unwrap();
        sh(&format!("ctr container rm {id}"));
        host::collect_garbage();
        eventually("the snapshot is removed, and Create does not make it again", || !snapshot.exists());
        std::thread::scope(|scope| {
            let again = scope.spawn(|| sh(&run));
            eventually("another shim starts", || bundle.exists());
            drop(templates);
            assert_eq!(again.join().unwrap(), "ran");
        });
    });
}

#[test]
fn a_sandbox_does_not_depend_on_its_template_or_on_the_installed_firecracker() {
    tidy(|| {
        let container = Runtime::Smolder.idle("--annotation smolder.memory=200m");
        let install_dir = "/usr/local/lib/smolder";
        let _restore = host::Undo(format!("mv {install_dir}.away {install_dir}"));
        sh(&format!("mv {install_dir} {install_dir}.away; rm -r {ROOT}/templates/*-1x200"));
        sh(&format!("ctr task pause {0}; ctr task resume {0}", container.id));
        container.exec("true").ok();
        Runtime::Smolder.run("", "true").fails_with("smolder doctor");
    });
}

#[test]
fn without_shared_templates_each_guest_has_its_own_memory_and_its_own_boot() {
    tidy(|| {
        let shares_memory_and_boot = || {
            let containers = [(); 2].map(|()| Runtime::Smolder.idle("--privileged"));
            let memories =
                processes("firecracker").into_iter().map(|vmm| fs::metadata(vmm.join("root/memory")));
            let memories: Vec<_> = memories.map(|file| file.unwrap().ino()).collect();
            containers[0].cycle();
            let boots =
                containers.each_ref().map(|container| container.exec("dmesg | grep 'Run /init'").ok());
            [memories[0] == memories[1], boots[0] == boots[1]]
        };
        assert_eq!(shares_memory_and_boot(), [true, true]);
        let _setting = host::with_settings("share_templates = false");
        assert_eq!(shares_memory_and_boot(), [false, false]);
    });
}

#[test]
fn annotations_cannot_push_out_a_template_that_is_in_use() {
    tidy(|| {
        let templates = format!("{ROOT}/templates");
        Runtime::Smolder.run("", "true").ok();
        sh(&format!("rm -rf {templates}/*x201"));
        let list_all = || sh(&format!("ls {templates}"));
        let before = list_all();
        let _limit = host::with_settings(&format!("limits.templates = {}", before.lines().count()));
        let run_odd_size = || Runtime::Smolder.run("--annotation smolder.memory=201m", "echo ran").ok();

        sh(&format!("touch {templates}/*"));
        assert_eq!((run_odd_size(), list_all()), ("ran".into(), before.clone()));
        sh(&format!("touch -d '11 minutes ago' {templates}/*"));
        run_odd_size();
        assert!(list_all().contains("x201") && list_all().lines().count() <= before.lines().count());
    });
}

#[test]
fn the_default_template_is_ready_before_the_first_container() {
    tidy(|| {
        let templates = || sh(&format!("ls {ROOT}/templates"));
        let before = templates();
        let drop_in = "/run/systemd/system/containerd.service.d";
        let restart = "systemctl daemon-reload; systemctl restart containerd";
        let _restore = host::Undo(format!("rm -r {drop_in}; {restart}"));
        sh(&format!(
            "mkdir -p {drop_in}; printf '[Service]\\nLimitNPROC=infinity\\nLimitMSGQUEUE=%s:infinity' $((900000 + RANDOM)) > {drop_in}/limits.conf; {restart}"
        ));
        assert_eq!(sh("systemctl is-enabled smolder-template; systemctl start smolder-template"), "enabled");
        let built = templates();
        assert_ne!(built, before);
        assert_eq!(Runtime::Smolder.run("", "echo runs").ok(), "runs");
        assert_eq!(templates(), built);
        assert_eq!(
            sh(&format!("shopt -s nullglob; echo {ROOT}/template-* /sys/fs/cgroup/smolder/templates/*/")),
            ""
        );
    });
}
