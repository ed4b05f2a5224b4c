//! What the command line and a back end tell one another.

mod backend;
mod findings;
mod monitor;
mod lock;
mod retry;
pub mod workers;

pub use backend::{Backend, Difference, EventQuery, Finding, Job, ListedEvent, MapEntry, Severity, Status};
pub use findings::Findings;
pub use monitor::{Monitor, Activity, State, TableProgress};
pub use lock::FolderLock;
pub use retry::outlive;
