//! Durations, sizes and rates as people write them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::de::{self, Deserialize, Deserializer};

use crate::time::Time;

/// Reads a duration such as `250ms`, `1.5s`, `1h 30m` or `7d`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let span = text.trim().to_ascii_lowercase().parse::<jiff::Span>().ok();
    span.and_then(|span| span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok())
        .and_then(|signed| Duration::try_from(signed).ok())
        .ok_or_else(|| format!("{text:?} is not {DURATION}"))
}

/// Reads a time such as `2027-01-01T03:00:00Z`, `2027-01-01 03:00` in UTC, or `2h` for that long before `now`.
pub fn parse_time(text: &str, now: Time) -> Result<Time, String> {
    let in_utc =
        || text.trim().parse::<jiff::civil::DateTime>().ok().and_then(|it| jiff::tz::Offset::UTC.to_timestamp(it).ok());
    let written = text.trim().parse::<jiff::Timestamp>().ok().or_else(in_utc);
    let time = written.map(|time| Time::from_millis(time.as_millisecond().try_into().unwrap_or(0)));
    time.or_else(|| Some(now.minus(parse_duration(text.trim().trim_end_matches("ago")).ok()?))).ok_or_else(|| {
        format!(r#"{text:?} is not a time such as "2027-01-01T03:00:00Z", or a duration before now such as "2h""#)
    })
}

/// Reads a size such as `128MiB` or `1GB`, in bytes.
pub fn parse_size(text: &str) -> Result<u64, String> {
    text.trim().parse::<bytesize::ByteSize>().map(|size| size.0).map_err(|_| format!("{text:?} is not {SIZE}"))
}

const DURATION: &str = r#"a duration with its unit, such as "250ms", "30s", "5m", "24h" or "7d""#;
const SIZE: &str = r#"a size with its unit, such as "128MiB" or "1GiB""#;
const PERCENTAGE: &str = r#"a percentage from "0%" to "100%""#;
const RATE: &str = r#"a rate above zero, such as "200/s", "30/m" or "5/10s""#;

/// So many calls in so much time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    /// The number of calls.
    pub calls: u32,
    /// The time that they are spread over.
    pub per: Duration,
}

impl FromStr for Rate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let read = || {
            let (calls, per) = text.split_once('/')?;
            let per = parse_duration(per).or_else(|_| parse_duration(&format!("1{}", per.trim()))).ok()?;
            Some(Self { calls: calls.trim().parse().ok()?, per }).filter(|rate| rate.calls > 0 && !per.is_zero())
        };
        read().ok_or_else(|| format!("{text:?} is not {RATE}"))
    }
}

impl<'de> Deserialize<'de> for Rate {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(Text(RATE, Self::from_str))
    }
}

/// Reads a duration, for `deserialize_with`.
pub fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    deserializer.deserialize_str(Text(DURATION, parse_duration))
}

/// The same, for an optional one.
pub fn some_duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    duration(deserializer).map(Some)
}

pub(super) fn size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    deserializer.deserialize_str(Text(SIZE, parse_size))
}

pub(super) fn some_percentage<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<f64>, D::Error> {
    let parse = |text: &str| {
        let percent = text.trim().strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
        let percent = percent.filter(|percent| (0.0..=100.0).contains(percent));
        percent.map(|percent| Some(percent / 100.0)).ok_or_else(|| format!("{text:?} is not {PERCENTAGE}"))
    };
    deserializer.deserialize_str(Text(PERCENTAGE, parse))
}

/// Reads a string with a parser, and describes the expected form when it meets a bare number.
struct Text<T>(&'static str, fn(&str) -> Result<T, String>);

impl<T> de::Visitor<'_> for Text<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        self.1(text).map_err(E::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_need_a_unit_of_fixed_length() {
        let read = ["250ms", "1.5s", "5M", "1h 30m", "7d"].map(|text| parse_duration(text).unwrap().as_millis());
        assert_eq!(read, [250, 1500, 300_000, 5_400_000, 604_800_000]);
        for text in ["30", "-1s", "1 month", "", "soon"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_time_is_in_utc_unless_it_says_otherwise() {
        let now = Time::from_millis(1_798_768_800_000);
        for text in ["2027-01-01", "2027-01-01 00:00", "2027-01-01T01:00:00+01:00", "2h", "120m ago"] {
            assert_eq!(parse_time(text, now), Ok(Time::from_millis(1_798_761_600_000)), "{text}");
        }
        assert!(parse_time("yesterday", now).is_err());
    }

    #[test]
    fn rates_take_a_unit_or_a_duration() {
        assert_eq!("200/s".parse(), Ok(Rate { calls: 200, per: Duration::from_secs(1) }));
        assert_eq!("5 / 10s".parse(), Ok(Rate { calls: 5, per: Duration::from_secs(10) }));
        for text in ["200", "0/s", "1/0s", "x/s"] {
            assert!(text.parse::<Rate>().is_err(), "{text}");
        }
    }
}
