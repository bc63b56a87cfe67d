//! The headers of other tools' dead letters. Where a name repeats, the last counts.

use std::borrow::Cow;

use super::{Account, Format, number, text};
use crate::record::Payload;

/// The tool that adds a header of this name whenever it writes a dead letter.
#[inline]
pub(super) fn marked_by(name: &[u8]) -> Option<Format> {
    let prefixes: [(&[u8], Format); 9] = [
        (b"kafka_dlt-exception-", Format::Spring),
        (b"kafka_dlt-key-exception-", Format::Spring),
        (b"kafka_dlt-original-topic", Format::Spring),
        (b"kafka_exception-", Format::SpringRetry),
        (b"kafka_key-exception-", Format::SpringRetry),
        (b"kafka_original-topic", Format::SpringRetry),
        (b"__connect.errors.", Format::Connect),
        (b"__streams.errors.", Format::Streams),
        (b"__dlq.errors.", Format::Broker),
    ];
    prefixes.into_iter().find(|(prefix, _)| name.starts_with(prefix)).map(|(_, format)| format)
}

fn last<'a>(payload: &'a Payload, prefix: &str, name: &str) -> Option<&'a [u8]> {
    let is_named = |own: &[u8]| own.strip_prefix(prefix.as_bytes()) == Some(name.as_bytes());
    payload.headers().filter(|header| is_named(header.name)).last()?.value
}

/// The class and the message of the exception that Spring's headers of this family name.
pub(crate) fn spring_error<'a>(payload: &'a Payload, prefix: &str) -> Thrown<'a> {
    let either = |name: &str| last(payload, prefix, &name["key-".len()..]).or_else(|| last(payload, prefix, name));
    let error = last(payload, prefix, "exception-cause-fqcn").or_else(|| either("key-exception-fqcn"));
    let message = either("key-exception-message").map(without_wrapper);
    either("key-exception-stacktrace").and_then(root_cause).unwrap_or((error, message))
}

pub(super) fn read(format: Format, payload: &Payload) -> Account<'_> {
    let prefix = match format {
        Format::Spring => "kafka_dlt-",
        Format::SpringRetry => "kafka_",
        Format::Connect => "__connect.errors.",
        Format::Streams => "__streams.errors.",
        Format::Broker => "__dlq.errors.",
        Format::Resurge | Format::Unknown => return Account { error: "Unknown".into(), ..Account::default() },
    };
    let get = |name: &str| last(payload, prefix, name);
    let mut account = Account {
        topic: text(get("topic")),
        partition: number(get("partition")),
        offset: number(get("offset")),
        ..Account::default()
    };
    let (error, message, trace) = match format {
        Format::Connect => {
            account.reason = text(get("stage"));
            (get("exception.class.name"), get("exception.message"), get("exception.stacktrace"))
        }
        Format::Streams => (get("exception"), get("message"), get("stacktrace")),
        Format::Broker => {
            (account.group, account.attempts) = (text(get("group")), number(get("delivery.count")));
            (Some(&b"ShareGroup"[..]), get("message"), None)
        }
        _ => {
            let long = |name| Some(i64::from_be_bytes(get(name)?.try_into().ok()?));
            let int = |value: Option<&[u8]>| Some(i32::from_be_bytes(value?.try_into().ok()?));
            account.topic = text(get("original-topic"));
            (account.partition, account.offset) = (int(get("original-partition")), long("original-offset"));
            account.timestamp = long("original-timestamp");
            account.group = text(payload.header("kafka_dlt-original-consumer-group"));
            // It counts the attempt that would have come next.
            account.attempts =
                int(payload.header("retry_topic-attempts")).and_then(|next| u32::try_from(next).ok()?.checked_sub(1));
            let (error, message) = spring_error(payload, prefix);
            (error, message, None)
        }
    };
    let (error, message) = trace.and_then(root_cause).unwrap_or((error, message));
    (account.error, account.message) =
        (text(error).unwrap_or(Cow::Borrowed("Unknown")), text(message).unwrap_or_default());
    account
}

/// Spring puts the message of its own exception before the listener's.
fn without_wrapper(message: &[u8]) -> &[u8] {
    let end = message.windows(2).position(|pair| pair == b"; ").filter(|_| message.starts_with(b"Listener "));
    end.map_or(message, |end| &message[end + 2..])
}

type Thrown<'a> = (Option<&'a [u8]>, Option<&'a [u8]>);

/// The class and the message of the last cause in a Java stack trace. Those of suppressed exceptions are indented.
fn root_cause(trace: &[u8]) -> Option<Thrown<'_>> {
    let line = str::from_utf8(trace).ok()?.rsplit_once("\nCaused by: ")?.1.lines().next()?;
    let (class, message) = line.split_once(": ").unwrap_or((line, ""));
    Some((Some(class.as_bytes()), Some(message.as_bytes())))
}
