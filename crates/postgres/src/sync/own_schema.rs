//! What `--rows-only` asks of a target: for each table, one of that name which can hold its rows.

use std::collections::BTreeSet;

use txferry_core::{ObjectId, Result};
use txferry_pgschema::{Generated, Schema};
use txferry_pgwire::Conn;

use crate::server::columns;

/// Each of these tables that the target cannot take, by name, with the reason.
pub fn misfits(
    conn: &mut Conn,
    schema: &Schema,
    tables: impl IntoIterator<Item = ObjectId>,
) -> Result<Vec<(String, String)>> {
    let mut seen = BTreeSet::new();
    let mut misfits = Vec::new();
    for id in tables {
        let root = schema.routing_root(id).unwrap_or(id);
        let (Some(table), Some(name)) = (schema.table(id), schema.name(root)) else {
            continue;
        };
        if !seen.insert(root) {
            continue;
        }
        let Some(theirs) = columns::read(conn, &schema.sql_name(root).unwrap_or_default())? else {
            misfits.push((name, "the target lacks it".to_owned()));
            continue;
        };
        for column in &table.columns {
            let is_generated = column.generated != Generated::No;
            let reason = match columns::find(&theirs, &column.name) {
                None if !is_generated => "the target lacks its column",
                Some(other) if is_generated && !other.is_generated => {
                    "only the source generates its column"
                }
                Some(other) if other.is_generated && !is_generated => {
                    "only the target generates its column"
                }
                _ => continue,
            };
            misfits.push((name.clone(), format!("{reason} {}", column.name)));
        }
    }
    Ok(misfits)
}

/// The names of the target's tables that have rows. Every table must exist there.
pub fn tables_with_rows(conn: &mut Conn, schema: &Schema) -> Result<Vec<String>> {
    let mut names = BTreeSet::new();
    for id in schema.tables() {
        let from = schema.scan_name(id).unwrap_or_default();
        // An extension's script has filled its tables.
        let is_member = schema.get(id).is_some_and(|record| record.is_member());
        if !is_member
            && !conn
                .query(&format!("select from {from} limit 1"), &[])?
                .is_empty()
        {
            names.extend(schema.name(schema.routing_root(id).unwrap_or(id)));
        }
    }
    Ok(Vec::from_iter(names))
}
