//! DDL on a table whose rows are not the source's.
//!
//! A type, a constraint or a partition's bound holds for the source's rows, but perhaps not for
//! those that the target has. Such rows are about to be replaced anyway, so they are deleted.

use std::collections::BTreeSet;

use txferry_core::ObjectId;

use super::{Phase, Planner, sql};
use crate::{Record, Schema};

impl Schema {
    /// The tables whose rows must fit DDL on this object.
    pub fn tables_bound_by(&self, record: &Record) -> BTreeSet<ObjectId> {
        let is_default = |table: &&Record| {
            let bound = table
                .relation()
                .and_then(|relation| relation.bound.as_ref());
            bound.is_some_and(|bound| bound == "DEFAULT")
        };
        // A new partition must not take values that the default partition holds.
        let siblings = record.parents().iter().flat_map(|id| self.children(*id));
        let defaults = siblings.filter(is_default).map(Record::id);
        defaults
            .chain([record.parent.unwrap_or(record.id)])
            .flat_map(|table| self.family(table))
            .filter(|table| table.table().is_some())
            .map(Record::id)
            .collect()
    }
}

impl Planner<'_> {
    /// Whether a copy finds the table with rows that it must not delete, since they have values of
    /// the target's own.
    pub(super) fn keeps_misfits(&self, table: &Record) -> bool {
        let is_kept = |disposable: &BTreeSet<ObjectId>| {
            self.before.get(table.id).is_some() && !disposable.contains(&table.id)
        };
        self.is_first_copy && self.disposable.is_some_and(is_kept)
    }

    pub(super) fn emit_once_rows_fit(&mut self, table: &Record, statement: String) {
        if self.keeps_misfits(table) {
            self.emit_after_rows(Phase::Define, statement);
        } else {
            self.emit(Phase::Define, statement);
        }
    }

    /// The statement, which is tried again on empty tables if their rows do not fit it.
    pub(super) fn despite_misfits(&self, phase: Phase, statement: String) -> String {
        let (Some(disposable), Some(record)) = (self.disposable, self.subject) else {
            return statement;
        };
        // A first copy builds its indexes when the rows are right.
        let looks_at_rows =
            record.relation().is_some() || (record.index().is_some() && !self.is_first_copy);
        if !looks_at_rows || !matches!(phase, Phase::Define | Phase::Link) {
            return statement;
        }
        let deletes: String = (self.after.tables_bound_by(record))
            .intersection(disposable)
            .filter_map(|table| self.after.delete_rows(*table))
            .map(|delete| sql::execute(&delete))
            .collect();
        if deletes.is_empty() {
            return statement;
        }
        let run = sql::execute(&statement);
        sql::block(&format!(
            "{run} EXCEPTION WHEN data_exception OR integrity_constraint_violation \
             THEN {deletes} {run}"
        ))
    }
}
