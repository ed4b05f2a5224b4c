//! Calls on the notification log, transactions and write ids.

use std::collections::{BTreeMap, BTreeSet};

use txferry_core::{Error, Result};

use super::{BATCH, Metastore};
use crate::model::names::TableName;
use crate::thrift::{Struct, Type, Value, fields};

/// Hive 4 heeds a request's policy only beside this type of transaction. Hive 3 skips the field.
const REPLICATED: i32 = 1;
/// Ten times as many as Hive lets be open.
const MAX_UNCOMMITTED: u64 = 1_000_000;

#[derive(Clone, Debug, Default)]
pub struct Notification {
    pub id: u64,
    /// In seconds since 1970.
    pub time: u64,
    pub kind: String,
    pub db: String,
    pub table: String,
    pub message: String,
    pub format: String,
    pub catalog: String,
}

/// The transactions of one moment. Any other up to `highest` has committed, or has aborted and been
/// cleaned away.
#[derive(Clone, Debug, Default)]
pub struct TxnSnapshot {
    pub highest: u64,
    pub open: BTreeSet<u64>,
    pub aborted: BTreeSet<u64>,
}

/// A table's write ids, read as a [`TxnSnapshot`] is.
pub type WriteIds = TxnSnapshot;

impl TxnSnapshot {
    pub fn all_committed() -> Self {
        Self {
            highest: i64::MAX.cast_unsigned() - 1,
            ..Self::default()
        }
    }

    /// From a list of ids, and a bit for each that says whether it has aborted.
    fn decode(reply: &Struct, [highest, list, bits]: [i16; 3]) -> Self {
        let mut snapshot = Self {
            highest: reply.number(highest).unwrap_or(0),
            ..Self::default()
        };
        for (index, id) in reply
            .items(list)
            .iter()
            .filter_map(Value::as_number)
            .enumerate()
        {
            let is_aborted = reply
                .bytes(bits)
                .get(index / 8)
                .is_some_and(|byte| byte >> (index % 8) & 1 == 1);
            if is_aborted {
                &mut snapshot.aborted
            } else {
                &mut snapshot.open
            }
            .insert(id);
        }
        snapshot
    }

    fn encode(&self) -> String {
        let list =
            |ids: &BTreeSet<u64>| ids.iter().map(u64::to_string).collect::<Vec<_>>().join(",");
        let lowest_open = self
            .open
            .first()
            .copied()
            .unwrap_or(i64::MAX.cast_unsigned());
        format!(
            "{}:{lowest_open}:{}:{}",
            self.highest,
            list(&self.open),
            list(&self.aborted)
        )
    }

    pub fn is_committed(&self, id: u64) -> bool {
        id <= self.highest && !self.open.contains(&id) && !self.aborted.contains(&id)
    }
}

#[derive(Clone, Debug)]
pub struct TxnInfo {
    pub id: u64,
    pub is_open: bool,
    pub user: String,
    pub host: String,
    /// In milliseconds since 1970.
    pub started: Option<u64>,
}

impl Metastore {
    pub fn latest_notification(&mut self) -> Result<u64> {
        Ok(self
            .call("get_current_notificationEventId", fields!())?
            .take_child(0)
            .number(1)
            .unwrap_or(0))
    }

    pub fn notifications(&mut self, after: u64, most: u16) -> Result<Vec<Notification>> {
        let events = self
            .request(
                "get_next_notification",
                fields!(1 => after, 2 => i32::from(most)),
            )?
            .take_children(1);
        let decode = |event: Struct| {
            let [kind, db, table, message, format, catalog] =
                [3, 4, 5, 6, 7, 8].map(|id| String::from_utf8_lossy(event.bytes(id)).into_owned());
            let [id, time] = [1, 2].map(|id| event.number(id).unwrap_or(0));
            Notification {
                id,
                time,
                kind,
                db,
                table,
                message,
                format,
                catalog,
            }
        };
        Ok(events.into_iter().map(decode).collect())
    }

    /// The tables and partitions that a transaction has written files to. Only Hive 4 keeps them,
    /// beside its log.
    pub fn write_events(&mut self, txn: u64) -> Result<Vec<(TableName, Option<String>)>> {
        let decode = |write: &Struct| {
            let [db, table, partition] = [2, 3, 5].map(|id| write.text(id).unwrap_or_default());
            (
                TableName::new(db, table),
                (!partition.is_empty()).then(|| partition.to_owned()),
            )
        };
        Ok(self
            .call("get_all_write_event_info", fields!(1 => fields!(1 => txn)))?
            .children(0)
            .map(decode)
            .collect())
    }

    pub fn txn_snapshot(&mut self) -> Result<TxnSnapshot> {
        Ok(TxnSnapshot::decode(
            &self.call("get_open_txns", fields!())?.take_child(0),
            [1, 2, 4],
        ))
    }

    /// The same as [`Metastore::txn_snapshot`], with who opened each.
    pub fn txn_details(&mut self) -> Result<(TxnSnapshot, Vec<TxnInfo>)> {
        const OPEN: u64 = 3;
        let reply = self.call("get_open_txns_info", fields!())?.take_child(0);
        let decode = |txn: &Struct| {
            let [user, host] = [3, 4].map(|id| txn.text(id).unwrap_or_default().to_owned());
            let (id, is_open) = (txn.number(1).unwrap_or(0), txn.number(2) == Some(OPEN));
            TxnInfo {
                id,
                is_open,
                user,
                host,
                started: txn.number(8),
            }
        };
        let txns: Vec<TxnInfo> = reply.children(2).map(decode).collect();
        let ids = |open| {
            txns.iter()
                .filter(|txn| txn.is_open == open)
                .map(|txn| txn.id)
                .collect()
        };
        Ok((
            TxnSnapshot {
                highest: reply.number(1).unwrap_or(0),
                open: ids(true),
                aborted: ids(false),
            },
            txns,
        ))
    }

    /// Each table's write ids, as of that snapshot.
    ///
    /// If Hive 4 remembers no committed write of a table, it ends the list at the first other one.
    /// The rest must be known all the same: allocating an id again makes Hive forget the
    /// table's open writes, which then look committed.
    pub fn write_ids(
        &mut self,
        tables: &[&TableName],
        txns: &TxnSnapshot,
    ) -> Result<BTreeMap<TableName, WriteIds>> {
        let mut found = self.readers_write_ids(tables, txns)?;
        let may_be_cut = |ids: &WriteIds| {
            ids.open.len() + ids.aborted.len() == 1 && !ids.is_committed(ids.highest)
        };
        let mut cut: Vec<&TableName> = tables
            .iter()
            .copied()
            .filter(|table| may_be_cut(&found[table]))
            .collect();
        if cut.is_empty() || !self.is_hive4()? {
            return Ok(found);
        }
        let whole = self.readers_write_ids(
            &cut,
            &TxnSnapshot {
                highest: txns.highest,
                ..TxnSnapshot::default()
            },
        )?;
        cut.retain(|table| whole[table].highest > found[table].highest);
        let only_aborts = TxnSnapshot {
            aborted: txns.aborted.clone(),
            ..TxnSnapshot::all_committed()
        };
        for (table, aborts) in self.readers_write_ids(&cut, &only_aborts)? {
            let (lowest, highest) = (found[&table].highest, whole[&table].highest);
            if highest - lowest > MAX_UNCOMMITTED {
                return Err(Error::failed(format!(
                    "{self} has no committed write of {table} from {lowest} to {highest}"
                ))
                .with_help("compact that table, and run again"));
            }
            // If this list is cut too, every write has aborted.
            let has_aborted = |id: &u64| aborts.highest < highest || aborts.aborted.contains(id);
            let (aborted, open) = (lowest..=highest).partition(has_aborted);
            found.insert(
                table,
                WriteIds {
                    highest,
                    open,
                    aborted,
                },
            );
        }
        Ok(found)
    }

    fn readers_write_ids(
        &mut self,
        tables: &[&TableName],
        txns: &TxnSnapshot,
    ) -> Result<BTreeMap<TableName, WriteIds>> {
        let mut found = BTreeMap::new();
        for tables in tables.chunks(BATCH) {
            let request = fields!(1 => Value::texts(tables.iter().map(ToString::to_string)), 2 => txns.encode());
            let reply = self.request("get_valid_write_ids", request)?;
            for table in tables {
                let name = table.to_string();
                let ids = reply.children(1).find(|ids| ids.text(1) == Some(&name));
                let ids = ids.ok_or_else(|| {
                    Error::failed(format!("{self} does not give the write ids of {name}"))
                })?;
                found.insert((*table).clone(), WriteIds::decode(ids, [2, 3, 5]));
            }
        }
        Ok(found)
    }

    /// Declares a table's first write ids committed. It does nothing if the table has any.
    pub fn seed_write_ids(&mut self, table: &TableName, highest: u64) -> Result<()> {
        let ids = format!(
            "{table}:{}",
            WriteIds {
                highest,
                ..WriteIds::default()
            }
            .encode()
        );
        let request =
            fields!(1 => ids, 2 => "txferry", 3 => "txferry", 4 => &table.db, 5 => &table.table);
        self.request("repl_tbl_writeid_state", request).map(drop)
    }

    /// Opens a transaction and stores it in `REPL_TXN_MAP` under `policy` and `key`, or gives the
    /// one that is there.
    pub fn open_mapped(&mut self, policy: &str, key: u64, user: &str, host: &str) -> Result<u64> {
        let keys = Value::List(Type::I64, vec![key.into()]);
        let request =
            fields!(1 => 1i32, 2 => user, 3 => host, 5 => policy, 6 => keys, 7 => REPLICATED);
        let opened = self
            .request("open_txns", request)?
            .items(1)
            .first()
            .and_then(Value::as_number);
        opened.ok_or_else(|| Error::failed(format!("{self} opened no transaction")))
    }

    /// Takes pairs of a key and a write id. The ids must be the table's next, and the transactions
    /// in rising order.
    pub fn allocate_mapped(
        &mut self,
        policy: &str,
        table: &TableName,
        writes: &[(u64, u64)],
    ) -> Result<()> {
        let pairs = Value::structs(writes.iter().map(|(key, id)| fields!(1 => *key, 2 => *id)));
        let request = fields!(1 => &table.db, 2 => &table.table, 4 => policy, 5 => pairs);
        let reply = self.request("allocate_table_write_ids", request)?;
        let given: BTreeSet<u64> = reply
            .children(1)
            .filter_map(|pair| pair.number(2))
            .collect();
        match writes.iter().find(|(_, id)| !given.contains(id)) {
            Some((_, id)) => Err(Error::transient(format!(
                "{self} did not allocate write id {id} of {table}"
            ))),
            None => Ok(()),
        }
    }

    pub fn commit_mapped(&mut self, policy: &str, key: u64) -> Result<()> {
        self.request(
            "commit_txn",
            fields!(1 => key, 2 => policy, 7 => REPLICATED),
        )
        .map(drop)
    }

    pub fn abort_mapped(&mut self, policy: &str, key: u64) -> Result<()> {
        self.request("abort_txn", fields!(1 => key, 2 => policy, 3 => REPLICATED))
            .map(drop)
    }

    /// Queues a compaction, unless one is queued already.
    pub fn compact(
        &mut self,
        table: &TableName,
        partition: Option<&str>,
        major: bool,
    ) -> Result<()> {
        let mut request =
            fields!(1 => &table.db, 2 => &table.table, 4 => if major { 2i32 } else { 1 });
        partition
            .into_iter()
            .for_each(|partition| request.set(3, partition));
        self.request("compact", request).map(drop)
    }
}
