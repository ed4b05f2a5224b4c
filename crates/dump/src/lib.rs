//! Dumps: a source's history as numbered increments in a folder or in S3, for every back end.
//!
//! An increment is its events, its named blobs and a [`Manifest`]. Increments are numbered from 1
//! without a gap, each names the one before it, and none changes once it is published. No byte is
//! handed over before it has been checked, so damage of any kind is an error and never wrong data.
//!
//! [`Dump`] reads a dump, and [`Dump::begin`] gives the [`IncrementWriter`] that adds to it.
//! `docs/internals/formats.md` has the bytes.

mod chain;
mod chunks;
mod dump;
mod error;
mod frames;
mod manifest;
mod names;
mod write;

pub use chunks::BlobReader;
pub use dump::{Dump, backend_of};
pub use manifest::Manifest;
pub use write::{BlobWriter, IncrementWriter};
