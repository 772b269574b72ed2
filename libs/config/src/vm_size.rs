//! The size of a guest and of its upper, and what fits in a guest of a given size.

use crate::error::{SettingError, check_range};
use crate::memory_range::MemoryRange;
use crate::units::{GIB, MIB, Size};

pub(crate) const MIN_MEMORY: Size = Size(128 * MIB);
pub(crate) const MIN_UPPER_SIZE: Size = Size(MIB);
pub(crate) const MIN_UPPER_INODES: u64 = 64;
const MIN_DISK_UPPER_SIZE: Size = Size(16 * MIB);
/// The memory that an inode of a tmpfs costs, roughly. The size of a tmpfs does not count that memory.
pub(crate) const TMPFS_INODE_BYTES: u64 = 1024;
/// The least space that a file with any data takes, in a tmpfs and in ext4.
const BLOCK_BYTES: u64 = 4096;
/// The bytes for which an upper on disk has one inode by default. In ext4 an inode takes space whether or
/// not it is used, so there are fewer than in a tmpfs.
const DISK_BYTES_PER_INODE: u64 = 16384;
/// The part of the guest's memory that its kernel and its agent need, whatever the guest's size.
const FIXED_OVERHEAD: u64 = 96 * MIB;

/// The size of a guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VmSize {
    /// The number of vCPUs.
    pub cpus: u8,
    /// The size of the guest's memory at present.
    pub memory_mib: u32,
    /// The sizes that the guest's memory can be changed to, unless it is fixed.
    pub memory_range: Option<MemoryRange>,
    /// The limits of the container's upper.
    pub upper: Upper,
}

/// The limits of an upper, which is the writable layer of a container's root.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Upper {
    /// The most data that the upper can hold.
    pub size: Size,
    /// The most inodes that the upper can hold.
    pub inodes: u64,
    /// Whether the upper is on a writable disk, and not in a tmpfs.
    pub is_on_disk: bool,
    /// How much of a tmpfs stays in memory, if the rest may spill to disk.
    pub memory: Option<Size>,
}

impl Upper {
    /// Checks the limits of an upper in a tmpfs, which may take up to `max_size`. By default it has one inode
    /// for each 4 KiB, which is as many files as can hold any data.
    pub fn new(size: Size, inodes: Option<u64>, max_size: Size) -> Result<Self, SettingError> {
        let size = check_range("smolder.upper.size", size, MIN_UPPER_SIZE, max_size)?;
        let inodes = inodes.unwrap_or(size.0 / BLOCK_BYTES);
        check_range("smolder.upper.inodes", inodes, MIN_UPPER_INODES, max_size.0 / TMPFS_INODE_BYTES)?;
        Ok(Self { size, inodes, is_on_disk: false, memory: None })
    }

    /// Checks the limits of an upper in a tmpfs that spills beyond `in_memory`. Inodes never spill, so they are
    /// bounded by the guest's `memory`.
    pub(crate) fn spilling(
        size: Size,
        inodes: Option<u64>,
        in_memory: Size,
        memory: Size,
        max_size: Size,
    ) -> Result<Self, SettingError> {
        let size = check_range("smolder.upper.size", size, MIN_UPPER_SIZE, max_size.max(memory))?;
        let in_memory = check_range("smolder.upper.memory", in_memory, MIN_UPPER_SIZE, memory)?;
        Ok(Self { size, memory: Some(in_memory), ..Self::new(size.min(memory), inodes, memory)? })
    }

    /// Returns the most of the guest's memory that the upper's data keeps.
    pub fn size_in_memory(&self) -> Size {
        if self.is_on_disk { Size(0) } else { self.size.min(self.memory.unwrap_or(self.size)) }
    }

    /// Checks the limits of an upper on disk, and rounds its size down to a whole MiB.
    pub(crate) fn on_disk(size: Size, inodes: Option<u64>, max_size: Size) -> Result<Self, SettingError> {
        check_range("smolder.upper.size", size, MIN_DISK_UPPER_SIZE, max_size)?;
        let size = Size(size.0 / MIB * MIB);
        let inodes = inodes.unwrap_or(size.0 / DISK_BYTES_PER_INODE);
        check_range("smolder.upper.inodes", inodes, MIN_UPPER_INODES, size.0 / BLOCK_BYTES)?;
        Ok(Self { size, inodes, is_on_disk: true, memory: None })
    }

    /// Returns this upper at another size, in a guest with this much `memory`. On disk it may be up to `max_size`.
    pub(crate) fn resized(self, size: Size, memory: Size, max_size: Size) -> Result<Self, SettingError> {
        if self.is_on_disk {
            // ext4 adds inodes in proportion as it grows.
            let inodes = u128::from(self.inodes) * u128::from(size.0) / u128::from(self.size.0);
            let inodes = u64::try_from(inodes).unwrap_or(u64::MAX).min(size.0 / BLOCK_BYTES);
            return Self::on_disk(size, Some(inodes), max_size);
        }
        // The default number of inodes follows the size. A number that was chosen stays.
        let has_default_inodes = self.inodes == self.size.min(memory).0 / BLOCK_BYTES;
        let inodes = (!has_default_inodes).then_some(self.inodes);
        match self.memory {
            Some(in_memory) => Self::spilling(size, inodes, in_memory, memory, max_size),
            None => Self::new(size, inodes, memory),
        }
    }
}

impl VmSize {
    /// Returns the size of the guest's memory.
    pub(crate) fn memory(&self) -> Size {
        Size(u64::from(self.memory_mib) * MIB)
    }

    /// Returns the memory that Firecracker gives the guest. A compromised guest can use all of it, whatever its present size.
    pub fn installed_mib(&self) -> u32 {
        self.memory_range.map_or(self.memory_mib, MemoryRange::installed_mib)
    }

    /// Returns the size that the guest has at its start.
    pub fn first_memory_mib(&self) -> u32 {
        self.memory_range.map_or(self.memory_mib, MemoryRange::min_mib)
    }

    /// Returns the size up to which the guest can grow.
    pub fn max_memory_mib(&self) -> u32 {
        self.memory_range.map_or(self.memory_mib, MemoryRange::max_mib)
    }

    /// Returns the most that the guest may spill, or `None` if its upper does not spill. The kernel cannot be kept
    /// from swapping out some pages of processes too, so there is room for those.
    pub fn spill_capacity(&self) -> Option<Size> {
        let memory = u64::from(self.max_memory_mib()) * MIB;
        self.upper.memory.map(|_| Size((self.upper.size.0 + memory).next_multiple_of(MIB)))
    }

    /// Returns the highest memory limit that a container in this guest can reach. The guest keeps the rest:
    /// a fixed part, and a 32nd of its memory for the kernel's page structures.
    pub fn container_memory(&self) -> Size {
        let memory = self.memory().0;
        let overhead = FIXED_OVERHEAD + memory / 32;
        Size((memory - overhead) / MIB * MIB)
    }

    /// Returns how much the container's tmpfs mounts may hold together. In the smallest guests, that is the
    /// sum of their default sizes, which is more than [`Self::container_memory`].
    pub fn scratch_capacity(&self) -> Size {
        self.container_memory().max(Size(self.memory().0 / 2 + 64 * MIB))
    }

    /// Returns the memory to recommend for a container whose tmpfs mounts have peaked at `scratch` bytes and
    /// whose processes at `processes` bytes. It leaves a quarter to spare, both in the whole guest and in
    /// the default upper, which has half of the memory.
    pub fn memory_for_peaks(scratch: u64, processes: u64) -> Size {
        let with_margin = |bytes: u64| bytes.saturating_add(bytes / 4);
        let for_both = with_margin(scratch.saturating_add(processes));
        let for_upper = with_margin(scratch).saturating_mul(2);
        Self::memory_for_limit(for_both.max(for_upper))
    }

    /// Returns the memory of the smallest guest in which a container can reach `limit`. The sizes come in
    /// coarse steps, because each size needs a template of its own.
    pub(crate) fn memory_for_limit(limit: u64) -> Size {
        let needed = Self::least_memory_for_limit(limit).0;
        let step = if needed <= GIB { 128 * MIB } else { 512 * MIB };
        Size(needed.next_multiple_of(step).max(256 * MIB))
    }

    /// This is the inverse of [`Self::container_memory`].
    pub(crate) fn least_memory_for_limit(limit: u64) -> Size {
        let limit = limit.min(u64::MAX / 64).next_multiple_of(MIB);
        Size((limit + FIXED_OVERHEAD) * 32 / 31 + 1)
    }
}
