//! Finds the relations that both ends have, and the columns to compare in each.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use txferry_core::{ObjectId, Result, Scope};
use txferry_pgschema::{Record, Schema, Table};
use txferry_pgwire::{Row, ident};
use txferry_stream::setup::from_json;

use super::relation::{BUCKET_BYTES, ComparedRelation};
use super::snapshot::SharedSnapshot;
use crate::server::both_ends::BothEnds;
use crate::server::generated;
use crate::server::session::End;
use crate::state::scheduled_jobs;

/// Each table and filled materialized view that is not built in: its OID, whether it is a view,
/// whether it is unlogged, its estimated size, and its stored columns in JSON.
const RELATIONS: &str = "
    select c.oid, relkind = 'm', relpersistence = 'u',
           relpages * current_setting('block_size')::int8,
           (select coalesce(json_agg(attname order by attnum), '[]') from pg_attribute
            where attrelid = c.oid and attnum > 0 and not attisdropped and attgenerated <> 'v')
    from pg_class c
    where relkind in ('r', 'm') and relispopulated and c.oid >= 16384";

/// What there is to compare, the largest first.
pub fn common_relations(
    snapshots: &mut BothEnds<SharedSnapshot>,
    schemas: &BothEnds<Schema>,
    scope: &Scope,
) -> Result<Vec<ComparedRelation>> {
    let on_target = relations_by_sql_name(&mut snapshots.target, &schemas.target)?;
    let on_source = relations_by_sql_name(&mut snapshots.source, &schemas.source)?;
    let job_table = job_table_name(&schemas.source);
    let mut relations = Vec::new();
    for (sql_name, mut relation) in on_source {
        let Some(counterpart) = on_target.get(&sql_name) else {
            continue;
        };
        keep_common_columns(&mut relation, counterpart);
        relation.bytes = relation.bytes.max(counterpart.bytes);
        if job_table.as_ref() == Some(&sql_name) {
            let jobs = if snapshots.target.read_catalog(scheduled_jobs::are_paused)? {
                TargetJobs::Paused
            } else {
                TargetJobs::Resumed
            };
            relation.substitutes = Some(BothEnds {
                source: comparable_jobs(&relation.columns, End::Source, jobs),
                target: comparable_jobs(&relation.columns, End::Target, jobs),
            });
        }
        relations.push(relation);
    }
    relations.sort_by_key(|relation| Reverse(relation.bytes));
    if scope.is_everything() {
        relations.push(ComparedRelation::large_objects());
    }
    Ok(relations)
}

fn keep_common_columns(relation: &mut ComparedRelation, counterpart: &ComparedRelation) {
    relation
        .columns
        .retain(|column| counterpart.columns.contains(column));
    let is_common = |column: &String| relation.columns.contains(column);
    relation.generated.retain(is_common);
    if !relation.key.iter().all(is_common) {
        relation.key.clear();
    }
}

/// The relations of one end that belong to `schema`.
pub fn relations_by_sql_name(
    snapshot: &mut SharedSnapshot,
    schema: &Schema,
) -> Result<BTreeMap<String, ComparedRelation>> {
    let mut relations: BTreeMap<String, ComparedRelation> = BTreeMap::new();
    for row in snapshot.read_catalog(|conn| conn.query(RELATIONS, &[]))? {
        let Some(relation) = describe(&row, schema)? else {
            continue;
        };
        match relations.get_mut(relation.unique_name()) {
            // All partitions of a routed table come under their root's name.
            Some(root) => root.bytes += relation.bytes,
            None => {
                relations.insert(relation.unique_name().to_owned(), relation);
            }
        }
    }
    Ok(relations)
}

/// Describes a row of [`RELATIONS`]. Returns `None` if the relation is not one of `schema`.
fn describe(row: &Row, schema: &Schema) -> Result<Option<ComparedRelation>> {
    const UNLOGGED: &str = "the table is unlogged, so only `txferry cutover` copies its rows";
    let id = ObjectId(row.parse(0)?);
    let is_materialized_view = row.bool(1)?;
    let is_unlogged = row.bool(2)?;
    let bytes: u64 = row.parse(3)?;
    let table = schema.get(id).and_then(Record::table);
    if table.is_none() && !is_materialized_view {
        return Ok(None);
    }
    let routing_root = schema.routing_root(id);
    let named = routing_root.unwrap_or(id);
    let (Some(sql_name), Some(path)) = (schema.sql_name(named), schema.path(named)) else {
        return Ok(None);
    };
    Ok(Some(ComparedRelation {
        name: path.to_string(),
        sql_name: Some(sql_name),
        is_materialized_view,
        is_routed: routing_root.is_some(),
        columns: from_json("a list of columns", row.text(4)?.as_bytes())?,
        generated: table.as_ref().map(generated::columns).unwrap_or_default(),
        key: table.as_ref().map(key_columns).unwrap_or_default(),
        substitutes: None,
        bytes: bytes.max(BUCKET_BYTES),
        not_streamed: is_unlogged.then_some(UNLOGGED),
    }))
}

fn key_columns(table: &Table) -> Vec<String> {
    table
        .columns
        .iter()
        .filter(|column| table.key.contains(&column.attnum))
        .map(|column| column.name.clone())
        .collect()
}

/// The name of pg_cron's table of jobs, if the schema has it.
fn job_table_name(schema: &Schema) -> Option<String> {
    let id = schema
        .tables()
        .find(|id| scheduled_jobs::is_their_table(schema, *id))?;
    schema.sql_name(id)
}

/// How pg_cron's jobs on the target differ by design from the source's.
#[derive(Clone, Copy)]
enum TargetJobs {
    /// Until the cutover, they are all inactive.
    Paused,
    /// After it, an active job names the target's port and database where the source's job names
    /// the source's.
    Resumed,
}

/// A subquery for pg_cron's jobs at one end, in which the differences by design do not show.
fn comparable_jobs(columns: &[String], end: End, jobs: TargetJobs) -> String {
    const PORT_UNLESS_OWN: &str =
        "case when active then nullif(nodeport, current_setting('port')::int) else nodeport end";
    const DATABASE_UNLESS_OWN: &str =
        "case when active then nullif(database, current_database()) else database end";
    let mut values = Vec::new();
    for column in columns {
        values.push(match (column.as_str(), jobs) {
            ("active", TargetJobs::Paused) if end == End::Target => {
                format!("{} as active", scheduled_jobs::ACTIVE_ON_SOURCE)
            }
            ("nodeport", TargetJobs::Resumed) => format!("{PORT_UNLESS_OWN} as nodeport"),
            ("database", TargetJobs::Resumed) => format!("{DATABASE_UNLESS_OWN} as database"),
            _ => ident(column),
        });
    }
    format!("(select ctid, {} from cron.job) as job", values.join(", "))
}
