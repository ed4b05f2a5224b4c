//! Large objects, under their own OIDs and with their owners, grants and comments.
//!
//! They are copied before writes are blocked, so that only what has changed since is copied while
//! the application waits. The target keeps a list of those that a cutover has brought, so that a
//! later cutover can tell them from the target's own.
//!
//! The old server of a way back has the new one's objects already. Its list says in which versions,
//! so going back copies only what has changed, and a failure takes nothing away.

use std::collections::BTreeMap;

use txferry_core::{Error, Result};
use txferry_pgschema::Roles;
use txferry_pgschema::install::quiet_transaction;
use txferry_pgwire::sqlstate::UNIQUE_VIOLATION;
use txferry_pgwire::{Conn, Row, encode, ident, literal};
use txferry_stream::setup::Setup;

use crate::server::array;

const CHUNK_BYTES: usize = 1 << 20;
const OBJECTS_PER_ROUND_TRIP: usize = 500;

/// Each object's OID, and a text that changes whenever the object does. That is made of the row
/// versions of its metadata, its comment and its pages.
const OIDS_AND_VERSIONS: &str = "
    select m.oid, concat_ws(' ', m.xmin, d.xmin, pages, digest)
    from pg_largeobject_metadata m
    left join pg_description d on objoid = m.oid and classoid = 'pg_largeobject'::regclass
    left join (
        select loid, count(*) as pages, sum(hashtextextended(xmin::text, pageno)) as digest
        from pg_largeobject group by loid) p on loid = m.oid";

/// In place of [`OIDS_AND_VERSIONS`], for a role that may not read the pages.
const OIDS_ALONE: &str = "select oid, '' from pg_largeobject_metadata";

/// A row for each grant on the object `$1`, or one row with nulls if it has none. The columns are
/// the owner, the comment, the privilege, the grantee (null for PUBLIC) and the grant option.
const DESCRIBE: &str = "
    select pg_get_userbyid(lomowner), obj_description(m.oid, 'pg_largeobject'),
           privilege_type, case when grantee <> 0 then pg_get_userbyid(grantee) end, is_grantable
    from pg_largeobject_metadata m left join lateral aclexplode(lomacl) on true
    where m.oid = $1::oid";

/// The version of each large object, by its OID.
pub type Versions = BTreeMap<u32, String>;

/// The large objects that one cutover has copied so far.
pub struct LargeObjects {
    roles: Roles,
    /// The target's table that lists their OIDs.
    list_table: String,
    copied: Versions,
    /// Whether the list keeps the versions, and so the objects outlast this cutover's failure.
    lists_versions: bool,
}

fn list_table(replication: &str) -> String {
    format!("txferry.large_objects_{replication}")
}

/// Drops the target's list of the large objects that a cutover has brought. The objects stay.
pub fn forget_large_objects(target: &mut Conn, replication: &str) -> Result<()> {
    let sql = format!("drop table if exists {}", list_table(replication));
    quiet_transaction(target, |target| target.execute(&sql))
}

fn create_list(list: &str) -> String {
    format!(
        "create table if not exists {list} (oid oid primary key);
         alter table {list} add column if not exists version text;
         grant select on {list} to pg_database_owner"
    )
}

/// Lists the old server's own objects as copies of the new one's, in the caller's transaction.
pub fn list_as_copies(old: &mut Conn, replication: &str, versions: &Versions) -> Result<()> {
    let list = list_table(replication);
    old.execute(&format!("{}; delete from {list}", create_list(&list)))?;
    let sql = format!("insert into {list} select * from unnest($1::oid[], $2::text[])");
    let oids = array::of_numbers(versions.keys());
    old.query(&sql, &[&oids, &array::of_texts(versions.values())])?;
    Ok(())
}

/// The objects of the session's database, as far as its role can tell their versions.
pub fn read_versions(conn: &mut Conn) -> Result<Versions> {
    let listing = if may_read_pages(conn)? {
        OIDS_AND_VERSIONS
    } else {
        OIDS_ALONE
    };
    versions_from(conn, listing)
}

fn versions_from(conn: &mut Conn, query: &str) -> Result<Versions> {
    let pair = |row: &Row| Ok((row.parse(0)?, row.text(1)?.to_owned()));
    conn.query(query, &[])?.iter().map(pair).collect()
}

impl LargeObjects {
    /// Makes the target's list, and removes the objects of an earlier cutover that was undone.
    pub fn start(target: &mut Conn, replication: &str, setup: &Setup) -> Result<Self> {
        let list = list_table(replication);
        quiet_transaction(target, |target| target.execute(&create_list(&list)))?;
        // Each removal takes a lock, so a transaction removes only a few.
        let remove_some = format!(
            "with gone as (
               delete from {list}
               where oid in (
                 select oid from {list} where version is null limit {OBJECTS_PER_ROUND_TRIP})
               returning oid)
             select (select lo_unlink(m.oid) from pg_largeobject_metadata m where m.oid = gone.oid)
             from gone"
        );
        loop {
            let removed = target.query(&remove_some, &[])?;
            if removed.is_empty() {
                break;
            }
        }
        // A version that could not be told must equal no other.
        let kept = format!(
            "select oid, coalesce(nullif(version, ''), 'unknown')
             from {list} join pg_largeobject_metadata using (oid)"
        );
        Ok(LargeObjects {
            roles: setup.roles.clone(),
            copied: versions_from(target, &kept)?,
            list_table: list,
            lists_versions: setup.is_way_back,
        })
    }

    /// The versions that the copies have on the target, once they are committed there.
    pub fn versions_on(&self, target: &mut Conn) -> Result<Versions> {
        let mut versions = read_versions(target)?;
        versions.retain(|oid, _| self.copied.contains_key(oid));
        Ok(versions)
    }

    /// Copies the objects while the source still takes writes.
    ///
    /// Only a superuser can tell later which of them have changed, so any other role copies nothing
    /// yet.
    pub fn copy_ahead(&mut self, source: &mut Conn, target: &mut Conn) -> Result<()> {
        if may_read_pages(source)? {
            self.copy_changes(source, target)?;
        }
        Ok(())
    }

    /// Makes the target's open transaction hold what the source does. Returns how many objects
    /// there are.
    pub fn copy_changes(&mut self, source: &mut Conn, target: &mut Conn) -> Result<usize> {
        source.execute("begin isolation level repeatable read read only")?;
        let present = read_versions(source)?;
        let list = &self.list_table;
        for oid in absent_or_changed(&self.copied, &present) {
            target.execute(&format!(
                "select lo_unlink({oid}); delete from {list} where oid = {oid}"
            ))?;
        }
        for oids in absent_or_changed(&present, &self.copied).chunks(OBJECTS_PER_ROUND_TRIP) {
            for oid in oids {
                self.queue_object(source, target, *oid, &present[oid])
                    .map_err(|error| error.context(format!("large object {oid}")))?;
            }
            target
                .finish()
                .map_err(|failure| explain_failure(failure.error))?;
        }
        self.copied = present;
        source.execute("rollback")?;
        Ok(self.copied.len())
    }

    /// Queues the statements that make one object on the target.
    fn queue_object(
        &self,
        source: &mut Conn,
        target: &mut Conn,
        oid: u32,
        version: &str,
    ) -> Result<()> {
        let description = source.query(DESCRIBE, &[&oid.to_string()])?;
        let Some(first_row) = description.first() else {
            return Err(Error::failed("it has vanished"));
        };
        let owner = first_row.text(0)?;
        let binary_oid = oid.to_be_bytes();
        let add_to_list = format!(
            "insert into {} values ($1, $2) on conflict (oid) do update set version = $2",
            self.list_table
        );
        let version = self.lists_versions.then_some(version.as_bytes());
        target.queue_prepared(&add_to_list, &[Some(&binary_oid), version])?;

        // The owner makes the object itself, since ALTER … OWNER would hold a lock for each one.
        let creator = if self.roles.no_owner {
            "none"
        } else {
            self.roles.on_target(owner)
        };
        let set_role = "select set_config('role', $1, true)";
        target.queue_prepared(set_role, &[Some(&encode(creator))])?;
        target.queue_prepared("select lo_create($1)", &[Some(&binary_oid)])?;
        queue_content(source, target, oid)?;
        if let Some(comment) = first_row.opt(1) {
            let sql = format!("comment on large object {oid} is {}", literal(comment));
            target.queue(&sql, &[])?;
        }
        for row in &description {
            if let Some(sql) = self.grant_statement(oid, owner, row)? {
                target.queue(&sql, &[])?;
            }
        }
        target.queue_prepared("select set_config('role', 'none', true)", &[])
    }

    /// The GRANT for a row of [`DESCRIBE`], unless it has no grant or only the owner's own.
    fn grant_statement(&self, oid: u32, owner: &str, row: &Row) -> Result<Option<String>> {
        let Some(privilege) = row.opt(2) else {
            return Ok(None);
        };
        let grantee = match row.opt(3) {
            Some(role) if role == owner => return Ok(None),
            Some(role) => ident(self.roles.on_target(role)),
            None => "public".to_owned(),
        };
        let mut sql = format!("grant {privilege} on large object {oid} to {grantee}");
        if row.bool(4)? {
            sql += " with grant option";
        }
        Ok(Some(sql))
    }
}

fn may_read_pages(source: &mut Conn) -> Result<bool> {
    let sql = "select has_table_privilege('pg_largeobject', 'select')";
    source.query_one(sql, &[])?.bool(0)
}

/// The OIDs of those `objects` that `others` lacks, or has in another version.
fn absent_or_changed(objects: &Versions, others: &Versions) -> Vec<u32> {
    objects
        .iter()
        .filter(|(oid, version)| others.get(oid) != Some(version))
        .map(|(oid, _)| *oid)
        .collect()
}

/// Reads an object's bytes chunk by chunk, and queues the statements that write them.
fn queue_content(source: &mut Conn, target: &mut Conn, oid: u32) -> Result<()> {
    let write = "select lo_put($1, $2, decode($3, 'hex'))";
    let mut offset: i64 = 0;
    loop {
        let read = format!("select encode(lo_get({oid}, {offset}, {CHUNK_BYTES}), 'hex')");
        let chunk = source.query_one(&read, &[])?;
        let hex = chunk.text(0)?.as_bytes();
        let params: [&[u8]; 3] = [&oid.to_be_bytes(), &offset.to_be_bytes(), hex];
        target.queue_prepared(write, &params.map(Some))?;
        if hex.len() < 2 * CHUNK_BYTES {
            return Ok(());
        }
        offset += CHUNK_BYTES as i64;
    }
}

fn explain_failure(error: Error) -> Error {
    if error.code() != Some(UNIQUE_VIOLATION) {
        return error.context("target: cannot copy large objects");
    }
    Error::failed("the target has a large object of its own with the OID of one on the source")
        .with_note(error.note().unwrap_or_default())
        .with_help("move it to another OID, or remove it with lo_unlink")
}
