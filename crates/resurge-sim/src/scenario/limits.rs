//! What a scenario may ask for.

use std::collections::BTreeSet;
use std::time::Duration;

use resurge_core::record::is_topic_name;
use resurge_core::settings::Problem;

use super::{Cluster, FaultKind, Model, Scenario};

const RECORDS_MAX: usize = 2000;
const PARTITIONS_MAX: usize = 16;
const MEMBERS_MAX: usize = 8;
const LISTED_MAX: usize = 100;
const NAME_BYTES_MAX: usize = 100;
const LENGTH_MAX: Duration = Duration::from_secs(6 * 3600);

/// A policy can make few records loop, which shows only as they run.
pub(super) const EVENTS_MAX: usize = 100_000;

fn require(holds: bool, table: &[&str], key: &str, message: &str, help: &str) -> Result<(), Problem> {
    if holds { Ok(()) } else { Err(Problem::new(table, key, message, help)) }
}

fn count(table: &[&str], key: &str, count: usize, least: usize, most: usize) -> Result<(), Problem> {
    let help = format!("a scenario has {least} to {most}");
    require((least..=most).contains(&count), table, key, &format!("{count} is out of range"), &help)
}

fn time(table: &[&str], key: &str, time: Option<Duration>, least_ms: u64) -> Result<(), Problem> {
    let holds = time.is_none_or(|time| (Duration::from_millis(least_ms)..=LENGTH_MAX).contains(&time));
    require(holds, table, key, "out of range", &format!(r#"write "{least_ms}ms" to "6h""#))
}

fn names<'a>(table: &[&str], key: &str, mut names: impl Iterator<Item = &'a String>) -> Result<(), Problem> {
    let help = format!("use {NAME_BYTES_MAX} bytes at most");
    require(names.all(|name| name.len() <= NAME_BYTES_MAX), table, key, "a name is too long", &help)
}

pub(super) fn too_many_events() -> Problem {
    let help = "shorten it, or give it fewer records, fewer attempts or longer waits";
    Problem::new(&[], "length", format!("a consumer's run has over {EVENTS_MAX} events"), help)
}

impl Scenario {
    /// Reports the first thing that is past a limit, or can't be meant.
    pub fn check(&self) -> Result<(), Problem> {
        time(&[], "length", Some(self.length), 100)?;
        self.check_cluster()?;
        count(
            &[],
            "records",
            self.records.iter().fold(0, |sum: usize, it| sum.saturating_add(it.count())),
            1,
            RECORDS_MAX,
        )?;
        count(&[], "fault", self.fault.len(), 0, LISTED_MAX)?;
        count(&[], "step", self.step.len(), 0, LISTED_MAX)?;
        count(&[], "consumer", self.consumer.len(), 1, 2)?;
        let in_time =
            |table: &[&str], at| require(at <= self.length, table, "at", "it comes after the end", "raise `length`");
        for (index, records) in self.records.iter().enumerate() {
            let table = ["records", &index.to_string()];
            count(&table, "count", records.count(), 1, RECORDS_MAX)?;
            count(&table, "answers", records.answers.len(), 1, LISTED_MAX)?;
            names(&table, "keys", records.keys.iter())?;
            names(&table, "error", [&records.error].into_iter())?;
            time(&table, "takes", Some(records.takes), 1)?;
            time(&table, "after", records.after, 0)?;
            in_time(&table, records.at)?;
            let last = records.every.saturating_mul(records.count() as u32 - 1).saturating_add(records.at);
            require(last <= self.length, &table, "every", "the last record comes after the end", "raise `length`")?;
        }
        for (index, fault) in self.fault.iter().enumerate() {
            let table = ["fault", &index.to_string()];
            in_time(&table, fault.at)?;
            time(&table, "lasts", fault.lasts, 1)?;
            let help = "outage, brokers-down and freeze need it, and no other kind has it";
            require(fault.kind.lasts() == fault.lasts.is_some(), &table, "lasts", "it doesn't fit the kind", help)?;
            let is_known = fault.member.as_ref().is_none_or(|name| self.members.names.contains(name));
            require(is_known, &table, "member", "there is no such member", "name one of members.names")?;
            require(
                fault.answer.is_none() || fault.kind == FaultKind::Outage,
                &table,
                "answer",
                "it is for an outage",
                "remove it",
            )?;
        }
        for (index, consumer) in self.consumer.iter().enumerate() {
            let (table, is_blocking) = (["consumer", &index.to_string()], consumer.model == Some(Model::Blocking));
            let (message, help) = ("a model has no configuration", "remove it, or `model`");
            require(consumer.model.is_none() || consumer.config.is_empty(), &table, "config", message, help)?;
            let (message, help) = (r#"it is for model = "blocking""#, "for resurge, set it in `config`");
            require(is_blocking || consumer.attempts.is_none(), &table, "attempts", message, help)?;
            require(is_blocking || consumer.backoff.is_none(), &table, "backoff", message, help)?;
            require(consumer.attempts != Some(0), &table, "attempts", "the first call counts", "write 1 or more")?;
            time(&table, "backoff", consumer.backoff, 0)?;
        }
        self.step.iter().enumerate().try_for_each(|(index, step)| in_time(&["step", &index.to_string()], step.at))
    }

    fn check_cluster(&self) -> Result<(), Problem> {
        let (Cluster { topic, partitions, latency, session_timeout, max_poll_interval, lock, delivery_limit }, table) =
            (&self.cluster, ["cluster"]);
        let is_topic = is_topic_name(topic) && topic.len() <= NAME_BYTES_MAX;
        require(is_topic, &table, "topic", "this is not a topic name", r#"write one such as "orders""#)?;
        count(&table, "partitions", *partitions, 1, PARTITIONS_MAX)?;
        count(&table, "delivery_limit", (*delivery_limit).into(), 2, 25)?;
        require(*latency <= Duration::from_secs(1), &table, "latency", "out of range", r#"write "1s" or less"#)?;
        time(&table, "session_timeout", Some(*session_timeout), 1000)?;
        time(&table, "max_poll_interval", Some(*max_poll_interval), 1000)?;
        time(&table, "lock", Some(*lock), 1000)?;
        let members = &self.members.names;
        count(&["members"], "names", members.len(), 1, MEMBERS_MAX)?;
        names(&["members"], "names", members.iter())?;
        require(
            BTreeSet::from_iter(members).len() == members.len(),
            &["members"],
            "names",
            "a name repeats",
            "change it",
        )?;
        time(&["members"], "restart_after", Some(self.members.restart_after), 100)
    }
}
