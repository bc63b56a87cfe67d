//! Development tasks: `cargo xtask --help`.

use std::process::Command;

use anyhow::{Result, ensure};
use clap::{Parser, Subcommand};
use testbed::process::output;
use testbed::{Cluster, Options};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Start or stop a real Apache Kafka on 127.0.0.1:9092
    #[command(subcommand)]
    Kafka(Kafka),
    /// Set up Kafka and run the tests
    Test {
        /// Leave Kafka running, so that plain `cargo test` works until the next `cargo xtask test`
        #[arg(long)]
        keep: bool,
        /// Arguments for the test programs, such as parts of tests' names
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Run the benchmarks beside their peers
    #[command(disable_help_flag = true)]
    Bench {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
}

#[derive(Subcommand)]
enum Kafka {
    /// Start an empty cluster, replacing the one that this command started before
    Start {
        /// How many brokers; they listen on 9092, 9095 and so on
        #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=5))]
        nodes: u16,
        /// Add a listener with TLS and SCRAM-SHA-256 on 9094
        #[arg(long)]
        secure: bool,
    },
    /// Stop the cluster and delete its data
    Stop,
}

/// Clear of 9092, and below the range that the system gives to clients.
const TEST_PORT: u16 = 19092;

fn main() -> Result<()> {
    match Task::parse() {
        Task::Kafka(task) => kafka(task),
        Task::Test { keep, arguments } => test(keep, &arguments),
        Task::Bench { arguments } => bench(&arguments),
    }
}

fn kafka(task: Kafka) -> Result<()> {
    let dir = testbed::work_dir().join("kafka");
    match task {
        Kafka::Start { nodes, secure } => {
            let cluster = Cluster::start(&dir, &Options { nodes, secure, optimized: true, ..Options::single(9092) })?;
            println!("brokers = \"{}\"", if secure { cluster.secure_brokers() } else { cluster.brokers() });
            if secure {
                println!("\n[kafka]\n\"security.protocol\" = \"SASL_SSL\"\n\"sasl.mechanism\" = \"SCRAM-SHA-256\"");
                println!("\"sasl.username\" = \"{}\"\n\"sasl.password\" = \"{}\"", testbed::USER, testbed::PASSWORD);
                println!("\"ssl.ca.location\" = {:?}", cluster.certificate());
            }
            eprintln!("Kafka is up. Its logs are in {}; `cargo xtask kafka stop` ends it.", dir.display());
        }
        Kafka::Stop => match Cluster::find(&dir) {
            Ok(cluster) => cluster.stop(),
            Err(_) => eprintln!("Kafka is not running."),
        },
    }
    Ok(())
}

fn cargo(arguments: &[&str]) -> Command {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    // Build scripts watch these, so passing on our own would rebuild crates that plain `cargo` has just built.
    for (name, _) in std::env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")) {
            cargo.env_remove(name);
        }
    }
    cargo.current_dir(testbed::root()).args(arguments);
    cargo
}

fn run(command: &mut Command) -> Result<()> {
    let status = command.status()?;
    ensure!(status.success(), "cargo failed ({status})");
    Ok(())
}

fn test(keep: bool, arguments: &[String]) -> Result<()> {
    // The example handlers are tested too.
    for program in ["python3", "node"] {
        output(Command::new(program).arg("--version"))?;
    }
    testbed::java::kafka()?;
    run(&mut cargo(&["test", "--workspace", "--no-run"]))?;
    let cluster =
        Cluster::start(&testbed::test_cluster_dir(), &Options { secure: true, ..Options::single(TEST_PORT) })?;
    let mut tests = cargo(&["test", "--workspace", "--no-fail-fast", "--"]);
    // Most tests wait far more than they compute.
    if std::env::var_os("RUST_TEST_THREADS").is_none() {
        tests.env("RUST_TEST_THREADS", "4");
    }
    let result = run(tests.args(arguments));
    if !keep {
        cluster.stop();
    }
    result
}

fn bench(arguments: &[String]) -> Result<()> {
    let packages = ["--release", "--package", "resurge-cli", "--package", "resurge-bench"];
    run(cargo(&["build"]).args(packages))?;
    run(cargo(&["run", "--quiet", "--bin", "resurge-bench"]).args(packages).arg("--").args(arguments))
}
