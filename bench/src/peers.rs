//! The Java peers, from Maven: Spring Kafka, and Confluent's Parallel Consumer.

use std::process::Command;

use anyhow::Result;
use testbed::process::output;

use crate::run::{Job, Run};

/// The collector with the best throughput, and a heap that it needn't grow.
const FAST: [&str; 3] = ["-XX:+UseParallelGC", "-Xms1g", "-Xmx1g"];

/// The smallest collector, and a heap that is ample for a thousand records a second.
const SMALL: [&str; 2] = ["-XX:+UseSerialGC", "-Xmx64m"];

/// A JVM that runs `class` of the directory `peer`. It is compiled beforehand, or the compiler would count as its memory.
fn java(peer: &str, class: &str, options: &[&str], job: &Job) -> Result<Command> {
    let (bench, classes) = (testbed::root().join("bench"), testbed::work_dir().join("peer-classes"));
    let jars = testbed::java::resolve(peer, &bench.join(peer).join("pom.xml"))?.join("*");
    let mut javac = Command::new("javac");
    javac.current_dir(bench).args(["-proc:none", "-cp"]).arg(&jars).arg("-d").arg(&classes);
    output(javac.args(["Job.java", "Meter.java", &format!("{peer}/{class}.java")]))?;
    let mut java = Command::new("java");
    java.args(options).arg("-cp").arg(std::env::join_paths([jars, classes])?).arg(class).args(job.arguments());
    Ok(java)
}

/// One run for each number of consumers that the partitions allow.
pub fn spring(job: &Job, consumers: &[i32], partitions: i32) -> Result<Vec<Run>> {
    let mut consumers: Vec<_> = consumers.iter().map(|&count| count.min(partitions).to_string()).collect();
    consumers.dedup();
    Run::of(java("spring", "SpringPeer", &FAST, job)?.arg(consumers.join(",")))
}

/// Spring's side of a run at a steady rate.
pub fn small_spring(job: &Job) -> Result<Command> {
    java("spring", "SteadyPeer", &SMALL, job)
}

pub fn parallel_consumer(job: &Job) -> Result<Vec<Run>> {
    Run::of(&mut java("parallel", "ParallelPeer", &FAST, job)?)
}
