//! The `resurge` binary. It uses only the library's public API.

mod admin;
mod allocator;
mod commands;
mod display;
mod handlers;
mod metrics;
mod options;
mod sync;
mod web;
mod webhook;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand, ValueEnum};
use resurge::ConfigError;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Failure handling for Kafka consumers: classify, retry, back off and dead-letter, in key order
#[derive(Parser)]
#[command(name = "resurge", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    file: options::FileOption,
    /// The form of the log on stderr
    #[arg(long, global = true, env = "RESURGE_LOG_FORMAT", default_value = "text", ignore_case = true)]
    log_format: LogFormat,
    /// The least severe level to log: error, warn, info or debug [default: info]
    #[arg(long, global = true, env = "RESURGE_LOG_LEVEL", value_name = "LEVEL")]
    log_level: Option<LevelFilter>,
}

#[derive(Subcommand)]
enum Command {
    /// Watch records succeed, retry and fail, on an embedded broker
    Demo,
    /// Write a commented starter file
    Init(commands::init::Arguments),
    /// Consume and call the handler, until SIGTERM or Ctrl-C
    Run(commands::run::Arguments),
    /// Print each verdict's timeline under this configuration, offline
    Explain(options::Reporting),
    /// Print the topics, settings and permissions that this configuration needs
    Topics(options::Reporting),
    /// Check the brokers, topics, permissions, size limits, retention and handler
    Doctor(options::Reporting),
    /// Say what the group is doing, what holds it up, and what to type next
    Status(options::Reporting),
    /// Stop calls for the group, or for --topic or --partition, through restarts too
    Pause(commands::orders::Pause),
    /// End a pause, and release a tripped limit or guard
    Resume(commands::orders::Resume),
    /// Show a record of a source topic, and where it stands
    Show(commands::show::Arguments),
    /// Dead-letter a pending record, save and drop it, or pass over a corrupt batch
    Skip(commands::orders::Skip),
    /// End the wait of one record, or of all
    RetryNow(commands::orders::RetryNow),
    /// Follow one key through the source, retry and dead-letter topics
    Trace(commands::trace::Arguments),
    /// Send exported records to the handler and print the verdicts; it writes nothing to Kafka
    Try(commands::trial::Arguments),
    /// Look at dead letters, send them back, or write them off
    #[command(subcommand)]
    Dlt(Box<commands::dlt::Command>),
    /// Play a scenario on the real engine, in virtual time
    Simulate(commands::simulate::Arguments),
    /// Watch scenarios in a browser, and change their policies and faults
    Playground(commands::simulate::playground::Arguments),
    /// Serve a web page for status, dead letters and what to do about them
    Console(Box<commands::console::Arguments>),
    /// Print a shell's completions
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

fn main() -> ExitCode {
    allocator::tune();
    let Arguments { command, file, log_format, log_level } = Arguments::parse();
    // The demo tells its own story on stdout.
    let default_level = if matches!(command, Command::Demo) { LevelFilter::OFF } else { LevelFilter::INFO };
    start_logging(log_format, log_level.unwrap_or(default_level));
    let result = match command {
        Command::Demo => on_runtime(commands::demo::run()),
        Command::Init(arguments) => commands::init::run(&file, &arguments),
        Command::Run(arguments) => on_runtime(commands::run::run(&file, arguments)),
        Command::Topics(arguments) => commands::topics::run(&file, arguments),
        Command::Explain(arguments) => commands::explain::run(&file, arguments),
        Command::Doctor(arguments) => commands::doctor::run(&file, arguments),
        Command::Status(arguments) => commands::status::run(&file, arguments),
        Command::Pause(arguments) => commands::orders::pause(&file, arguments),
        Command::Resume(arguments) => commands::orders::resume(&file, arguments),
        Command::Show(arguments) => commands::show::run(&file, arguments),
        Command::Skip(arguments) => commands::orders::skip(&file, arguments),
        Command::RetryNow(arguments) => commands::orders::retry_now(&file, arguments),
        Command::Trace(arguments) => commands::trace::run(&file, arguments),
        Command::Try(arguments) => on_runtime(commands::trial::run(&file, arguments)),
        Command::Dlt(command) => commands::dlt::run(&file, *command),
        Command::Simulate(arguments) => commands::simulate::run(&file, arguments),
        Command::Playground(arguments) => on_runtime(commands::simulate::playground::run(&file, arguments)),
        Command::Console(arguments) => on_runtime(commands::console::run(&file, *arguments)),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "resurge", &mut script);
            io::stdout().write_all(&script).map_err(Into::into)
        }
    };
    display::end_progress();
    let Err(error) = result else { return ExitCode::SUCCESS };
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    match log_format {
        LogFormat::Text => drop(writeln!(io::stderr(), "error: {}", display::lines(&format!("{error:#}")))),
        LogFormat::Json => tracing::error!("{error:#}"),
    }
    let is_usage = error.is::<ConfigError>() || matches!(error.downcast_ref(), Some(resurge::Error::Config(_)));
    ExitCode::from(if is_usage { 2 } else { 1 })
}

fn on_runtime<T>(command: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    // The other cores are for librdkafka's threads and the service, and calls that move between threads cost more.
    let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2));
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let result = runtime.block_on(command);
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}

fn start_logging(format: LogFormat, level: LevelFilter) {
    // The HTTP libraries' own debug lines show URLs and headers.
    let ours = Targets::new().with_target("resurge", level);
    let layer = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false).log_internal_errors(false);
    let layer = match format {
        LogFormat::Text => {
            layer.with_ansi(io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none()).boxed()
        }
        LogFormat::Json => layer.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(layer.with_filter(ours)).init();
}
