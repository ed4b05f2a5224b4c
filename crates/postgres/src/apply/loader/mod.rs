//! Loads the log into the target, for as long as one connection lasts.
//!
//! Each batch is one target transaction, with the position in it, so whatever dies, a new loader
//! finds the data and the position in agreement, and skips what is there. It reads ahead first: the
//! more of the log a batch spans, the more is nullified.

mod batch;

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use txferry_core::nullify::Tally;
use txferry_core::{ObjectId, Result};
use txferry_job::{Job, State};
use txferry_pgwire::{Conn, ConnInfo};
use txferry_stream::catalog::Catalog;
use txferry_stream::items::{Cursor, GO_ON};
use txferry_stream::payload::Time;
use txferry_stream::sequencer::Sequencer;
use txferry_stream::shape::{self, Shape};

use crate::apply::early::Shared;
use crate::apply::link::Link;
use crate::apply::model::Model;
use crate::apply::pairs::{Ends, Pairs};
use crate::apply::watchdog::{Watchdog, Work};
use crate::feed::{Feed, Signals};
use crate::state::store::{self, Progress, Stored, Write};

/// While a backlog is being read, a batch waits until it has this much.
const BACKLOG_BATCH_BYTES: u64 = 24 << 20;
/// With an event on a whole object it waits for this much, or for the backlog's end: the rest may
/// well drop that object or copy it again, which saves more than starting early does.
const BACKLOG_OBJECT_BATCH_BYTES: u64 = 512 << 20;
/// An open transaction of this size is loaded as it arrives. In a backlog it has mostly committed
/// already, and nullifying it is worth more, unless it is too large for that anyway.
const EARLY_BYTES: u64 = 1 << 20;
const EARLY_BYTES_IN_BACKLOG: u64 = 16 << 20;
const MAX_WAITING_BATCHES: usize = 64;
const MAX_READ_AHEAD_BYTES: u64 = 2 << 30;
const TEND_INTERVAL: Duration = Duration::from_secs(1);

/// A target connection that holds the replication's lock, and what the target holds.
pub struct Attached {
    pub conn: Conn,
    pub model: Model,
    pub progress: Progress,
}

impl Attached {
    pub fn new(mut conn: Conn, name: &str, stored: Stored) -> Result<Self> {
        store::share_with_owner(&mut conn)?;
        let (records, stale) = (
            store::records(&mut conn, name)?,
            store::stale(&mut conn, name)?,
        );
        Ok(Self {
            model: Model::new(stored.setup, records, stale, conn.version()),
            conn,
            progress: stored.progress,
        })
    }

    pub fn catalog(&self) -> Catalog<Shape> {
        shape::catalog_of(
            &self.model.schema,
            self.model.setup.installed.generated_columns,
        )
    }
}

pub struct Loader<'a> {
    job: &'a Job,
    feed: &'a Feed,
    link: Link,
    model: Model,
    progress: Progress,
    catalog: Arc<Catalog<Shape>>,
    sequencer: Sequencer,
    pairs: Pairs<'a>,
    watchdog: Watchdog,
    /// Tables whose net changes have collided on a unique index, and for how many more batches
    /// they go in order.
    colliding: HashMap<ObjectId, u32>,
    /// Tables whose rows have broken a CHECK on the target, and when one last did.
    unchecked: HashMap<ObjectId, Instant>,
    unloaded_bytes: u64,
    /// What has been counted but not stored yet.
    dropped: Tally,
    decodes_cut_short: u64,
    awaits_refresh: bool,
}

impl<'a> Loader<'a> {
    pub fn new(
        job: &'a Job,
        info: &'a ConnInfo,
        feed: &'a Feed,
        attached: Attached,
        catalog: Catalog<Shape>,
    ) -> Result<Self> {
        let Attached {
            conn,
            model,
            progress,
        } = attached;
        let (mut link, catalog) = (Link::on(conn, &model.setup)?, Arc::new(catalog));
        let mut sequencer = Sequencer::new(progress.checkpoint, feed.log.first_id());
        let work = Work::default();
        let shared = Shared {
            log: feed.log.clone(),
            catalog: catalog.clone(),
            nullify: job.nullify,
            monitor: job.monitor.clone(),
            work: work.clone(),
        };
        let ends = &mut Ends {
            conn: &mut link.conn,
            sequencer: &mut sequencer,
            model: &model,
        };
        Ok(Self {
            pairs: Pairs::recover(job, info, shared, ends)?,
            watchdog: Watchdog::start(job, info, link.conn.backend_pid(), work),
            decodes_cut_short: job.monitor.update(|now| now.decodes_cut_short),
            awaits_refresh: false,
            colliding: HashMap::default(),
            unchecked: HashMap::default(),
            unloaded_bytes: 0,
            dropped: Tally::default(),
            job,
            feed,
            link,
            model,
            progress,
            catalog,
            sequencer,
        })
    }

    /// Returns when the feed has ended and all of it is loaded.
    pub fn run(mut self) -> Result<Attached> {
        let (mut tended_at, mut handled) = (Instant::now(), self.sequencer.next_id());
        self.publish();
        self.tend()?;
        loop {
            self.job.stop.check()?;
            let is_at_end = self.read_ahead()?;
            let Signals {
                live,
                in_backlog,
                due_before,
                end,
                ..
            } = *self.feed.signals();
            let next = self.sequencer.next_id();
            let is_finished = end.is_some_and(|end| next >= end);
            self.with_pairs(Pairs::settle)?;
            let holds_back = in_backlog && self.job.nullify && self.sequencer.has_object_events();
            let is_slice_read = handled < due_before && due_before <= next;
            let is_due = live || is_finished || !is_at_end || (is_slice_read && !holds_back);
            let enough = match (self.model.setup.dump.is_some(), holds_back) {
                (true, _) => MAX_READ_AHEAD_BYTES,
                (false, true) => BACKLOG_OBJECT_BATCH_BYTES,
                (false, false) => BACKLOG_BATCH_BYTES,
            };
            if is_due || self.unloaded_bytes >= enough {
                self.feed.signals().starving = false;
                while let Some(batch) = self.sequencer.take_batch() {
                    self.load(batch)?;
                }
                (handled, self.unloaded_bytes) = (next, 0);
            }
            if is_at_end && self.sequencer.waiting_batches() == 0 {
                self.advance_pairs(live, holds_back, is_finished)?;
            }
            if is_finished {
                self.with_pairs(Pairs::close)?;
                return Ok(Attached {
                    conn: self.link.conn,
                    model: self.model,
                    progress: self.progress,
                });
            }
            if tended_at.elapsed() >= TEND_INTERVAL {
                self.tend()?;
                tended_at = Instant::now();
            }
            self.wait_for_events()?;
        }
    }

    /// Returns whether it came to the log's end.
    fn read_ahead(&mut self) -> Result<bool> {
        let (end, generated_columns) = (
            self.feed.log.next_id(),
            self.model.setup.installed.generated_columns,
        );
        let flow =
            Cursor::new(&self.feed.log).read(self.sequencer.next_id().0..end.0, |_, event| {
                shape::read_event(
                    &mut self.sequencer,
                    &self.catalog,
                    generated_columns,
                    &event,
                )?;
                self.unloaded_bytes += event.payload.len() as u64;
                let is_enough = self.sequencer.waiting_batches() >= MAX_WAITING_BATCHES
                    || self.unloaded_bytes >= MAX_READ_AHEAD_BYTES;
                // A transaction's events may be handed on only up to the end of a block, or of the
                // transaction.
                if is_enough && event.position.0 > 0 {
                    Ok(ControlFlow::Break(()))
                } else {
                    GO_ON
                }
            })?;
        Ok(flow.is_continue())
    }

    fn wait_for_events(&mut self) -> Result<()> {
        const IDLE: Duration = Duration::from_millis(100);
        const HEARTBEAT_SECONDS: f64 = 5.0;
        self.feed.signals().starving = true;
        if self.feed.log.wait(self.sequencer.next_id(), IDLE) {
            return Ok(());
        }
        let live = self.feed.signals().live;
        self.job.monitor.update(|now| match live {
            true => (now.state, now.lag_seconds, now.blocked_by) = (State::Following, 0.0, None),
            false => now.lag_seconds = self.progress.current_at.seconds_ago(),
        });
        // Lag is counted from the last time that the target lacked nothing, so an idle source must
        // move that too.
        if live && self.progress.current_at.seconds_ago() > HEARTBEAT_SECONDS {
            let before = self.progress;
            self.progress.current_at = Time::now();
            Write::progress(&self.job.name, &before, &self.progress).run(&mut self.link.conn)?;
            self.publish();
        }
        Ok(())
    }

    fn with_pairs<T>(
        &mut self,
        work: impl FnOnce(&mut Pairs<'a>, &mut Ends) -> Result<T>,
    ) -> Result<T> {
        work(
            &mut self.pairs,
            &mut Ends {
                conn: &mut self.link.conn,
                sequencer: &mut self.sequencer,
                model: &self.model,
            },
        )
    }

    fn advance_pairs(&mut self, live: bool, holds_back: bool, is_finished: bool) -> Result<()> {
        // A transaction that skipped a stale table's rows must not outlast the snapshot that
        // replaces them.
        let may_start = self.is_exact() && !self.sequencer.is_replaying();
        let start_bytes = match (
            may_start && !is_finished && self.model.setup.dump.is_none(),
            live,
        ) {
            (false, _) => u64::MAX,
            (true, true) => EARLY_BYTES,
            (true, false) if holds_back => BACKLOG_OBJECT_BATCH_BYTES,
            (true, false) => EARLY_BYTES_IN_BACKLOG,
        };
        self.with_pairs(|pairs, ends| {
            pairs.advance(ends, start_bytes, may_start && (live || is_finished))
        })
    }

    /// Whether no table waits to be copied anew. A dump brings its own scope.
    fn is_exact(&self) -> bool {
        let setup = &self.model.setup;
        self.model.is_exact(if setup.dump.is_some() {
            &setup.scope
        } else {
            &self.job.scope
        })
    }

    fn tend(&mut self) -> Result<()> {
        self.with_pairs(Pairs::tend)?;
        let name = &self.job.name;
        let open_txns = if self.pairs.is_empty() {
            Vec::new()
        } else {
            store::txn_map(&mut self.link.conn, name)?
        };
        self.job.monitor.update(|now| now.open_txns = open_txns);
        self.model
            .learn_stale(store::stale(&mut self.link.conn, name)?);
        if self.is_exact() {
            return Ok(());
        }
        // A snapshot waits for every transaction in the source's cluster, which may be the target's
        // too.
        self.with_pairs(Pairs::give_up)?;
        if !self.job.until_caught_up && !self.awaits_refresh {
            self.feed.signals().refresh = self.model.refresh(&self.job.scope);
            self.awaits_refresh = true;
        }
        Ok(())
    }

    /// Tells the capture and the monitor where the target stands.
    fn publish(&self) {
        const BEHIND_SECONDS: f64 = 5.0;
        let mut signals = self.feed.signals();
        (signals.durable, signals.detached_since) = (self.progress.checkpoint.resume, None);
        signals.current_at = Some(self.progress.current_at);
        let lag_seconds = self.progress.current_at.seconds_ago();
        let state = if signals.live && lag_seconds < BEHIND_SECONDS {
            State::Following
        } else {
            State::CatchingUp
        };
        drop(signals);
        self.job.monitor.update(|now| {
            (now.state, now.lag_seconds, now.blocked_by) = (state, lag_seconds, None)
        });
    }
}
