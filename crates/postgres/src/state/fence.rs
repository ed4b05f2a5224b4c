//! The block on the source's writes.
//!
//! A trigger on each table makes every writer take a shared advisory lock, or fail. Asking for that
//! lock exclusively closes the gate: new writers fail, and it is granted when the last old one has
//! ended. The lock goes with its session, so the gate opens by itself if txferry dies. Only `seal`
//! makes the block last.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use txferry_core::{Error, Result, Scope, Stop};
use txferry_pgwire::sqlstate::{INSUFFICIENT_PRIVILEGE, LOCK_NOT_AVAILABLE};
use txferry_pgwire::{Conn, Row, literal};

use crate::server::session::wait_until;

/// How long a transaction that has written may stay in the way before its session is ended.
const GRACE: Duration = Duration::from_secs(10);
/// While txferry waits for a table, the application waits behind it.
const SHORT_WAIT: &str = "set local lock_timeout = '200ms'; set local synchronous_commit = off";
const DEADLOCK: &str = "40P01";
const GATE_LOCK_CLASS: u32 = u32::from_be_bytes(*b"txfg");
const CUTOVER_LOCK_CLASS: u32 = u32::from_be_bytes(*b"txfc");

/// The tables that lack the trigger, with the parents through which they can be written.
const UNGUARDED: &str = "
    with recursive family (oid) as (
        select unnest($1::oid[]) union select inhparent from pg_inherits join family on inhrelid = family.oid)
    select c.oid, c.oid::regclass, exists (select from pg_subscription_rel where srrelid = c.oid)
    from family join pg_class c using (oid)
    where relkind in ('r', 'p')
      and not exists (select from pg_trigger where tgrelid = c.oid and tgname = $2 and tgenabled = 'A')";

pub struct WriteFence {
    /// The name of its schema and its triggers. It needs no quotes.
    name: String,
}

impl WriteFence {
    pub fn of(replication: &str) -> Self {
        WriteFence {
            name: format!("txferry_cutover_{replication}"),
        }
    }

    fn lock(&self, class: u32) -> String {
        format!("{class}, hashtext('{}')", self.name)
    }

    fn has_view(&self, conn: &mut Conn, view: &str) -> Result<bool> {
        let sql = "select from pg_class c join pg_namespace n on n.oid = relnamespace where nspname = $1 and relname = $2";
        Ok(!conn.query(sql, &[&self.name, view])?.is_empty())
    }

    pub fn is_sealed(&self, conn: &mut Conn) -> Result<bool> {
        let sql = format!("select sealed from {}.txferry_state", self.name);
        Ok(self.has_view(conn, "txferry_state")? && conn.query_one(&sql, &[])?.bool(0)?)
    }

    /// Whether this replication has been cut over, so that its target is the application's now.
    pub fn is_done(&self, conn: &mut Conn) -> Result<bool> {
        self.has_view(conn, "txferry_done")
    }

    /// Keeps any other cutover of the replication away while this session lasts.
    pub fn claim(&self, conn: &mut Conn, stop: &Stop) -> Result<()> {
        // Both are for those who may: the first lets go of a dead txferry's locks, the second moves
        // autovacuum aside.
        drop(conn.execute("set client_connection_check_interval = '1s'"));
        drop(conn.execute("set deadlock_timeout = '100ms'"));
        let sql = format!(
            "select pg_try_advisory_lock({})",
            self.lock(CUTOVER_LOCK_CLASS)
        );
        if !wait_until(stop, Duration::from_secs(3), || {
            conn.query_one(&sql, &[])?.bool(0)
        })? {
            return Err(
                Error::failed("another cutover of this replication is under way")
                    .with_help("wait for it to end"),
            );
        }
        // The triggers' functions run in every writer's session.
        let sql = "select rolname from pg_namespace n join pg_roles r on r.oid = nspowner
                   where nspname = $1 and not rolsuper and not pg_has_role(rolname, current_user, 'usage')";
        match conn.query(sql, &[&self.name])?.first() {
            Some(row) => Err(Error::failed(format!(
                "the schema {} belongs to another role, {}",
                self.name,
                row.text(0)?
            ))
            .with_help("connect as that role")),
            None => Ok(()),
        }
    }

    /// Installs the gate, open.
    pub fn install(&self, conn: &mut Conn, scope: &Scope) -> Result<()> {
        if self.has_view(conn, "txferry_state")? {
            return Ok(());
        }
        let fill = |sql: &str| {
            sql.replace("{schema}", &self.name)
                .replace("{lock}", &self.lock(GATE_LOCK_CLASS))
        };
        let schemas = scope
            .include
            .iter()
            .filter(|policy| policy.table.is_none())
            .map(|policy| literal(&policy.db));
        let covers = match scope.include.is_empty() {
            true => "select true".to_owned(),
            false => format!(
                "select $1 = any (array[{}]::text[])",
                schemas.collect::<Vec<_>>().join(", ")
            ),
        };
        let (for_rows, for_ddl) = (
            fill(include_str!("fence.sql")),
            fill(include_str!("fence_ddl.sql")),
        );
        match quietly(
            conn,
            &(for_rows.clone() + &for_ddl.replace("{covers}", &literal(&covers))),
        ) {
            Err(error) if error.code() == Some(INSUFFICIENT_PRIVILEGE) => {
                tracing::warn!(
                    "this role may not create event triggers, so schema changes on the source are not blocked"
                );
                quietly(conn, &for_rows)
            }
            outcome => outcome,
        }
    }

    /// Puts the trigger on each table that lacks it, holding one table's lock at a time. Returns
    /// whether any did.
    pub fn guard(
        &self,
        conn: &mut Conn,
        tables: &BTreeSet<u32>,
        obstacle: &mut Obstacle,
        stop: &Stop,
    ) -> Result<bool> {
        let (name, mut any) = (&self.name, false);
        let in_the_way = "select pid from pg_locks where relation = any ($1::oid[]) and granted
                          and database = (select oid from pg_database where datname = current_database())
                          and mode not in ('AccessShareLock', 'RowShareLock')";
        loop {
            let mut busy = Vec::new();
            for row in conn.query(UNGUARDED, &[&array(tables), name])? {
                let table = row.text(1)?;
                any = true;
                let trigger = |trigger: &str, events: &str, level: &str| {
                    format!(
                        "create or replace trigger {trigger} {events} on {table} for each {level} execute function {name}.txferry_guard();
                         alter table only {table} enable always trigger {trigger};"
                    )
                };
                let mut sql = trigger(
                    name,
                    "before insert or update or delete or truncate",
                    "statement",
                );
                // A subscription fires no statement triggers.
                if row.bool(2)? {
                    sql += &trigger(
                        &format!("{name}_rows"),
                        "after insert or update or delete",
                        "row",
                    );
                }
                if !try_briefly(conn, &sql)
                    .map_err(|error| error.context(format!("cannot block writes to {table}")))?
                {
                    busy.push(row.parse::<u32>(0)?);
                    obstacle.see(conn, in_the_way, &array(&busy))?;
                }
            }
            if busy.is_empty() {
                *obstacle = Obstacle::default();
                return Ok(any);
            }
            stop.sleep(Duration::from_millis(100))?;
        }
    }

    /// Blocks writes for as long as `holder` lasts, and waits for the transactions that were
    /// writing.
    pub fn close(
        &self,
        holder: &mut Conn,
        conn: &mut Conn,
        obstacle: &mut Obstacle,
        stop: &Stop,
    ) -> Result<()> {
        holder.queue(
            &format!("select pg_advisory_lock({})", self.lock(GATE_LOCK_CLASS)),
            &[],
        )?;
        holder.flush()?;
        let pid = holder.backend_pid().to_string();
        let granted = format!(
            "select from pg_locks where pid = $1::int and classid = {GATE_LOCK_CLASS} and granted"
        );
        wait_until(stop, Duration::MAX, || {
            obstacle.see(
                conn,
                "select nullif(unnest(pg_blocking_pids($1::int)), 0)",
                &pid,
            )?;
            Ok(!conn.query(&granted, &[&pid])?.is_empty())
        })?;
        *obstacle = Obstacle::default();
        holder.finish().map(drop).map_err(Error::from)
    }

    /// Makes the block outlast the session, which must be the one that closed the gate.
    pub fn seal(&self, holder: &mut Conn) -> Result<()> {
        quietly(
            holder,
            &format!(
                "set local synchronous_commit = on; {}",
                self.set_sealed(true)
            ),
        )
    }

    fn set_sealed(&self, sealed: bool) -> String {
        let name = &self.name;
        let done = if sealed {
            format!("create view {name}.txferry_done as select")
        } else {
            self.unmark()
        };
        format!("create or replace view {name}.txferry_state as select {sealed} as sealed; {done}")
    }

    fn unmark(&self) -> String {
        format!("drop view if exists {}.txferry_done", self.name)
    }

    /// Lets writes through at once, and removes the gate as far as the tables' locks allow. Returns
    /// whether it was sealed.
    pub fn lift(&self, conn: &mut Conn) -> Result<bool> {
        const ROUNDS: usize = 3;
        if !self.has_view(conn, "txferry_state")? {
            return Ok(false);
        }
        let was_sealed = self.is_sealed(conn)?;
        if was_sealed {
            quietly(conn, &self.set_sealed(false))?;
        }
        let drops = "select string_agg(format('drop trigger if exists %I on %s', tgname, tgrelid::regclass), ';')
                     from pg_trigger where tgfoid = to_regprocedure($1 || '.txferry_guard()') group by tgrelid";
        for _ in 0..ROUNDS {
            let mut all_dropped = true;
            for row in conn.query(drops, &[&self.name])? {
                all_dropped &= try_briefly(conn, row.text(0)?)?;
            }
            if all_dropped && try_briefly(conn, &format!("drop schema {} cascade", self.name))? {
                return Ok(was_sealed);
            }
        }
        tracing::warn!(
            "busy tables keep a trigger that blocks nothing; `txferry cutover --undo` or `drop` removes it later"
        );
        Ok(was_sealed)
    }

    /// For `drop`: a block stays, but no longer belongs to a replication.
    pub fn leave(&self, conn: &mut Conn) -> Result<()> {
        if !self.is_sealed(conn)? {
            return self.lift(conn).map(drop);
        }
        tracing::info!("the source still blocks writes; `txferry cutover --undo` lifts that");
        quietly(conn, &self.unmark())
    }
}

/// Waits for the transactions that have written by now, which covers what no trigger sees: large
/// objects, and schema changes that are older than the gate.
pub fn await_writers(conn: &mut Conn, obstacle: &mut Obstacle, stop: &Stop) -> Result<()> {
    let writers = "(select pid, backend_xid as xid from pg_stat_activity
                    where datname = current_database() and backend_xid is not null and backend_type <> 'autovacuum worker'
                    union all select null, transaction from pg_prepared_xacts where database = current_database()) writers";
    let xids = conn.query_one(
        &format!("select coalesce(array_agg(xid::text), '{{}}') from {writers}"),
        &[],
    )?;
    let remaining = format!("select pid from {writers} where xid::text = any ($1::text[])");
    wait_until(stop, Duration::MAX, || {
        Ok(!obstacle.see(conn, &remaining, xids.text(0)?)?)
    })
    .map(drop)
}

/// Runs DDL in a transaction of its own, without firing the user's event triggers.
fn quietly(conn: &mut Conn, sql: &str) -> Result<()> {
    txferry_pgschema::install::quiet_transaction(conn, |conn| conn.execute(sql))
}

/// Returns false if a lock was not to be had.
fn try_briefly(conn: &mut Conn, sql: &str) -> Result<bool> {
    match quietly(conn, &format!("{SHORT_WAIT}; {sql}")) {
        Err(error) if matches!(error.code(), Some(LOCK_NOT_AVAILABLE | DEADLOCK)) => Ok(false),
        outcome => outcome.map(|()| true),
    }
}

fn array<'a>(oids: impl IntoIterator<Item = &'a u32>) -> String {
    format!(
        "{{{}}}",
        oids.into_iter()
            .map(u32::to_string)
            .collect::<Vec<_>>()
            .join(",")
    )
}

/// Who is in the way, and since when.
#[derive(Default)]
pub struct Obstacle {
    since: Option<Instant>,
    pub description: Option<String>,
}

impl Obstacle {
    /// Notes the sessions that `pids` selects, and ends those that have had their time. A null
    /// stands for a prepared transaction, which is never ended. Returns whether there are any.
    fn see(&mut self, conn: &mut Conn, pids: &str, param: &str) -> Result<bool> {
        let sql = format!(
            "select distinct pid, coalesce(usename, backend_type), xact_start < now() - $2::float8 * interval '1 s'
             from ({pids}) as found (pid) left join pg_stat_activity using (pid)"
        );
        let rows = conn.query(&sql, &[param, &GRACE.as_secs().to_string()])?;
        let name = |row: &Row| match row.opt(0) {
            Some(pid) => format!(
                "the transaction of process {pid} ({})",
                row.opt(1).unwrap_or("another role")
            ),
            None => "a prepared transaction (see pg_prepared_xacts)".to_owned(),
        };
        self.description = rows.first().map(name);
        if self.since.get_or_insert_with(Instant::now).elapsed() > GRACE {
            for row in rows.iter().filter(|row| row.opt(2) == Some("t")) {
                match conn.query(
                    "select pg_terminate_backend($1::int, 1000)",
                    &[row.text(0)?],
                ) {
                    Err(error) if error.code() == Some(INSUFFICIENT_PRIVILEGE) => {}
                    ended => ended
                        .map(|_| tracing::warn!("ended {}, which was in the way", name(row)))?,
                }
            }
        }
        Ok(!rows.is_empty())
    }
}
