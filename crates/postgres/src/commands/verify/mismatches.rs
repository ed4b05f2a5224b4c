//! Counts the rows of one relation that differ, and puts the first few into words.

use txferry_job::Difference;

use super::relation::ComparedRelation;
use crate::server::both_ends::BothEnds;
use crate::server::session::End;

/// How many of a relation's keys are named. The rest are only counted.
const MAX_NAMED: usize = 20;

/// The keys whose rows differ.
#[derive(Default)]
pub struct Mismatches {
    named: Vec<Mismatch>,
    /// How many keys differ, named or not.
    key_count: usize,
    last_key_hash: Option<i64>,
}

struct Mismatch {
    key: String,
    /// How many rows with the key each end has that the other lacks.
    surplus: BothEnds<u64>,
}

impl Mismatches {
    /// Records that `end` has `rows` rows with a key that the other end lacks. The calls for one
    /// key must follow one another.
    pub fn add(&mut self, end: End, key_hash: i64, key: String, rows: u64) {
        if self.last_key_hash != Some(key_hash) {
            self.last_key_hash = Some(key_hash);
            self.key_count += 1;
            if self.key_count <= MAX_NAMED {
                let surplus = BothEnds::default();
                self.named.push(Mismatch { key, surplus });
            }
        }
        if let Some(mismatch) = self.named.get_mut(self.key_count - 1) {
            mismatch.surplus[end] += rows;
        }
    }

    pub fn into_differences(mut self, relation: &ComparedRelation) -> Vec<Difference> {
        // Shorter keys come first, so that numbers are in their order.
        self.named
            .sort_by(|a, b| (a.key.len(), &a.key).cmp(&(b.key.len(), &b.key)));
        let mut details: Vec<String> = self
            .named
            .iter()
            .map(|mismatch| mismatch.describe(&relation.key))
            .collect();
        if self.key_count > MAX_NAMED {
            details.push(format!("{} more rows differ", self.key_count - MAX_NAMED));
        }
        let mut differences = Vec::new();
        for mut detail in details {
            if let Some(reason) = relation.not_streamed {
                detail += &format!(" ({reason})");
            }
            let object = relation.name.clone();
            differences.push(Difference { object, detail });
        }
        differences
    }
}

impl Mismatch {
    fn describe(&self, key_columns: &[String]) -> String {
        let row = if key_columns.is_empty() {
            self.key.clone()
        } else {
            format!("({})={}", key_columns.join(", "), self.key)
        };
        match (self.surplus.source, self.surplus.target) {
            (1, 0) => format!("the target lacks the row {row}"),
            (0, 1) => format!("the target has the extra row {row}"),
            (copies, 0) => format!("the target lacks {copies} copies of the row {row}"),
            (0, copies) => format!("the target has {copies} extra copies of the row {row}"),
            _ => format!("the row {row} has other values on the target"),
        }
    }
}
