//! The rows' part of a sync, on a thread beside the loader. It leaves tables as they were at a
//! snapshot of the source, from where the loader catches them up.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use txferry_core::{Error, ErrorKind, ObjectId, Result};
use txferry_job::Job;
use txferry_pgschema::Schema;
use txferry_pgwire::{Conn, ConnInfo};
use txferry_stream::loader::retry::offer_skip;
use txferry_stream::setup::Setup;

use crate::server::session;
use crate::state::copiers;
use crate::sync::bootstrap::SnapshotRows;
use crate::sync::fill::{self, Filler, Ledger, Rows, Stage};
use crate::sync::meter::Meter;
use crate::sync::snapshot::SlotSnapshot;
use crate::sync::{copy_range, first_copy, own_schema, views};

pub struct TableSync {
    /// Its stop and its monitor are the sync's own.
    pub job: Job,
    pub from: ConnInfo,
    pub to: ConnInfo,
    pub setup: Arc<Setup>,
    /// What the target holds.
    pub schema: Schema,
    pub snapshot: SlotSnapshot,
    /// Each table, with the target's OID of the table that takes its rows.
    pub tables: BTreeMap<ObjectId, u32>,
    /// The materialized views to refresh afterwards, if they differ.
    pub views: Vec<ObjectId>,
    /// The loader's server process, if the sync is to end rather than hold that up.
    pub gives_way_to: Option<i32>,
    pub ledger: Arc<Ledger>,
}

/// The value of [`TableSync::tables`]. It must be read while the loader is between batches.
pub fn locate(
    conn: &mut Conn,
    schema: &Schema,
    tables: &BTreeSet<ObjectId>,
) -> Result<BTreeMap<ObjectId, u32>> {
    if schema.settings().rows_only
        && let Some((name, reason)) = own_schema::misfits(conn, schema, tables.clone())?.pop()
    {
        let error = Error::failed(format!("{name}: {reason}"));
        return Err(offer_skip(
            error.with_help("make the target's table fit"),
            &name,
        ));
    }
    let mut oids = BTreeMap::new();
    for table in tables {
        let sql = "select $1::pg_catalog.text::pg_catalog.regclass::pg_catalog.oid";
        let row = conn.query_one(sql, &[&schema.load_name(*table).unwrap_or_default()]);
        let row = row.map_err(|error| {
            let error = error.with_help("`txferry resync` of that table makes it again");
            offer_skip(error, &schema.name(*table).unwrap_or_default())
        })?;
        oids.insert(*table, row.parse(0)?);
    }
    Ok(oids)
}

impl TableSync {
    /// Returns the tables that the source has changed too much since the snapshot to be read.
    pub fn run(&self) -> Result<BTreeSet<ObjectId>> {
        let job = Job {
            stop: self.job.stop.child(),
            ..self.job.clone()
        };
        let mut watcher = session::target(&self.to, &job.stop)?;
        copiers::evict(&mut watcher, &job.name, &job.stop)?;
        let (outcome, has_given_way) = std::thread::scope(|scope| {
            let watching = scope.spawn(|| self.give_way(&mut watcher, &job));
            let outcome = self.sync(&job);
            job.stop.request();
            (outcome, watching.join().unwrap_or(false))
        });
        match outcome {
            Err(error) if has_given_way && error.kind() == ErrorKind::Stopped => Err(
                Error::transient("the load needed a table that was being synced"),
            ),
            outcome => outcome,
        }
    }

    /// Stops the job if the loader comes to wait for it, and returns whether it did.
    fn give_way(&self, conn: &mut Conn, job: &Job) -> bool {
        const INTERVAL: Duration = Duration::from_secs(1);
        let Some(loader) = self.gives_way_to else {
            return false;
        };
        let mut looks_in_a_row = 0;
        while job.stop.sleep(INTERVAL).is_ok() {
            let is_waiting = copiers::are_blocking(conn, &job.name, loader).unwrap_or(false);
            looks_in_a_row = if is_waiting { looks_in_a_row + 1 } else { 0 };
            if looks_in_a_row > 1 {
                job.stop.request();
                return true;
            }
        }
        false
    }

    fn sync(&self, job: &Job) -> Result<BTreeSet<ObjectId>> {
        let schema = &self.schema;
        let tables = || self.tables.keys().copied();
        let mut conn = fill::connect(job, &self.to, &self.setup, &job.stop)?;
        let holdings = fill::holdings(&mut conn, &job.name, schema, tables())?;
        let ranges = copy_range::plan(
            &mut session::source(&self.from, &job.stop)?,
            schema,
            tables(),
        )?;
        let rows = SnapshotRows {
            info: &self.from,
            snapshot: &self.snapshot,
            schema,
            ranges: &ranges,
        };
        let plan = rows.plan(schema, &holdings);
        let meter = Meter::start(job);
        meter.expect(schema, plan.work());
        let filler = Filler {
            job,
            info: &self.to,
            setup: &self.setup,
            schema,
            standing: &schema.standing(),
            oids: &self.tables,
            plan: &plan,
            meter: &meter,
            ledger: &self.ledger,
        };
        let stages = [
            Stage::Extensions,
            Stage::Main,
            Stage::AfterOtherRows,
            Stage::AfterIndexes,
        ];
        let missed = filler.fill(&rows, &stages)?;
        if !self.tables.is_empty() && missed.is_empty() {
            filler.report();
        }
        let written: BTreeSet<ObjectId> = self.ledger.lock().keys().copied().collect();
        for name in BTreeSet::from_iter(written.iter().filter_map(|id| schema.load_name(*id))) {
            first_copy::analyze(&mut conn, &name, &self.setup.search_path)?;
        }
        let views = self.views.clone();
        views::refresh_differing([&self.from, &self.to], &mut conn, schema, views, &job.stop)?;
        Ok(missed)
    }
}
