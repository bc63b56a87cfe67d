//! Transfers between accounts in PostgreSQL, each applied once, with one receipt each.
//!
//! Kafka's transaction covers the receipt and the offset. It can't cover the database, and after a crash the handler is
//! called again. So the handler stores the record's idempotency key in the database transaction that has its effect.

use std::time::Duration;

use deadpool_postgres::{Manager, Pool, Runtime};
use resurge::{Consumer, Failure, Json, Output, Policy, Record, Verdict};
use tokio_postgres::error::SqlState;
use tokio_postgres::{IsolationLevel, NoTls};

#[derive(serde::Deserialize, serde::Serialize)]
struct Transfer {
    from: String,
    to: String,
    cents: u32,
}

async fn transfer(pool: Pool, record: Record<Json<Transfer>>) -> anyhow::Result<Output> {
    let (Transfer { from, to, cents }, key) = (&*record.value, record.idempotency_key());
    let mut client = pool.get().await?;
    let transaction = client.build_transaction().isolation_level(IsolationLevel::Serializable).start().await?;
    let is_new = transaction.execute("INSERT INTO applied VALUES ($1) ON CONFLICT DO NOTHING", &[&key]).await? == 1;
    if is_new {
        let mut changes = [(from, -i64::from(*cents)), (to, i64::from(*cents))];
        // In one order everywhere, so that two transfers can't deadlock.
        changes.sort();
        for (account, change) in changes {
            if transaction.execute("UPDATE accounts SET cents = cents + $2 WHERE id = $1", &[account, &change]).await?
                == 0
            {
                return Err(Failure::new("UnknownAccount", "no such account").verdict(Verdict::Invalid).into());
            }
        }
    }
    transaction.commit().await?;
    // Even if the effect was there already: the receipt of that call was lost with its Kafka transaction.
    Ok(Output::to(format!("{}-receipts", record.topic())).key(key).json(&*record.value)?)
}

fn classify(error: &tokio_postgres::Error) -> Option<Verdict> {
    match error.code().map(SqlState::code) {
        // A serialization failure or a deadlock. Another try is likely to succeed.
        Some("40001" | "40P01") => Some(Verdict::Transient),
        // A constraint is violated, as by an overdraft, or a value can't be stored.
        Some(code) if code.starts_with("23") || code.starts_with("22") => Some(Verdict::Invalid),
        // The connection is lost, or the server is out of resources, starting or stopping.
        Some(code) if ["08", "53", "57"].iter().any(|class| code.starts_with(class)) => Some(Verdict::Unavailable),
        None => Some(Verdict::Unavailable),
        Some(_) => None,
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_ansi(false).with_writer(std::io::stderr).init();
    let url = std::env::var("DATABASE_URL")
        .map_err(|_| anyhow::anyhow!("set DATABASE_URL to postgres://USER@HOST/DATABASE"))?;
    let pool = Pool::builder(Manager::new(url.parse()?, NoTls)).runtime(Runtime::Tokio1);
    let pool = pool.max_size(8).create_timeout(Some(Duration::from_secs(5))).build()?;
    let topic = std::env::args().nth(1).unwrap_or("transfers".to_owned());
    let consumer = Consumer::from_file("resurge.toml")?.policy(Policy::default().on(classify));
    Ok(consumer.topic(topic, move |record| transfer(pool.clone(), record)).run().await?)
}
