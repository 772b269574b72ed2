//! Times the unpacking of an image that is already in the content store, against containerd's own
//! snapshotters and against an image ten times as large. No VM is needed, so this runs outside the lab; see
//! `hack/lib/bench-unpack.sh`.
//!
//! Each side inflates the layer, checks its digest and commits a snapshot. Only Smolder also syncs what it
//! wrote and records a digest of it, and only Smolder has more to do before the first container.

mod images;
mod unpacker;

use self::images::Image;
use self::unpacker::{Inflater, Unpacker};
use crate::timing::Times;
use crate::{Row, collect_times};

const ROUNDS: usize = 5;
const TENFOLD_ROUNDS: usize = 3;

pub fn measure() -> Vec<Row> {
    let mut rows = Vec::new();
    let kinds = [
        ("Small files", Image::small_files as fn(u32) -> Image, 100_000, 0.7),
        ("Debian", Image::debian, 1, 0.5),
    ];
    for (name, make, size, first_snapshot_target) in kinds {
        let image = make(size);
        rows.extend(against_containerd(name, &image, first_snapshot_target));
        rows.extend(sizes(name, &image));
        rows.extend(against_itself(name, [image, make(10 * size)]));
    }
    rows
}

fn sizes(name: &str, image: &Image) -> [Row; 2] {
    [("its blob, MB", ""), ("its blob with LZ4, MB", "compression = 'lz4'")].map(|(what, settings)| {
        let unpacker = Unpacker::start_with_settings(image, Inflater::BuiltIn, settings);
        Row::Amount(title(name, what), unpacker.blob_megabytes(), None)
    })
}

fn against_containerd(name: &str, image: &Image, first_snapshot_target: f64) -> [Row; 6] {
    let [plain, tuned] =
        [Inflater::BuiltIn, Inflater::Igzip].map(|inflater| Unpacker::start(image, inflater));
    let sides = [(&plain, "overlayfs"), (&plain, "erofs"), (&tuned, "erofs"), (&plain, "smolder")];
    // Each step's time counts from the start of the first.
    let mut so_far = 0.0;
    let [unpacked, prepared, synced]: [[Times; 4]; 3] = collect_times(ROUNDS, |side, step| {
        let (unpacker, snapshotter) = sides[side];
        so_far = match step {
            0 => unpacker.unpack(snapshotter),
            1 => so_far + unpacker.prepare(snapshotter),
            _ => so_far + unpacker.sync(),
        };
        if step == 2 {
            unpacker.clear(snapshotter);
        }
        so_far
    });
    let faster = |[overlayfs, erofs, ..]: &[Times; 4]| usize::from(erofs.median() < overlayfs.median());
    [
        ("against the faster, without igzip", &unpacked, faster(&unpacked), Some(0.5)),
        ("against overlayfs", &unpacked, 0, None),
        ("against erofs", &unpacked, 1, None),
        ("against erofs with igzip", &unpacked, 2, None),
        ("with a first snapshot", &prepared, faster(&prepared), Some(first_snapshot_target)),
        ("with that and a sync", &synced, faster(&synced), None),
    ]
    .map(|(what, times, baseline, target)| {
        Row::Ratio(title(name, what), [times[baseline].clone(), times[3].clone()], target)
    })
}

/// Compares an image with one ten times as large, in time and in memory.
///
/// Debian has about 25 times as many bytes per entry as the small files have. One bound on the memory per
/// entry for both images therefore shows that file data costs no memory.
fn against_itself(name: &str, images: [Image; 2]) -> [Row; 4] {
    let sides = images.each_ref().map(|image| Unpacker::start(image, Inflater::BuiltIn));
    let mut entries = [0.0; 2];
    let [times] = collect_times(TENFOLD_ROUNDS, |side, _| {
        let time = sides[side].unpack("smolder");
        entries[side] = sides[side].inodes();
        sides[side].clear("smolder");
        time
    });
    let peaks = sides.each_ref().map(Unpacker::peak_mib);
    let each = (peaks[1] - peaks[0]) * 1024.0 / (entries[1] - entries[0]);
    [
        Row::Ratio(title(name, "ten times as much, against itself"), times, Some(11.0)),
        Row::Amount(title(name, "peak memory, MiB"), peaks[0], None),
        Row::Amount(title(name, "the same for ten times as much"), peaks[1], None),
        Row::Amount(title(name, "more for each entry, KiB"), each, Some(1.0)),
    ]
}

fn title(image: &str, row: &str) -> &'static str {
    format!("{image}: {row}").leak()
}
