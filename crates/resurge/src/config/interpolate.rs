//! Fills `${NAME}` and `${file:PATH}` into every string. `$${` stands for a plain `${`.

use std::ops::Range;
use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

/// Where it went wrong, how, and what to do.
type Failed = (Range<usize>, String, &'static str);

/// Each value that was filled in, and what was written for it.
pub(super) type Fillings = Vec<(String, String)>;

pub(super) fn table(table: &mut DeTable<'_>, fillings: &mut Fillings) -> Result<(), Failed> {
    table.iter_mut().try_for_each(|(_, inner)| value(inner, fillings))
}

fn value(spanned: &mut Spanned<DeValue<'_>>, fillings: &mut Fillings) -> Result<(), Failed> {
    let span = spanned.span();
    match spanned.get_mut() {
        DeValue::String(text) => *text = fill(text, fillings).map_err(|(message, help)| (span, message, help))?.into(),
        DeValue::Array(values) => values.iter_mut().try_for_each(|inner| value(inner, fillings))?,
        DeValue::Table(inner) => table(inner, fillings)?,
        _ => {}
    }
    Ok(())
}

fn fill(mut text: &str, fillings: &mut Fillings) -> Result<String, (String, &'static str)> {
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
        let filling = match name.strip_prefix("file:") {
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
        filled += &filling;
        fillings.push((filling, format!("${{{name}}}")));
        text = after;
    }
    Ok(filled + text)
}
