//! A member's transactional producer: its writes and its steps, on their way to the broker and back.

use resurge_core::engine::{
    Append, Commit, PartitionId, TransactionError, TransactionErrorKind as Kind, TransactionStep, Write, WriteError,
    WriteErrorKind, WriteId, WriteKind,
};
use resurge_core::time::Time;

use super::driver::Message;
use super::journals::stored_form;
use super::network::{DELAY_MAX, Fate, Request, stored};
use super::{Handlers, Origin, Scheduled, World};
use crate::broker::{Epoch, Producer, Transaction};
use crate::history::{Event, MemberId};

/// The topics that handlers emit to take no larger record, as by Kafka's default.
const OUTPUT_BYTES_MAX: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Client {
    producer: Option<Producer>,
    /// Counts its starts and aborts. What was sent before one is refused or unheard of after it.
    spell: u64,
    /// When the latest sound write arrives. None overtakes it.
    arrives_at: Time,
    unanswered: usize,
    /// A step that waits for those answers.
    waiting: Option<TransactionStep>,
    /// What a write has shown of the transaction.
    failure: Option<Kind>,
    /// What the broker has stored of the open transaction, in order.
    written: Vec<(Write, Origin)>,
    /// The open transaction's number, once its timeout is on the agenda.
    number: Option<u64>,
}

pub(super) enum Item {
    Write(WriteId, Write, Origin),
    Append(PartitionId, Append),
}

/// A request or an answer, in the client's spell of this number.
pub(super) struct Leg(u64, Errand);

enum Errand {
    Store(Producer, Item, Fate),
    /// A write's answer reaches the client.
    Stored(Option<Message>, Option<Kind>),
    Start(String, Fate),
    Started(Producer),
    AddOffsets(Producer, Vec<(PartitionId, Commit)>, Option<Epoch>, Fate),
    /// The offsets' answer reaches the client, which asks for the commit.
    OffsetsAdded,
    Commit(Producer, Fate),
    Abort(Producer, Fate),
}

fn failed(kind: Kind, may_have_committed: bool) -> Message {
    Message::StepEnded(Err(TransactionError { kind, text: kind.to_string(), may_have_committed }))
}

fn refused(item: &Item, kind: WriteErrorKind, text: &str) -> Option<Message> {
    let error = WriteError { kind, text: text.to_owned() };
    Some(match item {
        Item::Write(id, ..) => Message::WriteEnded(*id, Err(error)),
        Item::Append(_, append) => Message::AppendFailed(append.id, error),
    })
}

impl<H: Handlers> World<H> {
    pub(super) fn has_transactions(&self) -> bool {
        self.members.iter().any(|member| member.plan.transactions.is_some())
    }

    fn leg(&self, member: MemberId, errand: Errand) -> Scheduled {
        Scheduled::Request(member, Request::Transactional(Leg(self.members[member].transactional.spell, errand)))
    }

    fn producer(&self, member: MemberId) -> Producer {
        self.members[member].transactional.producer.clone().expect("a producer is started before it is used")
    }

    pub(super) fn send_in_transaction(&mut self, member: MemberId, item: Item) {
        // A transaction has many writes, and some transactions should get through.
        let is_troubled = self.now < self.troubles.writes && self.rng.u8(..4) == 0;
        let fate = self.draw_fate(is_troubled);
        if fate == Fate::Late {
            self.travel(self.leg(
                member,
                Errand::Stored(refused(&item, WriteErrorKind::Other, "timed out"), Some(Kind::Abortable)),
            ));
        }
        let delay = self.up_to(if fate == Fate::Normal { self.timing.latency } else { DELAY_MAX });
        let (arrival, client) = (self.now.max(self.troubles.outage) + delay, &mut self.members[member].transactional);
        client.unanswered += 1;
        if fate != Fate::Late {
            client.arrives_at = client.arrives_at.max(arrival);
        }
        let arrival = arrival.max(client.arrives_at);
        self.schedule(arrival, self.leg(member, Errand::Store(self.producer(member), item, fate)));
    }

    pub(super) fn take_step(&mut self, member: MemberId, step: TransactionStep) {
        let client = &mut self.members[member].transactional;
        match step {
            TransactionStep::Start { id, .. } => {
                (client.spell, client.unanswered, client.failure) = (client.spell + 1, 0, None);
                client.arrives_at = self.now;
                self.ask(member, Kind::Network, |fate| Errand::Start(id, fate));
            }
            step if client.unanswered > 0 => client.waiting = Some(step),
            TransactionStep::Commit(commits) => match (client.failure, self.members[member].is_lost) {
                (Some(kind), _) => self.deliver(member, failed(kind, false)),
                (None, true) => self.deliver(member, failed(Kind::Evicted, false)),
                (None, false) => {
                    let (producer, epoch) = (self.producer(member), self.broker.group.epoch(member));
                    self.ask(member, Kind::Network, |fate| Errand::AddOffsets(producer, commits, epoch, fate));
                }
            },
            TransactionStep::CommitAgain => self.ask_for_commit(member),
            TransactionStep::Abort => match client.failure.take() {
                None | Some(Kind::Abortable) => {
                    client.spell += 1;
                    let producer = self.producer(member);
                    self.ask(member, Kind::Network, |fate| Errand::Abort(producer, fate));
                }
                Some(kind) => self.deliver(member, failed(kind, false)),
            },
        }
    }

    fn ask_for_commit(&mut self, member: MemberId) {
        let producer = self.producer(member);
        self.ask(member, Kind::CommitTimeout, |fate| Errand::Commit(producer, fate));
    }

    /// Sends a request to a coordinator. Unless it is answered, the step fails as `silence`.
    fn ask(&mut self, member: MemberId, silence: Kind, errand: impl FnOnce(Fate) -> Errand) {
        let fate = self.draw_commit_fate(silence == Kind::CommitTimeout);
        let timeout = Scheduled::Deliver(member, failed(silence, silence == Kind::CommitTimeout));
        let delay = self.up_to(if fate == Fate::Normal { self.timing.latency } else { DELAY_MAX });
        let arrival = self.now.max(self.troubles.outage) + delay;
        if fate != Fate::Failed {
            self.schedule(arrival, self.leg(member, errand(fate)));
        }
        match fate {
            Fate::Normal | Fate::Slow => {}
            Fate::Failed | Fate::AnswerLost => _ = self.schedule(arrival, timeout),
            Fate::Late => self.travel(timeout),
        }
    }

    pub(super) fn serve_leg(&mut self, member: MemberId, Leg(spell, errand): Leg) {
        let state = &mut self.members[member];
        let (is_current, frozen_until) = (spell == state.transactional.spell, state.frozen_until);
        let is_heard = is_current && !state.has_ended;
        let answer = |result: Result<Option<Errand>, Kind>, may_have_committed| match result {
            Ok(Some(errand)) => Scheduled::Request(member, Request::Transactional(Leg(spell, errand))),
            Ok(None) => Scheduled::Deliver(member, Message::StepEnded(Ok(()))),
            Err(kind) => Scheduled::Deliver(member, failed(kind, may_have_committed)),
        };
        let (answer, fate) = match errand {
            // librdkafka takes a new epoch after a write has timed out.
            Errand::Store(..) if !is_current => return,
            Errand::Store(producer, item, fate) => {
                let (message, failure) = self.store(member, &producer, item, fate);
                (
                    answer(Ok(Some(Errand::Stored(message, failure))), false),
                    if fate == Fate::Late { fate } else { Fate::Normal },
                )
            }
            Errand::Start(id, fate) => {
                (answer(Ok(Some(Errand::Started(self.broker.start_producer(&id)))), false), fate)
            }
            Errand::AddOffsets(producer, commits, epoch, fate) => {
                let added = self
                    .open(member, &producer)
                    .and_then(|()| self.broker.add_offsets(&producer, (member, epoch), &commits));
                (answer(added.map(|()| Some(Errand::OffsetsAdded)), false), fate)
            }
            Errand::Commit(producer, fate) => {
                let committed = self.broker.commit_transaction(&producer);
                (answer(committed.map(|it| it.map(|it| self.publish(member, it))).map(|_| None), true), fate)
            }
            Errand::Abort(producer, fate) => {
                (answer(self.broker.abort_transaction(&producer).map(|()| None), false), fate)
            }
            _ if !is_heard => return,
            errand if self.now < frozen_until => {
                self.schedule(frozen_until, answer(Ok(Some(errand)), false));
                return;
            }
            Errand::Stored(message, failure) => return self.hear_of_write(member, message, failure),
            Errand::Started(producer) => {
                state.transactional.producer = Some(producer);
                return self.deliver(member, Message::StepEnded(Ok(())));
            }
            Errand::OffsetsAdded => return self.ask_for_commit(member),
        };
        self.wake_all();
        if matches!(fate, Fate::Normal | Fate::Slow) {
            self.travel(answer);
        }
    }

    fn hear_of_write(&mut self, member: MemberId, message: Option<Message>, failure: Option<Kind>) {
        message.into_iter().for_each(|message| self.deliver(member, message));
        let client = &mut self.members[member].transactional;
        client.unanswered -= 1;
        client.failure = client.failure.filter(|&kind| kind != Kind::Abortable).or(failure).or(client.failure);
        if let Some(step) = client.waiting.take_if(|_| client.unanswered == 0) {
            self.take_step(member, step);
        }
    }

    fn open(&mut self, member: MemberId, producer: &Producer) -> Result<(), Kind> {
        let (number, state) = (self.broker.open_transaction(producer)?, &mut self.members[member]);
        if state.transactional.number.replace(number) != Some(number) {
            state.transactional.written.clear();
            let timeout = state.plan.transactions.as_ref().expect("it has a producer").timeout;
            self.schedule(self.now + timeout, Scheduled::TimeOut(number));
        }
        Ok(())
    }

    /// Gives the answer, and what it shows of the transaction.
    fn store(
        &mut self,
        member: MemberId,
        producer: &Producer,
        item: Item,
        fate: Fate,
    ) -> (Option<Message>, Option<Kind>) {
        if let Err(kind) = self.open(member, producer) {
            let kind = if kind == Kind::Fenced { Kind::InvalidEpoch } else { kind };
            return (refused(&item, WriteErrorKind::Aborted, "dropped"), Some(kind));
        }
        let refusal = match &item {
            _ if fate == Fate::Failed => Some((WriteErrorKind::Other, "not enough replicas")),
            Item::Write(_, write, _) if write.kind == WriteKind::DeadLetter => {
                self.troubles.dead_letter_topic_is_missing.then_some((WriteErrorKind::Missing, "unknown topic"))
            }
            Item::Write(_, write, origin)
                if write.kind == WriteKind::Output
                    && write.size() > self.troubles.output_bytes_max.unwrap_or(OUTPUT_BYTES_MAX) =>
            {
                self.record(Event::Rejected(origin.position));
                self.endanger_kept_writes();
                Some((WriteErrorKind::TooLarge, "message too large"))
            }
            Item::Append(_, append)
                if Some(append.payload.size()) > self.troubles.parked_bytes_max.or(Some(usize::MAX)) =>
            {
                Some((WriteErrorKind::TooLarge, "message too large"))
            }
            _ => None,
        };
        let timeout = refused(&item, WriteErrorKind::Other, "timed out").filter(|_| fate == Fate::AnswerLost);
        let confirmation = match (refusal, item) {
            (Some((kind, text)), item) => return (refused(&item, kind, text), Some(Kind::Abortable)),
            (None, Item::Write(id, write, origin)) => {
                // A record hasn't ended while its outputs are spread over several transactions.
                let earlier = self.members[member].transactional.written.iter();
                let earlier = earlier.filter(|(_, it)| it.position == origin.position).count();
                if !matches!(stored(&write, origin.position), Some(Event::Emitted(_, index)) if index > earlier) {
                    self.record_write(member, &write, origin, fate);
                }
                self.members[member].transactional.written.push((write, origin));
                Some(Message::WriteEnded(id, Ok(())))
            }
            (None, Item::Append(id, append)) => {
                let timestamp = self.now.millis() as i64;
                self.broker.append_in_transaction(producer, id, timestamp, stored_form(&append)).expect("it is open");
                None
            }
        };
        timeout.map_or((confirmation, None), |timeout| (Some(timeout), Some(Kind::Abortable)))
    }

    fn publish(&mut self, member: MemberId, Transaction { entries, commits, .. }: Transaction) {
        for (write, origin) in std::mem::take(&mut self.members[member].transactional.written) {
            self.handlers.stored(self.now, &write);
            match stored(&write, origin.position) {
                Some(Event::Emitted(position, index)) => self.record(Event::Published(position, Some(index))),
                Some(_) => self.record(Event::Published(origin.position, None)),
                None => _ = self.store_forwarded(member, &write, origin.position),
            }
        }
        for (id, entries) in entries {
            entries.into_iter().for_each(|entry| self.record(Event::Appended(id, entry)));
        }
        commits.into_iter().for_each(|(id, commit)| self.record(Event::Committed(id, commit)));
        self.record(Event::Transacted);
    }

    /// Another producer takes a member's transactional id, and does nothing with it.
    pub(super) fn take_id(&mut self, member: MemberId) {
        if let Some(producer) = &self.members[member].transactional.producer {
            self.broker.start_producer(&producer.id);
            self.wake_all();
        }
    }
}
