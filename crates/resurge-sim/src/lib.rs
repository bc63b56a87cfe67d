//! The production engine, unchanged, against a model of Kafka in virtual time.
//!
//! - [`broker`] is the model, which a contract suite holds to real Kafka.
//! - [`world`] runs group members against it, and injects faults.
//! - [`history`] is what happened, in terms that a run on real Kafka can give too.
//! - [`check`] judges a history by the promises.
//! - [`seeded`] draws a whole run from one number.
//! - [`scenario`] plays a run that someone has written, for people to watch.

pub mod broker;
pub mod check;
pub mod history;
pub mod scenario;
pub mod seeded;
pub mod world;
