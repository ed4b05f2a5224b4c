//! Reads and edits the storage and the properties of a table or a partition alike.

use super::fields::{partition, storage, table};
use crate::thrift::{Properties, Struct, Value};

/// The ids of the fields in which a table or a partition keeps what both have.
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

/// Spark puts this after the location of a table that only it can read, and keeps the real one in
/// the serde's property [`SPARK_PATH`].
pub const PLACEHOLDER: &str = "-__PLACEHOLDER__";
const SPARK_PATH: &str = "path";

impl Layout {
    /// Where the object's files are. A view has none.
    pub fn location(self, object: &Struct) -> Option<&str> {
        let path = self
            .spark_path(object)
            .filter(|_| self.has_placeholder(object));
        path.or(self.stated_location(object))
    }

    pub fn has_placeholder(self, object: &Struct) -> bool {
        self.stated_location(object)
            .is_some_and(|location| location.trim_end_matches('/').ends_with(PLACEHOLDER))
    }

    pub fn spark_path(self, object: &Struct) -> Option<&str> {
        let serde = object.child(self.storage)?.child(storage::SERDE)?;
        let path = serde.property(storage::SERDE_PROPERTIES, SPARK_PATH)?;
        (!path.is_empty()).then_some(path)
    }

    pub fn set_spark_path(self, object: &mut Struct, path: &str) {
        let storage = object.child_mut(self.storage);
        if let Some(serde) = storage.and_then(|it| it.child_mut(storage::SERDE)) {
            let mut properties = serde.properties(storage::SERDE_PROPERTIES);
            for (_, value) in properties
                .iter_mut()
                .filter(|it| it.0.eq_ignore_ascii_case(SPARK_PATH))
            {
                path.clone_into(value);
            }
            serde.set(storage::SERDE_PROPERTIES, properties);
        }
    }

    pub fn set_location(self, object: &mut Struct, location: &str) {
        if let Some(storage) = object.child_mut(self.storage) {
            storage.set(storage::LOCATION, location);
        }
    }

    pub fn input_format(self, object: &Struct) -> &str {
        let storage = object.child(self.storage);
        storage
            .and_then(|it| it.text(storage::INPUT_FORMAT))
            .unwrap_or_default()
    }

    /// Whether its files hold the paths of the files with its rows.
    pub fn has_links(self, object: &Struct) -> bool {
        self.input_format(object)
            .ends_with(".SymlinkTextInputFormat")
    }

    /// The location that Hive reads.
    pub fn stated_location(self, object: &Struct) -> Option<&str> {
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
