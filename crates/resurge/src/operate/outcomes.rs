//! Finds out what becomes of one redrive's records, from the retry topics and the dead-letter topics.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use resurge_core::control::Command;
use resurge_core::engine::PartitionId;
use resurge_core::journal::{Contents, Waiting};
use resurge_core::letters::{Letter, Outcomes, Place};
use resurge_core::overview::Evidence;
use resurge_core::progress::Standing;
use resurge_core::record::Fetched;
use resurge_core::spring::Hop;

use super::cluster::{Cluster, Log, unreadable};
use super::group::refused;
use super::{Group, Scan};
use crate::Error;

/// The partitions and offsets of a run's hops that may wait in a tier.
type Hops = BTreeSet<(i32, i64)>;

pub(super) struct Tracker {
    run: u64,
    /// By source, with whether each of the run's records that waits is held.
    journals: Vec<(usize, Tail, BTreeMap<i32, Contents<bool>>)>,
    /// By index.
    tiers: Vec<(usize, Tail, Hops)>,
    letters: Vec<Tail>,
    /// Its new dead letters. They aren't told apart by position, since one run may send several letters of one record.
    failed_again: u64,
}

/// A topic that is read on from time to time. Nothing is fetched before the first.
struct Tail {
    log: Log,
    scan: Option<Scan>,
}

impl Tail {
    fn catch_up(
        &mut self,
        cluster: &Cluster,
        mut each: impl FnMut(i32, &Fetched) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let name = self.log.name.clone();
        let failed = |error| unreadable(&name, &error);
        let scan = match &mut self.scan {
            Some(scan) => scan,
            none => none.insert(
                Scan::following(&cluster.kafka, &name, Duration::from_millis(100), self.log.stretches())
                    .map_err(failed)?,
            ),
        };
        self.log = cluster.log_of(&name, self.log.facts.clone())?;
        scan.extend(self.log.stretches().map(|(partition, bounds)| (partition, bounds.end)));
        while let Some((partition, record)) = scan.next_to_end().map_err(failed)? {
            each(partition, &record)?;
        }
        Ok(())
    }
}

impl Tracker {
    /// Call it before anything is sent.
    pub fn new(group: &Group, run: u64) -> Result<Self, Error> {
        let from_end = |name| {
            let mut log = group.cluster.log(name).transpose()?;
            log.iter_mut().flat_map(|log| &mut log.bounds).for_each(|bounds| bounds.start = bounds.end);
            Some(log.map(|log| Tail { log, scan: None }))
        };
        let mut journals = Vec::new();
        for (topic, plan) in group.plan.topics.iter().enumerate() {
            if let Some(tail) = plan.journal.as_ref().and_then(|journal| from_end(&journal.topic)).transpose()? {
                let contents =
                    tail.log.stretches().map(|(it, _)| (it, Contents::new(&group.plan.settings, &plan.name, it)));
                journals.push((topic, tail, contents.collect()));
            }
        }
        let mut tiers = Vec::new();
        for (topic, tier) in (group.plan.topics.len()..).zip(&group.plan.tiers).filter(|(_, tier)| tier.delay.is_some())
        {
            tiers.extend(from_end(&tier.name).transpose()?.map(|tail| (topic, tail, BTreeSet::new())));
        }
        let ladders = group.plan.topics.iter().flat_map(|topic| topic.policy.ladders());
        let names = BTreeSet::from_iter(ladders.map(|ladder| &ladder.dead_letter_topic));
        let letters = names.into_iter().filter_map(from_end).collect::<Result<_, _>>()?;
        Ok(Self { run, journals, tiers, letters, failed_again: 0 })
    }

    /// What has become of the `sent` records, all of which are stored.
    ///
    /// A dead letter is stored before its record leaves the retry topic, so the retry topics are read first.
    pub fn refresh(&mut self, group: &Group, sent: u64) -> Result<Outcomes, Error> {
        let commits =
            if group.plan.settings.is_share() || !self.tiers.is_empty() { group.commits()? } else { BTreeMap::new() };
        let (mut waiting, mut held) = (0, 0);
        // Under another `give_up`, one that is given up only waits for its dead letter.
        let may_hold = |topic| {
            group.plan.topics[group.plan.source_of(topic)].policy.ladders().any(|it| it.give_up == crate::GiveUp::Hold)
        };
        let keep = |it: &Waiting<'_>| {
            it.origin
                .redrive
                .filter(|redrive| redrive.run == self.run)
                .map(|_| matches!(it.failed, Some((_, Standing::GivenUp { .. }))))
        };
        for (topic, tail, all) in &mut self.journals {
            let name = tail.log.name.clone();
            tail.catch_up(&group.cluster, |partition, record| {
                all.get_mut(&partition)
                    .expect("it is read")
                    .take(record, keep)
                    .map_err(|refusal| refused(&name, &refusal))
            })?;
            for ((partition, bounds), contents) in tail.log.stretches().zip(all.values_mut()) {
                contents
                    .settle(bounds.start, commits.get(&PartitionId { topic: *topic, partition }).map(|(map, _)| map));
                contents.iter().for_each(|&is_held| {
                    (waiting, held) = (waiting + 1, held + u64::from(is_held && may_hold(*topic)))
                });
            }
        }
        // A hop is stored before a commit covers the one before it, so none is missed.
        for (topic, tail, hops) in &mut self.tiers {
            tail.catch_up(&group.cluster, |partition, record| {
                hops.extend((Hop(record).run() == Some(self.run)).then_some((partition, record.offset)));
                Ok(())
            })?;
            let map = |partition| commits.get(&PartitionId { topic: *topic, partition }).map(|(map, _)| map);
            hops.retain(|&(partition, offset)| map(partition).is_none_or(|map| !map.covers(offset)));
            let standings = hops.iter().filter_map(|&(partition, offset)| map(partition)?.hole(offset)?.failed);
            held +=
                standings.filter(|(_, it)| matches!(it, Standing::GivenUp { .. }) && may_hold(*topic)).count() as u64;
            waiting += hops.len() as u64;
        }
        for tail in &mut self.letters {
            tail.catch_up(&group.cluster, |_, record| {
                let letter = Letter::read(Place::default(), record);
                self.failed_again += u64::from(letter.account.run == Some(self.run));
                Ok(())
            })?;
        }
        Ok(Outcomes::new(sent, (waiting, held), self.failed_again))
    }

    /// How many of its records an operator has saved to a file and skipped, which leaves no dead letter.
    pub fn saved(&self, group: &Group) -> Result<u64, Error> {
        let mut evidence = Evidence::default();
        group.read_control(&mut evidence)?;
        let saved = evidence.orders.into_iter().filter_map(|order| match order.command {
            Command::Skip { target, is_saved: true } if target.run == Some(self.run) => Some(target.position),
            _ => None,
        });
        Ok(BTreeSet::from_iter(saved).len() as u64)
    }
}
