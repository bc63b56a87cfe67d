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
        Member::spawn(command, self.configure(brokers, settings, handler))
    }

    /// A directory with a `resurge.toml`.
    pub fn configure(&self, brokers: &str, settings: &str, handler: &str) -> TempDir {
        let (name, dir) = (&self.name, TempDir::new().unwrap());
        let config = format!(
            "brokers = '{brokers}'\ngroup = '{name}'\ntopics = ['{name}']\n{settings}\n\
             [handler]\n{handler}\n[admin]\nlisten = '127.0.0.1:0'\n"
        );
        fs::write(dir.path().join("resurge.toml"), config).unwrap();
        dir
    }
}

impl Member {
    /// Starts a program in `dir`, with what it prints as its log.
    pub fn spawn(command: &mut Command, dir: TempDir) -> Self {
        let log = File::create(dir.path().join("log")).unwrap();
        command.current_dir(&dir).stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
        Self { child: command.spawn().unwrap(), dir }
    }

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

    /// Where its admin endpoints are.
    pub fn address(&self) -> String {
        self.wait_for_log("serving /metrics");
        self.log().split("address=").nth(1).unwrap().lines().next().unwrap().to_owned()
    }

    /// The body of an admin endpoint.
    pub fn get(&self, path: &str) -> String {
        http_get(&self.address(), path).unwrap()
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

/// The body of an answer.
pub fn http_get(address: &str, path: &str) -> Option<String> {
    let (mut stream, mut response) = (TcpStream::connect(address).ok()?, String::new());
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n").and_then(|()| stream.read_to_string(&mut response)).ok()?;
    Some(response.split_once("\r\n\r\n")?.1.to_owned())
}
