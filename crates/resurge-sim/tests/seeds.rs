//! Seeded runs. `cargo xtask sim --seeds N` runs more.

use resurge_sim::seeded::{EXACTLY_ONCE, SHARE, SPRING, replay, run_all};

#[test]
fn every_promise_holds_for_twenty_thousand_seeds() {
    let totals = run_all(0..20_000).unwrap_or_else(|failed| panic!("{failed}"));
    // Seeds that no longer reach the hard cases would pass too.
    let common =
        [totals.dead_letters, totals.take_overs, totals.disruptions, totals.pauses, totals.entries, totals.trims];
    assert!(common.iter().all(|&count| count > 5000), "{totals:?}");
    assert!(totals.outages > 100 && totals.killers > 50 && totals.full_maps > 0, "{totals:?}");
    assert!(totals.redriven > 5000 && totals.skipped_by_order > 500, "{totals:?}");
}

#[test]
fn every_promise_holds_for_fifteen_thousand_seeds_with_transactions() {
    let totals = run_all(EXACTLY_ONCE..EXACTLY_ONCE + 15_000).unwrap_or_else(|failed| panic!("{failed}"));
    let common = [totals.published, totals.dead_letters, totals.disruptions, totals.entries, totals.trims];
    assert!(common.iter().all(|&count| count > 5000) && totals.rejected > 500 && totals.killers > 50, "{totals:?}");
}

#[test]
fn every_promise_holds_for_ten_thousand_seeds_in_a_share_group() {
    let totals = run_all(SHARE..SHARE + 10_000).unwrap_or_else(|failed| panic!("{failed}"));
    let common = [totals.redelivered, totals.withdrawals, totals.dead_letters, totals.entries, totals.trims];
    assert!(common.iter().all(|&count| count > 5000) && totals.outages > 100 && totals.killers > 50, "{totals:?}");
}

#[test]
fn every_promise_holds_for_ten_thousand_seeds_under_springs_layout() {
    let totals = run_all(SPRING..SPRING + 10_000).unwrap_or_else(|failed| panic!("{failed}"));
    let common = [totals.hops, totals.published, totals.dead_letters, totals.take_overs, totals.disruptions];
    assert!(common.iter().all(|&count| count > 5000) && totals.outages > 50 && totals.killers > 20, "{totals:?}");
}

#[test]
fn hops_that_hold_all_the_memory_do_not_wait_for_their_starved_source() {
    run_all(SPRING + 20_250..SPRING + 20_251).unwrap_or_else(|failure| panic!("{failure}"));
}

#[test]
fn a_seed_decides_everything() {
    for seed in (0..50).chain(EXACTLY_ONCE..EXACTLY_ONCE + 20).chain(SHARE..SHARE + 20) {
        assert_eq!(replay(seed), replay(seed));
        assert_ne!(replay(seed), replay(seed + 1));
    }
}

#[test]
fn a_parked_record_that_the_source_has_deleted_keeps_the_due_time_in_its_map() {
    assert!(run_all(872_402..872_403).is_ok());
}

#[test]
fn status_names_the_calls_that_wait_to_be_named() {
    assert!(run_all(388_999..389_000).is_ok());
}

#[test]
fn a_process_that_takes_no_records_leaves_its_partitions_to_the_others() {
    assert!(run_all(SHARE + 7871..SHARE + 7872).is_ok());
}

#[test]
fn a_late_write_between_two_outputs_of_a_record_hides_neither() {
    assert!(run_all(EXACTLY_ONCE + 433_874..EXACTLY_ONCE + 433_875).is_ok());
}

#[test]
fn a_released_record_that_serves_as_a_probe_is_not_given_up() {
    assert!(run_all(SHARE + 284_254..SHARE + 284_255).is_ok());
}

#[test]
fn a_record_that_intake_is_still_working_towards_is_no_bystander() {
    assert!(run_all(EXACTLY_ONCE + 425_852..EXACTLY_ONCE + 425_853).is_ok());
}
