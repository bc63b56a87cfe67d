//! One module for each command.

pub mod demo;
pub mod explain;
pub mod init;
pub mod run;
pub mod topics;
