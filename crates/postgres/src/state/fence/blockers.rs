//! The transactions on the source that a cutover has to wait for.

use std::time::{Duration, Instant};

use txferry_core::{Result, Stop};
use txferry_pgwire::sqlstate::INSUFFICIENT_PRIVILEGE;
use txferry_pgwire::{Conn, Row};

use crate::server::session::wait_until;

/// How long a transaction that has written may stay in the way before its session is ended.
pub const GRACE: Duration = Duration::from_secs(10);

/// The `pid` and `xid` of each open transaction that has written, as an item for FROM. A prepared
/// transaction has no `pid`.
const WRITERS: &str = "(
    select pid, backend_xid as xid from pg_stat_activity
    where datname = current_database() and backend_xid is not null
      and backend_type <> 'autovacuum worker'
    union all
    select null, transaction from pg_prepared_xacts where database = current_database()
    ) writers";

/// Who is in the way of the present step of a cutover, and since when.
#[derive(Default)]
pub struct Blockers {
    waiting_since: Option<Instant>,
    first: Option<String>,
}

impl Blockers {
    /// Names one of the transactions that were in the way at the last look, if any was.
    pub fn description(&self) -> Option<&str> {
        self.first.as_deref()
    }

    /// Waits for the transactions that have written by now. This covers the writes that no trigger
    /// sees: large objects, and schema changes that began before the fence was installed.
    pub fn wait_for_writers(&mut self, conn: &mut Conn, stop: &Stop) -> Result<()> {
        let list_xids = format!("select coalesce(array_agg(xid::text), '{{}}') from {WRITERS}");
        let xids = conn.query_one(&list_xids, &[])?;
        let still_open = format!("select pid from {WRITERS} where xid::text = any ($1::text[])");
        wait_until(stop, Duration::MAX, || {
            self.look(conn, &still_open, xids.text(0)?)?;
            Ok(self.first.is_none())
        })?;
        Ok(())
    }

    /// The age of the oldest open transaction that has written, as far as this role may see.
    pub fn oldest_writer(conn: &mut Conn) -> Result<Duration> {
        let sql = format!(
            "select greatest(max(extract(epoch from now() - coalesce(xact_start, prepared))), 0)
             from {WRITERS} left join pg_stat_activity using (pid)
             left join pg_prepared_xacts on transaction = xid"
        );
        Ok(Duration::from_secs_f64(
            conn.query_one(&sql, &[])?.parse(0)?,
        ))
    }

    /// Starts afresh, after a wait has ended.
    pub(super) fn clear(&mut self) {
        *self = Self::default();
    }

    /// Looks at who is in the way, and ends the sessions that have had their [`GRACE`].
    ///
    /// The query `find_pids` selects their process ids, given `param` as `$1`. A null stands for a
    /// prepared transaction, which is never ended.
    pub(super) fn look(&mut self, conn: &mut Conn, find_pids: &str, param: &str) -> Result<()> {
        let sql = format!(
            "select distinct pid, coalesce(usename, backend_type),
                    xact_start < now() - $2::float8 * interval '1 s'
             from ({find_pids}) as found (pid) left join pg_stat_activity using (pid)"
        );
        let blockers = conn.query(&sql, &[param, &GRACE.as_secs().to_string()])?;
        self.first = blockers.first().map(describe);
        let waiting_since = self.waiting_since.get_or_insert_with(Instant::now);
        if waiting_since.elapsed() <= GRACE {
            return Ok(());
        }
        for blocker in &blockers {
            let is_older_than_grace = blocker.opt(2) == Some("t");
            if is_older_than_grace {
                end_session(conn, blocker)?;
            }
        }
        Ok(())
    }
}

fn describe(blocker: &Row) -> String {
    let Some(pid) = blocker.opt(0) else {
        return "a prepared transaction (see pg_prepared_xacts)".to_owned();
    };
    let role = blocker.opt(1).unwrap_or("another role");
    format!("the transaction of process {pid} ({role})")
}

/// Ends a blocker's session if this role may. If not, the cutover goes on waiting for it.
fn end_session(conn: &mut Conn, blocker: &Row) -> Result<()> {
    let sql = "select pg_terminate_backend($1::int, 1000)";
    match conn.query(sql, &[blocker.text(0)?]) {
        Ok(_) => tracing::warn!("ended {}, which was in the way", describe(blocker)),
        Err(error) if error.code() == Some(INSUFFICIENT_PRIVILEGE) => {}
        Err(error) => return Err(error),
    }
    Ok(())
}
