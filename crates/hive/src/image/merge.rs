//! Makes one image of two that follow one another. These are the nullifier's rules, applied to what
//! has already been read.
//!
//! A table or partition that the second image drops costs nothing, and one that both have is copied
//! once.

use std::collections::{BTreeMap, BTreeSet};

use super::{DatabaseImage, Image, SyncLevel, TableContent, TableImage, TablePart};
use crate::model::{CONSTRAINT_KINDS, Constraint, TableName};

impl Image {
    /// Extends this image by the one that follows it.
    pub fn merge(&mut self, later: Image) {
        self.follow_renames_and_aborts(&later);
        self.merge_tables(later.tables, &later.vacated);
        for db in later.databases {
            self.merge_database(db);
        }
        self.vacated.extend(later.vacated);
        self.committed.extend(later.committed);
        self.aborted.extend(later.aborted);
        self.events_read += later.events_read;
        self.events_nullified += later.events_nullified;
        self.grants = later.grants.or(self.grants.take());
        self.read_at = later.read_at;
        self.next = later.next;
    }

    /// Updates the references of this image's tables to other tables and to transactions.
    fn follow_renames_and_aborts(&mut self, later: &Image) {
        let renames: BTreeMap<TableName, TableName> = later
            .tables
            .iter()
            .filter_map(|table| Some((table.name_before.clone()?, table.name.clone())))
            .collect();
        for content in self.tables.iter_mut().filter_map(|it| it.content.as_mut()) {
            if let Some(constraints) = &mut content.constraints {
                rename_in_constraints(constraints, &renames, &later.vacated);
            }
            if let Some(writes) = &mut content.writes {
                writes.owners.retain(|_, txn| !later.aborted.contains(txn));
            }
        }
    }

    fn merge_tables(&mut self, later: Vec<TableImage>, later_vacated: &BTreeSet<TableName>) {
        let mut earlier: BTreeMap<TableName, TableImage> = self
            .tables
            .drain(..)
            .map(|table| (table.name.clone(), table))
            .collect();
        for mut table in later {
            if let Some(name) = &table.name_before {
                if let Some(before) = earlier.remove(name) {
                    table = merge_table(before, table);
                } else if self.vacated.contains(name) {
                    table.name_before = None;
                }
            }
            self.tables.push(table);
        }
        // The other earlier tables stay as they are, unless they have lost their names.
        for table in &self.tables {
            earlier.remove(&table.name);
        }
        earlier.retain(|name, _| !later_vacated.contains(name));
        self.tables.extend(earlier.into_values());
    }

    fn merge_database(&mut self, mut later: DatabaseImage) {
        if let Some(index) = self.databases.iter().position(|db| db.name == later.name) {
            let before = self.databases.remove(index);
            later.functions = later.functions.or(before.functions);
        }
        self.databases.push(later);
    }
}

fn merge_table(before: TableImage, after: TableImage) -> TableImage {
    TableImage {
        name: after.name,
        name_before: before.name_before,
        named_at: [before.named_at, after.named_at].concat(),
        repair: before.repair.max(after.repair),
        content: match (before.content, after.content) {
            (Some(before), Some(after)) => Some(merge_content(before, after)),
            (before, after) => after.or(before),
        },
    }
}

fn merge_content(before: TableContent, mut after: TableContent) -> TableContent {
    let key = |part: &TablePart| part.name().map(str::to_owned);
    let mut earlier_parts: BTreeMap<_, TablePart> = before
        .parts
        .into_iter()
        .map(|part| (key(&part), part))
        .collect();
    let mut vacated: BTreeSet<String> = before.vacated.into_iter().collect();
    for part in &mut after.parts {
        let is_recreated = match part.name() {
            Some(name) => vacated.remove(name),
            None => false,
        };
        match earlier_parts.remove(&key(part)) {
            // The part's new files are pending, so the earlier ones stand until they come.
            Some(earlier) if lacks_files(part) && !lacks_files(&earlier) => *part = earlier,
            Some(earlier) => {
                part.level = part.level.max(earlier.level);
                part.statistics = part.statistics.take().or(earlier.statistics);
            }
            None if is_recreated => part.level = SyncLevel::Replace,
            None => {}
        }
    }
    vacated.extend(after.vacated);
    if !after.is_complete {
        earlier_parts.retain(|name, _| name.as_ref().is_none_or(|name| !vacated.contains(name)));
        after.parts.extend(earlier_parts.into_values());
    }
    if let (Some(before), Some(after)) = (before.writes, &mut after.writes) {
        after.highest = after.highest.max(before.highest);
        after.owners.extend(before.owners);
        after.ended.extend(before.ended);
    }
    TableContent {
        constraints: after.constraints.or(before.constraints),
        is_complete: after.is_complete || before.is_complete,
        vacated: vacated.into_iter().collect(),
        ..after
    }
}

fn lacks_files(part: &TablePart) -> bool {
    part.within.is_none() && part.folder.as_ref().is_none_or(|folder| folder.is_missing)
}

/// Gives constraints the new names of their tables, and removes those of tables that were dropped.
fn rename_in_constraints(
    constraints: &mut Vec<Constraint>,
    renames: &BTreeMap<TableName, TableName>,
    vacated: &BTreeSet<TableName>,
) {
    let survives = |name: &TableName| renames.contains_key(name) || !vacated.contains(name);
    constraints.retain(|constraint| constraint.all_tables(survives));
    for constraint in constraints {
        let Some(kind) = CONSTRAINT_KINDS.get(constraint.kind) else {
            continue;
        };
        let mut rename = |name: &mut TableName, db_field: i16| {
            if let Some(new_name) = renames.get(name) {
                *name = new_name.clone();
            }
            for row in &mut constraint.rows {
                row.set(db_field, &name.db);
                row.set(db_field + 1, &name.table);
            }
        };
        if let (Some(parent), Some(db_field)) = (&mut constraint.parent, kind.parent_db) {
            rename(parent, db_field);
        }
        rename(&mut constraint.table, kind.db);
    }
}
