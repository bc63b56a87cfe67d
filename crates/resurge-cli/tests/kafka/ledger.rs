//! The PostgreSQL example, on real PostgreSQL.

use std::collections::BTreeSet;
use std::process::Command;

use rdkafka::Message;
use testbed::postgres::Postgres;

use crate::support::*;

const ACCOUNTS: usize = 10;
const OPENING_CENTS: i64 = 1_000_000;

fn query(database: &Postgres, statements: &str) -> Vec<i64> {
    RUNTIME.block_on(async {
        let (client, connection) = tokio_postgres::connect(&database.url(), tokio_postgres::NoTls).await.unwrap();
        tokio::spawn(connection);
        let rows = client.simple_query(statements).await.unwrap();
        let number = |message: &_| match message {
            tokio_postgres::SimpleQueryMessage::Row(row) => row.get(0)?.parse().ok(),
            _ => None,
        };
        rows.iter().filter_map(number).collect()
    })
}

#[test]
fn balances_come_out_exact_through_kills_and_a_database_restart() {
    let (database, topic) = (Postgres::start().unwrap(), Topic::new(3));
    query(&database, include_str!("../../../resurge/examples/ledger/schema.sql"));
    query(
        &database,
        &format!("INSERT INTO accounts SELECT 'a' || n, {OPENING_CENTS} FROM generate_series(0, {ACCOUNTS} - 1) n"),
    );
    let receipts = format!("{}-receipts", topic.name);
    topic.create(&receipts, 1, &[]);

    let (mut rng, mut balances, mut applied) = (fastrand::Rng::with_seed(1), [OPENING_CENTS; ACCOUNTS], 0);
    // The last of each lot is an overdraft.
    let mut produce = || {
        let transfer = |number| {
            let (from, to) = (rng.usize(..ACCOUNTS), rng.usize(1..ACCOUNTS));
            let (to, cents) =
                ((from + to) % ACCOUNTS, if number == 99 { 100 * OPENING_CENTS } else { rng.i64(1..500) });
            if number < 99 {
                (balances[from], balances[to], applied) = (balances[from] - cents, balances[to] + cents, applied + 1);
            }
            let value = serde_json::json!({ "from": format!("a{from}"), "to": format!("a{to}"), "cents": cents });
            (from as i32 % 3, format!("a{from}"), value.to_string().into_bytes())
        };
        topic.produce_with(&[], (0..100).map(transfer));
    };
    // The long interval leaves effects in the database that Kafka knows nothing of.
    let settings = format!(
        "guarantee = 'exactly-once'\ntransactional_id = '{{group}}'\ncommit_interval = '3s'\nconcurrency = 8\n\
         [retry]\nattempts = 100\n{QUICK}\n[kafka]\n'group.instance.id' = 'only'"
    );
    let program = std::path::Path::new(env!("CARGO_BIN_EXE_resurge")).with_file_name("examples/ledger");
    let start = || {
        topic.start_program(
            Command::new(&program).arg(&topic.name).env("DATABASE_URL", database.url()),
            &topic.brokers,
            &settings,
            "",
        )
    };
    let count = || query(&database, "SELECT count(*) FROM applied")[0];

    let (mut logs, mut was_ahead) = (String::new(), false);
    for round in 0..6 {
        let member = start();
        produce();
        eventually("transfers are applied", || count() >= 99 * round + 60);
        if round == 1 {
            database.crash().unwrap();
            produce();
            member.wait_for_log("verdict=unavailable");
            database.restart().unwrap();
        }
        member.signal("KILL");
        was_ahead |= count() > topic.read(&receipts).len() as i64;
        logs += &member.log();
        // Long enough without a death that no record is suspected of them.
        if round % 2 == 1 {
            let mut member = start();
            topic.wait_until_nothing_waits();
            sleep_ms(5500);
            member.stop();
        }
    }
    assert!(was_ahead, "no kill made a transfer repeat");
    assert!(logs.contains("verdict=transient") && logs.contains("could not serialize"));
    assert_eq!(query(&database, "SELECT cents FROM accounts ORDER BY id"), balances);
    assert_eq!(count(), applied);
    let letters = topic.dead_letters();
    assert!(letters.len() == 7 && letters.iter().all(|letter| letter.get("message").contains("check constraint")));
    let keys = || Vec::from_iter(topic.read(&receipts).iter().map(|receipt| receipt.key().unwrap().to_vec()));
    eventually("each transfer has a receipt", || BTreeSet::from_iter(keys()).len() as i64 == applied);
    assert_eq!(keys().len() as i64, applied);
}
