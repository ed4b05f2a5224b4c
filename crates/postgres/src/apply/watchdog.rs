//! Keeps a long load from waiting, through a second session.
//!
//! A lock of one of txferry's own open or prepared transactions would be held until a commit that
//! comes after this batch, so that transaction is rolled back, to be loaded at its commit. Anyone
//! else is named, and waited for.
//!
//! The target's WAL writer sleeps for 200 ms at a time, and a load that outruns it spends a quarter
//! of its time writing, syncing and making segments itself. So the writer is woken whenever WAL has
//! piled up.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use txferry_core::{Result, Stop};
use txferry_job::{Job, Monitor, State};
use txferry_pgwire::{Conn, ConnInfo, literal};
use txferry_stream::payload::Time;

use crate::server::session;

const PATIENCE: Duration = Duration::from_millis(250);
const IDLE_PAUSE: Duration = Duration::from_millis(100);
const NUDGE_PAUSE: Duration = Duration::from_millis(20);

/// An empty transaction, whose commit wakes the WAL writer.
const NUDGE: &str = "select pg_current_xact_id() where pg_current_wal_insert_lsn() - pg_current_wal_flush_lsn() > 512 * 1024";

/// The loader's backend `$1`, and all that it waits for, directly or not. A prepared transaction is
/// 0.
const CHAIN: &str = "with recursive chain(pid) as (
    select $1::int union select unnest(pg_blocking_pids(pid)) from chain where pid <> 0)";
const END_OWN_OPEN: &str = "
    select pg_terminate_backend(pid) from chain join pg_stat_activity using (pid)
    join txferry.target_txn_map on xid(target_txn) = backend_xid";
const OWN_PREPARED: &str = "
    , locks as materialized (select *, row(locktype, database, relation, page, tuple, transactionid, classid, objid)::text
                             as object from pg_locks)
    select distinct gid from txferry.target_txn_map join pg_prepared_xacts on transaction = xid(target_txn)
    join locks own on own.transactionid = transaction and own.pid is null
    join locks held on held.virtualtransaction = own.virtualtransaction
    join locks wanted on wanted.object = held.object and not wanted.granted
    where wanted.pid in (select pid from chain) and 0 = any(pg_blocking_pids(wanted.pid))";
const BLOCKERS: &str = "
    select string_agg(case when pid = 0 then 'a prepared transaction'
      else format('process %s (%s, %s)', pid, usename, coalesce(nullif(application_name, ''), backend_type)) end, ', ')
    from unnest(pg_blocking_pids($1::int)) as blockers(pid) left join pg_stat_activity using (pid)";

pub struct Watchdog {
    work: Work,
    stop: Stop,
    thread: Option<JoinHandle<()>>,
}

/// What the loader and its threads are at.
#[derive(Clone, Default)]
pub struct Work(Arc<Mutex<Busy>>);

#[derive(Clone, Copy, Default)]
struct Busy {
    /// Since when the loader has been at its batch, and since when the target has been behind.
    batch: Option<(Instant, Time)>,
    /// How many open transactions are being given rows.
    early: usize,
}

impl Work {
    fn busy(&self) -> MutexGuard<'_, Busy> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn early<T>(&self, load: impl FnOnce() -> T) -> T {
        self.busy().early += 1;
        let loaded = load();
        self.busy().early -= 1;
        loaded
    }
}

impl Watchdog {
    pub fn start(job: &Job, info: &ConnInfo, loader_pid: i32, work: Work) -> Self {
        let stop = job.stop.child();
        let mut watch = Watch {
            info: info.clone(),
            monitor: job.monitor.clone(),
            stop: stop.clone(),
            loader_pid,
            conn: None,
        };
        let seen = work.clone();
        let thread = std::thread::spawn(move || watch.run(&seen));
        Self {
            work,
            stop,
            thread: Some(thread),
        }
    }

    pub fn set_busy(&self, behind_since: Option<Time>) {
        self.work.busy().batch = behind_since.map(|time| (Instant::now(), time));
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.stop.request();
        drop(self.thread.take().map(JoinHandle::join));
    }
}

struct Watch {
    info: ConnInfo,
    monitor: Monitor,
    stop: Stop,
    loader_pid: i32,
    conn: Option<Conn>,
}

impl Watch {
    fn run(&mut self, work: &Work) {
        let (mut pause, mut looked_at) = (IDLE_PAUSE, Instant::now());
        while self.stop.sleep(pause).is_ok() {
            let Busy { batch, early } = *work.busy();
            let lasts = |time| batch.filter(|(since, _)| since.elapsed() > time);
            if let Some((_, behind_since)) =
                lasts(PATIENCE).filter(|_| looked_at.elapsed() > PATIENCE)
            {
                looked_at = Instant::now();
                self.monitor
                    .update(|now| now.lag_seconds = behind_since.seconds_ago());
                self.look().unwrap_or_else(|error| {
                    tracing::debug!("cannot see what the load waits for: {error}")
                });
            }
            pause = match (early > 0 || lasts(NUDGE_PAUSE).is_some()).then(|| self.nudge()) {
                Some(Ok(true)) => NUDGE_PAUSE,
                Some(Ok(false)) | None => IDLE_PAUSE.min(pause * 2),
                Some(Err(_)) => PATIENCE,
            };
        }
    }

    fn connect(&mut self) -> Result<Conn> {
        self.conn
            .take()
            .map_or_else(|| session::target(&self.info, &self.stop), Ok)
    }

    /// Returns whether there was WAL to write.
    fn nudge(&mut self) -> Result<bool> {
        let mut conn = self.connect()?;
        let nudged = !conn.simple(NUDGE)?.is_empty();
        self.conn = Some(conn);
        Ok(nudged)
    }

    fn look(&mut self) -> Result<()> {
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
