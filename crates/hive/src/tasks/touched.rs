//! The names that some events have touched, and how. Nothing here does I/O.
//!
//! An object is known only by its name, so a rename gives up one name and takes another.

use std::collections::{BTreeMap, BTreeSet};

use crate::capture::notifications::Notice;
use crate::capture::{Altered, Change, Details, Verb};
use crate::model::TableName;

/// Stands for a write that may lie in any partition. Hive's write ids start at 1.
pub const UNKNOWN_WRITE: u64 = 0;

/// What a task is called. Of several events, the greatest counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    #[default]
    Alter,
    Append,
    Overwrite,
    Create,
}

impl Cause {
    pub fn name(self) -> &'static str {
        match self {
            Cause::Alter => "ALTER",
            Cause::Append => "APPEND",
            Cause::Overwrite => "OVERWRITE",
            Cause::Create => "CREATE",
        }
    }
}

/// What has happened to one name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Life {
    /// The last event, or 0 if there has been none.
    pub id: u64,
    pub cause: Cause,
    /// No object had the name before the first event.
    pub was_free: bool,
    /// None has it after the last.
    pub is_free: bool,
    /// An object has given it up.
    pub was_vacated: bool,
}

impl Life {
    fn note(&mut self, id: u64, verb: &Verb) {
        let cause = match verb {
            Verb::Create | Verb::RenameFrom(_) | Verb::RenamePartitionFrom(_) => Cause::Create,
            Verb::Truncate | Verb::Overwrite | Verb::Relocate => Cause::Overwrite,
            Verb::Append | Verb::Write(_) => Cause::Append,
            _ => Cause::Alter,
        };
        if cause == Cause::Create {
            self.was_free |= self.id == 0;
            self.is_free = false;
        }
        if *verb == Verb::Drop {
            self.is_free = true;
            self.was_vacated = true;
        }
        self.cause = self.cause.max(cause);
        self.id = id;
    }

    /// The life of an object that no event names, but that is to be copied.
    pub fn at(id: u64, cause: Cause) -> Self {
        Self {
            id,
            cause,
            ..Self::default()
        }
    }

    /// Whether it was taken and given up again, so that the target has never heard of it.
    pub fn is_fleeting(&self) -> bool {
        self.was_free && self.is_free
    }
}

#[derive(Clone, Debug, Default)]
pub struct TouchedTable {
    pub life: Life,
    /// The name may mean another table than before, or one of another definition.
    pub is_redefined: bool,
    /// All of its rows may have changed.
    pub is_refilled: bool,
    /// The keys of the properties that were set or unset.
    pub properties: BTreeSet<String>,
    pub partitions: BTreeMap<String, Life>,
    /// The write ids that have committed.
    pub writes: BTreeSet<u64>,
}

#[derive(Clone, Debug, Default)]
pub struct Touched {
    pub databases: BTreeMap<String, Life>,
    /// By database and name.
    pub functions: BTreeMap<(String, String), Life>,
    pub tables: BTreeMap<TableName, TouchedTable>,
}

impl Touched {
    pub fn by<'a>(notices: impl IntoIterator<Item = &'a Notice>) -> Self {
        let mut touched = Self::default();
        notices.into_iter().for_each(|notice| touched.add(notice));
        touched
    }

    pub fn is_empty(&self) -> bool {
        self.databases.is_empty() && self.functions.is_empty() && self.tables.is_empty()
    }

    /// A write id counts as committed.
    pub fn add(&mut self, notice: &Notice) {
        let id = notice.position;
        for change in &notice.changes {
            match change {
                Change::Database { db, verb } => {
                    self.databases.entry(db.clone()).or_default().note(id, verb);
                }
                Change::Function { db, name, verb } => {
                    let key = (db.clone(), name.clone());
                    self.functions.entry(key).or_default().note(id, verb);
                }
                Change::WriteId {
                    table, id: write, ..
                } => {
                    self.table(table, id, &Verb::Append).writes.insert(*write);
                }
                Change::Table {
                    table,
                    partition: None,
                    verb,
                } => {
                    self.change_table(table, id, verb, &notice.details);
                }
                Change::Table {
                    table,
                    partition: Some(partition),
                    verb,
                } => {
                    self.change_partition(table, partition, id, verb, &notice.details);
                }
                Change::Open { .. } | Change::Commit { .. } | Change::Abort { .. } => {}
            }
        }
    }

    fn table(&mut self, name: &TableName, id: u64, verb: &Verb) -> &mut TouchedTable {
        let table = self.tables.entry(name.clone()).or_default();
        table.life.note(id, verb);
        table
    }

    fn change_table(&mut self, name: &TableName, id: u64, verb: &Verb, details: &Details) {
        match (verb, &details.altered) {
            // Its commit counts instead.
            (Verb::Write(_), _) => {}
            (Verb::Describe, Altered::Nothing)
                if details.is_transactional || details.is_partitioned => {}
            // New statistics may be the only trace of new files.
            (Verb::Describe, Altered::Nothing)
            | (Verb::Append | Verb::Overwrite | Verb::Truncate | Verb::Relocate, _) => {
                self.table(name, id, verb).is_refilled = true;
            }
            (Verb::Describe, Altered::Properties(keys)) => {
                self.table(name, id, verb).properties.extend(keys.clone());
            }
            _ => {
                if let Verb::RenameFrom(old_name) = verb {
                    self.table(old_name, id, &Verb::Drop).is_redefined = true;
                }
                self.table(name, id, verb).is_redefined = true;
            }
        }
    }

    fn change_partition(
        &mut self,
        table: &TableName,
        name: &str,
        id: u64,
        verb: &Verb,
        details: &Details,
    ) {
        let is_trace_of_write = matches!(
            (verb, &details.altered),
            (Verb::Write(_), _) | (Verb::Describe, Altered::Nothing)
        );
        if is_trace_of_write && details.is_transactional {
            return;
        }
        let partitions = &mut self.table(table, id, &Verb::Describe).partitions;
        if let Verb::RenamePartitionFrom(old_name) = verb {
            partitions
                .entry(old_name.clone())
                .or_default()
                .note(id, &Verb::Drop);
        }
        partitions
            .entry(name.to_owned())
            .or_default()
            .note(id, verb);
    }

    /// Makes these the events from the start of `earlier` on, as far as [`Touched::finds_free`] and
    /// [`Touched::redefines`] go.
    pub fn precede_with(&mut self, earlier: Touched) {
        self.functions.extend(earlier.functions);
        for (name, mut table) in earlier.tables {
            table.is_redefined |= self.redefines(&name);
            self.tables.insert(name, table);
        }
    }

    /// Whether no table had this name before these events.
    pub fn finds_free(&self, name: &TableName) -> bool {
        self.tables
            .get(name)
            .is_some_and(|table| table.life.was_free)
    }

    pub fn redefines(&self, name: &TableName) -> bool {
        self.tables
            .get(name)
            .is_some_and(|table| table.is_redefined)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(table: &str) -> TableName {
        TableName::new("d", table)
    }

    fn touched(events: &[(&str, Verb)]) -> Touched {
        let notices = events
            .iter()
            .zip(1..)
            .map(|((table, verb), position)| Notice {
                position,
                changes: vec![Change::of_table(name(table), verb.clone())],
                details: Details::default(),
            });
        Touched::by(&Vec::from_iter(notices))
    }

    #[test]
    fn only_a_name_that_was_free_before_and_after_is_fleeting() {
        let touched = touched(&[
            ("spare", Verb::RenameFrom(name("a"))),
            ("a", Verb::RenameFrom(name("b"))),
            ("b", Verb::RenameFrom(name("spare"))),
            ("twice", Verb::Drop),
            ("twice", Verb::Create),
            ("twice", Verb::Drop),
        ]);
        let of = |table| {
            let life = touched.tables[&name(table)].life;
            (life.is_fleeting(), life.is_free)
        };
        assert_eq!(
            ["spare", "a", "b", "twice"].map(of),
            [(true, true), (false, false), (false, false), (false, true)]
        );
    }
}
