//! Fuzzes the making of an image. Tar streams become blobs, the blobs become a disk, and a reader that shares
//! no code with the writer checks that disk.

mod disk;
mod image;

use std::fs::File;
use std::io::Read;

use smolder_erofs::{Error, Limits, blob_from_tar, check_chain, disk_from_blobs};

use self::disk::check_disk;
use self::image::Image;

const LIMITS: Limits = Limits { layer_bytes: 3 << 20, entries: 2100 };
const MAX_LAYERS: usize = 8;

pub fn seeds() -> Vec<Vec<u8>> {
    let acl = "\x02\0\0\0\x01\0\x07\0AAAA\x02\0\x05\0AAAA\x04\0\x05\0AAAA\x10\0\x05\0AAAA\x20\0\0\0AAAA";
    [
        "5|d||2755|gid=7\n0|d/f|text|644|SCHILY.xattr.user.a=b|mtime=1.5\n1|g|d/f\n2|l|d\n0|l/../h|*Zmore",
        "0|a/b/c|one\n0|a/x|two\n5|o\n0|o/p\n-\n1|y|a/x\n0|a/.wh.x\n0|o/.wh..wh..opq\n0|a/b/d|three|600",
        &format!("5|d||750|SCHILY.xattr.system.posix_acl_default={acl}\n0|d/e/f\n-\n6|d/e/g\n5|d/e"),
        "3|c\n!|329|7\n4|b||0|uid=4294967294|SCHILY.xattr.trusted.a=b|SCHILY.xattr.security.a=*zb\n%|1024",
        "0|s|abcd|0|GNU.sparse.size=2000000|GNU.sparse.map=5,2,1500000,2|GNU.sparse.name=t",
        "0|s|1~9~0~|0|GNU.sparse.major=1|GNU.sparse.realsize=99|size=512",
        "S|s|ab\n!|386|00000000005\x0000000000002\n!|483|77\nL|x|*(long/\nK|x|*Zto/\n2|s\ng|x|y\n0|*(n|z",
    ]
    .map(Vec::from)
    .into()
}

pub fn run(input: &[u8]) -> bool {
    let image = Image::from_recipe(input);
    let blobs: Option<Vec<_>> = image.tars.iter().take(MAX_LAYERS).map(|tar| make_blob(tar)).collect();
    let Some(blobs) = blobs else { return false };

    let disk = tempfile::tempfile().unwrap();
    let built = disk_from_blobs(&blobs, &disk, LIMITS);
    assert_eq!(built.is_ok(), check_chain(&blobs, LIMITS).is_ok());
    match built {
        Err(Error::Entry { .. } | Error::TooManyEntries(_)) => return false,
        built => drop(built.unwrap()),
    }
    let has_known_data = !image.is_malformed && blobs.len() == image.tars.len();
    check_disk(&disk, has_known_data.then_some(&image), LIMITS);
    true
}

/// Converts a layer, and checks that the result does not depend on how the stream is split into reads.
/// Returns `None` if the layer is refused.
fn make_blob(tar: &[u8]) -> Option<File> {
    let blob = tempfile::tempfile().unwrap();
    let summary = match blob_from_tar(tar, &blob, LIMITS) {
        Err(error @ (Error::Read(_) | Error::Write(_) | Error::Damaged(_))) => panic!("{error}"),
        result => result.ok()?,
    };
    assert!(summary.inodes <= u64::from(LIMITS.entries) + 1 && tar.len() as u64 <= LIMITS.layer_bytes);

    let second_blob = tempfile::tempfile().unwrap();
    let (start, rest) = tar.split_at(tar.len() / 3);
    blob_from_tar(start.chain(rest), &second_blob, LIMITS).unwrap();
    let digest = |file: &File| smolder_sparse::digest(file, 0..file.metadata().unwrap().len()).unwrap();
    assert_eq!(digest(&blob), digest(&second_blob), "equal layers must give equal files");
    if !summary.has_lower_links {
        check_chain(&[second_blob], LIMITS).expect("a layer that needs no other is an image");
    }
    Some(blob)
}
