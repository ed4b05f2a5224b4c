//! Creates, alters and drops the replicated databases.

use txferry_core::Result;

use super::ownership::same_place;
use super::{Applier, adapt};
use crate::files::{FileOrigin, location};
use crate::model::{self, Attributes, CATALOG, database};
use crate::thrift::Struct;

impl Applier<'_> {
    /// The first step of an image: creates and alters databases.
    pub(super) fn define_databases(&mut self) -> Result<()> {
        for image in &self.image.databases {
            if let Some(definition) = &image.definition {
                let name = self.selection.db_on_target(&image.name);
                // Someone has dropped it on the target, and only a bootstrap brings all of it back.
                if image.functions.is_none()
                    && self.selection.has_all_of(&image.name)
                    && matches!(self.origin, FileOrigin::Source)
                    && self.database(name)?.is_none()
                {
                    self.checkpoint.cursor.restart_bootstrap();
                    self.next.restart_bootstrap();
                    self.store.save(self.metastore, &self.checkpoint)?;
                }
                self.define_database(&image.name, definition)?;
            }
            if let Some(access) = image
                .access
                .as_ref()
                .filter(|_| self.selection.has_all_of(&image.name))
            {
                let db = self.existing_database(self.selection.db_on_target(&image.name))?;
                self.give_access(model::folder_of_database(&db), access)?;
            }
        }
        Ok(())
    }

    fn define_database(&mut self, source_name: &str, source: &Struct) -> Result<()> {
        let name = self.selection.db_on_target(source_name);
        let mut wanted = source.clone();
        wanted.set(database::NAME, name);
        wanted.set(database::CATALOG, CATALOG);
        wanted.take(database::LOCATION);
        let Some(mut found) = self.database(name)? else {
            self.metastore.create_database(wanted)?;
            self.databases.remove(name);
            return Ok(());
        };
        if let FileOrigin::Source = self.origin
            && let Some(source_folder) = source.text(database::LOCATION)
            && let Some(target_folder) = found.text(database::LOCATION)
            && location::is_same(target_folder, source_folder)
        {
            return Err(same_place(source_folder, target_folder));
        }
        let has_changed = Attributes::of_database(&wanted) != Attributes::of_database(&found);
        if has_changed && self.selection.has_all_of(source_name) {
            adapt::keep_replicator_properties(&mut wanted, &found, database::PROPERTIES);
            for (id, value) in wanted.fields() {
                found.set(*id, value.clone());
            }
            self.metastore.alter_database(name, found)?;
        }
        Ok(())
    }

    /// The step after all tables: defines functions, and drops the databases that the source has
    /// dropped.
    pub(super) fn finish_databases(&mut self) -> Result<()> {
        for image in &self.image.databases {
            let name = self.selection.db_on_target(&image.name);
            let Some(found) = self.database(name)? else {
                continue;
            };
            let folder = model::folder_of_database(&found);
            if let Some(functions) = &image.functions {
                self.define_functions(name, folder, functions)?;
            }
            if image.definition.is_none() {
                self.drop_database_if_empty(name, folder)?;
            }
        }
        Ok(())
    }

    fn drop_database_if_empty(&mut self, name: &str, folder: &str) -> Result<()> {
        if self.metastore.table_names(name)?.is_empty()
            && self.metastore.functions(name)?.is_empty()
        {
            self.metastore.drop_database(name)?;
            return self.files.delete_if_empty(folder);
        }
        tracing::warn!(
            "the database {name} stays on the target: it holds what this replication did not make"
        );
        Ok(())
    }
}
