//! containerd's filters, such as `kind==active,labels."a.b"`: all selectors of any filter must match.

use super::api::containerd::services::snapshots::v1::Info;

pub struct Filter(Vec<Vec<Selector>>);

struct Selector {
    field: Vec<String>,
    test: Test,
}

enum Test {
    Present,
    Is(String),
    IsNot(String),
}

impl Filter {
    pub fn parse(filters: &[String]) -> Result<Self, String> {
        let parse = |text: &String| {
            selectors(text)
                .ok_or_else(|| format!("filter {text:?} is not FIELD, FIELD==VALUE or FIELD!=VALUE"))
        };
        filters.iter().map(parse).collect::<Result<_, _>>().map(Self)
    }

    pub fn admits(&self, info: &Info) -> bool {
        self.0.is_empty() || self.0.iter().any(|all| all.iter().all(|selector| selector.matches(info)))
    }
}

impl Selector {
    fn matches(&self, info: &Info) -> bool {
        let value = match self.field[0].as_str() {
            "kind" => Some(info.kind().as_str_name().to_lowercase()),
            "name" => Some(info.name.clone()),
            "parent" => Some(info.parent.clone()),
            "labels" => info.labels.get(&self.field[1..].join(".")).cloned(),
            _ => None,
        };
        match &self.test {
            Test::Present => value.is_some(),
            Test::Is(wanted) => value.as_ref() == Some(wanted),
            Test::IsNot(unwanted) => value.unwrap_or_default() != *unwanted,
        }
    }
}

fn selectors(mut text: &str) -> Option<Vec<Selector>> {
    let mut selectors = Vec::new();
    while !text.is_empty() {
        let mut field = Vec::new();
        while field.is_empty() || eat(&mut text, ".") {
            field.push(word(&mut text, &['.', ',', '=', '!', '~'])?);
        }
        let test = if eat(&mut text, "==") {
            Test::Is(word(&mut text, &[','])?)
        } else if eat(&mut text, "!=") {
            Test::IsNot(word(&mut text, &[','])?)
        } else {
            Test::Present
        };
        selectors.push(Selector { field, test });
        if !text.is_empty() && !eat(&mut text, ",") {
            return None;
        }
    }
    Some(selectors)
}

fn eat(text: &mut &str, token: &str) -> bool {
    text.strip_prefix(token).map(|rest| *text = rest).is_some()
}

/// A quoted string, or what comes before one of `ends`.
fn word(text: &mut &str, ends: &[char]) -> Option<String> {
    if text.starts_with('"') {
        let mut strings = serde_json::Deserializer::from_str(text).into_iter();
        let string = strings.next()?.ok()?;
        *text = &text[strings.byte_offset()..];
        return Some(string);
    }
    let bare;
    (bare, *text) = text.split_at(text.find(ends).unwrap_or(text.len()));
    (!bare.is_empty()).then(|| bare.into())
}
