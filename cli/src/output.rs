//! How the verbs print, and the escaping of text that others chose.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};
use serde::Serialize;

/// A reader that has left (`| head`) has all that it wants, so the program ends there, with success.
pub fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => std::process::exit(0),
        written => written.context("cannot write to stdout"),
    }
}

/// For a verb whose work and exit status matter more than its report, and must not end with its reader.
pub fn tell(line: impl Display) {
    let _ = writeln!(io::stdout(), "{line}");
}

/// Escaped, since an error may quote a guest. Stderr may be closed too, so this is no `eprintln`.
pub fn remark(message: impl Display) {
    let _ = writeln!(io::stderr(), "smolder: {}", escape_line(&format!("{message:#}")));
}

pub fn warn(message: impl Display) {
    remark(format_args!("warning: {message}"));
}

/// Prints the object, or else the lines.
pub fn report(
    json: bool,
    object: serde_json::Value,
    lines: impl IntoIterator<Item = impl AsRef<str>>,
) -> Result<()> {
    if json {
        return print_json(&object);
    }
    print(&lines.into_iter().map(|line| escape_line(line.as_ref()) + "\n").collect::<String>())
}

/// A file's name as text that tells it from every other: a backslash is doubled, and a byte that is not UTF-8 is `\xff`.
pub fn name(bytes: &[u8]) -> String {
    bytes
        .utf8_chunks()
        .map(|chunk| format!("{}{}", chunk.valid().replace('\\', r"\\"), chunk.invalid().escape_ascii()))
        .collect()
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    print(&json_line(value)?)
}

/// For output that has a format of its own, which JSON can only wrap.
pub fn print_text(text: &str, json: bool) -> Result<()> {
    if json { print_json(&serde_json::json!({"text": text})) } else { print(text) }
}

/// JSON lets DEL and the C1 controls stand bare, and terminals obey those too.
fn json_line(value: &impl Serialize) -> Result<String> {
    let json = serde_json::to_string(value)?;
    Ok(replace_controls(&json, |control| format!("\\u{:04x}", u32::from(control))) + "\n")
}

/// For a table's cell, where even a newline or a tab would forge a row or a column.
pub fn escape_line(text: &str) -> String {
    replace_controls(text, |control| control.escape_default().to_string())
}

/// A serial console ends its lines with CRLF. Any other CR could overwrite a line, so it is shown.
pub fn escape_log(bytes: &[u8]) -> String {
    replace_controls(&String::from_utf8_lossy(bytes).replace("\r\n", "\n"), |control| match control {
        '\n' | '\t' => control.to_string(),
        _ => control.escape_default().to_string(),
    })
}

/// The latter reverse the direction in which the rest of a line is drawn.
pub fn is_a_control(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn replace_controls(text: &str, with: impl Fn(char) -> String) -> String {
    let mut replaced = String::with_capacity(text.len());
    for character in text.chars() {
        if is_a_control(character) {
            replaced += &with(character);
        } else {
            replaced.push(character);
        }
    }
    replaced
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_keeps_only_its_newlines_and_tabs() {
        let log = escape_log(b"a\tb\r\n\x1b[2Jc\rd\xc2\x9b\x9b\n");
        assert_eq!(log, "a\tb\n\\u{1b}[2Jc\\rd\\u{9b}\u{fffd}\n");
    }

    #[test]
    fn a_cell_stays_in_its_place() {
        assert_eq!(escape_line("é\n\t\u{202e}"), r"é\n\t\u{202e}");
    }

    #[test]
    fn json_is_safe_to_show_and_reads_back_the_same() {
        let name = "\x1b\x7f\u{9b}\n";
        let line = json_line(&name).unwrap();
        assert_eq!(line, "\"\\u001b\\u007f\\u009b\\n\"\n");
        assert_eq!(serde_json::from_str::<String>(&line).unwrap(), name);
    }
}
