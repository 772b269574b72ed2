//! Pause and wake, against bare Firecracker on a copy of the same suspended guest.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use rustix::fs::{Advice, fadvise};
use smolder_tests::Runtime;

use crate::vmm::SnapshotCopy;
use crate::{Row, time_steps};

const ROUNDS: usize = 21;
/// The wait between timed steps, so that each step begins on an idle machine.
const SETTLE_TIME: Duration = Duration::from_secs(2);

/// Reads all the data of a sparse file, which brings it into the page cache.
pub fn fill_page_cache(path: &str) {
    let file = File::open(path).unwrap();
    let mut buffer = vec![0; 1 << 20];
    let mut offset = 0;
    while let Ok(data) = rustix::fs::seek(&file, rustix::fs::SeekFrom::Data(offset)) {
        offset = data + file.read_at(&mut buffer, data).unwrap() as u64;
    }
}

pub fn drop_from_page_cache(path: &str) {
    fadvise(File::open(path).unwrap(), 0, None, Advice::DontNeed).unwrap();
}

pub fn measure() -> Vec<Row> {
    let container = Runtime::Smolder.idle("");
    let copy = SnapshotCopy::of(&container);
    let memories = ["memory".into(), format!("{}/memory", container.sandbox_dir())];

    // A suspended sandbox has nothing in the page cache. Both sides are timed in that state, and then with
    // their memory file cached.
    let mut bare = None;
    let [_, cold, _, pause, _, _, warm, _] = time_steps(ROUNDS, |side, step| match (side, step) {
        (_, 0) => {
            container.await_snapshot();
            drop_from_page_cache(&memories[side]);
            std::thread::sleep(SETTLE_TIME);
        }
        (0, 1 | 6) => bare = Some(copy.restore()),
        (1, 1 | 6) => container.resume(),
        (0, 3) => bare.as_mut().unwrap().snapshot(),
        (1, 3 | 7) => container.pause(),
        (0, 4 | 7) => bare = None,
        (_, 5) => fill_page_cache(&memories[side]),
        (_, 2) | (1, 4) => std::thread::sleep(SETTLE_TIME),
        _ => {}
    });
    vec![
        Row::Ratio("wake, both from disk", cold, Some(1.0)),
        Row::Ratio("wake, both from the page cache", warm, Some(1.0)),
        Row::Ratio("pause", pause, Some(2.0)),
    ]
}
