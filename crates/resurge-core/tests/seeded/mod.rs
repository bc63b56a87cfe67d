use proptest::test_runner::{Config, RngSeed};

/// The same cases on every run.
pub fn config() -> Config {
    Config { cases: 512, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
