//! A relation whose rows are compared, and the queries that hash those rows.

use crate::apply::sandbox::{Access, Scanned};
use crate::server::both_ends::BothEnds;
use crate::server::generated;
use crate::server::hashing::HashFunction;
use crate::server::session::End;

/// Rows are summed into about one bucket for this many bytes of a relation.
pub const BUCKET_BYTES: u64 = 32 << 10;
const MIN_BUCKETS: u64 = 16;
const MAX_BUCKETS: u64 = 1 << 15;

/// The large objects as a table of `oid` and `content`. The content is hashed a megabyte at a time.
pub const LARGE_OBJECTS: &str = "(
    select ctid, oid, (
        with recursive pieces(place, size, hash) as (
            select -1::int8, 1048576, ''::bytea
            union all
            select place + 1, length(piece), sha256(piece)
            from pieces, lo_get(oid, (place + 1) * 1048576, 1048576) as piece
            where size = 1048576)
        select sha256(string_agg(hash, '' order by place)) from pieces) as content
    from pg_largeobject_metadata) as large_objects";

/// A table or materialized view that both ends have, or else the large objects.
pub struct ComparedRelation {
    /// Its name in messages.
    pub name: String,
    /// Its name in SQL. The large objects have none.
    pub sql_name: Option<String>,
    pub is_materialized_view: bool,
    /// It is a partitioned table whose rows may lie in other partitions on the target than on the
    /// source, so all its partitions are compared as one.
    pub is_routed: bool,
    /// The columns that both ends have.
    pub columns: Vec<String>,
    /// The stored generated ones among `columns`.
    pub generated: Vec<String>,
    /// The columns that identify a row, if any do.
    pub key: Vec<String>,
    /// The subqueries to read in place of the relation, where its ends differ by design.
    pub substitutes: Option<BothEnds<String>>,
    /// An estimate of its size.
    pub bytes: u64,
    /// Why `run` does not keep it equal, if it does not.
    pub not_streamed: Option<&'static str>,
}

impl ComparedRelation {
    pub fn large_objects() -> Self {
        Self {
            name: "large objects".into(),
            sql_name: None,
            is_materialized_view: false,
            is_routed: false,
            columns: vec!["oid".into(), "content".into()],
            generated: Vec::new(),
            key: vec!["oid".into()],
            substitutes: None,
            bytes: 0,
            not_streamed: Some("only `txferry cutover` copies large objects"),
        }
    }

    /// A name that no other relation has.
    pub fn unique_name(&self) -> &str {
        self.sql_name.as_ref().unwrap_or(&self.name)
    }

    /// The relation's own rows: with its partitions if it is routed, and otherwise without any
    /// children. Returns `None` for the large objects.
    pub fn scanned(&self) -> Option<Scanned<'_>> {
        Some(Scanned {
            name: self.sql_name.as_ref()?,
            with_partitions: self.is_routed,
        })
    }

    /// What follows FROM to read the rows as they are compared.
    fn compared_rows<'a>(&'a self, end: End, access: &'a Access) -> &'a str {
        match &self.substitutes {
            Some(substitutes) => &substitutes[end],
            None => &access.scanned,
        }
    }

    /// An SQL expression for where a row lies: its `ctid`, after its partition's OID if the
    /// relation is routed.
    pub fn place(&self) -> &'static str {
        if self.is_routed {
            "tableoid::text || ctid::text"
        } else {
            "ctid"
        }
    }

    /// An SQL expression for the bucket of one of the [`Self::hashed_rows`].
    pub fn bucket(&self) -> String {
        let buckets = (self.bytes / BUCKET_BYTES).clamp(MIN_BUCKETS, MAX_BUCKETS);
        let mask = buckets.next_power_of_two() - 1;
        format!("key_hash & {mask}::int8")
    }

    /// A subquery for each row's `place`, `key`, `key_hash` and `row_hash`. A row without a key is
    /// its own key.
    pub fn hashed_rows(&self, end: End, access: &Access, hash: HashFunction) -> String {
        let from = self.compared_rows(end, access);
        let place = self.place();
        let row = generated::row_as_text(&self.columns);
        let row_hash = hash.of(&row);
        if self.key.is_empty() {
            // The offset keeps the server from hashing each row twice.
            return format!(
                "(select *, row_hash as key_hash from (
                    select {place} as place, {row} as key, {row_hash} as row_hash
                    from {from} offset 0) as rows) as rows"
            );
        }
        let key = generated::row_as_text(&self.key);
        let key_hash = hash.of(&key);
        format!(
            "(select {place} as place, {key} as key, {key_hash} as key_hash, {row_hash} as row_hash
              from {from}) as rows"
        )
    }

    /// A query whose answer is for [`generated::differing`].
    pub fn generated_sums(&self, end: End, access: &Access) -> String {
        let mut others = self.columns.clone();
        others.retain(|column| !self.generated.contains(column));
        access.query(&generated::sums(
            self.compared_rows(end, access),
            &others,
            &self.generated,
        ))
    }
}
