//! Prometheus and `promtool`, from the system or unpacked from Debian's packages.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::process::output;

/// The directory of the two programs. If there is none, they are fetched, with no service installed.
pub fn programs() -> Result<PathBuf> {
    let dir = crate::work_dir().join("prometheus");
    let find = || {
        let path: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
        let mut dirs = path.into_iter().chain([dir.join("usr/bin")]);
        dirs.find(|dir| ["prometheus", "promtool"].iter().all(|program| dir.join(program).exists()))
    };
    let download = |package| output(Command::new("apt-get").args(["download", package]).current_dir(&dir));
    if find().is_none() {
        eprintln!("unpacking Debian's Prometheus");
        fs::create_dir_all(&dir)?;
        download("prometheus")
            .or_else(|_| output(Command::new("apt-get").arg("update")).and_then(|_| download("prometheus")))
            .ok();
        // From Debian 13 on it is a package of its own.
        download("promtool").ok();
        for package in
            fs::read_dir(&dir)?.flatten().map(|it| it.path()).filter(|it| it.extension() == Some("deb".as_ref()))
        {
            output(Command::new("dpkg-deb").arg("--extract").arg(package).arg(&dir))?;
        }
    }
    find().context("the tests need Prometheus and promtool: install them (`apt-get install prometheus`)")
}
