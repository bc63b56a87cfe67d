//! Time as a value that the driver passes in.

use std::fmt;
use std::ops::Add;
use std::time::Duration;

/// A moment, in microseconds since the Unix epoch.
///
/// Due times outlive the process, so they are wall-clock times. A driver must still never let time run backwards.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(u64);

impl Time {
    /// Earlier than any other.
    pub const EPOCH: Self = Self(0);

    /// Later than any other.
    pub const MAX: Self = Self(u64::MAX);

    /// The moment that lies this long after the epoch.
    pub fn from_epoch(elapsed: Duration) -> Self {
        Self::default() + elapsed
    }

    /// The moment that lies this many milliseconds after the epoch.
    pub fn from_millis(millis: u64) -> Self {
        Self(millis.saturating_mul(1000))
    }

    /// The moment that lies this many microseconds after the epoch.
    pub const fn from_micros(micros: u64) -> Self {
        Self(micros)
    }

    /// Whole milliseconds since the epoch.
    pub fn millis(self) -> u64 {
        self.0 / 1000
    }

    /// Microseconds since the epoch.
    pub fn micros(self) -> u64 {
        self.0
    }

    /// How long after `earlier` this is; zero if it isn't.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.since_micros(earlier))
    }

    /// As [`Time::since`], in microseconds.
    #[inline]
    pub fn since_micros(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }

    /// The moment that lies `duration` before this one.
    pub fn minus(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(Self::from_epoch(duration).0))
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        let micros = u64::try_from(duration.as_micros()).unwrap_or(u64::MAX);
        Self(self.0.saturating_add(micros))
    }
}

/// Shows epoch milliseconds in UTC, to the second: `2027-01-01T03:00:00Z`.
#[derive(Clone, Copy, Debug)]
pub struct Utc(pub i64);

impl fmt::Display for Utc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = jiff::Timestamp::from_second(self.0.div_euclid(1000)).ok().filter(|_| self.0 >= 0);
        f.pad(&time.map_or("unknown".to_owned(), |time| time.to_string()))
    }
}

/// Shows a duration as people write it, rounded to its two largest units: `250ms`, `1.5s`, `4m 16s`, `1d`.
#[derive(Clone, Copy, Debug)]
pub struct Human(pub Duration);

impl fmt::Display for Human {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let millis = self.0.as_millis();
        let seconds = (millis + 500) / 1000;
        let pair = |large, large_unit, small, small_unit| match small {
            0 => format!("{large}{large_unit}"),
            _ => format!("{large}{large_unit} {small}{small_unit}"),
        };
        f.pad(&match seconds {
            _ if millis < 1000 => format!("{millis}ms"),
            _ if millis < 59_950 => format!("{}s", ((millis + 50) / 100) as f64 / 10.0),
            ..3600 => pair(seconds / 60, "m", seconds % 60, "s"),
            3600..86_400 => pair(seconds / 3600, "h", seconds / 60 % 60, "m"),
            _ => pair(seconds / 86_400, "d", seconds / 3600 % 24, "h"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_as_people_write_them() {
        let shown = [250, 1000, 1500, 59_900, 256_000, 3_600_000, 90_000_000]
            .map(|millis| Human(Duration::from_millis(millis)).to_string());
        assert_eq!(shown, ["250ms", "1s", "1.5s", "59.9s", "4m 16s", "1h", "1d 1h"]);
    }
}
