//! Puts a batch's tasks in order, and makes those of databases and functions.

use std::collections::{BTreeMap, BTreeSet};

use txferry_core::{EventId, Result};

use super::hiveql::{self, ident, literal};
use super::staging::Staging;
use super::touched::{Cause, Life, Touched};
use super::{Task, TaskQuery};
use crate::files::{Files, location};
use crate::metastore::Metastore;
use crate::model::{self, TableName, TableSelection, built_from, database, function, table};
use crate::thrift::Struct;

pub struct Planner<'a> {
    pub source: &'a mut Metastore,
    pub files: Files,
    pub selection: &'a TableSelection,
    pub staging: Staging,
    pub query: &'a TaskQuery,
    /// The events after those that are being planned.
    pub later: Touched,
}

impl Task {
    pub(super) fn new(life: &Life, object: String) -> Self {
        Self {
            id: EventId(life.id),
            kind: life.cause.name(),
            object,
            ..Self::default()
        }
    }

    pub(super) fn dropping(life: &Life, object: String, target: Vec<String>) -> Self {
        Self {
            kind: "DROP",
            target,
            ..Self::new(life, object)
        }
    }
}

impl Planner<'_> {
    /// Adds the objects that the query asks for whatever the events say.
    pub fn add_unlogged(&mut self, touched: &mut Touched, id: u64) -> Result<()> {
        for db in &self.source.selected_databases(self.selection)? {
            let (mut names, cause) = if self.query.bootstrap {
                let life = Life::at(id, Cause::Create);
                touched.databases.entry(db.to_owned()).or_insert(life);
                if self.selection.has_all_of(db) {
                    for function in self.source.functions(db)? {
                        let name = model::name_of_function(&function).to_lowercase();
                        touched
                            .functions
                            .entry((db.to_owned(), name))
                            .or_insert(life);
                    }
                }
                (self.source.table_names(db)?, Cause::Create)
            } else if self.query.with_external {
                (self.source.external_table_names(db)?, Cause::Overwrite)
            } else {
                continue;
            };
            names.retain(|name| self.selection.contains(name));
            for name in names {
                refill(touched, name, Life::at(id, cause));
            }
        }
        Ok(())
    }

    /// Drops come before copies, and constraints last, since a constraint's name is unique in the
    /// whole metastore.
    pub fn tasks(&mut self, mut touched: Touched) -> Result<Vec<Task>> {
        if !self.query.again {
            touched.databases.retain(|_, life| !life.is_fleeting());
            touched.functions.retain(|_, life| !life.is_fleeting());
            touched.tables.retain(|_, table| !table.life.is_fleeting());
        }
        let mut tasks = self.drop_materialized_views(&mut touched)?;
        for (db, life) in &touched.databases {
            tasks.extend(self.database(db, life)?);
            if life.is_free && self.may_drop(db) {
                touched.tables.retain(|name, _| name.db != *db);
                touched.functions.retain(|(other, _), _| other != db);
            }
        }
        tasks.extend(self.functions(&touched.functions)?);
        tasks.extend(self.tables(&touched.tables)?);
        Ok(tasks)
    }

    /// Only if all that it holds is carried.
    fn may_drop(&self, db: &str) -> bool {
        let excludes = &self.selection.scope.exclude;
        self.selection.has_all_of(db) && excludes.iter().all(|policy| !policy.reaches_into(db))
    }

    /// Hive 3 damages its metastore when it drops a table that a materialized view is built from. A
    /// task's own copy of a view is built from nothing, but the target may have begun with another.
    fn drop_materialized_views(&mut self, touched: &mut Touched) -> Result<Vec<Task>> {
        let mut tasks = Vec::new();
        if touched.tables.is_empty() {
            return Ok(tasks);
        }
        for db in &self.source.selected_databases(self.selection)? {
            let mut names = self.source.materialized_view_names(db)?;
            names.retain(|name| self.selection.contains(name) && !self.later.finds_free(name));
            for (name, view) in self.source.tables(&names)? {
                let sources = view.child(table::BUILT_FROM).into_iter();
                let sources = sources.flat_map(|built| built.texts(built_from::TABLES));
                let last = sources
                    .filter_map(|name| name.split_once('.'))
                    .filter_map(|(db, table)| touched.tables.get(&TableName::new(db, table)))
                    .map(|table| table.life.id)
                    .max();
                if let Some(id) = last {
                    let life = Life::at(id, Cause::Overwrite);
                    let on_target = hiveql::table(&self.selection.on_target(&name));
                    let drop = format!("DROP MATERIALIZED VIEW IF EXISTS {on_target}");
                    tasks.push(Task::dropping(&life, name.to_string(), vec![drop]));
                    refill(touched, name, life);
                }
            }
        }
        Ok(tasks)
    }

    fn database(&mut self, db: &str, life: &Life) -> Result<Vec<Task>> {
        let name = ident(self.selection.db_on_target(db));
        let create = format!("CREATE DATABASE IF NOT EXISTS {name}");
        let mut tasks = Vec::new();
        if life.was_vacated && self.may_drop(db) {
            let statements = vec![
                create.clone(),
                // Hive refuses to drop a database that is the source of a replication.
                format!("ALTER DATABASE {name} SET DBPROPERTIES ('repl.source.for' = '')"),
                format!("DROP DATABASE {name} CASCADE"),
            ];
            tasks.push(Task::dropping(life, db.to_owned(), statements));
        }
        if life.is_free {
            return Ok(tasks);
        }
        // Even if it has been dropped since, this batch's tasks need it.
        let definition = self.source.database(db)?.unwrap_or_default();
        let mut task = Task::new(life, db.to_owned());
        task.target.push(match definition.text(database::COMMENT) {
            Some(comment) => format!("{create} COMMENT {}", literal(comment)),
            None => create,
        });
        let mut properties = definition.properties(database::PROPERTIES);
        properties.retain(|key, _| !model::is_replicator_property(key));
        if self.selection.has_all_of(db) && !properties.is_empty() {
            let pairs = hiveql::pairs(&properties);
            task.target
                .push(format!("ALTER DATABASE {name} SET DBPROPERTIES {pairs}"));
        }
        tasks.push(task);
        Ok(tasks)
    }

    fn functions(&mut self, touched: &BTreeMap<(String, String), Life>) -> Result<Vec<Task>> {
        let mut present = BTreeMap::new();
        for db in BTreeSet::from_iter(touched.keys().map(|(db, _)| db)) {
            for function in self.source.functions(db)? {
                let name = model::name_of_function(&function).to_lowercase();
                present.insert((db.clone(), name), function);
            }
        }
        let mut tasks = Vec::new();
        for (key @ (db, name), life) in touched {
            let object = format!("{db}.{name}()");
            let db = self.selection.db_on_target(db);
            let sql_name = format!("{}.{}", ident(db), ident(name));
            let kept = format!("{}/{name}", self.staging.functions(db));
            if !hiveql::is_plain_url(&kept) {
                tracing::warn!("{object} is not carried: its name cannot be in a statement");
                continue;
            }
            let drop = vec![
                format!("DROP FUNCTION IF EXISTS {sql_name}"),
                hiveql::remove(&kept),
            ];
            let is_free =
                life.is_free || self.later.functions.get(key).is_some_and(|it| it.was_free);
            let Some(function) = present.get(key).filter(|_| !is_free) else {
                tasks.push(Task::dropping(life, object, drop));
                continue;
            };
            let mut task = Task {
                target: drop,
                ..Task::new(life, object)
            };
            let class = literal(function.text(function::CLASS).unwrap_or_default());
            let using = self.resources(&mut task, function, &kept);
            task.target
                .push(format!("CREATE FUNCTION {sql_name} AS {class}{using}"));
            tasks.push(task);
        }
        Ok(tasks)
    }

    /// Adds the copies of a function's files into `kept`, and returns the clause that names them.
    fn resources(&mut self, task: &mut Task, function: &Struct, kept: &str) -> String {
        let mut clauses = Vec::new();
        for (index, resource) in function.children(function::RESOURCES).enumerate() {
            let mut url = resource
                .text(function::RESOURCE_URI)
                .unwrap_or_default()
                .to_owned();
            if location::is_file(&url) && hiveql::is_plain_url(&url) {
                let file = location::parts(&url).last().unwrap_or_default().to_owned();
                let home = format!("{kept}/{index}");
                let copy = |from: &str, to: &str| {
                    vec![
                        format!("dfs -mkdir -p {to}"),
                        format!("dfs -cp {from} {to}/{file}"),
                    ]
                };
                let take = |folder: &str| copy(&format!("{folder}/{file}"), &home);
                self.staging.pass(task, |folder| copy(&url, folder), take);
                url = format!("{home}/{file}");
            } else if location::is_file(&url) {
                let object = &task.object;
                tracing::warn!("{url} is not copied, so {object} needs that file on the target");
            }
            let kind = match resource.number(function::RESOURCE_TYPE) {
                Some(2) => "FILE",
                Some(3) => "ARCHIVE",
                _ => "JAR",
            };
            clauses.push(format!("{kind} {}", literal(&url)));
        }
        if clauses.is_empty() {
            return String::new();
        }
        format!(" USING {}", clauses.join(", "))
    }
}

/// Has a table copied whole. `life` serves if no event names it.
fn refill(touched: &mut Touched, name: TableName, life: Life) {
    let table = touched.tables.entry(name).or_default();
    table.is_refilled = true;
    if table.life.id == 0 {
        table.life = life;
    }
}
