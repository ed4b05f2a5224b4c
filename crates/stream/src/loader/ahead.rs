//! Batches that are sent before the target has answered earlier ones, so that a distant target is
//! half a round trip behind and no more. In a backlog, the next batch is netted while the target
//! finishes the last.
//!
//! The loader reads on as if such a batch had committed. But it confirms, prunes and reports only
//! what has been answered. If one fails, so do all after it, and the loader ends: the next one
//! starts from what the target has stored, and waits for each batch until it is past that one.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use txferry_core::nullify::Tally;
use txferry_core::{EventId, ObjectId, Result};

use super::Loader;
use crate::batch::{Batch, Checkpoint, EventRun};
use crate::feed::LoaderState;
use crate::payload::Time;
use crate::schedule::Input;
use crate::target::{Session, Target};

/// For how long batches go one by one, and in one lane, after one has failed.
const CAUTION: Duration = Duration::from_secs(30);

/// What becomes known when a batch has committed.
pub(super) struct Receipt {
    pub checkpoint: Checkpoint,
    pub current_at: Time,
    pub events: u64,
    pub nullified: Tally,
    pub written: BTreeMap<ObjectId, u64>,
}

pub(super) struct Ahead {
    /// Oldest first, each with the time at which it was sent.
    unanswered: VecDeque<(Receipt, Instant)>,
    /// What the target is known to have committed.
    pub answered: Checkpoint,
    /// The shortest time that an answer has taken.
    round_trip: Option<Duration>,
    /// An earlier loader may have failed on any event before this one.
    fresh_from: EventId,
    cautious_until: Option<Instant>,
}

impl Ahead {
    pub fn new(answered: Checkpoint, fresh_from: EventId) -> Self {
        Self {
            unanswered: VecDeque::new(),
            answered,
            round_trip: None,
            fresh_from,
            cautious_until: None,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.unanswered.is_empty()
    }

    /// How many batches may stay unanswered when the next is sent.
    ///
    /// One that has taken much more than a round trip shows that the target has work queued. More
    /// batches would only lengthen that queue, while waiting makes the next one larger and cheaper.
    fn allowed(&self, limit: usize, now: Instant) -> usize {
        let is_overdue = |(_, sent_at): &&(Receipt, Instant)| {
            let age = now.saturating_duration_since(*sent_at);
            self.round_trip
                .is_some_and(|round_trip| age > round_trip * 3 / 2)
        };
        let overdue = self.unanswered.iter().take_while(is_overdue).count();
        (self.unanswered.len() - overdue).min(limit - 1)
    }
}

impl<T: Target> Loader<T> {
    /// Hears that a batch has failed, in this loader or the one before.
    pub fn be_cautious(&mut self, now: Instant) {
        self.ahead.cautious_until = Some(now + CAUTION);
    }

    /// Only rows go ahead, and only while no other session of txferry's relies on them.
    pub(super) fn may_send_ahead(&self, batch: &Batch, now: Instant) -> bool {
        let is_fresh = |run: &EventRun| run.ids.start >= self.ahead.fresh_from.0;
        let gains = self.feed.delivered().is_live()
            || (self.input() == Input::Source
                && self.tuning.lanes == 1
                && batch.events() >= self.tuning.min_backlog_events_ahead);
        gains
            && batch.object_events == 0
            && batch.runs.iter().all(is_fresh)
            && self.ahead.unanswered.len() < self.tuning.max_batches_ahead
            && self.is_undisturbed(now)
    }

    /// Whether nothing has failed of late, and no other work is under way on the target.
    pub(super) fn is_undisturbed(&self, now: Instant) -> bool {
        self.ahead.cautious_until.is_none_or(|until| until <= now)
            && self.unfinished.is_empty()
            && self.txn_map.is_empty()
            && self.is_exact()
    }

    pub(super) fn sent_ahead(&mut self, receipt: Receipt, now: Instant) {
        self.ahead.unanswered.push_back((receipt, now));
    }

    /// Takes the answers that have come. If there is more to load, waits until that may be sent.
    pub(super) fn take_answers(&mut self, now: Instant) -> Result<()> {
        if let Some(sent_at) = self.await_answers(usize::MAX)? {
            let taken = now.saturating_duration_since(sent_at);
            self.ahead.round_trip = Some(self.ahead.round_trip.map_or(taken, |old| old.min(taken)));
        }
        if self.sequencer.next_id() < self.feed.log().next_id() {
            let limit = self.tuning.max_batches_ahead;
            let allowed = if self.feed.delivered().is_live() {
                self.ahead.allowed(limit, now)
            } else {
                limit.min(2) - 1
            };
            self.await_answers(allowed)?;
        }
        Ok(())
    }

    /// Returns when the last of the batches that are answered now was sent.
    pub(super) fn await_answers(&mut self, at_most: usize) -> Result<Option<Instant>> {
        if self.ahead.is_empty() {
            return Ok(None);
        }
        let left = self.target.session().await_answers(at_most)?;
        let answered = self.ahead.unanswered.len() - left;
        let mut last_sent_at = None;
        for (receipt, sent_at) in Vec::from_iter(self.ahead.unanswered.drain(..answered)) {
            self.acknowledge(receipt);
            last_sent_at = Some(sent_at);
        }
        if answered > 0 {
            self.watch_oldest_batch();
            self.prune_log()?;
        }
        Ok(last_sent_at)
    }

    /// Tells the target which batch to look after, if any is still on its way.
    pub(super) fn watch_oldest_batch(&mut self) {
        if self.ahead.is_empty() {
            self.target.batch_ended();
        } else {
            self.target.batch_started(self.current_at);
        }
    }

    /// Lets everyone know of a batch that the target has committed.
    pub(super) fn acknowledge(&mut self, receipt: Receipt) {
        self.ahead.answered = receipt.checkpoint;
        self.current_at = self.fresh_as_of(receipt.current_at);
        self.job.monitor.update(|now| {
            now.count(receipt.events, &receipt.nullified);
            for (table, rows) in &receipt.written {
                now.table(&self.model.name(*table)).changes_applied += rows;
            }
        });
        self.send_feedback(LoaderState::Loading);
        self.show_lag();
    }
}
