//! Spring Kafka, from Maven.

use std::process::Command;

use anyhow::Result;

use crate::run::{Job, Run};

/// One run for each number of consumers that the partitions allow.
pub fn run(job: &Job, consumers: &[i32], partitions: i32) -> Result<Vec<Run>> {
    let sources = testbed::root().join("bench/spring");
    let jars = testbed::java::resolve("spring", &sources.join("pom.xml"))?;
    let mut consumers: Vec<_> = consumers.iter().map(|&count| count.min(partitions).to_string()).collect();
    consumers.dedup();
    let mut java = Command::new("java");
    // The collector with the best throughput, and a heap that it needn't grow.
    java.args(["-XX:+UseParallelGC", "-Xms1g", "-Xmx1g", "-cp"])
        .arg(jars.join("*"))
        .arg(sources.join("SpringPeer.java"));
    Run::of(java.args(job.arguments()).arg(consumers.join(",")))
}
