//! Cuts the DDL that makes a whole schema into the stages of a first copy.

use std::collections::BTreeMap;

use txferry_core::ObjectId;

use super::{Action, Phase, from_nothing, objects, order, sql, teardown};
use crate::record::Def;
use crate::{FirstCopy, Schema};

/// The lists of a [`FirstCopy`], in the order in which they run.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Extensions,
    BeforeRows,
    Indexes,
    AfterIndexes,
    AfterRows,
}

pub(crate) fn first_copy(schema: &Schema) -> FirstCopy {
    let mut copy = FirstCopy {
        extensions: drop_public_schema(schema).into_iter().collect(),
        undo: teardown::undo(schema),
        ..FirstCopy::default()
    };
    let mut indexes: BTreeMap<ObjectId, Vec<String>> = BTreeMap::new();
    for (stage, action) in staged(schema) {
        let statements = match stage {
            Stage::Extensions => &mut copy.extensions,
            Stage::BeforeRows => &mut copy.before_rows,
            Stage::Indexes => indexes.entry(action.object).or_default(),
            Stage::AfterIndexes => &mut copy.after_indexes,
            Stage::AfterRows => &mut copy.after_rows,
        };
        statements.push(action.sql);
    }
    copy.indexes = indexes.into_values().collect();
    copy
}

/// The statements of a first copy in one list, each with the object that it is for. The refreshes
/// are left out, since they run users' queries.
pub(crate) fn without_rows(schema: &Schema) -> Vec<(Option<ObjectId>, String)> {
    let mut actions = staged(schema);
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
    let is_dropped =
        schema.settings.scope.is_everything() && !schema.records().any(objects::is_public_schema);
    is_dropped.then(|| {
        sql::tolerant(
            "DROP SCHEMA IF EXISTS public",
            "dependent_objects_still_exist OR insufficient_privilege",
        )
    })
}

fn staged(schema: &Schema) -> Vec<(Stage, Action)> {
    let late = order::after_rows(schema);
    let mut staged = Vec::new();
    for action in from_nothing(schema, false) {
        let Some(record) = schema.get(action.object) else {
            continue;
        };
        let stage = if action.after_rows || action.phase >= Phase::Attach {
            Stage::AfterRows
        } else if matches!(record.def, Def::Schema | Def::Extension { .. })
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
