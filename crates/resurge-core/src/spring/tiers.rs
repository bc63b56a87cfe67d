//! Which tiers a configuration has, under the names and in the groups that Spring gives them.

use std::sync::Arc;
use std::time::Duration;

use crate::plan::{TopicPlan, WAIT_MAX, name_topic, require, table_of};
use crate::policy::Ladder;
use crate::settings::{Groups, Layout, Ordering, Problem, Retry, Reuse, Settings, Spring, Suffix};

/// Spring takes a higher count for 1.
const ATTEMPTS_MAX: u32 = 32_766;

/// Each tier may need a Kafka client of its own.
const TIERS_MAX: usize = 50;

/// One of Spring's retry topics.
#[derive(Clone, Debug)]
pub struct Tier {
    /// The topic.
    pub name: Arc<str>,
    /// The index of its source topic.
    pub source: usize,
    /// The index of the group that reads it, in [`crate::plan::Plan::groups`].
    pub group: usize,
    /// The delay that it is named for; `None` if it is only drained.
    pub delay: Option<Duration>,
}

/// `retry`, with Spring's defaults in its gaps.
pub(crate) fn with_defaults(retry: &Retry) -> Retry {
    let defaults = Retry::default().attempts(3).immediate(0).multiplier(1.0).jitter(0.0).layout(Layout::Spring);
    let retry = retry.retry_or(&defaults);
    // Spring has no longest delay unless one is set, and a handler's `Retry-After` still needs a cap.
    let last = Ladder::new(&retry.clone().max(WAIT_MAX), Arc::default()).delay(retry.attempts.unwrap_or(2).max(2) - 2);
    Retry { max: retry.max.or(Some(last.max(Ladder::MAX_DEFAULT))), ..retry }
}

/// What follows `-retry` in each tier's name, with its delay.
fn endings(ladder: &Ladder, spring: &Spring) -> Vec<(String, Duration)> {
    let mut delays = Vec::from_iter((0..ladder.attempts - 1).map(|count| ladder.delay(count)));
    let is_single = spring.reuse != Some(Reuse::Multiple);
    let is_fixed = delays.len() > 1 && delays.first() == delays.last();
    if is_single {
        delays.dedup();
    }
    let ending = |(index, delay): (usize, &Duration)| {
        let first = delays.partition_point(|other| other < delay);
        let ending = match delay.as_millis() {
            _ if is_single && delays.len() == 1 => String::new(),
            _ if is_fixed || spring.suffix == Some(Suffix::Index) => format!("-{index}"),
            millis if delays.get(first + 1) == Some(delay) => format!("-{millis}-{}", index - first),
            millis => format!("-{millis}"),
        };
        (ending, *delay)
    };
    delays.iter().enumerate().take(TIERS_MAX + 1).map(ending).collect()
}

/// Checks what concerns a whole consumer that has tiers.
pub(crate) fn check(settings: &Settings, topics: &[TopicPlan]) -> Result<(), Problem> {
    let drains = settings.topic.values().map(|it| &it.retry).chain([&settings.retry]).any(|it| !it.drain.is_empty());
    let is_tiered = topics.iter().any(|topic| topic.is_tiered);
    let (key, message) = (if is_tiered { "layout" } else { "drain" }, "Spring's retry topics are for consumer groups");
    require(!(settings.is_share() && (is_tiered || drains)), &["retry"], key, message, "remove it, or `group_type`")?;
    let message = r#"under layout = "spring" a retry comes after later records of its key"#;
    let help = r#"write ordering = "none", or keep key order with layout = "journal""#;
    require(!is_tiered || settings.ordering == Ordering::None, &[], "ordering", message, help)?;
    let (message, help) = ("it names Spring's retry topics", r#"write layout = "spring" or `drain`, or remove it"#);
    require(is_tiered || drains || settings.retry.spring == Spring::default(), &["retry"], "spring", message, help)
}

/// Gives the tiers and the consumer groups, and tells each topic which tiers it writes to.
pub(crate) fn plan_tiers(settings: &Settings, topics: &mut [TopicPlan]) -> Result<(Vec<Tier>, Vec<String>), Problem> {
    let (mut tiers, mut groups) = (Vec::<Tier>::new(), vec![settings.consumer_group()]);
    let is_longest_prefix = |source: &str, name: &str| {
        let sources = settings.topics.iter().filter(|other| name.starts_with(*other));
        sources.max_by_key(|other| other.len()).is_some_and(|longest| longest == source)
    };
    for source in 0..topics.len() {
        let (topic, common) = (&topics[source], &settings.retry);
        let own = settings.topic.get(&*topic.name).map(|own| own.retry.clone()).unwrap_or_default();
        let spring = own.spring.or(&common.spring);
        let mut listed = Vec::new();
        if topic.is_tiered {
            let table = table_of(&topic.name, "retry", own.attempts.is_some());
            let (ladders, help) = (topic.policy.ladders(), format!("write {ATTEMPTS_MAX} or less"));
            let is_counted = ladders.into_iter().all(|ladder| ladder.attempts <= ATTEMPTS_MAX);
            require(is_counted, &table, "attempts", "Spring's header counts no further", &help)?;
            let endings = endings(&topic.policy.ladder, &spring);
            let message = format!("that makes over {TIERS_MAX} retry topics");
            require(
                endings.len() <= TIERS_MAX,
                &table,
                "attempts",
                &message,
                r#"lower it, or set `max` with reuse = "single""#,
            )?;
            let base = own.topic.as_deref().or(common.topic.as_deref()).unwrap_or("{topic}-retry");
            let table = table_of(&topic.name, "retry", own.topic.is_some());
            let (message, help) = ("Spring only adds a suffix", r#"write "{topic}" and then the retryTopicSuffix"#);
            require(base.starts_with("{topic}"), &table, "topic", message, help)?;
            listed.extend(endings.into_iter().map(|(it, delay)| (format!("{base}{it}"), Some(delay), table.clone())));
        }
        let (first, written) = (tiers.len(), listed.len());
        let drained = common.drain.iter().filter(|name| is_longest_prefix(&topic.name, name));
        listed.extend(drained.map(|name| (name.clone(), None, vec!["retry"])));
        listed.extend(own.drain.iter().map(|name| (name.clone(), None, vec!["topic", &topic.name, "retry"])));
        for (pattern, delay, table) in listed {
            let key = if delay.is_some() { "topic" } else { "drain" };
            let name = name_topic(settings, &topic.name, &pattern, &table, key)?;
            let suffix = name.strip_prefix(&*topic.name).ok_or_else(|| unrelated(&table, &name))?;
            let is_dead = delay.is_none() && suffix.to_ascii_lowercase().ends_with("dlt");
            let (message, help) =
                (format!("{name} is a dead-letter topic"), "remove it; `resurge dlt redrive` sends those back");
            require(!is_dead, &table, key, &message, help)?;
            let is_free = tiers.iter().all(|tier| tier.name != name) && topics.iter().all(|it| !it.uses(&name));
            require(is_free, &table, key, &format!("{name} has another use here"), "remove it, or name another")?;
            let group = format!("{}{}", groups[0], if spring.groups == Some(Groups::Shared) { "" } else { suffix });
            let known = groups.iter().position(|other| *other == group);
            groups.extend(known.is_none().then_some(group));
            tiers.push(Tier { name, source, group: known.unwrap_or(groups.len() - 1), delay });
        }
        topics[source].tiers = first..first + written;
    }
    match settings.retry.drain.iter().find(|name| !settings.topics.iter().any(|source| name.starts_with(source))) {
        Some(name) => Err(unrelated(&["retry"], name)),
        None => Ok((tiers, groups)),
    }
}

fn unrelated(table: &[&str], name: &str) -> Problem {
    let help = r#"Spring's retry topics begin with their source's name, as "orders-retry-1000" does"#;
    Problem::new(table, "drain", format!("{name:?} belongs to none of these source topics"), help)
}
