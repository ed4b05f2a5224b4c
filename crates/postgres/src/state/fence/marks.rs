//! The views in a fence's schema that say how far a cutover has come.
//!
//! | View | Says |
//! |---|---|
//! | `txferry_state` | Whether the fence is permanent |
//! | `txferry_done` | That the cutover has succeeded |
//! | `txferry_pledge` | That it succeeds if a transaction in another database commits |
//! | `txferry_way_back` | Which database's changes txferry may write here |
//! | `txferry_hooks` | That the user's last hook is still to be run |

use txferry_core::Result;
use txferry_pgschema::install::quiet_transaction;
use txferry_pgwire::sqlstate::INSUFFICIENT_PRIVILEGE;
use txferry_pgwire::{Conn, literal};

use super::{WriteFence, run_ddl};
use crate::server::cutover_marker::VIEW as DONE;

const PLEDGE: &str = "txferry_pledge";
const WAY_BACK: &str = "txferry_way_back";
const HOOKS: &str = "txferry_hooks";

impl WriteFence {
    /// Whether the fence blocks writes without any session of txferry.
    pub fn is_permanent(&self, conn: &mut Conn) -> Result<bool> {
        self.view_says(conn, "txferry_state", "sealed")
    }

    /// Whether this replication has been cut over, so that its target is the application's now.
    pub fn is_done(&self, conn: &mut Conn) -> Result<bool> {
        Ok(self.has_view(conn, DONE)? || self.view_says(conn, PLEDGE, "is_kept")?)
    }

    /// Whether the fence is permanent, and lets txferry write the changes of the database `source`.
    pub fn guards_way_back_from(&self, conn: &mut Conn, source: &str) -> Result<bool> {
        let is_of_source = format!("source = {}", literal(source));
        Ok(self.view_says(conn, WAY_BACK, &is_of_source)? && self.is_permanent(conn)?)
    }

    /// As [`WriteFence::guards_way_back_from`], for any source.
    pub fn guards_way_back(&self, conn: &mut Conn) -> Result<bool> {
        Ok(self.has_view(conn, WAY_BACK)? && self.is_permanent(conn)?)
    }

    fn view_says(&self, conn: &mut Conn, view: &str, condition: &str) -> Result<bool> {
        if !self.has_view(conn, view)? {
            return Ok(false);
        }
        let sql = format!("select {condition} from {}.{view}", self.name);
        conn.query_one(&sql, &[])?.bool(0)
    }

    /// Makes the fence outlast the session that closed it, and marks the cutover as done. That
    /// commits together with what `work` does.
    pub fn make_permanent(
        &self,
        holder: &mut Conn,
        work: impl FnOnce(&mut Conn) -> Result<()>,
    ) -> Result<()> {
        let name = &self.name;
        let sql = format!(
            "create or replace view {name}.txferry_state as select true as sealed;
             create or replace view {name}.{DONE} as select;
             drop view if exists {name}.{PLEDGE}"
        );
        commit_durably(holder, &sql, work)
    }

    /// As [`WriteFence::make_permanent`], but it counts only if the transaction `deciding` commits.
    /// That is of another database, so one commit cuts a whole server over.
    ///
    /// Writes stay blocked while it is in progress, since it may outlive this session.
    pub fn pledge(
        &self,
        holder: &mut Conn,
        deciding: u64,
        work: impl FnOnce(&mut Conn) -> Result<()>,
    ) -> Result<()> {
        let name = &self.name;
        let status = format!("coalesce(pg_catalog.pg_xact_status('{deciding}'), 'aborted')");
        let mut sql = format!(
            "create or replace view {name}.{PLEDGE} as select {status} = 'committed' as is_kept;"
        );
        if !self.is_permanent(holder)? {
            sql += &format!(
                "create or replace view {name}.txferry_state as select {status} <> 'aborted' as sealed"
            );
        }
        commit_durably(holder, &sql, work)
    }

    /// Makes a pledge that has been kept outlast the server's memory of the deciding transaction.
    pub fn keep_pledge(&self, conn: &mut Conn) -> Result<()> {
        if !self.view_says(conn, PLEDGE, "is_kept")? {
            return Ok(());
        }
        self.make_permanent(conn, |_| Ok(()))
    }

    /// Gets the fence ready for [`WriteFence::admit_way_back`].
    pub fn prepare_way_back(&self, conn: &mut Conn) -> Result<()> {
        run_ddl(conn, &self.fill_in(include_str!("guard.sql")))?;
        match run_ddl(conn, &self.fill_in(include_str!("new_tables.sql"))) {
            Err(error) if error.code() == Some(INSUFFICIENT_PRIVILEGE) => {
                tracing::warn!(
                    "this role may not create event triggers, so a table that the way back makes \
                     on the old server will take anyone's writes"
                );
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// Lets txferry write the changes of the database `source`, in the caller's transaction.
    pub fn admit_way_back(&self, conn: &mut Conn, source: &str) -> Result<()> {
        let (name, source) = (&self.name, literal(source));
        conn.execute(&format!(
            "create or replace view {name}.{WAY_BACK} as select {source}::text as source"
        ))
    }

    /// Makes the fence refuse txferry's writes too.
    pub fn forget_way_back(&self, conn: &mut Conn) -> Result<()> {
        self.drop_view(conn, WAY_BACK)
    }

    /// Leaves a permanent fence that belongs to no replication.
    pub(super) fn forget_cutover(&self, conn: &mut Conn) -> Result<()> {
        self.keep_pledge(conn)?;
        self.drop_view(conn, DONE)?;
        self.drop_view(conn, HOOKS)
    }

    /// Lets writes through at once. Returns whether the fence was permanent.
    pub fn open(&self, conn: &mut Conn) -> Result<bool> {
        if !self.is_installed(conn)? {
            return Ok(false);
        }
        let was_permanent = self.is_permanent(conn)?;
        if was_permanent || self.has_view(conn, PLEDGE)? {
            let name = &self.name;
            let sql = format!(
                "create or replace view {name}.txferry_state as select false as sealed;
                 drop view if exists {name}.{DONE}, {name}.{PLEDGE}, {name}.{WAY_BACK}"
            );
            commit_durably(conn, &sql, |_| Ok(()))?;
        }
        Ok(was_permanent)
    }

    /// Whether a cutover has ended without running the hook that lets the application go on.
    pub fn owes_hook(&self, conn: &mut Conn) -> Result<bool> {
        self.has_view(conn, HOOKS)
    }

    pub fn note_hook_owed(&self, conn: &mut Conn) -> Result<()> {
        let name = &self.name;
        run_ddl(
            conn,
            &format!("create or replace view {name}.{HOOKS} as select"),
        )
    }

    pub fn note_hook_run(&self, conn: &mut Conn) -> Result<()> {
        self.drop_view(conn, HOOKS)
    }

    fn drop_view(&self, conn: &mut Conn, view: &str) -> Result<()> {
        if !self.has_view(conn, view)? {
            return Ok(());
        }
        run_ddl(conn, &format!("drop view {}.{view}", self.name))
    }
}

/// Runs `work` and then `sql` in one transaction, whose commit waits for the disk.
fn commit_durably(
    conn: &mut Conn,
    sql: &str,
    work: impl FnOnce(&mut Conn) -> Result<()>,
) -> Result<()> {
    quiet_transaction(conn, |conn| {
        work(conn)?;
        conn.execute(&format!("set local synchronous_commit = on; {sql}"))
    })
}
