//! Stores a plain directory as one file, in the format `smolder-directory-1`, and fills a directory from such a file.
//!
//! The file is that name and a newline, and then the directory's pieces, each after its length in four little-endian bytes. A length
//! of zero ends it. An archive may have come from a bucket, so it can make nothing that a container could not have made in a share.

use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;

use prost::Message;
use rustix::fs::FileType;
use smolder_proto::{Entry, Piece, piece};

use crate::applier::Applier;
use crate::pieces::Pieces;
use crate::resolver::is_whiteout;

const FORMAT: &[u8; 20] = b"smolder-directory-1\n";
/// No piece of a real directory is nearly as large.
const MAX_PIECE_BYTES: u32 = 8 << 20;
/// The extended attributes that belong to a file's owner. The others, such as an SELinux label, are the node's.
const OWNERS_XATTRS: [&[u8]; 3] = [b"user.", b"system.posix_acl_", b"security.capability"];

fn belongs_to_node(xattr: &[u8]) -> bool {
    !OWNERS_XATTRS.iter().any(|prefix| xattr.starts_with(prefix))
}

/// Writes the archive of `dir`. Devices are left out, since only the node can have made them, and no container can open them.
pub fn write(dir: &Path, mut output: impl Write) -> io::Result<()> {
    output.write_all(FORMAT)?;
    for piece in Pieces::open(&[dir])? {
        let piece = piece?;
        if matches!(&piece.kind, Some(piece::Kind::Entry(entry)) if is_device(entry)) {
            continue;
        }
        let bytes = piece.encode_to_vec();
        output.write_all(&u32::try_from(bytes.len()).map_err(io::Error::other)?.to_le_bytes())?;
        output.write_all(&bytes)?;
    }
    output.write_all(&[0; 4])?;
    output.flush()
}

/// Writes an archive's files into `dir`. A directory that exists is kept, because it may be the source of a mount.
pub fn extract(mut input: impl Read, dir: &Path) -> io::Result<()> {
    let mut format = [0; FORMAT.len()];
    input.read_exact(&mut format)?;
    if format != *FORMAT {
        return Err(damaged());
    }
    let mut applier = Applier::for_directory(dir).preserving(belongs_to_node);
    let mut depths = 0..1;
    while let Some(mut piece) = read_piece(&mut input)? {
        match &mut piece.kind {
            Some(piece::Kind::Entry(entry)) => {
                let kind = FileType::from_raw_mode(entry.mode);
                if !depths.contains(&entry.depth) || !is_valid(entry, kind) {
                    return Err(damaged());
                }
                depths = 1..entry.depth + 1 + u32::from(kind.is_dir());
                entry.xattrs.retain(|xattr| !belongs_to_node(&xattr.name));
            }
            Some(piece::Kind::Xattr(xattr)) if belongs_to_node(&xattr.name) => continue,
            _ => {}
        }
        applier.apply(piece)?;
    }
    applier.finish()
}

fn is_valid(entry: &Entry, kind: FileType) -> bool {
    let is_name = !matches!(&entry.name[..], b"" | b"." | b"..") && !entry.name.contains(&b'/');
    if entry.depth == 0 { kind.is_dir() } else { is_name && !is_device(entry) }
}

/// A whiteout does not count, because a container makes those when it keeps an overlay's upper in the directory.
fn is_device(entry: &Entry) -> bool {
    let kind = FileType::from_raw_mode(entry.mode);
    matches!(kind, FileType::BlockDevice | FileType::CharacterDevice | FileType::Unknown)
        && !is_whiteout(entry)
}

fn read_piece(input: &mut impl Read) -> io::Result<Option<Piece>> {
    let mut length = [0; 4];
    input.read_exact(&mut length)?;
    let mut bytes = match u32::from_le_bytes(length) {
        0 => return Ok(None),
        length @ ..=MAX_PIECE_BYTES => vec![0; length as usize],
        _ => return Err(damaged()),
    };
    input.read_exact(&mut bytes)?;
    Piece::decode(&bytes[..]).map(Some).map_err(|_| damaged())
}

fn damaged() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "the archive is damaged, or has a device")
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::{MetadataExt, symlink};
    use std::os::unix::net::UnixListener;

    use super::*;

    fn archive(dir: &Path) -> Vec<u8> {
        let mut bytes = Vec::new();
        write(dir, &mut bytes).unwrap();
        bytes
    }

    #[test]
    fn a_directory_comes_back_whole_and_keeps_the_directories_that_exist() {
        let [source, target] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let [source, target] = [source.path(), target.path()];
        fs::create_dir_all(source.join("a/b")).unwrap();
        fs::write(source.join("a/b/.wh.file"), vec![7; 3 << 20]).unwrap();
        fs::hard_link(source.join("a/b/.wh.file"), source.join("link")).unwrap();
        symlink("/etc/passwd", source.join("symlink")).unwrap();
        UnixListener::bind(source.join("socket")).unwrap();
        rustix::fs::mknodat(rustix::fs::CWD, source.join("whiteout"), FileType::CharacterDevice, 0.into(), 0)
            .unwrap();
        fs::create_dir(target.join("a")).unwrap();
        let inode = target.join("a").metadata().unwrap().ino();

        extract(&archive(source)[..], target).unwrap();
        assert!(archive(target) == archive(source));
        assert!(target.join("whiteout").exists());
        assert_eq!(target.join("a").metadata().unwrap().ino(), inode);
    }

    #[test]
    fn a_forged_archive_leaves_no_directory_and_makes_no_device() {
        let entry = |depth, name: &str, mode| Entry { depth, name: name.into(), mode, ..Entry::default() };
        for forged in [
            entry(1, "..", 0o40755),
            entry(1, "../file", 0o100644),
            entry(1, "disk", 0o60666),
            entry(2, "skipped", 0o100644),
            entry(0, "", 0o40755),
        ] {
            let mut bytes = FORMAT.to_vec();
            for entry in [entry(0, "", 0o40755), forged] {
                let piece = Piece { kind: Some(piece::Kind::Entry(entry.into())) }.encode_to_vec();
                bytes.extend(u32::try_from(piece.len()).unwrap().to_le_bytes().into_iter().chain(piece));
            }
            bytes.extend([0; 4]);
            let dir = tempfile::tempdir().unwrap();
            assert_eq!(extract(&bytes[..], dir.path()).unwrap_err().kind(), ErrorKind::InvalidData);
            assert_eq!(dir.path().read_dir().unwrap().count(), 0);
        }
    }
}
