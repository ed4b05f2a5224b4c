//! Makes one image of two that follow one another: the nullifier's rules, for what has already been
//! read.
//!
//! A table or partition that the second one ends costs nothing, and one that both have is copied
//! once.

use std::collections::{BTreeMap, BTreeSet};

use crate::image::{Image, SyncLevel, TableContent, TableImage, TablePart};
use crate::model::CONSTRAINT_KINDS;
use crate::model::names::TableName;

pub fn merge(image: &mut Image, later: Image) {
    let mut earlier: BTreeMap<TableName, TableImage> = image
        .tables
        .drain(..)
        .map(|it| (it.name.clone(), it))
        .collect();
    let renames: BTreeMap<_, _> = later
        .tables
        .iter()
        .filter_map(|it| Some((it.origin.clone()?, it.name.clone())))
        .collect();
    for content in earlier.values_mut().flat_map(|table| &mut table.content) {
        rename_in_constraints(content, &renames, &later.vacated);
        let owners = content.writes.iter_mut().map(|writes| &mut writes.owners);
        owners.for_each(|owners| owners.retain(|_, txn| !later.aborted.contains(txn)));
    }
    for mut table in later.tables {
        match table.origin.as_ref().and_then(|name| earlier.remove(name)) {
            Some(before) => {
                (table.origin, table.namings) =
                    (before.origin, [before.namings, table.namings].concat());
                table.content = match (before.content, table.content) {
                    (Some(before), Some(after)) => Some(merge_content(before, after)),
                    (before, after) => after.or(before),
                };
            }
            None => table.origin = table.origin.filter(|name| !image.vacated.contains(name)),
        }
        image.tables.push(table);
    }
    let taken: BTreeSet<TableName> = image
        .tables
        .iter()
        .map(|table| table.name.clone())
        .collect();
    image.tables.extend(
        earlier
            .into_values()
            .filter(|it| !later.vacated.contains(&it.name) && !taken.contains(&it.name)),
    );
    for mut db in later.databases {
        let before = image
            .databases
            .iter()
            .position(|it| it.name == db.name)
            .map(|at| image.databases.remove(at));
        db.functions = db.functions.or(before.and_then(|before| before.functions));
        image.databases.push(db);
    }
    image.vacated.extend(later.vacated);
    image.committed.extend(later.committed);
    image.aborted.extend(later.aborted);
    image.events_read += later.events_read;
    image.events_nullified += later.events_nullified;
    image.next = later.next;
}

fn merge_content(before: TableContent, mut after: TableContent) -> TableContent {
    let key = |part: &TablePart| part.name().map(str::to_owned);
    let mut parts: BTreeMap<_, TablePart> = before
        .parts
        .into_iter()
        .map(|part| (key(&part), part))
        .collect();
    let mut vacated: BTreeSet<String> = before.vacated.into_iter().collect();
    for part in &mut after.parts {
        let is_reborn = part.name().is_some_and(|name| vacated.remove(name));
        match parts.remove(&key(part)) {
            // Its files are owed, so the earlier ones stand until then.
            Some(earlier) if part.folder.is_none() && earlier.folder.is_some() => *part = earlier,
            Some(earlier) => part.level = part.level.max(earlier.level),
            None if is_reborn => part.level = SyncLevel::Replace,
            None => {}
        }
    }
    vacated.extend(after.vacated);
    let is_kept = |part: &TablePart| {
        !after.is_complete && part.name().is_none_or(|name| !vacated.contains(name))
    };
    after.parts.extend(parts.into_values().filter(is_kept));
    if let Some((before, after)) = before.writes.zip(after.writes.as_mut()) {
        after.highest = after.highest.max(before.highest);
        after.owners.extend(before.owners);
        after.ended.extend(before.ended);
    }
    let (constraints, is_complete) = (
        after.constraints.or(before.constraints),
        after.is_complete || before.is_complete,
    );
    TableContent {
        constraints,
        is_complete,
        vacated: vacated.into_iter().collect(),
        ..after
    }
}

fn rename_in_constraints(
    content: &mut TableContent,
    renames: &BTreeMap<TableName, TableName>,
    vacated: &BTreeSet<TableName>,
) {
    let Some(constraints) = &mut content.constraints else {
        return;
    };
    constraints.retain(|it| {
        it.parent
            .iter()
            .chain([&it.table])
            .all(|name| renames.contains_key(name) || !vacated.contains(name))
    });
    for constraint in constraints {
        let Some(kind) = CONSTRAINT_KINDS.get(constraint.kind) else {
            continue;
        };
        for (name, db) in constraint
            .parent
            .iter_mut()
            .zip(kind.parent_db)
            .chain([(&mut constraint.table, kind.db)])
        {
            *name = renames.get(name).unwrap_or(name).clone();
            for row in &mut constraint.rows {
                row.set(db, &name.db);
                row.set(db + 1, &name.table);
            }
        }
    }
}
