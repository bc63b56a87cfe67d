//! A tier's owner may have none of its source's partitions, and so see no sign of an outage.
//!
//! Before it gives up a hop, it waits for a success of its own or looks at what the source's owners have committed.

use std::time::Duration;

use super::entry::Phase;
use super::partition::Partition;
use super::{Action, CallId, Commit, Engine, Notice};
use crate::progress::{ProgressMap, Standing};
use crate::time::Time;

/// By then the source's owners have committed what they met at the same time.
const DELAY: Duration = Duration::from_millis(600);

/// An outage leaves at least the records of its check waiting.
const FAILURES_MIN: usize = 3;

#[derive(Default)]
pub(super) struct Inquiry {
    /// The hops at their caps, each with the time from which an answer speaks for it.
    pub hops: Vec<(CallId, Time)>,
    ask_at: Time,
    asked_at: Option<Time>,
    has_shown_outage: bool,
}

impl Inquiry {
    pub fn next_deadline(&self) -> Option<Time> {
        self.hops.first().filter(|_| self.asked_at.is_none()).map(|&(_, ripe_at)| ripe_at.max(self.ask_at))
    }
}

/// Whether several records have failed, and none has succeeded since.
fn is_failing(commits: &[Commit]) -> bool {
    let maps = Vec::from_iter(commits.iter().map(|commit| ProgressMap::of(commit).0));
    let last_success = maps.iter().filter_map(|map| map.last_success).max();
    let failed = maps.iter().flat_map(|map| &map.holes).filter_map(|hole| hole.failed);
    failed.filter(|(history, _)| !history.is_blank() && Some(history.first_failure) >= last_success).count()
        >= FAILURES_MIN
}

impl Engine {
    pub(super) fn doubt_hop(&mut self, id: CallId, standing: Standing) {
        let partition = self.partitions.expect(id.ownership);
        partition.set_standing(id.entry, standing);
        partition.enter(id.entry, Phase::Doubted, self.now);
        self.guards[partition.topic].inquiry.hops.push((id, self.now + DELAY));
    }

    /// Returns whether it has asked.
    pub(super) fn inquire(&mut self, topic: usize) -> bool {
        let inquiry = &mut self.guards[topic].inquiry;
        let is_due = inquiry.next_deadline().is_some_and(|deadline| deadline <= self.now);
        if is_due {
            (inquiry.asked_at, inquiry.ask_at) = (Some(self.now), self.now + DELAY);
            self.actions.push_back(Action::Inquire(topic));
        }
        is_due
    }

    /// Takes the one result that each [`Action::Inquire`] has: the source's commits, or `None` if they can't be read.
    pub fn handle_inquired(&mut self, topic: usize, commits: Option<&[Commit]>) {
        // The hops may hold the very memory that the source needs to show a success.
        let is_starved = |it: &Partition| it.held == 0 && it.pause.is_some_and(|pause| pause.refused > 0);
        let can_recover = !self.partitions.iter().filter(|it| it.id.topic == topic).any(is_starved);
        let inquiry = &mut self.guards[topic].inquiry;
        match (inquiry.asked_at.take(), commits.map(|commits| can_recover && is_failing(commits))) {
            (_, Some(true)) => inquiry.has_shown_outage = !inquiry.hops.is_empty(),
            (Some(asked_at), Some(false)) => self.judge_hops(topic, asked_at),
            _ => {}
        }
    }

    /// There is no outage now. The hops that met one get their last attempts back.
    pub(super) fn judge_hops(&mut self, topic: usize, ripe_by: Time) {
        let inquiry = &mut self.guards[topic].inquiry;
        let was_outage = std::mem::take(&mut inquiry.has_shown_outage);
        for (id, _) in Vec::from_iter(inquiry.hops.extract_if(.., |(_, ripe_at)| was_outage || *ripe_at <= ripe_by)) {
            let Some(partition) = self.partitions.owned(id.ownership).filter(|it| it.leaving.is_none()) else {
                continue;
            };
            if was_outage {
                partition.refund(id.entry, &self.guards[topic], self.now, &mut self.runnable);
                let notice = Notice::Refunded(partition.delivery(id.entry, partition.ledger[id.entry].attempts() + 1));
                self.notify(notice);
            } else if let Some(Standing::GivenUp { reason, rule }) = partition.ledger[id.entry].standing() {
                self.judge(id, reason, rule);
            }
        }
    }
}
