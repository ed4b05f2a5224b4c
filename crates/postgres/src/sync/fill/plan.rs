//! Which rows are compared, and which are just copied.
//!
//! The target notes each range of the source's pages that it has copied. Rows have changed and
//! moved since, so that is only a guess at what it holds. But the target is made equal to those
//! pages as they are now, and then gets all other pages, which is exact whatever the guess.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use txferry_core::{ObjectId, Result};
use txferry_pgschema::Schema;
use txferry_pgwire::Conn;

use crate::apply::sandbox::Scanned;
use crate::server::reading;
use crate::state::pages::Pages;
use crate::state::store::{self, Write};
use crate::sync::copy_range::CopyRange;

/// The target's tables that have rows, each with the pages that it has copied. A table with no such
/// pages got its rows in another way.
pub type Holdings = BTreeMap<ObjectId, Vec<Pages>>;

#[derive(Default)]
pub struct RowPlan {
    pub comparisons: Vec<Comparison>,
    pub ranges: Vec<CopyRange>,
}

/// A table that is to be made equal to some of the source's pages. Routed partitions are compared
/// together and whole, under the first of them.
pub struct Comparison {
    /// The table, and the size of what is compared.
    pub whole: CopyRange,
    pub pages: Vec<Pages>,
}

impl RowPlan {
    /// `ranges` cover each table once.
    pub fn comparing(schema: &Schema, ranges: &[CopyRange], holdings: &Holdings) -> Self {
        let mut plan = Self::default();
        let mut comparisons: BTreeMap<ObjectId, Comparison> = BTreeMap::new();
        for range in ranges
            .iter()
            .filter(|range| schema.get(range.table).is_some())
        {
            let Some(held) = holdings.get(&range.table) else {
                plan.ranges.push(range.clone());
                continue;
            };
            let receivers = schema.receivers(range.table);
            let pages = if held.is_empty() || receivers.len() > 1 {
                vec![Pages::ALL]
            } else {
                Pages::merged(held.clone())
            };
            let left = range.without(&pages);
            let table = receivers.first().copied().unwrap_or(range.table);
            let comparison = comparisons.entry(table).or_insert_with(|| Comparison {
                whole: CopyRange::whole(table, range.binary),
                pages,
            });
            let copied_bytes: u64 = left.iter().map(|range| range.bytes).sum();
            comparison.whole.bytes += range.bytes.saturating_sub(copied_bytes);
            plan.ranges.extend(left);
        }
        plan.comparisons.extend(comparisons.into_values());
        plan.comparisons
            .sort_by_key(|comparison| Reverse(comparison.whole.bytes));
        plan
    }

    /// For rows that never change, so that the copied pages are known to be right.
    pub fn trusting(schema: &Schema, ranges: &[CopyRange], holdings: &Holdings) -> Self {
        let is_due = |range: &&CopyRange| {
            let held = holdings.get(&range.table);
            schema.get(range.table).is_some()
                && held.is_none_or(|held| !held.contains(&range.pages()))
        };
        Self {
            comparisons: Vec::new(),
            ranges: ranges.iter().filter(is_due).cloned().collect(),
        }
    }

    /// Each piece of work, with its size.
    pub fn work(&self) -> impl Iterator<Item = &CopyRange> {
        let compared = self.comparisons.iter().map(|comparison| &comparison.whole);
        compared.chain(&self.ranges)
    }
}

/// Finds which of these tables have rows. Each must exist, or its routing root. Forgets the copied pages of the
/// others. `conn` is a session of a copy.
pub fn holdings(
    conn: &mut Conn,
    name: &str,
    schema: &Schema,
    tables: impl IntoIterator<Item = ObjectId>,
) -> Result<Holdings> {
    let mut copied = store::ranges(conn, name)?;
    let mut holdings = Holdings::new();
    let users_path = conn.query_one("select current_setting('txferry.users_path')", &[])?;
    for table in tables {
        let sql_name = schema.load_name(table).unwrap_or_default();
        let scanned = Scanned {
            name: &sql_name,
            with_partitions: schema.routing_root(table).is_some(),
        };
        let any_row = |from: &str| format!("select from {from} limit 1");
        let pages = copied.remove(&table).unwrap_or_default();
        if !reading::query(conn, scanned, users_path.text(0)?, any_row)?.is_empty() {
            holdings.insert(table, pages);
        } else if !pages.is_empty() {
            Write::forget_ranges(name, table).run(conn)?;
        }
    }
    Ok(holdings)
}
