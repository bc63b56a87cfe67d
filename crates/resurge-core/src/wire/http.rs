//! The HTTP handler's headers and statuses.

use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

use crate::record::Header;
use crate::time::Time;
use crate::verdict::{Failure, Verdict};

/// The media type of a body that is an answer object.
pub const ANSWER_TYPE: &str = "application/vnd.resurge+json";

/// How much of a failure's body to read: more than is kept, so that the engine sees where it cuts.
pub const MESSAGE_BYTES_READ: usize = 2 * crate::dead_letter::MESSAGE_BYTES_MAX;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// Appends `bytes` with all but unreserved characters percent-encoded.
pub fn encode(bytes: &[u8], into: &mut Vec<u8>) {
    percent_encode(bytes, RESERVED).for_each(|piece| into.extend_from_slice(piece.as_bytes()));
}

/// Appends a record header as the value of `Resurge-Header`.
pub fn encode_header(header: Header<'_>, into: &mut Vec<u8>) {
    encode(header.name, into);
    if let Some(value) = header.value {
        into.push(b'=');
        encode(value, into);
    }
}

/// Whether a record's header can serve as `Content-Type`.
pub fn is_content_type(value: &[u8]) -> bool {
    let is_token = |part: &[u8]| {
        !part.is_empty() && part.iter().all(|byte| byte.is_ascii_alphanumeric() || b"!#$&-^_.+".contains(byte))
    };
    let essence = value.split(|&byte| byte == b';').next().unwrap_or_default().trim_ascii_end();
    let parts: Vec<_> = essence.splitn(2, |&byte| byte == b'/').collect();
    value.len() <= 255
        && value.iter().all(|byte| (b' '..=b'~').contains(byte))
        && matches!(parts[..], [kind, subtype] if is_token(kind) && is_token(subtype))
}

/// Whether a record's header can serve as `traceparent`.
pub fn is_traceparent(value: &[u8]) -> bool {
    let is_hex = |part: &&[u8]| part.iter().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    let is_set = |id: &[u8]| id.iter().any(|&byte| byte != b'0');
    let parts: Vec<_> = value.splitn(4, |&byte| byte == b'-').collect();
    parts.iter().map(|part| part.len()).eq([2, 32, 16, 2])
        && parts.iter().all(is_hex)
        && parts[0] != b"ff"
        && is_set(parts[1])
        && is_set(parts[2])
}

/// The verdict on a status, before any rule.
pub fn status_verdict(status: u16) -> Verdict {
    match status {
        200..=299 => Verdict::Ok,
        408 => Verdict::Transient,
        400 | 413 | 422 => Verdict::Invalid,
        300..=399 | 401 | 403..=405 | 415 | 429 | 502..=504 => Verdict::Unavailable,
        _ => Verdict::Retry,
    }
}

/// Reads `Retry-After`, which is seconds or a date. Junk gives `None`.
pub fn retry_after(value: &str, now: Time) -> Option<Duration> {
    let value = value.trim();
    if !value.is_empty() && value.bytes().all(|byte| byte.is_ascii_digit()) {
        return Some(Duration::from_secs(value.parse().unwrap_or(u64::MAX)));
    }
    let date = jiff::fmt::rfc2822::DateTimeParser::new().relaxed_weekday(true).parse_timestamp(value).ok()?;
    Some(Time::from_millis(date.as_millisecond().try_into().ok()?).since(now))
}

/// The parts of a response that decide its verdict.
#[derive(Clone, Copy, Debug, Default)]
pub struct Response<'a> {
    /// The status.
    pub status: u16,
    /// `Resurge-Verdict`.
    pub verdict: Option<&'a str>,
    /// `Resurge-Error`.
    pub error: Option<&'a str>,
    /// `Retry-After`.
    pub retry_after: Option<&'a str>,
    /// The start of the body.
    pub body: &'a [u8],
}

impl Response<'_> {
    /// What the rules see of this response.
    pub fn failure(&self, now: Time) -> Failure {
        let error = self.error.map_or_else(|| format!("HTTP {}", self.status), str::to_owned);
        let mut failure = Failure::new(error, String::from_utf8_lossy(self.body)).private();
        failure.fallback = status_verdict(self.status);
        failure.status = Some(self.status);
        failure.after = self.retry_after.and_then(|value| retry_after(value, now));
        match self.verdict.map(str::parse) {
            None => failure,
            Some(Ok(verdict)) => failure.verdict(verdict),
            Some(Err(expected)) => Failure::new("UnknownVerdict", expected).verdict(Verdict::Retry),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let now = Time::from_millis(1_798_761_600_000);
        let read = |value| retry_after(value, now).map(|wait| wait.as_secs());
        assert_eq!(read("5"), Some(5));
        assert_eq!(read("Fri, 01 Jan 2027 00:00:07 GMT"), Some(7));
        assert_eq!(read("Thu, 31 Dec 2026 00:00:00 GMT"), Some(0));
        assert_eq!(read("99999999999999999999999"), Some(u64::MAX));
        assert_eq!(["soon", "-5", "", "1.5"].map(read), [None; 4]);
    }

    #[test]
    fn only_well_formed_record_headers_become_transport_headers() {
        assert!(is_content_type(b"application/cloudevents+json; charset=utf-8"));
        assert!(!is_content_type(b"text/plain;\r\nHost: evil"));
        assert!(!is_content_type(b"json"));
        assert!(is_traceparent(b"00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"));
        assert!(!is_traceparent(b"00-00000000000000000000000000000000-b7ad6b7169203331-01"));
        assert!(!is_traceparent(b"00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01\r\n"));
    }
}
