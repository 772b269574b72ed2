//! Names, compresses and encrypts the objects of one tenant.
//!
//! Without a key, an ID is the SHA-256 of the contents, and an object is the byte `P` and an LZ4 block. With a key, an ID
//! is an HMAC, so that it reveals nothing. An object is then the byte `E`, a random nonce, and the LZ4 block under
//! ChaCha20-Poly1305, with a key that is derived from the ID. The LZ4 decoder has no unsafe code and a bounded output, so it
//! needs no parser process.

use std::fmt;

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::rand::{SystemRandom, generate};
use ring::{digest, hmac};
use serde::{Deserialize, Serialize};

const PLAIN: u8 = b'P';
const ENCRYPTED: u8 = b'E';
pub const ID_BYTES: usize = 32;
pub const DAMAGED: &str = "is damaged";

/// The operator's key.
pub type Key = [u8; 32];

/// The digest of an object's contents.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Id(#[serde(with = "hex")] pub [u8; ID_BYTES]);

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

#[derive(Clone)]
pub struct Codec(Option<TenantKeys>);

#[derive(Clone)]
struct TenantKeys {
    ids: hmac::Key,
    contents: hmac::Key,
}

impl TenantKeys {
    fn cipher(&self, id: Id) -> LessSafeKey {
        let key = UnboundKey::new(&CHACHA20_POLY1305, hmac::sign(&self.contents, &id.0).as_ref());
        LessSafeKey::new(key.expect("an HMAC has the length of a key"))
    }
}

/// Returns a bound on the length of an object whose contents have `bytes`.
pub fn max_object_bytes(bytes: usize) -> usize {
    1 + NONCE_LEN + lz4_flex::block::get_maximum_output_size(bytes) + CHACHA20_POLY1305.tag_len()
}

impl Codec {
    /// Each `kind` of object has keys of its own, so that a chunk whose contents a guest has chosen cannot pass for a manifest.
    pub fn new(key: Option<&Key>, tenant: &str, kind: &str) -> Self {
        Self(key.map(|key| {
            let key = hmac::Key::new(hmac::HMAC_SHA256, key);
            let derive = |purpose| {
                let derived =
                    hmac::sign(&key, format!("smolder-remote-1 {kind} {purpose} {tenant}").as_bytes());
                hmac::Key::new(hmac::HMAC_SHA256, derived.as_ref())
            };
            TenantKeys { ids: derive("ids"), contents: derive("contents") }
        }))
    }

    pub fn id(&self, contents: &[u8]) -> Id {
        let bytes = match &self.0 {
            Some(keys) => hmac::sign(&keys.ids, contents).as_ref().try_into(),
            None => digest::digest(&digest::SHA256, contents).as_ref().try_into(),
        };
        Id(bytes.expect("SHA-256 has 32 bytes"))
    }

    pub fn encode(&self, id: Id, contents: &[u8]) -> Vec<u8> {
        let mut block = lz4_flex::block::compress(contents);
        let Some(keys) = &self.0 else { return [&[PLAIN], &block[..]].concat() };
        let nonce: [u8; NONCE_LEN] =
            generate(&SystemRandom::new()).expect("the kernel has random bytes").expose();
        let sealed = keys.cipher(id).seal_in_place_append_tag(
            Nonce::assume_unique_for_key(nonce),
            Aad::empty(),
            &mut block,
        );
        sealed.expect("no object is too long for the cipher");
        [&[ENCRYPTED], &nonce[..], &block].concat()
    }

    /// Returns the contents of an object if they have this ID and at most `max_bytes`, and otherwise what is wrong.
    pub fn decode(&self, id: Id, object: &[u8], max_bytes: usize) -> Result<Vec<u8>, &'static str> {
        let mut sealed;
        let block = match (object.split_first(), &self.0) {
            (Some((&PLAIN, block)), None) => block,
            (Some((&ENCRYPTED, rest)), Some(keys)) => {
                let (nonce, ciphertext) = rest.split_first_chunk().ok_or(DAMAGED)?;
                sealed = ciphertext.to_vec();
                let opened = keys.cipher(id).open_in_place(
                    Nonce::assume_unique_for_key(*nonce),
                    Aad::empty(),
                    &mut sealed,
                );
                opened.or(Err("is damaged, or was encrypted with another key"))?
            }
            (Some((&PLAIN, _)), Some(_)) => return Err("is not encrypted, although remote.key_file is set"),
            (Some((&ENCRYPTED, _)), None) => return Err("is encrypted; set remote.key_file"),
            _ => return Err(DAMAGED),
        };
        let contents = lz4_flex::block::decompress(block, max_bytes).or(Err(DAMAGED))?;
        if self.id(&contents) == id { Ok(contents) } else { Err(DAMAGED) }
    }
}
