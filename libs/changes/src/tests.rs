//! Runs seeded operations on a real overlay, and checks the results against a plain walk of the whole trees.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use smolder_proto::{Entry, Extent, Piece, Selection, piece};
use smolder_upper::{Applier, Pieces};

use super::*;

/// The mode, the owner and the content of each path.
type Listing = BTreeMap<PathBuf, (u32, u32, Vec<u8>)>;

fn list(root: &Path) -> Listing {
    let describe = |entry: walkdir::DirEntry| {
        let path = entry.path();
        let metadata = entry.metadata().unwrap();
        let target = fs::read_link(path).map(|target| target.into_os_string().into_encoded_bytes());
        let content = if metadata.is_file() { fs::read(path).unwrap() } else { target.unwrap_or_default() };
        (path.strip_prefix(root).unwrap().into(), (metadata.mode(), metadata.uid(), content))
    };
    walkdir::WalkDir::new(root).into_iter().map(Result::unwrap).map(describe).collect()
}

fn differences(before: &Listing, after: &Listing) -> Vec<(PathBuf, ChangeKind)> {
    let classify = |path: &PathBuf| match (before.get(path), after.get(path)) {
        (None, _) => Some((path.clone(), ChangeKind::Added)),
        (_, None) => Some((path.clone(), ChangeKind::Deleted)),
        (old, new) => (old != new).then(|| (path.clone(), ChangeKind::Changed)),
    };
    before
        .keys()
        .chain(after.keys())
        .collect::<std::collections::BTreeSet<_>>()
        .into_iter()
        .filter_map(classify)
        .collect()
}

/// Tries random operations under `root`. Most of them fail, as they would for a user.
fn mutate(root: &Path, outside: &Path, random: &mut fastrand::Rng, steps: usize) {
    for _ in 0..steps {
        let mut any = || {
            (0..random.u8(1..4))
                .fold(root.to_owned(), |path, _| path.join(random.choice(["a", "b", "c", "a.b"]).unwrap()))
        };
        let (path, other) = (any(), any());
        if [&path, &other].iter().flat_map(|path| path.ancestors().skip(1)).any(Path::is_symlink) {
            continue;
        }
        let _ = match random.u8(..12) {
            0..3 => fs::create_dir_all(&path).or(Ok(())),
            3..6 if !path.is_symlink() => fs::write(&path, [random.u8(..2)].repeat(random.usize(..3) * 5000)),
            6 => fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)),
            7 => fs::rename(&path, other),
            8 => fs::remove_dir_all(&path).and_then(|()| symlink(outside, &path)),
            9 => fs::hard_link(&path, other),
            10 if !path.is_symlink() => {
                fs::set_permissions(&path, Permissions::from_mode(0o700 | random.u32(..2) << 2))
            }
            _ => lchown(&path, Some(random.u32(..2)), None),
        };
    }
}

/// An overlay on a private tmpfs, with a directory outside it that symbolic links point to.
struct Fixture {
    dir: tempfile::TempDir,
}

impl Fixture {
    fn new(random: &mut fastrand::Rng) -> Self {
        let fixture = Self { dir: tempfile::tempdir().unwrap() };
        fixture.run("mount -t tmpfs tmpfs .");
        fixture.run("mkdir base upper work merged outside");
        mutate(&fixture.path("base"), &fixture.path("outside"), random, 80);
        fixture.run("mount -t overlay overlay -o lowerdir=base,upperdir=upper,workdir=work,index=off,metacopy=off,redirect_dir=off merged");
        fixture
    }

    fn run(&self, script: &str) {
        assert!(Command::new("sh").args(["-c", script]).current_dir(&self.dir).status().unwrap().success());
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn index(&self, paths: &[PathBuf], largest_file: u64) -> TreeIndex {
        let paths = paths.iter().map(|path| path.as_os_str().as_encoded_bytes().into()).collect();
        let mut index = TreeIndex::new(self.dir.path()).unwrap();
        let pieces = Pieces::open(&[self.path("upper")]).unwrap().select(Selection { paths, largest_file });
        pieces.for_each(|piece| index.push(piece.unwrap()).unwrap());
        index
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("-l").arg(self.dir.path()).status();
    }
}

fn kinds(changes: &[Change]) -> Vec<(PathBuf, ChangeKind)> {
    changes.iter().map(|change| (change.path.clone(), change.kind)).collect()
}

#[test]
fn a_diff_is_a_full_comparison_and_undoing_it_leaves_none() {
    let mut random = fastrand::Rng::with_seed(7);
    let mut seen = 0;
    for round in 0..60 {
        let fixture = Fixture::new(&mut random);
        let all = [PathBuf::new()];
        let base = Base::image(&fixture.path("base")).unwrap();
        let merged = fixture.path("merged");
        let earlier = (round % 2 == 1).then(|| {
            mutate(&merged, &fixture.path("outside"), &mut random, 40);
            fixture.index(&all, u64::MAX)
        });
        let then = list(&merged);
        mutate(&merged, &fixture.path("outside"), &mut random, 60);
        let one = random.choice(differences(&then, &list(&merged))).map(|(path, _)| path);
        for paths in [&Vec::from_iter(one)[..], &all] {
            let now = list(&merged);
            let after = fixture.index(paths, 0);
            let comparison = Comparison {
                base: &base,
                before: earlier.as_ref(),
                after: &after,
                mount_points: &[],
                paths,
                maps_root_to_owner: false,
            };
            let changes = comparison.changes().unwrap();
            let mut expected = differences(&then, &now);
            let is_selected = |path: &PathBuf| paths.iter().any(|selected| path.starts_with(selected));
            let mut listed = kinds(&changes);
            [&mut listed, &mut expected]
                .into_iter()
                .for_each(|list| list.retain(|(path, _)| is_selected(path)));
            assert_eq!(listed, expected, "round {round}");
            seen += listed.len();
            let pieces = undo_pieces(&base, &changes).collect::<Result<_, _>>().unwrap();
            Applier::new(&merged)
                .apply_batch(pieces)
                .unwrap()
                .into_iter()
                .for_each(|applier| applier.finish().unwrap());
            let left = list(&merged);
            assert!(differences(&then, &left).iter().all(|(path, _)| !is_selected(path)), "round {round}");
            let is_on_the_way = |path: &PathBuf| {
                paths.iter().any(|selected| selected.starts_with(path) && then.contains_key(selected))
            };
            assert!(
                differences(&now, &left).iter().all(|(path, _)| is_selected(path) || is_on_the_way(path)),
                "round {round}"
            );
        }
        assert_eq!(list(&merged), then);
    }
    assert!(seen > 300, "{seen}");
}

#[test]
fn applying_makes_the_host_equal_and_no_link_leads_out() {
    let mut random = fastrand::Rng::with_seed(8);
    for round in 0..60 {
        let fixture = Fixture::new(&mut random);
        let paths = [PathBuf::new()];
        let mount_path = Path::new("/src");
        let base = Base::staged(&fixture.path("base")).unwrap();
        let mut baseline = Baseline::default();
        baseline
            .add(mount_path, &fixture.path("base"), 1000)
            .and_then(|()| baseline.save(&fixture.path("baseline")))
            .unwrap();
        mutate(&fixture.path("merged"), &fixture.path("outside"), &mut random, 80);
        let view = list(&fixture.path("merged"));
        let outside = list(&fixture.path("outside"));
        let after = fixture.index(&paths, u64::MAX);
        let changes = Comparison {
            base: &base,
            before: None,
            after: &after,
            mount_points: &[],
            paths: &paths,
            maps_root_to_owner: false,
        }
        .changes()
        .unwrap();
        let plan = ApplyPlan::new(&base, mount_path, &changes, &vec![false; changes.len()]);
        let mut baseline = Baseline::load(&fixture.path("baseline")).unwrap();
        assert_eq!(plan.find_conflicts(&mut baseline).unwrap(), [] as [PathBuf; 0]);
        plan.execute(&mut baseline, &mut Vec::new()).unwrap();
        assert_eq!(
            (list(&fixture.path("base")), list(&fixture.path("outside"))),
            (view, outside),
            "round {round}"
        );
    }
}

#[test]
fn pieces_that_no_upper_gives_are_refused() {
    let entry = |depth, name: &[u8], mode, size| {
        let entry = Entry { depth, name: name.into(), mode, size, ..Entry::default() };
        Piece { kind: Some(piece::Kind::Entry(Box::new(entry))) }
    };
    let data = Piece { kind: Some(piece::Kind::Extent(Extent { offset: u64::MAX, bytes: vec![1] })) };
    let (directory, file, link) = (0o040_755, 0o100_644, 0o120_777);
    for pieces in [
        vec![entry(1, b"..", directory, 0)],
        vec![entry(1, b"a/b", file, 0)],
        vec![entry(2, b"a", file, 0)],
        vec![entry(0, b"", directory, 0)],
        vec![entry(1, b"a", link, 0), entry(2, b"b", file, 0)],
        vec![entry(1, b"a", file, u64::MAX)],
        vec![entry(1, b"a", file, 1), data],
    ] {
        let mut index = TreeIndex::new(&std::env::temp_dir()).unwrap();
        index.push(entry(0, b"", directory, 0)).unwrap();
        assert!(pieces.iter().try_for_each(|piece| index.push(piece.clone())).is_err(), "{pieces:?}");
    }
}

#[test]
fn a_link_is_charged_for_all_that_it_repeats() {
    let entry = |entry| Piece { kind: Some(piece::Kind::Entry(Box::new(entry))) };
    let link = |n: u32| Entry {
        depth: 1,
        name: n.to_string().into(),
        mode: 0o100_644,
        link_group: 1,
        ..Entry::default()
    };
    let mut index = TreeIndex::new(&std::env::temp_dir()).unwrap();
    index.push(entry(Entry { mode: 0o040_755, ..Entry::default() })).unwrap();
    let xattrs = vec![smolder_proto::Xattr { name: b"user.a".into(), value: vec![0; 4 << 20] }];
    index.push(entry(Entry { xattrs, ..link(0) })).unwrap();
    assert_eq!((1..300).find(|&n| index.push(entry(link(n))).is_err()), Some(255));
}
