//! The console: its pages in headless Chromium, and its server as a page meets it.

mod access;
mod changes;
mod listing;
mod pages;

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::support::*;

/// A `resurge console` process, which has read the group and its dead letters.
struct Console {
    process: Member,
    url: String,
    address: String,
    token: String,
}

struct Answer {
    status: u16,
    head: String,
    body: String,
}

impl Console {
    fn start(ops: &Operator, options: &str) -> Self {
        Self::of(ops.start(format!("console --bind 127.0.0.1:0 {options}").trim_end()))
    }

    fn of(process: Member) -> Self {
        process.wait_for_log("open that address");
        let url = process.log().lines().find(|line| line.starts_with("http://")).unwrap().to_owned();
        let (address, token) = url["http://".len()..].split_once("/#token=").unwrap();
        let console = Self { address: address.to_owned(), token: token.to_owned(), url, process };
        console.wait_for("it has read the dead letters", |state| state["letters"]["value"].is_object());
        console
    }

    /// A request with just these headers.
    fn send(&self, line: &str, headers: &[&str], body: &str) -> Answer {
        let (mut stream, mut answer) = (TcpStream::connect(&self.address).unwrap(), String::new());
        let headers = String::from_iter(headers.iter().map(|header| format!("{header}\r\n")));
        let request = format!("{line} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len());
        stream.write_all(request.as_bytes()).unwrap();
        // A refusal that leaves the body unread ends with a reset.
        stream.read_to_string(&mut answer).ok();
        let (head, body) = answer.split_once("\r\n\r\n").unwrap();
        Answer { status: head[9..12].parse().unwrap(), head: head.to_owned(), body: body.to_owned() }
    }

    fn own_headers(&self) -> [String; 2] {
        [format!("Host: {}", self.address), format!("Authorization: Bearer {}", self.token)]
    }

    fn try_call(&self, route: &str, request: &Value) -> Answer {
        let [host, token] = self.own_headers();
        self.send(&format!("POST /api/{route}"), &[&host, &token], &request.to_string())
    }

    #[track_caller]
    fn call(&self, route: &str, request: Value) -> Value {
        let Answer { status, body, .. } = self.try_call(route, &request);
        assert_eq!(status, 200, "{route} {request}: {body}");
        serde_json::from_str(&body).unwrap()
    }

    #[track_caller]
    fn assert_refuses(&self, route: &str, request: Value, expected: u16, words: &str) {
        let Answer { status, body, .. } = self.try_call(route, &request);
        assert!(status == expected && body.contains(words), "{route} gives {status}: {body}");
    }

    #[track_caller]
    fn wait_for(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        let mut state = Value::Null;
        eventually(what, || {
            state = self.call("state", json!({}));
            holds(&state)
        });
        state
    }

    #[track_caller]
    fn wait_for_letters(&self, count: u64) {
        self.wait_for("it has the dead letters", |state| state["letters"]["value"]["total"] == count);
    }

    /// The job, once it has ended or waits for the operator.
    #[track_caller]
    fn settled(&self, mut job: Value) -> Value {
        eventually("the job has settled", || {
            job = self.call("job", json!({ "id": job["id"] }));
            job["stage"] == "planned" || job["stage"] == "ended"
        });
        job
    }

    #[track_caller]
    fn plan(&self, action: Value) -> Value {
        self.settled(self.call("plan", action))
    }

    #[track_caller]
    fn execute(&self, plan: &Value) -> Value {
        self.settled(self.call("execute", json!({ "id": plan["id"] })))
    }

    /// Runs a script of `tests/browser` on the printed address.
    #[track_caller]
    fn browse(&self, script: &str, argument: &str) {
        let output = testbed::browser::node().unwrap().args([script, &self.url, argument]).output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    }
}

/// Takes redriven records. Of the rest, those with even numbers have no price, and the others are void.
fn billing() -> Server {
    Server::start(|call| {
        let number = String::from_utf8_lossy(&call.body).parse::<u64>().unwrap();
        let (error, message) = [("NoPrice", "has no price"), ("Void", "is void")][number as usize % 2];
        match call.header("resurge-redrives") {
            Some(_) => reply(200),
            None => reply(422).header("resurge-error", error).body(format!("order {number} {message}")),
        }
    })
}

/// The numbers of the records that have come to the handler again.
fn redriven(server: &Server) -> Vec<u64> {
    let calls = server.calls().into_iter().filter(|call| call.header("resurge-redrives").is_some());
    let mut numbers = Vec::from_iter(calls.map(|call| String::from_utf8_lossy(&call.body).parse().unwrap()));
    numbers.sort_unstable();
    numbers
}
