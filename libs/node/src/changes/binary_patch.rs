//! Writes the body of git's patch for a binary file. It has each side whole, compressed and in base 85.

use std::io::Write;

use flate2::Compression;
use flate2::write::ZlibEncoder;
use sha1::{Digest, Sha1};

/// The digits of RFC 1924, which git uses.
const BASE85_DIGITS: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
/// Each line begins with its number of bytes, where the first of these letters means 1.
const LINE_LENGTHS: &[u8; 52] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

/// Returns the lines that follow a patch's modes. `None` is a file that does not exist.
///
/// The old content is there for `git apply --reverse`.
pub(super) fn render(old: Option<&[u8]>, new: Option<&[u8]>) -> String {
    let mut text = format!("index {}..{}\nGIT binary patch\n", object_id(old), object_id(new));
    for content in [new, old] {
        push_literal(&mut text, content.unwrap_or_default());
    }
    text
}

fn object_id(content: Option<&[u8]>) -> String {
    let Some(content) = content else { return "0".repeat(2 * Sha1::output_size()) };
    hex::encode(Sha1::new_with_prefix(format!("blob {}\0", content.len())).chain_update(content).finalize())
}

fn push_literal(text: &mut String, content: &[u8]) {
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
    let compressed =
        encoder.write_all(content).and_then(|()| encoder.finish()).expect("a vector takes any write");
    *text += &format!("literal {}\n", content.len());
    for line in compressed.chunks(LINE_LENGTHS.len()) {
        text.push(LINE_LENGTHS[line.len() - 1].into());
        for group in line.chunks(4) {
            let mut padded = [0; 4];
            padded[..group.len()].copy_from_slice(group);
            let number = u32::from_be_bytes(padded);
            let digit = |place| char::from(BASE85_DIGITS[(number / 85_u32.pow(place) % 85) as usize]);
            text.extend((0..5).rev().map(digit));
        }
        text.push('\n');
    }
    text.push('\n');
}
