//! Flags that shape the container's process.

use smolder_tests::*;

scenarios! {
    output_and_exit_status: "once 'echo out; echo err >&2; exit 7' 2>err || s=$?; grep -x err err; exit $s" => "out\nerr", exits 7;
    environment_and_working_directory: "echo B=2 >env; once 'echo $A $B $PWD' -e A=1 --env-file env -w /new" => "1 2 /new";
    hostname: "once 'hostname; cat /etc/hostname' --hostname ember" => "ember\nember";
    user: "once 'id -u; id -G; touch /x 2>&1 || true' --user nobody --group-add 7" => "65534\n65534 7\ntouch: /x: Permission denied";
    memory: "once 'cat /sys/fs/cgroup/memory.max; exec dd if=/dev/zero of=/dev/null bs=64M count=1' --memory 32m" => "33554432", exits 137;
    cpus: "once 'cat /sys/fs/cgroup/cpu.max' --cpus 0.8" => "80000 100000";
    pids_limit: "once 'for n in 1 2 3 4 5 6; do sleep infinity & echo $n; done' --pids-limit 4" => "1\n2\n3", exits 2;
    read_only: "once 'touch /x 2>&1' --read-only" => "touch: /x: Read-only file system", exits 1;
    tmpfs: r#"once "stat -fc '%T %b' /t; grep -c ' /t .*noexec' /proc/mounts" --tmpfs /t:size=1m"# => "tmpfs 256\n1";
    shm_size: "once 'stat -fc %b /dev/shm' --shm-size 8m" => "2048";
    init: "once 'cat /proc/1/comm; kill -TERM $$' --init --init-binary tini-static" => "tini-static", exits 143;
    sysctl: "once 'cd /proc/sys; cat net/core/somaxconn kernel/msgmax' --sysctl net.core.somaxconn=77 --sysctl kernel.msgmax=999" => "77\n999";
    ulimit: "once 'ulimit -Sn; ulimit -Hn' --ulimit nofile=100:200" => "100\n200";
    cap_add_and_drop: "once 'ip link set lo mtu 2000; cat /sys/class/net/lo/mtu; chown 1 /tmp 2>&1' --cap-add NET_ADMIN --cap-drop CHOWN" => "2000\nchown: /tmp: Operation not permitted", exits 1;
    privileged: "once 'mount -t tmpfs t /tmp; grep ^Seccomp: /proc/self/status; head -c1 /dev/vda | wc -c' --privileged \
        --annotation smolder.upper.sync=never" => "Seccomp:\t0\n1";
}

#[test]
fn a_privileged_container_has_the_guests_devices_and_not_the_hosts() {
    let script = "ls /dev/kvm; once 'ls /dev/kvm /dev/vda /dev/fuse 2> /dev/null | xargs' --privileged";
    tidy(|| assert_eq!(sh(&crate::with_prelude(Runtime::Smolder, script)), "/dev/kvm\n/dev/fuse /dev/vda"));
}

scenarios! {
    an_exec_joins_the_init_process_in_its_nested_cgroup:
        r#"start 'cd /sys/fs/cgroup; mkdir init; echo 1 > init/cgroup.procs
            echo +cpuset +cpu +io +memory +pids > cgroup.subtree_control; echo ready; exec sleep infinity' --privileged
        is_ready() { nerdctl logs box | grep ready; }; await is_ready; inside 'cat /proc/self/cgroup'"#
        => "0::/init";
    modprobe_finds_the_kernels_modules_in_a_bind_mount:
        "once 'modprobe dummy; grep -c ^dummy /proc/modules; [ -d /lib/modules/$(uname -r) ]' --privileged \
            -v /lib/modules:/lib/modules:ro"
        => "1";
}
