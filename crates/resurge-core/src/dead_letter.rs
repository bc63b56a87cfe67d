//! The plain-text headers that a dead letter gets. `docs/formats.md` describes them.

use crate::record::{Delivery, Headers};
use crate::time::Time;
use crate::verdict::{Failure, Reason};

/// The added headers never take more than this, which created topics have room for.
pub const HEADER_BYTES_MAX: usize = 8 * 1024;

/// Error names and messages are cut to these lengths. Masking can double them, and they still fit.
pub(crate) const ERROR_BYTES_MAX: usize = 256;
pub(crate) const MESSAGE_BYTES_MAX: usize = 2048;

const NAMES: [&str; 15] = [
    "resurge.version",
    "resurge.topic",
    "resurge.partition",
    "resurge.offset",
    "resurge.timestamp",
    "resurge.group",
    "resurge.idempotency-key",
    "resurge.attempts",
    "resurge.reason",
    "resurge.error",
    "resurge.message",
    "resurge.first-error",
    "resurge.first-failure",
    "resurge.redrives",
    "resurge.redrive-run",
];

/// It says that the Spring headers before it were added too, and aren't the record's own.
pub(crate) const SPRING_MARK: &str = "resurge.spring";

/// Whether resurge writes a header of this name. One that a source record has is replaced, so that none pile up.
pub fn is_added(name: &[u8]) -> bool {
    name.starts_with(b"resurge.") && NAMES.iter().chain([&SPRING_MARK]).any(|added| added.as_bytes() == name)
}

/// What a dead letter says about its record.
pub(crate) struct Account<'a> {
    pub delivery: &'a Delivery,
    pub group: &'a str,
    pub reason: Reason,
    pub failure: &'a Failure,
    pub first_error: &'a str,
    pub first_failure: Time,
}

impl Account<'_> {
    pub fn headers(&self) -> Headers {
        let Delivery { source, record, attempt, .. } = self.delivery;
        let [partition, offset, timestamp, attempts, first_failure, redrives, run] = &mut [itoa::Buffer::new(); 7];
        let redrive = source.redrive.as_ref();
        let values: [&str; NAMES.len()] = [
            "1",
            &source.topic,
            partition.format(source.partition),
            offset.format(record.offset),
            timestamp.format(record.timestamp),
            self.group,
            &source.idempotency_key(record),
            attempts.format(*attempt),
            self.reason.name(),
            &self.failure.error,
            &self.failure.message,
            redrive.map_or(self.first_error, |redrive| &redrive.first_error),
            first_failure.format(redrive.map_or(self.first_failure.millis(), |redrive| redrive.first_failure)),
            redrives.format(source.redrives()),
            source.run().map_or("", |number| run.format(number)),
        ];
        let mut headers = Headers::with_capacity(384 + values.iter().map(|value| value.len()).sum::<usize>());
        for (name, value) in NAMES.iter().zip(values).take(NAMES.len() - usize::from(source.run().is_none())) {
            headers.push(name.as_bytes(), Some(value.as_bytes()));
        }
        headers
    }
}
