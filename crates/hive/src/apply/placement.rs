//! Gives each table on the target the name that it has after the batch, and drops those that have
//! ended.
//!
//! Every table that txferry makes has a stamp: the position of the event that last gave it its
//! name. A stamp from before the batch means the table that had that name then. A later one was
//! written by a load that did not finish, and says by itself which table this is. So a swap of two
//! names can be cut off anywhere, and no table is mistaken. A table without this replication's
//! stamp is never changed.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use txferry_core::{Error, Result};

use super::{Applier, tables_in};
use crate::files::location;
use crate::image::TableImage;
use crate::model::names::TableName;
use crate::model::{self, MATERIALIZED_VIEW, TABLE, database, storage, table};
use crate::thrift::Struct;

const STAMP: &str = "txferry.stamp";

/// The generation and the position, if the table is this replication's.
fn stamp_of(table: &Struct, replication: &str) -> Option<(u64, u64)> {
    let rest = table
        .property(table::PROPERTIES, STAMP)?
        .strip_prefix(replication)?
        .strip_prefix(':')?;
    let (generation, position) = rest.split_once(':')?;
    generation.parse().ok().zip(position.parse().ok())
}

/// Says whether the table had this replication's stamp.
pub fn unstamp(table: &mut Struct, replication: &str) -> bool {
    let (was_ours, mut properties) = (
        stamp_of(table, replication).is_some(),
        table.properties(table::PROPERTIES),
    );
    properties.remove(STAMP);
    table.set(table::PROPERTIES, properties);
    was_ours
}

impl Applier<'_> {
    pub(super) fn position_of(&self, table: &TableImage) -> u64 {
        table.namings.last().copied().unwrap_or(self.image.from)
    }

    pub(super) fn stamp(&self, definition: &mut Struct, position: u64) {
        let mut properties = definition.properties(table::PROPERTIES);
        properties.insert(
            STAMP.to_owned(),
            format!(
                "{}:{}:{position}",
                self.job.name, self.checkpoint.generation
            ),
        );
        definition.set(table::PROPERTIES, properties);
    }

    /// Gives the definition of each of the image's tables that the target has, by the index of the
    /// image.
    pub(super) fn place_tables(&mut self) -> Result<BTreeMap<usize, Struct>> {
        let image = self.image;
        let known = image
            .tables
            .iter()
            .flat_map(|table| table.origin.iter().chain([&table.name]));
        let mut names: BTreeSet<TableName> = known
            .chain(&image.vacated)
            .map(|name| self.on_target(name))
            .collect();
        if image.is_bootstrap {
            names.extend(tables_in(self.metastore, &self.checkpoint.selection)?);
        }
        let (mut by_naming, mut by_origin, mut by_name) =
            (HashMap::new(), HashMap::new(), HashMap::new());
        for (index, table) in image.tables.iter().enumerate() {
            by_naming.extend(table.namings.iter().map(|position| (*position, index)));
            by_origin.extend(
                table
                    .origin
                    .iter()
                    .map(|name| (self.on_target(name), index)),
            );
            by_name.insert(self.on_target(&table.name), table);
        }
        let (mut found, mut ended) = (BTreeMap::new(), Vec::new());
        for (name, definition) in self.metastore.tables(&names)? {
            let index = match stamp_of(&definition, &self.job.name) {
                None if by_name
                    .get(&name)
                    .is_some_and(|table| table.content.is_some() || !table.namings.is_empty()) =>
                {
                    return Err(Error::failed(format!(
                        "the target has a table {name} that this replication did not make"
                    ))
                    .with_help("rename or drop it there, and run again"));
                }
                None => continue,
                Some((generation, _)) if generation != self.checkpoint.generation => None,
                Some((_, position)) if position > image.next.position => {
                    return Err(Error::failed(format!(
                        "{name} on the target is newer than what is being loaded"
                    ))
                    .with_help("repeat the command that was interrupted, or load a newer dump"));
                }
                Some((_, position)) if position > image.from => by_naming.get(&position),
                Some(_) => by_origin.get(&name),
            };
            match index.filter(|index| !found.contains_key(*index)) {
                Some(index) => _ = found.insert(*index, definition),
                None => ended.push(definition),
            }
        }
        // A materialized view holds on to the tables that it was built from.
        ended.sort_by_key(|table| !model::is_type(table, MATERIALIZED_VIEW));
        ended.iter().try_for_each(|table| self.drop_table(table))?;
        self.rename_tables(&mut found)?;
        Ok(found)
    }

    pub(super) fn drop_table(&mut self, table: &Struct) -> Result<()> {
        let name = model::name_of(table);
        if let Some(folder) = TABLE.location(table) {
            let home = self.home_of(table)?;
            if model::is_type(table, model::EXTERNAL) {
                self.files.delete(folder, &home)?;
            }
        }
        self.metastore.drop_table(&name, true)
    }

    fn rename_tables(&mut self, found: &mut BTreeMap<usize, Struct>) -> Result<()> {
        let (image, selection) = (self.image, self.checkpoint.selection.clone());
        let goal = |index: usize| selection.on_target(&image.tables[index].name);
        let mut movers: BTreeMap<TableName, usize> = found
            .iter()
            .map(|(index, it)| (model::name_of(it), *index))
            .collect();
        movers.retain(|name, index| *name != goal(*index));
        while let Some((first, index)) = movers
            .first_key_value()
            .map(|(name, index)| (name.clone(), *index))
        {
            let free = movers
                .iter()
                .find(|(_, index)| !movers.contains_key(&goal(**index)));
            // With none free the names form a ring, which one table leaves for a moment.
            let aside = goal(index).while_moving(self.position_of(&image.tables[index]));
            let (from, index, to) = free.map_or((first, index, aside), |(name, index)| {
                (name.clone(), *index, goal(*index))
            });
            let Some(table) = found.get_mut(&index) else {
                break;
            };
            *table = self.rename(table.clone(), &to, self.position_of(&image.tables[index]))?;
            movers.remove(&from);
            movers.extend((to != goal(index)).then_some((to, index)));
        }
        Ok(())
    }

    fn rename(&mut self, mut table: Struct, to: &TableName, position: u64) -> Result<Struct> {
        let from = model::name_of(&table);
        if let Some(folder) = TABLE.location(&table).map(str::to_owned) {
            let db = self.existing_database(&to.db)?;
            let home = if from.db == to.db {
                self.home_of(&table)?
            } else {
                db.text(database::LOCATION).unwrap_or_default().into()
            };
            let usual = location::join(&home, &to.folder());
            if let Some(storage) = table.child_mut(table::STORAGE)
                && self.files.exists(&usual)?
            {
                // Hive leaves the files where they are if the location is spelled differently.
                storage.set(
                    storage::LOCATION,
                    folder
                        .strip_suffix('/')
                        .map_or(format!("{folder}/"), str::to_owned),
                );
            }
        }
        self.stamp(&mut table, position);
        table.retain(|id| id <= table::OWNER_TYPE);
        self.metastore.alter_table(
            &from,
            table.with(table::DB, &to.db).with(table::NAME, &to.table),
        )?;
        self.read_back(to)
    }

    pub(super) fn read_back(&mut self, name: &TableName) -> Result<Struct> {
        let found = self.metastore.tables([name])?.remove(name);
        found.ok_or_else(|| Error::transient(format!("{name} has vanished from the target")))
    }

    /// The folder of the replicated database that a table's own folder lies in. No other place is
    /// ever written to.
    pub(super) fn home_of(&mut self, table: &Struct) -> Result<String> {
        let (name, folder) = (
            model::name_of(table),
            TABLE.location(table).unwrap_or_default(),
        );
        let parent = folder
            .trim_end_matches('/')
            .rsplit_once('/')
            .map_or("", |(parent, _)| parent);
        let selection = self.checkpoint.selection.clone();
        for db in [name.db.as_str()].into_iter().chain(
            selection
                .databases()
                .into_iter()
                .map(|db| selection.db_on_target(db)),
        ) {
            let found = self.database(db)?.unwrap_or_default();
            let mut homes = [database::LOCATION, database::MANAGED_LOCATION]
                .into_iter()
                .filter_map(|id| found.text(id));
            // Hive 4 keeps its managed tables under a second root, which a database need not name.
            let is_managed_home =
                || model::is_transactional(table) && parent.ends_with(&format!("/{db}.db"));
            if homes.any(|home| location::within(parent, home).is_some_and(|rest| rest.is_empty()))
                || (is_managed_home() && self.metastore.is_hive4()?)
            {
                return Ok(parent.to_owned());
            }
        }
        Err(moved(&name.to_string(), folder))
    }
}

pub(super) fn moved(object: &str, folder: &str) -> Error {
    Error::failed(format!(
        "{object} on the target has been moved to {folder}, which txferry does not own"
    ))
    .with_note("nothing there was changed")
    .with_help("move it back, or drop it on the target to have it copied again")
}
