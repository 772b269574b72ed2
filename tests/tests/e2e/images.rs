//! Images through the snapshotter, with containerd's overlayfs as the reference.

use smolder_tests::container::unique;
use smolder_tests::host::{ROOT, Undo, list};
use smolder_tests::image::{Image, Layer};
use smolder_tests::layers::{LATEST_TIME, Stack, archive, entry};
use smolder_tests::shell::quote;
use smolder_tests::*;
use tar::EntryType::{Directory, Link, Regular};

const DESCRIBE: &str = include_str!("describe.py");

/// Mounts `image` with `snapshotter`, and describes each file under `/t`.
fn describe_on_host(image: &Image, snapshotter: &str) -> String {
    let mount_point = format!("/tmp/{}", unique("mount"));
    sh(&format!(
        "mkdir {mount_point}; ctr images mount --snapshotter {snapshotter} {} {mount_point}",
        image.name
    ));
    let _unmount = Undo(format!(
        "ctr images unmount --snapshotter {snapshotter} --rm {mount_point}; rmdir {mount_point}"
    ));
    sh(&format!("python3 -c {} {mount_point} t", quote(DESCRIBE)))
}

/// Asserts that two outputs of `describe.py` are equal.
///
/// containerd gives a directory that a layer omits the time of the unpacking, so such times are not compared.
#[track_caller]
fn assert_same_tree(expected: &str, actual: &str) {
    for (expected, actual) in expected.lines().zip(actual.lines()) {
        let [mut expected, actual] = [expected, actual].map(|line| line.split('\t').collect::<Vec<_>>());
        if expected[1].parse::<u64>().unwrap() / 1_000_000_000 > LATEST_TIME {
            expected[1] = actual[1];
        }
        assert_eq!(actual, expected);
    }
    assert_eq!(actual.lines().count(), expected.lines().count());
}

fn blobs() -> Vec<std::path::PathBuf> {
    list(format!("{ROOT}/blobs"))
}

/// Runs `fsck.erofs` on each blob that is not in `known`. There must be at least one.
fn fsck_new_blobs(known: &[std::path::PathBuf]) {
    let new: Vec<_> =
        blobs().iter().filter(|blob| !known.contains(blob)).map(|blob| blob.display().to_string()).collect();
    assert!(!new.is_empty());
    sh(&format!("for blob in {}; do fsck.erofs --extract $blob; done", new.join(" ")));
}

/// Returns a tar stream with one file.
fn file(path: &str, text: &str) -> Vec<u8> {
    archive(&[entry(Regular, path, 0o644, text)])
}

#[test]
fn random_layer_stacks_give_the_tree_that_overlayfs_gives() {
    tidy(|| {
        let first_seed = std::env::var("SEED").map_or(0, |seed| seed.parse().unwrap());
        let mut stacks: Vec<_> = (first_seed..first_seed + 30).map(Stack::new).collect();
        let layer = |compress: fn(&[u8]) -> Layer| {
            compress(&archive(&stacks.iter_mut().flat_map(Stack::next_layer).collect::<Vec<_>>()))
        };
        let layers = [Layer::gzip, Layer::plain, Layer::zstd, Layer::gzip, Layer::plain].map(layer);
        let image = Image::new(Some(PYTHON), &layers);
        let known = blobs();
        image.import("overlayfs").ok();
        image.import("smolder").ok();
        fsck_new_blobs(&known);

        let expected = describe_on_host(&image, "overlayfs");
        assert!(expected.lines().count() > 1000);
        assert_same_tree(&expected, &describe_on_host(&image, "smolder"));
        let in_guest =
            Runtime::Smolder.command("", &image.name, &format!("python3 -c {} / t", quote(DESCRIBE)));
        assert_same_tree(&expected, &sh(&in_guest));
    });
}

#[test]
fn omitted_parents_and_the_root_are_as_under_overlayfs() {
    tidy(|| {
        let mut private = entry(Directory, "a", 0o750, "");
        private.pax.push(("gid".into(), "42".into()));
        let lower = archive(&[entry(Directory, "./", 0o700, ""), private]);
        let image = Image::new(
            Some(BUSYBOX),
            &[Layer::gzip(&lower), Layer::plain(&[0; 1024]), Layer::gzip(&file("a/b/c", ""))],
        );
        // With `--local` an import goes through the diff service. The other tests use the transfer service.
        image.import_into("default", "--local --snapshotter overlayfs").ok();
        image.import_into("default", "--local --snapshotter smolder").ok();
        for runtime in [Runtime::Runc, Runtime::RuncOnSmolderSnapshots, Runtime::Smolder] {
            let seen = sh(&runtime.command(
                "--user 1000:42",
                &image.name,
                "stat -c '%n %a %u:%g' / /a /a/b; ls / | head -2",
            ));
            assert_eq!(seen, "/ 755 0:0\n/a 750 0:42\n/a/b 755 0:0\na\nbin", "{runtime:?}");
        }
    });
}

/// containerd's overlayfs snapshotter refuses both of these layers, so this test has no reference.
#[test]
fn a_file_archived_twice_and_a_link_into_a_lower_layer_work() {
    tidy(|| {
        let dir = tempfile::tempdir().unwrap();
        sh(&format!("cd {}; echo twice > foo; tar cf x.tar foo foo", dir.path().display()));
        let twice = std::fs::read(dir.path().join("x.tar")).unwrap();
        let links = archive(&[entry(Link, "bar", 0o644, "foo"), entry(Link, "baz", 0o644, "foo")]);
        let image = Image::new(Some(BUSYBOX), &[Layer::plain(&twice), Layer::plain(&links)]);
        let known = blobs();
        image.import("smolder").ok();
        fsck_new_blobs(&known);
        for runtime in [Runtime::RuncOnSmolderSnapshots, Runtime::Smolder] {
            let script = "cat baz; stat -c '%h %i' foo bar baz | uniq | cut -d' ' -f1";
            assert_eq!(sh(&runtime.command("", &image.name, script)), "twice\n3");
        }
    });
}

#[test]
fn an_image_of_127_layers_runs() {
    tidy(|| {
        let image = image::busybox_of_127_layers();
        for runtime in [Runtime::RuncOnSmolderSnapshots, Runtime::Smolder] {
            let script = "cat last; cat n/* | awk '{sum += $1} END {print sum}'";
            assert_eq!(sh(&runtime.command("", &image.name, script)), "126\n8001");
        }
    });
}

#[test]
fn a_committed_snapshot_becomes_a_blob_with_its_deletions() {
    tidy(|| {
        let known = blobs();
        let container = Container::named();
        let id = &container.id;
        let snapshots = "ctr snapshots --snapshotter smolder";
        let script = "echo new > /made; ln /made /again; rm /bin/vi; rm -r /etc; mkdir /etc; touch /etc/only";
        sh(&format!("{} {BUSYBOX} {id} sh -c {}", Runtime::RuncOnSmolderSnapshots.ctr_run(), quote(script)));
        let _undo = Undo(format!("umount /mnt; {snapshots} rm {id}-view {id}-layer"));
        sh(&format!(
            "{snapshots} commit {id}-layer {id}; {snapshots} view -t /mnt {id}-view {id}-layer | sh"
        ));
        assert_eq!(
            sh("cd /mnt; cat again; stat -c %h made; ls etc; ls bin | grep -xE 'vi|sh'"),
            "new\n2\nonly\nsh"
        );
        fsck_new_blobs(&known);
    });
}

#[test]
fn a_label_caps_the_upper_under_runc() {
    tidy(|| {
        let label = "--snapshotter-label containerd.io/snapshot/smolder.upper.size";
        let script = "head -c 9000000 /dev/zero > /big || stat -fc '%b %S %c' /";
        assert_eq!(
            Runtime::RuncOnSmolderSnapshots.run(&format!("{label}=8MiB"), script).ok(),
            "2048 4096 2048"
        );
        Runtime::RuncOnSmolderSnapshots
            .run(&format!("{label}=8TiB"), "true")
            .fails_with("must be from 1 MiB to 8 GiB");
    });
}

#[test]
fn a_path_that_climbs_out_stays_inside_as_under_overlayfs() {
    tidy(|| {
        let image =
            Image::new(Some(BUSYBOX), &[Layer::gzip(&file("../../../../../../../../escaped", "inside"))]);
        for (snapshotter, runtime) in [("overlayfs", Runtime::Runc), ("smolder", Runtime::Smolder)] {
            image.import(snapshotter).ok();
            assert_eq!(sh(&runtime.command("", &image.name, "cat /escaped")), "inside");
        }
        assert!(!std::path::Path::new("/escaped").exists());
    });
}

#[test]
fn a_compressed_image_runs_and_its_changed_files_reach_the_host_whole() {
    tidy(|| {
        let text = "a line that compresses well\n".repeat(9000);
        // The file `moved` is one compressed extent, which the kernel reports as it would an uncompressed file.
        let files = [
            entry(Regular, "kept", 0o644, &text),
            entry(Regular, "moved", 0o644, &text[..60_000]),
            entry(Regular, "small", 0o644, &text[..700]),
        ];
        let image = Image::new(Some(BUSYBOX), &[Layer::gzip(&archive(&files))]);
        let known = blobs();
        {
            let _restart = Undo("systemctl restart smolder-snapshotter".into());
            let _settings = host::with_settings("compression = 'LZ4'");
            sh("systemctl restart smolder-snapshotter");
            host::await_snapshotter();
            image.import("smolder").ok();
        }
        host::await_snapshotter();
        fsck_new_blobs(&known);
        assert!(sh(&format!("du -k {ROOT}/blobs/*-lz4.erofs | cut -f1")).parse::<u32>().unwrap() < 100);

        // A rename leaves the file's data in the image, from which the host's mount of the saved files must read it.
        let container = Runtime::Smolder.start_in(&image.name, "", "exec sleep infinity");
        container.exec("mv /moved /renamed; mv /small /packed; head -c 700 kept | cmp - packed").ok();
        container.cycle();
        let sums = container.exec("md5sum kept renamed packed").ok();
        let mount = format!("ctr snapshots --snapshotter smolder mounts /mnt {}", container.id);
        assert_eq!(
            sh(&format!(
                "eval \"$({mount})\"; trap 'cd /; umount /mnt' EXIT; cd /mnt; md5sum kept renamed packed"
            )),
            sums
        );
        assert!(
            sums.starts_with(&sh("md5sum < <(yes a line that compresses well | head -9000) | cut -c1-32"))
        );
    });
}
