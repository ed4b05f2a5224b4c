//! Marks the listed events that a load of the same batch would remove, by running the loader's own
//! planning.

use foldhash::HashMap;
use txferry_core::event::{Event, Frame, Kind};
use txferry_core::nullify::Rule;
use txferry_core::{Error, EventId, ObjectId, Position, Result, SourceTxnId};
use txferry_job::ListedEvent;
use txferry_log::{Limits, Log};
use txferry_pgschema::Schema;
use txferry_stream::catalog::Catalog;
use txferry_stream::items::{self, GO_ON, Item};
use txferry_stream::netting::rows::NetRows;
use txferry_stream::payload::Payload;
use txferry_stream::plan::{Mode, Plan, Removal};
use txferry_stream::row::RowChange;
use txferry_stream::sequencer::{Checkpoint, EventRun, Sequencer};
use txferry_stream::shape::{self, Shape};

pub struct Explainer {
    log: Log,
    _folder: tempfile::TempDir,
    schema: Schema,
    catalog: Catalog<Shape>,
    generated_columns: bool,
    sequencer: Sequencer,
    /// The batch's first event. One before it can be neither removed nor relied on.
    start: EventId,
    batch: Listing,
    /// The events in the batch of each transaction that has not ended, with their subtransactions.
    open: HashMap<SourceTxnId, Vec<(EventId, SourceTxnId)>>,
    committed: Vec<Vec<(EventId, SourceTxnId)>>,
}

#[derive(Default)]
struct Listing(Vec<ListedEvent>);

impl Listing {
    fn get(&mut self, id: EventId) -> Option<&mut ListedEvent> {
        self.0
            .binary_search_by_key(&id, |event| event.id)
            .ok()
            .map(|at| &mut self.0[at])
    }

    fn remove(&mut self, id: EventId, rule: Rule, by: EventId) {
        if let Some(event) = self.get(id) {
            (event.rule, event.nullified_by) = (Some(rule), Some(by));
        }
    }

    fn is(&mut self, id: EventId, kind: Kind) -> bool {
        self.get(id).is_some_and(|event| event.kind == kind.name())
    }
}

impl Explainer {
    pub fn new(schema: Schema, generated_columns: bool) -> Result<Self> {
        let folder = tempfile::tempdir()
            .map_err(|error| Error::failed(format!("cannot make a temporary folder: {error}")))?;
        let (log, start) = (Log::open(folder.path(), Limits::default())?, EventId(1));
        log.reset("events", start, Position(0))?;
        let (catalog, sequencer) = (
            shape::catalog_of(&schema, generated_columns),
            Sequencer::new(Checkpoint::default(), start),
        );
        let (batch, open, committed) = Default::default();
        Ok(Self {
            log,
            _folder: folder,
            schema,
            catalog,
            generated_columns,
            sequencer,
            start,
            batch,
            open,
            committed,
        })
    }

    pub fn keep(&self, frame: &Frame) -> Result<()> {
        self.log.append_frame(frame).map(drop)
    }

    pub fn len(&self) -> usize {
        self.batch.0.len()
    }

    pub fn accept(&mut self, event: &Event, listed: Option<ListedEvent>) -> Result<()> {
        shape::read_event(
            &mut self.sequencer,
            &self.catalog,
            self.generated_columns,
            event,
        )?;
        let Some(listed) = listed else { return Ok(()) };
        let id = listed.id;
        self.batch.0.push(listed);
        let events = self.open.entry(event.txn).or_default();
        let first_undone = match event.kind {
            Kind::OpenTxn | Kind::AbortTxn => 0,
            Kind::AbortSubtxn => events
                .iter()
                .position(|(_, subtxn)| *subtxn == event.subtxn)
                .unwrap_or(events.len()),
            _ => events.len(),
        };
        let first = events
            .first()
            .map(|(first, _)| *first)
            .filter(|first| self.batch.is(*first, Kind::OpenTxn));
        events
            .drain(first_undone..)
            .for_each(|(undone, _)| self.batch.remove(undone, Rule::Aborted, id));
        match (event.kind, first) {
            // An abort is still needed by whoever has had the transaction's start.
            (Kind::AbortTxn | Kind::AbortSubtxn, Some(open)) => {
                self.batch.remove(id, Rule::Aborted, open)
            }
            (Kind::AbortTxn | Kind::AbortSubtxn, None) => {}
            _ => events.push((id, event.subtxn)),
        }
        if matches!(event.kind, Kind::CommitTxn | Kind::AbortTxn) {
            self.committed.extend(
                self.open
                    .remove(&event.txn)
                    .filter(|_| event.kind == Kind::CommitTxn && first.is_some()),
            );
        }
        Ok(())
    }

    pub fn end_batch(&mut self) -> Result<Vec<ListedEvent>> {
        while let Some(batch) = self.sequencer.take_batch() {
            let clipped = |ids: fn(&EventRun, u64) -> std::ops::Range<u64>| {
                let parts = batch.parts.iter().map(|part| EventRun {
                    ids: ids(part, self.start.0),
                    ..part.clone()
                });
                parts
                    .filter(|part| !part.ids.is_empty())
                    .collect::<Vec<_>>()
            };
            let before = clipped(|part, start| part.ids.start..part.ids.end.min(start));
            let within = clipped(|part, start| part.ids.start.max(start)..part.ids.end);
            self.follow_schema(&before)?;
            if self.len() > 0 {
                self.mark(&within)?;
            }
            self.follow_schema(&within)?;
        }
        for events in std::mem::take(&mut self.committed) {
            self.mark_if_empty(&events);
        }
        self.open.clear();
        self.start = self.sequencer.next_id();
        Ok(std::mem::take(&mut self.batch).0)
    }

    fn follow_schema(&mut self, parts: &[EventRun]) -> Result<()> {
        items::walk(&self.log, parts, |_, item| {
            if let Item::Command(command) = item {
                self.schema.tasks(&command.changes);
            }
            GO_ON
        })
    }

    fn mark(&mut self, parts: &[EventRun]) -> Result<()> {
        let (plan, batch) = (
            Plan::new(&self.log, parts, &self.schema, &self.catalog, Mode::Nullify)?,
            &mut self.batch,
        );
        for (id, Removal { rule, by }) in &plan.removed {
            // The loader lets the last definition create the object; a reader expects that of the
            // CREATE.
            if *rule == Rule::CreateAlter {
                batch.remove(*by, *rule, *id)
            } else {
                batch.remove(*id, *rule, *by)
            }
        }
        for (command, (table, rows)) in plan
            .put_off
            .iter()
            .flat_map(|(id, tables)| tables.iter().map(move |t| (id, t)))
        {
            let Some(Removal { rule, by }) = plan.removed_writes.get(&(*command, *table)) else {
                continue;
            };
            rows.runs()
                .iter()
                .cloned()
                .flatten()
                .for_each(|id| batch.remove(EventId(id), *rule, *by));
        }
        let (mut stretch, mut tables, mut sequences) = (
            EventId(0),
            HashMap::<ObjectId, NetRows>::default(),
            HashMap::default(),
        );
        items::walk(&self.log, parts, |place, item| {
            let ids = match item {
                Item::Row(event) => {
                    if let Some(Removal { rule, by }) =
                        plan.removed_writes.get(&(stretch, event.object))
                    {
                        batch.remove(place.id, *rule, *by);
                    } else if let Some(shape) =
                        self.catalog.lookup(place.snapshot(false), event.object)?
                    {
                        let net = tables
                            .entry(event.object)
                            .or_insert_with(|| NetRows::new(shape.key.clone()));
                        net.add(
                            place.id,
                            &RowChange::decode(event.kind, event.payload)?,
                            |rule, id, by| batch.remove(id, rule, by),
                        )?;
                    }
                    if tables
                        .get(&event.object)
                        .is_some_and(|net| net.bytes() > MAX_TABLE_BYTES)
                    {
                        tables.clear();
                    }
                    return GO_ON;
                }
                Item::Payload(sequence, Payload::Sequence(_)) => {
                    sequences
                        .insert(sequence, place.id)
                        .inspect(|id| batch.remove(*id, Rule::AppendAppend, place.id));
                    return GO_ON;
                }
                Item::Command(command) => command.ids,
                Item::Truncate(truncated) => truncated.into_iter().map(|(id, _)| id).collect(),
                Item::Payload(_, Payload::SyncBegin) => vec![place.id],
                Item::Payload(..) | Item::Boundary(_) => return GO_ON,
            };
            stretch = place.id;
            if ids.iter().any(|id| !plan.removed.contains_key(id)) {
                tables.clear();
            }
            GO_ON
        })
    }

    /// A transaction of which nothing survives goes too.
    fn mark_if_empty(&mut self, events: &[(EventId, SourceTxnId)]) {
        let [(open, _), .., (commit, _)] = *events else {
            return;
        };
        let is_kept = |event: &mut ListedEvent| event.object.is_some() && event.rule.is_none();
        if events
            .iter()
            .any(|(id, _)| self.batch.get(*id).is_some_and(is_kept))
        {
            return;
        }
        for (id, _) in events {
            if self
                .batch
                .get(*id)
                .is_some_and(|event| event.rule.is_none())
            {
                self.batch
                    .remove(*id, Rule::Empty, if *id == commit { open } else { commit });
            }
        }
    }
}

const MAX_TABLE_BYTES: usize = 64 << 20;
