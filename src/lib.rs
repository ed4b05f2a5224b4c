//! Batches of replication events, for other tools: what `txferry events` prints, as values.
//!
//! ```no_run
//! let query = txferry::Query::default().after(100).at_most(50).policy("sales.*")?.nullified();
//! for event in txferry::events("thrift://metastore:9083", &query)? {
//!     println!("{} {} {:?}", event.id, event.kind, event.object);
//! }
//! # Ok::<(), txferry::Error>(())
//! ```
//!
//! [`Tasks`] gives the HiveQL and the copies that replicate a warehouse, as `txferry tasks` does.

mod tasks;

pub use self::tasks::Tasks;
pub use txferry_core::nullify::Rule;
pub use txferry_core::{Error, EventId, Result};
pub use txferry_hive::tasks::{FolderCopy, Task, TaskBatch};
pub use txferry_job::DetailedEvent;
pub use txferry_job::ListedEvent as Event;
use txferry_job::{Backend, EventQuery};

/// Which events to take. By default, all of them as they are.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Query {
    batch: EventQuery,
    keeps_removed: bool,
}

impl Query {
    /// Starts after the event with this id.
    pub fn after(mut self, id: u64) -> Self {
        self.batch.after = EventId(id);
        self
    }

    /// Takes at most so many events, counted before any is removed.
    pub fn at_most(mut self, events: u64) -> Self {
        self.batch.max = Some(events);
        self
    }

    /// Takes only the events of `db.*` or `db.table`. Each call adds one such policy.
    pub fn policy(mut self, policy: &str) -> Result<Self> {
        self.batch.scope.include.push(policy.parse()?);
        Ok(self)
    }

    /// Leaves out the events that later ones in the batch make pointless.
    pub fn nullified(mut self) -> Self {
        self.batch.nullify = true;
        self.keeps_removed = false;
        self
    }

    /// Keeps those events, each with its [`Event::rule`] and [`Event::nullified_by`].
    pub fn explained(mut self) -> Self {
        self.batch.nullify = true;
        self.keeps_removed = true;
        self
    }
}

/// Reads a batch from a dump of either back end (a folder or `s3://…`), or from a metastore
/// (`thrift://…`).
pub fn events(place: &str, query: &Query) -> Result<Vec<Event>> {
    let mut events = Vec::new();
    for_each_event(place, query, |line| {
        events.push(line.event);
        Ok(())
    })?;
    Ok(events)
}

/// As [`events`], with each event's details. It hands them over as they are read.
pub fn for_each_event(
    place: &str,
    query: &Query,
    mut each: impl FnMut(DetailedEvent) -> Result<()>,
) -> Result<()> {
    let is_hive = place.starts_with("thrift://") || txferry_dump::backend_of(place)? == "hive";
    let backend: &dyn Backend = if is_hive {
        &txferry_hive::Hive::default()
    } else {
        &txferry_postgres::Postgres::default()
    };
    backend.events(place, &query.batch, &mut |line| {
        if query.keeps_removed || line.event.rule.is_none() {
            each(line)?;
        }
        Ok(())
    })
}
