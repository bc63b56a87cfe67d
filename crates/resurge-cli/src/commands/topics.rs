//! `resurge topics`: what someone who may create topics and grant permissions is to set up.

use std::collections::BTreeMap;
use std::io::{self, Write};

use resurge::plan::{Plan, TransactionPlan};
use resurge::topics::{Needed, Role, TopicFacts, for_operators, needed};
use serde::Serialize;

use crate::options::{FileOption, Reporting};

#[derive(Serialize)]
struct Report {
    topics: Vec<Topic>,
    permissions: Vec<Permission>,
    /// What only operators' commands need. A member runs without them.
    operator_topics: Vec<Topic>,
    operator_permissions: Vec<Permission>,
}

#[derive(Serialize)]
struct Topic {
    name: String,
    role: String,
    /// These two are `None` if the brokers couldn't be asked about the source.
    partitions: Option<usize>,
    replicas: Option<usize>,
    config: BTreeMap<&'static str, String>,
}

#[derive(Serialize)]
struct Permission {
    resource: &'static str,
    name: String,
    operations: Vec<&'static str>,
}

pub fn run(file: &FileOption, arguments: Reporting) -> anyhow::Result<()> {
    let config = arguments.overrides.load(file)?;
    let plan = config.plan()?;
    let sources = config.describe_sources().inspect_err(|error| {
        tracing::warn!("the sources' partitions and replicas are unknown, and their size limit is taken to be Kafka's default: {error}");
    });
    let is_known = sources.is_ok();
    let sources = sources.unwrap_or_else(|_| vec![TopicFacts::default(); plan.topics.len()]);
    let (needed, optional) = (needed(&plan, &sources), for_operators(&plan, &sources));
    let topic = |needed: &Needed| Topic {
        name: needed.name.to_string(),
        role: needed.role.to_string(),
        partitions: (is_known || matches!(needed.role, Role::Control | Role::States)).then_some(needed.partitions),
        replicas: is_known.then_some(needed.replicas),
        config: needed.config().into_iter().collect(),
    };
    let letters = needed.iter().filter(|it| it.role == Role::DeadLetter);
    let report = Report {
        topics: needed.iter().map(topic).collect(),
        permissions: permissions(&plan, &needed),
        operator_topics: optional.iter().map(topic).collect(),
        operator_permissions: optional.iter().chain(letters).map(|it| on_topic(&plan, it, true)).collect(),
    };
    let mut out = io::stdout().lock();
    if arguments.json {
        return Ok(writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?);
    }
    Ok(print(&mut out, &report, needed.iter().find(|it| it.role == Role::Retry))?)
}

fn permissions(plan: &Plan, needed: &[Needed]) -> Vec<Permission> {
    let on = |resource, name: &str, operations| Permission { resource, name: name.to_owned(), operations };
    let mut all = Vec::from_iter(plan.groups.iter().map(|group| on("group", group, vec!["Read"])));
    if plan.settings.is_share() {
        all.push(on("group", &plan.settings.group, vec!["Read", "DescribeConfigs", "AlterConfigs"]));
    }
    // An id with a random part needs a prefixed permission.
    let ids = plan
        .transactions
        .iter()
        .map(|it| it.id.split_once(TransactionPlan::RANDOM).map_or(it.id.clone(), |(prefix, _)| format!("{prefix}*")));
    all.extend(ids.map(|id| on("transactional-id", &id, vec!["Write"])));
    all.extend(plan.topics.iter().map(|topic| on("topic", &topic.name, vec!["Read", "DescribeConfigs"])));
    let drained = plan.tiers.iter().filter(|tier| tier.delay.is_none());
    all.extend(drained.map(|tier| on("topic", &tier.name, vec!["Read", "DescribeConfigs"])));
    all.extend(needed.iter().map(|needed| on_topic(plan, needed, false)));
    all
}

fn on_topic(plan: &Plan, Needed { name, role, .. }: &Needed, is_operators: bool) -> Permission {
    let to_read: &[_] = if is_operators && *role == Role::DeadLetter { &["Read"] } else { &[] };
    let to_create: &[_] = if *role == Role::Retry { &["Create", "Alter"] } else { &["Create"] };
    let operations = [to_read, role.permissions(), if plan.settings.create_topics { to_create } else { &[] }].concat();
    Permission { resource: "topic", name: name.to_string(), operations }
}

fn print_topics(out: &mut impl Write, topics: &[Topic]) -> io::Result<()> {
    for Topic { name, role, partitions, replicas, config } in topics {
        let number = |known: &Option<usize>, name: &str| known.map_or(format!("${name}"), |number| number.to_string());
        let (partitions, replicas) = (number(partitions, "SOURCE_PARTITIONS"), number(replicas, "SOURCE_REPLICAS"));
        writeln!(out, "# The {role} topic")?;
        writeln!(out, "kafka-topics.sh --bootstrap-server \"$BROKERS\" --create --topic {name} \\")?;
        write!(out, "  --partitions {partitions} --replication-factor {replicas}")?;
        config.iter().try_for_each(|(key, value)| write!(out, " \\\n  --config {key}={value}"))?;
        writeln!(out, "\n")?;
    }
    Ok(())
}

fn print(out: &mut impl Write, report: &Report, journal: Option<&Needed>) -> io::Result<()> {
    print_topics(out, &report.topics)?;
    if let Some(&Needed { mirrors_source, .. }) = journal {
        let partitions =
            if mirrors_source { "as many partitions as its source" } else { "a partition for each process" };
        writeln!(out, "# A retry topic needs {partitions}, and must neither expire nor compact.")?;
        writeln!(out, "# resurge trims it, which is what Delete is for.\n")?;
    }
    writeln!(out, "# Permissions, and Write on the topics that handlers emit to:")?;
    print_permissions(out, &report.permissions)?;
    writeln!(out, "\n# A member runs without the rest, which is for status, pause, skip, redrive and the like.\n")?;
    print_topics(out, &report.operator_topics)?;
    writeln!(out, "# Operators need the permissions above and these, and members those on the control topic:")?;
    print_permissions(out, &report.operator_permissions)
}

fn print_permissions(out: &mut impl Write, permissions: &[Permission]) -> io::Result<()> {
    permissions.iter().try_for_each(|Permission { resource, name, operations }| {
        writeln!(out, "#   {resource} {}: {}", name.escape_debug(), operations.join(", "))
    })
}
