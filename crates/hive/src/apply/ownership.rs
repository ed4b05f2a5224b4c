//! Which of the target's tables and folders a replication may change.
//!
//! txferry writes only in the folder of a table that lies directly in the folder of a replicated
//! database, and never in a folder of the source.

use txferry_core::{Error, Result};

use super::Applier;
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
    for db in selection.databases() {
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
        self.own_parent_folder(table)?;
        // A dump may come from another machine, where the same path is another place.
        if let FileOrigin::Source = self.origin {
            let expect_apart = |source: &str| {
                if location::overlap(source, folder) {
                    return Err(same_place(source, folder));
                }
                Ok(())
            };
            if let Some(source) = TABLE.location(&content.definition.unpack()) {
                expect_apart(source)?;
            }
            for source in content.parts.iter().filter_map(|it| it.folder.as_ref()) {
                expect_apart(&source.location)?;
            }
        }
        Ok(Some(folder.to_owned()))
    }

    /// The folder that a table's folder lies in, which must be that of a replicated database.
    pub(super) fn own_parent_folder(&mut self, table: &Struct) -> Result<String> {
        let name = model::name_of(table);
        let folder = TABLE.location(table).unwrap_or_default();
        let split = folder.trim_end_matches('/').rsplit_once('/');
        let (parent, _) = split.unwrap_or_default();
        // A table that was renamed into another database may have kept its folder.
        let mut candidates = vec![name.db.as_str()];
        for db in self.selection.databases() {
            candidates.push(self.selection.db_on_target(db));
        }
        for db in candidates {
            if self.is_folder_of_database(parent, db, table)? {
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

    /// Drops a table with its files, once it is certain that they are this replication's.
    pub(super) fn drop_own_table(&mut self, table: &Struct) -> Result<()> {
        if let Some(folder) = TABLE.location(table) {
            let parent = self.own_parent_folder(table)?;
            // The metastore deletes only the files of a managed table.
            if model::is_type(table, model::EXTERNAL) {
                self.files.delete(folder, &parent)?;
            }
        }
        self.metastore
            .drop_table(&model::name_of(table), TableFiles::Delete)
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
