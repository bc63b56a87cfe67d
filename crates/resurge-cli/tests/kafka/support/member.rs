use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use super::*;

/// A `resurge run` process. It is killed when dropped.
pub struct Member {
    child: Child,
    dir: TempDir,
}

/// A `[kafka]` table under which a killed member is noticed soon.
pub const SHORT_SESSION: &str = "[kafka]\n'session.timeout.ms' = 6000\n'heartbeat.interval.ms' = 200";
pub const SHARE: &str = "group_type = 'share'\nordering = 'none'";
pub const KIP_848: &str = "[kafka]\n'group.protocol' = 'consumer'";

impl Topic {
    /// Runs a member with an HTTP handler. `settings` starts at the top level.
    pub fn run(&self, server: &Server, settings: &str) -> Member {
        self.run_with(settings, &format!("url = '{}'", server.url))
    }

    /// Runs a member with this `[handler]` table.
    pub fn run_with(&self, settings: &str, handler: &str) -> Member {
        self.run_at(&self.brokers, settings, handler)
    }

    pub fn run_at(&self, brokers: &str, settings: &str, handler: &str) -> Member {
        self.start(&["run"], brokers, settings, handler)
    }

    /// Starts the binary with these arguments. What it prints joins its log.
    pub fn start(&self, arguments: &[&str], brokers: &str, settings: &str, handler: &str) -> Member {
        self.start_program(Command::new(env!("CARGO_BIN_EXE_resurge")).args(arguments), brokers, settings, handler)
    }

    /// Starts a program that reads `resurge.toml`.
    pub fn start_program(&self, command: &mut Command, brokers: &str, settings: &str, handler: &str) -> Member {
        let (name, dir) = (&self.name, TempDir::new().unwrap());
        let config = format!(
            "brokers = '{brokers}'\ngroup = '{name}'\ntopics = ['{name}']\n{settings}\n\
             [handler]\n{handler}\n[admin]\nlisten = '127.0.0.1:0'\n"
        );
        fs::write(dir.path().join("resurge.toml"), config).unwrap();
        let log = File::create(dir.path().join("log")).unwrap();
        command.current_dir(&dir).stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
        Member { child: command.spawn().unwrap(), dir }
    }
}

impl Member {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.dir.path().join("log")).unwrap()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        eventually(&format!("the log has {text:?}"), || self.log().contains(text));
    }

    /// The body of an admin endpoint.
    pub fn get(&self, path: &str) -> String {
        self.wait_for_log("serving /metrics");
        let log = self.log();
        let mut stream = TcpStream::connect(log.split("address=").nth(1).unwrap().lines().next().unwrap()).unwrap();
        write!(stream, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        response.split_once("\r\n\r\n").unwrap().1.to_owned()
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&self.get("/status")).unwrap_or_default()
    }

    pub fn owned(&self) -> usize {
        self.status()["partitions"].as_array().map_or(0, Vec::len)
    }

    pub fn signal(&self, name: &str) {
        assert!(testbed::process::signal(self.pid(), name));
        // Its threads run on until one of them has taken the signal.
        eventually("it has stopped", || name != "STOP" || testbed::process::is_stopped(self.pid()));
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    #[track_caller]
    pub fn exit_code(&mut self) -> i32 {
        eventually("it exits", || self.has_ended());
        let status = self.child.wait().unwrap();
        status.code().unwrap_or_else(|| panic!("member {} ended with {status}", self.pid()))
    }

    /// Sends SIGTERM and waits for a clean exit.
    #[track_caller]
    pub fn stop(&mut self) {
        self.wait_for_log("joining the group");
        self.signal("TERM");
        assert_eq!(self.exit_code(), 0);
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log
                .lines()
                .filter(|line| !line.contains("INFO re") && !line.contains("WARN dead-lettered"))
                .map(|line| &line[..line.floor_char_boundary(300)])
                .collect();
            eprintln!(
                "--- the end of member {}'s log:\n{}",
                self.pid(),
                lines[lines.len().saturating_sub(25)..].join("\n")
            );
        }
    }
}
