//! One database's steps, from following its source until the cutover is decided.

use std::collections::BTreeSet;

use txferry_core::{Result, Stop};
use txferry_job::Job;
use txferry_pgschema::{Schema, Settings};
use txferry_pgwire::Conn;
use txferry_stream::setup::{Setup, check_source, gone};

use super::drain::{Drain, DrainedBy};
use super::large_objects::LargeObjects;
use super::way_back::{Fixed, WayBack};
use super::{Part, Report, Terms, sequences, statistics, unlogged};
use crate::commands::{objects, reversal};
use crate::server::both_ends::BothEnds;
use crate::server::{incarnation, session};
use crate::state::fence::{Blockers, Coverage, WriteFence};
use crate::state::store::Stored;
use crate::state::{slot, store};
use crate::sync::roles::{self, RoleKeeper, ToCome};
use crate::sync::{databases, preflight, settings};

/// A cutover's sessions, and how far it has come. Dropping it opens a fence that is not permanent.
pub struct Cutover<'a> {
    pub part: &'a Part,
    pub(super) terms: &'a Terms,
    /// The part's job, with the replication's scope and the cutover's timeout.
    pub(super) job: Job,
    pub(super) setup: Setup,
    pub(super) fence: WriteFence,
    /// The session on the source whose locks keep the fence closed.
    pub(super) fence_holder: Conn,
    pub(super) source: Conn,
    pub(super) target: Conn,
    /// Whether an earlier cutover has succeeded.
    pub was_done: bool,
    /// Whether the fence was permanent at the start.
    pub was_blocked: bool,
    pub owes_hook: bool,
    pub report: Report,
    /// Whether the target was known at the start to lack something.
    pub(super) has_skipped: bool,
    /// What the stream does not carry is written in one transaction of this session. That is
    /// committed last, so that a failure leaves none of it.
    loader: Option<Conn>,
    large_objects: Option<LargeObjects>,
    role_keeper: Option<RoleKeeper>,
    way_back: Option<WayBack>,
    fixed_way_back: Option<Fixed>,
    /// What is being done, for the message of a timeout.
    step: Option<&'static str>,
    blockers: Blockers,
}

impl<'a> Cutover<'a> {
    /// Checks that the two ends belong to the replication, and keeps any other cutover away.
    pub fn connect(part: &'a Part, stop: &Stop, terms: &'a Terms) -> Result<Self> {
        let name = &part.job.name;
        let mut source = session::source(&part.from, stop)?;
        let mut target = session::target(&part.to, stop)?;
        preflight::refuse(&preflight::ends(&mut source, &mut target, name)?)?;
        let mut setup = match store::read(&mut target, name)? {
            Some(stored) if stored.copied => stored.setup,
            _ => return Err(gone(name)),
        };
        check_source(name, &setup, &session::identity(&mut source)?)?;
        setup.set_roles(&part.options.roles);
        setup.carries_roles |= part.options.carries_roles;

        let fence = WriteFence::of(name);
        let mut fence_holder = session::source(&part.from, stop)?;
        fence.claim(&mut fence_holder, stop)?;
        // This keeps away a cutover in the other direction.
        fence.claim(&mut target, stop)?;
        Ok(Cutover {
            part,
            terms,
            job: Job {
                scope: setup.scope.clone(),
                stop: stop.clone(),
                until_caught_up: true,
                ..part.job.clone()
            },
            setup,
            fence,
            fence_holder,
            source,
            target,
            was_done: false,
            was_blocked: false,
            owes_hook: false,
            report: Report::default(),
            has_skipped: false,
            loader: None,
            large_objects: None,
            role_keeper: None,
            way_back: None,
            fixed_way_back: None,
            step: None,
            blockers: Blockers::default(),
        })
    }

    /// Finds out how far an earlier cutover has come.
    pub fn read_marks(&mut self) -> Result<()> {
        self.was_done = self.fence.is_done(&mut self.source)?;
        self.was_blocked = self.fence.is_permanent(&mut self.source)?;
        self.owes_hook = self.fence.owes_hook(&mut self.source)?;
        Ok(())
    }

    /// Catches up, and does all that leaves no transaction open.
    pub fn prepare(&mut self) -> Result<()> {
        self.begin_step("catching up");
        if !self.was_blocked {
            self.fence.open(&mut self.source)?;
        }
        let job = self.job.clone();
        reversal::abandon(&job, self.ends())?;
        if self.setup.is_way_back {
            reversal::retire_opposite(&job, self.ends())?;
        }
        self.start_carrying_roles()?;
        self.ask_for_unwatched_views()?;
        self.drain()?;
        self.check_schema()?;
        self.begin_step("analyzing the target");
        self.analyze_target()?;
        if self.is_whole_database() {
            self.begin_step("copying settings");
            if self.part.database.is_some() {
                databases::align(&mut self.source, &mut self.target, &self.setup)?;
            }
            self.report.settings =
                settings::copy(&mut self.source, &mut self.target, &self.setup.roles)?;
        } else {
            tracing::info!("with --policy, large objects and the database's settings stay behind");
        }
        self.carry_roles()?;
        self.warn_of_roles(ToCome::default())?;
        if self.terms.reverse {
            self.begin_step("preparing the way back");
            let forward = self.setup.clone();
            self.way_back = Some(WayBack::prepare(
                &job,
                &self.part.to,
                self.ends(),
                &forward,
            )?);
        }
        self.step = None;
        Ok(())
    }

    /// Copies the large objects, and installs the fence.
    pub fn copy_ahead(&mut self) -> Result<()> {
        self.begin_step("preparing the block");
        let mut loader = self.connect_loader()?;
        if self.is_whole_database() {
            self.large_objects = Some(LargeObjects::start(
                &mut loader,
                &self.job.name,
                &self.setup,
            )?);
        }
        loader.execute("begin")?;
        if let Some(large_objects) = &mut self.large_objects {
            large_objects.copy_ahead(&mut self.source, &mut loader)?;
        }
        self.loader = Some(loader);
        self.fence
            .install(&mut self.fence_holder, &self.job.scope)?;
        if self.terms.reverse {
            self.fence.prepare_way_back(&mut self.fence_holder)?;
        }
        let schema = self.applied_schema()?;
        self.add_fence_triggers(&schema)?;
        self.step = None;
        Ok(())
    }

    /// Leaves the block as little to drain as can be.
    pub fn catch_up(&mut self) -> Result<()> {
        self.step = Some("catching up");
        // Without a `run` that follows, the next drain would have to load what was written during
        // this one, and to free this one's WAL.
        if self.drain()? != DrainedBy::AnotherProcess {
            self.drain()?;
        }
        self.step = None;
        Ok(())
    }

    /// From here on, a cutover that is cut short leaves the next one a hook to run.
    pub fn before_hook(&mut self) -> Result<()> {
        self.step = Some("running the command of --before-block");
        self.fence.note_hook_owed(&mut self.fence_holder)
    }

    /// Blocks writes, and makes the target exact.
    pub fn block(&mut self) -> Result<()> {
        self.begin_step("blocking writes and draining");
        let schema = self.block_writes_and_drain()?;
        let states = store::states(&mut self.target, &self.job.name)?;
        let carried = states.leave_out(&schema);
        self.expect_fit()?;
        self.expect_published(&carried)?;
        if !self.has_skipped {
            self.check_skipped()?;
        }

        // This step is not logged, but a timeout names it.
        self.step = Some("copying what the stream does not carry");
        self.carry_roles()?;
        if let Some(mut loader) = self.loader.take() {
            self.load_the_rest(&mut loader, &carried)?;
        }
        if let Some(way_back) = self.way_back.take() {
            let large_objects = self.large_objects.as_ref();
            let fixed = way_back.fix(&self.job, &mut self.target, &schema, &states, large_objects);
            self.fixed_way_back = Some(fixed?);
        }
        self.step = None;
        Ok(())
    }

    fn load_the_rest(&mut self, loader: &mut Conn, schema: &Schema) -> Result<()> {
        let (source, report) = (&mut self.source, &mut self.report);
        report.unlogged_tables = unlogged::copy(source, loader, schema, &self.setup.search_path)?;
        if let Some(large_objects) = &mut self.large_objects {
            report.large_objects = large_objects.copy_changes(source, loader)?;
        }
        report.sequences = sequences::copy(source, loader, schema)?;
        loader.execute("commit")
    }

    /// Decides the cutover, in one commit with the way back. `pledge_others` is given that
    /// transaction's id, so that it can decide for other databases too.
    pub fn seal(&mut self, pledge_others: impl FnOnce(u64) -> Result<()>) -> Result<()> {
        self.step = Some("making the block permanent");
        let way_back = self.fixed_way_back.as_ref();
        self.fence.make_permanent(&mut self.fence_holder, |conn| {
            way_back.map_or(Ok(()), |way_back| way_back.store(conn))?;
            pledge_others(
                conn.query_one("select pg_current_xact_id()", &[])?
                    .parse(0)?,
            )
        })
    }

    /// As [`Cutover::seal`], if the transaction `deciding` commits.
    pub fn pledge(&mut self, deciding: u64) -> Result<()> {
        let way_back = self.fixed_way_back.as_ref();
        self.fence.pledge(&mut self.fence_holder, deciding, |conn| {
            way_back.map_or(Ok(()), |way_back| way_back.store(conn))
        })
    }

    /// What the cutover is doing, in words that can follow "while". `None` between two stages.
    pub fn activity(&self) -> Option<String> {
        let mut activity = match self.blockers.description() {
            Some(blocker) => format!("waiting for {blocker}"),
            None => self.step?.to_owned(),
        };
        if let Some(name) = &self.part.database {
            activity += &format!(" in the database {name}");
        }
        Some(activity)
    }

    fn begin_step(&mut self, step: &'static str) {
        tracing::info!("{step}");
        self.step = Some(step);
    }

    pub(super) fn ends(&mut self) -> BothEnds<&mut Conn> {
        BothEnds {
            source: &mut self.source,
            target: &mut self.target,
        }
    }

    pub(super) fn stored(&mut self) -> Result<Stored> {
        store::read(&mut self.target, &self.job.name)?.ok_or_else(|| gone(&self.job.name))
    }

    fn start_carrying_roles(&mut self) -> Result<()> {
        let Part {
            from, to, options, ..
        } = self.part;
        if self.setup.carries_roles && !options.leaves_roles_to_another {
            objects::expect_no_older_run(&mut self.target, &self.job.name)?;
            store::upgrade(&mut self.target)?;
            self.role_keeper = Some(RoleKeeper::connect(&self.job, from, to, &self.setup.roles)?);
        }
        self.carry_roles()
    }

    fn carry_roles(&mut self) -> Result<()> {
        self.role_keeper.as_mut().map_or(Ok(()), RoleKeeper::carry)
    }

    pub(super) fn warn_of_roles(&mut self, to_come: ToCome) -> Result<()> {
        let mapping = &self.setup.roles;
        for finding in roles::locked_out(&mut self.source, &mut self.target, mapping, to_come)? {
            tracing::warn!("{}; {}", finding.problem, finding.remedy);
        }
        for role in self.role_keeper.iter().flat_map(RoleKeeper::lingering) {
            tracing::warn!(
                "the source has dropped the role {role}; the target keeps it without LOGIN, since \
                 something there depends on it"
            );
        }
        Ok(())
    }

    /// Without event triggers, nothing shows a REFRESH MATERIALIZED VIEW CONCURRENTLY.
    fn ask_for_unwatched_views(&mut self) -> Result<()> {
        if self.setup.installed.triggers || self.setup.rows_only {
            return Ok(());
        }
        let states = store::states(&mut self.target, &self.job.name)?;
        let schema = states.leave_out(&self.applied_schema()?);
        for view in schema.populated_views().filter_map(|id| schema.name(id)) {
            store::upgrade(&mut self.target)?;
            store::requests::ask(&self.job.name, &view).run(&mut self.target)?;
        }
        Ok(())
    }

    /// Brings the target's statistics up to date.
    pub(super) fn analyze_target(&mut self) -> Result<()> {
        let schema = self.applied_schema()?;
        statistics::update(&mut self.target, &schema, &self.setup.search_path)
    }

    /// Large objects and settings belong to no schema, so under a `--policy` they stay behind.
    pub(super) fn is_whole_database(&self) -> bool {
        self.job.scope.include.is_empty()
    }

    fn connect_loader(&self) -> Result<Conn> {
        let mut loader = session::target(&self.part.to, &self.job.stop)?;
        loader.execute("set session_replication_role = replica; set synchronous_commit = on")?;
        session::end_with_client(&mut loader);
        Ok(loader)
    }

    pub(super) fn schema_settings(&self) -> Settings {
        self.setup.settings(self.target.version())
    }

    /// The source's schema as far as the target has applied it.
    pub(super) fn applied_schema(&mut self) -> Result<Schema> {
        let records = store::records(&mut self.target, &self.job.name)?;
        Ok(Schema::new(records, self.schema_settings()))
    }

    fn add_fence_triggers(&mut self, schema: &Schema) -> Result<Coverage> {
        let tables: BTreeSet<u32> = schema
            .tables()
            .filter_map(|id| schema.table(id))
            .map(|table| table.oid)
            .collect();
        self.fence.add_triggers(
            &mut self.fence_holder,
            &tables,
            &mut self.blockers,
            &self.job.stop,
        )
    }

    /// Waits until the target holds all that the source has committed by now.
    pub(super) fn drain(&mut self) -> Result<DrainedBy> {
        let drain = Drain {
            job: &self.job,
            from: &self.part.from,
            to: &self.part.to,
            roles: &self.setup.roles,
            source: incarnation::read(&mut self.source)?,
            goal: slot::durable_position(&mut self.source)?,
        };
        drain.run(BothEnds {
            source: &mut self.source,
            target: &mut self.target,
        })
    }

    /// Closes the fence, and brings the last writes to the target. Returns the final schema.
    fn block_writes_and_drain(&mut self) -> Result<Schema> {
        let stop = &self.job.stop;
        let holder = &mut self.fence_holder;
        self.fence
            .close(holder, &mut self.source, &mut self.blockers, stop)?;
        if self.is_whole_database() {
            self.blockers.wait_for_writers(&mut self.source, stop)?;
        }
        let drained_by = self.drain()?;
        let schema = self.applied_schema()?;
        let coverage = self.add_fence_triggers(&schema)?;
        // Two things call for a second drain. A table that was made after the fence was installed
        // could be written until now. And another process may still be about to apply sequence
        // values that it read before the fence closed, which must not overwrite the final ones.
        if coverage == Coverage::WasExtended || drained_by == DrainedBy::AnotherProcess {
            self.drain()?;
        }
        Ok(schema)
    }
}
