//! Checksums of whole files. A JSON file has its checksum on a second line, and the checksum of any other
//! file goes into the snapshot's list. The memory file has a checksum for each page instead.
//!
//! Checksums reveal damage. They are no defence against someone who can write to the files.

use std::fs::File;
use std::io;

use rustix::fs::{XattrFlags, fgetxattr, fsetxattr};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// The attribute in which release 0.1.0 keeps a file's length and digest. It is still written, because a
/// shim of that release may be the one to merge a checkpoint.
const ATTRIBUTE: &str = "user.smolder.checksum";
const ATTRIBUTE_BYTES: usize = 8 + 32;

/// The checksum of a file that will never be written again.
#[derive(Serialize, Deserialize)]
pub struct Checksum {
    /// The file's length and the digest of its bytes, in hexadecimal.
    contents: String,
    /// The digest of where the file has data, if that matters. In a layer, a hole stands for an unchanged
    /// page, so a copy that fills holes or makes new ones is damaged although it has the same bytes.
    extents: Option<String>,
}

impl Checksum {
    /// Returns a checksum for which a hole is the same as written zeros.
    pub fn without_extents(self) -> Self {
        Self { extents: None, ..self }
    }
}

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

/// Returns a file's checksum, and the value for its attribute.
fn compute(file: &File) -> io::Result<(Checksum, Vec<u8>)> {
    let length = file.metadata()?.len();
    let mut extents = Sha256::new();
    let digest = smolder_sparse::digest_and_visit_extents(file, 0..length, |extent| {
        extents.update([extent.start, extent.end].map(u64::to_le_bytes).as_flattened());
    })?;
    let value = [&length.to_le_bytes()[..], &digest].concat();
    Ok((Checksum { contents: hex::encode(&value), extents: Some(hex::encode(extents.finalize())) }, value))
}

fn attribute(file: &File) -> Option<Vec<u8>> {
    let mut buffer = [0; ATTRIBUTE_BYTES];
    let length = fgetxattr(file, ATTRIBUTE, &mut buffer).ok()?;
    Some(buffer[..length].into())
}

/// Returns the checksum of a file that will never be written again, and sets the file's attribute.
/// Returns `None` if the file has an attribute already, and does not match it.
pub fn attach(file: &File) -> io::Result<Option<Checksum>> {
    let (checksum, value) = compute(file)?;
    if let Some(attached) = attribute(file) {
        return Ok((attached == value).then_some(checksum));
    }
    // The error is ignored, because the checksum in the list is the one that counts.
    let _ = fsetxattr(file, ATTRIBUTE, &value, XattrFlags::CREATE);
    Ok(Some(checksum))
}

/// Returns whether a file matches its `listed` checksum, or else its attribute, or has neither.
pub fn matches(file: &File, listed: Option<&Checksum>) -> io::Result<bool> {
    let Some(listed) = listed else {
        return attribute(file).map_or(Ok(true), |attached| Ok(attached == compute(file)?.1));
    };
    let (found, _) = compute(file)?;
    Ok(listed.contents == found.contents && (listed.extents.is_none() || listed.extents == found.extents))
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
            assert!(attach(&file).unwrap().is_some() && matches(&file, None).unwrap());

            damage(&file).unwrap();
            assert!(attach(&file).unwrap().is_none() && !matches(&file, None).unwrap());
        }
    }
}
