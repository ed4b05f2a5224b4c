//! Gives each table on the target the name that it has after the batch, and drops those that the
//! batch has dropped.
//!
//! A table's [`Stamp`] says which of the image's tables it is. A stamp from before the batch means
//! the table that had that name then. A later one was written by a load that did not finish, and
//! holds the position of an event that created or renamed one certain table. So a swap of two names
//! can be cut off anywhere, and no table is mistaken for another.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use txferry_core::{Error, Result};

use super::stamp::Stamp;
use super::{Applier, ownership};
use crate::files::location;
use crate::image::Image;
use crate::model::{self, MATERIALIZED_VIEW, TABLE, TableName, TableSelection, storage, table};
use crate::thrift::Struct;

/// The target's definitions of an image's tables, by their indexes in the image.
pub type FoundTables = BTreeMap<usize, Struct>;

/// The ways to find a table in an image. All names are the target's.
#[derive(Default)]
struct ImageIndex {
    /// By the position of an event that created or renamed it.
    by_event: HashMap<u64, usize>,
    by_name_before: HashMap<TableName, usize>,
    /// The names under which the image defines a table, or gives one a new name.
    needed_names: BTreeSet<TableName>,
}

impl ImageIndex {
    fn of(image: &Image, selection: &TableSelection) -> Self {
        let mut lookup = Self::default();
        for (index, table) in image.tables.iter().enumerate() {
            for position in &table.named_at {
                lookup.by_event.insert(*position, index);
            }
            if let Some(name) = &table.name_before {
                lookup
                    .by_name_before
                    .insert(selection.on_target(name), index);
            }
            if table.content.is_some() || !table.named_at.is_empty() {
                lookup.needed_names.insert(selection.on_target(&table.name));
            }
        }
        lookup
    }
}

impl Applier<'_> {
    /// Returns those of the image's tables that the target has, under their new names.
    pub(super) fn drop_and_rename_tables(&mut self) -> Result<FoundTables> {
        let lookup = ImageIndex::of(self.image, self.selection);
        let names = self.names_in_question()?;
        let mut found = FoundTables::new();
        let mut dropped = Vec::new();
        for (name, definition) in self.metastore.tables(&names)? {
            let Some(stamp) = Stamp::of(&definition, &self.job.name) else {
                if lookup.needed_names.contains(&name) {
                    return Err(Error::failed(format!(
                        "the target has a table {name} that this replication did not make"
                    ))
                    .with_help("rename or drop it there, and run again"));
                }
                continue;
            };
            match self.identify(&name, stamp, &lookup)? {
                Some(index) if !found.contains_key(&index) => {
                    found.insert(index, definition);
                }
                _ => dropped.push(definition),
            }
        }
        // Hive does not drop a table that a materialized view was built from, so those go first.
        dropped.sort_by_key(|table| !model::is_type(table, MATERIALIZED_VIEW));
        for table in &dropped {
            self.drop_own_table(table)?;
        }
        self.rename_tables(&mut found)?;
        Ok(found)
    }

    /// Every name under which the target may have a table that the image changes or drops.
    fn names_in_question(&mut self) -> Result<BTreeSet<TableName>> {
        let mut names = BTreeSet::new();
        for table in &self.image.tables {
            names.insert(self.selection.on_target(&table.name));
            if let Some(name) = &table.name_before {
                names.insert(self.selection.on_target(name));
            }
        }
        for name in &self.image.vacated {
            names.insert(self.selection.on_target(name));
        }
        if self.image.is_bootstrap {
            names.extend(ownership::selected_tables(self.metastore, self.selection)?);
        }
        Ok(names)
    }

    /// The index in the image of a table on the target. `None` means that it must be dropped.
    fn identify(
        &self,
        name: &TableName,
        stamp: Stamp,
        lookup: &ImageIndex,
    ) -> Result<Option<usize>> {
        if stamp.generation != self.checkpoint.generation {
            return Ok(None);
        }
        if stamp.position > self.image.next.position {
            return Err(Error::failed(format!(
                "{name} on the target is newer than what is being loaded"
            ))
            .with_help("repeat the command that was interrupted, or load a newer dump"));
        }
        if stamp.position > self.image.from {
            Ok(lookup.by_event.get(&stamp.position).copied())
        } else {
            Ok(lookup.by_name_before.get(name).copied())
        }
    }

    /// Renames tables in an order in which each new name is free.
    fn rename_tables(&mut self, found: &mut FoundTables) -> Result<()> {
        let tables = &self.image.tables;
        let selection = self.selection;
        let goal = |index: usize| selection.on_target(&tables[index].name);
        // The tables that do not have their final names yet, by their present ones.
        let mut waiting = BTreeMap::new();
        for (index, definition) in found.iter() {
            let name = model::name_of(definition);
            if name != goal(*index) {
                waiting.insert(name, *index);
            }
        }
        while let Some(&first) = waiting.values().next() {
            let is_goal_free = |index: &&usize| !waiting.contains_key(&goal(**index));
            let (index, to) = match waiting.values().find(is_goal_free) {
                Some(&index) => (index, goal(index)),
                // The names form a ring, which one table breaks by taking a temporary name.
                None => {
                    let position = self.stamp_for(&tables[first]).position;
                    (first, goal(first).temporary(position))
                }
            };
            let definition = found[&index].clone();
            waiting.remove(&model::name_of(&definition));
            let stamp = self.stamp_for(&tables[index]);
            found.insert(index, self.rename(definition, &to, stamp)?);
            if to != goal(index) {
                waiting.insert(to, index);
            }
        }
        Ok(())
    }

    /// Renames and stamps a table in one call, and returns its new definition.
    fn rename(&mut self, mut table: Struct, to: &TableName, stamp: Stamp) -> Result<Struct> {
        let from = model::name_of(&table);
        if let Some(folder) = TABLE.location(&table) {
            let db = self.existing_database(&to.db)?;
            let parent = if from.db == to.db {
                self.own_parent_folder(&table)?
            } else {
                model::folder_of_database(&db).to_owned()
            };
            if self.files.exists(&location::join(&parent, &to.folder()))? {
                // Hive would move the files to the new name's folder, which is taken. It leaves
                // them where they are if the location is spelled differently.
                let respelled = match folder.strip_suffix('/') {
                    Some(without_slash) => without_slash.to_owned(),
                    None => format!("{folder}/"),
                };
                if let Some(storage) = table.child_mut(table::STORAGE) {
                    storage.set(storage::LOCATION, respelled);
                }
            }
        }
        stamp.put_on(&mut table, &self.job.name);
        table.retain(|id| id <= table::OWNER_TYPE);
        table.set(table::DB, &to.db);
        table.set(table::NAME, &to.table);
        self.metastore.alter_table(&from, table)?;
        self.read_back(to)
    }
}
