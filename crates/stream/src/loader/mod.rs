//! Loads the log into the target, for as long as one connection lasts.
//!
//! Each batch is one target transaction, with the checkpoint in it. So whatever dies, a new loader
//! finds the data and the checkpoint in agreement, and skips what is there.
//!
//! One [`Loader::step`] reads ahead, asks the [schedule](crate::schedule) what is due, and does
//! that.

mod ahead;
mod apply;
mod batch;
mod catch_up;
mod freshness;
mod relabel;
pub mod retry;
mod spread;
mod txn_map;
pub mod worker;

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use txferry_core::nullify::Tally;
use txferry_core::{EventId, Position, Result};
use txferry_job::Job;

use self::ahead::Ahead;
use self::catch_up::Held;
use self::retry::RetryHistory;
use self::txn_map::TxnMap;
use self::worker::{Spawner, WorkerContext};
use crate::catalog::Catalog;
use crate::cursor::{Cursor, GO_ON};
use crate::feed::{FeedReader, Feedback, LoaderState};
use crate::lanes::LaneEnd;
use crate::model::Model;
use crate::payload::Time;
use crate::reader;
use crate::schedule::{Input, Phase, Situation, Streaming, Waiting};
use crate::sequencer::Sequencer;
use crate::shape::Shape;
use crate::target::{Progress, Target};
use crate::tuning::Tuning;

const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(1);

/// What a loader starts from.
pub struct Start<T: Target> {
    pub target: T,
    pub spawner: Box<dyn Spawner<T::Session>>,
    /// What the target holds.
    pub model: Model,
    pub progress: Progress,
    /// The shapes of the model's tables.
    pub catalog: Catalog<Shape>,
    pub tuning: Tuning,
}

/// What to do after a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Take another, when there are more events or a short while has passed.
    Again,
    /// The feed has ended, and all of it is loaded.
    Finished,
}

pub struct Loader<T: Target> {
    job: Job,
    feed: FeedReader,
    tuning: Tuning,
    target: T,
    txn_map: TxnMap<T>,
    sequencer: Sequencer,
    catalog: Arc<Catalog<Shape>>,
    /// What the target holds once it has committed all that was sent.
    model: Model,
    progress: Progress,
    ahead: Ahead,
    /// The lanes that have committed a batch which the checkpoint has not passed.
    unfinished: Vec<LaneEnd>,
    /// The likely cause is a unique value that passes from one row to another, as it will again.
    have_lanes_failed: bool,
    /// When the source was in the state that the target holds. It may be later than the stored
    /// time.
    current_at: Time,
    retries: RetryHistory,
    /// How far the log had been read when batches were last loaded, and how much has been read
    /// since.
    loaded_at: EventId,
    waiting_bytes: u64,
    /// The events that aborts have removed, and that are not in the stored counts yet.
    dropped: Tally,
    /// The monitor's count when it was last stored.
    decodes_cut_short: u64,
    held: Held,
    /// Whether a sync is under way, which may be of an object that is live.
    is_syncing: bool,
    maintained_at: Instant,
}

impl<T: Target> Loader<T> {
    pub fn new(job: &Job, feed: FeedReader, start: Start<T>, now: Instant) -> Result<Self> {
        let Start {
            mut target,
            spawner,
            model,
            progress,
            catalog,
            tuning,
        } = start;
        let catalog = Arc::new(catalog);
        let mut sequencer = Sequencer::new(progress.checkpoint, feed.log().first_id());
        let context = WorkerContext {
            log: feed.log().clone(),
            catalog: catalog.clone(),
            nullify: job.nullify,
            monitor: job.monitor.clone(),
            tuning,
        };
        let txn_map = TxnMap::recover(job, context, spawner, &mut target, &mut sequencer)?;
        let mut loader = Self {
            job: job.clone(),
            unfinished: target.lane_ends()?,
            have_lanes_failed: false,
            ahead: Ahead::new(progress.checkpoint, feed.log().next_id()),
            feed,
            tuning,
            target,
            txn_map,
            loaded_at: sequencer.next_id(),
            sequencer,
            catalog,
            held: Held::new(&model, progress.checkpoint),
            model,
            progress,
            current_at: progress.current_at,
            retries: RetryHistory::default(),
            waiting_bytes: 0,
            dropped: Tally::default(),
            decodes_cut_short: job.monitor.update(|now| now.decodes_cut_short),
            is_syncing: false,
            maintained_at: now,
        };
        loader.forget_finished_lanes();
        loader.send_feedback(LoaderState::Loading);
        loader.show_lag();
        loader.maintain()?;
        Ok(loader)
    }

    pub fn model(&self) -> &Model {
        &self.model
    }

    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    /// The target, for use between steps.
    pub fn target(&mut self) -> &mut T {
        &mut self.target
    }

    /// Ends the loader, and leaves its connection open.
    pub fn into_target(self) -> T {
        self.target
    }

    /// While a sync is under way, no transaction is loaded before its commit.
    pub fn set_syncing(&mut self, is_syncing: bool) -> Result<()> {
        self.is_syncing = is_syncing;
        if !is_syncing {
            return Ok(());
        }
        self.await_answers(0)?;
        self.txn_map
            .abort_all(&mut self.target, &mut self.sequencer)
    }

    /// Waits until there are more events, or a short while has passed.
    pub fn wait(&self) {
        self.feed.wait(self.sequencer.next_id());
    }

    /// When the source was in the state that the target holds.
    pub fn current_at(&self) -> Time {
        self.current_at
    }

    /// Returns when the feed has ended and all of it is loaded.
    pub fn run(&mut self) -> Result<()> {
        while self.step(Instant::now())? == Step::Again {
            self.wait();
        }
        Ok(())
    }

    /// Does all that is due, without waiting for events. After an error the loader cannot go on.
    pub fn step(&mut self, now: Instant) -> Result<Step> {
        self.job.stop.check()?;
        let started_at = self.sequencer.next_id();
        self.take_answers(now)?;
        let reading = self.read_ahead()?;
        self.txn_map.settle(&mut self.target, &mut self.sequencer)?;

        let situation = self.situation(reading);
        if situation.should_load(&self.tuning) {
            self.load_waiting_batches(now)?;
        }
        let has_loaded_all = reading.is_continue() && self.sequencer.waiting_batches() == 0;
        if has_loaded_all {
            let streaming = self.streaming(&situation);
            // A worker has a session of its own, which must see every commit before its events.
            if self.txn_map.has_due(&self.sequencer, streaming) {
                self.await_answers(0)?;
            }
            self.txn_map.assign(
                &mut self.target,
                &mut self.sequencer,
                &self.model,
                streaming,
            )?;
        }
        if situation.phase == Phase::Finished {
            self.await_answers(0)?;
        }
        let is_at_rest = has_loaded_all && self.ahead.is_empty();
        if is_at_rest {
            self.learn_freshness()?;
        }
        if situation.phase == Phase::Finished {
            self.txn_map.close(&mut self.target, &mut self.sequencer)?;
            return Ok(Step::Finished);
        }

        if now.saturating_duration_since(self.maintained_at) >= MAINTENANCE_INTERVAL {
            self.maintain()?;
            self.maintained_at = now;
            if is_at_rest {
                self.prune_replayed_log()?;
            }
        }
        if self.sequencer.next_id() == started_at && self.ahead.is_empty() {
            self.show_idle();
        }
        // The log that is kept for a sync must not grow past its limit, so the capture waits then.
        let holds_log = (self.held.from).is_some_and(|from| from != self.progress.checkpoint);
        self.send_feedback(if holds_log {
            LoaderState::Loading
        } else {
            LoaderState::Waiting
        });
        Ok(Step::Again)
    }

    /// Reads to the log's end, or breaks when as much waits as may.
    fn read_ahead(&mut self) -> Result<ControlFlow<()>> {
        let until = self.unfinished_until();
        let log = self.feed.log();
        let unread = self.sequencer.next_id().0..log.next_id().0;
        Cursor::new(log).read(unread, |_, event| {
            reader::read_event(
                &mut self.sequencer,
                &self.catalog,
                &self.model.setup,
                &event,
            )?;
            self.waiting_bytes += event.payload.len() as u64;
            let is_full = self.sequencer.waiting_batches() >= self.tuning.max_waiting_batches
                || self.waiting_bytes >= self.tuning.max_read_ahead_bytes
                || until.is_some_and(|until| event.position >= until);
            // A stop just anywhere could cut a DDL command in two. An event with a position is
            // never inside one.
            if is_full && event.position > Position(0) {
                return Ok(ControlFlow::Break(()));
            }
            GO_ON
        })
    }

    fn situation(&self, reading: ControlFlow<()>) -> Situation {
        let waiting = if reading.is_break() {
            Waiting::Full
        } else if self.job.nullify && self.sequencer.has_object_events() {
            Waiting::ObjectEvents
        } else {
            Waiting::Rows
        };
        Situation {
            phase: self
                .feed
                .delivered()
                .phase(self.loaded_at, self.sequencer.next_id()),
            input: self.input(),
            waiting,
            waiting_bytes: self.waiting_bytes,
        }
    }

    fn input(&self) -> Input {
        match self.model.setup.dump {
            Some(_) => Input::Dump,
            None => Input::Source,
        }
    }

    fn load_waiting_batches(&mut self, now: Instant) -> Result<()> {
        self.send_feedback(LoaderState::Loading);
        while let Some(batch) = self.sequencer.take_batch() {
            self.load(&batch, now)?;
        }
        self.loaded_at = self.sequencer.next_id();
        self.waiting_bytes = 0;
        Ok(())
    }

    fn streaming(&self, situation: &Situation) -> Streaming {
        // A transaction that ignored the rows of a table must not outlast the sync that replaces
        // them. And while the log is replayed, one that looks open may have been loaded long ago.
        // Nor may one write rows that a lane has loaded.
        if !self.is_exact() || self.sequencer.is_replaying() || !self.unfinished.is_empty() {
            return Streaming::NOTHING;
        }
        situation.streaming(&self.tuning)
    }

    /// Whether no table needs a sync. A dump brings its own scope.
    fn is_exact(&self) -> bool {
        match self.input() {
            Input::Dump => self.model.is_exact(&self.model.setup.scope),
            Input::Source => self.model.is_exact(&self.job.scope) && !self.is_syncing,
        }
    }

    /// Looks for what others have done on the target.
    fn maintain(&mut self) -> Result<()> {
        self.txn_map
            .maintain(&mut self.target, &mut self.sequencer)?;
        let open_txns = if self.txn_map.is_empty() {
            Vec::new()
        } else {
            self.target.open_entries()?
        };
        self.job.monitor.update(|now| now.open_txns = open_txns);

        if self.is_exact() {
            return Ok(());
        }
        // The snapshot of a table sync waits for every transaction in the source's cluster, which
        // may be the target's too.
        self.txn_map
            .abort_all(&mut self.target, &mut self.sequencer)
    }

    fn send_feedback(&self, loader: LoaderState) {
        let durable = self.ahead.answered.resume;
        self.feed.send(Feedback { durable, loader });
    }
}
