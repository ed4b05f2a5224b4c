//! Keeps a forgotten prepared transaction from making the log grow.
//!
//! The log is pruned only up to the oldest transaction that has not ended. So whenever the log has
//! grown by some amount, each prepared transaction is logged again at its end. The new `OPEN_TXN`
//! voids the earlier events, as it does when the source sends a transaction again.

use txferry_core::Result;
use txferry_core::event::Block;
use txferry_log::Log;

use crate::confirmation::OpenPrepare;
use crate::cursor::Cursor;

const BLOCK_BYTES: usize = 256 << 10;
/// The log may grow by this share of its size limit between two times.
const SHARE_OF_LIMIT: u64 = 64;

#[derive(Default)]
pub(crate) struct Relogger {
    /// The smallest size that the log has had since the last time.
    low_bytes: u64,
    /// How much was logged then.
    logged_bytes: u64,
}

impl Relogger {
    /// A large transaction is logged again less often, so that the log is mostly other events.
    pub fn is_due(&mut self, log: &Log) -> bool {
        let bytes = log.bytes();
        self.low_bytes = self.low_bytes.min(bytes);
        bytes - self.low_bytes > (log.max_bytes() / SHARE_OF_LIMIT).max(2 * self.logged_bytes)
    }

    /// `append` adds a block to the log.
    pub fn relog(
        &mut self,
        log: &Log,
        prepares: &[OpenPrepare],
        mut append: impl FnMut(&Block) -> Result<()>,
    ) -> Result<()> {
        let bytes_before = log.bytes();
        for prepare in prepares {
            let mut block = Block::default();
            Cursor::new(log).read_all(prepare.opened.0..prepare.prepared.0 + 1, |_, event| {
                if event.txn == prepare.txn {
                    block.push(event);
                }
                if block.bytes().len() >= BLOCK_BYTES {
                    append(&block)?;
                    block.clear();
                }
                Ok(())
            })?;
            append(&block)?;
        }
        self.low_bytes = log.bytes();
        self.logged_bytes = self.low_bytes.saturating_sub(bytes_before);
        Ok(())
    }
}
