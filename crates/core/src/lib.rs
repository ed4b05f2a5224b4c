//! The rules of replication that hold for every back end. Nothing here does I/O, reads a clock or
//! draws a random number.

pub mod error;
pub mod event;
mod frame;
pub mod ids;
pub mod nullify;
pub mod path;
pub mod policy;
mod stop;
pub mod txn_map;

pub use error::{Error, ErrorKind, Result};
pub use ids::{EventId, ObjectId, Position, SourceTxnId, TargetTxnId};
pub use path::ObjectPath;
pub use policy::{Policy, Scope};
pub use stop::Stop;
