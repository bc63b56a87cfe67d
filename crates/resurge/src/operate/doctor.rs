//! Checks that Kafka is as a configuration needs it. It changes nothing.

use std::time::Duration;

use resurge_core::engine::PartitionId;
use resurge_core::share::{self, ShareFacts};
use resurge_core::time::Human;
use resurge_core::topics::{self, Flaw, Needed, Role};
use resurge_kafka::ErrorKind;
use serde::Serialize;

use super::Group;
use super::group::Commits;
use crate::runtime::{startup, strays};
use crate::{Config, Error};

/// How a check came out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Grade {
    /// All is well.
    Ok,
    /// It works, with a risk.
    Warning,
    /// It doesn't work.
    Failed,
}

/// One finding.
#[derive(Clone, Debug, Serialize)]
pub struct Check {
    /// How it came out.
    pub grade: Grade,
    /// What was checked.
    pub subject: String,
    /// What was found, and what to do about it.
    pub detail: String,
}

impl Check {
    /// A check that has failed if there is an error.
    pub fn of(subject: impl Into<String>, result: Result<String, impl ToString>) -> Self {
        let (grade, detail) =
            result.map_or_else(|error| (Grade::Failed, error.to_string()), |detail| (Grade::Ok, detail));
        Self { grade, subject: subject.into(), detail }
    }
}

/// Checks the brokers, the topics, the permissions, the size limits and retention. Only a bad setting is an error.
pub fn doctor(config: &Config) -> Result<Vec<Check>, Error> {
    let group = match Group::connect(config) {
        Err(error @ Error::Config(_)) => return Err(error),
        Err(error) => {
            return Ok(vec![Check::of(if let Error::Topic(_) = error { "topics" } else { "brokers" }, Err(error))]);
        }
        Ok(group) => group,
    };
    let mut doctor = Doctor { group: &group, checks: Vec::new(), commits: Commits::new() };
    doctor.add(Grade::Ok, "brokers", format!("{} answers", config.settings.brokers));
    doctor.check_group();
    (0..group.sources.len()).for_each(|topic| doctor.check_source(topic));
    topics::needed(&group.plan, &group.sources).iter().for_each(|needed| doctor.check_topic(needed, Grade::Failed));
    doctor.check_topic(&Needed::control(&group.plan, &group.sources), Grade::Warning);
    Ok(doctor.checks)
}

fn partitions(count: usize) -> String {
    format!("{count} partition{}", if count == 1 { "" } else { "s" })
}

struct Doctor<'a> {
    group: &'a Group,
    checks: Vec<Check>,
    /// Those of the sources, once the group is checked.
    commits: Commits,
}

impl Doctor<'_> {
    fn add(&mut self, grade: Grade, subject: &str, detail: String) {
        self.checks.push(Check { grade, subject: subject.to_owned(), detail });
    }

    fn check_group(&mut self) {
        let Group { plan, cluster, .. } = self.group;
        let stranded = self.group.commits().map_err(|error| error.to_string()).and_then(|commits| {
            let stranded = commits.iter().find_map(|(&id, (map, _))| topics::stranded(plan, id, map));
            let checked = stranded.map_or(Ok(format!("it has offsets for {}", partitions(commits.len()))), Err);
            self.commits.extend(commits.into_iter().filter(|_| !plan.settings.is_share()));
            checked
        });
        self.checks.push(Check::of(format!("group {}", plan.groups[0]), stranded));
        self.group.strangers().into_values().for_each(|detail| self.add(Grade::Warning, "members", detail));
        if let Err(error) = strays::check(&cluster.kafka, plan, cluster.lookup()) {
            self.add(Grade::Failed, "Spring's retry topics", error.to_string());
        }
        for tier in plan.tiers.iter().filter(|tier| tier.delay.is_none()) {
            let found = startup::describe_drained(cluster.lookup(), cluster.admin(), &tier.name);
            let detail = found.map(|facts| {
                format!("{}, read in the group {}", partitions(facts.partitions), plan.groups[tier.group])
            });
            self.checks.push(Check::of(format!("drained topic {}", tier.name), detail));
        }
        if !plan.settings.is_share() {
            return;
        }
        let found = cluster
            .lookup()
            .group_config(&plan.settings.group)
            .map_err(|error| format!("its settings can't be read: {error}"));
        let checked = found.and_then(|found| {
            let facts = ShareFacts::read(&found).ok_or("these brokers have no share groups; that takes Kafka 4.3")?;
            facts.with(&plan.settings.share).check(plan).map_err(|problem| problem.to_string())?;
            let changes = share::changes(&plan.settings, &found).len();
            Ok(format!(
                "its lock is {}, its delivery limit {}, and a member will change {changes} settings",
                Human(facts.lock),
                facts.delivery_limit
            ))
        });
        self.checks.push(Check::of(format!("share group {}", plan.settings.group), checked));
    }

    fn check_source(&mut self, topic: usize) {
        let (plan, facts) = (&self.group.plan.topics[topic], &self.group.sources[topic]);
        let (subject, before) = (format!("source {}", plan.name), self.checks.len());
        self.check_permissions(&subject, &plan.name, &["Read", "DescribeConfigs"], Grade::Failed);
        let retention = facts.retention();
        // Only a parked record is safe from the source's retention.
        let longest = plan.policy.longest_wait();
        if let Some(retention) = retention.filter(|&retention| plan.journal.is_none() && retention <= longest) {
            let (retention, longest) = (Human(retention), Human(longest));
            let detail = format!(
                "it keeps records for {retention}, and one may wait in place for {longest}; raise retention.ms, or park"
            );
            self.add(Grade::Warning, &subject, detail);
        } else if let Some(retention) = retention.filter(|&retention| retention < Duration::from_secs(86_400)) {
            let detail = format!(
                "it keeps records for {}, so a longer outage or pause loses some; raise retention.ms",
                Human(retention)
            );
            self.add(Grade::Warning, &subject, detail);
        }
        let commits = &self.commits;
        let log = self.group.cluster.log_of(&plan.name, facts.clone());
        let overtaken = log.iter().flat_map(|log| log.stretches()).find(|(partition, bounds)| {
            commits.get(&PartitionId { topic, partition: *partition }).is_some_and(|(map, _)| map.base() < bounds.start)
        });
        if let Some((partition, bounds)) = overtaken {
            let detail = format!(
                "retention has overtaken the group: partition {partition} has lost its records before offset {}",
                bounds.start
            );
            self.add(Grade::Failed, &subject, detail);
        }
        if self.checks.len() == before {
            let kept = retention
                .map_or("no expiry by time".to_owned(), |retention| format!("a retention of {}", Human(retention)));
            self.add(Grade::Ok, &subject, format!("{}, {kept}", partitions(facts.partitions)));
        }
    }

    /// `worst` is the grade of what makes the topic useless.
    fn check_topic(&mut self, needed: &Needed, worst: Grade) {
        let (Needed { name, role, .. }, Group { plan, cluster, .. }) = (needed, self.group);
        let (subject, before) = (format!("{role} topic {name}"), self.checks.len());
        let facts = match startup::inspect(cluster.lookup(), cluster.admin(), name, Duration::ZERO) {
            Err(error) if error.kind == ErrorKind::UnknownTopic && plan.settings.create_topics => {
                return self.add(
                    Grade::Ok,
                    &subject,
                    "it is created when it is first needed, which takes Create".to_owned(),
                );
            }
            Err(error) if error.kind == ErrorKind::UnknownTopic => {
                return self.add(
                    worst,
                    &subject,
                    "it does not exist; `resurge topics` says how to create it".to_owned(),
                );
            }
            Err(error) => {
                return self.add(
                    worst,
                    &subject,
                    startup::unusable(name, &role.permissions().join(", "), &error).to_string(),
                );
            }
            Ok(facts) => facts,
        };
        self.check_permissions(&subject, name, role.permissions(), worst);
        match needed.check(&facts) {
            Some(Flaw::Unsafe(_)) if plan.settings.create_topics && needed.outgrows(&facts) => {}
            Some(Flaw::Unsafe(detail)) => self.add(Grade::Failed, &subject, detail),
            Some(Flaw::Doubtful(detail)) => self.add(Grade::Warning, &subject, detail),
            None => {}
        }
        let is_chosen = plan.topics.iter().any(|topic| topic.dead_letter_retention.is_some());
        if let Some(retention) = facts.retention().filter(|_| *role == Role::DeadLetter && !is_chosen) {
            let detail = format!(
                "dead letters expire after {}; set its retention.ms to -1, or dead_letter.retention to agree",
                Human(retention)
            );
            self.add(Grade::Warning, &subject, detail);
        }
        if self.checks.len() == before {
            let limit =
                facts.message_bytes().map(|bytes| format!(", records of up to {bytes} bytes")).unwrap_or_default();
            self.add(Grade::Ok, &subject, format!("{}{limit}", partitions(facts.partitions)));
        }
    }

    fn check_permissions(&mut self, subject: &str, topic: &str, needed: &[&str], worst: Grade) {
        let Ok(Some(granted)) = self.group.cluster.lookup().permissions(topic) else { return };
        let missing = Vec::from_iter(needed.iter().copied().filter(|name| !granted.contains(name)));
        if !missing.is_empty() {
            let grade =
                if missing.iter().any(|name| ["Read", "Write"].contains(name)) { worst } else { Grade::Warning };
            self.add(grade, subject, format!("this user lacks {} on it; grant that", missing.join(" and ")));
        }
    }
}
