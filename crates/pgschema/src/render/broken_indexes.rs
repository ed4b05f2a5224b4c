//! Indexes that a first copy cannot build from the source's own rows.
//!
//! A unique index that a change of collation has corrupted holds duplicates, and a function that is
//! not as immutable as it says can fail on an old row. Such an index is left out and named, unless
//! the load or another object needs it.

use super::Planner;
use super::sql::{self, RAISE_IF_PASSING};
use crate::Record;

impl Planner<'_> {
    pub(super) fn may_leave_out(&self, record: &Record) -> bool {
        let Some(index) = record.index().filter(|_| self.is_first_copy) else {
            return false;
        };
        let can_fail = index.constraint.is_some()
            || index.sql.starts_with("CREATE UNIQUE")
            || self.calls_function(record);
        let is_key = index.identity || index.constraint == Some('p');
        can_fail
            && !is_key
            && record.from.is_none()
            && self.after.referrers(record.id).next().is_none()
    }

    fn calls_function(&self, index: &Record) -> bool {
        index
            .needs
            .iter()
            .filter_map(|id| self.after.get(*id))
            .any(|need| need.keyword == "ROUTINE")
    }

    /// The first statement for an index builds it. The others, such as its comment, pass if it is
    /// not there.
    pub(super) fn or_left_out(&self, index: &Record, statement: &str) -> String {
        if self
            .actions
            .last()
            .is_some_and(|action| action.object == index.id)
        {
            return sql::tolerant(statement, "undefined_table OR undefined_object");
        }
        let failure = if self.calls_function(index) {
            "OTHERS"
        } else {
            "unique_violation OR exclusion_violation"
        };
        let advice = " is left out, since the source's rows do not fit it (%); correct them on \
            the source, and then drop \
            it there and make it again";
        let warning = sql::warn(&self.label(index), advice, &["SQLERRM"]);
        sql::block(&format!(
            "{} EXCEPTION {RAISE_IF_PASSING} WHEN {failure} THEN {warning}",
            sql::execute(statement)
        ))
    }
}
