//! Batches of committed transactions, and the checkpoint that a target stores with each.

use std::ops::Range;

use txferry_core::{EventId, Position, SourceTxnId};

use crate::catalog::CatalogTxn;

/// How many sequences one target transaction sets, since it keeps a lock on each.
pub const SEQUENCES_AT_ONCE: u64 = 1000;

/// How far a target has come. It is stored with the data that it describes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Checkpoint {
    /// The applied position: every transaction that ended up to here is loaded.
    pub position: Position,
    /// The event with that position.
    pub last_event: EventId,
    /// From here the source sends all that is still needed. It stays before each prepare whose
    /// transaction is not loaded yet.
    pub resume: Position,
    /// From here the log holds all that is still needed.
    pub replay_from: EventId,
}

/// Consecutive events of the log.
#[derive(Clone, Debug)]
pub struct EventRun {
    pub ids: Range<u64>,
    /// Set if the events are all of one transaction that the catalog knows.
    pub txn: Option<CatalogTxn>,
}

/// Committed transactions, each from its open to its commit, and `Progress` events.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub runs: Vec<EventRun>,
    /// Set if this is one transaction, which has an entry in the txn map.
    pub mapped: Option<SourceTxnId>,
    /// How many events change a whole object.
    pub object_events: usize,
    /// Whether this is one transaction, which only gives many sequences their values.
    pub(crate) is_of_sequences: bool,
    /// Whether later transactions must go into another batch.
    pub(crate) closed: bool,
}

impl Batch {
    /// What follows the commit at `last`, if anything does.
    #[must_use]
    pub fn after(&self, last: EventId) -> Option<Batch> {
        let index = self.runs.iter().position(|run| run.ids.contains(&last.0))?;
        let mut runs = self.runs[index..].to_vec();
        runs[0].ids.start = last.0 + 1;
        runs.retain(|run| !run.ids.is_empty());
        (!runs.is_empty()).then_some(Batch { runs, ..*self })
    }

    /// What comes up to the event `last`, with that event.
    #[must_use]
    pub(crate) fn until(&self, last: EventId) -> Batch {
        let mut runs = self.runs.clone();
        if let Some(index) = runs.iter().position(|run| run.ids.contains(&last.0)) {
            runs.truncate(index + 1);
            runs[index].ids.end = last.0 + 1;
        }
        Batch { runs, ..*self }
    }

    pub(crate) fn events(&self) -> u64 {
        let lengths = self.runs.iter().map(|run| run.ids.end - run.ids.start);
        lengths.sum()
    }

    /// The limits bound the memory that planning a batch takes.
    pub(crate) fn is_full(&self) -> bool {
        const MAX_OBJECT_EVENTS: usize = 20_000;
        const MAX_RUNS: usize = 100_000;
        self.object_events >= MAX_OBJECT_EVENTS || self.runs.len() >= MAX_RUNS
    }

    #[inline]
    pub(crate) fn push(&mut self, ids: Range<u64>, txn: Option<&CatalogTxn>) {
        if let Some(last) = self.runs.last_mut()
            && last.ids.end == ids.start
            && last.txn.is_none()
            && txn.is_none()
        {
            last.ids.end = ids.end;
            return;
        }
        self.runs.push(EventRun {
            ids,
            txn: txn.cloned(),
        });
    }
}
