//! `resurge try`.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Context;
use resurge::operate::{ExportFile, Trial, Tried};

use crate::display;
use crate::handlers::Handlers;
use crate::options::{FileOption, Reporting};

#[derive(clap::Args)]
pub struct Arguments {
    /// Records in JSON Lines, as `dlt export` writes them
    file: PathBuf,
    #[command(flatten)]
    reporting: Reporting,
}

pub async fn run(file: &FileOption, Arguments { file: records, reporting }: Arguments) -> anyhow::Result<()> {
    // The calls have real effects, so none is made for a file with a mistake in it.
    if records.is_file() || !records.exists() {
        let mut lines = ExportFile::open(&records)?;
        while lines.read()?.is_some() {}
    }
    let mut handlers = Handlers::default();
    let trial = Trial::new(handlers.consumer(&reporting.overrides.load(file)?)?)?;
    let result = call_all(&trial, &records, reporting.json).await;
    handlers.stop().await;
    result
}

async fn call_all(trial: &Trial, path: &Path, json: bool) -> anyhow::Result<()> {
    let (mut records, mut counts) = (ExportFile::open(path)?, BTreeMap::<_, u64>::new());
    while let Some((line, letter)) = records.read()? {
        let Tried { delivery, verdict, failure, outputs, .. } =
            trial.call(&letter).await.with_context(|| format!("line {line}"))?;
        *counts.entry(verdict.name()).or_default() += 1;
        let (error, message) = failure.map(|failure| (failure.error, failure.message)).unzip();
        if json {
            display::json_line(&serde_json::json!({
                "line": line, "position": delivery.to_string(), "verdict": verdict, "error": error, "message": message,
                "emits": outputs.len(),
            }))?;
            continue;
        }
        let emits =
            (!outputs.is_empty()).then(|| format!("it would emit {}", display::count(outputs.len() as u64, "record")));
        let detail =
            Vec::from_iter([error, message.filter(|it| !it.is_empty()), emits].into_iter().flatten()).join(": ");
        writeln!(
            io::stdout(),
            "{}",
            format!("{:<24} {verdict:<11} {}", delivery.to_string(), display::text(&detail)).trim_end()
        )?;
    }
    let counts = Vec::from_iter(counts.iter().map(|(verdict, count)| format!("{count} {verdict}"))).join(", ");
    if !json {
        writeln!(io::stdout(), "{}", if counts.is_empty() { "The file has no records." } else { &counts })?;
    }
    Ok(())
}
