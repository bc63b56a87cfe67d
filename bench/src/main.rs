//! `cargo xtask bench`: resurge and its peers in turn, against one real broker. `docs/benchmarks.md` has the method.

#[path = "../../crates/resurge-cli/src/allocator.rs"]
mod allocator;
mod bare;
mod binary;
mod chart;
mod console;
mod data;
mod dlt;
mod library;
mod parked;
mod peers;
mod report;
mod run;
mod server;
mod share;
mod soak;
mod steady;
mod timer;
mod workloads;

use anyhow::Result;
use clap::{Parser, Subcommand};
use testbed::{Cluster, Options};

use data::Shape;
use run::Job;
use workloads::Workload;

const PORT: u16 = 19192;
const SOAK_PORT: u16 = 19292;

/// Run the benchmarks beside their peers
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench", args_conflicts_with_subcommands = true)]
struct Arguments {
    /// The workloads to run [default: all]
    workloads: Vec<Workload>,
    /// Print one JSON object for each ratio
    #[arg(long)]
    json: bool,
    /// How many rounds to take the median of
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Leave out the peers and the limits
    #[arg(long)]
    alone: bool,
    #[command(flatten)]
    shape: Shape,
    #[command(subcommand)]
    part: Option<Part>,
}

/// The hidden parts run in processes of their own, so that each has its own CPU time and peak memory.
#[derive(Subcommand)]
enum Part {
    /// Check that memory, descriptors and threads stay flat through failures, outages and rebalances
    Soak {
        /// For how long
        #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u64).range(1..=1440))]
        minutes: u64,
    },
    /// Draw what --json has printed, from stdin, as SVG
    Chart,
    #[command(hide = true)]
    Member(Job),
    #[command(hide = true)]
    Library(Job),
    #[command(hide = true)]
    Bare(Job),
    #[command(hide = true)]
    Steady(Job),
    #[command(hide = true)]
    Park(Job),
    #[command(hide = true)]
    Restore(Job),
    #[command(hide = true)]
    Server,
}

struct Broker(Cluster);

impl Broker {
    fn start(name: &str, port: u16) -> Result<Self> {
        Cluster::start(&testbed::work_dir().join(name), &Options { optimized: true, ..Options::single(port) }).map(Self)
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        self.0.stop();
    }
}

fn main() -> Result<()> {
    allocator::tune();
    let Arguments { workloads, json, rounds, alone, shape, part } = Arguments::parse();
    match part {
        Some(Part::Library(job)) => return library::run(&job)?.print(),
        Some(Part::Bare(job)) if job.workload == Workload::Share => return share::run(&job),
        Some(Part::Bare(job)) => return bare::run(&job)?.print(),
        Some(Part::Steady(job)) => return steady::consume(&job)?.print(),
        Some(Part::Park(job)) => return parked::park(&job),
        Some(Part::Restore(job)) => return parked::restore(&job)?.print(),
        Some(Part::Chart) => return chart::draw(),
        Some(Part::Server) => return server::serve(),
        Some(Part::Member(job)) => return soak::member(&job),
        Some(Part::Soak { minutes }) => {
            return soak::run(Broker::start("soak", SOAK_PORT)?.0.brokers(), &shape, minutes);
        }
        None => {}
    }
    let broker = Broker::start("bench", PORT)?;
    let all = <Workload as clap::ValueEnum>::value_variants();
    for workload in if workloads.is_empty() { all } else { &workloads } {
        for mut case in workload.cases(&shape) {
            case.targets.retain(|_| !alone);
            case.measure(&broker.0.brokers(), &shape, rounds)?.print(json);
        }
    }
    Ok(())
}
