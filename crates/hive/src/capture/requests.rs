//! Decides which tables a batch reads from the source, and how much of each.

use std::collections::{BTreeMap, BTreeSet};

use txferry_core::nullify::objects::Removal;

use super::history::{History, TxnState};
use super::step::Step;
use super::{BatchOptions, Scan, Source};
use crate::image::{Cursor, Repair, SyncExtent};
use crate::model::TableName;

/// A table to read.
pub struct ReadRequest {
    /// Its index among the tables of the batch's history.
    pub index: usize,
    pub name: TableName,
    pub extent: SyncExtent,
    /// The names that its partitions had during the batch, and have no more.
    pub vacated: Vec<String>,
    pub writes: Vec<KnownWrite>,
    pub urgency: Urgency,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    Now,
    /// It may be put off to the next step.
    IfRoom,
    /// It is skipped, or the bootstrap has yet to come to it. Only its name is followed.
    NotNow,
}

/// A write id that an event or the cursor has told of.
pub struct KnownWrite {
    pub id: u64,
    pub txn: u64,
    pub state: TxnState,
    /// The partitions that events named while it was open, if they are all known.
    pub partitions: Option<BTreeSet<String>>,
}

impl ReadRequest {
    /// All of a table, outside any batch.
    pub fn whole(name: &TableName) -> Self {
        Self {
            index: 0,
            name: name.clone(),
            extent: SyncExtent::whole(),
            vacated: Vec::new(),
            writes: Vec::new(),
            urgency: Urgency::Now,
        }
    }

    pub fn has_commits(&self) -> bool {
        self.writes.iter().any(|it| it.state == TxnState::Committed)
    }

    /// The partitions that the ended writes are likely to be in, unless one of them gives no hint.
    pub fn likely_partitions(&self) -> Option<BTreeSet<&String>> {
        let mut likely = BTreeSet::new();
        for write in self.writes.iter().filter(|it| it.state != TxnState::Open) {
            let named = write.partitions.as_ref()?;
            if named.is_empty() || write.state == TxnState::Aborted {
                return None;
            }
            likely.extend(named);
        }
        Some(likely)
    }
}

/// How much to read of each table, by its index in the history.
type Extents = BTreeMap<usize, SyncExtent>;

/// A request for each table that is pending, that an event or an ended transaction has changed, or
/// that is in the step. Those that may be put off come after the others, by name.
pub fn plan(
    source: &Source<'_>,
    history: &mut History,
    removals: &[Option<Removal>],
    cursor: &Cursor,
    step: Option<&Step>,
    options: &BatchOptions,
) -> Vec<ReadRequest> {
    let mut extents = history.extents(removals);
    let mut writes = known_writes(history, &mut extents, source.job.nullify);
    // A target that has lost a write needs all of its table, and cannot ask a dump for that.
    for write in writes.values_mut().flatten().filter(|_| !options.in_steps) {
        write.partitions = None;
    }
    add_unfinished(history, &mut extents, cursor, options);
    let mut urgencies = BTreeMap::new();
    if let Some(step) = step {
        let views = cursor.sweep.views.iter().filter(|_| step.end.is_none());
        for name in step.names.iter().chain(views) {
            let index = history.table(name);
            let is_needed = match cursor.needs_bootstrap {
                true => cursor.sweep.views.contains(name),
                false => extents.contains_key(&index) || !history.tables[index].unread.is_empty(),
            };
            let may_wait = options.in_steps && !is_needed;
            urgencies.insert(
                index,
                if may_wait {
                    Urgency::IfRoom
                } else {
                    Urgency::Now
                },
            );
            extents.entry(index).or_default().merge(&step.extent);
        }
    }

    let mut requests = Vec::new();
    for (index, mut extent) in extents {
        let table = &history.tables[index];
        let mut names = table.name_before.iter().chain([&table.name]);
        let urgency = if names.any(|name| source.skipped.contains(name, None)) {
            Urgency::NotNow
        } else if extent.repair == Repair::Bytes {
            Urgency::Now
        } else if let Some(urgency) = urgencies.get(&index) {
            *urgency
        } else if cursor.awaits_bootstrap(&table.name) {
            Urgency::NotNow
        } else {
            Urgency::Now
        };
        for unread in &table.unread {
            extent.merge(&unread.extent());
        }
        extent.statistics |= options.scan == Scan::Plain;
        requests.push(ReadRequest {
            index,
            name: table.name.clone(),
            extent,
            vacated: table.unused_partition_names(),
            writes: writes.remove(&index).unwrap_or_default(),
            urgency,
        });
    }
    requests.sort_by(|a, b| (a.urgency, &a.name).cmp(&(b.urgency, &b.name)));
    requests
}

/// The write ids of each table. One that has just had an effect makes its table be read.
fn known_writes(
    history: &History,
    extents: &mut Extents,
    nullifies: bool,
) -> BTreeMap<usize, Vec<KnownWrite>> {
    let mut writes: BTreeMap<usize, Vec<KnownWrite>> = BTreeMap::new();
    for (txn_id, txn) in &history.txns {
        let has_effect = match txn.state {
            TxnState::Open => false,
            TxnState::Committed => true,
            TxnState::Aborted => txn.was_open_before || !nullifies,
        };
        for write in history.living_writes(txn) {
            writes.entry(write.table).or_default().push(KnownWrite {
                id: write.id,
                txn: *txn_id,
                state: txn.state,
                partitions: history.tables[write.table].written.of(*txn_id).cloned(),
            });
            if has_effect {
                extents.entry(write.table).or_default();
            }
        }
    }
    writes
}

/// Adds what earlier batches could not finish, and the tables that have come behind the bootstrap
/// by getting their names.
fn add_unfinished(
    history: &History,
    extents: &mut Extents,
    cursor: &Cursor,
    options: &BatchOptions,
) {
    for (index, table) in history.tables.iter().enumerate().filter(|it| it.1.is_alive) {
        let mut due = Vec::new();
        let was_awaited = table
            .name_before
            .as_ref()
            .is_none_or(|it| cursor.awaits_bootstrap(it));
        if cursor.needs_bootstrap && was_awaited && !cursor.awaits_bootstrap(&table.name) {
            due.push(SyncExtent::everything(cursor.sweep.repair));
        }
        if options.starts_scan(Scan::Unlogged) {
            due.extend(table.growing.clone());
        }
        if options.starts_scan(Scan::Unread) && !table.unread.is_empty() {
            due.push(SyncExtent::default());
        }
        for extent in &due {
            extents.entry(index).or_default().merge(extent);
        }
    }
}
