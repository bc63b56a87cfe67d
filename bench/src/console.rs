//! The console on a full dead-letter topic: how soon it has counted all, and how long a page of its list then takes.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::binary::ask;
use crate::run::{Job, Mark, Process, Run, p99};

const PAGES: usize = 200;

pub fn run(job: &Job) -> Result<Run> {
    let mut command = crate::dlt::resurge(job, &["console", "--bind", "127.0.0.1:0"])?;
    let mut console = Process(command.stdout(Stdio::piped()).spawn()?);
    let (start, mut lines) =
        (Mark::of(console.0.id()), BufReader::new(console.0.stdout.take().context("it is piped")?).lines());
    let url = lines.next().context("it printed no address")??;
    let (address, token) = url.trim_start_matches("http://").split_once("/#token=").context("it has a token")?;
    let call = |route: &str, body: Value| {
        let (body, head) = (body.to_string(), format!("Host: {address}\r\nAuthorization: Bearer {token}"));
        ask(address, &format!("POST /api/{route} HTTP/1.0\r\n{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()))
    };
    let has_all = || call("state", json!({})).is_some_and(|state| state["letters"]["value"]["total"] == job.records);
    ensure!(testbed::process::wait_until(Duration::from_secs(600), has_all), "it didn't count every dead letter");
    let run = Run::between(start, Mark::of(console.0.id()), job.records);
    let (mut before, mut times) = (Value::Null, Vec::new());
    for _ in 0..PAGES {
        let asked = Instant::now();
        let mut page = call("letters", json!({ "before": before })).filter(|page| page["rows"][0].is_object());
        times.push(asked.elapsed().as_secs_f64());
        before = page.as_mut().context("a page has no rows")?["next"].take();
    }
    Ok(Run { p99_seconds: p99(&mut times), peak_bytes: Mark::of(console.0.id()).peak_bytes, ..run })
}
