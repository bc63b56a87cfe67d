//! Headless Chromium, driven by the Node scripts of `crates/resurge-cli/tests/browser`.

use std::env;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};

use crate::process::output;

const PLAYWRIGHT: &str = "playwright-core@1.64.1";

fn chromium() -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let names = ["chromium", "chromium-browser", "google-chrome"];
    let mut on_path = env::split_paths(&path).flat_map(|dir| names.map(|name| dir.join(name)));
    env::var_os("CHROMIUM").map(PathBuf::from).or_else(|| on_path.find(|program| program.exists()))
}

/// Node, set up to run a script that imports `browser.mjs`. Chromium and its driver are installed if they are missing.
pub fn node() -> Result<Command> {
    static INSTALLING: Mutex<()> = Mutex::new(());
    let _turn = INSTALLING.lock().unwrap_or_else(PoisonError::into_inner);
    if chromium().is_none() {
        eprintln!("installing Debian's Chromium");
        let apt = |arguments: &[&str]| {
            output(Command::new("apt-get").args(arguments).env("DEBIAN_FRONTEND", "noninteractive"))
        };
        let install = || apt(&["install", "--yes", "--no-install-recommends", "chromium", "fonts-dejavu-core"]);
        install().or_else(|_| apt(&["update"]).and_then(|_| install())).ok();
    }
    let program =
        chromium().context("the tests need Chromium: install it (`apt-get install chromium`), or set CHROMIUM")?;
    let dir = crate::work_dir().join(PLAYWRIGHT);
    if !dir.join("node_modules/playwright-core").exists() {
        output(
            Command::new("npm")
                .args(["install", "--silent", "--no-audit", "--no-fund", PLAYWRIGHT, "--prefix"])
                .arg(&dir),
        )?;
    }
    let mut node = Command::new("node");
    node.env("CHROMIUM", program).env("NODE_PATH", dir.join("node_modules"));
    node.current_dir(crate::root().join("crates/resurge-cli/tests/browser"));
    Ok(node)
}
