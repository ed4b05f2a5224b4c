//! What is compared with a target whose schema is its owner's: the source's tables and columns, with
//! each value as the target's column would hold it.

use std::cmp::Reverse;

use txferry_core::Result;
use txferry_job::Difference;
use txferry_pgschema::Schema;
use txferry_pgwire::ident;

use super::listing;
use super::relation::ComparedRelation;
use super::snapshot::SharedSnapshot;
use crate::apply::sandbox::Scanned;
use crate::server::both_ends::BothEnds;
use crate::server::{columns, session};
use crate::sync::own_schema;

pub fn differences(
    snapshots: &mut BothEnds<SharedSnapshot>,
    schema: &Schema,
) -> Result<Vec<Difference>> {
    let misfits = snapshots
        .target
        .read_catalog(|conn| own_schema::misfits(conn, schema, schema.tables()))?;
    let difference = |(object, detail)| Difference { object, detail };
    Ok(misfits.into_iter().map(difference).collect())
}

/// The tables that both ends have, the largest first.
pub fn relations(
    snapshots: &mut BothEnds<SharedSnapshot>,
    schema: &Schema,
) -> Result<Vec<ComparedRelation>> {
    let time_zone = snapshots.source.read_catalog(session::default_time_zone)?;
    let mut relations = Vec::new();
    for (name, mut relation) in listing::relations_by_sql_name(&mut snapshots.source, schema)? {
        let on_source = snapshots
            .source
            .read_catalog(|conn| columns::read(conn, &name))?;
        let on_target = snapshots
            .target
            .read_catalog(|conn| columns::read(conn, &name))?;
        let (Some(on_source), Some(on_target), Some(from)) =
            (on_source, on_target, relation.scanned().map(Scanned::from))
        else {
            continue;
        };
        // The target computes its generated columns in its own way.
        let is_compared = |name: &String| {
            columns::find(&on_target, name).is_some_and(|column| !column.is_generated)
        };
        relation.columns.retain(is_compared);
        relation.generated.clear();
        if !relation.key.iter().all(is_compared) {
            relation.key.clear();
        }
        let mut values = vec!["tableoid".to_owned(), "ctid".to_owned()];
        for column in &relation.columns {
            let [from, to] = [&on_source, &on_target].map(|all| columns::find(all, column));
            let column = ident(column);
            let value = columns::as_loaded(&column, from, to, &time_zone);
            values.push(format!("{value} as {column}"));
        }
        relation.substitutes = Some(BothEnds {
            source: format!("(select {} from {from}) as loaded", values.join(", ")),
            target: from,
        });
        relations.push(relation);
    }
    relations.sort_by_key(|relation| Reverse(relation.bytes));
    Ok(relations)
}
