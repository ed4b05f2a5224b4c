//! What comes before the capture and the loader start: the locks, the first copy if there is none,
//! the checks of all that the stream relies on, and the place to capture from.

use txferry_core::{Error, ErrorKind, Position, Result, Scope};
use txferry_job::Job;
use txferry_pgschema::Schema;
use txferry_pgschema::install::{self, quiet_transaction};
use txferry_pgwire::Conn;
use txferry_stream::lineage::{Incarnation, Trail};
use txferry_stream::screen::{Passed, Screen};
use txferry_stream::setup::{Setup, check_source, to_json};
use txferry_stream::{confirmation, model};

use super::Run;
use super::handed_over::Owner;
use crate::apply::target::Attached;
use crate::capture::{Lineage, screening};
use crate::commands::cutover::handover;
use crate::commands::reversal;
use crate::server::both_ends::BothEnds;
use crate::server::catalog::CatalogVersion;
use crate::server::incarnation;
use crate::server::session::{self, End};
use crate::state::slot::Slot;
use crate::state::store::halt::{FORKED, Halt};
use crate::state::store::{self, Stored, Write};
use crate::state::{scheduled_jobs, seal};
use crate::sync::{bootstrap, preflight, snapshot};

pub(super) enum Started {
    Ready(Box<Start>),
    /// The replication keeps its own policy, so the job must begin again with that.
    WithScope(Scope),
    /// A job that ends by itself has nothing to do.
    CutOver,
    Reversed,
}

pub(super) struct Start {
    pub setup: Setup,
    pub source: Conn,
    pub position: Position,
    pub screen: Option<Screen>,
    /// `None` if the target is down, or is the application's.
    pub target: Option<Attached>,
}

impl Start {
    /// The digest of the source's catalog, if no triggers tell of changes and the target has another.
    pub fn unseen_catalog(&mut self, name: &str) -> Result<Option<String>> {
        if self.setup.installed.triggers {
            return Ok(None);
        }
        let digest = CatalogVersion::read(&mut self.source, name)?.digest;
        Ok(Some(digest).filter(|digest| self.setup.catalog.as_ref() != Some(digest)))
    }
}

impl Run<'_> {
    pub(super) fn start(&self) -> Result<Started> {
        let Job { name, stop, .. } = self.job;
        let mut source = session::source(self.from, stop)?;
        // The source is looked at while the target's session starts, so that a sound one costs no
        // time.
        let (is_sound, target) = std::thread::scope(|scope| {
            let looking = scope.spawn(|| install::is_sound(&mut source, name));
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
        preflight::refuse(&preflight::ends(&mut source, &mut target, name)?)?;
        session::lock(&mut target, End::Target, name, stop)?;
        let planned = bootstrap::plan(self.job, &mut source)?;
        let mut stored = store::read(&mut target, name)?;
        let mut owner = Owner::Replication;
        if let Some(stored) = &mut stored {
            check_source(name, &stored.setup, &planned.source)?;
            incarnation::expect_primary(&source, "source")?;
            incarnation::expect_primary(&target, "target")?;
            if let Some(started) = self.with_own_scope(&stored.setup)? {
                return Ok(started);
            }
            owner = self.owner(&mut source, &mut target, stored)?;
        }
        match owner {
            Owner::Replication => {}
            Owner::WayBack if self.must_reconcile() => return Err(reversal::refusal()),
            Owner::WayBack => return Ok(Started::Reversed),
            _ if self.must_reconcile() => return Err(handover::refusal()),
            Owner::Application if self.job.until_caught_up => return Ok(Started::CutOver),
            Owner::Disputed if self.job.until_caught_up => return Err(handover::refusal()),
            Owner::Application | Owner::Disputed => {}
        }
        session::lock(&mut source, End::Source, name, stop)?;
        if stored
            .as_ref()
            .is_some_and(|stored| stored.setup.is_way_back)
        {
            let (source, target) = (&mut source, &mut target);
            reversal::retire_opposite(self.job, BothEnds { source, target })?;
        }
        let (mut source, mut stored, is_sound) = match stored {
            Some(stored) if stored.copied && !self.must_reconcile() => {
                self.expect_same_kind(&stored.setup)?;
                store::upgrade(&mut target)?;
                (source, stored, is_sound)
            }
            earlier => {
                let (source, stored) =
                    self.first_copy(source, &mut target, planned.clone(), earlier)?;
                (source, stored, false)
            }
        };
        let earlier_setup = to_json(&stored.setup)?;
        let position = self.resume(&mut source, &mut target, &mut stored, is_sound)?;
        self.update_setup(&mut stored.setup, planned);
        if to_json(&stored.setup)? != earlier_setup {
            store::commit_durably(&mut target, &[Write::setup(name, &stored.setup)?])?;
        }
        self.cache().keep_setup(&stored.setup);

        let mut target = Attached::new(target, name, stored)?;
        if model::needs_text(&target.model.schema) && !self.text_marker().exists() {
            self.text_marker().create()?;
        }
        let screen = self.screen(&mut source, &target)?;
        // After a cutover that was undone, pg_cron's jobs are active at both ends.
        if scheduled_jobs::are_carried(&target.model.schema) && owner == Owner::Replication {
            quiet_transaction(&mut target.conn, |conn| {
                conn.execute(&scheduled_jobs::pause())
            })?;
        }
        Ok(Started::Ready(Box::new(Start {
            setup: Setup::clone(&target.model.setup),
            source,
            position,
            screen,
            target: Some(target).filter(|_| owner == Owner::Replication),
        })))
    }

    fn with_own_scope(&self, held: &Setup) -> Result<Option<Started>> {
        let scope = self.options.policy_lock.scope(&self.job.scope, held)?;
        Ok((*scope != self.job.scope).then(|| Started::WithScope(scope.clone())))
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

    /// Checks that the source can go on from what the target holds. Returns the position to capture
    /// from. The caller must store the setup.
    fn resume(
        &self,
        source: &mut Conn,
        target: &mut Conn,
        stored: &mut Stored,
        is_sound: bool,
    ) -> Result<Position> {
        let Job { name, stop, .. } = self.job;
        let now = incarnation::read(source)?;
        if let Some(refusal) = stored.refusal(now) {
            return Err(refusal);
        }
        let slot = Slot::of(&stored.setup.source, name);
        let confirmed = slot.claim(source, stop)?;
        seal::expect_unbroken(source, name, &stored.setup)?;
        if !is_sound {
            bootstrap::maintain(source, name, &stored.setup)?;
        }
        let lineage = self.lineage(&slot, confirmed, now);
        self.follow_incarnation(&lineage, source, target, stored)?;
        let position = self.prepare_log(&lineage, source, stored)?;
        slot.enable_failover(source, self.from, stop)?;
        bootstrap::widen(source, name, &mut stored.setup, &self.job.scope)?;
        stored.setup.incarnation = Some(now);
        if stored.halt.is_some() && stored.last_failure().is_none() {
            Halt::clear(name).run(target)?;
        }
        Ok(position)
    }

    fn lineage<'a>(&'a self, slot: &'a Slot, confirmed: Position, now: Incarnation) -> Lineage<'a> {
        Lineage {
            job: self.job,
            info: self.from,
            slot,
            confirmed,
            now,
        }
    }

    /// A source that has restarted may have lost the end of its WAL. If that held no commit of the
    /// target's, the target only goes back to the last position that is proved.
    fn follow_incarnation(
        &self,
        lineage: &Lineage,
        source: &mut Conn,
        target: &mut Conn,
        stored: &mut Stored,
    ) -> Result<()> {
        let name = &self.job.name;
        let earlier = stored.setup.incarnation;
        let before = stored.progress;
        let proved = lineage.of_target(source, earlier, &before)?;
        if proved < before.checkpoint.position && stored.cutover.is_none() {
            let checkpoint = &mut stored.progress.checkpoint;
            checkpoint.position = proved;
            checkpoint.resume = checkpoint.resume.min(proved);
            Write::progress(name, &before, &stored.progress).run(target)?;
        }
        // It may have lost a prepare too, and given that transaction's id to another.
        if earlier.is_some_and(|earlier| earlier != lineage.now) {
            store::forget_prepared(target, name)?;
        }
        Ok(())
    }

    /// Returns the position to capture from.
    fn prepare_log(
        &self,
        lineage: &Lineage,
        source: &mut Conn,
        stored: &Stored,
    ) -> Result<Position> {
        let checkpoint = stored.progress.checkpoint;
        let origin = stored.setup.origin(&self.job.name);
        let confirmed = lineage.confirmed;
        match confirmation::start(&self.log, &origin, checkpoint, confirmed)? {
            confirmation::Start::KeptLog(position) => {
                let logged = self.cache().setup().unwrap_or_else(|| stored.setup.clone());
                self.expect_history_of_log(lineage, source, &logged)?;
                Ok(position)
            }
            confirmation::Start::EmptiedLog(position) => {
                self.text_marker().remove();
                Ok(position)
            }
            confirmation::Start::Gap => {
                Err(lineage.slot.has_passed(confirmed, checkpoint.position))
            }
        }
    }

    /// `logged` is the setup under which the log was last written.
    fn expect_history_of_log(
        &self,
        lineage: &Lineage,
        source: &mut Conn,
        logged: &Setup,
    ) -> Result<()> {
        match logged.incarnation {
            Some(earlier) if earlier != lineage.now => {
                let trail = Trail::of_log(&self.log, lineage.confirmed)?;
                lineage.expect_trail(source, Some(earlier), &trail)
            }
            _ => Ok(()),
        }
    }

    /// Takes up the source's present defaults, and the options that are remembered.
    fn update_setup(&self, setup: &mut Setup, now: Setup) {
        setup.search_path = now.search_path;
        setup.time_zone = now.time_zone;
        setup.dump = None;
        setup.set_roles(&self.options.roles);
        setup.carries_roles |= self.options.carries_roles;
        setup.policy_is_locked = self.options.policy_lock.applied_to(setup.policy_is_locked);
    }

    fn screen(&self, source: &mut Conn, target: &Attached) -> Result<Option<Screen>> {
        let Job { scope, stop, .. } = self.job;
        let model = &target.model;
        if !screening::is_needed(&model.setup, scope) {
            return Ok(None);
        }
        let mut passed = Passed::default();
        passed.add_schema(&model.schema);
        passed.add_ids(model.states().set_aside());
        passed.add_log(&self.log)?;
        if model.setup.scope != *scope {
            let mut wider = model.schema.settings().clone();
            wider.scope = scope.clone();
            passed.add_schema(&Schema::new(snapshot::read_present(source, stop)?, wider));
        }
        screening::screen(source, scope, passed).map(Some)
    }

    /// The log can go on from where it ends, if the source has kept all that follows. Returns `None`
    /// if only the target can tell.
    fn start_without_target(&self, mut source: Conn) -> Result<Option<Started>> {
        let Job {
            name, scope, stop, ..
        } = self.job;
        let log = &self.log;
        let identity = session::identity(&mut source)?;
        let is_ours =
            |setup: &Setup| setup.source == identity && log.origin() == Some(setup.origin(name));
        let Some(mut setup) = self.cache().setup().filter(is_ours) else {
            return Ok(None);
        };
        if let Some(started) = self.with_own_scope(&setup)? {
            return Ok(Some(started));
        }
        let now = incarnation::read(&mut source)?;
        let has_failed_over = setup
            .incarnation
            .is_some_and(|earlier| earlier.timeline != now.timeline);
        // Another policy has to be checked against the target's, and published.
        if setup.scope != *scope || has_failed_over {
            return Ok(None);
        }
        let mut screen = None;
        if screening::is_needed(&setup, scope) {
            let Some(mut passed) = self.cache().passed() else {
                return Ok(None);
            };
            passed.add_log(log)?;
            screen = Some(screening::screen(&mut source, scope, passed)?);
        }
        session::lock(&mut source, End::Source, name, stop)?;
        let slot = Slot::of(&setup.source, name);
        let confirmed = slot.claim(&mut source, stop)?;
        seal::expect_unbroken(&mut source, name, &setup)?;
        bootstrap::maintain(&mut source, name, &setup)?;
        if confirmed > log.position() {
            return Ok(None);
        }
        let lineage = self.lineage(&slot, confirmed, now);
        match self.expect_history_of_log(&lineage, &mut source, &setup) {
            // The target may hold nothing of what the source has lost.
            Err(error) if error.code() == Some(FORKED) => return Ok(None),
            outcome => outcome?,
        }
        setup.incarnation = Some(now);
        self.cache().keep_setup(&setup);
        Ok(Some(Started::Ready(Box::new(Start {
            setup,
            source,
            position: log.position(),
            screen,
            target: None,
        }))))
    }
}
