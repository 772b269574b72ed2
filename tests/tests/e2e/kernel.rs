//! What a container may expect of its kernel: modules, devices, inode numbers, cgroups and limits.

use smolder_tests::host::{Undo, with_checkpoints, with_settings};
use smolder_tests::*;

/// Makes two interfaces, each of which needs a module that a guest does not boot with.
const USES_MODULES: &str = "ip link add name one type ifb && ip link add name two type dummy && echo loaded";

/// Compares what `du -x` and `find -xdev` see with what there is, and the numbers of a file across its copy-up.
const CHECKS_INODES: &str =
    "mkdir /new; echo new > /new/file; before=$(stat -c %d:%i /etc/passwd); echo >> /etc/passwd
    [ $before = $(stat -c %d:%i /etc/passwd) ] && echo stable
    [ \"$(du -sxk /bin /etc /new)\" = \"$(du -sk /bin /etc /new)\" ] && echo counted
    find / -xdev -path /proc -prune -o -type f -print | xargs stat -c %d / | sort -u | wc -l
    find /bin /etc /new | xargs stat -c %i | sort | uniq -d | wc -l";

under_both! {
    fn a_module_is_loaded_when_it_is_first_needed(runtime) {
        assert_eq!(runtime.run("--cap-add CAP_NET_ADMIN", USES_MODULES).ok(), "loaded");
    }

    fn fuse_and_tun_need_no_privileges(runtime) {
        let script = "stat -c '%a %t:%T' /dev/fuse /dev/net/tun; exec 3<> /dev/fuse 4<> /dev/net/tun; echo opened";
        let flags = "--user 1000:1000 --device /dev/fuse --device /dev/net/tun";
        let _modes = Undo(format!("chmod {} /dev/fuse", sh("stat -c %a /dev/fuse; chmod 666 /dev/fuse /dev/net/tun")));
        assert_eq!(runtime.run(flags, script).ok(), "666 a:e5\n666 a:c8\nopened");
    }

    fn a_tun_device_carries_packets_with_only_net_admin(runtime) {
        let script = "import fcntl, os, socket, struct
tun, control = os.open('/dev/net/tun', os.O_RDWR), socket.socket(type=socket.SOCK_DGRAM)
fcntl.ioctl(tun, 0x400454ca, struct.pack('16sH22x', b'vpn', 0x1001))
for request, host in (0x8916, 1), (0x8918, 2):
    fcntl.ioctl(control, request, struct.pack('16sHH4B16x', b'vpn', socket.AF_INET, 0, 10, 77, 0, host))
fcntl.ioctl(control, 0x8914, struct.pack('16sH22x', b'vpn', 1))
control.sendto(b'tunnelled', ('10.77.0.2', 9))
while (packet := os.read(tun, 999))[0] >> 4 != 4: pass
os.write(tun, packet[:12] + packet[16:20] + packet[12:16] + packet[22:24] + packet[20:22] + packet[24:])
print(control.recv(99).decode())";
        let command = format!("python3 -S -c {}", shell::quote(script));
        assert_eq!(sh(&runtime.command("--cap-add CAP_NET_ADMIN --device /dev/net/tun", PYTHON, &command)), "tunnelled");
    }

    fn a_privileged_container_mounts_a_loop_device(runtime) {
        sh("modprobe loop");
        let script = "truncate -s 2M /dev/shm/disk; mke2fs -F /dev/shm/disk > /dev/null; mkdir /m
            mount -t ext4 -o loop /dev/shm/disk /m; ls /m; umount -d /m";
        assert_eq!(runtime.run("--privileged", script).ok(), "lost+found");
    }

    fn the_root_is_one_filesystem(runtime) {
        assert_eq!(runtime.run("", CHECKS_INODES).ok(), "stable\ncounted\n1\n0");
    }

    fn an_overlay_works_on_a_bind_mount(runtime) {
        let dir = tempfile::tempdir_in("/var/tmp").unwrap();
        let flags = format!("--privileged --mount type=bind,src={},dst=/v,options=rbind", dir.path().display());
        let script = "set -e; cd /v; mkdir -p l/d u w m; for f in a b c d/x; do echo old > l/$f; done; ln -s a l/link
            overlay() { mount -t overlay -o lowerdir=l,upperdir=u,workdir=w overlay m; }
            overlay; echo new >> m/a; rm m/b; mv m/c m/moved; rm -r m/d; mkdir m/d; chown -h 7 m/link; umount m
            overlay; find m | sort | xargs; cat m/link | xargs; umount m";
        assert_eq!(runtime.run(&flags, script).ok(), "m m/a m/d m/link m/moved\nold new");
    }

    fn kernel_limits_are_the_hosts_at_least(runtime) {
        let sysctls = "fs/inotify/max_user_watches fs/inotify/max_user_instances vm/max_map_count net/core/rmem_max \
                       kernel/threads-max kernel/pid_max fs/epoll/max_user_watches user/max_user_namespaces";
        let read = format!("cd /proc/sys; cat {sysctls}; ulimit -u; ulimit -i; ulimit -l");
        let _restore = Undo(sh("sysctl vm.max_map_count net.core.rmem_max | tr -d ' ' | xargs echo sysctl -w"));
        sh("sysctl -w vm.max_map_count=3000000 net.core.rmem_max=9000000");
        let numbers = |runtime: Runtime| -> Vec<u64> {
            runtime.run("", &read).ok().lines().map(|line| line.parse().unwrap_or(u64::MAX)).collect()
        };
        let (found, expected) = (numbers(runtime), numbers(Runtime::Runc));
        assert!(found.len() == 11 && found[2..4] == [3_000_000, 9_000_000], "{found:?}");
        assert!(found.iter().zip(&expected).all(|(found, expected)| found >= expected), "{found:?} {expected:?}");
    }
}

#[test]
fn the_snapshotters_own_mount_is_one_filesystem() {
    tidy(|| assert_eq!(Runtime::RuncOnSmolderSnapshots.run("", CHECKS_INODES).ok(), "stable\ncounted\n1\n0"));
}

#[test]
fn inode_numbers_last_through_a_standby_and_a_drop_of_the_caches() {
    tidy(|| {
        let container = Runtime::Smolder.idle("--privileged");
        let list = "echo 3 > /proc/sys/vm/drop_caches; stat -c '%n %d %i' / /bin /bin/busybox /etc /etc/* /new /new/*";
        let before = container.exec(&format!("mkdir /new; touch /new/file; echo >> /etc/group; {list}")).ok();
        container.smolder("standby").ok();
        assert_eq!(container.exec(list).ok(), before);
    });
}

#[test]
fn a_bound_device_is_the_guests_own_and_a_loop_device_in_use_is_refused() {
    tidy(|| {
        let bind = "--user 1000:1000 --mount type=bind,src=/dev/fuse,dst=/dev/other,options=rbind";
        assert_eq!(
            Runtime::Smolder.run(bind, "exec 3<> /dev/other; stat -c %a:%T /dev/other").ok(),
            "666:e5"
        );

        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(1 << 20).unwrap();
        let device = sh(&format!("losetup --find --show {}", file.path().display()));
        let _detach = Undo(format!("losetup --detach {device}"));
        Runtime::Smolder.run(&format!("--device {device}"), "true").fails_with("host devices");
    });
}

#[test]
fn a_guest_keeps_its_own_modules_through_an_upgrade_and_an_export() {
    tidy(|| {
        let _checkpoints = with_checkpoints();
        let container = Runtime::Smolder.idle("--cap-add CAP_NET_ADMIN");
        assert_eq!(container.exec("grep -c '^ifb\\|^tun\\|^nf_' /proc/modules; true").ok(), "0");
        container.checkpoint("plain");
        container.smolder("standby").ok();

        let installed = "/usr/local/lib/smolder/modules.erofs";
        let _restore = Undo(format!("mv {installed}.old {installed}"));
        sh(&format!(
            "mv {installed} {installed}.old; truncate -s 1M {installed}; rm {}/modules/*",
            host::ROOT
        ));
        assert_eq!(container.exec(USES_MODULES).ok(), "loaded");

        sh("smolder export plain /tmp/plain; smolder prune --all; smolder import /tmp/plain; rm /tmp/plain");
        let clone = Runtime::Smolder.idle("--cap-add CAP_NET_ADMIN --annotation smolder.from=plain");
        assert_eq!(clone.exec(USES_MODULES).ok(), "loaded");
    });
}

#[test]
fn a_cpu_template_hides_a_feature_from_a_guest_and_from_its_checkpoints() {
    tidy(|| {
        let count = "grep -cw popcnt /proc/cpuinfo || true";
        assert_eq!(Runtime::Smolder.run("", count).ok(), "1");

        // The feature is bit 23. The file has a byte-order mark and CRLF, as from an editor on Windows.
        let bitmap = format!("0b{}0{}", "x".repeat(8), "x".repeat(23));
        let modifier = serde_json::json!({"leaf": "0x1", "subleaf": "0x0", "flags": 0, "modifiers": [{"register": "ecx", "bitmap": bitmap}]});
        let _file = Undo("rm /tmp/cpu.json".into());
        std::fs::write("/tmp/cpu.json", format!("\u{feff}{{\"cpuid_modifiers\": [{modifier}]}}\r\n"))
            .unwrap();
        let _settings = with_settings(r#"cpu_template = "/tmp/cpu.json""#);
        let _checkpoints = with_checkpoints();
        let container = Runtime::Smolder.idle("");
        container.checkpoint("masked");
        container.roll_back("masked").ok();
        assert_eq!(container.exec(count).ok(), "0");
        let manifest = sh("cat /var/lib/smolder/checkpoints/default/masked/manifest.json");
        assert!(
            manifest.contains("has_cpu_template")
                && manifest.contains("sse4_2")
                && !manifest.contains("popcnt"),
            "{manifest}"
        );
    });
}
