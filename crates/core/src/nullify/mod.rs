//! The nullifier removes the events of a batch that later events make pointless. Its law: from any
//! state, the survivors of a batch lead to the same state as the whole batch.
//!
//! [`objects`] removes events by what happens to their object later. The changes of single rows
//! are netted in the crate `txferry-stream`, which counts its removals by the same [`Rule`]s. Only
//! committed events are given to either.

pub mod objects;

use serde::{Deserialize, Serialize};

/// Why an event was removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rule {
    CreateDrop,
    Drop,
    Truncate,
    Overwrite,
    AppendAppend,
    CreateAlter,
    AlterAlter,
    InsertUpdate,
    UpdateUpdate,
    InsertDelete,
    UpdateDelete,
    DeleteInsert,
    Aborted,
    Empty,
}

impl Rule {
    pub const ALL: [Rule; 14] = [
        Rule::CreateDrop,
        Rule::Drop,
        Rule::Truncate,
        Rule::Overwrite,
        Rule::AppendAppend,
        Rule::CreateAlter,
        Rule::AlterAlter,
        Rule::InsertUpdate,
        Rule::UpdateUpdate,
        Rule::InsertDelete,
        Rule::UpdateDelete,
        Rule::DeleteInsert,
        Rule::Aborted,
        Rule::Empty,
    ];

    /// The name that users see, in metrics and in `txferry events`.
    pub fn name(self) -> &'static str {
        match self {
            Rule::CreateDrop => "create-drop",
            Rule::Drop => "drop",
            Rule::Truncate => "truncate",
            Rule::Overwrite => "overwrite",
            Rule::AppendAppend => "append-append",
            Rule::CreateAlter => "create-alter",
            Rule::AlterAlter => "alter-alter",
            Rule::InsertUpdate => "insert-update",
            Rule::UpdateUpdate => "update-update",
            Rule::InsertDelete => "insert-delete",
            Rule::UpdateDelete => "update-delete",
            Rule::DeleteInsert => "delete-insert",
            Rule::Aborted => "aborted",
            Rule::Empty => "empty",
        }
    }
}

/// How many events each rule removed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally([u64; Rule::ALL.len()]);

impl Tally {
    #[inline]
    pub fn add(&mut self, rule: Rule, events: u64) {
        self.0[rule as usize] += events;
    }

    pub fn merge(&mut self, other: &Tally) {
        for (rule, events) in other.by_rule() {
            self.add(rule, events);
        }
    }

    pub fn total(&self) -> u64 {
        self.0.iter().sum()
    }

    pub fn by_rule(&self) -> impl Iterator<Item = (Rule, u64)> {
        Rule::ALL.into_iter().zip(self.0)
    }
}
