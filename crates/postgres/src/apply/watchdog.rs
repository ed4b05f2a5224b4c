//! Keeps a long load from waiting, through a second session.
//!
//! A batch may wait for a lock of one of txferry's own open or prepared transactions. That lock
//! would be held until a commit that comes after the batch, so the transaction is rolled back, to
//! be loaded at its commit. Anyone else is named, and waited for.
//!
//! The target's WAL writer sleeps for 200 ms at a time, and a load that outruns it spends a quarter
//! of its time writing, syncing and making segments itself. So the writer is woken whenever WAL has
//! piled up.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use txferry_core::{Result, Stop};
use txferry_job::{Job, Monitor, State};
use txferry_pgwire::{Conn, ConnInfo, literal};
use txferry_stream::payload::Time;

use crate::server::session;

/// How long a batch may take before the watchdog looks at what it waits for.
const PATIENCE: Duration = Duration::from_millis(250);
const IDLE_PAUSE: Duration = Duration::from_millis(100);
const WAKING_PAUSE: Duration = Duration::from_millis(20);

/// An empty transaction, whose commit wakes the WAL writer.
const WAKE_WAL_WRITER: &str = "
    select pg_current_xact_id()
    where pg_current_wal_insert_lsn() - pg_current_wal_flush_lsn() > 512 * 1024";

/// The loader's backend `$1`, and all that it waits for, directly or not. A prepared transaction is
/// 0. The next two queries follow this.
const CHAIN: &str = "
    with recursive chain(pid) as (
      select $1::int union select unnest(pg_blocking_pids(pid)) from chain where pid <> 0)";
const END_OWN_OPEN: &str = "
    select pg_terminate_backend(pid) from chain join pg_stat_activity using (pid)
    join txferry.target_txn_map on xid(target_txn) = backend_xid";
const OWN_PREPARED: &str = "
    , locks as materialized (
      select *, row(locktype, database, relation, page, tuple, transactionid, classid, objid)::text
                as object
      from pg_locks)
    select distinct gid from txferry.target_txn_map
    join pg_prepared_xacts on transaction = xid(target_txn)
    join locks own on own.transactionid = transaction and own.pid is null
    join locks held on held.virtualtransaction = own.virtualtransaction
    join locks wanted on wanted.object = held.object and not wanted.granted
    where wanted.pid in (select pid from chain) and 0 = any(pg_blocking_pids(wanted.pid))";
const BLOCKERS: &str = "
    select string_agg(
      case when pid = 0 then 'a prepared transaction'
           else format('process %s (%s, %s)', pid, usename,
                       coalesce(nullif(application_name, ''), backend_type)) end, ', ')
    from unnest(pg_blocking_pids($1::int)) as blockers(pid)
    left join pg_stat_activity using (pid)";

/// What the loader and its streaming workers are doing.
#[derive(Clone, Default)]
pub struct Workload(Arc<Mutex<Busy>>);

#[derive(Clone, Copy, Default)]
struct Busy {
    batch: Option<RunningBatch>,
    /// How many streaming workers are at an assignment.
    workers: usize,
}

#[derive(Clone, Copy)]
struct RunningBatch {
    started: Instant,
    /// How fresh the target is without it.
    current_at: Time,
}

impl Busy {
    fn batch_older_than(&self, age: Duration) -> Option<RunningBatch> {
        self.batch.filter(|batch| batch.started.elapsed() > age)
    }
}

impl Workload {
    pub fn start_batch(&self, current_at: Time) {
        self.0.lock().batch = Some(RunningBatch {
            started: Instant::now(),
            current_at,
        });
    }

    pub fn end_batch(&self) {
        self.0.lock().batch = None;
    }

    pub fn while_streaming<T>(&self, work: impl FnOnce() -> T) -> T {
        self.0.lock().workers += 1;
        let done = work();
        self.0.lock().workers -= 1;
        done
    }
}

/// The watchdog's thread, which ends when this is dropped.
pub struct Watchdog {
    stop: Stop,
    thread: Option<JoinHandle<()>>,
}

impl Watchdog {
    pub fn start(job: &Job, info: &ConnInfo, loader_pid: i32, workload: Workload) -> Self {
        let stop = job.stop.child();
        let mut watch = Watch {
            info: info.clone(),
            monitor: job.monitor.clone(),
            stop: stop.clone(),
            loader_pid,
            conn: None,
        };
        let thread = std::thread::spawn(move || watch.run(&workload));
        Self {
            stop,
            thread: Some(thread),
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.stop.request();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

struct Watch {
    info: ConnInfo,
    monitor: Monitor,
    stop: Stop,
    loader_pid: i32,
    /// It is opened when first needed, and again after any failure.
    conn: Option<Conn>,
}

impl Watch {
    fn run(&mut self, workload: &Workload) {
        let mut pause = IDLE_PAUSE;
        let mut looked_at = Instant::now();
        while self.stop.sleep(pause).is_ok() {
            let busy = *workload.0.lock();
            if let Some(batch) = busy.batch_older_than(PATIENCE)
                && looked_at.elapsed() > PATIENCE
            {
                looked_at = Instant::now();
                self.monitor
                    .update(|now| now.lag_seconds = batch.current_at.seconds_ago());
                if let Err(error) = self.look_at_locks() {
                    tracing::debug!("cannot see what the load waits for: {error}");
                }
            }
            pause = IDLE_PAUSE.min(pause * 2);
            if busy.workers > 0 || busy.batch_older_than(WAKING_PAUSE).is_some() {
                match self.wake_wal_writer() {
                    Ok(Wal::PiledUp) => pause = WAKING_PAUSE,
                    Ok(Wal::Written) => {}
                    Err(_) => pause = PATIENCE,
                }
            }
        }
    }

    fn connect(&mut self) -> Result<Conn> {
        match self.conn.take() {
            Some(conn) => Ok(conn),
            None => session::target(&self.info, &self.stop),
        }
    }

    fn wake_wal_writer(&mut self) -> Result<Wal> {
        let mut conn = self.connect()?;
        let rows = conn.simple(WAKE_WAL_WRITER)?;
        self.conn = Some(conn);
        Ok(if rows.is_empty() {
            Wal::Written
        } else {
            Wal::PiledUp
        })
    }

    fn look_at_locks(&mut self) -> Result<()> {
        let mut conn = self.connect()?;
        let pid = self.loader_pid.to_string();
        if let Some(blockers) = conn.query_one(BLOCKERS, &[&pid])?.opt(0) {
            let ended = conn.query(&format!("{CHAIN}{END_OWN_OPEN}"), &[&pid])?;
            let prepared = conn.query(&format!("{CHAIN}{OWN_PREPARED}"), &[&pid])?;
            for row in &prepared {
                conn.execute(&format!("rollback prepared {}", literal(row.text(0)?)))?;
            }
            if ended.is_empty() && prepared.is_empty() {
                self.report(format!("a lock on the target, held by {blockers}"));
            }
        }
        self.conn = Some(conn);
        Ok(())
    }

    fn report(&self, blocker: String) {
        let before = self.monitor.update(|now| {
            now.state = State::Blocked;
            now.blocked_by.replace(blocker.clone())
        });
        if before.as_ref() != Some(&blocker) {
            tracing::warn!("the load waits for {blocker}");
        }
    }
}

/// What the watchdog found of the target's WAL.
enum Wal {
    Written,
    PiledUp,
}
