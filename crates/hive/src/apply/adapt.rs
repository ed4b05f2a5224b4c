//! What a definition from the source must look like on the target: with the target's names and
//! locations, and in the form that its version of Hive takes.

use crate::files::location;
use crate::image::FunctionImage;
use crate::model::{self, CATALOG, CONSTRAINT_KINDS, Constraint, HiveVersion, Layout};
use crate::model::{EXTERNAL, MANAGED, PARTITION, PLACEHOLDER, TABLE, TableName, TableSelection};
use crate::model::{built_from, function, partition, storage, table};
use crate::thrift::{Struct, Type, Value, fields};

/// The folder, in a database's, that holds the resources of its functions.
pub const FUNCTIONS_FOLDER: &str = "_functions";

/// A table's definition for the target. Without a `folder`, the target chooses one.
pub fn table(
    mut table: Struct,
    selection: &TableSelection,
    folder: Option<&str>,
    version: HiveVersion,
) -> Struct {
    let source = model::name_of(&table);
    let name = selection.on_target(&source);
    relocate(TABLE, &mut table, folder, None);
    if source.db != name.db
        && let Some(query) = table.text(table::EXPANDED_QUERY)
    {
        let query = model::rename_database(query, &source.db, &name.db);
        table.set(table::EXPANDED_QUERY, query);
    }
    if let Some(on_source) = table.child(table::BUILT_FROM) {
        table.set(table::BUILT_FROM, built_from(on_source, &name, selection));
        // The target cannot tell when a materialized view is out of date, so it must not answer
        // queries from it.
        table.set(table::REWRITE_ENABLED, false);
    }
    // All managed tables of Hive 4 are transactional. This is what it would make of any other.
    let is_plain_managed = model::is_type(&table, MANAGED) && !model::is_transactional(&table);
    if version == HiveVersion::Hive4 && is_plain_managed {
        let mut properties = table.properties(table::PROPERTIES);
        for key in ["EXTERNAL", "external.table.purge", "TRANSLATED_TO_EXTERNAL"] {
            properties.insert(key.to_owned(), "TRUE".to_owned());
        }
        table.set(table::TYPE, EXTERNAL);
        table.set(table::PROPERTIES, properties);
    }
    table.with(table::DB, name.db).with(table::CATALOG, CATALOG)
}

/// What a materialized view was built from, as far as that is replicated.
fn built_from(on_source: &Struct, view: &TableName, selection: &TableSelection) -> Struct {
    let mut tables = Vec::new();
    for name in on_source.texts(built_from::TABLES) {
        let Some((db, table)) = name.split_once('.') else {
            continue;
        };
        let name = TableName::new(db, table);
        if selection.contains(&name) {
            tables.push(selection.on_target(&name).to_string().into());
        }
    }
    fields!(
        built_from::CATALOG => CATALOG,
        built_from::DB => &view.db,
        built_from::VIEW => &view.table,
        built_from::TABLES => Value::Set(Type::Bytes, tables),
    )
}

/// A table's folder on the source, and its folder on the target.
pub type TableFolders<'a> = Option<(&'a str, &'a str)>;

/// A partition's definition for the target. `table` is the name there.
pub fn partition(
    mut partition: Struct,
    table: &TableName,
    folder: Option<&str>,
    table_folders: TableFolders<'_>,
) -> Struct {
    relocate(PARTITION, &mut partition, folder, table_folders);
    partition
        .with(partition::DB, &table.db)
        .with(partition::TABLE, &table.table)
        .with(partition::CATALOG, CATALOG)
}

/// Gives an object another folder. The URLs that it keeps into that folder, or into its table's,
/// move along: Spark's `path` property, and the folders of skewed values.
fn relocate(layout: Layout, object: &mut Struct, folder: Option<&str>, table: TableFolders<'_>) {
    let Some(old_folder) = layout.location(object).map(str::to_owned) else {
        return;
    };
    let moved = |url: &str| {
        if !url.contains(":/") {
            return None;
        }
        let mut moves = folder
            .map(|new| (old_folder.as_str(), new))
            .into_iter()
            .chain(table);
        moves.find_map(|(old, new)| Some(location::descend(new, &location::within(url, old)?)))
    };
    let suffix = match layout.spark_path(object) {
        Some(_) if layout.has_placeholder(object) => PLACEHOLDER,
        _ => "",
    };
    layout.edit_properties(object, |properties| {
        for value in properties.values_mut() {
            if let Some(url) = moved(value) {
                *value = url;
            }
        }
    });
    let Some(storage) = object.child_mut(layout.storage) else {
        return;
    };
    storage.take(storage::LOCATION);
    if let Some(folder) = folder {
        storage.set(storage::LOCATION, folder.to_owned() + suffix);
    }
    if let Some(skew) = storage.child_mut(storage::SKEW) {
        let mut entries = Vec::new();
        for (values, url) in skew.entries(storage::SKEW_LOCATIONS) {
            if let Some(url) = url.as_text().and_then(moved) {
                entries.push((values.clone(), url.into()));
            }
        }
        let locations = Value::Map(Type::List, Type::Bytes, entries);
        skew.set(storage::SKEW_LOCATIONS, locations);
    }
}

/// Copies the replicators' properties from the definition that the target has to the one that will
/// replace it. Both keep their properties in `field`.
pub(super) fn keep_replicator_properties(wanted: &mut Struct, found: &Struct, field: i16) {
    let mut properties = wanted.properties(field);
    for (key, value) in found.properties(field) {
        if model::is_replicator_property(&key) {
            properties.insert(key, value);
        }
    }
    wanted.set(field, properties);
}

/// The folder for the resources of a function. It is named as a table's would be.
pub(super) fn function_folder(db_folder: &str, name: &str) -> String {
    let name = TableName::new("", name).folder();
    location::join(db_folder, &format!("{FUNCTIONS_FOLDER}/{name}"))
}

/// A function's definition for the target, which points at the copies of its resources.
pub fn function(image: &FunctionImage, db: &str, db_folder: &str) -> Struct {
    let mut definition = image.definition.clone();
    let home = function_folder(db_folder, model::name_of_function(&definition));
    let mut resources = definition.take_children(function::RESOURCES);
    let files = resources.iter_mut().filter(|resource| {
        let url = resource.text(function::RESOURCE_URI);
        url.is_some_and(location::is_file)
    });
    for (index, resource) in files.enumerate() {
        let url = match image.resources.get(index).and_then(|it| it.files.first()) {
            Some(file) => format!("{home}/{index}/{}", file.name),
            None => String::new(),
        };
        resource.set(function::RESOURCE_URI, url);
    }
    definition
        .with(function::DB, db)
        .with(function::RESOURCES, Value::structs(resources))
}

/// A constraint for the target. Returns `None` for a foreign key that leads out of the policies.
pub fn constraint(source: &Constraint, selection: &TableSelection) -> Option<Constraint> {
    let kind = CONSTRAINT_KINDS.get(source.kind)?;
    if !source.all_tables(|table| selection.contains(table)) {
        return None;
    }
    let mut adapted = Constraint {
        table: selection.on_target(&source.table),
        parent: source.parent.as_ref().map(|it| selection.on_target(it)),
        ..source.clone()
    };
    for row in &mut adapted.rows {
        row.set(kind.db, &adapted.table.db);
        if let (Some(field), Some(parent)) = (kind.parent_db, &adapted.parent) {
            row.set(field, &parent.db);
        }
    }
    Some(adapted)
}
