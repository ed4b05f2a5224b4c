//! The steps of a cutover, in their order.

use std::collections::BTreeSet;
use std::time::Instant;

use txferry_core::{Error, Result, Stop};
use txferry_job::Job;
use txferry_pgschema::{Record, Roles, Schema, Settings, install};
use txferry_pgwire::{Conn, ConnInfo};
use txferry_stream::setup::{Setup, check_source, gone};

use super::Terms;
use super::drain::{Drain, DrainedBy};
use super::large_objects::LargeObjects;
use super::{Report, handover, sequences, settings, statistics, unlogged};
use crate::capture;
use crate::commands::objects;
use crate::server::both_ends::BothEnds;
use crate::server::{incarnation, session};
use crate::state::fence::{Blockers, Coverage, WriteFence};
use crate::state::store::Stored;
use crate::state::{scheduled_jobs, seal, slot, store};
use crate::sync::{bootstrap, preflight, snapshot};

/// A cutover's sessions, and how far it has come. Dropping it opens a fence that is not permanent.
pub struct Cutover<'a> {
    job: Job,
    from: &'a ConnInfo,
    to: &'a ConnInfo,
    setup: Setup,
    fence: WriteFence,
    /// The session on the source whose locks keep the fence closed.
    fence_holder: Conn,
    source: Conn,
    target: Conn,
    /// What is being done, for the message of a timeout.
    step: &'static str,
    blockers: Blockers,
}

impl<'a> Cutover<'a> {
    /// Checks that the two ends belong to the replication, and keeps any other cutover away.
    pub fn connect(job: Job, from: &'a ConnInfo, to: &'a ConnInfo, roles: &Roles) -> Result<Self> {
        let mut source = session::source(from, &job.stop)?;
        let mut target = session::target(to, &job.stop)?;
        preflight::refuse(&preflight::ends(&mut source, &mut target)?)?;
        let mut setup = match store::read(&mut target, &job.name)? {
            Some(stored) if stored.copied => stored.setup,
            _ => return Err(gone(&job.name)),
        };
        check_source(&job.name, &setup, &session::identity(&mut source)?)?;
        setup.set_roles(roles);

        let fence = WriteFence::of(&job.name);
        let mut fence_holder = session::source(from, &job.stop)?;
        fence.claim(&mut fence_holder, &job.stop)?;
        Ok(Cutover {
            job: Job {
                scope: setup.scope.clone(),
                ..job
            },
            from,
            to,
            setup,
            fence,
            fence_holder,
            source,
            target,
            step: "starting",
            blockers: Blockers::default(),
        })
    }

    /// Takes the replication from following the source to a permanent fence and a ready target.
    pub fn perform(&mut self, terms: Terms) -> Result<Report> {
        let mut report = Report::default();
        let skipped = self.check_skipped(terms)?;
        self.begin_step("catching up");
        self.ask_for_unwatched_views()?;
        self.drain()?;
        self.check_schema()?;
        self.begin_step("analyzing the target");
        let schema = self.analyze_target()?;

        // What the stream does not carry is written in one transaction of this session. That is
        // committed last, so that a failure leaves none of it.
        let mut loader = self.connect_loader()?;
        let mut large_objects = None;
        if self.is_whole_database() {
            let roles = &self.setup.roles;
            large_objects = Some(LargeObjects::start(&mut loader, &self.job.name, roles)?);
        }
        loader.execute("begin")?;
        if let Some(large_objects) = &mut large_objects {
            self.begin_step("copying settings and large objects");
            report.settings =
                settings::copy(&mut self.source, &mut self.target, &self.setup.roles)?;
            large_objects.copy_ahead(&mut self.source, &mut loader)?;
        } else {
            tracing::info!("with --policy, large objects and the database's settings stay behind");
        }

        self.begin_step("preparing the block");
        self.fence
            .install(&mut self.fence_holder, &self.job.scope)?;
        self.add_fence_triggers(&schema)?;
        self.drain()?;

        self.begin_step("blocking writes and draining");
        let blocked_at = Instant::now();
        let schema = self.block_writes_and_drain()?;
        let schema = store::states(&mut self.target, &self.job.name)?.leave_out(&schema);
        self.expect_fit()?;
        self.expect_published(&schema)?;
        if skipped.is_empty() {
            self.check_skipped(terms)?;
        }

        // This step is not logged, but a timeout names it.
        self.step = "copying what the stream does not carry";
        let users_path = &self.setup.search_path;
        report.unlogged_tables =
            unlogged::copy(&mut self.source, &mut loader, &schema, users_path)?;
        if let Some(large_objects) = &mut large_objects {
            report.large_objects = large_objects.copy_changes(&mut self.source, &mut loader)?;
        }
        report.sequences = sequences::copy(&mut self.source, &mut loader, &schema)?;
        loader.execute("commit")?;
        self.fence.make_permanent(&mut self.fence_holder)?;
        report.blocked = blocked_at.elapsed();
        Ok(report)
    }

    /// Refuses a target that lacks something, unless that is allowed. Returns what it lacks.
    fn check_skipped(&mut self, terms: Terms) -> Result<Vec<String>> {
        let (skipped, _) = objects::unfollowed(&mut self.target, &self.job.name, &self.setup)?;
        let skipped = Vec::from_iter(skipped);
        if skipped.is_empty() {
            return Ok(skipped);
        }
        let message = format!(
            "the target does not follow what is skipped: {}",
            install::some_of(&skipped)
        );
        if !terms.allow_skipped {
            let help = "bring each back with `txferry resync`, or add --allow-skipped";
            return Err(Error::failed(message).with_help(help));
        }
        tracing::warn!("{message}");
        Ok(skipped)
    }

    fn stored(&mut self) -> Result<Stored> {
        store::read(&mut self.target, &self.job.name)?.ok_or_else(|| gone(&self.job.name))
    }

    /// Refuses a target that is known to be wrong or is the application's, and a source that may not
    /// have sent everything.
    pub fn expect_fit(&mut self) -> Result<()> {
        let stored = self.stored()?;
        if stored.cutover.is_some() && !handover::take_back(&self.job, &mut self.target)? {
            return Err(handover::refusal());
        }
        if let Some(refusal) = stored.refusal(incarnation::read(&mut self.source)?) {
            return Err(refusal);
        }
        // An older `run` goes on past an end of the WAL that is before the target's position.
        let position = stored.progress.checkpoint.position;
        if stored.setup.incarnation.is_none() && slot::head(&mut self.source)?.0 < position {
            return Err(capture::ends_before(position));
        }
        seal::expect_unbroken(&mut self.source, &self.job.name, &stored.setup)?;
        seal::expect_installed(&mut self.source, &self.job.name, &stored.setup)
    }

    fn expect_published(&mut self, schema: &Schema) -> Result<()> {
        let unpublished = bootstrap::unpublished_tables(&mut self.source, &self.job)?;
        match unpublished.iter().find_map(|id| schema.name(*id)) {
            Some(table) => Err(bootstrap::unpublished(&table)),
            None => Ok(()),
        }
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

    pub fn mark_target(&mut self) -> Result<()> {
        handover::mark(&mut self.target, &self.job.name)
    }

    pub fn mark_target_late(&mut self) -> Result<()> {
        let mut stored = self.stored()?;
        handover::mark_late(&mut self.target, &self.job.name, &mut stored)
    }

    /// Whether an earlier cutover has succeeded.
    pub fn is_done(&mut self) -> Result<bool> {
        self.fence.is_done(&mut self.source)
    }

    pub fn fence_is_permanent(&mut self) -> Result<bool> {
        self.fence.is_permanent(&mut self.source)
    }

    /// What the cutover is doing, in words that can follow "while".
    pub fn activity(&self) -> String {
        match self.blockers.description() {
            Some(blocker) => format!("waiting for {blocker}"),
            None => self.step.to_owned(),
        }
    }

    /// Lets another stop than the timed one interrupt the queries from here on.
    pub fn set_stop(&mut self, stop: &Stop) {
        self.source.set_stop(stop.clone());
        self.target.set_stop(stop.clone());
    }

    /// Returns whether any were paused.
    pub fn resume_scheduled_jobs(&mut self) -> Result<bool> {
        let were_paused = scheduled_jobs::are_paused(&mut self.target)?;
        scheduled_jobs::resume(&mut self.source, &mut self.target)?;
        Ok(were_paused)
    }

    /// Brings the target's statistics up to date. Returns the schema that it holds.
    pub fn analyze_target(&mut self) -> Result<Schema> {
        let schema = self.applied_schema()?;
        statistics::update(&mut self.target, &schema, &self.setup.search_path)?;
        Ok(schema)
    }

    fn begin_step(&mut self, step: &'static str) {
        tracing::info!("{step}");
        self.step = step;
    }

    /// Large objects and settings belong to no schema, so under a `--policy` they stay behind.
    fn is_whole_database(&self) -> bool {
        self.job.scope.include.is_empty()
    }

    fn connect_loader(&self) -> Result<Conn> {
        let mut loader = session::target(self.to, &self.job.stop)?;
        loader.execute("set session_replication_role = replica; set synchronous_commit = on")?;
        session::end_with_client(&mut loader);
        Ok(loader)
    }

    fn schema_settings(&self) -> Settings {
        self.setup.settings(self.target.version())
    }

    /// The source's schema as far as the target has applied it.
    fn applied_schema(&mut self) -> Result<Schema> {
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
    fn drain(&mut self) -> Result<DrainedBy> {
        let drain = Drain {
            job: &self.job,
            from: self.from,
            to: self.to,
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

    /// Carries the schema changes that fire no event trigger, or names them and fails.
    fn check_schema(&mut self) -> Result<()> {
        const TRIES: usize = 3;
        let mut differences = Vec::new();
        for _ in 0..TRIES {
            let records = snapshot::read_present(&mut self.source, &self.job.stop)?;
            let states = store::states(&mut self.target, &self.job.name)?;
            let on_source = states.leave_out(&without_secrets(records, self.schema_settings()));
            let held = states.leave_out(&self.applied_schema()?);
            differences = Vec::from_iter(on_source.unrecorded(&held).into_values());
            if differences.is_empty() {
                return self.warn_of_shortfalls(&on_source);
            }
            install::resend(&mut self.source)?;
            self.drain()?;
        }
        Err(uncarried_changes(&differences))
    }

    /// Names what the target could not be made to match, such as a constraint that stays NOT VALID.
    fn warn_of_shortfalls(&mut self, on_source: &Schema) -> Result<()> {
        if self.setup.rows_only {
            return Ok(());
        }
        // These records are read from the target, and so are of its version.
        let settings = Settings {
            source_version: self.target.version(),
            ..self.schema_settings()
        };
        let records = snapshot::read_present_members(&mut self.target, &self.job.stop)?;
        let on_target = without_secrets(records, settings);
        for (object, detail) in on_source.shortfalls(&on_target) {
            tracing::warn!("{object}: {detail}");
        }
        Ok(())
    }
}

/// The stored records hold no passwords, so those that are compared with them must not either.
fn without_secrets(records: Vec<Record>, settings: Settings) -> Schema {
    Schema::new(records.into_iter().map(Record::without_secrets), settings)
}

fn uncarried_changes(differences: &[(String, String)]) -> Error {
    const MAX_SHOWN: usize = 5;
    let shown: Vec<String> = differences
        .iter()
        .take(MAX_SHOWN)
        .map(|(object, detail)| format!("{object}: {detail}"))
        .collect();
    let shown = shown.join("; ");
    let message = format!("the source's schema has changes that the target lacks: {shown}");
    Error::failed(message).with_help(
        "let any migration finish; if that is not it, `txferry resync` of each object carries them",
    )
}
