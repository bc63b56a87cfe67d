//! One function for each promise.

use std::time::Duration;

use resurge_core::engine::PartitionId;
use resurge_core::journal::Entry;
use resurge_core::plan::Plan;
use resurge_core::progress::Standing;
use resurge_core::settings::GiveUp;
use resurge_core::share::ShareFacts;
use resurge_core::time::{Human, Time};
use resurge_core::verdict::{Reason, Verdict};

use super::Breach;
use super::facts::{Facts, Guard, covers, failure_in};
use crate::history::{Ending, Event, Named, Position};

/// Status lists a call or a write after a second, so after this long something must be listed.
const QUIET: Duration = Duration::from_millis(1500);

/// What the docs allow a stop beyond `shutdown_timeout`.
const STOP_GRACE: Duration = Duration::from_secs(2);

/// Times are cut to microseconds on their way.
const ROUNDING: Duration = Duration::from_micros(2);

pub(super) type Checked = Result<(), Breach>;

macro_rules! require {
    ($holds:expr, $position:expr, $($detail:tt)*) => {
        if !$holds {
            return Err(Breach($position.into(), format!($($detail)*)));
        }
    };
}
pub(super) use require;

/// The call that `event` starts, if an owner starts it.
fn owners_call(facts: &Facts<'_>, event: Option<&Event>) -> Option<(Position, u32)> {
    match event? {
        Event::CallStarted(member, position, attempt) if !facts.ousted.contains_key(member) => {
            Some((*position, *attempt))
        }
        _ => None,
    }
}

fn unended<'a>(facts: &'a Facts<'_>, partition: PartitionId) -> impl Iterator<Item = Position> + 'a {
    facts
        .partitions
        .get(&partition)
        .into_iter()
        .flat_map(move |it| it.unended.iter().map(move |&offset| Position { partition, offset }))
}

/// A record that hasn't ended is in the journal or is left out of the commit, and nothing is dropped unless a setting says so.
pub(super) fn no_loss(facts: &Facts<'_>, _: Time, event: Option<&Event>) -> Checked {
    match (event, &facts.incoming) {
        (Some(Event::Acknowledged(..) | Event::Committed(..) | Event::Appended(..) | Event::Trimmed(..)), _)
            if let Some(custody) = &facts.custody =>
        {
            let is_owed = |it: &&Position| facts.partitions[&it.partition].unended.contains(&it.offset);
            let lost = custody.endangered.iter().filter(is_owed).find(|&&position| !custody.keeps(position));
            require!(
                lost.is_none(),
                lost.copied(),
                "is acknowledged, and is neither handled, dead-lettered nor in the retry topic"
            );
        }
        (Some(&Event::Archived(position)), _) => {
            require!(facts.is_disturbed(position), position, "is archived unseen, and no fault explains it");
        }
        (Some(Event::Committed(partition, _)), Some(map)) => {
            for position in unended(facts, *partition).take_while(|position| position.offset < map.end) {
                require!(
                    !covers(map, position.offset)
                        || facts.partitions[partition].journal.parked.contains_key(&position.offset)
                        || facts.records[&position].hops > 0,
                    position,
                    "is committed, and is neither handled, dead-lettered nor parked"
                );
            }
            let covered = Vec::from_iter(facts.covered_hops(*partition).map(|(_, position)| position));
            for position in &covered {
                let (record, source) = (&facts.records[position], &facts.partitions[&position.partition]);
                let is_kept = record.hops > covered.iter().filter(|other| *other == position).count()
                    || source.commit.as_ref().is_none_or(|map| !covers(map, position.offset));
                require!(
                    is_kept || record.ended.is_some(),
                    *position,
                    "leaves its last tier, and is neither handled nor dead-lettered"
                );
            }
        }
        (Some(Event::Appended(id, _) | Event::Trimmed(id, _)), _) => {
            for position in facts.change.drops.iter().map(|&offset| Position { partition: *id, offset }) {
                let record = &facts.records[&position];
                // One that was parked may have been deleted from the source since, and is still owed its call.
                let is_owed = record.ended.is_none()
                    && facts.partitions[id].commit.as_ref().is_some_and(|map| covers(map, position.offset));
                require!(!is_owed, position, "leaves the journal, and is neither handled nor dead-lettered");
            }
        }
        (Some(Event::CallStarted(_, position, _) | Event::DeadLettered(position, ..)), _) => {
            require!(facts.records.contains_key(position), *position, "was never produced, or was aborted");
        }
        (Some(Event::Skipped(position, _)), _) => {
            let is_allowed = facts.gives_up_by(*position, GiveUp::Skip) || facts.records[position].is_skipped;
            require!(is_allowed, *position, "is dropped, and no setting says so");
        }
        _ => {}
    }
    Ok(())
}

/// One call per key at a time, after the key's earlier records. A replay leaves no later record out.
pub(super) fn key_order(facts: &Facts<'_>, _: Time, event: Option<&Event>) -> Checked {
    if let (Some(Event::CallStarted(member, position, _)), None) = (event, &facts.custody) {
        require!(
            facts.ousted.get(member) != Some(&true),
            *position,
            "is called by m{member}, which lost it while frozen"
        );
    }
    let sibling = |position: Position, offset| Position { offset, ..position };
    if let Some((position, _)) = owners_call(facts, event)
        && let Some((member, offset)) = facts.records[&position].key.and_then(|lane| facts.lanes[lane].running)
    {
        require!(false, position, "is called while m{member} still runs offset {offset}, of the same key");
    }
    if let Some((position, _)) = owners_call(facts, event)
        && let Some((lane, index)) = facts.records[&position].lane
    {
        let lane = &facts.lanes[lane];
        for earlier in lane.cursor.unwrap_or(0).min(index)..index {
            let (offset, is_passed) = (lane.offsets[earlier], lane.cursor != Some(earlier));
            let record = &facts.records[&sibling(position, offset)];
            require!(
                record.ended.is_some() || record.is_void,
                position,
                "is called before offset {offset}, of the same key, has ended"
            );
            require!(!is_passed || record.is_passable, position, "is called in a replay that left out offset {offset}");
        }
    }
    if event.is_none() {
        for (&position, record) in
            facts.records.iter().filter(|(_, record)| record.ended.is_some() && !record.is_passable)
        {
            let was_left_out = record.lane.is_some_and(|(lane, index)| facts.lanes[lane].cursor < Some(index));
            require!(!was_left_out, position, "was left out of its key's replay");
        }
    }
    Ok(())
}

/// Attempts count on through restarts and rebalances, and stop at the cap.
pub(super) fn bounded_attempts(facts: &Facts<'_>, _: Time, event: Option<&Event>) -> Checked {
    let Some((position, attempt)) = owners_call(facts, event).filter(|_| !facts.is_hastened) else { return Ok(()) };
    let mut ladders = facts.conditions.plan.topics[position.partition.topic].policy.ladders();
    let restarts_add = facts.gives_up_by(position, GiveUp::Stop);
    require!(
        restarts_add || ladders.any(|ladder| attempt <= ladder.attempts),
        position,
        "gets attempt {attempt}, past the cap"
    );

    if let Some(deliveries) = facts.deliveries(position).filter(|_| !facts.is_disturbed(position)) {
        let is_counted = attempt <= deliveries.into() || facts.records[&position].is_recounted || facts.has_probed();
        require!(is_counted, position, "gets attempt {attempt} at delivery {deliveries}");
        return Ok(());
    }
    let committed = failure_in(&facts.partitions[&position.partition].commit, position.offset)
        .map_or(0, |(history, _)| history.attempts);
    let is_open = |(&(_, topic), guard): (&(_, usize), &Guard)| topic == position.partition.topic && guard.is_open;
    let is_recounted = facts.records[&position].is_recounted
        || facts.records[&position].is_doubled
        || facts.guards.iter().any(is_open);
    // A record that the source has deleted comes back from the journal, as that last had it.
    if is_recounted || (facts.records[&position].is_void && facts.is_disturbed(position)) {
        return Ok(());
    }
    let parked = facts.partitions[&position.partition].journal.parked.get(&position.offset).copied().flatten();
    let committed = committed.max(parked.map_or(0, |(history, _)| history.attempts));
    require!(attempt > committed, position, "gets attempt {attempt}, though {committed} are committed as used");
    let Some(call) = facts.records[&position].call.as_ref().filter(|_| !facts.is_disturbed(position)) else {
        return Ok(());
    };
    let mut expected = call.attempt;
    if let Some(Ending::Failed {
        verdict: verdict @ (Verdict::Transient | Verdict::Retry | Verdict::Invalid),
        rule,
        ..
    }) = call.ending
    {
        let is_last = call.attempt >= facts.ladder(position, rule).attempts;
        if is_last && verdict != Verdict::Invalid && attempt == call.attempt && facts.stopping.contains(&call.member) {
            // A member that is stopping gives a last attempt back.
            return Ok(());
        }
        expected += 1;
        // A new owner may call an invalid record whose dead letter isn't confirmed, to learn the error.
        let may_call = !is_last && (verdict != Verdict::Invalid || facts.has_moved_since_call(position));
        require!(may_call || restarts_add, position, "is called again after attempt {} was its last", call.attempt);
    }
    require!(attempt == expected, position, "gets attempt {attempt}, where {expected} is next");
    Ok(())
}

/// No retry runs before the ladder, or the handler, said that it may.
pub(super) fn never_early(facts: &Facts<'_>, now: Time, event: Option<&Event>) -> Checked {
    let Some((position, _)) = owners_call(facts, event).filter(|_| !facts.is_hastened) else { return Ok(()) };
    let (is_disturbed, clocks_differ) = (facts.is_disturbed(position), facts.conditions.clocks_differ);
    let partition = &facts.partitions[&position.partition];
    let inherited = failure_in(&partition.inherited, position.offset);
    let inherited = inherited.or(partition.journal.parked.get(&position.offset).copied().flatten());
    let due = match (&facts.records[&position].call, inherited) {
        // The broker delivers a released record again at once.
        _ if facts.deliveries(position).is_some()
            || facts.records[&position].is_doubled
            || (clocks_differ && !facts.conditions.plan.tiers.is_empty())
            || facts.may_have_restarted(position)
            || (clocks_differ && (is_disturbed || facts.has_moved_since_call(position))) =>
        {
            return Ok(());
        }
        // A refund starts the delays anew, and calls a record that was at its cap at once.
        (Some(call), _) if facts.records[&position].is_recounted => call.ended,
        (Some(call), _) if !is_disturbed => call.due,
        // A map rounds due times up, and a crowded one shares the latest.
        (Some(call), Some((_, Standing::Due(due)))) => call.due.min(due.minus(Duration::from_millis(1))),
        _ => return Ok(()),
    };
    require!(now + ROUNDING >= due, position, "is called {:?} before it is due", due.since(now));
    Ok(())
}

/// Only a record's own failures make it a dead letter, or make it wait.
pub(super) fn no_bystanders(facts: &Facts<'_>, now: Time, event: Option<&Event>) -> Checked {
    match event {
        Some(Event::DeadLettered(position, reason, _) | Event::Skipped(position, reason)) => {
            let record = &facts.records[position];
            let is_deserved = match reason {
                Reason::Invalid => record.was_invalid,
                Reason::Operator => record.is_skipped,
                Reason::Exhausted if let Some(deliveries) = facts.deliveries(*position) => {
                    let Plan { settings, topics, .. } = facts.conditions.plan;
                    let limit = ShareFacts::DEFAULT.with(&settings.share).delivery_limit;
                    let mut ladders = topics[position.partition.topic].policy.ladders();
                    deliveries >= limit || record.was_exhausted || ladders.any(|it| it.attempts <= deliveries.into())
                }
                Reason::Exhausted => record.was_exhausted,
                Reason::Crash => record.deaths >= 2 && facts.last_success >= record.first_death,
                _ => record.first_failure.zip(record.deadline).is_some_and(|(first, deadline)| {
                    now >= first + deadline
                        || (facts.conditions.clocks_differ && facts.has_moved_since_first_failure(*position))
                }),
            };
            require!(is_deserved, *position, "is given up as {reason}, which its own failures don't make it");
        }
        Some(&Event::Guarded(member, topic, true)) if !facts.ousted.contains_key(&member) => {
            let failures = facts.guards.get(&(member, topic)).map_or(0, |guard| guard.failures);
            let is_inherited = facts.records.values().any(|record| record.deaths > 0);
            require!(failures >= 3 || is_inherited, None, "m{member} holds everything up over {failures} failures");
        }
        Some(Event::Observed(_, status, _)) if facts.conditions.plan.rates.is_empty() && facts.custody.is_none() => {
            let has_room = facts.has_room(status);
            for id in
                status.partitions.iter().filter(|it| has_room && it.problem.is_none()).map(|it| facts.partition_of(it))
            {
                let Some(free_at) = facts.partitions.get(&id).and_then(|partition| partition.free_at) else { continue };
                // With little memory records are fetched one by one, and two statuses may both fall between two pauses.
                let intake = facts.partitions[&id].latest_intake.filter(|&(at, _)| at > free_at && at + QUIET > now);
                let is_in_line = |position: &Position| {
                    facts.records[position].call.is_none() && intake.is_some_and(|(_, offset)| offset < position.offset)
                };
                // A retry also waits for its hop to be written, and for its tier's owner.
                let is_here =
                    |it: &Position| facts.conditions.plan.tiers.is_empty() || facts.records[it].first_failure.is_none();
                for position in unended(facts, id).filter(|position| !is_in_line(position) && is_here(position)) {
                    let is_passed_over = runnable_since(facts, position)
                        .is_some_and(|since| since.max(free_at) + QUIET <= now && since <= free_at);
                    require!(!is_passed_over, position, "waits, though its key is free and so is its member");
                }
            }
        }
        _ => {}
    }
    Ok(())
}

/// Since when nothing has stood before a record's first call, or its retry has been overdue.
fn runnable_since(facts: &Facts<'_>, position: Position) -> Option<Time> {
    let record = Some(&facts.records[&position]).filter(|record| !record.is_passable)?;
    if record.key.is_some_and(|lane| facts.lanes[lane].has_redrive) {
        return None;
    }
    if let Some(call) = &record.call {
        let Some(Ending::Failed { rule, .. }) = call.ending else { return None };
        // A crowded progress map may lengthen a wait that moves.
        let is_exact = !facts.is_disturbed(position) && !facts.has_moved_since_call(position);
        return is_exact.then(|| call.ended + facts.ladder(position, rule).max);
    }
    let Some((lane, index @ 1..)) = record.lane else { return Some(record.produced) };
    let earlier = Position { offset: facts.lanes[lane].offsets[index - 1], ..position };
    let is_over = facts.lanes[lane].cursor == Some(index - 1) && !facts.is_disturbed(earlier);
    let earlier = &facts.records[&earlier];
    earlier
        .ended
        .filter(|_| is_over && earlier.call.as_ref().is_some_and(|call| call.has_ended_it))
        .map(|ended| ended.max(record.produced))
}

/// Only a fault costs a member its place, or a record its lock.
pub(super) fn stays_in_the_group(facts: &Facts<'_>, now: Time, event: Option<&Event>) -> Checked {
    if let Some(Event::FellOut(member)) = event {
        require!(
            now <= facts.faulty_until || facts.ousted.contains_key(member),
            None,
            "m{member} fell out, and no fault explains it"
        );
    }
    if let (Some(Event::Lapsed(position)), Some(custody)) = (event, &facts.custody) {
        require!(now <= custody.disturbed_until, *position, "loses its lock, and no fault explains it");
    }
    Ok(())
}

/// Without a fault nothing finished runs again, offsets don't fall, and a stop keeps its deadline.
pub(super) fn clean_hand_over(facts: &Facts<'_>, _: Time, event: Option<&Event>) -> Checked {
    if let Some((position, _)) = owners_call(facts, event) {
        let has_ended = facts.records[&position].call.as_ref().is_some_and(|call| call.has_ended_it);
        // In an outage, records that were released serve as probes.
        let has_ended = has_ended && !(facts.deliveries(position).is_some() && facts.has_probed());
        require!(
            !has_ended || facts.is_disturbed(position),
            position,
            "runs again, though it had ended and there was no fault"
        );
        let partition = &facts.partitions[&position.partition];
        let is_committed = partition.commit.as_ref().is_some_and(|map| covers(map, position.offset));
        // An old commit that lands late may uncover a hop again.
        let record = &facts.records[&position];
        let is_in_tier = record.hops > 0 || (record.was_forwarded && facts.is_disturbed(position));
        require!(
            !is_committed || partition.journal.parked.contains_key(&position.offset) || is_in_tier,
            position,
            "runs again, though it is committed"
        );
    }
    match event {
        Some(Event::Committed(id, commit)) if facts.custody.is_none() => {
            let partition = &facts.partitions[id];
            let before = partition.commit.as_ref().map_or(0, |map| map.base());
            require!(
                commit.offset >= before || partition.expects_late_commit,
                None,
                "{}'s offset falls from {before} to {}",
                Named(*id),
                commit.offset
            );
        }
        Some(Event::Stopped(member, took)) => {
            let is_in_time = *took <= facts.conditions.plan.settings.shutdown_timeout + STOP_GRACE;
            require!(is_in_time, None, "m{member} took {} to stop", Human(*took));
        }
        _ => {}
    }
    Ok(())
}

pub(super) fn bounded_memory(facts: &Facts<'_>, _: Time, event: Option<&Event>) -> Checked {
    if let Some(Event::Observed(member, _, bytes)) = event {
        let budget = facts.conditions.plan.settings.memory;
        require!(*bytes <= budget, None, "m{member} holds {bytes} bytes, of a budget of {budget}");
    }
    Ok(())
}

pub(super) fn faithful_copies(facts: &Facts<'_>, _: Time, event: Option<&Event>) -> Checked {
    match (event, facts.change.parks) {
        (Some(Event::Forwarded(position, _, copy)), _) => {
            require!(*copy == facts.records[position].payload, *position, "differs from its hop");
        }
        (Some(Event::DeadLettered(position, _, copy)), _) => {
            require!(*copy == facts.records[position].payload, *position, "differs from its dead letter");
        }
        (Some(Event::Appended(id, record)), None)
            if let Ok(Entry::Request(request)) = Entry::decode(&record.payload, Time::MAX) =>
        {
            let position = Position::of_request(*id, &request);
            require!(
                record.payload.without_last_header() == facts.records[&position].payload,
                position,
                "differs from its request"
            );
        }
        (Some(Event::Appended(partition, record)), Some(offset)) => {
            let position = Position { partition: *partition, offset };
            require!(
                record.payload.without_last_header() == facts.records[&position].payload,
                position,
                "differs from its parked copy"
            );
        }
        _ => {}
    }
    Ok(())
}

/// Status explains every standstill, and once faults stop everything ends and is committed.
pub(super) fn never_silently_stuck(facts: &Facts<'_>, now: Time, event: Option<&Event>) -> Checked {
    match event {
        Some(Event::Observed(member, status, _)) if now > facts.faulty_until + QUIET => {
            for observed in status.partitions.iter().filter(|it| it.unfinished + it.parked > 0 && it.running == 0) {
                let id = facts.partition_of(observed);
                // A retry topic's partition has records of any source partition.
                let is_mixed = facts.custody.is_some() || facts.conditions.plan.tier(id.topic).is_some();
                let mut related = facts.partitions.iter().filter(|(other, _)| **other == id || is_mixed);
                let has_moved = related.any(|(_, partition)| partition.last_activity + QUIET > now);
                let is_explained = observed.problem.is_some() || !observed.delayed.is_empty();
                require!(
                    has_moved || is_explained,
                    None,
                    "{} stands still, and m{member}'s status doesn't say why",
                    Named(id)
                );
            }
        }
        None => {
            for (&position, record) in facts.records.iter().filter(|(_, record)| !record.is_void) {
                require!(record.ended.is_some(), position, "never ended");
                let is_committed = facts.partitions[&position.partition]
                    .commit
                    .as_ref()
                    .is_some_and(|map| map.base() > position.offset || position.offset >= Position::REDRIVEN);
                let is_acknowledged = facts.custody.as_ref().is_some_and(|custody| custody.let_go.contains(&position));
                require!(is_committed || is_acknowledged, position, "was never committed or acknowledged");
            }
            let kept =
                facts.custody.as_ref().and_then(|it| facts.records.keys().copied().find(|&record| it.keeps(record)));
            require!(kept.is_none(), kept, "is still in the retry topic");
            for (&partition, facts) in &facts.partitions {
                let parked = facts.journal.parked.keys().next().map(|&offset| Position { partition, offset });
                require!(parked.is_none(), parked, "is still parked");
            }
        }
        _ => {}
    }
    Ok(())
}
