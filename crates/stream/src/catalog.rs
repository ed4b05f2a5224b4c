//! The versioned catalog: what each table looked like, to each transaction, at each event.
//!
//! The reader writes definitions and aborts here as soon as it meets them. Loaders lag behind it,
//! and read through a [`HistoricSnapshot`]. A version has an `xmin` (who made it) and an `xmax`
//! (who replaced it).
//!
//! An `xmax` is overwritten once its transaction has aborted, and aborted versions are pruned at
//! once. So after Alter-Abort-Alter, a worker that is still loading the aborted transaction could
//! be given a definition that its rows were never written under. That can only happen after the
//! abort is recorded. So a snapshot of an uncommitted transaction looks for the abort *after* each
//! lookup: if it finds none, the lookup was sound.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use txferry_core::{Error, ErrorKind, EventId, ObjectId, Result};
use txferry_pgwire::sqlstate::TRANSACTION_ROLLBACK;

/// Whether the source had committed a transaction when its events were handed on to be loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TxnState {
    Committed,
    /// Open or prepared, so that it may yet abort.
    Uncommitted,
}

/// One sending of one source transaction, and what has become of it.
#[derive(Clone, Debug, Default)]
pub struct CatalogTxn(Arc<Mutex<TxnStatus>>);

#[derive(Debug, Default)]
struct TxnStatus {
    committed_at: Option<EventId>,
    aborted: bool,
    /// The events that savepoints took back, in rising order.
    rolled_back: Vec<Range<EventId>>,
}

impl CatalogTxn {
    pub fn commit(&self, at: EventId) {
        self.0.lock().committed_at = Some(at);
    }

    pub fn abort(&self) {
        self.0.lock().aborted = true;
    }

    /// Takes back the newest events, with any that were taken back among them.
    pub fn roll_back(&self, events: Range<EventId>) {
        let rolled_back = &mut self.0.lock().rolled_back;
        let earlier = rolled_back.partition_point(|earlier| earlier.start < events.start);
        rolled_back.truncate(earlier);
        rolled_back.push(events);
    }

    pub fn has_aborted(&self) -> bool {
        self.0.lock().aborted
    }

    fn has_undone(&self, event: EventId) -> bool {
        let status = self.0.lock();
        let nearest = status
            .rolled_back
            .partition_point(|events| events.end <= event);
        status.aborted
            || status
                .rolled_back
                .get(nearest)
                .is_some_and(|events| events.contains(&event))
    }
}

/// The view of one transaction, at one of its events.
#[derive(Clone, Copy, Debug)]
pub struct HistoricSnapshot<'a> {
    at: EventId,
    own: Option<&'a CatalogTxn>,
    state: TxnState,
}

impl<'a> HistoricSnapshot<'a> {
    /// `own` may be left out if the transaction wrote nothing to the catalog.
    pub fn committed(own: Option<&'a CatalogTxn>, at: EventId) -> Self {
        Self {
            at,
            own,
            state: TxnState::Committed,
        }
    }

    pub fn uncommitted(own: &'a CatalogTxn, at: EventId) -> Self {
        Self {
            at,
            own: Some(own),
            state: TxnState::Uncommitted,
        }
    }

    fn sees(&self, stamp: &Stamp) -> bool {
        let is_own = self
            .own
            .is_some_and(|own| Arc::ptr_eq(&own.0, &stamp.txn.0));
        if is_own {
            stamp.at <= self.at && !stamp.is_undone()
        } else {
            stamp.committed_before(self.at)
        }
    }

    fn check_not_aborted(&self) -> Result<()> {
        if self.state == TxnState::Uncommitted
            && self.own.is_some_and(|own| own.has_undone(self.at))
        {
            let message = "the transaction aborted while it was being decoded";
            return Err(
                Error::new(ErrorKind::TransactionRollback, message).with_code(TRANSACTION_ROLLBACK)
            );
        }
        Ok(())
    }
}

/// The event that made or replaced a version, and its transaction.
#[derive(Clone)]
struct Stamp {
    txn: CatalogTxn,
    at: EventId,
}

impl Stamp {
    fn is_undone(&self) -> bool {
        self.txn.has_undone(self.at)
    }

    fn committed_before(&self, event: EventId) -> bool {
        let committed_at = self.txn.0.lock().committed_at;
        committed_at.is_some_and(|at| at < event) && !self.is_undone()
    }
}

struct Version<T> {
    /// `None` if every snapshot sees the version's making.
    xmin: Option<Stamp>,
    xmax: Option<Stamp>,
    value: Arc<T>,
}

impl<T> Version<T> {
    fn is_visible(&self, snapshot: &HistoricSnapshot) -> bool {
        let is_made = self.xmin.as_ref().is_none_or(|xmin| snapshot.sees(xmin));
        let is_replaced = self.xmax.as_ref().is_some_and(|xmax| snapshot.sees(xmax));
        is_made && !is_replaced
    }

    /// Whether no snapshot at `horizon` or later can see it.
    fn is_dead(&self, horizon: EventId) -> bool {
        self.xmin.as_ref().is_some_and(Stamp::is_undone)
            || self
                .xmax
                .as_ref()
                .is_some_and(|xmax| xmax.committed_before(horizon))
    }

    /// Removes the stamps that make no difference to any snapshot at `horizon` or later.
    fn freeze(&mut self, horizon: EventId) {
        self.xmin.take_if(|xmin| xmin.committed_before(horizon));
        self.xmax.take_if(|xmax| xmax.is_undone());
    }

    fn is_frozen(&self) -> bool {
        self.xmin.is_none() && self.xmax.is_none()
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
        let mut versions = HashMap::default();
        for (id, value) in committed {
            let first = Version {
                xmin: None,
                xmax: None,
                value: Arc::new(value),
            };
            versions.insert(id, vec![first]);
        }
        let objects = Objects {
            versions,
            changed: Vec::new(),
        };
        Self {
            objects: RwLock::new(objects),
            observer: None,
        }
    }

    /// Tells `observer` of each lookup for an uncommitted transaction, so that a test can hold a
    /// worker in one.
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
        checked?;
        Ok(found)
    }

    fn read(&self, snapshot: HistoricSnapshot, object: ObjectId) -> Option<Arc<T>> {
        self.observe(snapshot, Lookup::Starts);
        let objects = self.objects.read();
        let mut newest_first = objects.versions.get(&object)?.iter().rev();
        let visible = newest_first.find(|version| version.is_visible(&snapshot))?;
        Some(visible.value.clone())
    }

    fn observe(&self, snapshot: HistoricSnapshot, moment: Lookup) {
        if let Some(observer) = &self.observer
            && snapshot.state == TxnState::Uncommitted
        {
            observer(moment);
        }
    }

    /// Replaces the version that the transaction sees. `None` drops the object.
    pub fn write(&self, txn: &CatalogTxn, at: EventId, object: ObjectId, value: Option<T>) {
        let snapshot = HistoricSnapshot::uncommitted(txn, at);
        let stamp = Stamp {
            txn: txn.clone(),
            at,
        };
        let mut objects = self.objects.write();
        objects.changed.push(object);
        let versions = objects.versions.entry(object).or_default();
        if let Some(replaced) = versions
            .iter_mut()
            .rev()
            .find(|version| version.is_visible(&snapshot))
        {
            replaced.xmax = Some(stamp.clone());
        }
        if let Some(value) = value {
            versions.push(Version {
                xmin: Some(stamp),
                xmax: None,
                value: Arc::new(value),
            });
        }
    }

    /// Forgets the aborted versions, and those that no snapshot at `horizon` or later can see.
    pub fn prune(&self, horizon: EventId) {
        let mut objects = self.objects.write();
        let mut changed = std::mem::take(&mut objects.changed);
        changed.sort_unstable();
        changed.dedup();
        for object in changed {
            let Some(versions) = objects.versions.get_mut(&object) else {
                continue;
            };
            versions.retain(|version| !version.is_dead(horizon));
            for version in versions.iter_mut() {
                version.freeze(horizon);
            }
            if versions.is_empty() {
                objects.versions.remove(&object);
            } else if !versions.iter().all(Version::is_frozen) {
                objects.changed.push(object);
            }
        }
    }

    #[cfg(test)]
    fn version_count(&self) -> usize {
        self.objects.read().versions.values().map(Vec::len).sum()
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
        let catalog = Catalog::new([(TABLE, "old")]);
        let txn = CatalogTxn::default();
        catalog.write(&txn, EventId(10), TABLE, Some("new"));
        assert_eq!(
            seen(&catalog, HistoricSnapshot::uncommitted(&txn, EventId(9))),
            Ok(Some("old"))
        );
        assert_eq!(
            seen(&catalog, HistoricSnapshot::uncommitted(&txn, EventId(11))),
            Ok(Some("new"))
        );
        txn.commit(EventId(20));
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
        let catalog = Catalog::new([(TABLE, "old")]);
        let txn = CatalogTxn::default();
        catalog.write(&txn, EventId(10), TABLE, None);
        txn.roll_back(EventId(12)..EventId(13));
        txn.roll_back(EventId(10)..EventId(15));
        for (at, wanted) in [
            (9, Ok(Some("old"))),
            (14, Err(ErrorKind::TransactionRollback)),
            (16, Ok(Some("old"))),
        ] {
            assert_eq!(
                seen(&catalog, HistoricSnapshot::uncommitted(&txn, EventId(at))),
                wanted
            );
        }
    }

    #[test]
    fn pruning_keeps_what_a_snapshot_past_the_horizon_needs() {
        let catalog = Catalog::new([(TABLE, "old")]);
        let aborted = CatalogTxn::default();
        let kept = CatalogTxn::default();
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
