//! Copying tables: the checks before a first copy, the snapshot on the source, and the load into
//! the target.

pub mod bootstrap;
mod copy_range;
pub mod first_copy;
pub mod meter;
pub mod preflight;
pub mod rehearsal;
mod slot_wait;
pub mod snapshot;
