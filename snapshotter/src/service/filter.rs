//! containerd's filters for List, such as `kind==active,labels."a.b"`.
//!
//! A filter is a list of selectors, separated by commas. A snapshot is listed if it matches all selectors of
//! any one filter.

use containerd_snapshots::{Info, Kind};

/// The filters of one request, each as its selectors.
pub struct Filter {
    alternatives: Vec<Vec<Selector>>,
}

/// A filter that does not parse.
#[derive(Debug, thiserror::Error)]
#[error("filter {0:?} is not FIELD, FIELD==VALUE or FIELD!=VALUE")]
pub struct ParseError(String);

/// A condition on one field of a snapshot.
struct Selector {
    /// The parts of the field's name, which dots separate in the filter. There is at least one.
    field_path: Vec<String>,
    operator: Operator,
}

enum Operator {
    Present,
    Equal(String),
    NotEqual(String),
}

impl Filter {
    pub fn parse(filters: &[String]) -> Result<Self, ParseError> {
        let mut alternatives = Vec::new();
        for text in filters {
            let selectors = Parser { rest: text }.selectors();
            alternatives.push(selectors.ok_or_else(|| ParseError(text.clone()))?);
        }
        Ok(Self { alternatives })
    }

    /// Returns whether a snapshot is to be listed. Without any filters, every snapshot is.
    pub fn matches(&self, info: &Info) -> bool {
        let all_match = |selectors: &Vec<Selector>| selectors.iter().all(|selector| selector.matches(info));
        self.alternatives.is_empty() || self.alternatives.iter().any(all_match)
    }
}

impl Selector {
    fn matches(&self, info: &Info) -> bool {
        let value = match self.field_path[0].as_str() {
            "kind" => Some(kind_name(&info.kind)),
            "name" => Some(info.name.as_str()),
            "parent" => Some(info.parent.as_str()),
            "labels" => info.labels.get(&self.field_path[1..].join(".")).map(String::as_str),
            _ => None,
        };
        match &self.operator {
            Operator::Present => value.is_some(),
            Operator::Equal(expected) => value == Some(expected),
            Operator::NotEqual(excluded) => value.unwrap_or_default() != excluded,
        }
    }
}

fn kind_name(kind: &Kind) -> &'static str {
    match kind {
        Kind::Unknown => "unknown",
        Kind::View => "view",
        Kind::Active => "active",
        Kind::Committed => "committed",
    }
}

/// Parses one filter. Each method returns `None` on a syntax error.
struct Parser<'a> {
    /// The text that is not yet parsed.
    rest: &'a str,
}

impl Parser<'_> {
    fn selectors(mut self) -> Option<Vec<Selector>> {
        let mut selectors = Vec::new();
        while !self.rest.is_empty() {
            selectors.push(self.selector()?);
            if !self.rest.is_empty() && !self.consume(",") {
                return None;
            }
        }
        Some(selectors)
    }

    fn selector(&mut self) -> Option<Selector> {
        let mut field_path = Vec::new();
        while field_path.is_empty() || self.consume(".") {
            field_path.push(self.string(&['.', ',', '=', '!', '~'])?);
        }
        let operator = if self.consume("==") {
            Operator::Equal(self.string(&[','])?)
        } else if self.consume("!=") {
            Operator::NotEqual(self.string(&[','])?)
        } else {
            Operator::Present
        };
        Some(Selector { field_path, operator })
    }

    /// Skips `token` if it comes next, and returns whether it did.
    fn consume(&mut self, token: &str) -> bool {
        let Some(rest) = self.rest.strip_prefix(token) else { return false };
        self.rest = rest;
        true
    }

    /// Parses a quoted string, or else the text up to the first of `delimiters`, which must not be empty.
    fn string(&mut self, delimiters: &[char]) -> Option<String> {
        if self.rest.starts_with('"') {
            let mut strings = serde_json::Deserializer::from_str(self.rest).into_iter();
            let string = strings.next()?.ok()?;
            self.rest = &self.rest[strings.byte_offset()..];
            return Some(string);
        }
        let length = self.rest.find(delimiters).unwrap_or(self.rest.len());
        let (unquoted, rest) = self.rest.split_at(length);
        self.rest = rest;
        (!unquoted.is_empty()).then(|| unquoted.into())
    }
}
