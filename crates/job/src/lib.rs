//! What the command line and a back end tell one another.

mod backend;
mod findings;
mod monitor;
mod stop;

pub use backend::{Backend, Difference, EventQuery, Finding, Job, ListedEvent, MapEntry, Severity, Status};
pub use findings::Findings;
pub use monitor::{Monitor, Snapshot, State, TableProgress};
pub use stop::{Stop, outlive};
