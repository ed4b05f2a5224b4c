//! The versioned catalog: what each table looked like, to each transaction, at each event.
//!
//! The reader writes definitions and aborts here as soon as it meets them. Loaders lag behind it,
//! and read through a [`HistoricSnapshot`]. A version has an `xmin` (who made it) and an `xmax`
//! (who replaced it).
//!
//! An `xmax` is overwritten once its writer has aborted, and aborted versions are pruned at once.
//! After Alter-Abort-Alter, a loader still at work on the aborted transaction would so be given a
//! definition that its rows were never written under. That damage is only ever done after the abort
//! is recorded, so a snapshot of an uncommitted transaction looks for the abort *after* each
//! lookup: if it finds none, the lookup was sound.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};

use foldhash::HashMap;
use txferry_core::{Error, ErrorKind, EventId, ObjectId, Result};

/// One sending of one source transaction, and what has become of it.
#[derive(Clone, Debug, Default)]
pub struct CatalogTxn(Arc<Mutex<Fate>>);

#[derive(Debug, Default)]
struct Fate {
    committed_at: Option<EventId>,
    aborted: bool,
    /// The events that savepoints took back, in rising order.
    rolled_back: Vec<Range<EventId>>,
}

impl CatalogTxn {
    fn fate(&self) -> MutexGuard<'_, Fate> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn commit(&self, at: EventId) {
        self.fate().committed_at = Some(at);
    }

    pub fn abort(&self) {
        self.fate().aborted = true;
    }

    /// Takes back the newest events, with any that were taken back among them.
    pub fn roll_back(&self, events: Range<EventId>) {
        let rolled_back = &mut self.fate().rolled_back;
        rolled_back.truncate(rolled_back.partition_point(|earlier| earlier.start < events.start));
        rolled_back.push(events);
    }

    pub fn has_aborted(&self) -> bool {
        self.fate().aborted
    }

    fn has_undone(&self, event: EventId) -> bool {
        let fate = self.fate();
        let nearest = fate.rolled_back.get(
            fate.rolled_back
                .partition_point(|events| events.end <= event),
        );
        fate.aborted || nearest.is_some_and(|events| events.contains(&event))
    }
}

/// The view of one transaction, at one of its events.
#[derive(Clone, Copy, Debug)]
pub struct HistoricSnapshot<'a> {
    at: EventId,
    own: Option<&'a CatalogTxn>,
    uncommitted: bool,
}

impl<'a> HistoricSnapshot<'a> {
    /// `own` may be left out if the transaction wrote nothing to the catalog.
    pub fn committed(own: Option<&'a CatalogTxn>, at: EventId) -> Self {
        Self {
            at,
            own,
            uncommitted: false,
        }
    }

    pub fn uncommitted(own: &'a CatalogTxn, at: EventId) -> Self {
        Self {
            at,
            own: Some(own),
            uncommitted: true,
        }
    }

    fn sees(&self, stamp: &Stamp) -> bool {
        let own = self
            .own
            .is_some_and(|own| Arc::ptr_eq(&own.0, &stamp.writer.0));
        if own {
            stamp.at <= self.at && !stamp.is_undone()
        } else {
            stamp.committed_before(self.at)
        }
    }

    fn check_not_aborted(&self) -> Result<()> {
        match self.own {
            Some(own) if self.uncommitted && own.has_undone(self.at) => {
                let message = "the transaction aborted while it was being decoded";
                Err(Error::new(ErrorKind::TransactionRollback, message).with_code("40000"))
            }
            _ => Ok(()),
        }
    }
}

#[derive(Clone)]
struct Stamp {
    writer: CatalogTxn,
    at: EventId,
}

impl Stamp {
    fn is_undone(&self) -> bool {
        self.writer.has_undone(self.at)
    }

    fn committed_before(&self, event: EventId) -> bool {
        let committed_at = self.writer.fate().committed_at;
        committed_at.is_some_and(|at| at < event) && !self.is_undone()
    }
}

struct Version<T> {
    /// `None` for what the target held at the start.
    xmin: Option<Stamp>,
    xmax: Option<Stamp>,
    value: Arc<T>,
}

impl<T> Version<T> {
    fn is_visible(&self, snapshot: &HistoricSnapshot) -> bool {
        self.xmin.iter().all(|xmin| snapshot.sees(xmin))
            && !self.xmax.iter().any(|xmax| snapshot.sees(xmax))
    }
}

pub struct Catalog<T> {
    objects: RwLock<Objects<T>>,
    observer: Option<Box<dyn Fn(Lookup) + Send + Sync>>,
}

/// The two moments of a lookup for an uncommitted transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lookup {
    /// The versions are about to be read.
    Starts,
    Ends(Result<(), ErrorKind>),
}

struct Objects<T> {
    versions: HashMap<ObjectId, Vec<Version<T>>>,
    /// Those that may have a version to prune.
    changed: Vec<ObjectId>,
}

impl<T> Catalog<T> {
    pub fn new(committed: impl IntoIterator<Item = (ObjectId, T)>) -> Self {
        let first = |(id, value)| {
            (
                id,
                vec![Version {
                    xmin: None,
                    xmax: None,
                    value: Arc::new(value),
                }],
            )
        };
        let objects = Objects {
            versions: committed.into_iter().map(first).collect(),
            changed: Vec::new(),
        };
        Self {
            objects: RwLock::new(objects),
            observer: None,
        }
    }

    /// Tells `observer` of each lookup for an uncommitted transaction, so that a test can hold a
    /// loader in one.
    #[must_use]
    pub fn observed(self, observer: impl Fn(Lookup) + Send + Sync + 'static) -> Self {
        Self {
            observer: Some(Box::new(observer)),
            ..self
        }
    }

    /// The definition that the snapshot sees. Fails with [`ErrorKind::TransactionRollback`] if the
    /// snapshot's event has been undone, with its transaction or with a savepoint.
    pub fn lookup(&self, snapshot: HistoricSnapshot, object: ObjectId) -> Result<Option<Arc<T>>> {
        let found = self.read(snapshot, object);
        let checked = snapshot.check_not_aborted();
        self.observe(
            snapshot,
            Lookup::Ends(checked.as_ref().copied().map_err(Error::kind)),
        );
        checked.map(|()| found)
    }

    fn read(&self, snapshot: HistoricSnapshot, object: ObjectId) -> Option<Arc<T>> {
        self.observe(snapshot, Lookup::Starts);
        let objects = self.objects.read().unwrap_or_else(PoisonError::into_inner);
        let mut newest_first = objects.versions.get(&object).into_iter().flatten().rev();
        newest_first
            .find(|version| version.is_visible(&snapshot))
            .map(|version| version.value.clone())
    }

    fn observe(&self, snapshot: HistoricSnapshot, moment: Lookup) {
        self.observer
            .iter()
            .filter(|_| snapshot.uncommitted)
            .for_each(|observer| observer(moment));
    }

    /// Replaces the version that the writer sees. `None` drops the object.
    pub fn write(&self, writer: &CatalogTxn, at: EventId, object: ObjectId, value: Option<T>) {
        let mut objects = self.objects.write().unwrap_or_else(PoisonError::into_inner);
        objects.changed.push(object);
        let versions = objects.versions.entry(object).or_default();
        let (snapshot, stamp) = (
            HistoricSnapshot::uncommitted(writer, at),
            Stamp {
                writer: writer.clone(),
                at,
            },
        );
        if let Some(replaced) = versions
            .iter_mut()
            .rev()
            .find(|version| version.is_visible(&snapshot))
        {
            replaced.xmax = Some(stamp.clone());
        }
        versions.extend(value.map(|value| Version {
            xmin: Some(stamp),
            xmax: None,
            value: Arc::new(value),
        }));
    }

    /// Forgets the aborted versions, and those that no snapshot at `horizon` or later can see.
    pub fn prune(&self, horizon: EventId) {
        let Objects { versions, changed } =
            &mut *self.objects.write().unwrap_or_else(PoisonError::into_inner);
        changed.sort_unstable();
        changed.dedup();
        changed.retain(|object| {
            let Some(kept) = versions.get_mut(object) else {
                return false;
            };
            kept.retain_mut(|version| {
                version.xmin.take_if(|xmin| xmin.committed_before(horizon));
                version.xmax.take_if(|xmax| xmax.is_undone());
                !version.xmin.iter().any(Stamp::is_undone)
                    && !version.xmax.iter().any(|x| x.committed_before(horizon))
            });
            let unsettled = kept
                .iter()
                .any(|version| version.xmin.is_some() || version.xmax.is_some());
            if kept.is_empty() {
                versions.remove(object);
            }
            unsettled
        });
    }

    #[cfg(test)]
    fn version_count(&self) -> usize {
        self.objects
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .versions
            .values()
            .map(Vec::len)
            .sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TABLE: ObjectId = ObjectId(1);

    fn seen(
        catalog: &Catalog<&'static str>,
        snapshot: HistoricSnapshot,
    ) -> Result<Option<&'static str>, ErrorKind> {
        catalog
            .lookup(snapshot, TABLE)
            .map(|found| found.map(|value| *value))
            .map_err(|error| error.kind())
    }

    #[test]
    fn a_change_is_seen_by_its_own_later_events_and_by_others_after_its_commit() {
        let (catalog, writer) = (Catalog::new([(TABLE, "old")]), CatalogTxn::default());
        catalog.write(&writer, EventId(10), TABLE, Some("new"));
        assert_eq!(
            seen(&catalog, HistoricSnapshot::uncommitted(&writer, EventId(9))),
            Ok(Some("old"))
        );
        assert_eq!(
            seen(
                &catalog,
                HistoricSnapshot::uncommitted(&writer, EventId(11))
            ),
            Ok(Some("new"))
        );
        writer.commit(EventId(20));
        assert_eq!(
            seen(&catalog, HistoricSnapshot::committed(None, EventId(15))),
            Ok(Some("old"))
        );
        assert_eq!(
            seen(&catalog, HistoricSnapshot::committed(None, EventId(21))),
            Ok(Some("new"))
        );
    }

    #[test]
    fn only_the_events_of_a_rolled_back_savepoint_fail() {
        let (catalog, writer) = (Catalog::new([(TABLE, "old")]), CatalogTxn::default());
        catalog.write(&writer, EventId(10), TABLE, None);
        writer.roll_back(EventId(12)..EventId(13));
        writer.roll_back(EventId(10)..EventId(15));
        for (at, wanted) in [
            (9, Ok(Some("old"))),
            (14, Err(ErrorKind::TransactionRollback)),
            (16, Ok(Some("old"))),
        ] {
            assert_eq!(
                seen(
                    &catalog,
                    HistoricSnapshot::uncommitted(&writer, EventId(at))
                ),
                wanted
            );
        }
    }

    #[test]
    fn pruning_keeps_what_a_snapshot_past_the_horizon_needs() {
        let (catalog, aborted, kept) = (
            Catalog::new([(TABLE, "old")]),
            CatalogTxn::default(),
            CatalogTxn::default(),
        );
        catalog.write(&aborted, EventId(5), TABLE, Some("never"));
        aborted.abort();
        catalog.write(&kept, EventId(10), TABLE, Some("new"));
        kept.commit(EventId(20));
        catalog.prune(EventId(15));
        assert_eq!(catalog.version_count(), 2);
        assert_eq!(
            seen(&catalog, HistoricSnapshot::committed(None, EventId(15))),
            Ok(Some("old"))
        );
        catalog.prune(EventId(21));
        assert_eq!(catalog.version_count(), 1);
        assert_eq!(
            seen(&catalog, HistoricSnapshot::committed(None, EventId(21))),
            Ok(Some("new"))
        );
    }
}
