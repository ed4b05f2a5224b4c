//! `txferry resync`: stores on the target that a table needs a sync, and sees that it gets one.
//!
//! If a `run` is at work, it copies the table and this command waits. If not, this command starts
//! a `run` of its own.

use std::collections::BTreeSet;
use std::time::Duration;

use txferry_core::{Error, ObjectId, Result};
use txferry_job::Job;
use txferry_pgschema::{Roles, Schema, install};
use txferry_pgwire::{Conn, ConnInfo};
use txferry_stream::setup::{check_source, gone};

use crate::commands::run;
use crate::server::session::{self, End};
use crate::state::store::{self, Write};
use crate::sync::snapshot;

pub fn resync(job: &Job, from: &ConnInfo, to: &ConnInfo, roles: &Roles, table: &str) -> Result<()> {
    let name = &job.name;
    let mut source = session::source(from, &job.stop)?;
    let mut target = session::target(to, &job.stop)?;
    let setup = match store::read(&mut target, name)? {
        Some(stored) if stored.copied => stored.setup,
        _ => return Err(gone(name)),
    };
    check_source(name, &setup, &session::identity(&mut source)?)?;
    if setup.dump.is_some() {
        let message = "this target is fed by a dump, which holds no newer copy of a table";
        let help =
            "make a new dump and load it into an empty database, or go on with `txferry run`";
        return Err(Error::failed(message).with_help(help));
    }

    let records = snapshot::read_present(&mut source, &job.stop)?;
    let schema = Schema::new(records, setup.settings(target.version()));
    let tables = find_tables(&mut source, &schema, table)?;
    // Without event triggers, a new table is not published yet.
    install::install(&mut source, name, &setup.scope)?;
    drop(source);
    for id in &tables {
        Write::needs_sync(name, *id, true).run(&mut target)?;
    }

    while any_needs_sync(&mut target, name, &tables)? {
        if !session::is_locked(&mut target, End::Target, name)? {
            let catch_up = Job {
                scope: setup.scope,
                until_caught_up: true,
                ..job.clone()
            };
            return run::run(&catch_up, from, to, roles);
        }
        job.stop.sleep(Duration::from_millis(100))?;
    }
    Ok(())
}

fn any_needs_sync(target: &mut Conn, name: &str, tables: &[ObjectId]) -> Result<bool> {
    let needs_sync = store::needing_sync(target, name)?;
    Ok(tables.iter().any(|id| needs_sync.contains(id)))
}

/// The table that a user means, or the partitions that hold its rows if it is partitioned.
///
/// The name may lack its schema if only one replicated table has it.
fn find_tables(source: &mut Conn, schema: &Schema, name: &str) -> Result<Vec<ObjectId>> {
    let sql = "
        select c.oid, coalesce(leaf.relid::oid, c.oid)
        from pg_class c
          join pg_namespace n on n.oid = relnamespace
          left join lateral pg_partition_tree(c.oid) as leaf on leaf.isleaf
        where relkind in ('r', 'p')
          and $1::text in (relname::text, nspname || '.' || relname, c.oid::regclass::text)";
    let mut named_tables = BTreeSet::new();
    let mut leaves = Vec::new();
    for row in source.query(sql, &[name])? {
        let leaf = ObjectId(row.parse(1)?);
        if schema.table(leaf).is_some_and(|table| table.logged) {
            named_tables.insert(ObjectId(row.parse(0)?));
            leaves.push(leaf);
        }
    }
    if named_tables.is_empty() {
        let message = format!("the replication carries the rows of no table named {name:?}");
        let help = "write it as SCHEMA.TABLE, as `txferry verify` does";
        return Err(Error::failed(message).with_help(help));
    }
    if named_tables.len() > 1 {
        let message = format!("several tables are named {name:?}");
        return Err(Error::failed(message).with_help("write it as SCHEMA.TABLE"));
    }
    Ok(leaves)
}
