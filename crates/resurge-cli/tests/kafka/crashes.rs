//! A record that kills the process which handles it.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use resurge::{Consumer, Record};
use tempfile::NamedTempFile;

use crate::support::*;

fn handled(file: &Path) -> Vec<(i32, i64)> {
    fs::read_to_string(file).unwrap().lines().map(|offset| (0, offset.parse().unwrap())).collect()
}

#[track_caller]
fn assert_only_record_50_is_dead_lettered(topic: &Topic, file: &Path, error: &str) {
    let letters = topic.assert_no_loss(0, || handled(file));
    let facts: Vec<_> =
        letters.iter().map(|letter| ["offset", "reason", "error"].map(|name| letter.get(name))).collect();
    assert_eq!(facts, [["50", "crash", error]]);
}

/// What the test below runs in a process of its own.
fn consume_and_abort(arguments: &str) {
    let [brokers, topic, file] = arguments.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!("{arguments}") };
    let file = File::options().append(true).open(file).unwrap();
    let handle = move |record: Record| {
        if record.offset() == 50 {
            std::process::abort();
        }
        std::future::ready((&file).write_all(format!("{}\n", record.offset()).as_bytes()))
    };
    let consumer = Consumer::new(brokers, topic).concurrency(8).topic(topic, handle);
    let consumer = consumer.kafka("session.timeout.ms", "2000").kafka("heartbeat.interval.ms", "200");
    RUNTIME.block_on(consumer.run()).unwrap();
}

#[test]
fn a_record_that_aborts_the_librarys_process_is_dead_lettered_after_five_restarts() {
    if let Ok(arguments) = std::env::var("CONSUME_AND_ABORT") {
        return consume_and_abort(&arguments);
    }
    let (topic, file) = (Topic::new(1), NamedTempFile::new().unwrap());
    topic.produce(0..100);
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.arg("a_record_that_aborts_the_librarys_process").stdout(Stdio::null()).stderr(Stdio::null());
    command.env("CONSUME_AND_ABORT", format!("{} {} {}", topic.brokers, topic.name, file.path().display()));
    let mut restarts = 0;
    loop {
        let mut child = Killed(command.spawn().unwrap());
        let is_over = || topic.committed() == [100] && topic.parked() == 0;
        eventually("it dies or ends", || child.0.try_wait().unwrap().is_some() || is_over());
        if is_over() {
            break;
        }
        restarts += 1;
        assert!(restarts <= 5);
    }
    assert_only_record_50_is_dead_lettered(&topic, file.path(), "ProcessDied");
}

struct Killed(std::process::Child);

impl Drop for Killed {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

#[test]
fn a_record_that_kills_the_child_is_dead_lettered_and_the_others_use_no_attempt() {
    let (topic, file) = (Topic::new(1), NamedTempFile::new().unwrap());
    topic.produce(0..100);
    let script = "import sys, json, os\n\
        for line in sys.stdin:\n record = json.loads(line)\n record['offset'] != 50 or os.abort()\n \
        print(record['offset'], file=open(sys.argv[1], 'a'), flush=True)\n \
        print(json.dumps({'id': record['id'], 'verdict': 'ok'}), flush=True)";
    let handler = format!("command = ['python3', '-c', {script:?}, {:?}]", file.path());
    let _member = topic.run_with(&format!("concurrency = 8\n[retry]\nattempts = 1\n{QUICK}"), &handler);
    assert_only_record_50_is_dead_lettered(&topic, file.path(), "HandlerExited");
}

/// An HTTP service that writes down each offset, and dies instead where the Python condition `dies` holds.
struct Service(Command, Option<Killed>);

impl Service {
    fn new(port: u16, dies: &str, file: &Path) -> Self {
        let script = format!(
            "import http.server as h, os, sys, time\n\
            class Handler(h.BaseHTTPRequestHandler):\n def do_POST(self):\n  offset = self.headers['resurge-offset']\n  \
            self.rfile.read(int(self.headers['content-length']))\n  time.sleep(0.02)\n  {dies} and os._exit(1)\n  \
            print(offset, file=open(sys.argv[1], 'a'), flush=True)\n  self.send_response(204)\n  self.end_headers()\n\
            h.ThreadingHTTPServer.request_queue_size = 64\n\
            h.ThreadingHTTPServer(('127.0.0.1', {port}), Handler).serve_forever()"
        );
        let mut command = Command::new("python3");
        command.args(["-c", &script]).arg(file).stderr(Stdio::null());
        Self(command, None)
    }

    /// Starts it unless it runs, and returns whether it had to.
    fn revive(&mut self) -> bool {
        let is_dead = self.1.as_mut().is_none_or(|service| service.0.try_wait().unwrap().is_some());
        if is_dead {
            self.1 = Some(Killed(self.0.spawn().unwrap()));
        }
        is_dead
    }
}

#[test]
fn a_record_that_kills_the_http_service_is_dead_lettered_and_no_other() {
    let (topic, file) = (Topic::new(1), NamedTempFile::new().unwrap());
    topic.produce(0..100);
    let mut service = Service::new(19181, "offset == '50'", file.path());
    service.revive();
    let settings = format!("concurrency = 8\n[outage]\nprobe = '100ms'\n[retry]\n{QUICK}");
    let _member = topic.run_with(&settings, "url = 'http://127.0.0.1:19181/'");
    eventually("all have ended", || !service.revive() && topic.committed() == [100]);
    assert_only_record_50_is_dead_lettered(&topic, file.path(), "ConnectionReset");
}

#[test]
fn a_bad_deploy_that_makes_the_http_service_die_on_every_record_dead_letters_nothing() {
    let (topic, file) = (Topic::new(1), NamedTempFile::new().unwrap());
    topic.produce(0..2);
    let (mut service, mut starts) = (Service::new(19182, "True", file.path()), 0);
    let _member = topic.run_with(&format!("[retry]\nattempts = 3\n{QUICK}"), "url = 'http://127.0.0.1:19182/'");
    eventually("it has died more often than they have attempts", || {
        starts += usize::from(service.revive());
        starts > 10
    });
    assert_eq!(topic.dead_letters().len(), 0);
}

#[test]
fn a_bad_deploy_that_makes_the_child_die_on_every_record_is_an_outage() {
    let (topic, switch) = (Topic::new(1), NamedTempFile::new().unwrap());
    topic.produce(0..5);
    let script = "import sys, json\n\
        for line in sys.stdin:\n open(sys.argv[1]).read() == '' or sys.exit(3)\n \
        print(json.dumps({'id': json.loads(line)['id'], 'verdict': 'ok'}), flush=True)";
    let handler = format!("command = ['python3', '-c', {script:?}, {:?}]", switch.path());
    let member = topic.run_with(&format!("[retry]\nattempts = 2\n{QUICK}"), &handler);
    topic.wait_for_lag_0();
    fs::write(&switch, "bad").unwrap();
    topic.produce(0..3);
    eventually("it has died on each twice", || member.log().matches("the handler ended").count() >= 7);
    fs::write(&switch, "").unwrap();
    topic.wait_until_nothing_waits();
    assert_eq!((member.status()["handled"].as_u64(), topic.dead_letters().len()), (Some(8), 0));
}
