//! Checksums for what a snapshot has besides its memory, which has its own.
//!
//! They tell of damage, and are no defence against whoever can write to the files. A file that has
//! none is taken as it is.

use std::fs::File;
use std::io;

use rustix::fs::{XattrFlags, fgetxattr, fsetxattr};
use sha2::{Digest, Sha256};

/// It belongs to the inode, and so goes with every link to the file.
const ATTRIBUTE: &str = "user.smolder.checksum";

fn line_for(json: &[u8]) -> String {
    format!("\"sha256:{}\"\n", hex::encode(Sha256::digest(json)))
}

/// A line of JSON, and its checksum on a second.
pub fn append(json: &[u8]) -> Vec<u8> {
    [json, b"\n", line_for(json).as_bytes()].concat()
}

/// Returns the JSON, unless it has changed.
pub fn strip(text: &[u8]) -> Option<&[u8]> {
    match text.iter().position(|&byte| byte == b'\n') {
        Some(end) => Some(&text[..end]).filter(|json| text[end + 1..] == *line_for(json).as_bytes()),
        None => Some(text),
    }
}

fn of(file: &File) -> io::Result<Vec<u8>> {
    let length = file.metadata()?.len();
    Ok([&length.to_le_bytes()[..], &smolder_sparse::digest(file, 0..length)?].concat())
}

fn recorded(file: &File) -> Option<Vec<u8>> {
    let mut checksum = [0; 40];
    fgetxattr(file, ATTRIBUTE, &mut checksum).ok().map(|length| checksum[..length].into())
}

/// For a file that is never written again. One that has a checksum keeps it.
pub fn attach(file: &File) -> io::Result<()> {
    if recorded(file).is_none() {
        // A full disk is no reason to give up a snapshot that is whole.
        let _ = fsetxattr(file, ATTRIBUTE, &of(file)?, XattrFlags::CREATE);
    }
    Ok(())
}

pub fn matches(file: &File) -> io::Result<bool> {
    recorded(file).map_or(Ok(true), |checksum| Ok(checksum == of(file)?))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn no_changed_bit_and_no_cut_gives_other_json() {
        let json = br#"{"memory_mib":512}"#;
        let text = append(json);
        assert_eq!([strip(&text), strip(json)], [Some(&json[..]); 2]);
        let flips = (0..text.len() * 8).map(|bit| {
            let mut flipped = text.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            flipped
        });
        for damaged in flips.chain((0..text.len()).map(|length| text[..length].into())) {
            let parses = |kept: &&[u8]| serde_json::from_slice::<serde_json::Value>(kept).is_ok();
            assert!(strip(&damaged).filter(parses).is_none_or(|kept| kept == json), "{damaged:?}");
        }
    }

    #[test]
    fn a_file_that_was_altered_or_cut_stays_damaged() {
        let damages: [fn(&File) -> io::Result<()>; 2] =
            [|file| file.write_all_at(b"y", 5000), |file| file.set_len(8192)];
        for damage in damages {
            let file = tempfile::tempfile().unwrap();
            file.write_all_at(b"x", 5000).and(file.set_len(99_999)).and(attach(&file)).unwrap();
            assert!(matches(&file).unwrap());
            damage(&file).and(attach(&file)).unwrap();
            assert!(!matches(&file).unwrap());
        }
    }
}
