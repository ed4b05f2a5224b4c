//! The txn map: for each policy, the target transaction that stands for each source transaction.
//!
//! Its entries are rows of the target's own `REPL_TXN_MAP`. No call lists those, so each target
//! transaction also carries its entry in its user and host, and the target's list of transactions
//! is the map. An entry thus exists exactly as long as its transaction does, whenever txferry dies.
//!
//! A table's write ids must be allocated in order with none left out, each in a transaction of its
//! own. Only an id that the table lacks ever opens one, which is why loading something twice does
//! nothing. An id whose transaction is not known, or has aborted, gets a filler: a transaction that
//! commits with whatever files the image has for that id.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use txferry_core::txn_map::{EntryState, OnAbort, OnCommit, OnOpen};
use txferry_core::{Error, ErrorKind, Result, SourceTxnId, TargetTxnId};
use txferry_job::MapEntry;

use crate::image::{Cursor, Image, Writes};
use crate::metastore::{BATCH, Metastore, TxnInfo, exception};
use crate::model::{TableName, TableSelection, TxnSnapshot, WriteIds};

/// The source transaction of every filler. Hive's own ids start at 1.
const FILLER: u64 = 0;
/// The most fillers that one table gets. Hive refuses to have more than 100,000 transactions open.
pub(super) const MAX_FILLERS: u64 = 50_000;
/// Spare keys start far above any source's ids.
const FIRST_SPARE_KEY: u64 = 1 << 62;

/// A table's name on the source, and its write ids in an image.
type TableWrites<'a> = (&'a TableName, &'a Writes);

/// An entry of the map: a target transaction that is open, or that someone has aborted.
#[derive(Clone, Copy, Debug)]
struct MappedTxn {
    /// The index of its policy.
    policy: usize,
    /// Its key in `REPL_TXN_MAP`. This is the source's id, or a spare key if that was taken.
    key: u64,
    target: u64,
    state: EntryState,
    /// In milliseconds since 1970.
    started: Option<u64>,
}

impl MappedTxn {
    /// Reads a host of the form `source=7 policy=0 key=7`. Also returns the source's transaction.
    fn parse(txn: &TxnInfo) -> Option<(u64, Self)> {
        let words = txn.host.split([' ', '=']);
        let numbers: Vec<u64> = words.filter_map(|word| word.parse().ok()).collect();
        let [source, policy, key] = numbers[..] else {
            return None;
        };
        let entry = Self {
            policy: policy as usize,
            key,
            target: txn.id,
            state: if txn.is_open {
                EntryState::Valid
            } else {
                EntryState::Aborted
            },
            started: txn.started,
        };
        Some((source, entry))
    }

    fn is_open(&self) -> bool {
        self.state == EntryState::Valid
    }

    fn age_seconds(&self) -> Option<f64> {
        let millis = (now_micros() / 1000).saturating_sub(self.started?);
        Some(millis as f64 / 1000.0)
    }
}

/// One replication's entries, as they were read from the target and have been changed since.
pub struct TxnMap {
    /// The user of this replication's transactions.
    user: String,
    selection: TableSelection,
    /// All of the target's transactions, with those that have been opened since.
    txns: TxnSnapshot,
    /// By the source's transaction.
    entries: BTreeMap<u64, Vec<MappedTxn>>,
    last_spare_key: u64,
}

impl TxnMap {
    pub fn read(
        target: &mut Metastore,
        replication: &str,
        selection: &TableSelection,
    ) -> Result<Self> {
        let (txns, details) = target.txn_details()?;
        let user = format!("txferry:{replication}");
        let mut entries: BTreeMap<u64, Vec<MappedTxn>> = BTreeMap::new();
        // Spare keys rise with the clock, so that none is used twice.
        let mut last_spare_key = FIRST_SPARE_KEY + now_micros();
        for txn in details.iter().filter(|txn| txn.user == user) {
            if let Some((source, entry)) = MappedTxn::parse(txn) {
                last_spare_key = last_spare_key.max(entry.key);
                entries.entry(source).or_default().push(entry);
            }
        }
        Ok(Self {
            user,
            selection: selection.clone(),
            txns,
            entries,
            last_spare_key,
        })
    }

    /// The open entries, without the fillers.
    pub fn list(&self) -> Vec<MapEntry> {
        let mut listed = Vec::new();
        for (source, entries) in self.entries.iter().filter(|(txn, _)| **txn != FILLER) {
            for entry in entries.iter().filter(|entry| entry.is_open()) {
                listed.push(MapEntry {
                    policy: self.selection.map_key(entry.policy),
                    source_txn: SourceTxnId(*source),
                    target_txn: TargetTxnId(entry.target),
                    state: "open".to_owned(),
                    age_seconds: entry.age_seconds(),
                    bytes: None,
                });
            }
        }
        listed
    }

    /// The target's transactions, as if this replication's open ones had committed.
    pub(super) fn others_txns(&self) -> TxnSnapshot {
        let mut txns = self.txns.clone();
        for entry in self.entries.values().flatten() {
            txns.open.remove(&entry.target);
        }
        txns
    }

    /// The tables in which the target has aborted a write that the source has now committed.
    pub(super) fn lost_writes(
        &self,
        target: &mut Metastore,
        tables: &[TableWrites<'_>],
        image: &Image,
    ) -> Result<BTreeSet<TableName>> {
        let mut lost = BTreeSet::new();
        let mut committed = image.committed.iter().flat_map(|txn| self.entries_of(*txn));
        let has_aborted_entry = committed.any(|entry| entry.state.on_commit() == OnCommit::Load);
        // Hive 4 can forget who opened a transaction before it forgets the abort, so any aborted
        // transaction may have been an entry.
        if !has_aborted_entry && self.txns.aborted.is_empty() {
            return Ok(lost);
        }
        let mut suspects = tables.to_vec();
        suspects.retain(|(_, writes)| !writes.ended.is_empty());
        let on_target = self.write_ids_on_target(target, &suspects)?;
        for (name, writes) in suspects {
            let aborted = &on_target[&self.selection.on_target(name)].aborted;
            let is_committed = |id: &u64| writes.owners.contains_key(id);
            if writes.ended.intersection(aborted).any(is_committed) {
                lost.insert(name.clone());
            }
        }
        Ok(lost)
    }

    /// Allocates the write ids that each table lacks, and opens the transactions that they need.
    pub(super) fn allocate_write_ids(
        &mut self,
        target: &mut Metastore,
        tables: &[TableWrites<'_>],
        next: &Cursor,
    ) -> Result<()> {
        let on_target = self.write_ids_on_target(target, tables)?;
        for (source_name, writes) in tables {
            let name = self.selection.on_target(source_name);
            let policy = self.selection.policy_of(source_name);
            let mut highest = on_target[&name].highest;
            if highest == 0 {
                highest = seed(target, &name, writes)?;
            }
            let missing = writes.highest.saturating_sub(highest);
            if missing.saturating_sub(writes.owners.len() as u64) > MAX_FILLERS {
                return Err(Error::failed(format!(
                    "{name} on the target lacks write ids {} to {}",
                    highest + 1,
                    writes.highest
                ))
                .with_help(format!("run `txferry resync {source_name}`")));
            }
            // A transaction that is still open, and whose id the table has, is opened again if
            // someone has aborted it on the target.
            for (_, txn) in writes.owners.range(..=highest) {
                if next.open.contains_key(txn) {
                    let if_absent = EntryState::Absent { loaded: true };
                    self.open_if_due(target, policy, *txn, if_absent)?;
                }
            }
            self.allocate_above(target, policy, &name, writes, highest)?;
        }
        Ok(())
    }

    /// Allocates a table's write ids above `highest`, in as few calls as it can.
    fn allocate_above(
        &mut self,
        target: &mut Metastore,
        policy: usize,
        table: &TableName,
        writes: &Writes,
        highest: u64,
    ) -> Result<()> {
        let map_key = self.selection.map_key(policy);
        let mut call = Vec::new();
        let mut last_target_txn = 0;
        for id in highest + 1..=writes.highest {
            let txn = writes.owners.get(&id).copied().unwrap_or(FILLER);
            let if_absent = EntryState::Absent { loaded: false };
            let Some(entry) = self.open_if_due(target, policy, txn, if_absent)? else {
                continue;
            };
            // The target gives the ids of one call to its transactions in rising order.
            if entry.target < last_target_txn || call.len() == BATCH {
                target.allocate_mapped(&map_key, table, &call)?;
                call.clear();
            }
            call.push((entry.key, id));
            last_target_txn = entry.target;
        }
        if !call.is_empty() {
            target.allocate_mapped(&map_key, table, &call)?;
        }
        Ok(())
    }

    /// The open entry of a source transaction, which is opened if the map's rules say so. They are
    /// given the state `if_absent` when there is no entry. Each filler is a new transaction.
    fn open_if_due(
        &mut self,
        target: &mut Metastore,
        policy: usize,
        txn: u64,
        if_absent: EntryState,
    ) -> Result<Option<MappedTxn>> {
        let known = if txn == FILLER {
            None
        } else {
            let of_policy = self.entries_of(txn).iter().filter(|it| it.policy == policy);
            of_policy.max_by_key(|entry| entry.is_open()).copied()
        };
        let state = known.map_or(if_absent, |entry| entry.state);
        if state.on_open() == OnOpen::Nothing {
            return Ok(known);
        }
        Ok(Some(self.open(target, policy, txn)?))
    }

    fn open(&mut self, target: &mut Metastore, policy: usize, txn: u64) -> Result<MappedTxn> {
        // Hive 3 never removes the row of a transaction that someone else aborted, and returns that
        // old transaction for its key. A spare key is then used.
        self.last_spare_key += 1;
        let keys = match txn {
            FILLER => vec![self.last_spare_key],
            _ => vec![txn, self.last_spare_key],
        };
        let map_key = self.selection.map_key(policy);
        for key in keys {
            let host = format!("source={txn} policy={policy} key={key}");
            let opened = target.open_mapped(&map_key, key, &self.user, &host)?;
            if opened > self.txns.highest {
                let entry = MappedTxn {
                    policy,
                    key,
                    target: opened,
                    state: EntryState::Valid,
                    started: None,
                };
                self.txns.highest = opened;
                self.txns.open.insert(opened);
                self.entries.entry(txn).or_default().push(entry);
                return Ok(entry);
            }
        }
        Err(Error::transient(format!(
            "{target} opened no new transaction for source transaction {txn}"
        )))
    }

    /// Ends every entry whose source transaction has ended. Their files must be in place.
    pub(super) fn end_txns(&mut self, target: &mut Metastore, image: &Image) -> Result<()> {
        for txn in &image.aborted {
            self.abort(target, *txn)?;
        }
        // The entries that the image does not name commit first. They are fillers, or were left by
        // a load that was cut off.
        let named: BTreeSet<&u64> = image
            .committed
            .iter()
            .chain(image.next.open.keys())
            .collect();
        let mut commit_order: Vec<u64> = self.entries.keys().copied().collect();
        commit_order.retain(|txn| !named.contains(txn));
        commit_order.extend(&image.committed);
        let mut committed = Vec::new();
        for txn in commit_order {
            for entry in self.entries.remove(&txn).unwrap_or_default() {
                if entry.state.on_commit() == OnCommit::Commit {
                    self.commit(target, &entry)?;
                    committed.push(entry.target);
                }
            }
        }
        confirm_commits(target, &committed)
    }

    /// If the target refuses, someone has just aborted the transaction there. That is transient,
    /// since the next try finds the lost write.
    fn commit(&self, target: &mut Metastore, entry: &MappedTxn) -> Result<()> {
        match target.commit_mapped(&self.selection.map_key(entry.policy), entry.key) {
            Err(error) if exception::is_declared(&error) => {
                Err(error.with_kind(ErrorKind::Transient))
            }
            outcome => outcome,
        }
    }

    fn abort(&mut self, target: &mut Metastore, txn: u64) -> Result<()> {
        for entry in self.entries.remove(&txn).unwrap_or_default() {
            if entry.state.on_abort() != OnAbort::Nothing {
                target.abort_mapped(&self.selection.map_key(entry.policy), entry.key)?;
            }
        }
        Ok(())
    }

    pub(super) fn abort_all(&mut self, target: &mut Metastore) -> Result<()> {
        while let Some(&txn) = self.entries.keys().next() {
            self.abort(target, txn)?;
        }
        Ok(())
    }

    fn entries_of(&self, txn: u64) -> &[MappedTxn] {
        self.entries.get(&txn).map_or(&[], Vec::as_slice)
    }

    /// The write ids that the target has for these tables, by their names there.
    fn write_ids_on_target(
        &self,
        target: &mut Metastore,
        tables: &[TableWrites<'_>],
    ) -> Result<BTreeMap<TableName, WriteIds>> {
        let names: Vec<TableName> = tables
            .iter()
            .map(|(name, _)| self.selection.on_target(name))
            .collect();
        target.write_ids(&names.iter().collect::<Vec<_>>(), &self.txns)
    }
}

/// For a table with no write ids yet: declares committed, in one call, all ids below the first that
/// needs a transaction. Returns the highest id that the table then has.
fn seed(target: &mut Metastore, table: &TableName, writes: &Writes) -> Result<u64> {
    let highest = match writes.owners.keys().next() {
        Some(first_owned) => first_owned.saturating_sub(1),
        None => writes.highest,
    };
    if highest > 0 {
        target.seed_write_ids(table, highest)?;
    }
    Ok(highest)
}

/// Hive 4 says nothing when it is asked to commit what someone has just aborted, so it is asked
/// again how these transactions have ended.
fn confirm_commits(target: &mut Metastore, committed: &[u64]) -> Result<()> {
    if committed.is_empty() || !target.is_hive4()? {
        return Ok(());
    }
    let now = target.txn_snapshot()?;
    for txn in committed {
        if now.aborted.contains(txn) || now.open.contains(txn) {
            return Err(Error::transient(format!(
                "transaction {txn} did not commit on the target"
            )));
        }
    }
    Ok(())
}

fn now_micros() -> u64 {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    now.as_micros() as u64
}
