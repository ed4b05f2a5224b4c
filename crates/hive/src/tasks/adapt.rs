//! What an export has that must not reach the target as it is.

use std::collections::BTreeSet;

use serde_json::json;
use txferry_core::Result;

use super::hiveql::{self, literal};
use super::plan::Planner;
use super::present::Present;
use super::touched::Life;
use crate::capture::ObjectReader;
use crate::model::{self, TABLE, built_from, storage, table};
use crate::thrift::{Properties, Struct, Type, Value, json};

/// Hive's IMPORT has this property say which event an object is from.
pub const IMPORTED_AT: &str = "repl.last.id";

impl Planner<'_> {
    /// The statements that keep an imported table from naming the source's files.
    pub(super) fn cut_ties(&mut self, present: &Present) -> Result<Vec<String>> {
        let mut portable = present.definition.clone();
        ObjectReader::new(self.source, &self.files, Default::default()).clean_properties(
            &present.name.db,
            TABLE,
            &mut portable,
        )?;
        let (before, after) = (present.definition, &portable);
        let keys = changed_keys(
            &before.properties(table::PROPERTIES),
            &after.properties(table::PROPERTIES),
        );
        // IMPORT leaves out the statistics by itself.
        let keys = &keys - &BTreeSet::from(["COLUMN_STATS_ACCURATE".to_owned()]);
        let mut statements = present.set_properties(&keys, after.properties(table::PROPERTIES));

        let (before, mut after) = (serde_properties(before), serde_properties(after));
        if after.remove("path").is_some() {
            let name = present.name;
            tracing::warn!("{name} gets an empty `path` on the target: set it there for Spark");
        }
        // A serde's property cannot be unset. Avro takes `none` to mean that.
        let value = |key: String| {
            let unset = if key == "path" { "" } else { "none" };
            let value = after.get(&key).map_or(unset, String::as_str).to_owned();
            (key, value)
        };
        let changed = Properties::from_iter(changed_keys(&before, &after).into_iter().map(value));
        if !changed.is_empty() {
            statements
                .push(present.alter(&format!("SET SERDEPROPERTIES {}", hiveql::pairs(&changed))));
        }
        Ok(statements)
    }

    /// The `_metadata` file for a view whose export will not do. Creating the view by HiveQL would
    /// need all that it reads to be on the target at that moment.
    pub(super) fn adapted_metadata(&self, present: &Present, life: &Life) -> Option<String> {
        let name = self.selection.on_target(present.name);
        let is_materialized = present.is(model::MATERIALIZED_VIEW);
        let is_sound = name == *present.name && !model::is_partitioned(present.definition);
        if !is_materialized && (!present.is(model::VIEW) || is_sound) {
            return None;
        }
        let mut view = present.definition.clone();
        // IMPORT fails on a view's partition keys, so they become its last columns.
        let keys = view.take_children(table::KEYS);
        view.set(table::KEYS, Value::structs([]));
        if let Some(storage) = view.child_mut(table::STORAGE) {
            let columns = [storage.take_children(storage::COLUMNS), keys].concat();
            storage.set(storage::COLUMNS, Value::structs(columns));
        }
        view.retain(|id| id <= table::OWNER_TYPE && id != table::GRANTS);
        view.set(table::DB, &name.db);
        let query = view.text(table::EXPANDED_QUERY).unwrap_or_default();
        let query = model::rename_database(query, &present.name.db, &name.db);
        view.set(table::EXPANDED_QUERY, &query);
        if let Some(built) = view.child_mut(table::BUILT_FROM) {
            built.set(built_from::DB, &name.db);
            built.set(built_from::TABLES, Value::Set(Type::Bytes, Vec::new()));
            // The target cannot tell when it is out of date, so it must not answer queries from it.
            view.set(table::REWRITE_ENABLED, false);
        }
        let mut metadata =
            json!({"version": "0.2", "table": json::encode(&view), "partitions": []});
        if !is_materialized {
            metadata["repl.scope"] = "metadata".into();
            metadata["repl.event.id"] = life.id.to_string().into();
            metadata[IMPORTED_AT] = life.id.to_string().into();
        }
        Some(metadata.to_string())
    }
}

/// The statements that replace an export's `_metadata`. Only a query can write a file.
pub fn rewrite_metadata(folder: &str, text: &str) -> Vec<String> {
    let (scratch, file) = (format!("{folder}/.adapted"), format!("{folder}/_metadata"));
    vec![
        format!(
            "INSERT OVERWRITE DIRECTORY '{scratch}' SELECT {}",
            literal(text)
        ),
        hiveql::remove(&file),
        format!("dfs -mv {scratch}/0* {file}"),
    ]
}

fn serde_properties(table: &Struct) -> Properties {
    let serde = table
        .child(table::STORAGE)
        .and_then(|it| it.child(storage::SERDE));
    serde.map_or_else(Properties::new, |it| {
        it.properties(storage::SERDE_PROPERTIES)
    })
}

fn changed_keys(before: &Properties, after: &Properties) -> BTreeSet<String> {
    let keys = before.keys().chain(after.keys());
    keys.filter(|key| before.get(*key) != after.get(*key))
        .cloned()
        .collect()
}
