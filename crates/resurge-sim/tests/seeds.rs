//! Seeded runs. `cargo xtask sim --seeds N` runs more.

use resurge_sim::seeded::{replay, run_all};

#[test]
fn every_promise_holds_for_twenty_thousand_seeds() {
    let totals = run_all(0..20_000).unwrap_or_else(|failed| panic!("{failed}"));
    // Seeds that no longer reach the hard cases would pass too.
    let common =
        [totals.dead_letters, totals.take_overs, totals.disruptions, totals.pauses, totals.entries, totals.trims];
    assert!(common.iter().all(|&count| count > 5000), "{totals:?}");
    assert!(totals.outages > 100 && totals.killers > 50 && totals.full_maps > 0, "{totals:?}");
}

#[test]
fn a_seed_decides_everything() {
    for seed in 0..50 {
        assert_eq!(replay(seed), replay(seed));
        assert_ne!(replay(seed), replay(seed + 1));
    }
}
