//! Tables that are empty until their rows arrive whole.
//!
//! The target has exactly its schema's objects, but for the constraints that an emptied table could
//! not satisfy: its foreign keys in both directions, and its NOT VALID constraints. Those are put
//! back when its rows are.

use std::collections::BTreeSet;

use rpds::RedBlackTreeSetSync;
use txferry_core::ObjectId;

use crate::advance::Delta;
use crate::record::Def;
use crate::{Record, Schema, render};

impl Schema {
    /// Empties a table that is about to arrive whole, and drops the constraints that stand in the
    /// way.
    ///
    /// A partition with a routing root is left for the caller to empty, since it may hold its
    /// siblings' rows.
    pub fn begin_sync(&mut self, table: ObjectId) -> Vec<String> {
        if self.get(table).is_none() {
            return Vec::new();
        }
        let before = Schema {
            emptied: RedBlackTreeSetSync::default(),
            needs_sync: RedBlackTreeSetSync::default(),
            ..self.clone()
        };
        self.emptied.insert_mut(table);
        let mut delta = Delta {
            touched: self.suspendable(table).collect(),
            ..Delta::default()
        };
        if self.routing_root(table).is_none() {
            delta.reloaded.insert(table);
        }
        render::statements(&before, self, &delta)
    }

    /// Puts back the constraints that wait for no other table's rows.
    pub fn end_sync(&mut self, table: ObjectId) -> Vec<String> {
        let mut before = self.clone();
        before.emptied.insert_mut(table);
        self.emptied.remove_mut(&table);
        self.needs_sync.remove_mut(&table);
        render::statements(
            &before,
            self,
            &Delta {
                touched: self.suspendable(table).collect(),
                ..Delta::default()
            },
        )
    }

    /// As [`Schema::end_sync`], where some of those constraints may exist already.
    pub fn restore_constraints(&mut self, table: ObjectId) -> Vec<String> {
        let all_present = Schema {
            needs_sync: RedBlackTreeSetSync::default(),
            ..self.clone()
        };
        let delta = Delta {
            touched: self.suspendable(table).collect(),
            ..Delta::default()
        };
        let mut statements = render::statements(&all_present, self, &delta);
        statements.extend(self.end_sync(table));
        statements
    }

    /// Puts back the constraints of emptied tables whose rows were nullified. To be called before
    /// each commit.
    pub fn finish_syncs(&mut self) -> Vec<String> {
        if self.emptied.is_empty() {
            return Vec::new();
        }
        let before = self.clone();
        self.emptied = RedBlackTreeSetSync::default();
        render::statements(
            &before,
            self,
            &Delta {
                touched: before.around_held_tables().collect(),
                ..Delta::default()
            },
        )
    }

    /// A table that needs a resync is empty until then, and lacks the constraints that the resync
    /// puts back.
    pub fn set_needs_sync(&mut self, table: ObjectId, needs_sync: bool) {
        if needs_sync {
            self.needs_sync.insert_mut(table);
        } else {
            self.needs_sync.remove_mut(&table);
        }
    }

    /// The other tables whose rows [`Schema::end_sync`] reads.
    pub fn sync_reads(&self, table: ObjectId) -> Vec<ObjectId> {
        let keys = self.suspendable(table).filter_map(|id| self.get(id));
        let ends = keys
            .filter_map(|record| Some([record.parent?, record.foreign_key()?.table]))
            .flatten();
        let tables: BTreeSet<ObjectId> = ends
            .flat_map(|end| self.family(end))
            .map(Record::id)
            .collect();
        tables.into_iter().filter(|other| *other != table).collect()
    }

    /// Whether the table, or one below it, is waiting for its rows.
    pub(crate) fn is_held(&self, table: ObjectId) -> bool {
        if self.children(table).next().is_none() {
            return self.emptied.contains(&table) || self.needs_sync.contains(&table);
        }
        let mut held = self.emptied.iter().chain(self.needs_sync.iter());
        held.any(|held| self.lineage(*held).iter().any(|record| record.id == table))
    }

    /// The schema without the constraints that are lifted at this moment.
    #[must_use]
    pub fn standing(&self) -> Schema {
        let lifted = self.around_held_tables();
        self.without(&lifted.filter(|id| self.present(*id).is_none()).collect())
    }

    /// The record, if its object exists on the target at this moment.
    pub(crate) fn present(&self, id: ObjectId) -> Option<&Record> {
        let record = self.get(id)?;
        let held = |part: &Record| part.parent.is_some_and(|table| self.is_held(table));
        let root = || {
            self.closure(id, |part| self.origin(part).into_iter().collect())
                .pop()
                .unwrap_or(record)
        };
        let suspended = match &record.def {
            _ if self.emptied.is_empty() && self.needs_sync.is_empty() => false,
            Def::ForeignKey(key) => held(root()) || self.is_held(key.table),
            Def::Check(check) if check.not_valid || check.borrowed => {
                root().check().is_some_and(|check| check.not_valid) && held(root())
            }
            _ => false,
        };
        (!suspended).then_some(record)
    }

    pub(crate) fn around_held_tables(&self) -> impl Iterator<Item = ObjectId> {
        self.emptied
            .iter()
            .chain(self.needs_sync.iter())
            .flat_map(|table| self.suspendable(*table))
    }

    /// The records that change on the target while a table waits for its rows.
    pub(crate) fn suspendable(&self, table: ObjectId) -> impl Iterator<Item = ObjectId> + use<> {
        let mut found = BTreeSet::new();
        for ancestor in self.lineage(table) {
            let columns = ancestor
                .relation()
                .into_iter()
                .flat_map(|relation| relation.live());
            if columns
                .filter_map(|column| column.not_null.as_ref())
                .any(|not_null| not_null.not_valid)
            {
                found.extend(self.family(ancestor.id).into_iter().map(Record::id));
            }
            for part in self.referrers(ancestor.id) {
                if part.foreign_key().is_some() || part.check().is_some_and(|check| check.not_valid)
                {
                    found.extend(self.copies(part).into_iter().map(Record::id));
                }
            }
        }
        found.into_iter()
    }
}
