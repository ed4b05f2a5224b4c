//! The tables and partitions that each transaction has changed, for listings of its commit.
//!
//! Write ids name the tables. Where there is an image, its files show the partitions. Otherwise
//! events can only hint at them: a partition is credited to every transaction that was writing to
//! its table when it changed.

use std::collections::{BTreeSet, HashMap};

use super::change::{Change, Verb};
use super::history::History;
use crate::image::{Image, acid};
use crate::model::TableName;

type Partitions<'a> = BTreeSet<&'a str>;

/// For each transaction, the names of its tables, each followed by those of its partitions.
pub fn changed_objects(history: &History, image: Option<&Image>) -> HashMap<u64, Vec<String>> {
    let from_events = partitions_by_txn_and_table(history);
    let from_files = image.map(partitions_by_write_id).unwrap_or_default();
    let mut changed = HashMap::new();
    for (txn_id, txn) in &history.txns {
        let mut objects = Vec::new();
        for write in &txn.writes {
            let table = &history.tables[write.table];
            objects.push(table.name.to_string());
            let partitions = match from_files.get(&(&table.name, write.id)) {
                Some(partitions) if table.is_alive => Some(partitions),
                _ => from_events.get(&(*txn_id, write.table)),
            };
            if let Some(partitions) = partitions {
                objects.extend(partitions.iter().map(|name| table.name.show(Some(name))));
            }
        }
        changed.insert(*txn_id, objects);
    }
    changed
}

fn partitions_by_txn_and_table(history: &History) -> HashMap<(u64, usize), Partitions<'_>> {
    let mut open_writers: HashMap<usize, BTreeSet<u64>> = HashMap::new();
    let mut found: HashMap<_, Partitions<'_>> = HashMap::new();
    for event in &history.events {
        match (&event.record.change, event.table) {
            (Change::WriteId { txn, .. }, Some(table)) => {
                open_writers.entry(table).or_default().insert(*txn);
            }
            (Change::Commit { txn, .. } | Change::Abort { txn }, _) => {
                let Some(ended) = history.txns.get(txn) else {
                    continue;
                };
                for write in &ended.writes {
                    open_writers.entry(write.table).or_default().remove(txn);
                }
            }
            (
                Change::Table {
                    partition: Some(name),
                    verb: Verb::Create | Verb::Describe | Verb::Write(_),
                    ..
                },
                Some(table),
            ) => {
                for &txn in open_writers.entry(table).or_default().iter() {
                    if event.txn.is_none_or(|known| known == txn) {
                        found.entry((txn, table)).or_default().insert(name);
                    }
                }
            }
            _ => {}
        }
    }
    found
}

fn partitions_by_write_id(image: &Image) -> HashMap<(&TableName, u64), Partitions<'_>> {
    let mut found: HashMap<_, Partitions<'_>> = HashMap::new();
    for (table, content) in image.contents() {
        for part in &content.parts {
            let (Some(name), Some(listing)) = (part.name(), &part.folder) else {
                continue;
            };
            for (_, folder) in acid::folders(&listing.files) {
                // A compacted delta does not show which of its write ids wrote here.
                if folder.is_base() || !folder.is_range() {
                    found
                        .entry((&table.name, folder.high))
                        .or_default()
                        .insert(name);
                }
            }
        }
    }
    found
}
