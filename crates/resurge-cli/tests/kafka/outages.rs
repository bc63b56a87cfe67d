//! Outage or poison?

use crate::support::*;

/// Three attempts take under 0.3 s.
const SETTINGS: &str =
    "[outage]\nprobe = '100ms'\n[retry]\nattempts = 3\ninitial = '50ms'\ndeadline = '300ms'\npark_after = '0s'";

#[test]
fn an_outage_of_many_budgets_dead_letters_only_the_bad_records_whatever_it_answers() {
    for status in [None, Some(503), Some(500)] {
        let (topic, mended) = (Topic::new(2), Gate::default());
        topic.produce(0..10_005);
        let is_up = mended.clone();
        let script = move |call: &Call| match is_up.is_open() {
            true => ok_if(call.partition > 0 || call.offset % 1000 != 500, 500),
            false => reply(status.unwrap_or(200)),
        };
        // A port below the range that the system hands out, so that it is still free when the server comes up.
        let address = "127.0.0.1:19180";
        let server = status.map(|_| Server::at(address, None, true, script.clone()));
        let member = topic.run_with(SETTINGS, &format!("url = 'http://{address}/'"));
        member.wait_for_log("outage");
        let calls =
            || member.status()["calls"].as_object().unwrap().values().map(|it| it.as_u64().unwrap()).sum::<u64>();
        let (before, start) = (calls(), Instant::now());
        sleep_ms(3000);
        assert!(calls() - before <= 64 + start.elapsed().as_millis() as u64 / 100);
        assert!(topic.parked() < 200 && topic.dead_letters().is_empty());
        assert!(member.get("/metrics").contains(&format!("resurge_outage{{topic=\"{}\"}} 1", topic.name)));

        mended.open();
        let server = server.unwrap_or_else(|| Server::at(address, None, true, script));
        let letters = topic.assert_no_loss(0, || server.handled());
        assert_eq!(summaries(&letters), [500, 1500, 2500, 3500, 4500].map(|offset| format!("{offset} exhausted 3")));
        drop((member, server));
        eventually("the port is free", || std::net::TcpStream::connect(address).is_err());
    }
}

#[test]
fn the_good_records_behind_2000_bad_ones_are_reached_and_the_bad_ones_end() {
    for status in [422, 500] {
        let topic = Topic::new(1);
        topic.produce(0..3000);
        let server = Server::start(move |call| ok_if(call.offset >= 2000, status));
        let _member = topic.run(&server, SETTINGS);
        assert_eq!(topic.assert_no_loss(0, || server.handled()).len(), 2000);
    }
}

#[test]
fn a_dead_shard_and_throttling_dead_letter_nothing() {
    let (topic, mended) = (Topic::new(1), Gate::default());
    topic.produce(0..800);
    let is_up = mended.clone();
    let server = Server::start(move |call| match call.offset % 8 {
        0 if !is_up.is_open() => reply(503),
        _ => ok_if(fastrand::bool(), 429),
    });
    let member = topic.run(&server, &format!("[outage]\nprobe = '20ms'\n[retry]\nattempts = 2\n{QUICK}"));
    eventually("the other shards are done", || server.handled().len() == 700);
    assert!(member.status()["guards"][0]["concurrency"].as_u64() < Some(64));
    member.wait_for_log("the handler throttles calls");
    mended.open();
    assert!(topic.assert_no_loss(0, || server.handled()).is_empty());
}
