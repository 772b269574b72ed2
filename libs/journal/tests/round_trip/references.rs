//! Uppers that refer to their image, through metacopies and redirects.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use fastrand::Rng;
use smolder_journal::{Journal, SavedUppers};
use smolder_proto::{Entry, Piece, piece};
use smolder_upper::Pieces;

use crate::listing::{assert_host_shows, assert_same, list};
use crate::sandbox::{Host, NO_LIMIT};

/// Returns `dir` and every path beneath it.
fn paths(dir: &Path) -> Vec<PathBuf> {
    let mut children: Vec<_> =
        fs::read_dir(dir).into_iter().flatten().map(|entry| entry.unwrap().path()).collect();
    children.sort();
    children.iter().flat_map(|child| paths(child)).chain([dir.into()]).collect()
}

#[test]
fn random_renames_links_and_modes_within_the_image_are_shown_and_come_back() {
    let host = Host::new();
    smolder_upper::remove_tree(&host.image().join("deep")).unwrap();
    smolder_upper::remove_tree(&host.image().join("wide")).unwrap();
    for seed in 0..12 {
        println!("seed {seed}");
        let mut random = Rng::with_seed(seed);
        let mut guest = host.start_guest(4 << 20, 1000);
        for _ in 0..2 {
            let top = guest.root().join("nested");
            for step in 0..10 {
                let all = paths(&top);
                let Some(old) = random.choice(&all[..all.len() - 1]) else { break };
                let dirs: Vec<_> = all.iter().filter(|path| path.is_dir()).collect();
                let new = random.choice(dirs).unwrap().join(random.choice(["a", "b", "one", "new"]).unwrap());
                let _ = match random.u8(..10) {
                    0..=4 => fs::rename(old, new),
                    5 => fs::hard_link(old, new),
                    6 => fs::set_permissions(old, Permissions::from_mode(0o700 + step)),
                    7 => fs::create_dir(new),
                    8 => fs::write(old, step.to_string()),
                    _ => fs::remove_file(old),
                };
            }
            let expected = list(&guest.root(), &Default::default());
            let saved = host.save(&guest);
            assert_host_shows(&list(&host.mount_view(&saved), &Default::default()), &expected);
            guest = host.restart(&guest, &saved);
            assert_same(&list(&guest.root(), &Default::default()), &expected);
        }
    }
}

#[test]
fn a_compromised_guest_can_neither_refer_to_the_host_nor_multiply_the_image() {
    let host = Host::new();
    symlink("/etc", host.image().join("link")).unwrap();
    let error_of = |mode, redirect: &str, count| {
        let snapshot = host.new_snapshot();
        let mut save = Journal::lock(&snapshot).unwrap().begin_whole(NO_LIMIT).unwrap();
        let mut append =
            |entry| save.append(0, Piece { kind: Some(piece::Kind::Entry(Box::new(entry))) }).unwrap();
        append(Entry { mode: 0o40755, ..Entry::default() });
        for number in 0..count {
            let name = format!("name-{number}").into();
            let is_metacopy = mode == 0o100_644;
            append(Entry {
                depth: 1,
                name,
                mode,
                size: 5,
                redirect: redirect.into(),
                is_metacopy,
                ..Entry::default()
            });
        }
        save.commit(1, 0).unwrap();
        let resolved = SavedUppers::open(&snapshot)
            .unwrap()
            .resolved_root()
            .unwrap()
            .unwrap()
            .source()
            .unwrap()
            .unwrap();
        Pieces::new(vec![resolved]).find_map(Result::err).map(|error| error.to_string())
    };
    for (mode, redirect) in [(0o40755, "/wide"), (0o100_644, "file-1")] {
        assert_eq!(error_of(mode, redirect, 1), None);
        assert!(error_of(mode, redirect, 5).unwrap().ends_with("other files already use"));
    }
    let outside = [(0o40755, ".."), (0o40755, "/../image"), (0o40755, "link"), (0o100_644, "/link/passwd")];
    for (mode, redirect) in outside.into_iter().chain([(0o100_644, "wide/1"), (0o100_644, "wide")]) {
        assert!(error_of(mode, redirect, 1).unwrap().ends_with("not in the image"), "{redirect}");
    }
}
