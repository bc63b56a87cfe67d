//! A film as text: each consumer's timeline with the narration in it, and each record's fate.

use std::io::{self, Write};

use resurge_sim::scenario::{Fate, Film, FilmRecord, Run, Snapshot, Standing};

use crate::display::{self, count, lines, text};

fn seconds(millis: u64) -> String {
    format!("{}.{:03}s", millis / 1000, millis % 1000)
}

fn position(record: &FilmRecord) -> String {
    format!("{}@{}", record.partition, record.offset)
}

fn standing(Standing { state, deliveries, .. }: &Standing) -> String {
    if *deliveries > 0 { format!("{state}, count {deliveries}") } else { state.to_string() }
}

fn snapshot(film: &Film, Snapshot { counts, records }: &Snapshot) -> String {
    let each = film
        .records
        .iter()
        .zip(records)
        .filter_map(|(record, it)| Some(format!("{} {}", position(record), standing(it.as_ref()?))));
    match counts.values().sum::<usize>() {
        0 => "idle".to_owned(),
        produced if produced <= records.len() => Vec::from_iter(each).join("; "),
        _ => Vec::from_iter(counts.iter().map(|(state, count)| format!("{count} {state}"))).join(", "),
    }
}

pub fn film(out: &mut impl Write, film: &Film) -> io::Result<()> {
    writeln!(out, "{}\n{}", text(&film.title), lines(&film.summary))?;
    for (index, run) in film.runs.iter().enumerate() {
        let kind = if run.model.is_some() { "a model of an unprotected consumer" } else { "the resurge engine" };
        writeln!(out, "\n== {} ({kind})", text(&run.title))?;
        run.config.lines().filter(|line| !line.is_empty()).try_for_each(|line| writeln!(out, "   {}", text(line)))?;
        writeln!(out)?;
        timeline(out, film, index)?;
        writeln!(out)?;
        fates(out, film, run)?;
    }
    Some(&film.takeaway).filter(|it| !it.is_empty()).map_or(Ok(()), |it| writeln!(out, "\nTakeaway: {}", lines(it)))
}

fn timeline(out: &mut impl Write, film: &Film, run: usize) -> io::Result<()> {
    let mut events = film.runs[run].events.iter().filter(|event| !event.text.is_empty()).peekable();
    for (number, step) in (1..).zip(film.steps.iter().map(Some).chain([None])) {
        while let Some(event) = events.next_if(|event| step.is_none_or(|step| event.at_ms <= step.at_ms)) {
            writeln!(out, "{:>10}  {}", seconds(event.at_ms), text(&event.text))?;
        }
        let Some(step) = step else { break };
        writeln!(out, "{:>10}  > step {number}, {}: {}", seconds(step.at_ms), text(&step.title), text(&step.text))?;
        writeln!(out, "{:>10}  > {}", "", snapshot(film, &step.runs[run]))?;
    }
    Ok(())
}

fn fates(out: &mut impl Write, film: &Film, run: &Run) -> io::Result<()> {
    let rows = film.records.iter().zip(&run.fates).map(|(record, fate @ Fate { calls, outputs, ended_ms, .. })| {
        let remarks = [
            fate.is_out_of_order.then(|| "out of order".to_owned()),
            (*outputs > 0).then(|| count((*outputs).into(), "output")),
        ];
        let (ended, remarks) =
            (ended_ms.map_or("-".to_owned(), seconds), Vec::from_iter(remarks.into_iter().flatten()).join(", "));
        [position(record), record.key.clone(), standing(&fate.standing), calls.to_string(), ended, remarks]
    });
    display::table(out, ["RECORD", "KEY", "FATE", "CALLS", "ENDED", ""], rows)
}
