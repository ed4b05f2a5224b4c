//! The txn map: for each policy, the target transaction that stands for each source transaction.
//!
//! The pairs are rows of the target's own `REPL_TXN_MAP`. No call lists those, so each transaction
//! also carries its pair in its user and host, and the target's list of transactions is the map. A
//! pair thus exists exactly as long as its transaction does, whenever txferry dies.
//!
//! A table's write ids must be allocated in order with none left out, each in a transaction of its
//! own. Only an id that the table lacks ever opens one, which is why loading something twice does
//! nothing. An id whose transaction is not known, or has aborted, gets a filler: it commits with
//! whatever files the image has for that id.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use txferry_core::txn_map::{EntryState, OnAbort, OnCommit, OnOpen};
use txferry_core::{Error, ErrorKind, Result, SourceTxnId, TargetTxnId};
use txferry_job::MapEntry;

use crate::image::{Cursor, Image, Writes};
use crate::metastore::{BATCH, Metastore, TxnSnapshot};
use crate::model::names::{TableName, TableSelection};

const FILLER: u64 = 0;
/// Hive refuses to have more than 100,000 transactions open.
const MAX_MISSING: u64 = 50_000;

#[derive(Clone, Copy, Debug)]
struct Entry {
    policy: usize,
    /// Its key in `REPL_TXN_MAP`: the source's id, unless that was taken.
    key: u64,
    target: u64,
    is_open: bool,
    /// In milliseconds since 1970.
    started: Option<u64>,
}

pub struct TxnMap {
    user: String,
    selection: TableSelection,
    /// The target's, with those opened since.
    txns: TxnSnapshot,
    /// By the source's transaction.
    entries: BTreeMap<u64, Vec<Entry>>,
    last_spare_key: u64,
}

impl TxnMap {
    pub fn read(
        target: &mut Metastore,
        replication: &str,
        selection: &TableSelection,
    ) -> Result<Self> {
        let (txns, details) = target.txn_details()?;
        let (user, mut entries) = (
            format!("txferry:{replication}"),
            BTreeMap::<u64, Vec<Entry>>::new(),
        );
        for txn in details.iter().filter(|txn| txn.user == user) {
            let numbers: Vec<u64> = txn
                .host
                .split([' ', '='])
                .filter_map(|word| word.parse().ok())
                .collect();
            if let [source, policy, key] = numbers[..] {
                let entry = Entry {
                    policy: policy as usize,
                    key,
                    target: txn.id,
                    is_open: txn.is_open,
                    started: txn.started,
                };
                entries.entry(source).or_default().push(entry);
            }
        }
        // Spare keys are far above any source's ids, and rise with the clock, so that none is used
        // twice.
        let last_spare_key = entries
            .values()
            .flatten()
            .map(|entry| entry.key)
            .fold((1 << 62) + now_micros(), u64::max);
        Ok(Self {
            user,
            selection: selection.clone(),
            txns,
            entries,
            last_spare_key,
        })
    }

    pub fn list(&self) -> Vec<MapEntry> {
        let pairs = self
            .entries
            .iter()
            .flat_map(|(source, entries)| entries.iter().map(move |entry| (*source, entry)));
        let show = |(source, entry): (u64, &Entry)| MapEntry {
            policy: self.selection.map_key(entry.policy),
            source_txn: SourceTxnId(source),
            target_txn: TargetTxnId(entry.target),
            state: "open".to_owned(),
            age_seconds: entry
                .started
                .map(|started| (now_micros() / 1000).saturating_sub(started) as f64 / 1000.0),
            bytes: None,
        };
        pairs
            .filter(|(source, entry)| *source != FILLER && entry.is_open)
            .map(show)
            .collect()
    }

    /// The tables in which the target has aborted a write that the source has now committed.
    pub fn lost_writes(
        &self,
        target: &mut Metastore,
        tables: &[(&TableName, &Writes)],
        image: &Image,
    ) -> Result<BTreeSet<TableName>> {
        let is_lost = |txn: &u64| {
            let mut entries = self.entries.get(txn).into_iter().flatten();
            entries.any(|entry| entry.pair().on_commit() == OnCommit::Load)
        };
        // Hive 4 can forget who opened a transaction before it forgets the abort, so every abort
        // counts.
        let has_suspects = image.committed.iter().any(is_lost) || !self.txns.aborted.is_empty();
        let suspects: Vec<_> = tables
            .iter()
            .filter(|(_, writes)| has_suspects && !writes.ended.is_empty())
            .collect();
        let names: Vec<TableName> = suspects
            .iter()
            .map(|(name, _)| self.selection.on_target(name))
            .collect();
        let found = target.write_ids(&names.iter().collect::<Vec<_>>(), &self.txns)?;
        let has_lost = |writes: &Writes, name| {
            let mut committed = writes
                .ended
                .iter()
                .filter(|id| writes.owners.contains_key(id));
            committed.any(|id| found[name].aborted.contains(id))
        };
        Ok(suspects
            .iter()
            .zip(&names)
            .filter(|(it, name)| has_lost(it.1, *name))
            .map(|(it, _)| it.0.clone())
            .collect())
    }

    /// Allocates the write ids that each table lacks, and opens the transactions that they need.
    pub fn open(
        &mut self,
        target: &mut Metastore,
        tables: &[(&TableName, &Writes)],
        next: &Cursor,
    ) -> Result<()> {
        let names: Vec<TableName> = tables
            .iter()
            .map(|(name, _)| self.selection.on_target(name))
            .collect();
        let found = target.write_ids(&names.iter().collect::<Vec<_>>(), &self.txns)?;
        for ((source_name, writes), name) in tables.iter().zip(&names) {
            let (policy, mut highest) =
                (self.selection.policy_of(source_name), found[name].highest);
            let closed = writes
                .owners
                .keys()
                .next()
                .map_or(writes.highest, |first| first.saturating_sub(1));
            if highest == 0 && closed > 0 {
                target.seed_write_ids(name, closed)?;
                highest = closed;
            }
            if writes
                .highest
                .saturating_sub(highest)
                .saturating_sub(writes.owners.len() as u64)
                > MAX_MISSING
            {
                return Err(Error::failed(format!(
                    "{name} on the target lacks write ids {} to {}",
                    highest + 1,
                    writes.highest
                ))
                .with_help("drop it on the target, to have it copied again"));
            }
            for (_, txn) in writes
                .owners
                .range(..=highest)
                .filter(|(_, txn)| next.open.contains_key(txn))
            {
                self.paired(target, policy, *txn, true)?;
            }
            // The target gives a call's ids to its transactions in rising order.
            let (mut run, mut last) = (Vec::new(), 0);
            for id in highest + 1..=writes.highest {
                let txn = writes.owners.get(&id).copied().unwrap_or(FILLER);
                let Some(entry) = self.paired(target, policy, txn, false)? else {
                    continue;
                };
                if entry.target < last || run.len() == BATCH {
                    target.allocate_mapped(
                        &self.selection.map_key(policy),
                        name,
                        &std::mem::take(&mut run),
                    )?;
                }
                run.push((entry.key, id));
                last = entry.target;
            }
            if !run.is_empty() {
                target.allocate_mapped(&self.selection.map_key(policy), name, &run)?;
            }
        }
        Ok(())
    }

    /// The open pair of a source transaction, which is opened if the rules say so.
    fn paired(
        &mut self,
        target: &mut Metastore,
        policy: usize,
        txn: u64,
        loaded: bool,
    ) -> Result<Option<Entry>> {
        let known = self
            .entries
            .get(&txn)
            .filter(|_| txn != FILLER)
            .into_iter()
            .flatten();
        let entry = known
            .filter(|entry| entry.policy == policy)
            .max_by_key(|entry| entry.is_open)
            .copied();
        if entry
            .map_or(EntryState::Absent { loaded }, |entry| entry.pair())
            .on_open()
            == OnOpen::Nothing
        {
            return Ok(entry);
        }
        // Hive 3 never removes the row of a transaction that someone else aborted, and gives it
        // again for its key.
        self.last_spare_key += 1;
        for key in [txn, self.last_spare_key]
            .into_iter()
            .filter(|key| *key != FILLER)
        {
            let host = format!("source={txn} policy={policy} key={key}");
            let opened =
                target.open_mapped(&self.selection.map_key(policy), key, &self.user, &host)?;
            if opened > self.txns.highest {
                let entry = Entry {
                    policy,
                    key,
                    target: opened,
                    is_open: true,
                    started: None,
                };
                self.txns.highest = opened;
                self.txns.open.insert(opened);
                self.entries.entry(txn).or_default().push(entry);
                return Ok(Some(entry));
            }
        }
        Err(Error::transient(format!(
            "{target} opened no new transaction for source transaction {txn}"
        )))
    }

    /// Ends every pair whose source transaction has ended. Their files must be in place.
    pub fn close(&mut self, target: &mut Metastore, image: &Image) -> Result<()> {
        for txn in &image.aborted {
            self.abort(target, *txn)?;
        }
        let listed: BTreeSet<&u64> = image
            .committed
            .iter()
            .chain(image.next.open.keys())
            .collect();
        let others: Vec<u64> = self
            .entries
            .keys()
            .filter(|txn| !listed.contains(txn))
            .copied()
            .collect();
        let mut committed = Vec::new();
        for txn in others.iter().chain(&image.committed) {
            for entry in self.entries.remove(txn).into_iter().flatten() {
                if entry.pair().on_commit() == OnCommit::Commit {
                    let outcome =
                        target.commit_mapped(&self.selection.map_key(entry.policy), entry.key);
                    outcome.map_err(|error| {
                        if error.code().is_some() {
                            error.with_kind(ErrorKind::Transient)
                        } else {
                            error
                        }
                    })?;
                    committed.push(entry.target);
                }
            }
        }
        // Hive 4 says nothing when it is asked to commit what someone has just aborted.
        let now = if !committed.is_empty() && target.is_hive4()? {
            target.txn_snapshot()?
        } else {
            return Ok(());
        };
        match committed
            .iter()
            .find(|txn| now.aborted.contains(txn) || now.open.contains(txn))
        {
            Some(txn) => Err(Error::transient(format!(
                "transaction {txn} did not commit on the target"
            ))),
            None => Ok(()),
        }
    }

    fn abort(&mut self, target: &mut Metastore, txn: u64) -> Result<()> {
        let entries = self.entries.remove(&txn).into_iter().flatten();
        let mut due = entries.filter(|entry| entry.pair().on_abort() != OnAbort::Nothing);
        due.try_for_each(|entry| {
            target.abort_mapped(&self.selection.map_key(entry.policy), entry.key)
        })
    }

    pub fn abort_all(&mut self, target: &mut Metastore) -> Result<()> {
        self.entries
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .try_for_each(|txn| self.abort(target, txn))
    }
}

impl Entry {
    fn pair(&self) -> EntryState {
        if self.is_open {
            EntryState::Valid
        } else {
            EntryState::Aborted
        }
    }
}

fn now_micros() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_micros() as u64
}
