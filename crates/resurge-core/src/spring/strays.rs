//! Tiers that a configuration doesn't read, in which this group's records may wait.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Hop;
use super::headers::GROUP;
use crate::plan::Plan;
use crate::progress::ProgressMap;
use crate::record::Fetched;

/// Where no offset says how far a tier was read, this many of each partition's last records say whose it is.
const SAMPLE: i64 = 1000;

/// A topic that is named like a tier of one of the sources.
#[derive(Clone, Debug)]
pub struct Stray {
    /// Its name.
    pub name: String,
    /// The groups that Spring may have read it in: the suffixed one, and the shared one.
    pub groups: [String; 2],
    /// Each one's commits for it, by partition, once they have been looked up.
    pub commits: [BTreeMap<i32, ProgressMap>; 2],
    /// Which of those the configuration reads it in, if it does.
    read_in: Option<usize>,
    source: String,
}

/// Whether this follows a base such as `-retry` in a tier's name.
fn is_ending(ending: &str) -> bool {
    let mut parts = ending.split('-');
    parts.next() == Some("") && parts.all(|part| part.parse::<u64>().is_ok())
}

impl Stray {
    /// Those among a cluster's topics.
    pub fn among(plan: &Plan, names: &[String]) -> Vec<Self> {
        let (settings, group) = (&plan.settings, &plan.settings.group);
        let of = |name: &String, source: &str| {
            let suffix = name.strip_prefix(source)?;
            let own =
                settings.topic.get(source).and_then(|own| own.retry.topic.as_ref()).or(settings.retry.topic.as_ref());
            let bases = ["-retry", ".retry", "_retry"].into_iter().chain(own.and_then(|it| it.strip_prefix("{topic}")));
            let tier = plan.tiers.iter().find(|tier| *tier.name == **name);
            let is_tier = tier.is_some() || bases.filter_map(|base| suffix.strip_prefix(base)).any(is_ending);
            (is_tier && !plan.topics.iter().any(|topic| topic.uses(name))).then(|| Self {
                name: name.clone(),
                groups: [format!("{group}{suffix}"), group.clone()],
                commits: Default::default(),
                read_in: tier.map(|tier| usize::from(tier.group == 0)),
                source: source.to_owned(),
            })
        };
        let sources = || plan.topics.iter().filter(|_| !settings.is_share());
        names.iter().filter_map(|name| sources().find_map(|topic| of(name, &topic.name))).collect()
    }

    /// If the configuration reads it in a group that has never done so, while the other has, says what to change.
    pub fn misread(&self) -> Option<String> {
        let own = self.read_in.filter(|&own| self.commits[own].is_empty() && !self.commits[1 - own].is_empty())?;
        let (name, other, setting) = (&self.name, &self.groups[1 - own], ["shared", "suffixed"][own]);
        Some(format!(
            "the retry topic {name} has been read in the group {other}, and the group {} would call its records again; \
             write groups = \"{setting}\" under [retry.spring]",
            self.groups[own]
        ))
    }

    /// That of the group which has read furthest.
    fn commit(&self, partition: i32) -> Option<&ProgressMap> {
        self.commits.iter().filter_map(|commits| commits.get(&partition)).max_by_key(|map| map.end)
    }

    /// The offsets of a partition to look at. There are none if the configuration reads it.
    pub fn unread(&self, partition: i32, bounds: Range<i64>) -> Range<i64> {
        let has_commits = self.commits.iter().any(|commits| !commits.is_empty());
        let first = self.commit(partition).map_or(if has_commits { 0 } else { bounds.end - SAMPLE }, ProgressMap::base);
        if self.read_in.is_some() { 0..0 } else { first.max(bounds.start)..bounds.end }
    }

    /// If this record waits for the group, says so and what to do.
    pub fn strands(&self, partition: i32, record: &Fetched) -> Option<String> {
        let commit = self.commit(partition);
        let is_ours = commit.is_some() || record.payload.header(GROUP) == Some(self.groups[1].as_bytes());
        let waits = Hop(record).origin(&self.source).is_some() && commit.is_none_or(|map| !map.covers(record.offset));
        (is_ours && waits).then(|| {
            format!(
                "records of {} wait in Spring's retry topic {name}, which this configuration doesn't read; finish them \
                 with drain = [\"{name}\"] under [retry], or give layout = \"spring\" the backoff that Spring had",
                self.source,
                name = self.name,
            )
        })
    }
}
