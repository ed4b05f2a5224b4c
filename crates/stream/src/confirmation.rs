//! The confirmation policy: whether the source or the local log holds the changes that the target
//! still lacks.
//!
//! The source discards what is confirmed to it. Normally that is only what the target has
//! committed, so that losing the log is harmless. When the target is down or far behind, the
//! source's disk would fill, so the log takes over: it is synced, and its position is confirmed.
//!
//! Invariant: the slot stays before each prepare whose transaction has not ended. The source sends
//! a prepared transaction's changes only to a client that starts before the prepare. It keeps their
//! WAL until the transaction ends in any case, so confirming more would free nothing.

use std::collections::BTreeMap;
use std::time::Duration;

use txferry_core::event::{Event, Kind};
use txferry_core::{EventId, Position, Result, SourceTxnId};
use txferry_log::Log;

use crate::batch::Checkpoint;

/// Whether to sync the log and confirm its position, rather than the target's.
pub fn log_takes_over(target_down_for: Option<Duration>, log_bytes: u64) -> bool {
    const OUTAGE: Duration = Duration::from_secs(5);
    const FAR_BEHIND_BYTES: u64 = 1 << 30;
    target_down_for.is_some_and(|down| down > OUTAGE) || log_bytes > FAR_BEHIND_BYTES
}

/// The transactions in the log that are prepared and have not ended.
///
/// The log is read for them only when it takes over or has grown large, and each event only once.
#[derive(Default)]
pub struct OpenPrepares {
    next: EventId,
    position: Position,
    /// The first event of each transaction that is neither prepared nor ended.
    opened: BTreeMap<SourceTxnId, EventId>,
    prepares: BTreeMap<SourceTxnId, OpenPrepare>,
}

#[derive(Clone, Copy)]
pub struct OpenPrepare {
    pub txn: SourceTxnId,
    /// Its first and its last event.
    pub opened: EventId,
    pub prepared: EventId,
    /// A position from which the source would send it again.
    before: Position,
}

impl OpenPrepares {
    /// Syncs the log, and returns how much of it may be confirmed to the source.
    pub fn sync(&mut self, log: &Log) -> Result<Position> {
        let synced = log.sync()?;
        self.read(log)?;
        let before_prepares = self.prepares.values().map(|prepare| prepare.before);
        Ok(before_prepares.fold(synced, Ord::min))
    }

    /// Those whose events are all in the log, and that the source is not sending again.
    pub fn whole(&mut self, log: &Log) -> Result<Vec<OpenPrepare>> {
        self.read(log)?;
        let is_whole = |prepare: &OpenPrepare| {
            prepare.opened >= log.first_id() && !self.opened.contains_key(&prepare.txn)
        };
        Ok(self.prepares.values().copied().filter(is_whole).collect())
    }

    fn read(&mut self, log: &Log) -> Result<()> {
        loop {
            // The loader prunes only the events of transactions that have ended.
            let first = log.first_id();
            self.prepares.retain(|_, prepare| prepare.prepared >= first);
            self.next = self.next.max(first);
            let frame = match log.frame(self.next) {
                Ok(Some(frame)) => frame,
                Ok(None) => return Ok(()),
                Err(_) if log.first_id() > self.next => continue,
                Err(error) => return Err(error),
            };
            for event in frame.events() {
                let (id, event) = event?;
                self.accept(id, &event);
            }
            self.next = frame.end();
        }
    }

    fn accept(&mut self, id: EventId, event: &Event) {
        match event.kind {
            Kind::OpenTxn => {
                self.opened.insert(event.txn, id);
            }
            Kind::Resume => self.opened.clear(),
            Kind::PrepareTxn => {
                // One that was logged again stands after later commits, which tell nothing of it.
                let before = match self.prepares.get(&event.txn) {
                    _ if event.position > self.position => self.position,
                    Some(earlier) => earlier.before,
                    None => Position(0),
                };
                let prepare = OpenPrepare {
                    txn: event.txn,
                    opened: self.opened.remove(&event.txn).unwrap_or_default(),
                    prepared: id,
                    before,
                };
                self.prepares.insert(event.txn, prepare);
            }
            Kind::CommitTxn | Kind::AbortTxn => {
                self.opened.remove(&event.txn);
                self.prepares.remove(&event.txn);
            }
            _ => {}
        }
        self.position = self.position.max(event.position);
    }
}

/// How a new process goes on. Each position is the one to ask the source for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// The log holds what the source has discarded.
    KeptLog(Position),
    /// The source still has everything, so the log was emptied.
    EmptiedLog(Position),
    /// Neither has all that the target needs.
    Gap,
}

/// Keeps or empties the log of a new process. `origin` names the replication, and `confirmed` is
/// the slot's position.
pub fn start(log: &Log, origin: &str, target: Checkpoint, confirmed: Position) -> Result<Start> {
    let is_ours = log.origin().as_deref() == Some(origin);
    let spans_the_gap = is_ours && log.floor() <= target.position && confirmed <= log.position();
    if spans_the_gap && confirmed > target.resume {
        return Ok(Start::KeptLog(log.position()));
    }
    if confirmed > target.position {
        return Ok(Start::Gap);
    }
    // Between `resume` and `position` only prepared transactions can be missing. The sequencer
    // refuses the commit of one that is.
    let position = target.resume.max(confirmed);
    log.reset(origin, EventId(target.last_event.0 + 1), position)?;
    Ok(Start::EmptiedLog(position))
}
