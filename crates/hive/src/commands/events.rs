//! Events as others see them: stored in a dump, and listed from there or from a metastore.
//!
//! A dump numbers its own events, one for each object. A metastore's keep the ids of its
//! notifications.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use txferry_core::event::{self, Block, Kind};
use txferry_core::nullify::objects::Removal;
use txferry_core::{Error, EventId, ObjectPath, Position, Result, Scope, SourceTxnId};
use txferry_dump::{Dump, IncrementWriter};
use txferry_job::{EventQuery, ListedEvent};

use crate::capture::change::{Change, Verb};
use crate::capture::history::History;
use crate::capture::notifications::{self, Record};
use crate::dump::IncrementMeta;
use crate::image::Image;
use crate::image::acid;
use crate::metastore::Metastore;
use crate::model::names::lower_case;

const BLOCK_BYTES: usize = 1 << 20;
/// How many notifications before a batch are searched for the writes of the transactions that
/// commit in it.
const LOOK_BACK: u64 = 20_000;

fn kind_of(change: &Change) -> Kind {
    match change {
        Change::Open { .. } => Kind::OpenTxn,
        Change::Commit { .. } => Kind::CommitTxn,
        Change::Abort { .. } => Kind::AbortTxn,
        Change::WriteId { .. } => Kind::Insert,
        Change::Database { verb, .. }
        | Change::Function { verb, .. }
        | Change::Table { verb, .. } => match verb {
            Verb::Create => Kind::Create,
            Verb::Drop => Kind::Drop,
            Verb::Truncate => Kind::Truncate,
            Verb::Append | Verb::Overwrite => Kind::Append,
            Verb::Write(_) => Kind::Insert,
            _ => Kind::Alter,
        },
    }
}

fn object_of(change: &Change) -> Option<String> {
    match change {
        Change::Open { .. } | Change::Commit { .. } | Change::Abort { .. } => None,
        Change::WriteId { table, .. } => Some(table.to_string()),
        Change::Database { db, .. } => Some(db.clone()),
        Change::Function { db, name, .. } => Some(format!("{db}.{name}()")),
        Change::Table {
            table, partition, ..
        } => Some(table.show(partition.as_deref())),
    }
}

/// For each transaction, its tables and their partitions. Files tell which those are where there is
/// an image; events can only hint at them, and credit a partition to every transaction that was
/// then writing to its table.
fn changed_objects(history: &History, image: Option<&Image>) -> HashMap<u64, Vec<String>> {
    let (mut writing, mut hints) = (
        HashMap::<usize, BTreeSet<u64>>::new(),
        HashMap::<_, BTreeSet<&str>>::new(),
    );
    for event in &history.events {
        match (&event.record.change, event.table) {
            (Change::WriteId { txn, .. }, Some(table)) => {
                _ = writing.entry(table).or_default().insert(*txn)
            }
            (Change::Commit { txn, .. } | Change::Abort { txn }, _) => {
                let tables = history
                    .txns
                    .get(txn)
                    .into_iter()
                    .flat_map(|txn| &txn.writes);
                tables.for_each(|(table, _)| _ = writing.entry(*table).or_default().remove(txn));
            }
            (
                Change::Table {
                    partition: Some(name),
                    verb: Verb::Create | Verb::Describe | Verb::Write(_),
                    ..
                },
                Some(table),
            ) => {
                let suspects = writing
                    .get(&table)
                    .into_iter()
                    .flatten()
                    .filter(|txn| event.txn.is_none_or(|it| it == **txn));
                suspects.for_each(|txn| _ = hints.entry((*txn, table)).or_default().insert(name));
            }
            _ => {}
        }
    }
    let mut listed = BTreeMap::<_, BTreeSet<&str>>::new();
    for table in image.iter().flat_map(|image| &image.tables) {
        for (name, folder) in table
            .content
            .iter()
            .flat_map(|it| &it.parts)
            .filter_map(|it| it.name().zip(it.folder.as_ref()))
        {
            let own = acid::folders(&folder.files)
                .into_iter()
                .filter(|(_, it)| it.low == it.high || it.kind == acid::Kind::Base);
            own.for_each(|(_, folder)| {
                _ = listed
                    .entry((&table.name, folder.high))
                    .or_default()
                    .insert(name)
            });
        }
    }
    let objects = |txn: u64, (index, id): &(usize, u64)| {
        let table = &history.tables[*index];
        let partitions = listed
            .get(&(&table.name, *id))
            .filter(|_| table.is_alive)
            .or(hints.get(&(txn, *index)));
        let partitions = partitions
            .into_iter()
            .flatten()
            .map(|name| table.name.show(Some(name)));
        [table.name.to_string()]
            .into_iter()
            .chain(partitions)
            .collect::<Vec<_>>()
    };
    history
        .txns
        .iter()
        .map(|(id, txn)| {
            (
                *id,
                txn.writes
                    .iter()
                    .flat_map(|write| objects(*id, write))
                    .collect(),
            )
        })
        .collect()
}

pub fn append(writer: &IncrementWriter, history: &History, image: &Image) -> Result<()> {
    let (mut changed, mut block) = (changed_objects(history, Some(image)), Block::default());
    for event in &history.events {
        let mut change = event.record.change.clone();
        if let Change::Commit { txn, objects } = &mut change {
            *objects = changed.remove(txn).unwrap_or_default();
        }
        let (payload, position) = (
            serde_json::json!(change).to_string(),
            Position(event.record.position),
        );
        let stored = event::Event::new(kind_of(&change), SourceTxnId(event.txn.unwrap_or(0)));
        block.push(event::Event {
            position,
            payload: payload.as_bytes(),
            ..stored
        });
        if block.bytes().len() >= BLOCK_BYTES {
            writer.append(&std::mem::take(&mut block))?;
        }
    }
    writer.append(&block).map(drop)
}

pub fn list(
    place: &str,
    query: &EventQuery,
    each: &mut dyn FnMut(ListedEvent) -> Result<()>,
) -> Result<()> {
    let query = EventQuery {
        scope: lower_case(&query.scope),
        ..query.clone()
    };
    let (history, start) = if place.starts_with("thrift://") {
        from_metastore(place, &query)?
    } else {
        (from_dump(place, &query)?, 0)
    };
    let range = start..history.events.len();
    let removals = if query.nullify {
        history.nullify(range.clone())
    } else {
        vec![None; range.len()]
    };
    let mut changed = changed_objects(&history, None);
    let events: Vec<_> = history.events[range].iter().zip(removals).collect();
    // The partitions of one notification make one line, which goes only if all of them do.
    for line in
        events.chunk_by(|a, b| a.0.record.position == b.0.record.position && a.0.txn == b.0.txn)
    {
        let (first, change) = (line[0].0, &line[0].0.record.change);
        let removal: Option<Removal> = line
            .iter()
            .map(|it| it.1)
            .reduce(|all, next| all.and(next))
            .flatten();
        let shown = line.iter().filter(|it| it.1.is_none() || removal.is_some());
        let objects: BTreeSet<String> = shown
            .filter_map(|it| object_of(&it.0.record.change))
            .collect();
        let (object, objects) = match change {
            Change::Commit { txn, objects } if objects.is_empty() => {
                (None, Some(changed.remove(txn).unwrap_or_default()))
            }
            Change::Commit { objects, .. } => (None, Some(objects.clone())),
            Change::Table { table, .. } if objects.len() > 1 => {
                (Some(table.to_string()), Some(objects.into_iter().collect()))
            }
            _ => (objects.into_iter().next(), None),
        };
        each(ListedEvent {
            id: EventId(first.record.position),
            kind: if matches!(change, Change::WriteId { .. }) {
                "WRITE_ID"
            } else {
                kind_of(change).name()
            },
            txn: first.txn.map(SourceTxnId),
            object,
            objects,
            rule: removal.map(|removal| removal.rule),
            nullified_by: removal
                .map(|removal| EventId(history.events[removal.by].record.position)),
        })?;
    }
    Ok(())
}

/// The records' positions are the dump's own ids.
fn from_dump(place: &str, query: &EventQuery) -> Result<History> {
    let (dump, mut history) = (Dump::open_existing(place)?, History::default());
    dump.increments()
        .iter()
        .try_for_each(|increment| IncrementMeta::of(increment).map(drop))?;
    let oldest = dump
        .increments()
        .get(dump.pruned() as usize)
        .map_or(dump.next_id(), |it| it.first_id);
    let after = if query.after.0 == 0 {
        EventId(oldest.0 - 1)
    } else {
        query.after
    };
    for frame in dump.frames(after) {
        query.stop.check()?;
        for event in frame?.events() {
            let (id, event) = event?;
            if query
                .max
                .is_some_and(|max| history.events.len() as u64 >= max)
            {
                return Ok(history);
            }
            let change = serde_json::from_slice(event.payload);
            let change = change.map_err(|error| {
                Error::failed(format!(
                    "the dump is damaged: event {id} is corrupt: {error}"
                ))
            })?;
            if let Some(change) = narrow(change, &query.scope).filter(|_| id > after) {
                history.add(Record {
                    position: id.0,
                    change,
                });
                history
                    .events
                    .last_mut()
                    .into_iter()
                    .for_each(|added| added.txn = Some(event.txn.0).filter(|txn| *txn != 0));
            }
        }
    }
    Ok(history)
}

/// A change as it looks from a narrower scope than the dump's.
fn narrow(change: Change, scope: &Scope) -> Option<Change> {
    let is_inside = match change {
        Change::Commit { txn, mut objects } => {
            let names = |object: &str| {
                object
                    .split('/')
                    .next()?
                    .split_once('.')
                    .map(|(db, table)| ObjectPath::table(db, table))
            };
            objects.retain(|object| names(object).is_some_and(|path| scope.contains(&path)));
            return Some(Change::Commit { txn, objects });
        }
        Change::Table {
            table,
            verb: Verb::RenameFrom(old),
            ..
        } => {
            let (table, verb) = match (scope.contains(&old.path()), scope.contains(&table.path())) {
                (true, true) => (table, Verb::RenameFrom(old)),
                (true, false) => (old, Verb::Drop),
                (false, true) => (table, Verb::Create),
                (false, false) => return None,
            };
            return Some(Change::Table {
                table,
                partition: None,
                verb,
            });
        }
        ref other => other.is_in(scope),
    };
    is_inside.then_some(change)
}

/// Also gives the index of the batch's first event.
fn from_metastore(url: &str, query: &EventQuery) -> Result<(History, usize)> {
    let mut source = Metastore::new("source", url, &query.stop)?;
    let oldest = source.notifications(0, 1)?.first().map(|event| event.id);
    let before_oldest = oldest.map_or_else(
        || source.latest_notification(),
        |id| Ok(id.saturating_sub(1)),
    )?;
    let after = if query.after.0 == 0 {
        before_oldest
    } else {
        query.after.0
    };
    if after < before_oldest {
        return Err(notifications::expired(after + 1, before_oldest)
            .with_help("list from --after 0, which starts at the oldest event"));
    }
    let (mut batch, mut room) = (Vec::<Record>::new(), query.max.unwrap_or(u64::MAX));
    notifications::read(&mut source, &query.scope, after, |records, _| {
        for same in records
            .chunk_by(|a, b| a.position == b.position)
            .take(room.try_into().unwrap_or(usize::MAX))
        {
            batch.extend_from_slice(same);
            room -= 1;
        }
        Ok(room > 0)
    })?;
    let (mut history, mut opened) = (History::default(), BTreeSet::new());
    let is_stranger = |record: &Record| match record.change {
        Change::Open { txn } => !opened.insert(txn),
        Change::Commit { txn, .. } => !opened.contains(&txn),
        _ => false,
    };
    if after > before_oldest && batch.iter().any(is_stranger) {
        notifications::read(
            &mut source,
            &query.scope,
            after.saturating_sub(LOOK_BACK).max(before_oldest),
            |records, last| {
                records
                    .into_iter()
                    .filter(|record| record.position <= after)
                    .for_each(|record| history.add(record));
                Ok(last.id < after)
            },
        )?;
    }
    let start = history.events.len();
    for mut record in batch {
        if let Change::Commit { txn, objects } = &mut record.change
            && history
                .txns
                .get(txn)
                .is_some_and(|txn| !txn.writes.is_empty())
            && source.is_hive4()?
        {
            *objects = written_objects(&mut source, *txn, &query.scope)?;
        }
        history.add(record);
    }
    Ok((history, start))
}

/// From Hive 4's write events, which are exact where Hive 3's log only hints.
fn written_objects(source: &mut Metastore, txn: u64, scope: &Scope) -> Result<Vec<String>> {
    let writes = source
        .write_events(txn)?
        .into_iter()
        .filter(|(table, _)| scope.contains(&table.path()));
    let objects =
        writes.flat_map(|(table, partition)| [table.to_string(), table.show(partition.as_deref())]);
    Ok(objects.collect::<BTreeSet<_>>().into_iter().collect())
}
