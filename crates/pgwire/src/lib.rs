//! PostgreSQL connections, for SQL and for replication.
//!
//! The client is synchronous. Every wait notices a [`txferry_core::Stop`], and no text made here
//! holds a password.

mod cancel;
mod conn;
mod conninfo;
mod encoding;
mod message;
mod pipeline;
mod replication;
mod row;
mod socket;
pub mod sqlstate;
mod startup;
mod text;
mod tls;
mod wire;

pub use cancel::Canceller;
pub use conn::{Conn, Options};
pub use conninfo::ConnInfo;
pub use encoding::{decode, encode};
pub use pipeline::{Failure, Outcome};
pub use replication::Replication;
pub use row::Row;
pub use text::{format_lsn, ident, literal, parse_lsn};
