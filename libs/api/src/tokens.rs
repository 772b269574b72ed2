//! The tokens that stand in for a key towards one sandbox.
//!
//! A token is the ID of a key, followed by a hash of that key and the sandbox's secret. It therefore needs no storage,
//! and stops working when its key is removed.

use rustix::rand::{GetRandomFlags, getrandom};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::keys::Key;
use crate::record::Record;

/// What a token allows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    /// Commands, files and ports.
    Access,
    /// Only ports.
    Traffic,
}

pub fn token(scope: Scope, key: &Key, record: &Record) -> String {
    format!("{}{}", key.id(), derive(&[&format!("{scope:?}"), key.hash(), &record.secret]))
}

/// Returns 32 hexadecimal digits that depend on every part.
pub fn derive(parts: &[&str]) -> String {
    hex::encode(&Sha256::digest(parts.join("\n"))[..16])
}

pub fn random_hex<const BYTES: usize>() -> String {
    let mut bytes = [0; BYTES];
    getrandom(&mut bytes, GetRandomFlags::empty()).expect("getrandom always fills a small buffer");
    hex::encode(bytes)
}

/// Compares two secrets in a time that does not depend on their contents.
pub fn are_equal(a: &str, b: &str) -> bool {
    a.as_bytes().ct_eq(b.as_bytes()).into()
}
