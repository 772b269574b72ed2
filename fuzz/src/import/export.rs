//! Builds an export from a recipe. Each line of the recipe is one of these:
//!
//! | Line | Effect |
//! |---|---|
//! | `/POINTER\|JSON` | Replaces the value at this JSON pointer in the header |
//! | `p\|LENGTH\|BYTE` | Appends a part that is filled with one byte |
//! | `r\|PAGE\|PAGES\|BYTE` | Appends a run of pages that are filled with one byte |
//! | `!\|OFFSET\|BYTES` | Overwrites the frame's contents before they are compressed |
//! | `z\|OFFSET\|BYTES` | Overwrites the compressed file |
//! | `%\|COUNT` | Cuts this many bytes off the end of the file |

use std::io::Write;
use std::sync::OnceLock;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use smolder_config::{Config, MIB};
use smolder_vm_snapshot::{Manifest, Record};

use crate::recipe::{fields, lines, number, patch};

/// The contents of the image disk that an export asks for, unless its recipe changes the header.
pub const IMAGE_DISK: &str = "disk";
/// The size of the parts, after which the rest of a recipe adds no more.
const MAX_PARTS_BYTES: usize = 4 << 20;

/// An export, which may be damaged.
pub struct Export {
    pub file: Vec<u8>,
    /// What was compressed into the file's zstd frame.
    pub contents: Vec<u8>,
}

impl Export {
    pub fn from_recipe(recipe: &[u8], config: &Config) -> Self {
        let steps: Vec<[_; 4]> = lines(recipe).map(fields).collect();
        let steps_of = |command: &'static [u8]| steps.iter().filter(move |step| step[0] == command);

        let mut contents = frame_contents(&steps, valid_header(config));
        for [_, offset, bytes, _] in steps_of(b"!") {
            patch(&mut contents, number(offset), bytes);
        }
        let mut file = compress(&contents);
        for [_, offset, bytes, _] in steps_of(b"z") {
            patch(&mut file, number(offset), bytes);
        }
        for [_, count, ..] in steps_of(b"%") {
            file.truncate(file.len().saturating_sub(number(count)));
        }
        Self { file, contents }
    }
}

/// Returns the header of a guest with 128 MiB of memory, which this host can load.
fn valid_header(config: &Config) -> Value {
    // Making a manifest runs the program that stands in for Firecracker, so it is done only once.
    static MANIFEST: OnceLock<Manifest> = OnceLock::new();
    let manifest = MANIFEST.get_or_init(|| {
        let vm_size = config.vm_size(&config.defaults, None, None).unwrap();
        Manifest::new(&config.paths.firecracker, &vm_size, 1, [0, 0]).unwrap()
    });
    let mut record = Record::default();
    record.guest.upper_bytes = 16 * MIB;
    record.guest.upper_inodes = 64;
    let mut header = json!({
        "name": "a", "record": record, "manifest": manifest, "page_bytes": MIB, "stores": [],
        "map": {"record_bytes": 0, "mark_at": 0, "mark": 0, "order_at": 0, "blocks": []},
        "disk_sha256": hex::encode(Sha256::digest(IMAGE_DISK)),
    });
    header["manifest"]["memory_mib"] = 128.into();
    header
}

/// Carries out the steps that change the header and add parts, and returns the header with those parts.
fn frame_contents(steps: &[[&[u8]; 4]], mut header: Value) -> Vec<u8> {
    let mut parts = Vec::new();
    for step in steps {
        match *step {
            _ if parts.len() > MAX_PARTS_BYTES => break,
            [b"p", length, byte, _] => {
                parts.extend(part(&vec![number(byte); number::<usize>(length).min(3 << 20)]))
            }
            [b"r", first_page, pages, byte] => {
                // A valid run has at most 256 pages.
                parts.extend(part(&vec![number(byte); number::<usize>(pages).min(257) * 4096]));
                parts.extend(number::<u64>(first_page).wrapping_mul(4096).to_le_bytes());
            }
            [pointer, json, ..] => {
                if let Some(target) =
                    str::from_utf8(pointer).ok().and_then(|pointer| header.pointer_mut(pointer))
                    && let Ok(value) = serde_json::from_slice(json)
                {
                    *target = value;
                }
            }
        }
    }
    [part(header.to_string().as_bytes()), parts].concat()
}

/// Returns `bytes` after their length.
fn part(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_le_bytes(), bytes].concat()
}

fn compress(contents: &[u8]) -> Vec<u8> {
    let mut frame = zstd::Encoder::new(b"smolder-export-1\n".to_vec(), 1).unwrap();
    frame.include_checksum(true).unwrap();
    frame.write_all(contents).unwrap();
    frame.finish().unwrap()
}
