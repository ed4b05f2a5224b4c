//! The local [`Log`], where events are kept between a source and its loader.
//!
//! It holds frames, under ids that rise by one from event to event. `docs/internals/formats.md` has
//! the bytes.

pub mod disk;
mod local;

pub use local::{Limits, Log};
