//! What a definition from the source must look like on the target: its names, its locations, and
//! Hive 4's ways.

use super::view_text::rename_database;
use crate::files::location;
use crate::image::FunctionImage;
use crate::model::names::{TableName, TableSelection};
use crate::model::{self, CATALOG, CONSTRAINT_KINDS, Constraint, Layout, PARTITION, TABLE};
use crate::model::{EXTERNAL, MANAGED, function, partition, storage, table};
use crate::thrift::{Struct, Type, Value};

/// Without a folder, the target chooses one.
pub fn table(
    mut table: Struct,
    selection: &TableSelection,
    folder: Option<&str>,
    is_hive4: bool,
) -> Struct {
    let source = model::name_of(&table);
    let name = selection.on_target(&source);
    relocate(TABLE, &mut table, folder);
    if let Some(query) = table
        .text(table::EXPANDED_QUERY)
        .filter(|_| source.db != name.db)
    {
        table.set(
            table::EXPANDED_QUERY,
            rename_database(query, &source.db, &name.db),
        );
    }
    if let Some(built_from) = table.child_mut(table::BUILT_FROM) {
        let used = built_from
            .texts(4)
            .filter_map(|used| used.split_once('.'))
            .map(|(db, it)| TableName::new(db, it));
        let used = used
            .filter(|used| selection.contains(used))
            .map(|used| selection.on_target(&used).to_string().into());
        let used = Value::Set(Type::Bytes, used.collect());
        *built_from =
            crate::thrift::fields!(1 => CATALOG, 2 => &name.db, 3 => &name.table, 4 => used);
        // The target cannot tell when a materialized view has gone stale, so it must not answer
        // queries from it.
        table.set(table::REWRITE_ENABLED, false);
    }
    // Hive 4 has no managed tables but transactional ones, and this is what it would make of
    // another.
    if is_hive4 && model::is_type(&table, MANAGED) && !model::is_transactional(&table) {
        let mut properties = table.properties(table::PROPERTIES);
        let marks = ["EXTERNAL", "external.table.purge", "TRANSLATED_TO_EXTERNAL"];
        properties.extend(marks.map(|key| (key.to_owned(), "TRUE".to_owned())));
        table = table
            .with(table::TYPE, EXTERNAL)
            .with(table::PROPERTIES, properties);
    }
    table.with(table::DB, name.db).with(table::CATALOG, CATALOG)
}

pub fn partition(mut partition: Struct, table: &TableName, folder: Option<&str>) -> Struct {
    relocate(PARTITION, &mut partition, folder);
    partition
        .with(partition::DB, &table.db)
        .with(partition::TABLE, &table.table)
        .with(partition::CATALOG, CATALOG)
}

/// Also moves the paths into its folder that an object keeps elsewhere: Spark's `path`, and those
/// of skewed values.
fn relocate(layout: Layout, object: &mut Struct, folder: Option<&str>) {
    let Some(old) = layout.location(object).map(str::to_owned) else {
        return;
    };
    let moved = |path: &str| {
        let rest = location::within(path, &old).filter(|_| path.contains(":/"))?;
        folder.map(|folder| {
            location::join(folder, &rest)
                .trim_end_matches('/')
                .to_owned()
        })
    };
    layout.edit_properties(object, |properties| {
        properties
            .values_mut()
            .for_each(|value| *value = moved(value).unwrap_or_else(|| std::mem::take(value)));
    });
    let Some(storage) = object.child_mut(layout.storage) else {
        return;
    };
    storage.take(storage::LOCATION);
    folder
        .into_iter()
        .for_each(|folder| storage.set(storage::LOCATION, folder));
    if let Some(skew) = storage.child_mut(storage::SKEW) {
        let entries = skew.entries(storage::SKEW_LOCATIONS).iter();
        let entries = entries
            .filter_map(|(values, path)| Some((values.clone(), moved(path.as_text()?)?.into())));
        skew.set(
            storage::SKEW_LOCATIONS,
            Value::Map(Type::List, Type::Bytes, entries.collect()),
        );
    }
}

pub fn function_folder(db_folder: &str, name: &str) -> String {
    location::join(
        db_folder,
        &format!("_functions/{}", TableName::new("", name).folder()),
    )
}

pub fn function(image: &FunctionImage, db: &str, db_folder: &str) -> Struct {
    let mut definition = image.definition.clone();
    let home = function_folder(
        db_folder,
        definition.text(function::NAME).unwrap_or_default(),
    );
    let (mut resources, mut files) = (
        definition.take_children(function::RESOURCES),
        image.resources.iter().enumerate(),
    );
    for resource in resources.iter_mut().filter(|it| {
        it.text(function::RESOURCE_URI)
            .is_some_and(location::is_file)
    }) {
        let copy = files.next().and_then(|(index, folder)| {
            Some(format!("{home}/{index}/{}", folder.files.first()?.name))
        });
        resource.set(function::RESOURCE_URI, copy.unwrap_or_default());
    }
    definition
        .with(function::DB, db)
        .with(function::RESOURCES, Value::structs(resources))
}

pub fn is_carried(constraint: &Constraint, selection: &TableSelection) -> bool {
    constraint
        .parent
        .iter()
        .chain([&constraint.table])
        .all(|table| selection.contains(table))
}

/// Takes a name on the target.
pub fn is_replicated(table: &TableName, selection: &TableSelection) -> bool {
    let mut sources = selection
        .databases()
        .into_iter()
        .filter(|db| selection.db_on_target(db) == table.db);
    sources.any(|db| selection.contains(&TableName::new(db, &table.table)))
}

pub fn constraint(source: &Constraint, selection: &TableSelection) -> Option<Constraint> {
    let kind = CONSTRAINT_KINDS
        .get(source.kind)
        .filter(|_| is_carried(source, selection))?;
    let (table, parent) = (
        selection.on_target(&source.table),
        source.parent.as_ref().map(|it| selection.on_target(it)),
    );
    let mut rows = source.rows.clone();
    for row in &mut rows {
        row.set(kind.db, &table.db);
        kind.parent_db
            .into_iter()
            .zip(&parent)
            .for_each(|(id, parent)| row.set(id, &parent.db));
    }
    Some(Constraint {
        kind: source.kind,
        name: source.name.clone(),
        table,
        parent,
        rows,
    })
}
