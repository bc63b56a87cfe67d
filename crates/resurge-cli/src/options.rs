//! The configuration file, and the flags and variables that override it.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use resurge::settings::units::{parse_duration, parse_size};
use resurge::{Config, ConfigError, GroupType, Guarantee, Ordering, Secret, Settings, Start};
use serde::de::{DeserializeOwned, IntoDeserializer, value};

#[derive(Args)]
pub struct FileOption {
    /// The configuration file [default: resurge.toml]
    #[arg(long, global = true, env = "RESURGE_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
}

impl FileOption {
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
    /// The file's settings with these on top. The default file may be missing if the brokers are given here.
    pub fn load(self, file: &FileOption) -> Result<Config, ConfigError> {
        let needs_file = file.config.is_some() || self.brokers.is_none() || file.path().exists();
        let mut config = if needs_file { Config::from_file(file.path())? } else { Config::default() };
        let listed = |list: Vec<String>| Some(list).filter(|list| !list.is_empty());
        let c = &mut config;
        set(c, "brokers", "brokers", self.brokers, |settings, brokers| settings.brokers = brokers);
        set(c, "group", "group", self.group, |settings, group| settings.group = group);
        set(c, "topic", "topics", listed(self.topic).or(listed(self.topics)), |settings, topics| {
            let topics: Vec<_> = topics.iter().map(|name| name.trim().to_owned()).collect();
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
        Ok(config)
    }
}

fn set<T>(config: &mut Config, flag: &str, path: &str, value: Option<T>, apply: impl FnOnce(&mut Settings, T)) {
    if let Some(value) = value {
        let origin = format!("--{flag} or RESURGE_{}", flag.to_ascii_uppercase().replace('-', "_"));
        config.set_from(&origin, path, |settings| apply(settings, value));
    }
}
