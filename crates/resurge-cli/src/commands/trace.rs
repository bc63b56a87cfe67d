//! `resurge trace`.

use std::ffi::OsString;
use std::io::Write;

use resurge::operate::Step;
use resurge::time::{Time, Utc};

use crate::display;
use crate::options::{self, Decoding, FileOption, Reporting};

#[derive(clap::Args)]
pub struct Arguments {
    /// The key
    #[arg(long)]
    key: OsString,
    /// Only from this time on: 2027-01-01T03:00:00Z, or 2h for two hours ago
    #[arg(long, value_parser = options::time, value_name = "TIME")]
    since: Option<Time>,
    #[command(flatten)]
    decoding: Decoding,
    #[command(flatten)]
    reporting: Reporting,
}

pub fn run(file: &FileOption, Arguments { key, since, decoding, reporting }: Arguments) -> anyhow::Result<()> {
    let (json, steps) = (reporting.json, reporting.connect(file)?.trace(key.as_encoded_bytes(), since)?);
    let value = |step: &Step| {
        let decoded = decoding.apply(step.payload.value())?;
        anyhow::Ok(display::start_of(decoded.as_ref().map(String::as_bytes).or(step.payload.value()), 48))
    };
    if json {
        let each = steps.iter().map(|step @ Step { position, found_in, time, fate, letter, detail, .. }| {
            let letter =
                letter.as_ref().map(|(position, state)| serde_json::json!({ "position": position, "state": state }));
            Ok(serde_json::json!({
                "position": position.to_string(), "found_in": found_in, "timestamp": time, "state": fate,
                "dead_letter": letter, "detail": detail, "value_start": value(step)?,
            }))
        });
        return display::json(&each.collect::<anyhow::Result<Vec<_>>>()?);
    }
    let rows = steps.iter().map(|step| {
        let (place, state) = match &step.letter {
            Some((position, state)) => (position.clone(), state.to_string()),
            None => (step.found_in.to_string(), step.fate.to_string()),
        };
        Ok([step.position.to_string(), Utc(step.time).to_string(), place, state, value(step)?, step.detail.clone()])
    });
    let (rows, mut out) = (rows.collect::<anyhow::Result<Vec<_>>>()?, display::stdout());
    match rows.is_empty() {
        true => writeln!(out, "No record has that key."),
        false => display::table(&mut out, ["RECORD", "TIME", "FOUND IN", "STATE", "VALUE", "DETAIL"], rows),
    }?;
    Ok(out.flush()?)
}
