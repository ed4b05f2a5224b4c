//! Hive's objects as txferry sees them: their names, their definitions and their transactions.
//!
//! A definition stays a Thrift [`Struct`], so that what txferry does not know of it is carried too.

mod attributes;
mod constraint;
mod fields;
mod layout;
mod names;
mod selection;
mod txns;
mod view_text;

pub use self::attributes::{Attributes, is_replicator_property};
pub use self::constraint::{CONSTRAINT_KINDS, Constraint, ConstraintKind, FOREIGN_KEY};
pub use self::fields::{built_from, column, database, function, partition, storage, table};
pub use self::layout::{Layout, PARTITION, TABLE};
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

/// The handler of a table whose rows are kept by another system, such as HBase or Iceberg.
pub fn foreign_handler(table: &Struct) -> Option<&str> {
    table
        .property(table::PROPERTIES, "storage_handler")
        .or(table.property(table::PROPERTIES, "metadata_location"))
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
