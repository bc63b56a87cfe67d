//! `resurge dlt`: its commands, and how they select dead letters.

mod change;
mod read;

use std::ffi::OsString;
use std::io::{self, IsTerminal};

use resurge::ConfigError;
use resurge::operate::{CauseId, DeadLetters, Position, Selection, State};
use resurge::time::Time;

use crate::display;
use crate::options::{self, Decoding, FileOption, Reporting};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Count dead letters by cause
    Summary(Selecting),
    /// Print one dead letter a line
    List(Selecting),
    /// Print dead letters in full
    Show(Selecting),
    /// Print dead letters as JSON Lines, byte for byte
    Export(Selecting),
    /// Send open dead letters back to the failed group alone, with fresh attempts
    Redrive(change::Redriving),
    /// Write dead letters off. They stay in their topic
    Discard(change::Discarding),
}

#[derive(clap::Args)]
#[command(next_help_heading = "Which dead letters")]
pub struct Selecting {
    /// Positions, as [TOPIC/]PARTITION@OFFSET, in the dead-letter topic or in a named source topic
    positions: Vec<Position>,
    /// Read this dead-letter topic, resurge's or not, and not the group's
    #[arg(long, value_name = "TOPIC")]
    dlt: Option<String>,
    /// With this cause, as `dlt summary` shows it; repeat it, or use commas, for several
    #[arg(long, value_delimiter = ',', value_name = "ID")]
    cause: Vec<CauseId>,
    /// With this key
    #[arg(long)]
    key: Option<OsString>,
    /// With this header; repeat it for several
    #[arg(long, value_parser = options::header, value_name = "NAME=VALUE")]
    header: Vec<(String, String)>,
    /// With this text in the key, value, headers or error
    #[arg(long, value_name = "TEXT")]
    grep: Option<String>,
    /// Dead-lettered from this time on: 2027-01-01T03:00:00Z, or 2h for two hours ago
    #[arg(long, value_parser = options::time, value_name = "TIME")]
    since: Option<Time>,
    /// Dead-lettered before this time
    #[arg(long, value_parser = options::time, value_name = "TIME")]
    until: Option<Time>,
    /// In this state: open, redriven, failed-again or discarded; use commas for several
    #[arg(long, value_delimiter = ',')]
    state: Vec<State>,
    /// Only the first so many
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
    #[command(flatten, next_help_heading = "Output")]
    decoding: Decoding,
    #[command(flatten)]
    reporting: Reporting,
}

/// What a command works on.
struct Selected {
    letters: DeadLetters,
    selection: Selection,
    /// The topic that `--dlt` has named.
    dlt: Option<String>,
    json: bool,
}

impl Selecting {
    /// A command that `streams` prints as it reads, which a progress bar on the same terminal would garble.
    fn open(self, file: &FileOption, streams: bool) -> anyhow::Result<Selected> {
        let mut letters = DeadLetters::open(&self.reporting.overrides.load(file)?, self.dlt.as_deref())?;
        if !(streams && io::stdout().is_terminal()) {
            letters = letters.on_progress(display::show_progress);
        }
        if let Some(decoder) = self.decoding.decoder() {
            letters = letters.decoding(decoder);
        }
        let mut selection = Selection::default();
        (selection.positions, selection.causes, selection.headers) = (self.positions, self.cause, self.header);
        (selection.key, selection.grep) = (self.key.map(OsString::into_encoded_bytes), self.grep);
        (selection.since, selection.until, selection.states, selection.limit) =
            (self.since, self.until, self.state, self.limit);
        Ok(Selected { letters, selection, dlt: self.dlt, json: self.reporting.json })
    }
}

pub fn run(file: &FileOption, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Summary(selecting) => read::summary(&selecting.open(file, false)?),
        Command::List(selecting) => read::list(&selecting.open(file, true)?),
        Command::Show(Selecting { positions, key: None, limit: None, .. }) if positions.is_empty() => {
            Err(ConfigError::plain(
                "`dlt show` needs a position, --key or --limit",
                "`resurge dlt list` shows the positions",
            )
            .into())
        }
        Command::Show(selecting) => read::show(&selecting.open(file, true)?),
        Command::Export(selecting) => read::export(&selecting.open(file, true)?),
        Command::Redrive(arguments) => change::redrive(file, arguments),
        Command::Discard(arguments) => change::discard(file, arguments),
    }
}
