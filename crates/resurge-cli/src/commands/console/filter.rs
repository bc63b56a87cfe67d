//! Which dead letters a request is about, in the words of the `dlt` commands' options.

use std::fmt::Display;

use resurge::operate::Selection;
use serde::Deserialize;

use crate::options;

/// A misspelt condition would widen a redrive, so unknown ones are refused.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Filter {
    position: Option<String>,
    cause: Option<String>,
    state: Option<String>,
    key: Option<String>,
    header: Option<String>,
    grep: Option<String>,
    since: Option<String>,
    until: Option<String>,
}

/// Reads a field if it is there, and names it in the error.
pub fn field<T, E: Display>(
    name: &str,
    text: Option<&str>,
    parse: impl Fn(&str) -> Result<T, E>,
) -> anyhow::Result<Option<T>> {
    text.map(parse).transpose().map_err(|error| anyhow::anyhow!("{name}: {error}"))
}

fn list<T: std::str::FromStr<Err: Display>>(name: &str, text: Option<&str>) -> anyhow::Result<Vec<T>> {
    Ok(field(name, text, |text| text.split(',').map(str::parse).collect())?.unwrap_or_default())
}

impl Filter {
    pub fn selection(self) -> anyhow::Result<Selection> {
        let mut selection = Selection::default();
        selection.positions = list("position", self.position.as_deref())?;
        selection.causes = list("cause", self.cause.as_deref())?;
        selection.states = list("state", self.state.as_deref())?;
        selection.headers = Vec::from_iter(field("header", self.header.as_deref(), options::header)?);
        selection.since = field("since", self.since.as_deref(), options::time)?;
        selection.until = field("until", self.until.as_deref(), options::time)?;
        (selection.key, selection.grep) = (self.key.map(String::into_bytes), self.grep);
        Ok(selection)
    }
}
