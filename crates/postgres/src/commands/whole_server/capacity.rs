//! Whether two servers have the slots and the connections for a replication in each database.

use txferry_core::Result;
use txferry_job::{Finding, Job, Severity, workers};
use txferry_pgschema::install;
use txferry_pgwire::Conn;

use crate::server::array;
use crate::server::both_ends::BothEnds;
use crate::server::session::End;

/// How many databases get their first copy at once.
pub const COPIES_AT_ONCE: usize = 3;
/// The most that one database takes at either end, with a cutover beside its `run`.
const CONNECTIONS_PER_DATABASE: usize = 6;
/// A table that is read again takes a slot and a walsender for a moment.
const SPARE: usize = 1;

/// What a server allows, less what others use of it.
struct Room {
    slots: usize,
    walsenders: usize,
    connections: usize,
}

impl Room {
    fn read(conn: &mut Conn, replication: &str) -> Result<Self> {
        let sql = "
            with ours as (
              select * from pg_replication_slots where slot_name ~ ('^txferry_' || $1 || '_[0-9]+$'))
            select current_setting('max_replication_slots')::int
                     - (select count(*) from pg_replication_slots) + (select count(*) from ours),
                   current_setting('max_wal_senders')::int
                     - (select count(*) from pg_stat_replication)
                     + (select count(*) from ours where active),
                   current_setting('max_connections')::int
                     - current_setting('superuser_reserved_connections')::int
                     - (select count(*) from pg_stat_activity
                        where datname is not null and usename is not null
                          and application_name is distinct from current_setting('application_name'))";
        let row = conn.query_one(sql, &[replication])?;
        let count =
            |column| Ok::<_, txferry_core::Error>(row.parse::<i64>(column)?.max(0) as usize);
        Ok(Self {
            slots: count(0)?,
            walsenders: count(1)?,
            connections: count(2)?,
        })
    }
}

/// With `reverse`, the target needs what the source does.
pub fn check(
    job: &Job,
    mut ends: BothEnds<&mut Conn>,
    databases: &[String],
    reverse: bool,
) -> Result<Vec<Finding>> {
    let count = databases.len();
    let slots = count + SPARE;
    let threads = job.copy_limits.threads.unwrap_or(workers::DEFAULT_THREADS);
    let connections = count * CONNECTIONS_PER_DATABASE + count.min(COPIES_AT_ONCE) * threads;
    let mut findings = vec![Finding::new(
        Severity::Note,
        format!(
            "{count} databases take {slots} replication slots and {slots} walsenders on the source, \
             and up to {connections} connections at each end"
        ),
        "nothing, or leave some out with --exclude-database",
    )];
    for (end, server) in [(End::Source, "source"), (End::Target, "target")] {
        let room = Room::read(ends[end], &job.name)?;
        let mut needs = vec![(
            "max_connections",
            connections,
            room.connections,
            Severity::Warning,
        )];
        let severity = match end {
            End::Target if !reverse => Severity::Warning,
            _ => Severity::Error,
        };
        needs.push(("max_replication_slots", slots, room.slots, severity));
        needs.push(("max_wal_senders", slots, room.walsenders, severity));
        for (setting, needed, free, severity) in needs.into_iter().filter(|need| need.1 > need.2) {
            let is_for_way_back = end == End::Target && setting != "max_connections";
            let purpose = if is_for_way_back {
                "a way back"
            } else {
                "txferry"
            };
            findings.push(Finding::new(
                severity,
                format!(
                    "the {server}'s {setting} leaves {free} for {purpose}, which needs {needed}"
                ),
                format!("raise it by {}, and restart the {server}", needed - free),
            ));
        }
    }
    findings.extend(to_create(ends.target, databases)?);
    Ok(findings)
}

fn to_create(target: &mut Conn, databases: &[String]) -> Result<Option<Finding>> {
    let sql = "
        select name, (select rolsuper or rolcreatedb from pg_roles where rolname = current_user)
        from unnest($1::text[]) name where name not in (select datname from pg_database)";
    let rows = target.query(sql, &[&array::of_texts(databases)])?;
    let Some(first) = rows.first() else {
        return Ok(None);
    };
    let names = Vec::from_iter(rows.iter().filter_map(|row| row.opt(0).map(str::to_owned)));
    let names = install::some_of(&names);
    Ok(Some(if first.bool(1)? {
        let problem = format!("txferry will create these databases on the target: {names}");
        Finding::new(
            Severity::Note,
            problem,
            "nothing; their schemas could not be tried there",
        )
    } else {
        let problem = format!("the target's role may not create the databases {names}");
        Finding::new(
            Severity::Error,
            problem,
            "run on the target: ALTER ROLE … CREATEDB",
        )
    }))
}
