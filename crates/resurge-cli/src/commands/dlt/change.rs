//! `dlt redrive` and `dlt discard`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::bail;
use resurge::operate::{Ending, ExportFile, Redrive, RedrivePlan, Summary};
use resurge::settings::Rate;
use resurge::settings::units::parse_duration;
use serde_json::json;

use super::read::print_causes;
use super::{Selected, Selecting};
use crate::display;
use crate::options::{self, Acting, FileOption};

const UNCHANGED: &str = "Nothing has changed. Add --execute to do it.";

#[derive(clap::Args)]
pub struct Redriving {
    /// The most to send in a time, such as 50/s
    #[arg(long, value_parser = options::rate)]
    rate: Option<Rate>,
    /// Wait until all have ended, and say how many succeeded. With --wait=5m it all ends after that long
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "365d", value_parser = parse_duration, value_name = "DURATION")]
    wait: Option<Duration>,
    /// Send to this topic, where every group reads them. Another tool's dead letters need it
    #[arg(long, value_name = "TOPIC")]
    to: Option<String>,
    /// Take the records from this export, which may have been repaired
    #[arg(long, value_name = "FILE")]
    from_file: Option<PathBuf>,
    /// Leave alone those whose records have been redriven this often
    #[arg(long, default_value_t = Redrive::default().max_redrives, value_name = "N")]
    max_redrives: u32,
    /// Don't wait for the first outcomes, and don't stop when most fail again
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    acting: Acting,
    #[command(flatten)]
    selecting: Selecting,
}

#[derive(clap::Args)]
pub struct Discarding {
    #[command(flatten)]
    acting: Acting,
    #[command(flatten)]
    selecting: Selecting,
}

fn print_plan(verb: &str, selected: &Summary, effects: &[String]) -> io::Result<()> {
    let mut out = display::stdout();
    writeln!(out, "Plan: {verb} {}.", display::count(selected.tally.total, "dead letter"))?;
    effects.iter().try_for_each(|effect| writeln!(out, "  {}", display::text(effect)))?;
    print_causes(&mut out, selected).and_then(|()| out.flush())
}

fn say(line: &str) -> io::Result<()> {
    let mut out = display::stdout();
    writeln!(out, "{line}").and_then(|()| out.flush())
}

pub fn redrive(file: &FileOption, arguments: Redriving) -> anyhow::Result<()> {
    let Redriving { rate, wait, to, from_file, max_redrives, force, acting, selecting } = arguments;
    let Selected { mut letters, selection, json, .. } = selecting.open(file, false)?;
    let mut is_empty_file = false;
    if let Some(path) = from_file {
        letters = letters.from_file(&path)?;
        is_empty_file = ExportFile::open(&path)?.read()?.is_none();
    }
    let mut options = Redrive::default();
    (options.rate, options.wait, options.to, options.max_redrives, options.force) =
        (rate, wait, to, max_redrives, force);
    let plan @ RedrivePlan { selected, capped, effects, .. } = &letters.plan_redrive(&selection, &options)?;
    if !json {
        let mut effects = if selected.tally.total > 0 { effects.clone() } else { Vec::new() };
        let other = "Only open ones are sent by default; --state failed-again, redriven or discarded takes others.";
        let other = if is_empty_file { "The file has no records." } else { other };
        effects.extend((selected.tally.total + capped == 0 && selection.states.is_empty()).then(|| other.to_owned()));
        effects.extend(
            (*capped > 0).then(|| {
                format!("It leaves {capped} more, redriven {max_redrives} times already; see --max-redrives.")
            }),
        );
        print_plan("redrive", selected, &effects)?;
    }
    let done = acting.execute.then(|| letters.redrive(plan, &acting.audit())).transpose()?;
    match done {
        _ if json => {
            let mut result = done.map_or(json!({ "sent": 0 }), |done| json!(done));
            (result["plan"], result["executed"]) = (json!(plan), acting.execute.into());
            display::json(&result)?;
        }
        None => say(UNCHANGED)?,
        Some(done) => say(&display::redriven(done))?,
    }
    match done.map_or(Ending::Complete, |done| done.ending) {
        Ending::Complete => Ok(()),
        Ending::MostFailAgain => {
            bail!("most fail again; see `resurge dlt summary --state failed-again`, and mend that or add --force")
        }
        Ending::OutOfTime => {
            bail!(
                "--wait has run out; `resurge status` shows what those sent wait for, and running this again sends any others"
            )
        }
        Ending::Full => {
            bail!("stopped, since a member has no memory for more; let the group work these off, and run this again")
        }
        _ => bail!("stopped, since another redrive has taken over; run this again to send what that leaves"),
    }
}

pub fn discard(file: &FileOption, Discarding { acting, selecting }: Discarding) -> anyhow::Result<()> {
    let Selected { letters, selection, json, .. } = selecting.open(file, false)?;
    let plan = letters.plan_discard(&selection)?;
    if !json {
        print_plan(
            "discard",
            &plan,
            &["They stay in their topic, and `dlt redrive --state discarded` can still send them.".to_owned()],
        )?;
    }
    let discarded =
        if acting.execute && plan.tally.total > 0 { letters.discard(&selection, &acting.audit())? } else { 0 };
    match (json, acting.execute) {
        (true, executed) => {
            display::json(&json!({ "plan": { "selected": plan }, "executed": executed, "discarded": discarded }))
        }
        (false, true) => Ok(say(&format!("Discarded {discarded}."))?),
        (false, false) => Ok(say(UNCHANGED)?),
    }
}
