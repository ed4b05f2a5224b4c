//! The write fence, with which a cutover blocks the application's writes on the source.
//!
//! A trigger on each table makes every writer take a shared advisory lock, and fail if it cannot.
//! The fence has three states:
//!
//! - Open. It is installed, and lets writes through.
//! - Closed. A session has asked for the lock exclusively, so new writers fail. The lock is granted
//!   when the last old writer has ended. It goes with its session, so the fence opens by itself if
//!   txferry dies.
//! - Permanent. The view `txferry_state` says `sealed`, and writers fail until the fence is lifted.
//!
//! [`marks`] has the views in the fence's schema that say how far a cutover has come.

mod blockers;
mod marks;

use std::collections::BTreeSet;
use std::time::Duration;

use txferry_core::{Error, Result, Scope, Stop};
use txferry_pgschema::install::{quiet_transaction, unrecorded};
use txferry_pgwire::sqlstate::{DEADLOCK_DETECTED, INSUFFICIENT_PRIVILEGE, LOCK_NOT_AVAILABLE};
use txferry_pgwire::{Conn, Row, literal};

pub use self::blockers::{Blockers, GRACE};
use crate::server::session::{self, wait_until};
use crate::server::{array, cutover_marker};

/// The first key of the advisory lock that writers take.
const FENCE_LOCK_CLASS: u32 = u32::from_be_bytes(*b"txfg");
/// The first key of the advisory lock that keeps two cutovers apart.
const CUTOVER_LOCK_CLASS: u32 = u32::from_be_bytes(*b"txfc");

/// Those of the tables `$1`, and of the parents through which they can be written, that lack the
/// trigger `$2`. The last column says whether a subscription writes to the table.
const TABLES_WITHOUT_TRIGGER: &str = "
    with recursive family (oid) as (
        select unnest($1::oid[])
        union
        select inhparent from pg_inherits join family on inhrelid = family.oid)
    select c.oid, c.oid::regclass, exists (select from pg_subscription_rel where srrelid = c.oid)
    from family join pg_class c using (oid)
    where relkind in ('r', 'p')
      and not exists (
        select from pg_trigger where tgrelid = c.oid and tgname = $2 and tgenabled = 'A')";

/// The processes whose locks keep a trigger from being made on any of the tables `$1`.
const TABLE_LOCK_HOLDERS: &str = "
    select pid from pg_locks
    where relation = any ($1::oid[]) and granted
      and database = (select oid from pg_database where datname = current_database())
      and mode not in ('AccessShareLock', 'RowShareLock')";

/// For each table, the statements that drop the triggers of the fence whose schema is `$1`.
const DROP_TRIGGERS: &str = "
    select string_agg(format('drop trigger if exists %I on %s', tgname, tgrelid::regclass), ';')
    from pg_trigger
    where tgfoid = to_regprocedure($1 || '.txferry_guard()')
    group by tgrelid";

/// The write fence of one replication, which may or may not be installed.
pub struct WriteFence {
    /// The name of its schema and its triggers. It needs no quotes.
    name: String,
}

/// What [`WriteFence::add_triggers`] found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Coverage {
    /// Every table had the trigger already.
    WasComplete,
    /// Some table lacked it, and so could be written until now.
    WasExtended,
}

impl WriteFence {
    pub fn of(replication: &str) -> Self {
        WriteFence {
            name: cutover_marker::fence_schema(replication),
        }
    }

    fn is_installed(&self, conn: &mut Conn) -> Result<bool> {
        self.has_view(conn, "txferry_state")
    }

    fn has_view(&self, conn: &mut Conn, view: &str) -> Result<bool> {
        cutover_marker::has_view(conn, &self.name, view)
    }

    /// As [`WriteFence::expect_no_cutover`], and keeps any cutover away while this session lasts.
    pub fn keep_cutover_away(&self, conn: &mut Conn) -> Result<()> {
        let keys = self.lock_keys(CUTOVER_LOCK_CLASS);
        let try_lock = format!("select pg_try_advisory_lock_shared({keys})");
        if !conn.query_one(&try_lock, &[])?.bool(0)? {
            let error = Error::failed("a cutover of this replication is under way");
            return Err(error.with_help("wait for it to end"));
        }
        self.expect_no_cutover(conn)
    }

    /// Refuses what would overwrite the target's rows with the source's, once the application may
    /// have written there.
    pub fn expect_no_cutover(&self, conn: &mut Conn) -> Result<()> {
        if !self.is_done(conn)? {
            return Ok(());
        }
        Err(Error::failed("the replication has been cut over, so the target may hold the only copy of the application's writes")
            .with_note("nothing was changed")
            .with_help("to overwrite them all the same, run `txferry cutover --undo` first"))
    }

    /// The two arguments of an advisory lock function, in SQL.
    fn lock_keys(&self, class: u32) -> String {
        format!("{class}, hashtext('{}')", self.name)
    }

    /// Keeps any other cutover of the replication away while this session lasts.
    pub fn claim(&self, conn: &mut Conn, stop: &Stop) -> Result<()> {
        const PATIENCE: Duration = Duration::from_secs(3);
        session::end_with_client(conn);
        // An autovacuum that holds a table is cancelled after this time. Not every role may set it.
        let _ = conn.execute("set deadlock_timeout = '100ms'");
        let keys = self.lock_keys(CUTOVER_LOCK_CLASS);
        let try_lock = format!("select pg_try_advisory_lock({keys})");
        if !wait_until(stop, PATIENCE, || conn.query_one(&try_lock, &[])?.bool(0))? {
            let error = Error::failed("another cutover of this replication is under way");
            return Err(error.with_help("wait for it to end"));
        }
        self.check_owner(conn)
    }

    /// Refuses a schema of the fence's name that a less trusted role has made, since the functions
    /// in it would run in every writer's session.
    fn check_owner(&self, conn: &mut Conn) -> Result<()> {
        let sql = "
            select rolname from pg_namespace n join pg_roles r on r.oid = nspowner
            where nspname = $1 and not rolsuper
              and not pg_has_role(rolname, current_user, 'usage')";
        let rows = conn.query(sql, &[&self.name])?;
        let Some(row) = rows.first() else {
            return Ok(());
        };
        let owner = row.text(0)?;
        let message = format!("the schema {} belongs to another role, {owner}", self.name);
        Err(Error::failed(message).with_help("connect as that role"))
    }

    /// Installs the fence's schema and event triggers, unless they are there. A new fence is open.
    pub fn install(&self, conn: &mut Conn, scope: &Scope) -> Result<()> {
        if self.is_installed(conn)? {
            return Ok(());
        }
        let for_writes = self.fill_in(concat!(
            include_str!("writes.sql"),
            include_str!("guard.sql")
        ));
        // The user's names go in last, so that braces in them are not taken for placeholders.
        let for_schema_changes = self
            .fill_in(include_str!("schema_changes.sql"))
            .replace("{covers}", &literal(&covered_schemas_query(scope)));
        match run_ddl(conn, &format!("{for_writes}{for_schema_changes}")) {
            Err(error) if error.code() == Some(INSUFFICIENT_PRIVILEGE) => {
                tracing::warn!(
                    "this role may not create event triggers, so schema changes on the source are \
                     not blocked"
                );
                run_ddl(conn, &for_writes)
            }
            outcome => outcome,
        }
    }

    fn fill_in(&self, template: &str) -> String {
        template
            .replace("{schema}", &self.name)
            .replace("{lock}", &self.lock_keys(FENCE_LOCK_CLASS))
    }

    /// Puts the trigger on each table that lacks it, holding one table's lock at a time.
    pub fn add_triggers(
        &self,
        conn: &mut Conn,
        tables: &BTreeSet<u32>,
        blockers: &mut Blockers,
        stop: &Stop,
    ) -> Result<Coverage> {
        let tables = array::of_numbers(tables);
        let mut coverage = Coverage::WasComplete;
        loop {
            let mut busy_tables: Vec<u32> = Vec::new();
            for table in conn.query(TABLES_WITHOUT_TRIGGER, &[&tables, &self.name])? {
                coverage = Coverage::WasExtended;
                if self.try_to_add_trigger(conn, &table)? == BriefDdl::LockWasBusy {
                    busy_tables.push(table.parse(0)?);
                    blockers.look(conn, TABLE_LOCK_HOLDERS, &array::of_numbers(&busy_tables))?;
                }
            }
            if busy_tables.is_empty() {
                blockers.clear();
                return Ok(coverage);
            }
            stop.sleep(Duration::from_millis(100))?;
        }
    }

    /// `row` is a row of [`TABLES_WITHOUT_TRIGGER`].
    fn try_to_add_trigger(&self, conn: &mut Conn, row: &Row) -> Result<BriefDdl> {
        let name = &self.name;
        let table = row.text(1)?;
        let is_subscribed = row.bool(2)?;
        let mut sql = format!(
            "create or replace trigger {name}
               before insert or update or delete or truncate on {table}
               for each statement execute function {name}.txferry_guard();
             alter table only {table} enable always trigger {name};"
        );
        // A subscription fires no statement triggers.
        if is_subscribed {
            sql += &format!(
                "create or replace trigger {name}_rows
                   after insert or update or delete on {table}
                   for each row execute function {name}.txferry_guard();
                 alter table only {table} enable always trigger {name}_rows;"
            );
        }
        run_brief_ddl(conn, &sql)
            .map_err(|error| error.context(format!("cannot block writes to {table}")))
    }

    /// Blocks writes for as long as the session `holder` lasts, and waits for the transactions
    /// that were writing. The session `watcher` looks at them meanwhile.
    pub fn close(
        &self,
        holder: &mut Conn,
        watcher: &mut Conn,
        blockers: &mut Blockers,
        stop: &Stop,
    ) -> Result<()> {
        let keys = self.lock_keys(FENCE_LOCK_CLASS);
        holder.queue(&format!("select pg_advisory_lock({keys})"), &[])?;
        holder.flush()?;
        let holder_pid = holder.backend_pid().to_string();
        let blocking_pids = "select nullif(unnest(pg_blocking_pids($1::int)), 0)";
        let granted = format!(
            "select from pg_locks where pid = $1::int and classid = {FENCE_LOCK_CLASS} and granted"
        );
        wait_until(stop, Duration::MAX, || {
            blockers.look(watcher, blocking_pids, &holder_pid)?;
            Ok(!watcher.query(&granted, &[&holder_pid])?.is_empty())
        })?;
        blockers.clear();
        holder.finish()?;
        Ok(())
    }

    /// Lets writes through at once, and uninstalls the fence as far as the tables' locks allow.
    /// Returns whether the fence was permanent.
    pub fn lift(&self, conn: &mut Conn) -> Result<bool> {
        let was_permanent = self.open(conn)?;
        self.uninstall(conn)?;
        Ok(was_permanent)
    }

    /// Removes an open fence, if there is one.
    pub fn uninstall(&self, conn: &mut Conn) -> Result<()> {
        const TRIES: usize = 3;
        if !self.is_installed(conn)? || self.is_permanent(conn)? {
            return Ok(());
        }
        let drop_schema = format!("drop schema {} cascade", self.name);
        for _ in 0..TRIES {
            let mut all_dropped = true;
            for statements in conn.query(DROP_TRIGGERS, &[&self.name])? {
                if run_brief_ddl(conn, statements.text(0)?)? == BriefDdl::LockWasBusy {
                    all_dropped = false;
                }
            }
            if all_dropped && run_brief_ddl(conn, &drop_schema)? == BriefDdl::Done {
                return Ok(());
            }
        }
        tracing::warn!(
            "busy tables keep a trigger that blocks nothing; `txferry cutover --undo` or `drop` \
             removes it later"
        );
        Ok(())
    }

    /// What `drop` does to the fence. A permanent one stays, but no longer belongs to a
    /// replication. Any other is lifted.
    pub fn leave(&self, conn: &mut Conn) -> Result<()> {
        if !self.is_permanent(conn)? {
            self.lift(conn)?;
            return Ok(());
        }
        tracing::info!("the source still blocks writes; `txferry cutover --undo` lifts that");
        self.forget_cutover(conn)
    }
}

/// A query for whether the scope includes the whole schema `$1`.
fn covered_schemas_query(scope: &Scope) -> String {
    if scope.include.is_empty() {
        return "select true".to_owned();
    }
    let schemas: Vec<String> = scope
        .include
        .iter()
        .filter(|policy| policy.table.is_none())
        .map(|policy| literal(&policy.db))
        .collect();
    format!("select $1 = any (array[{}]::text[])", schemas.join(", "))
}

/// Runs DDL in a transaction of its own, without firing the user's event triggers.
fn run_ddl(conn: &mut Conn, sql: &str) -> Result<()> {
    quiet_transaction(conn, |conn| conn.execute(sql))
}

/// How [`run_brief_ddl`] ended.
#[derive(Clone, Copy, PartialEq, Eq)]
enum BriefDdl {
    Done,
    /// Nothing was changed, and the statement can be tried again.
    LockWasBusy,
}

/// As [`run_ddl`], but gives up on a lock soon: while txferry waits for a table, the application
/// waits behind it.
fn run_brief_ddl(conn: &mut Conn, sql: &str) -> Result<BriefDdl> {
    let settings = "set local lock_timeout = '200ms'; set local synchronous_commit = off";
    match run_ddl(conn, &format!("{settings}; {}", unrecorded(sql))) {
        Ok(()) => Ok(BriefDdl::Done),
        Err(error) if matches!(error.code(), Some(LOCK_NOT_AVAILABLE | DEADLOCK_DETECTED)) => {
            Ok(BriefDdl::LockWasBusy)
        }
        Err(error) => Err(error),
    }
}
