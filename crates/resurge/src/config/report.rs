//! Configuration errors in compiler style, with secrets masked in the line that they show.

use std::fmt;
use std::ops::Range;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use resurge_core::secrets::is_secret_name;

/// A setting that can't be used: what is wrong, where, and what to write.
#[derive(Clone)]
pub struct ConfigError(String);

impl ConfigError {
    /// An error that no line of a file is to blame for.
    pub fn plain(message: &str, help: &str) -> Self {
        Self(format!("{}\n  = help: {help}", message.replace(char::is_control, " ")))
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The same as `Display`, since this is what an error returned from `main` shows.
impl fmt::Debug for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for ConfigError {}

#[derive(Clone)]
pub(super) struct Source {
    pub name: String,
    pub text: String,
    pub fillings: super::interpolate::Fillings,
}

const TOP_LEVEL_KEYS: [&str; 13] = [
    "brokers",
    "group",
    "topics",
    "group_type",
    "guarantee",
    "transactional_id",
    "commit_interval",
    "ordering",
    "start",
    "concurrency",
    "memory",
    "shutdown_timeout",
    "create_topics",
];

impl Source {
    pub fn toml_error(&self, error: &toml::de::Error) -> ConfigError {
        let span = error.span().unwrap_or(0..0);
        let mut message =
            error.message().replace("unknown field", "unknown key").replace("unknown variant", "unknown value");
        let (line, shown) = self.line_at(span.start);
        if shown != self.text[line] && message.starts_with("invalid") {
            // The part before this quotes the value.
            message = message.rfind("expected").map_or("invalid value", |start| &message[start..]).to_owned();
        }
        let is_misplaced = TOP_LEVEL_KEYS.iter().any(|key| message.starts_with(&format!("unknown key `{key}`")));
        let is_pasted =
            self.text.get(span.start..).is_some_and(|rest| rest.starts_with(['\u{a0}', '“', '”', '‘', '’']));
        let help = if is_pasted {
            Some("this is a no-break space or a curly quote, as in pasted text; type a plain one")
        } else if is_misplaced {
            Some("this key belongs above the first [table]")
        } else if message.ends_with("expected a sequence") {
            Some(r#"write a list in brackets, such as ["orders"] or [409]; a list of tables is headed like [[rule]]"#)
        } else if message.ends_with("invalid type: map, expected a string") {
            Some(r#"write it as key = "text", with three quotes for several lines, and not as a [table]"#)
        } else {
            None
        };
        self.error(span, &message, help)
    }

    pub fn error(&self, span: Range<usize>, message: &str, help: Option<&str>) -> ConfigError {
        let (line, shown) = self.line_at(span.start);
        // What comes from the environment or a file is often a secret, so a message shows it as it was written.
        let on_line = self
            .fillings
            .iter()
            .filter(|(filling, written)| filling.len() >= 4 && self.text[line.clone()].contains(written));
        let message = &on_line.fold(message.to_owned(), |message, (filling, written)| {
            let quoted = format!("{filling:?}");
            message.replace(&quoted[1..quoted.len() - 1], filling).replace(filling, written)
        });
        let within = |position: usize| position.clamp(line.start, line.end) - line.start;
        let snippet = Snippet::source(&shown)
            .path(&self.name)
            .line_start(self.text[..line.start].lines().count() + 1)
            .annotation(AnnotationKind::Primary.span(within(span.start)..within(span.end)));
        let report = Level::ERROR.no_name().primary_title(message).element(snippet);
        ConfigError(Renderer::plain().render(&[report.elements(help.map(|help| Level::HELP.message(help)))]))
    }

    /// The line around `position`, and its text with whatever may be a secret masked byte for byte.
    ///
    /// It goes by the look of the line, since the file may not parse.
    fn line_at(&self, position: usize) -> (Range<usize>, String) {
        let position = self.text.floor_char_boundary(position);
        let start = self.text[..position].rfind('\n').map_or(0, |newline| newline + 1);
        let line = self.text[start..].lines().next().unwrap_or_default();
        let table =
            self.text[..start].lines().rev().find(|line| line.trim_start().starts_with('[')).unwrap_or_default();
        let value_start = line.find('=').filter(|&equals| equals < 48).map(|equals| equals + 1);

        let lower = line.to_ascii_lowercase();
        let is_sensitive =
            |text: &str| ["headers", "authorization", "webhook", "sasl"].iter().any(|word| text.contains(word));
        let is_table = line.trim_start().starts_with('[');
        let mut masked = Vec::new();
        if value_start.is_some_and(|start| lower[..start].contains("url")) && !is_sensitive(&lower) {
            masked.extend(line.rfind('@').map(|at| line.find("://").map_or(0, |scheme_end| scheme_end + 3)..at));
            masked.extend(line.find('?').map(|query| query + 1..line.len()));
        } else if !is_table && (is_sensitive(&lower) || is_sensitive(table) || is_secret_name(line)) {
            masked.push(value_start.unwrap_or(0)..line.len());
        } else if !is_table && value_start.is_none() && table.contains("kafka") {
            // Perhaps a line of a PEM key.
            masked.push(0..line.len());
        }
        let show = |(index, character): (usize, char)| match masked.iter().any(|range| range.contains(&index)) {
            true if !matches!(character, ' ' | '"') => "*".repeat(character.len_utf8()),
            _ => character.to_string(),
        };
        (start..start + line.len(), line.char_indices().map(show).collect())
    }
}
