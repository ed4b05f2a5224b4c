//! Runs the code that a source's user has put into a table with the rights of the table's owner.
//!
//! A CHECK, a domain, an index expression and the like run as the role that writes the row, and
//! `RESET ROLE` undoes `SET ROLE`. So such a statement runs behind two walls:
//!
//! - A SECURITY DEFINER function of the owner's, in which no other role can be taken up.
//! - A security-restricted operation, in which code can leave nothing behind for txferry's role to
//!   meet: no setting, temporary object, prepared statement, held cursor or deferred trigger. The
//!   cheapest way into one is to analyze a table of one row, whose index calls the function.
//!
//! COPY and parameters would run a domain's checks outside those walls. So values first go into a
//! stage, whose types have no checks, and get their real types inside.
//!
//! The sandbox is a schema that one transaction makes when it first needs it, and drops before it
//! ends. So no other session sees it, a crash leaves nothing, and the transaction can be prepared.

mod access;
mod runner;

use std::sync::{Arc, LazyLock};

use txferry_core::Result;
use txferry_pgwire::{Conn, literal};

pub use self::access::{Access, Intake};
pub use self::runner::{Runner, Scanned, Use};
use crate::server::array;

/// Gives the rest of the transaction the `search_path` of the source's users. It returns no row.
pub const USERS_PATH: &str = "select where pg_catalog.set_config('search_path', \
    pg_catalog.current_setting('txferry.users_path'), true) is null";
pub const NEUTRAL_PATH: &str = "select where pg_catalog.set_config('search_path', \
    'pg_catalog, pg_temp', true) is null";

/// An SQL expression for the name of this transaction's sandbox. The renderer has the same one.
const HOME: &str = "'txferry_sandbox_' || pg_current_xact_id()";

/// The class of the advisory lock by which sessions take turns to change a row of the catalog.
const TURNS: u32 = u32::from_be_bytes(*b"txfs");

/// Makes the transaction's sandbox, unless it has one.
static OPEN: LazyLock<String> = LazyLock::new(|| {
    let quietly = include_str!("quietly.sql");
    let objects = include_str!("objects.sql").replace("{quietly}", quietly);
    let block = format!(
        "declare ddl text; begin if to_regnamespace({HOME}) is null then
           ddl := replace({}, '{{home}}', {HOME}); {quietly}
         end if; end",
        literal(&objects)
    );
    format!("do {}", literal(&block)).replace("{turns}", &TURNS.to_string())
});

/// Drops the transaction's sandbox, if it has one. Needs the neutral `search_path`.
pub static CLOSE: LazyLock<String> = LazyLock::new(|| {
    format!(
        "do $$ declare home text := {HOME}; begin if to_regnamespace(home) is not null then
           execute format('select %s.quietly($1)', home) using format('drop schema %s cascade', home);
         end if; end $$"
    )
});

/// Gives a session the two settings that this module's SQL and the renderer's rely on.
pub fn enlist(conn: &mut Conn, users_path: &str) -> Result<()> {
    let sql = "
        select where pg_catalog.set_config('txferry.users_path', $1, false) is null
                  or pg_catalog.set_config('txferry.open_sandbox', $2, false) is null";
    conn.query(sql, &[&built_ins_first(users_path), &OPEN])?;
    Ok(())
}

/// The server looks into `pg_catalog` first, unless the path gives it a later place. There a user's
/// function could stand in for the very one that txferry means.
fn built_ins_first(path: &str) -> String {
    if path.to_lowercase().contains("pg_catalog") {
        format!("pg_catalog, {path}")
    } else {
        path.to_owned()
    }
}

/// Whether a statement of the renderer's may open the sandbox.
pub fn may_open(sql: &str) -> bool {
    sql.contains("txferry.open_sandbox")
}

/// One table's way into the sandbox, for the rest of the transaction.
#[derive(Clone)]
pub struct Door {
    home: String,
    runner: Arc<Runner>,
    /// What statements name in place of the table.
    pub view: String,
}

/// A table that takes values by COPY, for a statement in the sandbox to read.
#[derive(Clone)]
pub struct Stage {
    pub name: String,
    /// A query for the values, as the columns `c0`, `c1` and so on.
    pub query: String,
}

impl Door {
    /// Needs an open transaction, and the neutral `search_path`.
    pub fn open(conn: &mut Conn, runner: Arc<Runner>) -> Result<Self> {
        let open = format!(
            "do 'begin execute current_setting(''txferry.open_sandbox''); end'; select {HOME}"
        );
        let rows = conn.simple(&open).map_err(|error| {
            error
                .context("cannot make the schema in which a user's code runs")
                .with_help("grant txferry's role CREATE on the target's database")
        })?;
        let home = rows
            .first()
            .cloned()
            .unwrap_or_default()
            .text(0)?
            .to_owned();
        let Runner { role, table, .. } = &*runner;
        let view = format!(
            "select {home}.view_of('{role}', '{table}', {})",
            runner.with_partitions
        );
        Ok(Self {
            view: conn.query_one(&view, &[])?.text(0)?.to_owned(),
            home,
            runner,
        })
    }

    /// `types` are OIDs.
    pub fn stage(&self, conn: &mut Conn, types: &[u32]) -> Result<Stage> {
        let (home, role) = (&self.home, self.runner.role);
        let types = array::of_numbers(types);
        let row = conn.query_one(
            &format!("select * from {home}.stage('{role}', '{types}')"),
            &[],
        )?;
        Ok(Stage {
            name: row.text(0)?.to_owned(),
            query: row.text(1)?.to_owned(),
        })
    }

    /// An SQL expression that runs the statement, and is the number of its rows.
    pub fn run(&self, statement: &str) -> String {
        self.call(statement, "null")
    }

    /// A statement that opens a cursor for the query, and returns no row.
    fn declare(&self, cursor: &str, query: &str) -> String {
        format!(
            "select where {} is null",
            self.call(query, &literal(cursor))
        )
    }

    fn call(&self, statement: &str, cursor: &str) -> String {
        let home = &self.home;
        let Runner { role, schemas, .. } = &*self.runner;
        let statement = literal(statement);
        format!("{home}.run('{role}', {statement}, '{{{schemas}}}', lines => {cursor})")
    }

    /// The statement that empties a stage.
    pub fn clear(&self, stage: &Stage) -> String {
        format!("select {}.clear({})", self.home, literal(&stage.name))
    }
}

impl Stage {
    /// `format` is the value of COPY's option FORMAT.
    pub fn copy_in(&self, format: &str) -> String {
        format!("copy {} from stdin (format {format})", self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::built_ins_first;

    #[test]
    fn no_schema_comes_before_the_built_in_one() {
        assert_eq!(
            built_ins_first("a, PG_CATALOG"),
            "pg_catalog, a, PG_CATALOG"
        );
        assert_eq!(built_ins_first("\"$user\", public"), "\"$user\", public");
    }
}
