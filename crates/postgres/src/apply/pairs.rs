//! The txn map of a PostgreSQL target: source transactions that have a target transaction of their
//! own.
//!
//! A pair is committed before its transaction holds any data, and removed only with the position
//! that passes its end. In between, `pg_xact_status` says what became of the target transaction, so
//! a crash anywhere leaves a case that the core's rules cover.

use std::collections::{BTreeMap, HashSet};

use txferry_core::nullify::Tally;
use txferry_core::txn_map::{EntryState, OnAbort, OnCommit, OnOpen};
use txferry_core::{Error, ErrorKind, EventId, Result, SourceTxnId, TargetTxnId};
use txferry_job::Job;
use txferry_pgwire::{Conn, ConnInfo, literal};
use txferry_stream::id_set::IdSet;
use txferry_stream::sequencer::{Batch, OpenTxn, Sequencer};

use crate::apply::early::{Early, Ending, Offer, Shared};
use crate::apply::link::Link;
use crate::apply::model::Model;
use crate::server::session;

const MAX_EARLY: usize = 8;
const MAX_IDLE_LINKS: usize = 2;

pub struct Pairs<'a> {
    job: &'a Job,
    info: &'a ConnInfo,
    shared: Shared,
    pairs: BTreeMap<SourceTxnId, Paired>,
    /// The opens of the transactions whose head start has failed.
    declined: HashSet<EventId>,
    idle: Vec<Link>,
    /// What GIDs start with, if the target can prepare.
    gid_prefix: Option<String>,
}

struct Paired {
    target_txn: TargetTxnId,
    /// The event that opened the source's transaction, if this process has met it.
    opened: Option<EventId>,
    early: Option<Early>,
    nullified: Tally,
}

/// What the map and its neighbours are reached through.
pub struct Ends<'a> {
    /// Outside any transaction.
    pub conn: &'a mut Conn,
    pub sequencer: &'a mut Sequencer,
    pub model: &'a Model,
}

impl<'a> Pairs<'a> {
    /// Reads the map, and clears it of the transactions that were lost with an earlier runner.
    pub fn recover(
        job: &'a Job,
        info: &'a ConnInfo,
        shared: Shared,
        ends: &mut Ends,
    ) -> Result<Self> {
        let sql = "select d.oid, pg_catalog.current_setting('max_prepared_transactions') from pg_catalog.pg_database d
                   where datname = pg_catalog.current_database()";
        let row = ends.conn.query_one(sql, &[])?;
        let gid_prefix =
            (row.text(1)? != "0").then_some(format!("txferry_{}_{}", job.name, row.text(0)?));
        let (pairs, declined, idle) = Default::default();
        let mut this = Self {
            job,
            info,
            shared,
            pairs,
            declined,
            idle,
            gid_prefix,
        };
        let stored = "select source_txn, target_txn from txferry.target_txn_map where name = $1";
        for row in ends.conn.query(stored, &[&job.name])? {
            let (txn, target_txn) = (SourceTxnId(row.parse(0)?), TargetTxnId(row.parse(1)?));
            this.pairs.insert(
                txn,
                Paired {
                    target_txn,
                    opened: None,
                    early: None,
                    nullified: Tally::default(),
                },
            );
            ends.sequencer.set_paired(txn, true);
            if this.find(ends.conn, txn)?.0.on_open() == OnOpen::Open {
                this.remove(ends, txn)?;
            }
        }
        Ok(this)
    }

    pub fn is_empty(&self) -> bool {
        self.pairs.is_empty()
    }

    /// What became of a pair, with the GID if it is prepared. An open transaction without a thread
    /// is ended first.
    fn find(&self, conn: &mut Conn, txn: SourceTxnId) -> Result<(EntryState, Option<String>)> {
        const FATE: &str = "select pg_catalog.pg_xact_status($1::xid8),
            (select gid from pg_catalog.pg_prepared_xacts where transaction = pg_catalog.xid($1::xid8))";
        const END: &str =
            "select pg_catalog.pg_terminate_backend(pid) from pg_catalog.pg_stat_activity
            where backend_xid = pg_catalog.xid($1::xid8)";
        let Some(paired) = self.pairs.get(&txn) else {
            return Ok((EntryState::Absent { loaded: false }, None));
        };
        if paired.early.is_some() {
            return Ok((EntryState::Valid, None));
        }
        let (id, mut found) = (paired.target_txn.to_string(), None);
        session::wait_until(&self.job.stop, session::HANDOVER, || {
            let row = conn.query_one(FATE, &[&id])?;
            found = match (row.opt(0), row.opt(1)) {
                (Some("committed"), _) => Some((EntryState::Committed, None)),
                (Some("aborted"), _) => Some((EntryState::Aborted, None)),
                (_, Some(gid)) => Some((EntryState::Valid, Some(gid.to_owned()))),
                (Some(_), None) => conn.query(END, &[&id]).map(|_| None)?,
                (None, None) => return Err(too_old(txn, &id, &self.job.name)),
            };
            Ok(found.is_some())
        })?;
        found.ok_or_else(|| Error::transient(format!("the target's transaction {id} does not end")))
    }

    fn remove(&mut self, ends: &mut Ends, txn: SourceTxnId) -> Result<()> {
        ends.conn
            .query(REMOVE, &[&self.job.name, &txn.to_string()])?;
        let opened = self
            .forget(ends.sequencer, txn)
            .and_then(|paired| paired.opened);
        self.declined.extend(opened);
        Ok(())
    }

    fn forget(&mut self, sequencer: &mut Sequencer, txn: SourceTxnId) -> Option<Paired> {
        sequencer.set_paired(txn, false);
        self.pairs.remove(&txn)
    }

    fn abort(&mut self, ends: &mut Ends, txn: SourceTxnId) -> Result<()> {
        self.pairs
            .entry(txn)
            .and_modify(|paired| paired.early = None);
        let (pair, gid) = self.find(ends.conn, txn)?;
        match (pair.on_abort(), gid) {
            (OnAbort::Nothing, _) => return Ok(()),
            (OnAbort::Abort, Some(gid)) => end_prepared(ends.conn, "rollback", &gid)?,
            _ => {}
        }
        self.remove(ends, txn)
    }

    /// Gives up what has aborted or failed, and takes back what savepoints have, so that no batch
    /// waits for its locks.
    pub fn settle(&mut self, ends: &mut Ends) -> Result<()> {
        let (mut aborted, mut ended) = (ends.sequencer.take_aborted_pairs(), Vec::new());
        for (txn, paired) in &mut self.pairs {
            let Some(early) = &mut paired.early else {
                continue;
            };
            let undone = ends
                .sequencer
                .txn(*txn)
                .and_then(|open| early.offered.events.first_missing_from(&open.events));
            if early.writer.has_aborted() {
                aborted.push(*txn);
            } else if early.has_ended() {
                ended.push(*txn);
            } else if let Some(first) = undone {
                let mut offer = early.offered.clone();
                offer.events.split_off(first);
                early.offer(offer);
            }
        }
        aborted
            .into_iter()
            .try_for_each(|txn| self.abort(ends, txn))?;
        ended
            .into_iter()
            .try_for_each(|txn| self.join(txn).and_then(|()| self.drop_if_lost(ends, txn)))
    }

    /// Lets what is being prepared finish, and rolls back every other transaction that is open
    /// here.
    pub fn close(&mut self, ends: &mut Ends) -> Result<()> {
        for txn in self.pairs.keys().copied().collect::<Vec<_>>() {
            match self.early(txn).map(|early| early.offered.ending.is_some()) {
                Some(true) => self.join(txn).and_then(|()| self.drop_if_lost(ends, txn))?,
                Some(false) => self.abort(ends, txn)?,
                None => {}
            }
        }
        Ok(())
    }

    /// Rolls back all that has not committed, to be loaded at its commit.
    pub fn give_up(&mut self, ends: &mut Ends) -> Result<()> {
        for txn in self.pairs.keys().copied().collect::<Vec<_>>() {
            if self.find(ends.conn, txn)?.0 == EntryState::Valid {
                self.abort(ends, txn)?;
            }
        }
        Ok(())
    }

    fn early(&mut self, txn: SourceTxnId) -> Option<&mut Early> {
        self.pairs.get_mut(&txn)?.early.as_mut()
    }

    /// Commits the target transaction of a batch's pair. Returns `None` if it is gone, and the
    /// batch must be loaded. Otherwise the caller stores the position, with [`REMOVE`], and
    /// then calls [`Pairs::removed`].
    pub fn commit(
        &mut self,
        ends: &mut Ends,
        txn: SourceTxnId,
        batch: &Batch,
    ) -> Result<Option<Tally>> {
        if let Some(early) = self
            .early(txn)
            .filter(|early| early.offered.ending.is_none())
        {
            let mut events = IdSet::default();
            batch
                .parts
                .iter()
                .for_each(|part| events.push_run(part.ids.clone()));
            let (has_object_events, committed) = (batch.object_events > 0, ends.model.clone());
            early.offer(Offer {
                events,
                committed,
                has_object_events,
                has_subtxns: false,
                ending: Some(Ending::Commit),
            });
        }
        self.join(txn)?;
        let (mut pair, gid) = self.find(ends.conn, txn)?;
        if let (OnCommit::Commit, Some(gid)) = (pair.on_commit(), gid) {
            end_prepared(ends.conn, "commit", &gid)?;
            pair = self.find(ends.conn, txn)?.0;
        }
        match pair.on_commit() {
            OnCommit::RemovePair | OnCommit::Nothing => Ok(Some(
                self.pairs
                    .get(&txn)
                    .map(|p| p.nullified)
                    .unwrap_or_default(),
            )),
            OnCommit::Load => self.remove(ends, txn).map(|()| None),
            OnCommit::Commit => Err(Error::transient(format!(
                "the target did not commit the source's transaction {txn}"
            ))),
        }
    }

    pub fn removed(&mut self, sequencer: &mut Sequencer, txn: SourceTxnId) {
        self.forget(sequencer, txn);
    }

    /// Waits for a thread that has been offered an ending, or has failed. Whether it succeeded is
    /// for the target to say.
    fn join(&mut self, txn: SourceTxnId) -> Result<()> {
        let Some(paired) = self.pairs.get_mut(&txn) else {
            return Ok(());
        };
        let Some(early) = paired.early.take() else {
            return Ok(());
        };
        match early.join() {
            Ok((link, nullified)) => {
                paired.nullified = nullified;
                self.idle.push(link);
                self.idle.truncate(MAX_IDLE_LINKS);
            }
            Err(error) => {
                tracing::debug!("transaction {txn} will be loaded at its commit: {error}")
            }
        }
        self.job.stop.check()
    }

    /// Hands the open transactions their new events. Every commit before those must be loaded.
    ///
    /// A transaction gets a pair when it has `start_bytes`, or is prepared and `prepare` allows it.
    pub fn advance(&mut self, ends: &mut Ends, start_bytes: u64, prepare: bool) -> Result<()> {
        let prepare = prepare && self.gid_prefix.is_some();
        let is_due = |open: &OpenTxn| {
            open.bytes >= start_bytes || (prepare && open.prepared_after.is_some())
        };
        let open = ends
            .sequencer
            .open_txns()
            .filter(|(txn, _)| *txn != SourceTxnId(0));
        let mut due: Vec<_> = open
            .filter(|(txn, open)| is_due(open) || self.pairs.contains_key(txn))
            .map(|(txn, open)| (open.opened, txn))
            .collect();
        due.sort_unstable();
        self.declined
            .retain(|opened| due.iter().any(|(due, _)| due == opened));
        for (opened, txn) in due {
            let Some(open) = ends.sequencer.txn(txn) else {
                continue;
            };
            let gid = self
                .gid_prefix
                .as_ref()
                .filter(|_| prepare && open.prepared_after.is_some());
            let ending = gid.map(|prefix| Ending::Prepare {
                gid: format!("{prefix}_{txn}"),
            });
            let running = self
                .pairs
                .values()
                .filter(|paired| paired.early.is_some())
                .count();
            let is_wanted = match self.pairs.get(&txn) {
                Some(paired) => paired.early.as_ref().is_some_and(|Early { offered, .. }| {
                    offered.ending.is_none() && (ending.is_some() || offered.events != open.events)
                }),
                None => {
                    !self.declined.contains(&opened) && (ending.is_some() || running < MAX_EARLY)
                }
            };
            if !is_wanted {
                continue;
            }
            let (has_object_events, has_subtxns) = (open.has_object_events(), open.has_subtxns());
            let (events, committed, must_wait) = (
                open.events.clone(),
                ends.model.clone(),
                ending.is_some() && running >= MAX_EARLY,
            );
            let offer = Offer {
                events,
                committed,
                has_object_events,
                has_subtxns,
                ending,
            };
            match self.early(txn) {
                Some(early) => early.offer(offer),
                None => self.open(ends, txn, offer)?,
            }
            if must_wait {
                self.join(txn)?;
                self.drop_if_lost(ends, txn)?;
            }
        }
        Ok(())
    }

    fn drop_if_lost(&mut self, ends: &mut Ends, txn: SourceTxnId) -> Result<()> {
        if self.find(ends.conn, txn)?.0 == EntryState::Aborted {
            self.remove(ends, txn)
        } else {
            Ok(())
        }
    }

    fn open(&mut self, ends: &mut Ends, txn: SourceTxnId, offer: Offer) -> Result<()> {
        let Some(open) = ends.sequencer.txn(txn) else {
            return Ok(());
        };
        let (link, target_txn) = match self.begin(ends.model) {
            Ok(begun) => begun,
            Err(error) => {
                tracing::debug!("transaction {txn} will be loaded at its commit: {error}");
                self.declined.insert(open.opened);
                return self.job.stop.check();
            }
        };
        let insert = "insert into txferry.target_txn_map (name, source_txn, policy, target_txn, bytes) values ($1, $2, $3, $4, $5)";
        let values = [
            txn.to_string(),
            ends.model.setup.scope.label(),
            target_txn.to_string(),
            open.bytes.to_string(),
        ];
        ends.conn.query(
            insert,
            &[
                &self.job.name,
                &values[0],
                &values[1],
                &values[2],
                &values[3],
            ],
        )?;
        let early = Early::start(
            link,
            self.shared.clone(),
            open.writer().clone(),
            offer,
            self.job.stop.child(),
        )?;
        let paired = Paired {
            target_txn,
            opened: Some(open.opened),
            early: Some(early),
            nullified: Tally::default(),
        };
        self.pairs.insert(txn, paired);
        ends.sequencer.set_paired(txn, true);
        Ok(())
    }

    /// A head start waits for no lock for long: whoever holds it may be waiting for this
    /// transaction.
    fn begin(&mut self, model: &Model) -> Result<(Link, TargetTxnId)> {
        let mut link = self
            .idle
            .pop()
            .map_or_else(|| Link::open(self.info, &self.job.stop, &model.setup), Ok)?;
        let rows = link.conn.simple(
            "begin; set local lock_timeout = '900ms'; select pg_catalog.pg_current_xact_id()",
        )?;
        let id = rows
            .first()
            .ok_or_else(|| Error::failed("the target gave no transaction id"))?
            .parse(0)?;
        Ok((link, TargetTxnId(id)))
    }

    /// Keeps the stored sizes current, and drops the prepared transactions that were rolled back
    /// behind our back.
    pub fn tend(&mut self, ends: &mut Ends) -> Result<()> {
        let resize = "update txferry.target_txn_map set bytes = $3 where name = $1 and source_txn = $2::int8 and bytes <> $3::int8";
        for txn in self.pairs.keys().copied().collect::<Vec<_>>() {
            let Some((opened, bytes)) = ends
                .sequencer
                .txn(txn)
                .map(|open| (open.opened, open.bytes))
            else {
                continue;
            };
            self.pairs
                .entry(txn)
                .and_modify(|paired| paired.opened = Some(opened));
            ends.conn.query(
                resize,
                &[&self.job.name, &txn.to_string(), &bytes.to_string()],
            )?;
            self.drop_if_lost(ends, txn)?;
        }
        Ok(())
    }
}

/// Takes the replication's name and the source transaction.
pub const REMOVE: &str =
    "delete from txferry.target_txn_map where name = $1 and source_txn = $2::int8";

/// It is no error if someone else has just ended it.
fn end_prepared(conn: &mut Conn, verb: &str, gid: &str) -> Result<()> {
    match conn.execute(&format!("{verb} prepared {}", literal(gid))) {
        Err(error) if error.code() == Some("42704") => Ok(()),
        Err(error) if error.code() == Some("55000") => Err(error.with_kind(ErrorKind::Transient)),
        done => done,
    }
}

fn too_old(txn: SourceTxnId, target_txn: &str, name: &str) -> Error {
    Error::failed(format!(
        "the target no longer knows whether its transaction {target_txn} committed"
    ))
    .with_note(format!(
        "it held the source's transaction {txn}, in the replication {name:?}"
    ))
    .with_help("run `txferry drop --yes`, empty the target, and start again with a new first copy")
}
