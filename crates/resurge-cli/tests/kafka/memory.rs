//! Memory under a backlog that can't move.

use crate::support::*;

const PARTITIONS: i32 = 100;
const RECORD_BYTES: usize = 50_000;

/// What the process takes with no record in it, in an unoptimised build.
fn idle_memory(topic: &Topic, server: &Server, settings: &str) -> u64 {
    let mut member = topic.run(server, settings);
    topic.wait_for_lag_0();
    let idle = testbed::process::peak_memory(member.pid()).unwrap();
    member.stop();
    idle
}

/// The backlog is 20 times the budget. `BACKLOG_MIB=5120` gives 5 GiB under the default budget.
#[test]
fn memory_levels_off_within_the_budget_and_one_stuck_partition_holds_up_no_other() {
    let _turn = heavy();
    let backlog_mib: usize = std::env::var("BACKLOG_MIB").map_or(1280, |text| text.parse().unwrap());
    let budget = (backlog_mib as u64 / 20).min(128) << 20;
    let settings = format!("memory = '{budget}B'\n[retry]\nattempts = 1000\ninitial = '200ms'\nmax = '1s'");
    let (topic, most_mended, all_mended) = (Topic::new(PARTITIONS), Gate::default(), Gate::default());
    let (most, all) = (most_mended.clone(), all_mended.clone());
    let handled = std::sync::Arc::new(std::sync::Mutex::new(std::collections::BTreeSet::new()));
    let seen = handled.clone();
    let server = Server::with(None, false, move |call| {
        let succeeds = call.offset > 0 || all.is_open() || (call.partition > 0 && most.is_open());
        ok_if(succeeds && seen.lock().unwrap().insert((call.partition, call.offset)), 500)
    });
    let idle = idle_memory(&topic, &server, &settings);

    let (each, value) = ((backlog_mib << 20) / RECORD_BYTES / PARTITIONS as usize, noise(RECORD_BYTES));
    topic.produce_with(
        &[],
        (0..each).flat_map(|_| 0..PARTITIONS).map(|partition| (partition, "key".to_owned(), value.clone())),
    );
    let member = topic.run(&server, &settings);
    let assert_within_budget = || {
        let taken = testbed::process::peak_memory(member.pid()).unwrap().saturating_sub(idle);
        eprintln!("{} MiB above the idle {} MiB, of a budget of {} MiB", taken >> 20, idle >> 20, budget >> 20);
        assert!(taken <= budget);
    };
    member.wait_for_log("outage");
    let mut before = 0;
    eventually("fetching has stopped", || {
        sleep_ms(1500);
        let now = member.status()["memory_bytes"].as_u64().unwrap();
        // Each probe moves it a little.
        std::mem::replace(&mut before, now).abs_diff(now) < budget / 100
    });
    assert_within_budget();

    most_mended.open();
    for tenths in 1..10 {
        eventually("it drains", || handled.lock().unwrap().len() >= 10 * tenths * each);
    }
    eventually("the rest has drained", || topic.committed()[1..] == [each as i64; 99]);
    assert_within_budget();

    all_mended.open();
    topic.wait_until_nothing_waits();
    assert_eq!((handled.lock().unwrap().len(), topic.dead_letters().len()), (100 * each, 0));
    [&topic.name, &topic.retry].into_iter().for_each(|name| topic.delete(name));
}
