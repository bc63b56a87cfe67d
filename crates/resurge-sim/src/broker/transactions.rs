//! The transaction coordinator, under the protocol that librdkafka speaks: one epoch serves many transactions.

use std::collections::BTreeMap;

use resurge_core::engine::{Commit, CommitErrorKind, PartitionId, TransactionErrorKind as Kind};
use resurge_core::record::{Fetched, Payload};

use super::{Broker, Epoch};
use crate::history::MemberId;

/// A transactional id, and the epoch that its producer was given.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Producer {
    /// The transactional id.
    pub id: String,
    epoch: u64,
}

/// What a transaction holds, other than records of topics that the model doesn't have.
#[derive(Debug, Default)]
pub struct Transaction {
    /// Its journal entries, in order.
    pub entries: BTreeMap<PartitionId, Vec<Fetched>>,
    /// Its offsets.
    pub commits: Vec<(PartitionId, Commit)>,
    number: u64,
}

#[derive(Debug, Default)]
pub(super) struct Coordinator {
    ids: BTreeMap<String, Known>,
    /// Numbers epochs and transactions alike.
    count: u64,
}

#[derive(Debug)]
struct Known {
    first_epoch: u64,
    epoch: u64,
    open: Option<Transaction>,
    has_committed_last: bool,
}

impl Broker {
    /// Fences whoever has this id, and aborts their transaction.
    pub fn start_producer(&mut self, id: &str) -> Producer {
        self.settle(id, false);
        self.coordinator.count += 1;
        let epoch = self.coordinator.count;
        let first_epoch = self.coordinator.ids.get(id).map_or(epoch, |known| known.first_epoch);
        self.coordinator.ids.insert(id.to_owned(), Known { first_epoch, epoch, open: None, has_committed_last: false });
        Producer { id: id.to_owned(), epoch }
    }

    fn known(&mut self, producer: &Producer) -> Result<&mut Known, Kind> {
        let known = self.coordinator.ids.get_mut(&producer.id).filter(|known| known.first_epoch <= producer.epoch);
        Some(known.ok_or(Kind::ExpiredId)?).filter(|known| known.epoch == producer.epoch).ok_or(Kind::Fenced)
    }

    fn open(&mut self, producer: &Producer) -> Result<&mut Transaction, Kind> {
        self.coordinator.count += 1;
        let number = self.coordinator.count;
        Ok(self.known(producer)?.open.get_or_insert_with(|| Transaction { number, ..Transaction::default() }))
    }

    /// Opens a transaction unless one is open, and gives its number.
    pub fn open_transaction(&mut self, producer: &Producer) -> Result<u64, Kind> {
        Ok(self.open(producer)?.number)
    }

    /// Adds a record to a journal, where it and all after it can't be read until the transaction ends.
    pub fn append_in_transaction(
        &mut self,
        producer: &Producer,
        id: PartitionId,
        timestamp: i64,
        payload: Payload,
    ) -> Result<(), Kind> {
        self.open(producer)?;
        let offset = self.journal(id).append_unsettled(timestamp, payload.clone());
        self.open(producer)?.entries.entry(id).or_default().push(Fetched { offset, timestamp, payload });
        Ok(())
    }

    /// Adds offsets. The group judges the member now, and not again at the commit.
    pub fn add_offsets(
        &mut self,
        producer: &Producer,
        (member, epoch): (MemberId, Option<Epoch>),
        commits: &[(PartitionId, Commit)],
    ) -> Result<(), Kind> {
        self.open(producer)?;
        commits.iter().try_for_each(|(id, commit)| self.group.check(member, epoch, *id, commit)).map_err(|error| {
            match error.kind {
                CommitErrorKind::Fenced => Kind::Evicted,
                CommitErrorKind::TooLarge => Kind::Unsupported,
                _ => Kind::Rebalancing,
            }
        })?;
        self.open(producer)?.commits.extend_from_slice(commits);
        Ok(())
    }

    /// Commits the open transaction and gives it. If the last one has committed and none is open, it gives `None`.
    pub fn commit_transaction(&mut self, producer: &Producer) -> Result<Option<Transaction>, Kind> {
        let known = self.known(producer)?;
        if known.open.is_none() && !known.has_committed_last {
            return Err(Kind::Fenced);
        }
        Ok(self.settle(&producer.id, true))
    }

    /// Aborts the open transaction, if there is one.
    pub fn abort_transaction(&mut self, producer: &Producer) -> Result<(), Kind> {
        self.known(producer)?;
        self.settle(&producer.id, false);
        Ok(())
    }

    /// If the transaction of this number is still open, aborts it and fences its producer. Returns whether it was.
    pub fn time_out(&mut self, number: u64) -> bool {
        let is_it = |known: &Known| known.open.as_ref().is_some_and(|open| open.number == number);
        let id = self.coordinator.ids.iter().find(|(_, known)| is_it(known)).map(|(id, _)| id.clone());
        id.map(|id| self.start_producer(&id)).is_some()
    }

    /// Forgets the ids that have no open transaction.
    pub fn expire_ids(&mut self) {
        self.coordinator.ids.retain(|_, known| known.open.is_some());
    }

    /// Whether a partition's commit can be read, which it can't while an open transaction has one.
    pub fn is_stable(&self, id: PartitionId) -> bool {
        let mut pending = self.coordinator.ids.values().flat_map(|known| &known.open).flat_map(|open| &open.commits);
        pending.all(|(pending, _)| *pending != id)
    }

    fn settle(&mut self, id: &str, is_committed: bool) -> Option<Transaction> {
        let known = self.coordinator.ids.get_mut(id)?;
        let transaction = known.open.take()?;
        known.has_committed_last = is_committed;
        transaction.entries.iter().for_each(|(id, entries)| self.journal(*id).settle(entries, is_committed));
        self.group.commits.extend(transaction.commits.iter().filter(|_| is_committed).cloned());
        Some(transaction)
    }
}
