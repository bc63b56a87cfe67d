//! Jars from Maven, and Kafka's own tools.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::process::output;

/// Resolves the runtime jars of `pom` into a directory called `name`, unless they are there already.
pub fn resolve(name: &str, pom: &Path) -> Result<PathBuf> {
    let dir = crate::work_dir().join("jars").join(name);
    let (wanted, stamp) = (fs::read(pom)?, dir.join("pom.xml"));
    if fs::read(&stamp).is_ok_and(|resolved| resolved == wanted) {
        return Ok(dir);
    }
    check_version()?;
    eprintln!("resolving {name} through Maven");
    fs::remove_dir_all(&dir).ok();
    let mut maven = Command::new("mvn");
    maven.args(["--quiet", "--batch-mode", "--file"]).arg(pom);
    maven.args(["org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies", "-DincludeScope=runtime"]);
    output(maven.arg(format!("-DoutputDirectory={}", dir.display())))?;
    fs::write(stamp, wanted)?;
    Ok(dir)
}

fn check_version() -> Result<()> {
    let version = output(Command::new("java").arg("--version")).context("Kafka needs Java 17 or later")?;
    let major = version.split([' ', '.', '-']).find_map(|word| word.parse::<u32>().ok()).unwrap_or(0);
    ensure!(major >= 17, "Kafka needs Java 17 or later, and `java` is version {major}: install a newer JDK");
    Ok(())
}

/// A JVM with Kafka on its class path, set up to start quickly. Add options, then the class.
pub fn kafka() -> Result<Command> {
    let testbed = crate::root().join("testbed");
    let jars = resolve("kafka", &testbed.join("pom.xml"))?;
    let mut java = Command::new("java");
    java.arg("-XX:+UseSerialGC").arg("-cp").arg(jars.join("*"));
    java.arg(format!("-Dlog4j2.configurationFile={}", testbed.join("log4j2.properties").display()));
    Ok(java)
}

/// Runs a class under `org.apache.kafka.tools`, such as `consumer.ConsoleConsumer`, and returns its stdout.
pub fn tool(class: &str, brokers: &str, arguments: &[&str]) -> Result<String> {
    let mut java = kafka()?;
    java.arg("-XX:TieredStopAtLevel=1").arg(format!("org.apache.kafka.tools.{class}"));
    output(java.args(["--bootstrap-server", brokers]).args(arguments))
}
