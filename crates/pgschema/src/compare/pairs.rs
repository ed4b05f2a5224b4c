//! Finds the target's object for each of the source's, by name.

use std::collections::{BTreeMap, BTreeSet};

use txferry_core::ObjectId;

use super::Comparison;
use super::text::{self, are_alike, essence};
use crate::{Record, Schema, render};

impl Schema {
    /// For each object that `target` has too, its identity there.
    pub(crate) fn namesakes(&self, target: &Schema) -> BTreeMap<ObjectId, ObjectId> {
        let key = |schema: &Schema, record: &Record| text::key(&render::full_name(schema, record));
        let (source, target) = self.for_comparing(target);
        let theirs: BTreeMap<String, ObjectId> = target
            .records()
            .map(|record| (key(&target, record), record.id))
            .collect();
        let pair = |record: &Record| Some((record.id, *theirs.get(&key(&source, record))?));
        source.records().filter_map(pair).collect()
    }

    /// The objects whose names `target` does not have.
    pub fn lacking_in(&self, target: &Schema) -> BTreeSet<ObjectId> {
        let pairs = self.namesakes(target);
        let ids = self.records().map(Record::id);
        ids.filter(|id| !pairs.contains_key(id)).collect()
    }

    /// The objects that `target` has just as they are here.
    pub(crate) fn equal_objects(&self, target: &Schema) -> BTreeSet<ObjectId> {
        let (source, target) = self.for_comparing(target);
        let comparison = Comparison::of(&source, &target);
        let mut theirs = target.described();
        let mut equal = BTreeSet::new();
        for (key, ours) in source.described() {
            let Some(namesake) = theirs.remove(&key) else {
                continue;
            };
            if comparison.difference(&ours, Some(namesake)).is_none() {
                equal.insert(ours.record.id);
            }
        }
        equal
    }
}

/// Whether two servers could have printed one definition so.
pub(crate) fn are_same_text(one: &str, other: &str) -> bool {
    let (one, other) = (essence(one), essence(other));
    one == other || are_alike(&one, &other)
}
