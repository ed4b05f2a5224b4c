//! The target's tables in the policies that the latest bootstrap has neither made nor taken over.

use txferry_core::Result;

use super::stamp::Stamp;
use super::{Applier, ownership};
use crate::metastore::BATCH;
use crate::model::TableName;

/// What becomes of such a table.
pub enum Leftover {
    Stays,
    Dropped,
}

impl Applier<'_> {
    /// `decide` is given a table's name on the source, and whether an earlier bootstrap made it.
    pub(super) fn clear_leftovers(
        &mut self,
        mut decide: impl FnMut(&TableName, bool) -> Result<Leftover>,
    ) -> Result<()> {
        let mut names = ownership::selected_tables(self.metastore, self.selection)?;
        names.retain(|name| !self.is_skipped(name));
        let mut dropped = Vec::new();
        for names in names.chunks(BATCH) {
            for (name, table) in self.metastore.tables(names)? {
                let owner = Stamp::owner(&table);
                let is_anothers = owner.is_some_and(|owner| owner != self.job.name);
                if is_anothers || self.current_stamp(&table).is_some() {
                    continue;
                }
                let on_source = self.selection.on_source(&name).unwrap_or(name);
                if let Leftover::Dropped = decide(&on_source, owner.is_some())? {
                    dropped.push(table);
                }
            }
        }
        self.drop_own_tables(dropped)
    }
}
