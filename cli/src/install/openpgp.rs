//! Verifies a message with a cleartext signature (RFC 4880, section 7), of the one kind that Debian's archive makes:
//! version 4, RSA and SHA-256. No tool for this is on every distribution.

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use num_bigint::BigUint;
use sha2::{Digest, Sha256};

const PUBLIC_EXPONENT: u32 = 65537;
/// The first byte of a signature packet whose length takes one byte, and of one whose length takes two.
const SHORT_PACKET: u8 = 0x88;
const LONG_PACKET: u8 = 0x89;
/// A signature's first fields: version 4, a text document, RSA and SHA-256.
const SIGNATURE_KIND: [u8; 4] = [4, 1, 1, 8];
/// The encoding of SHA-256's identifier in a signature (RFC 8017, section 9.2).
const SHA256_PREFIX: &str = "3031300d060960864801650304020105000420";

/// Returns the text of `message` if the key with this modulus has signed it. The modulus is in hexadecimal.
pub fn verify(message: &str, modulus: &str) -> Result<String> {
    let modulus = BigUint::from_bytes_be(&hex::decode(modulus.split_whitespace().collect::<String>())?);
    let (lines, packets) = split(message).context("it is not a signed message")?;
    let signed_text = lines.join("\r\n");
    let is_signed =
        signatures(&packets).any(|signature| is_valid(signature, &signed_text, &modulus) == Some(true));
    ensure!(is_signed, "it has no valid signature by the expected key");
    Ok(lines.join("\n"))
}

/// Returns the lines of the text, and the packets of the signatures.
fn split(message: &str) -> Option<(Vec<&str>, Vec<u8>)> {
    let (_headers, rest) = message.split_once("\n\n")?;
    let (text, armor) = rest.split_once("\n-----BEGIN PGP SIGNATURE-----")?;
    let lines = text
        .split('\n')
        .map(|line| line.strip_prefix("- ").unwrap_or(line).trim_end_matches([' ', '\t', '\r']));
    let encoded = armor.split_once("\n\n")?.1.lines().take_while(|line| !line.starts_with(['=', '-']));
    Some((lines.collect(), BASE64_STANDARD.decode(encoded.collect::<String>()).ok()?))
}

/// Returns the body of each signature packet.
fn signatures(mut packets: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let body;
        (body, packets) = match packets {
            [SHORT_PACKET, length, rest @ ..] => rest.split_at_checked((*length).into())?,
            [LONG_PACKET, rest @ ..] => split_counted(rest)?,
            _ => return None,
        };
        Some(body)
    })
}

/// Splits off a field that begins with its length in two bytes.
fn split_counted(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = bytes.split_first_chunk()?;
    rest.split_at_checked(u16::from_be_bytes(*length).into())
}

/// Returns `None` for a signature that is of another kind, or malformed.
fn is_valid(signature: &[u8], text: &str, modulus: &BigUint) -> Option<bool> {
    let (_hashed_subpackets, rest) = split_counted(signature.strip_prefix(&SIGNATURE_KIND)?)?;
    let hashed_fields = &signature[..signature.len() - rest.len()];
    let (_other_subpackets, rest) = split_counted(rest)?;
    // Two bytes of the digest and the number's length in bits come before the number itself.
    let number = BigUint::from_bytes_be(rest.get(4..)?);

    let trailer = [&[4, 0xff][..], &u32::try_from(hashed_fields.len()).ok()?.to_be_bytes()].concat();
    let digest = Sha256::digest([text.as_bytes(), hashed_fields, &trailer].concat());
    // The whole padded block is built and compared, so nothing in the signer's block is parsed.
    let identified_digest = format!("00{SHA256_PREFIX}{}", hex::encode(digest));
    let digits = usize::try_from(modulus.bits().div_ceil(8)).ok()? * 2;
    let block = format!("0001{identified_digest:f>width$}", width = digits.checked_sub(4)?);
    Some(number.modpow(&PUBLIC_EXPONENT.into(), modulus) == BigUint::parse_bytes(block.as_bytes(), 16)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A key that GnuPG made for this test, and a message that GnuPG signed with it.
    const KEY: &str = "D6C481E4C944961E4D05C8C71539A39695E06415C2A48EF1DACDC3DD139495167D11DB394EDE4E55A2A287
        CE634225EF251A50BE73A6B830A138C337166389500625C5DE83951FCD7EB5BD6D599DBDC8FEBFF835AE6D
        C6DCF590AAC80090D6F665CB799A64E281E28D8E3CC8EB79DFC6DB735159879219852181B02DE750A7C1";
    const MESSAGE: &str = "\
-----BEGIN PGP SIGNED MESSAGE-----
Hash: SHA256

Codename: test
- -dash
-----BEGIN PGP SIGNATURE-----

iLMEAQEIAB0WIQQv2cfkqYqZT2ZfkLxfGRYBv6AjgQUCazZSJAAKCRBfGRYBv6Aj
gYFLA/9mtp3mP/dx8NdZKl0503NJQ6tRj74Zx/pBZD/cqm2jftDVlYge+LTUDFTM
arAfHjmtru2TU3O4FqXtSiT8FslNvn0IjqDL1287MlQ9MajrqGnBxoZhcor0/lNG
6QdMZjhmBFf/cT8xnvZqrsHYmFd3BzubIglwXlsSCEHIIAwC1A==
=ffXq
-----END PGP SIGNATURE-----
";

    #[test]
    fn only_the_signed_text_is_returned() {
        assert_eq!(verify(MESSAGE, KEY).unwrap(), "Codename: test\n-dash");
        assert_eq!(verify(&format!("Before: 1\n{MESSAGE}After: 2\n"), KEY).unwrap(), "Codename: test\n-dash");
    }

    #[test]
    fn another_text_or_another_key_is_refused() {
        assert!(verify(&MESSAGE.replace("test", "tent"), KEY).is_err());
        assert!(verify(MESSAGE, include_str!("keys/trixie.hex")).is_err());
        assert!(verify(&MESSAGE[..MESSAGE.len() / 2], KEY).is_err());
    }
}
