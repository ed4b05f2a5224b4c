//! The property that marks a table of the target as made by a replication:
//! `txferry.stamp = NAME:GENERATION:POSITION`. A table without it is never changed.

use super::Applier;
use crate::image::TableImage;
use crate::model::table;
use crate::thrift::Struct;

const PROPERTY: &str = "txferry.stamp";

#[derive(Clone, Copy)]
pub struct Stamp {
    /// The bootstrap that the table belongs to.
    pub generation: u64,
    /// The position of the event that last gave the table its name, or a later position at which
    /// it had that name.
    pub position: u64,
}

impl Stamp {
    /// A table's stamp, if it has one of this replication.
    pub fn of(table: &Struct, replication: &str) -> Option<Self> {
        let text = table.property(table::PROPERTIES, PROPERTY)?;
        let numbers = text.strip_prefix(replication)?.strip_prefix(':')?;
        let (generation, position) = numbers.split_once(':')?;
        Some(Self {
            generation: generation.parse().ok()?,
            position: position.parse().ok()?,
        })
    }

    pub fn put_on(self, table: &mut Struct, replication: &str) {
        let text = format!("{replication}:{}:{}", self.generation, self.position);
        let mut properties = table.properties(table::PROPERTIES);
        properties.insert(PROPERTY.to_owned(), text);
        table.set(table::PROPERTIES, properties);
    }

    pub fn remove(table: &mut Struct) {
        let mut properties = table.properties(table::PROPERTIES);
        properties.remove(PROPERTY);
        table.set(table::PROPERTIES, properties);
    }
}

impl Applier<'_> {
    /// The stamp that a table gets from this image.
    pub(super) fn stamp_for(&self, table: &TableImage) -> Stamp {
        Stamp {
            generation: self.checkpoint.generation,
            position: table.named_at.last().copied().unwrap_or(self.image.from),
        }
    }
}
