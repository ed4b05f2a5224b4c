//! Makes a table that has rows equal to the source's, by writing only those that differ.
//!
//! The table is taken as a multiset of rows, so it needs no key. The rows that only the target has
//! are deleted, and then those that only the source has are inserted, so no unique index is in the
//! way. That is one transaction: a reader sees the old rows or the new ones.

mod compare;
mod own_columns;
mod places;

use txferry_core::{Error, ErrorKind, Result, Stop};
use txferry_pgschema::Table;
use txferry_pgwire::Conn;

use self::compare::{Difference, Lines};
use self::own_columns::OwnColumns;
pub use self::places::FOLDER as SORT_FOLDER;
use self::places::Places;
use crate::apply::sandbox::{Access, Intake};
use crate::server::both_ends::BothEnds;
use crate::server::{columns, generated, reading};
use crate::sync::fill::{Comparison, Filled, Filler, Lifts, RangeWriter, Written};
use crate::sync::meter::RangeMeter;
use crate::sync::snapshot::{self, LockedTable, SlotSnapshot};

pub struct Mend<'a> {
    pub filler: &'a Filler<'a>,
    pub snapshot: &'a SlotSnapshot,
    pub comparison: &'a Comparison,
    pub stop: &'a Stop,
}

/// The table at both ends, once it is locked there.
struct Locked {
    table: Table,
    /// The source's tables that hold the rows, with their columns in the order of `table`'s.
    on_source: Vec<LockedTable>,
    on_target: Access,
    load_name: String,
}

impl Mend<'_> {
    pub fn run(&self, source: &mut Conn, target: &mut Conn) -> Result<Filled> {
        self.filler
            .with_lifts(self.comparison.whole.table, |lifts| {
                let outcome = self.in_transactions(source, target, &lifts);
                // After any other error the connections are closed.
                if outcome
                    .as_ref()
                    .is_err_and(|error| error.kind() != ErrorKind::Failed)
                {
                    return outcome;
                }
                for conn in [&mut *source, &mut *target] {
                    if conn.in_transaction() {
                        conn.execute("rollback")?;
                    }
                }
                outcome
            })
    }

    fn in_transactions(
        &self,
        source: &mut Conn,
        target: &mut Conn,
        lifts: &Lifts,
    ) -> Result<Filled> {
        let whole = &self.comparison.whole;
        let mut meter = self.filler.meter.range(whole);
        let Some(locked) = self.lock(source, target)? else {
            meter.finish(0);
            return Ok(Filled::TableHasChanged);
        };
        let difference = self.compare(source, target, &locked, &mut meter)?;
        let mut written = Written::default();
        if let Some(difference) = difference {
            for sql in &lifts.before {
                target.execute(sql)?;
            }
            written = self.write(source, target, &locked, difference, &mut meter)?;
            for sql in lifts.ending(&locked.on_target) {
                target.execute(sql)?;
            }
            self.filler.note_written(whole.table, written);
            target.execute("commit")?;
        } else if let Some(guard) = self.filler.guard(whole.table) {
            target.execute(&guard)?;
        }
        meter.finish(written.inserted);
        Ok(Filled::Done)
    }

    /// Begins a transaction at each end. Returns `None` if the source's rows are no longer those of
    /// the snapshot.
    fn lock(&self, source: &mut Conn, target: &mut Conn) -> Result<Option<Locked>> {
        let schema = self.filler.schema;
        let id = self.comparison.whole.table;
        let (Some(table), Some(load_name)) = (schema.table(id), schema.load_name(id)) else {
            return Err(Error::failed(
                "a table that is not defined was to be compared",
            ));
        };
        // The source's lock comes last, so that a wait on the target holds up no DDL there.
        target.execute("begin isolation level repeatable read")?;
        let on_target = Access::for_writing(target, schema, id)?;
        self.snapshot.begin(source)?;
        let mut on_source = Vec::new();
        for mut receiver in schema
            .receivers(id)
            .into_iter()
            .filter_map(|id| schema.table(id))
        {
            let place = |name: &str| table.columns.iter().position(|column| column.name == name);
            receiver.columns.sort_by_key(|column| place(&column.name));
            let Some(locked) = snapshot::lock_for_reading(source, &receiver)? else {
                return Ok(None);
            };
            on_source.push(locked);
            // A wait for one lock while another is held could deadlock with the application.
            source.execute("set local lock_timeout = '500ms'")?;
        }
        Ok(Some(Locked {
            table,
            on_source,
            on_target,
            load_name,
        }))
    }

    /// Returns `None` if the rows are equal.
    fn compare(
        &self,
        source: &mut Conn,
        target: &mut Conn,
        locked: &Locked,
        meter: &mut RangeMeter,
    ) -> Result<Option<Difference>> {
        // Both ends must print values alike, but the target's writes need the loader's settings.
        target.execute("savepoint comparing; set local TimeZone = 'UTC'")?;
        reading::choose_path(target, &locked.on_target, &self.filler.setup.search_path)?;
        let names = locked.table.stored_columns().map(|column| &column.name);
        let lines = Lines {
            queries: BothEnds {
                source: self.source_lines(source, target, locked)?,
                target: format!(
                    "select tableoid, ctid, {} from {}",
                    generated::row_as_text(names),
                    locked.on_target.scanned
                ),
            },
            access: BothEnds {
                source: &Access::direct(String::new(), String::new()),
                target: &locked.on_target,
            },
            bytes: self.comparison.whole.bytes,
        };
        let folder = self.filler.job.state.join(places::FOLDER);
        let mut count_bytes = |bytes| meter.add(bytes, 0, self.stop);
        let difference = lines.compare(source, target, &folder, &mut count_bytes)?;
        target.execute("rollback to comparing")?;
        Ok(difference)
    }

    /// The query for the place and the text of each of the source's rows, as the target would hold it.
    fn source_lines(
        &self,
        source: &mut Conn,
        target: &mut Conn,
        locked: &Locked,
    ) -> Result<String> {
        let setup = self.filler.setup;
        let mut queries = Vec::new();
        for table in &locked.on_source {
            let mut values = table.columns.clone();
            if setup.rows_only {
                let on_source = columns::read(source, &table.name)?.unwrap_or_default();
                let on_target = columns::read(target, &locked.load_name)?.unwrap_or_default();
                for (value, column) in values.iter_mut().zip(locked.table.stored_columns()) {
                    let [from, to] =
                        [&on_source, &on_target].map(|all| columns::find(all, &column.name));
                    *value = columns::as_loaded(value, from, to, &setup.time_zone);
                }
            }
            for pages in &self.comparison.pages {
                queries.push(format!(
                    "select tableoid, ctid, row({})::text from only {} where {}",
                    values.join(", "),
                    table.name,
                    pages.condition()
                ));
            }
        }
        Ok(queries.join(" union all "))
    }

    fn write(
        &self,
        source: &mut Conn,
        target: &mut Conn,
        locked: &Locked,
        difference: Difference,
        meter: &mut RangeMeter,
    ) -> Result<Written> {
        let own_columns =
            OwnColumns::prepare(target, &locked.on_target, &locked.table, &locked.load_name)?;
        let mut written = Written::default();
        for places in difference.only_on_target {
            written.deleted += delete(target, locked, own_columns.as_ref(), &places?)?;
        }
        let into = match &own_columns {
            Some(own_columns) => &own_columns.incoming,
            None => &locked.on_target.loaded,
        };
        source.execute("set local enable_seqscan = off")?;
        for places in difference.only_on_source {
            written.inserted += self.insert(source, target, locked, into, &places?, meter)?;
        }
        if let Some(own_columns) = own_columns {
            own_columns.insert_incoming(target, &locked.on_target)?;
        }
        Ok(written)
    }

    fn insert(
        &self,
        source: &mut Conn,
        target: &mut Conn,
        locked: &Locked,
        into: &str,
        places: &Places,
        meter: &mut RangeMeter,
    ) -> Result<u64> {
        let mut tables = locked.on_source.iter();
        let from = tables.find(|table| table.oid == places.table);
        let from = from.ok_or_else(|| Error::failed("the source named a row of another table"))?;
        let format = self.comparison.whole.format();
        let columns = locked.table.stored_columns();
        let Intake { opening, closing } = locked.on_target.intake(target, into, columns, format)?;
        let copy_at = opening.len() - 1;
        let copy_out = format!(
            "copy ({} where {}) to stdout (format {format})",
            from.query(),
            places.condition()
        );
        let mut writer = RangeWriter::new(target, meter, self.stop, opening);
        let read = source.copy_out(&copy_out, |row| writer.write(row, 0));
        // The target's COPY must end in any case, and its transaction is rolled back after an error.
        let ended = writer.end().and_then(|()| Ok(target.finish()?));
        read?;
        let copied = ended?.get(copy_at).map_or(0, |outcome| outcome.count);
        target.execute(&closing.join("; "))?;
        places.expect_all(copied)
    }
}

fn delete(
    target: &mut Conn,
    locked: &Locked,
    own_columns: Option<&OwnColumns>,
    places: &Places,
) -> Result<u64> {
    let delete = format!(
        "delete from {} where tableoid = '{}' and {}",
        locked.on_target.scanned,
        places.table,
        places.condition()
    );
    let sql = match own_columns {
        Some(own_columns) => own_columns.remembering(&delete),
        None => delete,
    };
    target.execute("set local enable_seqscan = off")?;
    let deleted = locked.on_target.write(target, &sql)?;
    target.execute("set local enable_seqscan = on")?;
    places.expect_all(deleted)
}
