//! Pause and wake, against bare Firecracker on a copy of the same suspended guest.

use std::fs::File;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use rustix::fs::{Advice, fadvise};
use smolder_tests::host::{ROOT, list, with_cni};
use smolder_tests::{Runtime, eventually};

use crate::throughput::{SERVER, run_in_guest};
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

/// A guest that has slept reads its unchanged pages from its template's memory file, so a wake from disk must not find that file cached.
pub fn drop_templates_from_page_cache() {
    for template in list(format!("{ROOT}/templates")) {
        drop_from_page_cache(&format!("{}/memory", template.display()));
    }
}

pub fn measure() -> Vec<Row> {
    let container = Runtime::Smolder.idle("");
    let copy = SnapshotCopy::of(&container);
    let memories = ["memory".into(), format!("{}/memory", container.sandbox_dir())];

    // Each side wakes three times in a round: with nothing cached, with all of its memory cached, and with only templates cached.
    let mut bare = None;
    let [_, cold, _, pause, _, _, warm, _, _, usual, _] =
        time_steps(ROUNDS, |side, step| match (side, step) {
            (_, 0 | 8) => {
                container.await_snapshot();
                drop_from_page_cache(&memories[side]);
                if step == 0 {
                    drop_templates_from_page_cache();
                }
                std::thread::sleep(SETTLE_TIME);
            }
            (0, 1 | 6 | 9) => bare = Some(copy.restore()),
            (1, 1 | 6 | 9) => container.resume(),
            (0, 3) => bare.as_mut().unwrap().snapshot(),
            (1, 3 | 7 | 10) => container.pause(),
            (0, 4 | 7 | 10) => bare = None,
            (_, 5) => fill_page_cache(&memories[side]),
            (_, 2) | (1, 4) => std::thread::sleep(SETTLE_TIME),
            _ => {}
        });
    vec![
        Row::Ratio("wake, both from disk", cold, Some(0.7)),
        Row::Ratio("the same, with the template in the page cache", usual, None),
        Row::Ratio("wake, both from the page cache", warm, Some(1.0)),
        Row::Ratio("pause", pause, Some(2.0)),
    ]
}

/// Times a byte's way to a sleeping server and back, against a bare wake. Both snapshots are read from disk.
pub fn packets() -> Vec<Row> {
    const ADDRESS: &str = "10.9.0.2";
    let _network = with_cni();
    let container = Runtime::Smolder.start("--cni", SERVER);
    eventually("the guest listens", || run_in_guest(ADDRESS, "true", 0).is_ok());
    let copy = SnapshotCopy::of(&container);
    container.resume();
    let mut connection = TcpStream::connect((ADDRESS, 7)).unwrap();
    connection.write_all(b"exec cat\n").unwrap();
    let mut echo = || connection.write_all(b"?").and_then(|()| connection.read_exact(&mut [0])).unwrap();
    echo();

    let mut bare = None;
    let [_, _, reply, _, _] = time_steps(ROUNDS, |side, step| match (side, step) {
        (0, 0) => drop_from_page_cache("memory"),
        (1, 0) => {
            container.snapshot_bytes();
            drop_templates_from_page_cache();
        }
        (0, 2) => bare = Some(copy.restore()),
        (1, 2) => echo(),
        (0, 4) => bare = None,
        (_, 1 | 3) => std::thread::sleep(SETTLE_TIME),
        _ => {}
    });
    vec![Row::Ratio("a packet to a sleeping server until its reply", reply, Some(1.5))]
}
