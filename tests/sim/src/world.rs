//! One seed's run: a random order of small steps and faults, with the promises checked after each.

use std::cell::RefCell;
use std::ops::DerefMut;
use std::rc::Rc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use txferry_core::nullify::Rule;
use txferry_core::{Error, ErrorKind, Position, Scope, Stop};
use txferry_job::{Job, Monitor};
use txferry_log::{Limits, Log};
use txferry_stream::confirmation::{self, Start};
use txferry_stream::feed::{self, FeedReader, Pace};
use txferry_stream::loader::{self, Loader, Step};
use txferry_stream::model::Model;
use txferry_stream::payload::Time;
use txferry_stream::sequencer::CHANGES_MISSING;
use txferry_stream::shape;
use txferry_stream::tuning::Tuning;

use crate::capture::Capture;
use crate::disk::{Platter, SimDisk};
use crate::hazards::{Hazard, Hazards};
use crate::replica::server::{Connection, Server};
use crate::replica::target::SimTarget;
use crate::replica::workers::Workers;
use crate::source::{Source, Traffic, records};
use crate::syncs::{Syncs, Turn};

/// How far the clock moves in each step.
pub const STEP: Duration = Duration::from_millis(200);

/// Why a run ends early.
#[derive(Debug)]
pub enum Ending {
    /// The only copy of some changes was lost, and txferry has said so.
    Refused,
    Broken(String),
}

impl Ending {
    pub fn broken(promise: impl Into<String>) -> Self {
        Self::Broken(promise.into())
    }
}

/// One process of `txferry run`.
pub struct Process {
    pub capture: Capture,
    feed: FeedReader,
    /// `None` without a connection to the target.
    pub loader: Option<Loader<SimTarget>>,
    /// Each loader gets new ones.
    syncs: Syncs,
}

pub struct World {
    pub rng: Rng,
    pub clock: Duration,
    /// What the product is told the time is when the clock reads zero.
    epoch: Instant,
    job: Job,
    tuning: Tuning,
    pub source: Source,
    pub disk: SimDisk,
    pub server: Rc<RefCell<Server>>,
    pub target_back_at: Duration,
    pub process: Option<Process>,
    pub workers: Workers,
    /// The position of the state that a reader of the target last saw.
    pub seen: Position,
    /// The state folder may hold the only copy of some changes until the target has come this far.
    log_needed_until: Position,
    /// Whether the log has taken over since the source was last without a prepared transaction.
    pub took_over_with_prepare: bool,
    /// Whether the only copy of some changes may have been lost.
    pub may_refuse: bool,
    /// Whether the user asks for resyncs and skips. Nothing streams during a sync, so some runs
    /// have none.
    pub makes_requests: bool,
    pub hazards: Hazards,
}

/// Sizes at which a few rows do what gigabytes do in the product.
fn tiny_tuning(rng: &mut Rng) -> Tuning {
    Tuning {
        backlog_batch_bytes: rng.u64(1..2000),
        backlog_object_batch_bytes: rng.u64(1..20_000),
        streaming_bytes: rng.u64(1..600),
        streaming_bytes_in_backlog: rng.u64(1..2000),
        max_waiting_batches: rng.usize(1..8),
        max_read_ahead_bytes: rng.u64(500..40_000),
        batch_memory_bytes: rng.usize(1..2000),
        streaming_memory_bytes: rng.usize(1..500),
        batch_changed_rows: rng.usize(1..12),
        batch_written_bytes: rng.usize(1..2000),
        max_batches_ahead: rng.usize(1..6),
        min_backlog_events_ahead: rng.u64(0..60),
        lanes: rng.u16(1..4),
        min_events_in_lanes: rng.u64(0..10),
        lane_run_bits: rng.u8(0..2),
        max_workers: rng.usize(1..4),
        // The oldest savepoint is kept only if there may be two.
        max_savepoints: rng.usize(2..5),
    }
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let job = Job {
            name: "simulation".to_owned(),
            state: "unused".into(),
            scope: Scope::default(),
            nullify: rng.u8(..8) > 0,
            until_caught_up: false,
            copy_limits: Default::default(),
            stop: Stop::default(),
            monitor: Monitor::default(),
        };
        let can_prepare = rng.u8(..6) > 0;
        Self {
            tuning: tiny_tuning(&mut rng),
            makes_requests: rng.bool(),
            rng,
            clock: Duration::ZERO,
            epoch: Instant::now(),
            job,
            source: Source::default(),
            disk: SimDisk::default(),
            server: Rc::new(RefCell::new(Server::new(can_prepare))),
            target_back_at: Duration::ZERO,
            process: None,
            workers: Workers::default(),
            seen: Position(0),
            log_needed_until: Position(0),
            took_over_with_prepare: false,
            may_refuse: false,
            hazards: Hazards::default(),
        }
    }

    pub fn platter(&self) -> impl DerefMut<Target = Platter> + '_ {
        self.disk.0.lock().expect("there is one thread")
    }

    pub fn target_position(&self) -> Position {
        self.server.borrow().stored.progress.checkpoint.position
    }

    /// The manual says that the folder can be deleted, except from an outage until the target has
    /// caught up.
    pub fn needs_state_folder(&self) -> bool {
        self.target_position() < self.log_needed_until
    }

    /// All that this run has met, with what the product and the server have counted.
    pub fn hazards_met(&self) -> Hazards {
        let mut hazards = self.hazards.clone();
        hazards.merge(&self.server.borrow().hazards);
        let counted = self.job.monitor.snapshot();
        hazards.add(Hazard::DecodeCutShort, counted.decodes_cut_short);
        for rule in [Rule::CreateDrop, Rule::Drop, Rule::Truncate] {
            hazards.add(
                Hazard::ObjectNullified,
                counted.events_nullified.get(&rule).copied().unwrap_or(0),
            );
        }
        hazards
    }

    fn now(&self) -> Instant {
        self.epoch + self.clock
    }

    fn is_target_up(&self) -> bool {
        self.clock >= self.target_back_at
    }

    /// Lets one actor take one step, and checks the promises.
    pub fn step(&mut self, traffic: Traffic) -> Result<(), Ending> {
        self.clock += STEP;
        if let Err(error) = self.act(traffic) {
            self.fail(error)?;
        }
        if !self.source.has_prepared() {
            self.took_over_with_prepare = false;
        }
        self.check()
    }

    fn act(&mut self, traffic: Traffic) -> txferry_core::Result<()> {
        let time = Time(self.clock.as_micros() as i64);
        let choice = self.rng.u8(..22);
        if choice < 6 {
            self.source.step(&mut self.rng, time, traffic);
            return Ok(());
        }
        let Some(process) = &mut self.process else {
            return self.start();
        };
        match choice {
            6..=10 if self.source.confirmed > process.capture.position() => {
                Err(gap("the slot has passed the capture"))
            }
            6..=10 => process.capture.read(&self.source, &mut self.rng, time),
            11..=13 => process.capture.deliver(&mut self.rng),
            14 => self.confirm(),
            15..=18 => self.load(),
            _ => {
                self.workers.step_one(&mut self.rng);
                Ok(())
            }
        }
    }

    /// Does what `run` does after an error, or ends the run if the error should not have been.
    fn fail(&mut self, error: Error) -> Result<(), Ending> {
        let is_disk_dead = self.platter().fuse == Some(0);
        if error.kind() == ErrorKind::Transient && self.process.is_some() {
            self.end_loader();
        } else if error.code() == Some(CHANGES_MISSING) && self.may_refuse {
            self.check()?;
            return Err(Ending::Refused);
        } else if is_disk_dead {
            self.kill();
        } else {
            return Err(Ending::broken(format!("txferry stopped: {error}")));
        }
        Ok(())
    }

    /// The process goes on, and will start a new loader.
    pub fn end_loader(&mut self) {
        let now = self.now();
        if let Some(process) = &mut self.process {
            process.loader = None;
            process.feed.detach(now);
        }
    }

    pub fn kill(&mut self) {
        self.server.borrow_mut().disconnect_all();
        self.process = None;
        self.platter().fuse = None;
    }

    fn start(&mut self) -> txferry_core::Result<()> {
        if !self.is_target_up() {
            return Ok(());
        }
        let limits = Limits {
            max_bytes: 20_000,
            segment_bytes: 2000,
            cache_bytes: 1000,
            ..Limits::default()
        };
        let log = Log::open_on(Box::new(self.disk.clone()), "the disk".to_owned(), limits)?;
        let checkpoint = self.server.borrow().stored.progress.checkpoint;
        let position =
            match confirmation::start(&log, "simulation", checkpoint, self.source.confirmed)? {
                Start::Gap => return Err(gap("neither the source nor the log has the changes")),
                Start::EmptiedLog(position) => position,
                Start::KeptLog(position) => {
                    self.hazards.meet(Hazard::StartFromLog);
                    position
                }
            };
        let (writer, feed) = feed::open(log, self.now());
        let pace_at_head = if self.rng.u8(..4) == 0 {
            Pace::Last
        } else {
            Pace::Live
        };
        self.process = Some(Process {
            capture: Capture::new(writer, position, pace_at_head),
            feed,
            loader: None,
            syncs: Syncs::default(),
        });
        Ok(())
    }

    fn confirm(&mut self) -> txferry_core::Result<()> {
        let now = self.now();
        let Some(Process {
            capture,
            feed,
            loader,
            ..
        }) = &mut self.process
        else {
            return Ok(());
        };
        let confirmable = capture.feed.confirmable(now)?.min(capture.position());
        self.source.confirmed = self.source.confirmed.max(confirmable);
        if loader.is_none() {
            if confirmable > self.server.borrow().stored.progress.checkpoint.resume {
                // A commit after the slot's position may belong to a prepare before it.
                let last_commit = self.source.last_commit_by(feed.log().position());
                self.log_needed_until = self.log_needed_until.max(confirmable).max(last_commit);
            }
            self.took_over_with_prepare |=
                self.target_back_at > self.clock && self.source.has_prepared();
        }
        Ok(())
    }

    fn load(&mut self) -> txferry_core::Result<()> {
        let now = self.now();
        let Some(Process {
            loader: Some(loader),
            feed,
            syncs,
            ..
        }) = &mut self.process
        else {
            return self.attach();
        };
        if loader.step(now)? == Step::Finished {
            self.source.confirmed = self
                .source
                .confirmed
                .max(loader.progress().checkpoint.resume);
            self.process = None;
            self.hazards.meet(Hazard::RunFinished);
            return Ok(());
        }
        syncs.step(&mut Turn {
            loader,
            log: feed.log(),
            source: &self.source,
            rng: &mut self.rng,
            hazards: &mut self.hazards,
            now,
        })
    }

    /// Starts a loader on what the target has stored.
    fn attach(&mut self) -> txferry_core::Result<()> {
        let now = self.now();
        let is_target_up = self.is_target_up();
        let Some(process) = self.process.as_ref().filter(|_| is_target_up) else {
            return Ok(());
        };
        let feed = process.feed.clone();
        self.request_skip();
        let stored = self.server.borrow().stored.clone();
        if stored.progress.checkpoint.position < feed.log().floor() {
            return Err(Error::failed("the log has passed the target"));
        }
        let records = stored.records.into_values().collect();
        let mut model = Model::new(
            records::setup(),
            records,
            stored.states,
            records::SERVER_VERSION,
        );
        if model.first_needing_sync().is_some() {
            self.hazards.meet(Hazard::SyncOutlivedLoader);
        }
        let mut target = SimTarget::new(Connection::to(&self.server));
        let untouched = self.request_resyncs(&mut target, &mut model)?;
        let start = loader::Start {
            target,
            spawner: Box::new(self.workers.clone()),
            catalog: shape::catalog_of(&model.schema, &model.setup),
            model,
            progress: stored.progress,
            tuning: self.tuning,
        };
        let loader = Loader::new(&self.job, feed, start, now)?;
        let process = self.process.as_mut().expect("it was there above");
        process.loader = Some(loader);
        process.syncs = Syncs::new(untouched, stored.progress.checkpoint.position);
        Ok(())
    }
}

fn gap(cause: &str) -> Error {
    Error::failed(format!("there is a gap: {cause}")).with_code(CHANGES_MISSING)
}
