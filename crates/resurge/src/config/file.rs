//! A TOML file that someone has written, with errors that point at its lines.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;

use resurge_core::settings::Problem;
use serde::de::DeserializeOwned;
use toml::de::{DeTable, DeValue};

use super::ConfigError;
use super::report::Source;

/// The most bytes in a configuration file, or in a file that it reads with `${file:PATH}`.
const FILE_BYTES_MAX: u64 = 1 << 20;

/// The text of a configuration or a scenario.
#[derive(Clone)]
pub struct TomlFile(pub(super) Source);

impl TomlFile {
    /// Reads a file of at most 1 MiB. `missing` is the advice if there is none.
    pub fn open(path: &Path, missing: &str) -> Result<Self, ConfigError> {
        let text = read_text(path).map_err(|error| {
            let help = if error.kind() == io::ErrorKind::NotFound {
                missing
            } else {
                "it must be a readable UTF-8 text file of at most 1 MiB"
            };
            ConfigError::plain(&format!("can't read {}: {error}", path.display()), help)
        })?;
        Ok(Self::new(path.display().to_string(), text))
    }

    /// This text, which errors call `name`.
    pub fn new(name: impl Into<String>, text: impl Into<String>) -> Self {
        Self(Source { name: name.into(), text: text.into(), fillings: Vec::new() })
    }

    /// What it says.
    pub fn read<T: DeserializeOwned>(&self) -> Result<T, ConfigError> {
        toml::from_str(&self.0.text).map_err(|error| self.0.toml_error(&error))
    }

    /// Turns a problem into an error that points at its line.
    pub fn explain(&self, problem: &Problem) -> ConfigError {
        self.0.explain(problem)
    }
}

impl Source {
    pub fn explain(&self, problem: &Problem) -> ConfigError {
        let message = format!("{}: {}", problem.path.join("."), problem.message);
        match locate(&self.text, &problem.path) {
            Some(span) => self.error(span, &message, Some(&problem.help)),
            None => ConfigError::plain(&format!("{}: {message}", self.name), &problem.help),
        }
    }
}

pub(super) fn read_text(path: &Path) -> io::Result<String> {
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
