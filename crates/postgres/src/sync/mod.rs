//! The first copy: checks, the snapshot on the source, and the load into the target.

pub mod bootstrap;
pub mod first_copy;
pub mod meter;
pub mod preflight;
pub mod snapshot;
