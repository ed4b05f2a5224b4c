//! The order in which objects are made.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use txferry_core::ObjectId;

use super::sql::is_on_domain;
use crate::record::Def;
use crate::{Record, Schema};

/// Kinds go in this order where no dependency says otherwise. That covers what the server records
/// no dependency for, such as a function that another calls by name.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Schema,
    Extension,
    Type,
    /// No constraint can be added to a domain once an array or a composite of it is in a table.
    DomainCheck,
    Routine,
    Other,
    Sequence,
    Table,
    View,
    /// From here on, a first copy makes them after the rows.
    Index,
    Check,
    ForeignKey,
    Part,
}

fn rank(schema: &Schema, record: &Record) -> Rank {
    match (&record.def, record.keyword.as_str()) {
        (Def::DefaultPrivileges { .. }, _) | (_, "EVENT TRIGGER") => Rank::Part,
        (Def::Schema, _) => Rank::Schema,
        (Def::Extension { .. }, _) => Rank::Extension,
        (_, "TYPE" | "DOMAIN" | "COLLATION") => Rank::Type,
        (_, "ROUTINE") => Rank::Routine,
        (Def::Sequence(_), _) => Rank::Sequence,
        (Def::Relation(relation), _) if relation.is_table() => Rank::Table,
        (Def::Relation(_), _) => Rank::View,
        (Def::Index(_), _) => Rank::Index,
        (Def::Check(check), _) if !check.not_valid && is_on_domain(schema, record) => {
            Rank::DomainCheck
        }
        (Def::Check(_), _) => Rank::Check,
        (Def::ForeignKey(_), _) => Rank::ForeignKey,
        _ if record.parent.is_some() => Rank::Part,
        _ => Rank::Other,
    }
}

/// The records, each after those that it needs; and the views that must be there as stubs, to break
/// a circle.
pub(super) fn creation<'a>(
    schema: &'a Schema,
    mut records: Vec<&'a Record>,
) -> (Vec<&'a Record>, BTreeSet<ObjectId>) {
    // A partition's foreign key goes first, so that its parent's adopts it.
    let depth = |record: &Record| {
        record
            .foreign_key()
            .and(record.parent)
            .map_or(0, |table| schema.lineage(table).len())
    };
    // The server looks into a generated column's function when it makes the table, so what that
    // names must be there.
    let computes = |record: &Record| schema.computes_with_functions(record.id);
    records.sort_by_cached_key(|record| {
        (
            rank(schema, record),
            computes(record),
            Reverse(depth(record)),
            record.id,
        )
    });
    let members: BTreeMap<ObjectId, &Record> =
        records.iter().map(|record| (record.id, *record)).collect();
    let earlier = |record: &'a Record| -> Vec<&'a Record> {
        let origin = schema
            .origin(record)
            .filter(|_| record.foreign_key().is_none())
            .map(Record::id);
        record
            .prerequisites()
            .chain(origin)
            .filter_map(|id| members.get(&id).copied())
            .collect()
    };
    // A stub needs only its columns' types.
    let awaited = |record: &'a Record, stubs: &BTreeSet<ObjectId>| -> Vec<&'a Record> {
        let is_stub = stubs.contains(&record.id);
        earlier(record)
            .into_iter()
            .filter(|need| !is_stub || rank(schema, need) <= Rank::Type)
            .collect()
    };
    let mut circular = BTreeSet::new();
    'again: loop {
        let mut ordered = Vec::new();
        let mut seen = BTreeSet::new();
        for root in &records {
            let mut path: Vec<_> = seen
                .insert(root.id)
                .then(|| (*root, awaited(root, &circular)))
                .into_iter()
                .collect();
            while let Some((record, waiting)) = path.last_mut() {
                let record = *record;
                let Some(next) = waiting.pop() else {
                    ordered.push(record);
                    path.pop();
                    continue;
                };
                if seen.insert(next.id) {
                    path.push((next, awaited(next, &circular)));
                } else if let Some(start) =
                    path.iter().position(|(on_path, _)| on_path.id == next.id)
                {
                    let view = path[start..]
                        .iter()
                        .find(|(on_path, _)| on_path.relkind() == Some('v'));
                    if view.is_some_and(|(view, _)| circular.insert(view.id)) {
                        continue 'again;
                    }
                }
            }
        }
        return (ordered, circular);
    }
}

pub(super) fn builds_in_parallel(schema: &Schema, record: &Record) -> bool {
    record
        .index()
        .and(record.parent)
        .and_then(|table| schema.get(table))
        .is_some_and(|t| t.relkind() == Some('r'))
}

/// Whether a value such as a `regclass` can name the object.
pub(super) fn can_be_named(schema: &Schema, record: &Record) -> bool {
    rank(schema, record) <= Rank::Index
}

/// The objects that a first copy makes after the rows: the late kinds and what needs them, unless a
/// table needs it.
pub(super) fn after_rows(schema: &Schema) -> BTreeSet<ObjectId> {
    let spread = |mut waiting: Vec<ObjectId>, next: &dyn Fn(ObjectId) -> Vec<ObjectId>| {
        let mut found: BTreeSet<ObjectId> = waiting.iter().copied().collect();
        while let Some(id) = waiting.pop() {
            waiting.extend(next(id).into_iter().filter(|other| found.insert(*other)));
        }
        found
    };
    let needs = |id| {
        schema
            .get(id)
            .into_iter()
            .flat_map(|r| r.prerequisites().chain(r.uses.iter().copied()))
            .collect()
    };
    let users = |id| {
        schema
            .referrers(id)
            .filter(|r| r.prerequisites().any(|need| need == id))
            .map(Record::id)
            .collect()
    };
    let firm = schema
        .records()
        .filter(|r| rank(schema, r) == Rank::Table || builds_in_parallel(schema, r));
    let early = spread(firm.flat_map(|record| needs(record.id)).collect(), &needs);
    let late = schema
        .records()
        .filter(|record| rank(schema, record) >= Rank::Index)
        .map(Record::id);
    &spread(late.collect(), &users) - &early
}
