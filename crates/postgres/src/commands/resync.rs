//! `txferry resync`: marks a table stale, and sees to it that a runner copies it anew.

use std::time::Duration;

use txferry_core::{Error, ObjectId, Result};
use txferry_job::Job;
use txferry_pgschema::{Roles, Schema, install as catalog};
use txferry_pgwire::ConnInfo;
use txferry_stream::setup::{check_source, gone};

use crate::commands::run;
use crate::server::session::{self, End};
use crate::state::store::{self, Write};
use crate::sync::snapshot;

pub fn resync(job: &Job, from: &ConnInfo, to: &ConnInfo, roles: &Roles, table: &str) -> Result<()> {
    let (name, stop) = (&job.name, &job.stop);
    let (mut source, mut target) = (session::source(from, stop)?, session::target(to, stop)?);
    let setup = store::read(&mut target, name)?
        .filter(|stored| stored.copied)
        .ok_or_else(|| gone(name))?
        .setup;
    check_source(name, &setup, &session::identity(&mut source)?)?;
    if setup.dump.is_some() {
        return Err(Error::failed(
            "this target is fed by a dump, which holds no newer copy of a table",
        )
        .with_help(
            "make a new dump and load it into an empty database, or go on with `txferry run`",
        ));
    }
    let schema = Schema::new(
        snapshot::read_present(&mut source, stop)?,
        setup.settings(target.version()),
    );
    let tables = leaves(&mut source, &schema, table)?;
    // Without event triggers, a new table is not published yet.
    catalog::install(&mut source, name, &setup.scope)?;
    drop(source);
    tables
        .iter()
        .try_for_each(|id| Write::stale(name, *id, true).run(&mut target))?;
    while store::stale(&mut target, name)?
        .iter()
        .any(|id| tables.contains(id))
    {
        if !session::is_locked(&mut target, End::Target, name)? {
            return run::run(
                &Job {
                    scope: setup.scope,
                    until_caught_up: true,
                    ..job.clone()
                },
                from,
                to,
                roles,
            );
        }
        stop.sleep(Duration::from_millis(100))?;
    }
    Ok(())
}

/// The table that a user means, by its full name or by its own if that is enough; or the partitions
/// that hold its rows.
fn leaves(
    source: &mut txferry_pgwire::Conn,
    schema: &Schema,
    table: &str,
) -> Result<Vec<ObjectId>> {
    let sql =
        "select c.oid, coalesce(leaf.relid::oid, c.oid) from pg_class c join pg_namespace n on n.oid = relnamespace
               left join lateral pg_partition_tree(c.oid) as leaf on leaf.isleaf
               where relkind in ('r', 'p') and $1::text in (relname::text, nspname || '.' || relname, c.oid::regclass::text)";
    let mut found = Vec::new();
    for row in source.query(sql, &[table])? {
        let leaf = ObjectId(row.parse(1)?);
        if schema.table(leaf).is_some_and(|table| table.logged) {
            found.push((row.text(0)?.to_owned(), leaf));
        }
    }
    match found.first() {
        None => Err(Error::failed(format!(
            "the replication carries the rows of no table named {table:?}"
        ))
        .with_help("write it as SCHEMA.TABLE, as `txferry verify` does")),
        Some((first, _)) if found.iter().any(|(other, _)| other != first) => {
            Err(Error::failed(format!("several tables are named {table:?}"))
                .with_help("write it as SCHEMA.TABLE"))
        }
        Some(_) => Ok(found.into_iter().map(|(_, leaf)| leaf).collect()),
    }
}
