//! Calls with several records: filling them, and splitting one that fails as a whole.

use std::sync::Arc;

use super::entry::{Entry, Phase};
use super::partition::Admission;
use super::{CallId, Engine};
use crate::progress::Standing;
use crate::record::Delivery;
use crate::time::Time;
use crate::verdict::{Failure, Outcome, Verdict};

fn batch_max(entry: &Entry) -> usize {
    entry.trouble.as_ref().map_or(usize::MAX, |trouble| trouble.batch_max)
}

impl Engine {
    /// What else a call's partition has ready. Each heads a lane, so no two share a key.
    pub(super) fn fill_batch(&mut self, first: CallId, topic: usize) -> Vec<Delivery> {
        let (topic, mut deliveries) = (&self.plan.topics[topic], Vec::new());
        let rules = Admission::new(&self.plan.settings, &self.key_hasher, self.now);
        let partition = self.partitions.expect(first.ownership);
        let (mut size, mut rest) = (topic.batch.min(batch_max(&partition.ledger[first.entry])), Vec::new());
        while rest.len() + 1 < size
            && let Some(index) = partition.next_ready(&rules, &mut self.memory)
        {
            let entry = &partition.ledger[index];
            let is_other = partition.may_divert(index) || self.orders.skip_of(partition, index).is_some();
            if rest.len() + 2 > batch_max(entry) || !entry.is_plainly_due(self.now) || is_other {
                partition.ready.push_front(index);
                break;
            }
            size = size.min(batch_max(entry));
            deliveries.push(partition.delivery(index, entry.attempts() + 1));
            partition.enter(index, Phase::Running, self.now);
            topic.rate.into_iter().for_each(|limiter| self.limiters[limiter].take(self.now));
            rest.push(index);
        }
        if !rest.is_empty() {
            self.batches.insert(first, rest);
        }
        deliveries
    }

    pub(super) fn end_batch(&mut self, first: CallId, rest: &[u32], outcome: Outcome) {
        let ids = [first].into_iter().chain(rest.iter().map(|&entry| CallId { entry, ..first }));
        let partition = self.partitions.expect(first.ownership);
        partition.stir();
        let policy = &self.plan.topics[partition.topic].policy;
        match outcome {
            // The other verdicts say nothing against any one record.
            Outcome::Failed(failure)
                if !failure.is_death
                    && matches!(
                        policy.classify(&failure).0,
                        Verdict::Transient | Verdict::Retry | Verdict::Invalid
                    ) =>
            {
                self.split(&ids.collect::<Vec<_>>(), *failure);
            }
            outcome => {
                ids.zip(outcome.for_each(rest.len() + 1)).for_each(|(id, outcome)| self.end_call(id, outcome, false))
            }
        }
    }

    /// Any of the records may be at fault, so none uses an attempt, and they go again in batches of half the size.
    fn split(&mut self, ids: &[CallId], mut failure: Failure) {
        failure.clean(&self.plan.secrets);
        let partition = self.partitions.expect(ids[0].ownership);
        let policy = &self.plan.topics[partition.topic].policy;
        let (verdict, rule) = policy.classify(&failure);
        self.counters.calls[verdict as usize] += 1;
        let due = self.now + failure.after.unwrap_or_default().min(policy.ladder(rule).max);
        if verdict != Verdict::Invalid {
            self.guards[partition.topic].fail(partition.key(ids[0].entry), &Arc::new(failure), self.now);
        }
        for &id in ids.iter().rev() {
            let partition = self.partitions.expect(id.ownership);
            partition.ledger[id.entry].troubled().batch_max = ids.len().div_ceil(2);
            if due > self.now {
                self.wait(id, due);
            } else {
                partition.enter(id.entry, Phase::Queued, self.now);
                partition.ready.push_front(id.entry);
                partition.schedule(&mut self.runnable);
            }
        }
    }
}

impl Entry {
    /// Whether nothing but a call is to be done with it now.
    fn is_plainly_due(&self, now: Time) -> bool {
        self.trouble.as_ref().is_none_or(|trouble| {
            matches!(trouble.standing, Standing::Due(due) if due <= now) && !trouble.history.suspicion.is_suspect
        })
    }
}
