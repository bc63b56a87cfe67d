//! Passes the engine's notices to `tracing` and to the user's hooks. No record data is logged.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use resurge_core::alerts::{Alert, AlertKind};
use resurge_core::engine::{
    CommitErrorKind, DeadLettered, Incident, Notice, Recovered, Retrying, TransactionError,
    TransactionErrorKind as Kind,
};
use resurge_core::time::Human;
use resurge_core::verdict::Failure;
use tracing::{debug, error, info, warn};

type Hook<T> = Box<dyn Fn(&T) + Send + Sync>;

#[derive(Default)]
pub(crate) struct Hooks {
    pub retry: Vec<Hook<Retrying>>,
    pub dead_letter: Vec<Hook<DeadLettered>>,
    pub recovery: Vec<Hook<Recovered>>,
    pub outage: Vec<Hook<Outage>>,
    pub alert: Vec<Hook<Alert>>,
}

/// A topic's outage guard has opened or closed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Outage {
    /// Many keys of this topic fail and none succeeds. This is the latest failure.
    Began(Arc<str>, Arc<Failure>),
    /// A call for this topic has succeeded, after an outage of this long.
    Ended(Arc<str>, Duration),
}

impl Hooks {
    pub fn announce(&self, notice: &Notice) {
        log(notice);
        match notice {
            Notice::Retrying(event) => call(&self.retry, event),
            Notice::DeadLettered(event) => call(&self.dead_letter, event),
            Notice::Recovered(event) => call(&self.recovery, event),
            Notice::OutageBegan(topic, failure) => call(&self.outage, &Outage::Began(topic.clone(), failure.clone())),
            Notice::OutageEnded(topic, lasted) => call(&self.outage, &Outage::Ended(topic.clone(), *lasted)),
            Notice::Alert(alert) => call(&self.alert, alert),
            _ => {}
        }
    }
}

fn call<T>(hooks: &[Hook<T>], event: &T) {
    for hook in hooks {
        if catch_unwind(AssertUnwindSafe(|| hook(event))).is_err() {
            error!("a hook panicked; the consumer goes on");
        }
    }
}

fn log(notice: &Notice) {
    match notice {
        Notice::Retrying(Retrying {
            incident: Incident { delivery, failure, .. }, verdict, wait, is_parked, ..
        }) => {
            let wait = Human(*wait);
            info!(position = %delivery, attempt = delivery.attempt, %verdict, %wait, parked = is_parked, error = %failure, "retrying");
        }
        Notice::DeadLettered(DeadLettered { incident: Incident { delivery, failure, .. }, reason, topic, .. }) => {
            warn!(position = %delivery, attempts = delivery.attempt, %reason, %topic, error = %failure, "dead-lettered");
        }
        Notice::Recovered(Recovered { delivery, after, .. }) => {
            info!(position = %delivery, attempt = delivery.attempt, after = %Human(*after), "recovered");
        }
        Notice::Skipped(Incident { delivery, failure, .. }, reason) => {
            warn!(position = %delivery, attempts = delivery.attempt, %reason, error = %failure, "skipped, with no dead letter");
        }
        Notice::Held(Incident { delivery, failure, .. }, reason) => {
            error!(position = %delivery, attempts = delivery.attempt, %reason, error = %failure,
                "held, as give_up asks; its key waits for `resurge retry-now` or `resurge skip`");
        }
        Notice::OutageBegan(topic, failure) => {
            error!(%topic, error = %failure, "outage: many keys fail and none succeeds; only probes run, and no attempt is used");
        }
        Notice::OutageEnded(topic, lasted) => {
            info!(%topic, lasted = %Human(*lasted), "the outage is over; calls ramp up")
        }
        Notice::OutageLapsed(topic) => {
            error!(%topic, "outage.limit or an operator has ended the outage; attempts and deadlines run again")
        }
        Notice::Refunded(delivery) => {
            info!(position = %delivery, "its last attempt fell in an outage, and is given back")
        }
        Notice::Throttled(topic) => warn!(%topic, "the handler throttles calls, so fewer run at a time until it stops"),
        Notice::LimitReached(Incident { delivery, failure, .. }) => {
            error!(position = %delivery, error = %failure,
                "dead_letter.limit is reached, so the topic is paused; mend the cause, and run `resurge resume`");
        }
        Notice::Isolating(delivery) => warn!(position = %delivery, "it was in flight at a crash, so it runs alone"),
        Notice::JournalFailed(source, error) => {
            error!(partition = %source, %error, "its retry topic fails; trying again")
        }
        Notice::TooLargeToPark(source, offset) => {
            warn!(position = %format_args!("{source}@{offset}"), "too large for the retry topic, so it waits in memory; raise that topic's max.message.bytes");
        }
        Notice::ParkedLost(source, count) => {
            error!(partition = %source, "about {count} parked records were deleted from the retry topic, and are lost; the source may still have them");
        }
        Notice::WriteFailed(source, offset, topic, error) => {
            error!(position = %format_args!("{source}@{offset}"), %topic, %error, "a write failed; its record waits while it is sent again");
        }
        Notice::CommitFailed(error) if error.kind == CommitErrorKind::Rebalancing => {
            debug!(error = %error.text, "a commit met a rebalance");
        }
        Notice::CommitFailed(error) => warn!(error = %error.text, "a commit failed"),
        Notice::TransactionFailed(TransactionError { kind, text: error, .. }) => match kind {
            Kind::Fenced => {
                warn!(%kind, %error, "the producer was fenced, by a timeout or by another with its id; replacing it")
            }
            Kind::InvalidEpoch => warn!(%kind, %error, "the producer's epoch is no longer valid; replacing it"),
            Kind::ExpiredId => warn!(%kind, %error, "the transactional id has expired; replacing the producer"),
            Kind::Abortable => warn!(%kind, %error, "a transaction is aborted, and what it held is sent again"),
            Kind::CommitTimeout => warn!(%kind, %error, "a commit timed out with its outcome unknown; asking again"),
            Kind::Network => warn!(%kind, %error, "a transaction's coordinator can't be reached; trying again"),
            Kind::Rebalancing => info!(%kind, %error, "a transaction met a rebalance, and is sent again"),
            Kind::Evicted => warn!(%kind, %error, "the group refused a transaction, as this member is out of it"),
            Kind::Denied | Kind::Unsupported => error!(%kind, %error, "transactions can't go on"),
        },
        Notice::Resuming(cause) => warn!("{cause}; joining the group again, to resume from what is committed"),
        Notice::FailuresForgotten(source) => {
            warn!(partition = %source, "the progress map is full, so a take-over now would give some records fresh attempts");
        }
        Notice::FetchFailed(source, error) => error!(partition = %source, %error, "a fetch failed; trying again"),
        Notice::OffsetsLost(source, lost) => {
            let (first, last) = (lost.start, lost.end - 1);
            error!(partition = %source, "offsets {first} to {last} were deleted before they were read, and are lost; resuming at {}", lost.end);
        }
        Notice::Rewound(source, offset) => {
            error!(partition = %source, "the partition was truncated or recreated; reading it again from offset {offset}");
        }
        Notice::MapUnusable(source, cause) => {
            warn!(partition = %source, "replaying from the committed offset, and ignoring its metadata: {cause}");
        }
        Notice::MapTruncated(source, offset) => {
            warn!(partition = %source, "the progress map is full, so a take-over now would replay from offset {offset}");
        }
        Notice::Redelivered(source, records, delivery_count) => {
            warn!(partition = %source, records, delivery_count, "delivered again, so they are parked before any call");
        }
        Notice::LastDelivery(source, offset) => {
            error!(position = %format_args!("{source}@{offset}"), "its write fails at its last delivery; it is archived with no copy if this process ends before that succeeds");
        }
        Notice::Unreadable(source, offset, error) => {
            error!(position = %format_args!("{source}@{offset}"), %error, "it can't be read, and is released; the broker archives it at the delivery limit");
        }
        Notice::PollFailed(error) => error!(%error, "polling the share group fails; trying again"),
        Notice::AcknowledgingFailed(records, error) => {
            warn!(records, %error, "acknowledgements failed, so their records will be delivered again");
        }
        Notice::Ordered(order) => warn!("an operator's order: {order}"),
        Notice::PassedOver(source, offsets) => {
            warn!(partition = %source, "offsets {} to {} can't be read, and are skipped as an operator asks", offsets.start, offsets.end - 1);
        }
        Notice::Alert(Alert { kind: AlertKind::Stalled, topic, text, .. }) => error!(%topic, "{text}"),
        Notice::Alert(Alert { kind: AlertKind::Moving, topic, text, .. }) => info!(%topic, "{text}"),
        // The log has each of the events that the others stand for.
        Notice::Alert(_) => {}
        Notice::Uncommitted(source) => {
            warn!(partition = %source, "gave the partition up with progress uncommitted; some records may run again");
        }
    }
}
