//! Calls on constraints.

use std::collections::BTreeMap;

use txferry_core::Result;

use super::{Metastore, named};
use crate::model::{CATALOG, CONSTRAINT_KINDS, Constraint, ConstraintKind, TableName};
use crate::thrift::{Struct, Value, fields, json};

impl Metastore {
    /// A table's own constraints, and the foreign keys that refer to it. Their rows are sorted and
    /// name no catalog, so that those of two metastores can be compared.
    pub fn constraints(&mut self, table: &TableName) -> Result<Vec<Constraint>> {
        let mut found = BTreeMap::new();
        for (index, kind) in CONSTRAINT_KINDS.iter().enumerate() {
            for mut row in self.constraint_rows(kind, table)? {
                row.take(kind.catalog);
                let empty = constraint_of(index, &row);
                let key = (index, empty.name.clone(), empty.table.clone());
                let constraint = found.entry(key).or_insert(empty);
                if !constraint.rows.contains(&row) {
                    constraint.rows.push(row);
                    constraint.rows.sort_by_cached_key(json::encode);
                }
            }
        }
        Ok(found.into_values().collect())
    }

    fn constraint_rows(&mut self, kind: &ConstraintKind, table: &TableName) -> Result<Vec<Struct>> {
        let requests = match kind.parent_db {
            // One request finds the foreign keys to the table, and one finds those from it.
            Some(_) => vec![named(table), fields!(3 => &table.db, 4 => &table.table)],
            // A request starts with the same fields as the rows that it asks for.
            None if kind.db == 1 => vec![named(table)],
            None => vec![fields!(1 => CATALOG, 2 => &table.db, 3 => &table.table)],
        };
        let mut rows = Vec::new();
        for request in requests {
            rows.extend(self.request(kind.getter, request)?.take_children(1));
        }
        Ok(rows)
    }

    pub fn add_constraint(&mut self, constraint: &Constraint) -> Result<()> {
        let Some(kind) = CONSTRAINT_KINDS.get(constraint.kind) else {
            return Ok(());
        };
        let mut rows = constraint.rows.clone();
        for row in &mut rows {
            row.set(kind.catalog, CATALOG);
        }
        // A key's columns must go in order. In a row, the column's place in the key follows the
        // names of the database, the table and the column.
        rows.sort_by_key(|row| row.number(kind.db + 3));
        self.request(kind.adder, fields!(1 => Value::structs(rows)))?;
        Ok(())
    }

    pub fn drop_constraint(&mut self, constraint: &Constraint) -> Result<()> {
        let request = named(&constraint.table).with(3, &constraint.name);
        self.request("drop_constraint", request)?;
        Ok(())
    }
}

/// The constraint that a row belongs to, with no rows yet.
fn constraint_of(kind: usize, row: &Struct) -> Constraint {
    let ids = &CONSTRAINT_KINDS[kind];
    let text = |id| row.text(id).unwrap_or_default();
    let table_at = |db| TableName::new(text(db), text(db + 1));
    Constraint {
        kind,
        name: text(ids.name).to_owned(),
        table: table_at(ids.db),
        parent: ids.parent_db.map(table_at),
        rows: Vec::new(),
    }
}
