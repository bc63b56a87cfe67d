//! The Spring services that resurge is tested against.

use std::process::Command;
use std::sync::{Mutex, PoisonError};

use anyhow::Result;

use crate::process::output;

/// A JVM that runs this class of `testbed/spring`, which is compiled once in each process.
pub fn service(class: &str) -> Result<Command> {
    static IS_COMPILED: Mutex<bool> = Mutex::new(false);
    let mut is_compiled = IS_COMPILED.lock().unwrap_or_else(PoisonError::into_inner);
    let jars = crate::java::resolve("spring-service", &crate::root().join("testbed/spring/pom.xml"))?.join("*");
    let classes = crate::work_dir().join("spring-classes");
    if !*is_compiled {
        let mut javac = Command::new("javac");
        javac.current_dir(crate::root()).args(["-Xlint:all,-path,-classfile", "-Werror", "-cp"]).arg(&jars);
        javac.args(["testbed/spring/SpringService.java", "testbed/spring/ControllerService.java"]);
        output(javac.arg("examples/spring/OrdersController.java").arg("-d").arg(&classes))?;
        *is_compiled = true;
    }
    let mut java = Command::new("java");
    java.args(["-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-cp"])
        .arg(std::env::join_paths([jars, classes])?)
        .arg(class);
    Ok(java)
}
