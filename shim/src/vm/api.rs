//! Firecracker's HTTP API, on one connection that is made before any guest code runs.

use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use smolder_config::VmSize;
use smolder_firecracker::Version;
use smolder_vm_snapshot::files::{MEMORY, STATE, image_disk_name, writable_disk_name};
use tokio::net::UnixStream;

use super::vmm::{INITRAMFS, KERNEL, NEXT_MEMORY, NEXT_STATE, VSOCK};
use crate::error::{Error, Result, printable, with_timeout};
use crate::network::tap_name;

/// - `panic` and `reboot`: a guest that cannot go on ends its Firecracker.
/// - `nowatchdog` and `rcu_cpu_stall_suppress`: a pause is no lockup, and an idle guest needs no timer for one.
/// - `transparent_hugepage`: one touched byte should not put 2 MiB in the snapshot.
/// - `init_on_alloc`: what a page held before it was last freed is not to be in a baked template.
/// - `i8042`, `pci`, `swiotlb` and `notests`: probing and set-up for which the guest has no use.
pub const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet panic=-1 reboot=k nowatchdog \
    rcupdate.rcu_cpu_stall_suppress=1 rcupdate.rcu_expedited=1 transparent_hugepage=madvise cgroup_no_v1=all \
    init_on_alloc=1 audit=0 i8042.noaux i8042.nomux i8042.nopnp i8042.dumbkbd \
    pci=off swiotlb=noforce cryptomgr.notests";

pub struct Api(SendRequest<String>);

/// What a guest has besides its vsock and its first drive.
#[derive(Clone, Copy)]
pub struct DeviceMap {
    pub nics: usize,
    /// Drives for a pod's members.
    pub pod_slots: u32,
    /// Writable drives, which come after those.
    pub writable_disks: u32,
}

impl DeviceMap {
    /// Firecracker has interrupts for 17 devices.
    pub fn new(cards: usize, is_pod: bool, stores: u32) -> Self {
        let room = 15_u32.saturating_sub(cards.try_into().unwrap_or(u32::MAX));
        Self { nics: cards, pod_slots: if is_pod { room.min(12) } else { 0 }, writable_disks: stores }
    }
}

fn failed(error: impl ToString) -> Error {
    Error::Vmm(error.to_string())
}

/// Whether a snapshot failed at a step that leaves Firecracker's record of dirty pages whole: before
/// it is read, or in a write, after which it is put back. Any other failure may have cleared it.
pub fn kept_dirty_pages(error: &Error) -> bool {
    let harmless =
        ["Cannot write memory file", "on the snapshot backing file", "Cannot serialize the microVM state"];
    matches!(error, Error::Vmm(message) if harmless.iter().any(|step| message.contains(step)))
}

impl Api {
    pub async fn over(socket: UnixStream) -> Result<Self> {
        let (sender, connection) = http1::handshake(TokioIo::new(socket)).await.map_err(failed)?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    async fn send(&mut self, method: Method, path: &str, body: Value, timeout: Duration) -> Result<()> {
        let request = Request::builder().method(method).uri(path).body(body.to_string()).map_err(failed)?;
        with_timeout(timeout, "Firecracker's answer", async {
            self.0.ready().await.map_err(failed)?;
            let (head, body) = self.0.send_request(request).await.map_err(failed)?.into_parts();
            let body = Limited::new(body, 1 << 16).collect().await.map_err(failed)?.to_bytes();
            if head.status.is_success() {
                return Ok(());
            }
            let fault = serde_json::from_slice::<Value>(&body).unwrap_or_default();
            Err(failed(printable(fault["fault_message"].as_str().unwrap_or(head.status.as_str()))))
        })
        .await
    }

    pub async fn boot(&mut self, vm_size: &VmSize, devices: DeviceMap, timeout: Duration) -> Result<()> {
        let machine = json!({"vcpu_count": vm_size.cpus, "mem_size_mib": vm_size.memory_mib, "track_dirty_pages": true});
        let kernel =
            json!({"kernel_image_path": KERNEL, "initrd_path": INITRAMFS, "boot_args": KERNEL_ARGUMENTS});
        for name in (0..=devices.pod_slots).map(image_disk_name) {
            let drive = json!({"drive_id": name, "path_on_host": name, "is_root_device": false, "is_read_only": true});
            self.send(Method::PUT, &format!("/drives/{name}"), drive, timeout).await?;
        }
        for name in (0..devices.writable_disks).map(writable_disk_name) {
            // With any other cache, the guest's flushes would go nowhere.
            let drive = json!({"drive_id": name, "path_on_host": name, "is_root_device": false, "cache_type": "Writeback"});
            self.send(Method::PUT, &format!("/drives/{name}"), drive, timeout).await?;
        }
        for name in (0..devices.nics).map(tap_name) {
            let card = json!({"iface_id": name, "host_dev_name": name});
            self.send(Method::PUT, &format!("/network-interfaces/{name}"), card, timeout).await?;
        }
        for (path, body) in [
            ("/machine-config", machine),
            ("/boot-source", kernel),
            ("/vsock", json!({"guest_cid": 3, "uds_path": VSOCK})),
            ("/actions", json!({"action_type": "InstanceStart"})),
        ] {
            self.send(Method::PUT, path, body, timeout).await?;
        }
        Ok(())
    }

    pub async fn load(&mut self, version: Version, timeout: Duration) -> Result<()> {
        let body = json!({
            "snapshot_path": STATE,
            "mem_backend": {"backend_type": "File", "backend_path": MEMORY},
            version.dirty_tracking_field(): true,
            "resume_vm": true,
        });
        self.send(Method::PUT, "/snapshot/load", body, timeout).await
    }

    /// Firecracker also tells the guest of the new size.
    pub async fn reopen_drive(&mut self, drive: u32, timeout: Duration) -> Result<()> {
        let name = image_disk_name(drive);
        let body = json!({"drive_id": name, "path_on_host": name});
        self.send(Method::PATCH, &format!("/drives/{name}"), body, timeout).await
    }

    pub async fn set_running(&mut self, running: bool, timeout: Duration) -> Result<()> {
        self.send(Method::PATCH, "/vm", json!({"state": if running { "Resumed" } else { "Paused" }}), timeout)
            .await
    }

    /// An incremental snapshot writes only the pages that changed, into the file as it is.
    pub async fn snapshot(&mut self, incremental: bool, timeout: Duration) -> Result<()> {
        let kind = if incremental { "Diff" } else { "Full" };
        let body = json!({"snapshot_type": kind, "snapshot_path": NEXT_STATE, "mem_file_path": NEXT_MEMORY});
        self.send(Method::PUT, "/snapshot/create", body, timeout).await
    }
}
