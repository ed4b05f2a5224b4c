//! Reads the notification log to its end, and keeps a snapshot of the transactions in step with it.

use std::time::SystemTime;

use txferry_core::{Error, Result};

use super::Source;
use super::change::{Change, Record};
use super::history::{History, TxnState};
use super::notifications::{self, Pages};
use crate::image::Cursor;
use crate::model::TxnSnapshot;

/// The nullifier is run over a backlog each time that it has grown by this many events.
const FORGET_EVERY: usize = 50_000;

/// The events of a batch that have been read so far.
pub struct Backlog {
    pub history: History,
    /// The id of the last notification that has been read.
    pub position: u64,
    /// When the log was last asked for its end, in seconds since 1970.
    pub read_at: u64,
    keeps_events: bool,
}

impl Backlog {
    pub fn after(cursor: &Cursor, keeps_events: bool) -> Self {
        Self {
            history: History::after(cursor),
            position: cursor.position,
            read_at: 0,
            keeps_events,
        }
    }

    /// Adds all new events, and returns the source's transactions as of the last one.
    pub fn read_to_end(&mut self, source: &mut Source<'_>) -> Result<TxnSnapshot> {
        let start = self.position;
        self.read_at = SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .as_secs();
        let mut txns = source.metastore.txn_snapshot()?;
        self.read_events(source, &mut txns)?;
        if self.position == start {
            // An empty page means that nothing has happened, or that all of it has expired.
            let latest = source.metastore.latest_notification()?;
            if latest < start {
                return Err(Error::failed(format!(
                    "the source's log ends at event {latest}, before event {start}"
                ))
                .with_note("it may have been restored from a backup; nothing was changed")
                .with_help("to make the target equal to it again, run with --reconcile"));
            }
            if latest > start {
                self.read_events(source, &mut txns)?;
                if self.position == start {
                    return Err(notifications::expired(start + 1, latest));
                }
            }
        }
        self.add_unlogged_aborts(&txns);
        Ok(txns)
    }

    fn read_events(&mut self, source: &mut Source<'_>, txns: &mut TxnSnapshot) -> Result<()> {
        let highest_in_snapshot = txns.highest;
        let may_forget = source.job.nullify && !self.keeps_events;
        let mut forget_at = self.history.events.len() + FORGET_EVERY;
        let mut pages = Pages::after(self.position, &source.selection.scope);
        while let Some(page) = pages.next(source.metastore)? {
            for record in page.records {
                advance_snapshot(txns, highest_in_snapshot, &record.change);
                self.history.add(record);
            }
            if may_forget && self.history.events.len() >= forget_at {
                self.history.forget_pointless();
                forget_at = self.history.events.len() + FORGET_EVERY;
            }
            let monitor = &source.job.monitor;
            monitor.update(|now| now.lag_seconds = now.lag_seconds.max(page.age_seconds));
            self.position = page.last_id;
        }
        Ok(())
    }

    /// Hive logs no event when a transaction times out. So one that is no longer open, and whose
    /// end is not in the log, has aborted.
    fn add_unlogged_aborts(&mut self, txns: &TxnSnapshot) {
        let mut aborted = Vec::new();
        for (id, txn) in &self.history.txns {
            if txn.state == TxnState::Open && !txns.open.contains(id) {
                aborted.push(*id);
            }
        }
        for txn in aborted {
            self.history.add(Record {
                position: self.position,
                change: Change::Abort { txn },
            });
        }
    }
}

/// Applies an event to a snapshot, which may have been taken before or after the event.
fn advance_snapshot(txns: &mut TxnSnapshot, highest_in_snapshot: u64, change: &Change) {
    match *change {
        Change::Open { txn } if txn > highest_in_snapshot => {
            txns.open.insert(txn);
            txns.highest = txns.highest.max(txn);
        }
        Change::Commit { txn, .. } => {
            txns.open.remove(&txn);
        }
        Change::Abort { txn } if txns.open.contains(&txn) => {
            txns.open.remove(&txn);
            txns.aborted.insert(txn);
        }
        _ => {}
    }
}
