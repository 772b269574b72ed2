//! The limits that the OCI spec puts on a process: its user, capabilities, mounts, devices and system calls.

use std::io::Write;

use smolder_tests::*;

/// Runs `script` under both runtimes, asserts that the outputs are equal, and returns the output.
fn same_as_runc(flags: &str, script: &str) -> String {
    let expected = Runtime::Runc.run(flags, script).ok();
    assert_eq!(Runtime::Smolder.run(flags, script).ok(), expected, "{flags}");
    expected
}

#[test]
fn users_capabilities_and_rlimits_match_runc() {
    tidy(|| {
        let script = "grep -E '^(Uid|Gid|Groups|Cap...|NoNewPrivs|Seccomp|SigBlk|Umask):' /proc/self/status
            ulimit -Sn; ulimit -Hn; echo $HOME; ls /proc/self/fd; yes | head -1";
        // Background saves would add a seccomp filter for `sync`.
        let flags = "--annotation smolder.upper.sync=never --cap-drop CAP_CHOWN --cap-add CAP_SYS_PTRACE";
        let root = same_as_runc(&format!("{flags} --rlimit-nofile 100:200"), script);
        assert!(root.contains("CapEff:\t00000000a80c25fa") && root.contains("\n100\n200\n"), "{root}");
        let user = same_as_runc("--user 65534:7 --allow-new-privs --seccomp", script);
        assert!(user.contains("CapEff:\t0000000000000000") && user.contains("Seccomp:\t2"), "{user}");
    });
}

#[test]
fn mounts_and_devices_match_runc() {
    tidy(|| {
        let script = "stat -c '%n %a %F %t:%T' /dev/* /run /tmp; awk '$2 ~ /^.(dev|run|sys$|proc$|proc.sys$)/ {print $2, $3, substr($4, 1, 15)}' /proc/mounts";
        assert!(same_as_runc("", script).contains("/dev/null 666 character special file 1:3"));
    });
}

under_both! {
    fn masked_and_read_only_paths_hold(runtime) {
        let script = "wc -c < /proc/keys; wc -c < /proc/timer_list; ls /sys/firmware
            echo x > /proc/sys/kernel/domainname || touch /sys/x || echo refused";
        assert_eq!(runtime.run("", script).ok(), "0\n0\nrefused");
    }

    fn a_read_only_root_leaves_its_tmpfs_mounts_writable(runtime) {
        let flags = "--read-only --mount type=tmpfs,src=tmpfs,dst=/new/scratch,options=size=1m:noexec";
        let script = "touch /x 2>&1; cd /new/scratch; echo true > f; chmod +x f; ./f 2>&1; cp /bin/busybox . 2>&1; true";
        let output = runtime.run(flags, script).ok();
        let causes: Vec<_> = output.lines().map(|line| line.rsplit(": ").next().unwrap()).collect();
        assert_eq!(causes, ["Read-only file system", "Permission denied", "No space left on device"]);
    }

    fn a_device_node_can_be_made_but_only_the_usual_ones_open(runtime) {
        let script = "mknod /zero c 1 5; head -c 3 /zero | wc -c
            for device in 'c 1 11' 'c 4 64' 'b 254 0'; do mknod /d $device; head -c 1 /d 2>&1; rm /d; done";
        assert_eq!(runtime.run("", script).ok(), format!("3{}", "\nhead: /d: Operation not permitted".repeat(3)));
    }

    fn seccomp_filters_the_init_process_and_execs(runtime) {
        assert!(runtime.run("--seccomp", "unshare -U true 2>&1; true").ok().contains("Operation not permitted"));

        let mut profile = tempfile::NamedTempFile::new().unwrap();
        let rules = serde_json::json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [
            {"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO", "errnoRet": 28},
            {"names": ["kill"], "action": "SCMP_ACT_ERRNO", "args": [{"index": 1, "op": "SCMP_CMP_EQ", "value": 18}]},
            {"names": ["sync"], "action": "SCMP_ACT_KILL_PROCESS"},
        ]});
        write!(profile, "{rules}").unwrap();
        let script = "mkdir /x 2>&1 | cut -d: -f3; kill -0 1 && kill -CONT 1 2>/dev/null; echo $?; (sync) 2>/dev/null; echo $?";
        let flags = format!("--seccomp --seccomp-profile {}", profile.path().display());
        let container = runtime.start(&flags, &format!("exec 2>/dev/null; {script}; echo done; exec sleep 1000"));
        container.await_log("done");
        assert_eq!(container.log(), " No space left on device\n1\n159\ndone\n");
        assert_eq!(container.exec(script).ok(), " No space left on device\n1\n159");
    }

    fn loopback_is_the_only_network(runtime) {
        assert_eq!(runtime.run("", "ip -o link | cut -d' ' -f2; ping -qc1 127.0.0.1 | grep -o '1 packets received'").ok(), "lo:\n1 packets received");
    }
}
