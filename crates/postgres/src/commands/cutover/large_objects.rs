//! Large objects, under their own OIDs and with their owners, grants and comments.
//!
//! They are copied before writes are blocked, so that only what has changed since is copied while
//! the application waits.

use std::collections::BTreeMap;

use txferry_core::{Error, Result};
use txferry_pgschema::Roles;
use txferry_pgschema::install::quiet_transaction;
use txferry_pgwire::{Conn, encode, ident, literal};

const CHUNK_BYTES: usize = 1 << 20;
const PER_ROUND_TRIP: usize = 500;
const DUPLICATE: &str = "23505";

/// What tells whether an object has changed: the row versions of its pages, and of what is said
/// about it.
const VERSIONS: &str = "
    select m.oid, concat_ws(' ', m.xmin, d.xmin, pages, digest)
    from pg_largeobject_metadata m
    left join pg_description d on objoid = m.oid and classoid = 'pg_largeobject'::regclass
    left join (select loid, count(*) as pages, sum(hashtextextended(xmin::text, pageno)) as digest
               from pg_largeobject group by loid) p on loid = m.oid";

const DESCRIBE: &str = "
    select pg_get_userbyid(lomowner), obj_description(m.oid, 'pg_largeobject'),
           privilege_type, case when grantee <> 0 then pg_get_userbyid(grantee) end, is_grantable
    from pg_largeobject_metadata m left join lateral aclexplode(lomacl) on true where m.oid = $1::oid";

pub struct LargeObjects<'a> {
    roles: &'a Roles,
    /// The target's list of those that a cutover has brought.
    list: String,
    copied: BTreeMap<u32, String>,
}

fn list(replication: &str) -> String {
    format!("txferry.large_objects_{replication}")
}

/// For `drop`. The objects stay.
pub fn forget(target: &mut Conn, replication: &str) -> Result<()> {
    quiet_transaction(target, |target| {
        target.execute(&format!("drop table if exists {}", list(replication)))
    })
}

impl<'a> LargeObjects<'a> {
    /// Removes those of a cutover that was undone, a few at a time, since each takes a lock.
    pub fn new(target: &mut Conn, replication: &str, roles: &'a Roles) -> Result<Self> {
        let list = list(replication);
        let unlink = format!(
            "with gone as (delete from {list} where oid in (select oid from {list} limit {PER_ROUND_TRIP}) returning oid)
             select (select lo_unlink(m.oid) from pg_largeobject_metadata m where m.oid = gone.oid) from gone"
        );
        let create = format!(
            "create table if not exists {list} (oid oid primary key); grant select on {list} to pg_database_owner"
        );
        quiet_transaction(target, |target| target.execute(&create))?;
        while !target.query(&unlink, &[])?.is_empty() {}
        Ok(LargeObjects {
            roles,
            list,
            copied: BTreeMap::new(),
        })
    }

    /// Makes the target's open transaction hold what the source does. Returns how many there are.
    ///
    /// Only a superuser can tell what has changed, so any other role copies once, on the last call.
    pub fn bring(&mut self, source: &mut Conn, target: &mut Conn, is_last: bool) -> Result<usize> {
        let sees_pages = source
            .query_one(
                "select has_table_privilege('pg_largeobject', 'select')",
                &[],
            )?
            .bool(0)?;
        if !sees_pages && !is_last {
            return Ok(0);
        }
        source.execute("begin isolation level repeatable read read only")?;
        let mut present = BTreeMap::new();
        let versions = if sees_pages {
            VERSIONS
        } else {
            "select oid, '' from pg_largeobject_metadata"
        };
        for row in source.query(versions, &[])? {
            present.insert(row.parse::<u32>(0)?, row.text(1)?.to_owned());
        }
        for (oid, _) in self
            .copied
            .iter()
            .filter(|(oid, version)| present.get(oid) != Some(version))
        {
            target.execute(&format!(
                "select lo_unlink({oid}); delete from {} where oid = {oid}",
                self.list
            ))?;
        }
        let wanted: Vec<u32> = present
            .iter()
            .filter(|(oid, now)| self.copied.get(oid) != Some(now))
            .map(|(oid, _)| *oid)
            .collect();
        for oids in wanted.chunks(PER_ROUND_TRIP) {
            for oid in oids {
                self.copy(source, target, *oid)
                    .map_err(|error| error.context(format!("large object {oid}")))?;
            }
            finish(target)?;
        }
        self.copied = present;
        source.execute("rollback").map(|()| self.copied.len())
    }

    fn copy(&self, source: &mut Conn, target: &mut Conn, oid: u32) -> Result<()> {
        let facts = source.query(DESCRIBE, &[&oid.to_string()])?;
        let first = facts
            .first()
            .ok_or_else(|| Error::failed("it has vanished"))?;
        let owner = first.text(0)?;
        let key = oid.to_be_bytes();
        target.queue_prepared(
            &format!("insert into {} values ($1)", self.list),
            &[Some(&key)],
        )?;
        // ALTER … OWNER would hold a lock for each object.
        let creator = if self.roles.no_owner {
            "none"
        } else {
            self.roles.on_target(owner)
        };
        target.queue_prepared(
            "select set_config('role', $1, true)",
            &[Some(&encode(creator))],
        )?;
        target.queue_prepared("select lo_create($1)", &[Some(&key)])?;
        for offset in (0i64..).step_by(CHUNK_BYTES) {
            let chunk = source.query_one(
                &format!("select encode(lo_get({oid}, {offset}, {CHUNK_BYTES}), 'hex')"),
                &[],
            )?;
            let hex = chunk.text(0)?.as_bytes();
            target.queue_prepared(
                "select lo_put($1, $2, decode($3, 'hex'))",
                &[Some(&key), Some(&offset.to_be_bytes()), Some(hex)],
            )?;
            if hex.len() < 2 * CHUNK_BYTES {
                break;
            }
        }
        if let Some(comment) = first.opt(1) {
            target.queue(
                &format!("comment on large object {oid} is {}", literal(comment)),
                &[],
            )?;
        }
        for grant in facts
            .iter()
            .filter(|grant| grant.opt(2).is_some() && grant.opt(3) != Some(owner))
        {
            let grantee = grant.opt(3).map_or("public".to_owned(), |role| {
                ident(self.roles.on_target(role))
            });
            let option = if grant.bool(4)? {
                " with grant option"
            } else {
                ""
            };
            target.queue(
                &format!(
                    "grant {} on large object {oid} to {grantee}{option}",
                    grant.text(2)?
                ),
                &[],
            )?;
        }
        target.queue_prepared("select set_config('role', 'none', true)", &[])
    }
}

fn finish(target: &mut Conn) -> Result<()> {
    target
        .finish()
        .map(drop)
        .map_err(|failure| match failure.error.code() {
            Some(DUPLICATE) => Error::failed(
                "the target has a large object of its own with the OID of one on the source",
            )
            .with_note(failure.error.note().unwrap_or_default())
            .with_help("move it to another OID, or remove it with lo_unlink"),
            _ => failure.error.context("target: cannot copy large objects"),
        })
}
