//! Sizes and durations, read as people type them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::Deserialize;

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// A TOML value that may be written with or without quotes.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a whole number")]
pub(crate) enum Scalar {
    Text(String),
    Number(i64),
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => text.fmt(f),
            Self::Number(number) => number.fmt(f),
        }
    }
}

macro_rules! from_scalar {
    ($($unit:ty),*) => {$(
        impl TryFrom<Scalar> for $unit {
            type Error = String;

            fn try_from(value: Scalar) -> Result<Self, String> {
                value.to_string().parse()
            }
        }
    )*};
}
from_scalar!(Size, Percent, Portion, Span, Term);

/// Bytes. Every suffix is binary, as with `docker run --memory`: `1g`, `1GB` and `1GiB` are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "Scalar")]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let size = parse_size::Config::new().with_binary().parse_size(text.trim());
        size.map(Self).map_err(|_| format!("{text:?} is not a size like 512m, 512MiB or 1.5G"))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(GIB << 10, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (1 << 10, "KiB")];
        match units.into_iter().find(|&(unit, _)| self.0 >= unit && self.0.is_multiple_of(unit)) {
            Some((unit, name)) => write!(f, "{} {name}", self.0 / unit),
            None => write!(f, "{} bytes", self.0),
        }
    }
}

/// A size, or a percentage of another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Scalar")]
pub enum Portion {
    Bytes(Size),
    Percent(u8),
}

impl Portion {
    pub fn of(self, whole: Size) -> Size {
        match self {
            Self::Bytes(size) => size,
            Self::Percent(percent) => Size(whole.0 * u64::from(percent) / 100),
        }
    }
}

impl FromStr for Portion {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim().ends_with('%') {
            text.parse().map(|Percent(percent)| Self::Percent(percent))
        } else {
            text.parse().map(Self::Bytes)
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Scalar")]
pub struct Percent(pub u8);

impl FromStr for Percent {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().strip_suffix('%').map(|number| number.trim().parse()) {
            Some(Ok(percent @ 1..=100)) => Ok(Self(percent)),
            _ => Err(format!("{text:?} is not a whole percentage from 1% to 100%")),
        }
    }
}

/// A duration with its unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Deserialize)]
#[serde(try_from = "Scalar")]
pub struct Span(pub Duration);

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // Lower case first: to humantime, `5M` is five months.
        let duration = humantime::parse_duration(&text.trim().to_lowercase());
        duration.map(Self).map_err(|_| format!("{text:?} is not a duration like 500ms, 30s or 1h30m"))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

/// A duration, or `never`, which takes back one that a profile or the defaults give.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Scalar")]
pub enum Term {
    After(Span),
    Never,
}

impl FromStr for Term {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("never") {
            Ok(Self::Never)
        } else {
            text.parse().map(Self::After)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_size_is_the_same_size() {
        for text in ["512m", "512M", "512Mi", "512MiB", "512 mb", " 512mib ", "0.5G", "536870912"] {
            assert_eq!(text.parse(), Ok(Size(512 * MIB)), "{text}");
        }
    }

    #[test]
    fn what_is_no_size_is_refused() {
        for text in ["", "m", "-1m", "1,5G", "12 parsecs", "99999999999999999999", "1m,size=9g"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_percentage_is_of_the_whole() {
        assert_eq!("25 %".parse::<Portion>().unwrap().of(Size(GIB)), Size(256 * MIB));
        assert!("0%".parse::<Portion>().is_err() && "101%".parse::<Portion>().is_err());
    }

    #[test]
    fn a_duration_needs_its_unit_in_any_case() {
        for text in ["90s", "1m30s", "1M 30S", "1.5min"] {
            assert_eq!(text.parse(), Ok(Span(Duration::from_secs(90))), "{text}");
        }
        assert!("90".parse::<Span>().is_err());
    }
}
