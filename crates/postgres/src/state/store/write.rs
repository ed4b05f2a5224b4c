//! The statements that change what a replication keeps on the target.

use std::collections::BTreeSet;

use txferry_core::{ObjectId, Result, SourceTxnId};
use txferry_pgschema::Record;
use txferry_pgwire::{Conn, encode};
use txferry_stream::model::{Edits, State, States};
use txferry_stream::setup::{Setup, to_json};
use txferry_stream::target::{NewEntry, Progress};

use crate::server::{array, catalog::Stamps};
use crate::state::pages::Pages;

/// A statement on the schema `txferry`, with its parameters as text, for the caller's own
/// transaction.
pub struct Write {
    pub sql: &'static str,
    pub params: Vec<String>,
}

impl Write {
    pub(super) fn new(
        sql: &'static str,
        name: &str,
        more: impl IntoIterator<Item = String>,
    ) -> Self {
        Self {
            sql,
            params: std::iter::once(name.to_owned()).chain(more).collect(),
        }
    }

    pub fn run(&self, conn: &mut Conn) -> Result<()> {
        conn.query(
            self.sql,
            &self.params.iter().map(String::as_str).collect::<Vec<_>>(),
        )?;
        Ok(())
    }

    pub fn queue(&self, conn: &mut Conn) -> Result<()> {
        let encoded: Vec<_> = self.params.iter().map(|param| encode(param)).collect();
        let params: Vec<Option<&[u8]>> = encoded.iter().map(|bytes| Some(&**bytes)).collect();
        conn.queue_prepared_text(self.sql, &params)
    }

    /// The records and the states that have changed.
    pub fn edits(name: &str, edits: &Edits) -> Result<Vec<Self>> {
        let mut writes = Vec::new();
        for (id, record) in &edits.records {
            writes.push(Self::record(name, *id, record.as_ref())?);
        }
        for (id, state) in &edits.states {
            writes.push(Self::state(name, *id, state.as_ref()));
        }
        Ok(writes)
    }

    pub fn setup(name: &str, setup: &Setup) -> Result<Self> {
        Ok(Self::new(
            "update txferry.target_replications set setup = $2 where name = $1",
            name,
            [to_json(setup)?],
        ))
    }

    pub fn copied(name: &str) -> Self {
        let sql = "
            with ranges as (delete from txferry.target_ranges where name = $1)
            update txferry.target_replications set copied = true where name = $1";
        Self::new(sql, name, [])
    }

    pub fn slot_given_up(name: &str) -> Self {
        let sql = "update txferry.target_replications set has_slot = false where name = $1";
        Self::new(sql, name, [])
    }

    pub fn refused(name: &str, object: &str) -> Self {
        let sql = "update txferry.target_replications set refused = $2 where name = $1";
        Self::new(sql, name, [object.to_owned()])
    }

    /// `None` gives the target back to the replication.
    pub fn cutover(name: &str, handover: Option<String>) -> Self {
        let sql = "update txferry.target_replications set cutover = nullif($2, '') where name = $1";
        Self::new(sql, name, [handover.unwrap_or_default()])
    }

    /// Replaces all stamps.
    pub fn stamps(name: &str, stamps: &Stamps) -> [Self; 2] {
        let delete = "delete from txferry.target_stamps where name = $1";
        let insert = "
            insert into txferry.target_stamps
            select $1, * from rows from (
              pg_catalog.unnest($2::pg_catalog.int8[]), pg_catalog.unnest($3::pg_catalog.int8[]))";
        let ids = array::of_numbers(stamps.keys().map(|id| id.0));
        let values = array::of_numbers(stamps.values());
        [
            Self::new(delete, name, []),
            Self::new(insert, name, [ids, values]),
        ]
    }

    /// Changes one row, unless someone else has moved the position on from `before`, or the target
    /// has become the application's.
    pub fn progress(name: &str, before: &Progress, after: &Progress) -> Self {
        let sql = "
            update txferry.target_progress
            set position = $3, resume = $4, last_event_id = $5, replay_from = $6,
                current_at_micros = $7, events_read = $8, events_nullified = $9,
                decodes_cut_short = $10, last_commit = $11, last_commit_micros = $12
            where name = $1 and position = $2::int8 and not exists (
              select from txferry.target_replications where name = $1 and cutover is not null)";
        let Progress {
            checkpoint,
            current_at,
            last_commit,
            events_read,
            events_nullified,
            decodes_cut_short,
        } = *after;
        let numbers = [
            before.checkpoint.position.0,
            checkpoint.position.0,
            checkpoint.resume.0,
            checkpoint.last_event.0,
            checkpoint.replay_from.0,
            current_at.0.max(0) as u64,
            events_read,
            events_nullified,
            decodes_cut_short,
            last_commit.position.0,
            last_commit.time.0.max(0) as u64,
        ];
        Self::new(sql, name, numbers.map(|number| number.to_string()))
    }

    pub fn record(name: &str, id: ObjectId, record: Option<&Record>) -> Result<Self> {
        let id = (id.0 as i64).to_string();
        let put = "insert into txferry.target_records values ($1, $2, $3)
                   on conflict (name, id) do update set record = excluded.record";
        Ok(match record {
            Some(record) => Self::new(put, name, [id, to_json(&record.clone().without_secrets())?]),
            None => Self::new(
                "delete from txferry.target_records where name = $1 and id = $2::int8",
                name,
                [id],
            ),
        })
    }

    /// Turns the stored states from `old` into `new`.
    pub fn states(name: &str, old: &States, new: &States) -> Vec<Self> {
        let ids = BTreeSet::from_iter(old.objects.keys().chain(new.objects.keys()));
        ids.into_iter()
            .filter(|id| old.objects.get(id) != new.objects.get(id))
            .map(|id| Self::state(name, *id, new.objects.get(id)))
            .collect()
    }

    /// `None` makes the object live.
    pub fn state(name: &str, id: ObjectId, state: Option<&State>) -> Self {
        let id = (id.0 as i64).to_string();
        let (word, aside) = match state {
            Some(State::Wanted) => ("wanted", None),
            Some(State::Stale) => ("stale", None),
            Some(State::SetAside(aside)) => ("aside", Some(aside)),
            None => {
                let sql = "
                    with ranges as (
                      delete from txferry.target_ranges where name = $1 and id = $2::int8)
                    delete from txferry.target_stale where name = $1 and id = $2::int8";
                return Self::new(sql, name, [id]);
            }
        };
        let sql = "
            insert into txferry.target_stale values ($1, $2, $3, nullif($4, ''), nullif($5, ''))
            on conflict (name, id) do update
            set state = excluded.state, object = excluded.object, cause = excluded.cause";
        let object = aside.and_then(|aside| aside.name.clone());
        let cause = aside.map(|aside| aside.cause.clone());
        let values = [
            id,
            word.to_owned(),
            object.unwrap_or_default(),
            cause.unwrap_or_default(),
        ];
        Self::new(sql, name, values)
    }

    pub fn range(name: &str, table: ObjectId, pages: Pages, bytes: u64) -> Self {
        let sql = "
            insert into txferry.target_ranges values ($1, $2, $3, nullif($4, '')::int8, $5)
            on conflict (name, id, first_page) do update set end_page = excluded.end_page";
        let end = pages.end.map(|end| end.to_string()).unwrap_or_default();
        let values = [
            table.0.to_string(),
            pages.first.to_string(),
            end,
            bytes.to_string(),
        ];
        Self::new(sql, name, values)
    }

    pub fn forget_ranges(name: &str, table: ObjectId) -> Self {
        let sql = "delete from txferry.target_ranges where name = $1 and id = $2::int8";
        Self::new(sql, name, [table.0.to_string()])
    }

    pub fn insert_entry(name: &str, entry: NewEntry) -> Self {
        let sql = "
            insert into txferry.target_txn_map (name, source_txn, policy, target_txn, bytes)
            values ($1, $2, $3, $4, $5)";
        let values = [
            entry.source_txn.to_string(),
            entry.policy,
            entry.target_txn.to_string(),
            entry.bytes.to_string(),
        ];
        Self::new(sql, name, values)
    }

    pub fn resize_entry(name: &str, txn: SourceTxnId, bytes: u64) -> Self {
        let sql = "
            update txferry.target_txn_map set bytes = $3
            where name = $1 and source_txn = $2::int8 and bytes <> $3::int8";
        Self::new(sql, name, [txn.to_string(), bytes.to_string()])
    }

    pub fn remove_entry(name: &str, txn: SourceTxnId) -> Self {
        let sql = "delete from txferry.target_txn_map where name = $1 and source_txn = $2::int8";
        Self::new(sql, name, [txn.to_string()])
    }
}

/// Runs the writes in one transaction, whose commit waits for the disk.
pub fn commit_durably(conn: &mut Conn, writes: &[Write]) -> Result<()> {
    let be_synchronous = "select pg_catalog.set_config('synchronous_commit', 'on', true)";
    conn.queue(be_synchronous, &[])?;
    for write in writes {
        write.queue(conn)?;
    }
    conn.finish()?;
    Ok(())
}
