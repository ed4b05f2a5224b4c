//! Reads a batch of the notification log, what its commits wrote before it, and what follows it.

use std::collections::{BTreeMap, BTreeSet};

use txferry_core::{Error, Result};

use super::TaskQuery;
use super::touched::Touched;
use crate::capture::notifications::{self, Notice, Pages};
use crate::capture::{self, Change};
use crate::metastore::Metastore;
use crate::model::{self, TableSelection};

/// The number of events in a batch, unless the query gives one.
const DEFAULT_MAX: u64 = 100_000;

#[derive(Default)]
pub struct Batch {
    /// A transaction's write ids stand in the notice of its commit, and nowhere else.
    pub notices: Vec<Notice>,
    /// The id of its last notification, in the scope or not.
    pub end: u64,
    pub has_more: bool,
}

/// The write ids of the transactions that have been seen to take some.
#[derive(Default)]
struct Writes {
    by_txn: BTreeMap<u64, Vec<Change>>,
    opened: BTreeSet<u64>,
}

impl Writes {
    fn note(&mut self, change: &Change) {
        match change {
            Change::Open { txn } => drop(self.opened.insert(*txn)),
            Change::WriteId { txn, .. } => {
                self.by_txn.entry(*txn).or_default().push(change.clone())
            }
            _ => {}
        }
    }
}

pub fn empty_batch_at_end(source: &mut Metastore, selection: &TableSelection) -> Result<Batch> {
    Ok(Batch {
        end: capture::bootstrap_position(source, selection)?,
        ..Batch::default()
    })
}

pub fn batch(
    source: &mut Metastore,
    selection: &TableSelection,
    query: &TaskQuery,
) -> Result<Batch> {
    let before_oldest = notifications::before_oldest(source)?;
    let latest = source.latest_notification()?;
    let after = query.after.0;
    let start_anew = "make the target equal again with `txferry tasks --bootstrap`";
    if after < before_oldest {
        return Err(notifications::expired(after + 1, before_oldest).with_help(start_anew));
    }
    if after > latest || latest == 0 {
        capture::bootstrap_position(source, selection)?;
    }
    if after > latest {
        let message = format!("the source's log ends at event {latest}, before event {after}");
        return Err(Error::failed(message)
            .with_note("it may have been restored from a backup")
            .with_help(format!("check --after and --from, or {start_anew}")));
    }

    let max = query.max.unwrap_or(DEFAULT_MAX).max(1);
    let mut batch = Batch {
        end: after,
        ..Batch::default()
    };
    let mut pages = Pages::after(after, &selection.scope);
    while !batch.has_more
        && let Some(page) = pages.next(source)?
    {
        batch.end = page.last_id;
        for notice in page.into_notices(&selection.scope)? {
            if batch.notices.len() as u64 == max {
                batch.end = notice.position - 1;
                batch.has_more = true;
                break;
            }
            batch.notices.push(notice);
        }
    }
    move_writes_to_commits(source, selection, &mut batch.notices, before_oldest..after)?;
    Ok(batch)
}

/// `earlier` is what the log still has from before the notices.
fn move_writes_to_commits(
    source: &mut Metastore,
    selection: &TableSelection,
    notices: &mut [Notice],
    earlier: std::ops::Range<u64>,
) -> Result<()> {
    let changes = || notices.iter().flat_map(|notice| &notice.changes);
    let mut writes = Writes::default();
    changes().for_each(|change| writes.note(change));
    let committed = |change: &Change| match change {
        Change::Commit { txn, .. } => Some(*txn),
        _ => None,
    };
    let mut unopened = &changes().filter_map(committed).collect::<BTreeSet<_>>() - &writes.opened;
    look_back(source, selection, earlier, &mut unopened, &mut writes)?;
    let mut unknown = Vec::new();
    if let Some(txn) = unopened.first() {
        tracing::warn!(
            "the log no longer says what transaction {txn} wrote, so every transactional table is copied"
        );
        unknown = every_transactional_table(source, selection)?;
    }
    for notice in notices {
        let txn = notice.changes.iter().find_map(committed);
        notice
            .changes
            .retain(|change| !matches!(change, Change::WriteId { .. }));
        if let Some(txn) = txn {
            notice
                .changes
                .extend(writes.by_txn.remove(&txn).unwrap_or_default());
        }
        if txn.is_some_and(|txn| unopened.contains(&txn)) {
            notice.changes.append(&mut unknown);
        }
    }
    Ok(())
}

/// Reads ever longer stretches before a batch, until it has seen each of `unopened` begin.
fn look_back(
    source: &mut Metastore,
    selection: &TableSelection,
    mut earlier: std::ops::Range<u64>,
    unopened: &mut BTreeSet<u64>,
    writes: &mut Writes,
) -> Result<()> {
    let wanted = unopened.clone();
    let mut length = 500;
    while !unopened.is_empty() && !earlier.is_empty() {
        let from = earlier.end.saturating_sub(length).max(earlier.start);
        let mut pages = Pages::after(from, &selection.scope);
        while let Some(page) = pages.next(source)? {
            for record in page.records.iter().filter(|it| it.position <= earlier.end) {
                match &record.change {
                    Change::Open { txn } => drop(unopened.remove(txn)),
                    write @ Change::WriteId { txn, .. } if wanted.contains(txn) => {
                        writes.note(write)
                    }
                    _ => {}
                }
            }
            if page.last_id >= earlier.end {
                break;
            }
        }
        earlier.end = from;
        length *= 2;
    }
    Ok(())
}

fn every_transactional_table(
    source: &mut Metastore,
    selection: &TableSelection,
) -> Result<Vec<Change>> {
    let mut changes = Vec::new();
    for db in &source.selected_databases(selection)? {
        let mut names = source.table_names(db)?;
        names.retain(|name| selection.contains(name));
        for (table, definition) in source.tables(&names)? {
            if model::is_transactional(&definition) {
                let (txn, id) = (0, super::touched::UNKNOWN_WRITE);
                changes.push(Change::WriteId { txn, table, id });
            }
        }
    }
    Ok(changes)
}

/// What has become of the names since a position.
pub fn later(source: &mut Metastore, selection: &TableSelection, after: u64) -> Result<Touched> {
    let mut later = Touched::default();
    let mut pages = Pages::after(after, &selection.scope);
    while let Some(mut page) = pages.next(source)? {
        page.records.retain(|record| {
            !matches!(
                record.change,
                Change::WriteId { .. }
                    | Change::Table {
                        partition: Some(_),
                        ..
                    }
            )
        });
        for notice in page.into_notices(&selection.scope)? {
            later.add(&notice);
        }
    }
    Ok(later)
}
