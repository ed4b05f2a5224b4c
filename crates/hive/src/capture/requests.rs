//! Decides which tables a batch reads from the source, and how much of each.

use std::collections::BTreeMap;

use txferry_core::Result;
use txferry_core::nullify::objects::Removal;

use super::history::{History, TxnState};
use super::{BatchOptions, Source};
use crate::image::{Cursor, SyncExtent, SyncLevel};
use crate::model::TableName;

/// A table to read.
pub struct ReadRequest {
    /// Its index among the tables of the batch's history.
    pub index: usize,
    pub name: TableName,
    pub extent: SyncExtent,
    /// The names that its partitions had during the batch, and have no more.
    pub vacated: Vec<String>,
    pub writes: Vec<KnownWrite>,
}

/// A write id that an event or the cursor has told of.
pub struct KnownWrite {
    pub id: u64,
    pub txn: u64,
    pub state: TxnState,
}

impl ReadRequest {
    /// All of a table, outside any batch.
    pub fn whole(name: &TableName) -> Self {
        Self {
            index: 0,
            name: name.clone(),
            extent: SyncExtent::whole(),
            vacated: Vec::new(),
            writes: Vec::new(),
        }
    }

    pub fn has_commits(&self) -> bool {
        self.writes.iter().any(|it| it.state == TxnState::Committed)
    }
}

/// A request for each table that is pending, that an event or an ended transaction has changed, or
/// that a bootstrap or a rescan lists.
pub fn plan(
    source: &mut Source<'_>,
    history: &mut History,
    removals: &[Option<Removal>],
    cursor: &Cursor,
    options: BatchOptions,
) -> Result<Vec<ReadRequest>> {
    let mut extents = history.extents(removals);
    for db in source.selection.databases() {
        let (names, extent) = if cursor.needs_bootstrap {
            (source.metastore.table_names(db)?, SyncExtent::whole())
        } else if options.rescan_external {
            let names = source.metastore.external_table_names(db)?;
            (names, SyncExtent::of(None, SyncLevel::Add))
        } else {
            continue;
        };
        for name in names.iter().filter(|name| source.selection.contains(name)) {
            let index = history.table(name);
            extents.entry(index).or_default().merge(&extent);
        }
    }

    let mut writes: BTreeMap<usize, Vec<KnownWrite>> = BTreeMap::new();
    for (txn_id, txn) in &history.txns {
        let has_effect = match txn.state {
            TxnState::Open => false,
            TxnState::Committed => true,
            TxnState::Aborted => txn.was_open_before || !source.job.nullify,
        };
        for write in history.living_writes(txn) {
            writes.entry(write.table).or_default().push(KnownWrite {
                id: write.id,
                txn: *txn_id,
                state: txn.state,
            });
            if has_effect {
                extents.entry(write.table).or_default();
            }
        }
    }

    let mut requests = Vec::new();
    for (index, extent) in extents {
        let table = &history.tables[index];
        requests.push(ReadRequest {
            index,
            name: table.name.clone(),
            extent,
            vacated: table.unused_partition_names(),
            writes: writes.remove(&index).unwrap_or_default(),
        });
    }
    Ok(requests)
}
