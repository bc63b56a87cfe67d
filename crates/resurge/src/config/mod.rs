//! Reading `resurge.toml`, and saying where in it a setting is wrong.

mod interpolate;
mod report;

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;

use resurge_core::plan::Plan;
use resurge_core::secrets::Secrets;
use resurge_core::settings::{Problem, Settings};
use resurge_core::topics::TopicFacts;
use resurge_kafka::ErrorKind;
use serde::Deserialize;
use toml::de::{DeTable, DeValue, Deserializer};

pub use report::ConfigError;
use report::Source;

/// The most bytes in a configuration file, or in a file that it reads with `${file:PATH}`.
const FILE_BYTES_MAX: u64 = 1 << 20;

/// Settings, and where they were written, so that an error can point there.
#[derive(Clone, Default)]
pub struct Config {
    /// The settings, not yet checked.
    pub settings: Settings,
    source: Option<Source>,
    /// Paths whose values came from elsewhere than the file, each with the name of that place.
    overrides: Vec<(String, String)>,
}

impl Config {
    /// Reads a TOML file.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let name = path.as_ref().display().to_string();
        let text = read_text(path.as_ref()).map_err(|error| {
            let help = match error.kind() {
                io::ErrorKind::NotFound => "check the path, or write a starter file with `resurge init`",
                _ => "it must be a readable UTF-8 text file of at most 1 MiB",
            };
            ConfigError::plain(&format!("can't read {name}: {error}"), help)
        })?;
        Self::parse(&name, &text)
    }

    /// Reads TOML text, filling in `${NAME}` and `${file:PATH}`. Errors call it `name`.
    pub fn parse(name: &str, text: &str) -> Result<Self, ConfigError> {
        let mut source = Source { name: name.to_owned(), text: text.to_owned(), fillings: Vec::new() };
        let mut table = DeTable::parse(text).map_err(|error| source.toml_error(&error))?;
        interpolate::table(table.get_mut(), &mut source.fillings)
            .map_err(|(span, message, help)| source.error(span, &message, Some(help)))?;
        let settings = Settings::deserialize(Deserializer::from(table)).map_err(|error| source.toml_error(&error))?;
        Ok(Self { settings, source: Some(source), overrides: Vec::new() })
    }

    /// Changes the setting at `path`, such as `retry.attempts`. An error in it then names `origin`, not the file.
    pub fn set_from(&mut self, origin: &str, path: &str, change: impl FnOnce(&mut Settings)) {
        change(&mut self.settings);
        self.overrides.push((path.to_owned(), origin.to_owned()));
    }

    /// Checks the settings and fills in the defaults, without touching the network.
    pub fn plan(&self) -> Result<Plan, ConfigError> {
        let plan = Plan::new(self.settings.clone()).map_err(|problem| self.explain(&problem))?;
        resurge_kafka::Config::new(&self.settings).map_err(|error| self.explain_properties(error))?;
        Ok(plan)
    }

    /// Asks the brokers about the source topics, in the order of `topics`. It blocks, and doesn't join the group.
    pub fn describe_sources(&self) -> Result<Vec<TopicFacts>, crate::Error> {
        Ok(crate::operate::Group::connect(self)?.sources)
    }

    pub(crate) fn explain_properties(&self, mut error: resurge_kafka::Error) -> ConfigError {
        Secrets::of(&self.settings).clean(&mut error.text, 1024);
        let help = "[kafka] takes librdkafka's properties, some of which differ from the Java client's";
        self.explain(&match &error.kind {
            ErrorKind::Property(name) => Problem::new(&["kafka"], name, error.text, help),
            _ => Problem::new(&[], "kafka", error.text, help),
        })
    }

    /// Turns a problem into an error that points at the line, if the setting is in the file.
    pub fn explain(&self, problem: &Problem) -> ConfigError {
        let path = problem.path.join(".");
        let is_within = |(overridden, _): &&(String, String)| format!("{path}.").starts_with(&format!("{overridden}."));
        if let Some((_, origin)) = self.overrides.iter().find(is_within) {
            return ConfigError::plain(&format!("{origin}: {}", problem.message), &problem.help);
        }
        let message = format!("{path}: {}", problem.message);
        match &self.source {
            Some(source) => match locate(&source.text, &problem.path) {
                Some(span) => source.error(span, &message, Some(&problem.help)),
                None => ConfigError::plain(&format!("{}: {message}", source.name), &problem.help),
            },
            None => ConfigError::plain(&message, &problem.help),
        }
    }
}

fn read_text(path: &Path) -> io::Result<String> {
    let mut text = String::new();
    File::open(path)?.take(FILE_BYTES_MAX + 1).read_to_string(&mut text)?;
    if text.len() as u64 > FILE_BYTES_MAX {
        return Err(io::Error::other("it is larger than 1 MiB"));
    }
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Where the value at `path` is written, or else the nearest table that would hold it.
fn locate(text: &str, path: &[String]) -> Option<Range<usize>> {
    let root = DeValue::Table(DeTable::parse(text).ok()?.into_inner());
    let (mut value, mut span) = (&root, None);
    for key in path {
        let by_index = || value.get(key.parse::<usize>().ok()?);
        // The name of a Kafka property may be written as dotted keys.
        let by_parts = || {
            let mut parts = key.split('.');
            let first = value.get(parts.next()?)?;
            parts.try_fold(first, |table, part| table.get_ref().get(part))
        };
        let Some(found) = value.get(key.as_str()).or_else(by_index).or_else(by_parts) else { break };
        (value, span) = (found.get_ref(), Some(found.span()));
    }
    span
}
