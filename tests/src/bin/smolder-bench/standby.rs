//! Pause and wake, against Firecracker driven directly on a copy of the same sleeping guest.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use rustix::fs::{Advice, fadvise};
use smolder_tests::{Runtime, eventually};

use crate::vmm::Copy;
use crate::{Row, medians};

const ROUNDS: usize = 21;
/// Between the timed steps, so that each begins on an idle machine.
const REST: Duration = Duration::from_secs(2);

/// Brings all that a sparse file holds into the page cache.
fn read_in(path: &str) {
    let (file, mut buffer, mut at) = (File::open(path).unwrap(), vec![0; 1 << 20], 0);
    while let Ok(data) = rustix::fs::seek(&file, rustix::fs::SeekFrom::Data(at)) {
        at = data + file.read_at(&mut buffer, data).unwrap() as u64;
    }
}

pub fn measure() -> Vec<Row> {
    let container = Runtime::Smolder.idle("");
    let copy = Copy::of(&container);
    let memories = ["memory".into(), format!("{}/memory", container.folder())];

    // A sleeping sandbox has nothing in the page cache. Both sides are timed that way, and then with all of it there.
    let mut bare = None;
    let [_, cold, _, pause, _, _, warm, _] = medians(ROUNDS, |side, step| match (side, step) {
        (_, 0) => {
            eventually("its snapshot is finished", || container.field("snapshot_bytes").is_u64());
            fadvise(File::open(&memories[side]).unwrap(), 0, None, Advice::DontNeed).unwrap();
            std::thread::sleep(REST);
        }
        (0, 1 | 6) => bare = Some(copy.restore()),
        (1, 1 | 6) => container.resume(),
        (0, 3) => bare.as_mut().unwrap().snapshot(),
        (1, 3 | 7) => container.pause(),
        (0, 4 | 7) => bare = None,
        (_, 5) => read_in(&memories[side]),
        (_, 2) | (1, 4) => std::thread::sleep(REST),
        _ => {}
    });
    vec![
        Row::Ratio("wake, both from disk", cold, Some(1.0)),
        Row::Ratio("wake, both from the page cache", warm, Some(1.0)),
        Row::Ratio("pause", pause, Some(2.0)),
    ]
}
