//! Keeps what a scope leaves out from the log and from dumps.
//!
//! A publication may hold more tables than a scope, and the triggers send the DDL of all. So the
//! translator passes everything through a screen.
//!
//! Invariant: the screen knows every object that a target may hold, and never forgets one. All that
//! concerns those goes through. So DDL that is later rolled back can let too much through, and never
//! too little.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use txferry_core::event::Kind;
use txferry_core::{ObjectId, ObjectPath, Result, Scope};
use txferry_log::Log;
use txferry_pgschema::{Change, Schema, withhold};

use crate::cursor::Cursor;

/// The objects that have gone through a screen.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Passed {
    /// Their definitions go through.
    pub objects: BTreeSet<ObjectId>,
    /// Their rows go through too.
    pub tables: BTreeSet<ObjectId>,
    /// Tables whose own names are in scope, and that are partitions of an excluded table.
    pub excluded_partitions: BTreeSet<ObjectId>,
}

impl Passed {
    pub fn add_schema(&mut self, schema: &Schema) {
        self.objects
            .extend(schema.records().map(|record| record.id()));
        self.tables.extend(schema.tables());
    }

    /// Adds objects of which only the ids are known.
    pub fn add_ids(&mut self, ids: impl IntoIterator<Item = ObjectId>) {
        for id in ids {
            self.objects.insert(id);
            self.tables.insert(id);
        }
    }

    /// It only grows, so an equal size means equal contents.
    pub fn size(&self) -> usize {
        self.objects.len() + self.tables.len() + self.excluded_partitions.len()
    }

    /// Adds the objects that a log defines.
    pub fn add_log(&mut self, log: &Log) -> Result<()> {
        Cursor::new(log).read_all(log.first_id().0..log.next_id().0, |_, event| {
            if event.kind == Kind::Alter {
                self.add_ids([event.object]);
            }
            Ok(())
        })
    }
}

pub struct Screen {
    scope: Scope,
    passed: Passed,
    /// The tables that the source has last described under a name outside the scope.
    named_outside: BTreeSet<ObjectId>,
}

impl Screen {
    pub fn new(scope: Scope, passed: Passed) -> Self {
        Self {
            scope,
            passed,
            named_outside: BTreeSet::new(),
        }
    }

    pub fn passed(&self) -> &Passed {
        &self.passed
    }

    /// Takes note of the name under which a table's rows are about to arrive.
    pub fn describe(&mut self, table: ObjectId, path: &ObjectPath) {
        if self.scope.contains(path) {
            self.named_outside.remove(&table);
        } else {
            self.named_outside.insert(table);
        }
    }

    /// The rows of CREATE TABLE AS come before their table's definition, so an unknown table's go
    /// by its name.
    #[inline]
    pub fn passes_rows(&self, table: ObjectId) -> bool {
        self.passed.tables.contains(&table)
            || !(self.named_outside.contains(&table)
                || self.passed.excluded_partitions.contains(&table))
    }

    /// A table is reloaded only after its definition has been sent.
    pub fn passes_reload(&self, table: ObjectId) -> bool {
        self.passed.tables.contains(&table)
    }

    pub fn passes_object(&self, id: ObjectId) -> bool {
        self.passed.objects.contains(&id)
    }

    /// Takes out of a command what no target needs.
    pub fn command(&mut self, changes: &mut Vec<Change>) {
        let tables = withhold(changes, &self.scope, &self.passed.objects);
        self.passed.objects.extend(changes.iter().map(Change::id));
        self.passed.tables.extend(tables.in_scope);
        self.passed
            .excluded_partitions
            .extend(tables.excluded_partitions);
    }
}
