//! The names of the files in a snapshot's directory. Released snapshots have these names, so none may change.

pub use smolder_store::layout::snapshot::MERGE_RESERVATION;

/// The state of the vCPUs and the devices, as Firecracker writes it.
pub const STATE: &str = "vmstate";
/// The diff file: a sparse file of the pages that the guest changed since it was last restored.
pub const DIFF: &str = "changes";
/// The snapshot's own memory file, which it has once it is merged.
pub const MEMORY: &str = "memory";
/// The image disk of the sandbox container, and the start of every other image disk's name.
pub const DISK: &str = "disk";
/// The guest's swap device, to which its upper spills. A checkpoint has this file only if it holds any data.
pub const SPILL: &str = "spill";
/// The disk that holds the modules of the guest's kernel. A guest of release 0.1.0 has none.
pub const MODULES: &str = "modules";
/// The state of the file server. A sandbox with no shares has none.
pub const SHARES: &str = "shares";
/// The Firecracker program that wrote the snapshot.
pub const FIRECRACKER: &str = "firecracker";
/// The jailer that belongs to [`FIRECRACKER`].
pub const JAILER: &str = "jailer";
/// The checksums of the pages in [`MEMORY`].
pub const CHECKSUMS: &str = "sums";
/// Where the guest's kernel records its free pages.
pub const PAGE_MAP: &str = "pagemap.json";
/// The description of the machine.
pub const MANIFEST: &str = "manifest.json";
/// The checksums of the layers and the states, where no record holds them.
pub const CHECKSUM_LIST: &str = "checksums.json";
/// The next [`CHECKSUM_LIST`], until it is complete.
pub const NEW_CHECKSUM_LIST: &str = "checksums.json.new";
/// The description of a checkpoint.
pub const CHECKPOINT_RECORD: &str = "checkpoint.json";
/// A record that is about to replace [`CHECKPOINT_RECORD`].
pub const NEW_CHECKPOINT_RECORD: &str = "checkpoint.new";
/// Marks a checkpoint that was fetched only because a clone needed it. The file's time is that of the checkpoint's last use.
pub const CACHED: &str = "cached";
/// A hard link to the base: the memory file of the template or the checkpoint that the guest was restored
/// from. A snapshot has this link until its own memory file is durable.
pub const BASE_MEMORY: &str = "template-memory";
/// A hard link to the checksums of the base.
pub const BASE_CHECKSUMS: &str = "template-sums";
/// A link to a new base, just before it is renamed over the old one.
pub const NEW_BASE: &str = "template.new";
/// The suspend record, until it is committed.
pub const NEW_SUSPEND_RECORD: &str = "asleep.json.new";

/// Each of a snapshot's own memory files, with the link to the base that stands in for it until a merge.
/// The memory comes last, because the link to the base's memory decides whether a snapshot counts as merged.
pub const OWN_AND_BASE: [(&str, &str); 2] = [(CHECKSUMS, BASE_CHECKSUMS), (MEMORY, BASE_MEMORY)];

/// Returns the name of an image disk, in a snapshot and in a jail. Pod containers have the disks from 1 on.
pub fn image_disk_name(index: u32) -> String {
    if index == 0 { DISK.into() } else { format!("{DISK}{index}") }
}

/// Returns the name of a writable disk. An upper on disk comes first, and the volumes follow. Snapshots
/// never share these files, and the snapshot's owner copies them itself.
pub fn writable_disk_name(index: u32) -> String {
    format!("store{index}")
}

/// Returns the name of a pod state's archive, which holds a directory or a journal.
pub fn archive_name(number: u32) -> String {
    format!("archive{number}")
}

/// Returns the name of a layer. Layer 0 lies directly over the base.
pub fn layer_name(index: usize) -> String {
    format!("{DIFF}.{index}")
}
