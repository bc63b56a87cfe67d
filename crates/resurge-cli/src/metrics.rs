//! The metrics, declared in one list. No label takes record data.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge, Histogram};
use prometheus_client::registry::Registry;
use resurge::{Extent, GuardStatus, LATENCY_BOUNDS, PartitionStatus, Status};

type Sample = (Vec<(&'static str, String)>, u64);

struct Metric {
    name: &'static str,
    kind: MetricType,
    help: &'static str,
    samples: fn(&Status) -> Vec<Sample>,
}

const fn metric(
    name: &'static str,
    kind: MetricType,
    help: &'static str,
    samples: fn(&Status) -> Vec<Sample>,
) -> Metric {
    Metric { name, kind, help, samples }
}

const METRICS: &[Metric] = &[
    metric("resurge_calls", Counter, "Handler calls that ended, by verdict.", |status| by("verdict", &status.calls)),
    metric("resurge_call_duration_seconds", Histogram, "How long handler calls took.", |_| Vec::new()),
    metric("resurge_handled", Counter, "Records that ended handled.", |status| one(status.handled)),
    metric("resurge_dead_letters", Counter, "Confirmed dead letters, by reason.", |status| {
        by("reason", &status.dead_letters)
    }),
    metric("resurge_skipped", Counter, "Records dropped by give_up or an operator, with no dead letter.", |status| {
        one(status.skipped)
    }),
    metric(
        "resurge_offsets_lost",
        Counter,
        "Offsets deleted before they were read.",
        |status| one(status.offsets_lost),
    ),
    metric("resurge_parked_lost", Counter, "Parked records that someone deleted from a retry topic.", |status| {
        one(status.parked_lost)
    }),
    metric("resurge_commit_failures", Counter, "Commits that failed.", |status| one(status.commit_failures)),
    metric("resurge_write_failures", Counter, "Writes that failed, each sent again.", |status| {
        one(status.write_failures)
    }),
    metric("resurge_transactions", Counter, "Transactions that were committed.", |status| one(status.transactions)),
    metric(
        "resurge_transaction_errors",
        Counter,
        "Errors of transactions that were recovered from, by kind.",
        |status| by("kind", &status.transaction_errors),
    ),
    metric("resurge_acknowledgements", Counter, "Acknowledgements sent to a share group, by kind.", |status| {
        status.share.iter().flat_map(|share| by("kind", &share.acknowledged)).collect()
    }),
    metric("resurge_acknowledgement_failures", Counter, "Acknowledgements that failed, each a redelivery.", |status| {
        status.share.iter().flat_map(|share| one(share.acknowledgement_failures)).collect()
    }),
    metric("resurge_redelivered", Counter, "Records that a share group delivered again.", |status| {
        status.share.iter().flat_map(|share| one(share.redelivered)).collect()
    }),
    metric("resurge_memory_bytes", Gauge, "Memory taken by records and writes.", |status| {
        one(status.memory_bytes as u64)
    }),
    metric("resurge_lag", Gauge, "Source records that wait for their first turn, by partition.", |status| {
        extents(status, |it| Some(it.records))
    }),
    metric("resurge_lag_age_seconds", Gauge, "The age of the oldest of those, by partition.", |status| {
        extents(status, |it| Some(it.age_ms / 1000))
    }),
    metric(
        "resurge_retention_left_seconds",
        Gauge,
        "Time until retention.ms overtakes the oldest unfinished record, by partition.",
        |status| extents(status, |it| Some(it.retention_left_ms? / 1000)),
    ),
    metric("resurge_running", Gauge, "Calls under way, by partition.", |status| each(status, |it| it.running)),
    metric("resurge_waiting", Gauge, "Records that wait in place for a retry, by partition.", |status| {
        each(status, |it| it.waiting)
    }),
    metric("resurge_parked", Gauge, "Records in the retry topic, by partition.", |status| each(status, |it| it.parked)),
    metric("resurge_overdue", Gauge, "Retries that were due over 5 s ago, by partition.", |status| {
        each(status, |it| it.overdue)
    }),
    metric("resurge_paused", Gauge, "1 while an operator has paused the partition.", |status| {
        each(status, |it| it.paused.into())
    }),
    metric("resurge_stalled", Gauge, "1 once work has stood still for 10 s, by topic.", |status| {
        guards(status, |guard| status.stalls.iter().any(|stall| stall.topic == guard.topic).into())
    }),
    metric("resurge_outage", Gauge, "1 while the outage guard is open, by topic.", |status| {
        guards(status, |it| it.outage_ms.is_some().into())
    }),
    metric("resurge_over_limit", Gauge, "1 once dead_letter.limit has paused the topic.", |status| {
        guards(status, |it| it.over_limit.into())
    }),
    metric("resurge_concurrency", Gauge, "The most calls that the guard allows now, by topic.", |status| {
        guards(status, |it| it.concurrency as u64)
    }),
    metric("resurge_held", Gauge, "Records held for an operator, by partition.", |status| each(status, |it| it.held)),
    metric("resurge_unfinished", Gauge, "Records in memory that are not finished, by partition.", |status| {
        each(status, |it| it.unfinished)
    }),
];

fn one(value: u64) -> Vec<Sample> {
    vec![(Vec::new(), value)]
}

fn by(label: &'static str, values: &std::collections::BTreeMap<String, u64>) -> Vec<Sample> {
    values.iter().map(|(name, &value)| (vec![(label, name.clone())], value)).collect()
}

fn guards(status: &Status, value: impl Fn(&GuardStatus) -> u64) -> Vec<Sample> {
    status.guards.iter().map(|guard| (vec![("topic", guard.topic.clone())], value(guard))).collect()
}

fn labels(partition: &PartitionStatus) -> Vec<(&'static str, String)> {
    vec![("topic", partition.topic.clone()), ("partition", partition.partition.to_string())]
}

fn extents(status: &Status, value: fn(Extent) -> Option<u64>) -> Vec<Sample> {
    status.partitions.iter().filter_map(|partition| Some((labels(partition), value(partition.lag?)?))).collect()
}

fn each(status: &Status, value: fn(&PartitionStatus) -> usize) -> Vec<Sample> {
    status.partitions.iter().map(|partition| (labels(partition), value(partition) as u64)).collect()
}

#[derive(Debug)]
struct Snapshot(Status);

impl Collector for Snapshot {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        for metric in METRICS {
            let mut family = encoder.encode_descriptor(metric.name, metric.help, None, metric.kind)?;
            if let (Histogram, latency) = (metric.kind, &self.0.latency) {
                let bounds = LATENCY_BOUNDS.iter().map(|&millis| millis as f64 / 1000.0).chain([f64::MAX]);
                let (buckets, seconds) =
                    (Vec::from_iter(bounds.zip(latency.buckets)), latency.total_micros as f64 / 1e6);
                family.encode_histogram::<NoLabelSet>(seconds, latency.buckets.iter().sum(), &buckets, None)?;
            }
            for (labels, value) in (metric.samples)(&self.0) {
                let encode = |sample: &mut prometheus_client::encoding::MetricEncoder<'_>| match metric.kind {
                    Counter => sample.encode_counter::<NoLabelSet, _, u64>(&value, None),
                    _ => sample.encode_gauge(&(value as i64)),
                };
                if labels.is_empty() { encode(&mut family) } else { encode(&mut family.encode_family(&labels)?) }?;
            }
        }
        Ok(())
    }
}

/// `status` in Prometheus's text format.
pub fn render(status: Status) -> String {
    let (mut registry, mut text) = (Registry::default(), String::new());
    registry.register_collector(Box::new(Snapshot(status)));
    prometheus_client::encoding::prometheus_text::encode(&mut text, &registry).expect("a string takes any text");
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_docs_list_every_metric() {
        let docs = include_str!("../../../docs/monitoring.md");
        for Metric { name, kind, help, .. } in METRICS {
            let row = format!("| `{name}{}` | {help} |", if matches!(kind, Counter) { "_total" } else { "" });
            assert!(docs.contains(&row), "docs/monitoring.md lacks:\n{row}");
        }
    }

    #[test]
    fn the_rules_and_the_dashboard_use_only_metrics_that_exist() {
        let files =
            [include_str!("../../../monitoring/alerts.yml"), include_str!("../../../monitoring/dashboard.json")];
        let words =
            files.iter().flat_map(|text| text.split(|letter: char| !letter.is_ascii_lowercase() && letter != '_'));
        let used = Vec::from_iter(words.filter(|word| word.starts_with("resurge_")));
        assert!(used.len() > 20);
        for name in used {
            let declared = name.trim_end_matches("_total").trim_end_matches("_bucket");
            assert!(METRICS.iter().any(|metric| metric.name == declared), "{name}");
        }
    }
}
