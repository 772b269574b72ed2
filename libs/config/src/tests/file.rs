//! Tests of reading and checking the configuration file.

use std::path::Path;

use crate::Config;

const UNIX_TEXT: &str = "root = \"/srv/smolder\"\n[defaults]\nmemory = \"1GiB\"\nupper.size = \"25%\"\n";

#[test]
fn a_file_saved_on_windows_reads_the_same() {
    let saved = format!("\u{feff}{}", UNIX_TEXT.replace('\n', "\r\n").replace("1GiB", "1024m"));
    assert_eq!(Config::parse(&saved).unwrap(), Config::parse(UNIX_TEXT).unwrap());
    assert_eq!(Config::parse(UNIX_TEXT).unwrap().root, Path::new("/srv/smolder"));
}

#[test]
fn a_mistake_is_reported_with_its_line_or_section() {
    for (text, message) in [
        ("\n[limits]\nmemroy = \"1g\"", "line 3: unknown field `memroy`, expected one of `cpus`, `memory`"),
        ("[defaults]\nmemory = \"lots\"", "line 2: \"lots\" is not a size"),
        ("[timeouts]\nboot = 30", "line 2: \"30\" is not a duration"),
        ("[defaults]\nmemory = 512", "[defaults]: smolder.memory is 512 bytes"),
        ("[profiles.big]\nmemory = \"1t\"", "[profiles.big]: smolder.memory is 1 TiB"),
        ("root = \"/a,upperdir=/etc\"", "root goes into mount options"),
        ("state = \"run\"", "\"run\" must be an absolute path"),
        ("first_uid = 0", "first_uid must be"),
    ] {
        let error = Config::parse(text).unwrap_err();
        assert!(error.starts_with(message), "{error}");
    }
}

#[test]
fn the_manual_shows_the_real_defaults() {
    let manual = include_str!("../../../../docs/configuration.md");
    let example = manual.split("```toml").nth(1).unwrap().split("```").next().unwrap();
    assert_eq!(Config::parse(example).unwrap(), Config::default());
}
