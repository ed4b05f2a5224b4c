//! What a replication keeps on the target, in the schema `txferry`. The SQL files have the tables.
//!
//! What only reads takes any released format. What writes calls [`upgrade`] first.

pub mod halt;
pub mod lanes;
pub mod requests;
pub mod reversal;
mod write;

use std::collections::BTreeMap;

use txferry_core::{Error, EventId, ObjectId, Position, Result, SourceTxnId, TargetTxnId};
use txferry_job::MapEntry;
use txferry_pgschema::Record;
use txferry_pgschema::install::quiet_transaction;
use txferry_pgwire::sqlstate::INSUFFICIENT_PRIVILEGE;
use txferry_pgwire::{Conn, Row, literal};
use txferry_stream::batch::Checkpoint;
use txferry_stream::lineage::Landmark;
use txferry_stream::model::{Aside, State, States};
use txferry_stream::payload::Time;
use txferry_stream::setup::{Setup, from_json, to_json};
use txferry_stream::target::Progress;

use self::halt::Halt;
use self::reversal::Reversal;
pub use self::write::{Write, commit_durably};
use super::pages::Pages;
use crate::server::catalog::Stamps;

const FORMAT: u32 = 4;
/// The tables that have rows of each replication, without their prefix `target_`.
const NAMED_TABLES: [&str; 11] = [
    "replications",
    "progress",
    "records",
    "stale",
    "txn_map",
    "ranges",
    "requests",
    "skips",
    "stamps",
    "roles",
    "lanes",
];
/// Keeps two replications from making or dropping the tables at once.
const SERIALIZE: &str =
    "select pg_catalog.pg_advisory_xact_lock(pg_catalog.hashtext('txferry.target'))";

/// One replication, as the target has it.
pub struct Stored {
    pub setup: Setup,
    /// False while the first copy is unfinished.
    pub copied: bool,
    /// Whether the target had objects before the copy began.
    pub adopted: bool,
    /// False if an unfinished copy has given up its slot.
    pub has_slot: bool,
    /// The object that the target last refused.
    pub refused: Option<String>,
    pub halt: Option<Halt>,
    /// Set if the target is the application's.
    pub cutover: Option<String>,
    pub reversal: Option<Reversal>,
    pub progress: Progress,
}

/// `None` if the tables are not there.
fn format(conn: &mut Conn) -> Result<Option<u32>> {
    let exists = "
        select from pg_catalog.pg_tables
        where schemaname = 'txferry' and tablename = 'target_format'";
    if conn.query(exists, &[])?.is_empty() {
        return Ok(None);
    }
    match conn
        .query_one("select version from txferry.target_format", &[])?
        .parse(0)?
    {
        version @ 1..=FORMAT => Ok(Some(version)),
        version => Err(Error::failed(format!(
            "the target's schema txferry has format {version}, from a newer txferry"
        ))
        .with_help(format!(
            "upgrade txferry: this one reads up to format {FORMAT}"
        ))),
    }
}

/// Whether the tables have a format that only an older txferry would be running on.
pub fn is_outdated(conn: &mut Conn) -> Result<bool> {
    Ok(format(conn)?.is_some_and(|version| version < FORMAT))
}

/// Brings the tables to the present format, if they are there.
pub fn upgrade(conn: &mut Conn) -> Result<()> {
    if is_outdated(conn)? {
        install(conn)?;
    }
    Ok(())
}

/// Makes the tables, or brings them to the present format.
pub fn install(conn: &mut Conn) -> Result<()> {
    quiet_transaction(conn, install_within)?;
    share_with_owner(conn)
}

fn install_within(conn: &mut Conn) -> Result<()> {
    const SCRIPTS: [&str; FORMAT as usize] = [
        include_str!("format_1.sql"),
        include_str!("format_2.sql"),
        include_str!("format_3.sql"),
        include_str!("format_4.sql"),
    ];
    conn.execute(SERIALIZE)?;
    let version = format(conn)?.unwrap_or(0);
    for script in &SCRIPTS[version as usize..] {
        conn.execute(script)?;
    }
    Ok(())
}

pub fn read(conn: &mut Conn, name: &str) -> Result<Option<Stored>> {
    if format(conn)?.is_none() {
        return Ok(None);
    }
    let sql = "
        select setup, copied, position, resume, last_event_id, replay_from, current_at_micros,
               events_read, events_nullified, decodes_cut_short,
               newer ->> 'adopted', newer ->> 'has_slot', newer ->> 'refused',
               newer ->> 'halt', newer ->> 'cutover',
               coalesce(more ->> 'last_commit', '0'), coalesce(more ->> 'last_commit_micros', '0'),
               newer ->> 'reversal'
        from txferry.target_replications r join txferry.target_progress p using (name),
          pg_catalog.to_jsonb(r) as newer, pg_catalog.to_jsonb(p) as more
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
            last_commit: Landmark {
                position: Position(row.parse(15)?),
                time: Time(row.parse(16)?),
            },
            events_read: row.parse(7)?,
            events_nullified: row.parse(8)?,
            decodes_cut_short: row.parse(9)?,
        };
        Ok(Stored {
            setup: setup(row)?,
            copied: row.bool(1)?,
            adopted: row.opt(10) == Some("true"),
            has_slot: row.opt(11) != Some("false"),
            refused: row.opt(12).map(str::to_owned),
            halt: row.opt(13).map(Halt::from_json).transpose()?,
            cutover: row.opt(14).map(str::to_owned),
            reversal: row.opt(17).map(Reversal::from_word),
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

/// The replications that this database is the target of, each with its source's identity. One that
/// has been reversed does not count.
pub fn sources(conn: &mut Conn) -> Result<Vec<(String, String)>> {
    match format(conn) {
        Ok(Some(_)) => {}
        Err(error) if error.code() != Some(INSUFFICIENT_PRIVILEGE) => return Err(error),
        _ => return Ok(Vec::new()),
    }
    let sql = "
        select setup, name from txferry.target_replications r
        where pg_catalog.to_jsonb(r) ->> 'reversal' is distinct from 'done'";
    conn.query(sql, &[])?
        .iter()
        .map(|row| Ok((row.text(1)?.to_owned(), setup(row)?.source)))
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

pub fn states(conn: &mut Conn, name: &str) -> Result<States> {
    let mut states = States {
        skips: requests::skips(conn, name)?,
        ..States::default()
    };
    if format(conn)?.is_none() {
        return Ok(states);
    }
    let sql = "
        select id, newer ->> 'state', newer ->> 'object', newer ->> 'cause'
        from txferry.target_stale s, pg_catalog.to_jsonb(s) as newer where name = $1";
    for row in conn.query(sql, &[name])? {
        let state = match row.opt(1) {
            Some("aside") => State::SetAside(Aside {
                name: row.opt(2).map(str::to_owned),
                cause: row.text(3)?.to_owned(),
            }),
            Some("stale") => State::Stale,
            _ => State::Wanted,
        };
        let id = ObjectId(row.parse::<i64>(0)? as u64);
        states.objects.insert(id, state);
    }
    Ok(states)
}

/// The pages that are copied of each table that is not live yet.
pub fn ranges(conn: &mut Conn, name: &str) -> Result<BTreeMap<ObjectId, Vec<Pages>>> {
    let sql = "select id, first_page, end_page from txferry.target_ranges where name = $1";
    let mut ranges: BTreeMap<ObjectId, Vec<Pages>> = BTreeMap::new();
    for row in conn.query(sql, &[name])? {
        ranges
            .entry(ObjectId(row.parse(0)?))
            .or_default()
            .push(Pages {
                first: row.parse(1)?,
                end: row.opt(2).map(|_| row.parse(2)).transpose()?,
            });
    }
    Ok(ranges)
}

pub fn stamps(conn: &mut Conn, name: &str) -> Result<Stamps> {
    let sql = "select id, stamp from txferry.target_stamps where name = $1";
    let stamp = |row: &Row| Ok((ObjectId(row.parse(0)?), row.parse(1)?));
    conn.query(sql, &[name])?.iter().map(stamp).collect()
}

/// Whether an unfinished copy has stored any rows.
pub fn has_copied_rows(conn: &mut Conn, name: &str) -> Result<bool> {
    let sql = "select from txferry.target_ranges where name = $1 and bytes > 0 limit 1";
    Ok(!conn.query(sql, &[name])?.is_empty())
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

/// Records that a copy is about to start, or to go on. The records, the skips and the counts of an
/// earlier one stay.
pub fn begin(conn: &mut Conn, name: &str, setup: &Setup, adopted: bool) -> Result<()> {
    let replication = "
        insert into txferry.target_replications (name, setup, adopted) values ($1, $2, $3)
        on conflict (name) do update
        set setup = excluded.setup, adopted = excluded.adopted, copied = false, has_slot = true,
            halt = null, cutover = null, reversal = nullif(target_replications.reversal, 'done')";
    let progress = "
        with entries as (delete from txferry.target_txn_map where name = $1),
             lanes as (delete from txferry.target_lanes where name = $1)
        insert into txferry.target_progress (name) values ($1)
        on conflict (name) do update set position = 0, resume = 0, last_commit = 0, last_commit_micros = 0";
    if format(conn)?.is_some() {
        roll_back_prepared(conn, name)?;
    }
    quiet_transaction(conn, |conn| {
        install_within(conn)?;
        conn.query(replication, &[name, &to_json(setup)?, &adopted.to_string()])?;
        conn.query(progress, &[name])?;
        Ok(())
    })?;
    share_with_owner(conn)
}

/// Lets the database's owner read the tables, without which that role's `pg_dump` fails.
///
/// Records of format 1 hold user mappings' passwords, so those are taken out first.
pub fn share_with_owner(conn: &mut Conn) -> Result<()> {
    let is_due = "
        select pg_catalog.bool_or(pg_catalog.pg_has_role(relowner, 'usage')
               and not pg_catalog.has_table_privilege('pg_database_owner', oid, 'select'))
        from pg_catalog.pg_class
        where oid in (pg_catalog.to_regclass('txferry.target_records'),
                      pg_catalog.to_regclass('txferry.target_ranges'),
                      pg_catalog.to_regclass('txferry.target_stamps'),
                      pg_catalog.to_regclass('txferry.target_roles'))";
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

/// Rolls back the prepared transactions and forgets them, so that they are loaded anew.
pub fn forget_prepared(conn: &mut Conn, name: &str) -> Result<()> {
    roll_back_prepared(conn, name)?;
    let sql = "
        delete from txferry.target_txn_map
        where name = $1 and pg_catalog.pg_xact_status(target_txn) = 'aborted'";
    conn.query(sql, &[name])?;
    Ok(())
}

fn roll_back_prepared(conn: &mut Conn, name: &str) -> Result<()> {
    let prepared = "
        select gid from txferry.target_txn_map
        join pg_catalog.pg_prepared_xacts on transaction = pg_catalog.xid(target_txn)
        where name = $1";
    for row in conn.query(prepared, &[name])? {
        conn.execute(&format!("rollback prepared {}", literal(row.text(0)?)))?;
    }
    Ok(())
}

/// Removes a replication, and with the last one the tables.
pub fn remove(conn: &mut Conn, name: &str) -> Result<()> {
    remove_from(conn, name, &NAMED_TABLES)
}

/// As [`remove`], but the next copy still knows what is skipped, and which roles were made.
pub fn remove_copy(conn: &mut Conn, name: &str) -> Result<()> {
    let goes = |table: &&str| !matches!(*table, "skips" | "roles");
    let tables = Vec::from_iter(NAMED_TABLES.into_iter().filter(goes));
    remove_from(conn, name, &tables)
}

fn remove_from(conn: &mut Conn, name: &str, tables: &[&str]) -> Result<()> {
    if format(conn)?.is_none() {
        return Ok(());
    }
    roll_back_prepared(conn, name)?;
    quiet_transaction(conn, |conn| {
        install_within(conn)?;
        for table in tables {
            let sql = format!("delete from txferry.target_{table} where name = $1");
            conn.query(&sql, &[name])?;
        }
        let is_in_use = "
            select from txferry.target_replications
            union all select from txferry.target_skips
            union all select from txferry.target_roles";
        if !conn.query(is_in_use, &[])?.is_empty() {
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
