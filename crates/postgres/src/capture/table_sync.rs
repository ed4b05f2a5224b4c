//! Adds whole tables to a dump: for a wider policy, for tables that changed under its first copy,
//! and for changes that no trigger has recorded.
//!
//! The rows come from a snapshot, and enter the dump as one transaction at exactly that snapshot's
//! position. Until then the loader leaves such a table alone, so every change of it arrives once:
//! in the snapshot, or after it.

use std::collections::BTreeSet;

use txferry_core::{Error, ObjectId, Result, Scope};
use txferry_pgschema::{Change, Record, Schema, Settings, Table};
use txferry_pgwire::Conn;
use txferry_stream::feed::Pace;
use txferry_stream::payload::{Payload, Unsupported};

use super::Capture;
use super::backlog::{Reach, Slices};
use super::sink::Outbox;
use crate::server::catalog::CatalogVersion;
use crate::sync::bootstrap;
use crate::sync::snapshot::{CopyRange, SlotSnapshot};

const CHUNK_BYTES: usize = 1 << 20;

/// The tables that a dump lacks.
#[derive(Clone, Debug)]
pub struct SyncRequest {
    pub tables: BTreeSet<ObjectId>,
    /// What the dump holds. The tables that `scope` adds to it are synced too.
    pub held: Settings,
    pub scope: Scope,
    /// Without event triggers, the catalog that the dump holds. The tables that have been made or
    /// changed since are synced too.
    pub catalog: Option<CatalogVersion>,
}

impl Capture<'_> {
    /// Does the table sync that was asked for, if one was. After a failure it is still due.
    pub(super) fn sync_tables(&mut self, conn: &mut Conn) -> Result<()> {
        let Some(mut request) = self.sync_request.clone() else {
            return Ok(());
        };
        // The request has these, and the snapshot waits for the transactions that told of them.
        self.out.events.unrecorded = Some(BTreeSet::new());
        let snapshot = bootstrap::published_snapshot(self.job, self.info, conn, None, &self.setup)?;
        match self.read_slices(conn, snapshot.position, Pace::Backlog, Reach::InSlices)? {
            Slices::Read => {}
            Slices::NoSpareSlot | Slices::RestartPointIsHeld => {
                let help =
                    "raise max_replication_slots on the source, or drop slots that are not used";
                let message = "copying a table anew takes two spare replication slots";
                return Err(Error::failed(message).with_help(help));
            }
            Slices::StandbyIsBehind => {
                return Err(Error::transient(
                    "a standby of synchronized_standby_slots is behind",
                ));
            }
        }
        request
            .tables
            .extend(self.out.events.unrecorded.iter().flatten());
        if let Some(catalog) = &snapshot.catalog {
            let earlier = request.catalog.take().unwrap_or_default();
            let is_new =
                |id: &&ObjectId| !earlier.stamps.is_empty() && !earlier.stamps.contains_key(id);
            request.tables.extend(catalog.stamps.keys().filter(is_new));
            request
                .tables
                .extend(catalog.changed_since(&earlier.stamps));
            self.catalog = Some(catalog.clone());
        }
        self.missed = write_sync(
            &request,
            &snapshot,
            &self.setup.time_zone,
            conn,
            &mut self.out,
        )?;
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
    time_zone: &str,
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
    if let Some(table) = snapshot.unpublished.iter().find_map(|id| schema.name(*id)) {
        return Err(bootstrap::unpublished(&table).with_help(
            "`txferry doctor` says why: it needs a primary key, or txferry's role must own it",
        ));
    }
    out.events.begin_own();
    // No DDL has told the loader that these tables' rows are to be replaced.
    let has_rows = |id: &&ObjectId| schema.table(**id).is_some_and(|table| table.logged);
    let objects: Vec<ObjectId> = request.tables.iter().filter(has_rows).copied().collect();
    if !objects.is_empty() {
        let trouble = Unsupported {
            message: "the source's schema has changed".to_owned(),
            stops_load: true,
            objects,
            relabeled: Vec::new(),
        };
        out.events
            .put(0, ObjectId(0), &Payload::Unsupported(trouble))?;
    }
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
    let views = schema
        .populated_views()
        .filter(|id| request.tables.contains(id));
    let refresh = |view| Some(put(&schema.get(view)?.refreshed(time_zone)));
    out.events
        .put_command(views.filter_map(refresh).collect())?;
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
