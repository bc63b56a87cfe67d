//! Hand-written runs of the engine against the model.

mod batches;
mod crashes;
mod found;
mod operators;
mod outages;
mod parking;
mod shares;
mod support;
mod tiers;
mod transactions;
