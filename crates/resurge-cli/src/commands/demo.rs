//! `resurge demo`: the real runtime, on an embedded broker, with a handler that fails in every way.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use resurge::time::Human;
use resurge::{Consumer, Delivery, EmbeddedBroker, Failure, Json, Record, Retry, Verdict};
use tokio::sync::mpsc;

const ORDERS: [(&str, &str); 9] = [
    ("ana", r#"{"trouble":"none"}"#),
    ("bo", r#"{"trouble":"blip"}"#),
    ("cy", r#"{"trouble":"slow-bank"}"#),
    ("cy", r#"{"trouble":"none"}"#),
    ("di", r#"{"trouble":"#),
    ("ed", r#"{"trouble":"bug"}"#),
    ("flo", r#"{"trouble":"outage"}"#),
    ("gus", r#"{"trouble":"early"}"#),
    ("hal", r#"{"trouble":"none"}"#),
];

#[derive(serde::Deserialize)]
struct Order {
    trouble: Trouble,
}

#[derive(serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Trouble {
    None,
    Blip,
    SlowBank,
    Bug,
    Outage,
    Early,
}

/// What the handler makes of the `call`th call for an order.
fn charge(order: &Order, call: u32) -> Result<(), Failure> {
    Err(match (&order.trouble, call) {
        (Trouble::Blip, ..=2) => Failure::new("ConnectionReset", "").verdict(Verdict::Transient),
        (Trouble::SlowBank, ..=2) => Failure::new("BankTimeout", ""),
        (Trouble::Bug, _) => Failure::new("UnknownCurrency", ""),
        (Trouble::Outage, ..=2) => Failure::new("LedgerDown", "").verdict(Verdict::Unavailable),
        (Trouble::Early, 1) => {
            Failure::new("NoSuchCustomerYet", "").verdict(Verdict::Later).after(Duration::from_secs(1))
        }
        _ => return Ok(()),
    })
}

struct Line {
    delivery: Delivery,
    text: String,
    is_fate: bool,
}

pub async fn run() -> anyhow::Result<()> {
    let broker = EmbeddedBroker::start(&["orders", "orders-billing-dlt"])?;
    broker.produce("orders", ORDERS)?;
    let mut out = io::stdout();
    writeln!(
        out,
        "{} orders in one partition of an embedded broker. Each gets 4 attempts, backing off from 400ms.\n",
        ORDERS.len()
    )?;

    let (sender, mut lines) = mpsc::unbounded_channel();
    let tell = move |delivery: &Delivery, text: String, is_fate| {
        drop(sender.send(Line { delivery: delivery.clone(), text, is_fate }))
    };
    let (on_call, on_retry, on_dead_letter) = (tell.clone(), tell.clone(), tell);
    let calls = Arc::new(Mutex::new(BTreeMap::<i64, u32>::new()));
    let handler = move |record: Record<Json<Order>>| {
        let call =
            *calls.lock().expect("no call panics").entry(record.offset()).and_modify(|call| *call += 1).or_insert(1);
        let result = charge(&record.value, call);
        std::future::ready(result.inspect(|()| on_call(record.delivery(), format!("handled on call {call}"), true)))
    };
    let consumer = Consumer::new(broker.brokers(), "billing")
        // The embedded broker makes a classic group wait three seconds.
        .kafka("group.protocol", "consumer")
        .retry(Retry::default().attempts(4).initial(Duration::from_millis(400)))
        .topic("orders", handler)
        .on_retry(move |retry| {
            let when = if retry.wait.is_zero() {
                "retrying at once".to_owned()
            } else {
                format!("backing off {}", Human(retry.wait))
            };
            on_retry(
                &retry.incident.delivery,
                format!("{} ({}): {when}", retry.verdict, retry.incident.failure),
                false,
            );
        })
        .on_dead_letter(move |letter| {
            let text = format!("{} ({}): dead-lettered to {}", letter.reason, letter.incident.failure, letter.topic);
            on_dead_letter(&letter.incident.delivery, text, true);
        });

    let mut fates = BTreeMap::new();
    let mut printed = Ok(());
    let print_until_all_have_ended = async {
        let mut start = None;
        while fates.len() < ORDERS.len() && printed.is_ok() {
            let Some(Line { delivery, text, is_fate }) = lines.recv().await else { break };
            let (offset, seconds) =
                (delivery.record.offset, start.get_or_insert_with(Instant::now).elapsed().as_secs_f64());
            let row = format!("offset {offset}  key {:<4} {text}", ORDERS[offset as usize].0);
            printed = writeln!(out, "{seconds:6.2}s  {row}");
            fates.extend(is_fate.then_some((offset, row)));
        }
    };
    consumer.run_until(print_until_all_have_ended).await?;
    printed?;

    writeln!(out, "\nEach record's fate:")?;
    fates.values().try_for_each(|row| writeln!(out, "  {row}"))?;
    writeln!(out, "\nOffset 3 waited for offset 2, which has the same key. No other record waited for another.")?;
    Ok(writeln!(out, "Next: `resurge init` writes a starter file for your own topic.")?)
}
