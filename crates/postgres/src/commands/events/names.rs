//! Gives each event the name that its object had at that moment.

use foldhash::HashMap;
use txferry_core::event::{Event, Kind};
use txferry_core::nullify::objects::Op;
use txferry_core::{EventId, ObjectId, ObjectPath, Result, SourceTxnId};
use txferry_job::{EventQuery, ListedEvent};
use txferry_pgschema::{Change, Schema};
use txferry_stream::payload::{OWN_TXN, Payload};

/// What each object is called at the present event, committed or not.
pub struct Names {
    committed: Schema,
    open: HashMap<SourceTxnId, TxnChanges>,
    /// From the source's descriptions of rows, which may come before their table is made.
    described: HashMap<ObjectId, ObjectPath>,
}

#[derive(Default)]
struct TxnChanges {
    /// Each with its subtransaction.
    changes: Vec<(SourceTxnId, Change)>,
    /// The committed schema with those changes.
    schema: Option<Schema>,
    /// The tables that it has changed, each with the subtransaction that first did.
    tables: Vec<(SourceTxnId, ObjectId, ObjectPath)>,
}

impl Names {
    pub fn new(committed: Schema) -> Self {
        Self {
            committed,
            open: HashMap::default(),
            described: HashMap::default(),
        }
    }

    /// Takes the dump's next event, and returns its line if it is listed.
    pub fn list(
        &mut self,
        id: EventId,
        event: &Event,
        query: &EventQuery,
    ) -> Result<Option<ListedEvent>> {
        let txn = Some(event.txn).filter(|txn| *txn != OWN_TXN);
        let mut listed = ListedEvent {
            id,
            kind: event.kind.name(),
            txn,
            ..ListedEvent::default()
        };
        match event.kind {
            Kind::OpenTxn => {
                self.open.insert(event.txn, TxnChanges::default());
            }
            Kind::AbortTxn => {
                self.open.remove(&event.txn);
            }
            Kind::AbortSubtxn => self.roll_back(event),
            Kind::CommitTxn => {
                let TxnChanges {
                    changes, tables, ..
                } = self.open.remove(&event.txn).unwrap_or_default();
                for (_, change) in changes {
                    self.committed.tasks(&[change]);
                }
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
                listed.kind = kind.name();
                listed.object = Some(path.to_string());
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
        for (_, change) in &txn.changes {
            schema.tasks(std::slice::from_ref(change));
        }
        txn.schema = Some(schema);
    }

    /// The type and the object of an event, unless it is not listed.
    fn change(&mut self, event: &Event) -> Result<Option<(Kind, ObjectPath)>> {
        let txn = self.open.entry(event.txn).or_default();
        let object = event.object;
        let mut kind = event.kind;
        let own_path = txn.schema.as_ref().and_then(|own| own.path(object));
        let mut path = own_path.or_else(|| self.committed.path(object));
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
                // A table sync sends every record, and most are no news.
                if event.txn == OWN_TXN && before.is_some() {
                    return Ok(None);
                }
                kind = match op {
                    Some(Op::Append) => Kind::Append,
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
            let is_table = |schema: &Schema| schema.table(object).is_some();
            if kind.is_row() || is_table(schema) || is_table(&self.committed) {
                txn.tables.push((event.subtxn, object, path.clone()));
            }
        }
        Ok(Some((kind, path)))
    }
}
