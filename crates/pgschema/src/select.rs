//! Which records a scope carries.
//!
//! - A relation is in scope by its own name, or by that of a table which it is a partition of. An
//!   exclusion wins.
//! - Any other object is in scope if its whole schema is, and one without a schema if no policy
//!   narrows the database.
//! - A table in scope is always carried, and brings whatever it needs, even an empty parent table.
//! - Anything else is carried unless it needs a relation that is not. It brings the types and
//!   functions that it needs.

use std::collections::{BTreeMap, BTreeSet};

use txferry_core::{ObjectId, ObjectPath, Policy};

use crate::advance::Delta;
use crate::record::Def;
use crate::{Record, Schema};

struct Selection<'a> {
    schema: &'a Schema,
    /// Each record that is carried, and whether only because another needs it.
    carried: BTreeMap<ObjectId, bool>,
}

impl Schema {
    /// Forgets the records that are not carried.
    pub(crate) fn apply_scope(&mut self, delta: &mut Delta) {
        if self.settings.scope.is_everything() {
            return;
        }
        let all = self.clone();
        let (carried, left_out) = Selection::of(&all);
        for record in all.records() {
            match carried.get(&record.id) {
                Some(brought) if *brought == record.brought => continue,
                Some(brought) => self.insert(Record {
                    brought: *brought,
                    ..record.clone()
                }),
                None => self.remove(record.id),
            }
            delta.touched.insert(record.id);
        }
        delta.warnings.extend(left_out);
    }

    /// Why each object that is in scope by name would not be carried.
    pub(crate) fn left_out(&self) -> Vec<String> {
        Selection::of(self).1
    }

    /// Whether another replication into the same database may hold this object too, and change it
    /// first.
    pub(crate) fn is_shared(&self, record: &Record) -> bool {
        let owner = record
            .sequence()
            .and_then(|sequence| sequence.owned_by)
            .map(|(table, _)| table);
        let whole = record
            .parent
            .or(owner)
            .and_then(|id| self.get(id))
            .unwrap_or(record);
        !self.settings.scope.include.is_empty() && (whole.brought || !is_relation(whole))
    }

    pub(crate) fn in_scope(&self, record: &Record) -> bool {
        let scope = &self.settings.scope;
        let paths: Vec<ObjectPath> = match (&record.def, self.schema_name(record)) {
            (Def::Schema, _) => return scope.contains(&ObjectPath::db(&record.name)),
            (_, None) => return scope.include.is_empty(),
            (Def::Sequence(sequence), _) if sequence.owned_by.is_some() => {
                return sequence
                    .owned_by
                    .and_then(|(table, _)| self.get(table))
                    .is_some_and(|t| self.in_scope(t));
            }
            _ if is_relation(record) || record.sequence().is_some() => {
                let above = |table: &Record| {
                    let parents = table
                        .relation()
                        .filter(|r| r.bound.is_some())
                        .into_iter()
                        .flat_map(|r| &r.parents);
                    parents.filter_map(|parent| self.get(*parent)).collect()
                };
                self.closure(record.id, above)
                    .into_iter()
                    .filter_map(|table| self.path(table.id))
                    .collect()
            }
            (_, Some(schema)) => vec![ObjectPath::db(schema)],
        };
        let covers = |policy: &Policy| paths.iter().any(|path| policy.covers(path));
        (scope.include.is_empty() || scope.include.iter().any(covers))
            && !scope.exclude.iter().any(covers)
    }
}

pub(crate) fn is_relation(record: &Record) -> bool {
    record.relkind().is_some_and(|relkind| relkind != 'c')
}

impl<'a> Selection<'a> {
    fn of(schema: &'a Schema) -> (BTreeMap<ObjectId, bool>, Vec<String>) {
        let mut selection = Selection {
            schema,
            carried: BTreeMap::new(),
        };
        let wanted = schema
            .records()
            .filter(|record| record.parent.is_none() && schema.in_scope(record));
        let (tables, others): (Vec<&Record>, Vec<&Record>) = wanted.partition(|record| {
            record
                .relation()
                .is_some_and(|relation| relation.is_table())
        });
        selection
            .carried
            .extend(tables.iter().map(|table| (table.id, false)));
        for table in &tables {
            selection.bring_needs(table);
        }

        let in_scope: BTreeSet<ObjectId> = tables
            .iter()
            .chain(&others)
            .map(|record| record.id)
            .collect();
        let mut left_out = Vec::new();
        let mut offer = |selection: &mut Selection<'a>, record: &'a Record, brought: bool| {
            if selection.is_satisfied(record, &in_scope) {
                selection.carried.insert(record.id, brought);
                selection.bring_needs(record);
            } else if !brought && !selection.carried.contains_key(&record.id) {
                let keyword = record.keyword.to_lowercase();
                let path = schema.path(record.id).unwrap_or_default();
                left_out.push(format!(
                    "{keyword} {path} is not carried: it needs a relation outside the policy"
                ));
            }
        };
        for record in others {
            offer(&mut selection, record, false);
        }
        // What was brought once stays, so that it is dropped when the source drops it.
        for record in schema
            .records()
            .filter(|r| r.brought && r.parent.is_none() && !in_scope.contains(&r.id))
        {
            if !is_relation(record) {
                offer(&mut selection, record, true);
            }
        }
        for part in schema.records() {
            let whole = part
                .parent
                .and_then(|parent| Some((schema.get(parent)?, *selection.carried.get(&parent)?)));
            if whole.is_some_and(|(whole, brought)| !brought || !is_relation(whole)) {
                offer(&mut selection, part, false);
            }
        }
        (selection.carried, left_out)
    }

    fn bring_needs(&mut self, record: &'a Record) {
        let mut waiting = vec![record];
        while let Some(record) = waiting.pop() {
            for id in record.prerequisites().chain(record.uses.iter().copied()) {
                if let Some(needed) = self
                    .schema
                    .get(id)
                    .filter(|_| !self.carried.contains_key(&id))
                {
                    self.carried.insert(id, true);
                    waiting.push(needed);
                    waiting.extend(self.schema.parts(id).filter(|_| needed.keyword == "DOMAIN"));
                }
            }
        }
    }

    fn is_satisfied(&self, record: &Record, in_scope: &BTreeSet<ObjectId>) -> bool {
        if let Some(key) = record.foreign_key() {
            return in_scope.contains(&key.table);
        }
        let wants = |record: &Record| {
            record
                .needs
                .iter()
                .chain(&record.uses)
                .copied()
                .collect::<Vec<_>>()
        };
        let open = |id: &ObjectId| !self.carried.contains_key(id);
        let next = |record: &Record| {
            wants(record)
                .into_iter()
                .filter(open)
                .filter_map(|id| self.schema.get(id))
                .collect()
        };
        let available = |id: ObjectId| match self.schema.get(id) {
            Some(needed) => !is_relation(needed) || in_scope.contains(&id),
            None => id.0 > u64::from(u32::MAX),
        };
        self.schema
            .closure(record.id, next)
            .into_iter()
            .flat_map(wants)
            .filter(open)
            .all(available)
    }
}
