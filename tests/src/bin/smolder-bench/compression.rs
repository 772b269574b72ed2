//! An image that is stored with LZ4, against the same image without compression.

use smolder_tests::host::{ROOT, Undo, await_snapshotter, with_settings};
use smolder_tests::{PYTHON, Runtime, sh};

use crate::{Row, time_steps};

const ROUNDS: usize = 5;
/// The image has been unpacked in the first of these containerd namespaces, and is unpacked with LZ4 in the second.
const NAMESPACES: [&str; 2] = ["default", "lz4"];

pub fn measure() -> Vec<Row> {
    let _restart = Undo("systemctl restart smolder-snapshotter".into());
    let _settings = with_settings("compression = 'lz4'");
    let _remove = Undo(format!("ctr -n lz4 images rm --sync {PYTHON}"));
    sh("systemctl restart smolder-snapshotter");
    await_snapshotter();
    sh(&format!("ctr images export - {PYTHON} | ctr -n lz4 images import --snapshotter smolder -"));

    let commands = NAMESPACES.map(|namespace| {
        let run = Runtime::Smolder.command("", PYTHON, "tar c /usr /etc /var | wc -c");
        format!("export CONTAINERD_NAMESPACE={namespace}; {run}")
    });
    let [read] = time_steps(ROUNDS, |side, _| drop(sh(&commands[side])));
    let blocks = |blobs: &str| {
        sh(&format!("cd {ROOT}/blobs; du -c {blobs} | tail -1 | cut -f1")).parse::<f64>().unwrap()
    };
    let size = blocks("*-lz4.erofs") / blocks("$(ls *-lz4.erofs | sed s/-lz4//)");
    vec![
        Row::Amount("size, as a part of the uncompressed size", size, Some(0.65)),
        Row::Ratio("reading all of it in a guest", read, Some(1.3)),
    ]
}
