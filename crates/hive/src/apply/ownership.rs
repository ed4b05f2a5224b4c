//! Which of the target's tables and folders a replication may change.
//!
//! txferry writes only in the folder of a table that lies directly in the folder of a replicated
//! database, or in one that the user gave. It never writes in a folder of the source.

use txferry_core::{Error, Result};

use super::Applier;
use super::stamp::{Stamp, has_given_folder};
use crate::files::{FileOrigin, location};
use crate::image::TableContent;
use crate::metastore::{Metastore, TableFiles};
use crate::model::{self, TABLE, TableName, TableSelection, database};
use crate::thrift::Struct;

/// The target's tables in the policies, and any that a crash has left under a temporary name.
pub fn selected_tables(
    target: &mut Metastore,
    selection: &TableSelection,
) -> Result<Vec<TableName>> {
    let mut found = Vec::new();
    for db in &target.selected_databases(selection)? {
        for name in target.table_names(selection.db_on_target(db))? {
            if name.is_temporary() || selection.contains(&TableName::new(db, &name.table)) {
                found.push(name);
            }
        }
    }
    Ok(found)
}

impl Applier<'_> {
    /// The folder of a table on the target, once it is certain that it is neither someone else's
    /// nor the source's. A view has none.
    pub(super) fn own_folder(
        &mut self,
        table: &Struct,
        content: &TableContent,
    ) -> Result<Option<String>> {
        let Some(folder) = TABLE.location(table) else {
            return Ok(None);
        };
        if !has_given_folder(TABLE, table) {
            self.own_parent_folder(table)?;
        }
        self.expect_apart(folder, content)?;
        Ok(Some(folder.to_owned()))
    }

    /// Fails if a folder of the target overlaps one of a table's on the source.
    pub(super) fn expect_apart(&self, folder: &str, content: &TableContent) -> Result<()> {
        let definition = content.definition.unpack();
        let parts = content.parts.iter().filter_map(|it| it.folder.as_ref());
        let mut sources = TABLE
            .location(&definition)
            .into_iter()
            .chain(parts.map(|it| it.location.as_str()));
        sources.try_for_each(|source| self.expect_elsewhere(folder, source))
    }

    pub(super) fn expect_elsewhere(&self, folder: &str, source: &str) -> Result<()> {
        // A dump may come from another machine, where the same path is another place.
        if matches!(self.origin, FileOrigin::Source) && location::overlap(source, folder) {
            return Err(same_place(source, folder));
        }
        Ok(())
    }

    /// The folder that a table's folder lies in, which must be that of a replicated database.
    pub(super) fn own_parent_folder(&mut self, table: &Struct) -> Result<String> {
        let name = model::name_of(table);
        let folder = TABLE.location(table).unwrap_or_default();
        let split = folder.trim_end_matches('/').rsplit_once('/');
        let (parent, _) = split.unwrap_or_default();
        if self.is_folder_of_database(parent, &name.db, table)? {
            return Ok(parent.to_owned());
        }
        // A table that was renamed into another database may have kept its folder.
        for db in self.metastore.selected_databases(self.selection)? {
            if self.is_folder_of_database(parent, self.selection.db_on_target(&db), table)? {
                return Ok(parent.to_owned());
            }
        }
        Err(moved(&name.to_string(), folder))
    }

    /// Whether a database keeps tables such as this one in a folder.
    fn is_folder_of_database(&mut self, folder: &str, db: &str, table: &Struct) -> Result<bool> {
        let found = self.database(db)?.unwrap_or_default();
        for field in [database::LOCATION, database::MANAGED_LOCATION] {
            if found
                .text(field)
                .is_some_and(|it| location::is_same(folder, it))
            {
                return Ok(true);
            }
        }
        // Hive 4 keeps its managed tables under a second root, which a database need not name.
        Ok(model::is_transactional(table)
            && folder.ends_with(&format!("/{db}.db"))
            && self.metastore.is_hive4()?)
    }

    /// Drops a table. Its files go too, if they are this replication's or if Hive manages them in
    /// its database's folder.
    pub(super) fn drop_own_table(&mut self, table: &Struct) -> Result<()> {
        let name = model::name_of(table);
        let Some(folder) = TABLE.location(table) else {
            return self.metastore.drop_table(&name, TableFiles::Delete);
        };
        // The metastore deletes only the files of a managed table, at the location that it knows.
        let is_left_by_hive =
            model::is_type(table, model::EXTERNAL) || TABLE.has_placeholder(table);
        let mut files = TableFiles::Delete;
        if Stamp::of(table, &self.job.name).is_none() {
            // The partitions of someone else's table may lie anywhere, so Hive must not delete them.
            if is_left_by_hive
                || !model::is_transactional(table)
                || self.own_parent_folder(table).is_err()
            {
                files = TableFiles::Keep;
            }
            if !is_left_by_hive && let Ok(parent) = self.own_parent_folder(table) {
                self.files.delete(folder, &parent)?;
            }
        } else if !has_given_folder(TABLE, table) {
            let parent = self.own_parent_folder(table)?;
            if is_left_by_hive {
                self.files.delete(folder, &parent)?;
            }
        }
        self.metastore.drop_table(&name, files)?;
        match TABLE
            .stated_location(table)
            .filter(|_| TABLE.has_placeholder(table))
        {
            Some(placeholder) => self.files.delete_if_empty(placeholder),
            None => Ok(()),
        }
    }

    /// Drops tables, materialized views first, since Hive must not lose what one was built from.
    pub(super) fn drop_own_tables(&mut self, mut tables: Vec<Struct>) -> Result<()> {
        tables.sort_by_key(|table| !model::is_type(table, model::MATERIALIZED_VIEW));
        tables
            .iter()
            .try_for_each(|table| self.drop_own_table(table))
    }
}

pub fn same_place(source: &str, target: &str) -> Error {
    Error::failed(format!(
        "the source's {source} and the target's {target} are the same place"
    ))
    .with_note("nothing there was changed")
    .with_help("check --from and --to, or copy into another database with --target-db")
}

pub fn moved(object: &str, folder: &str) -> Error {
    Error::failed(format!(
        "{object} on the target has been moved to {folder}, which txferry does not own"
    ))
    .with_note("nothing there was changed")
    .with_help("move it back, or drop it on the target to have it copied again")
}
