//! What transactions have committed of each record, and the promise of exactly once.

use std::collections::{BTreeMap, BTreeSet};

use resurge_core::time::Time;

use super::Breach;
use super::facts::{Facts, covers};
use super::promises::{Checked, require};
use crate::history::{Ending, Event, Position};

#[derive(Default)]
pub(super) struct Publications {
    /// Each record's outputs by their index, or `None` for its dead letter.
    published: BTreeMap<Position, BTreeSet<Option<usize>>>,
    /// Those of the transaction that is being told.
    latest: BTreeSet<Position>,
    /// The records that have neither had anything published, nor ended with nothing to publish.
    owed: BTreeSet<Position>,
    /// How many outputs each record's calls give.
    outputs: BTreeMap<Position, usize>,
    /// By lane, the offset whose output came last.
    last_output: BTreeMap<usize, i64>,
}

impl Publications {
    /// `lane` is that of the event's record.
    pub fn apply(&mut self, event: &Event, lane: Option<usize>) {
        match *event {
            Event::Produced(position, _) | Event::Redriven(position, _) => _ = self.owed.insert(position),
            Event::CallEnded(_, position, Ending::Handled(0)) | Event::Skipped(position, _) => {
                _ = self.owed.remove(&position)
            }
            Event::CallEnded(_, position, Ending::Handled(outputs)) => _ = self.outputs.insert(position, outputs),
            Event::Published(position, output) => {
                self.published.entry(position).or_default().insert(output);
                self.latest.insert(position);
                self.owed.remove(&position);
                self.last_output.extend(lane.filter(|_| output.is_some()).map(|lane| (lane, position.offset)));
            }
            Event::Transacted => self.latest.clear(),
            _ => {}
        }
    }
}

/// Whether no owner will call it again.
fn is_final(facts: &Facts<'_>, position @ Position { partition, offset }: Position) -> bool {
    let partition = &facts.partitions[&partition];
    let waits = partition.journal.parked.contains_key(&offset) || facts.records[&position].hops > 0;
    partition.commit.as_ref().is_some_and(|map| covers(map, offset)) && !waits
}

/// A record's outputs or its dead letter are published once, whole, in key order, and with the commit that ends it.
pub(super) fn exactly_once(facts: &Facts<'_>, _: Time, event: Option<&Event>) -> Checked {
    let Some(Publications { published, latest, owed, outputs, last_output }) = &facts.publications else {
        return Ok(());
    };
    let owed = || owed.iter().copied().filter(|position| !facts.records[position].is_void);
    let require_whole = |position: &Position| {
        let is_whole = published[position].contains(&None) || Some(&published[position].len()) == outputs.get(position);
        require!(is_whole, *position, "has only some of its outputs published");
        Ok(())
    };
    match event {
        Some(&Event::Published(position, output)) => {
            require!(
                output.is_none() || output < outputs.get(&position).copied(),
                position,
                "has an output that no success gave"
            );
            if let Some(earlier) = published.get(&position) {
                let is_another = output.is_some() && !earlier.contains(&output) && !earlier.contains(&None);
                require!(is_another && latest.contains(&position), position, "is published twice");
            }
            let last =
                facts.records[&position].lane.and_then(|(lane, _)| last_output.get(&lane)).filter(|_| output.is_some());
            require!(last <= Some(&position.offset), position, "has its output published after a later one of its key");
        }
        Some(Event::Transacted) => {
            for position in latest {
                require_whole(position)?;
                require!(is_final(facts, *position), *position, "is published, and a new owner would call it again");
            }
            let lost = owed().find(|&position| is_final(facts, position));
            require!(lost.is_none(), lost, "is committed without its outputs or its dead letter");
        }
        None => {
            published.keys().try_for_each(require_whole)?;
            require!(owed().next().is_none(), owed().next(), "has neither its outputs nor its dead letter published");
        }
        _ => {}
    }
    Ok(())
}
