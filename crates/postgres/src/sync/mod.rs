//! Copying and mending tables: the checks before a first copy, the snapshot on the source, and the
//! load into the target.

pub mod beside;
pub mod bootstrap;
pub mod copy_range;
pub mod databases;
mod ddl;
pub mod fill;
pub mod first_copy;
pub mod mend;
pub mod meter;
pub mod own_schema;
pub mod preflight;
pub mod rehearsal;
pub mod repair;
pub mod roles;
pub mod settings;
mod slot_wait;
pub mod snapshot;
pub mod views;
