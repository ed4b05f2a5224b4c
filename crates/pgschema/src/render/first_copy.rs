//! Cuts the DDL that makes a schema, or what a target lacks of it, into the stages of a first copy.

use std::collections::BTreeMap;

use txferry_core::ObjectId;

use super::{Action, Gap, Phase, objects, order, sql};
use crate::record::Def;
use crate::{Ddl, FirstCopy, Record, Schema};

/// The lists of a [`FirstCopy`], in the order in which they run.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Extensions,
    BeforeRows,
    Indexes,
    AfterIndexes,
    AfterRows,
}

pub(crate) fn first_copy(gap: &Gap) -> FirstCopy {
    let schema = &gap.after;
    let mut copy = FirstCopy::default();
    // A target that has held anything keeps the schema.
    if gap.disposable.is_none() {
        copy.extensions
            .extend(drop_public_schema(schema).map(Ddl::from));
    }
    let mut indexes: BTreeMap<ObjectId, Vec<Ddl>> = BTreeMap::new();
    for (stage, action) in staged(gap) {
        let statements = match stage {
            Stage::Extensions => &mut copy.extensions,
            Stage::BeforeRows => &mut copy.before_rows,
            Stage::Indexes => indexes.entry(action.object).or_default(),
            Stage::AfterIndexes => &mut copy.after_indexes,
            Stage::AfterRows => &mut copy.after_rows,
        };
        statements.push(Ddl {
            sql: action.sql,
            object: schema.path(action.object).map(|path| path.to_string()),
        });
    }
    copy.indexes = indexes.into_values().collect();
    copy
}

/// The statements of a first copy in one list, each with the object that it is for. The refreshes
/// are left out, since they run users' queries.
pub(crate) fn without_rows(schema: &Schema) -> Vec<(Option<ObjectId>, String)> {
    let mut actions = staged(&Gap::whole(schema));
    actions.retain(|(_, action)| !matches!(action.phase, Phase::Refresh | Phase::RefreshAgain));
    actions.sort_by_key(|(stage, _)| *stage);
    let first = drop_public_schema(schema).map(|sql| (None, sql));
    let rest = actions
        .into_iter()
        .map(|(_, action)| (Some(action.object), action.sql));
    first.into_iter().chain(rest).collect()
}

/// A new database has the schema `public`, which the source may have dropped.
fn drop_public_schema(schema: &Schema) -> Option<String> {
    let is_dropped = !schema.settings.rows_only
        && schema.settings.scope.is_everything()
        && !schema.records().any(objects::is_public_schema);
    is_dropped.then(|| {
        sql::tolerant(
            "DROP SCHEMA IF EXISTS public",
            "dependent_objects_still_exist OR insufficient_privilege",
        )
    })
}

/// Whether the record is an index or a check of a table that joins a parent which the target has.
/// The table needs those first, or the server would make others or refuse it.
fn is_needed_to_join(gap: &Gap, part: &Record) -> bool {
    let joins = |table: &&Record| {
        let known = gap.before.get(table.id).map_or(&[][..], Record::parents);
        let is_new = |parent: &ObjectId| !known.contains(parent);
        let mut new_parents = table.parents().iter().filter(|parent| is_new(parent));
        new_parents.any(|parent| gap.before.get(*parent).is_some())
    };
    (part.index().is_some() || part.check().is_some())
        && part
            .parent
            .is_some_and(|table| gap.after.lineage(table).iter().any(joins))
}

fn staged(gap: &Gap) -> Vec<(Stage, Action)> {
    let schema = &gap.after;
    let late = order::after_rows(schema);
    let mut staged = Vec::new();
    for action in gap.actions(false) {
        let Some(record) = schema.get(action.object) else {
            continue;
        };
        // A new label cannot be used in the transaction that adds it.
        let is_known_enum =
            matches!(record.def, Def::Enum { .. }) && gap.before.get(record.id).is_some();
        let stage = if action.phase < Phase::Attach && is_needed_to_join(gap, record) {
            Stage::BeforeRows
        } else if action.after_rows || action.phase >= Phase::Attach {
            Stage::AfterRows
        } else if matches!(record.def, Def::Schema | Def::Extension { .. })
            || is_known_enum
            || schema.configures_extension(record.id)
        {
            Stage::Extensions
        } else if !late.contains(&action.object) {
            Stage::BeforeRows
        } else if order::builds_in_parallel(schema, record) {
            Stage::Indexes
        } else if order::can_be_named(schema, record) {
            Stage::AfterIndexes
        } else {
            Stage::AfterRows
        };
        staged.push((stage, action));
    }
    staged
}
