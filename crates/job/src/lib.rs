//! What the command line and a back end tell one another, and the tools that both engines use to
//! run a job: retries, a pool of workers, a throttle and a folder lock.

mod argument;
mod backend;
mod copy_progress;
mod findings;
mod limits;
mod lock;
mod monitor;
pub mod panics;
mod retry;
pub mod workers;

pub use argument::as_argument;
pub use backend::{
    Backend, DetailedEvent, Difference, EventQuery, Finding, Job, ListedEvent, MapEntry, Severity,
    Status,
};
pub use copy_progress::{CopyPhase, CopyProgress};
pub use findings::Findings;
pub use limits::{CopyLimits, Throttle};
pub use lock::FolderLock;
pub use monitor::{Activity, Monitor, State, TableProgress};
pub use retry::retry_transient;
