//! Loads a transaction that is still open or prepared on the source, in a target transaction of its
//! own.
//!
//! This is only a head start: after any failure the transaction is rolled back, and loaded whole at
//! its commit.
//!
//! The main loader offers the transaction's events as they stand, and this thread makes the target
//! match. Each piece that may hold a subtransaction starts with a savepoint. When events that were
//! loaded are taken back, it rolls back to the savepoint before them and loads again what is left.
//! That is what lets a piece be netted.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::JoinHandle;

use txferry_core::nullify::Tally;
use txferry_core::{Error, ErrorKind, EventId, Result, Stop};
use txferry_job::Monitor;
use txferry_job::workers::joined;
use txferry_log::Log;
use txferry_pgwire::literal;
use txferry_stream::catalog::{Catalog, CatalogTxn};
use txferry_stream::id_set::IdSet;
use txferry_stream::sequencer::EventRun;
use txferry_stream::shape::Shape;

use crate::apply::apply::{self, Care, Setting};
use crate::apply::link::Link;
use crate::apply::model::Model;
use crate::apply::watchdog::Work;

/// What a thread needs to load by itself.
#[derive(Clone)]
pub struct Shared {
    pub log: Log,
    pub catalog: Arc<Catalog<Shape>>,
    pub nullify: bool,
    pub monitor: Monitor,
    pub work: Work,
}

#[derive(Clone)]
pub struct Offer {
    pub events: IdSet,
    /// What the target holds without this transaction.
    pub committed: Model,
    pub has_object_events: bool,
    pub has_subtxns: bool,
    pub ending: Option<Ending>,
}

#[derive(Clone)]
pub enum Ending {
    Commit,
    Prepare { gid: String },
}

pub struct Early {
    pub writer: CatalogTxn,
    /// The last offer.
    pub offered: Offer,
    mailbox: Arc<Mailbox>,
    stop: Stop,
    thread: Option<JoinHandle<Result<(Link, Tally)>>>,
}

#[derive(Default)]
struct Mailbox {
    offer: Mutex<Option<Offer>>,
    changed: Condvar,
}

impl Early {
    /// `link` has begun the target transaction.
    pub fn start(
        mut link: Link,
        shared: Shared,
        writer: CatalogTxn,
        offer: Offer,
        stop: Stop,
    ) -> Result<Self> {
        link.conn.set_stop(stop.clone());
        let mailbox = Arc::new(Mailbox {
            offer: Mutex::new(Some(offer.clone())),
            changed: Condvar::new(),
        });
        let worker = Worker {
            link,
            shared,
            writer: writer.clone(),
            model: offer.committed.clone(),
            based_on: offer.committed.generation,
            loaded: IdSet::default(),
            savepoints: Vec::new(),
            nullified: Tally::default(),
        };
        let (inbox, halt) = (mailbox.clone(), stop.clone());
        let thread = std::thread::Builder::new().spawn(move || worker.run(&inbox, &halt));
        let thread =
            thread.map_err(|error| Error::failed(format!("cannot start a thread: {error}")))?;
        Ok(Self {
            writer,
            offered: offer,
            mailbox,
            stop,
            thread: Some(thread),
        })
    }

    /// Replaces any offer that has not been taken up yet.
    pub fn offer(&mut self, offer: Offer) {
        *self
            .mailbox
            .offer
            .lock()
            .unwrap_or_else(PoisonError::into_inner) = Some(offer.clone());
        self.mailbox.changed.notify_one();
        self.offered = offer;
    }

    pub fn has_ended(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// Waits for the ending that was offered. On success the connection is idle again.
    pub fn join(mut self) -> Result<(Link, Tally)> {
        self.thread
            .take()
            .map_or_else(|| Err(Error::stopped()), |thread| joined(thread.join()))
    }
}

impl Drop for Early {
    /// The thread ends at its next step and closes its connection, which aborts its transaction.
    fn drop(&mut self) {
        if self.thread.is_some() {
            self.stop.request();
            self.mailbox.changed.notify_one();
        }
    }
}

struct Worker {
    link: Link,
    shared: Shared,
    writer: CatalogTxn,
    /// The committed model of that generation, with this transaction's own changes.
    model: Model,
    based_on: u64,
    loaded: IdSet,
    /// For each savepoint, the first event that was loaded after it.
    savepoints: Vec<EventId>,
    nullified: Tally,
}

impl Worker {
    fn run(mut self, mailbox: &Mailbox, stop: &Stop) -> Result<(Link, Tally)> {
        loop {
            let offer = Self::next_offer(mailbox, stop)?;
            match self.shared.work.clone().early(|| self.load(&offer)) {
                Err(error) if error.kind() == ErrorKind::TransactionRollback => {
                    self.shared.monitor.update(|now| now.decodes_cut_short += 1);
                    if self.writer.has_aborted() || offer.ending.is_some() {
                        return Err(error);
                    }
                    // Only a subtransaction has aborted, and the next offer will be without it.
                    self.roll_back_to(self.loaded.end())?;
                    continue;
                }
                loaded => loaded?,
            }
            let Some(ending) = offer.ending else { continue };
            self.link.alter(self.model.schema.finish_syncs())?;
            self.link.wait()?;
            self.link.conn.execute(&match ending {
                Ending::Commit => "commit".to_owned(),
                Ending::Prepare { gid } => format!("prepare transaction {}", literal(&gid)),
            })?;
            return Ok((self.link, self.nullified));
        }
    }

    fn next_offer(mailbox: &Mailbox, stop: &Stop) -> Result<Offer> {
        const STOP_CHECK: std::time::Duration = std::time::Duration::from_millis(100);
        let mut offer = mailbox.offer.lock().unwrap_or_else(PoisonError::into_inner);
        loop {
            stop.check()?;
            if let Some(offer) = offer.take() {
                return Ok(offer);
            }
            offer = mailbox
                .changed
                .wait_timeout(offer, STOP_CHECK)
                .unwrap_or_else(PoisonError::into_inner)
                .0;
        }
    }

    fn load(&mut self, offer: &Offer) -> Result<()> {
        if let Some(first_undone) = self.loaded.first_missing_from(&offer.events) {
            self.roll_back_to(first_undone)?;
        }
        if self.based_on != offer.committed.generation {
            (self.model, self.based_on) = (offer.committed.clone(), offer.committed.generation);
            if offer.has_object_events {
                let parts = self.parts(&self.loaded);
                self.model.rehearse(&self.shared.log, &parts)?;
            }
        }
        let piece = offer.events.clone().split_off(self.loaded.end());
        if piece.is_empty() {
            return Ok(());
        }
        if offer.has_subtxns {
            self.set_savepoint()?;
        }
        let (
            Shared {
                log,
                catalog,
                nullify,
                ..
            },
            parts,
        ) = (&self.shared, self.parts(&piece));
        let care = &Care {
            nullify: *nullify,
            ..Care::default()
        };
        let setting = Setting {
            log,
            catalog,
            care,
            uncommitted: true,
            has_object_events: offer.has_object_events,
        };
        let applied = apply::apply(&mut self.link, &mut self.model, &setting, &parts)?;
        self.link.wait()?;
        self.nullified.merge(&applied.nullified);
        self.loaded = offer.events.clone();
        Ok(())
    }

    fn parts(&self, events: &IdSet) -> Vec<EventRun> {
        events
            .runs()
            .iter()
            .map(|ids| EventRun {
                ids: ids.clone(),
                writer: Some(self.writer.clone()),
            })
            .collect()
    }

    /// Each open savepoint takes a lock on the target, so past a few the newest is replaced.
    fn set_savepoint(&mut self) -> Result<()> {
        const MAX_SAVEPOINTS: usize = 32;
        if self.savepoints.last() == Some(&self.loaded.end()) {
            return Ok(());
        }
        if self.savepoints.len() == MAX_SAVEPOINTS {
            self.savepoints.pop();
            self.link
                .send_plain(&format!("release savepoint s{}", self.savepoints.len()))?;
        }
        self.link
            .send_plain(&format!("savepoint s{}", self.savepoints.len()))?;
        self.savepoints.push(self.loaded.end());
        Ok(())
    }

    /// Undoes at least the events from `first` on.
    fn roll_back_to(&mut self, first: EventId) -> Result<()> {
        self.savepoints.truncate(
            self.savepoints
                .partition_point(|savepoint| *savepoint <= first),
        );
        let start = *self
            .savepoints
            .last()
            .ok_or_else(|| Error::failed("there is no savepoint to go back to"))?;
        self.link.roll_back(&format!(
            "rollback to savepoint s{}",
            self.savepoints.len() - 1
        ))?;
        self.loaded.split_off(start);
        self.based_on = 0;
        Ok(())
    }
}
