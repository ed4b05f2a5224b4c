//! Changes to the target's objects, under the target's own identities.

use std::collections::BTreeSet;

use txferry_core::ObjectId;

use crate::advance::Delta;
use crate::{Ddl, Record, Schema, render};

/// The target's schema as it is about to be.
pub(super) struct Draft {
    /// What the DDL so far leads to.
    settled: Schema,
    schema: Schema,
    touched: BTreeSet<ObjectId>,
    /// The objects that may be dropped. Any other is the target's own.
    ours: BTreeSet<ObjectId>,
    statements: Vec<Ddl>,
}

impl Draft {
    pub fn new(target: &Schema, ours: BTreeSet<ObjectId>) -> Self {
        let mut schema = target.clone();
        // The renderer would silence them, and the target's own are to see what is done.
        for record in target.records() {
            if record.keyword == "EVENT TRIGGER" && !ours.contains(&record.id) {
                schema.remove(record.id);
            }
        }
        Self {
            settled: schema.clone(),
            schema,
            touched: BTreeSet::new(),
            ours,
            statements: Vec::new(),
        }
    }

    pub fn schema(&self) -> &Schema {
        &self.schema
    }

    pub fn get(&self, id: ObjectId) -> Option<&Record> {
        self.schema.get(id)
    }

    pub fn dependents(&self, id: ObjectId) -> BTreeSet<ObjectId> {
        // A check goes with the copies that its table's children have only by inheritance.
        let check = self.get(id).filter(|record| record.check().is_some());
        let copies = check
            .into_iter()
            .flat_map(|check| self.schema.copies(check));
        let borrowed = copies.filter(|copy| copy.check().is_some_and(|check| check.borrowed));
        self.schema.dependents(borrowed.map(Record::id).chain([id]))
    }

    pub fn put(&mut self, record: Record) {
        if self.get(record.id) != Some(&record) {
            self.touched.insert(record.id);
            self.schema.insert(record);
        }
    }

    /// Drops an object with its dependents, unless one of them is the target's own. The error names
    /// that one.
    pub fn remove(&mut self, id: ObjectId) -> Result<(), String> {
        let going = self.dependents(id);
        let is_own = |record: &&Record| {
            let goes_with_extension = record.extension.is_some_and(|id| going.contains(&id));
            !self.ours.contains(&record.id) && !goes_with_extension
        };
        if let Some(own) = going.iter().filter_map(|id| self.get(*id)).find(is_own) {
            return Err(self.schema.label(own));
        }
        for id in going {
            // An identity column's sequence is dropped by altering its table.
            let whole = self.get(id).and_then(Record::whole);
            self.touched.extend(whole.into_iter().chain([id]));
            self.schema.remove(id);
        }
        Ok(())
    }

    /// Whether dropping the object would drop a table that is not among `doomed`.
    pub fn holds_a_table(&self, id: ObjectId, doomed: &BTreeSet<ObjectId>) -> bool {
        let is_table = |id: &ObjectId| {
            let relation = self.get(*id).and_then(Record::relation);
            relation.is_some_and(|relation| relation.is_table())
        };
        self.dependents(id).difference(doomed).any(is_table)
    }

    /// Drops, as far as it may, the views, triggers and the like that would keep a table's columns
    /// from being dropped or retyped. They are made again later.
    pub fn remove_users(&mut self, table: ObjectId) {
        let is_in_the_way = |user: &&Record| {
            matches!(
                user.keyword.as_str(),
                "VIEW" | "MATERIALIZED VIEW" | "RULE" | "TRIGGER" | "POLICY" | "ROUTINE"
            )
        };
        let users = self.schema.referrers(table).filter(is_in_the_way);
        for user in users.map(Record::id).collect::<Vec<_>>() {
            if !self.holds_a_table(user, &BTreeSet::new()) {
                let _stays_if_needed = self.remove(user);
            }
        }
    }

    /// Drops, as far as it may, a partitioned table's indexes that some partition lacks. A change of
    /// type would build those under names of the server's choosing.
    pub fn remove_incomplete_indexes(&mut self, table: ObjectId) {
        let schema = &self.schema;
        let is_incomplete = |index: &&Record| {
            index.index().is_some() && schema.copies(index).len() < schema.family(table).len()
        };
        let is_partitioned = self.get(table).and_then(Record::relkind) == Some('p');
        let indexes = schema
            .parts(table)
            .filter(|_| is_partitioned)
            .filter(is_incomplete);
        for index in indexes.map(Record::id).collect::<Vec<_>>() {
            let _stays_if_needed = self.remove(index);
        }
    }

    /// Makes the changes so far come before any later ones.
    pub fn settle(&mut self) {
        let delta = Delta {
            touched: std::mem::take(&mut self.touched),
            ..Delta::default()
        };
        self.statements
            .extend(render::ddl(&self.settled, &self.schema, &delta));
        self.settled = self.schema.clone();
    }

    pub fn ddl(mut self) -> Vec<Ddl> {
        self.settle();
        self.statements
    }
}
