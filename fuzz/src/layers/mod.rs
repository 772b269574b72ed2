//! Tar streams become blobs, and those a disk, which a reader that shares no code with the writer then checks.
//!
//! A line is an entry, `TYPE|PATH|DATA OR TARGET|MODE|KEY=VALUE|...` with its PAX records last, or one of these:
//! `-` begins the next layer, `!|AT|BYTES` overwrites part of the last header, and `%|COUNT` cuts the stream short.
//! In a field, `~` is a newline, and `*` and a byte repeat the rest.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;

use smolder_erofs::{Error, Limits, blob_from_tar, check_chain, disk_from_blobs};

use crate::{fields, lines, number, patch};

const LIMITS: Limits = Limits { layer_bytes: 3 << 20, entries: 2100 };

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

fn expand(field: &[u8]) -> Vec<u8> {
    let bytes = match field {
        [b'*', count, rest @ ..] => rest.repeat(usize::from(*count).pow(2) / 16 / rest.len().max(4) * 2),
        _ => field.into(),
    };
    bytes.into_iter().map(|byte| if byte == b'~' { b'\n' } else { byte }).collect()
}

fn seal(header: &mut [u8]) {
    header[148..156].fill(b' ');
    patch(
        header,
        148,
        format!("{:06o}\0", header.iter().map(|&byte| u32::from(byte)).sum::<u32>()).as_bytes(),
    );
}

/// Returns where its header is.
fn append(tar: &mut Vec<u8>, kind: u8, [path, mode, link, data]: [&[u8]; 4]) -> usize {
    let (at, mut header) = (tar.len(), [0; 512]);
    let size = format!("{:o}", data.len());
    for (place, bytes) in [(0..100, path), (100..108, mode), (124..136, size.as_bytes()), (157..257, link)] {
        patch(&mut header[place], 0, bytes);
    }
    header[156] = kind;
    patch(&mut header, 257, b"ustar\x0000");
    seal(&mut header);
    tar.extend([&header, data].concat());
    tar.resize(tar.len().next_multiple_of(512), 0);
    at
}

fn pax_record(text: &[u8]) -> Vec<u8> {
    let length =
        (text.len() + 3..).find(|length| length.to_string().len() + text.len() + 2 == *length).unwrap();
    [format!("{length} ").as_bytes(), text, b"\n"].concat()
}

#[derive(Default)]
struct Image {
    tars: Vec<Vec<u8>>,
    /// Of every entry.
    contents: Vec<Vec<u8>>,
    /// Something may have changed where a file's data lies in the stream, or where the stream ends.
    is_bent: bool,
    /// The path and the mode of the last entry, if that is a file and no link or whiteout can have a say.
    last_file: Option<(Vec<u8>, u64)>,
}

impl Image {
    fn of(input: &[u8]) -> Self {
        let (mut image, mut tar, mut last, mut is_plain) = (Self::default(), Vec::new(), 0, true);
        for line in lines(input) {
            let [kind, path, text, mode, records] = fields(line);
            let (path, text) = (expand(path), expand(text));
            match *kind {
                [b'-'] => image.tars.push(std::mem::take(&mut tar)),
                [b'%'] => {
                    tar.truncate((tar.len() + 1024).saturating_sub(number(&path)));
                    image.is_bent = true;
                }
                [b'!'] => {
                    let Some(header) = tar.get_mut(last..last + 512) else { continue };
                    patch(header, number(&path), &text);
                    seal(header);
                    image.is_bent = true;
                }
                [kind] => {
                    let (link, data) =
                        if b"123456".contains(&kind) { (&text[..], &[][..]) } else { (&[][..], &text[..]) };
                    let long = [(&b"path="[..], &path[..]), (b"linkpath=", link)].into_iter();
                    let long =
                        long.filter(|(_, value)| value.len() > 100).map(|pair| [pair.0, pair.1].concat());
                    let given = records.split(|&byte| byte == b'|').filter(|record| !record.is_empty()).map(
                        |record| {
                            let (key, value) = record.split_at(
                                record.iter().position(|&byte| byte == b'=').map_or(0, |at| at + 1),
                            );
                            image.is_bent |= key.ends_with(b"size=");
                            [key, &expand(value)].concat()
                        },
                    );
                    let pax: Vec<_> = long.chain(given).flat_map(|record| pax_record(&record)).collect();
                    if !pax.is_empty() {
                        append(&mut tar, b'x', [b"", b"", b"", &pax]);
                    }
                    last = append(&mut tar, kind, [&path, mode, link, data]);
                    image.is_bent |= b"xS\0".contains(&kind);
                    is_plain &= b"013456".contains(&kind);
                    let has_plain_path = path
                        .split(|&byte| byte == b'/')
                        .all(|name| !name.is_empty() && name.iter().all(u8::is_ascii_alphanumeric));
                    let mode = str::from_utf8(mode)
                        .ok()
                        .filter(|mode| mode.len() < 5)
                        .and_then(|mode| u64::from_str_radix(mode, 8).ok());
                    let is_known = is_plain && kind == b'0' && records.is_empty() && has_plain_path;
                    image.last_file =
                        mode.filter(|_| is_known).map(|mode| ([b"/", &path[..]].concat(), mode & 0o7777));
                    image.contents.push(data.into());
                }
                _ => {}
            }
        }
        image.tars.push(tar);
        image
    }
}

pub fn run(input: &[u8]) -> bool {
    let (image, mut blobs) = (Image::of(input), Vec::new());
    for tar in image.tars.iter().take(8) {
        let [blob, twin] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        let summary = match blob_from_tar(&tar[..], &blob, LIMITS) {
            Err(error @ (Error::Read(_) | Error::Write(_) | Error::Damaged(_))) => panic!("{error}"),
            Err(_) => return false,
            Ok(summary) => summary,
        };
        assert!(summary.inodes <= u64::from(LIMITS.entries) + 1 && tar.len() as u64 <= LIMITS.layer_bytes);
        let (first, second) = tar.split_at(tar.len() / 3);
        blob_from_tar(first.chain(second), &twin, LIMITS).unwrap();
        let digest = |file: &File| smolder_sparse::digest(file, 0..file.metadata().unwrap().len()).unwrap();
        assert_eq!(digest(&blob), digest(&twin), "equal layers are equal files");
        blobs.push(blob);
        if !summary.links_down {
            check_chain(&[twin], LIMITS).expect("a layer that needs no other is an image");
        }
    }
    let disk = tempfile::tempfile().unwrap();
    let built = disk_from_blobs(&blobs, &disk, LIMITS);
    assert_eq!(built.is_ok(), check_chain(&blobs, LIMITS).is_ok());
    match built {
        Err(Error::Entry { .. } | Error::TooManyEntries(_)) => return false,
        built => built.unwrap(),
    }
    check_disk(&disk, &image, !image.is_bent && blobs.len() == image.tars.len());
    true
}

fn field(bytes: &[u8], at: usize, length: usize) -> usize {
    bytes[at..at + length].iter().rev().fold(0, |sum, &byte| sum << 8 | usize::from(byte))
}

/// Reads it by the offsets in Linux's `erofs_fs.h`.
fn check_disk(disk: &File, image: &Image, has_known_data: bool) {
    let read = |at: usize, length| {
        let mut bytes = vec![0; length];
        disk.read_exact_at(&mut bytes, at as u64).map(|()| bytes).unwrap()
    };
    let superblock = read(1024, 128);
    let (root, end, start) =
        (field(&superblock, 14, 2), field(&superblock, 36, 4), field(&superblock, 40, 4));
    assert_eq!(disk.metadata().unwrap().len(), end as u64 * 4096);
    let area = read(start * 4096, (end - start) * 4096);

    let (mut names, mut pending) = (HashMap::<usize, usize>::new(), vec![(root, root, Vec::new())]);
    let mut awaited = image.last_file.as_ref().filter(|_| has_known_data);
    while let Some((number, parent, path)) = pending.pop() {
        let inode = &area[number * 32..];
        let (mode, size, block) = (field(inode, 4, 2), field(inode, 8, 8), field(inode, 16, 4));
        let body = 64 + field(inode, 2, 2).checked_sub(1).map_or(0, |words| 12 + 4 * words);
        let mut at = 64 + 12;
        while at < body {
            assert!(matches!(inode[at + 1], 1 | 2 | 3 | 6), "a trusted attribute is on the disk");
            at += (4 + field(inode, at, 1) + field(inode, at + 2, 2)).next_multiple_of(4);
        }
        let is_inline = field(inode, 0, 2) >> 1 == 2;
        assert!(!is_inline || (number * 32 + body) % 4096 + size <= 4096, "inline data crosses a block");
        let data = || if is_inline { inode[body..body + size].into() } else { read(block * 4096, size) };
        match mode >> 12 {
            0o02 => assert_ne!(block, 0, "a whiteout is on the disk"),
            0o12 => assert!((1..4096).contains(&size) && !data().contains(&0)),
            0o10 => {
                assert!(
                    size as u64 <= LIMITS.layer_bytes
                        && (size == 0 || block > 0 && block + size.div_ceil(4096) <= start)
                );
                assert!(!has_known_data || image.contents.contains(&data()), "a file has data of no entry");
                if let Some((_, permissions)) = awaited.take_if(|last| last.0 == path) {
                    assert_eq!((mode as u64 & 0o7777, Some(&data())), (*permissions, image.contents.last()));
                }
            }
            0o04 => {
                let entries: Vec<_> = data().chunks(4096).flat_map(listing).collect();
                assert!(entries.is_sorted_by(|a, b| a.0 < b.0), "Linux could not search this directory");
                for (name, child) in entries {
                    assert!((1..256).contains(&name.len()) && !name.contains(&b'/'));
                    *names.entry(child).or_default() += 1;
                    match &name[..] {
                        b"." => assert_eq!(child, number),
                        b".." => assert_eq!(child, parent),
                        _ => pending.push((child, number, [&path, &b"/"[..], &name].concat())),
                    }
                }
            }
            kind => assert!(matches!(kind, 0o01 | 0o06)),
        }
    }
    assert_eq!(awaited, None, "the last file is missing");
    assert!(names.len() == field(&superblock, 16, 8) && names.len() <= LIMITS.entries as usize + 1);
    names.iter().for_each(|(number, &count)| assert_eq!(field(&area, number * 32 + 44, 4), count, "links"));
}

/// The names and inode numbers in a block of a directory.
fn listing(block: &[u8]) -> Vec<(Vec<u8>, usize)> {
    let count = field(block, 8, 2) / 12;
    let start = |n| if n < count { field(block, n * 12 + 8, 2) } else { block.len() };
    let name = |n| block[start(n)..start(n + 1)].iter().copied().take_while(|&byte| byte != 0).collect();
    (0..count).map(|n| (name(n), field(block, n * 12, 8))).collect()
}
