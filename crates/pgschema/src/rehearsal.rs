//! The plan of a rehearsal: the DDL of a first copy, to be run without rows and rolled back.
//!
//! A transaction keeps a lock on each object that it makes, and a server has room for only so many.
//! So a large schema is tried in several rounds, each of which makes some objects and all that they
//! refer to.

use std::collections::{BTreeMap, BTreeSet};

use txferry_core::ObjectId;

use crate::{Record, Schema, render};

pub struct Rehearsal<'a> {
    schema: &'a Schema,
    steps: Vec<Step>,
    /// The objects of each round.
    rounds: Vec<BTreeSet<ObjectId>>,
}

/// One statement of a rehearsal.
pub struct Step {
    /// A statement that is for no object is a part of every round.
    pub object: Option<ObjectId>,
    pub sql: String,
}

impl<'a> Rehearsal<'a> {
    /// A round ends when it has `round_size` objects.
    pub fn new(schema: &'a Schema, round_size: usize) -> Self {
        let steps = render::without_rows(schema)
            .into_iter()
            .map(|(object, sql)| Step { object, sql })
            .collect();
        Self {
            schema,
            steps,
            rounds: rounds(schema, round_size),
        }
    }

    /// The statements of each round, in order.
    pub fn rounds(&self) -> impl Iterator<Item = Vec<&Step>> {
        self.rounds.iter().map(|round| {
            let is_in_round = |step: &&Step| step.object.is_none_or(|id| round.contains(&id));
            self.steps.iter().filter(is_in_round).collect()
        })
    }

    /// Whether an object may need something that its round lacks. The server does not record what
    /// the body of a function names, and a foreign key needs the indexes of all the partitions that
    /// it refers to.
    pub fn may_need_another_round(&self, record: &Record) -> bool {
        let mut referred = record.references().filter_map(|id| self.schema.get(id));
        let calls_a_function = referred.any(|other| other.keyword == "ROUTINE");
        self.rounds.len() > 1 && (calls_a_function || record.foreign_key().is_some())
    }

    /// Whether an object uses an extension whose tables a first copy would have filled by then.
    pub fn may_need_rows(&self, record: &Record) -> bool {
        let schema = self.schema;
        let tables = schema
            .tables()
            .filter(|id| schema.configures_extension(*id));
        let extensions: BTreeSet<ObjectId> =
            tables.filter_map(|id| schema.get(id)?.extension).collect();
        record.references().any(|id| extensions.contains(&id))
    }

    /// An object, and all that cannot be made without it.
    pub fn with_dependents(&self, id: ObjectId) -> impl Iterator<Item = ObjectId> {
        let referrers = |record: &Record| self.schema.referrers(record.id).collect();
        self.schema
            .closure(id, referrers)
            .into_iter()
            .map(Record::id)
    }
}

fn rounds(schema: &Schema, round_size: usize) -> Vec<BTreeSet<ObjectId>> {
    // What needs a member of an extension refers only to the extension.
    let mut members: BTreeMap<ObjectId, Vec<&Record>> = BTreeMap::new();
    for record in schema.records() {
        if let Some(extension) = record.extension {
            members.entry(extension).or_default().push(record);
        }
    }
    let mut rounds = Vec::new();
    let mut round = BTreeSet::new();
    let mut planned = BTreeSet::new();
    for id in schema.records().map(Record::id) {
        if planned.contains(&id) {
            continue;
        }
        if round.len() >= round_size {
            rounds.push(std::mem::take(&mut round));
        }
        let added = schema.closure(id, |record| {
            let referred = record.references().filter_map(|id| schema.get(id));
            let members = members.get(&record.id).into_iter().flatten().copied();
            let needed = referred.chain(schema.origin(record)).chain(members);
            needed.filter(|other| !round.contains(&other.id)).collect()
        });
        for record in added {
            round.insert(record.id);
            planned.insert(record.id);
        }
    }
    rounds.push(round);
    rounds
}
