//! Parses git's configuration files, and knows which settings cannot make git run a command.

use std::iter::Peekable;
use std::vec::IntoIter;

/// The settings that name neither a command nor a place where git looks for one. git gains settings with every
/// release, so any setting that is not listed counts as one that does.
const HARMLESS_SETTINGS: [(&str, &[&str]); 13] = [
    ("branch", &["autosetupmerge", "description", "merge", "pushremote", "rebase", "remote"]),
    ("commit", &["gpgsign", "verbose"]),
    (
        "core",
        &[
            "autocrlf",
            "bare",
            "eol",
            "filemode",
            "ignorecase",
            "logallrefupdates",
            "precomposeunicode",
            "quotepath",
            "repositoryformatversion",
            "safecrlf",
            "symlinks",
        ],
    ),
    ("extensions", &["objectformat", "refstorage"]),
    ("fetch", &["prune"]),
    ("gc", &["auto"]),
    ("init", &["defaultbranch"]),
    ("pull", &["ff", "rebase"]),
    ("push", &["autosetupremote", "default"]),
    ("remote", &["fetch", "tagopt", "url"]),
    ("safe", &["directory"]),
    ("submodule", &["active", "url"]),
    ("user", &["email", "name"]),
];

type Bytes = Peekable<IntoIter<u8>>;

/// One assignment. The section and the key are in lower case.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Setting {
    pub section: String,
    subsection: Vec<u8>,
    pub key: String,
    pub value: Vec<u8>,
}

impl Setting {
    pub fn is_harmless(&self) -> bool {
        let is_listed =
            |(section, keys): &(&str, &[&str])| *section == self.section && keys.contains(&&*self.key);
        // A URL of the form `helper::address` names a program, and ssh would take one with a dash for an option.
        let is_url = matches!(&*self.key, "url" | "remote" | "pushremote");
        let names_program = self.value.windows(2).any(|pair| pair == b"::") || self.value.starts_with(b"-");
        matches!(&*self.section, "advice" | "color")
            || (HARMLESS_SETTINGS.iter().any(is_listed) && !(is_url && names_program))
    }
}

/// Returns the file's settings in order, or `None` if git might read the file in another way, or refuse it.
pub(super) fn parse(text: &[u8]) -> Option<Vec<Setting>> {
    /// Each setting has a copy of its section's name, so a long name could take far more memory than the file.
    const MAX_HEADER_BYTES: usize = 4096;
    const MAX_FILE_BYTES: usize = 1 << 20;
    if text.contains(&0) || text.len() > MAX_FILE_BYTES {
        return None;
    }
    let text = text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text);
    let lines = text.split(|&byte| byte == b'\n').map(|line| line.strip_suffix(b"\r").unwrap_or(line));
    let mut bytes = lines.collect::<Vec<_>>().join(&b'\n').into_iter().peekable();

    let mut settings = Vec::new();
    let mut header = Setting::default();
    while let Some(&byte) = bytes.peek() {
        match byte {
            b' ' | b'\t' | b'\n' => drop(bytes.next()),
            b'#' | b';' => skip_line(&mut bytes),
            b'[' => {
                header = take_header(&mut bytes)
                    .filter(|header| header.section.len() + header.subsection.len() <= MAX_HEADER_BYTES)?;
            }
            _ if byte.is_ascii_alphabetic() => {
                let key = take_name(&mut bytes);
                settings.push(Setting { key, value: take_value(&mut bytes)?, ..header.clone() });
            }
            _ => return None,
        }
    }
    Some(settings)
}

fn skip_line(bytes: &mut Bytes) {
    bytes.find(|&byte| byte == b'\n');
}

fn skip_blanks(bytes: &mut Bytes) {
    while bytes.next_if(|byte| b" \t".contains(byte)).is_some() {}
}

fn take_name(bytes: &mut Bytes) -> String {
    let name =
        std::iter::from_fn(|| bytes.next_if(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(byte)));
    name.map(|byte| char::from(byte.to_ascii_lowercase())).collect()
}

/// Reads `[section]` or `[section "subsection"]`.
fn take_header(bytes: &mut Bytes) -> Option<Setting> {
    bytes.next();
    let mut header = Setting { section: take_name(bytes), ..Setting::default() };
    skip_blanks(bytes);
    if bytes.next_if_eq(&b'"').is_some() {
        loop {
            match bytes.next()? {
                b'"' => break,
                b'\n' => return None,
                b'\\' => header.subsection.push(bytes.next().filter(|&byte| byte != b'\n')?),
                byte => header.subsection.push(byte),
            }
        }
    }
    bytes.next_if_eq(&b']').map(|_| header)
}

/// Reads what follows a key, up to the end of its last line. A key with no value means `true`.
fn take_value(bytes: &mut Bytes) -> Option<Vec<u8>> {
    skip_blanks(bytes);
    match bytes.next() {
        None | Some(b'\n') => return Some(b"true".into()),
        Some(b'=') => skip_blanks(bytes),
        Some(_) => return None,
    }
    let mut value = Vec::new();
    let mut length_without_blanks = 0;
    let mut is_quoted = false;
    while let Some(byte) = bytes.next().filter(|&byte| byte != b'\n') {
        match byte {
            b'#' | b';' if !is_quoted => {
                skip_line(bytes);
                break;
            }
            b' ' | b'\t' if !is_quoted => {
                value.push(byte);
                continue;
            }
            b'"' => is_quoted = !is_quoted,
            b'\\' => match bytes.next()? {
                b'\n' => {}
                b'n' => value.push(b'\n'),
                b't' => value.push(b'\t'),
                b'b' => value.push(0x08),
                escaped @ (b'\\' | b'"') => value.push(escaped),
                _ => return None,
            },
            _ => value.push(byte),
        }
        length_without_blanks = value.len();
    }
    value.truncate(length_without_blanks);
    (!is_quoted).then_some(value)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn whatever_is_accepted_has_the_keys_that_git_reads() {
        let parts = [
            "[user]",
            "[core]",
            "[Remote \"a\\\"]\"]",
            "name = a",
            "pager=b",
            "URL",
            "\n",
            "\n",
            "\n",
            "\r\n",
            "\r",
            "\\\n",
            "\\\r\n",
            "\\",
            "\"",
            " ",
            "#",
            ";",
        ];
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut random = fastrand::Rng::with_seed(3);
        let mut compared = 0;
        for _ in 0..1500 {
            let body: String = (0..random.usize(2..9)).map(|_| random.choice(parts).unwrap()).collect();
            let text = format!("\u{feff}[user]name=a{body}");
            let Some(settings) = parse(text.as_bytes()) else { continue };
            std::fs::write(&file, &text).unwrap();
            let git =
                Command::new("git").args(["config", "--list", "--name-only", "-f"]).arg(file.path()).output();
            let git = git.unwrap();
            // A file that git refuses runs nothing.
            if git.status.success() {
                let name = |setting: &Setting| match str::from_utf8(&setting.subsection).unwrap() {
                    "" => format!("{}.{}\n", setting.section, setting.key),
                    subsection => format!("{}.{subsection}.{}\n", setting.section, setting.key),
                };
                let names: String = settings.iter().map(name).collect();
                assert_eq!(names, String::from_utf8(git.stdout).unwrap(), "{text:?}");
                compared += 1;
            }
        }
        assert!(compared > 300, "{compared}");
    }
}
