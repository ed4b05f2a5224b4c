//! Takes out of an image what the user has set aside.

use std::collections::BTreeSet;

use super::{Image, TableImage};
use crate::model::TableName;

/// The tables and partitions that are skipped, by their names on the source.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Skipped(pub BTreeSet<String>);

impl Skipped {
    /// Whether a table is skipped, or else this partition of it.
    pub fn contains(&self, table: &TableName, partition: Option<&str>) -> bool {
        let has = |partition| self.0.contains(&table.show(partition));
        !self.0.is_empty() && (has(None) || has(partition))
    }
}

impl Image {
    /// Leaves the target's skipped tables and partitions as they are. A skipped table stays so
    /// under a new name, and such names are returned.
    pub fn leave_out(&mut self, skipped: &Skipped) -> Vec<TableName> {
        let is_skipped = |name: &TableName| skipped.contains(name, None);
        let was_skipped = |table: &TableImage| table.name_before.as_ref().is_some_and(is_skipped);
        let renamed = self
            .tables
            .iter()
            .filter(|it| was_skipped(it) && !is_skipped(&it.name));
        let new_names = Vec::from_iter(renamed.map(|table| table.name.clone()));
        self.tables
            .retain(|it| !was_skipped(it) && !is_skipped(&it.name));
        self.vacated.retain(|name| !is_skipped(name));
        for table in &mut self.tables {
            let Some(content) = &mut table.content else {
                continue;
            };
            for part in &mut content.parts {
                if skipped.contains(&table.name, part.name()) {
                    part.withdraw();
                }
            }
        }
        self.next.pending.retain(|(name, _)| !is_skipped(name));
        let unread = &mut self.next.unread;
        unread.retain(|it| !skipped.contains(&it.table, it.partition.as_deref()));
        new_names
    }
}
