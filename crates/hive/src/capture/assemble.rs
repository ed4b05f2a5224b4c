//! Puts a batch's events and what was read of its objects together into an image.

use txferry_core::{ErrorKind, Result};

use super::backlog::Backlog;
use super::change::Change;
use super::history::{History, TxnState};
use super::requests::ReadRequest;
use super::{Batch, BatchOptions, Reading};
use crate::image::{Cursor, Image, SyncExtent, SyncLevel, TableContent, TableImage};

pub(super) fn batch(cursor: &Cursor, backlog: Backlog, reading: Reading) -> Result<Batch> {
    let mut history = backlog.history;
    let later = reading.later;
    let mut tally = history.forgotten;
    for removal in reading.removals.iter().flatten() {
        tally.add(removal.rule, 1);
    }
    let mut image = Image {
        from: cursor.position,
        is_bootstrap: cursor.needs_bootstrap,
        databases: reading.databases,
        vacated: std::mem::take(&mut history.vacated),
        events_read: history.forgotten.total() + history.events.len() as u64,
        events_nullified: tally.total(),
        ..Image::default()
    };
    image.next.position = backlog.position;
    image
        .databases
        .retain(|db| !later.has_dropped_database(&db.name));
    for (request, table) in reading.tables {
        let content = if later.invalidate(&request.name, &table) {
            if !later.has_dropped_table(&request.name) {
                leave_pending(&mut image.next, &request);
            }
            None
        } else {
            // A location that cannot be used came from the source, not from the command line.
            table.content.map_err(|error| match error.kind() {
                ErrorKind::Usage => error.with_kind(ErrorKind::Failed),
                _ => error,
            })?
        };
        image
            .tables
            .push(table_image(&mut history, request, content));
    }
    add_ended_txns(&mut image, &history);
    add_open_txns(&mut image.next, &history, backlog.options);
    Ok(Batch {
        image,
        history,
        tally,
    })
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

fn add_open_txns(next: &mut Cursor, history: &History, options: BatchOptions) {
    for (id, txn) in &history.txns {
        if txn.state == TxnState::Open && (options.keep_events || !txn.writes.is_empty()) {
            let writes = history
                .living_writes(txn)
                .map(|write| (history.tables[write.table].name.clone(), write.id));
            next.open.insert(*id, writes.collect());
        }
    }
}
