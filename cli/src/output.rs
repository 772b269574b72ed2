//! Prints results, warnings and errors, and escapes text that a guest or another user chose.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::json;
use smolder_node::Code;
use smolder_node::text::is_terminal_control;

/// The format that the user asked for: text for people, or JSON.
#[derive(Clone, Copy)]
pub struct Output {
    json: bool,
}

impl Output {
    pub fn new(json: bool) -> Self {
        Self { json }
    }

    pub fn is_json(self) -> bool {
        self.json
    }

    /// Prints `value` as JSON, or else the lines, escaped.
    pub fn lines(
        self,
        value: &impl Serialize,
        lines: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<()> {
        self.render(value, || Ok(lines.into_iter().map(|line| escape_line(line.as_ref()) + "\n").collect()))
    }

    /// Prints `value` as JSON, or else the text that `render` returns, which must be escaped already.
    pub fn render(self, value: &impl Serialize, render: impl FnOnce() -> Result<String>) -> Result<()> {
        print(&if self.json { json_line(value)? } else { render()? })
    }

    /// Prints `value` as JSON, or else nothing.
    pub fn json_only(self, value: &impl Serialize) -> Result<()> {
        self.render(value, || Ok(String::new()))
    }

    /// Prints text that has a format of its own, which JSON can only wrap.
    pub fn text(self, text: &str) -> Result<()> {
        self.render(&json!({"text": text}), || Ok(text.into()))
    }

    /// Prints an error as one line on stderr. As JSON, the error has a gRPC code.
    pub fn error(self, error: impl Into<anyhow::Error>) {
        let error = error.into();
        if !self.json {
            return notice(format_args!("{error:#}"));
        }
        let code = smolder_node::code_name(code_of(&error));
        let object = json!({"error": {"code": code, "message": format!("{error:#}")}});
        let line = json_line(&object).expect("a JSON value can be serialized");
        let _ = io::stderr().write_all(line.as_bytes());
    }

    /// Prints each error as it comes, and returns failure if there was any.
    pub fn errors(self, errors: impl IntoIterator<Item = impl Into<anyhow::Error>>) -> ExitCode {
        let mut status = ExitCode::SUCCESS;
        for error in errors {
            self.error(error);
            status = ExitCode::FAILURE;
        }
        status
    }
}

/// Returns the code of the outermost cause that has one.
fn code_of(error: &anyhow::Error) -> Code {
    let code = error.chain().find_map(|cause| {
        let node_code = cause.downcast_ref().map(smolder_node::Error::code);
        let api_code = cause.downcast_ref().map(smolder_api::Error::code);
        node_code.or(api_code).or_else(|| cause.downcast_ref().map(smolder_node::io_code))
    });
    code.unwrap_or(Code::Unknown)
}

/// Writes to stdout. If the reader has left, as `head` does, the program ends at once with success.
pub fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => std::process::exit(0),
        written => written.context("cannot write to stdout"),
    }
}

/// Writes a line to stdout and ignores a failure, for commands whose work must not end with their reader.
pub fn try_println(line: impl Display) {
    let _ = writeln!(io::stdout(), "{line}");
}

/// Writes a line to stderr, escaped because it may quote a guest. Unlike `eprintln`, survives a closed stderr.
pub fn notice(message: impl Display) {
    let _ = writeln!(io::stderr(), "smolder: {}", escape_line(&message.to_string()));
}

/// Writes each warning as a line on stderr.
pub fn warn(warnings: impl IntoIterator<Item = impl Display>) {
    for warning in warnings {
        notice(format_args!("warning: {warning}"));
    }
}

/// Serializes a value on one line. DEL and the C1 controls are escaped too: JSON allows them, and terminals obey them.
fn json_line(value: &impl Serialize) -> Result<String> {
    let json = serde_json::to_string(value)?;
    Ok(replace_controls(&json, |control| format!("\\u{:04x}", u32::from(control))) + "\n")
}

/// Escapes text for one line or one cell of a table, where even a newline or a tab would forge a row or a column.
pub fn escape_line(text: &str) -> String {
    replace_controls(text, |control| control.escape_default().to_string())
}

/// Escapes a serial console's log. Its CRLF becomes a newline, and any other CR is escaped, since it could
/// overwrite a line.
pub fn escape_log(bytes: &[u8]) -> String {
    replace_controls(&String::from_utf8_lossy(bytes).replace("\r\n", "\n"), |control| match control {
        '\n' | '\t' => control.to_string(),
        _ => control.escape_default().to_string(),
    })
}

fn replace_controls(text: &str, replacement: impl Fn(char) -> String) -> String {
    let mut replaced = String::with_capacity(text.len());
    for character in text.chars() {
        if is_terminal_control(character) {
            replaced += &replacement(character);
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
    fn a_cell_cannot_forge_a_row_or_a_column() {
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
