//! Creates, alters and drops the replicated databases, and their functions.

use txferry_core::{Error, Result};

use super::tables::same_place;
use super::{Applier, adapt};
use crate::files::sync::{self, FileOrigin, Task};
use crate::files::{Files, location, stale};
use crate::image::{FunctionImage, SyncLevel};
use crate::model::{self, Attributes, CATALOG, database, function};
use crate::thrift::Struct;

impl Applier<'_> {
    /// By its name on the target.
    pub(super) fn database(&mut self, name: &str) -> Result<Option<Struct>> {
        if !self.databases.contains_key(name) {
            self.databases
                .insert(name.to_owned(), self.metastore.database(name)?);
        }
        Ok(self.databases[name].clone())
    }

    pub(super) fn existing_database(&mut self, name: &str) -> Result<Struct> {
        self.database(name)?.ok_or_else(|| {
            Error::failed(format!(
                "the database {name} has been dropped on the target"
            ))
            .with_help("to copy it again, run or load with --bootstrap")
        })
    }

    pub(super) fn define_databases(&mut self) -> Result<()> {
        for (image, source) in self
            .image
            .databases
            .iter()
            .filter_map(|db| Some((db, db.definition.as_ref()?)))
        {
            let name = self
                .checkpoint
                .selection
                .db_on_target(&image.name)
                .to_owned();
            let mut wanted = source
                .clone()
                .with(database::NAME, &name)
                .with(database::CATALOG, CATALOG);
            wanted.take(database::LOCATION);
            let Some(mut found) = self.database(&name)? else {
                self.metastore.create_database(wanted)?;
                self.databases.remove(&name);
                continue;
            };
            let folders = source
                .text(database::LOCATION)
                .zip(found.text(database::LOCATION));
            if let Some((theirs, ours)) =
                folders.filter(|_| matches!(self.supply, FileOrigin::Source))
                && location::within(ours, theirs).is_some_and(|rest| rest.is_empty())
            {
                return Err(same_place(theirs, ours));
            }
            let is_ours = self.checkpoint.selection.has_all_of(&image.name);
            if is_ours && Attributes::of_database(&wanted) != Attributes::of_database(&found) {
                let mut properties = wanted.properties(database::PROPERTIES);
                properties.extend(
                    found
                        .properties(database::PROPERTIES)
                        .into_iter()
                        .filter(|it| model::is_replicator_property(&it.0)),
                );
                wanted
                    .fields()
                    .iter()
                    .for_each(|(id, value)| found.set(*id, value.clone()));
                self.metastore
                    .alter_database(&name, found.with(database::PROPERTIES, properties))?;
            }
        }
        Ok(())
    }

    pub(super) fn finish_databases(&mut self) -> Result<()> {
        for image in &self.image.databases {
            let name = self
                .checkpoint
                .selection
                .db_on_target(&image.name)
                .to_owned();
            let Some(found) = self.database(&name)? else {
                continue;
            };
            let folder = found.text(database::LOCATION).unwrap_or_default();
            if let Some(functions) = &image.functions {
                self.define_functions(&name, folder, functions)?;
            }
            if image.definition.is_some() {
                continue;
            }
            if self.metastore.table_names(&name)?.is_empty()
                && self.metastore.functions(&name)?.is_empty()
            {
                self.metastore.drop_database(&name)?;
                delete_if_empty(self.files, folder)?;
            } else {
                tracing::warn!(
                    "the database {name} stays on the target: it holds what this replication did not make"
                );
            }
        }
        Ok(())
    }

    fn define_functions(
        &mut self,
        db: &str,
        folder: &str,
        functions: &[FunctionImage],
    ) -> Result<()> {
        let name_of = |function: &Struct| {
            function
                .text(function::NAME)
                .unwrap_or_default()
                .to_lowercase()
        };
        let (wanted, mut tasks): (Vec<Struct>, _) = (
            functions
                .iter()
                .map(|it| adapt::function(it, db, folder))
                .collect(),
            Vec::new(),
        );
        for image in functions {
            let home = adapt::function_folder(folder, &name_of(&image.definition));
            for (index, source) in image.resources.iter().enumerate() {
                let target = self
                    .files
                    .open(&location::join(&home, &index.to_string()))?;
                tasks.push(Task {
                    source,
                    target,
                    home: home.clone(),
                    level: SyncLevel::Mirror,
                    writes: None,
                });
            }
        }
        if let Some((task, _)) = tasks
            .iter()
            .zip(sync::sync(self.files, self.supply, &tasks)?)
            .find(|it| !it.1.is_whole)
        {
            return Err(stale(task.source));
        }
        let found = self.metastore.functions(db)?;
        let is_among = |all: &[Struct], it: &Struct| {
            all.iter().any(|other| {
                name_of(other) == name_of(it)
                    && Attributes::of_function(other) == Attributes::of_function(it)
            })
        };
        for name in found
            .iter()
            .filter(|it| !is_among(&wanted, it))
            .map(name_of)
        {
            self.metastore.drop_function(db, &name)?;
            if wanted.iter().all(|other| name_of(other) != name) {
                let home = adapt::function_folder(folder, &name);
                self.files.delete(&home, folder)?;
                home.rsplit_once('/')
                    .into_iter()
                    .try_for_each(|(all, _)| delete_if_empty(self.files, all))?;
            }
        }
        wanted
            .iter()
            .filter(|it| !is_among(&found, it))
            .try_for_each(|it| self.metastore.create_function(it.clone()))
    }
}

pub(super) fn delete_if_empty(files: &Files, folder: &str) -> Result<()> {
    if files.is_empty(folder)? {
        files.delete(folder, &location::root(folder))
    } else {
        Ok(())
    }
}
