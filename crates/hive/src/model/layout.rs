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

impl Layout {
    /// The object's folder. A view has none.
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
