//! The target's side of a first copy: the schema, the rows in parallel, and then indexes,
//! constraints and statistics.
//!
//! The records are stored before any object is made, and the flag `copied` is set last. A copy that
//! goes on from an unfinished one, or from a backup, takes the same steps, and does in each only
//! what the target lacks.

mod generated;
mod undo;

use std::collections::{BTreeMap, BTreeSet};

use txferry_core::{ErrorKind, EventId, ObjectId, Position, Result, Stop};
use txferry_job::{CopyPhase, Job};
use txferry_pgschema::{Ddl, Reconciler, Record, Schema, Settings};
use txferry_pgwire::{Conn, ConnInfo, literal};
use txferry_stream::batch::Checkpoint;
use txferry_stream::model::{State, States};
use txferry_stream::payload::Time;
use txferry_stream::setup::{Setup, gone};
use txferry_stream::target::Progress;

pub use self::undo::{Remains, abandon, undo};
use crate::apply::sandbox;
use crate::state::scheduled_jobs;
use crate::state::store::{self, Stored, Write, commit_durably};
use crate::sync::ddl::{self, Cleared};
use crate::sync::fill::{self, Filler, Holdings, Ledger, Rows, Stage};
use crate::sync::meter::Meter;
use crate::sync::views;

/// A first copy that is to be loaded into the target.
pub struct FirstCopyLoad<'a> {
    pub job: &'a Job,
    /// The target's address.
    pub info: &'a ConnInfo,
    pub setup: &'a Setup,
    /// With what is skipped.
    pub schema: &'a Schema,
    /// The source's position that the schema and the rows belong to.
    pub position: Position,
    pub taken_at: Time,
    pub meter: &'a Meter<'a>,
}

/// What the target has stored when a copy begins.
struct Earlier {
    stored: Stored,
    known: Schema,
    states: States,
}

impl Earlier {
    fn read(control: &mut Conn, name: &str) -> Result<Self> {
        let stored = store::read(control, name)?.ok_or_else(|| gone(name))?;
        // The records that an earlier policy has let through all count.
        let settings = Settings {
            scope: Default::default(),
            ..stored.setup.settings(control.version())
        };
        Ok(Self {
            known: Schema::new(store::records(control, name)?, settings),
            states: store::states(control, name)?,
            stored,
        })
    }

    /// Whether the target may have any of the source's objects.
    fn has_objects(&self) -> bool {
        self.stored.adopted || self.known.records().next().is_some()
    }
}

impl FirstCopyLoad<'_> {
    /// Loads the copy. The session `control` must hold the replication's lock on the target, and
    /// `store::begin` must have run.
    pub fn run(&self, control: &mut Conn, rows: &impl Rows) -> Result<()> {
        self.meter.show_age(self.taken_at);
        self.meter.enter(CopyPhase::Schema, 0);
        let earlier = Earlier::read(control, &self.job.name)?;
        let mut states = earlier.states.clone();
        states
            .objects
            .retain(|id, _| earlier.states.is_skipped(*id));
        states.apply_skips(self.schema);
        let schema = &self.schema.without(&states.set_aside());
        let all_records = rows
            .source()
            .map_or(&[][..], |(_, snapshot)| &snapshot.records);
        let left_out = &schema.names_left_out(all_records) | &states.skipped_names();
        let reconciler = Reconciler {
            is_left_out: &|name| left_out.contains(name),
            source: schema,
            known: &earlier.known.without(&states.set_aside()),
            only: None,
            adopts: &|_| true,
        };

        let mut conn = self.connect(&self.job.stop)?;
        ddl::make_roles(&mut conn, self.setup, &[schema])?;
        let mut cleared = if earlier.has_objects() && !self.setup.rows_only {
            let target = ddl::read_target(&mut conn)?;
            Cleared::by(&reconciler, &mut conn, target)?
        } else {
            Cleared::from_nothing(schema)
        };
        self.store_records(control, &earlier, &reconciler, &states)?;
        let holdings = self.holdings(&mut conn, schema, &cleared)?;
        let plan = rows.plan(schema, &holdings);
        self.meter.expect(schema, plan.work());
        let filler = Filler {
            job: self.job,
            info: self.info,
            setup: self.setup,
            schema,
            standing: &cleared.completion.standing(),
            oids: &BTreeMap::new(),
            plan: &plan,
            meter: self.meter,
            ledger: &Ledger::default(),
        };

        let steps = cleared.completion.in_stages();
        self.run_phase(&mut conn, CopyPhase::Schema, &steps.extensions)?;
        if scheduled_jobs::are_carried(schema) {
            ddl::run(&mut conn, &[scheduled_jobs::pause().into()])?;
        }
        let mut missed = filler.fill(rows, &[Stage::Extensions])?;
        self.run_phase(&mut conn, CopyPhase::Schema, &steps.before_rows)?;
        cleared.drop_leftovers(&reconciler, &mut conn)?;
        if earlier.stored.adopted {
            for line in &cleared.report {
                tracing::info!("{line}");
            }
        }
        missed.extend(filler.fill(rows, &[Stage::Main, Stage::AfterOtherRows])?);
        self.put_off(&mut conn, &missed, &earlier, &mut cleared, &mut states)?;
        self.create_indexes(&steps.indexes)?;
        ddl::run(&mut conn, &steps.after_indexes)?;
        missed.extend(filler.fill(rows, &[Stage::AfterIndexes])?);
        self.put_off(&mut conn, &missed, &earlier, &mut cleared, &mut states)?;

        // The last steps depend on which tables have been left empty.
        let last_steps = cleared.completion.in_stages().after_rows;
        self.run_phase(&mut conn, CopyPhase::Constraints, &last_steps)?;
        if let Some((source, _)) = rows.source()
            && earlier.has_objects()
            && !self.setup.rows_only
        {
            let views = schema.populated_views().collect();
            views::refresh_differing(
                [source, self.info],
                &mut conn,
                schema,
                views,
                &self.job.stop,
            )?;
        }
        self.analyze_tables(schema)?;
        filler.compare_generated_columns(rows, &missed)?;
        self.store_success(control, &earlier.stored, &states)?;
        if earlier.stored.adopted {
            filler.report();
            self.report_shortfalls(&mut conn, &reconciler)?;
        }
        Ok(())
    }

    fn connect(&self, stop: &Stop) -> Result<Conn> {
        fill::connect(self.job, self.info, self.setup, stop)
    }

    fn holdings(&self, conn: &mut Conn, schema: &Schema, cleared: &Cleared) -> Result<Holdings> {
        let name = &self.job.name;
        let is_there =
            |id: &ObjectId| self.setup.rows_only || cleared.completion.kept().get(*id).is_some();
        for table in store::ranges(conn, name)?.keys().filter(|id| !is_there(id)) {
            Write::forget_ranges(name, *table).run(conn)?;
        }
        // Routed partitions are there if any of them is.
        let has_any = |id: &ObjectId| schema.receivers(*id).iter().any(is_there);
        fill::holdings(conn, name, schema, schema.tables().filter(has_any))
    }

    fn run_phase(&self, conn: &mut Conn, phase: CopyPhase, statements: &[Ddl]) -> Result<()> {
        self.meter.enter(phase, statements.len() as u64);
        // A role that the source has dropped since the snapshot may be gone here too by now.
        ddl::make_roles(conn, self.setup, &[self.schema])?;
        for chunk in ddl::transactions(statements) {
            ddl::run(conn, chunk)?;
            self.meter.advance(chunk.len() as u64);
        }
        Ok(())
    }

    /// Leaves the tables that could not be read to a later sync. Those that the copy has made are
    /// emptied, so that their indexes can be built.
    fn put_off(
        &self,
        conn: &mut Conn,
        missed: &BTreeSet<ObjectId>,
        earlier: &Earlier,
        cleared: &mut Cleared,
        states: &mut States,
    ) -> Result<()> {
        for table in missed {
            if states.objects.contains_key(table) {
                continue;
            }
            let name = self.schema.name(*table).unwrap_or_default();
            tracing::info!("{name} changed during the first copy, and will be copied again");
            let is_kept = earlier.has_objects() && cleared.completion.kept().get(*table).is_some();
            if is_kept || self.setup.rows_only {
                states.objects.insert(*table, State::Stale);
                continue;
            }
            states.objects.insert(*table, State::Wanted);
            cleared.completion.leave_empty(*table);
            // An extension's script has made its foreign keys already, and those forbid TRUNCATE.
            let sql = if self.schema.get(*table).is_some_and(Record::is_member) {
                self.schema.delete_rows(*table)
            } else {
                self.schema.truncate(&[*table])
            };
            Write::forget_ranges(&self.job.name, *table).queue(conn)?;
            conn.queue(&sql.unwrap_or_default(), &[])?;
            conn.queue(&sandbox::CLOSE, &[])?;
            conn.finish()?;
        }
        Ok(())
    }

    /// An object that is set aside keeps its record.
    fn store_records(
        &self,
        control: &mut Conn,
        earlier: &Earlier,
        reconciler: &Reconciler,
        states: &States,
    ) -> Result<()> {
        let name = &self.job.name;
        let mut writes = Write::states(name, &earlier.states, states);
        for id in reconciler.known.records().map(Record::id) {
            if reconciler.source.get(id).is_none() {
                writes.push(Write::record(name, id, None)?);
            }
        }
        for record in reconciler.source.records() {
            writes.push(Write::record(name, record.id(), Some(record))?);
        }
        writes.push(Write::setup(name, self.setup)?);
        // `status` counts the lag from this time, on any machine.
        let before = earlier.stored.progress;
        let begun = Progress {
            current_at: self.taken_at,
            ..before
        };
        writes.push(Write::progress(name, &before, &begun));
        commit_durably(control, &writes)
    }

    /// The checkpoint of a target that holds the copy. `last_event` is that of any earlier stream.
    pub fn checkpoint(&self, last_event: EventId) -> Checkpoint {
        Checkpoint {
            position: self.position,
            resume: self.position,
            last_event,
            replay_from: EventId(last_event.0 + 1),
        }
    }

    /// Stores that the copy is finished. This commit is synchronous, and so makes all the earlier
    /// ones durable too.
    fn store_success(&self, control: &mut Conn, stored: &Stored, states: &States) -> Result<()> {
        let name = &self.job.name;
        let progress = Progress {
            checkpoint: self.checkpoint(stored.progress.checkpoint.last_event),
            current_at: self.taken_at,
            ..stored.progress
        };
        let mut writes = Write::states(name, &States::default(), states);
        writes.push(Write::progress(name, &stored.progress, &progress));
        writes.push(Write::copied(name));
        commit_durably(control, &writes)
    }

    /// The groups run in parallel, and the statements of each group in order.
    fn create_indexes(&self, groups: &[Vec<Ddl>]) -> Result<()> {
        self.meter.enter(CopyPhase::Indexes, groups.len() as u64);
        self.meter.in_parallel(
            groups,
            |stop| self.connect(stop),
            |conn, statements| {
                ddl::run(conn, statements)?;
                self.meter.advance(1);
                Ok(())
            },
        )
    }

    fn analyze_tables(&self, schema: &Schema) -> Result<()> {
        let names: BTreeSet<String> = schema
            .tables()
            .filter_map(|id| schema.load_name(id))
            .collect();
        self.meter.enter(CopyPhase::Statistics, names.len() as u64);
        self.meter.in_parallel(
            &Vec::from_iter(names),
            |stop| self.connect(stop),
            |conn, table| {
                analyze(conn, table, &self.setup.search_path)?;
                self.meter.advance(1);
                Ok(())
            },
        )
    }

    /// Names what still tells the target's schema from the source's.
    fn report_shortfalls(&self, conn: &mut Conn, reconciler: &Reconciler) -> Result<()> {
        if self.setup.rows_only {
            return Ok(());
        }
        let target = ddl::read_target(conn)?;
        for object in reconciler.own_objects(&target) {
            tracing::warn!("{object} stays, although only the target has it");
        }
        for (object, detail) in reconciler.source.shortfalls(&target) {
            tracing::warn!("{object} still differs: {detail}");
        }
        Ok(())
    }
}

/// Runs ANALYZE on a table, and only warns if the server refuses.
///
/// Statistics only guide the planner, so an index expression that fails on some row should not stop
/// the load.
pub fn analyze(conn: &mut Conn, table: &str, users_path: &str) -> Result<()> {
    let path = literal(users_path);
    let sql = format!("select pg_catalog.set_config('search_path', {path}, true); analyze {table}");
    match conn.execute(&sql) {
        Err(error) if error.kind() == ErrorKind::Failed => {
            tracing::warn!("the target could not analyze {table}: {error}");
            Ok(())
        }
        outcome => outcome,
    }
}
