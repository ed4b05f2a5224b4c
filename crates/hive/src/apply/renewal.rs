//! Makes a transactional table anew, when the target's write ids would hide the source's rows.
//! Only a drop makes Hive forget a table's write ids.

use std::collections::BTreeSet;

use txferry_core::{Error, Result};

use super::Applier;
use super::tables::DefinedTable;
use super::txn_map::{MAX_FILLERS, TxnMap};
use crate::image::{Repair, SyncExtent, TableContent, acid};
use crate::metastore::TableFiles;
use crate::model::{TableName, WriteIds, built_from, table};

/// A target that has used more write ids than the source shows the source's next writes as their
/// folders arrive, and not at their commits. It may be ahead by so many.
const MAX_LEAD: u64 = 100;

impl Applier<'_> {
    /// Those of the tables under repair whose write ids on the target do not fit their files.
    pub(super) fn tables_to_renew(
        &mut self,
        tables: &[DefinedTable<'_>],
        txn_map: &TxnMap,
    ) -> Result<BTreeSet<TableName>> {
        let is_suspect = |it: &&DefinedTable<'_>| {
            it.image.repair >= Repair::Gap && !it.is_new && it.content.writes.is_some()
        };
        let suspects = Vec::from_iter(tables.iter().filter(is_suspect));
        let names = Vec::from_iter(suspects.iter().map(|table| &table.name));
        let found = self.metastore.write_ids(&names, &txn_map.others_txns())?;
        let mut unfit = BTreeSet::new();
        for table in suspects
            .into_iter()
            .filter(|it| !fit(&found[&it.name], it.content))
        {
            if table.content.is_complete {
                unfit.insert(table.name.clone());
            } else {
                self.next.add_pending(
                    &table.image.name,
                    &SyncExtent::everything(table.image.repair),
                );
            }
        }
        Ok(unfit)
    }

    /// Drops a table that is to be created again. Hive 3 lets it keep its files.
    pub(super) fn forget_write_ids(&mut self, table: &mut DefinedTable<'_>) -> Result<()> {
        self.clear_views_built_from(&table.name)?;
        tracing::warn!(
            "{} is made anew: a write that was aborted on the target alone, \
             or another history there, would hide rows of the source",
            table.name
        );
        table.old_constraints = Some(self.metastore.constraints(&table.name)?);
        let files = if self.metastore.is_hive4()? {
            TableFiles::Delete
        } else {
            TableFiles::Keep
        };
        self.metastore.drop_table(&table.name, files)
    }

    /// Hive 3 damages its metastore when it drops a table that a materialized view was built from.
    /// So the replicated ones are dropped and left pending, and the batch is read again.
    pub(super) fn clear_views_built_from(&mut self, base: &TableName) -> Result<()> {
        let mut names = Vec::new();
        for db in self.metastore.selected_databases(self.selection)? {
            names.extend(
                self.metastore
                    .materialized_view_names(self.selection.db_on_target(&db))?,
            );
        }
        let mut views = self.metastore.tables(&names)?;
        views.retain(|_, view| {
            let mut bases = view
                .child(table::BUILT_FROM)
                .into_iter()
                .flat_map(|it| it.texts(built_from::TABLES));
            bases.any(|name| name == base.to_string())
        });
        let Some(first) = views.keys().next().cloned() else {
            return Ok(());
        };
        for (name, view) in &views {
            let is_ours =
                self.current_stamp(view).is_some() || self.checkpoint.cursor.is_reconciling();
            let on_source = self
                .selection
                .on_source(name)
                .filter(|it| self.selection.contains(it));
            let Some(on_source) = on_source.filter(|_| is_ours && !self.is_skipped(name)) else {
                return Err(Error::failed(format!(
                    "it must be made anew, and the materialized view {name} is built from it"
                ))
                .with_help("drop that view on the target"));
            };
            self.checkpoint
                .cursor
                .add_pending(&on_source, &SyncExtent::whole());
        }
        self.store.save(self.metastore, &self.checkpoint)?;
        self.drop_own_tables(views.into_values().collect())?;
        Err(Error::transient(format!("{first} is made anew with it")))
    }
}

/// Whether a table with these write ids can show all of a content's files, and take its next writes.
fn fit(ids: &WriteIds, content: &TableContent) -> bool {
    let highest = content.writes.as_ref().map_or(0, |writes| writes.highest);
    let is_far_behind = ids.highest > 0 && highest.saturating_sub(ids.highest) > MAX_FILLERS;
    let hides_rows = content
        .parts
        .iter()
        .filter_map(|part| part.folder.as_ref())
        .any(|listing| {
            acid::folders(&listing.files).iter().any(|(name, folder)| {
                match folder.is_compacted(name, &listing.files) {
                    true => folder.holds_any(&ids.aborted),
                    false => ids.aborted.contains(&folder.high),
                }
            })
        });
    ids.open.is_empty()
        && !hides_rows
        && !is_far_behind
        && ids.highest.saturating_sub(highest) <= MAX_LEAD
}
