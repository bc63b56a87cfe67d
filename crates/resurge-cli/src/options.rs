//! The configuration file, and the flags and variables that override it.

use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use clap::{Args, FromArgMatches};
use resurge::operate::{Audit, Group};
use resurge::settings::Rate;
use resurge::settings::units::{parse_duration, parse_size, parse_time};
use resurge::time::Time;
use resurge::{Config, ConfigError, GroupType, Guarantee, Ordering, Secret, Settings, Start};
use serde::de::{DeserializeOwned, IntoDeserializer, value};

#[derive(Args)]
pub struct FileOption {
    /// The configuration file [default: resurge.toml]
    #[arg(long, global = true, env = "RESURGE_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
}

impl FileOption {
    /// The file, if one was named.
    pub fn named(&self) -> Option<&Path> {
        self.config.as_deref()
    }

    pub fn path(&self) -> &Path {
        self.config.as_deref().unwrap_or(Path::new("resurge.toml"))
    }
}

/// The arguments of a command that reports on a configuration.
#[derive(Args)]
pub struct Reporting {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub overrides: Overrides,
}

impl Reporting {
    /// Reaches the configured group.
    pub fn connect(self, file: &FileOption) -> Result<Group, resurge::Error> {
        Ok(Group::connect(&self.overrides.load(file)?)?.on_progress(crate::display::show_progress))
    }
}

/// The arguments of a command that changes something.
#[derive(Args)]
pub struct Acting {
    /// Do it. Without this, only the plan is printed
    #[arg(long)]
    pub execute: bool,
    /// Why, which is stored with who and when
    #[arg(long, value_parser = short_text)]
    reason: Option<String>,
}

impl Acting {
    pub fn audit(&self) -> Audit {
        resurge::operate::audit(self.reason.as_deref())
    }
}

pub fn short_text(text: &str) -> Result<String, &'static str> {
    if text.len() <= 1000 { Ok(text.to_owned()) } else { Err("it has over 1,000 bytes; shorten it") }
}

/// The option that turns binary values into text.
#[derive(Args, Clone)]
pub struct Decoding {
    /// A shell command that gets a value on stdin and prints it as text
    #[arg(long, value_name = "COMMAND")]
    decode: Option<String>,
}

impl Decoding {
    pub fn decoder(&self) -> Option<impl Fn(&[u8]) -> Result<String, resurge::Error> + Send + Sync + use<>> {
        self.decode.clone().map(|command| move |value: &[u8]| decode(&command, value))
    }

    pub fn apply(&self, value: Option<&[u8]>) -> Result<Option<String>, resurge::Error> {
        self.decoder().zip(value).map(|(decoder, value)| decoder(value)).transpose()
    }
}

/// A value that the command can't read is often why its record failed, so that is its text and no error.
fn decode(command: &str, value: &[u8]) -> Result<String, resurge::Error> {
    let refused = |cause: String| resurge::Error::Refused(format!("--decode can't be run: {cause}; check the command"));
    let mut shell = Command::new("sh");
    shell.args(["-c", command]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = shell.spawn().map_err(|error| refused(error.to_string()))?;
    let mut stdin = child.stdin.take().expect("it is piped");
    let output = std::thread::scope(|scope| {
        // It may end without reading everything.
        scope.spawn(move || stdin.write_all(value).ok());
        child.wait_with_output().map_err(|error| refused(error.to_string()))
    })?;
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).trim_end().to_owned());
    match output.status.code() {
        Some(0) => Ok(stdout),
        Some(126 | 127) => Err(refused(stderr)),
        _ => Ok(format!("(--decode failed, {}: {stderr})", output.status)),
    }
}

pub fn rate(text: &str) -> Result<Rate, String> {
    text.parse().or_else(|error| format!("{text}/s").parse().map_err(|_| error))
}

pub fn header(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned())).ok_or("write NAME=VALUE")
}

pub fn time(text: &str) -> Result<Time, String> {
    parse_time(text, resurge::operate::now())
}

#[derive(Args)]
#[command(next_help_heading = "Settings, which override the file")]
pub struct Overrides {
    /// The bootstrap brokers
    #[arg(long, env = "RESURGE_BROKERS", value_name = "HOST:PORT,...")]
    brokers: Option<String>,
    /// The group
    #[arg(long, env = "RESURGE_GROUP")]
    group: Option<String>,
    /// A source topic; repeat it, or use commas, for several
    #[arg(long, env = "RESURGE_TOPIC", value_delimiter = ',')]
    topic: Vec<String>,
    /// The name that `topics` in the file leads people to expect.
    #[arg(long, env = "RESURGE_TOPICS", value_delimiter = ',', hide = true)]
    topics: Vec<String>,
    /// The URL to POST each record to
    #[arg(long, env = "RESURGE_URL", hide_env_values = true)]
    url: Option<String>,
    /// The most calls at a time
    #[arg(long, env = "RESURGE_CONCURRENCY", value_name = "N")]
    concurrency: Option<usize>,
    /// The kind of group: consumer or share
    #[arg(long, env = "RESURGE_GROUP_TYPE", value_parser = choice::<GroupType>)]
    group_type: Option<GroupType>,
    /// The delivery guarantee: at-least-once or exactly-once
    #[arg(long, env = "RESURGE_GUARANTEE", value_parser = choice::<Guarantee>)]
    guarantee: Option<Guarantee>,
    /// Which records are handled one after another: key, partition or none
    #[arg(long, env = "RESURGE_ORDERING", value_parser = choice::<Ordering>)]
    ordering: Option<Ordering>,
    /// Where a new group begins: earliest or latest
    #[arg(long, env = "RESURGE_START", value_parser = choice::<Start>)]
    start: Option<Start>,
    /// The budget for records in memory, such as 128MiB
    #[arg(long, env = "RESURGE_MEMORY", value_parser = parse_size, value_name = "SIZE")]
    memory: Option<u64>,
    /// How long a call may take, such as 30s
    #[arg(long, env = "RESURGE_TIMEOUT", value_parser = parse_duration, value_name = "DURATION")]
    timeout: Option<Duration>,
    /// The most handler calls for a record
    #[arg(long, env = "RESURGE_ATTEMPTS", value_name = "N")]
    attempts: Option<u32>,
    /// Where to serve /metrics, /status, /healthz and /readyz
    #[arg(long, env = "RESURGE_LISTEN", value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
    /// A command handler, and its arguments
    #[arg(last = true)]
    command: Vec<String>,
}

fn choice<T: DeserializeOwned>(name: &str) -> Result<T, value::Error> {
    T::deserialize(name.to_ascii_lowercase().into_deserializer())
}

impl Overrides {
    /// The topics that are named here.
    pub fn topics(&self) -> Vec<String> {
        if self.topic.is_empty() { &self.topics } else { &self.topic }
            .iter()
            .map(|name| name.trim().to_owned())
            .collect()
    }

    /// The file's settings with these on top. The default file may be missing if the brokers are given here.
    pub fn load(self, file: &FileOption) -> Result<Config, ConfigError> {
        let has_file = file.config.is_some() || file.path().exists();
        if !has_file && self.brokers.is_none() {
            let help = "write one with `resurge init`, name it with --config, or give --brokers, --group and --topic";
            return Err(ConfigError::plain("there is no resurge.toml here", help));
        }
        Ok(self.on_top_of(if has_file { Config::from_file(file.path())? } else { Config::default() }))
    }

    /// Those that the `RESURGE_*` variables give, for a command that has none of the flags.
    pub fn of_variables() -> Result<Self, clap::Error> {
        Self::from_arg_matches(&Self::augment_args(clap::Command::new("resurge")).try_get_matches_from(["resurge"])?)
    }

    pub fn on_top_of(self, mut config: Config) -> Config {
        let listed = |list: Vec<String>| Some(list).filter(|list| !list.is_empty());
        let (c, topics) = (&mut config, listed(self.topics()));
        set(c, "brokers", "brokers", self.brokers, |settings, brokers| settings.brokers = brokers);
        set(c, "group", "group", self.group, |settings, group| settings.group = group);
        set(c, "topic", "topics", topics, |settings, topics| {
            settings.topic.retain(|name, _| topics.contains(name) || !settings.topics.contains(name));
            settings.topics = topics;
        });
        set(c, "url", "handler.url", self.url, |settings, url| {
            (settings.handler.url, settings.handler.command) = (Some(url.into()), None);
        });
        if let Some(command) = listed(self.command) {
            c.set_from("the command after --", "handler.command", |settings| {
                (settings.handler.url, settings.handler.command) =
                    (None, Some(command.into_iter().map(Secret::from).collect()));
            });
        }
        set(c, "concurrency", "concurrency", self.concurrency, |settings, calls| settings.concurrency = calls);
        set(c, "group-type", "group_type", self.group_type, |settings, kind| settings.group_type = kind);
        set(c, "guarantee", "guarantee", self.guarantee, |settings, guarantee| settings.guarantee = guarantee);
        set(c, "ordering", "ordering", self.ordering, |settings, ordering| settings.ordering = ordering);
        set(c, "start", "start", self.start, |settings, start| settings.start = start);
        set(c, "memory", "memory", self.memory, |settings, bytes| settings.memory = bytes);
        set(c, "timeout", "handler.timeout", self.timeout, |settings, limit| settings.handler.timeout = Some(limit));
        set(c, "attempts", "retry.attempts", self.attempts, |settings, calls| settings.retry.attempts = Some(calls));
        set(c, "listen", "admin.listen", self.listen, |settings, address| settings.admin.listen = Some(address));
        config
    }
}

fn set<T>(config: &mut Config, flag: &str, path: &str, value: Option<T>, apply: impl FnOnce(&mut Settings, T)) {
    if let Some(value) = value {
        let origin = format!("--{flag} or RESURGE_{}", flag.to_ascii_uppercase().replace('-', "_"));
        config.set_from(&origin, path, |settings| apply(settings, value));
    }
}
