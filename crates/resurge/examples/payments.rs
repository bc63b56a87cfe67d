//! Charges payments. A payment that keeps failing ends in `payments-billing-dlt`.

use resurge::{Consumer, Json, Record};

#[derive(serde::Deserialize)]
struct Payment {
    id: String,
    cents: u64,
}

async fn charge(record: Record<Json<Payment>>) -> anyhow::Result<()> {
    let payment = &record.value;
    anyhow::ensure!(payment.cents < 100_000, "the bank declined {}", payment.id);
    println!("charged {} cents for {}", payment.cents, payment.id);
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    Consumer::new("localhost:9092", "billing").topic("payments", charge).run().await?;
    Ok(())
}
