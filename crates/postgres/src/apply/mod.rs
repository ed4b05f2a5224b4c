//! The loader's [`Target`](txferry_stream::target::Target) on a PostgreSQL server: net changes, DDL
//! and the txn map as SQL.

mod confinement;
mod copy;
mod keyless;
mod lanes;
pub mod link;
pub mod refusal;
mod rows;
pub mod sandbox;
mod sender;
mod session;
pub mod statements;
pub mod target;
mod watchdog;
mod worker_thread;
