//! Marks the listed events that a load of the same batch would remove, by running the loader's own
//! planning and netting.

use foldhash::HashMap;
use txferry_core::event::{Event, Frame, Kind};
use txferry_core::nullify::Rule;
use txferry_core::{Error, EventId, ObjectId, Position, Result, SourceTxnId};
use txferry_job::ListedEvent;
use txferry_log::{Limits, Log};
use txferry_pgschema::Schema;
use txferry_stream::batch::{Checkpoint, EventRun};
use txferry_stream::catalog::{Catalog, TxnState};
use txferry_stream::cursor::GO_ON;
use txferry_stream::items::{self, Item, Place};
use txferry_stream::netting::rows::NetRows;
use txferry_stream::netting::{Netter, Order, Output};
use txferry_stream::payload::Payload;
use txferry_stream::plan::{Mode, Plan, Removal, Writes};
use txferry_stream::reader;
use txferry_stream::row::{Format, RowChange};
use txferry_stream::sequencer::Sequencer;
use txferry_stream::setup::Setup;
use txferry_stream::shape::{self, Shape};
use txferry_stream::tuning::Tuning;

pub struct Explainer {
    log: Log,
    _folder: tempfile::TempDir,
    setup: Setup,
    schema: Schema,
    catalog: Catalog<Shape>,
    sequencer: Sequencer,
    /// The batch's first event. One before it can be neither removed nor relied on.
    start: EventId,
    listing: Listing,
    /// The events in the batch of each transaction that has not ended.
    open: HashMap<SourceTxnId, Vec<TxnEvent>>,
    /// Those of each transaction that has both opened and committed in the batch.
    committed: Vec<Vec<TxnEvent>>,
}

#[derive(Clone, Copy)]
struct TxnEvent {
    id: EventId,
    subtxn: SourceTxnId,
}

/// The batch's events, in the order of their ids.
#[derive(Default)]
struct Listing(Vec<ListedEvent>);

impl Listing {
    fn index(&self, id: EventId) -> Option<usize> {
        self.0.binary_search_by_key(&id, |event| event.id).ok()
    }

    fn get(&self, id: EventId) -> Option<&ListedEvent> {
        self.0.get(self.index(id)?)
    }

    fn remove(&mut self, id: EventId, rule: Rule, by: EventId) {
        if let Some(index) = self.index(id) {
            self.0[index].rule = Some(rule);
            self.0[index].nullified_by = Some(by);
        }
    }

    /// Marks the events that the plan alone removes, but for the rows that are met in their place.
    fn remove_planned(&mut self, plan: &Plan) {
        for (&id, &Removal { rule, by }) in &plan.removed {
            // The loader lets the last definition create the object; a reader expects that of the
            // CREATE.
            if rule == Rule::CreateAlter {
                self.remove(by, rule, id);
            } else {
                self.remove(id, rule, by);
            }
        }
        for (&after, tables) in &plan.deferred {
            for (table, rows) in tables {
                let Some(removal) = plan.removed_writes.get(&Writes {
                    after,
                    table: *table,
                }) else {
                    continue;
                };
                for id in rows.runs().iter().cloned().flatten() {
                    self.remove(EventId(id), removal.rule, removal.by);
                }
            }
        }
    }

    /// A transaction of which nothing survives goes too.
    fn remove_if_empty(&mut self, events: &[TxnEvent]) {
        let [open, .., commit] = *events else { return };
        let is_kept = |event: &ListedEvent| event.object.is_some() && event.rule.is_none();
        if events
            .iter()
            .any(|event| self.get(event.id).is_some_and(is_kept))
        {
            return;
        }
        for TxnEvent { id, .. } in events {
            if self.get(*id).is_some_and(|event| event.rule.is_none()) {
                let by = if *id == commit.id { open.id } else { commit.id };
                self.remove(*id, Rule::Empty, by);
            }
        }
    }
}

impl Output<()> for Listing {
    fn removed(&mut self, rule: Rule, event: EventId, by: EventId) {
        self.remove(event, rule, by);
    }

    /// What survives is listed already.
    fn write(&mut self, (): &(), _: Format, _: &NetRows) -> Result<()> {
        Ok(())
    }
}

impl Explainer {
    pub fn new(schema: Schema, setup: Setup) -> Result<Self> {
        let folder = tempfile::tempdir()
            .map_err(|error| Error::failed(format!("cannot make a temporary folder: {error}")))?;
        let start = EventId(1);
        let log = Log::open(folder.path(), Limits::default())?;
        log.reset("events", start, Position(0))?;
        Ok(Self {
            log,
            _folder: folder,
            catalog: shape::catalog_of(&schema, &setup),
            setup,
            schema,
            sequencer: Sequencer::new(Checkpoint::default(), start),
            start,
            listing: Listing::default(),
            open: HashMap::default(),
            committed: Vec::new(),
        })
    }

    /// Takes each frame of the dump, before its events.
    pub fn keep(&self, frame: &Frame) -> Result<()> {
        self.log.append_frame(frame)
    }

    pub fn len(&self) -> usize {
        self.listing.0.len()
    }

    /// Takes each event of the dump, with its line if it is listed.
    pub fn accept(&mut self, event: &Event, listed: Option<ListedEvent>) -> Result<()> {
        reader::read_event(&mut self.sequencer, &self.catalog, &self.setup, event)?;
        if let Some(listed) = listed {
            let id = listed.id;
            self.listing.0.push(listed);
            self.follow_txn(id, event);
        }
        Ok(())
    }

    /// Marks what an abort takes back, and keeps each transaction's other events together.
    fn follow_txn(&mut self, id: EventId, event: &Event) {
        let events = self.open.entry(event.txn).or_default();
        let first = events.first().and_then(|first| self.listing.get(first.id));
        let open = first
            .filter(|first| first.kind == Kind::OpenTxn.name())
            .map(|open| open.id);
        let first_undone = match event.kind {
            Kind::OpenTxn | Kind::AbortTxn => Some(0),
            Kind::AbortSubtxn => events
                .iter()
                .position(|earlier| earlier.subtxn == event.subtxn),
            _ => None,
        };
        for undone in events.drain(first_undone.unwrap_or(events.len())..) {
            self.listing.remove(undone.id, Rule::Aborted, id);
        }

        if !matches!(event.kind, Kind::AbortTxn | Kind::AbortSubtxn) {
            events.push(TxnEvent {
                id,
                subtxn: event.subtxn,
            });
        } else if let Some(open) = open {
            // Without the open in this batch, the abort is still needed by whoever has had the
            // transaction's start.
            self.listing.remove(id, Rule::Aborted, open);
        }
        if matches!(event.kind, Kind::CommitTxn | Kind::AbortTxn) {
            let events = self.open.remove(&event.txn).unwrap_or_default();
            if event.kind == Kind::CommitTxn && open.is_some() {
                self.committed.push(events);
            }
        }
    }

    /// Returns the batch's events, with the removed ones marked.
    pub fn end_batch(&mut self) -> Result<Vec<ListedEvent>> {
        while let Some(batch) = self.sequencer.take_batch() {
            let before = clip(&batch.runs, 0, self.start.0);
            let within = clip(&batch.runs, self.start.0, u64::MAX);
            self.follow_schema(&before)?;
            if self.len() > 0 {
                self.mark(&within)?;
            }
            self.follow_schema(&within)?;
        }
        for events in self.committed.drain(..) {
            self.listing.remove_if_empty(&events);
        }
        self.open.clear();
        self.start = self.sequencer.next_id();
        Ok(std::mem::take(&mut self.listing).0)
    }

    fn follow_schema(&mut self, runs: &[EventRun]) -> Result<()> {
        items::walk(&self.log, runs, |_, item| {
            if let Item::Command(command) = item {
                self.schema.tasks(&command.changes);
            }
            GO_ON
        })
    }

    fn mark(&mut self, runs: &[EventRun]) -> Result<()> {
        let plan = Plan::new(&self.log, runs, &self.schema, &self.catalog, Mode::Nullify)?;
        self.listing.remove_planned(&plan);
        let mut marker = RowMarker {
            listing: &mut self.listing,
            plan: &plan,
            catalog: &self.catalog,
            netter: Netter::default(),
            sequences: HashMap::default(),
            run_after: EventId(0),
        };
        items::walk(&self.log, runs, |place, item| {
            marker.item(place, item)?;
            GO_ON
        })
    }
}

/// The parts of these runs that lie from `start` to before `end`.
fn clip(runs: &[EventRun], start: u64, end: u64) -> Vec<EventRun> {
    let clipped = |run: &EventRun| EventRun {
        ids: run.ids.start.max(start)..run.ids.end.min(end),
        txn: run.txn.clone(),
    };
    runs.iter()
        .map(clipped)
        .filter(|run| !run.ids.is_empty())
        .collect()
}

/// Marks the rows and the values of sequences that a load would not write.
struct RowMarker<'a> {
    listing: &'a mut Listing,
    plan: &'a Plan,
    catalog: &'a Catalog<Shape>,
    netter: Netter<()>,
    /// The last event of each sequence.
    sequences: HashMap<ObjectId, EventId>,
    /// The event that the present run of rows follows.
    run_after: EventId,
}

impl RowMarker<'_> {
    fn item(&mut self, place: Place, item: Item) -> Result<()> {
        match item {
            Item::Row(event) => self.row(place, &event),
            Item::Payload(sequence, Payload::Sequence(_)) => {
                if let Some(earlier) = self.sequences.insert(sequence, place.id) {
                    self.listing.remove(earlier, Rule::AppendAppend, place.id);
                }
                Ok(())
            }
            Item::Command(command) => self.object_events(place, command.ids),
            Item::Truncate(tables) => {
                self.object_events(place, tables.into_iter().map(|(id, _)| id).collect())
            }
            Item::Payload(_, Payload::SyncBegin) => self.object_events(place, vec![place.id]),
            Item::Payload(..) | Item::Boundary(_) => Ok(()),
        }
    }

    fn row(&mut self, place: Place, event: &Event) -> Result<()> {
        let table = event.object;
        if let Some(removal) = self.plan.removed_writes.get(&Writes {
            after: self.run_after,
            table,
        }) {
            self.listing.remove(place.id, removal.rule, removal.by);
            return Ok(());
        }
        if self.netter.table(table).is_none() {
            let Some(shape) = self
                .catalog
                .lookup(place.snapshot(TxnState::Committed), table)?
            else {
                return Ok(());
            };
            self.netter
                .open(table, shape.key.clone(), Order::Netted, ());
        }
        let change = RowChange::decode(event.kind, event.payload)?;
        self.netter.add(table, place.id, &change, self.listing)?;
        if self.netter.bytes() >= Tuning::default().batch_memory_bytes {
            self.netter.flush(self.listing)?;
        }
        Ok(())
    }

    /// No row is netted across an event on a whole object that survives.
    fn object_events(&mut self, place: Place, ids: Vec<EventId>) -> Result<()> {
        self.run_after = place.id;
        if ids.iter().any(|id| !self.plan.removed.contains_key(id)) {
            self.netter.flush(self.listing)?;
        }
        Ok(())
    }
}
