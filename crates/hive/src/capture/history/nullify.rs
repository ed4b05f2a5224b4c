//! Which events of a history the nullifier removes, and what must be read for those that remain.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use txferry_core::nullify::Rule;
use txferry_core::nullify::objects::{self, Removal};

use super::{History, TrackedEvent, TrackedTable};
use crate::capture::change::{Change, Verb};
use crate::image::{SyncExtent, SyncLevel};

/// The transactions that start or end among some events.
#[derive(Default)]
struct TxnBounds {
    opened: BTreeSet<u64>,
    /// For each transaction that ends: why its events go, if they do.
    ends: HashMap<u64, Removal>,
}

impl TxnBounds {
    fn of(events: &[TrackedEvent]) -> Self {
        let mut bounds = Self::default();
        for (by, event) in events.iter().enumerate() {
            match event.record.change {
                Change::Open { txn } => {
                    bounds.opened.insert(txn);
                }
                Change::Commit { txn, .. } => {
                    let rule = Rule::Empty;
                    bounds.ends.insert(txn, Removal { rule, by });
                }
                Change::Abort { txn } => {
                    let rule = Rule::Aborted;
                    bounds.ends.insert(txn, Removal { rule, by });
                }
                _ => {}
            }
        }
        bounds
    }

    fn end_of(&self, event: &TrackedEvent) -> Option<Removal> {
        self.ends.get(&event.txn?).copied()
    }
}

impl History {
    /// For each event from the index `first` on, why it can go. A removal's `by` is an index into
    /// that same part of the events.
    pub fn nullify(&self, first: usize) -> Vec<Option<Removal>> {
        let events = &self.events[first..];
        let bounds = TxnBounds::of(events);
        let mut removals = vec![None; events.len()];

        // The work of aborted transactions goes. The rules for objects judge all other work.
        let mut indexes = Vec::new();
        let mut tasks = Vec::new();
        for (index, event) in events.iter().enumerate() {
            let Some(task) = &event.task else {
                continue;
            };
            match bounds.end_of(event) {
                Some(end) if end.rule == Rule::Aborted => removals[index] = Some(end),
                _ => {
                    indexes.push(index);
                    tasks.push(task.clone());
                }
            }
        }
        let mut txns_with_work = BTreeSet::new();
        for (&index, removal) in indexes.iter().zip(objects::nullify(&tasks)) {
            let event = &events[index];
            if let Some(Removal { rule, by }) = removal
                && may_remove(rule, event)
            {
                let by = indexes[by];
                removals[index] = Some(Removal { rule, by });
            } else if let Some(txn) = event.txn {
                txns_with_work.insert(txn);
            }
        }

        // A transaction that starts and ends here, with no work left, goes too.
        for (index, event) in events.iter().enumerate() {
            if event.task.is_none()
                && let Some(txn) = event.txn
                && bounds.opened.contains(&txn)
                && !txns_with_work.contains(&txn)
            {
                removals[index] = bounds.end_of(event);
            }
        }
        removals
    }

    /// Removes the events that can go, to keep a long backlog small. What they have done to the
    /// tracked tables stays.
    pub fn forget_pointless(&mut self) {
        let removals = self.nullify(0);
        for (event, removal) in std::mem::take(&mut self.events).into_iter().zip(removals) {
            match removal {
                // The creation of what lives on is kept, so that a later drop can cancel it.
                Some(removal) if removal.rule != Rule::CreateAlter => {
                    self.forgotten.add(removal.rule, 1);
                    if event.task.is_none()
                        && let Some(txn) = event.txn
                    {
                        self.txns.remove(&txn);
                    }
                }
                _ => self.events.push(event),
            }
        }
    }

    /// How much must be read of each living table that has changed, by the table's index.
    pub fn extents(&self, removals: &[Option<Removal>]) -> BTreeMap<usize, SyncExtent> {
        let mut extents = BTreeMap::new();
        let mut partition_names = HashMap::new();
        for (index, table) in self.tables.iter().enumerate() {
            if !table.is_alive {
                continue;
            }
            let has_changed_names = !table.vacated.is_empty() || !table.named_at.is_empty();
            if has_changed_names || table.required != SyncExtent::default() {
                extents.insert(index, table.required.clone());
            }
            for (name, id) in &table.partitions {
                partition_names.insert(*id, name.as_str());
            }
        }
        for (event, removal) in self.events.iter().zip(removals) {
            let (None, Some(index), Some(task)) = (removal, event.table, &event.task) else {
                continue;
            };
            let table = &self.tables[index];
            let partition = partition_names.get(&task.object).copied();
            let is_of_dropped_partition = partition.is_none() && task.object != table.id;
            if table.is_alive && !is_of_dropped_partition {
                let level = level_after(&event.record.change, table, partition);
                extents.entry(index).or_default().raise(partition, level);
            }
        }
        extents
    }
}

/// A write id stays taken when its rows are overwritten, so it goes only with its table.
fn may_remove(rule: Rule, event: &TrackedEvent) -> bool {
    let is_write_id = matches!(event.record.change, Change::WriteId { .. });
    !is_write_id || matches!(rule, Rule::Drop | Rule::CreateDrop)
}

/// The level at which a table or a partition must be synced after a change to it.
fn level_after(change: &Change, table: &TrackedTable, partition: Option<&str>) -> SyncLevel {
    // The target's folder of that name may still hold another partition's files.
    if partition.is_some_and(|name| table.vacated.contains(name)) {
        return SyncLevel::Replace;
    }
    let verb = match change {
        Change::Table { verb, .. } => Some(verb),
        _ => None,
    };
    match verb {
        Some(Verb::Truncate | Verb::Overwrite | Verb::Relocate) => SyncLevel::Replace,
        Some(Verb::Create | Verb::RenamePartitionFrom(_)) => SyncLevel::Mirror,
        Some(Verb::Append) => SyncLevel::Add,
        _ if partition.is_some() => SyncLevel::Add,
        _ => SyncLevel::Keep,
    }
}
