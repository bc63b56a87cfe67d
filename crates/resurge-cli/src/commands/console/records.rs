//! Dead letters and pending records, with their bytes as text.

use std::fmt::Write;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use resurge::operate::{Cursor, Fate, Format, Letter, Payload, Position, Selection, Shown};
use resurge::{Delivery, Error, Header};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Console;
use super::filter::Filter;
use crate::display::{bytes, start_of};

const PAGE_LETTERS: usize = 50;

/// A page shows this much of a text, or of a binary value. `dlt export` has the rest.
const TEXT_BYTES_MAX: usize = 256 << 10;
const BINARY_BYTES_MAX: usize = 16 << 10;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Paging {
    #[serde(default)]
    filter: Filter,
    before: Option<Cursor>,
    limit: Option<usize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct At {
    position: String,
}

impl At {
    fn position(&self) -> anyhow::Result<Position> {
        self.position.parse().map_err(|error: String| anyhow!(error))
    }
}

pub fn page(console: &Arc<Console>, Paging { filter, before, limit }: Paging) -> anyhow::Result<Value> {
    let (catalog, mut rows) = (&console.watch.catalog, Vec::new());
    let len = limit.unwrap_or(PAGE_LETTERS).clamp(1, PAGE_LETTERS);
    let page = catalog.page(&filter.selection()?, before, len, |letter @ Letter { account, payload, .. }| {
        let decoded = catalog.letters().decode(payload.value())?;
        rows.push(json!({
            "position": letter.place.to_string(),
            "time": letter.time,
            "state": letter.state,
            "error": start_of(Some(account.error.as_bytes()), 200),
            "message": start_of(Some(account.message.as_bytes()), 200),
            "key": start_of(payload.key(), 80),
            "value": start_of(decoded.as_ref().map(String::as_bytes).or(payload.value()), 200),
        }));
        Ok(())
    })?;
    let mut page = json!(page);
    page["rows"] = rows.into();
    Ok(page)
}

pub fn letter(console: &Arc<Console>, at: At) -> anyhow::Result<Value> {
    let (letters, mut selection, mut shown) = (console.watch.catalog.letters().reopen()?, Selection::default(), None);
    (selection.positions, selection.limit) = (vec![at.position()?], Some(1));
    letters.each(&selection, |letter @ Letter { place, account, payload, .. }| {
        let history =
            letters.history(place)?.into_iter().map(|(state, audit)| json!({ "state": state, "audit": audit }));
        // Another tool's headers hold more than the fields here, such as a stack trace.
        let added = letter.added_headers().filter(|_| letter.format != Format::Resurge);
        shown = Some(json!({
            "position": place.to_string(),
            "time": letter.time,
            "format": letter.format,
            "state": letter.state,
            "source": letter.source().map(|source| source.to_string()),
            "timestamp": account.timestamp,
            "group": account.group,
            "reason": account.reason,
            "attempts": account.attempts,
            "redrives": account.redrives,
            "cause": letter.cause().id,
            "error": account.error,
            "message": cut(&account.message),
            "first_error": account.first_error,
            "first_failure": account.first_failure,
            "history": Vec::from_iter(history),
            "content": content(payload, letter.own_headers().chain(added), letters.decode(payload.value())?),
        }));
        Ok::<_, Error>(())
    })?;
    shown.with_context(|| format!("there is no dead letter at {}; the list has their positions", at.position))
}

pub fn pending(console: &Arc<Console>, at: At) -> anyhow::Result<Value> {
    let Shown { delivery, fate, reason, failure, .. } = console.source.group()?.show(&at.position()?)?;
    let Delivery { source, record, attempt, .. } = &delivery;
    let decoded = console.source.decoding.apply(record.payload.value())?;
    let is_known = matches!(fate, Fate::Pending | Fate::Parked);
    Ok(json!({
        "position": delivery.to_string(),
        "timestamp": record.timestamp,
        "state": fate,
        "reason": reason,
        "attempts": is_known.then(|| attempt.saturating_sub(1)),
        "redrives": is_known.then(|| source.redrives()),
        "error": failure.as_ref().map(|it| &it.error),
        "message": failure.as_ref().map(|it| &it.message),
        "content": content(&record.payload, record.payload.headers(), decoded),
    }))
}

fn cut(text: &str) -> &str {
    &text[..text.floor_char_boundary(TEXT_BYTES_MAX)]
}

/// Text keeps its lines, and other bytes are escaped.
fn text(raw: &[u8]) -> String {
    str::from_utf8(raw).map_or_else(|_| start_of(Some(raw), BINARY_BYTES_MAX), |text| cut(text).to_owned())
}

fn content<'a>(payload: &Payload, headers: impl Iterator<Item = Header<'a>>, decoded: Option<String>) -> Value {
    let value = payload.value().map(|value| {
        let (form, shown, is_cut) = match (&decoded, str::from_utf8(value)) {
            (Some(decoded), _) => ("decoded", cut(decoded).to_owned(), decoded.len() > TEXT_BYTES_MAX),
            (None, Ok(text)) => ("text", cut(text).to_owned(), text.len() > TEXT_BYTES_MAX),
            (None, Err(_)) => ("binary", dump(value), value.len() > BINARY_BYTES_MAX),
        };
        json!({ "form": form, "text": shown, "bytes": value.len(), "is_cut": is_cut })
    });
    json!({
        "key": payload.key().map(text),
        "headers": Vec::from_iter(headers.map(|Header { name, value }| (bytes(Some(name)), value.map(text)))),
        "value": value,
    })
}

/// As `hexdump -C` has it.
fn dump(value: &[u8]) -> String {
    let mut lines = String::new();
    for (number, row) in value.chunks(16).take(BINARY_BYTES_MAX / 16).enumerate() {
        let digits = Vec::from_iter(row.iter().map(|byte| format!("{byte:02x}"))).join(" ");
        let letters = String::from_iter(row.iter().map(|&it| if (32..127).contains(&it) { it as char } else { '.' }));
        writeln!(lines, "{:04x}  {digits:<47}  {letters}", 16 * number).expect("memory takes any text");
    }
    lines
}
