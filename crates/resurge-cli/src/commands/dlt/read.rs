//! `dlt summary`, `list`, `show` and `export`.

use std::io::{self, Write};

use anyhow::ensure;
use resurge::operate::{CauseSummary, Format, Letter, Summary};
use resurge::time::Utc;

use super::Selected;
use crate::commands::status::describe;
use crate::display::{self, ago, start_of};

const CAUSES_LISTED: usize = 30;

fn sparkline(counts: &[u64]) -> String {
    let most = counts.iter().copied().max().unwrap_or(0).max(1);
    let bar = |&count: &u64| ['·', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'][(8 * count).div_ceil(most) as usize];
    counts.iter().map(bar).collect()
}

fn what(error: &str, message: &str) -> String {
    if message.is_empty() { error.to_owned() } else { format!("{error}: {message}") }
}

pub fn print_causes(out: &mut impl Write, Summary { causes, ungrouped, .. }: &Summary) -> io::Result<()> {
    let row = |cause @ CauseSummary { id, tally, trend, .. }: &CauseSummary| {
        let [total, open, again] = [tally.total, tally.open, tally.failed_again].map(|count| count.to_string());
        let (trend, what) = (format!("{} {trend}", sparkline(&cause.last_hour)), what(&cause.error, &cause.message));
        [
            id.to_string(),
            total,
            open,
            again,
            ago(cause.first_seen),
            ago(cause.last_seen),
            trend,
            start_of(Some(what.as_bytes()), 120),
        ]
    };
    if !causes.is_empty() {
        let titles = ["CAUSE", "TOTAL", "OPEN", "AGAIN", "FIRST SEEN", "LAST SEEN", "LAST HOUR", "ERROR"];
        display::table(out, titles, causes.iter().take(CAUSES_LISTED).map(row))?;
    }
    let rest = causes.iter().skip(CAUSES_LISTED).map(|cause| cause.tally.total).sum::<u64>() + ungrouped;
    if rest > 0 { writeln!(out, "and {rest} dead letters of rarer causes, which --json lists") } else { Ok(()) }
}

pub fn summary(Selected { letters, selection, dlt, json }: &Selected) -> anyhow::Result<()> {
    let summary = letters.summary(selection)?;
    if *json {
        return display::json(&summary);
    }
    let mut out = display::stdout();
    writeln!(out, "{}{}", describe(summary.tally), if summary.causes.is_empty() { "" } else { "\n" })?;
    print_causes(&mut out, &summary)?;
    if let Some(CauseSummary { id, example, tally, .. }) =
        summary.causes.iter().find(|it| it.tally.open + it.tally.failed_again > 0)
    {
        let state = if tally.open == 0 { " --state failed-again" } else { "" };
        let (from, to) = dlt.as_ref().map_or((String::new(), "--wait"), |dlt| (format!(" --dlt {dlt}"), "--to TOPIC"));
        writeln!(out, "\nNext:\n  resurge dlt show {example}{from}")?;
        writeln!(out, "  resurge dlt redrive{from} --cause {id}{state} --limit 10 {to}")?;
    }
    Ok(out.flush()?)
}

pub fn export(selected: &Selected) -> anyhow::Result<()> {
    // Not an error, since a script may export whatever is open.
    if write_lines(selected)? == 0 {
        writeln!(io::stderr(), "No dead letter matches; `resurge dlt summary` shows the causes.")?;
    }
    Ok(())
}

fn write_lines(Selected { letters, selection, .. }: &Selected) -> anyhow::Result<u64> {
    let (mut out, mut line, mut id) = (display::stdout(), Vec::new(), 0);
    letters.each(selection, |letter| {
        id += 1;
        letter.export(id, letters.decode(letter.payload.value())?.as_deref(), &mut line);
        anyhow::Ok(out.write_all(&line)?)
    })?;
    Ok(out.flush().map(|()| id)?)
}

pub fn list(selected @ Selected { letters, selection, json, .. }: &Selected) -> anyhow::Result<()> {
    if *json {
        return write_lines(selected).map(drop);
    }
    let (mut out, mut widths) = (display::stdout(), None);
    let count = letters.each(selection, |letter @ Letter { place, payload, state, .. }| {
        let decoded = letters.decode(payload.value())?;
        let row = [
            place.to_string(),
            Utc(letter.time).to_string(),
            state.to_string(),
            letter.cause().id.to_string(),
            letter.source().map_or("-".to_owned(), |source| source.to_string()),
            start_of(payload.key(), 20),
            start_of(Some(letter.account.error.rsplit('.').next().unwrap_or_default().as_bytes()), 28),
            start_of(decoded.as_ref().map(String::as_bytes).or(payload.value()), 60),
        ];
        // It prints as it reads, so the first row sets the widths.
        let is_first = widths.is_none();
        let widths =
            widths.get_or_insert([row[0].len() + 3, 20, 12, 8, row[4].len().max(6) + 3, 20, row[6].len().max(12), 0]);
        let titles = ["POSITION", "TIME", "STATE", "CAUSE", "SOURCE", "KEY", "ERROR", "VALUE"].map(str::to_owned);
        for row in is_first.then_some(titles).into_iter().chain([row]) {
            let cells = row.iter().zip(*widths).map(|(cell, width)| format!("{cell:<width$}"));
            writeln!(out, "{}", Vec::from_iter(cells).join("  "))?;
        }
        anyhow::Ok(())
    })?;
    if count == 0 {
        writeln!(io::stderr(), "No dead letter matches.")?;
    }
    Ok(out.flush()?)
}

pub fn show(selected @ Selected { letters, selection, json, .. }: &Selected) -> anyhow::Result<()> {
    let mut out = display::stdout();
    let print = |letter @ Letter { place, account, .. }: &Letter<'_>| {
        let owned = |text: &Option<std::borrow::Cow<'_, str>>| text.as_deref().map(str::to_owned);
        display::fields(
            &mut out,
            &[
                ("position", Some(place.to_string())),
                ("dead-lettered", Some(format!("{}, {}", Utc(letter.time), ago(letter.time)))),
                ("written by", Some(letter.format.name().to_owned())),
                ("state", Some(letter.state.to_string())),
                ("source", letter.source().map(|source| source.to_string())),
                ("timestamp", account.timestamp.map(|time| Utc(time).to_string())),
                ("group", owned(&account.group)),
                ("reason", owned(&account.reason)),
                ("attempts", account.attempts.map(|attempts| attempts.to_string())),
                ("redrives", Some(account.redrives.to_string())),
                ("cause", Some(letter.cause().id.to_string())),
                ("error", Some(what(&account.error, &account.message))),
                ("first error", owned(&account.first_error)),
                ("first failure", account.first_failure.map(|time| Utc(time as i64).to_string())),
            ],
        )?;
        for (state, audit) in letters.history(place)? {
            display::fields(&mut out, &[(state.name(), Some(audit.to_string()))])?;
        }
        // Another tool's headers hold more than the fields above, such as a stack trace.
        let added = letter.added_headers().filter(|_| letter.format != Format::Resurge);
        display::record(
            &mut out,
            letter.payload,
            letter.own_headers().chain(added),
            letters.decode(letter.payload.value())?.as_deref(),
        )?;
        anyhow::Ok(writeln!(out)?)
    };
    let count = if *json { write_lines(selected)? } else { letters.each(selection, print)? };
    out.flush()?;
    ensure!(count > 0, "no dead letter matches; `resurge dlt list` shows their positions");
    Ok(())
}
