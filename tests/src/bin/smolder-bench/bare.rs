//! Firecracker driven directly: Smolder's guest kernel, with busybox, one drive and one tap.

use std::process::{Child, Command, Stdio};

use serde_json::json;
use smolder_tests::host::Undo;
use smolder_tests::sh;

pub const ADDRESS: &str = "10.8.0.2";
const HOME: &str = "/usr/local/lib/smolder";

pub struct Bare {
    vmm: Child,
    _tap: Undo,
}

impl Bare {
    /// Runs `script` in a guest whose drive is the file `drive` in `folder`.
    pub fn boot(folder: &str, script: &str) -> Self {
        let init = format!(
            "#!/bin/sh\nfor module in /modules/*; do insmod $module; done; mount -t devtmpfs dev /dev
            ip addr add {ADDRESS}/24 dev eth0; ip link set eth0 mtu 1400 up; {script}"
        );
        std::fs::write(format!("{folder}/init"), init).unwrap();
        sh(&format!(
            "cd {folder}; mkdir -p root/dev; tar xOf /opt/lab/images/busybox.tar busybox.layer.gz | tar xz -C root
            install init root; cd root; bin/busybox cpio -id 'modules/*' < {HOME}/initramfs
            find . | bin/busybox cpio -oH newc > ../initramfs
            ip tuntap add bare0 mode tap; ip addr add 10.8.0.1/24 dev bare0; ip link set bare0 mtu 1400 up"
        ));
        let arguments =
            "console=ttyS0 quiet panic=-1 reboot=k nowatchdog transparent_hugepage=madvise pci=off";
        let config = json!({
            "boot-source": {"kernel_image_path": format!("{HOME}/vmlinux"), "initrd_path": "initramfs", "boot_args": arguments},
            "machine-config": {"vcpu_count": 1, "mem_size_mib": 2048},
            "drives": [{"drive_id": "d", "path_on_host": "drive", "is_root_device": false, "cache_type": "Writeback"}],
            "network-interfaces": [{"iface_id": "n", "host_dev_name": "bare0"}],
        });
        std::fs::write(format!("{folder}/vm.json"), config.to_string()).unwrap();
        let mut vmm = Command::new(format!("{HOME}/firecracker"));
        vmm.args(["--no-api", "--config-file", "vm.json"])
            .current_dir(folder)
            .stdin(Stdio::null())
            .stdout(Stdio::null());
        Self { vmm: vmm.spawn().unwrap(), _tap: Undo("ip link del bare0".into()) }
    }
}

impl Drop for Bare {
    fn drop(&mut self) {
        self.vmm.kill().and(self.vmm.wait()).unwrap();
    }
}
