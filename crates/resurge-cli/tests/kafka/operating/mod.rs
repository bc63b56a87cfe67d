//! Operators' commands, through the binary.

mod incident;
mod manual;
mod monitoring;
mod orders;
mod redrives;
mod stalls;

use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::*;

/// At-least-once, exactly-once and a share group.
const MODES: [&str; 3] = ["", "guarantee = 'exactly-once'", SHARE];

/// A webhook, and the table that names it.
fn webhook() -> (Server, String) {
    let server = Server::start(|_| reply(200));
    let table = format!("[alert]\nwebhook = '{}hooks/secret-in-path'", server.url);
    (server, table)
}

fn alerts(webhook: &Server) -> Vec<Value> {
    webhook.calls().iter().map(|call| serde_json::from_slice(&call.body).unwrap()).collect()
}

#[track_caller]
fn wait_for_alert(webhook: &Server, kind: &str, words: &str) {
    let is_it = |alert: &Value| alert["kind"] == kind && alert["text"].as_str().unwrap().contains(words);
    eventually(&format!("the alert {kind} says {words:?}"), || alerts(webhook).iter().any(is_it));
}

fn is_redriven(call: &Call) -> bool {
    call.header("resurge-redrives").is_some()
}
