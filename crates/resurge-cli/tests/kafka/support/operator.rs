use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use super::*;

/// A shell in a directory with the group's `resurge.toml`.
pub struct Operator(pub TempDir);

impl Topic {
    pub fn operator(&self, server: &Server, settings: &str) -> Operator {
        Operator(self.configure(&self.brokers, settings, &format!("url = '{}'", server.url)))
    }
}

impl Operator {
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_resurge"));
        command.args(line.split(' ')).env("RESURGE_CONFIG", self.path("resurge.toml")).current_dir(&self.0);
        command
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn start(&self, line: &str) -> Member {
        Member::spawn(&mut self.command(line), TempDir::new().unwrap())
    }

    /// The exit code, stdout and stderr.
    pub fn try_run(&self, line: &str) -> (i32, String, String) {
        let output = self.command(line).output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(!(stdout.clone() + &stderr).contains(|it: char| it.is_control() && it != '\n'), "{line}: {stdout:?}");
        (output.status.code().unwrap(), stdout, stderr)
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        let (code, stdout, stderr) = self.try_run(line);
        assert_eq!(code, 0, "{line}: {stdout}{stderr}");
        stdout
    }

    #[track_caller]
    pub fn assert_prints(&self, line: &str, parts: &[&str]) {
        let printed = self.run(line);
        assert!(parts.iter().all(|part| printed.contains(part)), "{line} lacks one of {parts:?}:\n{printed}");
    }

    #[track_caller]
    pub fn assert_fails(&self, line: &str, words: &str) {
        let (code, stdout, stderr) = self.try_run(line);
        assert!(code == 1 && (stdout.clone() + &stderr).contains(words), "{line} ends with {code}: {stdout}{stderr}");
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{line} --json"))).unwrap()
    }

    #[track_caller]
    pub fn wait_for_state(&self, state: &str) -> Value {
        let mut status = Value::Null;
        let has_come = testbed::process::wait_until(PATIENCE, || {
            sleep_ms(200);
            status = self.json("status");
            status["state"] == state
        });
        assert!(has_come, "it never became {state}: {status:#}");
        status
    }

    /// The counts of dead letters: all, and those that are open, redriven, failed again and discarded.
    pub fn tally(&self, options: &str) -> [u64; 5] {
        let summary = self.json(format!("dlt summary {options}").trim_end());
        ["total", "open", "redriven", "failed_again", "discarded"].map(|name| summary[name].as_u64().unwrap())
    }

    #[track_caller]
    pub fn wait_for_letters(&self, count: u64) {
        eventually("the dead letters are there", || {
            sleep_ms(200);
            self.tally("")[0] == count
        });
    }
}
