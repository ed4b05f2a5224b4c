//! Calls on transactions and compactions.
//!
//! A mapped transaction is one that a target has in its `REPL_TXN_MAP`, under a policy and a key.
//! Calls name it by those two, and not by its own id.

use std::collections::BTreeSet;

use txferry_core::{Error, Result};

use super::{Metastore, named};
use crate::model::{CompactionKind, TableName, TxnSnapshot};
use crate::thrift::{Struct, Type, Value, fields};

/// Hive 4 heeds a request's policy only beside this type of transaction. Hive 3 skips the field.
const REPLICATED: i32 = 1;

/// A transaction that is open or has aborted.
#[derive(Clone, Debug)]
pub struct TxnInfo {
    pub id: u64,
    pub is_open: bool,
    pub user: String,
    pub host: String,
    /// In milliseconds since 1970.
    pub started: Option<u64>,
}

impl TxnInfo {
    fn decode(txn: &Struct) -> Self {
        const OPEN: u64 = 3;
        Self {
            id: txn.number(1).unwrap_or(0),
            is_open: txn.number(2) == Some(OPEN),
            user: txn.text(3).unwrap_or_default().to_owned(),
            host: txn.text(4).unwrap_or_default().to_owned(),
            started: txn.number(8),
        }
    }
}

/// Hive sends a snapshot as its highest id, a list of the ids that have not committed, and one bit
/// for each of those that says whether it has aborted.
pub(super) fn decode_snapshot(
    highest: Option<u64>,
    uncommitted: &[Value],
    aborted_bits: &[u8],
) -> TxnSnapshot {
    let mut snapshot = TxnSnapshot::committed_up_to(highest.unwrap_or(0));
    for (index, id) in uncommitted.iter().filter_map(Value::as_number).enumerate() {
        let byte = aborted_bits.get(index / 8).copied().unwrap_or(0);
        if byte >> (index % 8) & 1 == 1 {
            snapshot.aborted.insert(id);
        } else {
            snapshot.open.insert(id);
        }
    }
    snapshot
}

/// Hive takes a snapshot as `highest:lowest open:open ids:aborted ids`.
pub(super) fn encode_snapshot(snapshot: &TxnSnapshot) -> String {
    const NONE_OPEN: u64 = i64::MAX.cast_unsigned();
    let list = |ids: &BTreeSet<u64>| ids.iter().map(u64::to_string).collect::<Vec<_>>().join(",");
    format!(
        "{}:{}:{}:{}",
        snapshot.highest,
        snapshot.open.first().unwrap_or(&NONE_OPEN),
        list(&snapshot.open),
        list(&snapshot.aborted)
    )
}

impl Metastore {
    pub fn txn_snapshot(&mut self) -> Result<TxnSnapshot> {
        let txns = self.call("get_open_txns", fields!())?.take_child(0);
        Ok(decode_snapshot(
            txns.number(1),
            txns.items(2),
            txns.bytes(4),
        ))
    }

    /// The same as [`Metastore::txn_snapshot`], and who opened each transaction in it.
    pub fn txn_details(&mut self) -> Result<(TxnSnapshot, Vec<TxnInfo>)> {
        let reply = self.call("get_open_txns_info", fields!())?.take_child(0);
        let txns: Vec<TxnInfo> = reply.children(2).map(TxnInfo::decode).collect();
        let mut snapshot = TxnSnapshot::committed_up_to(reply.number(1).unwrap_or(0));
        for txn in &txns {
            if txn.is_open {
                snapshot.open.insert(txn.id);
            } else {
                snapshot.aborted.insert(txn.id);
            }
        }
        Ok((snapshot, txns))
    }

    /// Opens a mapped transaction and returns its id. If the map already has one under `policy`
    /// and `key`, that one's id is returned instead.
    pub fn open_mapped(&mut self, policy: &str, key: u64, user: &str, host: &str) -> Result<u64> {
        let keys = Value::List(Type::I64, vec![key.into()]);
        let request =
            fields!(1 => 1i32, 2 => user, 3 => host, 5 => policy, 6 => keys, 7 => REPLICATED);
        let reply = self.request("open_txns", request)?;
        let opened = reply.items(1).first().and_then(Value::as_number);
        opened.ok_or_else(|| Error::failed(format!("{self} opened no transaction")))
    }

    pub fn commit_mapped(&mut self, policy: &str, key: u64) -> Result<()> {
        let request = fields!(1 => key, 2 => policy, 7 => REPLICATED);
        self.request("commit_txn", request)?;
        Ok(())
    }

    pub fn abort_mapped(&mut self, policy: &str, key: u64) -> Result<()> {
        self.request("abort_txn", fields!(1 => key, 2 => policy, 3 => REPLICATED))?;
        Ok(())
    }

    /// Queues a compaction, unless one is queued already.
    pub fn compact(
        &mut self,
        table: &TableName,
        partition: Option<&str>,
        kind: CompactionKind,
    ) -> Result<()> {
        let kind: i32 = match kind {
            CompactionKind::Minor => 1,
            CompactionKind::Major => 2,
        };
        let mut request = named(table).with(4, kind);
        if let Some(partition) = partition {
            request.set(3, partition);
        }
        self.request("compact", request)?;
        Ok(())
    }
}
