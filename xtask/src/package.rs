//! Installs resurge as a stranger would, outside the checkout, and uses it.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use testbed::process::{output, signal};
use testbed::{Cluster, Options};

use crate::{cargo, run};

const CRATES: [&str; 5] = ["resurge-core", "resurge-kafka", "resurge-sim", "resurge", "resurge-cli"];

const PORT: u16 = 19392;

/// The packages are of the working tree, and the git URL gives its last commit.
pub fn check(with_git: bool) -> Result<()> {
    let (outside, url) = (tempfile::tempdir()?, format!("file://{}", testbed::root().display()));
    let outside = outside.path();
    let install = |name: &str, source: &[&str]| {
        let mut install = building(outside, &["install", "--quiet", "--debug", "--root", name]);
        run(install.args(source)).and_then(|()| use_binary(&outside.join(name)))
    };
    unpack_packages(outside)?;
    install("from-packages", &["--path", &directory("resurge-cli"), "--config", "unpublished.toml"])?;
    if with_git {
        install("from-git", &["--locked", "--git", &url, "resurge-cli"])?;
        compile_readmes_example(outside, &url)?;
    }
    Ok(())
}

/// Cargo in `dir`. What it builds is kept for the next time, and has no debug information, which is slow to write.
fn building(dir: &Path, arguments: &[&str]) -> Command {
    let mut cargo = cargo(arguments);
    cargo.current_dir(dir).env("CARGO_TARGET_DIR", testbed::root().join("target/outside"));
    cargo.env("CARGO_PROFILE_DEV_DEBUG", "false");
    cargo
}

fn directory(name: &str) -> String {
    format!("{name}-{}", env!("CARGO_PKG_VERSION"))
}

/// Also writes `unpublished.toml`, which has them stand in for the registry's.
fn unpack_packages(outside: &Path) -> Result<()> {
    let mut package = cargo(&["package", "--quiet", "--locked", "--no-verify", "--allow-dirty", "--exclude-lockfile"]);
    run(package.args(CRATES.map(|name| format!("--package={name}"))).arg("--target-dir").arg(outside))?;
    for name in CRATES.map(directory) {
        output(Command::new("tar").current_dir(outside).args(["-xmf", &format!("package/{name}.crate")]))?;
    }
    // With our versions, so that another crate's release can't fail the check.
    fs::copy(testbed::root().join("Cargo.lock"), outside.join(directory("resurge-cli")).join("Cargo.lock"))?;
    let patch = |name: &&str| format!("patch.crates-io.{name}.path = {:?}\n", outside.join(directory(name)));
    Ok(fs::write(outside.join("unpublished.toml"), String::from_iter(CRATES[..4].iter().map(patch)))?)
}

/// Runs `demo` and a scenario, and has `run` hand a record of real Kafka to a child.
fn use_binary(root: &Path) -> Result<()> {
    let resurge = |arguments: &[&str]| {
        let mut resurge = Command::new(root.join("bin/resurge"));
        resurge.current_dir(root).args(arguments);
        resurge
    };
    output(&mut resurge(&["demo"]))?;
    output(&mut resurge(&["simulate", "outage", "--html", "outage.html"]))?;
    let cluster = Cluster::start(&testbed::work_dir().join("package"), &Options::single(PORT))?;
    let consumed = consume_one(&cluster.brokers(), resurge(&["run", "--group", "billing", "--topic", "orders"]));
    cluster.stop();
    consumed.inspect(|()| eprintln!("{} works", root.file_name().unwrap_or_default().display()))
}

fn consume_one(brokers: &str, mut resurge: Command) -> Result<()> {
    testbed::java::tool("VerifiableProducer", brokers, &["--topic", "orders", "--max-messages", "1"])?;
    let child = r#"read -r record && echo "got $record" >&2 && cat >/dev/null"#;
    resurge.args(["--brokers", brokers, "--timeout", "2s", "--", "sh", "-c", child]).stderr(Stdio::piped());
    let mut member = resurge.spawn()?;
    let log = BufReader::new(member.stderr.take().context("it is piped")?).lines().map_while(Result::ok);
    let has_got = log.inspect(|line| eprintln!("{line}")).any(|line| line.contains("got {"));
    signal(member.id(), "KILL");
    member.wait()?;
    ensure!(has_got, "`resurge run` called no handler");
    Ok(())
}

fn compile_readmes_example(outside: &Path, url: &str) -> Result<()> {
    let (readme, project) = (fs::read_to_string(testbed::root().join("README.md"))?, outside.join("billing"));
    let example = readme.split_once("```rust,no_run\n").and_then(|(_, rest)| rest.split_once("```"));
    run(&mut building(outside, &["new", "--quiet", "--vcs", "none", "billing"]))?;
    fs::write(project.join("src/main.rs"), example.context("README.md has no example")?.0)?;
    run(&mut building(&project, &["add", "--quiet", "--git", url, "resurge"]))?;
    let features = "serde/derive,tokio/rt-multi-thread,tokio/macros";
    run(&mut building(&project, &["add", "--quiet", "anyhow", "serde", "tokio", "--features", features]))?;
    run(&mut building(&project, &["build", "--quiet"])).inspect(|()| eprintln!("the README's example compiles"))
}
