//! `resurge init`.

use std::fs::File;
use std::io::{self, Write};

use anyhow::{Context, bail};

use crate::options::FileOption;

#[derive(clap::Args)]
pub struct Arguments {
    /// The bootstrap brokers
    #[arg(long, default_value = "localhost:9092")]
    brokers: String,
    /// The consumer group
    #[arg(long, default_value = "billing")]
    group: String,
    /// A source topic; repeat it, or use commas, for several
    #[arg(long, default_value = "orders", value_delimiter = ',')]
    topic: Vec<String>,
    /// The URL to POST each record to
    #[arg(long, default_value = "http://127.0.0.1:8080/orders")]
    url: String,
}

pub fn run(file: &FileOption, arguments: &Arguments) -> anyhow::Result<()> {
    let path = file.path().display();
    // JSON's strings, and its lists of them, are TOML's too.
    let text = format!(
        include_str!("starter.toml"),
        brokers = serde_json::to_string(&arguments.brokers)?,
        group = serde_json::to_string(&arguments.group)?,
        topics = serde_json::to_string(&arguments.topic)?,
        url = serde_json::to_string(&arguments.url)?,
    );
    match File::create_new(file.path()).and_then(|mut file| file.write_all(text.as_bytes())) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            bail!("{path} exists, and was left as it is; remove it, or name another file with --config")
        }
        other => other.with_context(|| format!("can't write {path}"))?,
    }
    writeln!(io::stdout(), "Wrote {path}. Edit it, check it with `resurge explain`, and start with `resurge run`.")?;
    Ok(())
}
