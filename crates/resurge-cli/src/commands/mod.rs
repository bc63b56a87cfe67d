//! One module for each command, or family of commands.

pub mod console;
pub mod demo;
pub mod dlt;
pub mod doctor;
pub mod explain;
pub mod init;
pub mod orders;
pub mod run;
pub mod show;
pub mod simulate;
pub mod status;
pub mod topics;
pub mod trace;
pub mod trial;
