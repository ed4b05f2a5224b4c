//! Chooses the folder of a table on the target, and moves a table that needs another.

use txferry_core::Result;

use super::Applier;
use super::stamp::{Stamp, has_given_folder};
use super::tables::DefinedTable;
use crate::files::location;
use crate::image::SyncLevel;
use crate::metastore::BATCH;
use crate::model::{self, EXTERNAL, TABLE, TableName, table};
use crate::thrift::Struct;

/// Folders of the target, each with its table. That of a database has none.
pub type FoldersInUse = Vec<(Option<TableName>, String)>;

impl Applier<'_> {
    /// Where `--map-location` puts one of a table's folders.
    pub(super) fn mapped(&self, table: &DefinedTable<'_>, source: Option<&str>) -> Option<String> {
        self.checkpoint
            .locations
            .place_of(source.filter(|_| table.may_be_mapped)?)
    }

    /// Gives a table the folder that it has on the target, or the one that it must move to.
    pub(super) fn place_existing(
        &mut self,
        table: &mut DefinedTable<'_>,
        found: &Struct,
    ) -> Result<()> {
        let was_made_here = Stamp::of(found, &self.job.name).is_some();
        if was_made_here {
            table.folder = self.own_folder(found, table.content)?;
            table.is_given = has_given_folder(TABLE, found);
        } else {
            table.folder = self.folder_to_take_over(table, found)?;
            table.is_given = model::is_type(found, EXTERNAL)
                || TABLE.spark_path(found).is_some()
                || self.own_parent_folder(found).is_err();
        }
        if table.source_folder.is_none()
            || !table.content.is_complete
            || table.content.writes.is_some()
        {
            return Ok(());
        }
        let mapped = self.mapped(table, table.source_folder.as_deref());
        let is_in_place = match (&table.folder, &mapped) {
            (None, _) => false,
            (Some(present), Some(mapped)) => location::is_same(present, mapped),
            // Other tables may share a mapped folder, so one that has left it on the source leaves it here.
            (Some(present), None) => {
                !(table.is_given && self.checkpoint.locations.leads_to(present))
            }
        };
        if is_in_place {
            return Ok(());
        }
        table.is_given = mapped.is_some();
        let folder = match mapped {
            Some(mapped) => mapped,
            // A move that is cut off must find the same folder again.
            None => self.numbered_folder(table, found.number(table::CREATED).unwrap_or(0))?,
        };
        self.expect_apart(&folder, table.content)?;
        table.folder = Some(folder);
        table.moves_from = Some(found.clone());
        table.min_level = SyncLevel::Mirror;
        Ok(())
    }

    /// The folder of someone else's table, if txferry can keep the table's files there.
    fn folder_to_take_over(
        &mut self,
        table: &DefinedTable<'_>,
        found: &Struct,
    ) -> Result<Option<String>> {
        let mut found = found.clone();
        model::reveal_spark_folder(&mut found);
        let Some(folder) = TABLE.location(&found) else {
            return Ok(None);
        };
        let apart = self.expect_apart(folder, table.content);
        if table.content.writes.is_some() {
            return apart.map(|()| Some(folder.to_owned()));
        }
        // The folder of a symlink table is often in that of another table.
        let is_usable =
            apart.is_ok() && !TABLE.has_links(&found) && !self.files.is_single_file(folder)?;
        Ok((is_usable && !self.is_shared(&table.name, folder)?).then(|| folder.to_owned()))
    }

    /// Whether a sync of a table's folder would also change the files of another in the replicated
    /// databases. They are looked up once for each command.
    fn is_shared(&mut self, name: &TableName, folder: &str) -> Result<bool> {
        if self.folders_in_use.is_none() {
            *self.folders_in_use = Some(self.read_folders_in_use()?);
        }
        let mut all = self.folders_in_use.iter().flatten();
        Ok(all.any(|(user, other)| match user {
            Some(user) => user != name && location::overlap(folder, other),
            None => location::within(other, folder).is_some(),
        }))
    }

    fn read_folders_in_use(&mut self) -> Result<FoldersInUse> {
        let mut folders = Vec::new();
        for db in self.metastore.selected_databases(self.selection)? {
            let db = self.selection.db_on_target(&db);
            folders.extend(
                self.database(db)?
                    .map(|it| (None, model::folder_of_database(&it).to_owned())),
            );
            for names in self.metastore.table_names(db)?.chunks(BATCH) {
                for (name, mut table) in self.metastore.tables(names)? {
                    model::reveal_spark_folder(&mut table);
                    let folder = TABLE.location(&table).filter(|_| !TABLE.has_links(&table));
                    folders.extend(folder.map(|folder| (Some(name), folder.to_owned())));
                }
            }
        }
        Ok(folders)
    }

    /// Gives a new table the mapped folder, or else the one that Hive would choose, if that is free.
    /// An external table keeps its folder through a rename, so it always gets one that no later
    /// table would choose.
    pub(super) fn place_new(
        &mut self,
        table: &mut DefinedTable<'_>,
        definition: &Struct,
    ) -> Result<()> {
        table.folder = self.mapped(table, table.source_folder.as_deref());
        table.is_given = table.folder.is_some();
        if table.is_given {
            return Ok(());
        }
        let usual = self.usual_folder(table)?;
        let keeps_folder =
            model::is_type(definition, EXTERNAL) || TABLE.has_placeholder(definition);
        table.folder = Some(if keeps_folder || self.files.exists(&usual)? {
            self.numbered_folder(table, self.stamp_for(table.image).position)?
        } else {
            usual
        });
        Ok(())
    }

    fn usual_folder(&mut self, table: &DefinedTable<'_>) -> Result<String> {
        let db = self.existing_database(&table.name.db)?;
        Ok(location::join(
            model::folder_of_database(&db),
            &table.name.folder(),
        ))
    }

    fn numbered_folder(&mut self, table: &DefinedTable<'_>, number: u64) -> Result<String> {
        let generation = self.checkpoint.generation;
        Ok(format!(
            "{}-{generation}-{number}",
            self.usual_folder(table)?
        ))
    }

    /// Points a table at its new folder, which has all its files, and deletes an old one that
    /// txferry chose.
    pub(super) fn finish_move(&mut self, table: &DefinedTable<'_>, before: &Struct) -> Result<()> {
        self.alter(table, before)?;
        if Stamp::of(before, &self.job.name).is_some()
            && !has_given_folder(TABLE, before)
            && let Some(old) = TABLE.location(before)
            && table
                .folder
                .as_ref()
                .is_none_or(|new| !location::overlap(old, new))
        {
            let parent = self.own_parent_folder(before)?;
            self.files.delete(old, &parent)?;
        }
        Ok(())
    }
}
