//! The partitions that events have named while a transaction held a write id in their table.
//!
//! A statement of HiveQL logs an event for each partition that it writes to. So if such a statement
//! took the write id, its files are in these partitions and in no others.

use std::collections::{BTreeMap, BTreeSet};

/// Those of one table, by transaction.
#[derive(Default)]
pub struct WrittenPartitions {
    open: BTreeMap<u64, BTreeSet<String>>,
    ended: BTreeMap<u64, BTreeSet<String>>,
}

impl WrittenPartitions {
    pub(super) fn begin(&mut self, txn: u64, partitions: BTreeSet<String>) {
        self.open.insert(txn, partitions);
    }

    pub(super) fn name(&mut self, partition: &str) {
        const MAX_PARTITIONS: usize = 1000;
        self.open.retain(|_, named| {
            named.insert(partition.to_owned());
            named.len() <= MAX_PARTITIONS
        });
    }

    pub(super) fn end(&mut self, txn: u64) {
        self.ended.extend(self.open.remove_entry(&txn));
    }

    /// `None` if some of the transaction's events were not seen, or named too many.
    pub fn of(&self, txn: u64) -> Option<&BTreeSet<String>> {
        self.open.get(&txn).or(self.ended.get(&txn))
    }
}
