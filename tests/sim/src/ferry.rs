//! A target with a txn map, and a loader that drives the core in the order that the PostgreSQL back
//! end does.
//!
//! Each change to the target is one step, so that the connection can be lost between any two, or
//! with the answer.

use std::collections::BTreeMap;

use fastrand::Rng;
use txferry_core::txn_map::{EntryState, OnAbort, OnCommit, OnOpen};
use txferry_core::{ErrorKind, ObjectId, Position, SourceTxnId};
use txferry_log::Log;
use txferry_stream::catalog::{Catalog, CatalogTxn, HistoricSnapshot};
use txferry_stream::sequencer::{Batch, Checkpoint, EventRun, Sequencer};

use crate::data::{Broken, Change, Database};
use crate::source::Source;
use crate::world::Counts;
use crate::{Planted, load};

#[derive(Default)]
pub struct Target {
    pub state: Database,
    pub mark: Checkpoint,
    pub map: BTreeMap<SourceTxnId, TargetTxn>,
    /// The tables' shapes as of the mark, which is behind `state` between a paired commit and its
    /// recording.
    shapes: Vec<(ObjectId, u8)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum TargetTxn {
    Open,
    Prepared(Vec<(u64, Change)>),
    Committed,
    Aborted,
}

impl Target {
    /// The loader's connections have closed.
    pub fn disconnect(&mut self) {
        self.map
            .values_mut()
            .filter(|txn| **txn == TargetTxn::Open)
            .for_each(|txn| *txn = TargetTxn::Aborted);
    }

    fn pair(&self, txn: SourceTxnId) -> EntryState {
        match self.map.get(&txn) {
            None => EntryState::Absent { loaded: false },
            Some(TargetTxn::Open | TargetTxn::Prepared(_)) => EntryState::Valid,
            Some(TargetTxn::Committed) => EntryState::Committed,
            Some(TargetTxn::Aborted) => EntryState::Aborted,
        }
    }
}

pub struct Loader {
    log: Log,
    sequencer: Sequencer,
    catalog: Catalog<u8>,
    /// What loaders of open transactions have been offered, and will look up some time later.
    offers: Vec<(SourceTxnId, Vec<EventRun>, bool)>,
    writers: BTreeMap<SourceTxnId, CatalogTxn>,
    attached_at: Position,
    planted: Option<Planted>,
}

impl Loader {
    pub fn attach(log: &Log, target: &mut Target, planted: Option<Planted>) -> Self {
        let mut sequencer = Sequencer::new(target.mark, log.first_id());
        let lost: Vec<_> = target
            .map
            .keys()
            .copied()
            .filter(|txn| target.pair(*txn).on_open() == OnOpen::Open)
            .collect();
        target.map.retain(|txn, _| !lost.contains(txn));
        target
            .map
            .keys()
            .for_each(|txn| sequencer.set_paired(*txn, true));
        Self {
            log: log.clone(),
            sequencer,
            catalog: Catalog::new(target.shapes.clone()),
            offers: Vec::new(),
            writers: BTreeMap::new(),
            attached_at: target.mark.position,
            planted,
        }
    }

    pub fn read_frame(&mut self, target: &mut Target) -> Result<(), Broken> {
        let Some(frame) = self
            .log
            .frame(self.sequencer.next_id())
            .map_err(|error| error.to_string())?
        else {
            return Ok(());
        };
        for (id, event) in frame.events().flatten() {
            self.sequencer
                .accept(&event)
                .map_err(|error| error.to_string())?;
            if let Some((shape, txn)) = load::definition(&event).zip(self.sequencer.txn(event.txn))
            {
                self.catalog.write(txn.writer(), id, event.object, shape);
            }
        }
        self.writers
            .retain(|txn, _| target.map.get(txn) == Some(&TargetTxn::Open));
        let voided: Vec<_> = self
            .writers
            .iter()
            .filter(|(_, writer)| writer.has_aborted())
            .map(|(txn, _)| *txn)
            .collect();
        for txn in self
            .sequencer
            .take_aborted_pairs()
            .into_iter()
            .chain(voided)
        {
            if target.pair(txn).on_abort() != OnAbort::Nothing {
                self.remove_pair(target, txn);
            }
        }
        Ok(())
    }

    fn remove_pair(&mut self, target: &mut Target, txn: SourceTxnId) {
        target.map.remove(&txn);
        self.sequencer.set_paired(txn, false);
        self.offers.retain(|(other, parts, _)| {
            *other != txn || parts[0].writer.iter().any(|w| w.has_aborted())
        });
    }

    /// Opens a pair for some open transaction, or offers it its events again.
    pub fn offer(&mut self, target: &mut Target, rng: &mut Rng, counts: &mut Counts) {
        let mut open: Vec<_> = self.sequencer.open_txns().map(|(id, _)| id).collect();
        open.sort_unstable();
        let Some(id) = rng
            .choice(open)
            .filter(|_| self.sequencer.waiting_batches() == 0 && !self.sequencer.is_replaying())
        else {
            return;
        };
        if target.pair(id).on_open() == OnOpen::Open {
            target.map.insert(id, TargetTxn::Open);
            self.sequencer.set_paired(id, true);
            counts.count("pairs opened");
        }
        if let Some(txn) = self
            .sequencer
            .txn(id)
            .filter(|_| target.map.get(&id) == Some(&TargetTxn::Open))
        {
            self.writers.insert(id, txn.writer().clone());
            let writer = Some(txn.writer().clone());
            let parts = txn
                .events
                .runs()
                .iter()
                .map(|ids| EventRun {
                    ids: ids.clone(),
                    writer: writer.clone(),
                })
                .collect();
            self.offers.push((id, parts, txn.prepared_after.is_some()));
        }
    }

    /// A loader of an open transaction gets round to its offer. It must see the right shapes, or
    /// hear of the abort.
    pub fn take_offer(
        &mut self,
        source: &Source,
        target: &mut Target,
        counts: &mut Counts,
    ) -> Result<(), Broken> {
        let Some((id, parts, prepares)) = self.offers.pop() else {
            return Ok(());
        };
        let Some(writer) = parts[0].writer.as_ref() else {
            return Ok(());
        };
        let events = match load::read(&self.log, &parts) {
            Err(_) if writer.has_aborted() => return Ok(()),
            events => events?,
        };
        for event in &events {
            let Some(Change::Row { shape, .. }) = event.change else {
                continue;
            };
            match self
                .catalog
                .lookup(HistoricSnapshot::uncommitted(writer, event.id), event.table)
            {
                Ok(found) if found.as_deref() == Some(&shape) => {}
                Err(error) if error.kind() == ErrorKind::TransactionRollback => {
                    counts.count("decodes cut short");
                    return Ok(());
                }
                // The catalog starts at the target's position, and has nothing for what was undone
                // before that.
                _ if source.was_doomed_at(id.0, self.attached_at) => return Ok(()),
                _ => {
                    return Err(format!(
                        "the open transaction {id} was given the wrong shape for event {}",
                        event.id
                    ));
                }
            }
        }
        if prepares && !writer.has_aborted() && target.map.get(&id) == Some(&TargetTxn::Open) {
            let changes = events
                .iter()
                .filter_map(|event| Some((event.table.0, event.change?)));
            target
                .map
                .insert(id, TargetTxn::Prepared(changes.collect()));
            counts.count("prepared on the target");
        }
        Ok(())
    }

    /// Makes one commit on the target.
    pub fn load(
        &mut self,
        target: &mut Target,
        rng: &mut Rng,
        counts: &mut Counts,
    ) -> Result<(), Broken> {
        let Some(batch) = self.sequencer.take_batch() else {
            return Ok(());
        };
        let mut events = load::read(&self.log, &batch.parts)?;
        let ends: Vec<_> = (0..events.len())
            .filter(|at| events[*at].position > Position(0) && ends_there(&events, *at))
            .collect();
        events.truncate(
            1 + rng
                .choice(ends)
                .filter(|_| rng.bool() && batch.paired.is_none())
                .unwrap_or(events.len() - 1),
        );
        let is_twice = self.planted == Some(Planted::CommitAppliedTwice);
        match batch.paired.map(|txn| (txn, target.pair(txn).on_commit())) {
            Some((txn, OnCommit::Commit)) => {
                self.offers.retain(|(other, ..)| *other != txn);
                match target.map.insert(txn, TargetTxn::Committed) {
                    Some(TargetTxn::Prepared(changes)) => changes
                        .iter()
                        .try_for_each(|(t, c)| target.state.apply(*t, *c))?,
                    _ => drop(load::apply(
                        &mut target.state,
                        &events,
                        &self.catalog,
                        None,
                    )?),
                }
                self.sequencer.put_back(batch.clone());
                return Ok(());
            }
            Some((_, OnCommit::RemovePair | OnCommit::Nothing)) if !is_twice => {}
            _ => counts.add_to(
                "events nullified",
                load::apply(&mut target.state, &events, &self.catalog, self.planted)?,
            ),
        }
        batch.paired.inspect(|txn| self.remove_pair(target, *txn));
        let last = events.last().ok_or("a batch is empty")?;
        self.record(target, &batch, last.position, last.id);
        Ok(())
    }

    fn record(
        &mut self,
        target: &mut Target,
        batch: &Batch,
        position: Position,
        last: txferry_core::EventId,
    ) {
        let rest = batch.after(last);
        target.mark = self
            .sequencer
            .mark(position.max(target.mark.position), last, rest.as_ref());
        target.shapes = target
            .state
            .tables
            .iter()
            .map(|(id, table)| (ObjectId(*id), table.shape))
            .collect();
        self.sequencer.advance(target.mark);
        rest.into_iter()
            .for_each(|rest| self.sequencer.put_back(rest));
        self.catalog.prune(target.mark.replay_from);
        // The disk may be failing, and then the process dies at its next append.
        drop(
            self.log
                .prune(target.mark.replay_from, target.mark.position),
        );
    }
}

/// A prepare has a position too, but its commit is still to come.
fn ends_there(events: &[load::Logged], at: usize) -> bool {
    events[at].kind != txferry_core::event::Kind::PrepareTxn
}
