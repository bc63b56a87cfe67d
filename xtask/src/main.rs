//! Development tasks: `cargo xtask --help`.

mod package;

use std::process::{Command, ExitCode};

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
    /// Run the engine against the model of Kafka, and check every promise
    Sim {
        /// How many seeds to run
        #[arg(long, default_value_t = 100_000)]
        seeds: u64,
        /// The first of them
        #[arg(long, default_value_t = 0)]
        first: u64,
        /// Run them with transactions
        #[arg(long)]
        exactly_once: bool,
        /// Run them in a share group
        #[arg(long, conflicts_with = "exactly_once")]
        share: bool,
        /// Run them under Spring's layout
        #[arg(long, conflicts_with_all = ["exactly_once", "share"])]
        spring: bool,
        /// Print this one seed's whole trace instead
        #[arg(long, conflicts_with_all = ["seeds", "first", "exactly_once", "share", "spring"])]
        seed: Option<u64>,
    },
    /// Run real processes on a three-node Kafka through kills, freezes and restarts, and check every promise
    Chaos {
        /// For how long to inject faults
        #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u64).range(..=7200))]
        seconds: u64,
        /// Run with transactions, and check the outputs and dead letters with Kafka's Java client
        #[arg(long)]
        exactly_once: bool,
        /// Run in a share group
        #[arg(long, conflicts_with = "exactly_once")]
        share: bool,
        /// Decides the records and the order of the faults, though not their exact timing
        #[arg(long)]
        seed: Option<u64>,
    },
    /// Install the binary from its packages, outside the checkout, and run it
    Package {
        /// Also install it from this repository's git URL, and compile the README's example against that
        #[arg(long)]
        git: bool,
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

/// The simulator's `seeded::EXACTLY_ONCE`, `SHARE` and `SPRING`, which this would take long to build for.
const EXACTLY_ONCE: u64 = 1_000_000_000_000;
const SHARE: u64 = 2 * EXACTLY_ONCE;
const SPRING: u64 = 3 * EXACTLY_ONCE;

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Kafka(task) => kafka(task),
        Task::Test { keep, arguments } => test(keep, &arguments),
        Task::Sim { seed: Some(seed), .. } => sim(&[seed]),
        Task::Sim { first, seeds, exactly_once, share, spring, .. } => sim(&[
            first + u64::from(exactly_once) * EXACTLY_ONCE + u64::from(share) * SHARE + u64::from(spring) * SPRING,
            seeds,
        ]),
        Task::Chaos { seconds, exactly_once: true, seed, .. } => chaos("chaos::transactions", seconds, seed),
        Task::Chaos { seconds, share: true, seed, .. } => chaos("chaos::a_share_group", seconds, seed),
        Task::Chaos { seconds, seed, .. } => chaos("chaos::every_promise", seconds, seed),
        Task::Package { git } => package::check(git),
        Task::Bench { arguments } => bench(&arguments),
    };
    result.inspect_err(|error| eprintln!("error: {error:#}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn kafka(task: Kafka) -> Result<()> {
    let dir = testbed::work_dir().join("kafka");
    match task {
        Kafka::Start { nodes, secure } => {
            let cluster = Cluster::start(
                &dir,
                &Options { nodes, secure, optimized: true, detached: true, ..Options::single(9092) },
            )?;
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
    ensure!(status.success(), "{} failed ({status})", command.get_program().display());
    Ok(())
}

fn test(keep: bool, arguments: &[String]) -> Result<()> {
    // The example handlers are tested too.
    for program in ["python3", "node"] {
        output(Command::new(program).arg("--version"))?;
    }
    testbed::java::kafka()?;
    testbed::spring::service("SpringService")?;
    testbed::browser::node()?;
    testbed::postgres::programs()?;
    testbed::prometheus::programs()?;
    run(&mut cargo(&["test", "--workspace", "--no-run"]))?;
    let cluster = Cluster::start(
        &testbed::test_cluster_dir(),
        &Options { secure: true, detached: keep, ..Options::single(TEST_PORT) },
    )?;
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
    run(&mut cargo(&["build", "--release", "--package", "resurge-cli", "--package", "resurge-bench"]))?;
    run(Command::new(std::env::current_exe()?.with_file_name("../release/resurge-bench")).args(arguments))
}

fn sim(numbers: &[u64]) -> Result<()> {
    let mut seeds = cargo(&["run", "--quiet", "--package", "resurge-sim", "--example", "seeds", "--"]);
    run(seeds.args(numbers.iter().map(u64::to_string)))
}

/// The chaos run is a test, which by default meets each kind of fault once.
fn chaos(name: &str, seconds: u64, seed: Option<u64>) -> Result<()> {
    let mut test = cargo(&["test", "--workspace", "--test", "kafka", "--", "--nocapture", "--include-ignored", name]);
    run(test.env("CHAOS_SECONDS", seconds.to_string()).envs(seed.map(|seed| ("CHAOS_SEED", seed.to_string()))))
}
