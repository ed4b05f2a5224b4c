//! The local [`Log`], where events are kept between a source and its loader.
//!
//! It holds frames, under ids that rise by one from event to event. On disk it is a folder with a
//! control file and numbered segment files. `docs/internals/formats.md` has the bytes.
//!
//! Start with `log.rs`. `recover.rs` says what becomes of a log after a crash.

mod cache;
mod control;
pub mod disk;
mod error;
mod log;
mod recover;
mod segment;
mod state;
mod tail;

pub use log::{Limits, Log};
