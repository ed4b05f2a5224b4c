//! Finds each table's write ids as of a batch, and the transactions that they belong to.

use std::collections::BTreeMap;

use txferry_core::Result;

use crate::capture::history::TxnState;
use crate::capture::requests::{KnownWrite, ReadRequest};
use crate::image::{SyncLevel, Writes};
use crate::metastore::Metastore;
use crate::model::{TableName, TxnSnapshot, WriteIds};

/// The write ids of one transactional table.
pub struct TableWriteIds {
    /// What decides which of the source's folders a reader uses.
    pub visible: WriteIds,
    /// What the target is told.
    pub writes: Writes,
}

pub fn read(
    source: &mut Metastore,
    txns: &TxnSnapshot,
    requests: &[&ReadRequest],
) -> Result<BTreeMap<TableName, TableWriteIds>> {
    let names: Vec<&TableName> = requests.iter().map(|request| &request.name).collect();
    let mut found = source.write_ids(&names, txns)?;
    let mut tables = BTreeMap::new();
    for request in requests {
        if let Some(visible) = found.remove(&request.name) {
            let table = TableWriteIds::new(visible, &request.writes);
            tables.insert(request.name.clone(), table);
        }
    }
    for txn in &txns.open {
        find_unlogged_writes(source, *txn, requests, &mut tables)?;
    }
    for table in tables.values_mut() {
        table.cut_off_later_ids();
        table.finish_writes();
    }
    Ok(tables)
}

/// Finds the write ids that an open transaction took before the bootstrap, of which the batch has
/// no event. They are the ones that Hive calls open if it is told that only this transaction is.
fn find_unlogged_writes(
    source: &mut Metastore,
    txn: u64,
    requests: &[&ReadRequest],
    tables: &mut BTreeMap<TableName, TableWriteIds>,
) -> Result<()> {
    let mut names = Vec::new();
    for request in requests {
        if request.extent.all >= SyncLevel::Mirror
            && let Some(table) = tables.get(&request.name)
            && table.first_unowned_id().is_some()
        {
            names.push(&request.name);
        }
    }
    let only_this_open = TxnSnapshot {
        open: [txn].into(),
        ..TxnSnapshot::all_committed()
    };
    for (name, ids) in source.write_ids(&names, &only_this_open)? {
        if let Some(table) = tables.get_mut(&name) {
            for id in ids.open.intersection(&table.visible.open) {
                table.writes.owners.insert(*id, txn);
            }
        }
    }
    Ok(())
}

impl TableWriteIds {
    /// Corrects what the metastore says now by what the batch's events say.
    fn new(mut visible: WriteIds, known: &[KnownWrite]) -> Self {
        let mut writes = Writes::default();
        for &KnownWrite { id, txn, state, .. } in known {
            visible.highest = visible.highest.max(id);
            match state {
                TxnState::Open => {
                    visible.open.insert(id);
                    writes.owners.insert(id, txn);
                }
                TxnState::Committed => {
                    visible.open.remove(&id);
                    writes.owners.insert(id, txn);
                    writes.ended.insert(id);
                }
                TxnState::Aborted => {
                    visible.open.remove(&id);
                    visible.aborted.insert(id);
                    writes.ended.insert(id);
                }
            }
        }
        Self { visible, writes }
    }

    /// The lowest open write id whose transaction is not known.
    fn first_unowned_id(&self) -> Option<u64> {
        let mut open = self.visible.open.iter().copied();
        open.find(|id| !self.writes.owners.contains_key(id))
    }

    /// An open id that still has no transaction was taken after the batch. So were all above it,
    /// unless one of them has committed.
    fn cut_off_later_ids(&mut self) {
        let Some(later) = self.first_unowned_id() else {
            return;
        };
        let mut above = (later..=self.visible.highest).rev();
        if !above.any(|id| self.visible.is_committed(id)) {
            self.visible.highest = later - 1;
        }
    }

    /// Leaves each transaction one write id, and sets the highest id that the target needs.
    fn finish_writes(&mut self) {
        let highest = self.visible.highest;
        // A transaction that Hive 4 has retried holds only the last of its ids.
        let mut last_id_of = BTreeMap::new();
        for (id, txn) in self.writes.owners.range(..=highest) {
            last_id_of.insert(*txn, *id);
        }
        self.writes.owners = last_id_of.into_iter().map(|(txn, id)| (id, txn)).collect();
        let last_not_aborted = (1..=highest).rfind(|id| !self.visible.aborted.contains(id));
        self.writes.highest = last_not_aborted.unwrap_or(0);
    }
}
