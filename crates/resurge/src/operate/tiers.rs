//! What waits in Spring's retry topics.

use std::ops::Range;

use resurge_core::engine::PartitionId;
use resurge_core::overview::describe;
use resurge_core::progress::Standing;
use resurge_core::record::Fetched;
use resurge_core::spring::{Hop, HopReader};

use super::cluster::Log;
use super::group::Commits;
use super::{Fate, Group, Shown, now};
use crate::Error;

impl Group {
    /// A tier's hop as its record, and where that stands there.
    pub(super) fn in_tier(&self, id: PartitionId, record: &Fetched, commits: &Commits) -> Shown {
        let (tier, hop) = (self.plan.tier(id.topic).expect("it is a tier"), Hop(record));
        let map = commits.get(&id).map(|(map, _)| map);
        let failed = map.and_then(|map| map.hole(record.offset)?.failed);
        let (attempts, standing) = failed
            .map_or((hop.attempts(), Standing::Due(hop.due())), |(history, standing)| (history.attempts, standing));
        let reader = HopReader::new(&self.plan, tier.source, self.sources[tier.source].id);
        let waits = map.is_none_or(|map| !map.covers(record.offset));
        Shown {
            delivery: reader.delivery(id, record, attempts + 1),
            fate: if waits { Fate::Parked } else { Fate::Finished },
            reason: waits.then(|| format!("it is in {}, and {}", tier.name, describe(Some(standing), now()))),
            failure: hop.failure(),
            request: None,
        }
    }

    /// The hops that wait in a source's tiers and that `is_meant` picks, each with its tier's index.
    pub(super) fn waiting_hops(
        &self,
        source: usize,
        commits: &Commits,
        is_meant: impl Fn(&Fetched) -> bool,
    ) -> Result<Vec<(usize, Shown)>, Error> {
        let mut found = Vec::new();
        for topic in self.plan.tiers_of(source) {
            let Some(log) = self.tier_log(topic)? else { continue };
            let unread = |(partition, bounds): (i32, Range<i64>)| {
                let commit = commits.get(&PartitionId { topic, partition });
                (partition, commit.map_or(0, |(map, _)| map.base()).max(bounds.start)..bounds.end)
            };
            self.cluster.read_all(&log.name, log.stretches().map(unread), |partition, record| {
                let shown = is_meant(record).then(|| self.in_tier(PartitionId { topic, partition }, record, commits));
                found.extend(shown.filter(|it| it.fate == Fate::Parked).map(|shown| (topic, shown)));
            })?;
        }
        Ok(found)
    }

    pub(super) fn tier_log(&self, topic: usize) -> Result<Option<Log>, Error> {
        self.cluster.log(&self.plan.tier(topic).expect("it is a tier").name)
    }
}
