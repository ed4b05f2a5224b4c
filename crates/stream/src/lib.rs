//! PostgreSQL's replication engine, without a server.
//!
//! ```text
//! pgoutput ─► translate ─► feed (the log) ─► sequencer ─► plan ─► netting ─► target
//!                            ▲                 └──────────── loader ───────────┘
//!                            └────────── what is durable ───────┘
//! ```
//!
//! Nothing here opens a connection or starts a thread. The crate `txferry-postgres` gives the
//! translator a server's messages, and implements [`target::Target`] in SQL. The simulation does
//! the same with a source and a target in memory. `docs/internals/postgres.md` explains the design.

pub mod batch;
pub mod catalog;
pub mod compact;
pub mod confirmation;
pub mod cursor;
pub mod feed;
pub mod id_set;
pub mod items;
pub mod lanes;
pub mod lineage;
pub mod loader;
pub mod model;
pub mod netting;
pub mod payload;
pub mod pgoutput;
pub mod plan;
pub mod reader;
mod relog;
pub mod row;
pub mod schedule;
pub mod screen;
pub mod sequencer;
pub mod setup;
pub mod shape;
pub mod target;
pub mod translate;
pub mod tuning;
