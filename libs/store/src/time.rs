//! Times as Smolder's records hold them: in milliseconds since the Unix epoch.

use std::time::SystemTime;

/// Returns `time` in milliseconds since the Unix epoch.
pub fn unix_millis(time: SystemTime) -> u64 {
    let since_epoch = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    since_epoch.as_millis().try_into().unwrap_or(u64::MAX)
}

/// Returns the present time in milliseconds since the Unix epoch.
pub fn now_millis() -> u64 {
    unix_millis(SystemTime::now())
}
