//! Large objects, under their own OIDs and with their owners, grants and comments.
//!
//! They are copied before writes are blocked, so that only what has changed since is copied while
//! the application waits. The target keeps a list of those that a cutover has brought, so that a
//! later cutover can tell them from the target's own.

use std::collections::BTreeMap;

use txferry_core::{Error, Result};
use txferry_pgschema::Roles;
use txferry_pgschema::install::quiet_transaction;
use txferry_pgwire::sqlstate::UNIQUE_VIOLATION;
use txferry_pgwire::{Conn, Row, encode, ident, literal};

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

/// The large objects that one cutover has copied so far.
pub struct LargeObjects {
    roles: Roles,
    /// The target's table that lists their OIDs.
    list_table: String,
    /// The version in which each was copied, by its OID.
    copied: BTreeMap<u32, String>,
}

fn list_table(replication: &str) -> String {
    format!("txferry.large_objects_{replication}")
}

/// Drops the target's list of the large objects that a cutover has brought. The objects stay.
pub fn forget_large_objects(target: &mut Conn, replication: &str) -> Result<()> {
    let sql = format!("drop table if exists {}", list_table(replication));
    quiet_transaction(target, |target| target.execute(&sql))
}

impl LargeObjects {
    /// Makes the target's list, and removes the objects of an earlier cutover that was undone.
    pub fn start(target: &mut Conn, replication: &str, roles: &Roles) -> Result<Self> {
        let list = list_table(replication);
        let create_list = format!(
            "create table if not exists {list} (oid oid primary key);
             grant select on {list} to pg_database_owner"
        );
        quiet_transaction(target, |target| target.execute(&create_list))?;
        // Each removal takes a lock, so a transaction removes only a few.
        let remove_some = format!(
            "with gone as (
               delete from {list}
               where oid in (select oid from {list} limit {OBJECTS_PER_ROUND_TRIP})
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
        Ok(LargeObjects {
            roles: roles.clone(),
            list_table: list,
            copied: BTreeMap::new(),
        })
    }

    /// Copies the objects while the source still takes writes.
    ///
    /// Only a superuser can tell later which of them have changed, so any other role copies nothing
    /// yet.
    pub fn copy_ahead(&mut self, source: &mut Conn, target: &mut Conn) -> Result<()> {
        if may_read_pages(source)? {
            self.copy_listed(source, target, OIDS_AND_VERSIONS)?;
        }
        Ok(())
    }

    /// Makes the target's open transaction hold what the source does. Returns how many objects
    /// there are.
    pub fn copy_changes(&mut self, source: &mut Conn, target: &mut Conn) -> Result<usize> {
        let listing = if may_read_pages(source)? {
            OIDS_AND_VERSIONS
        } else {
            OIDS_ALONE
        };
        self.copy_listed(source, target, listing)?;
        Ok(self.copied.len())
    }

    /// Makes the target hold the objects that the query `listing` returns, in those versions.
    fn copy_listed(&mut self, source: &mut Conn, target: &mut Conn, listing: &str) -> Result<()> {
        source.execute("begin isolation level repeatable read read only")?;
        let mut present = BTreeMap::new();
        for row in source.query(listing, &[])? {
            present.insert(row.parse::<u32>(0)?, row.text(1)?.to_owned());
        }
        let list = &self.list_table;
        for oid in absent_or_changed(&self.copied, &present) {
            target.execute(&format!(
                "select lo_unlink({oid}); delete from {list} where oid = {oid}"
            ))?;
        }
        for oids in absent_or_changed(&present, &self.copied).chunks(OBJECTS_PER_ROUND_TRIP) {
            for oid in oids {
                self.queue_object(source, target, *oid)
                    .map_err(|error| error.context(format!("large object {oid}")))?;
            }
            target
                .finish()
                .map_err(|failure| explain_failure(failure.error))?;
        }
        self.copied = present;
        source.execute("rollback")
    }

    /// Queues the statements that make one object on the target.
    fn queue_object(&self, source: &mut Conn, target: &mut Conn, oid: u32) -> Result<()> {
        let description = source.query(DESCRIBE, &[&oid.to_string()])?;
        let Some(first_row) = description.first() else {
            return Err(Error::failed("it has vanished"));
        };
        let owner = first_row.text(0)?;
        let binary_oid = oid.to_be_bytes();
        let add_to_list = format!("insert into {} values ($1)", self.list_table);
        target.queue_prepared(&add_to_list, &[Some(&binary_oid)])?;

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
fn absent_or_changed(objects: &BTreeMap<u32, String>, others: &BTreeMap<u32, String>) -> Vec<u32> {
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
