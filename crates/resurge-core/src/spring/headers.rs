//! Writes Spring's two families of headers, in its order and its encodings.

use crate::dead_letter;
use crate::record::{Delivery, Header, Headers, Payload, Redrive};
use crate::time::Time;
use crate::verdict::Failure;

/// Spring's headers never take more than this, beside our own.
pub(crate) const HEADER_BYTES_MAX: usize = 8 * 1024;

/// Spring adds three headers at each hop, without end. We keep those of the first hop, and of the latest up to this.
const HOPS_KEPT: usize = 16;

const TEXT_BYTES_MAX: usize = 1024;

const WRAPPER: &str = "org.springframework.kafka.listener.ListenerExecutionFailedException";

/// Both families have it under this name.
pub(super) const GROUP: &str = "kafka_dlt-original-consumer-group";

pub(super) const ATTEMPTS: &str = "retry_topic-attempts";
pub(super) const DUE: &str = "retry_topic-backoff-timestamp";
const CLOCK_START: &str = "retry_topic-original-timestamp";

fn starts_with_any(name: &[u8], prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
}

fn is_of_exception(name: &[u8]) -> bool {
    starts_with_any(name, &["kafka_exception-", "kafka_key-exception-"])
}

/// Whether a record gets a header of this name on its way through the tiers.
pub(super) fn is_of_hop(name: &[u8]) -> bool {
    is_of_exception(name)
        || starts_with_any(name, &["kafka_original-", "retry_topic-", GROUP])
        || dead_letter::is_added(name)
}

/// Whether Spring adds a header of this name. Left on a redriven record, they would count its old attempts.
pub(crate) fn is_added(name: &[u8]) -> bool {
    is_of_hop(name) || starts_with_any(name, &["kafka_dlt-", "kafka_deliveryAttempt"])
}

/// As Java's `BigInteger` has it: the shortest big-endian form that keeps the sign.
fn push_varlen(headers: &mut Headers, name: &str, number: i64) {
    let spare = (number ^ (number >> 63)).leading_zeros() as usize - 1;
    headers.push(name.as_bytes(), Some(&number.to_be_bytes()[spare / 8..]));
}

pub(super) fn read_varlen(bytes: Option<&[u8]>) -> Option<i64> {
    let (first, rest) = bytes.filter(|bytes| bytes.len() <= 8)?.split_first()?;
    Some(rest.iter().fold(i64::from(*first as i8), |number, byte| number << 8 | i64::from(*byte)))
}

fn push_origin(headers: &mut Headers, prefix: &str, Delivery { source, record, .. }: &Delivery, is_append_time: bool) {
    let kind = if record.timestamp < 0 {
        "NoTimestampType"
    } else {
        ["CreateTime", "LogAppendTime"][usize::from(is_append_time)]
    };
    let values: [(&str, &[u8]); 5] = [
        ("topic", source.topic.as_bytes()),
        ("partition", &source.partition.to_be_bytes()),
        ("offset", &record.offset.to_be_bytes()),
        ("timestamp", &record.timestamp.to_be_bytes()),
        ("timestamp-type", kind.as_bytes()),
    ];
    values
        .into_iter()
        .for_each(|(name, value)| headers.push([prefix, "original-", name].concat().as_bytes(), Some(value)));
}

fn push_schedule(headers: &mut Headers, clock_start: i64, attempt: u32, due: Time) {
    push_varlen(headers, CLOCK_START, clock_start);
    headers.push(ATTEMPTS.as_bytes(), Some(&attempt.to_be_bytes()));
    push_varlen(headers, DUE, due.micros().div_ceil(1000) as i64);
}

/// A call that has failed.
pub(crate) struct Failed<'a> {
    pub delivery: &'a Delivery,
    pub group: &'a str,
    pub failure: &'a Failure,
    /// Whether the brokers stamp the source's records.
    pub is_append_time: bool,
}

impl Failed<'_> {
    fn push_exception(&self, headers: &mut Headers, prefix: &str) {
        let Failure { error, message, .. } = self.failure;
        let message = &message[..message.floor_char_boundary(TEXT_BYTES_MAX)];
        let values = [
            ("fqcn", WRAPPER),
            ("cause-fqcn", error),
            ("message", &format!("Listener failed; {message}")),
            ("stacktrace", &format!("{WRAPPER}: Listener failed\nCaused by: {error}: {message}\n")),
        ];
        for (name, value) in values {
            headers.push([prefix, "exception-", name].concat().as_bytes(), Some(value.as_bytes()));
        }
    }

    /// The headers of its next hop, or of its dead letter. `hop` is the one that it was read from.
    pub fn hop_headers(&self, hop: Option<&Payload>, next_attempt: u32, due: Time) -> Headers {
        let incoming = hop.unwrap_or(&self.delivery.record.payload);
        let is_of_schedule = |header: &Header<'_>| header.name.starts_with(b"retry_topic-");
        let surplus = 3..incoming.headers().filter(is_of_schedule).count().saturating_sub(3 * (HOPS_KEPT - 2));
        let mut places = 0..;
        let is_kept = |header: &Header<'_>| match hop {
            Some(_) if is_of_schedule(header) => places.next().is_some_and(|place| !surplus.contains(&place)),
            Some(_) => !is_of_exception(header.name),
            // Another consumer's hops would pass for ours.
            None => !is_of_hop(header.name),
        };
        let mut headers: Headers = incoming.headers().filter(is_kept).collect();
        self.push_exception(&mut headers, "kafka_");
        if hop.is_none() {
            push_origin(&mut headers, "kafka_", self.delivery, self.is_append_time);
            headers.push(GROUP.as_bytes(), Some(self.group.as_bytes()));
        }
        let clock_start = hop.and_then(|hop| read_varlen(hop.header(CLOCK_START)));
        push_schedule(&mut headers, clock_start.unwrap_or(self.delivery.record.timestamp), next_attempt, due);
        headers
    }

    /// `incoming`, with what a plain `DeadLetterPublishingRecoverer` adds.
    pub fn recoverer_headers<'h>(&self, incoming: impl Iterator<Item = Header<'h>>) -> Headers {
        let is_replaced = |name| starts_with_any(name, &["kafka_dlt-exception-", "kafka_dlt-key-exception-"]);
        let mut headers: Headers = incoming.filter(|header| !is_replaced(header.name)).collect();
        self.push_exception(&mut headers, "kafka_dlt-");
        push_origin(&mut headers, "kafka_dlt-", self.delivery, self.is_append_time);
        headers.push(GROUP.as_bytes(), Some(self.group.as_bytes()));
        headers
    }
}

/// The headers of the hop that redrives a record: its first attempt, due now.
pub(crate) fn redrive_headers(
    delivery: &Delivery,
    (group, is_append_time): (&str, bool),
    redrive: Redrive<&str>,
    now: Time,
) -> Headers {
    let mut headers: Headers = delivery.record.payload.headers().filter(|header| !is_of_hop(header.name)).collect();
    push_origin(&mut headers, "kafka_", delivery, is_append_time);
    headers.push(GROUP.as_bytes(), Some(group.as_bytes()));
    let own = [
        ("resurge.redrives", redrive.count.to_string()),
        ("resurge.redrive-run", redrive.run.to_string()),
        ("resurge.first-error", redrive.first_error.to_owned()),
        ("resurge.first-failure", redrive.first_failure.to_string()),
    ];
    own.iter().for_each(|(name, value)| headers.push(name.as_bytes(), Some(value.as_bytes())));
    push_schedule(&mut headers, now.millis() as i64, 1, Time::from_millis(now.millis()));
    headers
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_take_the_shortest_form_that_keeps_their_sign() {
        let forms: [(i64, &[u8]); 7] = [
            (0, &[0]),
            (-1, &[0xff]),
            (127, &[0x7f]),
            (128, &[0, 0x80]),
            (-129, &[0xff, 0x7f]),
            (1_798_761_600_000, &[0x01, 0xa2, 0xce, 0x8b, 0xd4, 0]),
            (i64::MIN, &[0x80, 0, 0, 0, 0, 0, 0, 0]),
        ];
        for (number, bytes) in forms {
            let mut headers = Headers::default();
            push_varlen(&mut headers, DUE, number);
            assert_eq!(headers.iter().next().unwrap().value, Some(bytes));
            assert_eq!(read_varlen(Some(bytes)), Some(number));
        }
        assert_eq!([None, Some(&[][..]), Some(&[1; 9][..])].map(read_varlen), [None; 3]);
    }
}
