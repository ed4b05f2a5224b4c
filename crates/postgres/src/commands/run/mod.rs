//! `txferry run`: the first copy if there is none, and then a capture and a loader with the log
//! between them.
//!
//! Each of the two outlives its own server's outages, so the source is read while the target is
//! down.

#[cfg(test)]
mod abort_tests;
mod log_sink;
mod start;

use std::time::Instant;

use txferry_core::{Error, Position, Result};
use txferry_job::workers::{self, stop_on_error};
use txferry_job::{Job, retry_transient};
use txferry_log::{Limits, Log};
use txferry_pgschema::Roles;
use txferry_pgwire::ConnInfo;
use txferry_stream::catalog::Catalog;
use txferry_stream::feed::{self, FeedReader};
use txferry_stream::payload::Time;
use txferry_stream::setup::{Setup, check_source, gone};
use txferry_stream::shape::Shape;

use self::log_sink::{LogSink, TextMarker};
use self::start::Start;
use crate::apply::target::Attached;
use crate::capture::{Capture, ResumePoint};
use crate::server::session::{self, End};
use crate::state::slot::{self, Slot};
use crate::state::store;

pub fn run(job: &Job, from: &ConnInfo, to: &ConnInfo, roles: &Roles) -> Result<()> {
    run_with(job, from, to, roles, &|catalog| catalog)
}

/// `adapt` is given each loader's catalog, so that a test can hold a worker in it.
fn run_with(job: &Job, from: &ConnInfo, to: &ConnInfo, roles: &Roles, adapt: Adapt) -> Result<()> {
    /// Another round is needed when a table turns out to need a sync.
    const MAX_ROUNDS: usize = 20;
    for _ in 0..MAX_ROUNDS {
        let log = Log::open(job.state.join("log"), Limits::default())?;
        // Until a replication has worked once, a server that cannot be reached is more likely a
        // typing error than an outage.
        let is_new = log.origin().is_none();
        let starting = Job {
            until_caught_up: job.until_caught_up || is_new,
            ..job.clone()
        };
        let run = Run {
            job,
            from,
            to,
            roles,
            adapt,
            log,
        };
        let start = retry_transient(&starting, || run.start())?;
        if run.replicate(start)?.is_exact {
            return Ok(());
        }
    }
    let message =
        "some tables were rewritten on the source each time that they were about to be copied";
    Err(Error::failed(message).with_help("run again when the source's schema is at rest"))
}

type Adapt<'a> = &'a (dyn Fn(Catalog<Shape>) -> Catalog<Shape> + Sync);

struct Run<'a> {
    job: &'a Job,
    from: &'a ConnInfo,
    to: &'a ConnInfo,
    roles: &'a Roles,
    adapt: Adapt<'a>,
    log: Log,
}

/// A target that has loaded all that the capture read.
#[derive(Default)]
struct CaughtUp {
    /// It needs nothing from before this position.
    resume: Position,
    /// Whether no table needs a sync.
    is_exact: bool,
}

impl Run<'_> {
    fn text_marker(&self) -> TextMarker {
        TextMarker::in_folder(&self.job.state)
    }

    /// It returns only if the job ends when caught up, or on a failure.
    fn replicate(&self, start: Start) -> Result<CaughtUp> {
        let job = &Job {
            stop: self.job.stop.child(),
            ..self.job.clone()
        };
        let Start {
            setup,
            source,
            position,
            target,
        } = start;
        let (writer, reader) = feed::open(self.log.clone(), Instant::now());
        let mut sink = LogSink {
            feed: writer,
            text_marker: self.text_marker(),
        };
        let from = ResumePoint {
            position,
            text: sink.text_marker.exists(),
            ..ResumePoint::default()
        };
        let mut capture = Capture::new(job, self.from, source, &setup, from, &mut sink);
        if job.until_caught_up
            && let Some(target) = &target
            && let Some(request) = target.model.sync_request(&job.scope)
        {
            capture.request_sync(request);
        }

        let mut caught_up = CaughtUp::default();
        std::thread::scope(|scope| {
            let capturing = scope.spawn(|| stop_on_error(&job.stop, capture.run()));
            let loaded = match stop_on_error(&job.stop, self.load(job, &setup, &reader, target)) {
                Ok(end) => {
                    caught_up = end;
                    Ok(())
                }
                Err(error) => Err(error),
            };
            workers::first_cause([loaded, workers::joined(capturing.join())])
        })?;
        Slot::of(&setup.source, &job.name).advance(&mut capture.into_conn()?, caught_up.resume)?;
        Ok(caught_up)
    }

    /// Runs one loader after another, until one comes to the feed's end.
    fn load(
        &self,
        job: &Job,
        setup: &Setup,
        feed: &FeedReader,
        mut attached: Option<Attached>,
    ) -> Result<CaughtUp> {
        let mut current_at: Option<Time> = None;
        retry_transient(job, || {
            let loaded = self.load_once(job, setup, feed, attached.take(), &mut current_at);
            if loaded.is_err() {
                feed.detach(Instant::now());
                if let Some(time) = current_at {
                    job.monitor
                        .update(|now| now.lag_seconds = time.seconds_ago());
                }
            }
            loaded
        })
    }

    /// `current_at` is set to how fresh the loader leaves the target.
    fn load_once(
        &self,
        job: &Job,
        setup: &Setup,
        feed: &FeedReader,
        attached: Option<Attached>,
        current_at: &mut Option<Time>,
    ) -> Result<CaughtUp> {
        let target = match attached {
            Some(target) => target,
            None => self.attach(job, setup)?,
        };
        let catalog = (self.adapt)(target.catalog());
        let mut loader = target.into_loader(job, self.to, feed.clone(), catalog)?;
        let loaded = loader.run();
        *current_at = Some(loader.current_at());
        loaded?;
        Ok(CaughtUp {
            resume: loader.progress().checkpoint.resume,
            is_exact: loader.model().is_exact(&job.scope),
        })
    }

    fn attach(&self, job: &Job, setup: &Setup) -> Result<Attached> {
        let mut conn = session::target(self.to, &job.stop)?;
        session::lock(&mut conn, End::Target, &job.name, &job.stop)?;
        let stored = store::read(&mut conn, &job.name)?;
        let stored = stored
            .filter(|stored| stored.copied)
            .ok_or_else(|| gone(&job.name))?;
        check_source(&job.name, &stored.setup, &setup.source)?;
        if stored.progress.checkpoint.position < self.log.floor() {
            let cause = "there is a gap: the target has gone back, as if restored from a backup";
            return Err(slot::gap(cause.to_owned()));
        }
        Attached::new(conn, &job.name, stored)
    }
}
