//! The production engine, unchanged, against a model of Kafka in virtual time.
//!
//! - [`broker`] is the model, which a contract suite holds to real Kafka.
//! - [`world`] runs group members against it, and injects faults.
//! - [`history`] is what happened, in terms that a run on real Kafka can give too.
//! - [`check`] judges a history by the promises.
//! - [`seeded`] draws a whole run from one number.

pub mod broker;
pub mod check;
pub mod history;
pub mod seeded;
pub mod world;
