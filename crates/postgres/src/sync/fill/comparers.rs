//! The workers that mend tables, and how they keep out of the application's way.
//!
//! A comparison holds its table's lock on the source for as long as it takes, and all that uses the
//! table would queue behind a migration that waits for it. So such a comparison is ended, and its
//! table is left to a later sync.

use std::collections::BTreeSet;
use std::time::Duration;

use parking_lot::Mutex;
use txferry_core::{ObjectId, Result, Stop};
use txferry_pgwire::{Conn, ConnInfo};

use super::{Comparison, Filled, Filler};
use crate::server::{array, session};
use crate::sync::mend::Mend;
use crate::sync::snapshot::SlotSnapshot;

/// A comparison is ended when it has been in the way at two looks in a row.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Comparers<'a> {
    filler: &'a Filler<'a>,
    source: &'a ConnInfo,
    snapshot: &'a SlotSnapshot,
    /// The source's processes that have served a worker, and those of them that were ended.
    pids: Mutex<BTreeSet<i32>>,
    ended: Mutex<BTreeSet<i32>>,
}

struct Worker {
    source: Conn,
    target: Conn,
    stop: Stop,
}

impl<'a> Comparers<'a> {
    pub fn new(filler: &'a Filler<'a>, source: &'a ConnInfo, snapshot: &'a SlotSnapshot) -> Self {
        Self {
            filler,
            source,
            snapshot,
            pids: Mutex::default(),
            ended: Mutex::default(),
        }
    }

    /// Mends each table, and tells `note` how that has ended.
    pub fn mend(
        &self,
        tables: &[&Comparison],
        note: &(impl Fn(ObjectId, Result<Filled>) -> Result<()> + Sync),
    ) -> Result<()> {
        let watching = self.filler.job.stop.child();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                if let Err(error) = self.watch(&watching) {
                    tracing::debug!("the source's locks are not watched: {error}");
                }
            });
            let outcome = self.filler.meter.in_parallel(
                tables,
                |stop| self.connect(stop),
                |worker, table| note(table.whole.table, self.mend_one(worker, table)),
            );
            watching.request();
            outcome
        })
    }

    fn connect(&self, stop: &Stop) -> Result<Worker> {
        let source = session::source(self.source, stop)?;
        self.pids.lock().insert(source.backend_pid());
        Ok(Worker {
            source,
            target: self.filler.connect(stop)?,
            stop: stop.clone(),
        })
    }

    fn mend_one(&self, worker: &mut Worker, comparison: &Comparison) -> Result<Filled> {
        let mend = Mend {
            filler: self.filler,
            snapshot: self.snapshot,
            comparison,
            stop: &worker.stop,
        };
        let outcome = mend.run(&mut worker.source, &mut worker.target);
        if outcome.is_ok() || !self.ended.lock().contains(&worker.source.backend_pid()) {
            return outcome;
        }
        *worker = self.connect(&worker.stop.clone())?;
        Ok(Filled::TableHasChanged)
    }

    /// Runs until it is stopped.
    fn watch(&self, stop: &Stop) -> Result<()> {
        const IN_THE_WAY: &str = "
            select distinct blocker from pg_locks, unnest(pg_blocking_pids(pid)) as blocker
            where not granted and blocker = any ($1::int[]) and pid <> all ($1::int[])";
        stop.sleep(LOOK_INTERVAL)?;
        let mut conn = session::source(self.source, stop)?;
        let mut seen_before = BTreeSet::new();
        loop {
            let pids = array::of_numbers(self.pids.lock().iter());
            let rows = conn.query(IN_THE_WAY, &[&pids])?;
            let seen: BTreeSet<i32> = rows.iter().map(|row| row.parse(0)).collect::<Result<_>>()?;
            for pid in seen.intersection(&seen_before) {
                self.ended.lock().insert(*pid);
                conn.query("select pg_terminate_backend($1::int)", &[&pid.to_string()])?;
            }
            seen_before = seen;
            stop.sleep(LOOK_INTERVAL)?;
        }
    }
}
