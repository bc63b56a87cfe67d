//! Reading `resurge.toml`, and saying where in it a setting is wrong.

mod file;
mod interpolate;
mod policy_text;
mod report;

use std::path::Path;

use resurge_core::plan::Plan;
use resurge_core::secrets::Secrets;
use resurge_core::settings::{Problem, Settings};
use resurge_core::topics::TopicFacts;
use resurge_kafka::ErrorKind;
use serde::Deserialize;
use toml::de::{DeTable, Deserializer};

pub use file::TomlFile;
use file::read_text;
pub use report::ConfigError;
use report::Source;

const MISSING: &str = "check the path, or write a starter file with `resurge init`";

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
        Self::read(TomlFile::open(path.as_ref(), MISSING)?.0, |_, _| {})
    }

    /// Reads a file for its [policy](Self::policy_toml), so it needs none of the variables and files that the rest names.
    pub fn from_file_for_policy(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let source = TomlFile::open(path.as_ref(), MISSING)?.0;
        Self::read(source, |table, text| policy_text::sift(table, text, &[], |written| !written.contains("${")))
    }

    /// Reads a file as it is written, with no `${NAME}` or `${file:PATH}` filled in. That suits text from others.
    pub fn from_toml(file: TomlFile) -> Result<Self, ConfigError> {
        Ok(Self { settings: file.read()?, source: Some(file.0), overrides: Vec::new() })
    }

    /// The part of its file that decides what becomes of its first topic's failures. It holds no address or secret.
    pub fn policy_toml(&self) -> String {
        let (text, overridden) = (self.source.as_ref().map_or("", |it| &it.text), self.overrides.iter());
        policy_text::of(text, &self.settings, overridden.map(|(path, _)| path.as_str())).unwrap_or_default()
    }

    /// Reads TOML text, filling in `${NAME}` and `${file:PATH}`. Errors call it `name`.
    pub fn parse(name: &str, text: &str) -> Result<Self, ConfigError> {
        Self::read(TomlFile::new(name, text).0, |_, _| {})
    }

    fn read(mut source: Source, sift: fn(&mut DeTable<'_>, &str)) -> Result<Self, ConfigError> {
        let text = source.text.clone();
        let mut table = DeTable::parse(&text).map_err(|error| source.toml_error(&error))?;
        sift(table.get_mut(), &text);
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
        match &self.source {
            Some(source) => source.explain(problem),
            None => ConfigError::plain(&format!("{path}: {}", problem.message), &problem.help),
        }
    }
}
