//! Takes the target's object for an earlier state of the source's, so that the renderer can alter
//! the one into the other.
//!
//! The renderer knows objects, columns and labels by the source's numbers, and takes it that an
//! index or a constraint keeps its definition for as long as it keeps its number.

use std::collections::BTreeMap;

use txferry_core::ObjectId;

use crate::compare::are_same_text;
use crate::record::{Attribute, Def, Relation, Sequence};
use crate::{Record, Schema};

/// How the target's object can become the source's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fit {
    Alter,
    /// Only remaking it would put its columns in order, but it serves as it is.
    Reorder,
    Remake,
}

pub(super) fn fit(source: &Schema, ours: &Record, theirs: &Record) -> Fit {
    let can_alter = match (&ours.def, &theirs.def) {
        (Def::Relation(ours), Def::Relation(theirs)) => return relation_fit(ours, theirs),
        (Def::Sequence(ours), Def::Sequence(theirs)) => ours.identity == theirs.identity,
        (Def::Index(index), Def::Index(other)) => {
            index.constraint == other.constraint
                && are_same_text(&index.sql, &other.sql)
                && ours.storage == theirs.storage
                && !(other.identity && has_lost_identity_index(source, ours))
        }
        (Def::Statement(statement), Def::Statement(other)) => {
            let has_same_signature = are_same_text(heading(&statement.sql), heading(&other.sql));
            are_same_text(&statement.sql, &other.sql)
                || other.unfinished
                || (statement.replaces && has_same_signature)
        }
        (Def::Enum { labels, .. }, Def::Enum { labels: theirs, .. }) => {
            let mut ours = labels.iter();
            let are_in_order = theirs
                .iter()
                .all(|theirs| ours.any(|ours| ours.1 == theirs.1));
            return if are_in_order {
                Fit::Alter
            } else {
                Fit::Reorder
            };
        }
        (Def::Check(_) | Def::ForeignKey(_) | Def::Hook(_) | Def::Policy(_), _) => false,
        (ours, theirs) => std::mem::discriminant(ours) == std::mem::discriminant(theirs),
    };
    if can_alter { Fit::Alter } else { Fit::Remake }
}

/// Whether the index's table has a replica identity whose index was dropped. Only dropping that
/// index again gets there.
fn has_lost_identity_index(source: &Schema, index: &Record) -> bool {
    let Some(table) = index.parent.and_then(|table| source.get(table)) else {
        return false;
    };
    let is_identity = |part: &Record| part.index().is_some_and(|index| index.identity);
    table
        .relation()
        .is_some_and(|relation| relation.identity == 'i')
        && !source.parts(table.id).any(is_identity)
}

/// What CREATE OR REPLACE cannot change of a routine: its parameters and its result.
fn heading(sql: &str) -> &str {
    sql.split("\n LANGUAGE ").next().unwrap_or(sql)
}

fn relation_fit(ours: &Relation, theirs: &Relation) -> Fit {
    let same = |one: &Option<String>, other: &Option<String>| match (one, other) {
        (Some(one), Some(other)) => are_same_text(one, other),
        _ => one == other,
    };
    let is_computed_alike = |column: &Attribute| {
        theirs.named(&column.name).is_none_or(|other| {
            column.generated.is_none() && other.generated != Some('v')
                || column.generated == other.generated
                    && same(&column.expression, &other.expression)
        })
    };
    let is_bound_alike =
        ours.bound.is_none() || theirs.bound.is_none() || same(&ours.bound, &theirs.bound);
    let can_alter = ours.relkind == theirs.relkind
        && ours.server == theirs.server
        && same(&ours.partition_key, &theirs.partition_key)
        && is_bound_alike
        && ours.live().all(is_computed_alike);
    match ours.relkind {
        _ if !can_alter => Fit::Remake,
        'm' if !same(&ours.query, &theirs.query) => Fit::Remake,
        // A view can only gain columns, at its end.
        'v' => {
            let mut ours = ours.live();
            let is_kept = |column: &Attribute| {
                ours.next()
                    .is_some_and(|kept| kept.name == column.name && is_same_type(kept, column))
            };
            if theirs.live().all(is_kept) {
                Fit::Alter
            } else {
                Fit::Remake
            }
        }
        _ => {
            let common = theirs
                .live()
                .filter(|column| ours.named(&column.name).is_some());
            let are_in_order = common
                .zip(ours.live())
                .all(|(one, other)| one.name == other.name);
            if are_in_order {
                Fit::Alter
            } else {
                Fit::Reorder
            }
        }
    }
}

fn is_same_type(one: &Attribute, other: &Attribute) -> bool {
    (&one.type_name, &one.collation) == (&other.type_name, &other.collation)
}

/// Whether a column of the table has another type on the target.
pub(super) fn is_retyped(ours: &Record, theirs: &Record) -> bool {
    let (Some(ours), Some(theirs)) = (ours.relation(), theirs.relation()) else {
        return false;
    };
    let differs = |column: &Attribute| {
        let other = theirs.named(&column.name);
        other.is_some_and(|other| !is_same_type(column, other))
    };
    ours.live().any(differs)
}

/// The names of a table's columns that only the target has.
pub(super) fn own_columns<'a>(
    ours: &'a Record,
    theirs: &'a Record,
) -> impl Iterator<Item = &'a str> {
    let table = theirs.relation().filter(|relation| relation.is_table());
    let columns = table.into_iter().flat_map(Relation::live);
    columns.map(|column| column.name.as_str()).filter(|name| {
        ours.relation()
            .is_some_and(|ours| ours.named(name).is_none())
    })
}

pub(super) fn has_own_columns(ours: &Record, theirs: &Record) -> bool {
    own_columns(ours, theirs).next().is_some()
}

/// The target's object as a record of the source's.
pub(super) fn as_kept(
    source: &Schema,
    ours: &Record,
    theirs: &Record,
    pairs: &BTreeMap<ObjectId, ObjectId>,
) -> Record {
    let is_paired = |ours: &ObjectId, theirs: &ObjectId| pairs.get(ours) == Some(theirs);
    let on_source = |theirs: &ObjectId| {
        let pair = pairs.iter().find(|(_, paired)| *paired == theirs);
        pair.map(|(ours, _)| *ours)
    };
    let def = match (&ours.def, &theirs.def) {
        (Def::Relation(relation), Def::Relation(other)) => Def::Relation(Relation {
            columns: renumbered(relation, other),
            parents: other.parents.iter().filter_map(on_source).collect(),
            of_type: other.of_type.as_ref().and_then(on_source),
            ..other.clone()
        }),
        (Def::Sequence(sequence), Def::Sequence(other)) => {
            let has_same_owner = |(table, _): &(ObjectId, i16)| {
                other
                    .owned_by
                    .is_some_and(|(theirs, _)| is_paired(table, &theirs))
            };
            Def::Sequence(Sequence {
                owned_by: sequence.owned_by.filter(has_same_owner),
                ..other.clone()
            })
        }
        (Def::Enum { labels, .. }, Def::Enum { labels: other, .. }) => {
            let exists = |label: &&(u32, String)| other.iter().any(|other| other.1 == label.1);
            Def::Enum {
                labels: labels.iter().filter(exists).cloned().collect(),
                grew: false,
            }
        }
        // Another version of an extension is left as it is, and so is a copy of a parent's part.
        (Def::Extension { .. } | Def::Check(_) | Def::ForeignKey(_), _) => ours.def.clone(),
        (_, other) => other.clone(),
    };
    let has_same_owner = (ours.owner.as_deref()).map(|role| source.settings.roles.on_target(role))
        == theirs.owner.as_deref();
    Record {
        name: if ours.index().is_some() { theirs } else { ours }
            .name
            .clone(),
        def,
        from: ours.from.filter(|_| theirs.from.is_some()),
        extension: theirs.extension.as_ref().and_then(on_source),
        owner: if has_same_owner { ours } else { theirs }.owner.clone(),
        acl: theirs.acl.clone(),
        comment: theirs.comment.clone(),
        storage: theirs.storage.clone(),
        options: theirs.options.clone(),
        clauses: theirs.clauses.clone(),
        ..ours.clone()
    }
}

/// The target's columns under the source's numbers, without the target's own.
fn renumbered(ours: &Relation, theirs: &Relation) -> Vec<Attribute> {
    let renumber = |column: &Attribute| {
        let other = theirs.named(&column.name)?;
        let is_same = is_same_type(column, other);
        // No type has the modifier -2, so the key differs even where both servers use one number.
        let other_key = (other.type_key.0, -2, other.type_key.2);
        let has_other_default = column.generated.is_none() && column.expression != other.expression;
        Some(Attribute {
            attnum: column.attnum,
            type_key: if is_same { column.type_key } else { other_key },
            expression_oid: if has_other_default {
                0
            } else {
                column.expression_oid
            },
            ..other.clone()
        })
    };
    ours.live().filter_map(renumber).collect()
}
