//! A PostgreSQL server on loopback, from the system's packages or from conda-forge.

use std::net::TcpListener;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::process::output;

/// PostgreSQL refuses to run as root, so root runs it as `nobody`.
const NOBODY: u32 = 65_534;

/// The directory of PostgreSQL's programs. If there is none, they are installed.
pub fn programs() -> Result<PathBuf> {
    // Under the checkout, `nobody` might not reach it.
    let conda = env::temp_dir().join("resurge-postgres");
    let find = || {
        let debian =
            fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten().map(|it| it.path().join("bin"));
        let path: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
        let mut dirs = debian.chain(path).chain([conda.join("bin")]);
        dirs.find(|dir| ["initdb", "pg_ctl"].iter().all(|program| dir.join(program).exists()))
    };
    let from_debian = || {
        output(Command::new("apt-get").arg("update"))?;
        output(
            Command::new("apt-get").args(["install", "--yes", "postgresql"]).env("DEBIAN_FRONTEND", "noninteractive"),
        )
    };
    if find().is_none() {
        eprintln!("installing PostgreSQL");
        output(
            Command::new("micromamba").args(["create", "--yes", "-c", "conda-forge", "postgresql", "-p"]).arg(&conda),
        )
        .or_else(|_| from_debian())
        .ok();
    }
    find().context("the tests need PostgreSQL: install it (`apt-get install postgresql` or `brew install postgresql`)")
}

/// A server with an empty database. Dropping it ends the server and deletes the data.
pub struct Postgres {
    programs: PathBuf,
    dir: TempDir,
    port: u16,
}

impl Postgres {
    /// Starts one, and waits until it serves.
    pub fn start() -> Result<Self> {
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let server = Self { programs: programs()?, dir: TempDir::new()?, port };
        if server.dir().metadata()?.uid() == 0 {
            std::os::unix::fs::chown(server.dir(), Some(NOBODY), Some(NOBODY))?;
        }
        server.run("initdb", &["--auth=trust", "--username=postgres", "--no-sync", "--no-locale"])?;
        server.control("start")?;
        Ok(server)
    }

    /// What a client connects to.
    pub fn url(&self) -> String {
        format!("postgres://postgres@127.0.0.1:{}/postgres", self.port)
    }

    /// Ends the server as a crash would.
    pub fn crash(&self) -> Result<()> {
        self.control("stop")
    }

    /// Starts it again, and waits until it has recovered.
    pub fn restart(&self) -> Result<()> {
        self.control("start")
    }

    fn dir(&self) -> &Path {
        self.dir.path()
    }

    fn control(&self, action: &str) -> Result<()> {
        let options = format!("--options=-p {} -h 127.0.0.1 -c unix_socket_directories=", self.port);
        self.run("pg_ctl", &[action, "--wait", "--mode=immediate", "--log=log", &options])
    }

    fn run(&self, program: &str, arguments: &[&str]) -> Result<()> {
        let (mut command, owner) = (Command::new(self.programs.join(program)), self.dir().metadata()?);
        command.uid(owner.uid()).gid(owner.gid()).current_dir(self.dir()).env("PGDATA", self.dir().join("data"));
        output(command.args(arguments)).map(drop)
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.crash().ok();
    }
}
