//! The records that a target holds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rpds::{RedBlackTreeMapSync, RedBlackTreeSetSync};
use serde::{Deserialize, Serialize};
use txferry_core::{ObjectId, ObjectPath, Scope};
use txferry_pgwire::ident;

use crate::Record;
use crate::record::{Attribute, Column, Def};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roles {
    /// Objects belong to the role that loads them.
    pub no_owner: bool,
    /// The target's name for each source role that has another.
    pub map: BTreeMap<String, String>,
}

impl Roles {
    pub fn on_target<'a>(&'a self, role: &'a str) -> &'a str {
        self.map.get(role).map_or(role, String::as_str)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub scope: Scope,
    pub roles: Roles,
    /// Major versions.
    pub source_version: u32,
    pub target_version: u32,
    /// The target's schema is its owner's, so no DDL is made for it.
    pub rows_only: bool,
    /// A role that the target lacks is made there.
    pub carries_roles: bool,
}

/// One statement for the target.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ddl {
    pub sql: String,
    /// The name of the object that it is for, as `skip` takes it.
    pub object: Option<String>,
}

impl From<String> for Ddl {
    fn from(sql: String) -> Self {
        Self { sql, object: None }
    }
}

/// The DDL of a first copy.
#[derive(Clone, Debug, Default)]
pub struct FirstCopy {
    /// The schemas, the extensions, and the tables that
    /// [configure](Schema::configures_extension) those. The rows of these tables come next.
    pub extensions: Vec<Ddl>,
    pub before_rows: Vec<Ddl>,
    /// Groups that may run in parallel.
    pub indexes: Vec<Vec<Ddl>>,
    /// The remaining objects that a value can name.
    pub after_indexes: Vec<Ddl>,
    /// Constraints, triggers, privileges and refreshes, which wait for the rows of every table.
    pub after_rows: Vec<Ddl>,
}

/// What one command comes to on the target.
#[derive(Clone, Debug, Default)]
pub struct SchemaUpdate {
    pub statements: Vec<Ddl>,
    /// The records that changed, or with `None` went.
    pub stored: Vec<(ObjectId, Option<Record>)>,
    pub warnings: Vec<String>,
}

/// Cheap to clone.
#[derive(Clone, Debug)]
pub struct Schema {
    pub(crate) records: RedBlackTreeMapSync<ObjectId, Record>,
    /// Each object, with each record that refers to it.
    pub(crate) referrers: RedBlackTreeSetSync<(ObjectId, ObjectId)>,
    /// Tables that are empty until their rows arrive later in this batch.
    pub(crate) emptied: RedBlackTreeSetSync<ObjectId>,
    /// Tables that are empty until a later reload.
    pub(crate) needs_sync: RedBlackTreeSetSync<ObjectId>,
    /// The first identity of each object that the source has rebuilt under a new OID, for the
    /// nullifier.
    pub(crate) first_ids: RedBlackTreeMapSync<ObjectId, ObjectId>,
    pub(crate) settings: Arc<Settings>,
}

/// No objects have these identities. The records of one kind refer to each, so that they can be
/// found.
pub(crate) const DEFAULT_PRIVILEGES: ObjectId = ObjectId(u64::MAX);
pub(crate) const EVENT_TRIGGERS: ObjectId = ObjectId(u64::MAX - 1);

fn links(record: &Record) -> impl Iterator<Item = (ObjectId, ObjectId)> {
    let listed = match record.keyword.as_str() {
        "DEFAULT PRIVILEGES" => Some(DEFAULT_PRIVILEGES),
        "EVENT TRIGGER" => Some(EVENT_TRIGGERS),
        _ => None,
    };
    record
        .references()
        .chain(listed)
        .map(|other| (other, record.id))
}

impl Schema {
    pub(crate) fn empty(settings: Arc<Settings>) -> Schema {
        let (records, referrers, emptied, needs_sync, first_ids) = Default::default();
        Schema {
            records,
            referrers,
            emptied,
            needs_sync,
            first_ids,
            settings,
        }
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn get(&self, id: ObjectId) -> Option<&Record> {
        self.records.get(&id)
    }

    /// The table with this id, if the object is one.
    pub fn table(&self, id: ObjectId) -> Option<crate::Table> {
        self.get(id).and_then(Record::table)
    }

    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.records.values()
    }

    /// The tables whose rows are carried, and the unlogged ones.
    pub fn tables(&self) -> impl Iterator<Item = ObjectId> {
        self.records()
            .filter(|record| record.relkind() == Some('r') && !record.brought)
            .map(Record::id)
    }

    pub fn sequences(&self) -> impl Iterator<Item = ObjectId> {
        self.records()
            .filter(|record| record.sequence().is_some())
            .map(Record::id)
    }

    /// The object's present name. A constraint, trigger, rule or policy is named under its table.
    pub fn path(&self, id: ObjectId) -> Option<ObjectPath> {
        let record = self.get(id)?;
        let name = if record.name.is_empty() {
            record.suffix.trim()
        } else {
            &record.name
        };
        Some(
            match (
                self.schema_name(record),
                record.parent.and_then(|parent| self.path(parent)),
            ) {
                (Some(schema), _) => ObjectPath::table(schema, name),
                (None, Some(table)) => ObjectPath {
                    partition: Some(name.to_owned()),
                    ..table
                },
                (None, None) => ObjectPath::db(name),
            },
        )
    }

    /// What messages call an object, such as "the index shop.by_name".
    pub fn label(&self, record: &Record) -> String {
        let path = self.path(record.id).unwrap_or_default();
        format!("the {} {path}", record.keyword.to_lowercase())
    }

    /// The object's present name, quoted and qualified.
    pub fn sql_name(&self, id: ObjectId) -> Option<String> {
        self.get(id).map(|record| self.name_of(record))
    }

    pub fn extensions_needed(&self) -> BTreeSet<String> {
        let extensions = self
            .records()
            .filter(|record| matches!(record.def, Def::Extension { .. }));
        extensions.map(|record| record.name.clone()).collect()
    }

    /// Whether the table has a column such as a `regclass`, whose values can only be read in once
    /// what they name exists.
    pub fn names_objects(&self, table: ObjectId) -> bool {
        let is_name = |column: &Attribute| {
            column.text_only && column.type_name.trim_start_matches('"').starts_with("reg")
        };
        let has_names = |record: &&Record| match (record.relation(), &record.def) {
            (Some(relation), _) => relation.live().any(is_name),
            (_, Def::Statement(domain)) => domain.sql.contains(" AS \"reg"),
            _ => false,
        };
        self.types_within(table).iter().any(has_names)
    }

    /// Whether a stored generated column of the table calls a user's function, which may read other
    /// tables.
    pub fn computes_with_functions(&self, table: ObjectId) -> bool {
        let Some(record) = self.get(table) else {
            return false;
        };
        record
            .relation()
            .is_some_and(|relation| relation.live().any(|column| column.generated.is_some()))
            && record
                .needs
                .iter()
                .filter_map(|id| self.get(*id))
                .any(|need| need.keyword == "ROUTINE")
    }

    /// Whether the table belongs to an extension, and can be made and filled before any of the
    /// user's objects. Those may need its rows, as a `geography` column needs PostGIS's
    /// `spatial_ref_sys`.
    pub fn configures_extension(&self, table: ObjectId) -> bool {
        let Some(record) = self.get(table).filter(|record| record.is_member()) else {
            return false;
        };
        let is_built_in = |column: &Column| column.member_type.is_some();
        let has_built_in_types = record
            .table()
            .is_some_and(|table| table.columns.iter().all(is_built_in));
        let mut referred = record.references().filter_map(|id| self.get(id));
        has_built_in_types
            && referred.all(|other| matches!(other.def, Def::Schema | Def::Extension { .. }))
            && !self.names_objects(table)
    }

    /// Whether this is the table of that name which belongs to the extension.
    pub fn is_extension_table(&self, id: ObjectId, extension: &str, table: &str) -> bool {
        let record = self
            .get(id)
            .filter(|record| record.name == table && record.table().is_some());
        record
            .and_then(|record| self.extension_of(record))
            .is_some_and(|found| found.name == extension)
    }

    pub(crate) fn insert(&mut self, record: Record) {
        self.remove(record.id);
        for link in links(&record) {
            self.referrers.insert_mut(link);
        }
        self.records.insert_mut(record.id, record);
    }

    pub(crate) fn remove(&mut self, id: ObjectId) {
        for link in self.records.get(&id).into_iter().flat_map(links) {
            self.referrers.remove_mut(&link);
        }
        self.records.remove_mut(&id);
    }

    pub(crate) fn referrers(&self, id: ObjectId) -> impl Iterator<Item = &Record> {
        self.referrers
            .range((id, ObjectId(0))..=(id, ObjectId(u64::MAX)))
            .filter_map(|(_, other)| self.get(*other))
    }

    /// A table's or a domain's indexes, constraints, triggers and so on.
    pub(crate) fn parts(&self, id: ObjectId) -> impl Iterator<Item = &Record> {
        self.referrers(id)
            .filter(move |record| record.parent == Some(id))
    }

    pub(crate) fn children(&self, table: ObjectId) -> impl Iterator<Item = &Record> {
        self.referrers(table)
            .filter(move |record| record.parents().contains(&table))
    }

    /// The table and all its descendants.
    pub fn family(&self, table: ObjectId) -> Vec<&Record> {
        self.closure(table, |record| self.children(record.id).collect())
    }

    /// The table and all its ancestors.
    pub(crate) fn lineage(&self, table: ObjectId) -> Vec<&Record> {
        self.closure(table, |record| {
            record
                .parents()
                .iter()
                .filter_map(|parent| self.get(*parent))
                .collect()
        })
    }

    /// What `next` leads to from an object, nearest first.
    pub(crate) fn closure<'a>(
        &'a self,
        id: ObjectId,
        next: impl Fn(&Record) -> Vec<&'a Record>,
    ) -> Vec<&'a Record> {
        let (mut found, mut seen): (Vec<&Record>, _) =
            (self.get(id).into_iter().collect(), BTreeSet::from([id]));
        let mut at = 0;
        while let Some(record) = found.get(at) {
            found.extend(
                next(record)
                    .into_iter()
                    .filter(|other| seen.insert(other.id)),
            );
            at += 1;
        }
        found
    }

    /// The part of a parent table that the server copies to this one's table.
    pub(crate) fn origin(&self, part: &Record) -> Option<&Record> {
        if part.check().is_none_or(|check| check.inherited == 0) {
            return self.get(part.from?);
        }
        let mut parts = self
            .get(part.parent?)?
            .parents()
            .iter()
            .flat_map(|parent| self.parts(*parent));
        parts.find(|other| other.check().is_some() && other.name == part.name)
    }

    /// A table or a type, and the types that its values are made of.
    pub(crate) fn types_within(&self, id: ObjectId) -> Vec<&Record> {
        self.closure(id, |record| {
            let needs = record.needs.iter().filter_map(|id| self.get(*id));
            needs
                .filter(|need| matches!(need.keyword.as_str(), "TYPE" | "DOMAIN" | "TABLE"))
                .collect()
        })
    }

    /// The extension that an object is a member of, or that the table is which it is a part of.
    pub(crate) fn extension_of(&self, record: &Record) -> Option<&Record> {
        let owner = record
            .sequence()
            .and_then(|sequence| sequence.owned_by)
            .map(|(table, _)| table);
        let of_whole = || self.get(record.parent.or(owner)?)?.extension;
        self.get(record.extension.or_else(of_whole)?)
    }

    pub(crate) fn schema_name<'a>(&'a self, record: &'a Record) -> Option<&'a str> {
        self.get(record.schema?)
            .map(|schema| schema.name.as_str())
            .or(record.schema_name.as_deref())
    }

    pub(crate) fn name_of(&self, record: &Record) -> String {
        let name = match record.keyword.as_str() {
            "OPERATOR" => record.name.clone(),
            _ if record.name.is_empty() => return String::new(),
            _ => ident(&record.name),
        };
        match self
            .schema_name(record)
            .filter(|_| record.keyword != "EXTENSION")
        {
            Some(schema) => format!("{}.{name}", ident(schema)),
            None => name,
        }
    }

    /// A constraint and its copies on the tables below.
    pub(crate) fn copies(&self, part: &Record) -> Vec<&Record> {
        self.closure(part.id, |part| {
            let below = part
                .parent
                .into_iter()
                .flat_map(|table| self.children(table))
                .flat_map(|t| self.parts(t.id));
            below
                .filter(|copy| {
                    copy.keyword == part.keyword
                        && self.origin(copy).map(Record::id) == Some(part.id)
                })
                .collect()
        })
    }
}
