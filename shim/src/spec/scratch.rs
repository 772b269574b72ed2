//! Ceilings for a container's tmpfs mounts, so that a full one gives ENOSPC and not a guest out of memory.

use smolder_config::{MIB, Portion, Size, VmSize};
use smolder_proto::Mount;

/// What every client gives `/dev` and `/run`, which hold little.
const USUAL: Size = Size(64 * MIB);
const LEAST: u64 = 16 * MIB;

/// What the mounts may hold together, and why that is too much beside the upper, if it is.
#[derive(Clone, Default)]
pub struct Scratch {
    pub bytes: u64,
    pub warning: Option<String>,
}

fn option<'a>(mount: &'a Mount, name: &str) -> Option<&'a str> {
    mount.data.split(',').filter_map(|option| option.strip_prefix(name)).next_back()
}

fn add_option(mount: &mut Mount, option: &str) {
    mount.data = format!("{},{option}", mount.data).trim_start_matches(',').into();
}

/// Those with no size share three quarters of the room that is left. The rest is for their inodes, and for processes.
pub fn fit(mounts: &mut [Mount], vm_size: &VmSize) -> Scratch {
    let (memory, room) = (Size(u64::from(vm_size.memory_mib) * MIB), vm_size.container_memory());
    let upper = if vm_size.upper.is_on_disk { 0 } else { vm_size.upper.size.0 };
    let size = |mount: &Mount| {
        Some(option(mount, "size=")?.parse::<Portion>().ok()?.of(memory)).filter(|size| size.0 > 0)
    };
    let counts =
        |mount: &Mount| !matches!(&*mount.destination, "/dev" | "/run") || size(mount) != Some(USUAL);
    let mut mounts: Vec<_> = mounts.iter_mut().filter(|mount| mount.r#type == "tmpfs").collect();
    let total = |mounts: &[&mut Mount]| {
        mounts
            .iter()
            .filter(|mount| counts(mount))
            .filter_map(|mount| size(mount))
            .fold(0, |sum: u64, size| sum.saturating_add(size.0))
    };
    let (chosen, unsized_count) =
        (total(&mounts), mounts.iter().filter(|mount| size(mount).is_none()).count());
    let left = room.0.saturating_sub(upper).saturating_sub(chosen);
    let share = Size((left / 4 * 3 / unsized_count.max(1) as u64 / MIB * MIB).clamp(LEAST, memory.0 / 2));
    for mount in &mut mounts {
        if size(mount).is_none() {
            add_option(mount, &format!("size={}", share.0));
        }
        if option(mount, "nr_inodes=").is_none_or(|count| count == "0") {
            let bytes = size(mount).unwrap_or(share).min(memory).0;
            add_option(mount, &format!("nr_inodes={}", (bytes / 4096).max(4096)));
        }
    }
    let bytes = total(&mounts);
    Scratch { bytes, warning: excess(bytes, vm_size) }
}

/// For tmpfs mounts of this many `bytes`.
pub fn excess(bytes: u64, vm_size: &VmSize) -> Option<String> {
    let upper = if vm_size.upper.is_on_disk { Size(0) } else { vm_size.upper.size };
    (bytes.saturating_add(upper.0) > vm_size.scratch_capacity().0).then(|| {
        format!(
            "the upper may take {upper} of memory and the tmpfs mounts {}, but a guest of {} MiB has room for {} of both",
            Size(bytes),
            vm_size.memory_mib,
            vm_size.scratch_capacity()
        )
    })
}

#[test]
fn mounts_with_no_size_leave_room_for_processes_in_the_smallest_usual_guest() {
    let upper = smolder_config::Upper::new(Size(16 * MIB), None, Size(256 * MIB)).unwrap();
    let vm_size = VmSize { cpus: 1, memory_mib: 256, upper };
    let tmpfs = |(destination, data): (&str, &str)| Mount {
        r#type: "tmpfs".into(),
        destination: destination.into(),
        data: data.into(),
        ..Mount::default()
    };
    let mut mounts = [("/dev", "size=65536k"), ("/dev/shm", "size=65536k"), ("/tmp", "mode=1777")].map(tmpfs);
    let Scratch { bytes, warning } = fit(&mut mounts, &vm_size);
    assert_eq!((&*mounts[2].data, warning), ("mode=1777,size=56623104,nr_inodes=13824", None));
    assert!(bytes + upper.size.0 + 16 * MIB <= vm_size.container_memory().0);
}
