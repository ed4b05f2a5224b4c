//! Makes the schema of a target that has followed no commands equal to the source's.
//!
//! The target's own catalog says what it has, so it does not matter how it got there: by a first
//! copy that was cut short, from a backup, or by someone's hand. There are three steps, and the
//! caller reads the target again after each that has any DDL.
//!
//! 1. [`Reconciler::loosen`] and then [`Reconciler::follow`] detach, rename and drop what the source
//!    has, as far as the stored records tell.
//! 2. [`Reconciler::complete`] matches the rest by name, and alters, remakes or makes it.
//! 3. [`Reconciler::drop_leftovers`] drops what the first step could not, since a table needed it.
//!
//! An object that neither the source nor the stored records have is the target's own. It is never
//! dropped, nor is anything that it depends on.

mod adopt;
mod draft;
mod follow;

use std::collections::{BTreeMap, BTreeSet};

use txferry_core::{Error, ObjectId, Result};

use self::adopt::Fit;
use self::draft::Draft;
use crate::advance::Delta;
use crate::record::Def;
use crate::render::{self, Gap};
use crate::{Ddl, FirstCopy, Record, Schema};

pub struct Reconciler<'a> {
    /// What the target should have.
    pub source: &'a Schema,
    /// The source's records when the target last followed it.
    pub known: &'a Schema,
    /// The objects to reconcile, if not all. The target is trusted to have the rest of `known`.
    pub only: Option<&'a BTreeSet<ObjectId>>,
    /// Whether the target's object may be taken over, if it has the name of one that is not known.
    pub adopts: &'a dyn Fn(ObjectId) -> bool,
    /// Whether the source has an object of this name that `source` lacks, such as a skipped one.
    pub is_left_out: &'a dyn Fn(&str) -> bool,
}

/// The DDL of the first or the last step.
#[derive(Default)]
pub struct Clearing {
    pub statements: Vec<Ddl>,
    /// What it does, in words.
    pub report: Vec<String>,
    /// The target's identities of the objects that are left to drop.
    pub leftovers: BTreeSet<ObjectId>,
}

/// The DDL of the second step.
pub struct Completion {
    /// Drops what cannot be altered into the source's, to be made again.
    pub drops: Vec<Ddl>,
    /// What the step does, in words.
    pub report: Vec<String>,
    gap: Gap,
}

impl Completion {
    /// That of a target which has nothing of the schema.
    pub fn from_nothing(schema: &Schema) -> Self {
        Self {
            drops: Vec::new(),
            report: Vec::new(),
            gap: Gap::whole(schema),
        }
    }

    /// The rest of the DDL, in the stages of a first copy.
    pub fn in_stages(&self) -> FirstCopy {
        render::first_copy(&self.gap)
    }

    /// The rest of the DDL, for one transaction.
    pub fn at_once(&self) -> Vec<Ddl> {
        self.gap.at_once()
    }

    /// Leaves out the constraints that an empty table could not satisfy.
    pub fn leave_empty(&mut self, table: ObjectId) {
        self.gap.after.set_needs_sync(table, true);
        let constraints = self.gap.after.suspendable(table);
        self.gap.delta.touched.extend(constraints);
    }

    /// The objects that the target has and keeps, under the source's identities.
    pub fn kept(&self) -> &Schema {
        &self.gap.before
    }

    /// The source's objects, with only those of their indexes, constraints and triggers that the
    /// target has and keeps.
    pub fn standing(&self) -> Schema {
        let is_late = |record: &&Record| {
            (record.parent.is_some() || record.keyword == "EVENT TRIGGER")
                && self.gap.before.get(record.id).is_none()
        };
        let late = self.gap.after.records().filter(is_late);
        self.gap.after.without(&late.map(Record::id).collect())
    }

    /// The kept tables whose rows the DDL may change or delete.
    pub fn altered_tables(&self) -> BTreeSet<ObjectId> {
        let Gap { before, after, .. } = &self.gap;
        let touched = self.gap.delta.touched.iter();
        touched
            .filter_map(|id| after.get(*id))
            .filter(|record| record.relation().is_some() || record.index().is_some())
            .flat_map(|record| after.tables_bound_by(record))
            .filter(|table| before.get(*table).is_some())
            .collect()
    }
}

impl Reconciler<'_> {
    fn covers(&self, id: ObjectId) -> bool {
        self.only.is_none_or(|only| only.contains(&id))
    }

    /// For each of the source's objects that the target has, its identity there.
    fn pairs(&self, target: &Schema) -> BTreeMap<ObjectId, ObjectId> {
        let mut pairs = self.source.namesakes(target);
        // Any database may have a schema or an extension already, and a first copy uses those too.
        let may_take = |record: &Record| {
            self.known.get(record.id).is_some()
                || (self.adopts)(record.id)
                || self.source.is_shared(record)
                || self.source.extension_of(record).is_some()
                || matches!(record.keyword.as_str(), "SCHEMA" | "EXTENSION")
        };
        pairs.retain(|id, _| self.source.get(*id).is_some_and(may_take));
        let keys = Vec::from_iter(self.renamed_keys(target, &pairs));
        pairs.extend(keys);
        pairs
    }

    /// The primary keys that the target has under another name, since a table can have only one.
    fn renamed_keys<'s>(
        &'s self,
        target: &'s Schema,
        pairs: &'s BTreeMap<ObjectId, ObjectId>,
    ) -> impl Iterator<Item = (ObjectId, ObjectId)> {
        let is_key = |part: &&Record| {
            part.index()
                .is_some_and(|index| index.constraint == Some('p'))
        };
        let unpaired = self
            .source
            .records()
            .filter(is_key)
            .filter(|key| !pairs.contains_key(&key.id));
        unpaired.filter_map(move |ours| {
            let theirs = target.parts(*pairs.get(&ours.parent?)?).find(is_key)?;
            let is_free = !pairs.values().any(|paired| *paired == theirs.id);
            (is_free && adopt::fit(self.source, ours, theirs) == Fit::Alter)
                .then_some((ours.id, theirs.id))
        })
    }

    /// The target's identities of the paired objects that may be changed.
    fn changeable(&self, pairs: &BTreeMap<ObjectId, ObjectId>) -> BTreeSet<ObjectId> {
        let covered = pairs.iter().filter(|(id, _)| self.covers(**id));
        covered.map(|(_, theirs)| *theirs).collect()
    }

    pub fn complete(&self, target: &Schema) -> Result<Completion> {
        let pairs = self.pairs(target);
        let equal = self.source.equal_objects(target);
        let differing = |id: &ObjectId| self.covers(*id) && !equal.contains(id);
        let mut draft = Draft::new(target, self.changeable(&pairs));
        for (id, theirs) in &pairs {
            let (Some(ours), Some(theirs)) = (self.source.get(*id), target.get(*theirs)) else {
                continue;
            };
            if differing(id) {
                self.make_way(&mut draft, ours, theirs, &pairs)?;
            } else if self.only.is_none() && ours.keyword == "EVENT TRIGGER" {
                // A copy makes these last, so that they do not see its DDL.
                let _stays_if_needed = draft.remove(theirs.id);
            }
        }

        let mut gap = Gap {
            before: Schema::empty(self.source.settings.clone()),
            after: self.source.clone(),
            delta: Delta::default(),
            disposable: None,
        };
        let mut disposable = BTreeSet::new();
        let mut report = Vec::new();
        for ours in self.source.records() {
            if !self.covers(ours.id) {
                gap.before.insert(ours.clone());
                continue;
            }
            let paired = pairs.get(&ours.id);
            let theirs = paired.and_then(|id| draft.get(*id));
            let is_equal = equal.contains(&ours.id);
            let kept = match theirs {
                Some(_) if is_equal => Some(ours.clone()),
                Some(theirs) if self.is_left_to_script(ours, theirs, target) => None,
                Some(theirs) => Some(adopt::as_kept(self.source, ours, theirs, &pairs)),
                None => None,
            };
            if theirs.is_some_and(|theirs| !adopt::has_own_columns(ours, theirs)) {
                disposable.insert(ours.id);
            }
            if kept.as_ref() != Some(ours) {
                gap.delta.touched.insert(ours.id);
                let verb = match (paired, &kept) {
                    (None, _) => "making",
                    (Some(_), None) => "remaking",
                    (Some(_), Some(_)) => "altering",
                };
                if !is_equal && !ours.untouched {
                    report.push((ours.id, format!("{verb} {}", self.source.label(ours))));
                }
            }
            if let Some(kept) = kept {
                gap.before.insert(kept);
            }
        }
        disposable.retain(|id| gap.before.get(*id).is_some());
        gap.disposable = Some(disposable);
        // An object can differ in what only the target has, and then nothing is done to it.
        let changed = gap.changed_objects();
        gap.delta
            .touched
            .retain(|id| changed.contains(id) || gap.before.get(*id).is_none());
        report.retain(|(id, _)| changed.contains(id));
        Ok(Completion {
            drops: draft.ddl(),
            report: report.into_iter().map(|(_, line)| line).collect(),
            gap,
        })
    }

    /// The statements that make a member of an extension also take over one that exists. Only a
    /// table of the same version can be altered like any other.
    fn is_left_to_script(&self, ours: &Record, theirs: &Record, target: &Schema) -> bool {
        let version = |schema: &Schema, member: &Record| match &schema.extension_of(member)?.def {
            Def::Extension { version, .. } => Some(version.clone()),
            _ => None,
        };
        let is_like_any_table =
            ours.table().is_some() && version(self.source, ours) == version(target, theirs);
        ours.is_member() && theirs.is_member() && !is_like_any_table
    }

    /// Drops what stands between the target's object and the source's.
    fn make_way(
        &self,
        draft: &mut Draft,
        ours: &Record,
        theirs: &Record,
        pairs: &BTreeMap<ObjectId, ObjectId>,
    ) -> Result<()> {
        if self.source.extension_of(ours).is_some() && ours.parent.is_none() {
            return Ok(());
        }
        let fit = adopt::fit(self.source, ours, theirs);
        if matches!(fit, Fit::Alter | Fit::Reorder) && adopt::is_retyped(ours, theirs) {
            draft.remove_users(theirs.id);
            draft.remove_incomplete_indexes(theirs.id);
        }
        if fit == Fit::Alter {
            return Ok(());
        }
        let removed = match self.own_column_among(draft, theirs.id, pairs) {
            Some(table) => Err(format!("a column of {table}")),
            None => draft.remove(theirs.id),
        };
        match removed {
            Err(own) if fit == Fit::Remake => {
                let name = self.source.name(ours.id).unwrap_or_default();
                let message = format!(
                    "{} must be dropped and made again on the target, which would drop {own} too",
                    self.source.label(ours)
                );
                let help = format!(
                    "drop that on the target and run again, or go on without the object: \
                     `txferry skip {name}`"
                );
                Err(Error::failed(message).with_help(help).about(name))
            }
            _ => Ok(()),
        }
    }

    /// A table that would go with the target's object `id`, and has a column of the target's own.
    fn own_column_among(
        &self,
        draft: &Draft,
        id: ObjectId,
        pairs: &BTreeMap<ObjectId, ObjectId>,
    ) -> Option<String> {
        let going = draft.dependents(id);
        let tables = going.iter().filter_map(|id| draft.get(*id));
        let mut tables = tables.filter(|theirs| theirs.table().is_some());
        tables.find_map(|theirs| {
            let (ours, _) = pairs.iter().find(|(_, paired)| **paired == theirs.id)?;
            let has_own = adopt::has_own_columns(self.source.get(*ours)?, theirs);
            self.source.name(*ours).filter(|_| has_own)
        })
    }

    /// What only the target has, in words.
    pub fn own_objects(&self, target: &Schema) -> Vec<String> {
        let pairs = self.pairs(target);
        let paired: BTreeMap<ObjectId, ObjectId> = pairs
            .iter()
            .map(|(ours, theirs)| (*theirs, *ours))
            .collect();
        let in_scope = Schema::new(target.records().cloned(), (*self.source.settings).clone());
        let mut own = Vec::new();
        for theirs in in_scope.records() {
            if let Some(ours) = paired.get(&theirs.id).and_then(|id| self.source.get(*id)) {
                let table = target.name(theirs.id).unwrap_or_default();
                let columns = adopt::own_columns(ours, theirs);
                own.extend(columns.map(|column| format!("the column {table}.{column}")));
            } else if target.extension_of(theirs).is_none()
                && !(self.is_left_out)(&target.name(theirs.id).unwrap_or_default())
                && theirs
                    .whole()
                    .is_none_or(|whole| paired.contains_key(&whole))
            {
                own.push(target.label(theirs));
            }
        }
        own
    }

    /// Drops those of the first step's leftovers that nothing needs any more.
    pub fn drop_leftovers(&self, target: &Schema, leftovers: &BTreeSet<ObjectId>) -> Clearing {
        let mut doomed = leftovers.clone();
        for theirs in self.source.namesakes(target).values() {
            doomed.remove(theirs);
        }
        let mut draft = Draft::new(target, doomed.clone());
        let mut clearing = Clearing::default();
        follow::drop_all(&mut draft, target, &doomed, &mut clearing);
        clearing.statements = draft.ddl();
        clearing
    }
}
