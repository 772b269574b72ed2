//! Values that a `before` test hands to its `after` test, which runs in another process.

use std::fs;

/// The directory on the lab's host that holds the notes and the tests' other files.
pub const DIR: &str = "/var/tmp/upgrade";

/// Stores `value` under `key`.
pub fn write(key: &str, value: &str) {
    fs::create_dir_all(DIR).unwrap();
    fs::write(format!("{DIR}/{key}.note"), value).unwrap();
}

/// Returns the value that was stored under `key`.
#[track_caller]
pub fn read(key: &str) -> String {
    fs::read_to_string(format!("{DIR}/{key}.note"))
        .unwrap_or_else(|error| panic!("no `before` test has stored {key}: {error}"))
}
