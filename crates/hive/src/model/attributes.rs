//! Compares definitions by what their readers and writers depend on.

use std::collections::BTreeMap;

use super::fields::{column, database, function, storage, table};
use super::layout::{Layout, TABLE};
use crate::thrift::{Properties, Struct, Value, json};

impl Layout {
    /// All that the object's readers and writers depend on, by name. Its location is not among it.
    pub fn attributes(self, object: &Struct) -> Attributes {
        let mut attributes = Attributes::default();
        attributes.add_properties("property", object.properties(self.properties));
        if self == TABLE {
            attributes.add("type", object.get(table::TYPE));
            attributes.add("owner", object.get(table::OWNER));
            attributes.add("query", object.get(table::EXPANDED_QUERY));
            attributes.add_columns("partition keys", object.items(table::KEYS));
        }
        let Some(storage) = object.child(self.storage) else {
            return attributes;
        };
        attributes.add_columns("columns", storage.items(storage::COLUMNS));
        attributes.add("input format", storage.get(storage::INPUT_FORMAT));
        attributes.add("output format", storage.get(storage::OUTPUT_FORMAT));
        attributes.add("buckets", storage.get(storage::BUCKETS));
        attributes.add("bucket columns", storage.get(storage::BUCKET_COLUMNS));
        attributes.add("sort order", storage.get(storage::SORT_COLUMNS));
        attributes.add("subfolders", storage.get(storage::IN_SUBFOLDERS));
        attributes.add_properties("storage property", storage.properties(storage::PROPERTIES));
        if let Some(serde) = storage.child(storage::SERDE) {
            attributes.add("serde", serde.get(storage::SERDE_CLASS));
            let mut properties = serde.properties(storage::SERDE_PROPERTIES);
            // Hive 4 does not store this default.
            properties.retain(|key, value| key != "serialization.format" || value != "1");
            attributes.add_properties("serde property", properties);
        }
        if let Some(skew) = storage.child(storage::SKEW) {
            attributes.add("skewed columns", skew.get(storage::SKEW_COLUMNS));
            attributes.add("skewed values", skew.get(storage::SKEW_VALUES));
            for (values, location) in skew.entries(storage::SKEW_LOCATIONS) {
                attributes.add(&format!("folder of {}", json::show(values)), Some(location));
            }
        }
        attributes
    }
}

/// Whether a property belongs to a replicator, txferry or Hive's own. Those are never carried.
pub fn is_replicator_property(key: &str) -> bool {
    ["txferry", "repl.", "hive.repl."]
        .iter()
        .any(|prefix| key.starts_with(prefix))
}

/// Whether an attribute is one of the counts and times that each metastore also keeps for itself.
fn is_statistic(name: &str) -> bool {
    const NAMES: [&str; 7] = [
        "numFiles",
        "numFilesErasureCoded",
        "numPartitions",
        "numRows",
        "rawDataSize",
        "totalSize",
        "transient_lastDdlTime",
    ];
    name.strip_prefix("property ")
        .is_some_and(|key| NAMES.contains(&key))
}

/// The attributes of a definition as text, under the names that `verify` shows.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attributes(BTreeMap<String, String>);

impl Attributes {
    pub fn of_database(db: &Struct) -> Self {
        let mut attributes = Self::default();
        attributes.add("comment", db.get(database::COMMENT));
        attributes.add("owner", db.get(database::OWNER));
        attributes.add_properties("property", db.properties(database::PROPERTIES));
        attributes
    }

    pub fn of_function(function: &Struct) -> Self {
        let mut attributes = Self::default();
        attributes.add("class", function.get(function::CLASS));
        attributes.add("resources", function.get(function::RESOURCES));
        attributes
    }

    /// An empty value is the same as none.
    fn add(&mut self, name: &str, value: Option<&Value>) {
        let text = match value {
            None | Some(Value::Bool(false)) => return,
            Some(Value::List(_, items)) if items.is_empty() => return,
            Some(value) => value
                .as_text()
                .map_or_else(|| json::show(value), str::to_owned),
        };
        if !text.is_empty() {
            self.0.insert(name.to_owned(), text);
        }
    }

    fn add_columns(&mut self, name: &str, columns: &[Value]) {
        let show = |column: &Struct| {
            [column::NAME, column::TYPE, column::COMMENT]
                .map(|id| column.text(id).unwrap_or_default())
                .join(" ")
                .trim()
                .to_owned()
        };
        let columns: Vec<String> = columns
            .iter()
            .filter_map(Value::as_struct)
            .map(show)
            .collect();
        self.add(name, Some(&columns.join(", ").into()));
    }

    fn add_properties(&mut self, kind: &str, properties: Properties) {
        for (key, value) in properties {
            if !is_replicator_property(&key) {
                self.0.insert(format!("{kind} {key}"), value);
            }
        }
    }

    /// Whether a target with the attributes `found` needs no change to have these.
    pub fn are_met_by(&self, found: &Attributes) -> bool {
        let is_met = |(name, value)| found.0.get(name) == Some(value);
        let is_allowed = |name: &String| self.0.contains_key(name) || is_statistic(name);
        self.0.iter().all(is_met) && found.0.keys().all(is_allowed)
    }

    /// The names of the attributes that differ. Statistics do not count.
    pub fn differing<'a>(&'a self, other: &'a Attributes) -> impl Iterator<Item = &'a String> {
        let only_in_other = other.0.keys().filter(|name| !self.0.contains_key(*name));
        self.0.keys().chain(only_in_other).filter(|name| {
            let is_ignored = is_statistic(name) || name.ends_with("COLUMN_STATS_ACCURATE");
            !is_ignored && self.0.get(*name) != other.0.get(*name)
        })
    }

    /// Says in words how a target differs from these, the source's.
    pub fn differences(&self, target: &Attributes) -> Vec<String> {
        let describe = |name: &String| {
            let (ours, theirs) = (self.show(name), target.show(name));
            format!("{name}: {ours} on the source, {theirs} on the target")
        };
        self.differing(target).map(describe).collect()
    }

    fn show(&self, name: &str) -> String {
        match self.0.get(name) {
            Some(value) => format!("{value:?}"),
            None => "not set".to_owned(),
        }
    }
}
