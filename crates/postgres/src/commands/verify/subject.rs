//! The tables whose rows are compared, and the query that hashes each.

use std::collections::BTreeMap;

use txferry_core::{ObjectId, Result};
use txferry_pgschema::{Record, Schema};
use txferry_pgwire::ident;

use crate::commands::verify::view::View;
use crate::server::generated;
use crate::state::scheduled_jobs;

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
    /// It is a partitioned table whose rows lie in other partitions on the target, so they are
    /// compared as one.
    pub is_routed: bool,
    columns: Vec<String>,
    /// The stored generated ones among `columns`.
    pub generated: Vec<String>,
    /// For each end, what to read in place of the relation.
    stand_ins: [Option<String>; 2],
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
        (self.bytes / BUCKET_BYTES)
            .clamp(16, MAX_BUCKETS)
            .next_power_of_two()
            - 1
    }

    /// What follows FROM, at the source (0) or the target (1).
    pub fn scanned(&self, end: usize) -> String {
        match (&self.stand_ins[end], &self.relation) {
            (Some(stand_in), _) => stand_in.clone(),
            (None, None) => LARGE_OBJECTS.to_owned(),
            (None, Some(relation)) if self.is_routed => relation.clone(),
            (None, Some(relation)) => format!("only {relation}"),
        }
    }

    /// An expression for where a row lies: its `ctid`, after its partition's OID if there are
    /// several.
    pub fn place(&self) -> &'static str {
        if self.is_routed {
            "tableoid::text || ctid::text"
        } else {
            "ctid"
        }
    }

    /// A query for [`generated::differing`].
    pub fn generated_sums(&self, end: usize) -> String {
        let others: Vec<String> = self
            .columns
            .iter()
            .filter(|column| !self.generated.contains(column))
            .cloned()
            .collect();
        generated::sums(&self.scanned(end), &others, &self.generated)
    }

    /// A query for each row's `place`, `key`, `key_hash` and `row_hash`.
    pub fn hashed_rows(&self, end: usize, is_portable: bool) -> String {
        let text = |names: &[String]| {
            format!(
                "row({})::text",
                names
                    .iter()
                    .map(|name| ident(name))
                    .collect::<Vec<_>>()
                    .join(", ")
            )
        };
        let hash = |text: &str| match is_portable {
            true => generated::portable_hash(text),
            false => format!("pg_catalog.hashtextextended({text} collate \"C\", 0)"),
        };
        let (from, place) = (self.scanned(end), self.place());
        let (row, key) = (text(&self.columns), text(&self.key));
        if self.key.is_empty() {
            // The offset keeps the server from hashing each row twice.
            let rows = format!(
                "select {place} as place, {row} as key, {} as row_hash from {from} offset 0",
                hash(&row)
            );
            return format!("(select *, row_hash as key_hash from ({rows}) as rows) as rows");
        }
        format!(
            "(select {place} as place, {key} as key, {} as key_hash, {} as row_hash from {from}) as rows",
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
    let jobs = source
        .1
        .tables()
        .find(|id| scheduled_jobs::is_their_table(source.1, *id))
        .and_then(|id| source.1.sql_name(id));
    let mut subjects = Vec::new();
    for (relation, mut subject) in list(source.0, source.1)? {
        let Some(other) = theirs.get(&relation) else {
            continue;
        };
        subject
            .columns
            .retain(|column| other.columns.contains(column));
        if !subject
            .key
            .iter()
            .all(|column| subject.columns.contains(column))
        {
            subject.key.clear();
        }
        subject
            .generated
            .retain(|column| subject.columns.contains(column));
        if Some(&relation) == jobs.as_ref() {
            subject.stand_ins =
                job_tables(&subject.columns, target.0.read(scheduled_jobs::are_paused)?);
        }
        subject.bytes = subject.bytes.max(other.bytes);
        subjects.push(subject);
    }
    subjects.sort_by_key(|subject| std::cmp::Reverse(subject.bytes));
    subjects.extend(whole_database.then(|| Subject {
        name: "large objects".into(),
        relation: None,
        is_routed: false,
        generated: Vec::new(),
        stand_ins: [None, None],
        columns: vec!["oid".into(), "content".into()],
        key: vec!["oid".into()],
        bytes: 0,
        excuse: Some("only `txferry cutover` copies large objects"),
        is_view: false,
    }));
    Ok(subjects)
}

/// pg_cron's jobs at each end. On the target they are inactive until the cutover, and from then on
/// name its own port and database where the source's name the source's.
fn job_tables(columns: &[String], are_paused: bool) -> [Option<String>; 2] {
    let table = |is_target: bool| {
        let value = |column: &String| {
            match column.as_str() {
            "active" if are_paused && is_target => format!("{} as active", scheduled_jobs::ACTIVE_ON_SOURCE),
            "nodeport" if !are_paused => {
                "case when active then nullif(nodeport, current_setting('port')::int) else nodeport end as nodeport"
                    .to_owned()
            }
            "database" if !are_paused => {
                "case when active then nullif(database, current_database()) else database end as database".to_owned()
            }
            _ => ident(column),
        }
        };
        Some(format!(
            "(select ctid, {} from cron.job) as job",
            columns.iter().map(value).collect::<Vec<_>>().join(", ")
        ))
    };
    [table(false), table(true)]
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
        let root = schema.routing_root(id);
        let id = root.unwrap_or(id);
        let (Some(relation), Some(path), true) = (
            schema.sql_name(id),
            schema.path(id),
            is_view || table.is_some(),
        ) else {
            continue;
        };
        let key = table.iter().flat_map(|table| {
            table
                .columns
                .iter()
                .filter(|column| table.key.contains(&column.attnum))
        });
        let subject = Subject {
            name: path.to_string(),
            relation: Some(relation.clone()),
            is_routed: root.is_some(),
            generated: table.as_ref().map(generated::columns).unwrap_or_default(),
            stand_ins: [None, None],
            columns: txferry_stream::setup::from_json(
                "a list of columns",
                row.text(4)?.as_bytes(),
            )?,
            key: key.map(|column| column.name.clone()).collect(),
            bytes: row.parse::<u64>(3)?.max(BUCKET_BYTES),
            excuse: row
                .bool(2)?
                .then_some("the table is unlogged, so only `txferry cutover` copies its rows"),
            is_view,
        };
        let bytes = subject.bytes;
        subjects
            .entry(relation)
            .and_modify(|root: &mut Subject| root.bytes += bytes)
            .or_insert(subject);
    }
    Ok(subjects)
}
