//! Runs real Apache Kafka, the Java tools, Spring, PostgreSQL, Prometheus and Chromium, for the tests and benchmarks.

pub mod browser;
mod cluster;
pub mod java;
pub mod postgres;
pub mod process;
pub mod prometheus;
pub mod shares;
pub mod spring;

use std::path::{Path, PathBuf};

pub use cluster::{Cluster, Options, PASSWORD, USER};

/// The root of the checkout.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("this crate is inside the workspace")
}

/// Where jars, broker data and logs are kept.
pub fn work_dir() -> PathBuf {
    root().join("target/testbed")
}

/// The cluster that `cargo xtask test` starts.
pub fn test_cluster_dir() -> PathBuf {
    work_dir().join("test")
}
