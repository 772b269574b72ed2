//! Sizes, percentages and durations, parsed as people type them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::Deserialize;

/// The number of bytes in a mebibyte.
pub const MIB: u64 = 1 << 20;
/// The number of bytes in a gibibyte.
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

/// Lets serde read each of these types from a [`Scalar`], by way of the type's `FromStr`.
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
from_scalar!(Size, Percent, Portion, Span, Delay);

/// A size in bytes. Every suffix is binary, as with `docker run --memory`: `1g`, `1GB` and `1GiB` are equal.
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

/// A size that is given either in bytes or as a percentage of another size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Scalar")]
pub enum Portion {
    /// A fixed size.
    Bytes(Size),
    /// A percentage, from 1 to 100.
    Percent(u8),
}

impl Portion {
    /// Returns the size, given the `whole` that a percentage refers to.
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

/// A whole percentage, from 1% to 100%.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Scalar")]
pub(crate) struct Percent(pub u8);

impl FromStr for Percent {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().strip_suffix('%').map(|number| number.trim().parse()) {
            Some(Ok(percent @ 1..=100)) => Ok(Self(percent)),
            _ => Err(format!("{text:?} is not a whole percentage from 1% to 100%")),
        }
    }
}

/// A duration, which must be written with its unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Deserialize)]
#[serde(try_from = "Scalar")]
pub struct Span(pub Duration);

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // The text is put in lower case first, because humantime reads `5M` as five months.
        let duration = humantime::parse_duration(&text.trim().to_lowercase());
        duration.map(Self).map_err(|_| format!("{text:?} is not a duration like 500ms, 30s or 1h30m"))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

/// The time after which something happens. `never` overrides a delay that a profile or the defaults give.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Scalar")]
pub(crate) enum Delay {
    After(Span),
    #[default]
    Never,
}

impl Delay {
    pub fn duration(self) -> Option<Duration> {
        match self {
            Self::After(span) => Some(span.0),
            Self::Never => None,
        }
    }
}

impl FromStr for Delay {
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
    fn text_that_is_no_size_is_refused() {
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
    fn a_duration_needs_a_unit_in_either_letter_case() {
        for text in ["90s", "1m30s", "1M 30S", "1.5min"] {
            assert_eq!(text.parse(), Ok(Span(Duration::from_secs(90))), "{text}");
        }
        assert!("90".parse::<Span>().is_err());
    }
}
