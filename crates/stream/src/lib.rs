//! PostgreSQL's replication engine, without a server.

pub mod catalog;
pub mod confirmation;
pub mod id_set;
pub mod items;
pub mod netting;
pub mod payload;
pub mod pgoutput;
pub mod plan;
pub mod row;
pub mod sequencer;
pub mod setup;
pub mod shape;
pub mod translate;
