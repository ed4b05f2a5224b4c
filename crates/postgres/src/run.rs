//! `txferry run`: the first copy if there is none, and then a capture and a loader with the log between them.
//!
//! Each of the two outlives its own server's outages, so the source is read while the target is down.

use std::path::PathBuf;
use std::time::Instant;

use txferry_core::catalog::Catalog;
use txferry_core::handover::{self, Extent};
use txferry_core::{Error, ErrorKind, EventId, Position, Result};
use txferry_job::{Job, outlive};
use txferry_pgschema::{Roles, Schema};
use txferry_pgwire::{Conn, ConnInfo};

use crate::feed::Feed;
use crate::session::{self, End};
use crate::setup::{Setup, from_json, to_json};
use crate::source::bootstrap::{self, Bootstrap};
use crate::source::capture::{Bookmark, Capture, Sink};
use crate::source::slot::{self, Slot};
use crate::source::snapshot;
use crate::target::first_copy::{self, FirstCopy};
use crate::target::loader::{Attached, Loader};
use crate::target::shape::Shape;
use crate::target::store::{self, Stored, Write};
use crate::{preflight, workers};

pub fn run(job: &Job, from: &ConnInfo, to: &ConnInfo, roles: &Roles) -> Result<()> {
    run_with(job, from, to, roles, &|catalog| catalog)
}

/// `adapt` is given each loader's catalog, so that a test can hold a loader in it.
pub fn run_with(job: &Job, from: &ConnInfo, to: &ConnInfo, roles: &Roles, adapt: Adapt) -> Result<()> {
    /// Another round is needed when a table turns out to need copying anew.
    const MAX_ROUNDS: usize = 20;
    for _ in 0..MAX_ROUNDS {
        let run = Run { job, from, to, roles, adapt, feed: Feed::open(&job.state)? };
        // Until a replication has worked once, a server that cannot be reached is more likely a typing error.
        let is_new = run.feed.log.origin().is_none();
        let start = outlive(&Job { until_caught_up: job.until_caught_up || is_new, ..job.clone() }, || run.start())?;
        if run.carry(start)? {
            return Ok(());
        }
    }
    Err(Error::failed("some tables were rewritten on the source each time that they were about to be copied")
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

struct Start {
    setup: Setup,
    source: Conn,
    position: Position,
    /// `None` if the target is down.
    target: Option<Attached>,
}

impl Run<'_> {
    fn start(&self) -> Result<Start> {
        let (name, stop) = (&self.job.name, &self.job.stop);
        let mut source = session::source(self.from, stop)?;
        // The source is looked at while the target's session starts, so that a sound one costs no time.
        let (is_sound, target) = std::thread::scope(|scope| {
            let looking = scope.spawn(|| txferry_pgschema::source::is_sound(&mut source, name));
            let target = session::target(self.to, stop);
            (looking.join().unwrap_or(false), target)
        });
        let mut target = match target {
            Err(error) if error.kind() == ErrorKind::Transient && !self.job.until_caught_up => {
                return self.start_without_target(source)?.ok_or(error);
            }
            target => target?,
        };
        preflight::refuse(&preflight::ends(&mut source, &mut target)?)?;
        session::lock(&mut target, End::Target, name, stop)?;
        let mut planned = bootstrap::plan(self.job, self.from, &mut source)?;
        let stored = store::read(&mut target, name)?;
        stored.iter().try_for_each(|stored| check_source(name, &stored.setup, &planned.source))?;
        session::lock(&mut source, End::Source, name, stop)?;
        let mut stored = match stored {
            Some(stored) if stored.copied => stored,
            unfinished => {
                planned.set_roles(self.roles);
                self.first_copy(&mut source, &mut target, planned.clone(), unfinished)?
            }
        };
        let slot = Slot::of(&planned.source, name);
        let confirmed = slot.claim(&mut source, stop)?;
        let position = self.prepare_log(&stored, &slot, confirmed)?;
        if !is_sound {
            bootstrap::maintain(&mut source, name, &stored.setup)?;
        }
        bootstrap::widen(&mut source, name, &stored.setup.scope, &self.job.scope)?;
        self.update_setup(&mut target, &mut stored.setup, planned)?;
        let target = Attached::new(target, name, stored)?;
        if crate::target::model::needs_text(&target.model.schema) && !self.feed.text_marker.exists() {
            self.feed.remember_text()?;
        }
        if !target.model.setup.installed.triggers {
            self.report_schema_changes(&mut source, &target)?;
        }
        Ok(Start { setup: Setup::clone(&target.model.setup), source, position, target: Some(target) })
    }

    /// The log can go on from where it ends, if the source has kept all that follows.
    fn start_without_target(&self, mut source: Conn) -> Result<Option<Start>> {
        let (name, log) = (&self.job.name, &self.feed.log);
        let cached = std::fs::read(self.setup_file()).ok().and_then(|json| from_json::<Setup>("", &json).ok());
        let identity = session::identity(&mut source)?;
        let is_ours = |setup: &Setup| setup.source == identity && log.origin() == Some(setup.origin(name));
        let Some(setup) = cached.filter(is_ours) else { return Ok(None) };
        session::lock(&mut source, End::Source, name, &self.job.stop)?;
        let confirmed = Slot::of(&setup.source, name).claim(&mut source, &self.job.stop)?;
        bootstrap::maintain(&mut source, name, &setup)?;
        Ok((confirmed <= log.position()).then(|| Start { setup, source, position: log.position(), target: None }))
    }

    fn setup_file(&self) -> PathBuf {
        self.job.state.join("setup.json")
    }

    /// Takes up the source's present defaults and any new role options, and keeps a copy for when the target is down.
    fn update_setup(&self, target: &mut Conn, setup: &mut Setup, now: Setup) -> Result<()> {
        let before = to_json(setup)?;
        (setup.search_path, setup.time_zone, setup.dump) = (now.search_path, now.time_zone, None);
        setup.set_roles(self.roles);
        let json = to_json(setup)?;
        if json != before {
            Write::setup(&self.job.name, setup)?.run(target)?;
        }
        drop(std::fs::write(self.setup_file(), json));
        Ok(())
    }

    /// Returns the position to capture from.
    fn prepare_log(&self, stored: &Stored, slot: &Slot, confirmed: Position) -> Result<Position> {
        let (log, mark, origin) = (&self.feed.log, stored.progress.mark, stored.setup.origin(&self.job.name));
        let extent =
            (log.origin().as_ref() == Some(&origin)).then(|| Extent { floor: log.floor(), position: log.position() });
        match handover::start(mark, confirmed, extent) {
            handover::Start::KeepLog(position) => Ok(position),
            handover::Start::ResetLog(position) => {
                log.reset(&origin, EventId(mark.last_event.0 + 1), position)?;
                drop(std::fs::remove_file(&self.feed.text_marker));
                Ok(position)
            }
            handover::Start::Gap => Err(slot.has_passed(confirmed, mark.position)),
        }
    }

    fn first_copy(
        &self,
        source: &mut Conn,
        target: &mut Conn,
        mut setup: Setup,
        unfinished: Option<Stored>,
    ) -> Result<Stored> {
        let (name, stop) = (&self.job.name, &self.job.stop);
        match unfinished {
            Some(stored) => {
                tracing::info!("the first copy did not finish, and starts afresh");
                Slot::of(&setup.source, name).remove(source, stop)?;
                first_copy::undo(target, name, &stored)?;
            }
            None => bootstrap::check_name_is_free(source, &setup, name)?,
        }
        let mut findings = preflight::source(source, &self.job.scope)?;
        let schema = Schema::new(snapshot::read_present(source, stop)?, setup.settings(target.version()));
        findings.extend(preflight::target(target, &schema, stop)?);
        preflight::refuse(&findings)?;
        bootstrap::announce(&findings);

        store::begin(target, name, &setup)?;
        let copied = Bootstrap::start(self.job, self.from, source, &mut setup, target.version()).and_then(|rows| {
            let Bootstrap { schema, parts, taken_at, snapshot, .. } = &rows;
            let (job, position, taken_at) = (self.job, snapshot.position, *taken_at);
            FirstCopy { job, info: self.to, setup: &setup, schema, parts, position, taken_at }
                .run(target, &rows)
                .map_err(|error| {
                    // Values are printed by the present catalog, so an altered enum or composite type spoils a copy.
                    let is_bad_value = error.code().is_some_and(|code| code.starts_with("22") || code == "42804");
                    if is_bad_value && snapshot.is_outdated(source).unwrap_or(false) {
                        error.with_kind(ErrorKind::Transient)
                    } else {
                        error
                    }
                })
        });
        // After a lost connection the copy may have been finished all the same, so the next attempt decides.
        if let Err(error) = &copied
            && error.kind() != ErrorKind::Transient
            && first_copy::abandon(self.to, name)
        {
            bootstrap::abandon(self.from, name);
        }
        copied?;
        store::read(target, name)?.ok_or_else(|| gone(name))
    }

    fn report_schema_changes(&self, source: &mut Conn, target: &Attached) -> Result<()> {
        let settings = target.model.setup.settings(target.conn.version());
        let present = Schema::new(snapshot::read_present(source, &self.job.stop)?, settings);
        for (object, detail) in present.differences(&target.model.schema) {
            tracing::warn!(
                "a schema change was not carried, for lack of event triggers: {object}: {detail}; run `txferry resync`"
            );
        }
        Ok(())
    }

    /// Returns whether the target is exact. It returns at all only if the job ends when caught up, or on a failure.
    fn carry(&self, start: Start) -> Result<bool> {
        let job = &Job { stop: self.job.stop.child(), ..self.job.clone() };
        let Start { setup, source, position, mut target } = start;
        if job.until_caught_up {
            self.feed.signals().refresh = target.as_ref().and_then(|target| target.model.refresh(&job.scope));
        }
        let bookmark = Bookmark { position, text: self.feed.text_marker.exists(), ..Bookmark::default() };
        let mut capture = Capture::new(job, self.from, &setup, bookmark, &self.feed).on(source);
        let mut loaded = None;
        std::thread::scope(|scope| {
            let capturing = scope.spawn(|| capture.run().inspect_err(|_| job.stop.request()));
            let loading = outlive(job, || self.load(job, &setup, target.take())).inspect_err(|_| job.stop.request());
            workers::first_cause([loading.map(|end| loaded = Some(end)), workers::joined(capturing.join())])
        })?;
        let Some(end) = loaded else { return Ok(false) };
        Slot::of(&setup.source, &job.name).advance(&mut capture.into_conn()?, end.progress.mark.resume)?;
        Ok(end.model.is_exact(&job.scope))
    }

    fn load(&self, job: &Job, setup: &Setup, target: Option<Attached>) -> Result<Attached> {
        let loaded = target.map_or_else(|| self.attach(job, setup), Ok).and_then(|mut target| {
            target.conn.set_stop(job.stop.clone());
            let catalog = (self.adapt)(target.catalog());
            Loader::new(job, self.to, &self.feed, target, catalog)?.run()
        });
        if loaded.is_err() {
            let mut signals = self.feed.signals();
            signals.detached_since.get_or_insert_with(Instant::now);
            signals.starving = false;
            signals.current_at.inspect(|time| job.monitor.update(|now| now.lag_seconds = time.seconds_ago()));
        }
        loaded
    }

    fn attach(&self, job: &Job, setup: &Setup) -> Result<Attached> {
        let mut conn = session::target(self.to, &job.stop)?;
        session::lock(&mut conn, End::Target, &job.name, &job.stop)?;
        let stored =
            store::read(&mut conn, &job.name)?.filter(|stored| stored.copied).ok_or_else(|| gone(&job.name))?;
        check_source(&job.name, &stored.setup, &setup.source)?;
        if stored.progress.mark.position < self.feed.log.floor() {
            return Err(slot::gap("there is a gap: the target has gone back, as if restored from a backup".to_owned()));
        }
        Attached::new(conn, &job.name, stored)
    }
}

pub fn check_source(name: &str, stored: &Setup, source: &str) -> Result<()> {
    if stored.source == source {
        return Ok(());
    }
    Err(Error::failed(format!("the target's replication {name:?} belongs to another source"))
        .with_note("nothing was changed")
        .with_help("check which source and target were meant, or give this replication another --name"))
}

pub fn gone(name: &str) -> Error {
    Error::failed(format!("the target has no replication named {name:?} with a finished first copy"))
        .with_help("check --to and --name, or start one with `txferry run`")
}
