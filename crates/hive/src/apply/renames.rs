//! Gives each table on the target the name that it has after the batch, and drops those that the
//! batch has dropped.
//!
//! A table's [`Stamp`] says which of the image's tables it is. A stamp from before the batch means
//! the table that had that name then. A later one was written by a load that did not finish, and
//! holds the position of an event that created or renamed one certain table. So a swap of two names
//! can be cut off anywhere, and no table is mistaken for another.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use txferry_core::{Error, Result};

use super::stamp::{Stamp, has_given_folder};
use super::{Applier, ownership};
use crate::files::location;
use crate::image::{Image, Repair};
use crate::model::{self, TABLE, TableName, TableSelection, storage, table};
use crate::thrift::Struct;

/// The target's definitions of an image's tables, by their indexes in the image.
pub type FoundTables = BTreeMap<usize, Struct>;

/// The ways to find a table in an image. All names are the target's.
#[derive(Default)]
struct ImageIndex {
    /// By the position of an event that created or renamed it.
    by_event: HashMap<u64, usize>,
    by_name_before: HashMap<TableName, usize>,
    by_name: HashMap<TableName, usize>,
}

/// What becomes of a table of the target that has no current stamp.
enum Fate {
    Stays,
    Dropped,
    /// It becomes the image's table with this index.
    TakenOver(usize),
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
            lookup
                .by_name
                .insert(selection.on_target(&table.name), index);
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
        let mut strangers = Vec::new();
        for (name, definition) in self.metastore.tables(&names)? {
            let Some(stamp) = self.current_stamp(&definition) else {
                strangers.push((name, definition));
                continue;
            };
            match self.identify(&name, stamp, &lookup)? {
                Some(index) if !found.contains_key(&index) => {
                    found.insert(index, definition);
                }
                _ => dropped.push(definition),
            }
        }
        for (name, definition) in strangers {
            let index = lookup.by_name.get(&name).copied();
            match self.fate_of_stranger(&definition, index, &found)? {
                Fate::Stays => {}
                Fate::Dropped => dropped.push(definition),
                Fate::TakenOver(index) => {
                    found.insert(index, definition);
                }
            }
        }
        self.drop_own_tables(dropped)?;
        self.rename_tables(&mut found)?;
        Ok(found)
    }

    /// Decides on a table that has no current stamp. `index` is that of the image's table of its
    /// name.
    fn fate_of_stranger(
        &self,
        definition: &Struct,
        index: Option<usize>,
        found: &FoundTables,
    ) -> Result<Fate> {
        let name = model::name_of(definition);
        let owner = Stamp::owner(definition);
        let is_ours = owner == Some(&self.job.name);
        let Some(index) = index else {
            // A reconcile decides on it at its end.
            let is_outdated = is_ours && !self.checkpoint.cursor.is_reconciling();
            return Ok(if is_outdated {
                Fate::Dropped
            } else {
                Fate::Stays
            });
        };
        let table = &self.image.tables[index];
        let takes_over =
            table.repair >= Repair::Takeover || self.checkpoint.cursor.is_reconciling();
        let is_in_the_way = table.content.is_some() || found.contains_key(&index);
        if !takes_over && is_ours {
            Ok(Fate::Dropped)
        } else if !is_in_the_way {
            Ok(Fate::Stays)
        } else if let Some(owner) = owner.filter(|_| !is_ours) {
            Err(Error::failed(format!(
                "the target's table {name} belongs to the replication {owner}"
            ))
            .with_help(format!(
                "remove that with `txferry drop --name {owner}`, or skip the table"
            )))
        } else if takes_over && found.contains_key(&index) {
            Ok(Fate::Dropped)
        } else if takes_over && table.content.as_ref().is_some_and(|it| it.is_complete) {
            Ok(Fate::TakenOver(index))
        } else {
            let object = &table.name;
            Err(Error::failed(format!(
                "the target has a table {name} that this replication did not make"
            ))
            .with_help(format!(
                "rename or drop it there; or `txferry resync {object}` makes it equal to the \
                     source's, and `txferry skip {object}` leaves it alone"
            )))
        }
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
        names.retain(|name| !self.is_skipped(name));
        Ok(names)
    }

    /// The index in the image of a table on the target. `None` means that it must be dropped.
    fn identify(
        &self,
        name: &TableName,
        stamp: Stamp,
        lookup: &ImageIndex,
    ) -> Result<Option<usize>> {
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
        let may_move = !has_given_folder(TABLE, &table) && !TABLE.has_placeholder(&table);
        if let Some(folder) = TABLE.location(&table).filter(|_| may_move) {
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
