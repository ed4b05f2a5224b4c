//! What comes before the carrying: the locks, the first copy if there is none, and the place to
//! capture from.

use std::path::PathBuf;

use txferry_core::{ErrorKind, EventId, Position, Result};
use txferry_pgschema::install::quiet_transaction;
use txferry_pgschema::{Record, Schema};
use txferry_pgwire::Conn;
use txferry_stream::confirmation::{self, Extent};
use txferry_stream::setup::{Setup, check_source, from_json, gone, to_json};

use crate::apply::loader::Attached;
use crate::capture::Sink;
use crate::commands::run::Run;
use crate::server::session::{self, End};
use crate::state::fence::WriteFence;
use crate::state::scheduled_jobs;
use crate::state::slot::Slot;
use crate::state::store::{self, Stored, Write};
use crate::sync::bootstrap::{self, Bootstrap};
use crate::sync::first_copy::{self, FirstCopy};
use crate::sync::{preflight, snapshot};

pub(super) struct Start {
    pub setup: Setup,
    pub source: Conn,
    pub position: Position,
    /// `None` if the target is down.
    pub target: Option<Attached>,
}

impl Run<'_> {
    pub(super) fn start(&self) -> Result<Start> {
        let (name, stop) = (&self.job.name, &self.job.stop);
        let mut source = session::source(self.from, stop)?;
        // The source is looked at while the target's session starts, so that a sound one costs no
        // time.
        let (is_sound, target) = std::thread::scope(|scope| {
            let looking = scope.spawn(|| txferry_pgschema::install::is_sound(&mut source, name));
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
        let mut planned = bootstrap::plan(self.job, &mut source)?;
        let stored = store::read(&mut target, name)?;
        stored
            .iter()
            .try_for_each(|stored| check_source(name, &stored.setup, &planned.source))?;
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
        let mut target = Attached::new(target, name, stored)?;
        if crate::apply::model::needs_text(&target.model.schema) && !self.feed.text_marker.exists()
        {
            self.feed.remember_text()?;
        }
        // After a cutover that was undone, they are active at both ends.
        if scheduled_jobs::are_carried(&target.model.schema)
            && !WriteFence::of(name).is_done(&mut source)?
        {
            quiet_transaction(&mut target.conn, |conn| {
                conn.execute(&scheduled_jobs::pause())
            })?;
        }
        if !target.model.setup.installed.triggers {
            self.report_schema_changes(&mut source, &target)?;
        }
        Ok(Start {
            setup: Setup::clone(&target.model.setup),
            source,
            position,
            target: Some(target),
        })
    }

    /// The log can go on from where it ends, if the source has kept all that follows.
    fn start_without_target(&self, mut source: Conn) -> Result<Option<Start>> {
        let (name, log) = (&self.job.name, &self.feed.log);
        let cached = std::fs::read(self.setup_file())
            .ok()
            .and_then(|json| from_json::<Setup>("", &json).ok());
        let identity = session::identity(&mut source)?;
        let is_ours =
            |setup: &Setup| setup.source == identity && log.origin() == Some(setup.origin(name));
        let Some(setup) = cached.filter(is_ours) else {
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

    fn setup_file(&self) -> PathBuf {
        self.job.state.join("setup.json")
    }

    /// Takes up the source's present defaults and any new role options, and keeps a copy for when
    /// the target is down.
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
        let (log, mark, origin) = (
            &self.feed.log,
            stored.progress.checkpoint,
            stored.setup.origin(&self.job.name),
        );
        let extent = (log.origin().as_ref() == Some(&origin)).then(|| Extent {
            floor: log.floor(),
            position: log.position(),
        });
        match confirmation::start(mark, confirmed, extent) {
            confirmation::Start::KeepLog(position) => Ok(position),
            confirmation::Start::ResetLog(position) => {
                log.reset(&origin, EventId(mark.last_event.0 + 1), position)?;
                drop(std::fs::remove_file(&self.feed.text_marker));
                Ok(position)
            }
            confirmation::Start::Gap => Err(slot.has_passed(confirmed, mark.position)),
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
        let schema = Schema::new(
            snapshot::read_present(source, stop)?,
            setup.settings(target.version()),
        );
        findings.extend(preflight::target(target, &schema, stop)?);
        preflight::refuse(&findings)?;
        bootstrap::announce(&findings);

        store::begin(target, name, &setup)?;
        let copied = Bootstrap::start(self.job, self.from, source, &mut setup, target.version())
            .and_then(|rows| {
                let Bootstrap {
                    schema,
                    parts,
                    taken_at,
                    snapshot,
                    ..
                } = &rows;
                let (job, position, taken_at) = (self.job, snapshot.position, *taken_at);
                FirstCopy {
                    job,
                    info: self.to,
                    setup: &setup,
                    schema,
                    parts,
                    position,
                    taken_at,
                }
                .run(target, &rows)
                .map_err(|error| {
                    // Values are printed by the present catalog, so an altered enum or composite
                    // type spoils a copy.
                    let is_bad_value = error
                        .code()
                        .is_some_and(|code| code.starts_with("22") || code == "42804");
                    if is_bad_value && snapshot.is_outdated(source).unwrap_or(false) {
                        error.with_kind(ErrorKind::Transient)
                    } else {
                        error
                    }
                })
            });
        // After a lost connection the copy may have been finished all the same, so the next attempt
        // decides.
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
        let records = snapshot::read_present(source, &self.job.stop)?;
        let present = Schema::new(records.into_iter().map(Record::without_secrets), settings);
        for (object, detail) in present.unrecorded(&target.model.schema) {
            tracing::warn!(
                "a schema change was not carried, for lack of event triggers: {object}: {detail}; run `txferry resync`"
            );
        }
        Ok(())
    }
}
