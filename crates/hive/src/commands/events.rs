//! `events`: lists the events of a dump, or of a metastore's notification log.
//!
//! A dump numbers its own events, one for each object. A metastore's keep the ids of its
//! notifications.

use std::collections::{BTreeSet, HashMap};

use txferry_core::nullify::objects::Removal;
use txferry_core::{EventId, ObjectPath, Result, Scope, SourceTxnId};
use txferry_dump::Dump;
use txferry_job::{EventQuery, ListedEvent};

use crate::capture::notifications::{self, Pages};
use crate::capture::{Change, History, Record, TrackedEvent, Verb, changed_objects};
use crate::dump;
use crate::metastore::Metastore;
use crate::model::lower_case;

/// How many notifications before a listing are searched for the writes of the transactions that
/// commit in it.
const LOOK_BACK: u64 = 20_000;

/// The events to list, after any that were read only to explain them.
struct EventsToList {
    history: History,
    /// The index of the first one to list.
    first: usize,
}

/// An event, and why the nullifier removes it.
type Judged<'a> = (&'a TrackedEvent, Option<Removal>);

pub fn list(
    place: &str,
    query: &EventQuery,
    each: &mut dyn FnMut(ListedEvent) -> Result<()>,
) -> Result<()> {
    let query = EventQuery {
        scope: lower_case(&query.scope),
        ..query.clone()
    };
    let EventsToList { history, first } = if place.starts_with("thrift://") {
        from_metastore(place, &query)?
    } else {
        EventsToList {
            history: from_dump(place, &query)?,
            first: 0,
        }
    };
    let events = &history.events[first..];
    let removals = if query.nullify {
        history.nullify(first)
    } else {
        vec![None; events.len()]
    };
    let mut changed = changed_objects(&history, None);
    let judged: Vec<Judged<'_>> = events.iter().zip(removals).collect();
    // The partitions of one notification make one line.
    let share_a_line = |(a, _): &Judged<'_>, (b, _): &Judged<'_>| {
        a.record.position == b.record.position && a.txn == b.txn
    };
    for group in judged.chunk_by(share_a_line) {
        each(line_of(group, events, &mut changed))?;
    }
    Ok(())
}

/// The line for a group of `events`. It counts as nullified only if the whole group is. Otherwise
/// it shows those that remain.
fn line_of(
    group: &[Judged<'_>],
    events: &[TrackedEvent],
    changed: &mut HashMap<u64, Vec<String>>,
) -> ListedEvent {
    let is_nullified = group.iter().all(|(_, removal)| removal.is_some());
    let shown: BTreeSet<String> = group
        .iter()
        .filter(|(_, removal)| is_nullified || removal.is_none())
        .filter_map(|(event, _)| event.record.change.object())
        .collect();
    let (first, _) = group[0];
    let change = &first.record.change;
    let mut line = ListedEvent {
        id: EventId(first.record.position),
        kind: match change {
            Change::WriteId { .. } => "WRITE_ID",
            _ => change.kind().name(),
        },
        txn: first.txn.map(SourceTxnId),
        object: None,
        objects: None,
        rule: None,
        nullified_by: None,
    };
    match change {
        Change::Commit { txn, objects } if objects.is_empty() => {
            line.objects = Some(changed.remove(txn).unwrap_or_default());
        }
        Change::Commit { objects, .. } => line.objects = Some(objects.clone()),
        Change::Table { table, .. } if shown.len() > 1 => {
            line.object = Some(table.to_string());
            line.objects = Some(shown.into_iter().collect());
        }
        _ => line.object = shown.into_iter().next(),
    }
    if is_nullified && let Some((_, Some(removal))) = group.last() {
        line.rule = Some(removal.rule);
        line.nullified_by = Some(EventId(events[removal.by].record.position));
    }
    line
}

/// Reads a dump's events. The positions of their records are the dump's own ids.
fn from_dump(place: &str, query: &EventQuery) -> Result<History> {
    let dump = Dump::open_existing(place)?;
    let increments = dump::increments(&dump)?;
    let oldest = match increments.get(dump.pruned() as usize) {
        Some(increment) => increment.manifest.first_id,
        None => dump.next_id(),
    };
    let after = match query.after {
        EventId(0) => EventId(oldest.0 - 1),
        after => after,
    };
    let most = query.max.unwrap_or(u64::MAX);
    let mut history = History::default();
    for frame in dump.frames(after) {
        query.stop.check()?;
        for event in frame?.events() {
            let (id, event) = event?;
            if history.events.len() as u64 >= most {
                return Ok(history);
            }
            let change = dump::decode_change(id, event.payload)?;
            if id > after
                && let Some(change) = narrow(change, &query.scope)
            {
                let position = id.0;
                let added = history.add(Record { position, change });
                // The dump knows an event's transaction even if its write id is not listed.
                added.txn = Some(event.txn.0).filter(|txn| *txn != 0);
            }
        }
    }
    Ok(history)
}

/// A change as it looks from a narrower scope than the dump's.
fn narrow(change: Change, scope: &Scope) -> Option<Change> {
    match change {
        Change::Commit { txn, mut objects } => {
            objects.retain(|object| table_of(object).is_some_and(|path| scope.contains(&path)));
            Some(Change::Commit { txn, objects })
        }
        Change::Table {
            table,
            verb: Verb::RenameFrom(old),
            ..
        } => match (scope.contains(&old.path()), scope.contains(&table.path())) {
            (true, true) => Some(Change::of_table(table, Verb::RenameFrom(old))),
            (true, false) => Some(Change::of_table(old, Verb::Drop)),
            (false, true) => Some(Change::of_table(table, Verb::Create)),
            (false, false) => None,
        },
        other if other.is_in(scope) => Some(other),
        _ => None,
    }
}

/// The table in `db.table` or `db.table/key=value`.
fn table_of(object: &str) -> Option<ObjectPath> {
    let (db, table) = object.split('/').next()?.split_once('.')?;
    Some(ObjectPath::table(db, table))
}

fn from_metastore(url: &str, query: &EventQuery) -> Result<EventsToList> {
    let mut source = Metastore::new("source", url, &query.stop)?;
    let before_oldest = match source.notifications(0, 1)?.first() {
        Some(oldest) => oldest.id.saturating_sub(1),
        None => source.latest_notification()?,
    };
    let after = match query.after.0 {
        0 => before_oldest,
        after => after,
    };
    if after < before_oldest {
        return Err(notifications::expired(after + 1, before_oldest)
            .with_help("list from --after 0, which starts at the oldest event"));
    }
    let records = read_records(&mut source, query, after)?;
    let mut history = History::default();
    if after > before_oldest && has_commit_without_open(&records) {
        let from = after.saturating_sub(LOOK_BACK).max(before_oldest);
        history = read_history(&mut source, &query.scope, from, after)?;
    }
    let first = history.events.len();
    for mut record in records {
        if let Change::Commit { txn, objects } = &mut record.change
            && history.has_writes(*txn)
            && source.is_hive4()?
        {
            *objects = written_objects(&mut source, *txn, &query.scope)?;
        }
        history.add(record);
    }
    Ok(EventsToList { history, first })
}

/// The records of as many notifications as the query allows.
fn read_records(source: &mut Metastore, query: &EventQuery, after: u64) -> Result<Vec<Record>> {
    let mut records = Vec::new();
    let mut room = query.max.unwrap_or(u64::MAX);
    let mut pages = Pages::after(after, &query.scope);
    while let Some(page) = pages.next(source)? {
        for of_one_notification in page.records.chunk_by(|a, b| a.position == b.position) {
            if room > 0 {
                records.extend_from_slice(of_one_notification);
                room -= 1;
            }
        }
        if room == 0 {
            break;
        }
    }
    Ok(records)
}

/// Whether a transaction commits among the records without having been opened there.
fn has_commit_without_open(records: &[Record]) -> bool {
    let mut opened = BTreeSet::new();
    for record in records {
        match record.change {
            Change::Open { txn } => {
                opened.insert(txn);
            }
            Change::Commit { txn, .. } if !opened.contains(&txn) => return true,
            _ => {}
        }
    }
    false
}

/// The history of the notifications after `after`, up to `last`.
fn read_history(source: &mut Metastore, scope: &Scope, after: u64, last: u64) -> Result<History> {
    let mut history = History::default();
    let mut pages = Pages::after(after, scope);
    while let Some(page) = pages.next(source)? {
        for record in page.records {
            if record.position <= last {
                history.add(record);
            }
        }
        if page.last_id >= last {
            break;
        }
    }
    Ok(history)
}

/// A transaction's tables and partitions from Hive 4's write events, which are exact where Hive 3's
/// log only hints.
fn written_objects(source: &mut Metastore, txn: u64, scope: &Scope) -> Result<Vec<String>> {
    let mut objects = BTreeSet::new();
    for (table, partition) in source.write_events(txn)? {
        if scope.contains(&table.path()) {
            objects.insert(table.to_string());
            objects.insert(table.show(partition.as_deref()));
        }
    }
    Ok(objects.into_iter().collect())
}
