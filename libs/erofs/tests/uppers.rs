//! Converts uppers to blobs and back, and checks the results against the kernel's overlayfs. These tests need
//! root.

use std::fmt::Write;
use std::fs::File;
use std::process::Command;

use smolder_erofs::{Replay, blob_from_upper};
use smolder_proto::{Entry, Extent, Piece, piece};
use smolder_upper::{Applier, Pieces};

/// A temporary directory on a tmpfs of its own. Unmounting that tmpfs also removes every mount beneath it.
struct Fixture(tempfile::TempDir);

impl Fixture {
    fn new() -> Self {
        let fixture = Self(tempfile::tempdir().unwrap());
        fixture.sh("mount -t tmpfs fixture .");
        fixture
    }

    /// Runs a script in the fixture's directory, and returns its output.
    fn sh(&self, script: &str) -> String {
        let output = Command::new("bash").args(["-ec", script]).current_dir(&self.0).output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// Mounts an overlay on the directory `name`, with `name.upper` as its upper.
    fn overlay(&self, name: &str, lower: &str) {
        self.sh(&format!(
            "mkdir {name}{{,.upper,.work}}; mount -t overlay o {name} \
             -o lowerdir={lower},upperdir={name}.upper,workdir={name}.work,index=off,metacopy=off,redirect_dir=off"
        ));
    }

    fn pieces(&self, uppers: &[&str]) -> Pieces {
        Pieces::open(&uppers.iter().map(|upper| self.0.path().join(upper)).collect::<Vec<_>>()).unwrap()
    }

    /// Makes one blob from `uppers`, checks it with `fsck.erofs`, and mounts it on the directory `name`.
    fn mount_blob(&self, name: &str, uppers: &[&str]) {
        let blob = File::create(self.0.path().join(format!("{name}.erofs"))).unwrap();
        blob_from_upper(self.pieces(uppers), &blob).unwrap();
        self.sh(&format!(
            "${{SMOLDER_FSCK_EROFS:-fsck.erofs}} {name}.erofs; mkdir {name}; mount -t erofs -o ro,loop {name}.erofs {name}"
        ));
    }

    /// Applies `pieces` to the tree under the directory `name`.
    fn apply(&self, name: &str, pieces: impl Iterator<Item = std::io::Result<Piece>>) {
        let mut applier = Applier::new(&self.0.path().join(name));
        pieces.for_each(|piece| applier.apply(piece.unwrap()).unwrap());
        applier.finish().unwrap();
    }

    /// Returns a listing of the names, attributes and contents under the directory `name`.
    fn describe(&self, name: &str) -> String {
        self.sh(&format!(
            r"cd {name}; find . -mindepth 1 -printf '%p %y %m %U %T@ %l\n' | sort
            find . -type f -exec md5sum {{}} + | sort; find . -mindepth 1 | sort | xargs -r getfattr -hd"
        ))
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("-l").arg(self.0.path()).output();
    }
}

/// Returns a script that makes random changes under `dir`. Many of its commands fail, which does no harm.
fn random_changes(random: &mut fastrand::Rng, dir: &str) -> String {
    let mut script = format!("cd {dir}; set +e; exec 2>/dev/null\n");
    for step in 0..60 {
        let mut path = || {
            (0..random.u8(1..=3)).map(|_| random.char('a'..='c').to_string()).collect::<Vec<_>>().join("/")
        };
        let a = path();
        let b = path();
        let commands = [
            format!("mkdir -p {a}"),
            format!("mkdir -p {a}"),
            format!("echo {dir}{step} >> {a}"),
            format!("rm -r {a}"),
            format!("rm -r {a}; mkdir {a}"),
            format!("rm -r {a}; echo {step} | dd of={a} seek=900"),
            format!("mv -T {a} {b}"),
            format!("ln -sT nowhere/{step} {a}"),
            format!("ln -T {a} {b}"),
            format!("chown -h {step} {a}; chmod 6751 {a}"),
            format!("setfattr -n user.x -v {step} {a}"),
            format!("setfattr -x user.x {a}"),
        ];
        writeln!(script, "{}", random.choice(commands).unwrap()).unwrap();
    }
    script + "true"
}

#[test]
fn a_saved_upper_and_the_hosts_writes_over_it_give_the_same_tree_again() {
    for seed in 0..10 {
        let fixture = Fixture::new();
        let random = &mut fastrand::Rng::with_seed(seed);
        fixture.sh("mkdir image");
        fixture.sh(&random_changes(random, "image"));
        fixture.overlay("guest", "image");
        fixture.sh(&random_changes(random, "guest"));

        fixture.mount_blob("saved", &["guest.upper"]);
        fixture.overlay("host", "saved:image");
        assert_eq!(fixture.describe("host"), fixture.describe("guest"), "seed {seed}, saved");
        fixture.sh(&random_changes(random, "host"));
        let expected = fixture.describe("host");

        fixture.mount_blob("committed", &["host.upper", "saved"]);
        fixture.overlay("child", "committed:image");
        assert_eq!(fixture.describe("child"), expected, "seed {seed}, committed");

        fixture.overlay("restarted", "image");
        fixture.apply(
            "restarted",
            Replay::open(File::open(fixture.0.path().join("saved.erofs")).unwrap()).unwrap().into_pieces(),
        );
        let blocks = |name| fixture.sh(&format!("cd {name}; find . -type f -printf '%p %b %n\\n' | sort"));
        assert_eq!(blocks("restarted.upper"), blocks("guest.upper"), "seed {seed}");
        for target in ["restarted", "guest"] {
            fixture.apply(target, fixture.pieces(&["host.upper"]));
            assert_eq!(fixture.describe(target), expected, "seed {seed}, {target}");
        }
    }
}

#[test]
fn pieces_that_no_directory_could_give_are_refused() {
    let entry = |depth, name: &str, mode, size| {
        piece::Kind::Entry(Box::new(Entry { depth, name: name.into(), mode, size, ..Entry::default() }))
    };
    let file = |depth, name| entry(depth, name, 0o100_644, 10);
    let extent = |offset| piece::Kind::Extent(Extent { offset, bytes: vec![1; 4] });
    for (pieces, message) in [
        (vec![file(1, "..")], "not a name"),
        (vec![file(1, "a/b")], "not a name"),
        (vec![file(0, "a")], "out of order"),
        (vec![file(1, "a"), file(2, "b")], "out of order"),
        (vec![extent(0)], "out of order"),
        (vec![file(1, "a"), extent(7)], "out of order"),
        (vec![file(1, "a"), extent(u64::MAX)], "out of order"),
        (vec![file(1, "a"), extent(4), extent(0)], "out of order"),
        (vec![entry(1, "a", 0o120_777, 0)], "symbolic link"),
        (vec![entry(1, "a", 0o100_644, u64::MAX)], "larger than Linux allows"),
    ] {
        let pieces =
            [entry(0, "", 0o040_755, 0)].into_iter().chain(pieces).map(|kind| Ok(Piece { kind: Some(kind) }));
        let error = blob_from_upper(pieces, &tempfile::tempfile().unwrap()).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}
