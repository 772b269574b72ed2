//! How the snapshotter stores layers, and which layers it refuses.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use smolder_tests::daemons::{Daemons, quote_path};
use smolder_tests::host::list;
use smolder_tests::image::{ImageArchive, Layer, digest};
use smolder_tests::layers::{archive, entry};
use smolder_tests::shell::within;
use smolder_tests::{Outcome, eventually};
use tar::EntryType::{Link, Regular};

use crate::start_daemons;

/// Returns a tar stream with one file.
fn file(path: &str, text: &str) -> Vec<u8> {
    archive(&[entry(Regular, path, 0o644, text)])
}

fn base_layer() -> Layer {
    Layer::gzip(&file("base", "text"))
}

fn import(daemons: &Daemons, namespace: &str, image: &ImageArchive) -> Outcome {
    daemons.ctr(&format!("-n {namespace} images import --snapshotter smolder {}", quote_path(image.path())))
}

/// Lists the snapshotter's snapshots, blobs, image disks and temporary files.
fn stored_files(daemons: &Daemons) -> BTreeSet<PathBuf> {
    ["snapshots", "blobs", "images", "tmp"].iter().flat_map(|dir| list(daemons.store().join(dir))).collect()
}

#[test]
fn a_layer_is_stored_once_across_images_and_namespaces_until_its_last_user_goes() {
    let daemons = start_daemons();
    let blobs = || list(daemons.store().join("blobs")).len();
    import(&daemons, "default", &ImageArchive::new(&[base_layer()])).ok();
    let before = blobs();

    let shared = file("shared", "text");
    let on_base = ImageArchive::new(&[base_layer(), Layer::gzip(&shared)]);
    let alone = ImageArchive::new(&[Layer::zstd(&shared)]);
    import(&daemons, "default", &on_base).ok();
    import(&daemons, "elsewhere", &alone).ok();
    assert_eq!(blobs(), before + 1);
    daemons.ctr(&format!("images rm --sync {}", on_base.name())).ok();
    assert_eq!(blobs(), before + 1);
    daemons.ctr(&format!("-n elsewhere images rm --sync {}", alone.name())).ok();
    eventually("the blob is collected", || blobs() == before);
}

#[test]
fn a_bad_layer_is_refused_by_name_and_leaves_nothing() {
    let daemons = start_daemons();
    import(&daemons, "default", &ImageArchive::new(&[base_layer()])).ok();
    let before = stored_files(&daemons);

    let tar = file("a", &"text".repeat(5000));
    let damaged = |damage: fn(&mut Layer)| {
        let mut layer = Layer::gzip(&tar);
        damage(&mut layer);
        layer
    };
    let mut bomb = tar::Header::new_gnu();
    bomb.set_path("bomb").unwrap();
    bomb.set_size(1 << 40);
    bomb.set_cksum();
    let mut bomb = Layer::zstd(bomb.as_bytes());
    bomb.bytes.extend(Layer::zstd(&vec![0; 1 << 24]).bytes.repeat(1 << 12));

    for (layer, message) in [
        (damaged(|layer| layer.bytes.truncate(layer.bytes.len() / 2)), "the layer is truncated"),
        (Layer::plain(&tar[..5000]), "the layer is truncated"),
        (damaged(|layer| *layer.bytes.iter_mut().nth_back(5).unwrap() ^= 1), "checksum"),
        (Layer::gzip(&[7; 2000]), "no valid tar header"),
        (damaged(|layer| layer.diff_id = digest(b"another")), "wrong diff id"),
        (
            Layer::plain(&archive(&[entry(Link, "link", 0o644, "missing")])),
            "\"missing\" is the target of a hard link",
        ),
        (bomb, "limits.layer_size"),
    ] {
        let image = ImageArchive::new(&[base_layer(), layer]);
        import(&daemons, "default", &image).fails_with(message);
        daemons.ctr(&format!("images rm --sync {}", image.name()));
        daemons.collect_garbage();
        within(Duration::from_secs(60), || stored_files(&daemons) == before);
        assert_eq!(stored_files(&daemons), before, "{message}");
    }
}
