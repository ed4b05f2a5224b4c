//! Puts a batch's events and what was read of its objects together into an image.

use std::collections::BTreeSet;

use super::backlog::Backlog;
use super::change::Change;
use super::history::{History, TxnState};
use super::later::LaterChanges;
use super::reader::TableReading;
use super::requests::{ReadRequest, Urgency};
use super::{Batch, BatchOptions, Reading, Scan};
use crate::image::{Cursor, Image, Repair, Sweep, SyncExtent, SyncLevel};
use crate::image::{TableContent, TableImage, Unread, acid};
use crate::model::{self, MATERIALIZED_VIEW, TableName};

pub(super) fn batch(
    cursor: &Cursor,
    backlog: Backlog,
    reading: Reading,
    options: &BatchOptions,
) -> Batch {
    let mut history = backlog.history;
    let later = reading.later;
    let mut tally = history.forgotten;
    for removal in reading.removals.iter().flatten() {
        tally.add(removal.rule, 1);
    }
    let mut image = Image {
        from: cursor.position,
        is_bootstrap: cursor.needs_bootstrap && !options.in_steps && cursor.sweep.copied.is_none(),
        databases: reading.databases,
        vacated: std::mem::take(&mut history.vacated),
        events_read: history.forgotten.total() + history.events.len() as u64,
        events_nullified: tally.total(),
        grants: reading.grants,
        read_at: Some(backlog.read_at),
        ..Image::default()
    };
    image.next.position = backlog.position;
    image
        .databases
        .retain(|db| !later.has_dropped_database(&db.name));
    let requested = BTreeSet::from_iter(reading.tables.iter().map(|(request, _)| request.index));
    keep_unfinished(&mut image.next, &history, &requested, options);
    for (request, table) in reading.tables {
        // The source has dropped the table while the target did not follow it.
        if table.is_absent
            && request.extent.repair == Repair::Bytes
            && !later.invalidate(&request.name, &table)
        {
            image.vacated.insert(request.name);
            continue;
        }
        let content = content_to_carry(&mut image.next, &request, table, &later);
        image
            .tables
            .push(table_image(&mut history, request, content));
    }
    add_ended_txns(&mut image, &history);
    add_open_txns(&mut image.next, &history, options);
    let mut scan_after = reading.resume_after;
    if let Some(after) = scan_after.take_if(|_| cursor.needs_bootstrap) {
        go_on_with_bootstrap(&mut image, &cursor.sweep, after);
    }
    Batch {
        image,
        history,
        tally,
        scan_after,
    }
}

/// Passes on to the next cursor what this batch has not tried again.
fn keep_unfinished(
    next: &mut Cursor,
    history: &History,
    requested: &BTreeSet<usize>,
    options: &BatchOptions,
) {
    for (index, table) in history.tables.iter().enumerate().filter(|it| it.1.is_alive) {
        if let Some(extent) = table
            .growing
            .as_ref()
            .filter(|_| !options.starts_scan(Scan::Unlogged))
        {
            next.add_growing(&table.name, extent);
        }
        if !requested.contains(&index) {
            for unread in &table.unread {
                let table = table.name.clone();
                next.add_unread(Unread {
                    table,
                    ..unread.clone()
                });
            }
        }
    }
}

/// What the image has of a table. The next cursor gets what is left to do.
fn content_to_carry(
    next: &mut Cursor,
    request: &ReadRequest,
    table: TableReading,
    later: &LaterChanges,
) -> Option<TableContent> {
    let name = &request.name;
    if request.urgency == Urgency::NotNow || table.is_put_off {
        return None;
    }
    if later.invalidate(name, &table) {
        if !later.has_dropped_table(name) {
            leave_pending(next, request);
        }
        return None;
    }
    let repair = request.extent.repair;
    let content = table.content.unwrap_or_else(|error| {
        next.add_unread(Unread::new(name, None, &error, repair));
        None
    })?;
    for (partition, error) in &table.unread_partitions {
        next.add_unread(Unread::new(name, Some(partition), error, repair));
    }
    for part in &content.parts {
        if let (Some(writes), Some(folder)) = (&content.writes, &part.folder)
            && acid::may_grow(&folder.files, &writes.ended)
        {
            next.add_growing(name, &SyncExtent::of(part.name(), SyncLevel::Add));
        }
    }
    Some(content)
}

/// Notes how far a bootstrap has come. Its materialized views wait for its last step.
fn go_on_with_bootstrap(image: &mut Image, before: &Sweep, after: TableName) {
    image.next.needs_bootstrap = true;
    image.next.sweep = Sweep {
        after: Some(after),
        ..before.clone()
    };
    let is_view =
        |it: &mut TableContent| model::is_type(&it.definition.unpack(), MATERIALIZED_VIEW);
    for table in &mut image.tables {
        if table.content.take_if(is_view).is_some() {
            image.next.sweep.views.insert(table.name.clone());
        }
    }
}

/// Leaves to the next batch all that this one was to read of a table.
fn leave_pending(next: &mut Cursor, request: &ReadRequest) {
    next.add_pending(&request.name, &request.extent);
    let mut more = SyncExtent::default();
    if !request.writes.is_empty() {
        // The table's transactions commit on the target without it. The next batch will not know
        // their write ids, so it must compare every folder.
        more.raise(None, SyncLevel::Mirror);
    }
    for partition in &request.vacated {
        more.raise(Some(partition), SyncLevel::Mirror);
    }
    next.add_pending(&request.name, &more);
}

/// Makes a table's image. The history learns of the write ids that only the reading has found.
fn table_image(
    history: &mut History,
    request: ReadRequest,
    content: Option<TableContent>,
) -> TableImage {
    if let Some(writes) = content.as_ref().and_then(|it| it.writes.as_ref()) {
        for (id, txn) in &writes.owners {
            history.add_write(*txn, request.index, *id);
        }
    }
    let table = &history.tables[request.index];
    TableImage {
        name: request.name,
        name_before: table.name_before.clone(),
        named_at: table.named_at.clone(),
        content,
        repair: request.extent.repair,
    }
}

fn add_ended_txns(image: &mut Image, history: &History) {
    for event in &history.events {
        match event.record.change {
            Change::Commit { txn, .. } if history.has_writes(txn) => image.committed.push(txn),
            Change::Abort { txn } if history.has_writes(txn) => image.aborted.push(txn),
            _ => {}
        }
    }
}

fn add_open_txns(next: &mut Cursor, history: &History, options: &BatchOptions) {
    for (id, txn) in &history.txns {
        if txn.state == TxnState::Open && (options.keep_events || !txn.writes.is_empty()) {
            let writes = history
                .living_writes(txn)
                .map(|write| (history.tables[write.table].name.clone(), write.id));
            next.open.insert(*id, writes.collect());
            for write in history.living_writes(txn) {
                let table = &history.tables[write.table];
                if let Some(partitions) = table.written.of(*id) {
                    next.add_written(*id, &table.name, partitions);
                }
            }
        }
    }
}
