//! Copying tables anew while the replication goes on: for `resync`, for a wider policy, and for
//! tables that changed under the first copy.
//!
//! The rows come from a snapshot, and enter the log as one transaction at exactly that snapshot's
//! position. Until then the loader leaves such a table alone, so every change of it arrives once:
//! in the snapshot, or after it.

use std::collections::BTreeSet;

use txferry_core::{ObjectId, Result, Scope};
use txferry_pgschema::{Change, Schema, Settings};
use txferry_pgwire::Conn;
use txferry_stream::payload::Payload;
use txferry_stream::translate::Translator;

use crate::sync::snapshot::{CopyRange, Snapshot};

#[derive(Clone, Debug)]
pub struct SyncRequest {
    pub stale: BTreeSet<ObjectId>,
    /// What the target holds. The tables that `scope` adds to it are copied too.
    pub held: Settings,
    pub scope: Scope,
}

impl SyncRequest {
    /// Returns the tables that changed again before they could be read. `flush` is called between
    /// blocks of rows.
    pub(super) fn write(
        &self,
        snapshot: &Snapshot,
        conn: &mut Conn,
        events: &mut Translator,
        mut flush: impl FnMut(&mut Translator) -> Result<()>,
    ) -> Result<BTreeSet<ObjectId>> {
        const CHUNK_BYTES: usize = 1 << 20;
        let held = Schema::new(snapshot.records.clone(), self.held.clone());
        let schema = Schema::new(
            snapshot.records.clone(),
            Settings {
                scope: self.scope.clone(),
                ..self.held.clone()
            },
        );
        let is_due = |id: &ObjectId| self.stale.contains(id) || held.get(*id).is_none();
        let wanted = schema
            .tables()
            .filter(|id| schema.receivers(*id).iter().any(is_due));
        let tables: Vec<_> = wanted
            .filter_map(|id| Some((id, schema.table(id).filter(|t| t.logged)?)))
            .collect();

        events.begin_own();
        events.put(0, ObjectId(0), &Payload::SyncSchema(self.scope.clone()))?;
        let put = |record: &txferry_pgschema::Record| Change::Put {
            record: record.clone(),
            reloaded: false,
        };
        events.command(0, schema.records().map(put).collect(), false)?;
        let mut missed = BTreeSet::new();
        for (id, table) in tables {
            tracing::info!("copying {}", schema.path(id).unwrap_or_default());
            let (mut chunk, mut begun) = (Vec::new(), false);
            let mut write = |events: &mut Translator, chunk: &mut Vec<u8>| {
                if !std::mem::replace(&mut begun, true) {
                    events.put(0, id, &Payload::SyncBegin)?;
                }
                events.put(0, id, &Payload::SyncRows(chunk))?;
                chunk.clear();
                flush(events)
            };
            let intact = snapshot.copy(conn, &table, &CopyRange::whole_as_text(id), |row| {
                chunk.extend_from_slice(row);
                if chunk.len() >= CHUNK_BYTES {
                    write(events, &mut chunk)
                } else {
                    Ok(())
                }
            })?;
            if intact {
                write(events, &mut chunk)?;
                events.put(0, id, &Payload::SyncEnd)?;
            } else {
                missed.insert(id);
            }
        }
        events.commit_own()?;
        Ok(missed)
    }
}
