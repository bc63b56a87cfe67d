//! What holds up a topic, a partition or a record, in words for an operator.

use std::time::Duration;

use super::entry::{Entry, Phase};
use super::guard::{Guard, State};
use super::partition::{Partition, Role};
use super::writes::Pending;
use super::{Delayed, Engine};
use crate::overview::DELAYED_LISTED;
use crate::progress::Standing;
use crate::spring::Hop;
use crate::time::{Human, Time};

/// A call or a write is listed once it has taken this long, or at once if its record has failed.
const SLOW: Duration = Duration::from_secs(1);

impl Engine {
    /// The outage or the limit that holds up a guard's whole topic.
    pub(super) fn topic_problem(&self, guard: &Guard) -> Option<String> {
        if guard.is_tripped {
            return Some("`dead_letter.limit` is reached, so the topic is paused until `resurge resume`".to_owned());
        }
        let (State::Open { since }, Some(failure)) = (guard.state, &guard.latest_failure) else { return None };
        let (lasted, probe) = (Human(self.now.since(since)), Human(self.plan.settings.outage.probe));
        let doubt = match guard.has_no_fresh_probe() {
            true => "; no other record can be tried, so if these are just bad, `resurge resume` or set `outage.limit`",
            false => "",
        };
        Some(format!(
            "every call has failed for {lasted}, so this is an outage, probed every {probe}: {failure}{doubt}"
        ))
    }

    pub(super) fn transaction_problem(&self) -> Option<String> {
        let error = self.transactions.as_ref()?.error.as_ref()?;
        Some(format!("transactions fail ({}): {}", error.kind, error.text))
    }

    fn guard_problem(&self, partition: &Partition) -> Option<String> {
        let guard = &self.guards[partition.topic];
        let failure = guard.latest_failure.as_ref().map(ToString::to_string).unwrap_or_default();
        Some(match guard.state {
            _ if let Some(problem) = self.topic_problem(guard) => problem,
            State::Checking => format!("many keys have failed, and other records are tried for an outage: {failure}"),
            _ if self.isolation.excludes_others() => "a record that may kill the handler runs alone".to_owned(),
            _ if guard.blocked.contains(&partition.ownership) => {
                format!("{} calls at a time are allowed, after an outage or under throttling", guard.allowed)
            }
            _ => return None,
        })
    }

    pub(super) fn problem(&self, partition: &Partition) -> Option<String> {
        let next = partition.next_due(self.now).map(|record| record.offset);
        let journal = partition.journal.plan.as_ref().map_or("", |plan| &plan.topic);
        let has_work = next.is_some() || !partition.ready.is_empty() || !partition.journal.dormant.is_empty();
        let last_call = self.plan.settings.concurrency - 1;
        Some(if let Some(error) = &partition.fetch_error {
            format!("fetching at offset {} fails: {error}", partition.next_offset.unwrap_or(0))
        } else if let Some(error) = &partition.commit_error {
            format!("commits fail: {error}")
        } else if let Some(problem) = self.transaction_problem() {
            problem
        } else if partition.leaving.is_some() {
            "it is being handed over".to_owned()
        } else if let Some(error) = &partition.journal.error {
            format!("writing to {journal} fails: {error}")
        } else if let Some(error) = partition.journal.read_error() {
            format!("reading {journal} fails: {error}")
        } else if !partition.journal.is_restored() {
            format!("calls start once {journal} has been read")
        } else if !partition.is_confirmed {
            "calls start once a commit shows that this member owns it".to_owned()
        } else if partition.is_paused_by_order {
            "an operator has paused it".to_owned()
        } else if self.holds_calls() {
            "calls wait until the records that were delivered again are parked".to_owned()
        } else if let Some(problem) = self.guard_problem(partition) {
            problem
        } else if self.plan.settings.drain && matches!(partition.role, Role::Source) && partition.has_caught_up() {
            "it is draining, and takes no new records".to_owned()
        } else if next.is_some_and(|offset| !partition.map_has_room(offset)) {
            "its progress map is full, so new records wait for unfinished ones".to_owned()
        } else if next.is_some() && self.memory.extras_are_full(partition.write_cost + partition.failure_cost) {
            "its unconfirmed writes and its failures fill its part of `memory`".to_owned()
        } else if self.memory.writes_lag() {
            "unconfirmed writes fill their part of `memory`, so no records are fetched".to_owned()
        } else if self.limiters.iter().any(|limiter| limiter.blocks(partition.ownership)) {
            "its calls wait for `handler.rate`".to_owned()
        } else if has_work
            && partition.running == 0
            && self.running + self.isolation.waiting() >= self.plan.settings.concurrency
        {
            "other partitions' calls take up all of `concurrency`".to_owned()
        } else if self.isolation.holds(partition.ownership)
            || (has_work && (self.running..self.running + self.isolation.waiting()).contains(&last_call))
        {
            "after a crash, each call waits until it is named in Kafka".to_owned()
        } else if partition.journal.is_slow(self.now.minus(SLOW)) {
            format!("what it has written to {journal} is yet to be confirmed")
        } else if partition.journal.away().take(DELAYED_LISTED).any(|slot| slot.due < self.now) {
            format!("records that are due are being read back from {journal}, as `memory` has room")
        } else if partition.pause.is_some_and(|pause| pause.refused == 0) {
            "it is about to be read again from its start".to_owned()
        } else if partition.pause.is_some() && (next.is_some() || partition.backlog.is_empty()) {
            "`memory` has no room for its next record, so fetching is paused".to_owned()
        } else {
            return None;
        })
    }

    pub(super) fn oldest_delayed<'a>(
        &self,
        partition: &Partition,
        failing: impl Fn(u32) -> Option<&'a Pending>,
    ) -> Vec<Delayed> {
        let is_notable = |(_, entry): &(u32, &Entry)| entry.phase != Phase::Queued;
        let mut entries: Vec<_> = partition.ledger.all().filter(is_notable).collect();
        entries.sort_unstable_by_key(|(_, entry)| entry.record.offset);
        let loaded = entries.into_iter().filter_map(|(index, _)| self.delayed(partition, index, failing(index)));
        let away = partition.journal.away().map(|slot| {
            let reason = match slot.due {
                Time::MAX => "it is parked, and give_up is hold".to_owned(),
                due if due > self.now => {
                    format!("it is parked, and its retry is due in {}", Human(due.since(self.now)))
                }
                _ => "it is due, and is being read back from the retry topic".to_owned(),
            };
            let position =
                matches!(partition.role, Role::Source).then(|| format!("{}@{}", partition.source, slot.offset));
            Delayed { offset: slot.offset, position, attempts: slot.attempts.into(), reason, error: None }
        });
        let hop =
            partition.backlog.iter().zip(partition.backlog_dues(self.now)).next().filter(|(_, due)| *due > self.now);
        let hop = hop.map(|(record, due)| {
            let reason = format!("its retry is due in {}", Human(due.since(self.now)));
            Delayed::new(
                format!("{}@{}", partition.source, record.offset),
                record.offset,
                Hop(record).attempts(),
                reason,
            )
        });
        let mut delayed: Vec<_> = loaded.take(DELAYED_LISTED).chain(away.take(DELAYED_LISTED)).chain(hop).collect();
        delayed.sort_by_key(|delayed| delayed.offset);
        delayed.dedup_by_key(|delayed| delayed.offset);
        delayed.truncate(DELAYED_LISTED);
        delayed
    }

    fn delayed(&self, partition: &Partition, index: u32, failing: Option<&Pending>) -> Option<Delayed> {
        let (entry, is_parked) = (&partition.ledger[index], !partition.ledger.is_hole(index));
        let is_over_limit = self.guards[partition.topic].is_tripped;
        let elapsed = self.now.since(entry.since);
        let is_notable = elapsed >= SLOW || entry.trouble.is_some();
        let reason = match (entry.phase, entry.standing(), failing) {
            (_, _, Some(Pending { write, error: Some(error), .. })) => {
                format!("writing to {} fails: {error}", write.topic)
            }
            (Phase::Waiting, Some(Standing::Due(due)), _) if partition.is_stand_in(entry.record.offset) => {
                format!(
                    "a member still has its call, and it is called here in {} if that one has died",
                    Human(due.since(self.now))
                )
            }
            (Phase::Waiting, Some(Standing::Due(due)), _) => {
                let parked = match partition.tier() {
                    Some(_) => &format!("it is in {}, and ", partition.source.topic),
                    None if is_parked => "it is parked, and ",
                    None => "",
                };
                let killer = match entry.trouble.as_ref().is_some_and(|it| it.history.suspicion.has_died_alone) {
                    true => "; it has killed the handler, and is given up only once another record has succeeded",
                    false => "",
                };
                format!("{parked}its retry is due in {}{killer}", Human(due.since(self.now)))
            }
            (Phase::Held, ..) if is_over_limit => "its dead letter would exceed `dead_letter.limit`".to_owned(),
            (Phase::Held, Some(Standing::GivenUp { reason, .. }), _) => {
                format!("its reason is {reason}, and give_up is hold")
            }
            (Phase::Held, ..) => "it stopped the consumer".to_owned(),
            (Phase::Doubted, ..) => "it is at its cap, and is given up unless other calls show an outage".to_owned(),
            (Phase::Isolating, ..) => "after a crash, its call waits until it is named in Kafka".to_owned(),
            (Phase::Ended, ..) => "it has ended, and its commit waits for the retry topic".to_owned(),
            (Phase::Running, ..) if is_notable => {
                format!("its call has run for {}", Human(elapsed))
            }
            (Phase::Writing(_), ..) if is_notable => format!("its write is unconfirmed after {}", Human(elapsed)),
            _ => return None,
        };
        let failures = entry.trouble.as_ref().and_then(|trouble| trouble.failures.as_ref());
        let error = failures.map(|(_, latest)| latest.to_string());
        let position = Some(partition.delivery(index, 0).to_string());
        Some(Delayed { offset: entry.record.offset, position, attempts: entry.attempts(), reason, error })
    }
}
