//! The fields of Hive's structs that txferry looks at.

mod attributes;
mod constraint;
pub mod names;

pub use self::attributes::Attributes;
pub use self::constraint::{CONSTRAINT_KINDS, Constraint};
use crate::model::names::{TableName, partition_name};
use crate::thrift::{Properties, Struct, Value};

pub const CATALOG: &str = "hive";

pub mod database {
    pub const NAME: i16 = 1;
    pub const COMMENT: i16 = 2;
    pub const LOCATION: i16 = 3;
    pub const PROPERTIES: i16 = 4;
    pub const OWNER: i16 = 6;
    pub const OWNER_TYPE: i16 = 7;
    pub const CATALOG: i16 = 8;
    pub const MANAGED_LOCATION: i16 = 10;
}

pub mod table {
    pub const NAME: i16 = 1;
    pub const DB: i16 = 2;
    pub const OWNER: i16 = 3;
    pub const STORAGE: i16 = 7;
    pub const KEYS: i16 = 8;
    pub const PROPERTIES: i16 = 9;
    pub const EXPANDED_QUERY: i16 = 11;
    pub const TYPE: i16 = 12;
    pub const GRANTS: i16 = 13;
    pub const REWRITE_ENABLED: i16 = 15;
    pub const BUILT_FROM: i16 = 16;
    pub const CATALOG: i16 = 17;
    /// The fields after this one are Hive 4's, and belong to one warehouse.
    pub const OWNER_TYPE: i16 = 18;
}

pub mod partition {
    pub const VALUES: i16 = 1;
    pub const DB: i16 = 2;
    pub const TABLE: i16 = 3;
    pub const STORAGE: i16 = 6;
    pub const PROPERTIES: i16 = 7;
    pub const CATALOG: i16 = 9;
}

pub mod storage {
    pub const COLUMNS: i16 = 1;
    pub const LOCATION: i16 = 2;
    pub const INPUT_FORMAT: i16 = 3;
    pub const OUTPUT_FORMAT: i16 = 4;
    pub const BUCKETS: i16 = 6;
    pub const SERDE: i16 = 7;
    pub const BUCKET_COLUMNS: i16 = 8;
    pub const SORT_COLUMNS: i16 = 9;
    pub const PROPERTIES: i16 = 10;
    pub const SKEW: i16 = 11;
    pub const IN_SUBFOLDERS: i16 = 12;
    pub const SERDE_CLASS: i16 = 2;
    pub const SERDE_PROPERTIES: i16 = 3;
    pub const SKEW_COLUMNS: i16 = 1;
    pub const SKEW_VALUES: i16 = 2;
    pub const SKEW_LOCATIONS: i16 = 3;
}

pub mod function {
    pub const NAME: i16 = 1;
    pub const DB: i16 = 2;
    pub const CLASS: i16 = 3;
    pub const RESOURCES: i16 = 8;
    pub const RESOURCE_URI: i16 = 2;
}

pub const MANAGED: &str = "MANAGED_TABLE";
pub const EXTERNAL: &str = "EXTERNAL_TABLE";
pub const MATERIALIZED_VIEW: &str = "MATERIALIZED_VIEW";

pub fn name_of(table: &Struct) -> TableName {
    TableName::new(
        table.text(table::DB).unwrap_or_default(),
        table.text(table::NAME).unwrap_or_default(),
    )
}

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

/// The handler of a table whose rows are kept by another system, such as HBase or Iceberg.
pub fn foreign_handler(table: &Struct) -> Option<&str> {
    table
        .property(table::PROPERTIES, "storage_handler")
        .or(table.property(table::PROPERTIES, "metadata_location"))
}

pub fn keys_of(table: &Struct) -> impl Iterator<Item = &str> {
    table
        .children(table::KEYS)
        .filter_map(|column| column.text(1))
}

pub fn is_partitioned(table: &Struct) -> bool {
    keys_of(table).next().is_some()
}

pub fn partition_of(table: &Struct, partition: &Struct) -> String {
    partition_name(keys_of(table), partition.texts(partition::VALUES))
}

/// Where a table and a partition keep what they have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub storage: i16,
    pub properties: i16,
}

pub const TABLE: Layout = Layout {
    storage: table::STORAGE,
    properties: table::PROPERTIES,
};
pub const PARTITION: Layout = Layout {
    storage: partition::STORAGE,
    properties: partition::PROPERTIES,
};

impl Layout {
    /// A view has none.
    pub fn location(self, object: &Struct) -> Option<&str> {
        object
            .child(self.storage)?
            .text(storage::LOCATION)
            .filter(|location| !location.is_empty())
    }

    pub fn columns(self, object: &Struct) -> &[Value] {
        object
            .child(self.storage)
            .map_or(&[], |storage| storage.items(storage::COLUMNS))
    }

    /// Changes the object's own properties, its storage's and its serde's.
    pub fn edit_properties(self, object: &mut Struct, mut edit: impl FnMut(&mut Properties)) {
        let mut edit = |owner: &mut Struct, id| {
            let mut properties = owner.properties(id);
            edit(&mut properties);
            owner.set(id, properties);
        };
        edit(object, self.properties);
        if let Some(storage) = object.child_mut(self.storage) {
            edit(storage, storage::PROPERTIES);
            if let Some(serde) = storage.child_mut(storage::SERDE) {
                edit(serde, storage::SERDE_PROPERTIES);
            }
        }
    }
}

/// The properties of a replicator, txferry or Hive's own. They are never carried.
pub fn is_replicator_property(key: &str) -> bool {
    ["txferry", "repl.", "hive.repl."]
        .iter()
        .any(|prefix| key.starts_with(prefix))
}
