//! Gives tables their constraints. A whole metastore shares their names, so all that must go are
//! dropped before any is added.

use txferry_core::Result;

use super::tables::DefinedTable;
use super::{Applier, adapt};
use crate::metastore::exception;
use crate::model::{Constraint, TableName};

impl Applier<'_> {
    pub(super) fn define_constraints(&mut self, tables: &[DefinedTable<'_>]) -> Result<()> {
        let mut extra = Vec::new();
        let mut missing = Vec::new();
        for table in tables {
            let Some(wanted) = self.wanted_constraints(table) else {
                continue;
            };
            let found = if table.is_new {
                Vec::new()
            } else {
                self.metastore.constraints(&table.name)?
            };
            for constraint in &found {
                // A foreign key from someone else's table is not this replication's to drop.
                if self.is_replicated(&constraint.table) && !wanted.contains(constraint) {
                    extra.push(constraint.clone());
                }
            }
            missing.extend(wanted.into_iter().filter(|it| !found.contains(it)));
        }
        for constraint in in_order_of_adding(extra).iter().rev() {
            self.metastore.drop_constraint(constraint)?;
        }
        for constraint in &in_order_of_adding(missing) {
            self.add_constraint(constraint)?;
        }
        Ok(())
    }

    /// The constraints that a table must have on the target, or `None` if they have not changed.
    fn wanted_constraints(&self, table: &DefinedTable<'_>) -> Option<Vec<Constraint>> {
        let Some(on_source) = &table.content.constraints else {
            return table.old_constraints.clone();
        };
        let mut wanted = Vec::new();
        for constraint in on_source {
            if let Some(adapted) = adapt::constraint(constraint, self.selection) {
                wanted.push(adapted);
            } else if constraint.table == table.image.name {
                tracing::warn!(
                    "the foreign key {} of {} is not carried: it leads out of the policy",
                    constraint.name,
                    constraint.table
                );
            }
        }
        Some(wanted)
    }

    /// Whether a table of the target is in the policies.
    fn is_replicated(&self, name: &TableName) -> bool {
        let on_source = self.selection.on_source(name);
        on_source.is_some_and(|name| self.selection.contains(&name))
    }

    fn add_constraint(&mut self, constraint: &Constraint) -> Result<()> {
        let Constraint { name, table, .. } = constraint;
        if let Some(parent) = &constraint.parent
            && parent != table
            && self.metastore.tables([parent, table])?.len() < 2
        {
            // The key's other table is newer than this batch, and will bring the key along.
            return Ok(());
        }
        let Err(error) = self.metastore.add_constraint(constraint) else {
            return Ok(());
        };
        let is_refused_foreign_key = constraint.parent.is_some() && exception::is_declared(&error);
        if is_refused_foreign_key || exception::is_constraint_name_taken(&error) {
            tracing::warn!("the constraint {name} of {table} is not carried: {error}");
            return Ok(());
        }
        Err(error)
    }
}

/// Sorts foreign keys last, and removes the repeats that come from both of a key's tables.
fn in_order_of_adding(mut constraints: Vec<Constraint>) -> Vec<Constraint> {
    constraints.sort_by(|a, b| (a.kind, &a.table, &a.name).cmp(&(b.kind, &b.table, &b.name)));
    constraints.dedup();
    constraints
}
