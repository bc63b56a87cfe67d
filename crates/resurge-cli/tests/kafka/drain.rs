//! A million records through the binary, as Kafka's own tools see it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::Relaxed};

use crate::support::*;

const RECORDS: usize = 1_000_000;

#[test]
fn a_million_records_drain_across_a_kill_and_a_second_member() {
    let _turn = heavy();
    let topic = Topic::new(12);
    topic.produce((0..RECORDS).map(|number| number % 50_021));
    let is_invalid = |number: usize| number % 1000 == 7;
    let successes: Arc<Vec<AtomicU8>> = Arc::new((0..RECORDS).map(|_| AtomicU8::new(0)).collect());
    let (calls, retries) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let counters = (successes.clone(), calls.clone(), retries.clone());
    let server = Server::with(None, false, move |call| {
        let (successes, calls, retries) = &counters;
        let number: usize = str::from_utf8(&call.body).unwrap().parse().unwrap();
        calls.fetch_add(1, Relaxed);
        if is_invalid(number) {
            return reply(422);
        }
        if number % 100 == 3 && call.attempt == 1 {
            retries.fetch_add(1, Relaxed);
            return reply(500);
        }
        successes[number].fetch_add(1, Relaxed);
        reply(204)
    });
    let wait_for_calls = |count: usize| {
        for step in (0..=count).step_by(50_000) {
            eventually("it makes progress", || calls.load(Relaxed) >= step);
        }
    };

    let killed = topic.run(&server, SHORT_SESSION);
    wait_for_calls(250_000);
    drop(killed);
    let mut first = topic.run(&server, SHORT_SESSION);
    wait_for_calls(500_000);
    let mut second = topic.run(&server, SHORT_SESSION);
    wait_for_calls(RECORDS);
    topic.wait_for_lag_0();
    assert!(second.status()["handled"].as_u64() > Some(0));
    first.stop();
    second.stop();

    let (invalid, valid): (Vec<_>, Vec<_>) = (0..RECORDS).partition(|&number| is_invalid(number));
    assert!(valid.iter().all(|&number| successes[number].load(Relaxed) > 0), "a record was lost");
    assert!(retries.load(Relaxed) >= 10_000);
    assert_eq!(crate::reading::java_lags(&topic), ["0"; 12]);
    let count: i64 = topic.ends(&topic.dlt).iter().sum();
    let arguments = format!(
        "--topic {} --from-beginning --max-messages {count} --formatter-property print.headers=true",
        topic.dlt
    );
    let printed = topic.tool("consumer.ConsoleConsumer", &arguments);
    let letters = printed
        .lines()
        .filter_map(|line| line.split_once('\t'))
        .filter(|(headers, _)| headers.contains("resurge.reason:invalid"));
    let letters: Vec<usize> = letters.map(|(_, value)| value.parse().unwrap()).collect();
    assert_eq!((letters.len() as i64, BTreeSet::from_iter(letters)), (count, BTreeSet::from_iter(invalid)));
    let repeated = valid.iter().filter(|&&number| successes[number].load(Relaxed) > 1).count();
    eprintln!("the kill repeated {repeated} successes and {} dead letters", count - 1000);
}
