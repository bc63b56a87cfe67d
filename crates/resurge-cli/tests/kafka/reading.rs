//! Every kind of topic is read to its end.

use rdkafka::Message;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use crate::support::*;

/// The lag of each partition, as Kafka's own group tool shows it.
pub fn java_lags(topic: &Topic) -> Vec<String> {
    let table = topic.tool("consumer.group.ConsumerGroupCommand", &format!("--describe --group {}", topic.name));
    let rows: Vec<Vec<_>> =
        table.lines().map(|line| line.split_whitespace().collect()).filter(|row: &Vec<_>| row.len() > 5).collect();
    let column = rows.iter().find_map(|row| row.iter().position(|&title| title == "LAG")).unwrap();
    rows.iter().filter(|row| row[0] == topic.name).map(|row| row[column].to_owned()).collect()
}

#[test]
fn every_codec_is_read() {
    let topic = Topic::new(1);
    for codec in ["gzip", "snappy", "lz4", "zstd"] {
        topic.produce_with(
            &[("compression.type", codec)],
            (0..50).map(|key| (0, key.to_string(), codec.repeat(100).into())),
        );
    }
    let server = Server::start(|call| {
        ok_if(call.body == ["gzip", "snappy", "lz4", "zstd"][call.offset as usize / 50].repeat(100), 422)
    });
    let _member = topic.run(&server, "");
    assert!(topic.assert_no_loss(0, || server.handled()).is_empty());
    assert_eq!(server.count(), 200);
}

#[test]
fn a_compacted_topic_is_read_across_its_gaps() {
    let topic =
        Topic::with(1, &[("cleanup.policy", "compact"), ("segment.ms", "100"), ("min.cleanable.dirty.ratio", "0.01")]);
    topic.produce((0..300).map(|number| if number % 50 == 0 { number } else { 1 }));
    eventually("it is compacted", || {
        topic.produce(["roll"]);
        topic.read(&topic.name).iter().filter(|message| message.offset() < 300).count() == 7
    });
    let server = Server::start(|_| reply(200));
    let member = topic.run(&server, "");
    topic.assert_no_loss(0, || server.handled());
    assert_eq!((java_lags(&topic), &member.status()["offsets_lost"]), (vec!["0".to_owned()], &0.into()));
}

#[test]
fn aborted_records_are_not_delivered_and_lag_reaches_0_past_the_last_marker() {
    let topic = Topic::new(1);
    let producer: BaseProducer = topic.client().set("transactional.id", &topic.name).create().unwrap();
    producer.init_transactions(PATIENCE).unwrap();
    for (value, commits) in [("kept", true), ("aborted", false), ("kept", true), ("aborted", false)] {
        producer.begin_transaction().unwrap();
        (0..3).for_each(|_| producer.send(BaseRecord::<(), _>::to(&topic.name).payload(value)).unwrap());
        producer.flush(PATIENCE).unwrap();
        if commits { producer.commit_transaction(PATIENCE) } else { producer.abort_transaction(PATIENCE) }.unwrap();
    }
    eventually("the last marker is written", || topic.ends(&topic.name) == [16]);
    let server = Server::start(|_| reply(200));
    let _member = topic.run(&server, "");
    topic.assert_no_loss(0, || server.handled());
    assert_eq!(server.calls().iter().map(|call| &call.body[..]).collect::<Vec<_>>(), [b"kept"; 6]);
    assert_eq!(java_lags(&topic), ["0"]);
}

/// What overwrites the first letter of the word `damaged` in the broker's file of partition 0.
pub fn tamper(topic: &Topic) -> impl Fn(&[u8]) {
    let segment = testbed::test_cluster_dir().join(format!("node-0.data/{}-0/{:020}.log", topic.name, 0));
    let position = std::fs::read(&segment).unwrap().windows(7).position(|bytes| bytes == b"damaged").unwrap();
    let file = std::fs::File::options().write(true).open(&segment).unwrap();
    move |byte| std::os::unix::fs::FileExt::write_all_at(&file, byte, position as u64).unwrap()
}

#[test]
fn a_corrupt_batch_is_named_and_never_skipped() {
    let topic = Topic::new(2);
    for value in ["first", "damaged", "last"] {
        topic.produce_with(&[], (0..2).map(|partition| (partition, value.to_owned(), value.into())));
    }
    let overwrite = tamper(&topic);
    overwrite(b"D");
    let server = Server::start(|_| reply(200));
    let member = topic.run(&server, "");
    eventually("status names it", || member.get("/status").contains("fetching at offset 1 fails"));
    eventually("the other partition is done", || topic.committed() == [1, 3]);
    overwrite(b"d");
    topic.assert_no_loss(0, || server.handled());
    assert_eq!(server.count(), 6);
}
