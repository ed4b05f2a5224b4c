//! What comes before the capture and the loader start: the locks, the first copy if there is none,
//! and the place to capture from.

use std::path::PathBuf;

use txferry_core::{Error, ErrorKind, Position, Result};
use txferry_job::Job;
use txferry_pgschema::install::quiet_transaction;
use txferry_pgschema::{Record, Schema};
use txferry_pgwire::Conn;
use txferry_stream::setup::{Setup, check_source, from_json, to_json};
use txferry_stream::{confirmation, model};

use super::Run;
use crate::apply::target::Attached;
use crate::server::session::{self, End};
use crate::state::fence::WriteFence;
use crate::state::scheduled_jobs;
use crate::state::slot::Slot;
use crate::state::store::{self, Stored, Write};
use crate::sync::{bootstrap, preflight, snapshot};

pub(super) struct Start {
    pub setup: Setup,
    pub source: Conn,
    pub position: Position,
    /// `None` if the target is down.
    pub target: Option<Attached>,
}

impl Run<'_> {
    pub(super) fn start(&self) -> Result<Start> {
        let Job { name, stop, .. } = self.job;
        let mut source = session::source(self.from, stop)?;
        // The source is looked at while the target's session starts, so that a sound one costs no
        // time.
        let (is_sound, target) = std::thread::scope(|scope| {
            let looking = scope.spawn(|| txferry_pgschema::install::is_sound(&mut source, name));
            let target = session::target(self.to, stop);
            (looking.join().unwrap_or(false), target)
        });
        let mut target = match target {
            Err(error)
                if error.kind() == ErrorKind::Transient
                    && !self.job.until_caught_up
                    && !self.must_reconcile() =>
            {
                return self.start_without_target(source)?.ok_or(error);
            }
            target => target?,
        };
        preflight::refuse(&preflight::ends(&mut source, &mut target)?)?;
        session::lock(&mut target, End::Target, name, stop)?;
        let planned = bootstrap::plan(self.job, &mut source)?;
        let stored = store::read(&mut target, name)?;
        if let Some(stored) = &stored {
            check_source(name, &stored.setup, &planned.source)?;
        }
        session::lock(&mut source, End::Source, name, stop)?;
        let (mut source, mut stored) = match stored {
            Some(stored) if stored.copied && !self.must_reconcile() => {
                self.expect_same_kind(&stored.setup)?;
                store::upgrade(&mut target)?;
                (source, stored)
            }
            earlier => self.first_copy(source, &mut target, planned.clone(), earlier)?,
        };
        let slot = Slot::of(&planned.source, name);
        let confirmed = slot.claim(&mut source, stop)?;
        let position = self.prepare_log(&stored, &slot, confirmed)?;
        if !is_sound {
            bootstrap::maintain(&mut source, name, &stored.setup)?;
        }
        bootstrap::widen(&mut source, name, &stored.setup.scope, &self.job.scope)?;
        self.update_setup(&mut target, &mut stored.setup, planned)?;
        let mut target = Attached::new(target, name, stored)?;
        self.follow_schema(&mut source, &mut target)?;
        Ok(Start {
            setup: Setup::clone(&target.model.setup),
            source,
            position,
            target: Some(target),
        })
    }

    /// The log may hold values in a form that only the source's own types can read.
    fn expect_same_kind(&self, setup: &Setup) -> Result<()> {
        if setup.rows_only || !self.options.rows_only {
            return Ok(());
        }
        Err(
            Error::failed("this replication carries the schema too, and --rows-only was given")
                .with_note("nothing was changed")
                .with_help("leave --rows-only out, or add --reconcile once to change over"),
        )
    }

    /// Does what the target's schema calls for at each start.
    fn follow_schema(&self, source: &mut Conn, target: &mut Attached) -> Result<()> {
        let schema = &target.model.schema;
        if model::needs_text(schema) && !self.text_marker().exists() {
            self.text_marker().create()?;
        }
        // After a cutover that was undone, pg_cron's jobs are active at both ends.
        if scheduled_jobs::are_carried(schema) && !WriteFence::of(&self.job.name).is_done(source)? {
            quiet_transaction(&mut target.conn, |conn| {
                conn.execute(&scheduled_jobs::pause())
            })?;
        }
        if !target.model.setup.installed.triggers {
            self.report_schema_changes(source, target)?;
        }
        Ok(())
    }

    /// The log can go on from where it ends, if the source has kept all that follows.
    fn start_without_target(&self, mut source: Conn) -> Result<Option<Start>> {
        let name = &self.job.name;
        let log = &self.log;
        let json = std::fs::read(self.setup_file()).unwrap_or_default();
        let cached = from_json::<Setup>("the cached setup", &json).ok();
        let identity = session::identity(&mut source)?;
        let is_ours =
            |setup: &Setup| setup.source == identity && log.origin() == Some(setup.origin(name));
        // Another policy has to be checked against the target's, and published.
        let has_same_scope = |setup: &Setup| setup.scope == self.job.scope;
        let Some(setup) = cached.filter(is_ours).filter(has_same_scope) else {
            return Ok(None);
        };
        session::lock(&mut source, End::Source, name, &self.job.stop)?;
        let confirmed = Slot::of(&setup.source, name).claim(&mut source, &self.job.stop)?;
        bootstrap::maintain(&mut source, name, &setup)?;
        Ok((confirmed <= log.position()).then(|| Start {
            setup,
            source,
            position: log.position(),
            target: None,
        }))
    }

    pub(super) fn setup_file(&self) -> PathBuf {
        self.job.state.join("setup.json")
    }

    /// Takes up the source's present defaults and any new role options, and keeps a copy for when
    /// the target is down.
    fn update_setup(&self, target: &mut Conn, setup: &mut Setup, now: Setup) -> Result<()> {
        let before = to_json(setup)?;
        setup.search_path = now.search_path;
        setup.time_zone = now.time_zone;
        setup.dump = None;
        setup.set_roles(&self.options.roles);
        let json = to_json(setup)?;
        if json != before {
            Write::setup(&self.job.name, setup)?.run(target)?;
        }
        // Without the copy, a start only has to wait for the target.
        let _ = std::fs::write(self.setup_file(), json);
        Ok(())
    }

    /// Returns the position to capture from.
    fn prepare_log(&self, stored: &Stored, slot: &Slot, confirmed: Position) -> Result<Position> {
        let checkpoint = stored.progress.checkpoint;
        let origin = stored.setup.origin(&self.job.name);
        match confirmation::start(&self.log, &origin, checkpoint, confirmed)? {
            confirmation::Start::KeptLog(position) => Ok(position),
            confirmation::Start::EmptiedLog(position) => {
                self.text_marker().remove();
                Ok(position)
            }
            confirmation::Start::Gap => Err(slot.has_passed(confirmed, checkpoint.position)),
        }
    }

    fn report_schema_changes(&self, source: &mut Conn, target: &Attached) -> Result<()> {
        let settings = target.model.setup.settings(target.conn.version());
        let records = snapshot::read_present(source, &self.job.stop)?;
        let present = Schema::new(records.into_iter().map(Record::without_secrets), settings);
        let states = target.model.states();
        let [present, held] =
            [&present, &target.model.schema].map(|schema| states.leave_out(schema));
        for (object, detail) in present.unrecorded(&held) {
            tracing::warn!(
                "a schema change was not carried, for lack of event triggers: {object}: \
                 {detail}; run `txferry resync`"
            );
        }
        Ok(())
    }
}
