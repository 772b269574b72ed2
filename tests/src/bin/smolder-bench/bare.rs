//! Firecracker without Smolder: Smolder's guest kernel with busybox, one disk and one tap.

use std::process::{Child, Command, Stdio};

use serde_json::json;
use smolder_tests::host::Undo;
use smolder_tests::sh;

/// The guest's IP address.
pub const ADDRESS: &str = "10.8.0.2";
const INSTALL_DIR: &str = "/usr/local/lib/smolder";

/// A running guest of bare Firecracker, which is killed when this is dropped.
pub struct BareVm {
    vmm: Child,
    _tap: Undo,
}

impl BareVm {
    /// Boots a guest that runs `script`. Its disk is the file `drive` in `dir`.
    pub fn boot(dir: &str, script: &str) -> Self {
        let init = format!(
            "#!/bin/sh\nfor module in /modules/*; do insmod $module; done; mount -t devtmpfs dev /dev
            ip addr add {ADDRESS}/24 dev eth0; ip link set eth0 mtu 1400 up; {script}"
        );
        std::fs::write(format!("{dir}/init"), init).unwrap();
        sh(&format!(
            "cd {dir}; mkdir -p root/dev; tar xOf /opt/lab/images/busybox.tar busybox.layer.gz | tar xz -C root
            install init root; cd root; bin/busybox cpio -id 'modules/*' < {INSTALL_DIR}/initramfs
            find . | bin/busybox cpio -oH newc > ../initramfs
            ip tuntap add bare0 mode tap; ip addr add 10.8.0.1/24 dev bare0; ip link set bare0 mtu 1400 up"
        ));
        let arguments =
            "console=ttyS0 quiet panic=-1 reboot=k nowatchdog transparent_hugepage=madvise pci=off";
        let config = json!({
            "boot-source": {"kernel_image_path": format!("{INSTALL_DIR}/vmlinux"), "initrd_path": "initramfs", "boot_args": arguments},
            "machine-config": {"vcpu_count": 1, "mem_size_mib": 2048},
            "drives": [{"drive_id": "d", "path_on_host": "drive", "is_root_device": false, "cache_type": "Writeback"}],
            "network-interfaces": [{"iface_id": "n", "host_dev_name": "bare0"}],
        });
        std::fs::write(format!("{dir}/vm.json"), config.to_string()).unwrap();
        let mut vmm = Command::new(format!("{INSTALL_DIR}/firecracker"));
        vmm.args(["--no-api", "--config-file", "vm.json"])
            .current_dir(dir)
            .stdin(Stdio::null())
            .stdout(Stdio::null());
        Self { vmm: vmm.spawn().unwrap(), _tap: Undo("ip link del bare0".into()) }
    }
}

impl Drop for BareVm {
    fn drop(&mut self) {
        self.vmm.kill().and(self.vmm.wait()).unwrap();
    }
}
