//! Sessions on a server, and what every command reads through them.

pub mod array;
pub mod both_ends;
pub mod catalog;
pub mod columns;
pub mod cutover_marker;
pub mod generated;
pub mod hashing;
pub mod incarnation;
pub mod pooler;
pub mod reading;
pub mod releases;
pub mod sequences;
pub mod session;
pub mod standbys;
