//! A chaos run's history, from the handler's calls, the broker's topics and the members' logs.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::{SystemTime, UNIX_EPOCH};

use rdkafka::Message;
use rdkafka::message::{Headers as _, OwnedMessage};
use resurge::plan::Plan;
use resurge::time::Time;
use resurge::wire::http::Response;
use resurge::{Reason, Verdict};
use resurge_core::dead_letter::is_added;
use resurge_core::engine::PartitionId;
use resurge_core::record::{Fetched, Headers, Payload};
use resurge_sim::history::{Ending, Event, History, MemberId, Position};

use super::{Chaos, PARTITIONS};
use crate::support::*;

/// A member may have been out for its session timeout, and a little more, before its log says so.
const UNNOTICED: Duration = Duration::from_secs(8);

/// Calls from before a member rejoined may take this long to arrive.
const IN_TRANSIT: Duration = Duration::from_millis(500);

fn time(instant: Instant) -> Time {
    static ANCHOR: LazyLock<(Instant, Time)> =
        LazyLock::new(|| (Instant::now(), Time::from_epoch(SystemTime::now().duration_since(UNIX_EPOCH).unwrap())));
    let (anchor, epoch) = *ANCHOR;
    (epoch + instant.saturating_duration_since(anchor)).minus(anchor.saturating_duration_since(instant))
}

pub fn now() -> Time {
    time(Instant::now())
}

fn id(partition: i32) -> PartitionId {
    PartitionId { topic: 0, partition }
}

pub fn position((partition, offset): (i32, i64)) -> Position {
    Position { partition: id(partition), offset }
}

/// Which partitions a member had isn't known from outside, so a fault counts against all.
pub fn disruption(time: Time) -> impl Iterator<Item = (Time, Event)> {
    (0..PARTITIONS).map(move |partition| (time, Event::Disrupted(id(partition))))
}

pub fn payload(message: &OwnedMessage) -> Payload {
    let mut own = Headers::default();
    let headers = message.headers().into_iter().flat_map(|headers| headers.iter());
    headers
        .filter(|header| !is_added(header.key.as_bytes()))
        .for_each(|header| own.push(header.key.as_bytes(), header.value));
    Payload::new(message.key(), message.payload(), &own)
}

fn stamp(message: &OwnedMessage) -> Time {
    Time::from_millis(message.timestamp().to_millis().unwrap() as u64)
}

pub fn produced(topic: &Topic) -> History {
    let (mut history, mut latest) = (History::new(), BTreeMap::new());
    for message in topic.read(&topic.name) {
        // The checkers take a partition's records in the order of their offsets.
        let time = *latest
            .entry(message.partition())
            .and_modify(|time: &mut Time| *time = stamp(&message).max(*time))
            .or_insert(stamp(&message));
        history.push((time, Event::Produced(position((message.partition(), message.offset())), payload(&message))));
    }
    history
}

/// The calls that the handler has had, and its answers.
pub fn answers(chaos: &Chaos<'_>, plan: &Plan) -> History {
    let mut history = History::new();
    for call in chaos.handler.server.calls() {
        let (member, position) = (call.uri[1..].parse().unwrap(), position((call.partition, call.offset)));
        history.push((time(call.at), Event::CallStarted(member, position, call.attempt)));
        let Some((answered, status)) = call.answered else { continue };
        let failure = Response { status, ..Response::default() }.failure(Time::default());
        let ending = match plan.topics[0].policy.classify(&failure) {
            (Verdict::Ok, _) => Ending::Handled(0),
            (verdict, rule) => Ending::Failed { verdict, rule, after: None },
        };
        history.push((time(answered), Event::CallEnded(member, position, ending)));
    }
    history
}

pub fn gather(chaos: &Chaos<'_>, plan: &Plan, journals: Vec<Vec<OwnedMessage>>) -> History {
    let (topic, mut history) = (chaos.topic, [produced(chaos.topic), answers(chaos, plan)].concat());
    let mut answers = BTreeMap::<_, Vec<Time>>::new();
    for (time, event) in &history {
        if let Event::CallEnded(_, position, _) = event {
            answers.entry(*position).or_default().push(*time);
        }
    }
    for letter in topic.dead_letters() {
        // Its timestamp is cut to the millisecond, which may put it before the answer that caused it.
        let (position, written) = (position(letter.position()), stamp(&letter.0));
        let time = answers[&position]
            .iter()
            .copied()
            .filter(|&answered| answered < written + millis(1))
            .fold(written, Time::max);
        let reason = Reason::ALL.into_iter().find(|reason| reason.name() == letter.get("reason")).unwrap();
        history.push((time, Event::DeadLettered(position, reason, payload(&letter.0))));
    }
    for (entries, partition) in journals.iter().zip(0..) {
        let mut time = Time::EPOCH;
        for entry in entries {
            // Rounded up, so that it comes after what caused it.
            time = time.max(stamp(entry) + millis(1));
            let record = Fetched { offset: entry.offset(), timestamp: 0, payload: payload(entry) };
            history.push((time, Event::Appended(id(partition), record)));
        }
    }
    let mut offsets = BTreeMap::new();
    for (at, partition, commit) in topic.commit_log() {
        let time = Time::from_millis(at + 1);
        // When its coordinator dies, the client can deliver an old commit after newer ones.
        let falls = offsets.insert(partition, commit.offset) > Some(commit.offset);
        if falls && chaos.broker_faults.iter().any(|fault| fault.contains(&time)) {
            history
                .extend([Event::LateCommit(id(partition)), Event::Disrupted(id(partition))].map(|event| (time, event)));
        }
        history.push((time, Event::Committed(id(partition), commit)));
    }
    history.extend(chaos.history.iter().cloned());
    (0..chaos.members.len()).for_each(|member| read_log(chaos, member, &mut history));
    history.sort_by_key(|(time, _)| *time);
    history
}

/// A member's own word counts only as an admission. It excuses nothing unless a fault can have caused it.
fn read_log(chaos: &Chaos<'_>, member: MemberId, history: &mut History) {
    let mut absences: Vec<_> =
        chaos.absences.iter().filter(|(absent, ..)| *absent == member).map(|&(_, from, to)| (from, to)).collect();
    let mut assignments = Vec::new();
    for line in chaos.members[member].log().lines() {
        let Some(stamp) = line.split(' ').next().and_then(|stamp| stamp.parse::<jiff::Timestamp>().ok()) else {
            continue;
        };
        let time = Time::from_epoch(Duration::from_micros(stamp.as_microsecond() as u64));
        let is_excused = chaos.excuses.iter().any(|excuse| excuse.contains(&time));
        if let Some((_, partitions)) = line.split_once("assigned partitions=") {
            let numbers = partitions.split(',').map(|name| name.rsplit('/').next().unwrap().parse().unwrap());
            history.extend(numbers.map(|partition| (time, Event::Assigned(member, id(partition)))));
            assignments.push(time);
        } else if line.contains("outage: many keys fail") {
            history.push((time, Event::Guarded(member, 0, true)));
        } else if line.contains("the outage is over") {
            history.push((time, Event::Guarded(member, 0, false)));
        } else if line.contains("fell out of the group") {
            history.push((time, Event::FellOut(member)));
            absences.extend(is_excused.then_some((time.minus(UNNOTICED), Some(time))));
        } else if is_excused && (line.contains("progress uncommitted") || line.contains("a write failed")) {
            history.extend(disruption(time));
        }
    }
    // A member is back with its next assignment, unless another absence has begun by then.
    let back = |to: Option<Time>| {
        assignments.iter().find(|&&time| to.is_some_and(|to| time > to)).map(|&time| time + IN_TRANSIT)
    };
    let absences: Vec<_> = absences.into_iter().map(|(from, to)| (from, back(to))).collect();
    for &(from, back) in &absences {
        // Not as one that can know: calls that were on their way when it froze arrive after it thaws.
        history.push((from, Event::Ousted(member, false)));
        history.extend(disruption(from));
        let is_absent =
            |time: &Time| absences.iter().any(|&(from, back)| from < *time && back.is_none_or(|back| back > *time));
        history.extend(back.filter(|time| !is_absent(time)).map(|time| (time, Event::Rejoined(member))));
    }
}
