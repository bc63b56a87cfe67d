//! Fills `${NAME}` and `${file:PATH}` into every string. `$${` stands for a plain `${`.

use std::ops::Range;
use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

/// Where it went wrong, how, and what to do.
type Failed = (Range<usize>, String, &'static str);

pub(super) fn table(table: &mut DeTable<'_>) -> Result<(), Failed> {
    table.iter_mut().try_for_each(|(_, inner)| value(inner))
}

fn value(spanned: &mut Spanned<DeValue<'_>>) -> Result<(), Failed> {
    let span = spanned.span();
    match spanned.get_mut() {
        DeValue::String(text) => *text = fill(text).map_err(|(message, help)| (span, message, help))?.into(),
        DeValue::Array(values) => values.iter_mut().try_for_each(value)?,
        DeValue::Table(inner) => table(inner)?,
        _ => {}
    }
    Ok(())
}

fn fill(mut text: &str) -> Result<String, (String, &'static str)> {
    let mut filled = String::new();
    while let Some((before, rest)) = text.split_once("${") {
        filled += before;
        if before.ends_with('$') {
            filled.push('{');
            text = rest;
            continue;
        }
        let unclosed =
            || ("`${` has no closing `}`".to_owned(), "write ${NAME} or ${file:PATH}, or $${ for a plain ${");
        let (name, after) = rest.split_once('}').ok_or_else(unclosed)?;
        filled += &match name.strip_prefix("file:") {
            Some(path) => super::read_text(Path::new(path))
                .map(|content| content.trim_end_matches(['\r', '\n']).to_owned())
                .map_err(|error| {
                    (format!("can't read {path}: {error}"), "a relative path starts at the working directory")
                })?,
            None => std::env::var(name).map_err(|_| {
                // Spring's `${NAME:default}` may have a secret for its default.
                let name = name.split(':').next().unwrap_or(name);
                (
                    format!("the environment has no variable {name}"),
                    "set it; the form is ${NAME}, which takes no default",
                )
            })?,
        };
        text = after;
    }
    Ok(filled + text)
}
