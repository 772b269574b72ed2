//! Helpers for reading a recipe. None of them fails, so that every input means something.

use std::str::FromStr;

/// Splits a recipe into its lines.
pub fn lines(input: &[u8]) -> impl Iterator<Item = &[u8]> {
    input.split(|&byte| byte == b'\n')
}

/// Splits a line at `|` into `N` fields. The last field has the rest of the line, and missing ones are empty.
pub fn fields<const N: usize>(line: &[u8]) -> [&[u8]; N] {
    let mut fields = line.splitn(N, |&byte| byte == b'|');
    std::array::from_fn(|_| fields.next().unwrap_or_default())
}

/// Parses a decimal field. A field that is no number is zero.
pub fn number<T: FromStr + Default>(field: &[u8]) -> T {
    str::from_utf8(field).ok().and_then(|digits| digits.parse().ok()).unwrap_or_default()
}

/// Overwrites `bytes` with as much of `replacement` as fits, from `offset` modulo the length of `bytes`.
pub fn patch(bytes: &mut [u8], offset: usize, replacement: &[u8]) {
    let offset = offset.checked_rem(bytes.len()).unwrap_or(0);
    for (old, new) in bytes[offset..].iter_mut().zip(replacement) {
        *old = *new;
    }
}
