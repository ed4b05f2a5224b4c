//! Loads one batch, as one target transaction with the position in it.
//!
//! A batch that fails is rolled back and tried again with more care, down to each event by itself
//! in the source's order. What fails even then is the target's fault, and stops the load.

use std::time::{Duration, Instant};

use txferry_core::nullify::Tally;
use txferry_core::{Error, ErrorKind, ObjectId, Result, SourceTxnId};
use txferry_stream::items::{Cursor, GO_ON};
use txferry_stream::payload::Time;
use txferry_stream::row::Format;
use txferry_stream::sequencer::Batch;

use crate::apply::apply::{self, Applied, Care, Setting};
use crate::apply::link::{Expected, ROW_MISSING, Subject, encoding_help};
use crate::apply::loader::Loader;
use crate::apply::model::Model;
use crate::apply::pairs;
use crate::state::store::{Progress, Write};

const UNIQUE_VIOLATION: &str = "23505";
/// For how long after a check has failed its table is loaded without it, rather than trying it
/// again in each batch.
const UNCHECKED_FOR: Duration = Duration::from_secs(10);

impl Loader<'_> {
    pub(super) fn load(&mut self, batch: Batch) -> Result<()> {
        self.watchdog.set_busy(Some(self.progress.current_at));
        let committed = match batch.paired {
            Some(txn) => self
                .with_pairs(|pairs, ends| pairs.commit(ends, txn, &batch))?
                .map(|tally| (txn, tally)),
            None => None,
        };
        match committed {
            Some((txn, nullified)) => self.record_paired(txn, &batch, nullified)?,
            None => self.load_with_care(&batch)?,
        }
        self.watchdog.set_busy(None);
        let mark = self.progress.checkpoint;
        self.catalog.prune(mark.replay_from);
        self.feed.log.prune(mark.replay_from, mark.position)
    }

    /// Stores the position of a transaction that has committed on its own connection.
    fn record_paired(&mut self, txn: SourceTxnId, batch: &Batch, nullified: Tally) -> Result<()> {
        let (log, mut model) = (&self.feed.log, self.model.clone());
        if batch.object_events > 0 {
            model.rehearse(log, &batch.parts)?;
            model.schema.finish_syncs();
        }
        let events = batch
            .parts
            .iter()
            .map(|part| part.ids.end - part.ids.start)
            .sum();
        let mut applied = Applied {
            events,
            nullified,
            ..Applied::default()
        };
        let end = batch.parts.last().map_or(1, |part| part.ids.end);
        let commit = Cursor::new(log).read(end - 1..end, |id, commit| {
            applied.reached = Some((id, commit.position, Time::of(&commit)));
            GO_ON
        });
        commit.map(drop)?;
        self.link.send_plain("begin")?;
        let params = [self.job.name.clone(), txn.to_string()];
        self.link.send(
            pairs::REMOVE,
            Format::Text,
            &params.each_ref().map(|p| Some(p.as_bytes())),
            Expected::default(),
        )?;
        self.commit(batch, model, applied)?;
        self.pairs.removed(&mut self.sequencer, txn);
        Ok(())
    }

    fn load_with_care(&mut self, batch: &Batch) -> Result<()> {
        self.colliding
            .retain(|_, batches| std::mem::replace(batches, batches.saturating_sub(1)) > 0);
        let in_order = self.colliding.keys().copied().collect();
        let is_recent = |(table, since): (&ObjectId, &Instant)| {
            (since.elapsed() < UNCHECKED_FOR).then_some(*table)
        };
        let unchecked = self.unchecked.iter().filter_map(is_recent).collect();
        let mut care = Care {
            nullify: self.job.nullify,
            in_order,
            unchecked,
            delete_for_truncate: false,
        };
        let mut broken = Vec::new();
        loop {
            let mut model = self.model.clone();
            let error = match self.try_load(batch, &care, &mut model) {
                Err(error) if error.kind() == ErrorKind::Failed => error,
                Err(error) => return Err(error),
                Ok(()) => {
                    self.report_broken_checks(broken);
                    return Ok(());
                }
            };
            let culprit = self.link.culprit.take();
            self.link.roll_back("rollback")?;
            let may_break_check = !matches!(error.code(), Some(ROW_MISSING | UNIQUE_VIOLATION));
            let suspect = culprit.filter(|table| {
                may_break_check
                    && !care.unchecked.contains(table)
                    && model.schema.lift_checks(*table).is_some()
            });
            // A check may only need its table's rows in the source's order, so lifting it is the
            // last resort.
            let goes_first = suspect.is_some() && !care.unchecked.is_empty();
            if goes_first || !self.take_more_care(&mut care, &error, culprit) {
                if let Some(table) = suspect {
                    care.unchecked.insert(table);
                    care.nullify = self.job.nullify;
                    broken.push((table, error));
                    continue;
                }
                return Err(explain(error, culprit.map(|table| model.name(table))));
            }
            tracing::debug!("loading a batch again, with more care: {error}");
        }
    }

    fn report_broken_checks(&mut self, broken: Vec<(ObjectId, Error)>) {
        for (table, error) in broken {
            if self.unchecked.insert(table, Instant::now()).is_none() {
                let table = self.model.name(table);
                tracing::warn!(
                    "a CHECK of {table} does not hold on the target ({error}), so its rows are loaded unchecked"
                );
            }
        }
    }

    /// Net changes can collide on a unique index although no statement on the source did.
    fn take_more_care(
        &mut self,
        care: &mut Care,
        error: &Error,
        culprit: Option<ObjectId>,
    ) -> bool {
        const MAX_TABLES: usize = 8;
        const BATCHES_IN_ORDER: u32 = 4;
        const FEATURE_NOT_SUPPORTED: &str = "0A000";
        match culprit.filter(|table| care.nullify && !care.in_order.contains(table)) {
            Some(table) if care.in_order.len() < MAX_TABLES => {
                self.colliding.insert(table, BATCHES_IN_ORDER);
                care.in_order.insert(table)
            }
            _ if error.code() == Some(FEATURE_NOT_SUPPORTED) && !care.delete_for_truncate => {
                care.delete_for_truncate = true;
                true
            }
            _ => std::mem::replace(&mut care.nullify, false),
        }
    }

    fn try_load(&mut self, batch: &Batch, care: &Care, model: &mut Model) -> Result<()> {
        let (log, catalog) = (&self.feed.log, &*self.catalog);
        let setting = Setting {
            log,
            catalog,
            care,
            uncommitted: false,
            has_object_events: batch.object_events > 0,
        };
        self.link.send_plain("begin")?;
        let applied = apply::apply(&mut self.link, model, &setting, &batch.parts)?;
        self.link.alter(model.schema.finish_syncs())?;
        self.commit(batch, model.clone(), applied)
    }

    /// Stores the model and the position in the open transaction, and commits it if every statement
    /// did as expected.
    fn commit(&mut self, batch: &Batch, mut model: Model, applied: Applied) -> Result<()> {
        let (name, before) = (&self.job.name, self.progress);
        let (last, position, time) = applied
            .reached
            .ok_or_else(|| Error::failed("a batch ends without a commit"))?;
        let rest = batch.after(last);
        self.dropped.merge(&self.sequencer.take_dropped());
        let mut nullified = applied.nullified;
        nullified.merge(&self.dropped);
        let events = applied.events + self.dropped.total();
        let decodes_cut_short = self.job.monitor.update(|now| now.decodes_cut_short);
        let progress = Progress {
            checkpoint: self.sequencer.mark(
                position.max(before.checkpoint.position),
                last,
                rest.as_ref(),
            ),
            current_at: time,
            events_read: before.events_read + events,
            events_nullified: before.events_nullified + nullified.total(),
            decodes_cut_short: before.decodes_cut_short
                + (decodes_cut_short - self.decodes_cut_short),
        };
        model
            .writes(name)?
            .iter()
            .try_for_each(|write| self.link.write(write, Expected::default()))?;
        self.link.write(
            &Write::progress(name, &before, &progress),
            Expected {
                rows: Some(1),
                subject: Subject::Progress,
            },
        )?;
        self.link.wait()?;
        self.link.conn.execute("commit")?;

        let edits = model.take_edits();
        edits
            .warnings
            .iter()
            .for_each(|warning| tracing::warn!("{warning}"));
        self.awaits_refresh &= !edits.adopted;
        (self.model, self.progress) = (model, progress);
        (self.dropped, self.decodes_cut_short) = (Tally::default(), decodes_cut_short);
        self.sequencer.advance(progress.checkpoint);
        rest.into_iter()
            .for_each(|rest| self.sequencer.put_back(rest));
        self.job.monitor.update(|now| {
            now.count(events, &nullified);
            applied.written.iter().for_each(|(table, rows)| {
                now.table(&self.model.name(*table)).changes_applied += rows
            });
        });
        self.publish();
        Ok(())
    }
}

fn explain(error: Error, table: Option<String>) -> Error {
    let Some(table) = table else { return error };
    let what = match error.code() {
        Some(ROW_MISSING | UNIQUE_VIOLATION) => format!("{table} has drifted on the target"),
        _ => format!("cannot load {table}"),
    };
    if let Some(help) = encoding_help(&error) {
        return error.context(what).with_help(help);
    }
    error.context(what).with_help(format!(
        "put the target right and run again, or copy the table anew with `txferry resync {table}`; \
             `txferry verify` lists what differs"
    ))
}
