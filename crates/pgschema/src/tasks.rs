//! Schema changes as the nullifier sees them.
//!
//! A task must name all that its SQL needs and reads. When in doubt it claims more, which only
//! costs a removal.

use std::collections::BTreeSet;

use txferry_core::ObjectId;
use txferry_core::nullify::objects::{ANYTHING, Op, Task};

use crate::advance::Delta;
use crate::record::{Attribute, Def, Relation, Sent};
use crate::{Change, Record, Schema};

impl Schema {
    /// One task for each change of a command. Moves the schema past the command, so call it on a
    /// scratch clone.
    pub fn tasks(&mut self, changes: &[Change]) -> Vec<Task> {
        let before = self.clone();
        let delta = self.advance(changes);
        for (new, old) in &delta.rebuilt {
            self.first_ids.insert_mut(*new, self.first_id(*old));
        }
        let tasks = changes.iter().zip(&delta.subjects).map(|(change, id)| {
            let mut task = self.task(&before, &delta, change, *id);
            task.object = self.first_id(task.object);
            for id in &mut task.needs {
                *id = self.first_id(*id);
            }
            task
        });
        tasks.collect()
    }

    fn first_id(&self, id: ObjectId) -> ObjectId {
        self.first_ids.get(&id).copied().unwrap_or(id)
    }

    fn task(&self, before: &Schema, delta: &Delta, change: &Change, id: ObjectId) -> Task {
        let old = before.get(delta.former(id));
        let new = self.get(id);
        let context = matches!(change, Change::Put { record, .. } if record.sent == Sent::Context);
        let reloaded = delta.reloaded.contains(&id);
        let refreshed = delta.refreshed.contains_key(&id);
        let op = match (old, new) {
            (Some(_), None) => Op::Drop,
            // Whether the target gets it here depends on which other changes survive.
            (_, Some(_)) if context => Op::Alter { merges: false },
            // The target may have it already, so a later drop is needed in any case.
            (None, Some(new))
                if self.extension_of(new).is_some() || delta.departed.contains_key(&id) =>
            {
                Op::Alter { merges: false }
            }
            (_, Some(_))
                if delta.scripted.contains(&id)
                    && self.get(id).is_some_and(|new| new.keyword != "EXTENSION") =>
            {
                Op::Alter { merges: false }
            }
            (None, Some(_)) => Op::Create,
            (Some(_), Some(_)) if refreshed => Op::Append,
            (Some(old), Some(new)) if reloaded || !old.same_state(new) => Op::Alter {
                merges: !reloaded
                    && !delta.patched.contains(&id)
                    && !new.renames_a_label_of(old)
                    && self.merges(old, new),
            },
            // Unchanged or out of scope: a task that stands in nobody's way.
            _ => return Task::new(Op::Write, id),
        };
        let (schema, record) = new
            .map(|new| (self, new))
            .or(old.map(|old| (before, old)))
            .expect("matched above");
        let table = record
            .parent
            .and_then(|parent| schema.get(parent).or(before.get(parent)));
        let mut needs: BTreeSet<ObjectId> = old
            .into_iter()
            .chain(new)
            .flat_map(Record::references)
            .collect();
        let mut reads = BTreeSet::new();
        if let Some(new) = new {
            needs.extend(self.link_needs(old, new));
            reads.extend(self.reads(old, new, reloaded, refreshed));
        }
        if old.is_some_and(|old| {
            !old.parents().is_empty() && new.is_some_and(|new| new.parents().is_empty())
        }) {
            reads.extend(before.sync_reads(id));
        }
        Task {
            op,
            object: id,
            ancestors: record
                .parent
                .into_iter()
                .chain(table.unwrap_or(record).schema)
                .collect(),
            needs: needs.into_iter().collect(),
            reads: reads.into_iter().collect(),
        }
    }

    /// A table joins a parent only with the parent's checks, and keeps an identity index only while
    /// that exists.
    fn link_needs(&self, old: Option<&Record>, new: &Record) -> Vec<ObjectId> {
        let joins = new.parents() != old.map_or(&[][..], Record::parents);
        let needed = |part: &&Record| {
            (joins && part.check().is_some_and(|check| check.inherited > 0))
                || part.index().is_some_and(|i| i.identity)
        };
        if new.relation().is_none() {
            return Vec::new();
        }
        self.parts(new.id).filter(needed).map(Record::id).collect()
    }

    /// The tables whose rows decide whether the change succeeds, or what it yields.
    fn reads(
        &self,
        old: Option<&Record>,
        new: &Record,
        reloaded: bool,
        refreshed: bool,
    ) -> Vec<ObjectId> {
        let family = |table: ObjectId| self.family(table).into_iter().map(Record::id);
        let mut tables: Vec<ObjectId> = Vec::new();
        let mut anything = false;
        match &new.def {
            Def::Relation(relation) if relation.relkind == 'm' => {
                if relation.populated && (refreshed || old.is_none()) {
                    let inside = |record: &Record| {
                        let opaque =
                            record.id != new.id && record.relkind().is_some_and(|kind| kind != 'v');
                        record
                            .needs
                            .iter()
                            .filter(|_| !opaque)
                            .filter_map(|id| self.get(*id))
                            .collect()
                    };
                    let used = self.closure(new.id, inside);
                    anything = used.iter().any(|record| self.hides_reads(record));
                    tables.extend(
                        used.iter()
                            .skip(1)
                            .filter(|record| record.relation().is_some())
                            .map(|r| r.id),
                    );
                }
            }
            Def::Relation(relation) => {
                let former = old.and_then(Record::relation);
                if relation.parents != former.map_or(&[][..], |former| &former.parents) {
                    tables.extend(&relation.parents);
                    tables.extend(self.sync_reads(new.id));
                }
                if reloaded {
                    return tables.into_iter().chain(self.sync_reads(new.id)).collect();
                }
                if former.is_some_and(|former| scans(former, relation)) {
                    tables.push(new.id);
                    tables.extend(self.sync_reads(new.id));
                }
            }
            Def::Index(_) | Def::Check(_) | Def::ForeignKey(_) => {
                let on_domain = new
                    .parent
                    .and_then(|id| self.get(id))
                    .is_some_and(|whole| whole.keyword == "DOMAIN");
                let calls = || {
                    new.needs
                        .iter()
                        .filter_map(|id| self.get(*id))
                        .any(|need| need.keyword == "ROUTINE")
                };
                anything = on_domain || calls();
                tables.extend(
                    new.parent
                        .into_iter()
                        .chain(new.foreign_key().map(|key| key.table)),
                );
            }
            // A script may read any table.
            Def::Extension { .. } => anything = old.is_some(),
            _ => {
                anything =
                    new.keyword == "DOMAIN" && old.is_some_and(|old| old.clauses != new.clauses)
            }
        }
        let mut reads: Vec<ObjectId> = tables.into_iter().flat_map(family).collect();
        if anything {
            reads.push(ANYTHING);
        }
        reads
    }

    fn hides_reads(&self, record: &Record) -> bool {
        matches!(
            record.keyword.as_str(),
            "ROUTINE" | "OPERATOR" | "FOREIGN TABLE" | "EXTENSION"
        ) || record
            .relation()
            .is_some_and(|relation| relation.row_security)
    }

    /// Whether the change leaves no mark that a later record could not account for.
    fn merges(&self, old: &Record, new: &Record) -> bool {
        // A rename can take other objects into or out of a narrow scope.
        let may_rename = self.settings.scope.is_everything()
            || (old.name == new.name && old.schema == new.schema);
        let same = match (&old.def, &new.def) {
            (Def::Schema, Def::Schema) => true,
            (Def::Relation(former), Def::Relation(relation))
                if matches!(relation.relkind, 'r' | 'v') =>
            {
                let alone =
                    |relation: &Relation| relation.parents.is_empty() && relation.of_type.is_none();
                let plain = |column: &Attribute| match former.column(column.attnum) {
                    Some(known) => {
                        known.comment == column.comment && known.identity == column.identity
                    }
                    None => column.missing.is_none() && column.identity.is_none(),
                };
                alone(former)
                    && alone(relation)
                    && self.children(new.id).next().is_none()
                    && !scans(former, relation)
                    && (former.unlogged, former.identity, &former.key)
                        == (relation.unlogged, relation.identity, &relation.key)
                    && relation.live().all(plain)
                    && (relation.relkind == 'r' || former.query == relation.query)
            }
            _ => false,
        };
        same && may_rename
            && old.extension.or(new.extension).is_none()
            && old.comment == new.comment
    }
}

/// Whether the change looks at the table's rows.
fn scans(old: &Relation, new: &Relation) -> bool {
    let looks = |column: &Attribute| match old.column(column.attnum) {
        Some(known) => {
            known.type_key != column.type_key
                || (column.not_null.is_some() && known.not_null != column.not_null)
                || (known.generated.or(column.generated).is_some()
                    && known.expression_oid != column.expression_oid)
        }
        None => {
            column.generated.is_some() || (column.not_null.is_some() && column.missing.is_none())
        }
    };
    new.is_table() && (old.parents != new.parents || new.live().any(looks))
}
