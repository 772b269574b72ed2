//! Unpacking an image that is already in the content store, against containerd's own snapshotters and
//! against ten times as much. It needs no VM, so it runs outside the lab; see `hack/lib/bench-unpack.sh`.
//!
//! Each side inflates the layer, checks its digest and commits a snapshot. Only Smolder also syncs what it
//! wrote and records a digest of that, and only Smolder has more to do before the first container.

mod daemons;
mod images;

use self::daemons::{Daemons, Inflater};
use self::images::Image;
use crate::timing::Times;
use crate::{Row, medians_of};

const ROUNDS: usize = 5;
const TENFOLD_ROUNDS: usize = 3;

pub fn measure() -> Vec<Row> {
    let mut rows = Vec::new();
    let kinds =
        [("Small files", Image::small_files as fn(u32) -> Image, 100_000), ("Debian", Image::debian, 1)];
    for (name, make, size) in kinds {
        let image = make(size);
        rows.extend(against_containerd(name, &image));
        rows.extend(against_itself(name, [image, make(10 * size)]));
    }
    rows
}

fn against_containerd(name: &str, image: &Image) -> [Row; 6] {
    let [plain, tuned] = [Inflater::BuiltIn, Inflater::Igzip].map(|inflater| Daemons::start(image, inflater));
    let sides = [(&plain, "overlayfs"), (&plain, "erofs"), (&tuned, "erofs"), (&plain, "smolder")];
    // For each side, the time from the start until it is unpacked, prepared and synced.
    let mut times: [[Vec<f64>; 3]; 4] = Default::default();
    for round in 0..=ROUNDS {
        for side in (0..sides.len()).map(|turn| (round + turn) % sides.len()) {
            let (daemons, snapshotter) = sides[side];
            let steps = [daemons.unpack(snapshotter), daemons.prepare(snapshotter), daemons.settle()];
            daemons.clear(snapshotter);
            for (step, times) in times[side].iter_mut().enumerate() {
                times.extend((round > 0).then(|| steps[..=step].iter().sum::<f64>()));
            }
        }
    }
    let [overlayfs, erofs, igzip, smolder] = times.map(|steps| steps.map(Times::new));
    let faster =
        |step: usize| if erofs[step].median() < overlayfs[step].median() { &erofs } else { &overlayfs };
    [
        ("against the faster", faster(0), 0, Some(0.5)),
        ("against overlayfs", &overlayfs, 0, None),
        ("against erofs", &erofs, 0, None),
        ("against erofs with igzip", &igzip, 0, None),
        ("with a first snapshot", faster(1), 1, None),
        ("with that and a sync", faster(2), 2, None),
    ]
    .map(|(what, baseline, step, target)| {
        Row::Ratio(title(name, what), [baseline[step].clone(), smolder[step].clone()], target)
    })
}

/// Debian has some 25 times the bytes for each entry that the small files have, so one bound on the memory
/// for each entry shows that bytes cost none.
fn against_itself(name: &str, images: [Image; 2]) -> [Row; 4] {
    let sides = images.each_ref().map(|image| Daemons::start(image, Inflater::BuiltIn));
    let mut entries = [0.0; 2];
    let [times] = medians_of(TENFOLD_ROUNDS, |side, _| {
        let time = sides[side].unpack("smolder");
        entries[side] = sides[side].inodes();
        sides[side].clear("smolder");
        time
    });
    let peaks = sides.each_ref().map(Daemons::peak);
    let each = (peaks[1] - peaks[0]) * 1024.0 / (entries[1] - entries[0]);
    [
        Row::Ratio(title(name, "ten times as much"), times, Some(11.0)),
        Row::Amount(title(name, "peak memory, MiB"), peaks[0], None),
        Row::Amount(title(name, "the same for ten times as much"), peaks[1], None),
        Row::Amount(title(name, "more for each entry, KiB"), each, Some(1.0)),
    ]
}

fn title(image: &str, row: &str) -> &'static str {
    format!("{image}: {row}").leak()
}
