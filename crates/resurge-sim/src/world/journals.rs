//! A member's appends to the retry topics, its reading of them, and its trims.

use std::time::Duration;

use resurge_core::engine::{Append, Engine, PartitionId, Reading, WriteError, WriteErrorKind};
use resurge_core::record::{Fetched, Headers, Payload};
use resurge_core::time::Time;

use super::driver::Message;
use super::network::{DELAY_MAX, Fate, Request};
use super::transactions::Item;
use super::{Handlers, Scheduled, World};
use crate::broker::{Fetch, Fetcher};
use crate::history::{Event, MemberId};

/// The longest that a troubled fetch takes.
const SLOW_READ_MAX: Duration = Duration::from_millis(700);

/// A member's clients for the retry topics.
#[derive(Default)]
pub(super) struct JournalClients {
    /// By [`Reading`].
    pub readers: [Fetcher; 2],
    /// When the next fetch is answered.
    read_at: Time,
    /// When the latest sound append arrives. None overtakes it, as under an idempotent producer.
    arrives_at: Time,
}

pub(super) fn stored_form(append: &Append) -> Payload {
    let mut headers = Headers::default();
    append.headers().for_each(|header| headers.push(header.name, header.value));
    Payload::new(append.payload.key(), append.payload.value(), &headers)
}

impl<H: Handlers> World<H> {
    pub(super) fn send_appends(&mut self, member: MemberId, id: PartitionId, appends: Vec<Append>) {
        for append in appends {
            if self.members[member].plan.transactions.is_some() {
                self.send_in_transaction(member, Item::Append(id, append));
                continue;
            }
            // A run has many entries, and most runs should get some way.
            let is_troubled = self.now < self.troubles.writes && self.rng.bool();
            let fate = self.draw_fate(is_troubled);
            if fate == Fate::Late {
                self.fail_append(member, &append, WriteErrorKind::Other, "timed out");
            }
            let request = Scheduled::Request(member, Request::AppendArrives(id, append, fate));
            let delay = self.up_to(if fate == Fate::Normal { self.timing.latency } else { DELAY_MAX });
            let (arrival, clients) = (self.now.max(self.troubles.outage) + delay, &mut self.members[member].journals);
            if fate != Fate::Late {
                clients.arrives_at = clients.arrives_at.max(arrival);
            }
            let arrival = arrival.max(clients.arrives_at);
            self.schedule(arrival, request);
        }
    }

    fn fail_append(&mut self, member: MemberId, append: &Append, kind: WriteErrorKind, text: &str) {
        self.travel(Scheduled::Deliver(
            member,
            Message::AppendFailed(append.id, WriteError { kind, text: text.to_owned() }),
        ));
    }

    pub(super) fn store_append(&mut self, member: MemberId, id: PartitionId, append: &Append, fate: Fate) {
        if append.payload.size() > self.troubles.parked_bytes_max.unwrap_or(usize::MAX) {
            return self.fail_append(member, append, WriteErrorKind::TooLarge, "message too large");
        }
        if fate == Fate::Failed {
            return self.fail_append(member, append, WriteErrorKind::Other, "not enough replicas");
        }
        self.append_to_journal(id, stored_form(append));
        if fate == Fate::AnswerLost {
            self.fail_append(member, append, WriteErrorKind::Other, "timed out");
        } else if fate != Fate::Late && self.is_share() {
            self.travel(Scheduled::Deliver(member, Message::AppendStored(append.id)));
        }
    }

    pub(super) fn append_to_journal(&mut self, id: PartitionId, payload: Payload) {
        let timestamp = self.now.millis() as i64;
        let offset = self.broker.journal(id).append(timestamp, payload.clone());
        self.record(Event::Appended(id, Fetched { offset, timestamp, payload }));
        self.wake_all();
    }

    pub(super) fn send_trim(&mut self, member: MemberId, id: PartitionId, before: i64) {
        // Nothing waits for a trim, so it may be late at any time.
        let fate = self.draw_fate(self.timing.trims_straggle);
        if fate != Fate::Failed {
            self.after(fate, Scheduled::Request(member, Request::TrimArrives(id, before)));
        }
    }

    pub(super) fn trim(&mut self, id: PartitionId, before: i64) {
        self.broker.journal(id).delete_before(before);
        self.record(Event::Trimmed(id, before));
    }

    /// Returns whether there was anything to read.
    pub(super) fn read_journals(&mut self, member: MemberId, engine: &mut Engine) -> bool {
        let (clients, journals) = (&mut self.members[member].journals, &self.broker.journals);
        let fetchable = || {
            let each =
                |reading: Reading| clients.readers[reading as usize].fetchable(journals).map(move |id| (reading, id));
            each(Reading::Tail).chain(each(Reading::Sweep))
        };
        let count = fetchable().count();
        if count == 0 || self.now < self.troubles.outage.max(clients.read_at) {
            return false;
        }
        let (reading, id) = fetchable().nth(self.rng.usize(..count)).expect("it was counted");
        let is_troubled = self.now < self.troubles.journal_reads;
        let records = if is_troubled { 1 + self.rng.usize(..2) } else { self.rng.usize(1..=self.timing.fetch_records) };
        let log = &journals[&id];
        match clients.readers[reading as usize].fetch(id, log, records) {
            Fetch::Records(_) if self.now < self.troubles.fetches && self.rng.bool() => {
                engine.handle_journal_read_failed(reading, id, "corrupt batch".to_owned());
                self.record(Event::Fault(self.now));
            }
            Fetch::Records(records) => engine.handle_journal_read(reading, id, log.start(), records.iter().cloned()),
            Fetch::End(end) => engine.handle_journal_end_reached(reading, id, log.start(), end),
        }
        if is_troubled {
            let read_at = self.now + self.up_to(SLOW_READ_MAX);
            self.members[member].journals.read_at = read_at;
            self.schedule(read_at, Scheduled::Wake(member));
        }
        true
    }
}
