//! `resurge status`.

use std::io::{self, Write};

use resurge::Delayed;
use resurge::operate::{Condition, Overview, Tally};

use crate::display::{self, text};
use crate::options::{FileOption, Reporting};

/// More partitions than this are listed only if they aren't idle, and then the most pressing.
const PARTITIONS_LISTED: usize = 24;
const RECORDS_LISTED: usize = 10;

pub fn run(file: &FileOption, arguments: Reporting) -> anyhow::Result<()> {
    let (json, overview) = (arguments.json, arguments.connect(file)?.status()?);
    if json {
        return display::json(&overview);
    }
    let mut out = display::stdout();
    Ok(print(&mut out, &overview).and_then(|()| out.flush())?)
}

pub fn describe(Tally { total, open, redriven, failed_again, discarded, .. }: Tally) -> String {
    format!(
        "{}: {open} open, {redriven} redriven, {failed_again} failed again, {discarded} discarded",
        display::count(total, "dead letter")
    )
}

fn print(out: &mut impl Write, overview: &Overview) -> io::Result<()> {
    let Overview { group, state, lag, waiting, parked, held, .. } = overview;
    let is_share = lag.is_none();
    let state = match state {
        Condition::Outage => "in an outage".to_owned(),
        Condition::Paused if !is_share && overview.partitions.iter().any(|it| it.state != Condition::Paused) => {
            "partly paused".to_owned()
        }
        state => state.to_string(),
    };
    writeln!(out, "{} is {state}{}.", text(group), if overview.stalled { ", so work is stalled" } else { "" })?;
    overview.cause.iter().try_for_each(|cause| writeln!(out, "  {}", text(cause)))?;
    let lag = lag.map(|lag| format!("lag {lag}, ")).unwrap_or_default();
    writeln!(out, "\n{lag}{waiting} waiting, {parked} parked, {held} held")?;
    overview.dead_letters.iter().try_for_each(|&tally| writeln!(out, "{}", describe(tally)))?;
    overview.pauses.iter().try_for_each(|order| writeln!(out, "paused: {}", text(&order.to_string())))?;

    let mut partitions = Vec::from_iter(&overview.partitions);
    partitions.sort_by_key(|partition| std::cmp::Reverse(partition.state));
    let hides_idle = is_share || partitions.len() > PARTITIONS_LISTED;
    let listed = partitions.iter().filter(|it| !hides_idle || it.state != Condition::Idle).take(PARTITIONS_LISTED);
    let rows = Vec::from_iter(listed.map(|it| {
        let [waiting, parked, held] = [it.waiting, it.parked, it.held].map(|count| count.to_string());
        let (lag, member) =
            (it.lag.map_or("-".to_owned(), |lag| lag.to_string()), it.member.clone().unwrap_or_default());
        [format!("{}/{}", it.topic, it.partition), it.state.to_string(), lag, waiting, parked, held, member]
    }));
    let unlisted = partitions.len() - rows.len();
    if !rows.is_empty() {
        writeln!(out)?;
        display::table(out, ["PARTITION", "STATE", "LAG", "WAITING", "PARKED", "HELD", "MEMBER"], rows)?;
    }
    if unlisted > 0 && !is_share {
        writeln!(out, "and {unlisted} more partitions, which --json lists")?;
    }

    let delayed = partitions.iter().flat_map(|partition| &partition.delayed).take(RECORDS_LISTED);
    section(
        out,
        "Delayed records",
        delayed.map(|Delayed { position, attempts, reason, error, .. }| {
            let error = error.as_ref().map(|error| format!("; {error}")).unwrap_or_default();
            let attempts = display::count((*attempts).into(), "attempt");
            format!("{} ({attempts} used): {reason}{error}", position.as_deref().unwrap_or("a record"))
        }),
    )?;
    section(out, "Latest from operators", overview.orders.iter().map(ToString::to_string))?;
    section(out, "Notes", overview.notes.iter().cloned())?;
    let width = overview.next.iter().map(|(command, _)| command.len()).max().unwrap_or(0);
    section(out, "Next", overview.next.iter().map(|(command, purpose)| format!("{command:<width$}  # {purpose}")))
}

fn section(out: &mut impl Write, title: &str, lines: impl Iterator<Item = String>) -> io::Result<()> {
    lines.enumerate().try_for_each(|(index, line)| {
        (index == 0).then(|| writeln!(out, "\n{title}:")).transpose()?;
        writeln!(out, "  {}", text(&line))
    })
}
