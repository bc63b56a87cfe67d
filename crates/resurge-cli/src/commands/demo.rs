//! `resurge demo`: the real runtime, on an embedded broker, with a handler that fails in every way.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Context;
use resurge::time::Human;
use resurge::{Consumer, EmbeddedBroker, Failure, Json, Outage, Record, Retry, Verdict};
use tokio::sync::mpsc;

const ORDERS: [(&str, &str); 9] = [
    ("ana", r#"{"trouble":"none"}"#),
    ("bo", r#"{"trouble":"blip"}"#),
    ("cy", r#"{"trouble":"slow-bank"}"#),
    ("cy", r#"{"trouble":"none"}"#),
    ("di", r#"{"trouble":"#),
    ("ed", r#"{"trouble":"bug"}"#),
    ("flo", r#"{"trouble":"busy"}"#),
    ("gus", r#"{"trouble":"early"}"#),
    ("gus", r#"{"trouble":"none"}"#),
];

/// These come once the others have ended, and meet a ledger that is down.
const LATE_ORDERS: usize = 200;

const OUTAGE: Duration = Duration::from_millis(1500);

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
    Busy,
    Early,
}

/// What the handler makes of the `call`th call for an order.
fn charge(order: &Order, call: u32) -> Result<(), Failure> {
    Err(match (&order.trouble, call) {
        (Trouble::Blip, ..=2) => Failure::new("ConnectionReset", "").verdict(Verdict::Transient),
        (Trouble::SlowBank, ..=2) => Failure::new("BankTimeout", ""),
        (Trouble::Bug, _) => Failure::new("UnknownCurrency", ""),
        (Trouble::Busy, ..=2) => Failure::new("BankBusy", "").verdict(Verdict::Unavailable),
        (Trouble::Early, 1) => {
            Failure::new("NoSuchCustomerYet", "").verdict(Verdict::Later).after(Duration::from_secs(2))
        }
        _ => return Ok(()),
    })
}

enum News {
    Step(i64, String),
    Fate(i64, String),
    Outage(String),
}

/// A consumer whose handler and hooks tell what happens.
fn consumer(brokers: &str, news: mpsc::UnboundedSender<News>) -> Consumer {
    let tell = move |item| drop(news.send(item));
    let (on_call, on_retry, on_dead_letter, on_outage) = (tell.clone(), tell.clone(), tell.clone(), tell);
    let (calls, down_since) = (Mutex::new(BTreeMap::<i64, u32>::new()), OnceLock::new());
    let handler = move |record: Record<Json<Order>>| {
        let offset = record.offset();
        let call = *calls.lock().expect("no call panics").entry(offset).and_modify(|call| *call += 1).or_insert(1);
        let is_down = offset >= ORDERS.len() as i64 && down_since.get_or_init(Instant::now).elapsed() < OUTAGE;
        let result = if is_down { Err(Failure::new("LedgerDown", "")) } else { charge(&record.value, call) };
        std::future::ready(result.inspect(|()| on_call(News::Fate(offset, format!("handled on call {call}")))))
    };
    Consumer::new(brokers, "billing")
        // The embedded broker makes a classic group wait three seconds.
        .kafka("group.protocol", "consumer")
        .retry(Retry::default().attempts(4).initial(Duration::from_millis(400)).park_after(Duration::from_secs(1)))
        .concurrency(8)
        .settings(|settings| settings.outage.probe = Duration::from_millis(400))
        .topic("orders", handler)
        .on_retry(move |retry| {
            let when = match (retry.wait, retry.is_parked) {
                (Duration::ZERO, _) => "retrying at once".to_owned(),
                (wait, true) => format!("parked in orders-billing-retry for {}", Human(wait)),
                (wait, false) => format!("backing off {}", Human(wait)),
            };
            let text = format!("{} ({}): {when}", retry.verdict, retry.incident.failure);
            on_retry(News::Step(retry.incident.delivery.record.offset, text));
        })
        .on_dead_letter(move |letter| {
            let text = format!("{} ({}): dead-lettered to {}", letter.reason, letter.incident.failure, letter.topic);
            on_dead_letter(News::Fate(letter.incident.delivery.record.offset, text));
        })
        .on_outage(move |outage| match outage {
            Outage::Began(_, failure) => on_outage(News::Outage(format!(
                "every key fails ({failure}): an outage, so only probes run and no attempt is used"
            ))),
            Outage::Ended(_, lasted) => {
                on_outage(News::Outage(format!("a probe succeeds after {}, and calls ramp up", Human(*lasted))))
            }
            _ => {}
        })
}

struct Narrator {
    news: mpsc::UnboundedReceiver<News>,
    start: Option<Instant>,
}

impl Narrator {
    async fn next(&mut self) -> anyhow::Result<(f64, News)> {
        let item = self.news.recv().await.context("the consumer has ended")?;
        Ok((self.start.get_or_insert_with(Instant::now).elapsed().as_secs_f64(), item))
    }

    async fn tell_of_orders(&mut self, out: &mut impl Write) -> anyhow::Result<()> {
        let count = ORDERS.len();
        writeln!(
            out,
            "{count} orders in one partition of an embedded broker. Each gets 4 attempts, backing off from 400ms."
        )?;
        writeln!(out, "A wait of over 1s is parked in the retry topic.\n")?;
        let mut fates = BTreeMap::new();
        while fates.len() < count {
            let (seconds, item) = self.next().await?;
            let (News::Step(offset, text) | News::Fate(offset, text)) = &item else { continue };
            let row = format!("offset {offset}  key {:<4} {text}", ORDERS[*offset as usize].0);
            writeln!(out, "{seconds:6.2}s  {row}")?;
            fates.extend(matches!(item, News::Fate(..)).then_some((*offset, row)));
        }
        writeln!(out, "\nEach record's fate:")?;
        fates.values().try_for_each(|row| writeln!(out, "  {row}"))?;
        Ok(writeln!(
            out,
            "\nOffsets 3 and 8 each waited for the earlier record of their key. No other waited for another."
        )?)
    }

    async fn tell_of_outage(&mut self, out: &mut impl Write) -> anyhow::Result<()> {
        writeln!(out, "\nNow {LATE_ORDERS} more orders arrive, and the ledger is down for {}.\n", Human(OUTAGE))?;
        let (mut failures, mut handled, mut dead_letters) = (0, 0, 0);
        while handled + dead_letters < LATE_ORDERS {
            match self.next().await? {
                (_, News::Step(..)) => failures += 1,
                (_, News::Fate(_, text)) if text.starts_with("handled") => handled += 1,
                (_, News::Fate(..)) => dead_letters += 1,
                (seconds, News::Outage(text)) => writeln!(out, "{seconds:6.2}s  {text}")?,
            }
        }
        Ok(writeln!(
            out,
            "\n{failures} calls failed. Then {handled} orders were handled, with {dead_letters} dead letters."
        )?)
    }
}

pub async fn run() -> anyhow::Result<()> {
    let broker = EmbeddedBroker::start(&["orders", "orders-billing-retry", "orders-billing-dlt"])?;
    broker.produce("orders", ORDERS)?;
    let ((sender, news), mut out, mut told) = (mpsc::unbounded_channel(), io::stdout(), Ok(()));
    let story = async {
        let mut narrator = Narrator { news, start: None };
        narrator.tell_of_orders(&mut out).await?;
        let keys: Vec<_> = (0..LATE_ORDERS).map(|number| format!("customer-{number}")).collect();
        broker.produce("orders", keys.iter().map(|key| (key.as_str(), ORDERS[0].1)))?;
        narrator.tell_of_outage(&mut out).await
    };
    consumer(broker.brokers(), sender).run_until(async { told = story.await }).await?;
    told?;
    Ok(writeln!(out, "Next: `resurge init` writes a starter file for your own topic.")?)
}
