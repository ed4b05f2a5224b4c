//! The tasks that drop or replace whole tables and views.

use std::collections::BTreeMap;

use txferry_core::Result;

use super::adapt::{IMPORTED_AT, rewrite_metadata};
use super::plan::Planner;
use super::present::Present;
use super::touched::{Life, TouchedTable};
use super::{Task, hiveql};
use crate::metastore::BATCH;
use crate::model::{self, TABLE, TableName};
use crate::thrift::Struct;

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
}

/// Warns of a table whose rows no export holds.
fn is_carried(name: &TableName, table: &Struct) -> bool {
    let is_elsewhere = TABLE.has_placeholder(table);
    let keeper =
        model::foreign_handler(table).or(is_elsewhere.then_some("Spark, in another folder"));
    if let Some(keeper) = keeper {
        tracing::warn!("{name} is not carried: its rows are kept by {keeper}");
    }
    keeper.is_none()
}
