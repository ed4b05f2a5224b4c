//! The target's half: from events, and from the rows of a first copy, to a PostgreSQL server.

#[cfg(test)]
mod abort_tests;
mod apply;
mod early;
pub mod first_copy;
pub mod items;
mod link;
pub mod loader;
pub mod meter;
pub mod model;
mod pairs;
pub mod plan;
mod rows;
pub mod scheduled_jobs;
pub mod shape;
mod statements;
pub mod store;
mod watchdog;
