//! Tests of writing changes back, and of finding the host's own writes, on plain directories.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{CWD, FileType, Mode, XattrFlags, mknodat, setxattr};
use smolder_upper::{Applier, DirSource, Pieces, Source, remove_tree};

use crate::delta::Delta;
use crate::host_writes::HostWrites;
use crate::origin::Origin;
use crate::stamps::Stamps;

/// Fills `dir` with a random tree of few names. An upper also gets whiteouts and opaque directories.
fn fill(dir: &Path, rng: &mut fastrand::Rng, depth: u32, is_upper: bool) {
    for path in ["a", "b", "c"].map(|name| dir.join(name)) {
        match rng.u8(..8) {
            0 | 1 => fs::write(&path, rng.u32(..).to_string()).unwrap(),
            2 => symlink(format!("/{}", rng.u32(..)), &path).unwrap(),
            3 if is_upper => mknodat(CWD, &path, FileType::CharacterDevice, Mode::empty(), 0).unwrap(),
            4..=6 if depth > 0 => {
                fs::create_dir(&path).unwrap();
                fs::set_permissions(&path, fs::Permissions::from_mode(0o700 | rng.u32(..0o100))).unwrap();
                if is_upper && rng.u8(..3) == 0 {
                    setxattr(&path, "trusted.overlay.opaque", b"y", XattrFlags::empty()).unwrap();
                }
                fill(&path, rng, depth - 1, is_upper);
            }
            _ => {}
        }
    }
}

fn random_tree(parent: &Path, name: &str, rng: &mut fastrand::Rng, is_upper: bool) -> PathBuf {
    let dir = parent.join(name);
    fs::create_dir(&dir).unwrap();
    fill(&dir, rng, 3, is_upper);
    dir
}

fn copy(from: &Path, name: &str) -> PathBuf {
    let to = from.with_file_name(name);
    assert!(Command::new("cp").arg("-a").args([from, &to]).status().unwrap().success());
    to
}

fn source(dir: &Path) -> Box<dyn Source> {
    Box::new(DirSource::open(dir).unwrap())
}

fn apply(upper: Box<dyn Source>, tree: &Path) {
    let mut applier = Applier::new(tree);
    Pieces::new(vec![upper]).for_each(|piece| applier.apply(piece.unwrap()).unwrap());
    applier.finish().unwrap();
}

/// Returns the mode and the content of each entry under `root`.
fn listing(root: &Path) -> BTreeMap<PathBuf, (u32, Vec<u8>)> {
    let mut found = BTreeMap::new();
    let mut dirs = vec![root.to_owned()];
    while let Some(dir) = dirs.pop() {
        for path in fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()) {
            let metadata = path.symlink_metadata().unwrap();
            let target = path.read_link().map(|target| target.into_os_string().into_encoded_bytes());
            let content = target.or_else(|_| fs::read(&path)).unwrap_or_default();
            found.insert(path.strip_prefix(root).unwrap().into(), (metadata.mode(), content));
            dirs.extend(metadata.is_dir().then_some(path));
        }
    }
    found
}

#[test]
fn a_delta_turns_the_tree_of_any_upper_into_that_of_any_other() {
    for seed in 0..200 {
        let (mut rng, dir) = (fastrand::Rng::with_seed(seed), tempfile::tempdir().unwrap());
        let image = random_tree(dir.path(), "image", &mut rng, false);
        let [old, new] = ["old", "new"].map(|name| random_tree(dir.path(), name, &mut rng, true));
        let [host, expected] = ["host", "expected"].map(|name| copy(&image, name));
        apply(source(&new), &expected);

        apply(Box::new(Delta::new(None, Some(source(&old)), source(&image))), &host);
        apply(Box::new(Delta::new(Some(source(&old)), Some(source(&new)), source(&image))), &host);
        assert_eq!(listing(&host), listing(&expected), "seed {seed}");
        apply(Box::new(Delta::new(Some(source(&new)), None, source(&image))), &host);
        assert_eq!(listing(&host), listing(&image), "seed {seed}");
    }
}

#[test]
fn the_deltas_from_both_of_its_states_repair_a_write_back_that_was_cut_short() {
    for seed in 0..200 {
        let (mut rng, dir) = (fastrand::Rng::with_seed(seed), tempfile::tempdir().unwrap());
        let image = random_tree(dir.path(), "image", &mut rng, false);
        let [first, cut, last] =
            ["first", "cut", "last"].map(|name| random_tree(dir.path(), name, &mut rng, true));
        let [host, expected] = ["host", "expected"].map(|name| copy(&image, name));
        let delta = |old, new| Box::new(Delta::new(Some(source(old)), Some(source(new)), source(&image)));
        apply(source(&last), &expected);
        apply(source(&first), &host);
        let mut applier = Applier::new(&host);
        Pieces::new(vec![delta(&first, &cut)])
            .take(rng.usize(..12))
            .for_each(|piece| applier.apply(piece.unwrap()).unwrap());

        apply(delta(&cut, &last), &host);
        apply(delta(&first, &last), &host);
        assert_eq!(listing(&host), listing(&expected), "seed {seed}");
    }
}

#[test]
fn a_delta_leaves_out_a_file_that_has_not_changed() {
    let dir = tempfile::tempdir().unwrap();
    let [image, upper] = ["image", "upper"].map(|name| dir.path().join(name));
    [&image, &upper].into_iter().for_each(|dir| fs::create_dir(dir).unwrap());
    fs::write(upper.join("file"), "same").unwrap();
    let count =
        |old| Pieces::new(vec![Box::new(Delta::new(old, Some(source(&upper)), source(&image)))]).count();
    assert_eq!((count(None), count(Some(source(&upper)))), (3, 1));
}

fn host_writes(dir: &Path, stamps: &Stamps) -> Box<dyn Source> {
    HostWrites::since(smolder_confine::Fd::open(dir).unwrap(), stamps).source().unwrap()
}

/// Change times advance only with the kernel's tick.
fn await_next_tick() {
    std::thread::sleep(std::time::Duration::from_millis(11));
}

#[test]
fn the_hosts_writes_bring_a_copy_up_to_date() {
    for seed in 0..100 {
        let (mut rng, dir) = (fastrand::Rng::with_seed(seed), tempfile::tempdir().unwrap());
        let host = random_tree(dir.path(), "host", &mut rng, false);
        let guest = copy(&host, "guest");
        let stamps = Stamps::take(&host).unwrap();
        await_next_tick();

        apply(source(&random_tree(dir.path(), "writes", &mut rng, true)), &host);
        if rng.bool() && remove_tree(&host.join("b")).is_ok() {
            let _ = fs::rename(host.join("a"), host.join("b"));
        }
        apply(host_writes(&host, &stamps), &guest);
        assert_eq!(listing(&guest), listing(&host), "seed {seed}");
    }
}

#[test]
fn a_write_back_does_not_hide_the_hosts_writes() {
    let [host, guest] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let write = |name: &str| fs::write(host.path().join(name), name).unwrap();
    ["unchanged", "removed"].into_iter().for_each(write);
    fs::write(guest.path().join("removed"), "").unwrap();
    let earlier = Stamps::take(host.path()).unwrap();
    write("from-the-host");
    fs::remove_file(host.path().join("removed")).unwrap();
    let before = Stamps::take(host.path()).unwrap();
    write("written-back");
    let mut stamps = Stamps::take(host.path()).unwrap();
    stamps.keep_changes(&earlier, &before);

    apply(host_writes(host.path(), &stamps), guest.path());
    assert!(listing(guest.path()).keys().eq([Path::new("from-the-host")]));
}

#[test]
fn an_origin_is_gone_when_it_is_removed_but_not_when_its_filesystem_is_unmounted() {
    let dir = tempfile::tempdir().unwrap();
    let script = |script: &str| {
        assert!(Command::new("sh").args(["-ec", script]).current_dir(&dir).status().unwrap().success())
    };
    script("truncate -s 8M disk; /sbin/mkfs.ext4 -q disk; mkdir m; mount -o loop disk m; mkdir m/upper");
    let origin = Origin::of(&dir.path().join("m/upper")).unwrap();
    script("umount m");
    let while_unmounted = origin.is_gone();
    script("mount -o loop disk m");
    let while_present = origin.is_gone();
    script("rmdir m/upper");
    let after_removal = origin.is_gone();
    script("umount m");
    assert_eq!((while_unmounted, while_present, after_removal), (false, false, true));
}
