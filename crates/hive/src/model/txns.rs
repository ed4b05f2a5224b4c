//! Hive's transactions, write ids and compactions.

use std::collections::BTreeSet;

/// The transactions of one moment. Any up to `highest` that is not listed has committed, or has
/// aborted and been cleaned away.
#[derive(Clone, Debug, Default)]
pub struct TxnSnapshot {
    pub highest: u64,
    pub open: BTreeSet<u64>,
    pub aborted: BTreeSet<u64>,
}

/// The write ids of one table at one moment. They have the same form as the transactions.
pub type WriteIds = TxnSnapshot;

impl TxnSnapshot {
    /// A snapshot in which everything up to `highest` has committed.
    pub fn committed_up_to(highest: u64) -> Self {
        Self {
            highest,
            ..Self::default()
        }
    }

    pub fn all_committed() -> Self {
        Self::committed_up_to(i64::MAX.cast_unsigned() - 1)
    }

    pub fn is_committed(&self, id: u64) -> bool {
        id <= self.highest && !self.open.contains(&id) && !self.aborted.contains(&id)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CompactionKind {
    /// Merges deltas into one delta.
    Minor,
    /// Merges everything into a base.
    Major,
}
