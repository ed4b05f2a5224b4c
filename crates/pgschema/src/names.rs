//! The objects that a user names to `skip` or `resync`, and what goes with them.

use std::collections::BTreeSet;

use txferry_core::ObjectId;

use crate::record::{Def, Refresh};
use crate::{Change, Record, Schema};

impl Schema {
    /// An object's name, as messages give it.
    pub fn name(&self, id: ObjectId) -> Option<String> {
        self.path(id).map(|path| path.to_string())
    }

    /// The objects of exactly this name. A function's overloads share one.
    pub fn named(&self, name: &str) -> BTreeSet<ObjectId> {
        let has_name = |id: &ObjectId| self.name(*id).is_some_and(|own| own == name);
        self.records().map(Record::id).filter(has_name).collect()
    }

    /// The names of the objects among `all` that this schema lacks.
    pub fn names_left_out(&self, all: &[Record]) -> BTreeSet<String> {
        let all = Schema::new(all.iter().cloned(), Default::default());
        let ids = all.records().map(Record::id);
        let left_out = ids.filter(|id| self.get(*id).is_none());
        left_out.filter_map(|id| all.name(id)).collect()
    }

    /// The names that a user may mean, who can quote a name or leave its schema out.
    pub fn meanings(&self, typed: &str) -> BTreeSet<String> {
        if !self.named(typed).is_empty() {
            return BTreeSet::from([typed.to_owned()]);
        }
        let unquoted = typed.replace('"', "");
        let mut meanings = BTreeSet::new();
        for record in self.records() {
            let name = self.name(record.id).unwrap_or_default();
            if name == unquoted || record.name == unquoted || self.name_of(record) == typed {
                meanings.insert(name);
            }
        }
        meanings
    }

    /// These objects, and all that cannot exist without them.
    pub fn dependents(&self, ids: impl IntoIterator<Item = ObjectId>) -> BTreeSet<ObjectId> {
        spread(ids, |id| self.referrers(id).map(Record::id).collect())
    }

    /// These objects, and all that they cannot exist without.
    pub fn requirements(&self, ids: impl IntoIterator<Item = ObjectId>) -> BTreeSet<ObjectId> {
        let mut found = spread(ids, |id| {
            self.get(id)
                .into_iter()
                .flat_map(Record::references)
                .collect()
        });
        found.retain(|id| self.get(*id).is_some());
        found
    }

    #[must_use]
    pub fn without(&self, ids: &BTreeSet<ObjectId>) -> Schema {
        let mut rest = self.clone();
        for id in ids {
            rest.remove(*id);
        }
        rest
    }

    /// The schema with the records that a command puts, so that its objects can be named before it
    /// is applied.
    #[must_use]
    pub fn previewing(&self, changes: &[Change]) -> Schema {
        let mut preview = self.clone();
        for change in changes {
            if let Change::Put { record, .. } = change {
                preview.insert(record.clone());
            }
        }
        preview
    }

    /// The objects that a table's stored values and its name depend on: itself, its schema, its
    /// parents and its columns' types.
    pub fn layout_of(&self, table: ObjectId) -> BTreeSet<ObjectId> {
        let records = self
            .lineage(table)
            .into_iter()
            .chain(self.types_within(table));
        records
            .flat_map(|record| record.schema.into_iter().chain([record.id]))
            .collect()
    }

    /// Whether a table has gained a column with values since `before`, or one of its columns another type.
    pub fn has_new_values(&self, before: &Schema, table: ObjectId) -> bool {
        let [old, new] = [before, self].map(|schema| schema.get(table).and_then(Record::relation));
        let (Some(old), Some(new)) = (old, new) else {
            return false;
        };
        new.live().any(|column| match old.column(column.attnum) {
            Some(known) => known.type_key.0 != column.type_key.0,
            None => column.missing.is_some(),
        })
    }

    /// The materialized views that have rows.
    pub fn populated_views(&self) -> impl Iterator<Item = ObjectId> {
        let is_populated = |record: &&Record| {
            let relation = record.relation();
            relation.is_some_and(|relation| relation.relkind == 'm' && relation.populated)
        };
        self.records().filter(is_populated).map(Record::id)
    }
}

impl Record {
    /// The OID and the modifier of a column's type on the source.
    pub fn column_type(&self, attnum: i16) -> Option<(u32, i32)> {
        let (oid, modifier, _) = self.relation()?.column(attnum)?.type_key;
        Some((oid, modifier))
    }

    /// Whether two records' tables have the same columns, types and key, if they are of tables.
    pub fn has_layout_of(&self, other: &Record) -> bool {
        let table = self.table();
        let mut columns = table.iter().flat_map(|table| &table.columns);
        table == other.table()
            && columns.all(|it| self.column_type(it.attnum) == other.column_type(it.attnum))
    }

    /// The record that a REFRESH of this materialized view would send, without a digest.
    #[must_use]
    pub fn refreshed(&self, time_zone: &str) -> Record {
        let mut record = self.clone();
        if let Def::Relation(view) = &mut record.def {
            view.refresh = Some(Refresh {
                digest: None,
                time_zone: time_zone.to_owned(),
            });
        }
        record
    }

    /// Whether it is an index that refuses equal rows.
    pub fn is_unique_index(&self) -> bool {
        self.index().is_some_and(|index| {
            matches!(index.constraint, Some('p' | 'u')) || index.sql.starts_with("CREATE UNIQUE")
        })
    }

    /// The objects that it cannot exist without.
    pub fn requires(&self) -> impl Iterator<Item = ObjectId> {
        self.references()
    }

    /// Whether one database could not hold both, for their names.
    pub fn is_namesake_of(&self, other: &Record) -> bool {
        let is_in_one_place = self.keyword == "EXTENSION"
            || (self.schema, self.parent) == (other.schema, other.parent);
        (&self.keyword, &self.name, &self.suffix) == (&other.keyword, &other.name, &other.suffix)
            && is_in_one_place
    }

    /// The table or domain that it is a part of, or the table that owns it if it is a sequence.
    pub fn whole(&self) -> Option<ObjectId> {
        let owner = || Some(self.sequence()?.owned_by?.0);
        self.parent.or_else(owner)
    }
}

fn spread(
    ids: impl IntoIterator<Item = ObjectId>,
    next: impl Fn(ObjectId) -> Vec<ObjectId>,
) -> BTreeSet<ObjectId> {
    let mut found = BTreeSet::from_iter(ids);
    let mut waiting = Vec::from_iter(found.iter().copied());
    while let Some(id) = waiting.pop() {
        waiting.extend(next(id).into_iter().filter(|other| found.insert(*other)));
    }
    found
}
