//! What can go wrong.

use std::fmt;
use std::time::Duration;

use resurge_core::engine::PartitionId;
use resurge_core::time::{Human, Time};

use super::network::DELAY_MAX;
use super::{Handlers, Scheduled, World};
use crate::history::{Event, MemberId, Named, Position};

/// One thing that goes wrong.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The process dies, after this many more steps: calls started, actions taken and batches fetched.
    Crash(MemberId, u32),
    /// The process stands still, and is a zombie afterwards if its session expired meanwhile.
    Freeze(MemberId, Duration),
    /// The broker drops a member that runs on. With `true`, only its commits show that for a long time.
    Evict(MemberId, bool),
    /// No request reaches the cluster.
    Outage(Duration),
    /// Commits are slow, fail, arrive late or lose their answers.
    Commits(Duration),
    /// The next commit is stored, and its answer is lost.
    LoseCommitAnswer,
    /// Writes are slow, fail, arrive late or lose their answers.
    Writes(Duration),
    /// Fetched batches are corrupt.
    Fetches(Duration),
    /// The retry topics are read slowly.
    JournalReads(Duration),
    /// From now on the retry topics take no record of more than this many bytes.
    ParkedBytesMax(usize),
    /// From now on the topics that handlers emit to take no record of more than this many bytes, in a transaction.
    OutputBytesMax(usize),
    /// Another producer takes the member's transactional id.
    TakeId(MemberId),
    /// The brokers forget the transactional ids that are between transactions.
    ExpireIds,
    /// The dead-letter topic is deleted.
    DeleteDeadLetterTopic,
    /// Retention removes the partition's records before this offset.
    Retention(PartitionId, i64),
    /// Compaction removes the partition's superseded records.
    Compaction(PartitionId),
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Crash(member, steps) => write!(f, "m{member} will be killed in {steps} steps"),
            Self::Freeze(member, lasts) => write!(f, "m{member} freezes for {}", Human(lasts)),
            Self::Evict(member, false) => write!(f, "the broker evicts m{member}"),
            Self::Evict(member, true) => write!(f, "the broker evicts m{member}, whose client will be slow to tell"),
            Self::Outage(lasts) => write!(f, "the cluster is unreachable for {}", Human(lasts)),
            Self::Commits(lasts) => write!(f, "commits are unreliable for {}", Human(lasts)),
            Self::LoseCommitAnswer => write!(f, "the next commit's answer will be lost"),
            Self::Writes(lasts) => write!(f, "writes are unreliable for {}", Human(lasts)),
            Self::Fetches(lasts) => write!(f, "fetched batches may be corrupt for {}", Human(lasts)),
            Self::JournalReads(lasts) => write!(f, "the retry topics are read slowly for {}", Human(lasts)),
            Self::ParkedBytesMax(bytes) => write!(f, "the retry topics take no record of over {bytes} bytes"),
            Self::OutputBytesMax(bytes) => write!(f, "the output topics take no record of over {bytes} bytes"),
            Self::TakeId(member) => write!(f, "another producer takes m{member}'s transactional id"),
            Self::ExpireIds => write!(f, "idle transactional ids expire"),
            Self::DeleteDeadLetterTopic => write!(f, "the dead-letter topic is deleted"),
            Self::Retention(id, before) => write!(f, "retention empties {} up to offset {before}", Named(id)),
            Self::Compaction(id) => write!(f, "{} is compacted", Named(id)),
        }
    }
}

/// Until when each kind of trouble lasts.
#[derive(Default)]
pub(super) struct Troubles {
    pub outage: Time,
    pub commits: Time,
    pub loses_commit_answer: bool,
    pub writes: Time,
    pub fetches: Time,
    pub journal_reads: Time,
    pub parked_bytes_max: Option<usize>,
    pub output_bytes_max: Option<usize>,
    /// By then, no request that met trouble is still under way.
    pub aftermath: Time,
    pub dead_letter_topic_is_missing: bool,
}

impl<H: Handlers> World<H> {
    /// Makes `fault` happen now.
    pub fn inject(&mut self, fault: Fault) {
        self.note(|| format!("FAULT: {fault}"));
        let now = self.now;
        let prolong = |until: &mut Time, lasts| *until = (*until).max(now + lasts);
        match fault {
            Fault::Crash(member, 0) => self.crash(member),
            Fault::Crash(member, steps) => self.members[member].steps_left = Some(steps),
            Fault::Freeze(member, lasts) => self.freeze(member, lasts),
            Fault::Evict(member, is_unreported) => {
                self.record(Event::Fault(now));
                self.evict(member, is_unreported);
            }
            Fault::Outage(lasts) => {
                prolong(&mut self.troubles.outage, lasts);
                (0..self.members.len())
                    .for_each(|member| _ = self.schedule(self.troubles.outage, Scheduled::Wake(member)));
                self.hinder(lasts);
            }
            Fault::Commits(lasts) => {
                prolong(&mut self.troubles.commits, lasts);
                self.hinder(lasts);
            }
            Fault::LoseCommitAnswer => {
                self.troubles.loses_commit_answer = true;
                self.hinder(Duration::ZERO);
            }
            Fault::Writes(lasts) => {
                prolong(&mut self.troubles.writes, lasts);
                prolong(&mut self.troubles.aftermath, lasts + 4 * DELAY_MAX);
                // One slow write holds up its whole transaction, or outlasts a lock.
                if self.has_transactions() {
                    self.hinder(lasts);
                } else if self.is_share() || self.members.is_empty() {
                    self.record(Event::Fault(self.troubles.aftermath));
                }
            }
            Fault::Fetches(lasts) => {
                prolong(&mut self.troubles.fetches, lasts);
                prolong(&mut self.troubles.aftermath, lasts + 2 * DELAY_MAX);
            }
            Fault::JournalReads(lasts) => {
                prolong(&mut self.troubles.journal_reads, lasts);
                self.hinder(lasts);
            }
            Fault::ParkedBytesMax(bytes) => self.troubles.parked_bytes_max = Some(bytes),
            Fault::OutputBytesMax(bytes) => {
                self.troubles.output_bytes_max = Some(bytes);
                self.endanger_kept_writes();
            }
            Fault::TakeId(member) => {
                self.take_id(member);
                self.hinder(Duration::ZERO);
            }
            Fault::ExpireIds => {
                self.broker.expire_ids();
                self.hinder(Duration::ZERO);
            }
            Fault::DeleteDeadLetterTopic => {
                self.troubles.dead_letter_topic_is_missing = true;
                self.endanger_kept_writes();
            }
            Fault::Retention(partition, before) => {
                let offsets = self.broker.log(partition).delete_before(before);
                self.deleted(partition, offsets);
            }
            Fault::Compaction(partition) => {
                let offsets = self.broker.log(partition).compact();
                self.deleted(partition, offsets);
            }
        }
    }

    /// What a transaction has stored may now be refused after an abort, until its member gives it up.
    pub(super) fn endanger_kept_writes(&mut self) {
        if self.has_transactions() {
            self.troubles.aftermath = self.troubles.aftermath.max(self.now + DELAY_MAX);
        }
    }

    fn deleted(&mut self, partition: PartitionId, offsets: Vec<i64>) {
        offsets.into_iter().for_each(|offset| self.record(Event::Deleted(Position { partition, offset })));
    }

    /// For `lasts`, and while requests from then are under way, members may be kept from doing their part.
    fn hinder(&mut self, lasts: Duration) {
        self.troubles.aftermath = self.troubles.aftermath.max(self.now + lasts + 2 * DELAY_MAX);
        self.record(Event::Fault(self.troubles.aftermath));
    }

    fn freeze(&mut self, member: MemberId, lasts: Duration) {
        let state = &mut self.members[member];
        if self.now < state.frozen_until {
            return;
        }
        (state.frozen_since, state.frozen_until) = (self.now, self.now + lasts);
        let waits = state.waits;
        self.hinder(lasts);
        if lasts > self.timing.session_timeout {
            self.schedule(self.now + self.timing.session_timeout, Scheduled::Evict(member, waits));
        }
    }

    /// Adds each running member's status to the history, with the bytes of its records if each takes `record_bytes`.
    pub fn observe(&mut self, record_bytes: u64) {
        for member in 0..self.members.len() {
            let state = &mut self.members[member];
            if state.engine.is_none() || self.now < state.frozen_until {
                continue;
            }
            // Like the real driver, it answers in a turn of its own, with the time moved on.
            self.take_turn(member);
            let Some(status) = self.engine(member).map(|engine| engine.status()) else { continue };
            // Each partition may read one parked record back whatever the budget.
            let unfinished: usize =
                status.partitions.iter().map(|it| it.unfinished.saturating_sub(it.parked.min(1))).sum();
            // Any of the tombstones may be among them, and those take next to nothing.
            let is_read = |id| self.is_share() || self.members[member].tenures.contains_key(id);
            let records = self.broker.logs.iter().filter(|(id, _)| is_read(*id)).flat_map(|(_, log)| log.from(0));
            let unfinished = unfinished.saturating_sub(records.filter(|it| it.payload.value().is_none()).count());
            self.record(Event::Observed(member, Box::new(status), unfinished as u64 * record_bytes));
        }
    }
}
