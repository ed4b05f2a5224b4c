//! Applies events within one target transaction, which the caller begins and ends.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::ops::ControlFlow;

use foldhash::{HashMap, HashSet};
use txferry_core::event::{Event, Kind};
use txferry_core::nullify::{Rule, Tally};
use txferry_core::{Error, EventId, ObjectId, Position, Result};
use txferry_log::Log;
use txferry_stream::catalog::Catalog;
use txferry_stream::items::{self, Command, Cursor, Flow, GO_ON, Item, Place};
use txferry_stream::payload::{Description, Payload, SequenceValue, Time, Unsupported};
use txferry_stream::plan::{Mode, Plan};
use txferry_stream::row::Format;
use txferry_stream::sequencer::EventRun;
use txferry_stream::shape::Shape;

use crate::apply::link::{Expected, Link, Subject};
use crate::apply::model::Model;
use crate::apply::rows::{self, TableRows};
use crate::apply::statements;
use crate::state::store::Write;

/// How much memory the net changes may take before they are written out.
const BATCH_MEMORY_BYTES: usize = 64 << 20;
const EARLY_MEMORY_BYTES: usize = 8 << 20;
/// A batch of rows alone ends at the first commit past either of these. Each commit frees room on
/// the pages that it updated, and the next batch's updates can then stay on their page and leave
/// the indexes alone.
const BATCH_CHANGED_ROWS: usize = 50_000;
const BATCH_WRITTEN_BYTES: usize = 256 << 20;

/// How to go about a batch. After a failure it is tried again with more care.
#[derive(Clone, Default)]
pub struct Care {
    pub nullify: bool,
    /// The tables whose changes are not netted.
    pub in_order: HashSet<ObjectId>,
    /// The tables whose CHECK constraints are lifted while their rows are written.
    pub unchecked: HashSet<ObjectId>,
    /// A foreign key can forbid a TRUNCATE of leaves that the source made through their parents.
    pub delete_for_truncate: bool,
}

pub struct Setting<'a> {
    pub log: &'a Log,
    pub catalog: &'a Catalog<Shape>,
    pub care: &'a Care,
    /// Whether the source's transaction is still open or prepared.
    pub uncommitted: bool,
    pub has_object_events: bool,
}

#[derive(Default)]
pub struct Applied {
    /// The last event that had a position.
    pub reached: Option<(EventId, Position, Time)>,
    pub events: u64,
    pub nullified: Tally,
    /// Net changes, by table.
    pub written: BTreeMap<ObjectId, u64>,
}

/// A batch of committed rows alone may be left at a commit before its end: see `Applied::reached`.
pub fn apply(
    link: &mut Link,
    model: &mut Model,
    setting: &Setting,
    parts: &[EventRun],
) -> Result<Applied> {
    // Only committed events make whole objects pointless.
    let mode = if setting.uncommitted {
        Mode::Uncommitted
    } else if setting.care.nullify {
        Mode::Nullify
    } else {
        Mode::Plain
    };
    let plan = match setting.has_object_events {
        true => Plan::new(setting.log, parts, &model.schema, setting.catalog, mode)?,
        false => Plan::default(),
    };
    let (tables, sequences, stretch, applied) = Default::default();
    let mut applier = Applier {
        link,
        model,
        setting,
        plan: &plan,
        tables,
        last_table: None,
        lifted: Vec::new(),
        sequences,
        stretch,
        held: 0,
        flushed: 0,
        changed: 0,
        applied,
    };
    items::walk(setting.log, parts, |place, item| applier.item(place, item))?;
    applier.flush()?;
    applier.set_sequences()?;
    Ok(applier.applied)
}

struct Applier<'a> {
    link: &'a mut Link,
    model: &'a mut Model,
    setting: &'a Setting<'a>,
    plan: &'a Plan,
    /// `None` for a table whose rows are not loaded.
    tables: HashMap<ObjectId, Option<TableRows>>,
    last_table: Option<ObjectId>,
    /// The tables whose checks are lifted at this moment, with the SQL that puts those back.
    lifted: Vec<(ObjectId, Vec<String>)>,
    sequences: BTreeMap<ObjectId, SequenceValue>,
    stretch: EventId,
    /// Bytes of net changes in memory, bytes written out, and rows of the target that are updated
    /// or deleted.
    held: usize,
    flushed: usize,
    changed: usize,
    applied: Applied,
}

impl Applier<'_> {
    #[inline]
    fn item(&mut self, place: Place, item: Item) -> Flow {
        match item {
            Item::Row(event) => {
                self.applied.events += 1;
                self.row(place, place.id, &event)?;
            }
            Item::Boundary(event) => return Ok(self.boundary(place.id, &event)),
            Item::Command(command) => self.command(place, command)?,
            Item::Truncate(tables) => self.truncate(place.id, tables)?,
            Item::Payload(object, payload) => self.payload(place, object, payload)?,
        }
        GO_ON
    }

    #[inline]
    fn boundary(&mut self, id: EventId, event: &Event) -> ControlFlow<()> {
        self.applied.events += u64::from(!matches!(event.kind, Kind::Progress | Kind::AbortTxn));
        if event.position == Position(0) || event.kind == Kind::PrepareTxn {
            return ControlFlow::Continue(());
        }
        self.applied.reached = Some((id, event.position, Time::of(event)));
        let is_full = self.changed >= BATCH_CHANGED_ROWS || self.flushed >= BATCH_WRITTEN_BYTES;
        if is_full && !self.setting.has_object_events {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }

    /// `place` says which version of the table the row has.
    #[inline]
    fn row(&mut self, place: Place, id: EventId, event: &Event) -> Result<()> {
        let (table, setting) = (event.object, self.setting);
        if let Some(removal) = self.plan.removed_writes.get(&(self.stretch, table)) {
            self.applied.nullified.add(removal.rule, 1);
            return Ok(());
        }
        // Without nullifying, the order holds across tables too, for checks and triggers that read
        // other tables.
        if !setting.care.nullify
            && let Some(Some(rows)) = self
                .last_table
                .replace(table)
                .filter(|last| *last != table)
                .and_then(|last| self.tables.get_mut(&last))
        {
            self.held -= rows.net.bytes();
            rows.flush(self.link, self.model)?;
        }
        if !setting.care.unchecked.is_empty() {
            self.lift_checks(table)?;
        }
        let rows =
            match self.tables.entry(table) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(unknown) => {
                    let Some(shape) = setting
                        .catalog
                        .lookup(place.snapshot(setting.uncommitted), table)?
                    else {
                        return Ok(());
                    };
                    let name = self
                        .model
                        .schema
                        .sql_name(table)
                        .filter(|_| self.model.follows(table));
                    let in_order = !setting.care.nullify || setting.care.in_order.contains(&table);
                    unknown.insert(name.map(|name| {
                        TableRows::new(table, name, shape, in_order, setting.uncommitted)
                    }))
                }
            };
        let Some(rows) = rows else { return Ok(()) };
        let (bytes, existing) = (rows.net.bytes(), rows.net.existing_rows());
        rows.add(
            id,
            event,
            &mut self.applied.nullified,
            self.link,
            self.model,
        )?;
        self.held = self.held + rows.net.bytes() - bytes;
        self.changed += rows.net.existing_rows().saturating_sub(existing);
        let limit = if setting.uncommitted {
            EARLY_MEMORY_BYTES
        } else {
            BATCH_MEMORY_BYTES
        };
        if self.held < limit {
            return Ok(());
        }
        // One table that fills the memory by itself is likely to again.
        if setting.uncommitted && self.held == rows.net.bytes() {
            self.flushed += std::mem::take(&mut self.held);
            return rows.flush_for_more(self.link, self.model);
        }
        self.flush()
    }

    /// Writes out the net changes, and forgets the tables' shapes.
    fn flush(&mut self) -> Result<()> {
        for (id, rows) in self.tables.drain() {
            let Some(mut rows) = rows else { continue };
            rows.flush(self.link, self.model)?;
            *self.applied.written.entry(id).or_default() += rows.written;
        }
        self.flushed += std::mem::take(&mut self.held);
        self.restore_checks()
    }

    fn lift_checks(&mut self, table: ObjectId) -> Result<()> {
        if !self.setting.care.unchecked.contains(&table)
            || self.lifted.iter().any(|(lifted, _)| *lifted == table)
        {
            return Ok(());
        }
        let (lift, restore) = self.model.schema.lift_checks(table).unwrap_or_default();
        self.lifted.push((table, restore));
        self.link.alter(lift)
    }

    fn restore_checks(&mut self) -> Result<()> {
        self.link
            .alter(self.lifted.drain(..).rev().flat_map(|(_, restore)| restore))
    }

    /// Counts an event on a whole object, and says whether it is to be applied.
    fn survives(&mut self, id: EventId) -> bool {
        self.applied.events += 1;
        self.plan
            .removed
            .get(&id)
            .inspect(|removal| self.applied.nullified.add(removal.rule, 1))
            .is_none()
    }

    fn command(&mut self, place: Place, mut command: Command) -> Result<()> {
        self.stretch = place.id;
        let mut ids = std::mem::take(&mut command.ids).into_iter();
        command
            .changes
            .retain(|_| ids.next().is_some_and(|id| self.survives(id)));
        if !command.changes.is_empty() || command.adopts.is_some() {
            self.flush()?;
            self.link.alter(self.model.command(command)?)?;
        }
        let (plan, log) = (self.plan, self.setting.log);
        for run in plan
            .put_off
            .get(&place.id)
            .into_iter()
            .flatten()
            .flat_map(|(_, rows)| rows.runs())
        {
            Cursor::new(log)
                .read(run.clone(), |id, event| {
                    self.row(place, id, &event).and(GO_ON)
                })
                .map(drop)?;
        }
        Ok(())
    }

    /// Tables that were truncated together must be again, if one references another.
    fn truncate(&mut self, last: EventId, tables: Vec<(EventId, ObjectId)>) -> Result<()> {
        self.stretch = last;
        if tables.iter().filter(|(id, _)| self.survives(*id)).count() == 0 {
            return Ok(());
        }
        self.flush()?;
        let all: Vec<_> = tables
            .into_iter()
            .map(|(_, table)| table)
            .filter(|table| self.model.is_table(*table))
            .collect();
        let mut tables = Vec::new();
        for table in &all {
            if self
                .model
                .schema
                .receivers(*table)
                .iter()
                .all(|receiver| all.contains(receiver))
            {
                tables.push(*table);
            } else if self.setting.uncommitted {
                return Err(Error::failed(
                    "a partition's rows cannot be told from its siblings' before the commit",
                ));
            } else {
                self.link.alter(self.model.copy_siblings_anew(*table)?)?;
            }
        }
        let schema = &self.model.schema;
        let (mut names, mut silence, mut restore) = (Vec::new(), Vec::new(), Vec::new());
        for table in tables {
            let (off, on) = schema.always_triggers(table);
            names.extend(schema.sql_name(table).map(|name| format!("only {name}")));
            silence.extend(off);
            restore.extend(on);
        }
        let emptying = match self.setting.care.delete_for_truncate || names.is_empty() {
            true => names
                .iter()
                .map(|name| format!("delete from {name}"))
                .collect(),
            false => vec![format!("truncate {}", names.join(", "))],
        };
        self.link.alter([silence, emptying, restore].concat())
    }

    fn payload(&mut self, place: Place, object: ObjectId, payload: Payload) -> Result<()> {
        let is_removed = self
            .plan
            .removed_writes
            .contains_key(&(self.stretch, object));
        match payload {
            Payload::SyncBegin => {
                self.stretch = place.id;
                if self.survives(place.id) {
                    self.flush()?;
                    self.link.alter(self.model.begin_sync(object))?;
                }
            }
            Payload::SyncRows(rows) if !is_removed => self.reload_rows(object, rows)?,
            Payload::SyncEnd if !is_removed => {
                self.restore_checks()?;
                self.link.alter(self.model.end_sync(object))?;
            }
            Payload::Sequence(value) => {
                self.applied.events += 1;
                if self.sequences.insert(object, value).is_some() {
                    self.applied.nullified.add(Rule::AppendAppend, 1);
                }
            }
            Payload::Describe(description) => self.check(place, object, description)?,
            Payload::Unsupported(Unsupported {
                message,
                stops_load: true,
            }) if !self.model.has_stale() => {
                return Err(Error::failed(message));
            }
            Payload::Unsupported(Unsupported { message, .. }) => self.model.warn(message),
            _ => {}
        }
        Ok(())
    }

    fn reload_rows(&mut self, id: ObjectId, rows: &[u8]) -> Result<()> {
        self.lift_checks(id)?;
        let schema = &self.model.schema;
        let Some((table, name)) = schema.table(id).zip(schema.load_name(id)) else {
            return Ok(());
        };
        let (silence, restore) = schema.always_triggers(id);
        self.link.alter(silence)?;
        let sql = statements::copy_in(&name, table.stored_columns(), "text");
        self.link.send(
            &sql,
            Format::Text,
            &[],
            Expected {
                rows: None,
                subject: Subject::Rows(id, None),
            },
        )?;
        self.link.conn.queue_copy_data(rows)?;
        self.link.conn.queue_copy_done()?;
        self.link.alter(restore)
    }

    /// Holds the catalog against what the source says of the rows that follow.
    fn check(&mut self, place: Place, table: ObjectId, described: Description) -> Result<()> {
        match self
            .setting
            .catalog
            .lookup(place.snapshot(self.setting.uncommitted), table)?
        {
            Some(shape)
                if self.model.follows(table)
                    && !shape.columns.iter().map(|c| &c.name).eq(&described.columns) =>
            {
                Err(rows::changed_unseen(&described.path.to_string()))
            }
            None if self.model.setup.scope.contains(&described.path)
                && !self.plan.puts_off(table) =>
            {
                if self.setting.uncommitted {
                    return Err(Error::failed(format!(
                        "{} is not defined yet",
                        described.path
                    )));
                }
                self.model.found_unknown(table, &described.path);
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// A value that was read just before its sequence was given new bounds is left for the next
    /// reading to replace.
    fn set_sequences(&mut self) -> Result<()> {
        const SET: &str = "select pg_catalog.setval(seqrelid::pg_catalog.regclass, $2, $3) from pg_catalog.pg_sequence
            where seqrelid = $1::pg_catalog.regclass::pg_catalog.oid and $2::pg_catalog.int8 between seqmin and seqmax";
        for (id, value) in &self.sequences {
            let Some(name) = self.model.schema.sql_name(*id) else {
                continue;
            };
            let params = vec![
                name,
                value.last_value.to_string(),
                value.is_called.to_string(),
            ];
            self.link
                .write(&Write { sql: SET, params }, Expected::default())?;
        }
        Ok(())
    }
}
