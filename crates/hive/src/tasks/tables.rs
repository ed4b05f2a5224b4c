//! The tasks of tables, views and partitions.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;
use txferry_core::{ErrorKind, Result};

use super::Task;
use super::hiveql::{self, literal};
use super::plan::Planner;
use super::touched::{Cause, Life, TouchedTable, UNKNOWN_WRITE};
use crate::capture::ObjectReader;
use crate::image::acid::AcidFolder;
use crate::metastore::BATCH;
use crate::model::{self, PARTITION, TABLE, TableName, built_from, storage, table};
use crate::thrift::{Properties, Struct, Type, Value, json};

/// Hive's IMPORT has this property say which event an object is from.
const IMPORTED_AT: &str = "repl.last.id";

/// A table as the source has it now.
struct Present<'a> {
    name: &'a TableName,
    definition: &'a Struct,
    /// Quoted, at each end.
    on_source: String,
    on_target: String,
}

impl Present<'_> {
    fn is(&self, kind: &str) -> bool {
        model::is_type(self.definition, kind)
    }

    /// `partition` may be empty.
    fn export(&self, folder: &str, partition: &str) -> Vec<String> {
        const MERGING: [&str; 3] = ["mapfiles", "mapredfiles", "tezfiles"];
        let what = format!("{} {partition}", self.on_source);
        let export = format!("EXPORT TABLE {} TO '{folder}'", what.trim_end());
        if !model::is_transactional(self.definition) || model::is_insert_only(self.definition) {
            return vec![export];
        }
        // Hive 3 exports such a table through a query. If it merges that query's files, it puts them
        // into a delta folder, and IMPORT finds no rows. The last statement fails on such a folder.
        let mut statements = Vec::from(MERGING.map(|kind| format!("SET hive.merge.{kind}=false")));
        statements.push(export);
        statements.extend(MERGING.map(|kind| format!("RESET hive.merge.{kind}")));
        let levels = "/*".repeat(model::partition_keys(self.definition).count());
        statements.push(format!("dfs -rm -f {folder}{levels}/delta_0000000_*"));
        statements
    }

    fn import(&self, folder: &str) -> Vec<String> {
        const SETTING: &str = "hive.metastore.dml.events";
        let import = format!("IMPORT TABLE {} FROM '{folder}'", self.on_target);
        if !model::is_insert_only(self.definition) {
            return vec![import];
        }
        // Hive 3 fails as it logs a write to such a table.
        vec![
            format!("SET {SETTING}=false"),
            import,
            format!("RESET {SETTING}"),
        ]
    }

    fn alter(&self, clause: &str) -> String {
        format!("ALTER TABLE {} {clause}", self.on_target)
    }
}

/// With IF EXISTS, each of these passes over an object of another kind.
fn drop_any(name: &str) -> Vec<String> {
    let drop = |kind| format!("DROP {kind} IF EXISTS {name}");
    ["VIEW", "MATERIALIZED VIEW", "TABLE"].map(drop).into()
}

impl Planner<'_> {
    pub(super) fn tables(
        &mut self,
        touched: &BTreeMap<TableName, TouchedTable>,
    ) -> Result<Vec<Task>> {
        let definitions = self.source.tables(touched.keys())?;
        let (mut drops, mut copies) = (Vec::new(), Vec::new());
        let mut replaced = BTreeMap::new();
        for (name, table) in touched {
            self.query.stop.check()?;
            let on_target = hiveql::table(&self.selection.on_target(name));
            if !hiveql::is_intact(&on_target) {
                tracing::warn!("{name} is not carried: its name cannot be in a statement");
                continue;
            }
            let is_taken = !table.life.is_free && !self.later.finds_free(name);
            let definition = definitions
                .get(name)
                .filter(|it| is_taken && is_carried(name, it));
            let Some(definition) = definition else {
                drops.push(Task::dropping(
                    &table.life,
                    name.to_string(),
                    drop_any(&on_target),
                ));
                continue;
            };
            let present = Present {
                name,
                definition,
                on_source: hiveql::table(name),
                on_target,
            };
            if let Some(tasks) = self.in_parts(&present, table)? {
                copies.extend(tasks);
            } else {
                copies.push(self.whole(&present, &table.life)?);
                replaced.insert(name, (&table.life, definition));
            }
        }
        let constraints = self.constraints(&replaced)?;
        Ok([drops, copies, constraints].concat())
    }

    /// Returns `None` if only a copy of the whole table will do.
    fn in_parts(&mut self, present: &Present, touched: &TouchedTable) -> Result<Option<Vec<Task>>> {
        let is_view = present.is(model::VIEW) || present.is(model::MATERIALIZED_VIEW);
        let is_partitioned = model::is_partitioned(present.definition);
        let has_new_rows = !touched.writes.is_empty() || !touched.partitions.is_empty();
        if touched.is_redefined
            || touched.is_refilled
            || is_view
            || (has_new_rows && !is_partitioned)
        {
            return Ok(None);
        }
        // The target's table may not fit the source's. The batch of that event will replace it.
        if self.later.redefines(present.name) {
            return Ok(Some(Vec::new()));
        }
        let mut partitions = touched.partitions.clone();
        let Some(written) = self.written_partitions(present, &touched.writes)? else {
            return Ok(None);
        };
        for name in written {
            let life = Life::at(touched.life.id, Cause::Append);
            partitions.entry(name).or_insert(life);
        }
        let specs: Option<Vec<_>> = partitions
            .keys()
            .map(|name| hiveql::partition(name))
            .collect();
        let Some(specs) = specs else {
            return Ok(None);
        };
        let mut existing = BTreeSet::new();
        for names in Vec::from_iter(partitions.keys()).chunks(BATCH) {
            let found = self.source.partitions(present.name, names)?;
            existing.extend(
                found
                    .iter()
                    .map(|it| model::name_of_partition(present.definition, it)),
            );
        }

        let mut tasks = Vec::new();
        if !touched.properties.is_empty() {
            let properties = present.definition.properties(table::PROPERTIES);
            tasks.push(Task {
                kind: Cause::Alter.name(),
                target: set_properties(present, &touched.properties, properties),
                ..Task::new(&touched.life, present.name.to_string())
            });
        }
        // A copy of the whole table may have brought a partition that these events add and drop.
        let mut gone = Vec::new();
        for ((name, life), spec) in partitions.iter().zip(specs) {
            if !life.is_free && existing.contains(name) {
                tasks.push(self.partition(present, name, &spec, life));
            } else {
                gone.push((name, spec));
            }
        }
        for gone in gone.chunks(BATCH) {
            let only = Some(gone[0].0.as_str()).filter(|_| gone.len() == 1);
            let specs = Vec::from_iter(gone.iter().map(|(_, spec)| spec.as_str()));
            let drop = present.alter(&format!("DROP IF EXISTS {}", specs.join(", ")));
            tasks.push(Task::dropping(
                &touched.life,
                present.name.show(only),
                vec![drop],
            ));
        }
        Ok(Some(tasks))
    }

    /// The partitions whose folders hold one of these write ids. Events name only some of them.
    /// Returns `None` if the folders cannot be seen from here.
    fn written_partitions(
        &mut self,
        present: &Present,
        writes: &BTreeSet<u64>,
    ) -> Result<Option<Vec<String>>> {
        if writes.is_empty() || writes.contains(&UNKNOWN_WRITE) {
            return Ok(writes.is_empty().then(Vec::new));
        }
        let mut folders = Vec::new();
        for names in self.source.partition_names(present.name)?.chunks(BATCH) {
            for partition in self.source.partitions(present.name, names)? {
                let name = model::name_of_partition(present.definition, &partition);
                folders.extend(
                    PARTITION
                        .location(&partition)
                        .map(|at| (name, at.to_owned())),
                );
            }
        }
        let files = &self.files;
        let is_written = |(_, folder): &(String, String)| {
            let entries = files.open(folder)?.list("")?;
            let mut found = entries
                .iter()
                .filter_map(|entry| AcidFolder::parse(&entry.name));
            Ok(found.any(|folder| folder.holds_any(writes)))
        };
        let home = TABLE.location(present.definition).unwrap_or_default();
        let problem = match files.exists(home) {
            Ok(true) => match files.in_parallel(&folders, is_written) {
                Ok(answers) => {
                    let written = folders.into_iter().zip(answers).filter(|(_, is)| *is);
                    return Ok(Some(written.map(|((name, _), _)| name).collect()));
                }
                Err(error) if error.kind() == ErrorKind::Stopped => return Err(error),
                Err(error) => error.to_string(),
            },
            Ok(false) => format!("{home} cannot be found from this machine"),
            Err(error) => error.to_string(),
        };
        let name = present.name;
        tracing::warn!("{name} is copied whole, since its partitions cannot be listed: {problem}");
        Ok(None)
    }

    fn partition(&mut self, present: &Present, name: &str, spec: &str, life: &Life) -> Task {
        let mut task = Task::new(life, present.name.show(Some(name)));
        let drop = present.alter(&format!("DROP IF EXISTS {spec}"));
        let add = present.alter(&format!("ADD IF NOT EXISTS {spec}"));
        let external = |is| present.alter(&format!("SET TBLPROPERTIES ('EXTERNAL' = '{is}')"));
        if present.is(model::EXTERNAL) {
            // IMPORT needs an empty folder, and only a managed partition takes its own with it.
            // The first drop spares the files of one that lies elsewhere.
            let (on, off) = (external("TRUE"), external("FALSE"));
            task.target = vec![on.clone(), drop.clone(), off, add.clone(), drop, on];
        } else {
            task.target = vec![drop];
        }
        self.staging.pass(
            &mut task,
            |folder| present.export(folder, spec),
            // The export of a transactional table leaves out a partition without rows.
            |folder| [present.import(folder), vec![add]].concat(),
        );
        task
    }

    fn whole(&mut self, present: &Present, life: &Life) -> Result<Task> {
        let Present {
            on_source,
            on_target,
            ..
        } = present;
        let mut task = Task::new(life, present.name.to_string());
        let is_view = present.is(model::VIEW);
        let mut clear = drop_any(on_target);
        let mut finish = Vec::new();
        if is_view {
            finish.push(format!(
                "ALTER VIEW {on_target} UNSET TBLPROPERTIES IF EXISTS ('{IMPORTED_AT}')"
            ));
        } else {
            // IMPORT needs an empty folder, and an external table has left its files there.
            clear.push(format!("CREATE TABLE {on_target} (txferry INT)"));
            clear.push(format!("DROP TABLE {on_target}"));
            finish.extend(self.empty_partitions(present)?);
            finish.extend(self.cut_ties(present)?);
        }
        let metadata = self.adapted_metadata(present, life);
        self.staging.pass(
            &mut task,
            // A view's plain export cannot be imported.
            |folder| match is_view {
                true => vec![format!(
                    "EXPORT TABLE {on_source} TO '{folder}' FOR METADATA REPLICATION('{}')",
                    life.id
                )],
                false => present.export(folder, ""),
            },
            |folder| {
                let rewrite = metadata.map_or(Vec::new(), |text| rewrite_metadata(folder, &text));
                [rewrite, clear, present.import(folder), finish].concat()
            },
        );
        Ok(task)
    }

    /// The statements that add the partitions which the export of a transactional table leaves out.
    fn empty_partitions(&mut self, present: &Present) -> Result<Vec<String>> {
        if !model::is_transactional(present.definition)
            || !model::is_partitioned(present.definition)
        {
            return Ok(Vec::new());
        }
        let names = self.source.partition_names(present.name)?;
        let specs = Vec::from_iter(names.iter().filter_map(|name| hiveql::partition(name)));
        let add =
            |specs: &[String]| present.alter(&format!("ADD IF NOT EXISTS {}", specs.join(" ")));
        Ok(specs.chunks(BATCH).map(add).collect())
    }

    /// The statements that keep an imported table from naming the source's files.
    fn cut_ties(&mut self, present: &Present) -> Result<Vec<String>> {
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
        let mut statements = set_properties(present, &keys, after.properties(table::PROPERTIES));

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
    fn adapted_metadata(&self, present: &Present, life: &Life) -> Option<String> {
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

/// Warns of a table whose rows no export holds.
fn is_carried(name: &TableName, table: &Struct) -> bool {
    let is_elsewhere = TABLE
        .location(table)
        .is_some_and(|at| at.ends_with("-__PLACEHOLDER__"));
    let keeper =
        model::foreign_handler(table).or(is_elsewhere.then_some("Spark, in another folder"));
    if let Some(keeper) = keeper {
        tracing::warn!("{name} is not carried: its rows are kept by {keeper}");
    }
    keeper.is_none()
}

fn rewrite_metadata(folder: &str, text: &str) -> Vec<String> {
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

/// The statements that give these keys the values that they have in `properties`, or none.
fn set_properties(
    present: &Present,
    keys: &BTreeSet<String>,
    mut properties: Properties,
) -> Vec<String> {
    properties.retain(|key, _| keys.contains(key));
    let unset = Vec::from_iter(keys.iter().filter(|key| !properties.contains_key(*key)));
    let mut statements = Vec::new();
    if !properties.is_empty() {
        statements
            .push(present.alter(&format!("SET TBLPROPERTIES {}", hiveql::pairs(&properties))));
    }
    if !unset.is_empty() {
        let keys = hiveql::list(unset.into_iter().map(|key| literal(key)));
        statements.push(present.alter(&format!("UNSET TBLPROPERTIES IF EXISTS {keys}")));
    }
    statements
}
