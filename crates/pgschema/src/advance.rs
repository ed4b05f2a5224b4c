//! Moves a [`Schema`] past one command, without rendering anything.
//!
//! The source does some things without a word: it rebuilds indexes, constraints and statistics
//! objects under new OIDs (ALTER TYPE, REINDEX CONCURRENTLY), and removes identity sequences and
//! cloned triggers. The target does the same when it runs the rest of the command, so here they are
//! only noticed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use txferry_core::{ObjectId, ObjectPath};

use crate::record::{Def, Refresh, Sent};
use crate::{Change, Record, Schema, Settings};

/// What a command did to a [`Schema`].
#[derive(Debug, Default)]
pub(crate) struct Delta {
    /// Every record that may have come, gone or changed.
    pub touched: BTreeSet<ObjectId>,
    /// The record that each change turned out to be about.
    pub subjects: Vec<ObjectId>,
    /// The former identity of each object that was rebuilt.
    pub rebuilt: BTreeMap<ObjectId, ObjectId>,
    /// The source's own name for each dropped object.
    pub identities: BTreeMap<ObjectId, String>,
    pub reloaded: BTreeSet<ObjectId>,
    pub refreshed: BTreeMap<ObjectId, Refresh>,
    /// Records that were completed from the known ones.
    pub patched: BTreeSet<ObjectId>,
    /// Records that an extension's script changed.
    pub scripted: BTreeSet<ObjectId>,
    /// The extension that each of these has left.
    pub departed: BTreeMap<ObjectId, String>,
    pub warnings: Vec<String>,
}

impl Delta {
    pub fn former(&self, id: ObjectId) -> ObjectId {
        self.rebuilt.get(&id).copied().unwrap_or(id)
    }
}

impl Schema {
    /// Keeps the records that are in scope, and those that they need.
    pub fn new(records: impl IntoIterator<Item = Record>, settings: Settings) -> Schema {
        let mut schema = Schema::empty(Arc::new(settings));
        for record in records {
            schema.insert(Record {
                sent: Sent::Changed,
                ..record
            });
        }
        schema.apply_scope(&mut Delta::default());
        schema
    }

    pub(crate) fn advance(&mut self, changes: &[Change]) -> Delta {
        let mut delta = Delta {
            subjects: changes.iter().map(Change::id).collect(),
            ..Delta::default()
        };
        let mut puts = Vec::new();
        for (at, change) in changes.iter().enumerate() {
            match change {
                Change::Put { record, reloaded } => puts.push((record, *reloaded)),
                Change::Drop {
                    id,
                    identity,
                    index,
                } => {
                    let named = || {
                        index
                            .as_ref()
                            .and_then(|(schema, name)| self.index_named(schema, name))
                    };
                    let id = self.get(*id).or_else(named).map_or(*id, Record::id);
                    delta.subjects[at] = id;
                    delta.identities.insert(id, identity.clone());
                }
            }
        }
        for id in delta.identities.keys().copied().collect::<Vec<_>>() {
            self.forget(id, &mut delta);
        }
        self.find_rebuilt(&puts, &mut delta);
        for (record, reloaded) in &puts {
            self.put(record, *reloaded, &mut delta);
        }
        for (record, _) in &puts {
            self.respell(record);
            self.forget_vanished_parts(record.id, &mut delta);
        }
        self.apply_scope(&mut delta);
        delta.reloaded.retain(|table| {
            self.get(*table)
                .is_some_and(|record| record.table().is_some())
        });
        delta
    }

    /// The name of an index that has been sent again, if it is unknown although its table is carried.
    pub fn unseen_index<'a>(&self, sent: &'a Record) -> Option<&'a str> {
        let is_news = sent.sent == Sent::Again && !sent.is_member() && self.get(sent.id).is_none();
        let table = self.get(sent.parent.filter(|_| is_news && sent.index().is_some())?)?;
        (!table.brought).then_some(&sent.name)
    }

    /// The name of a table that has been sent again, if it is unknown although it is in scope.
    pub fn unseen_table(&self, sent: &Record) -> Option<ObjectPath> {
        let is_news = sent.sent == Sent::Again && !sent.is_member() && self.get(sent.id).is_none();
        if !is_news || !sent.table()?.logged {
            return None;
        }
        let path = ObjectPath::table(self.schema_name(sent)?, &sent.name);
        self.settings.scope.contains(&path).then_some(path)
    }

    fn index_named(&self, schema: &str, name: &str) -> Option<&Record> {
        self.records().find(|known| {
            known.name == name && known.index().is_some() && self.schema_name(known) == Some(schema)
        })
    }

    /// Removes a record, with those that cannot outlive it.
    pub(crate) fn forget(&mut self, id: ObjectId, delta: &mut Delta) {
        if self.get(id).is_none() {
            return;
        }
        self.remove(id);
        delta.touched.insert(id);
        let bound = |other: &&Record| {
            other.parent == Some(id)
                || other.keyword == "EVENT TRIGGER"
                || other.extension == Some(id)
        };
        for other in self
            .referrers(id)
            .filter(bound)
            .map(Record::id)
            .collect::<Vec<_>>()
        {
            self.forget(other, delta);
        }
    }

    fn put(&mut self, sent: &Record, reloaded: bool, delta: &mut Delta) {
        let id = sent.id;
        let is_anew = delta.rebuilt.contains_key(&id) && !sent.unprinted;
        let mut record = match self.get(id).filter(|_| !is_anew) {
            Some(known) => {
                let (merged, patched) = sent.merge(known);
                if patched {
                    delta.patched.insert(id);
                }
                merged
            }
            None if sent.sent == Sent::Again && self.get(id).is_none() => return,
            // The object is out of scope, or whoever held the lock has dropped it.
            None if sent.unprinted => return,
            None if sent.untouched && sent.sent == Sent::Scripted && !sent.is_always_recorded() => {
                return;
            }
            None => sent.clone(),
        };
        if sent.sent == Sent::Scripted {
            delta.scripted.insert(id);
        }
        if let Some(extension) = record.former_extension.take() {
            delta.departed.insert(id, extension);
        }
        record.sent = Sent::Changed;
        record.commented = None;
        record.names.clear();
        record.outdated = false;
        record.written_labels = None;
        match &mut record.def {
            Def::Relation(relation) => {
                if let Some(refresh) = relation.refresh.take() {
                    delta.refreshed.insert(id, refresh);
                }
            }
            Def::Index(index) => index.siblings.clear(),
            Def::Enum { grew, .. } => *grew = false,
            _ => {}
        }
        if reloaded {
            delta.reloaded.insert(id);
        }
        delta.touched.insert(id);
        self.insert(record);
    }

    /// Gives known parts the identities under which the source has rebuilt them.
    fn find_rebuilt(&mut self, puts: &[(&Record, bool)], delta: &mut Delta) {
        let sent: BTreeSet<ObjectId> = puts.iter().map(|(record, _)| record.id).collect();
        // An index moves to another schema with its table.
        let by_name = |new: &Record, old: &Record| {
            new.name == old.name && (new.schema == old.schema || new.index().is_some())
        };
        let by_origin = |new: &Record, old: &Record| new.from.is_some() && new.from == old.from;
        let by_absence = |new: &Record, old: &Record| {
            new.index().zip(old.index()).is_some_and(|(index, known)| {
                index.shape == known.shape
                    && !index.siblings.is_empty()
                    && !index.siblings.contains(&old.name)
            })
        };
        for rule in [by_name, by_origin, by_absence] {
            // A partition's index is recognised only after its parent's.
            loop {
                let found = delta.rebuilt.len();
                for (new, _) in puts
                    .iter()
                    .filter(|(record, _)| record.sent != Sent::Context)
                {
                    let Some(table) = new.parent.filter(|_| self.get(new.id).is_none()) else {
                        continue;
                    };
                    let alike = |old: &&Record| {
                        std::mem::discriminant(&old.def) == std::mem::discriminant(&new.def)
                    };
                    let mut parts = self
                        .parts(table)
                        .filter(|old| old.keyword == new.keyword)
                        .filter(alike);
                    let old = parts
                        .find(|old| !sent.contains(&old.id) && rule(new, old))
                        .map(Record::id);
                    drop(parts);
                    if let Some(old) = old {
                        self.renumber(old, new.id, delta);
                    }
                }
                if delta.rebuilt.len() == found {
                    break;
                }
            }
        }
    }

    fn renumber(&mut self, old: ObjectId, new: ObjectId, delta: &mut Delta) {
        let affected: Vec<Record> = self
            .get(old)
            .into_iter()
            .chain(self.referrers(old))
            .cloned()
            .collect();
        self.remove(old);
        for mut record in affected {
            let ids = std::iter::once(&mut record.id)
                .chain(&mut record.needs)
                .chain(&mut record.uses);
            for id in ids.chain(&mut record.from) {
                if *id == old {
                    *id = new;
                }
            }
            delta.touched.insert(record.id);
            self.insert(record);
        }
        delta.touched.insert(old);
        delta.rebuilt.insert(new, old);
    }

    fn forget_vanished_parts(&mut self, table: ObjectId, delta: &mut Delta) {
        let Some(relation) = self.get(table).and_then(Record::relation) else {
            return;
        };
        let is_identity = |attnum| {
            relation
                .column(attnum)
                .is_some_and(|column| column.identity.is_some())
        };
        let detached = relation.parents.is_empty();
        let mut vanished = Vec::new();
        for other in self.referrers(table) {
            let sequence = other
                .sequence()
                .filter(|sequence| sequence.identity)
                .and_then(|sequence| sequence.owned_by);
            // One command can drop a column's identity and add another.
            let replaced = || {
                let twin = |new: &Record| {
                    new.id != other.id
                        && new
                            .sequence()
                            .is_some_and(|s| s.identity && s.owned_by == sequence)
                };
                !delta.touched.contains(&other.id) && self.referrers(table).any(twin)
            };
            if sequence.is_some_and(|(owner, attnum)| {
                owner == table && (!is_identity(attnum) || replaced())
            }) {
                vanished.push(other.id);
            } else if detached
                && other.parent == Some(table)
                && other.hook().is_some()
                && other.from.is_some()
            {
                vanished.extend(
                    self.closure(other.id, |hook| self.referrers(hook.id).collect())
                        .into_iter()
                        .map(Record::id),
                );
            }
        }
        for id in vanished {
            self.forget(id, delta);
        }
    }
}
