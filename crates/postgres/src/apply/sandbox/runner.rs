//! Finds from the target's catalog whether a table's statements need the sandbox.

use std::collections::{BTreeMap, BTreeSet};

use txferry_core::{Error, Result};
use txferry_pgwire::Conn;
use txferry_pgwire::sqlstate::UNDEFINED_COLUMN;

/// What a statement does with a table's rows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    Reading,
    Writing,
}

/// A table as a statement names it.
#[derive(Clone, Copy)]
pub struct Scanned<'a> {
    /// Quoted and qualified.
    pub name: &'a str,
    pub with_partitions: bool,
}

impl Scanned<'_> {
    /// What follows FROM.
    pub fn from(self) -> String {
        let only = if self.with_partitions { "" } else { "only " };
        format!("{only}{}", self.name)
    }
}

/// The role as which the statements on one table must run.
pub struct Runner {
    pub(super) role: u32,
    pub(super) table: u32,
    pub(super) with_partitions: bool,
    /// The OIDs of the schemas that those statements may name, with commas between them.
    pub(super) schemas: String,
    types: BTreeMap<String, u32>,
}

impl Runner {
    /// Returns `None` if txferry's own role may run the statements. Needs the neutral
    /// `search_path`. The answer holds for as long as the caller has the table locked.
    pub fn find(conn: &mut Conn, table: Scanned, usage: Use) -> Result<Option<Self>> {
        let owners = query(conn, include_str!("owner.sql"), &[table.name])?;
        let Some(owner) = owners.first() else {
            return Ok(None);
        };
        let (oid, role) = (owner.text(0)?, owner.text(1)?);
        let flags = [table.with_partitions, usage == Use::Writing].map(|flag| flag.to_string());
        let params = [oid, &flags[0], role, &flags[1]];
        let answer = query(conn, include_str!("runs_code.sql"), &params)?;
        if answer.first().and_then(|row| row.opt(0)) == Some("f") {
            return Ok(None);
        }
        let mut types = BTreeMap::new();
        let mut schemas = BTreeSet::new();
        let columns = conn.query(include_str!("columns.sql"), &[oid])?;
        for column in &columns {
            types.insert(column.text(0)?.to_owned(), column.parse(1)?);
            schemas.extend(column.text(2)?.split(','));
        }
        Ok(Some(Self {
            role: owner.parse(1)?,
            table: owner.parse(0)?,
            with_partitions: table.with_partitions,
            schemas: Vec::from_iter(schemas).join(","),
            types,
        }))
    }

    /// The OID of a column's type.
    pub fn type_of(&self, column: &str) -> Result<u32> {
        self.types.get(column).copied().ok_or_else(|| {
            Error::failed(format!("the target lacks the column {column:?}"))
                .with_code(UNDEFINED_COLUMN)
        })
    }
}

/// These queries take longer to plan than to run, so they are kept prepared.
fn query(conn: &mut Conn, sql: &str, params: &[&str]) -> Result<Vec<txferry_pgwire::Row>> {
    let encoded = Vec::from_iter(params.iter().map(|param| txferry_pgwire::encode(param)));
    let params = Vec::from_iter(encoded.iter().map(|param| Some(&**param)));
    conn.queue_prepared_text(sql, &params)?;
    Ok(conn.finish()?.pop().unwrap_or_default().rows)
}
