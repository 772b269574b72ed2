//! Checksums of whole files: a second line for a JSON file, and an extended attribute for any other.
//! The memory file has a checksum for each page instead.
//!
//! Checksums reveal damage. They are no defence against someone who can write to the files, and a file
//! that has no checksum is accepted as it is.

use std::fs::File;
use std::io;

use rustix::fs::{XattrFlags, fgetxattr, fsetxattr};
use sha2::{Digest, Sha256};

/// The attribute that holds a file's length and digest. It is the inode's, so every hard link has it.
const ATTRIBUTE: &str = "user.smolder.checksum";
const ATTRIBUTE_BYTES: usize = 8 + 32;

fn checksum_line(json: &[u8]) -> String {
    format!("\"sha256:{}\"\n", hex::encode(Sha256::digest(json)))
}

/// Returns one line of JSON, followed by its checksum on a second line.
pub fn append(json: &[u8]) -> Vec<u8> {
    [json, b"\n", checksum_line(json).as_bytes()].concat()
}

/// Returns the JSON in what [`append`] made, or `None` if the JSON does not match its checksum.
pub fn strip(text: &[u8]) -> Option<&[u8]> {
    let Some(end) = text.iter().position(|&byte| byte == b'\n') else { return Some(text) };
    let json = &text[..end];
    (text[end + 1..] == *checksum_line(json).as_bytes()).then_some(json)
}

fn compute(file: &File) -> io::Result<Vec<u8>> {
    let length = file.metadata()?.len();
    Ok([&length.to_le_bytes()[..], &smolder_sparse::digest(file, 0..length)?].concat())
}

fn recorded(file: &File) -> Option<Vec<u8>> {
    let mut buffer = [0; ATTRIBUTE_BYTES];
    let length = fgetxattr(file, ATTRIBUTE, &mut buffer).ok()?;
    Some(buffer[..length].into())
}

/// Attaches a checksum to a file that will never be written again. A file that has a checksum keeps it.
pub fn attach(file: &File) -> io::Result<()> {
    if recorded(file).is_none() {
        // The error is ignored, because a full disk is no reason to give up a snapshot that is whole.
        let _ = fsetxattr(file, ATTRIBUTE, &compute(file)?, XattrFlags::CREATE);
    }
    Ok(())
}

/// Returns whether a file matches its attached checksum, or has none.
pub fn matches(file: &File) -> io::Result<bool> {
    match recorded(file) {
        Some(checksum) => Ok(checksum == compute(file)?),
        None => Ok(true),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn no_flipped_bit_and_no_truncation_yields_other_json() {
        let json = br#"{"memory_mib":512}"#;
        let text = append(json);
        assert_eq!([strip(&text), strip(json)], [Some(&json[..]); 2]);

        let flips = (0..text.len() * 8).map(|bit| {
            let mut flipped = text.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            flipped
        });
        let truncations = (0..text.len()).map(|length| text[..length].into());
        let parses = |stripped: &&[u8]| serde_json::from_slice::<serde_json::Value>(stripped).is_ok();
        for damaged in flips.chain(truncations) {
            assert!(strip(&damaged).filter(parses).is_none_or(|stripped| stripped == json), "{damaged:?}");
        }
    }

    #[test]
    fn attaching_again_does_not_hide_a_write_or_a_truncation() {
        let damages: [fn(&File) -> io::Result<()>; 2] =
            [|file| file.write_all_at(b"y", 5000), |file| file.set_len(8192)];
        for damage in damages {
            let file = tempfile::tempfile().unwrap();
            file.write_all_at(b"x", 5000).unwrap();
            file.set_len(99_999).unwrap();
            attach(&file).unwrap();
            assert!(matches(&file).unwrap());

            damage(&file).unwrap();
            attach(&file).unwrap();
            assert!(!matches(&file).unwrap());
        }
    }
}
