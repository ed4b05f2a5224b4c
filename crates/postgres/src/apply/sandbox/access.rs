//! Reads and writes one table within a transaction: directly, or through the sandbox if it has a
//! user's code. The session's `search_path` is neutral before and after each write.

use txferry_core::{ObjectId, Result};
use txferry_pgschema::{Column, Schema};
use txferry_pgwire::{Conn, ident, literal};

use super::{Door, NEUTRAL_PATH, Runner, Scanned, USERS_PATH, Use};
use crate::apply::statements;

pub struct Access {
    /// What follows FROM to reach the rows.
    pub scanned: String,
    /// What rows are inserted into.
    pub loaded: String,
    confined: Option<Door>,
}

/// The statements that insert rows by COPY.
pub struct Intake {
    /// The last of these is the COPY.
    pub opening: Vec<String>,
    /// These follow the data.
    pub closing: Vec<String>,
}

impl Access {
    /// Locks the table, so that it gains no code meanwhile. A target with its own schema has no
    /// code of the source's.
    pub fn for_writing(conn: &mut Conn, schema: &Schema, table: ObjectId) -> Result<Self> {
        let name = schema.load_name(table).unwrap_or_default();
        let table = Scanned {
            name: &name,
            with_partitions: schema.routing_root(table).is_some(),
        };
        conn.queue(
            &format!("lock table {} in row exclusive mode", table.from()),
            &[],
        )?;
        if schema.settings().rows_only {
            conn.finish()?;
            return Self::new(conn, table, None);
        }
        let runner = Runner::find(conn, table, Use::Writing)?;
        Self::new(conn, table, runner)
    }

    /// The runner for a command that only reads, which must also work where no sandbox can be
    /// made: on a standby, and as an ordinary role that may not make one.
    pub fn reader(conn: &mut Conn, table: Scanned) -> Result<Option<Runner>> {
        let Some(runner) = Runner::find(conn, table, Use::Reading)? else {
            return Ok(None);
        };
        let is_possible = "
            select not pg_is_in_recovery() and pg_has_role($1::oid, 'usage')
               and has_database_privilege(current_database(), 'create')";
        let row = conn.query_one(is_possible, &[&runner.role.to_string()])?;
        Ok(row.bool(0)?.then_some(runner))
    }

    /// With a runner, the session must be [enlisted](super::enlist), and in a transaction that may
    /// write.
    pub fn new(conn: &mut Conn, table: Scanned, runner: Option<Runner>) -> Result<Self> {
        let Some(runner) = runner else {
            return Ok(Self::direct(table.from(), table.name.to_owned()));
        };
        Ok(Self::through(Door::open(conn, runner.into())?))
    }

    pub fn direct(scanned: String, loaded: String) -> Self {
        Self {
            scanned,
            loaded,
            confined: None,
        }
    }

    pub fn through(door: Door) -> Self {
        Self {
            scanned: door.view.clone(),
            loaded: door.view.clone(),
            confined: Some(door),
        }
    }

    pub fn is_confined(&self) -> bool {
        self.confined.is_some()
    }

    /// The statements that return all rows of a query on [`Self::scanned`].
    pub fn query(&self, query: &str) -> String {
        if !self.is_confined() {
            return query.to_owned();
        }
        let declare = self.declare("txferry_rows", query);
        format!("{declare}; fetch all from txferry_rows; close txferry_rows")
    }

    /// The statement that opens a cursor. Only planning runs a user's code, so the rows can be
    /// fetched as usual.
    pub fn declare(&self, cursor: &str, query: &str) -> String {
        match &self.confined {
            Some(door) => door.declare(cursor, query),
            None => format!("declare {cursor} no scroll cursor for {query}"),
        }
    }

    /// Runs a statement that writes, and returns the number of its rows.
    pub fn write(&self, conn: &mut Conn, statement: &str) -> Result<u64> {
        if let Some(door) = &self.confined {
            let run = format!("select {}", door.run(statement));
            return conn.query_one(&run, &[])?.parse(0);
        }
        for sql in [USERS_PATH, statement, NEUTRAL_PATH] {
            conn.queue(sql, &[])?;
        }
        Ok(conn.finish()?.iter().map(|outcome| outcome.count).sum())
    }

    /// `into` is [`Self::loaded`] or a [scratch table](Self::scratch_table).
    pub fn intake<'a>(
        &self,
        conn: &mut Conn,
        into: &str,
        columns: impl Iterator<Item = &'a Column>,
        format: &str,
    ) -> Result<Intake> {
        let Some(door) = &self.confined else {
            return Ok(Intake {
                opening: vec![
                    USERS_PATH.to_owned(),
                    statements::copy_in(into, columns, format),
                ],
                closing: vec![NEUTRAL_PATH.to_owned()],
            });
        };
        let columns = Vec::from_iter(columns);
        let types = columns
            .iter()
            .map(|column| door.runner.type_of(&column.name));
        let stage = door.stage(conn, &types.collect::<Result<Vec<_>>>()?)?;
        let names = columns.iter().map(|column| ident(&column.name));
        let insert = statements::insert_from(into, names, &stage.query);
        Ok(Intake {
            opening: vec![stage.copy_in(format)],
            closing: vec![format!("select {}", door.run(&insert)), door.clear(&stage)],
        })
    }

    /// Makes an empty table with these of the table's columns, which ends with the transaction.
    /// Returns its name.
    pub fn scratch_table(&self, conn: &mut Conn, name: &str, columns: &str) -> Result<String> {
        let like = format!("as select {columns} from {} with no data", self.loaded);
        let Some(Door { home, runner, .. }) = &self.confined else {
            let name = format!("pg_temp.{name}");
            conn.execute(&format!(
                "create temporary table {name} on commit drop {like}"
            ))?;
            return Ok(name);
        };
        let (name, role) = (format!("{home}.{name}"), runner.role);
        conn.execute(&format!(
            "select {home}.quietly({} || {home}.sealing('{name}')
               || 'grant select, insert on {name} to ' || '{role}'::regrole)",
            literal(&format!("create unlogged table {name} {like};"))
        ))?;
        Ok(name)
    }
}
