//! The renames and drops that the source has made since the stored records.
//!
//! By its name alone, a renamed table would look like a new one beside one of the target's own.

use std::collections::{BTreeMap, BTreeSet};

use txferry_core::ObjectId;

use super::draft::Draft;
use super::{Clearing, Reconciler};
use crate::record::{Def, Relation};
use crate::{Record, Schema};

/// The bit that turns the identity of a new schema into one that nothing on the target has.
const NOT_YET_MADE: u64 = 1 << 62;

/// An object that the source had and still has.
struct Survivor<'a> {
    known: &'a Record,
    now: &'a Record,
    on_target: ObjectId,
}

impl Survivor<'_> {
    fn is_renamed(&self) -> bool {
        let is_named_freely = !matches!(
            self.now.def,
            Def::DefaultPrivileges { .. } | Def::UserMapping
        );
        is_named_freely
            && (&self.known.name, self.known.schema) != (&self.now.name, self.now.schema)
    }
}

impl Reconciler<'_> {
    /// Detaches tables from their former parents, and updates and moves extensions. The server
    /// changes many other objects with these, so the target must be read again afterwards.
    pub fn loosen(&self, target: &Schema) -> Clearing {
        let known_pairs = self.known.namesakes(target);
        let mut survivors = self.survivors(&known_pairs);
        let mut draft = Draft::new(target, self.changeable(&known_pairs));
        let mut clearing = Clearing::default();
        for survivor in &survivors {
            detach(&mut draft, survivor, &known_pairs, &mut clearing.report);
        }
        let pairs = self.pairs(target);
        self.detach_strangers(&mut draft, &known_pairs, &pairs, &mut clearing.report);
        survivors.retain(|survivor| survivor.now.keyword == "EXTENSION");
        // An extension keeps its name when it moves, so that is seen without any record.
        for (id, on_target) in pairs.iter().filter(|(id, _)| self.covers(**id)) {
            if let (Some(now), Some(known)) = (self.source.get(*id), target.get(*on_target))
                && now.keyword == "EXTENSION"
                && !known_pairs.values().any(|known| known == on_target)
                && self.source.schema_name(now) != target.schema_name(known)
            {
                survivors.push(Survivor {
                    known,
                    now,
                    on_target: *on_target,
                });
            }
        }
        self.rename_all(&mut draft, &survivors, &known_pairs, &mut clearing.report);
        clearing.statements = draft.ddl();
        clearing
    }

    /// Detaches from the source's tables the partitions that only the target has. They stay, but
    /// their rows must not show in those tables, nor their bounds turn rows away.
    fn detach_strangers(
        &self,
        draft: &mut Draft,
        known_pairs: &BTreeMap<ObjectId, ObjectId>,
        pairs: &BTreeMap<ObjectId, ObjectId>,
        report: &mut Vec<String>,
    ) {
        let carried: BTreeSet<&ObjectId> = known_pairs.values().chain(pairs.values()).collect();
        let mut strangers = Vec::new();
        for (id, on_target) in pairs.iter().filter(|(id, _)| self.covers(**id)) {
            let is_whole = |table: &Record| table.relkind() == Some('p') && !table.brought;
            if self.source.get(*id).is_some_and(is_whole) {
                let partitions = draft.schema().children(*on_target);
                strangers.extend(
                    partitions
                        .filter(|table| !carried.contains(&table.id))
                        .cloned(),
                );
            }
        }
        for mut stranger in strangers {
            let name = draft.schema().name(stranger.id).unwrap_or_default();
            if let Def::Relation(relation) = &mut stranger.def
                && !(self.is_left_out)(&name)
            {
                relation.parents.clear();
                report.push(format!(
                    "detaching the table {name}, which only the target has"
                ));
                draft.put(stranger);
            }
        }
    }

    /// Drops and renames.
    pub fn follow(&self, target: &Schema) -> Clearing {
        let known_pairs = self.known.namesakes(target);
        let pairs = self.pairs(target);
        let survivors = self.survivors(&known_pairs);
        let doomed = self.doomed(&known_pairs, &pairs);
        let mut ours = self.changeable(&known_pairs);
        ours.extend(self.changeable(&pairs));
        let mut draft = Draft::new(target, ours);
        let mut clearing = Clearing::default();
        for survivor in &survivors {
            drop_columns(&mut draft, survivor, &mut clearing.report);
        }
        drop_all(&mut draft, target, &doomed, &mut clearing);
        draft.settle();
        self.rename_all(&mut draft, &survivors, &known_pairs, &mut clearing.report);
        clearing.statements = draft.ddl();
        clearing
    }

    fn survivor(&self, id: ObjectId, on_target: ObjectId) -> Option<Survivor<'_>> {
        let known = self.known.get(id)?;
        let now = self
            .source
            .get(id)
            .filter(|now| now.keyword == known.keyword)?;
        Some(Survivor {
            known,
            now,
            on_target,
        })
    }

    fn survivors(&self, known_pairs: &BTreeMap<ObjectId, ObjectId>) -> Vec<Survivor<'_>> {
        let covered = known_pairs.iter().filter(|(id, _)| self.covers(**id));
        covered
            .filter_map(|(id, on_target)| self.survivor(*id, *on_target))
            .collect()
    }

    /// The target's identities of the objects that the source has dropped.
    fn doomed(
        &self,
        known_pairs: &BTreeMap<ObjectId, ObjectId>,
        pairs: &BTreeMap<ObjectId, ObjectId>,
    ) -> BTreeSet<ObjectId> {
        let new_pairs = pairs.iter().filter(|(id, _)| !known_pairs.contains_key(id));
        let successors: BTreeMap<ObjectId, &Record> = new_pairs
            .filter_map(|(id, on_target)| Some((*on_target, self.source.get(*id)?)))
            .collect();
        let column_names = |record: &Record| {
            let columns = record.relation().into_iter().flat_map(Relation::live);
            Vec::from_iter(columns.map(|column| column.name.clone()))
        };
        let mut doomed = BTreeSet::new();
        for (id, on_target) in known_pairs.iter().filter(|(id, _)| self.covers(**id)) {
            let Some(known) = self.known.get(*id) else {
                continue;
            };
            // Most members of an extension have a record only at times.
            let is_unrecorded = known.is_member() && !known.is_always_recorded();
            // What the source has dropped and made again just like that is kept, and compared.
            let is_made_again = successors.get(on_target).is_some_and(|new| {
                new.keyword != "EXTENSION" && column_names(new) == column_names(known)
            });
            if self.survivor(*id, *on_target).is_none() && !is_unrecorded && !is_made_again {
                doomed.insert(*on_target);
            }
        }
        doomed
    }

    fn rename_all(
        &self,
        draft: &mut Draft,
        survivors: &[Survivor],
        known_pairs: &BTreeMap<ObjectId, ObjectId>,
        report: &mut Vec<String>,
    ) {
        let renamed: Vec<&Survivor> = survivors.iter().filter(|s| s.is_renamed()).collect();
        let leaving: BTreeSet<ObjectId> = renamed.iter().map(|s| s.on_target).collect();
        let mut wanted = Vec::new();
        let mut in_the_way = BTreeSet::new();
        for survivor in renamed {
            let Some(theirs) = draft.get(survivor.on_target).cloned() else {
                continue;
            };
            let schema = survivor.now.schema;
            let record = Record {
                name: survivor.now.name.clone(),
                suffix: survivor.now.suffix.clone(),
                schema: schema.map(|schema| self.schema_on_target(draft, schema, known_pairs)),
                ..theirs.clone()
            };
            match holder_of_name(draft.schema(), &record) {
                _ if record == theirs => continue,
                Some(holder) if !leaving.contains(&holder) => continue,
                holder => in_the_way.extend(holder),
            }
            // A table's indexes and sequences move with it.
            if record.name != theirs.name || record.whole().is_none() {
                let name = self.source.name(survivor.now.id).unwrap_or_default();
                report.push(format!(
                    "renaming {} to {name}",
                    draft.schema().label(&theirs)
                ));
            }
            wanted.push(record);
        }
        // Names can be passed round.
        for record in wanted
            .iter()
            .filter(|record| in_the_way.contains(&record.id))
        {
            if let Some(mut spare) = draft.get(record.id).cloned() {
                spare.name = format!("txferry_renaming_{}", spare.id);
                draft.put(spare);
            }
        }
        draft.settle();
        for record in wanted {
            draft.put(record);
        }
        for survivor in survivors {
            rename_within(draft, survivor, report);
        }
    }

    /// The target's identity of one of the source's schemas, which is made if need be.
    fn schema_on_target(
        &self,
        draft: &mut Draft,
        id: ObjectId,
        known_pairs: &BTreeMap<ObjectId, ObjectId>,
    ) -> ObjectId {
        if let Some(on_target) = known_pairs.get(&id) {
            return *on_target;
        }
        let schema = Record {
            id: ObjectId(id.0 | NOT_YET_MADE),
            keyword: "SCHEMA".to_owned(),
            name: self.source.name(id).unwrap_or_default(),
            ..Record::default()
        };
        let on_target =
            holder_of_name(draft.schema(), &schema).or(draft.get(schema.id).map(Record::id));
        on_target.unwrap_or_else(|| {
            let id = schema.id;
            draft.put(schema);
            id
        })
    }
}

/// Another object that has the name which `wanted` is to get.
fn holder_of_name(schema: &Schema, wanted: &Record) -> Option<ObjectId> {
    let is_in_pg_class = |record: &Record| {
        matches!(
            record.def,
            Def::Relation(_) | Def::Sequence(_) | Def::Index(_)
        )
    };
    let clashes = |other: &&Record| {
        let is_same_kind = (is_in_pg_class(other) && is_in_pg_class(wanted))
            || (&other.keyword, other.parent) == (&wanted.keyword, wanted.parent);
        other.id != wanted.id
            && (&other.name, &other.suffix, other.schema)
                == (&wanted.name, &wanted.suffix, wanted.schema)
            && is_same_kind
    };
    schema.records().find(clashes).map(Record::id)
}

/// Drops each of the target's objects `doomed`, but for those that a table or one of the target's
/// own still needs.
pub(super) fn drop_all(
    draft: &mut Draft,
    target: &Schema,
    doomed: &BTreeSet<ObjectId>,
    clearing: &mut Clearing,
) {
    for id in doomed {
        if draft.get(*id).is_some()
            && (draft.holds_a_table(*id, doomed) || draft.remove(*id).is_err())
        {
            clearing.leftovers.insert(*id);
        }
    }
    for record in doomed.iter().filter_map(|id| target.get(*id)) {
        let goes_with_whole = record.whole().is_some_and(|whole| doomed.contains(&whole));
        if draft.get(record.id).is_some() {
            clearing.leftovers.insert(record.id);
        } else if !goes_with_whole && !record.is_member() {
            clearing
                .report
                .push(format!("dropping {}", target.label(record)));
        }
    }
}

/// Takes from a table the parents that it has lost on the source.
fn detach(
    draft: &mut Draft,
    survivor: &Survivor,
    known_pairs: &BTreeMap<ObjectId, ObjectId>,
    report: &mut Vec<String>,
) {
    let Some(mut theirs) = draft.get(survivor.on_target).cloned() else {
        return;
    };
    let mut lost = survivor.known.parents().to_vec();
    lost.retain(|parent| !survivor.now.parents().contains(parent));
    let lost: Vec<&ObjectId> = lost.iter().filter_map(|id| known_pairs.get(id)).collect();
    if let Def::Relation(relation) = &mut theirs.def
        && relation.parents.iter().any(|parent| lost.contains(&parent))
    {
        relation.parents.retain(|parent| !lost.contains(&parent));
        report.push(format!("detaching {}", draft.schema().label(&theirs)));
        draft.put(theirs);
    }
}

/// Takes from a table the columns that it has lost on the source.
fn drop_columns(draft: &mut Draft, survivor: &Survivor, report: &mut Vec<String>) {
    let (Some(known), Some(now)) = (survivor.known.relation(), survivor.now.relation()) else {
        return;
    };
    let Some(mut theirs) = draft.get(survivor.on_target).cloned() else {
        return;
    };
    let table = draft.schema().name(theirs.id).unwrap_or_default();
    let Def::Relation(relation) = &mut theirs.def else {
        return;
    };
    let mut loses_a_column = false;
    for lost in known.live().filter(|old| now.column(old.attnum).is_none()) {
        let mut columns = relation.columns.iter_mut();
        if let Some(column) = columns.find(|column| !column.dropped && column.name == lost.name) {
            column.dropped = true;
            loses_a_column = true;
            report.push(format!("dropping the column {table}.{}", lost.name));
        }
    }
    if loses_a_column {
        draft.put(theirs);
        draft.remove_users(survivor.on_target);
    }
}

/// Follows an object's renamed columns or labels, and an extension's update.
fn rename_within(draft: &mut Draft, survivor: &Survivor, report: &mut Vec<String>) {
    let Some(mut theirs) = draft.get(survivor.on_target).cloned() else {
        return;
    };
    let before = theirs.clone();
    match (&mut theirs.def, &survivor.known.def, &survivor.now.def) {
        (Def::Relation(relation), Def::Relation(known), Def::Relation(now)) => {
            rename_columns(relation, known, now);
        }
        (
            Def::Enum { labels, .. },
            Def::Enum { labels: known, .. },
            Def::Enum { labels: now, .. },
        ) => {
            for (oid, label) in now {
                let former = known.iter().find(|known| known.0 == *oid);
                if labels.iter().all(|theirs| theirs.1 != *label)
                    && let Some((_, former)) = former
                    && let Some(theirs) = labels.iter_mut().find(|theirs| theirs.1 == *former)
                {
                    theirs.1.clone_from(label);
                }
            }
        }
        (
            Def::Extension { version, .. },
            Def::Extension { version: known, .. },
            Def::Extension { version: now, .. },
        ) if version == known => version.clone_from(now),
        _ => {}
    }
    if theirs != before {
        report.push(format!("altering {}", draft.schema().label(&theirs)));
        draft.put(theirs);
    }
}

fn rename_columns(theirs: &mut Relation, known: &Relation, now: &Relation) {
    let mut new_names: BTreeMap<&str, &str> = BTreeMap::new();
    for column in known.live() {
        if let Some(renamed) = now
            .column(column.attnum)
            .filter(|now| now.name != column.name)
        {
            new_names.insert(&column.name, &renamed.name);
        }
    }
    let is_taken = |name: &str| theirs.named(name).is_some() && !new_names.contains_key(name);
    if new_names.values().any(|name| is_taken(name)) {
        return;
    }
    for column in theirs.columns.iter_mut().filter(|column| !column.dropped) {
        if let Some(name) = new_names.get(column.name.as_str()) {
            column.name = (*name).to_owned();
        }
    }
}
