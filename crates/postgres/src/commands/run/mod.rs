//! `txferry run`: the first copy if there is none, and then a capture and a loader with the log
//! between them.
//!
//! Each of the two outlives its own server's outages, so the source is read while the target is
//! down.

#[cfg(test)]
mod abort_tests;
mod background;
mod cache;
mod copy;
mod handed_over;
mod log_sink;
mod poll;
mod reversed;
mod roles;
mod rounds;
mod start;
mod syncs;
mod watch;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use txferry_core::{Error, ErrorKind, Position, Result};
use txferry_job::workers::{self, stop_on_error};
use txferry_job::{Job, retry_transient};
use txferry_log::{Limits, Log};
use txferry_pgschema::Roles;
use txferry_pgwire::{Conn, ConnInfo, FAILED_AHEAD};
use txferry_stream::catalog::Catalog;
use txferry_stream::confirmation::OpenPrepares;
use txferry_stream::feed::{self, FeedReader};
use txferry_stream::loader::{Loader, Step};
use txferry_stream::payload::Time;
use txferry_stream::setup::{Setup, check_source, gone};
use txferry_stream::shape::Shape;

use self::cache::Cache;
use self::log_sink::{LogSink, TextMarker};
use self::rounds::{After, Round, Rounds};
use self::start::Start;
use self::syncs::{Next, Syncs};
use self::watch::Watch;
use crate::apply::target::{Attached, PgTarget};
use crate::capture::{Capture, ResumePoint, START_OVER, start_over};
use crate::commands::policy::PolicyLock;
use crate::commands::skip;
use crate::server::incarnation;
use crate::server::session::{self, End};
use crate::state::slot;
use crate::state::store;
use crate::sync::mend::SORT_FOLDER;

/// How the target may differ from the source, and whether it is known to.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub roles: Roles,
    /// The source's roles are made and kept on the target.
    pub carries_roles: bool,
    /// Another database's replication keeps the server's roles, or a cutover does.
    pub leaves_roles_to_another: bool,
    /// The target's schema is its owner's.
    pub rows_only: bool,
    /// The target is made equal to the source first, whatever it holds.
    pub reconcile: bool,
    /// The name of a target that may be reconciled although it has been cut over.
    pub overwrite_target: Option<String>,
    pub policy_lock: PolicyLock,
    /// Over how many connections a backlog is loaded, if more than one.
    pub apply_jobs: Option<u16>,
}

pub fn run(job: &Job, from: &ConnInfo, to: &ConnInfo, options: &Options) -> Result<()> {
    run_with(job, from, to, options, &|catalog| catalog)
        .inspect_err(|error| skip::note_refusal(job, to, error))
}

/// The identity of the source that this state folder was last used with.
pub fn last_source(job: &Job) -> Option<String> {
    Some(Cache::in_folder(&job.state).setup()?.source)
}

/// `adapt` is given each loader's catalog, so that a test can hold a worker in it.
fn run_with(
    job: &Job,
    from: &ConnInfo,
    to: &ConnInfo,
    options: &Options,
    adapt: Adapt,
) -> Result<()> {
    /// A job that ends by itself takes a round for its syncs, and another to catch up.
    const MAX_ROUNDS: usize = 20;
    const PAUSE: Duration = Duration::from_millis(20);
    let mut job = job.clone();
    let has_reconciled = Cell::new(false);
    let mut rounds = Rounds::default();
    while !job.until_caught_up || rounds.count < MAX_ROUNDS {
        let log = Log::open(job.state.join("log"), Limits::default())?;
        // Only a killed run leaves anything there.
        let _ = std::fs::remove_dir_all(job.state.join(SORT_FOLDER));
        let run = Run {
            job: &job,
            from,
            to,
            options,
            has_reconciled: &has_reconciled,
            adapt,
            log,
        };
        rounds.count += 1;
        let after = run.round(&mut rounds);
        drop(run);
        match reversed::explain(after, &job, to) {
            Ok(After::End) => return Ok(()),
            Ok(After::Reversed) if reversed::wait(&job, from, to)? => {}
            Ok(After::Reversed) => return Ok(()),
            Ok(After::AnotherRound) => {}
            Ok(After::AnotherScope(scope)) => job.scope = scope,
            Err(error) if error.code() == Some(START_OVER) => {
                tracing::info!("{error}");
                job.stop.sleep(PAUSE)?;
            }
            Err(error) => return Err(error),
        }
    }
    let message = "the source's schema or its server kept changing";
    Err(Error::failed(message).with_help("run again when the source is at rest"))
}

type Adapt<'a> = &'a (dyn Fn(Catalog<Shape>) -> Catalog<Shape> + Sync);

struct Run<'a> {
    job: &'a Job,
    from: &'a ConnInfo,
    to: &'a ConnInfo,
    options: &'a Options,
    has_reconciled: &'a Cell<bool>,
    adapt: Adapt<'a>,
    log: Log,
}

/// Where a round has left the target.
struct RoundEnd {
    /// It needs nothing from before this position.
    resume: Position,
    /// Whether no object needs a sync.
    is_exact: bool,
    failed_sync: Option<Error>,
}

/// What the loaders of one round share.
struct Loading<'a> {
    job: &'a Job,
    setup: &'a Setup,
    feed: &'a FeedReader,
    round: Round,
    syncs: Syncs<'a>,
    /// How fresh the last loader has left the target.
    current_at: Option<Time>,
}

impl Run<'_> {
    fn text_marker(&self) -> TextMarker {
        TextMarker::in_folder(&self.job.state)
    }

    fn cache(&self) -> Cache {
        Cache::in_folder(&self.job.state)
    }

    fn must_reconcile(&self) -> bool {
        self.options.reconcile && !self.has_reconciled.get()
    }

    fn replicate(&self, start: Start, round: Round, watch: Watch) -> Result<RoundEnd> {
        let job = &Job {
            stop: self.job.stop.child(),
            ..self.job.clone()
        };
        let Start {
            setup,
            source,
            position,
            screen,
            mut target,
        } = start;
        // The source may never mention these again.
        let mut unended = BTreeSet::from_iter(
            OpenPrepares::default()
                .whole(&self.log)?
                .iter()
                .map(|prepare| prepare.txn),
        );
        if let Some(target) = &mut target {
            let entries = store::entries(&mut target.conn, &job.name)?;
            unended.extend(entries.into_iter().map(|(txn, _)| txn));
        }
        let (writer, reader) = feed::open(self.log.clone(), Instant::now());
        let mut sink = LogSink {
            feed: writer,
            text_marker: self.text_marker(),
            cache: self.cache(),
        };
        let from = ResumePoint {
            position,
            text: sink.text_marker.exists(),
            unended,
            ..ResumePoint::default()
        };
        let mut capture = Capture::new(job, self.from, source, &setup, from, screen, &mut sink);
        if round == Round::Sync {
            capture.keep_following();
        }
        let mut loading = Loading {
            job,
            setup: &setup,
            feed: &reader,
            round,
            syncs: Syncs::new(job, self.from, self.to, self.log.clone(), watch),
            current_at: None,
        };

        let (loaded, captured) = std::thread::scope(|scope| {
            let capturing = scope.spawn(workers::in_this_span(|| {
                stop_on_error(&job.stop, capture.run())
            }));
            let loaded = stop_on_error(&job.stop, self.load(&mut loading, target));
            if round == Round::Sync {
                job.stop.request();
            }
            (loaded, workers::joined(capturing.join()))
        });
        match (loaded, captured) {
            (_, Err(error)) if error.kind() != ErrorKind::Stopped => Err(error),
            (Ok(end), _) if round == Round::Sync => Ok(end),
            (loaded, captured) => {
                let end = loaded?;
                captured?;
                capture.release(end.resume)?;
                Ok(end)
            }
        }
    }

    /// Runs one loader after another, until one comes to the round's end.
    fn load(&self, loading: &mut Loading, mut attached: Option<Attached>) -> Result<RoundEnd> {
        let job = loading.job;
        retry_transient(job, || {
            let loaded = self.load_attached(loading, attached.take());
            loading.syncs.interrupt();
            if loaded.is_err() {
                loading.feed.detach(Instant::now());
                if let Some(time) = loading.current_at {
                    job.monitor
                        .update(|now| now.lag_seconds = time.seconds_ago());
                }
            }
            loaded
        })
    }

    /// Loads for as long as one connection to the target lasts.
    fn load_attached(&self, loading: &mut Loading, attached: Option<Attached>) -> Result<RoundEnd> {
        let job = loading.job;
        let mut target = match attached {
            Some(target) => target,
            None => self.attach(loading)?,
        };
        let mut has_failed_ahead = false;
        loop {
            if loading.round != Round::CatchUp {
                loading.syncs.prepare(&mut target)?;
            }
            let catalog = (self.adapt)(target.catalog());
            let lanes = self.options.apply_jobs.unwrap_or(1);
            let mut loader =
                target.into_loader(job, self.to, loading.feed.clone(), catalog, lanes)?;
            if std::mem::take(&mut has_failed_ahead) {
                loader.be_cautious(Instant::now());
            }
            let driven = drive(&mut loader, loading);
            loading.current_at = Some(loader.current_at());
            match driven {
                Ok(Some(end)) => return Ok(end),
                Ok(None) => {}
                // The next loader waits for that batch, and so gets past it or learns why not.
                Err(error) if error.code() == Some(FAILED_AHEAD) => {
                    tracing::debug!("a batch that was sent ahead has failed: {error}");
                    has_failed_ahead = true;
                    loading.syncs.interrupt();
                    drop(loader);
                    target = self.attach(loading)?;
                    continue;
                }
                Err(error) if loading.syncs.can_get_past(&error) => {}
                Err(error) => return Err(error),
            }
            loading.syncs.interrupt();
            target = self.read_target(loader.into_target().into_conn(), loading)?;
        }
    }

    fn attach(&self, loading: &Loading) -> Result<Attached> {
        let job = loading.job;
        let mut conn = session::target(self.to, &job.stop)?;
        incarnation::expect_primary(&conn, "target")?;
        session::lock(&mut conn, End::Target, &job.name, &job.stop)?;
        self.read_target(conn, loading)
    }

    /// `conn` holds the target's lock.
    fn read_target(&self, mut conn: Conn, loading: &Loading) -> Result<Attached> {
        let Loading { job, setup, .. } = loading;
        session::use_neutral_path(&mut conn)?;
        let stored = store::read(&mut conn, &job.name)?;
        let stored = stored
            .filter(|stored| stored.copied)
            .ok_or_else(|| gone(&job.name))?;
        check_source(&job.name, &stored.setup, &setup.source)?;
        if stored.cutover.is_some() {
            loading.feed.detach(Instant::now());
            return Err(start_over(handed_over::wait(job, &mut conn)?));
        }
        let is_refused = setup
            .incarnation
            .and_then(|now| stored.refusal(now))
            .is_some();
        if stored.setup.incarnation != setup.incarnation || is_refused {
            return Err(start_over(
                "the target is back, and is checked against the source",
            ));
        }
        if stored.progress.checkpoint.position < self.log.floor() {
            let cause = "there is a gap: the target has gone back, as if restored from a backup";
            return Err(slot::gap(cause.to_owned()));
        }
        store::upgrade(&mut conn)?;
        Attached::new(conn, &job.name, stored)
    }
}

/// Lets the loader and the syncs take turns. Returns `None` when a new loader is needed.
fn drive(loader: &mut Loader<PgTarget>, loading: &mut Loading) -> Result<Option<RoundEnd>> {
    loop {
        let step = loader.step(Instant::now())?;
        let has_ended = match loading.round {
            Round::CatchUp => step == Step::Finished,
            round => match loading.syncs.step(loader)? {
                Next::NewLoader => return Ok(None),
                next => next == Next::Rest && round == Round::Sync,
            },
        };
        if has_ended {
            return Ok(Some(RoundEnd {
                resume: loader.progress().checkpoint.resume,
                is_exact: loader.model().is_exact(&loading.job.scope),
                failed_sync: loading.syncs.failure.take(),
            }));
        }
        loader.wait();
    }
}
