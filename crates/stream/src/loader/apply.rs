//! Applies events within one target transaction, which the caller begins and ends.
//!
//! Rows go through a [`Netter`], which is flushed before each event on a whole object that survives
//! the [`Plan`].

mod routing;

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use foldhash::HashSet;
use txferry_core::event::{Event, Kind};
use txferry_core::nullify::{Rule, Tally};
use txferry_core::{Error, EventId, ObjectId, Position, Result};
use txferry_log::Log;

use super::relabel::Relabeler;
use super::retry::RetryMode;
use crate::batch::EventRun;
use crate::catalog::{Catalog, TxnState};
use crate::cursor::{Cursor, Flow, GO_ON};
use crate::items::{self, Command, Item, Place};
use crate::lanes::Route;
use crate::lineage::Landmark;
use crate::model::Model;
use crate::netting::rows::NetRows;
use crate::netting::{Netter, Order, Output};
use crate::payload::{Description, OWN_TXN, Payload, SequenceValue, Time, Unsupported};
use crate::plan::{Mode, Plan, Writes};
use crate::row::{Format, RowChange};
use crate::shape::{self, Shape};
use crate::target::{LoadedTable, Session};
use crate::tuning::Tuning;

/// The events to apply, and how.
pub struct Task<'a> {
    pub log: &'a Log,
    pub catalog: &'a Catalog<Shape>,
    pub tuning: &'a Tuning,
    pub runs: &'a [EventRun],
    pub mode: &'a RetryMode,
    /// That of the source's transactions.
    pub state: TxnState,
    pub has_object_events: bool,
    /// All but rows and the ends of transactions has been loaded before, and is passed over.
    pub is_replay: bool,
}

#[derive(Default)]
pub struct Applied {
    pub reached: Option<Reached>,
    /// The last of the source's commits that had changes. The source need not send others again.
    pub last_commit: Landmark,
    pub events: u64,
    pub nullified: Tally,
    /// How many net changes each table got.
    pub written: BTreeMap<ObjectId, u64>,
    /// If the batch is spread over lanes, where each table's changes went.
    pub routes: BTreeMap<ObjectId, Route>,
}

/// The last event that had a position.
#[derive(Clone, Copy)]
pub struct Reached {
    pub event: EventId,
    pub position: Position,
    /// The latest time of any event so far.
    pub time: Time,
}

impl Applied {
    /// Adds what another part of the same transaction has nullified and written.
    pub fn add_counts(&mut self, part: &Self) {
        self.nullified.merge(&part.nullified);
        for (table, changes) in &part.written {
            *self.written.entry(*table).or_default() += changes;
        }
    }

    #[inline]
    pub fn reach(&mut self, id: EventId, event: &Event) {
        let earlier = self.reached.map(|reached| reached.time).unwrap_or_default();
        self.reached = Some(Reached {
            event: id,
            position: event.position,
            time: earlier.max(Time::of(event)),
        });
    }
}

/// A large batch of committed rows alone may be left at a commit before its end, which
/// [`Applied::reached`] then names.
pub fn apply(session: &mut impl Session, model: &mut Model, task: &Task) -> Result<Applied> {
    let plan = plan(model, task)?;
    let mut applier = Applier {
        out: RowOutput {
            session,
            model,
            applied: Applied::default(),
        },
        task,
        plan: &plan,
        netter: Netter::default(),
        ignored: HashSet::default(),
        relabelers: BTreeMap::new(),
        guarded: BTreeMap::new(),
        last_table: None,
        lifted: Vec::new(),
        sequences: BTreeMap::new(),
        run_after: EventId(0),
        flushed_bytes: 0,
        txn_has_changes: false,
    };
    items::walk(task.log, task.runs, |place, item| applier.item(place, item))?;
    applier.flush()?;
    applier.set_sequences()?;
    Ok(applier.out.applied)
}

fn plan(model: &Model, task: &Task) -> Result<Plan> {
    if !task.has_object_events {
        return Ok(Plan::default());
    }
    // Only committed events make whole objects pointless.
    let mode = match task.state {
        TxnState::Uncommitted => Mode::Uncommitted,
        TxnState::Committed if task.mode.nullify => Mode::Nullify,
        TxnState::Committed => Mode::Plain,
    };
    Plan::new(task.log, task.runs, &model.schema, task.catalog, mode)
}

/// Writes net changes to the target, and counts them.
struct RowOutput<'a, S> {
    session: &'a mut S,
    model: &'a mut Model,
    applied: Applied,
}

impl<S: Session> Output<LoadedTable> for RowOutput<'_, S> {
    #[inline]
    fn removed(&mut self, rule: Rule, _: EventId, _: EventId) {
        self.applied.nullified.add(rule, 1);
    }

    fn write(&mut self, table: &LoadedTable, format: Format, rows: &NetRows) -> Result<()> {
        self.session.write_rows(self.model, table, format, rows)?;
        *self.applied.written.entry(table.id).or_default() += rows.changes().count() as u64;
        Ok(())
    }

    fn blame(&self, table: &LoadedTable, error: Error) -> Error {
        error.context(self.model.name(table.id))
    }
}

struct Applier<'a, S> {
    out: RowOutput<'a, S>,
    task: &'a Task<'a>,
    plan: &'a Plan,
    netter: Netter<LoadedTable>,
    /// The tables whose rows are not loaded, as found since the last flush.
    ignored: HashSet<ObjectId>,
    /// For those of the open tables that need one.
    relabelers: BTreeMap<ObjectId, Relabeler>,
    /// For the tables that lanes share, the cells by which a row can be in another's way.
    guarded: BTreeMap<ObjectId, Vec<usize>>,
    last_table: Option<ObjectId>,
    /// The tables whose checks are lifted at this moment, with the SQL that puts those back.
    lifted: Vec<(ObjectId, Vec<String>)>,
    /// The last value of each sequence.
    sequences: BTreeMap<ObjectId, SequenceValue>,
    /// The event that the present run of rows follows.
    run_after: EventId,
    flushed_bytes: usize,
    txn_has_changes: bool,
}

impl<S: Session> Applier<'_, S> {
    #[inline]
    fn item(&mut self, place: Place, item: Item) -> Flow {
        self.txn_has_changes |= !matches!(item, Item::Boundary(_));
        match item {
            Item::Row(event) => {
                self.out.applied.events += 1;
                self.row(place, place.id, &event)?;
            }
            Item::Boundary(event) => return Ok(self.boundary(place.id, &event)),
            _ if self.task.is_replay => {}
            Item::Command(command) => self.command(place, command)?,
            Item::Truncate(tables) => self.truncate(place.id, tables)?,
            Item::Payload(object, payload) => self.payload(place, object, payload)?,
        }
        GO_ON
    }

    /// Breaks if the batch should end here.
    #[inline]
    fn boundary(&mut self, id: EventId, event: &Event) -> ControlFlow<()> {
        if !matches!(event.kind, Kind::Progress | Kind::AbortTxn) {
            self.out.applied.events += 1;
        }
        if event.position == Position(0) || event.kind == Kind::PrepareTxn {
            return ControlFlow::Continue(());
        }
        self.out.applied.reach(id, event);
        if std::mem::take(&mut self.txn_has_changes) && event.txn != OWN_TXN {
            self.out.applied.last_commit = Landmark::of(event);
        }
        let is_full = self.netter.changed_rows() >= self.task.tuning.batch_changed_rows
            || self.flushed_bytes >= self.task.tuning.batch_written_bytes;
        // A plan holds only for the whole batch.
        if is_full && !self.task.has_object_events {
            return ControlFlow::Break(());
        }
        ControlFlow::Continue(())
    }

    /// `place` says which version of the table the row has.
    #[inline]
    fn row(&mut self, place: Place, id: EventId, event: &Event) -> Result<()> {
        let table = event.object;
        if let Some(removal) = self.plan.removed_writes.get(&self.writes(table)) {
            self.out.applied.nullified.add(removal.rule, 1);
            return Ok(());
        }
        if !self.task.mode.nullify {
            self.keep_order_across_tables(table)?;
        }
        if !self.task.mode.unchecked.is_empty() {
            self.lift_checks(table)?;
        }
        let width = match self.netter.table(table) {
            Some(open) => Some(open.shape.columns.len()),
            None => self.open_table(place, table)?,
        };
        let Some(width) = width else { return Ok(()) };
        let change = RowChange::decode(event.kind, event.payload)?;
        if change.width != width {
            return Err(shape::changed_unseen(&self.out.model.name(table)));
        }
        let mode = self.task.mode;
        if (mode.lanes.is_some() || !mode.loaded.is_empty())
            && !self.is_due_in_lanes(table, &change)?
        {
            return Ok(());
        }
        let relabeled = || self.relabelers.get(&table)?.payload(&change);
        let shortened = || {
            change.old?;
            change.without_unchanged(&self.netter.table(table)?.shape.key)
        };
        match relabeled().or_else(shortened) {
            Some(payload) => {
                let change = RowChange::decode(event.kind, &payload)?;
                self.netter.add(table, id, &change, &mut self.out)?;
            }
            None => self.netter.add(table, id, &change, &mut self.out)?,
        }
        self.bound_memory(table)
    }

    #[inline]
    fn writes(&self, table: ObjectId) -> Writes {
        Writes {
            after: self.run_after,
            table,
        }
    }

    /// The source's order across tables matters to checks and triggers that read other tables.
    fn keep_order_across_tables(&mut self, table: ObjectId) -> Result<()> {
        if let Some(last) = self.last_table
            && last != table
        {
            self.netter.flush_table(last, &mut self.out)?;
        }
        self.last_table = Some(table);
        Ok(())
    }

    /// Returns how many cells the table's rows have, or `None` if they are not loaded.
    fn open_table(&mut self, place: Place, id: ObjectId) -> Result<Option<usize>> {
        if self.ignored.contains(&id) {
            return Ok(None);
        }
        let state = self.task.state;
        let Some(shape) = self.task.catalog.lookup(place.snapshot(state), id)? else {
            return Ok(None);
        };
        let model = &self.out.model;
        let Some(sql_name) = model.schema.sql_name(id).filter(|_| model.follows(id)) else {
            self.ignored.insert(id);
            return Ok(None);
        };
        let relabeler = Relabeler::of(&shape, &model.schema);
        self.relabelers
            .extend(relabeler.map(|relabeler| (id, relabeler)));
        let mode = self.task.mode;
        let order = if mode.nullify && !mode.in_order.contains(&id) {
            Order::Netted
        } else {
            Order::Source
        };
        let width = shape.columns.len();
        let key = shape.key.clone();
        let mut table = LoadedTable {
            id,
            sql_name,
            shape,
            order,
            state,
            route: Route::OWN,
        };
        if let Some(lanes) = mode.lanes {
            table.route = self.route(&table, lanes)?;
        }
        self.netter.open(id, key, order, table);
        Ok(Some(width))
    }

    #[inline]
    fn bound_memory(&mut self, last_table: ObjectId) -> Result<()> {
        let limit = match self.task.state {
            TxnState::Committed => self.task.tuning.batch_memory_bytes,
            TxnState::Uncommitted => self.task.tuning.streaming_memory_bytes,
        };
        if self.netter.bytes() < limit {
            return Ok(());
        }
        // One table that fills the memory by itself is likely to again.
        if self.task.state == TxnState::Uncommitted && self.netter.holds_only(last_table) {
            self.flushed_bytes += self.netter.bytes();
            return self.netter.flush_table_for_more(last_table, &mut self.out);
        }
        self.flush()
    }

    /// Writes out the net changes, and forgets the tables' shapes.
    fn flush(&mut self) -> Result<()> {
        self.flushed_bytes += self.netter.bytes();
        self.netter.flush(&mut self.out)?;
        self.ignored.clear();
        self.relabelers.clear();
        self.restore_checks()
    }

    fn lift_checks(&mut self, table: ObjectId) -> Result<()> {
        let is_lifted = self.lifted.iter().any(|(lifted, _)| *lifted == table);
        if is_lifted || !self.task.mode.unchecked.contains(&table) {
            return Ok(());
        }
        let (lift, restore) = self.out.model.schema.lift_checks(table).unwrap_or_default();
        self.lifted.push((table, restore));
        self.out.session.run_ddl(lift)
    }

    fn restore_checks(&mut self) -> Result<()> {
        let newest_first = self.lifted.drain(..).rev();
        self.out
            .session
            .run_ddl(newest_first.flat_map(|(_, restore)| restore).collect())
    }

    /// Counts an event on a whole object, and says whether it is to be applied.
    fn count_survivor(&mut self, id: EventId) -> bool {
        self.out.applied.events += 1;
        let Some(removal) = self.plan.removed.get(&id) else {
            return true;
        };
        self.out.applied.nullified.add(removal.rule, 1);
        false
    }

    fn command(&mut self, place: Place, command: Command) -> Result<()> {
        self.run_after = place.id;
        let mut surviving = Command {
            sync_scope: command.sync_scope,
            ..Command::default()
        };
        for (id, change) in command.ids.into_iter().zip(command.changes) {
            if self.count_survivor(id) {
                surviving.changes.push(change);
            }
        }
        if !surviving.changes.is_empty() || surviving.sync_scope.is_some() {
            self.flush()?;
            if self.task.mode.deletes_misfits {
                let deletes = self.out.model.delete_misfits(&surviving.changes);
                self.out.session.run_ddl(deletes)?;
            }
            let change = self.out.model.command(surviving)?;
            self.out.session.change_schema(self.out.model, change)?;
        }
        self.deferred_rows(place)
    }

    /// Applies the rows that came before the command which makes their table.
    fn deferred_rows(&mut self, command: Place) -> Result<()> {
        let Some(tables) = self.plan.deferred.get(&command.id) else {
            return Ok(());
        };
        let mut cursor = Cursor::new(self.task.log);
        for run in tables.iter().flat_map(|(_, rows)| rows.runs()) {
            cursor.read_all(run.clone(), |id, event| self.row(command, id, &event))?;
        }
        Ok(())
    }

    /// Tables that were truncated together must be again, since one may reference another.
    fn truncate(&mut self, last: EventId, truncated: Vec<(EventId, ObjectId)>) -> Result<()> {
        self.run_after = last;
        let mut any_survives = false;
        for (id, _) in &truncated {
            any_survives |= self.count_survivor(*id);
        }
        if !any_survives {
            return Ok(());
        }
        self.flush()?;

        let RowOutput { session, model, .. } = &mut self.out;
        let mut tables: Vec<_> = truncated.into_iter().map(|(_, table)| table).collect();
        for table in &tables {
            model.disturb(*table);
        }
        tables.retain(|table| model.follows(*table));
        let mut whole = Vec::new();
        for table in &tables {
            // On the target, the rows of a routed partition may lie in any of its siblings.
            if model
                .schema
                .receivers(*table)
                .iter()
                .all(|receiver| tables.contains(receiver))
            {
                whole.push(*table);
            } else if self.task.state == TxnState::Uncommitted {
                return Err(Error::failed(
                    "a partition's rows cannot be told from its siblings' before the commit",
                ));
            } else {
                session.run_ddl(model.sync_siblings(*table)?)?;
            }
        }
        session.empty_tables(model, &whole, self.task.mode.emptying)
    }

    fn payload(&mut self, place: Place, object: ObjectId, payload: Payload) -> Result<()> {
        let is_removed = self.plan.removed_writes.contains_key(&self.writes(object));
        match payload {
            Payload::SyncBegin => {
                self.run_after = place.id;
                if self.count_survivor(place.id) {
                    self.flush()?;
                    self.out
                        .session
                        .run_ddl(self.out.model.begin_sync(object))?;
                }
            }
            Payload::SyncRows(rows) if !is_removed && self.out.model.loads_reload(object) => {
                self.lift_checks(object)?;
                self.out.session.copy_rows(self.out.model, object, rows)?;
            }
            Payload::SyncEnd if !is_removed => {
                self.restore_checks()?;
                self.out.session.run_ddl(self.out.model.end_sync(object))?;
            }
            Payload::Sequence(value) => {
                self.out.applied.events += 1;
                let earlier = self.sequences.insert(object, value);
                if earlier.is_some() {
                    self.out.applied.nullified.add(Rule::AppendAppend, 1);
                }
            }
            Payload::Describe(description) => self.check_description(place, object, description)?,
            Payload::Unsupported(trouble) => self.unsupported(trouble)?,
            _ => {}
        }
        Ok(())
    }

    fn unsupported(&mut self, trouble: Unsupported) -> Result<()> {
        if !trouble.stops_load {
            self.out.model.warn(trouble.message);
            return Ok(());
        }
        if trouble.objects.is_empty() {
            return Err(unrecorded(trouble.message));
        }
        // A dump has the tables whole in any case.
        let has_sync = self.out.model.setup.dump.is_some();
        if !trouble.relabeled.is_empty() && !has_sync && self.task.state == TxnState::Committed {
            self.flush()?;
            self.out.model.contest(&trouble.relabeled);
            return Ok(());
        }
        self.read_again(&trouble.objects, unrecorded(trouble.message))
    }

    /// Stops following objects of which the stream has not told everything, until they are synced.
    fn read_again(&mut self, objects: &[ObjectId], reason: Error) -> Result<()> {
        if self.task.state == TxnState::Uncommitted {
            return Err(reason);
        }
        self.flush()?;
        self.out.model.read_again(objects, reason.to_string());
        Ok(())
    }

    /// Holds the catalog against what the source says of the rows that follow.
    fn check_description(
        &mut self,
        place: Place,
        table: ObjectId,
        described: Description,
    ) -> Result<()> {
        let model = &mut self.out.model;
        if let Some(shape) = self
            .task
            .catalog
            .lookup(place.snapshot(self.task.state), table)?
        {
            if (model.follows(table) || model.needs_sync(table)) && !shape.fits(&described) {
                let reason = shape::changed_unseen(&described.path.to_string());
                // Only where there are no triggers does a dump look for this, and bring a sync.
                if model.setup.dump.is_some() && model.setup.installed.triggers {
                    return Err(reason);
                }
                return self.read_again(&[table], reason);
            }
        } else if model.setup.scope.contains(&described.path) && !self.plan.defers(table) {
            if self.task.state == TxnState::Uncommitted {
                return Err(Error::failed(format!(
                    "{} is not defined yet",
                    described.path
                )));
            }
            model.found_unknown(table, &described.path);
        }
        Ok(())
    }

    fn set_sequences(&mut self) -> Result<()> {
        for (id, value) in &self.sequences {
            let model = &*self.out.model;
            if model.schema.get(*id).is_some() && model.states().aside(*id).is_none() {
                self.out.session.set_sequence(model, *id, *value)?;
            }
        }
        Ok(())
    }
}

/// The error for a change of the source that cannot be traced to any object.
fn unrecorded(message: String) -> Error {
    Error::failed(message)
        .with_note("the target is as it was before that")
        .with_help(
            "`txferry run --reconcile` makes the target equal again, and writes only what differs; \
             for a dump, run `txferry drop --yes` and start a new one",
        )
}
