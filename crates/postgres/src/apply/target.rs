//! One replication on a PostgreSQL target: its stored state and its txn map.

use std::time::Instant;

use txferry_core::{Error, ErrorKind, Result, SourceTxnId, Stop, TargetTxnId};
use txferry_job::{Job, MapEntry};
use txferry_pgwire::sqlstate::{OBJECT_NOT_IN_PREREQUISITE_STATE, UNDEFINED_OBJECT};
use txferry_pgwire::{Conn, ConnInfo, literal};
use txferry_stream::catalog::Catalog;
use txferry_stream::feed::FeedReader;
use txferry_stream::lanes::LaneEnd;
use txferry_stream::loader::{Loader, Start};
use txferry_stream::model::Model;
use txferry_stream::payload::Time;
use txferry_stream::shape::{self, Shape};
use txferry_stream::target::{BatchEnd, NewEntry, Outcome, Progress, Target};
use txferry_stream::tuning::Tuning;

use super::link::{Expected, Link, Purpose};
use super::watchdog::{Watchdog, Workload};
use super::worker_thread::Threads;
use crate::server::session;
use crate::state::copiers;
use crate::state::store::{self, Stored, Write};

/// A target connection that holds the replication's lock, and what the target holds.
pub struct Attached {
    pub conn: Conn,
    pub model: Model,
    pub progress: Progress,
}

impl Attached {
    pub fn new(mut conn: Conn, name: &str, stored: Stored) -> Result<Self> {
        store::share_with_owner(&mut conn)?;
        let records = store::records(&mut conn, name)?;
        let states = store::states(&mut conn, name)?;
        let model = Model::new(stored.setup, records, states, conn.version());
        Ok(Self {
            conn,
            model,
            progress: stored.progress,
        })
    }

    /// Stores the states that the model has been given outside any batch.
    pub fn store_edits(&mut self, name: &str) -> Result<()> {
        let writes = Write::edits(name, &self.model.take_edits())?;
        if writes.is_empty() {
            return Ok(());
        }
        store::commit_durably(&mut self.conn, &writes)
    }

    pub fn catalog(&self) -> Catalog<Shape> {
        shape::catalog_of(&self.model.schema, &self.model.setup)
    }

    /// Starts a loader on this connection. `catalog` is that of [`Attached::catalog`].
    pub fn into_loader(
        self,
        job: &Job,
        info: &ConnInfo,
        feed: FeedReader,
        catalog: Catalog<Shape>,
        lanes: u16,
    ) -> Result<Loader<PgTarget>> {
        let Self {
            mut conn,
            model,
            progress,
        } = self;
        conn.set_stop(job.stop.clone());
        let workload = Workload::default();
        let target = PgTarget {
            name: job.name.clone(),
            info: info.clone(),
            stop: job.stop.clone(),
            _watchdog: Watchdog::start(job, info, conn.backend_pid(), workload.clone()),
            link: Link::on(conn, &model.setup)?,
            workload: workload.clone(),
        };
        let spawner = Box::new(Threads {
            stop: job.stop.clone(),
            workload,
        });
        let start = Start {
            target,
            spawner,
            model,
            progress,
            catalog,
            tuning: Tuning {
                lanes,
                ..Tuning::default()
            },
        };
        Loader::new(job, feed, start, Instant::now())
    }
}

pub struct PgTarget {
    name: String,
    info: ConnInfo,
    stop: Stop,
    link: Link,
    workload: Workload,
    _watchdog: Watchdog,
}

impl PgTarget {
    /// The connection that holds the replication's lock.
    pub fn conn(&mut self) -> &mut Conn {
        &mut self.link.conn
    }

    pub fn into_conn(self) -> Conn {
        self.link.conn
    }

    /// Returns `None` for a transaction that is still open, whose session is then told to end.
    fn ask_outcome(&mut self, txn: &str) -> Result<Option<Outcome>> {
        const STATUS: &str = "
            select pg_catalog.pg_xact_status($1::xid8),
                   (select gid from pg_catalog.pg_prepared_xacts
                    where transaction = pg_catalog.xid($1::xid8))";
        const TERMINATE: &str = "
            select pg_catalog.pg_terminate_backend(pid) from pg_catalog.pg_stat_activity
            where backend_xid = pg_catalog.xid($1::xid8)";
        let row = self.link.conn.query_one(STATUS, &[txn])?;
        Ok(match (row.opt(0), row.opt(1)) {
            (Some("committed"), _) => Some(Outcome::Committed),
            (Some("aborted"), _) => Some(Outcome::Aborted),
            (_, Some(gid)) => Some(Outcome::Prepared {
                gid: gid.to_owned(),
            }),
            (None, None) => Some(Outcome::Unknown),
            (Some(_), None) => {
                self.link.conn.query(TERMINATE, &[txn])?;
                None
            }
        })
    }

    fn end_prepared(&mut self, verb: &str, gid: &str) -> Result<()> {
        let Err(error) = self
            .link
            .conn
            .execute(&format!("{verb} prepared {}", literal(gid)))
        else {
            return Ok(());
        };
        match error.code() {
            // Someone else has ended it.
            Some(UNDEFINED_OBJECT) => Ok(()),
            // Someone else is ending it at this moment.
            Some(OBJECT_NOT_IN_PREREQUISITE_STATE) => Err(error.with_kind(ErrorKind::Transient)),
            _ => Err(error),
        }
    }
}

impl Target for PgTarget {
    type Session = Link;

    fn session(&mut self) -> &mut Link {
        &mut self.link
    }

    fn store_batch_end(&mut self, end: BatchEnd) -> Result<()> {
        let Self { name, link, .. } = self;
        if let Some(txn) = end.passed_entry {
            link.write(&Write::remove_entry(name, txn), Expected::default())?;
        }
        let edits = end.model.edits();
        for write in Write::edits(name, edits)? {
            link.write(&write, Expected::default())?;
        }
        if edits.synced {
            link.write(&Write::setup(name, &end.model.setup)?, Expected::default())?;
        }
        let one_row = Expected {
            rows: Some(1),
            purpose: Purpose::Progress,
        };
        link.write(&Write::progress(name, end.before, end.after), one_row)
    }

    fn begin_lanes(&mut self, lanes: u16, model: &Model) -> Result<()> {
        while self.link.lanes.len() + 1 < lanes.into() {
            let lane = session::target(&self.info, &self.stop).and_then(|mut conn| {
                copiers::enlist(&mut conn, &self.name)?;
                Link::on(conn, &model.setup)
            });
            self.stop.check()?;
            // A target that has no connection to spare can still be loaded over one.
            self.link
                .lanes
                .push(lane.map_err(|error| error.with_kind(ErrorKind::Failed))?);
        }
        self.link.begin_lanes()
    }

    fn commit_lanes(&mut self, ends: &[LaneEnd], progress: &Progress) -> Result<()> {
        self.link.commit_lanes(&self.name, ends, progress)
    }

    fn lane_ends(&mut self) -> Result<Vec<LaneEnd>> {
        copiers::evict(&mut self.link.conn, &self.name, &self.stop)?;
        store::lanes::read(&mut self.link.conn, &self.name)
    }

    fn store_time(&mut self, progress: &Progress) -> Result<()> {
        Write::progress(&self.name, progress, progress).run(&mut self.link.conn)
    }

    fn batch_started(&mut self, current_at: Time) {
        self.workload.start_batch(current_at);
    }

    fn batch_ended(&mut self) {
        self.workload.end_batch();
    }

    fn begin_streaming(
        &mut self,
        idle: Option<Link>,
        model: &Model,
    ) -> Result<(Link, TargetTxnId)> {
        const BEGIN: &str =
            "begin; set local lock_timeout = '900ms'; select pg_catalog.pg_current_xact_id()";
        let mut link = match idle {
            Some(link) => link,
            None => Link::on(session::target(&self.info, &self.stop)?, &model.setup)?,
        };
        let rows = link.conn.simple(BEGIN)?;
        let row = rows
            .first()
            .ok_or_else(|| Error::failed("the target gave no transaction id"))?;
        Ok((link, TargetTxnId(row.parse(0)?)))
    }

    /// A GID must be unique in the whole cluster, so it has the database's OID.
    fn gid_prefix(&mut self) -> Result<Option<String>> {
        let sql = "
            select d.oid, pg_catalog.current_setting('max_prepared_transactions')
            from pg_catalog.pg_database d where datname = pg_catalog.current_database()";
        let row = self.link.conn.query_one(sql, &[])?;
        if row.text(1)? == "0" {
            return Ok(None);
        }
        Ok(Some(format!("txferry_{}_{}", self.name, row.text(0)?)))
    }

    fn outcome(&mut self, txn: TargetTxnId) -> Result<Outcome> {
        let id = txn.to_string();
        let stop = self.stop.clone();
        let mut outcome = None;
        session::wait_until(&stop, session::TAKEOVER_PATIENCE, || {
            outcome = self.ask_outcome(&id)?;
            Ok(outcome.is_some())
        })?;
        outcome
            .ok_or_else(|| Error::transient(format!("the target's transaction {id} does not end")))
    }

    fn commit_prepared(&mut self, gid: &str) -> Result<()> {
        self.end_prepared("commit", gid)
    }

    fn roll_back_prepared(&mut self, gid: &str) -> Result<()> {
        self.end_prepared("rollback", gid)
    }

    fn entries(&mut self) -> Result<Vec<(SourceTxnId, TargetTxnId)>> {
        store::entries(&mut self.link.conn, &self.name)
    }

    fn open_entries(&mut self) -> Result<Vec<MapEntry>> {
        store::txn_map(&mut self.link.conn, &self.name)
    }

    fn insert_entry(&mut self, entry: NewEntry) -> Result<()> {
        Write::insert_entry(&self.name, entry).run(&mut self.link.conn)
    }

    fn resize_entry(&mut self, txn: SourceTxnId, bytes: u64) -> Result<()> {
        Write::resize_entry(&self.name, txn, bytes).run(&mut self.link.conn)
    }

    fn remove_entry(&mut self, txn: SourceTxnId) -> Result<()> {
        Write::remove_entry(&self.name, txn).run(&mut self.link.conn)
    }
}
