//! Exactly-once on real Kafka.

mod errors;
mod outcomes;

use std::collections::BTreeMap;

use rdkafka::Message;

use crate::support::*;

const EXACTLY_ONCE: &str = "guarantee = 'exactly-once'";

impl Topic {
    fn out(&self) -> String {
        format!("{}-out", self.name)
    }

    /// A handler that emits each record's key and position, beside whatever status the script gives.
    fn relay(&self, script: impl Fn(&Call) -> Reply + Send + Sync + 'static) -> Server {
        let out = self.out();
        Server::start(move |call| {
            let position = format!("{}@{}", call.partition, call.offset);
            script(call).emitting(&[[&out, call.header("resurge-key").unwrap(), &position]])
        })
    }

    /// Waits until nothing does, and checks that each record has one output or one dead letter, in its key's order.
    #[track_caller]
    fn assert_exactly_once(&self) -> Vec<Letter> {
        self.wait_until_nothing_waits();
        let records = self.read(&self.name).iter().map(|it| (it.partition(), it.offset())).collect::<Vec<_>>();
        let (mut outputs, mut letters) = (Vec::new(), Vec::new());
        // Readers see a transaction a moment after its commit, and not before an earlier one has timed out.
        testbed::process::wait_until(PATIENCE, || {
            (outputs, letters) = (self.read(&self.out()), self.dead_letters());
            outputs.len() + letters.len() >= records.len()
        });
        let (mut ended, mut latest): (Vec<_>, _) = (letters.iter().map(Letter::position).collect(), BTreeMap::new());
        for output in &outputs {
            let (partition, offset) = output.payload_view::<str>().unwrap().unwrap().split_once('@').unwrap();
            let (partition, offset) = (partition.parse().unwrap(), offset.parse().unwrap());
            assert!(
                latest.insert((partition, output.key()), offset) < Some(offset),
                "{partition}@{offset} is late or repeated"
            );
            ended.push((partition, offset));
        }
        ended.sort();
        assert_eq!(ended, records);
        letters
    }
}

impl Member {
    fn errors(&self, kind: &str) -> u64 {
        self.status()["transaction_errors"][kind].as_u64().unwrap_or(0)
    }
}
