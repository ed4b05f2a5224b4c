//! PostgreSQL schemas as records.
//!
//! ```text
//! source catalogs ──► Record ──► Schema ──► SQL for the target
//! (`install`, sql/)   (JSON)     (pure)     (`render`)
//! ```
//!
//! A record is the whole state of one object, never the statement that made it. The first copy
//! reads every record; afterwards event triggers send the records that each command changed,
//! through the same queries. One renderer turns the difference between two sets of records into
//! DDL. Only `install` does I/O.

mod advance;
mod compare;
mod control;
pub mod install;
mod labels;
mod names;
mod reconcile;
mod record;
mod rehearsal;
mod reload;
mod render;
mod respell;
mod routing;
mod schema;
mod select;
mod statements;
mod tasks;
mod withhold;

pub use control::{Change, ControlEvent};
pub use reconcile::{Clearing, Completion, Reconciler};
pub use record::{Column, FORMAT, Generated, Record, Table};
pub use rehearsal::{Rehearsal, Step};
pub use schema::{Ddl, FirstCopy, Roles, Schema, SchemaUpdate, Settings};
pub use withhold::withhold;
