//! Hive's objects as txferry sees them: their names, their definitions and their transactions.
//!
//! A definition stays a Thrift [`Struct`], so that what txferry does not know of it is carried too.

mod attributes;
mod constraint;
mod fields;
mod grant;
mod layout;
mod names;
mod selection;
mod txns;
mod view_text;

pub use self::attributes::{Attributes, is_replicator_property};
pub use self::constraint::{CONSTRAINT_KINDS, Constraint, ConstraintKind, FOREIGN_KEY};
pub use self::fields::{built_from, column, database, function, partition, storage, table};
pub use self::grant::Grant;
pub use self::layout::{Layout, PARTITION, PLACEHOLDER, TABLE};
pub use self::names::{TableName, partition_name};
pub use self::selection::{TableSelection, lower_case};
pub use self::txns::{CompactionKind, TxnSnapshot, WriteIds};
pub use self::view_text::rename_database;
use crate::thrift::Struct;

/// The only catalog of a metastore that is replicated.
pub const CATALOG: &str = "hive";

pub const MANAGED: &str = "MANAGED_TABLE";
pub const EXTERNAL: &str = "EXTERNAL_TABLE";
pub const VIEW: &str = "VIRTUAL_VIEW";
pub const MATERIALIZED_VIEW: &str = "MATERIALIZED_VIEW";

/// A metastore's major version. Anything newer counts as Hive 4.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HiveVersion {
    Hive3,
    Hive4,
}

pub fn name_of(table: &Struct) -> TableName {
    TableName::new(
        table.text(table::DB).unwrap_or_default(),
        table.text(table::NAME).unwrap_or_default(),
    )
}

/// Whether a table has this property, set to `true`.
pub fn is_true(table: &Struct, property: &str) -> bool {
    table
        .property(table::PROPERTIES, property)
        .is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

pub fn is_type(table: &Struct, kind: &str) -> bool {
    table.text(table::TYPE) == Some(kind)
}

pub fn is_transactional(table: &Struct) -> bool {
    is_true(table, "transactional")
}

pub fn is_insert_only(table: &Struct) -> bool {
    table
        .property(table::PROPERTIES, "transactional_properties")
        .is_some_and(|kind| kind.eq_ignore_ascii_case("insert_only"))
}

/// What keeps a table's rows, if copying its folder does not carry them: Iceberg, whose metadata
/// names every file by its full path, or another system such as HBase.
pub fn foreign_handler(table: &Struct) -> Option<&str> {
    let property = |key| table.property(table::PROPERTIES, key);
    if property("metadata_location").is_some() || spark_provider(table) == Some("iceberg") {
        return Some("Iceberg");
    }
    property("storage_handler").filter(|handler| !handler.ends_with(".DeltaStorageHandler"))
}

/// The data source with which Spark reads a table, such as `json` or `delta`.
pub fn spark_provider(table: &Struct) -> Option<&str> {
    table.property(table::PROPERTIES, "spark.sql.sources.provider")
}

/// A table that only Spark can read has a dummy format, and its location need not be its folder.
/// This gives such a table a placeholder, so that [`Layout::location`] finds the real folder.
pub fn reveal_spark_folder(table: &mut Struct) {
    let is_dummy = TABLE
        .input_format(table)
        .ends_with(".SequenceFileInputFormat");
    let names = |url| str::split(url, '/').filter(|name| !name.is_empty());
    if is_dummy
        && spark_provider(table).is_some()
        && let (Some(location), Some(path)) = (TABLE.location(table), TABLE.spark_path(table))
        && !names(location).eq(names(path))
    {
        let placeholder = location.trim_end_matches('/').to_owned() + PLACEHOLDER;
        TABLE.set_location(table, &placeholder);
    }
}

/// Whether Spark has created a table, or has changed its definition.
pub fn is_sparks(table: &Struct) -> bool {
    let mut keys = table.properties(table::PROPERTIES).into_keys();
    keys.any(|key| key.starts_with("spark.sql."))
}

pub fn partition_keys(table: &Struct) -> impl Iterator<Item = &str> {
    table
        .children(table::KEYS)
        .filter_map(|key| key.text(column::NAME))
}

pub fn is_partitioned(table: &Struct) -> bool {
    partition_keys(table).next().is_some()
}

pub fn name_of_partition(table: &Struct, partition: &Struct) -> String {
    partition_name(partition_keys(table), partition.texts(partition::VALUES))
}

pub fn name_of_function(function: &Struct) -> &str {
    function.text(function::NAME).unwrap_or_default()
}

/// The location of a database, which is empty if it has none.
pub fn folder_of_database(db: &Struct) -> &str {
    db.text(database::LOCATION).unwrap_or_default()
}
