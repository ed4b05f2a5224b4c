//! The tasks that put back the constraints of replaced tables, which no export holds.

use std::collections::BTreeMap;

use txferry_core::Result;

use super::Task;
use super::hiveql::{self, ident};
use super::plan::Planner;
use super::touched::{Cause, Life};
use crate::model::{CONSTRAINT_KINDS, Constraint, TABLE, TableName, column};
use crate::thrift::{Struct, Value};

impl Planner<'_> {
    /// A constraint waits while a later event redefines one of its tables, since the target may have
    /// its name elsewhere, or lack its parent. The batch of that event replaces the table again.
    pub(super) fn constraints(
        &mut self,
        replaced: &BTreeMap<&TableName, (&Life, &Struct)>,
    ) -> Result<Vec<Task>> {
        // Foreign keys come last, when the keys that they refer to are there.
        let mut statements: BTreeMap<_, BTreeMap<_, _>> = BTreeMap::new();
        for (name, (life, definition)) in replaced {
            for constraint in self.source.constraints(name)? {
                let is_settled =
                    |table: &_| self.selection.contains(table) && !self.later.redefines(table);
                if !constraint.all_tables(is_settled) {
                    continue;
                }
                let statement = self.add_constraint(&constraint, definition);
                let Constraint {
                    kind,
                    name,
                    table,
                    parent,
                    ..
                } = constraint;
                if !hiveql::is_intact(&statement) {
                    tracing::warn!(
                        "the constraint {name} of {table} is not carried: it cannot be in a statement"
                    );
                    continue;
                }
                let of_table = statements.entry((parent.is_some(), table)).or_default();
                of_table.insert((kind, name), (life.id, statement));
            }
        }
        let task = |((_, table), statements): ((_, TableName), BTreeMap<_, (u64, String)>)| {
            let id = statements
                .values()
                .map(|(id, _)| *id)
                .max()
                .unwrap_or_default();
            Task {
                target: statements.into_values().map(|(_, sql)| sql).collect(),
                ..Task::new(&Life::at(id, Cause::Alter), table.to_string())
            }
        };
        Ok(statements.into_iter().map(task).collect())
    }

    /// `table` is the definition of the constraint's table, unless it is a foreign key.
    fn add_constraint(&self, constraint: &Constraint, table: &Struct) -> String {
        let kind = &CONSTRAINT_KINDS[constraint.kind];
        // A row has the database, the table, the column, and then its place in the key or a value.
        let (column, detail) = (kind.db + 2, kind.db + 3);
        let mut rows = Vec::from_iter(&constraint.rows);
        rows.sort_by_key(|row| row.number(detail));
        let columns = |id| {
            hiveql::list(
                rows.iter()
                    .map(|row| ident(row.text(id).unwrap_or_default())),
            )
        };
        let text = |id| {
            rows.first()
                .and_then(|row| row.text(id))
                .unwrap_or_default()
        };
        let is = |id| {
            rows.first()
                .is_some_and(|row| row.get(id) == Some(&Value::Bool(true)))
        };
        let on_target = |name| hiveql::table(&self.selection.on_target(name));

        let definition = match (&constraint.parent, kind.keyword) {
            (Some(parent), _) => {
                let parents = columns(kind.parent_db.unwrap_or_default() + 2);
                format!(
                    "FOREIGN KEY {} REFERENCES {} {parents}",
                    columns(column),
                    on_target(parent)
                )
            }
            (_, "NOT NULL") => kind.keyword.to_owned(),
            (_, word @ ("DEFAULT" | "CHECK")) => format!("{word} {}", text(detail)),

            (_, key) => format!("{key} {}", columns(column)),
        };
        let enabled = kind.enabled;
        let traits = [
            if is(enabled) { "ENABLE" } else { "DISABLE" },
            if is(enabled + 1) {
                "VALIDATE"
            } else {
                "NOVALIDATE"
            },
            if is(enabled + 2) { "RELY" } else { "NORELY" },
        ];
        let clause = format!(
            "CONSTRAINT {} {definition} {}",
            ident(&constraint.name),
            traits.join(" ")
        );
        let mut own_columns = TABLE.columns(table).iter().filter_map(Value::as_struct);
        let own_column = own_columns
            .find(|it| it.text(column::NAME) == Some(text(column)))
            .filter(|_| ["NOT NULL", "DEFAULT", "CHECK"].contains(&kind.keyword));
        let change = match own_column.and_then(|it| it.text(column::TYPE)) {
            Some(kind) => format!("CHANGE COLUMN {0} {0} {kind}", ident(text(column))),
            None => "ADD".to_owned(),
        };
        format!(
            "ALTER TABLE {} {change} {clause}",
            on_target(&constraint.table)
        )
    }
}
