//! The version of the host's kernel.

use std::io;

/// Returns whether the host runs at least this major and minor version of Linux.
pub fn is_at_least(version: [u32; 2]) -> bool {
    let uname = rustix::system::uname();
    let release = uname.release().to_string_lossy();
    release.split(['.', '-']).take(2).map_while(|number| number.parse::<u32>().ok()).ge(version)
}

/// Fails unless the host can mount a compressed layer, whose small files are EROFS fragments.
pub fn check_compression() -> io::Result<()> {
    let unsupported =
        || io::Error::new(io::ErrorKind::Unsupported, "compression = \"lz4\" needs Linux 6.1 or later");
    is_at_least([6, 1]).then_some(()).ok_or_else(unsupported)
}

#[test]
fn this_kernel_is_newer_than_an_old_one_and_older_than_a_future_one() {
    assert!(is_at_least([4, 99]) && !is_at_least([99, 0]));
}
