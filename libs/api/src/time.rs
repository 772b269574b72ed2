//! Times as the API stores and writes them.

use std::time::{Duration, SystemTime};

pub use smolder_store::time::now_millis;

pub fn millis_after(unix_millis: u64, seconds: u32) -> u64 {
    unix_millis + u64::from(seconds) * 1000
}

pub fn rfc3339(unix_millis: u64) -> String {
    humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + Duration::from_millis(unix_millis)).to_string()
}
