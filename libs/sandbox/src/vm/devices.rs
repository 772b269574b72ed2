//! The devices that a guest has. They are fixed when its template boots.

use smolder_config::VmSize;

/// Firecracker has interrupts for 17 devices. The vsock device and the first image disk take two of them.
const MAX_FURTHER_DEVICES: u32 = 15;
pub(crate) const MAX_POD_SLOTS: u32 = 12;

/// The numbers of a guest's devices, besides its vsock device and the disk of its first image.
///
/// The guest numbers its disks in this order: the first image, the pod slots, the writable disks, the spill
/// file, and the kernel's modules.
#[derive(Clone, Copy)]
pub struct DeviceMap {
    pub nics: usize,
    /// The read-only disks that take the images of pod containers.
    pub pod_slots: u32,
    /// The disks of the volumes, after the disk of the upper if the upper is on disk.
    pub writable_disks: u32,
    pub has_spill_file: bool,
    /// Only a guest whose NICs and other disks take every interrupt lacks the disk of kernel modules.
    pub has_modules: bool,
    /// The balloon gets an interrupt if one is left. A pod gives up one of its slots for the balloon only if its memory can grow.
    pub has_balloon: bool,
}

impl DeviceMap {
    pub fn new(nics: usize, is_pod: bool, writable_disks: u32, size: &VmSize) -> Self {
        let has_spill_file = size.upper.memory.is_some();
        let free = (MAX_FURTHER_DEVICES - u32::from(has_spill_file))
            .saturating_sub(nics.try_into().unwrap_or(u32::MAX))
            .saturating_sub(writable_disks);
        let reserved = 1 + u32::from(size.memory_range.is_some());
        let pod_slots = if is_pod { free.saturating_sub(reserved).min(MAX_POD_SLOTS) } else { 0 };
        Self {
            nics,
            pod_slots,
            writable_disks,
            has_spill_file,
            has_modules: free > 0,
            has_balloon: free > pod_slots + 1,
        }
    }

    /// Returns the number that the spill file has among the guest's disks, if the guest has one.
    pub fn spill_disk(self) -> Option<u32> {
        self.has_spill_file.then_some(1 + self.pod_slots + self.writable_disks)
    }

    /// Returns the number that the disk of kernel modules has, if the guest has one.
    pub fn modules_disk(self) -> Option<u32> {
        self.has_modules.then_some(1 + self.pod_slots + self.writable_disks + u32::from(self.has_spill_file))
    }
}
