//! Makes text from a guest safe to put in a message.

const MAX_CHARACTERS: usize = 2000;

/// Shortens untrusted text and escapes its control characters, so that it is safe to show on a terminal.
pub(crate) fn printable(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars().take(MAX_CHARACTERS) {
        if character.is_control() {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_guest_cannot_send_escape_sequences_through_an_error() {
        assert_eq!(super::printable("é\x1b[2J\n\u{9b}"), "é\\u{1b}[2J\\n\\u{9b}");
    }
}
