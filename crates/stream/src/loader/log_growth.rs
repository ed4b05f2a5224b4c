//! Warns of a prepared transaction that makes the log grow.
//!
//! The log is pruned only up to the oldest transaction that has not ended, and the capture must go
//! on reading to find that end. So no size limit can hold behind a prepared transaction that has
//! been forgotten, and only the user can end it.

use txferry_core::SourceTxnId;

use crate::sequencer::Sequencer;

/// The first warning comes when the log holds this much besides the open transactions.
const FIRST_WARNING_BYTES: u64 = 512 << 20;

#[derive(Default)]
pub(super) struct LogGrowth {
    /// The transaction that the last warning named, and how much it held back then.
    warned: Option<(SourceTxnId, u64)>,
}

impl LogGrowth {
    /// Warns again each time that the size has doubled. Every commit in the log has been loaded.
    pub fn check(&mut self, sequencer: &Sequencer, log_bytes: u64) {
        let Some((id, oldest)) = sequencer.open_txns().min_by_key(|(_, txn)| txn.opened) else {
            return;
        };
        let open_bytes: u64 = sequencer.open_txns().map(|(_, txn)| txn.bytes).sum();
        let held_bytes = log_bytes.saturating_sub(open_bytes);
        let threshold = match self.warned {
            Some((warned_id, bytes)) if warned_id == id => 2 * bytes,
            _ => FIRST_WARNING_BYTES,
        };
        if oldest.prepared_after.is_none() || held_bytes < threshold {
            return;
        }
        self.warned = Some((id, held_bytes));
        // `pg_prepared_xacts` shows the id without its epoch.
        let xid = id.0 as u32;
        tracing::warn!(
            "the state folder holds {} MB and grows until prepared transaction {xid} ends on the \
             source; find it in pg_prepared_xacts, and commit it or roll it back",
            log_bytes >> 20
        );
    }
}
