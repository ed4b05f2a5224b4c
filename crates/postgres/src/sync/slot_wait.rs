//! Names the transaction that a new slot is waiting for, since that wait can look like a hang.
//!
//! A slot is ready only when every transaction has ended that had written something when the slot
//! was asked for, in any database of the server.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use txferry_core::Result;
use txferry_job::{Monitor, workers};
use txferry_pgwire::Conn;

const LOOK_INTERVAL: Duration = Duration::from_millis(500);

/// Runs `make_slot`, which uses the server process `pid`, and meanwhile watches it through `conn`.
pub fn watch<T>(
    conn: &mut Conn,
    pid: i32,
    monitor: &Monitor,
    make_slot: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let (working, ended) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        let watching = scope.spawn(workers::in_this_span(move || {
            let mut shown = None;
            while ended.recv_timeout(LOOK_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let awaited = awaited_by(conn, pid)?;
                if awaited != shown {
                    show(monitor, awaited.as_deref());
                    shown = awaited;
                }
            }
            Ok(())
        }));
        let made = make_slot();
        drop(working);
        let watched = workers::joined(watching.join());
        show(monitor, None);
        let made = made?;
        watched?;
        Ok(made)
    })
}

/// A role may not see the name of another role's application, but it sees the process.
fn awaited_by(conn: &mut Conn, pid: i32) -> Result<Option<String>> {
    let sql = "
        select coalesce(
          (select format('prepared transaction %L', gid) from pg_prepared_xacts
           where transaction = transactionid),
          (select format('process %s (%s)', a.pid,
                         concat_ws(', ', 'role ' || usename, 'database ' || datname,
                                   nullif(application_name, '')))
           from pg_stat_activity a where backend_xid = transactionid limit 1),
          format('transaction %s', transactionid))
        from pg_locks
        where pid = $1::int and locktype = 'transactionid' and not granted";
    let rows = conn.query(sql, &[&pid.to_string()])?;
    Ok(rows.first().and_then(|row| row.opt(0)).map(str::to_owned))
}

fn show(monitor: &Monitor, awaited: Option<&str>) {
    if let Some(transaction) = awaited {
        tracing::info!("waiting for the source's {transaction} to commit or roll back");
    }
    monitor.update(|activity| {
        if let Some(copy) = &mut activity.copy {
            copy.waiting_for = awaited.map(str::to_owned);
        }
    });
}
