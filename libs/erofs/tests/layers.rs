//! Converts layers to blobs and disks, and checks the results with the kernel and `fsck.erofs`. These tests
//! need root.
//!
//! The comparison with containerd's overlayfs snapshotter is among the end-to-end tests.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::process::Command;

use smolder_erofs::{Error, Limits, Summary, blob_from_tar, check_chain, disk_from_blobs, layer_from_upper};
use tar::EntryType::{self, Directory, Link, Regular, Symlink};
use tempfile::TempDir;

const LIMITS: Limits = Limits { layer_bytes: 4 << 30, entries: 100_000 };

/// A temporary directory that holds files to archive, a chain of blobs, and a mount point.
struct Fixture {
    dir: TempDir,
    blobs: Vec<File>,
}

impl Fixture {
    fn new() -> Self {
        Self { dir: tempfile::tempdir().unwrap(), blobs: Vec::new() }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Runs a script in the fixture's directory, and returns its output.
    fn sh(&self, script: &str) -> Vec<u8> {
        let output = Command::new("bash").args(["-euc", script]).current_dir(&self.dir).output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    }

    fn sh_text(&self, script: &str) -> String {
        String::from_utf8(self.sh(script)).unwrap()
    }

    /// Has `write` make a blob, checks the blob with `fsck.erofs`, and puts it on top of the chain.
    fn add_blob(&mut self, write: impl FnOnce(&File) -> Result<Summary, Error>) -> &mut Self {
        let name = format!("blob{}", self.blobs.len());
        let blob = File::create_new(self.path(&name)).unwrap();
        write(&blob).unwrap();
        self.sh(&format!("${{SMOLDER_FSCK_EROFS:-fsck.erofs}} --extract {name}"));
        self.blobs.push(blob);
        self
    }

    fn add_layer(&mut self, tar: &[u8]) -> &mut Self {
        self.add_blob(|blob| blob_from_tar(tar, blob, LIMITS))
    }

    /// Merges the chain into a disk, and mounts the disk on the directory `m`.
    fn mount(&self) {
        disk_from_blobs(&self.blobs, &File::create_new(self.path("disk")).unwrap(), LIMITS).unwrap();
        self.sh(
            "${SMOLDER_FSCK_EROFS:-fsck.erofs} --extract disk && mkdir m && mount -t erofs -o ro,loop disk m",
        );
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg(self.path("m")).output();
    }
}

/// Returns an archive of entries, each given as its type, its path, and its content or link target. The paths
/// are written unchecked, so they can be ones that no real tar program would write.
fn tar(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for &(kind, path, text) in entries {
        let (data, link) = if kind.is_file() { (text, "") } else { ("", text) };
        builder.append_pax_extensions([("path", path.as_bytes()), ("linkpath", link.as_bytes())]).unwrap();
        let mut header = tar::Header::new_ustar();
        header.set_entry_type(kind);
        header.set_mode(0o750);
        header.set_size(data.len() as u64);
        header.set_cksum();
        builder.append(&header, data.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

/// Returns the message with which the conversion of `stream` fails.
fn error_message(stream: impl Read, limits: Limits) -> String {
    blob_from_tar(stream, &tempfile::tempfile().unwrap(), limits).unwrap_err().to_string()
}

#[test]
fn every_form_of_sparse_file_keeps_its_bytes_and_its_holes() {
    for format in ["--format=gnu", "--sparse-version=0.0", "--sparse-version=0.1", "--sparse-version=1.0"] {
        let mut fixture = Fixture::new();
        let file = File::create(fixture.path("sparse")).unwrap();
        (0..60).for_each(|n| file.write_all_at(format!("part {n}").as_bytes(), n * 1_000_003 + 5).unwrap());
        file.set_len(64 << 20).unwrap();
        let archive = fixture.sh(&format!("echo after > z; tar cS --format=posix {format} sparse z"));
        assert!(archive.len() < 1 << 20, "{format} did not make a sparse entry");
        fixture.add_layer(&archive).mount();
        fixture.sh("cmp sparse m/sparse && cmp z m/z");
        assert!(fs::metadata(fixture.path("disk")).unwrap().blocks() * 512 < 4 << 20, "{format}");
    }
}

#[test]
fn a_directory_comes_back_exactly_whether_archived_or_read_in_place() {
    let mut fixture = Fixture::new();
    fixture.sh(r#"mkdir -p s/big s/$(printf 'long%.0s' {1..60})/x; cd s
        for n in {1..700}; do echo $n > big/file-with-a-longer-name-$n; done
        head -c 3000000 /dev/urandom > random; : > empty; echo x > $'bad\xff\nname'; echo x > '!first'
        ln random again; ln -s $(printf 'x%.0s' {1..4090}) far; mkfifo pipe; mknod block b 259 70000
        chown 4000000000:3000000000 empty; chmod 4711 empty; touch -d '2101-01-01 00:00:00.123456789' empty
        setfattr -n user.binary -v 0x0a003d0a random; setfattr -n user.empty big; setcap cap_net_raw+ep random
        setfacl -m u:7:rx random; setfacl -d -m g:8:r big"#);
    let describe = |root| {
        format!(
            r"cd {root}; find . -mindepth 1 -printf '%p %y %m %U:%G %n %T@ %l\n' | sort
            find . -type f -exec sha256sum {{}} + | sort; stat -c %t:%T block; getfattr -dm- -e hex random big"
        )
    };
    let archive = fixture.sh("tar c --format=posix --xattrs --xattrs-include='*' --sort=name -C s . | cat");
    let source = fixture.path("s");
    let expected = fixture.sh(&describe("s"));

    fixture
        .add_blob(|blob| layer_from_upper(smolder_upper::Pieces::open(&[&source]).unwrap(), blob, LIMITS))
        .mount();
    assert_eq!(fixture.sh(&describe("m")).escape_ascii().to_string(), expected.escape_ascii().to_string());

    // GNU tar gives a hard link no attributes of its own, and containerd's chown then clears capabilities.
    fixture.sh("setcap -r s/random");
    let mut archived = Fixture::new();
    archived.add_layer(&archive).mount();
    assert_eq!(
        archived.sh(&describe("m")).escape_ascii().to_string(),
        fixture.sh(&describe("s")).escape_ascii().to_string()
    );
}

#[test]
fn a_file_archived_twice_is_there_once() {
    let mut fixture = Fixture::new();
    let archive = fixture.sh("echo text > foo; tar c foo foo");
    fixture.add_layer(&archive).mount();
    assert_eq!(fixture.sh_text("cat m/foo; stat -c %h m/foo"), "text\n1\n");
}

#[test]
fn a_hard_link_into_a_lower_layer_shares_its_inode_even_if_the_old_name_is_deleted() {
    let mut fixture = Fixture::new();
    fixture.add_layer(&tar(&[(Regular, "usr/a", "one"), (Link, "b", "usr/a"), (Symlink, "bin", "usr")]));
    fixture.add_layer(&tar(&[(Link, "c", "bin/a"), (Link, "d", "c"), (Regular, "usr/.wh.a", "")])).mount();
    assert_eq!(
        fixture.sh_text("cat m/d; echo; ls m/usr; stat -c '%h %i' m/[bcd] | uniq | cut -d' ' -f1"),
        "one\n3\n"
    );

    fixture.add_layer(&tar(&[(Link, "e", "usr/a")]));
    let error = check_chain(&fixture.blobs, LIMITS).unwrap_err().to_string();
    assert!(error.starts_with("\"usr/a\" is the target of a hard link"), "{error}");
}

#[test]
fn no_path_climbs_out_of_the_root() {
    let mut fixture = Fixture::new();
    let climbing = [
        (Regular, "../../a", "1"),
        (Regular, "/x/../../b", "2"),
        (Symlink, "up", "../../.."),
        (Regular, "up/c", "3"),
        (Link, "d", "../../up/../a"),
        (Directory, "..", ""),
    ];
    fixture.add_layer(&tar(&climbing)).mount();
    assert_eq!(fixture.sh_text("cd m; echo * $(cat a b c d) $(stat -c %a .)"), "a b c d up 1231 755\n");
}

#[test]
fn an_archive_may_be_empty_or_lack_its_end() {
    let whole = tar(&[(Regular, "a", "text")]);
    let mut fixture = Fixture::new();
    fixture.add_layer(&whole[..whole.len() - 1024 - 508]).add_layer(&[]).add_layer(&[0; 10240]).mount();
    assert_eq!(fixture.sh_text("ls m; cat m/a"), "a\ntext");
}

#[test]
fn the_deepest_path_works_and_needs_no_deep_stack() {
    let mut fixture = Fixture::new();
    let path = format!("{}f", "d/".repeat(2000));
    let blob = File::create_new(fixture.path("blob")).unwrap();
    let small_stack = std::thread::Builder::new().stack_size(128 << 10);
    std::thread::scope(|scope| {
        let work = || {
            blob_from_tar(&tar(&[(Regular, &path, "deep")])[..], &blob, LIMITS).unwrap();
            fixture.blobs = vec![blob.try_clone().unwrap(), blob.try_clone().unwrap()];
            disk_from_blobs(&fixture.blobs, &File::create_new(fixture.path("disk")).unwrap(), LIMITS)
                .unwrap();
        };
        small_stack.spawn_scoped(scope, work).unwrap();
    });
    assert_eq!(fixture.sh_text(&format!("mkdir m; mount -t erofs -o ro,loop disk m; cat m/{path}")), "deep");
}

#[test]
fn the_error_for_a_bad_entry_says_what_is_wrong() {
    let long_name = "n".repeat(256);
    let long_path = "d/".repeat(2049);
    for (entries, message) in [
        (
            &[(Regular, "a", ""), (Regular, "a/b", "")][..],
            "\"a/b\" lies under something that is not a directory",
        ),
        (&[(Symlink, "a", "a"), (Regular, "a/b", "")], "too many directories or symbolic links"),
        (&[(Directory, "a", ""), (Link, "b", "a")], "hard link"),
        (&[(Regular, "a", ""), (Regular, ".wh.a", "")], "deletes what the same layer adds"),
        (&[(Regular, "a/.wh...", "")], "not a valid whiteout"),
        (&[(Symlink, "a", "")], "symbolic link whose target is empty"),
        (&[(Regular, &long_name, "")], "longer than 255 bytes"),
        (&[(Regular, &long_path, "")], "longer than 4096 bytes"),
        (&[(EntryType::new(b'V'), "a", "")], "unknown entry type 'V'"),
    ] {
        let error = error_message(&tar(entries)[..], LIMITS);
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn bombs_are_refused_without_being_read_through() {
    let huge = |kind| {
        let mut header = tar::Header::new_gnu();
        header.set_path("bomb").unwrap();
        header.set_entry_type(kind);
        header.set_size(1 << 50);
        header.set_cksum();
        std::io::Cursor::new(*header.as_bytes()).chain(std::io::repeat(0))
    };
    assert!(error_message(huge(Regular), LIMITS).contains("limits.layer_size"));
    assert!(error_message(huge(EntryType::XHeader), LIMITS).contains("larger than 1 MiB"));
    assert!(
        error_message(std::io::repeat(0), Limits { layer_bytes: 1 << 20, ..LIMITS })
            .contains("limits.layer_size")
    );
    let omitted_parents = tar(&[(Regular, "a/b/c/d/e/f", "")]);
    assert!(
        error_message(&omitted_parents[..], Limits { entries: 5, ..LIMITS }).contains("limits.image_entries")
    );
}

#[test]
fn small_attributes_are_charged_for_the_memory_that_they_take() {
    let names: Vec<_> = (0..10_000).map(|n| format!("SCHILY.xattr.user.{n}")).collect();
    let mut builder = tar::Builder::new(Vec::new());
    builder.append_pax_extensions(names.iter().map(|name| (name.as_str(), &b"x"[..]))).unwrap();
    let mut header = tar::Header::new_ustar();
    header.set_size(0);
    builder.append_data(&mut header, "file", &[][..]).unwrap();
    // The attributes' names and values come to 45 MB, and take more than ten times that in memory.
    let error = error_message(&builder.get_ref().repeat(450)[..], LIMITS);
    assert!(error.contains("bytes of names, link targets and extended attributes"), "{error}");
}

#[test]
fn no_damage_to_an_archive_or_a_blob_causes_a_panic() {
    let mut random = fastrand::Rng::with_seed(5);
    let fixture = Fixture::new();
    let archives =
        ["--format=gnu", "--format=posix --mtime=@1 --pax-option=delete=?time --xattrs"].map(|format| {
            fixture.sh(&format!(
                "rm -rf s; mkdir -p s/d; cd s; echo a > d/f; ln d/f g; ln -s d l; setfattr -n user.a -v b d
            truncate -s 99999 h; echo x >> h; tar cS -b1 --sort=name {format} ."
            ))
        });
    let mut accepted = 0;
    let mut refused = 0;
    for archive in archives.iter().cycle().take(3000) {
        let mut archive = archive.clone();
        for _ in 0..random.u8(1..4) {
            let index = random.usize(..archive.len());
            archive[index] = random.choice([random.clone().u8(..), b'7', b'/', 0xff, 0]).unwrap();
            // The header's checksum is corrected, since otherwise no code after that check would be reached.
            let record = &mut archive[index / 512 * 512..][..512];
            if record[257..].starts_with(b"ustar") {
                let mut header = tar::Header::from_byte_slice(record).clone();
                header.set_cksum();
                record.copy_from_slice(header.as_bytes());
            }
        }
        let blob = tempfile::tempfile().unwrap();
        if blob_from_tar(&archive[..], &blob, LIMITS).is_err() {
            refused += 1;
            continue;
        }
        accepted += 1;
        let blobs = [blob];
        assert!(!matches!(check_chain(&blobs, LIMITS), Err(Error::Damaged(_))));
        let metadata = blobs[0].metadata().unwrap().len() - 4096;
        blobs[0].write_all_at(&[random.u8(..)], metadata + random.u64(..700)).unwrap();
        let _ = disk_from_blobs(&blobs, &tempfile::tempfile().unwrap(), LIMITS);
    }
    assert!(accepted > 300 && refused > 300, "{accepted} accepted, {refused} refused");
}

#[test]
fn a_truncated_blob_is_refused() {
    let mut fixture = Fixture::new();
    fixture.add_layer(&tar(&[(Regular, "a", "text")]));
    fixture.blobs[0].set_len(8192).unwrap();
    assert!(matches!(check_chain(&fixture.blobs, LIMITS), Err(Error::Damaged("its length is wrong"))));
}

/// Writes a file whose parts compress well, compress badly or are holes, in lengths around those of a block and of an extent.
fn write_mixed_file(path: &std::path::Path, random: &mut fastrand::Rng) {
    let file = File::create(path).unwrap();
    let mut offset = 0;
    for _ in 0..random.u8(..5) {
        let length = random.choice([1, 4096, 8192, 65536, 200_000]).unwrap() + random.usize(..3) - 1;
        let bytes = match random.u8(..4) {
            0 => Vec::from_iter(std::iter::repeat_with(|| random.u8(..)).take(length)),
            1 => Vec::new(),
            _ => (0..).flat_map(|line| format!("line {}\n", line % 500).into_bytes()).take(length).collect(),
        };
        file.write_all_at(&bytes, offset).unwrap();
        offset += length as u64;
    }
    file.set_len(offset).unwrap();
    let value = vec![7; random.usize(..9)];
    rustix::fs::fsetxattr(&file, "user.pad", &value, rustix::fs::XattrFlags::empty()).unwrap();
}

#[test]
fn random_stacks_give_the_same_trees_with_lz4() {
    for seed in 0..8 {
        let mut random = fastrand::Rng::with_seed(seed);
        let [mut plain, mut compressed] = [(); 2].map(|()| Fixture::new());
        for layer in 0..3 {
            let source = plain.path(&format!("source{layer}"));
            fs::create_dir(&source).unwrap();
            (0..25).for_each(|_| write_mixed_file(&source.join(random.u8(..50).to_string()), &mut random));
            plain.sh(&format!(
                "cd {source:?}; ln $(ls | head -1) link; yes | head -c 70000 > holes; truncate -s 9M holes"
            ));
            plain.add_blob(|blob| {
                layer_from_upper(smolder_upper::Pieces::open(&[&source]).unwrap(), blob, LIMITS)
            });
            let blob = plain.blobs.last().unwrap();
            if layer == seed % 4 {
                compressed.blobs.push(blob.try_clone().unwrap());
            } else {
                compressed.add_blob(|output| smolder_erofs::compress_blob(blob, output, LIMITS));
            }
        }
        let [(expected, plain_blocks), (found, compressed_blocks)] = [&plain, &compressed].map(|fixture| {
            fixture.mount();
            let script = "cd m; stat -c '%n %s %h' *; getfattr -d *; for f in *; do tail -c +70001 $f | sha1sum; done; sha1sum *";
            (fixture.sh_text(script), fs::metadata(fixture.path("disk")).unwrap().blocks())
        });
        assert_eq!(found, expected, "seed {seed}");
        assert!(
            compressed_blocks < plain_blocks * 9 / 10,
            "seed {seed}: {compressed_blocks} of {plain_blocks}"
        );
    }
}

#[test]
fn small_files_share_blocks_in_a_compressed_blob() {
    let [mut plain, mut compressed] = [(); 2].map(|()| Fixture::new());
    let contents: Vec<_> = (0..2000).map(|n| (format!("f{n}"), n.to_string().repeat(n % 400 + 1))).collect();
    for layer in contents.chunks(1000) {
        plain.add_layer(&tar(&Vec::from_iter(layer.iter().map(|(name, text)| (Regular, &**name, &**text)))));
        compressed
            .add_blob(|output| smolder_erofs::compress_blob(plain.blobs.last().unwrap(), output, LIMITS));
    }
    compressed.mount();
    for (name, text) in &contents {
        assert_eq!(&fs::read_to_string(compressed.path("m").join(name)).unwrap(), text);
    }
    let data_bytes: usize = contents.iter().map(|(_, text)| text.len()).sum();
    assert!(fs::metadata(compressed.path("disk")).unwrap().len() < data_bytes as u64 + 2000 * 150);
}
