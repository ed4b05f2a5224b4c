//! PostgreSQL connections, for SQL and for replication.
//!
//! The client is synchronous. Every wait notices a [`txferry_core::Stop`], and no text made here
//! holds a password.
//!
//! From the top down: `conninfo` reads a connection string, `conn` has [`Conn`] and each kind of
//! exchange, `wire` moves whole messages, and `socket` and `tls` lie under that.

mod cancel;
mod conn;
mod conninfo;
mod encoding;
mod error;
mod message;
mod row;
mod socket;
pub mod sqlstate;
mod tag;
mod text;
mod tls;
mod wire;

pub use cancel::Canceller;
pub use conn::{Conn, FAILED_AHEAD, Failure, Options, Outcome, StreamMessage};
pub use conninfo::ConnInfo;
pub use encoding::{decode, encode};
pub use row::Row;
pub use text::{format_lsn, ident, literal, parse_lsn};
