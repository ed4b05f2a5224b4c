//! `txferry events`: lists a dump's events by name, and says which of them a batch would remove.

mod explain;

use explain::Explainer;
use foldhash::HashMap;
use txferry_core::event::{Event, Kind};
use txferry_core::{EventId, ObjectId, ObjectPath, Result, SourceTxnId};
use txferry_dump::Dump;
use txferry_job::{EventQuery, ListedEvent};
use txferry_pgschema::{Change, Schema, Settings};
use txferry_stream::payload::Payload;

use crate::commands::dump;

/// A longer listing is nullified as several batches of this many events.
const MAX_BATCH_EVENTS: usize = 500_000;

pub fn list(
    place: &str,
    query: &EventQuery,
    each: &mut dyn FnMut(ListedEvent) -> Result<()>,
) -> Result<()> {
    let dump = Dump::open_existing(place)?;
    let (first, copy) = dump::first_copy(&dump)?;
    let records = dump::records(&dump, first)?;
    let settings = copy.setup.settings(copy.setup.source_version);
    let schema = Schema::new(records.clone(), settings.clone());
    let mut explainer = query
        .nullify
        .then(|| Explainer::new(schema, copy.setup.installed.generated_columns))
        .transpose()?;
    let mut names = Names::new(Schema::new(
        records,
        Settings {
            scope: Default::default(),
            ..settings
        },
    ));
    let mut left = query.max.unwrap_or(u64::MAX);
    // Names and definitions build on those before, so the dump is always read from its start.
    'frames: for frame in dump.frames(EventId(0)) {
        query.stop.check()?;
        let frame = frame?;
        explainer
            .iter()
            .try_for_each(|explainer| explainer.keep(&frame))?;
        for event in frame.events() {
            let (id, event) = event?;
            if left == 0 {
                break 'frames;
            }
            let listed = names.list(id, &event, query)?.filter(|_| id > query.after);
            left -= u64::from(listed.is_some());
            match &mut explainer {
                None => listed.into_iter().try_for_each(&mut *each)?,
                Some(explainer) => {
                    explainer.accept(&event, listed)?;
                    if id == query.after || explainer.len() >= MAX_BATCH_EVENTS {
                        explainer
                            .end_batch()?
                            .into_iter()
                            .try_for_each(&mut *each)?;
                    }
                }
            }
        }
    }
    explainer
        .iter_mut()
        .try_for_each(|explainer| explainer.end_batch()?.into_iter().try_for_each(&mut *each))
}

/// What each object is called at the present event, committed or not.
struct Names {
    committed: Schema,
    open: HashMap<SourceTxnId, OpenTxn>,
    /// From the source's descriptions of rows, which may come before their table is made.
    described: HashMap<ObjectId, ObjectPath>,
}

#[derive(Default)]
struct OpenTxn {
    /// Each with its subtransaction.
    changes: Vec<(SourceTxnId, Change)>,
    /// The committed schema with those changes.
    schema: Option<Schema>,
    /// The tables that it has changed, each with the subtransaction that first did.
    tables: Vec<(SourceTxnId, ObjectId, ObjectPath)>,
}

impl Names {
    fn new(committed: Schema) -> Self {
        Self {
            committed,
            open: HashMap::default(),
            described: HashMap::default(),
        }
    }

    fn list(
        &mut self,
        id: EventId,
        event: &Event,
        query: &EventQuery,
    ) -> Result<Option<ListedEvent>> {
        let txn = Some(event.txn).filter(|txn| txn.0 != 0);
        let mut listed = ListedEvent {
            id,
            kind: event.kind.name(),
            txn,
            ..ListedEvent::default()
        };
        match event.kind {
            Kind::OpenTxn => _ = self.open.insert(event.txn, OpenTxn::default()),
            Kind::AbortTxn => _ = self.open.remove(&event.txn),
            Kind::AbortSubtxn => self.roll_back(event),
            Kind::CommitTxn => {
                let OpenTxn {
                    changes, tables, ..
                } = self.open.remove(&event.txn).unwrap_or_default();
                changes
                    .into_iter()
                    .for_each(|(_, change)| _ = self.committed.tasks(&[change]));
                let in_scope = tables
                    .into_iter()
                    .filter(|(.., path)| query.scope.contains(path));
                listed.objects = Some(in_scope.map(|(.., path)| path.to_string()).collect());
            }
            Kind::PrepareTxn | Kind::Progress | Kind::Resume => {}
            _ => {
                let Some((kind, path)) = self.change(event)? else {
                    return Ok(None);
                };
                (listed.kind, listed.object) = (kind.name(), Some(path.to_string()));
                return Ok(query.scope.contains(&path).then_some(listed));
            }
        }
        // txferry's own transactions are only a wrapping.
        Ok(txn.map(|_| listed))
    }

    fn roll_back(&mut self, event: &Event) {
        let Some(txn) = self.open.get_mut(&event.txn) else {
            return;
        };
        // A later subtransaction has a higher id, and the transaction itself has the lowest.
        let is_undone = |subtxn: &SourceTxnId| *subtxn >= event.subtxn;
        txn.tables.retain(|(subtxn, ..)| !is_undone(subtxn));
        txn.changes.retain(|(subtxn, _)| !is_undone(subtxn));
        let mut schema = self.committed.clone();
        txn.changes
            .iter()
            .for_each(|(_, change)| _ = schema.tasks(std::slice::from_ref(change)));
        txn.schema = Some(schema);
    }

    /// The type and the object of an event, unless it is not listed.
    fn change(&mut self, event: &Event) -> Result<Option<(Kind, ObjectPath)>> {
        let (txn, object) = (self.open.entry(event.txn).or_default(), event.object);
        let (mut kind, mut path) = (
            event.kind,
            txn.schema
                .as_ref()
                .and_then(|own| own.path(object))
                .or_else(|| self.committed.path(object)),
        );
        match Payload::of(event)? {
            Some(Payload::Describe(description)) => {
                self.described.insert(object, description.path);
                return Ok(None);
            }
            Some(Payload::Change { change, .. }) => {
                let schema = txn.schema.get_or_insert_with(|| self.committed.clone());
                let before = schema.get(object).cloned();
                let op = schema
                    .tasks(std::slice::from_ref(&change))
                    .first()
                    .map(|task| task.op);
                // A refresh sends every record, and most are no news.
                if event.txn.0 == 0 && before.is_some() {
                    return Ok(None);
                }
                kind = match op {
                    Some(txferry_core::nullify::objects::Op::Append) => Kind::Append,
                    _ if kind == Kind::Alter && path.is_none() => Kind::Create,
                    _ => kind,
                };
                path = schema.path(object).or(path);
                txn.changes.push((event.subtxn, *change));
            }
            _ if kind == Kind::Control => return Ok(None),
            _ => {}
        }
        let Some(path) = path.or_else(|| self.described.get(&object).cloned()) else {
            return Ok(None);
        };
        if !txn
            .tables
            .iter()
            .rev()
            .any(|(_, table, _)| *table == object)
        {
            let schema = txn.schema.as_ref().unwrap_or(&self.committed);
            let is_table = |schema: &Schema| {
                schema
                    .get(object)
                    .is_some_and(|record| record.table().is_some())
            };
            if kind.is_row() || is_table(schema) || is_table(&self.committed) {
                txn.tables.push((event.subtxn, object, path.clone()));
            }
        }
        Ok(Some((kind, path)))
    }
}
