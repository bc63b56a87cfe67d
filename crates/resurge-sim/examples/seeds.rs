//! What `cargo xtask sim` runs: `seeds FIRST COUNT`, or `seeds SEED` for one seed's trace.

use std::process::ExitCode;
use std::time::Instant;

use resurge_sim::seeded;

fn main() -> ExitCode {
    let numbers: Vec<u64> = std::env::args().skip(1).map(|number| number.parse().expect("a whole number")).collect();
    let (start, seeds) = (Instant::now(), numbers[0]..numbers[0].saturating_add(numbers.get(1).copied().unwrap_or(1)));
    let is_replay = numbers.len() == 1;
    if is_replay {
        print!("{}", seeded::replay(seeds.start));
    }
    match seeded::run_all(seeds) {
        Ok(_) if is_replay => {}
        Ok(totals) => println!("every promise held, in {:.0?}: {totals:?}", start.elapsed()),
        Err(_) if is_replay => return ExitCode::FAILURE,
        Err(failed) => {
            println!("{failed}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}
