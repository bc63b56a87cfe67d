//! Where a share group's records are once the broker has let go of them: in requests, or parked by those.

use std::collections::{BTreeMap, BTreeSet};

use resurge_core::engine::{Ack, PartitionId};
use resurge_core::journal::Entry;
use resurge_core::progress::{ProgressMap, Standing};
use resurge_core::time::Time;

use super::Conditions;
use super::facts::{covers, decode};
use super::journal::Journal;
use crate::history::{Event, Position};

#[derive(Default)]
pub(super) struct Custody {
    /// The records that the broker will deliver no more.
    pub let_go: BTreeSet<Position>,
    /// When each record was first acquired, and its highest delivery count.
    pub deliveries: BTreeMap<Position, (Time, u16)>,
    /// A fault may have left a second copy of any record that was acquired by then.
    pub disturbed_until: Time,
    /// Of those that it has let go, the ones whose place the latest event may have taken.
    pub endangered: Vec<Position>,
    /// Where each record's requests are.
    requests: BTreeMap<Position, Vec<(PartitionId, i64)>>,
    inboxes: BTreeMap<PartitionId, Inbox>,
}

#[derive(Default)]
struct Inbox {
    /// The record of each request, by position.
    requests: BTreeMap<i64, Position>,
    /// Those that are neither trimmed nor withdrawn, each with its nonce if it is a stand-in.
    readable: BTreeMap<i64, Option<u64>>,
    commit: ProgressMap,
    journal: Journal,
}

impl Custody {
    /// Whether an event is about a retry topic's partition, which no other fact is.
    pub fn is_about_inbox(event: &Event) -> bool {
        matches!(event, Event::Committed(..) | Event::Appended(..) | Event::Trimmed(..) | Event::LateCommit(_))
    }

    pub fn apply(&mut self, Conditions { plan, clocks_differ, .. }: Conditions<'_>, now: Time, event: &Event) {
        let mut endangered = Vec::new();
        match *event {
            Event::Acquired(_, position, count) => {
                let (_, highest) = self.deliveries.entry(position).or_insert((now, count));
                *highest = count.max(*highest);
            }
            // A new owner whose clock is ahead takes an inherited stand-in to be due.
            Event::Assigned(..) if clocks_differ => self.disturbed_until = self.disturbed_until.max(now),
            Event::Acknowledged(position, Ack::Accept | Ack::Reject) => {
                self.let_go.insert(position);
                endangered.push(position);
            }
            Event::Redriven(position, _) => _ = self.let_go.insert(position),
            Event::Fault(until) => self.disturbed_until = self.disturbed_until.max(until),
            Event::Disrupted(_) | Event::FellOut(_) => self.disturbed_until = self.disturbed_until.max(now),
            Event::Committed(id, ref commit) => {
                let inbox = self.inboxes.entry(id).or_default();
                let base = std::mem::replace(&mut inbox.commit, decode(commit)).base();
                endangered.extend(inbox.requests.range(base..).map(|(_, record)| *record));
            }
            Event::Trimmed(id, before) => {
                let inbox = self.inboxes.entry(id).or_default();
                let trimmed = inbox.readable.extract_if(..before, |_, _| true).map(|(position, _)| position);
                endangered.extend(trimmed.chain(inbox.journal.trim(before).drops).map(|it| inbox.requests[&it]));
            }
            Event::Appended(id, ref record) => {
                let inbox = self.inboxes.entry(id).or_default();
                let change =
                    inbox.journal.append(record, (&plan.topics[id.topic].name, &plan.settings.consumer_group()));
                let nonce = match Entry::decode(&record.payload, Time::MAX) {
                    Ok(Entry::Withdrawal(nonce)) => Some(nonce),
                    Ok(Entry::Request(request)) => {
                        let source = Position::of_request(id, &request);
                        self.requests.entry(source).or_default().push((id, record.offset));
                        inbox.requests.insert(record.offset, source);
                        inbox.readable.insert(record.offset, request.stand_in);
                        request.withdraws
                    }
                    _ => None,
                };
                let withdrawn = nonce.map(|nonce| inbox.readable.extract_if(.., move |_, own| *own == Some(nonce)));
                let gone = withdrawn.into_iter().flatten().map(|(position, _)| position).chain(change.drops);
                endangered.extend(gone.map(|position| inbox.requests[&position]));
            }
            _ => {}
        }
        endangered.retain(|position| self.let_go.contains(position));
        self.endangered = endangered;
    }

    pub fn is_disturbed(&self, position: Position) -> bool {
        self.deliveries.get(&position).is_none_or(|&(first, _)| first <= self.disturbed_until)
    }

    /// Whether a new owner of the retry topics would call the record.
    pub fn keeps(&self, record: Position) -> bool {
        self.requests.get(&record).into_iter().flatten().any(|(id, position)| {
            let Inbox { readable, commit, journal, .. } = &self.inboxes[id];
            (readable.contains_key(position) && !covers(commit, *position)) || journal.parked.contains_key(position)
        })
    }

    /// The records that a new owner of this partition finds named.
    pub fn named(&self, id: PartitionId) -> Vec<Position> {
        let Some(Inbox { requests, commit, journal, .. }) = self.inboxes.get(&id) else { return Vec::new() };
        let holes = commit.holes.iter().map(|hole| (hole.offset, hole.failed));
        let all = holes.chain(journal.parked.iter().map(|(&position, &failed)| (position, failed)));
        all.filter(|(_, failed)| matches!(failed, Some((_, Standing::Named { .. }))))
            .map(|(position, _)| requests[&position])
            .collect()
    }
}
