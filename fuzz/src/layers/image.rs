//! Builds the tar streams of an image from a recipe. Each line of the recipe is one of these:
//!
//! | Line | Effect |
//! |---|---|
//! | `TYPE\|PATH\|DATA OR TARGET\|MODE\|KEY=VALUE\|...` | Appends an entry. The last fields are its PAX records |
//! | `-` | Begins the next layer |
//! | `!\|OFFSET\|BYTES` | Overwrites a part of the last header, and repairs its checksum |
//! | `%\|COUNT` | Cuts the stream short, by `COUNT` less the 1024 bytes of an end marker |
//!
//! In a field, `~` stands for a newline. A field that begins with `*` and one more byte is the rest of the
//! field repeated, the more often the larger that byte is.

use crate::recipe::{fields, lines, number, patch};

const BLOCK_BYTES: usize = 512;
/// The longest path or link target that fits in a header.
const MAX_NAME_BYTES: usize = 100;
/// The types of entry that have a link target, or nothing, in place of data.
const TYPES_WITHOUT_DATA: &[u8] = b"123456";
/// The types of entry that cannot change the path at which a later entry ends up.
const SIMPLE_TYPES: &[u8] = b"013456";
/// The types of entry after which a file's data may not be the bytes that the recipe gave.
const TYPES_THAT_MOVE_DATA: &[u8] = b"xS\0";

/// The layers of an image, and what is known of the files that they must give.
#[derive(Default)]
pub struct Image {
    pub tars: Vec<Vec<u8>>,
    /// The data of every entry.
    pub contents: Vec<Vec<u8>>,
    /// Whether something may have changed where a file's data lies in a stream, or where a stream ends.
    pub is_malformed: bool,
    /// The absolute path and the permissions of the last entry, if that is a regular file and no symbolic
    /// link or whiteout can affect it.
    pub last_file: Option<(Vec<u8>, u64)>,
}

/// An image, with the state of its last layer while that is being built.
#[derive(Default)]
struct Builder {
    image: Image,
    tar: Vec<u8>,
    /// The offset, in `tar`, of the last entry's header.
    last_header: usize,
    /// Whether any entry so far has had a type that is not among [`SIMPLE_TYPES`].
    has_complex_entry: bool,
}

impl Image {
    pub fn from_recipe(recipe: &[u8]) -> Self {
        let mut builder = Builder::default();
        for line in lines(recipe) {
            let [command, first, second, mode, records] = fields(line);
            let first = expand(first);
            let second = expand(second);
            match *command {
                [b'-'] => builder.finish_layer(),
                [b'%'] => builder.truncate(number(&first)),
                [b'!'] => builder.patch_header(number(&first), &second),
                [kind] => builder.add_entry(kind, &first, &second, mode, records),
                _ => {}
            }
        }
        builder.finish_layer();
        builder.image
    }
}

impl Builder {
    fn finish_layer(&mut self) {
        self.image.tars.push(std::mem::take(&mut self.tar));
    }

    fn truncate(&mut self, count: usize) {
        self.tar.truncate((self.tar.len() + 2 * BLOCK_BYTES).saturating_sub(count));
        self.image.is_malformed = true;
    }

    fn patch_header(&mut self, offset: usize, bytes: &[u8]) {
        if let Some(header) = self.tar.get_mut(self.last_header..self.last_header + BLOCK_BYTES) {
            patch(header, offset, bytes);
            set_checksum(header);
            self.image.is_malformed = true;
        }
    }

    fn add_entry(&mut self, kind: u8, path: &[u8], data_or_target: &[u8], mode: &[u8], records: &[u8]) {
        let (target, data): (&[u8], &[u8]) =
            if TYPES_WITHOUT_DATA.contains(&kind) { (data_or_target, b"") } else { (b"", data_or_target) };
        let pax = self.pax_records(path, target, records);
        if !pax.is_empty() {
            self.append(b'x', b"", b"", b"", &pax);
        }
        self.last_header = self.tar.len();
        self.append(kind, path, mode, target, data);

        self.has_complex_entry |= !SIMPLE_TYPES.contains(&kind);
        let is_predictable =
            !self.has_complex_entry && kind == b'0' && records.is_empty() && is_simple_path(path);
        self.image.last_file = parse_permissions(mode)
            .filter(|_| is_predictable)
            .map(|permissions| ([b"/", path].concat(), permissions));
        self.image.is_malformed |= TYPES_THAT_MOVE_DATA.contains(&kind);
        self.image.contents.push(data.into());
    }

    /// Encodes the PAX records of an entry: those for a long path or target, and then the recipe's `records`.
    fn pax_records(&mut self, path: &[u8], target: &[u8], records: &[u8]) -> Vec<u8> {
        let mut pax = Vec::new();
        for (key, name) in [(&b"path="[..], path), (b"linkpath=", target)] {
            if name.len() > MAX_NAME_BYTES {
                pax.extend(pax_record(key, name));
            }
        }
        for record in records.split(|&byte| byte == b'|').filter(|record| !record.is_empty()) {
            let value_start = record.iter().position(|&byte| byte == b'=').map_or(0, |equals| equals + 1);
            let (key, value) = record.split_at(value_start);
            self.image.is_malformed |= key.ends_with(b"size=");
            pax.extend(pax_record(key, &expand(value)));
        }
        pax
    }

    /// Appends a ustar header and its padded data.
    fn append(&mut self, kind: u8, path: &[u8], mode: &[u8], target: &[u8], data: &[u8]) {
        let mut header = [0; BLOCK_BYTES];
        patch(&mut header[0..100], 0, path);
        patch(&mut header[100..108], 0, mode);
        patch(&mut header[124..136], 0, format!("{:o}", data.len()).as_bytes());
        header[156] = kind;
        patch(&mut header[157..257], 0, target);
        patch(&mut header, 257, b"ustar\x0000");
        set_checksum(&mut header);
        self.tar.extend(header);
        self.tar.extend(data);
        self.tar.resize(self.tar.len().next_multiple_of(BLOCK_BYTES), 0);
    }
}

/// Carries out a field's `*` and `~`.
fn expand(field: &[u8]) -> Vec<u8> {
    let bytes = match field {
        [b'*', count, rest @ ..] => rest.repeat(usize::from(*count).pow(2) / 16 / rest.len().max(4) * 2),
        _ => field.into(),
    };
    bytes.into_iter().map(|byte| if byte == b'~' { b'\n' } else { byte }).collect()
}

fn set_checksum(header: &mut [u8]) {
    header[148..156].fill(b' ');
    let checksum: u32 = header.iter().map(|&byte| u32::from(byte)).sum();
    patch(header, 148, format!("{checksum:06o}\0").as_bytes());
}

/// Encodes `LENGTH KEY=VALUE\n`, where `key` has its `=` already. The length counts its own digits too.
fn pax_record(key: &[u8], value: &[u8]) -> Vec<u8> {
    let without_digits = key.len() + value.len() + 2;
    let length =
        (without_digits + 1..).find(|length| length.to_string().len() + without_digits == *length).unwrap();
    [format!("{length} ").as_bytes(), key, value, b"\n"].concat()
}

/// Returns whether each component of a relative path is only letters and digits.
fn is_simple_path(path: &[u8]) -> bool {
    path.split(|&byte| byte == b'/')
        .all(|name| !name.is_empty() && name.iter().all(u8::is_ascii_alphanumeric))
}

/// Parses a mode of up to four octal digits.
fn parse_permissions(mode: &[u8]) -> Option<u64> {
    let digits = str::from_utf8(mode).ok().filter(|digits| digits.len() <= 4)?;
    Some(u64::from_str_radix(digits, 8).ok()? & 0o7777)
}
