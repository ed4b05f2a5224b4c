//! What a replication keeps on the target, in the schema `txferry`. `store.sql` has the tables.

use std::collections::BTreeSet;

use txferry_core::{Error, EventId, ObjectId, Position, Result, SourceTxnId, TargetTxnId};
use txferry_job::MapEntry;
use txferry_pgschema::Record;
use txferry_pgschema::install::quiet_transaction;
use txferry_pgwire::sqlstate::INSUFFICIENT_PRIVILEGE;
use txferry_pgwire::{Conn, Row, literal};
use txferry_stream::batch::Checkpoint;
use txferry_stream::payload::Time;
use txferry_stream::setup::{Setup, from_json, to_json};
use txferry_stream::target::NewEntry;

use txferry_stream::target::Progress;

const FORMAT: u32 = 1;
/// The tables that have rows of each replication, without their prefix `target_`.
const NAMED_TABLES: [&str; 5] = ["replications", "progress", "records", "stale", "txn_map"];
/// Keeps two replications from making or dropping the tables at once.
const SERIALIZE: &str =
    "select pg_catalog.pg_advisory_xact_lock(pg_catalog.hashtext('txferry.target'))";

/// One replication, as the target has it.
pub struct Stored {
    pub setup: Setup,
    /// False while the first copy is unfinished.
    pub copied: bool,
    pub progress: Progress,
}

fn is_installed(conn: &mut Conn) -> Result<bool> {
    let exists = "
        select from pg_catalog.pg_tables
        where schemaname = 'txferry' and tablename = 'target_format'";
    if conn.query(exists, &[])?.is_empty() {
        return Ok(false);
    }
    match conn
        .query_one("select version from txferry.target_format", &[])?
        .parse(0)?
    {
        FORMAT => Ok(true),
        version => Err(Error::failed(format!(
            "the target's schema txferry has format {version}, from a newer txferry"
        ))
        .with_help(format!("upgrade txferry: this one reads format {FORMAT}"))),
    }
}

pub fn read(conn: &mut Conn, name: &str) -> Result<Option<Stored>> {
    if !is_installed(conn)? {
        return Ok(None);
    }
    let sql = "
        select setup, copied, position, resume, last_event_id, replay_from, current_at_micros,
               events_read, events_nullified, decodes_cut_short
        from txferry.target_replications join txferry.target_progress using (name)
        where name = $1";
    let stored = |row: &Row| {
        let checkpoint = Checkpoint {
            position: Position(row.parse(2)?),
            resume: Position(row.parse(3)?),
            last_event: EventId(row.parse(4)?),
            replay_from: EventId(row.parse(5)?),
        };
        let progress = Progress {
            checkpoint,
            current_at: Time(row.parse(6)?),
            events_read: row.parse(7)?,
            events_nullified: row.parse(8)?,
            decodes_cut_short: row.parse(9)?,
        };
        Ok(Stored {
            setup: setup(row)?,
            copied: row.bool(1)?,
            progress,
        })
    };
    conn.query(sql, &[name])?.first().map(stored).transpose()
}

fn setup(row: &Row) -> Result<Setup> {
    from_json(
        "the target's table txferry.target_replications",
        row.text(0)?.as_bytes(),
    )
}

/// The identities of the databases that this one is a target of.
pub fn sources(conn: &mut Conn) -> Result<Vec<String>> {
    match is_installed(conn) {
        Ok(true) => {}
        Err(error) if error.code() != Some(INSUFFICIENT_PRIVILEGE) => return Err(error),
        _ => return Ok(Vec::new()),
    }
    conn.query("select setup from txferry.target_replications", &[])?
        .iter()
        .map(|row| Ok(setup(row)?.source))
        .collect()
}

pub fn records(conn: &mut Conn, name: &str) -> Result<Vec<Record>> {
    let rows = conn.query(
        "select record from txferry.target_records where name = $1",
        &[name],
    )?;
    let records: Result<_> = rows
        .iter()
        .map(|row| Record::from_json(row.text(0)?))
        .collect();
    records.map_err(|error| error.context("the target's table txferry.target_records"))
}

/// The tables that need a sync.
pub fn needing_sync(conn: &mut Conn, name: &str) -> Result<BTreeSet<ObjectId>> {
    let rows = conn.query(
        "select id from txferry.target_stale where name = $1",
        &[name],
    )?;
    rows.iter()
        .map(|row| Ok(ObjectId(row.parse::<i64>(0)? as u64)))
        .collect()
}

/// All entries of the txn map.
pub fn entries(conn: &mut Conn, name: &str) -> Result<Vec<(SourceTxnId, TargetTxnId)>> {
    let sql = "select source_txn, target_txn from txferry.target_txn_map where name = $1";
    let entry = |row: &Row| Ok((SourceTxnId(row.parse(0)?), TargetTxnId(row.parse(1)?)));
    conn.query(sql, &[name])?.iter().map(entry).collect()
}

/// The entries of the txn map whose target transaction is open or prepared.
pub fn txn_map(conn: &mut Conn, name: &str) -> Result<Vec<MapEntry>> {
    let sql = "
        select policy, source_txn, target_txn,
               case when gid is null then 'open' else 'prepared' end,
               extract(epoch from pg_catalog.now() - opened_at), bytes
        from txferry.target_txn_map
        left join pg_catalog.pg_prepared_xacts on transaction = pg_catalog.xid(target_txn)
        where name = $1 and pg_catalog.pg_xact_status(target_txn) = 'in progress'
        order by source_txn";
    let entry = |row: &Row| {
        Ok(MapEntry {
            policy: row.text(0)?.to_owned(),
            source_txn: SourceTxnId(row.parse(1)?),
            target_txn: TargetTxnId(row.parse(2)?),
            state: row.text(3)?.to_owned(),
            age_seconds: Some(row.parse(4)?),
            bytes: Some(row.parse(5)?),
        })
    };
    conn.query(sql, &[name])?.iter().map(entry).collect()
}

/// Records a replication whose first copy is about to start.
pub fn begin(conn: &mut Conn, name: &str, setup: &Setup) -> Result<()> {
    quiet_transaction(conn, |conn| {
        conn.execute(SERIALIZE)?;
        if !is_installed(conn)? {
            conn.execute(include_str!("store.sql"))?;
        }
        conn.execute(&deletions(name))?;
        conn.query(
            "insert into txferry.target_replications (name, setup) values ($1, $2)",
            &[name, &to_json(setup)?],
        )?;
        conn.query(
            "insert into txferry.target_progress (name) values ($1)",
            &[name],
        )?;
        Ok(())
    })?;
    share_with_owner(conn)
}

/// Lets the database's owner read the tables, without which that role's `pg_dump` fails.
///
/// Records of format 1 hold user mappings' passwords, so those are taken out first.
pub fn share_with_owner(conn: &mut Conn) -> Result<()> {
    let is_due = "
        select pg_catalog.pg_has_role(relowner, 'usage')
               and not pg_catalog.has_table_privilege('pg_database_owner', oid, 'select')
        from pg_catalog.pg_class where oid = 'txferry.target_records'::pg_catalog.regclass";
    if !conn.query_one(is_due, &[])?.bool(0)? {
        return Ok(());
    }
    quiet_transaction(conn, |conn| {
        conn.execute(SERIALIZE)?;
        let mappings = r#"
            select name, record from txferry.target_records
            where record like '%"user_mapping"%'"#;
        for row in conn.query(mappings, &[])? {
            let record = Record::from_json(row.text(1)?)?;
            Write::record(row.text(0)?, record.id(), Some(&record))?.run(conn)?;
        }
        let tables = "
            select pg_catalog.string_agg(pg_catalog.format('txferry.%I', tablename), ', ')
            from pg_catalog.pg_tables
            where schemaname = 'txferry' and tablename ~ '^(target|large_objects)_'";
        let tables = conn.query_one(tables, &[])?;
        conn.execute(&format!(
            "grant usage on schema txferry to pg_database_owner;
             grant select on {} to pg_database_owner",
            tables.text(0)?
        ))
    })
}

fn deletions(name: &str) -> String {
    NAMED_TABLES
        .map(|table| {
            format!(
                "delete from txferry.target_{table} where name = {};",
                literal(name)
            )
        })
        .concat()
}

/// Removes a replication, and with the last one the tables.
pub fn remove(conn: &mut Conn, name: &str) -> Result<()> {
    if !is_installed(conn)? {
        return Ok(());
    }
    let prepared = "
        select gid from txferry.target_txn_map
        join pg_catalog.pg_prepared_xacts on transaction = pg_catalog.xid(target_txn)
        where name = $1";
    for row in conn.query(prepared, &[name])? {
        conn.execute(&format!("rollback prepared {}", literal(row.text(0)?)))?;
    }
    quiet_transaction(conn, |conn| {
        conn.execute(&format!("{SERIALIZE}; {}", deletions(name)))?;
        if !conn
            .query("select from txferry.target_replications", &[])?
            .is_empty()
        {
            return Ok(());
        }
        super::scheduled_jobs::leave(conn)?;
        let tables = NAMED_TABLES
            .iter()
            .chain(&["format", "scratch"])
            .map(|table| format!("txferry.target_{table}"));
        conn.execute(&format!(
            "drop table {}",
            tables.collect::<Vec<_>>().join(", ")
        ))?;
        // The database may be a source too.
        conn.execute(
            "do 'begin drop schema txferry;
                 exception when dependent_objects_still_exist then null; end'",
        )
    })
}

/// A statement on the schema `txferry`, with its parameters as text, for the caller's own
/// transaction.
pub struct Write {
    pub sql: &'static str,
    pub params: Vec<String>,
}

impl Write {
    fn new(sql: &'static str, name: &str, more: impl IntoIterator<Item = String>) -> Self {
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

    pub fn setup(name: &str, setup: &Setup) -> Result<Self> {
        Ok(Self::new(
            "update txferry.target_replications set setup = $2 where name = $1",
            name,
            [to_json(setup)?],
        ))
    }

    pub fn copied(name: &str) -> Self {
        Self::new(
            "update txferry.target_replications set copied = true where name = $1",
            name,
            [],
        )
    }

    /// Changes one row, unless someone else has moved the position on from `before`.
    pub fn progress(name: &str, before: &Progress, after: &Progress) -> Self {
        let sql = "
            update txferry.target_progress
            set position = $3, resume = $4, last_event_id = $5, replay_from = $6,
                current_at_micros = $7, events_read = $8, events_nullified = $9,
                decodes_cut_short = $10
            where name = $1 and position = $2::int8";
        let Progress {
            checkpoint,
            current_at,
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

    pub fn needs_sync(name: &str, id: ObjectId, is_needed: bool) -> Self {
        let sql = if is_needed {
            "insert into txferry.target_stale values ($1, $2) on conflict do nothing"
        } else {
            "delete from txferry.target_stale where name = $1 and id = $2::int8"
        };
        Self::new(sql, name, [(id.0 as i64).to_string()])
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
