//! `txferry run`: the first copy if there is none, and then a capture and a loader with the log
//! between them.
//!
//! Each of the two outlives its own server's outages, so the source is read while the target is
//! down.

#[cfg(test)]
mod abort_tests;
mod start;

use std::time::Instant;

use txferry_core::{Error, Result};
use txferry_job::{Job, outlive, workers};
use txferry_pgschema::Roles;
use txferry_pgwire::ConnInfo;
use txferry_stream::catalog::Catalog;
use txferry_stream::setup::{Setup, check_source, gone};
use txferry_stream::shape::Shape;

use self::start::Start;
use crate::apply::loader::{Attached, Loader};
use crate::capture::{Capture, ResumePoint};
use crate::feed::Feed;
use crate::server::session::{self, End};
use crate::state::slot::{self, Slot};
use crate::state::store;

pub fn run(job: &Job, from: &ConnInfo, to: &ConnInfo, roles: &Roles) -> Result<()> {
    run_with(job, from, to, roles, &|catalog| catalog)
}

/// `adapt` is given each loader's catalog, so that a test can hold a loader in it.
pub fn run_with(
    job: &Job,
    from: &ConnInfo,
    to: &ConnInfo,
    roles: &Roles,
    adapt: Adapt,
) -> Result<()> {
    /// Another round is needed when a table turns out to need copying anew.
    const MAX_ROUNDS: usize = 20;
    for _ in 0..MAX_ROUNDS {
        let run = Run {
            job,
            from,
            to,
            roles,
            adapt,
            feed: Feed::open(&job.state)?,
        };
        // Until a replication has worked once, a server that cannot be reached is more likely a
        // typing error.
        let is_new = run.feed.log.origin().is_none();
        let start = outlive(
            &Job {
                until_caught_up: job.until_caught_up || is_new,
                ..job.clone()
            },
            || run.start(),
        )?;
        if run.carry(start)? {
            return Ok(());
        }
    }
    Err(Error::failed(
        "some tables were rewritten on the source each time that they were about to be copied",
    )
    .with_help("run again when the source's schema is at rest"))
}

type Adapt<'a> = &'a (dyn Fn(Catalog<Shape>) -> Catalog<Shape> + Sync);

struct Run<'a> {
    job: &'a Job,
    from: &'a ConnInfo,
    to: &'a ConnInfo,
    roles: &'a Roles,
    adapt: Adapt<'a>,
    feed: Feed,
}

impl Run<'_> {
    /// Returns whether the target is exact. It returns at all only if the job ends when caught up,
    /// or on a failure.
    fn carry(&self, start: Start) -> Result<bool> {
        let job = &Job {
            stop: self.job.stop.child(),
            ..self.job.clone()
        };
        let Start {
            setup,
            source,
            position,
            mut target,
        } = start;
        if job.until_caught_up {
            self.feed.signals().refresh = target
                .as_ref()
                .and_then(|target| target.model.refresh(&job.scope));
        }
        let bookmark = ResumePoint {
            position,
            text: self.feed.text_marker.exists(),
            ..ResumePoint::default()
        };
        let mut capture = Capture::new(job, self.from, &setup, bookmark, &self.feed).on(source);
        let mut loaded = None;
        std::thread::scope(|scope| {
            let capturing = scope.spawn(|| capture.run().inspect_err(|_| job.stop.request()));
            let loading = outlive(job, || self.load(job, &setup, target.take()))
                .inspect_err(|_| job.stop.request());
            workers::first_cause([
                loading.map(|end| loaded = Some(end)),
                workers::joined(capturing.join()),
            ])
        })?;
        let Some(end) = loaded else { return Ok(false) };
        Slot::of(&setup.source, &job.name)
            .advance(&mut capture.into_conn()?, end.progress.checkpoint.resume)?;
        Ok(end.model.is_exact(&job.scope))
    }

    fn load(&self, job: &Job, setup: &Setup, target: Option<Attached>) -> Result<Attached> {
        let loaded = target
            .map_or_else(|| self.attach(job, setup), Ok)
            .and_then(|mut target| {
                target.conn.set_stop(job.stop.clone());
                let catalog = (self.adapt)(target.catalog());
                Loader::new(job, self.to, &self.feed, target, catalog)?.run()
            });
        if loaded.is_err() {
            let mut signals = self.feed.signals();
            signals.detached_since.get_or_insert_with(Instant::now);
            signals.starving = false;
            signals.current_at.inspect(|time| {
                job.monitor
                    .update(|now| now.lag_seconds = time.seconds_ago())
            });
        }
        loaded
    }

    fn attach(&self, job: &Job, setup: &Setup) -> Result<Attached> {
        let mut conn = session::target(self.to, &job.stop)?;
        session::lock(&mut conn, End::Target, &job.name, &job.stop)?;
        let stored = store::read(&mut conn, &job.name)?
            .filter(|stored| stored.copied)
            .ok_or_else(|| gone(&job.name))?;
        check_source(&job.name, &stored.setup, &setup.source)?;
        if stored.progress.checkpoint.position < self.feed.log.floor() {
            return Err(slot::gap(
                "there is a gap: the target has gone back, as if restored from a backup".to_owned(),
            ));
        }
        Attached::new(conn, &job.name, stored)
    }
}
