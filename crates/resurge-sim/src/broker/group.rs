//! A consumer group: who owns what, and which commits count.

use std::collections::BTreeMap;

use resurge_core::engine::{Commit, CommitError, CommitErrorKind, PartitionId};
use resurge_core::progress::LENGTH_MAX;

use crate::history::MemberId;

/// How partitions move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// Classic, with the cooperative-sticky assignor: every change starts a new generation for all.
    Cooperative,
    /// Classic, with an eager assignor: every change revokes everything.
    Eager,
    /// KIP-848: only the members concerned get a new epoch.
    Incremental,
}

/// A generation, or a member epoch. A commit carries the one that its sender had.
pub type Epoch = u64;

/// What the group asks of a member, which answers before it gets the next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Take these.
    Assign(Vec<PartitionId>),
    /// Give these back.
    Revoke(Vec<PartitionId>),
}

#[derive(Debug)]
struct Membership {
    first_epoch: Epoch,
    epoch: Epoch,
    /// Each with the epoch at which it was assigned.
    owned: BTreeMap<PartitionId, Epoch>,
    must_revoke_all: bool,
    pending: Option<Step>,
}

/// A group's coordinator.
#[derive(Debug)]
pub struct Group {
    /// The latest commit of each partition.
    pub commits: BTreeMap<PartitionId, Commit>,
    /// `offset.metadata.max.bytes`.
    pub metadata_length_max: usize,
    protocol: Protocol,
    epoch: Epoch,
    members: BTreeMap<MemberId, Membership>,
    targets: BTreeMap<PartitionId, Option<MemberId>>,
}

impl Group {
    pub(super) fn new(protocol: Protocol) -> Self {
        let (commits, members, targets) = Default::default();
        Self { commits, metadata_length_max: LENGTH_MAX, protocol, epoch: 0, members, targets }
    }

    pub(super) fn add_partition(&mut self, id: PartitionId) {
        self.targets.insert(id, None);
        self.rebalance();
    }

    /// Adds a member that owns nothing.
    pub fn join(&mut self, member: MemberId) {
        self.epoch += 1;
        let epoch = self.epoch;
        self.members.insert(
            member,
            Membership { first_epoch: epoch, epoch, owned: BTreeMap::new(), must_revoke_all: false, pending: None },
        );
        self.rebalance();
    }

    /// Removes a member that left or was evicted, and returns whether it was one.
    pub fn remove(&mut self, member: MemberId) -> bool {
        let was_member = self.members.remove(&member).is_some();
        if was_member {
            self.rebalance();
        }
        was_member
    }

    /// The member's epoch, unless it is none.
    pub fn epoch(&self, member: MemberId) -> Option<Epoch> {
        self.members.get(&member).map(|membership| membership.epoch)
    }

    /// Evens the shares out, moving as few partitions as that takes.
    fn rebalance(&mut self) {
        let mut shares: BTreeMap<_, Vec<_>> = self.members.keys().map(|&member| (member, Vec::new())).collect();
        let mut free = Vec::new();
        for (&id, target) in &self.targets {
            target.and_then(|member| shares.get_mut(&member)).unwrap_or(&mut free).push(id);
        }
        while let Some((&least, smallest)) = shares.iter().min_by_key(|(_, share)| share.len()) {
            let too_large = smallest.len() + 2;
            let largest = shares.values_mut().max_by_key(|share| share.len()).filter(|share| share.len() >= too_large);
            let Some(id) = free.pop().or_else(|| largest?.pop()) else { break };
            shares.entry(least).or_default().push(id);
            self.targets.insert(id, Some(least));
        }
        self.epoch += 1;
        for membership in self.members.values_mut() {
            match self.protocol {
                Protocol::Cooperative => membership.epoch = self.epoch,
                Protocol::Eager => membership.must_revoke_all = !membership.owned.is_empty(),
                Protocol::Incremental => {}
            }
        }
    }

    /// The member's next step, if it has answered the last. A partition is assigned only once nobody owns it.
    pub fn next_step(&mut self, member: MemberId) -> Option<Step> {
        let membership = self.members.get(&member).filter(|membership| membership.pending.is_none())?;
        let is_leaving = |id: &&PartitionId| membership.must_revoke_all || self.targets[*id] != Some(member);
        let is_free = |id: &PartitionId| self.members.values().all(|other| !other.owned.contains_key(id));
        let leaving: Vec<_> = membership.owned.keys().filter(is_leaving).copied().collect();
        let coming = self.targets.iter().filter(|(id, target)| **target == Some(member) && is_free(id));
        let coming: Vec<_> = coming.map(|(id, _)| *id).collect();
        let is_held_up = self.protocol == Protocol::Eager && self.members.values().any(|other| other.must_revoke_all);

        let membership = self.members.get_mut(&member)?;
        membership.pending = if !leaving.is_empty() {
            Some(Step::Revoke(leaving))
        } else if !coming.is_empty() && !is_held_up {
            self.epoch += 1;
            membership.epoch = self.epoch;
            membership.owned.extend(coming.iter().map(|&id| (id, self.epoch)));
            Some(Step::Assign(coming))
        } else {
            None
        };
        membership.pending.clone()
    }

    /// The member has done what its step asked.
    pub fn answer(&mut self, member: MemberId) {
        let Some(membership) = self.members.get_mut(&member) else { return };
        if let Some(Step::Revoke(ids)) = membership.pending.take() {
            membership.owned.retain(|id, _| !ids.contains(id));
            membership.must_revoke_all &= !membership.owned.is_empty();
            self.epoch += 1;
            membership.epoch = self.epoch;
        }
    }

    /// Stores a commit, if [`Group::check`] allows it.
    pub fn commit(
        &mut self,
        member: MemberId,
        epoch: Option<Epoch>,
        id: PartitionId,
        commit: &Commit,
    ) -> Result<(), CommitError> {
        self.check(member, epoch, id, commit)?;
        self.commits.insert(id, commit.clone());
        Ok(())
    }

    /// Whether a member may commit this. As in Kafka, neither ownership nor the offset's direction is checked.
    pub fn check(
        &self,
        member: MemberId,
        epoch: Option<Epoch>,
        id: PartitionId,
        commit: &Commit,
    ) -> Result<(), CommitError> {
        let membership = self.members.get(&member).filter(|membership| epoch >= Some(membership.first_epoch));
        // KIP-1251: an older epoch will do for a partition that the member has had since then.
        let is_kept = |membership: &Membership| {
            self.protocol == Protocol::Incremental
                && membership.owned.get(&id).is_some_and(|&since| Some(since) <= epoch)
        };
        let (kind, text) = match membership {
            None => (CommitErrorKind::Fenced, "unknown member"),
            Some(membership) if epoch != Some(membership.epoch) && !is_kept(membership) => {
                (CommitErrorKind::Rebalancing, "stale epoch")
            }
            Some(_) if commit.metadata.len() > self.metadata_length_max => {
                (CommitErrorKind::TooLarge, "metadata too large")
            }
            Some(_) => return Ok(()),
        };
        Err(CommitError { kind, text: text.to_owned() })
    }
}
