//! An image that the release's snapshotter unpacked.

use smolder_tests::image::{Image, Layer};
use smolder_tests::layers::{archive, entry};
use smolder_tests::{BUSYBOX, PYTHON, Runtime, sh};

use crate::notes;
use crate::sandbox::json;

/// Prints the files that the test's layers add, and whether their whiteout holds.
const SHOW_FILES: &str = "cat /layers/*; [ -e /bin/vi ] || echo no vi";

fn layer(files: &[(&str, &str)]) -> Layer {
    let mut entries = Vec::new();
    for &(path, content) in files {
        entries.push(entry(tar::EntryType::Regular, path, 0o644, content));
    }
    Layer::gzip(&archive(&entries))
}

#[test]
fn before() {
    let lower = layer(&[("layers/1", "one\n"), ("layers/2", "replaced\n")]);
    let upper = layer(&[("layers/2", "two\n"), ("bin/.wh.vi", "")]);
    let image = Image::new(Some(BUSYBOX), &[lower, upper]);
    image.import("smolder").ok();
    assert_eq!(sh(&Runtime::Smolder.command("", &image.name, SHOW_FILES)), "one\ntwo\nno vi");
    notes::write("image", &image.name);
    // Dropping the image would remove it.
    std::mem::forget(image);
}

#[test]
fn after() {
    let name = notes::read("image");
    for runtime in [Runtime::Smolder, Runtime::RuncOnSmolderSnapshots] {
        assert_eq!(sh(&runtime.command("", &name, SHOW_FILES)), "one\ntwo\nno vi", "{runtime:?}");
    }

    // The release unpacked this image's layers, but never ran the image.
    assert_eq!(sh(&Runtime::Smolder.command("", PYTHON, "python3 -c 'print(6 * 7)'")), "42");

    let extended = Image::new(Some(&name), &[layer(&[("layers/3", "three\n")])]);
    extended.import("smolder").ok();
    assert_eq!(sh(&Runtime::Smolder.command("", &extended.name, SHOW_FILES)), "one\ntwo\nthree\nno vi");

    let verified = json("smolder verify --json");
    let files = verified.as_array().unwrap();
    assert!(!files.is_empty() && files.iter().all(|file| file["state"] == "sound"), "{verified:#}");
    sh(&format!("ctr images rm --sync {name}"));
}
