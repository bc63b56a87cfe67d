//! Looks for this group's records in tiers of Spring's that the configuration wouldn't read.

use std::collections::BTreeMap;

use resurge_core::plan::Plan;
use resurge_core::progress::ProgressMap;
use resurge_core::spring::Stray;
use resurge_kafka::{self as kafka, ErrorKind, Lookup, Moment};

use crate::Error;
use crate::operate::Scan;

/// Refuses a configuration that would strand records, or call finished ones again.
pub(crate) fn check(config: &kafka::Config, plan: &Plan, lookup: &Lookup) -> Result<(), Error> {
    let unchecked =
        |what: &str, error| Error::Kafka(format!("{what} can't be checked for records that wait: {error}; try again"));
    let names = lookup.topics().map_err(|error| unchecked("Spring's retry topics", error))?;
    for mut stray in Stray::among(plan, &names) {
        match inspect(config, lookup, &mut stray) {
            Ok(None) => {}
            Ok(Some(message)) => return Err(Error::Topic(message)),
            // What this user may not read is another service's.
            Err(error) if matches!(error.kind, ErrorKind::Denied | ErrorKind::UnknownTopic) => {}
            Err(error) => return Err(unchecked(&stray.name, error)),
        }
    }
    Ok(())
}

fn inspect(config: &kafka::Config, lookup: &Lookup, stray: &mut Stray) -> Result<Option<String>, kafka::Error> {
    let commits_of = |group| match lookup.all_commits(group) {
        Err(error) if error.kind == ErrorKind::Denied => Ok(BTreeMap::new()),
        all => all.map(|all| {
            let own = all.into_iter().filter(|(topic, ..)| *topic == stray.name);
            own.map(|(_, partition, commit)| (partition, ProgressMap::of(&commit).0)).collect()
        }),
    };
    stray.commits = [commits_of(&stray.groups[0])?, commits_of(&stray.groups[1])?];
    if let Some(message) = stray.misread() {
        return Ok(Some(message));
    }
    let count = lookup.describe(&stray.name)?.partitions;
    let (starts, ends) =
        (lookup.offsets(&stray.name, count, Moment::Start)?, lookup.offsets(&stray.name, count, Moment::End)?);
    let stretches = (0..)
        .zip(starts.into_iter().zip(ends))
        .map(|(partition, (start, end))| (partition, stray.unread(partition, start.unwrap_or(0)..end.unwrap_or(0))));
    let mut scan = Scan::new(config, &stray.name, stretches)?;
    while let Some((partition, record)) = scan.next_to_end()? {
        if let Some(message) = stray.strands(partition, &record) {
            return Ok(Some(message));
        }
    }
    Ok(None)
}
