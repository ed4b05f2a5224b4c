//! The first copy of `run`: a new one, one that goes on from an unfinished copy, or a reconcile.
//!
//! Each has a new slot and a new snapshot. So it does not matter what the source has done since an
//! earlier one, nor what has become of its slot and its log.

use std::time::{Duration, Instant};

use txferry_core::{Error, ErrorKind, EventId, Result, Stop};
use txferry_job::workers::in_this_span;
use txferry_job::{Job, Monitor};
use txferry_pgschema::{Schema, install};
use txferry_pgwire::sqlstate::{CLASS_DATA_EXCEPTION, DATATYPE_MISMATCH};
use txferry_pgwire::{Conn, ConnInfo};
use txferry_stream::lineage::Landmark;
use txferry_stream::screen::{Passed, Screen};
use txferry_stream::setup::{Setup, gone};
use txferry_stream::{feed, model};

use super::Run;
use super::log_sink::LogSink;
use crate::capture::{Capture, ResumePoint, screening};
use crate::commands::cutover::handover;
use crate::server::session::{self, End};
use crate::state::copiers;
use crate::state::fence::WriteFence;
use crate::state::slot::Slot;
use crate::state::store::{self, Stored, Write};
use crate::sync::bootstrap::{self, Bootstrap};
use crate::sync::first_copy::{self, FirstCopyLoad, Remains};
use crate::sync::meter::Meter;
use crate::sync::preflight::{self, Held};
use crate::sync::snapshot;

/// A copy that ends sooner leaves the source's changes on the source.
const CAPTURE_AFTER: Duration = Duration::from_secs(3);

impl Run<'_> {
    /// `source` holds the source's lock, and so does the connection that is returned.
    pub(super) fn first_copy(
        &self,
        mut source: Conn,
        target: &mut Conn,
        mut setup: Setup,
        earlier: Option<Stored>,
    ) -> Result<(Conn, Stored)> {
        let Job { name, stop, .. } = self.job;
        let meter = Meter::start(self.job);
        if let Some(earlier) = &earlier {
            setup.roles = earlier.setup.roles.clone();
            setup.rows_only = earlier.setup.rows_only;
            setup.carries_roles = earlier.setup.carries_roles;
            setup.is_way_back = earlier.setup.is_way_back;
        }
        setup.set_roles(&self.options.roles);
        let was_locked = earlier
            .as_ref()
            .is_some_and(|earlier| earlier.setup.policy_is_locked);
        setup.policy_is_locked = self.options.policy_lock.applied_to(was_locked);
        setup.rows_only |= self.options.rows_only;
        setup.carries_roles |= self.options.carries_roles;
        // No cutover may end between the checks and the moment at which the copy is stored.
        let mut no_cutover = None;
        if self.must_reconcile() {
            let conn = no_cutover.insert(session::source(self.from, stop)?);
            WriteFence::of(name).keep_cutover_away(conn)?;
        }
        self.check_first_copy(&mut source, target, &setup, earlier.as_ref())?;

        let adopted = self.must_reconcile()
            || setup.rows_only
            || earlier.as_ref().is_some_and(|earlier| earlier.adopted);
        if earlier.as_ref().is_some_and(|earlier| !earlier.copied) {
            tracing::info!("the first copy did not finish, and goes on from what the target has");
        }
        copiers::evict(target, name, stop)?;
        store::begin(target, name, &setup, adopted)?;
        drop(no_cutover);
        // A start must not take the earlier replication for one that can go on without its target.
        self.cache().clear();
        // From here on any run would finish it, and none must begin it again.
        self.has_reconciled.set(true);
        let source = self
            .clear_source(&mut source, &setup, earlier.is_some())
            .and_then(|()| self.carry_roles(&setup))
            .and_then(|()| self.copy(source, target, setup, &meter))
            .map_err(|error| self.give_up(error))?;
        let source = match source {
            Some(source) => source,
            None => self.lock_source(stop)?,
        };
        Ok((
            source,
            store::read(target, name)?.ok_or_else(|| gone(name))?,
        ))
    }

    /// Refuses, before anything is changed, a copy that could not succeed or would do harm.
    fn check_first_copy(
        &self,
        source: &mut Conn,
        target: &mut Conn,
        setup: &Setup,
        earlier: Option<&Stored>,
    ) -> Result<()> {
        let Job {
            name, stop, scope, ..
        } = self.job;
        match earlier {
            Some(earlier) if earlier.has_slot => {}
            _ => bootstrap::check_name_is_free(source, setup, name)?,
        }
        let is_reconciled = self.must_reconcile() || earlier.is_some_and(|earlier| earlier.adopted);
        if is_reconciled {
            // `drop` leaves the fence, and no other trace of a cutover.
            if WriteFence::of(name).is_permanent(source)? && !self.may_overwrite(target)? {
                return Err(handover::refusal());
            }
        }
        if let Some(earlier) = earlier.filter(|earlier| earlier.copied || earlier.adopted) {
            bootstrap::expect_no_narrower(&earlier.setup.scope, scope)?;
        }
        let own_slot = earlier.map(|_| Slot::of(&setup.source, name));
        let mut findings = preflight::source(source, scope, own_slot.as_ref())?;
        let records = snapshot::read_present(source, stop)?;
        let schema = Schema::new(records, setup.settings(target.version()));
        let schema = store::states(target, name)?.leave_out(&schema);
        let made = match earlier {
            Some(_) => store::records(target, name)?,
            None => Vec::new(),
        };
        let held = if is_reconciled {
            Held::Anything
        } else {
            Held::Only(&made)
        };
        findings.extend(preflight::target(target, &schema, held, stop)?);
        preflight::refuse(&findings)?;
        bootstrap::announce(&findings);
        Ok(())
    }

    /// Cleans up after a copy that has failed, and says what is left of it.
    fn give_up(&self, error: Error) -> Error {
        // After a lost connection the copy may have finished all the same, so the next attempt
        // decides.
        if error.kind() == ErrorKind::Transient {
            return error;
        }
        let name = &self.job.name;
        let remains = first_copy::abandon(self.to, name, &error);
        if remains == Remains::Unknown {
            return error;
        }
        // Nobody knows when the next run comes, and until then a slot would fill the source's disk.
        let is_source_clean = bootstrap::abandon(self.from, name);
        if remains == Remains::Nothing {
            return error;
        }
        if is_source_clean && let Ok(mut target) = session::target(self.to, &Stop::default()) {
            // Without this, the next run only takes a slot of that name for its own.
            let _ = Write::slot_given_up(name).run(&mut target);
        }
        error.with_note("what is copied stays on the target, and the next run goes on from it")
    }

    fn lock_source(&self, stop: &Stop) -> Result<Conn> {
        let mut source = session::source(self.from, stop)?;
        session::lock(&mut source, End::Source, &self.job.name, stop)?;
        Ok(source)
    }

    /// Removes what an earlier copy has left on the source, as far as this one cannot use it.
    fn clear_source(&self, source: &mut Conn, setup: &Setup, has_earlier: bool) -> Result<()> {
        let Job { name, stop, .. } = self.job;
        if !has_earlier {
            return Ok(());
        }
        if install::is_sound(source, name) {
            // The slot would hold back the WAL while installing waits for locks.
            return Slot::of(&setup.source, name).remove(source, stop);
        }
        bootstrap::remove(source, name, stop)
    }

    /// Returns `source`, unless a capture has used it up.
    fn copy(
        &self,
        mut source: Conn,
        target: &mut Conn,
        mut setup: Setup,
        meter: &Meter,
    ) -> Result<Option<Conn>> {
        let Job { name, stop, .. } = self.job;
        let version = target.version();
        let bootstrap =
            Bootstrap::start(self.job, self.from, &mut source, &mut setup, version, meter)?;
        let copy = FirstCopyLoad {
            job: self.job,
            info: self.to,
            setup: &setup,
            schema: &bootstrap.schema,
            position: bootstrap.snapshot.position,
            taken_at: bootstrap.taken_at,
            meter,
        };
        let stored = store::read(target, name)?.ok_or_else(|| gone(name))?;
        let mut progress = stored.progress;
        progress.last_commit = Landmark::of_slot(copy.position);
        Write::progress(name, &stored.progress, &progress).run(target)?;
        if let Some(catalog) = &bootstrap.snapshot.catalog {
            store::commit_durably(target, &Write::stamps(name, &catalog.stamps))?;
        }
        let first_event = EventId(stored.progress.checkpoint.last_event.0 + 1);
        self.log
            .reset(&setup.origin(name), first_event, copy.position)?;

        let mut screen = None;
        if screening::is_needed(&setup, &setup.scope) {
            let mut passed = Passed::default();
            passed.add_schema(&bootstrap.schema);
            screen = Some(screening::screen(&mut source, &setup.scope, passed)?);
        }
        let capturing = stop.child();
        let (copied, source) = std::thread::scope(|scope| {
            let beside = self.capture_beside(&copy, &capturing);
            let capture = scope.spawn(in_this_span(move || beside.run(source, screen)));
            let copied = copy.run(target, &bootstrap.rows());
            capturing.request();
            (copied, capture.join().unwrap_or(None))
        });
        let Err(error) = copied else {
            return Ok(source);
        };
        // Values are printed by the present catalog, so an enum or a composite type that was
        // altered spoils a copy. A new snapshot mends that.
        let is_outdated = || {
            bootstrap
                .snapshot
                .is_outdated(&mut session::source(self.from, stop)?)
        };
        if is_bad_value(&error) && is_outdated().unwrap_or(false) {
            return Err(error.with_kind(ErrorKind::Transient));
        }
        Err(error)
    }

    fn capture_beside<'a>(&'a self, copy: &'a FirstCopyLoad, stop: &Stop) -> CaptureBeside<'a> {
        let (feed, _) = feed::open(self.log.clone(), Instant::now());
        CaptureBeside {
            job: Job {
                stop: stop.clone(),
                until_caught_up: false,
                // The job's own monitor shows the copy.
                monitor: Monitor::default(),
                ..self.job.clone()
            },
            from: self.from,
            setup: copy.setup,
            start: ResumePoint {
                position: copy.position,
                text: model::needs_text(copy.schema),
                ..ResumePoint::default()
            },
            sink: LogSink {
                feed,
                text_marker: self.text_marker(),
                cache: self.cache(),
            },
        }
    }
}

/// Moves the source's changes into the log during a copy, so that the source can discard its WAL.
struct CaptureBeside<'a> {
    job: Job,
    from: &'a ConnInfo,
    setup: &'a Setup,
    start: ResumePoint,
    sink: LogSink,
}

impl CaptureBeside<'_> {
    /// Runs until its job is stopped. Returns `source` if that came before it was needed.
    fn run(mut self, source: Conn, screen: Option<Screen>) -> Option<Conn> {
        if self.job.stop.sleep(CAPTURE_AFTER).is_err() {
            return Some(source);
        }
        if let Err(error) = self.capture(source, screen)
            && error.kind() != ErrorKind::Stopped
        {
            tracing::warn!("the source keeps its WAL until the first copy has ended: {error}");
        }
        None
    }

    fn capture(&mut self, source: Conn, screen: Option<Screen>) -> Result<()> {
        if self.start.text {
            self.sink.text_marker.create()?;
        } else {
            self.sink.text_marker.remove();
        }
        let start = self.start.clone();
        Capture::new(
            &self.job,
            self.from,
            source,
            self.setup,
            start,
            screen,
            &mut self.sink,
        )
        .run()
    }
}

fn is_bad_value(error: &Error) -> bool {
    error
        .code()
        .is_some_and(|code| code.starts_with(CLASS_DATA_EXCEPTION) || code == DATATYPE_MISMATCH)
}
