//! `resurge pause`, `resume`, `skip` and `retry-now`.

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use resurge::operate::{Group, Position, Proposal, Receipt, Scope};
use resurge::settings::units::parse_duration;

use crate::display::{self, text};
use crate::options::{Acting, FileOption, Reporting};

#[derive(clap::Args)]
pub struct Resume {
    /// Only this partition; repeat it, or use commas, for several
    #[arg(long, value_delimiter = ',', value_name = "N")]
    partition: Vec<i32>,
    #[command(flatten)]
    acting: Acting,
    #[command(flatten)]
    reporting: Reporting,
}

#[derive(clap::Args)]
pub struct Pause {
    /// Go on unaided after this long, such as 30m
    #[arg(long = "for", value_parser = parse_duration, value_name = "DURATION")]
    lasts: Option<Duration>,
    #[command(flatten)]
    rest: Resume,
}

#[derive(clap::Args)]
pub struct RetryNow {
    /// The record, as [TOPIC/]PARTITION@OFFSET [default: all that wait or are held]
    position: Option<Position>,
    #[command(flatten)]
    rest: Resume,
}

#[derive(clap::Args)]
pub struct Skip {
    /// The record, as [TOPIC/]PARTITION@OFFSET
    position: Position,
    /// Add the record to this file and drop it, with no dead letter
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    #[command(flatten)]
    acting: Acting,
    #[command(flatten)]
    reporting: Reporting,
}

pub fn pause(file: &FileOption, Pause { lasts, rest }: Pause) -> anyhow::Result<()> {
    order(file, rest, |group, scope| group.pause(scope, lasts))
}

pub fn resume(file: &FileOption, arguments: Resume) -> anyhow::Result<()> {
    order(file, arguments, Group::resume)
}

pub fn retry_now(file: &FileOption, RetryNow { position, rest }: RetryNow) -> anyhow::Result<()> {
    order(file, rest, |group, scope| group.retry_now(scope, position.as_ref()))
}

pub fn skip(file: &FileOption, Skip { position, save, acting, reporting }: Skip) -> anyhow::Result<()> {
    order(file, Resume { partition: Vec::new(), acting, reporting }, |group, _| group.skip(&position, save.as_deref()))
}

fn order(
    file: &FileOption,
    Resume { partition, acting, reporting }: Resume,
    propose: impl FnOnce(&Group, Scope) -> Result<Proposal, resurge::Error>,
) -> anyhow::Result<()> {
    let (scope, json) = (Scope { topics: reporting.overrides.topics(), partitions: partition }, reporting.json);
    let group = reporting.connect(file)?;
    let (proposal, mut out) = (propose(&group, scope)?, display::stdout());
    if !json {
        writeln!(out, "Plan: {}.", text(&proposal.command.to_string()))?;
        proposal.effects.iter().try_for_each(|effect| writeln!(out, "  {}", text(effect)))?;
        out.flush()?;
    }
    let receipt = acting.execute.then(|| group.execute(&proposal, acting.audit())).transpose()?;
    match &receipt {
        _ if json => {
            display::json(&serde_json::json!({ "plan": proposal, "executed": acting.execute, "receipt": receipt }))?
        }
        None => writeln!(out, "Nothing has changed. Add --execute to do it.")?,
        Some(receipt) => writeln!(out, "{}", display::receipt(receipt))?,
    }
    out.flush()?;
    let Some(Receipt { silent, is_unheard, .. }) = receipt else { return Ok(()) };
    let remedy = "a member needs Read and Write on the control topic, which `resurge doctor` checks";
    ensure!(!is_unheard, "no member has confirmed the order, which stays stored; {remedy}");
    ensure!(
        silent.is_empty(),
        "{} hasn't confirmed the order, which stays stored; see `resurge status`",
        silent.join(", ")
    );
    Ok(())
}
