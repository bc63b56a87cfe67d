//! What a redrive sends, how far it may run ahead of the group, and when it gives up.

use std::time::Duration;

use serde::Serialize;

use super::{Account, Format, Letter};
use crate::dead_letter::ERROR_BYTES_MAX;
use crate::journal::{Entry, Parked, Request};
use crate::record::{Headers, Redrive, Source};
use crate::settings::Rate;
use crate::spring::redrive_headers;
use crate::time::Time;

/// A redrive never has more than this many with a running group, so that the group's own failures can still be parked.
const PENDING_MAX: u64 = 100_000;

/// After a delay, a paced redrive catches up by no more than this.
const CATCH_UP: Duration = Duration::from_millis(50);

impl Letter<'_> {
    /// Whether resurge or Spring wrote it for this group, with all that a redrive needs.
    pub fn is_of(&self, group: &str) -> bool {
        let Account { partition, offset, group: own, .. } = &self.account;
        let is_ours = match self.format {
            Format::Resurge => own.as_deref() == Some(group) && self.identity().is_some(),
            Format::Spring | Format::SpringRetry => own.as_deref().is_none_or(|own| own == group),
            _ => false,
        };
        is_ours && *partition >= Some(0) && offset.is_some_and(|offset| (0..i64::MAX).contains(&offset))
    }

    fn with_redrive<T>(&self, run: u64, make: impl FnOnce(Redrive<&str>) -> T) -> T {
        let account = &self.account;
        let first_error = account.first_error.as_ref().unwrap_or(&account.error);
        make(Redrive {
            count: account.redrives.saturating_add(1),
            run,
            partition: account.partition.unwrap_or(0),
            first_failure: account.first_failure.unwrap_or(self.time.max(0) as u64),
            first_error: &first_error[..first_error.floor_char_boundary(ERROR_BYTES_MAX)]
                .replace(char::is_control, " "),
        })
    }

    /// The entry that sends it back to its group, for which [`Letter::is_of`] holds.
    ///
    /// `source` is its source as it is now, which gives a letter of Spring's its idempotency key.
    pub fn request(&self, source: &Source, addressee: u64, run: u64, is_share: bool) -> Vec<u8> {
        self.with_redrive(run, |redrive| {
            let parked = Parked {
                replaces: None,
                source: self.identity().unwrap_or(source.identity),
                offset: self.account.offset.unwrap_or(0),
                timestamp: self.account.timestamp.unwrap_or(-1),
                redrive: Some(redrive),
                failed: None,
                errors: None,
            };
            let (partition, delivery_count) = (redrive.partition, is_share.into());
            let request = Request { addressee, stand_in: None, withdraws: None, partition, delivery_count, parked };
            Entry::Request(request).encode(Time::EPOCH)
        })
    }

    /// The headers of the hop that sends it back to its group's first tier.
    pub fn hop_headers(&self, source: &Source, (group, is_append_time): (&str, bool), run: u64, now: Time) -> Headers {
        let delivery = self.delivery(&self.account.topic.as_deref().map_or(source.topic.clone(), Into::into), group);
        self.with_redrive(run, |redrive| redrive_headers(&delivery, (group, is_append_time), redrive, now))
    }
}

/// What has become of the records that a redrive has sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Outcomes {
    /// Those that the handler has taken.
    pub succeeded: u64,
    /// Those that are dead letters again.
    pub failed_again: u64,
    /// Those that have failed again, and are held for an operator.
    pub held: u64,
    /// Those that an operator has saved to a file, and skipped.
    pub saved: u64,
    /// Those that are yet to end.
    pub pending: u64,
}

impl Outcomes {
    /// Of `sent` records, these many still wait, those that are held included, and these have a new dead letter.
    pub fn new(sent: u64, (waiting, held): (u64, u64), failed_again: u64) -> Self {
        // A crash can give a record two dead letters, and one is stored before its record stops waiting.
        let waiting = waiting.min(sent);
        let (ended, held) = (sent - waiting, held.min(waiting));
        let failed_again = failed_again.min(ended);
        Self { succeeded: ended - failed_again, failed_again, held, saved: 0, pending: waiting - held }
    }

    /// The same, where so many of those that left no dead letter were saved and skipped.
    pub fn with_saved(self, saved: u64) -> Self {
        let saved = saved.min(self.succeeded);
        Self { succeeded: self.succeeded - saved, saved, ..self }
    }

    /// Whether more have failed again than succeeded.
    pub fn are_mostly_failures(&self) -> bool {
        self.failed_again + self.held > self.succeeded
    }
}

/// Holds a redrive back.
#[derive(Clone, Copy, Debug)]
pub struct Pace {
    /// So many may fail without stopping it: a fifth of all, and from 10 to 100.
    tolerance: u64,
    interval: Duration,
    next_at: Time,
}

impl Pace {
    /// For a redrive of `total` records.
    pub fn new(total: u64, rate: Option<Rate>) -> Self {
        let interval = rate.map_or(Duration::ZERO, |rate| rate.per / rate.calls);
        Self { tolerance: (total / 5).clamp(10, 100), interval, next_at: Time::EPOCH }
    }

    /// How many records may have been sent to a running group. It starts small, and each success lets more go.
    pub fn allowance(&self, outcomes: &Outcomes) -> u64 {
        let Outcomes { succeeded, failed_again, held, .. } = *outcomes;
        succeeded + failed_again + held + (2 * self.tolerance + 4 * succeeded).min(PENDING_MAX)
    }

    /// Whether most fail again, so that the redrive is to stop.
    pub fn is_futile(&self, outcomes: &Outcomes) -> bool {
        outcomes.are_mostly_failures() && outcomes.failed_again + outcomes.held > self.tolerance
    }

    /// Books a record if the rate lets it go now, and otherwise gives the wait.
    #[inline]
    pub fn take(&mut self, now: Time) -> Result<(), Duration> {
        if now < self.next_at {
            return Err(self.next_at.since(now));
        }
        let is_first = self.next_at == Time::EPOCH;
        self.next_at = if is_first { now } else { self.next_at.max(now.minus(CATCH_UP)) } + self.interval;
        Ok(())
    }
}
