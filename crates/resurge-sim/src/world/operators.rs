//! What operators do: orders and redrives.

use resurge_core::control::{self, Audit, Command, Order, Target};
use resurge_core::engine::PartitionId;
use resurge_core::journal::{Entry, HEADER, Parked, Request, addressee};
use resurge_core::letters::Letter;
use resurge_core::plan::Plan;
use resurge_core::record::{Fetched, Header, Payload, Redrive, Source};

use super::driver::Message;
use super::{Handlers, World};
use crate::history::{Event, Position};

impl<H: Handlers> World<H> {
    /// Stores an order, which every member reads.
    pub fn order(&mut self, plan: &Plan, command: Command) {
        let audit = Audit { by: "operator".to_owned(), at: self.now.millis(), reason: None };
        let order = Order { group: plan.settings.group.clone(), command, audit };
        self.record(Event::Ordered(Box::new(order.command.clone())));
        for member in self.living().collect::<Vec<_>>() {
            self.deliver(member, Message::Ordered(Box::new(order.clone())));
        }
        self.orders.push(order);
    }

    /// What an order calls the record at this position, while the source has it.
    pub fn target(&self, plan: &Plan, Position { partition: id, offset }: Position) -> Option<Target> {
        let timestamp = self.broker.logs[&id].from(offset).first().filter(|it| it.offset == offset)?.timestamp;
        let is_its_request = |record: &&Fetched| matches!(Entry::decode(&record.payload, self.now), Ok(Entry::Request(it)) if (it.partition, it.parked.offset) == (id.partition, offset));
        let mut journals = self.broker.journals.iter().filter(|(other, _)| other.topic == id.topic);
        let request =
            journals.find_map(|(other, log)| Some((other.partition, log.from(0).iter().rfind(is_its_request)?.offset)));
        let position =
            control::Position { topic: plan.topics[id.topic].name.to_string(), partition: id.partition, offset };
        Some(Target { position, timestamp, run: None, request })
    }

    /// Sends a dead letter of the first source back, as `resurge dlt redrive` does. Returns whether the layout can.
    pub fn redrive_letter(&mut self, plan: &Plan, letter: &Letter<'_>) -> bool {
        let (topic, group, payload) = (&plan.topics[0], &plan.settings.group, letter.payload);
        let (source, partition) = (Source::new(group, topic.name.clone(), 1, 0), letter.account.partition.unwrap_or(0));
        if topic.journal.is_some() {
            let entry = letter.request(&source, addressee(&topic.name, group), 1, plan.settings.is_share());
            let headers =
                letter.own_headers().chain([Header { name: HEADER.as_bytes(), value: Some(&entry) }]).collect();
            self.append_to_journal(
                PartitionId { topic: 0, partition },
                Payload::new(payload.key(), payload.value(), &headers),
            );
        } else if !topic.tiers.is_empty() {
            let headers = letter.hop_headers(&source, (group, false), 1, self.now);
            self.append_hop(
                PartitionId { topic: plan.topics.len(), partition },
                Payload::new(payload.key(), payload.value(), &headers),
                std::time::Duration::ZERO,
            );
        }
        topic.journal.is_some() || !topic.tiers.is_empty()
    }

    /// Sends a record to the group's retry topic, as a redrive of the one at this position.
    ///
    /// The checkers take it for a record of its own, and so need its offset to be [`Position::REDRIVEN`] or more.
    pub fn redrive(&mut self, plan: &Plan, position @ Position { partition: id, offset }: Position, payload: &Payload) {
        let redrive = Some(Redrive { count: 1, run: 1, partition: id.partition, first_failure: 1, first_error: "E" });
        let request = Request {
            addressee: addressee(&plan.topics[id.topic].name, &plan.settings.group),
            stand_in: None,
            withdraws: None,
            partition: id.partition,
            delivery_count: plan.settings.is_share().into(),
            parked: Parked { replaces: None, source: 1, offset, timestamp: 1, redrive, failed: None, errors: None },
        };
        let entry = Entry::Request(request).encode(self.now);
        let headers = payload.headers().chain([Header { name: HEADER.as_bytes(), value: Some(&entry) }]).collect();
        self.record(Event::Redriven(position, payload.clone()));
        self.append_to_journal(id, Payload::new(payload.key(), payload.value(), &headers));
    }
}
