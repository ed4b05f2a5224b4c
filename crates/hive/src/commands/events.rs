//! `events`: lists the events of a dump, or of a metastore's notification log.
//!
//! A dump numbers its own events, one for each object. A metastore's keep the ids of its
//! notifications.

use std::collections::{BTreeSet, HashMap};

use txferry_core::nullify::objects::Removal;
use txferry_core::{EventId, ObjectPath, Result, Scope, SourceTxnId};
use txferry_dump::Dump;
use txferry_job::{DetailedEvent, EventQuery, ListedEvent};

use crate::capture::notifications::{self, Notice, Pages};
use crate::capture::{Change, Details, History, Record, TrackedEvent, Verb, changed_objects};
use crate::dump;
use crate::metastore::Metastore;
use crate::model::{MATERIALIZED_VIEW, VIEW, lower_case};

/// How many notifications before a listing are searched for the writes of the transactions that
/// commit in it.
const LOOK_BACK: u64 = 20_000;

/// How many events are held at once. Only those of one window can nullify one another.
fn window_size(query: &EventQuery) -> usize {
    if query.nullify { 100_000 } else { 1000 }
}

/// The events to list, after any that were read only to explain them.
#[derive(Default)]
struct Window {
    history: History,
    /// The index of the first one to list.
    first: usize,
    /// By position. A dump has none.
    details: HashMap<u64, Details>,
}

/// An event, and why the nullifier removes it.
type Judged<'a> = (&'a TrackedEvent, Option<Removal>);
type TakeEvent<'a> = &'a mut dyn FnMut(DetailedEvent) -> Result<()>;

pub fn list(place: &str, query: &EventQuery, each: TakeEvent) -> Result<()> {
    let query = EventQuery {
        scope: lower_case(&query.scope),
        ..query.clone()
    };
    if place.starts_with("thrift://") {
        from_metastore(place, &query, each)
    } else {
        from_dump(place, &query, each)
    }
}

impl Window {
    fn len(&self) -> usize {
        self.history.events.len() - self.first
    }

    /// Lists the events, and starts the next window.
    fn flush(&mut self, query: &EventQuery, each: TakeEvent) -> Result<()> {
        let Self {
            history,
            first,
            details,
        } = &*self;
        let events = &history.events[*first..];
        let removals = if query.nullify {
            history.nullify(*first)
        } else {
            vec![None; events.len()]
        };
        let mut changed = changed_objects(history, None);
        let judged: Vec<Judged<'_>> = events.iter().zip(removals).collect();
        // The partitions of one notification make one line.
        let share_a_line = |(a, _): &Judged<'_>, (b, _): &Judged<'_>| {
            a.record.position == b.record.position && a.txn == b.txn
        };
        for group in judged.chunk_by(share_a_line) {
            let line = line_of(group, events, &mut changed);
            let record = &group[0].0.record;
            each(with_details(
                line,
                &record.change,
                details.get(&record.position),
            ))?;
        }
        *self = Self::after(still_needed(history));
        Ok(())
    }

    fn after(history: History) -> Self {
        Self {
            first: history.events.len(),
            history,
            details: HashMap::new(),
        }
    }
}

/// What the commits of the open transactions will list: their write ids, and the partitions of those
/// tables that have changed since.
fn still_needed(history: &History) -> History {
    let mut needed = History::default();
    let mut partitions_seen: HashMap<usize, BTreeSet<_>> = HashMap::new();
    for event in &history.events {
        let is_needed = match (&event.record.change, event.table) {
            (Change::WriteId { txn, .. }, Some(table)) if history.is_open(*txn) => {
                partitions_seen.insert(table, BTreeSet::new());
                true
            }
            (
                Change::Table {
                    partition: Some(name),
                    ..
                },
                Some(table),
            ) => {
                let seen = partitions_seen.get_mut(&table);
                seen.is_some_and(|seen| seen.insert((name, event.txn)))
            }
            _ => false,
        };
        if is_needed {
            needed.add(event.record.clone());
        }
    }
    needed
}

fn with_details(line: ListedEvent, change: &Change, details: Option<&Details>) -> DetailedEvent {
    let is_of_several = line.objects.is_some();
    let mut line = DetailedEvent::from(line);
    line.location = details.and_then(|details| details.location.clone());
    match change {
        Change::Database { .. } => line.object_type = Some("database"),
        Change::Function { .. } => line.object_type = Some("function"),
        Change::WriteId { id, .. } => {
            line.object_type = Some("table");
            line.write_id = Some(*id);
        }
        Change::Table {
            table,
            partition,
            verb,
        } => {
            line.object_type = Some(match details.and_then(|it| it.table_type.as_deref()) {
                _ if partition.is_some() => "partition",
                Some(VIEW) => "view",
                Some(MATERIALIZED_VIEW) => "materialized_view",
                _ => "table",
            });
            if partition.is_some() && !is_of_several {
                let is_shown =
                    |(name, _): &(&String, _)| Some(table.show(Some(name))) == line.event.object;
                let mut locations = details.into_iter().flat_map(|it| &it.partition_locations);
                line.location = locations.find(is_shown).map(|(_, at)| at.clone());
            }
            match verb {
                Verb::RenameFrom(old) => line.old_object = Some(old.to_string()),
                Verb::RenamePartitionFrom(old) => line.old_object = Some(table.show(Some(old))),
                Verb::Append | Verb::Overwrite => line.overwrites = Some(*verb == Verb::Overwrite),
                Verb::Write(id) => {
                    line.write_id = *id;
                    line.overwrites = details.map(|details| details.writes_base);
                }
                _ => {}
            }
        }
        Change::Open { .. } | Change::Commit { .. } | Change::Abort { .. } => {}
    }
    line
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
fn from_dump(place: &str, query: &EventQuery, each: TakeEvent) -> Result<()> {
    let dump = Dump::open_existing(place)?;
    dump.last().map(dump::Increment::of).transpose()?;
    let after = match query.after {
        EventId(0) if dump.pruned() > 0 => EventId(dump.increment(dump.pruned())?.next_id.0 - 1),
        after => after,
    };
    let mut room = query.max.unwrap_or(u64::MAX);
    let mut window = Window::default();
    for frame in dump.frames(after) {
        query.stop.check()?;
        for event in frame?.events() {
            let (id, event) = event?;
            if room == 0 {
                return window.flush(query, each);
            }
            if window.len() >= window_size(query) {
                window.flush(query, each)?;
            }
            let change = dump::decode_change(id, event.payload)?;
            if id > after
                && let Some(change) = narrow(change, &query.scope)
            {
                let position = id.0;
                room -= 1;
                let added = window.history.add(Record { position, change });
                // The dump knows an event's transaction even if its write id is not listed.
                added.txn = Some(event.txn.0).filter(|txn| *txn != 0);
            }
        }
    }
    window.flush(query, each)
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

fn from_metastore(url: &str, query: &EventQuery, each: TakeEvent) -> Result<()> {
    let mut source = Metastore::new("source", url, &query.stop)?;
    let before_oldest = notifications::before_oldest(&mut source)?;
    let after = match query.after.0 {
        0 => before_oldest,
        after => after,
    };
    if after < before_oldest {
        return Err(notifications::expired(after + 1, before_oldest)
            .with_help("list from --after 0, which starts at the oldest event"));
    }
    let mut room = query.max.map_or(usize::MAX, |max| max as usize);
    let mut pages = Pages::after(after, &query.scope);
    let mut window = Window::default();
    let mut is_first = true;
    while room > 0 {
        let mut notices = Vec::new();
        while notices.len() < room.min(window_size(query))
            && let Some(page) = pages.next(&mut source)?
        {
            notices.extend(page.into_notices(&query.scope)?);
        }
        notices.truncate(room);
        if notices.is_empty() {
            break;
        }
        room -= notices.len();
        let may_have_more = room > 0 && notices.len() >= window_size(query);
        let looks_back = may_have_more || has_commit_without_open(&notices);
        if std::mem::take(&mut is_first) && after > before_oldest && looks_back {
            let from = after.saturating_sub(LOOK_BACK).max(before_oldest);
            window = Window::after(read_history(&mut source, &query.scope, from, after)?);
        }
        for Notice {
            position,
            changes,
            details,
        } in notices
        {
            window.details.insert(position, details);
            for mut change in changes {
                if let Change::Commit { txn, objects } = &mut change
                    && window.history.has_writes(*txn)
                    && source.is_hive4()?
                {
                    *objects = written_objects(&mut source, *txn, &query.scope)?;
                }
                window.history.add(Record { position, change });
            }
        }
        window.flush(query, each)?;
    }
    Ok(())
}

/// Whether a transaction commits among the notices without having been opened there.
fn has_commit_without_open(notices: &[Notice]) -> bool {
    let mut opened = BTreeSet::new();
    for change in notices.iter().flat_map(|notice| &notice.changes) {
        match *change {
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
