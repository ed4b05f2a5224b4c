//! Fills the target's tables with the rows of a first copy, on several connections at once.

use std::collections::BTreeSet;

use parking_lot::Mutex;
use txferry_core::{Error, ObjectId, Result, Stop};
use txferry_job::CopyPhase;
use txferry_pgschema::Record;
use txferry_pgwire::Conn;
use txferry_stream::loader::retry::encoding_help;

use super::{CHUNK_BYTES, FirstCopyLoad, Rows, run_statements};
use crate::apply::statements;
use crate::sync::copy_range::CopyRange;
use crate::sync::meter::RangeMeter;

/// When a table is filled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// It configures an extension, and the user's objects may need its rows.
    Extensions,
    Main,
    /// Its generated columns call functions, which may read other tables.
    AfterOtherRows,
    /// Its values name objects, as a `regclass` does, and those may be indexes.
    AfterIndexes,
}

/// How the copy of one range ended.
#[derive(PartialEq, Eq)]
enum RangeCopy {
    Loaded,
    /// The source has dropped, truncated or rewritten the table since the snapshot.
    TableHasChanged,
}

impl FirstCopyLoad<'_> {
    /// Fills the tables of these stages, one stage after another. Returns those that could not be
    /// read, which it leaves empty.
    pub(super) fn fill(
        &self,
        conn: &mut Conn,
        rows: &impl Rows,
        stages: &[Stage],
    ) -> Result<BTreeSet<ObjectId>> {
        let stages: Vec<Vec<usize>> = stages.iter().map(|stage| self.ranges_of(*stage)).collect();
        let sizes = stages
            .iter()
            .flatten()
            .map(|index| self.ranges[*index].bytes);
        self.meter.enter(CopyPhase::Rows, sizes.sum());
        let mut needs_sync = BTreeSet::new();
        for ranges in &stages {
            needs_sync.extend(self.fill_ranges(conn, rows, ranges)?);
        }
        Ok(needs_sync)
    }

    fn ranges_of(&self, stage: Stage) -> Vec<usize> {
        (0..self.ranges.len())
            .filter(|index| self.stage_of(self.ranges[*index].table) == stage)
            .collect()
    }

    fn fill_ranges(
        &self,
        conn: &mut Conn,
        rows: &impl Rows,
        ranges: &[usize],
    ) -> Result<BTreeSet<ObjectId>> {
        let needs_sync = Mutex::new(BTreeSet::new());
        self.meter.in_parallel(
            ranges,
            |stop| Ok((rows.open(stop)?, self.connect(stop)?, stop.clone())),
            |(reader, conn, stop), &index| {
                if self.copy_range(rows, reader, conn, index, stop)? == RangeCopy::TableHasChanged {
                    let receivers = self.schema.receivers(self.ranges[index].table);
                    needs_sync.lock().extend(receivers);
                }
                Ok(())
            },
        )?;
        let needs_sync = needs_sync.into_inner();
        for table in &needs_sync {
            let name = self.table_name(*table);
            tracing::info!("{name} changed during the first copy, and will be copied again");
            self.empty_table(conn, *table)?;
        }
        Ok(needs_sync)
    }

    fn stage_of(&self, table: ObjectId) -> Stage {
        if self.schema.configures_extension(table) {
            Stage::Extensions
        } else if self.schema.names_objects(table) {
            Stage::AfterIndexes
        } else if self.schema.computes_with_functions(table) {
            Stage::AfterOtherRows
        } else {
            Stage::Main
        }
    }

    fn copy_range<R: Rows>(
        &self,
        rows: &R,
        reader: &mut R::Reader,
        conn: &mut Conn,
        index: usize,
        stop: &Stop,
    ) -> Result<RangeCopy> {
        let range = &self.ranges[index];
        let mut writer = RangeWriter {
            conn,
            meter: self.meter.range(range),
            stop,
            unsent_statement: Some(self.copy_statement(range)?),
            chunk: Vec::new(),
            rows_in_chunk: 0,
        };
        let was_readable = rows.read(reader, index, &mut |data| {
            writer.write(data, R::ROWS_PER_PIECE)
        })?;
        if !was_readable {
            writer.meter.finish(0);
            return Ok(RangeCopy::TableHasChanged);
        }
        writer.send_chunk()?;
        writer.conn.queue_copy_done()?;
        let outcomes = writer
            .conn
            .finish()
            .map_err(|failure| self.copy_error(failure.error, range.table))?;
        writer
            .meter
            .finish(outcomes.iter().map(|outcome| outcome.count).sum());
        Ok(RangeCopy::Loaded)
    }

    fn copy_statement(&self, range: &CopyRange) -> Result<String> {
        let undefined = || Error::failed("rows came for a table that is not defined");
        let table = self.schema.table(range.table).ok_or_else(undefined)?;
        let name = self.schema.load_name(range.table).ok_or_else(undefined)?;
        let columns = table.stored_columns();
        Ok(statements::copy_in(&name, columns, range.format()))
    }

    fn copy_error(&self, error: Error, table: ObjectId) -> Error {
        let error = error.context(format!("cannot copy {}", self.table_name(table)));
        match encoding_help(&error) {
            Some(help) => error.with_help(help),
            None => error,
        }
    }

    /// Removes the rows of those ranges of a table that could still be read.
    fn empty_table(&self, conn: &mut Conn, table: ObjectId) -> Result<()> {
        let name = self.schema.sql_name(table).unwrap_or_default();
        // An extension's script has made its foreign keys already, and those forbid TRUNCATE.
        let sql = if self.schema.get(table).is_some_and(Record::is_member) {
            format!("delete from only {name}")
        } else {
            format!("truncate only {name}")
        };
        run_statements(conn, &[sql])
    }
}

/// Gathers the COPY data of one range into chunks, and sends them to the target.
struct RangeWriter<'a> {
    conn: &'a mut Conn,
    meter: RangeMeter<'a>,
    stop: &'a Stop,
    /// The COPY statement goes with the first chunk, so that an unreadable range starts no COPY.
    unsent_statement: Option<String>,
    chunk: Vec<u8>,
    rows_in_chunk: u64,
}

impl RangeWriter<'_> {
    fn write(&mut self, data: &[u8], rows: u64) -> Result<()> {
        self.chunk.extend_from_slice(data);
        self.rows_in_chunk += rows;
        if self.chunk.len() >= CHUNK_BYTES {
            self.send_chunk()?;
        }
        Ok(())
    }

    fn send_chunk(&mut self) -> Result<()> {
        if let Some(statement) = self.unsent_statement.take() {
            self.conn.queue(&statement, &[])?;
        }
        self.meter
            .add(self.chunk.len(), self.rows_in_chunk, self.stop)?;
        self.conn.queue_copy_data(&self.chunk)?;
        self.chunk.clear();
        self.rows_in_chunk = 0;
        Ok(())
    }
}
