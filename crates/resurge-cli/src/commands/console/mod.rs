//! `resurge console`: the operators' commands as a web page.

mod actions;
mod api;
mod assets;
mod filter;
mod jobs;
mod records;
mod token;
mod watch;

use std::io::Write;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use resurge::operate::{DeadLetters, Group, Progress};
use resurge::{Config, Secrets};
use serde::Serialize;

use crate::options::{Decoding, FileOption, Overrides};
use crate::web::Site;
use jobs::Jobs;
use token::Token;
use watch::Watch;

#[derive(clap::Args)]
pub struct Arguments {
    /// Where to serve it. Port 0 takes any that is free
    #[arg(long, default_value = "127.0.0.1:9465", value_name = "IP:PORT")]
    bind: SocketAddr,
    /// The token that the page must send [default: a random one]
    #[arg(long, env = "RESURGE_CONSOLE_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// Refuse every change
    #[arg(long)]
    read_only: bool,
    /// Show this dead-letter topic, resurge's or not, and not the group's
    #[arg(long, value_name = "TOPIC")]
    dlt: Option<String>,
    #[command(flatten)]
    decoding: Decoding,
    #[command(flatten)]
    overrides: Overrides,
}

/// What every request shares.
struct Console {
    source: Source,
    token: Token,
    is_read_only: bool,
    watch: Watch,
    jobs: Jobs,
}

/// The group and the dead letters that the console is about.
struct Source {
    config: Config,
    dlt: Option<String>,
    decoding: Decoding,
    secrets: Secrets,
}

impl Source {
    /// With `--dlt`, the brokers are enough.
    fn has_group(&self) -> bool {
        self.dlt.is_none() || !(self.config.settings.group.is_empty() || self.config.settings.topics.is_empty())
    }

    fn group(&self) -> Result<Group, resurge::Error> {
        Group::connect(&self.config)
    }

    /// A decoder makes a search last for hours, so it fails once `stop` is set.
    fn letters(&self, stop: Arc<AtomicBool>) -> Result<DeadLetters, resurge::Error> {
        let letters = DeadLetters::open(&self.config, self.dlt.as_deref())?;
        Ok(match self.decoding.decoder() {
            Some(decoder) => letters.decoding(move |value| match stop.load(Ordering::Relaxed) {
                true => Err(resurge::Error::Refused("this plan was given up; make a new one".to_owned())),
                false => decoder(value),
            }),
            None => letters,
        })
    }

    /// An error as a page may show it.
    fn explain(&self, error: impl Into<anyhow::Error>) -> String {
        let mut text = format!("{:#}", error.into());
        self.secrets.clean(&mut text, 2048);
        text
    }
}

/// How far some work has come.
#[derive(Clone, Serialize)]
struct Step {
    doing: String,
    done: u64,
    total: u64,
}

impl From<Progress<'_>> for Step {
    fn from(Progress { doing, done, total, .. }: Progress<'_>) -> Self {
        Self { doing: doing.to_owned(), done, total }
    }
}

pub async fn run(file: &FileOption, arguments: Arguments) -> anyhow::Result<()> {
    let Arguments { bind, token, read_only, dlt, decoding, overrides } = arguments;
    let (token, config) = (Token::new(token)?, overrides.load(file)?);
    let source = Source { secrets: Secrets::of(&config.settings), config, dlt, decoding };
    let site = Site::bind(bind).await?;
    let watch = tokio::task::block_in_place(|| Watch::connect(&source))?;
    let console = Arc::new(Console { source, token, is_read_only: read_only, watch, jobs: Jobs::default() });
    watch::start(&console);
    if !bind.ip().is_loopback() {
        tracing::warn!(
            "{bind} is not a loopback address, and the token and the records cross the network unencrypted; \
             prefer the default and an SSH tunnel"
        );
    }
    writeln!(std::io::stdout(), "{}/#token={}", site.url()?, console.token.expose())?;
    tracing::info!("open that address in a browser; Ctrl-C ends the console, and any redrive that it runs");
    site.serve(assets::routes().merge(api::routes(console))).await
}
