//! Running, signalling and waiting for the processes that we start.

use std::io::ErrorKind;
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

/// Runs `command` to its end and returns its stdout. A missing program is an error that says what to install.
pub fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().to_string_lossy().into_owned();
    let Output { status, stdout, stderr } = match command.stdin(Stdio::null()).output() {
        Err(error) if error.kind() == ErrorKind::NotFound => bail!("`{program}` is not on PATH: {}", remedy(&program)),
        other => other?,
    };
    let (stdout, stderr) = (String::from_utf8_lossy(&stdout), String::from_utf8_lossy(&stderr));
    ensure!(status.success(), "`{program}` failed ({status}):\n{stdout}{stderr}");
    Ok(stdout.into_owned())
}

fn remedy(program: &str) -> String {
    let (what, debian, brew) = match program {
        "java" | "javac" | "keytool" => ("a JDK, version 17 or later", "default-jdk-headless", "openjdk"),
        "mvn" => ("Maven", "maven", "maven"),
        "node" => ("Node.js", "nodejs", "node"),
        other => (other, other, other),
    };
    format!("install {what} (`apt-get install {debian}` or `brew install {brew}`)")
}

/// Sends a signal, named as `kill` names it, and returns whether the process was there.
pub fn signal(pid: u32, name: &str) -> bool {
    output(Command::new("sh").args(["-c", &format!("kill -{name} {pid}")])).is_ok()
}

/// Polls `condition` until it holds or `limit` has passed, and returns whether it held.
pub fn wait_until(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > limit {
            return false;
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    true
}

/// The most memory that a process has held, in bytes. Linux only.
pub fn peak_memory(pid: u32) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.split_whitespace().next()?;
    Some(kibibytes.parse::<u64>().ok()? * 1024)
}

/// Whether no thread of a process runs on after SIGSTOP. Without `/proc`, it is taken to be so.
pub fn is_stopped(pid: u32) -> bool {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let mut statuses = threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("status")).ok());
    statuses.all(|status| status.contains("State:\tT"))
}
