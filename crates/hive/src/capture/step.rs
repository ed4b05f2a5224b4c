//! The tables that a batch reads whatever the events say: those of a bootstrap, or of a scan for
//! what no event tells. `run` takes them a few at a time, in the order of their names.

use txferry_core::Result;

use super::{BatchOptions, Scan, Source};
use crate::image::{Cursor, SyncExtent, SyncLevel};
use crate::metastore::BATCH;
use crate::model::{self, EXTERNAL, TABLE, TableName};
use crate::thrift::Struct;

/// The part of a bootstrap or a scan that one batch may read.
pub struct Step {
    /// Sorted. A reader that has enough in memory puts off the last ones.
    pub names: Vec<TableName>,
    pub extent: SyncExtent,
    pub is_first: bool,
    /// The last name that it covers, if more follow.
    pub end: Option<TableName>,
    /// The databases of the policies.
    pub databases: Vec<String>,
}

impl Step {
    /// The step that is due after a cursor, if any.
    pub fn next(
        source: &mut Source<'_>,
        cursor: &Cursor,
        options: &BatchOptions,
    ) -> Result<Option<Self>> {
        let (after, extent) = if cursor.needs_bootstrap {
            (
                &cursor.sweep.after,
                SyncExtent::everything(cursor.sweep.repair),
            )
        } else if options.scan >= Scan::Unlogged {
            let mut extent = SyncExtent::of(None, SyncLevel::Add);
            extent.statistics = options.scan >= Scan::Plain;
            (&options.scan_after, extent)
        } else {
            return Ok(None);
        };
        let mut step = Self {
            names: Vec::new(),
            extent,
            is_first: after.is_none(),
            end: None,
            databases: source.metastore.selected_databases(&source.selection)?,
        };
        let is_due = |name: &TableName| {
            source.selection.contains(name)
                && after.as_ref().is_none_or(|after| name > after)
                && (!cursor.needs_bootstrap || cursor.awaits_bootstrap(name))
        };
        let is_passed = |db: &&String| after.as_ref().is_some_and(|after| **db < after.db);
        for db in step.databases.iter().skip_while(is_passed) {
            let mut names = source.metastore.table_names(db)?;
            names.sort();
            step.names.extend(names.into_iter().filter(is_due));
            if options.in_steps && step.names.len() > BATCH {
                step.names.truncate(BATCH);
                step.end = step.names.last().cloned();
                break;
            }
        }
        if !cursor.needs_bootstrap && options.scan < Scan::All {
            let mut scanned = Vec::new();
            for names in step.names.chunks(BATCH) {
                let mut tables = source.metastore.tables(names)?;
                tables.retain(|_, table| is_scanned(table, options.scan));
                scanned.extend(tables.into_keys());
            }
            step.names = scanned;
        }
        Ok(Some(step))
    }

    /// The name after which the next step starts, or `None` if this was the last.
    pub fn resume_after(&self, first_put_off: Option<&TableName>) -> Option<TableName> {
        match first_put_off {
            Some(put_off) => self.names.iter().rfind(|name| *name < put_off).cloned(),
            None => self.end.clone(),
        }
    }
}

fn is_scanned(table: &Struct, scan: Scan) -> bool {
    let is_cheap_or_likely = || {
        !model::is_partitioned(table) || model::is_type(table, EXTERNAL) || model::is_sparks(table)
    };
    TABLE.location(table).is_some()
        && !model::is_transactional(table)
        && (scan >= Scan::Plain || is_cheap_or_likely())
}
