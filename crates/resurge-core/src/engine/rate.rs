//! `handler.rate`: spaces calls evenly, at this member's part of the group's rate.

use std::time::Duration;

use super::Ownership;
use crate::settings::Rate;
use crate::time::Time;

/// Timers are coarse, so calls that fell due up to this long ago are still made.
const CATCH_UP_NANOS: u64 = 10_000_000;

pub(super) struct Limiter {
    rate: Rate,
    interval_nanos: u64,
    next_nanos: u64,
    blocked: Vec<Ownership>,
}

fn nanos(time: Time) -> u64 {
    time.micros().saturating_mul(1000)
}

impl Limiter {
    pub fn new(rate: Rate) -> Self {
        Self { rate, interval_nanos: 0, next_nanos: 0, blocked: Vec::new() }
    }

    pub fn set_part(&mut self, owned_partitions: usize, all_partitions: usize) {
        let part = owned_partitions.max(1) as f64 / all_partitions.max(owned_partitions).max(1) as f64;
        self.interval_nanos = (self.rate.per.as_nanos() as f64 / (f64::from(self.rate.calls) * part)) as u64;
    }

    pub fn allows(&self, now: Time) -> bool {
        self.next_nanos <= nanos(now)
    }

    pub fn take(&mut self, now: Time) {
        let start = self.next_nanos.max(nanos(now).saturating_sub(CATCH_UP_NANOS));
        self.next_nanos = start.saturating_add(self.interval_nanos);
    }

    /// Sets a partition aside until a call is allowed again.
    pub fn block(&mut self, ownership: Ownership) {
        self.blocked.push(ownership);
    }

    pub fn blocks(&self, ownership: Ownership) -> bool {
        self.blocked.contains(&ownership)
    }

    pub fn unblock(&mut self, now: Time) -> impl Iterator<Item = Ownership> {
        let count = if self.allows(now) { self.blocked.len() } else { 0 };
        self.blocked.drain(..count)
    }

    pub fn next_deadline(&self) -> Option<Time> {
        (!self.blocked.is_empty()).then(|| Time::from_epoch(Duration::from_micros(self.next_nanos.div_ceil(1000))))
    }
}
