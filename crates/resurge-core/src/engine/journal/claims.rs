//! Claiming a journal partition, and reading it as it grows.

use std::time::Duration;

use super::Journal;
use crate::engine::partition::{Leaving, Partition};
use crate::engine::writes::rewrite_delay;
use crate::engine::{Action, Append, AppendId, Engine, Notice, Ownership, PartitionId, Reading, StopCause};
use crate::journal::{Entry, Read, Reader};
use crate::record::{Fetched, Payload};
use crate::time::Time;

/// What was sent and neither fails nor comes back for this long is taken to be lost. A write times out before that.
const SILENCE_MAX: Duration = Duration::from_secs(40);

pub(super) const REREAD_DELAY: Duration = Duration::from_millis(500);

/// A claim is appended, read back, and then proved by a commit, since only the partition's owner can commit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Claim {
    Unneeded,
    /// It is to be appended at this time.
    Due(Time),
    /// It was appended with this nonce.
    Sent(u64),
    /// It was read at this position.
    Read(i64),
    /// A commit that was sent after that is under way.
    Committing(i64),
    Held(i64),
}

#[derive(Default)]
pub(super) struct Tail {
    reader: Reader,
    /// The position to read next, once known.
    pub next: Option<i64>,
    /// Our latest claim that was read back.
    own_claim: Option<i64>,
    /// When to read on after a failure. Until then, what comes is from past a gap.
    resume_at: Option<Time>,
    pub heard_at: Time,
    pub error: Option<String>,
}

impl Journal {
    pub fn wants_claim(&self) -> bool {
        matches!(self.claim, Claim::Due(_))
    }

    /// A commit is being sent.
    pub fn commit_sent(&mut self) {
        if let Claim::Read(claim) = self.claim {
            self.claim = Claim::Committing(claim);
        }
    }

    pub fn commit_ended(&mut self, has_succeeded: bool) {
        if let Claim::Committing(claim) = self.claim {
            self.claim = if has_succeeded { Claim::Held(claim) } else { Claim::Read(claim) };
            self.has_work = true;
        }
    }
}

impl Engine {
    pub(super) fn drive_claim(&mut self, ownership: Ownership) {
        let Partition { journal, id, is_confirmed, leaving, .. } = self.partitions.expect(ownership);
        if journal.tail.resume_at.take_if(|at| *at <= self.now).is_some() {
            self.actions.push_back(Action::Read(Reading::Tail, *id, journal.tail.next));
        }
        // A member that may have been replaced finds that out with a commit, and doesn't disturb its successor.
        let may_claim = if journal.is_restored() { *is_confirmed } else { leaving.is_none() };
        let is_awaited = matches!(journal.claim, Claim::Sent(_)) || journal.outbox.is_sending();
        match journal.claim {
            Claim::Due(at) if at <= self.now && may_claim && !journal.is_transactional => self.send_claim(ownership),
            Claim::Due(_) => {}
            Claim::Read(_) => self.commits.hurry(),
            _ if is_awaited && !journal.is_sealed() && self.now > journal.tail.heard_at + SILENCE_MAX => {
                self.claim_again_later(ownership, "what was written can't be read back".to_owned());
            }
            _ => {}
        }
    }

    pub(super) fn send_claim(&mut self, ownership: Ownership) {
        let (Partition { journal, id, .. }, nonce) = (self.partitions.expect(ownership), self.rng.u64(..));
        let entry = Entry::Claim { nonce, topic: &self.plan.topics[id.topic].name, group: &self.plan.groups[0] }
            .encode(self.now);
        let append = Append { id: AppendId(self.append_count), payload: Payload::default(), entry };
        (journal.outbox.ids, journal.outbox.sent_at) = (self.append_count..self.append_count + 1, self.now);
        (journal.claim, journal.should_claim, journal.tail.heard_at) = (Claim::Sent(nonce), false, self.now);
        self.append_count += 1;
        self.actions.push_back(Action::Append(*id, vec![append]));
    }

    pub(super) fn claim_again_later(&mut self, ownership: Ownership, error: String) {
        let journal = &mut self.partitions.expect(ownership).journal;
        if journal.is_transactional {
            return self.abandon(ownership, &error);
        }
        if !matches!(journal.claim, Claim::Due(_)) {
            self.counters.write_failures += 1;
            journal.claim = Claim::Due(self.now + rewrite_delay(journal.outbox.failures, self.rng.f64()));
            journal.outbox.failures += 1;
        }
        self.report_journal_error(ownership, error);
    }

    pub(super) fn report_journal_error(&mut self, ownership: Ownership, error: String) {
        let Partition { journal, source, .. } = self.partitions.expect(ownership);
        if journal.error.replace(error.clone()).as_ref() != Some(&error) {
            let notice = Notice::JournalFailed(source.clone(), error);
            self.notify(notice);
        }
    }

    /// Takes records of a journal partition, in the order read. `log_start` is its first offset, or -1 if unknown.
    pub fn handle_journal_read(
        &mut self,
        reading: Reading,
        id: PartitionId,
        log_start: i64,
        records: impl IntoIterator<Item = Fetched>,
    ) {
        for record in records {
            let Some(ownership) = self.partitions.readable(id) else { return };
            match reading {
                Reading::Sweep => self.sweep(ownership, &record),
                Reading::Tail if self.follow(ownership, record.offset, log_start) => {
                    self.take_entry(ownership, &record)
                }
                Reading::Tail => return,
            }
        }
    }

    /// A read has reached the journal partition's end.
    pub fn handle_journal_end_reached(&mut self, reading: Reading, id: PartitionId, log_start: i64, end: i64) {
        match (reading, self.partitions.readable(id)) {
            (Reading::Tail, Some(ownership)) => _ = self.follow(ownership, end, log_start),
            (Reading::Sweep, Some(ownership)) => self.end_sweep(ownership, end),
            (_, None) => {}
        }
    }

    /// A read has failed. It is repeated from the same position, since the client would skip a corrupt batch.
    pub fn handle_journal_read_failed(&mut self, reading: Reading, id: PartitionId, error: String) {
        let Some(ownership) = self.partitions.readable(id) else { return };
        let Partition { journal, source, .. } = self.partitions.expect(ownership);
        let (resume_at, known) = match reading {
            Reading::Tail => (&mut journal.tail.resume_at, &mut journal.tail.error),
            Reading::Sweep => (&mut journal.sweep.resume_at, &mut journal.sweep.error),
        };
        resume_at.get_or_insert(self.now + REREAD_DELAY);
        if known.replace(error.clone()).as_ref() != Some(&error) {
            let notice = Notice::JournalFailed(source.clone(), error);
            self.notify(notice);
        }
    }

    /// Moves the tail's position to `position`, and returns whether what lies there is to be taken.
    fn follow(&mut self, ownership: Ownership, position: i64, log_start: i64) -> bool {
        let journal = &mut self.partitions.expect(ownership).journal;
        if journal.tail.resume_at.is_some() {
            return false;
        }
        let is_broken = journal.tail.next.is_some_and(|next| position < next || next < log_start.min(position));
        if is_broken && journal.is_restored() {
            self.abandon(ownership, "it was trimmed, truncated or recreated under its owner");
            return false;
        }
        if is_broken {
            // The entries that cancel what has been read may be gone, and so may our claim.
            journal.restore_anew(self.now);
            (journal.tail.reader, journal.claim, journal.has_work) = (Reader::default(), Claim::Due(self.now), true);
        }
        (journal.tail.next, journal.tail.error) = (Some(position), None);
        true
    }

    /// What memory holds no longer matches the journal. Most likely another member owns it; if not, we restore it.
    pub(super) fn abandon(&mut self, ownership: Ownership, cause: &str) {
        let source = self.partitions.expect(ownership).source.clone();
        self.notify(Notice::JournalFailed(source, format!("{cause}; joining the group again")));
        self.fence(0);
    }

    fn take_entry(&mut self, ownership: Ownership, record: &Fetched) {
        let partition = self.partitions.expect(ownership);
        let journal = &mut partition.journal;
        (journal.tail.next, journal.tail.heard_at) = (Some(record.offset + 1), self.now);
        let is_first = !journal.tail.reader.has_begun();
        let read = match journal.tail.reader.read(
            record,
            (&self.plan.topics[partition.id.topic].name, &self.plan.groups[0]),
            self.now,
        ) {
            Ok(read) => read,
            Err(refusal) => {
                let topic = journal.plan.as_ref().map_or("", |plan| &plan.topic);
                let message = format!("the retry topic {topic} {refusal}");
                partition.leaving = Some(Leaving::Lost);
                return self.stop(StopCause::Journal(message));
            }
        };
        let is_own = matches!(read, Read::Claim(nonce) if journal.claim == Claim::Sent(nonce));
        if let Some(restore) = journal.restore.as_mut().filter(|_| is_first) {
            restore.is_beheaded = is_own || !matches!(read, Read::Claim(_));
            restore.is_untrimmed = record.offset == 0;
        }
        if !matches!(read, Read::Claim(_)) {
            journal.generations.count_entry();
        }
        match read {
            Read::Claim(_) => self.take_claim(ownership, record.offset, is_own),
            Read::Request(_) | Read::Withdrawal(_) if self.shares.is_some() => {
                partition.note_request(record, &mut self.memory);
                partition.schedule(&mut self.runnable);
                partition.resume_if_due(self.now, &self.memory, &mut self.actions);
            }
            Read::Request(request) => self.take_redrive(ownership, record, &request),
            Read::Withdrawal(_) | Read::Void => {}
            Read::OutOfSequence(stamp) if journal.claim == Claim::Held(stamp.claim) => {
                self.claim_again_later(ownership, "an entry is missing".to_owned());
            }
            Read::OutOfSequence(_) => {}
            Read::Parked(..) | Read::Done(..) if !journal.is_restored() => self.restore_entry(ownership, record, read),
            Read::Parked(stamp, _) | Read::Done(stamp, _) if Some(stamp.claim) == journal.tail.own_claim => {
                partition.confirm(record.offset, &mut self.memory, self.now);
                partition.schedule(&mut self.runnable);
                partition.resume_if_due(self.now, &self.memory, &mut self.actions);
            }
            Read::Parked(..) | Read::Done(..) => self.abandon(ownership, "another member writes to it"),
        }
    }

    fn take_claim(&mut self, ownership: Ownership, position: i64, is_own: bool) {
        let partition = self.partitions.expect(ownership);
        let journal = &mut partition.journal;
        journal.generations.begin(position);
        journal.has_work = true;
        if is_own {
            (journal.claim, journal.tail.own_claim, journal.error) = (Claim::Read(position), Some(position), None);
            journal.outbox.sequence = 0;
            journal.unsend();
            partition.is_dirty = true;
            self.end_restore(ownership);
        } else if journal.is_transactional && journal.is_restored() {
            self.abandon(ownership, "another member has claimed it");
        } else if matches!(journal.claim, Claim::Read(_) | Claim::Committing(_) | Claim::Held(_)) {
            journal.claim = Claim::Due(self.now);
            (partition.is_confirmed, partition.is_dirty) = (false, true);
            self.commits.hurry();
        }
    }
}
