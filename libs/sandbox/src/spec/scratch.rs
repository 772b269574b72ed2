//! Limits a container's tmpfs mounts, so that a full one fails with ENOSPC before the guest runs out of memory.

use smolder_config::{MIB, Portion, Size, VmSize};
use smolder_proto::Mount;

/// The size that every client gives `/dev` and `/run`. They hold little, so at this size they are not counted.
const CLIENT_DEFAULT_SIZE: Size = Size(64 * MIB);
/// The smallest size that a mount gets if its spec gives none.
const MIN_DEFAULT_BYTES: u64 = 16 * MIB;
const BYTES_PER_INODE: u64 = 4096;
const MIN_INODES: u64 = 4096;

/// The guest memory that a container's tmpfs mounts may take.
#[derive(Clone, Default)]
pub struct Scratch {
    /// The sum of the mounts' sizes.
    pub bytes: u64,
    /// A message for the user, if the mounts and the upper together can outgrow the guest's memory.
    pub warning: Option<String>,
}

/// Gives a size and an inode limit to each tmpfs mount that has none.
///
/// The mounts without a size share three quarters of the memory that the upper and the other mounts leave. The
/// last quarter is for their inodes, and for processes.
pub(super) fn limit_tmpfs_mounts(mounts: &mut [Mount], vm_size: &VmSize) -> Scratch {
    let memory = Size(u64::from(vm_size.memory_mib) * MIB);
    let mut mounts: Vec<_> = mounts.iter_mut().filter(|mount| mount.r#type == "tmpfs").collect();

    let reserved = vm_size.upper.size_in_memory().0.saturating_add(total_bytes(&mounts, memory));
    let available = vm_size.container_memory().0.saturating_sub(reserved);
    let unsized_count = mounts.iter().filter(|mount| size(mount, memory).is_none()).count();
    let equal_part = available / 4 * 3 / unsized_count.max(1) as u64;
    let default_size = Size((equal_part / MIB * MIB).clamp(MIN_DEFAULT_BYTES, memory.0 / 2));

    for mount in &mut mounts {
        if size(mount, memory).is_none() {
            add_option(mount, &format!("size={}", default_size.0));
        }
        if option(mount, "nr_inodes=").is_none_or(|count| count == "0") {
            let bytes = size(mount, memory).unwrap_or(default_size).min(memory).0;
            add_option(mount, &format!("nr_inodes={}", (bytes / BYTES_PER_INODE).max(MIN_INODES)));
        }
    }
    let bytes = total_bytes(&mounts, memory);
    Scratch { bytes, warning: excess(bytes, vm_size) }
}

/// Returns a warning if tmpfs mounts of `bytes` in total, together with the upper, can outgrow the guest's memory.
pub fn excess(bytes: u64, vm_size: &VmSize) -> Option<String> {
    let upper = vm_size.upper.size_in_memory();
    (bytes.saturating_add(upper.0) > vm_size.scratch_capacity().0).then(|| {
        format!(
            "the upper may take {upper} of memory and the tmpfs mounts {}, but a guest of {} MiB has room for {} of both",
            Size(bytes),
            vm_size.memory_mib,
            vm_size.scratch_capacity()
        )
    })
}

/// Returns a mount's size, which may be a percentage of the guest's `memory`. A size of 0 means no limit.
fn size(mount: &Mount, memory: Size) -> Option<Size> {
    let size = option(mount, "size=")?.parse::<Portion>().ok()?.of(memory);
    (size.0 > 0).then_some(size)
}

fn total_bytes(mounts: &[&mut Mount], memory: Size) -> u64 {
    let mut total: u64 = 0;
    for mount in mounts {
        let Some(size) = size(mount, memory) else { continue };
        let is_client_default =
            matches!(mount.destination.as_str(), "/dev" | "/run") && size == CLIENT_DEFAULT_SIZE;
        if !is_client_default {
            total = total.saturating_add(size.0);
        }
    }
    total
}

/// Returns the value of the last option that starts with `prefix`, which is the one that tmpfs uses.
fn option<'a>(mount: &'a Mount, prefix: &str) -> Option<&'a str> {
    mount.data.split(',').filter_map(|option| option.strip_prefix(prefix)).next_back()
}

fn add_option(mount: &mut Mount, option: &str) {
    mount.data = format!("{},{option}", mount.data).trim_start_matches(',').into();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mounts_with_no_size_leave_room_for_processes_in_the_smallest_usual_guest() {
        let upper = smolder_config::Upper::new(Size(16 * MIB), None, Size(256 * MIB)).unwrap();
        let vm_size = VmSize { cpus: 1, memory_mib: 256, memory_range: None, upper };
        let tmpfs = |(destination, data): (&str, &str)| Mount {
            r#type: "tmpfs".into(),
            destination: destination.into(),
            data: data.into(),
            ..Mount::default()
        };
        let mut mounts =
            [("/dev", "size=65536k"), ("/dev/shm", "size=65536k"), ("/tmp", "mode=1777")].map(tmpfs);
        let Scratch { bytes, warning } = limit_tmpfs_mounts(&mut mounts, &vm_size);
        assert_eq!(mounts[2].data, "mode=1777,size=56623104,nr_inodes=13824");
        assert_eq!(warning, None);
        assert!(bytes + upper.size.0 + 16 * MIB <= vm_size.container_memory().0);
    }
}
