//! The SQL that callers ask of a [`Schema`]: a first copy, the DDL of one command, and what goes
//! round a table's rows.

use std::collections::BTreeSet;

use txferry_core::{ObjectId, Result};

use crate::record::check_format;
use crate::{Change, FirstCopy, Record, Schema, SchemaUpdate, render};

impl Schema {
    /// The roles that the target must have, by their names there.
    pub fn roles_needed(&self) -> BTreeSet<String> {
        self.roles_in(self.records())
    }

    /// As [`Schema::roles_needed`], for all that a change of these objects may make anew.
    pub fn roles_needed_by(&self, objects: &[ObjectId]) -> BTreeSet<String> {
        let objects = self.dependents(objects.iter().copied());
        self.roles_in(objects.iter().filter_map(|id| self.get(*id)))
    }

    fn roles_in<'a>(&self, records: impl Iterator<Item = &'a Record>) -> BTreeSet<String> {
        let roles = &self.settings.roles;
        let named = records.flat_map(|record| render::roles_named(record, roles));
        named
            .map(|role| roles.on_target(&role).to_owned())
            .collect()
    }

    /// SQL that lifts what would act on a table's rows as they are loaded, and SQL that restores it
    /// in the same transaction: the source's ALWAYS and REPLICA triggers and rules, and the NOT
    /// VALID checks of its domains.
    pub fn always_triggers(&self, table: ObjectId) -> (Vec<String>, Vec<String>) {
        let mut lift = Vec::new();
        let mut restore = Vec::new();
        if self.settings.rows_only {
            return (lift, restore);
        }
        for receiver in self.receivers(table) {
            let (off, on) = render::silence(self, receiver, |_| true);
            lift.extend(off);
            restore.extend(on);
        }
        for (off, on) in render::lift_domain_checks(self, table) {
            lift.push(off);
            restore.push(on);
        }
        (
            render::without_event_triggers(self, lift),
            render::without_event_triggers(self, restore),
        )
    }

    /// SQL that drops the source's valid checks on a table and its domains, and SQL that puts them
    /// back in the same transaction without looking at any row. `None` if there are no such
    /// checks.
    pub fn lift_checks(&self, table: ObjectId) -> Option<(Vec<String>, Vec<String>)> {
        if self.settings.rows_only {
            return None;
        }
        let (lift, restore) = render::lift_checks(self, table)?;
        Some((
            render::without_event_triggers(self, vec![lift]),
            render::without_event_triggers(self, vec![restore]),
        ))
    }

    /// SQL that gives the target's tables the replica identities that the source's get back when a
    /// replication ends.
    pub fn own_identities(&self) -> Vec<String> {
        self.set_lent_identities("NOTHING")
    }

    /// Undoes [`Schema::own_identities`].
    pub fn lent_identities(&self) -> Vec<String> {
        self.set_lent_identities("FULL")
    }

    fn set_lent_identities(&self, identity: &str) -> Vec<String> {
        let lent = self.records().filter(|record| {
            record
                .relation()
                .is_some_and(|table| table.full_for_nothing && !self.settings.rows_only)
        });
        lent.map(|table| {
            format!(
                "ALTER TABLE IF EXISTS ONLY {} REPLICA IDENTITY {identity}",
                self.name_of(table)
            )
        })
        .collect()
    }

    pub fn first_copy(&self) -> FirstCopy {
        render::first_copy(&render::Gap::whole(self))
    }

    /// Drops whatever part of a first copy exists, but for schemas, extensions and what
    /// replications may share.
    pub fn undo(&self) -> Vec<String> {
        render::undo(self)
    }

    /// Takes the changes of one command, and returns what makes the target follow.
    ///
    /// A table that is `reloaded` is left empty. Its rows go between [`Schema::begin_sync`] and
    /// [`Schema::end_sync`].
    pub fn apply(&mut self, changes: &[Change]) -> Result<SchemaUpdate> {
        for change in changes {
            if let Change::Put { record, .. } = change {
                check_format(record.format)?;
            }
        }
        let before = self.clone();
        let mut delta = self.advance(changes);
        let changed = delta
            .touched
            .iter()
            .filter(|id| before.get(**id) != self.get(**id));
        let stored = changed.map(|id| (*id, self.get(*id).cloned())).collect();
        for table in delta.reloaded.clone() {
            delta
                .touched
                .extend(before.suspendable(table).chain(self.suspendable(table)));
            self.emptied.insert_mut(table);
        }
        for id in delta
            .touched
            .iter()
            .filter(|id| self.records.get(id).is_none())
            .collect::<Vec<_>>()
        {
            self.emptied.remove_mut(id);
            self.needs_sync.remove_mut(id);
        }
        delta
            .touched
            .extend(self.around_held_tables().chain(before.around_held_tables()));
        Ok(SchemaUpdate {
            statements: render::ddl(&before, self, &delta),
            stored,
            warnings: delta.warnings,
        })
    }
}
