//! Sessions on a server, and what every command reads through them.

pub mod array;
pub mod cutover_marker;
pub mod generated;
pub mod reading;
pub mod releases;
pub mod sequences;
pub mod session;
