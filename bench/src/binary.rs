//! The `resurge` binary, and the limits that it is held to: `wrk`, and the child reading a file.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, BufWriter, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use resurge_core::record::{Delivery, Fetched, Headers, Payload, Source};

use crate::run::{Job, Mark, Process, Run, new_group};

const RUN_TIME_MAX: Duration = Duration::from_secs(1200);

fn child_script() -> PathBuf {
    testbed::root().join("bench/child.py")
}

/// Runs `client` with the URL of a new trivial server.
fn with_server(client: impl FnOnce(&str) -> Result<Run>) -> Result<Run> {
    let mut server = Process(Command::new(std::env::current_exe()?).arg("server").stdout(Stdio::piped()).spawn()?);
    let address =
        BufReader::new(server.0.stdout.take().context("it is piped")?).lines().next().context("no address")??;
    client(&format!("http://{address}/"))
}

/// The JSON that answers an HTTP/1.0 request.
pub fn ask(address: &str, request: &str) -> Option<serde_json::Value> {
    let (mut stream, mut response) = (TcpStream::connect(address).ok()?, String::new());
    stream.write_all(request.as_bytes()).and_then(|()| stream.read_to_string(&mut response)).ok()?;
    serde_json::from_str(response.split_once("\r\n\r\n")?.1).ok()
}

pub fn over_http(job: &Job, batch: usize) -> Result<Run> {
    with_server(|url| consume(job, batch, &["--url", url]))
}

pub fn to_child(job: &Job) -> Result<Run> {
    consume(job, 1, &["--", "python3", &child_script().to_string_lossy()])
}

/// Follows the binary through its status, from the first look that shows progress to the one that shows the end.
fn consume(job: &Job, batch: usize, handler: &[&str]) -> Result<Run> {
    let config = testbed::work_dir().join("bench.toml");
    let topics = format!("retry.topic = '{}'\ndead_letter.topic = '{}'", job.retry_topic(), job.dead_letter_topic());
    fs::write(&config, format!("handler.batch = {batch}\n{topics}"))?;
    let (group, admin) = (new_group(), TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string());
    let mut command = Command::new(std::env::current_exe()?.with_file_name("resurge"));
    command.args(["run", "--log-level", "warn", "--brokers", &job.brokers, "--group", &group, "--topic", &job.topic]);
    command.arg("--config").arg(config);
    let mut resurge = Process(
        command.args(["--listen", &admin, "--concurrency", &job.concurrency.to_string()]).args(handler).spawn()?,
    );
    let handled = || ask(&admin, "GET /status HTTP/1.0\r\n\r\n")?["handled"].as_u64();
    let (mut first, mut count) = (None, 0);
    let has_ended = testbed::process::wait_until(RUN_TIME_MAX, || {
        count = handled().unwrap_or(0);
        first = first.or_else(|| (count > 0).then(|| (Mark::of(resurge.0.id()), count)));
        count >= job.records || !matches!(resurge.0.try_wait(), Ok(None))
    });
    ensure!(has_ended && count == job.records, "{count} of {} records were handled", job.records);
    let (start, before) = first.context("there are records")?;
    let run = Run::between(start, Mark::of(resurge.0.id()), count - before);
    testbed::process::signal(resurge.0.id(), "TERM");
    ensure!(resurge.0.wait()?.success(), "resurge failed");
    crate::data::check_committed(job, &group)?;
    Ok(run)
}

/// `wrk` with as many connections as the binary has calls, sending the same request.
pub fn wrk(job: &Job, size: usize) -> Result<Run> {
    with_server(|url| {
        let mut wrk = Command::new("wrk");
        wrk.args(["--threads", "1", "--duration", "5s", "--connections", &job.concurrency.to_string(), "--script"]);
        let report = testbed::process::output(wrk.arg(testbed::root().join("bench/wrk.lua")).args([
            url,
            "--",
            &size.to_string(),
        ]))?;
        ensure!(!report.contains("Non-2xx") && !report.contains("Socket errors"), "{report}");
        let rate: f64 = report
            .split("Requests/sec:")
            .nth(1)
            .and_then(|rest| rest.split_whitespace().next())
            .context(report.clone())?
            .parse()?;
        Ok(Run { records: rate as u64, seconds: 1.0, ..Run::default() })
    })
}

/// The child alone, reading such lines from a file and answering into a pipe.
pub fn child_alone(job: &Job, size: usize) -> Result<Run> {
    let path = testbed::work_dir().join("lines.jsonl");
    let (mut file, mut line) = (BufWriter::new(File::create(&path)?), Vec::new());
    let source = Arc::new(Source::new("bench", job.topic.as_str().into(), 1, 3));
    let payload = Payload::new(Some(b"key-12345"), Some(&vec![b'a'; size]), &Headers::default());
    for id in 0..job.records {
        let record = Fetched { offset: id as i64 / 12, timestamp: 1_798_761_600_000, payload: payload.clone() };
        line.clear();
        resurge::wire::json::write_record(
            id,
            &Delivery { source: source.clone(), record, attempt: 1, delivery_count: 0 },
            &mut line,
        );
        file.write_all(&line)?;
    }
    file.flush()?;
    let mut child =
        Process(Command::new("python3").arg(child_script()).stdin(File::open(&path)?).stdout(Stdio::piped()).spawn()?);
    let mut answers = BufReader::new(child.0.stdout.take().context("it is piped")?).split(b'\n');
    answers.next();
    let start = Instant::now();
    let records = answers.count() as u64;
    let seconds = start.elapsed().as_secs_f64();
    fs::remove_file(path)?;
    ensure!(records + 1 == job.records, "the child answered {records} lines");
    Ok(Run { records, seconds, ..Run::default() })
}
