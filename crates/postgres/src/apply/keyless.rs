//! Deletes rows of tables without a key, in time that grows with the table and no faster.
//!
//! A search for one row may read the whole table. So only a few rows of a transaction are searched
//! for, or as many as an index makes cheap. The others are listed by their digests, and deleted in
//! one pass. That pass waits until the transaction ends or changes the schema, since in a multiset
//! it does not matter which rows are inserted meanwhile.

use std::collections::BTreeMap;
use std::sync::Arc;

use txferry_core::{ObjectId, Result};
use txferry_stream::netting::rows::NetRows;
use txferry_stream::row::Format;

use super::link::{Expected, Link, SearchPath};
use super::sender::{Sender, without_key};
use super::statements::Statements;

/// One pass takes about as long as this many searches that read the whole table.
const SEARCHES_PER_PASS: usize = 8;
/// Up to this many rows are searched for through any index, without asking how good it is.
const FEW_WITH_INDEX: usize = 64;

/// What the open transaction has done to each keyless table.
#[derive(Default)]
pub struct Keyless(BTreeMap<ObjectId, Deletes>);

#[derive(Default)]
struct Deletes {
    searched: usize,
    /// How many searches take as long as a pass, once the target has been asked.
    affordable: Option<usize>,
    /// How many rows are listed and not yet deleted, and how to delete them.
    listed: Option<(u64, Arc<Statements>)>,
}

impl Sender<'_> {
    /// `is_lifted` says that the table's triggers are out of the way only for now.
    pub(super) fn delete_keyless(&mut self, rows: &NetRows, is_lifted: bool) -> Result<()> {
        let content = self.statements.content();
        let old_rows = rows.changes().filter_map(|change| change.key);
        let mut old_rows = Vec::from_iter(old_rows.map(without_key));
        let may_wait = !is_lifted && !self.statements.refuses_twins && self.door.is_none();
        if self.affords_searches(old_rows.len(), may_wait)? {
            for change in old_rows {
                let cells = change.row.into_iter().flat_map(|row| row.cells());
                let is_null = Vec::from_iter(cells.map(|cell| cell.value().is_none()));
                self.send(&mut [change], &content, |statements, _| {
                    statements.delete_like(|value| is_null[content[value]])
                })?;
            }
            return Ok(());
        }
        if self.door.is_some() {
            self.link.allow_passes(true)?;
            self.send(&mut old_rows, &content, Statements::delete_given)?;
            return self.link.allow_passes(false);
        }
        self.send(&mut old_rows, &content, Statements::list_digests)?;
        let deletes = self.link.keyless.0.entry(self.table.id).or_default();
        let earlier = deletes.listed.take().map_or(0, |(count, _)| count);
        deletes.listed = Some((earlier + old_rows.len() as u64, self.statements.clone()));
        if may_wait {
            return Ok(());
        }
        self.link.delete_listed_of(self.table.id)
    }

    /// Whether so many more rows are better searched for than listed. A pass that cannot wait
    /// serves only these rows, so then the earlier searches do not count.
    fn affords_searches(&mut self, rows: usize, may_wait: bool) -> Result<bool> {
        let id = self.table.id;
        let deletes = self.link.keyless.0.entry(id).or_default();
        if deletes.listed.is_some() {
            return Ok(false);
        }
        let total = rows + if may_wait { deletes.searched } else { 0 };
        let affordable = match deletes.affordable {
            _ if !self.statements.is_indexed => SEARCHES_PER_PASS,
            _ if total <= FEW_WITH_INDEX => FEW_WITH_INDEX,
            Some(known) => known,
            None => self.link.ask_affordable(id, self.statements.oid())?,
        };
        if total <= affordable {
            self.link.keyless.0.entry(id).or_default().searched += rows;
        }
        Ok(total <= affordable)
    }
}

impl Link {
    fn ask_affordable(&mut self, table: ObjectId, oid: u32) -> Result<usize> {
        self.use_path(SearchPath::Neutral)?;
        self.check_answers()?;
        let sql = include_str!("selectivity.sql");
        let share: f64 = self.conn.query_one(sql, &[&oid.to_string()])?.parse(0)?;
        let affordable = (SEARCHES_PER_PASS as f64 / share) as usize;
        self.keyless.0.entry(table).or_default().affordable = Some(affordable);
        Ok(affordable)
    }

    /// Deletes the rows that are listed of any table.
    pub(super) fn delete_listed(&mut self) -> Result<()> {
        let tables = Vec::from_iter(self.keyless.0.keys().copied());
        tables
            .into_iter()
            .try_for_each(|table| self.delete_listed_of(table))
    }

    fn delete_listed_of(&mut self, table: ObjectId) -> Result<()> {
        let deletes = self.keyless.0.get_mut(&table);
        let Some((count, statements)) = deletes.and_then(|deletes| deletes.listed.take()) else {
            return Ok(());
        };
        self.allow_passes(true)?;
        let expected = Expected::of_table(table, Some(count));
        self.send(&statements.delete_listed(), Format::Text, &[], expected)?;
        self.allow_passes(false)
    }

    /// The planner knows nothing of the listed rows, and must not join them in a nested loop.
    fn allow_passes(&mut self, is_allowed: bool) -> Result<()> {
        self.send_plain(&format!("set local enable_seqscan = {is_allowed}"))?;
        self.send_plain(&format!("set local enable_nestloop = {}", !is_allowed))
    }
}
