//! Adds whole tables to a dump: for a wider policy, and for tables that changed under its first
//! copy.
//!
//! The rows come from a snapshot, and enter the dump as one transaction at exactly that snapshot's
//! position. Until then the loader leaves such a table alone, so every change of it arrives once:
//! in the snapshot, or after it.

use std::collections::BTreeSet;

use txferry_core::{Error, ObjectId, Result, Scope};
use txferry_pgschema::{Change, Record, Schema, Settings, Table};
use txferry_pgwire::Conn;
use txferry_stream::feed::Pace;
use txferry_stream::payload::Payload;

use super::Capture;
use super::backlog::Slices;
use super::sink::Outbox;
use crate::sync::snapshot::{CopyRange, SlotSnapshot};

const CHUNK_BYTES: usize = 1 << 20;

/// The tables that a dump lacks.
#[derive(Clone, Debug)]
pub struct SyncRequest {
    pub tables: BTreeSet<ObjectId>,
    /// What the dump holds. The tables that `scope` adds to it are synced too.
    pub held: Settings,
    pub scope: Scope,
}

impl Capture<'_> {
    /// Does the table sync that was asked for, if one was. After a failure it is still due.
    pub(super) fn sync_tables(&mut self, conn: &mut Conn) -> Result<()> {
        let Some(request) = self.sync_request.clone() else {
            return Ok(());
        };
        let snapshot = SlotSnapshot::take(self.info, conn, None, self.job)?;
        if self.read_slices(conn, snapshot.position, Pace::Backlog)? == Slices::NoSpareSlot {
            return Err(
                Error::failed("copying a table anew takes two spare replication slots").with_help(
                    "raise max_replication_slots on the source, or drop slots that are not used",
                ),
            );
        }
        self.missed = write_sync(&request, &snapshot, conn, &mut self.out)?;
        self.sync_request = None;
        self.check_format()?;
        self.out.flush(Pace::SliceEnd)
    }
}

/// Writes the sync's transaction, and returns the tables that changed again before they could be
/// read.
fn write_sync(
    request: &SyncRequest,
    snapshot: &SlotSnapshot,
    conn: &mut Conn,
    out: &mut Outbox,
) -> Result<BTreeSet<ObjectId>> {
    let held = Schema::new(snapshot.records.clone(), request.held.clone());
    let wider = Settings {
        scope: request.scope.clone(),
        ..request.held.clone()
    };
    let schema = Schema::new(snapshot.records.clone(), wider);
    let put = |record: &Record| Change::Put {
        record: record.clone(),
        reloaded: false,
    };
    out.events.begin_own();
    out.events
        .put_sync_schema(request.scope.clone(), schema.records().map(put).collect())?;

    let is_due = |id: &ObjectId| request.tables.contains(id) || held.get(*id).is_none();
    let mut missed = BTreeSet::new();
    for id in schema.tables() {
        // Partitions whose rows are routed are synced together.
        if !schema.receivers(id).iter().any(is_due) {
            continue;
        }
        let Some(table) = schema.table(id).filter(|table| table.logged) else {
            continue;
        };
        tracing::info!("copying {}", schema.path(id).unwrap_or_default());
        let is_whole = write_table(snapshot, conn, id, &table, out)?;
        if !is_whole {
            missed.insert(id);
        }
    }
    out.events.commit_own()?;
    Ok(missed)
}

/// Returns whether the snapshot still had the table's rows.
fn write_table(
    snapshot: &SlotSnapshot,
    conn: &mut Conn,
    id: ObjectId,
    table: &Table,
    out: &mut Outbox,
) -> Result<bool> {
    let mut has_begun = false;
    let mut write = |out: &mut Outbox, chunk: &mut Vec<u8>| {
        if !has_begun {
            has_begun = true;
            out.events.put(0, id, &Payload::SyncBegin)?;
        }
        out.events.put(0, id, &Payload::SyncRows(chunk))?;
        chunk.clear();
        out.flush(Pace::Backlog)
    };
    let mut chunk = Vec::new();
    let is_whole = snapshot.copy(conn, table, &CopyRange::whole(id, false), |row| {
        chunk.extend_from_slice(row);
        if chunk.len() >= CHUNK_BYTES {
            write(out, &mut chunk)?;
        }
        Ok(())
    })?;
    if is_whole {
        write(out, &mut chunk)?;
        out.events.put(0, id, &Payload::SyncEnd)?;
    }
    Ok(is_whole)
}
