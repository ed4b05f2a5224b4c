//! The properties that mark what a replication may change on the target.
//!
//! `txferry.stamp = NAME:GENERATION:POSITION` marks a table as the replication's. Without it, a
//! table is changed only if the user has it taken over. `txferry.folder` names the folder of a table
//! or a partition if the user gave that, by `--map-location` or by such a takeover.

use super::Applier;
use crate::files::location;
use crate::image::TableImage;
use crate::model::{Layout, table};
use crate::thrift::Struct;

const PROPERTY: &str = "txferry.stamp";
const GIVEN_FOLDER: &str = "txferry.folder";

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

    /// The name of the replication whose stamp a table has.
    pub fn owner(table: &Struct) -> Option<&str> {
        table
            .property(table::PROPERTIES, PROPERTY)?
            .split(':')
            .next()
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

/// Whether an object lies in a folder that the user gave.
pub fn has_given_folder(layout: Layout, object: &Struct) -> bool {
    let given = object.property(layout.properties, GIVEN_FOLDER);
    given
        .zip(layout.location(object))
        .is_some_and(|(a, b)| location::is_same(a, b))
}

pub fn mark_folder(layout: Layout, object: &mut Struct, is_given: bool) {
    let mut properties = object.properties(layout.properties);
    match layout.location(object).filter(|_| is_given) {
        Some(folder) => properties.insert(GIVEN_FOLDER.to_owned(), folder.to_owned()),
        None => properties.remove(GIVEN_FOLDER),
    };
    object.set(layout.properties, properties);
}

impl Applier<'_> {
    /// A table's stamp, if it is from this replication's latest bootstrap.
    pub(super) fn current_stamp(&self, table: &Struct) -> Option<Stamp> {
        Stamp::of(table, &self.job.name).filter(|it| it.generation == self.checkpoint.generation)
    }

    /// The stamp that a table gets from this image.
    pub(super) fn stamp_for(&self, table: &TableImage) -> Stamp {
        Stamp {
            generation: self.checkpoint.generation,
            position: table.named_at.last().copied().unwrap_or(self.image.from),
        }
    }
}
