//! `resurge show`.

use std::io::Write;

use resurge::Delivery;
use resurge::operate::{Position, Shown};
use resurge::time::Utc;
use serde_json::{Value, json};

use crate::display;
use crate::options::{Decoding, FileOption, Reporting};

#[derive(clap::Args)]
pub struct Arguments {
    /// The record, as [TOPIC/]PARTITION@OFFSET
    position: Position,
    #[command(flatten)]
    decoding: Decoding,
    #[command(flatten)]
    reporting: Reporting,
}

pub fn run(file: &FileOption, Arguments { position, decoding, reporting }: Arguments) -> anyhow::Result<()> {
    let (as_json, Shown { delivery, fate, reason, failure, .. }) =
        (reporting.json, reporting.connect(file)?.show(&position)?);
    let Delivery { source, record, attempt, .. } = &delivery;
    let decoded = decoding.apply(record.payload.value())?;
    if as_json {
        let mut line = Vec::new();
        resurge::wire::json::write_record(1, &delivery, &mut line);
        let mut shown: Value = serde_json::from_slice(&line)?;
        (shown["state"], shown["reason"], shown["decoded"]) = (json!(fate), json!(reason), json!(decoded));
        (shown["error"], shown["message"]) =
            (json!(failure.as_ref().map(|it| &it.error)), json!(failure.as_ref().map(|it| &it.message)));
        return display::json(&shown);
    }
    let mut out = display::stdout();
    display::fields(
        &mut out,
        &[
            ("position", Some(delivery.to_string())),
            ("timestamp", Some(Utc(record.timestamp).to_string())),
            ("state", Some(fate.to_string())),
            ("why", reason),
            ("attempts used", (*attempt > 1).then(|| (attempt - 1).to_string())),
            ("redrives", (source.redrives() > 0).then(|| source.redrives().to_string())),
            ("error", failure.map(|failure| failure.to_string())),
        ],
    )?;
    display::record(&mut out, &record.payload, record.payload.headers(), decoded.as_deref())?;
    Ok(out.flush()?)
}
