//! These tests need root, loop devices, ext4 and XFS.

use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::time::{Duration, Instant};

use smolder_config::MIB;
use tempfile::TempDir;

use super::*;
use crate::reserve::Reserve;

const GIB: u64 = 1024 * MIB;

/// Files of every kind that a store can have.
const FILES: &str = "mkdir -p root/snapshots/1/rw root/drives; chmod 711 root; cd root/snapshots/1
    head -c 8192 /dev/zero | dd of=layer bs=4096 seek=5 status=none; truncate -s 1M layer; setfattr -n user.smolder.sound -v x layer
    ln layer ../../drives/link; ln -s /nowhere lower; mknod rw/whiteout c 0 0; mkfifo rw/fifo; setfattr -n trusted.overlay.opaque -v y rw
    echo text > rw/program; chown 7:8 rw/program; chmod 4750 rw/program; setcap cap_net_raw=p rw/program; setfacl -dm u:9:r rw
    fallocate -l 8M ../../drives/disk.ext4; fallocate -l 4M ../../reserve; touch -d '2001-02-03 04:05:06.789' layer rw";
const DESCRIBE: &str = "cd root; stat -c %a .; find snapshots drives reserve -type d -printf '%p %m %U:%G %T@\\n' -o -printf '%p %y %m %U:%G %n %s %b %T@ %l\\n' | sort
    getfattr -hdm 'user|security|system|overlay' snapshots/1/layer snapshots/1/rw snapshots/1/rw/program; cat snapshots/1/rw/program";

/// A `root` on an ext4 filesystem of its own.
struct Host {
    dir: TempDir,
    config: Config,
}

impl Host {
    fn new(gib: u32) -> Self {
        let dir = TempDir::new().unwrap();
        let config = Config {
            root: dir.path().join("host/root"),
            state: dir.path().join("state"),
            ..Config::default()
        };
        let host = Self { dir, config };
        fs::create_dir(host.dir.path().join("host")).unwrap();
        host.sh(&format!("truncate -s {gib}G ../disk; mkfs.ext4 -q -m 0 -E lazy_journal_init=1 ../disk; mount -o loop ../disk ."));
        host
    }

    fn migrated(gib: u32) -> Self {
        let host = Self::new(gib);
        assert_eq!(host.migrate(), None);
        host
    }

    fn sh(&self, script: &str) -> String {
        let output = Command::new("sh")
            .args(["-ec", script])
            .current_dir(self.dir.path().join("host"))
            .output()
            .unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    fn migrate(&self) -> Option<Obstacle> {
        migrate(&self.config, || {}).unwrap()
    }

    fn file(&self) -> BackingFile {
        BackingFile::open(&self.config.root, &self.config.state).unwrap().unwrap()
    }

    fn allocated_bytes(&self) -> u64 {
        bound_path(&self.config.state).metadata().unwrap().blocks() * 512
    }

    /// Leaves the backing file as a reboot would.
    fn unmount(&self) {
        self.sh("umount -l root ../state/root.xfs; flock root/root.xfs true");
    }

    /// Fills the host's filesystem, and checks that the backing file's filesystem can still write to every free block.
    fn assert_a_full_host_loses_no_write(&self) {
        self.sh("fallocate -l 1T filler || true; head -c 100M /dev/zero >> filler || true");
        // Writing gigabytes would be slow, so this takes the free blocks, and checks that none is a hole.
        self.sh("for size in 1024 256 64 16 4; do while fallocate -l ${size}M root/more-$((n = n + 1)); do :; done; done 2>/dev/null");
        let backing = File::open(bound_path(&self.config.state)).unwrap();
        let allocated = allocated_ranges(&backing);
        for entry in fs::read_dir(&self.config.root).unwrap().map(Result::unwrap) {
            if entry.file_name().to_string_lossy().starts_with("more-") {
                for range in file::device_ranges(&File::open(entry.path()).unwrap(), 0).unwrap() {
                    assert!(
                        allocated.iter().any(|run| run.start <= range.start && range.end <= run.end),
                        "{range:?}"
                    );
                }
            }
        }
        self.sh("rm root/more-*; sync -f root; head -c 50M /dev/urandom > root/data; sync root/data; rm filler root/data");
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        for mount_point in [&self.config.root, &bound_path(&self.config.state), &self.dir.path().join("host")]
        {
            let _ = unmount(mount_point);
        }
    }
}

/// Returns the parts of `file` that have disk space, whether or not they have been written.
fn allocated_ranges(file: &File) -> Vec<Range<u64>> {
    let mut ranges: Vec<Range<u64>> = Vec::new();
    loop {
        let extents =
            smolder_sparse::next_physical_extents(file, ranges.last().map_or(0, |last| last.end)).unwrap();
        if extents.is_empty() {
            return smolder_sparse::merge_ranges(ranges);
        }
        ranges.extend(extents.iter().map(|extent| extent.offset..extent.offset + extent.bytes()));
    }
}

fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !condition() {
        assert!(Instant::now() < deadline);
        std::thread::sleep(Duration::from_millis(50));
    }
}

#[test]
fn a_migration_keeps_every_file_as_it_was_and_lasts_through_a_reboot() {
    let host = Host::new(4);
    host.sh(FILES);
    let before = host.sh(DESCRIBE);
    let begin = || assert!(File::create(host.config.root.join("late")).is_err());
    assert_eq!(migrate(&host.config, begin).unwrap(), None);
    assert!(smolder_sparse::shares_blocks(&host.config.root).unwrap());
    assert!(smolder_sparse::has_exact_holes(&host.config.root).unwrap());
    assert_eq!(host.sh(DESCRIBE), before);
    let layer = File::open(host.config.root.join("snapshots/1/layer")).unwrap();
    let extents: Vec<_> =
        smolder_sparse::extents(&layer, 0..MIB).map(|extent| extent.unwrap().start).collect();
    assert_eq!(extents, [5 * 4096]);
    drop(layer);

    host.unmount();
    assert_eq!(host.sh("ls -A root"), "root.xfs\n");
    assert!(BackingFile::open(&host.config.root, &host.config.state).unwrap().is_none());
    host.sh("mkdir root/volumes; mount -t tmpfs x root/volumes");
    assert!(mount(&host.config).unwrap_err().to_string().contains("would hide it"));
    host.sh("umount root/volumes");
    mount(&host.config).unwrap();
    assert_eq!(host.migrate(), None);
    assert_eq!(host.sh(DESCRIBE), before);
    assert!(!is_unreachable(&host.config));
    host.sh("touch root/balloon; umount -l ../state/root.xfs");
    assert!(is_unreachable(&host.config));
}

#[test]
fn a_migration_that_was_killed_at_any_stage_is_finished_by_the_next() {
    let host = Host::new(4);
    host.sh(FILES);
    let before = host.sh(DESCRIBE);
    host.sh("echo half > root/root.xfs.tmp; mount -t tmpfs -o ro smolder-migration root");
    mount(&host.config).unwrap();
    assert_eq!(host.sh(DESCRIBE), before);
    assert_eq!(host.migrate(), None);
    assert_eq!(host.sh(DESCRIBE), before);

    host.unmount();
    host.sh("mv root/root.xfs root/root.xfs.copied; mkdir -p root/snapshots/half-removed");
    mount(&host.config).unwrap();
    assert_eq!(host.sh(DESCRIBE), before);
    host.unmount();
    assert_eq!(host.sh("ls -A root"), "root.xfs\n");
}

#[test]
fn a_root_that_cannot_be_moved_stays_as_it_is() {
    let mut host = Host::new(4);
    host.sh(FILES);
    let before = host.sh(DESCRIBE);
    for (script, undo, obstacle) in [
        ("touch root/notes", "rm root/notes", Obstacle::OtherEntry("notes".into())),
        ("mount -t tmpfs x root/drives", "umount root/drives", Obstacle::InUse),
        ("mkdir bound; mount --bind root/drives bound", "umount bound", Obstacle::InUse),
        ("mkdir -p ../state/sandboxes/default/a.sock", "rm -r ../state/sandboxes", Obstacle::InUse),
        ("fallocate -l 2G filler", "rm filler", Obstacle::NoRoom(smolder_config::Size(2304 * MIB))),
    ] {
        host.sh(script);
        assert_eq!(host.migrate(), Some(obstacle));
        host.sh(undo);
    }
    let mut user =
        Command::new("sleep").arg("60").current_dir(host.config.root.join("drives")).spawn().unwrap();
    assert_eq!(host.migrate(), Some(Obstacle::InUse));
    user.kill().and_then(|()| user.wait()).unwrap();

    let take_the_space = || drop(host.sh("fallocate -l 3G filler"));
    assert_eq!(migrate(&host.config, take_the_space).unwrap_err().kind(), io::ErrorKind::StorageFull);
    host.config.backing_file = false;
    assert_eq!(host.migrate(), Some(Obstacle::TurnedOff));
    assert_eq!(host.sh("ls -A root"), "drives\nreserve\nsnapshots\n");
    assert_eq!(host.sh(DESCRIBE), before);
}

#[test]
fn every_free_block_has_disk_space_however_the_file_has_been_resized() {
    let host = Host::migrated(12);
    let file = host.file();
    let mut random = fastrand::Rng::with_seed(1);
    for step in 0..30 {
        let bytes = random.u64(1..5000) * MIB;
        match random.u8(..4) {
            0 => file.grow_to_free(bytes).unwrap(),
            1 => file.shrink_to_free(bytes / 4 + 64 * MIB).unwrap(),
            2 => drop(host.sh(&format!("fallocate -l {} root/file-{} || true", bytes / 8, step % 5))),
            _ => drop(host.sh(&format!("rm -f root/file-{}", step % 5))),
        }
    }
    file.grow_to_free(GIB).unwrap();
    host.sh("fstrim root 2>/dev/null || true");
    host.assert_a_full_host_loses_no_write();

    // Without its balloon file, the filesystem would write to holes.
    file.grow_to_free(6 * GIB).unwrap();
    file.shrink_to_free(GIB).unwrap();
    host.sh("rm root/balloon");
    file.repair().unwrap();
    host.assert_a_full_host_loses_no_write();
}

#[test]
fn the_reserve_grows_the_file_as_far_as_the_host_has_room() {
    let host = Host::migrated(8);
    let reserve = Reserve::new(&host.config);
    assert!(reserve.free_bytes().unwrap() > 7 * GIB);
    let claims = [(); 2].map(|()| reserve.claim(2 * GIB).unwrap());
    assert!(reserve.has_room(4 * GIB));
    drop(claims);
    assert_eq!(host.file().claimed_bytes(), 0);
    assert!(!reserve.has_room(5 * GIB));
    reserve.check_free_space_for(5 * GIB).unwrap();
    host.sh("fallocate -l 5G root/large");
    let allocated_bytes = host.allocated_bytes();
    assert!(reserve.check_free_space_for(3 * GIB).is_err());
    assert_eq!(host.allocated_bytes(), allocated_bytes);
    assert!(!reserve.make_room(3 * GIB).unwrap());
    host.sh("fallocate -l 200M other-program");
}

#[test]
fn the_file_follows_writes_and_deletions_by_itself() {
    let host = Host::migrated(12);
    let (file, root) = (host.file(), host.config.root.clone());
    std::thread::spawn(move || keep_headroom(&file, &root, |error| panic!("{error}")));
    for name in 0..4 {
        eventually(|| host.file().free_bytes().unwrap() >= 2 * GIB);
        host.sh(&format!("fallocate -l 1500M root/{name}"));
    }
    assert!(host.allocated_bytes() > 6000 * MIB);
    host.sh("rm root/[0-3]");
    eventually(|| host.allocated_bytes() < 3 * GIB);
}

#[test]
fn a_file_that_is_mounted_out_of_sight_is_not_mounted_again() {
    let host = Host::migrated(4);
    let user = File::open(&host.config.root).unwrap();
    unmount(&host.config.root).unwrap();
    assert_eq!(mount(&host.config).unwrap_err().kind(), io::ErrorKind::ResourceBusy);
    drop(user);
    eventually(|| mount(&host.config).is_ok());
    let file = host.file();
    assert!(file.is_empty().unwrap());
    drop(file);
    // A process that another test is starting has a copy of every descriptor for a moment.
    eventually(|| host.file().remove(&host.config).is_ok());
    assert_eq!(host.sh("ls -A root ../state"), "../state:\n\nroot:\n");
}
