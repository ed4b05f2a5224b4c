//! Compares two databases' schemas, by the DDL that would make each object.

mod locale;
mod pairs;
mod text;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use txferry_core::ObjectPath;

pub(crate) use self::pairs::are_same_text;
use self::text::{Word, are_alike, essence, excerpt};
use txferry_core::ObjectId;

use crate::record::Def;
use crate::{Record, Roles, Schema, Settings, render};

const EXTRA: &str = "only the target has it";

/// One object of one database.
struct Described<'a> {
    record: &'a Record,
    /// What a difference calls it.
    name: String,
    statements: Vec<String>,
    /// The name of the extension that it, or the table that it is a part of, belongs to.
    extension: Option<&'a str>,
}

impl Schema {
    /// The objects that `target` has already, and that a first copy would stumble on or its undoing
    /// would drop.
    pub fn clashes(&self, target: &Schema) -> Vec<ObjectPath> {
        let key = |schema: &Schema, record: &Record| {
            let is_made = match record.def {
                Def::Schema | Def::Extension { .. } | Def::DefaultPrivileges { .. } => false,
                _ => record.parent.is_none() || record.schema.is_some(),
            };
            let names_a_type = matches!(
                record.def,
                Def::Relation(_) | Def::Sequence(_) | Def::Index(_)
            ) || matches!(record.keyword.as_str(), "TYPE" | "DOMAIN");
            let kind = if names_a_type {
                "TYPE"
            } else {
                &record.keyword
            };
            is_made.then(|| format!("{kind} {}{}", schema.name_of(record), record.suffix))
        };
        // The target may have an extension already, and what belongs to that is taken over.
        let theirs = target
            .records()
            .filter(|record| target.extension_of(record).is_none());
        let taken: BTreeSet<String> = theirs.filter_map(|record| key(target, record)).collect();
        let ours = self.records().filter(|record| !self.is_shared(record));
        let clashing =
            ours.filter(|record| key(self, record).is_some_and(|key| taken.contains(&key)));
        clashing.filter_map(|record| self.path(record.id)).collect()
    }

    /// Each object that `target` lacks, has too many or has otherwise, by name, with what differs.
    pub fn differences(&self, target: &Schema) -> Vec<(String, String)> {
        self.differing(target).into_iter().map(|it| it.1).collect()
    }

    /// Each difference, with the id of its object in the schema that has it.
    fn differing(&self, target: &Schema) -> Vec<(ObjectId, (String, String))> {
        let (source, target) = self.for_comparing(target);
        let comparison = Comparison::of(&source, &target);
        let mut theirs = target.described();
        let mut found = Vec::new();
        for (key, ours) in source.described() {
            found.extend(
                comparison
                    .difference(&ours, theirs.remove(&key))
                    .map(|detail| (ours.record.id, (ours.name, detail))),
            );
        }
        let extra = theirs
            .into_values()
            .filter(|object| !comparison.is_left_to_script(object));
        found.extend(extra.map(|object| (object.record.id, (object.name, EXTRA.to_owned()))));
        found
    }

    /// The two schemas, with settings under which equal objects have equal DDL.
    fn for_comparing(&self, target: &Schema) -> (Schema, Schema) {
        let oldest_version = (self.settings.source_version).min(target.settings.source_version);
        let with_roles = |schema: &Schema, map: &BTreeMap<String, String>| {
            let roles = Roles {
                no_owner: self.settings.roles.no_owner,
                map: map.clone(),
            };
            let settings = Settings {
                roles,
                target_version: oldest_version,
                ..(*schema.settings).clone()
            };
            Schema {
                settings: Arc::new(settings),
                ..schema.clone()
            }
        };
        (
            with_roles(self, &self.settings.roles.map),
            with_roles(target, &BTreeMap::new()),
        )
    }

    /// As [`Schema::differences`], without the objects that are the target's own.
    pub fn shortfalls(&self, target: &Schema) -> Vec<(String, String)> {
        self.differences(target)
            .into_iter()
            .filter(|(_, detail)| detail != EXTRA)
            .collect()
    }

    /// How the source's present records differ from those that a target holds, which only a missed
    /// change explains.
    pub fn unrecorded(&self, held: &Schema) -> BTreeMap<ObjectId, (String, String)> {
        // Most members of an extension have a record only at times.
        let comparable = |schema: &Schema, other: &Schema| {
            let counts = |record: &&Record| {
                !record.is_member() || record.keyword == "TABLE" || other.get(record.id).is_some()
            };
            // Both have the source's names for roles.
            let mut settings = (*schema.settings).clone();
            settings.roles.map.clear();
            Schema::new(schema.records().filter(counts).cloned(), settings)
        };
        BTreeMap::from_iter(comparable(self, held).differing(&comparable(held, self)))
    }

    /// Each extension's version, by its name.
    pub fn extension_versions(&self) -> BTreeMap<&str, &str> {
        let versions = self.records().filter_map(|record| match &record.def {
            Def::Extension { version, .. } => Some((record.name.as_str(), version.as_str())),
            _ => None,
        });
        versions.collect()
    }

    /// Each object, under a key that is the same in an equal database of any version.
    fn described(&self) -> BTreeMap<String, Described<'_>> {
        let mut objects = BTreeMap::new();
        for (id, mut statements) in render::describe(self) {
            let Some(record) = self.get(id) else { continue };
            if record.keyword == "COLLATION" {
                statements = statements
                    .iter()
                    .map(|sql| locale::with_canonical_locale(sql))
                    .collect();
            }
            let name = format!(
                "{} {}",
                record.keyword.to_lowercase(),
                self.path(id).unwrap_or_default()
            );
            let extension = self
                .extension_of(record)
                .map(|extension| extension.name.as_str());
            let key = text::key(&render::full_name(self, record));
            objects.insert(
                key,
                Described {
                    record,
                    name,
                    statements,
                    extension,
                },
            );
        }
        objects
    }
}

struct Comparison<'a> {
    between_versions: bool,
    /// The extensions that have another version at each end, so that their scripts made other
    /// things.
    unlike_extensions: BTreeSet<&'a str>,
}

impl<'a> Comparison<'a> {
    fn of(source: &'a Schema, target: &'a Schema) -> Self {
        let on_source = source.extension_versions();
        let on_target = target.extension_versions();
        let names = on_source.keys().chain(on_target.keys()).copied();
        Self {
            between_versions: source.settings.source_version != target.settings.source_version,
            unlike_extensions: names
                .filter(|name| on_source.get(name) != on_target.get(name))
                .collect(),
        }
    }

    fn has_other_script(&self, object: &Described) -> bool {
        object
            .extension
            .is_some_and(|name| self.unlike_extensions.contains(name))
    }

    /// Whether it is no difference that only one end has the object.
    fn is_left_to_script(&self, object: &Described) -> bool {
        self.has_other_script(object)
            || (object.record.untouched && !object.record.is_always_recorded())
    }

    fn difference(&self, ours: &Described, theirs: Option<Described>) -> Option<String> {
        // These are carried to any version of an extension.
        let is_carried = ours.record.has_users_access()
            || ours
                .record
                .parent
                .is_some_and(|_| ours.record.keyword != "RULE");
        let Some(theirs) = theirs else {
            let is_excused =
                self.is_left_to_script(ours) && !(self.has_other_script(ours) && is_carried);
            return (!is_excused).then(|| "the target lacks it".to_owned());
        };
        if !self.has_other_script(ours) {
            let is_stock = ours.record.is_member()
                && !ours.record.has_users_access()
                && !theirs.record.regranted;
            if is_stock && ours.record.untouched && theirs.record.untouched {
                return None;
            }
            // The role that ran the script owns the members, and it need not be the same at both
            // ends.
            return self.between(&ours.statements, &theirs.statements, |sql| {
                !(is_stock && is_access(sql))
            });
        }
        let mut columns = ours
            .record
            .relation()
            .filter(|relation| relation.is_table())
            .into_iter()
            .flat_map(|table| table.live());
        let other = theirs.record.relation();
        if let Some(column) =
            columns.find(|column| other.is_none_or(|other| other.named(&column.name).is_none()))
        {
            return Some(format!("the target lacks its column {}", column.name));
        }
        let is_users = |sql: &str| is_access(sql) || sql.ends_with(" ROW LEVEL SECURITY");
        self.between(&ours.statements, &theirs.statements, |sql| {
            ours.record.has_users_access() && is_users(sql)
        })
    }

    /// What differs between two objects' statements, of those that count.
    fn between(
        &self,
        ours: &[String],
        theirs: &[String],
        counts: impl Fn(&str) -> bool,
    ) -> Option<String> {
        let only_in = |some: &[String], others: &[String]| {
            let others: BTreeSet<Vec<Word>> = others.iter().map(|sql| essence(sql)).collect();
            let is_missing = |sql: &&String| {
                let words = essence(sql);
                !(others.contains(&words)
                    || (self.between_versions
                        && others.iter().any(|other| are_alike(&words, other))))
            };
            some.iter()
                .filter(|sql| counts(sql))
                .find(is_missing)
                .cloned()
        };
        match (only_in(ours, theirs), only_in(theirs, ours)) {
            (None, None) => None,
            (Some(sql), None) => Some(format!("only the source has: {}", excerpt(&sql, ""))),
            (None, Some(sql)) => Some(format!("only the target has: {}", excerpt(&sql, ""))),
            (Some(source), Some(target)) => Some(format!(
                "the source has: {}; the target has: {}",
                excerpt(&source, &target),
                excerpt(&target, &source)
            )),
        }
    }
}

fn is_access(sql: &str) -> bool {
    sql.starts_with("GRANT ")
        || sql.starts_with("REVOKE ")
        || (sql.starts_with("ALTER ") && sql.contains(" OWNER TO "))
}
