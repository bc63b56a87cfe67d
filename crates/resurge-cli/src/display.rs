//! What operators' commands print. No control character of a record, an error or an order reaches the terminal.

use std::io::{self, IsTerminal, Write};
use std::sync::{LazyLock, OnceLock};
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressStyle};
use resurge::Header;
use resurge::operate::{Outcomes, Payload, Progress, Receipt, Redriven};
use resurge::time::{Human, Time};
use resurge::wire::json::{escape_controls, is_unprintable};
use serde::Serialize;

/// Quick work gets no progress bar.
const PATIENCE: Duration = Duration::from_millis(300);

static BAR: OnceLock<ProgressBar> = OnceLock::new();

pub fn show_progress(Progress { doing, done, total, .. }: Progress<'_>) {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    if START.elapsed() < PATIENCE || !io::stderr().is_terminal() {
        return;
    }
    let style =
        || ProgressStyle::with_template("{msg} {wide_bar} {human_pos}/{human_len} {eta}").expect("it is well-formed");
    let bar = BAR.get_or_init(|| ProgressBar::new(total).with_style(style()));
    if bar.is_finished() || bar.length() != Some(total) {
        bar.reset();
        bar.set_length(total);
    }
    bar.set_message(doing.to_owned());
    bar.set_position(done);
}

pub fn end_progress() {
    BAR.get().into_iter().for_each(ProgressBar::finish_and_clear);
}

/// Where results go, with no progress bar in their way.
pub fn stdout() -> io::BufWriter<io::Stdout> {
    end_progress();
    io::BufWriter::with_capacity(1 << 16, io::stdout())
}

/// Text on one line.
pub fn text(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    text.chars().for_each(|letter| {
        if is_unprintable(letter) { safe.extend(letter.escape_default()) } else { safe.push(letter) }
    });
    safe
}

/// Text that keeps its lines.
pub fn lines(all: &str) -> String {
    Vec::from_iter(all.lines().map(text)).join("\n")
}

/// Bytes on one line.
pub fn bytes(bytes: Option<&[u8]>) -> String {
    let chunk = |chunk: std::str::Utf8Chunk<'_>| text(chunk.valid()) + &chunk.invalid().escape_ascii().to_string();
    bytes.map_or("(null)".to_owned(), |bytes| bytes.utf8_chunks().map(chunk).collect())
}

/// The start of some bytes, in at most `width` characters.
pub fn start_of(all: Option<&[u8]>, width: usize) -> String {
    let shown = bytes(all.map(|all| &all[..all.len().min(4 * width + 4)]));
    if shown.chars().count() <= width { shown } else { shown.chars().take(width - 1).chain(['…']).collect() }
}

/// So many of a thing.
pub fn count(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// What has become of an order.
pub fn receipt(Receipt { confirmed, .. }: &Receipt) -> String {
    match confirmed.is_empty() {
        true => "The order is stored.".to_owned(),
        false => format!("Done. It is confirmed by {}.", text(&confirmed.join(", "))),
    }
}

/// What has become of a redrive's records.
pub fn redriven(Redriven { sent, outcomes, .. }: Redriven) -> String {
    let Some(Outcomes { succeeded, failed_again, held, saved, pending, .. }) = outcomes else {
        return format!("Sent {sent}.");
    };
    let rest = [(held, "held"), (saved, "saved and skipped"), (pending, "yet to end")];
    let rest = String::from_iter(rest.iter().filter(|it| it.0 > 0).map(|(count, words)| format!(", {count} {words}")));
    format!("Sent {sent}: {succeeded} succeeded, {failed_again} failed again{rest}.")
}

/// A time in epoch milliseconds, as so long before now.
pub fn ago(millis: i64) -> String {
    let elapsed = resurge::operate::now().since(Time::from_millis(millis.max(0) as u64));
    format!("{} ago", Human(Duration::from_secs(elapsed.as_secs().max(1))))
}

pub fn table<const N: usize>(
    out: &mut impl Write,
    titles: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(titles)
        .add_rows(rows.into_iter().map(|row| row.map(|cell| text(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    writeln!(out, "{}", table.trim_fmt())
}

/// Names and values, one pair a line. Those with no value are left out.
pub fn fields(out: &mut impl Write, fields: &[(&str, Option<String>)]) -> io::Result<()> {
    fields
        .iter()
        .try_for_each(|(name, value)| value.iter().try_for_each(|value| writeln!(out, "{name:<16} {}", text(value))))
}

/// A record's key, headers and value.
pub fn record<'a>(
    out: &mut impl Write,
    payload: &Payload,
    headers: impl Iterator<Item = Header<'a>>,
    decoded: Option<&str>,
) -> io::Result<()> {
    fields(out, &[("key", Some(bytes(payload.key())))])?;
    for Header { name, value } in headers {
        fields(out, &[("header", Some(format!("{}={}", bytes(Some(name)), bytes(value))))])?;
    }
    match (decoded.map(Ok).or(payload.value().map(str::from_utf8)), payload.value()) {
        (Some(Ok(value)), _) => fields(
            out,
            &Vec::from_iter(
                (0..)
                    .zip(value.split('\n'))
                    .map(|(number, line)| (if number == 0 { "value" } else { "" }, Some(line.to_owned()))),
            ),
        ),
        (_, Some(binary)) => fields(out, &[("value, base64", Some(STANDARD.encode(binary)))]),
        _ => fields(out, &[("value", Some("(null, a tombstone)".to_owned()))]),
    }
}

/// Prints one JSON value, and flushes it.
pub fn json(value: &impl Serialize) -> anyhow::Result<()> {
    write_json(serde_json::to_vec_pretty(value)?)
}

/// The same on one line.
pub fn json_line(value: &impl Serialize) -> anyhow::Result<()> {
    write_json(serde_json::to_vec(value)?)
}

fn write_json(mut json: Vec<u8>) -> anyhow::Result<()> {
    escape_controls(&mut json);
    let mut out = stdout();
    Ok(out.write_all(&json).and_then(|()| writeln!(out)).and_then(|()| out.flush())?)
}
