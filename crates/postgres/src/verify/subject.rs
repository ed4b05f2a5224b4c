//! The tables whose rows are compared, and the query that hashes each.

use std::collections::BTreeMap;

use txferry_core::{ObjectId, Result};
use txferry_pgschema::source::PORTABLE_ENCODING;
use txferry_pgschema::{Record, Schema};
use txferry_pgwire::ident;

use super::view::View;

const BUCKET_BYTES: u64 = 32 << 10;
const MAX_BUCKETS: u64 = 1 << 15;

/// Large objects, as a table.
const LARGE_OBJECTS: &str = "(select ctid, oid, (
        with recursive pieces(place, size, hash) as (
            select -1::int8, 1048576, ''::bytea
            union all select place + 1, length(piece), sha256(piece)
            from pieces, lo_get(oid, (place + 1) * 1048576, 1048576) as piece where size = 1048576)
        select sha256(string_agg(hash, '' order by place)) from pieces) as content
    from pg_largeobject_metadata) as large_objects";

/// A table or materialized view that both ends have, with the columns that both have.
pub struct Subject {
    pub name: String,
    /// Its name in SQL. Large objects have none.
    pub relation: Option<String>,
    columns: Vec<String>,
    pub key: Vec<String>,
    bytes: u64,
    /// Why the load does not keep it equal.
    pub excuse: Option<&'static str>,
    pub is_view: bool,
}

impl Subject {
    pub fn identity(&self) -> &str {
        self.relation.as_ref().unwrap_or(&self.name)
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn bucket_mask(&self) -> u64 {
        (self.bytes / BUCKET_BYTES).clamp(16, MAX_BUCKETS).next_power_of_two() - 1
    }

    /// A query for each row's `place`, `key`, `key_hash` and `row_hash`.
    pub fn hashed_rows(&self, is_portable: bool) -> String {
        let text = |names: &[String]| {
            format!("row({})::text", names.iter().map(|name| ident(name)).collect::<Vec<_>>().join(", "))
        };
        let hash = |text: &str| match is_portable {
            true => format!(
                "('x' || encode(substr(sha256(convert_to({text}, {PORTABLE_ENCODING})), 1, 8), 'hex'))::bit(64)::int8"
            ),
            false => format!("hashtextextended({text} collate \"C\", 0)"),
        };
        let from = self.relation.as_ref().map_or(LARGE_OBJECTS.to_owned(), |relation| format!("only {relation}"));
        let (row, key) = (text(&self.columns), text(&self.key));
        if self.key.is_empty() {
            // The offset keeps the server from hashing each row twice.
            let rows = format!("select ctid as place, {row} as key, {} as row_hash from {from} offset 0", hash(&row));
            return format!("(select *, row_hash as key_hash from ({rows}) as rows) as rows");
        }
        format!(
            "(select ctid as place, {key} as key, {} as key_hash, {} as row_hash from {from}) as rows",
            hash(&key),
            hash(&row)
        )
    }
}

/// What there is to compare, the largest first.
pub fn subjects(
    source: (&mut View, &Schema),
    target: (&mut View, &Schema),
    whole_database: bool,
) -> Result<Vec<Subject>> {
    let theirs = list(target.0, target.1)?;
    let mut subjects = Vec::new();
    for (relation, mut subject) in list(source.0, source.1)? {
        let Some(other) = theirs.get(&relation) else { continue };
        subject.columns.retain(|column| other.columns.contains(column));
        if !subject.key.iter().all(|column| subject.columns.contains(column)) {
            subject.key.clear();
        }
        subject.bytes = subject.bytes.max(other.bytes);
        subjects.push(subject);
    }
    subjects.sort_by_key(|subject| std::cmp::Reverse(subject.bytes));
    subjects.extend(whole_database.then(|| Subject {
        name: "large objects".into(),
        relation: None,
        columns: vec!["oid".into(), "content".into()],
        key: vec!["oid".into()],
        bytes: 0,
        excuse: Some("only `txferry cutover` copies large objects"),
        is_view: false,
    }));
    Ok(subjects)
}

fn list(view: &mut View, schema: &Schema) -> Result<BTreeMap<String, Subject>> {
    let sql = "select c.oid, relkind = 'm', relpersistence = 'u', relpages * current_setting('block_size')::int8,
                      (select coalesce(json_agg(attname order by attnum), '[]') from pg_attribute
                       where attrelid = c.oid and attnum > 0 and not attisdropped and attgenerated <> 'v')
               from pg_class c where relkind in ('r', 'm') and relispopulated and c.oid >= 16384";
    let mut subjects = BTreeMap::new();
    for row in view.read(|conn| conn.query(sql, &[]))? {
        let (id, is_view) = (ObjectId(row.parse(0)?), row.bool(1)?);
        let table = schema.get(id).and_then(Record::table);
        let (Some(relation), Some(path), true) = (schema.sql_name(id), schema.path(id), is_view || table.is_some())
        else {
            continue;
        };
        let key =
            table.iter().flat_map(|table| table.columns.iter().filter(|column| table.key.contains(&column.attnum)));
        let subject = Subject {
            name: path.to_string(),
            relation: Some(relation.clone()),
            columns: crate::setup::from_json("a list of columns", row.text(4)?.as_bytes())?,
            key: key.map(|column| column.name.clone()).collect(),
            bytes: row.parse::<u64>(3)?.max(BUCKET_BYTES),
            excuse: row.bool(2)?.then_some("the table is unlogged, so only `txferry cutover` copies its rows"),
            is_view,
        };
        subjects.insert(relation, subject);
    }
    Ok(subjects)
}
