//! What a whole group is doing, from what Kafka holds of it: offsets, commits, orders and its members' reports.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::time::Duration;

use serde::Serialize;

use crate::control::{Order, Pauses, Report};
use crate::engine::{Delayed, PartitionId, PartitionStatus, Status};
use crate::letters::Tally;
use crate::plan::Plan;
use crate::progress::{ProgressMap, Standing};
use crate::settings::{CLIENT_ID, Start};
use crate::time::{Human, Time};

/// How often a member reports.
pub const REPORT_INTERVAL: Duration = Duration::from_secs(2);

/// A member that hasn't reported for this long is dead, or cut off.
const SILENCE_MAX: Duration = Duration::from_secs(10);

/// The same for one that has no control topic, and commits every 20 s.
const COMMIT_SILENCE_MAX: Duration = Duration::from_secs(30);

/// A partition is slow with a call that has run this long, or with untried records this old.
const SLOW_CALL_MS: u64 = 5000;
const SLOW_LAG_MS: u64 = 60_000;

/// A partition lists this many of its delayed records.
pub const DELAYED_LISTED: usize = 10;

/// What a partition or a group is doing, from the least pressing to the most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Condition {
    /// There is nothing to do.
    #[default]
    Idle,
    /// Records are being handled.
    Working,
    /// Records wait for retries that aren't due yet.
    Waiting,
    /// It moves, and is behind.
    Slow,
    /// An operator has paused it.
    Paused,
    /// Every call fails.
    Outage,
    /// It won't move without help.
    Stuck,
    /// No member has it.
    Dead,
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["idle", "working", "waiting", "slow", "paused", "outage", "stuck", "dead"][*self as usize])
    }
}

/// What Kafka holds of a group.
#[derive(Clone, Debug, Default)]
pub struct Evidence {
    /// The offsets of each partition that the consumer group reads: the sources', or a share group's retry topics'.
    pub bounds: BTreeMap<PartitionId, Range<i64>>,
    /// Their commits, each with the time of writing if resurge wrote it.
    pub commits: BTreeMap<PartitionId, (ProgressMap, Option<Time>)>,
    /// The orders for this group, the oldest first.
    pub orders: Vec<Order>,
    /// The latest report of each member.
    pub reports: Vec<Report>,
    /// For partitions that no member reports on: how many records the retry topic has, and the oldest.
    pub parked: BTreeMap<PartitionId, (usize, Vec<Delayed>)>,
    /// What [`stranger`] says of each of the plan's groups that has one, by its index.
    pub strangers: BTreeMap<usize, String>,
}

/// If a group has a member that isn't resurge, says so and what to do. Each comes as its client id and its host.
pub fn stranger(plan: &Plan, group: &str, members: &[(String, String)]) -> Option<String> {
    // A client id of the user's own may differ for each member, so only Java's default then gives a stranger away.
    let is_named = plan.settings.kafka.contains_key("client.id");
    let is_stranger = |id: &str| if is_named { id.starts_with(&format!("consumer-{group}-")) } else { id != CLIENT_ID };
    let (id, host) = members.iter().find(|(id, _)| is_stranger(id))?;
    Some(format!(
        "the group {group} has a member that doesn't look like resurge, {id:?} at {:?}; stop it before resurge runs, \
         since it takes partitions without their parked records",
        host.trim_start_matches('/')
    ))
}

/// One partition's part of an [`Overview`].
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct PartitionOverview {
    /// The topic.
    pub topic: String,
    /// The partition.
    pub partition: i32,
    /// What it is doing.
    pub state: Condition,
    /// Why.
    pub cause: Option<String>,
    /// The member that has it.
    pub member: Option<String>,
    /// Its committed offset.
    pub committed: Option<i64>,
    /// The records of the source that are neither finished nor parked; `None` in a share group.
    pub lag: Option<u64>,
    /// The records that wait in place for a retry.
    pub waiting: usize,
    /// The records in the retry topic.
    pub parked: usize,
    /// The records that are held for an operator.
    pub held: usize,
    /// The oldest records that hold up their keys.
    pub delayed: Vec<Delayed>,
}

/// What a group is doing, why, and what to type next.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Overview {
    /// The group.
    pub group: String,
    /// What its most pressing partition is doing.
    pub state: Condition,
    /// Whether work waits and nothing moves, though nobody has paused it.
    pub stalled: bool,
    /// Why.
    pub cause: Option<String>,
    /// The commands to go on with, each with what it is for.
    pub next: Vec<(String, &'static str)>,
    /// The sum of the partitions' lags.
    pub lag: Option<u64>,
    /// The records that wait in place for a retry.
    pub waiting: usize,
    /// The records in the retry topics.
    pub parked: usize,
    /// The records that are held for an operator.
    pub held: usize,
    /// The dead letters; `None` if they weren't counted.
    pub dead_letters: Option<Tally>,
    /// The members that report.
    pub members: Vec<String>,
    /// The pauses in force.
    pub pauses: Vec<Order>,
    /// The latest orders, the newest last.
    pub orders: Vec<Order>,
    /// What couldn't be found out, and why.
    pub notes: Vec<String>,
    /// The partitions.
    pub partitions: Vec<PartitionOverview>,
}

/// What a record of this standing waits for, where no member says.
pub fn describe(standing: Option<Standing>, now: Time) -> String {
    match standing {
        None => "it is untried".to_owned(),
        Some(Standing::Due(due)) if due > now => format!("its retry is due in {}", Human(due.since(now))),
        Some(Standing::Due(_)) => "its retry is due".to_owned(),
        Some(Standing::GivenUp { reason, .. }) => {
            format!("it was given up as {reason}, and is held or has no dead letter yet")
        }
        Some(Standing::Named { .. }) => {
            "its call was named after a crash, and may be what kills the process".to_owned()
        }
    }
}

impl Evidence {
    /// The members that run, each with its status.
    pub fn members(&self, now: Time) -> impl Iterator<Item = (&Report, &Status)> {
        let fresh = self.reports.iter().filter(move |report| now.since(Time::from_millis(report.at)) <= SILENCE_MAX);
        fresh.filter_map(|report| Some((report, report.status.as_ref()?)))
    }

    /// Whether a member has committed for this partition since any stopped reporting, and so runs without reports.
    fn is_in_silent_use(&self, id: PartitionId, now: Time) -> bool {
        let last_report = Time::from_millis(self.reports.iter().map(|report| report.at).max().unwrap_or(0));
        let is_recent =
            |written: Time| now.since(written) <= COMMIT_SILENCE_MAX && written > last_report + 2 * REPORT_INTERVAL;
        self.commits.get(&id).is_some_and(|(map, written)| map.is_in_use && written.is_some_and(is_recent))
    }

    /// Whether any member runs, as far as Kafka shows.
    pub fn has_members(&self, now: Time) -> bool {
        self.members(now).next().is_some() || self.bounds.keys().any(|&id| self.is_in_silent_use(id, now))
    }

    /// Whether there is a partition that no member reports on.
    pub fn has_unowned(&self, plan: &Plan, now: Time) -> bool {
        let is_owned = |id: &PartitionId| plan.owned_topic(id.topic).and_then(|it| self.owner(it, id.partition, now));
        self.bounds.keys().any(|id| is_owned(id).is_none())
    }

    /// Whether a member runs, and no whole topic is paused.
    pub fn takes_records(&self, plan: &Plan, now: Time) -> bool {
        let pauses = self.pauses();
        self.has_members(now) && plan.topics.iter().all(|topic| pauses.of(&topic.name, None, now).is_none())
    }

    /// The pauses that the orders come to.
    pub fn pauses(&self) -> Pauses {
        let mut pauses = Pauses::default();
        self.orders.iter().for_each(|order| pauses.apply(order));
        pauses
    }

    /// The latest that a member says of this partition of any topic.
    pub fn owner(&self, topic: &str, partition: i32, now: Time) -> Option<(&Report, &Status, &PartitionStatus)> {
        let owners = self.members(now).filter_map(|(report, status)| {
            Some((report, status, status.partitions.iter().find(|it| it.topic == topic && it.partition == partition)?))
        });
        owners.max_by_key(|(report, ..)| report.at)
    }

    fn silence(&self, now: Time) -> String {
        match self.reports.iter().max_by_key(|report| report.at) {
            None => "no member runs".to_owned(),
            Some(Report { member, at, status, .. }) => {
                let (member, ago) = (member.escape_debug(), Human(now.since(Time::from_millis(*at))));
                match status {
                    None => format!("no member runs; the last, {member}, stopped {ago} ago"),
                    Some(_) => format!("no member has reported for {ago}, so {member} has died or can't reach Kafka"),
                }
            }
        }
    }

    /// A partition as its commit has it.
    fn committed(&self, plan: &Plan, id: PartitionId, now: Time) -> PartitionOverview {
        let (topic, bounds) = (plan.owned_topic(id.topic).map_or("", |name| name), &self.bounds[&id]);
        let map = self.commits.get(&id).map(|(map, _)| map);
        let is_tier = plan.tier(id.topic).is_some();
        let begins_at = if plan.settings.start == Start::Latest && !is_tier { bounds.end } else { bounds.start };
        let holes = map.map_or(&[][..], |map| &map.holes);
        let failed =
            || holes.iter().filter(|_| !plan.settings.is_share()).filter_map(|hole| Some((hole.offset, hole.failed?)));
        let held = failed().filter(|(_, (_, standing))| matches!(standing, Standing::GivenUp { .. })).count();
        let delayed = failed().map(|(offset, (history, standing))| {
            Delayed::new(
                format!("{topic}/{}@{offset}", id.partition),
                offset,
                history.attempts,
                describe(Some(standing), now),
            )
        });
        let counted = map.and_then(|map| map.parked.as_ref()).map_or(0, |parked| parked.count as usize);
        let (parked, oldest) = self.parked.get(&id).cloned().unwrap_or((counted, Vec::new()));
        let unread = bounds.end - map.map_or(begins_at, |map| map.end).max(bounds.start);
        PartitionOverview {
            topic: topic.to_owned(),
            partition: id.partition,
            committed: map.map(ProgressMap::base),
            lag: (!plan.settings.is_share() && !is_tier).then_some(unread.max(0) as u64 + holes.len() as u64),
            waiting: if is_tier { 0 } else { failed().count() - held },
            parked: if is_tier { unread.max(0) as usize + holes.len() - held } else { parked },
            held,
            delayed: oldest.into_iter().chain(delayed).take(DELAYED_LISTED).collect(),
            ..PartitionOverview::default()
        }
    }
}

fn first_delay(delayed: &[Delayed]) -> Option<String> {
    let Delayed { position, reason, error, .. } = delayed.iter().find(|it| it.error.is_some()).or(delayed.first())?;
    let error = error.as_ref().map(|error| format!(" ({error})")).unwrap_or_default();
    Some(format!("{}: {reason}{error}", position.as_deref().unwrap_or("a record")))
}

/// What holds up a member's whole topic.
fn obstacle(status: &Status, topic: &str) -> Option<(Condition, Option<String>)> {
    let guard = status.guards.iter().find(|guard| guard.topic == topic && !guard.paused);
    match (guard, status.stalls.iter().find(|stall| stall.topic == topic)) {
        (Some(guard), _) if guard.over_limit => Some((Condition::Stuck, guard.problem.clone())),
        (Some(guard), _) if guard.outage_ms.is_some() => Some((Condition::Outage, guard.problem.clone())),
        (_, stall) => stall.map(|stall| (Condition::Stuck, Some(stall.cause.clone()))),
    }
}

impl PartitionOverview {
    /// Takes what its owner says, which is more than the commit does.
    fn take(&mut self, source: &str, (report, status, own): (&Report, &Status, &PartitionStatus)) {
        (self.waiting, self.parked, self.held) = (own.waiting, own.parked, own.held);
        (self.member, self.delayed) = (Some(report.member.clone()), own.delayed.clone());
        let named = own.problem.as_ref().map(|problem| format!("{}/{}: {problem}", own.topic, own.partition));
        let lag = own.lag.unwrap_or_default();
        let behind =
            || format!("{}/{} is {} behind", own.topic, own.partition, Human(Duration::from_millis(lag.age_ms)));
        let held: Vec<_> = own.delayed.iter().filter(|it| it.reason.contains("give_up is hold")).cloned().collect();
        let is_guarded = status.guards.iter().any(|guard| guard.topic == source && guard.problem.is_some());
        (self.state, self.cause) = match obstacle(status, source).filter(|_| is_guarded) {
            Some(obstacle) => obstacle,
            None if own.held > 0 => (Condition::Stuck, first_delay(&held).or(first_delay(&own.delayed))),
            None if own.stalled => (Condition::Stuck, named.or(first_delay(&own.delayed))),
            None if own.longest_call_ms >= SLOW_CALL_MS => (Condition::Slow, first_delay(&own.delayed)),
            None if lag.age_ms >= SLOW_LAG_MS || own.overdue > 0 => (Condition::Slow, named.or(Some(behind()))),
            None if named.is_some() || lag.records > 0 || own.running + own.ready > 0 => (Condition::Working, named),
            None if own.waiting + own.parked > 0 || !own.delayed.is_empty() => {
                (Condition::Waiting, first_delay(&own.delayed))
            }
            None => (Condition::Idle, None),
        };
    }
}

impl Overview {
    /// Judges a group.
    pub fn of(plan: &Plan, evidence: &Evidence, dead_letters: Option<Tally>, now: Time) -> Self {
        let (pauses, is_share, has_members) = (evidence.pauses(), plan.settings.is_share(), evidence.has_members(now));
        let mut overview = Self { group: plan.settings.group.clone(), dead_letters, ..Self::default() };
        for &id in evidence.bounds.keys() {
            let (mut it, source) = (evidence.committed(plan, id, now), &plan.topics[plan.source_of(id.topic)].name);
            match evidence.owner(&it.topic, id.partition, now) {
                Some(owner) => it.take(source, owner),
                None if evidence.is_in_silent_use(id, now) => {
                    (it.state, it.cause) = match it {
                        PartitionOverview { held: 1.., .. } => (Condition::Stuck, first_delay(&it.delayed)),
                        _ if it.waiting + it.parked > 0 => (Condition::Waiting, first_delay(&it.delayed)),
                        _ => (if it.lag > Some(0) { Condition::Working } else { Condition::Idle }, None),
                    };
                }
                None if let Some(cause) = evidence.strangers.get(&plan.group_of(id.topic)) => {
                    (it.state, it.cause) =
                        (if has_members { Condition::Stuck } else { Condition::Dead }, Some(cause.clone()));
                }
                None if has_members => {
                    let cause = "no member has it yet; after a kill that takes session.timeout.ms";
                    (it.state, it.cause) = (Condition::Slow, Some(format!("{}/{}: {cause}", it.topic, it.partition)));
                }
                None => (it.state, it.cause) = (Condition::Dead, Some(evidence.silence(now))),
            }
            if let Some(order) = pauses.of(source, Some(id.partition).filter(|_| !is_share), now) {
                overview.pauses.extend((!overview.pauses.contains(order)).then(|| order.clone()));
                if it.state != Condition::Dead {
                    (it.state, it.cause) = (Condition::Paused, Some(order.to_string()));
                }
            }
            overview.partitions.push(it);
        }
        for (report, status) in evidence.members(now) {
            overview.members.push(report.member.clone());
            for own in status.partitions.iter().filter(|it| is_share && plan.topic_index(&it.topic).is_some()) {
                let mut lease = PartitionOverview {
                    topic: own.topic.clone(),
                    partition: own.partition,
                    ..PartitionOverview::default()
                };
                lease.take(&own.topic, (report, status, own));
                overview.partitions.push(lease);
            }
        }

        let mut findings = Vec::from_iter(overview.partitions.iter().map(|it| (it.state, it.cause.clone())));
        for topic in &plan.topics {
            findings.extend(evidence.members(now).filter_map(|(_, status)| obstacle(status, &topic.name)));
            if let Some(order) = pauses.of(&topic.name, None, now).filter(|order| !overview.pauses.contains(order)) {
                overview.pauses.push(order.clone());
                findings.push((Condition::Paused, Some(order.to_string())));
            }
        }
        // With no retry topic, a share group commits nothing that could show its members.
        if evidence.bounds.is_empty() && !has_members {
            findings.push((Condition::Dead, Some(evidence.silence(now))));
        }
        // Among equals the first wins, since a partition's cause names its record.
        (overview.state, overview.cause) =
            findings.into_iter().rev().max_by_key(|(state, cause)| (*state, cause.is_some())).unwrap_or_default();
        let sum = |count: fn(&PartitionOverview) -> usize| overview.partitions.iter().map(count).sum();
        (overview.waiting, overview.parked, overview.held) =
            (sum(|it| it.waiting), sum(|it| it.parked), sum(|it| it.held));
        overview.lag = (!is_share).then(|| overview.partitions.iter().filter_map(|it| it.lag).sum());
        overview.stalled = overview.state >= Condition::Outage;
        overview.orders = evidence.orders[evidence.orders.len().saturating_sub(5)..].to_vec();
        if has_members && overview.members.is_empty() {
            overview.notes.push(format!(
                "the members don't report to {}, so this is only what their commits show",
                plan.control_topic
            ));
        }
        if is_share {
            overview
                .notes
                .push("the brokers tell a share group's lag only to kafka-share-groups.sh --describe".to_owned());
        }
        overview.advise(evidence, now);
        overview
    }

    fn advise(&mut self, evidence: &Evidence, now: Time) {
        let cause = self.cause.clone().unwrap_or_default();
        let delayed = self.partitions.iter().flat_map(|it| &it.delayed).filter_map(|it| it.position.as_ref());
        let record =
            delayed.clone().find(|it| cause.starts_with(&format!("{it}:"))).or(delayed.clone().next()).cloned();
        let unreadable = self.partitions.iter().find_map(|it| {
            let problem = evidence.owner(&it.topic, it.partition, now)?.2.problem.as_ref()?;
            let offset = problem.strip_prefix("fetching at offset ")?.split(' ').next()?.parse::<i64>().ok()?;
            Some(format!("{}/{}@{offset}", it.topic, it.partition))
        });
        let is_over_limit = evidence.members(now).any(|(_, status)| status.guards.iter().any(|guard| guard.over_limit));
        let mut say = |command: &str, purpose| self.next.push((format!("resurge {command}"), purpose));
        if self.state >= Condition::Outage {
            say("doctor", "checks Kafka, the permissions and the handler");
        }
        if self.state == Condition::Dead && evidence.strangers.is_empty() {
            say("run", "starts a member; if one runs, its log says what is wrong");
        }
        if !self.pauses.is_empty() || is_over_limit {
            say("resume --execute", "lets it go on");
        } else if self.state == Condition::Outage {
            say("resume", "only if the handler works and these records are just bad; an outage ends by itself");
        }
        if let Some(position) = unreadable {
            say(&format!("skip {position}"), "passes over the batch, if it is corrupt");
        } else if let Some(position) = record {
            say(&format!("show {position}"), "shows the record");
            if self.state != Condition::Dead {
                say(&format!("retry-now {position}"), "calls it again at once");
            }
            say(&format!("skip {position}"), "dead-letters it, so that nothing waits for it");
        }
        if self.dead_letters.is_none_or(|tally| tally.open + tally.failed_again > 0) {
            say("dlt summary", "shows the dead letters by cause");
        }
    }
}
