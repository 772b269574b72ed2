//! Pause and wake, against Firecracker driven directly on a copy of the same sleeping guest.

use std::fs::File;
use std::time::Duration;

use rustix::fs::{Advice, fadvise};
use smolder_tests::Runtime;

use crate::vmm::Copy;
use crate::{Row, medians};

const ROUNDS: usize = 15;
/// Between the timed steps, so that each begins on an idle machine.
const REST: Duration = Duration::from_secs(3);

pub fn measure() -> Vec<Row> {
    let container = Runtime::Smolder.idle("");
    let copy = Copy::of(&container);

    // A sleeping sandbox has nothing in the page cache. The bare guest is timed that way, and then again with all of it there.
    let mut bare = None;
    let [_, cold, _, pause, _, warm, _] = medians(ROUNDS, |side, step| match (side, step) {
        (0, 0) => {
            fadvise(File::open("memory").unwrap(), 0, None, Advice::DontNeed).unwrap();
            std::thread::sleep(REST);
        }
        (0, 1 | 5) => bare = Some(copy.restore()),
        (0, 3) => bare.as_mut().unwrap().snapshot(),
        (0, 4 | 6) => bare = None,
        (1, 1) => container.resume(),
        (1, 3) => container.pause(),
        (_, 2) | (1, 4) => std::thread::sleep(REST),
        _ => {}
    });
    vec![
        Row::Ratio("wake, both from disk", cold, Some(1.5)),
        Row::Ratio("wake, the bare guest from the page cache", [warm[0], cold[1]], None),
        Row::Ratio("pause", pause, Some(2.0)),
    ]
}
