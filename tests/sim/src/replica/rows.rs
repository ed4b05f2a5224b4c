//! Writes a table's rows beside the loader, as a sync or a user does.

use std::collections::BTreeMap;

use txferry_core::{Result, TargetTxnId};

use super::server::{Connection, Owner, Server, refused};
use crate::database::{Action, Operation, Refusal, Row};

/// Gives a table these rows in one transaction, which gives way over a lock. Returns how many
/// writes that took.
pub fn replace(connection: &Connection, table: u32, rows: &BTreeMap<u8, Row>) -> Result<usize> {
    connection.call(|server| {
        let txn = server.begin(Owner::Worker);
        let written = write_differences(server, txn, table, rows);
        if written.is_ok() {
            server.commit(txn)?;
        }
        server.open.remove(&txn);
        written
    })
}

fn write_differences(
    server: &mut Server,
    txn: TargetTxnId,
    table: u32,
    rows: &BTreeMap<u8, Row>,
) -> Result<usize> {
    let mut seen = server.seen_by(txn)?;
    let held = &seen
        .tables
        .get(&table)
        .ok_or(refused(Refusal::Schema))?
        .rows;
    let deletes = lacking(held, rows).map(|row| (Some(row), None));
    let inserts = lacking(rows, held).map(|row| (None, Some(row)));
    let writes: Vec<_> = deletes.chain(inserts).collect();
    let count = writes.len();
    for (old, new) in writes {
        let action = Action::Write { old, new };
        server.run(txn, &mut seen, Operation { table, action })?;
    }
    Ok(count)
}

/// Those of `rows` that `others` does not have.
fn lacking(rows: &BTreeMap<u8, Row>, others: &BTreeMap<u8, Row>) -> impl Iterator<Item = Row> {
    let is_lacking = |row: &&Row| others.get(&row.id) != Some(row);
    rows.values().filter(is_lacking).cloned()
}
