//! Calls on the write ids of transactional tables.

use std::collections::{BTreeMap, BTreeSet};

use txferry_core::{Error, Result};

use super::txns::{decode_snapshot, encode_snapshot};
use super::{BATCH, Metastore, named};
use crate::model::{TableName, TxnSnapshot, WriteIds};
use crate::thrift::{Value, fields};

/// Ten times as many transactions as Hive lets be open.
const MAX_UNCOMMITTED: u64 = 1_000_000;

type ByTable = BTreeMap<TableName, WriteIds>;

impl Metastore {
    /// Each table's write ids, as of a snapshot of the transactions.
    ///
    /// If Hive 4 remembers no committed write of a table, it cuts the list off at the first other
    /// one. The rest must be known all the same: allocating an id again makes Hive forget the
    /// table's open writes, which then look committed.
    pub fn write_ids(&mut self, tables: &[&TableName], txns: &TxnSnapshot) -> Result<ByTable> {
        let mut found = self.valid_write_ids(tables, txns)?;
        let mut suspects = tables.to_vec();
        suspects.retain(|table| may_be_cut_off(&found[table]));
        if !suspects.is_empty() && self.is_hive4()? {
            self.complete_write_ids(&mut found, suspects, txns)?;
        }
        Ok(found)
    }

    /// Finds the rest of the lists that Hive 4 has cut off, by asking with two made-up snapshots.
    /// If every transaction is called committed, the reply has the highest id. If only the aborted
    /// ones are not, it has their ids.
    fn complete_write_ids(
        &mut self,
        found: &mut ByTable,
        mut suspects: Vec<&TableName>,
        txns: &TxnSnapshot,
    ) -> Result<()> {
        let whole = self.valid_write_ids(&suspects, &TxnSnapshot::committed_up_to(txns.highest))?;
        suspects.retain(|table| whole[table].highest > found[table].highest);
        let only_aborts = TxnSnapshot {
            aborted: txns.aborted.clone(),
            ..TxnSnapshot::all_committed()
        };
        for (table, aborts) in self.valid_write_ids(&suspects, &only_aborts)? {
            let lowest = found[&table].highest;
            let highest = whole[&table].highest;
            if highest - lowest > MAX_UNCOMMITTED {
                return Err(Error::failed(format!(
                    "{self} has no committed write of {table} from {lowest} to {highest}"
                ))
                .with_help("compact that table, and run again"));
            }
            // If this list is cut off too, every write has aborted.
            let has_aborted = |id: &u64| aborts.highest < highest || aborts.aborted.contains(id);
            let (aborted, open) = (lowest..=highest).partition(has_aborted);
            let ids = WriteIds {
                highest,
                open,
                aborted,
            };
            found.insert(table, ids);
        }
        Ok(())
    }

    /// The write ids as Hive gives them to a reader.
    fn valid_write_ids(&mut self, tables: &[&TableName], txns: &TxnSnapshot) -> Result<ByTable> {
        let mut found = BTreeMap::new();
        for tables in tables.chunks(BATCH) {
            let names = Value::texts(tables.iter().map(ToString::to_string));
            let request = fields!(1 => names, 2 => encode_snapshot(txns));
            let reply = self.request("get_valid_write_ids", request)?;
            for table in tables {
                let name = table.to_string();
                let Some(ids) = reply.children(1).find(|ids| ids.text(1) == Some(&name)) else {
                    let message = format!("{self} does not give the write ids of {name}");
                    return Err(Error::failed(message));
                };
                let ids = decode_snapshot(ids.number(2), ids.items(3), ids.bytes(5));
                found.insert((*table).clone(), ids);
            }
        }
        Ok(found)
    }

    /// Declares a table's write ids up to `highest` committed. It does nothing if the table has
    /// any.
    pub fn seed_write_ids(&mut self, table: &TableName, highest: u64) -> Result<()> {
        let ids = encode_snapshot(&WriteIds::committed_up_to(highest));
        let request = fields!(
            1 => format!("{table}:{ids}"),
            2 => "txferry",
            3 => "txferry",
            4 => &table.db,
            5 => &table.table,
        );
        self.request("repl_tbl_writeid_state", request)?;
        Ok(())
    }

    /// Gives write ids to mapped transactions. Each of `writes` is a transaction's key and its
    /// write id. The ids must be the table's next ones, and the transactions in rising order.
    pub fn allocate_mapped(
        &mut self,
        policy: &str,
        table: &TableName,
        writes: &[(u64, u64)],
    ) -> Result<()> {
        let wanted = Value::structs(writes.iter().map(|(key, id)| fields!(1 => *key, 2 => *id)));
        let request = named(table).with(4, policy).with(5, wanted);
        let reply = self.request("allocate_table_write_ids", request)?;
        let given: BTreeSet<u64> = reply.children(1).filter_map(|it| it.number(2)).collect();
        match writes.iter().find(|(_, id)| !given.contains(id)) {
            Some((_, id)) => Err(Error::transient(format!(
                "{self} did not allocate write id {id} of {table}"
            ))),
            None => Ok(()),
        }
    }
}

/// A list that Hive 4 has cut off ends with its only uncommitted id.
fn may_be_cut_off(ids: &WriteIds) -> bool {
    ids.open.len() + ids.aborted.len() == 1 && !ids.is_committed(ids.highest)
}
