//! txferry's stored state and txn map on the simulated server.

use txferry_core::{Result, SourceTxnId, TargetTxnId};
use txferry_job::MapEntry;
use txferry_stream::lanes::LaneEnd;
use txferry_stream::model::{Model, State};
use txferry_stream::payload::Time;
use txferry_stream::target::{BatchEnd, NewEntry, Outcome, Progress, Session, Target};

use super::server::{Connection, Owner, Server};
use super::session::SimSession;
use crate::hazards::Hazard;

pub struct SimTarget(SimSession);

impl SimTarget {
    pub fn new(connection: Connection) -> Self {
        Self(SimSession::new(connection))
    }

    pub fn connection(&self) -> &Connection {
        &self.0.connection
    }

    /// Stores what has been done to a model before its loader starts.
    pub fn store_edits(&mut self, model: &mut Model) -> Result<()> {
        let edits = model.take_edits();
        if edits.states.is_empty() {
            return Ok(());
        }
        self.call(|server| server.stored.edit(&edits))
    }

    /// One round trip outside any transaction.
    fn call<T>(&self, work: impl FnOnce(&mut Server) -> T) -> Result<T> {
        assert!(
            self.0.txn.is_none(),
            "the loader's session is in a transaction"
        );
        self.0.expect_answers()?;
        self.0.connection.call(|server| Ok(work(server)))
    }
}

impl Target for SimTarget {
    type Session = SimSession;

    fn session(&mut self) -> &mut SimSession {
        &mut self.0
    }

    fn store_batch_end(&mut self, end: BatchEnd) -> Result<()> {
        let edits = end.model.edits();
        assert!(
            !edits
                .states
                .values()
                .any(|state| *state == Some(State::Wanted)),
            "the loader lost track of a table: {:?}",
            edits.warnings
        );
        self.0.write(|server, txn| {
            let mut stored = server.stored.clone();
            assert_eq!(stored.progress.checkpoint, end.before.checkpoint);
            stored.progress = *end.after;
            stored.edit(edits);
            server.txn(txn)?.batch_end = Some((stored, end.passed_entry));
            if end.passed_entry.is_some() {
                server.hazards.meet(Hazard::StreamedCommit);
                if end.model.first_needing_sync().is_some() {
                    server.hazards.meet(Hazard::StreamedCommitDuringSync);
                }
            }
            Ok(())
        })
    }

    fn begin_lanes(&mut self, lanes: u16, _: &Model) -> Result<()> {
        self.0.begin()?;
        for _ in 1..lanes {
            let mut lane = SimSession::new(self.0.connection.clone());
            // Like a worker, it does not wait for a lock.
            lane.txn = Some(
                lane.connection
                    .call(|server| Ok(server.begin(Owner::Worker)))?,
            );
            self.0.lanes.push(lane);
        }
        Ok(())
    }

    fn commit_lanes(&mut self, ends: &[LaneEnd], progress: &Progress) -> Result<()> {
        for (lane, end) in std::mem::take(&mut self.0.lanes).into_iter().zip(ends) {
            lane.call(|server, txn| {
                server.txn(txn)?;
                assert_eq!(server.stored.progress.checkpoint, progress.checkpoint);
                server.stored.progress = *progress;
                server.lane_ends.insert(end.lane, end.clone());
                if !end.split.is_empty() {
                    server.hazards.meet(Hazard::TableSplitOverLanes);
                }
                server.commit(txn)
            })?;
        }
        Ok(())
    }

    fn lane_ends(&mut self) -> Result<Vec<LaneEnd>> {
        self.call(|server| {
            if server.has_unfinished_lanes() {
                server.hazards.meet(Hazard::LanesUnfinished);
            }
            server.lane_ends.values().cloned().collect()
        })
    }

    fn store_time(&mut self, progress: &Progress) -> Result<()> {
        self.call(|server| server.stored.progress = *progress)
    }

    fn batch_started(&mut self, _: Time) {}

    fn batch_ended(&mut self) {}

    fn begin_streaming(
        &mut self,
        idle: Option<SimSession>,
        _: &Model,
    ) -> Result<(SimSession, TargetTxnId)> {
        let mut session = idle.unwrap_or_else(|| SimSession::new(self.0.connection.clone()));
        let txn = session
            .connection
            .call(|server| Ok(server.begin(Owner::Worker)))?;
        session.txn = Some(txn);
        Ok((session, txn))
    }

    fn gid_prefix(&mut self) -> Result<Option<String>> {
        self.call(|server| server.can_prepare.then(|| "simulation".to_owned()))
    }

    fn outcome(&mut self, txn: TargetTxnId) -> Result<Outcome> {
        self.call(|server| {
            if server.has_committed(txn) {
                return Outcome::Committed;
            }
            if let Some(gid) = server.open.get(&txn).and_then(|txn| txn.gid.clone()) {
                return Outcome::Prepared { gid };
            }
            server.open.remove(&txn);
            Outcome::Aborted
        })
    }

    fn commit_prepared(&mut self, gid: &str) -> Result<()> {
        self.call(|server| {
            let Some(txn) = server.prepared(gid) else {
                return Ok(());
            };
            server.hazards.meet(Hazard::PreparedCommit);
            server.commit(txn)
        })?
    }

    fn roll_back_prepared(&mut self, gid: &str) -> Result<()> {
        self.call(|server| server.open.retain(|_, txn| txn.gid.as_deref() != Some(gid)))
    }

    fn entries(&mut self) -> Result<Vec<(SourceTxnId, TargetTxnId)>> {
        self.call(|server| server.map.clone().into_iter().collect())
    }

    /// The loader only passes these on to the monitor, which nobody reads here.
    fn open_entries(&mut self) -> Result<Vec<MapEntry>> {
        self.call(|_| Vec::new())
    }

    fn insert_entry(&mut self, entry: NewEntry) -> Result<()> {
        self.call(|server| {
            let earlier = server.map.insert(entry.source_txn, entry.target_txn);
            assert!(
                earlier.is_none(),
                "the txn map has {} already",
                entry.source_txn
            );
        })
    }

    fn resize_entry(&mut self, _: SourceTxnId, _: u64) -> Result<()> {
        self.call(|_| ())
    }

    fn remove_entry(&mut self, txn: SourceTxnId) -> Result<()> {
        self.call(|server| {
            server.map.remove(&txn);
        })
    }
}
