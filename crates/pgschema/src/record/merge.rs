//! Completes a record from the one before it.
//!
//! A trigger reads the catalogs under its transaction's snapshot, and holds no lock against every
//! other change. So what is absent from a record has not been dropped, and what is in it may be
//! outdated.

use serde::{Deserialize, Serialize};

use super::{Attribute, Def, Record, Relation, Sent};

/// How many replaced versions of a catalog row are remembered.
const STAMPS_KEPT: usize = 6;

/// Versions of one catalog row, newest first.
///
/// A command can see a row that another transaction is replacing, or has replaced since a
/// REPEATABLE READ snapshot. If that transaction commits first, the row arrives with a stamp that
/// is known to be old, and is not believed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stamps(Vec<i32>);

impl Stamps {
    fn is_behind(&self, known: &Stamps) -> bool {
        self.0
            .first()
            .is_some_and(|stamp| known.0.iter().skip(1).any(|old| old == stamp))
    }

    fn follow(&mut self, known: &Stamps) {
        let newest = self.0.first().copied();
        self.0.truncate(1);
        self.0.extend(
            known
                .0
                .iter()
                .filter(|stamp| Some(**stamp) != newest)
                .take(STAMPS_KEPT),
        );
    }
}

impl Record {
    /// The object's state once this record follows `older`. What the command could not see, or saw
    /// in an outdated version, is taken from `older`.
    #[must_use]
    pub fn merged(&self, older: &Record) -> Record {
        self.merge(older).0
    }

    /// As [`Record::merged`], and whether a catalog row of `older` had to stand in.
    pub(crate) fn merge(&self, older: &Record) -> (Record, bool) {
        // A user mapping never changes unseen, and the stored record lacks its values, so they
        // would all be set again.
        if self.sent == Sent::Context || (self.sent == Sent::Again && self.def == Def::UserMapping)
        {
            return (older.clone(), false);
        }
        if self.unprinted {
            return (self.printed_as(older).merge(older).0, true);
        }
        let mut behind = self.stamps.is_behind(&older.stamps);
        let mut merged = if behind { older.clone() } else { self.clone() };
        merged.stamps.follow(&older.stamps);
        // The stamps tell only of the last few versions, and of none before a copy.
        if std::mem::take(&mut merged.outdated) {
            merged.stamps = older.stamps.clone();
            merged.name.clone_from(&older.name);
            merged.schema = older.schema;
            merged.schema_name.clone_from(&older.schema_name);
            merged.owner.clone_from(&older.owner);
            merged.acl.clone_from(&older.acl);
            merged.storage.clone_from(&older.storage);
        }
        merged.brought = older.brought;
        // Under an old snapshot, a COMMENT sees former comments on the other columns.
        let commented = |attnum| {
            self.sent == Sent::Commented && self.commented.is_none_or(|named| named == attnum)
        };
        merged.comment = if commented(0) {
            self.comment.clone()
        } else {
            older.comment.clone()
        };
        match (&mut merged.def, &self.def, &older.def) {
            (Def::Relation(relation), Def::Relation(new), Def::Relation(old)) => {
                let (columns, outdated) = merge_columns(new, old, commented);
                (relation.columns, relation.refresh) = (columns, new.refresh.clone());
                let parents_unseen = relation.parents.is_empty()
                    && relation.live().any(|column| column.inherited > 0);
                behind |= outdated || parents_unseen || relation.key_unseen;
                if parents_unseen {
                    relation.parents.clone_from(&old.parents);
                }
                // An old snapshot can hide a detach in the table's own row, and show it in the
                // columns.
                let inherits = |table: &Relation| table.live().any(|column| column.inherited > 0);
                if new.parents.is_empty() && inherits(old) && !inherits(relation) {
                    (relation.parents, relation.bound) = (Vec::new(), None);
                }
                if std::mem::take(&mut relation.key_unseen) {
                    (relation.key, relation.identity) = (old.key.clone(), old.identity);
                    relation.full_for_nothing = old.full_for_nothing;
                }
            }
            (
                Def::Enum { labels, .. },
                Def::Enum { labels: new, .. },
                Def::Enum { labels: old, .. },
            ) => {
                // Each label has a row of its own, which another transaction may have renamed.
                labels.clone_from(new);
                for label in labels.iter_mut() {
                    let is_written = self.written_labels.as_ref().map(|it| it.contains(&label.0));
                    if let Some(known) = old.iter().find(|known| known.0 == label.0)
                        && !is_written.unwrap_or(!behind)
                    {
                        label.1.clone_from(&known.1);
                    }
                }
                for (at, label) in old.iter().enumerate() {
                    if labels.iter().all(|(oid, _)| *oid != label.0) {
                        let previous = at
                            .checked_sub(1)
                            .and_then(|at| labels.iter().position(|l| l.0 == old[at].0));
                        labels.insert(previous.map_or(0, |at| at + 1), label.clone());
                    }
                }
            }
            _ => {}
        }
        merged.follow_labels(older);
        if behind {
            for (all, more) in [
                (&mut merged.needs, [self, older].map(|r| &r.needs)),
                (&mut merged.uses, [self, older].map(|r| &r.uses)),
            ] {
                all.extend(more.into_iter().flatten());
                all.sort_unstable();
                all.dedup();
            }
        }
        (merged, behind)
    }

    /// This record, with the printed definitions of `older`.
    fn printed_as(&self, older: &Record) -> Record {
        let mut record = self.clone();
        record.unprinted = false;
        match (&mut record.def, &older.def) {
            (Def::Relation(relation), Def::Relation(old)) => {
                relation.query.clone_from(&old.query);
                relation.partition_key.clone_from(&old.partition_key);
                // The table may have been attached or detached by whoever holds the lock.
                relation.bound.clone_from(&old.bound);
                relation.parents.clone_from(&old.parents);
                for column in &mut relation.columns {
                    if let Some(known) = old.column(column.attnum) {
                        column.expression.clone_from(&known.expression);
                        column.expression_oid = known.expression_oid;
                    }
                }
            }
            (Def::Index(index), Def::Index(old)) => index.sql.clone_from(&old.sql),
            (def, old) => *def = old.clone(),
        }
        record
    }

    /// Whether the two differ in nothing but stamps.
    pub(crate) fn same_state(&self, other: &Record) -> bool {
        let bare = |record: &Record| {
            let mut record = Record {
                stamps: Stamps::default(),
                former_labels: Vec::new(),
                contested: false,
                ..record.clone()
            };
            if let Def::Relation(relation) = &mut record.def {
                for column in &mut relation.columns {
                    column.stamps = Stamps::default();
                }
            }
            record
        };
        bare(self) == bare(other)
    }
}

fn merge_columns(
    new: &Relation,
    old: &Relation,
    commented: impl Fn(i16) -> bool,
) -> (Vec<Attribute>, bool) {
    let mut columns = new.columns.clone();
    let mut behind = false;
    for known in &old.columns {
        match columns.binary_search_by_key(&known.attnum, |column| column.attnum) {
            Err(at) => {
                columns.insert(at, known.clone());
                behind = true;
            }
            Ok(at)
                if columns[at].outdated
                    || columns[at].stamps.is_behind(&known.stamps)
                    || (known.dropped && !columns[at].dropped) =>
            {
                let seen = std::mem::replace(&mut columns[at], known.clone());
                if commented(known.attnum) && !known.dropped {
                    columns[at].comment = seen.comment;
                }
                behind = true;
            }
            Ok(at) => {
                let column = &mut columns[at];
                column.stamps.follow(&known.stamps);
                if !commented(column.attnum) && !column.dropped {
                    column.comment.clone_from(&known.comment);
                }
                if std::mem::take(&mut column.expression_unseen) {
                    (column.expression, column.expression_oid) =
                        (known.expression.clone(), known.expression_oid);
                    behind = true;
                }
                // Only a NOT NULL constraint that the command could not see loses its name.
                if column
                    .not_null
                    .as_ref()
                    .is_some_and(|new| new.name.is_none() || new.outdated)
                    && known.not_null.is_some()
                {
                    column.not_null.clone_from(&known.not_null);
                }
            }
        }
    }
    for column in &mut columns {
        column.outdated = false;
        column
            .not_null
            .iter_mut()
            .for_each(|not_null| not_null.outdated = false);
    }
    (columns, behind)
}
