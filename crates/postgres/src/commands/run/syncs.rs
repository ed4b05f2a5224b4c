//! Brings objects back into the stream, between the loader's steps: for `resync`, for a wider
//! policy, and for tables that the stream alone cannot keep equal.
//!
//! ```text
//! snapshot ──► the loader passes it ──► repair the schema ──► mend the rows ──► catch up
//! (a thread)                            (then a new loader)   (a thread)
//! ```
//!
//! Only the tables' states are stored. An attempt that is cut short begins again with a new
//! snapshot, and finds that the rows which it has written are equal.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use txferry_core::{Error, ErrorKind, ObjectId, Position, Result};
use txferry_job::{Job, Monitor};
use txferry_log::Log;
use txferry_pgwire::ConnInfo;
use txferry_stream::loader::Loader;
use txferry_stream::model::Model;

use super::background::Background;
use super::poll::Poll;
use super::watch::Watch;
use crate::apply::target::{Attached, PgTarget};
use crate::capture::{START_OVER, screening, start_over};
use crate::server::session;
use crate::state::fence::WriteFence;
use crate::state::store::requests::{self, Request};
use crate::sync::beside::{self, TableSync};
use crate::sync::fill::{self, Ledger};
use crate::sync::repair::{Repair, Repaired};
use crate::sync::snapshot::SlotSnapshot;
use crate::sync::{bootstrap, views};

const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(60);
/// A sync has failed when this many attempts in a row were overtaken or lost a connection.
const MAX_ATTEMPTS: u32 = 20;
/// The first attempts end when the loader needs their table. Later ones make it wait.
const ATTEMPTS_THAT_GIVE_WAY: u32 = 3;

type PgLoader = Loader<PgTarget>;

/// What the caller is to do after a step.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Next {
    GoOn,
    /// Nothing is left to sync, or nothing before a pause.
    Rest,
    /// What the target stores has changed, so a new loader must read it.
    NewLoader,
}

enum Stage {
    Idle,
    TakingSnapshot(Background<SlotSnapshot>),
    AwaitingLoader(Box<SlotSnapshot>),
    Mending {
        thread: Background<BTreeSet<ObjectId>>,
        position: Position,
        tables: BTreeSet<ObjectId>,
    },
    /// The loader may have refreshed a view while its tables lagged behind.
    RefreshingViews(Background<()>),
}

pub struct Syncs<'a> {
    job: &'a Job,
    from: &'a ConnInfo,
    to: &'a ConnInfo,
    log: Log,
    watch: Watch,
    /// When the latest snapshot was asked for.
    asked_at: Instant,
    /// Whether the last attempt has ended with a repair. The next one then goes on to the rows, lest
    /// a source that is never without DDL keep them waiting for good.
    has_just_repaired: bool,
    stage: Stage,
    /// The requests in hand. Others wait until these have ended.
    requests: Vec<Request>,
    /// The tables that needed a sync before those, for other reasons.
    others: BTreeSet<ObjectId>,
    /// Whether the schema of those has been repaired.
    is_repaired: bool,
    /// Whether their objects have been set aside, since the loader could not get past them.
    has_set_aside: bool,
    /// The tables that were live until those requests, and their position then.
    were_live: (BTreeSet<ObjectId>, Position),
    /// What the latest attempt has written.
    ledger: Arc<Ledger>,
    /// Tables that have row events, and that no snapshot has shown.
    not_carried: BTreeSet<ObjectId>,
    attempts: u32,
    poll: Poll,
    paused_until: Instant,
    /// Why some object is neither live nor skipped, after its sync has failed.
    pub failure: Option<Error>,
}

impl<'a> Syncs<'a> {
    pub fn new(job: &'a Job, from: &'a ConnInfo, to: &'a ConnInfo, log: Log, watch: Watch) -> Self {
        Self {
            job,
            from,
            to,
            log,
            watch,
            asked_at: Instant::now(),
            has_just_repaired: false,
            stage: Stage::Idle,
            requests: Vec::new(),
            others: BTreeSet::new(),
            is_repaired: false,
            has_set_aside: false,
            were_live: Default::default(),
            ledger: Arc::default(),
            not_carried: BTreeSet::new(),
            attempts: 0,
            poll: Poll::default(),
            paused_until: Instant::now(),
            failure: None,
        }
    }

    /// Takes up the requests, before a loader starts on `target`.
    pub fn prepare(&mut self, target: &mut Attached) -> Result<()> {
        self.stage = Stage::Idle;
        let (_, pending) = requests::poll(&mut target.conn, &self.job.name)?;
        if pending != self.requests {
            self.requests = pending;
            let model = &target.model;
            let requested = self.requested(model);
            let receivers = requested.iter().flat_map(|id| model.schema.receivers(*id));
            self.others = &model.states().needing_sync() - &receivers.collect();
            self.is_repaired = false;
            self.has_set_aside = false;
            self.attempts = 0;
            self.paused_until = Instant::now();
        }
        let model = &mut target.model;
        model.give_up_on(&self.not_carried);
        let was_live = BTreeSet::from_iter(model.schema.tables().filter(|id| model.follows(*id)));
        for table in self.requested(model) {
            if model.schema.table(table).is_some_and(|table| table.logged) {
                model.mark_stale(table);
            }
        }
        if self.has_set_aside && !self.is_repaired {
            for request in &self.requests {
                model.set_aside(&request.object);
            }
        }
        let stopped = &was_live & &model.states().needing_sync();
        self.were_live = (stopped, target.progress.checkpoint.position);
        self.ledger = Arc::default();
        target.store_edits(&self.job.name)
    }

    /// Whether a loader that has failed so may get further with a new start. An object that is
    /// missing or changed on the target can fail the DDL that comes before its repair.
    pub fn can_get_past(&mut self, error: &Error) -> bool {
        const CLASSES_OF_MISSING_OBJECTS: [&str; 4] = ["42", "3F", "2B", "55"];
        let code = error.code().unwrap_or_default();
        let is_worth_a_try = !self.requests.is_empty()
            && !self.is_repaired
            && !self.has_set_aside
            && error.kind() == ErrorKind::Failed
            && CLASSES_OF_MISSING_OBJECTS
                .iter()
                .any(|class| code.starts_with(class));
        self.has_set_aside |= is_worth_a_try;
        is_worth_a_try
    }

    /// Ends any attempt, whose loader has gone.
    pub fn interrupt(&mut self) {
        self.stage = Stage::Idle;
    }

    /// The objects that the requests name, with their dependents.
    fn requested(&self, model: &Model) -> BTreeSet<ObjectId> {
        let named = self
            .requests
            .iter()
            .flat_map(|request| model.schema.named(&request.object));
        model.schema.dependents(named)
    }

    /// Requests go first and by themselves, so that another table's failure is not theirs.
    fn tables(&self, model: &Model) -> BTreeSet<ObjectId> {
        let mut tables = model.states().needing_sync();
        if !self.requests.is_empty() {
            let is_another = |id: &ObjectId| self.others.contains(id);
            tables.retain(|id| !model.schema.receivers(*id).iter().all(is_another));
        }
        tables
    }

    /// The materialized views that are asked for, or read these tables.
    fn views(&self, model: &Model, tables: &BTreeSet<ObjectId>) -> Vec<ObjectId> {
        let affected = &self.requested(model) | &model.schema.dependents(tables.clone());
        let is_due = |view: &ObjectId| {
            affected.contains(view)
                && model.states().aside(*view).is_none()
                && !model.setup.rows_only
        };
        model.schema.populated_views().filter(is_due).collect()
    }

    /// Does all that is due, without waiting.
    pub fn step(&mut self, loader: &mut PgLoader) -> Result<Next> {
        if self.has_news(loader)? {
            return Ok(Next::NewLoader);
        }
        // Until the loader has passed a snapshot, the log is only kept in case the sync fails.
        if self.log.is_full() && !matches!(self.stage, Stage::Mending { .. }) {
            loader.release_held_changes()?;
        }
        let error = match self.advance(loader) {
            Ok(next) => return Ok(next),
            Err(error) => error,
        };
        self.stage = Stage::Idle;
        self.job.stop.check()?;
        if error.code() == Some(START_OVER) {
            return Err(error);
        }
        self.attempts += 1;
        let is_refused = error.kind() == ErrorKind::Failed;
        // A policy that cannot be carried is for the one who gave it to mend.
        if is_refused && self.requests.is_empty() && loader.model().setup.scope != self.job.scope {
            return Err(error);
        }
        if is_refused || self.attempts >= MAX_ATTEMPTS {
            self.fail(loader, error.with_kind(ErrorKind::Failed))?;
        } else {
            tracing::info!("{error}; the sync starts again");
            self.paused_until = Instant::now() + Duration::from_millis(200) * self.attempts;
        }
        Ok(Next::GoOn)
    }

    /// Whether the target has been cut over, or something has been skipped, or is asked for and can
    /// be taken up.
    fn has_news(&mut self, loader: &mut PgLoader) -> Result<bool> {
        let now = Instant::now();
        if !self.poll.is_due(loader.progress().checkpoint.position, now) {
            return Ok(false);
        }
        let asked = requests::poll_unless_cut_over(loader.target().conn(), &self.job.name)?;
        self.poll.looked(now, now.elapsed());
        let Some((skips, pending)) = asked else {
            return Ok(true);
        };
        if skips != loader.model().states().skips {
            self.paused_until = Instant::now();
            return Ok(true);
        }
        Ok(self.requests.is_empty()
            && !pending.is_empty()
            && !matches!(
                self.stage,
                Stage::Mending { .. } | Stage::RefreshingViews(_)
            ))
    }

    fn advance(&mut self, loader: &mut PgLoader) -> Result<Next> {
        match std::mem::replace(&mut self.stage, Stage::Idle) {
            Stage::Idle => return self.begin(loader),
            Stage::TakingSnapshot(mut thread) => {
                self.stage = match thread.take_outcome() {
                    Some(snapshot) => Stage::AwaitingLoader(Box::new(snapshot?)),
                    None => Stage::TakingSnapshot(thread),
                };
            }
            Stage::AwaitingLoader(snapshot) => {
                if loader.progress().checkpoint.position >= snapshot.position {
                    return self.repair_and_mend(loader, *snapshot);
                }
                self.stage = Stage::AwaitingLoader(snapshot);
            }
            Stage::Mending {
                mut thread,
                position,
                tables,
            } => match thread.take_outcome() {
                Some(missed) => self.finish(loader, &tables, position, missed)?,
                None => {
                    self.stage = Stage::Mending {
                        thread,
                        position,
                        tables,
                    }
                }
            },
            Stage::RefreshingViews(mut thread) => match thread.take_outcome() {
                Some(outcome) => outcome.and_then(|()| self.answer_requests(loader))?,
                None => self.stage = Stage::RefreshingViews(thread),
            },
        }
        Ok(Next::GoOn)
    }

    /// Whether the target needs no sync, apart from those that are asked for.
    fn is_settled(&self, model: &Model) -> bool {
        model.is_exact(&self.job.scope) && !self.watch.sees_change(&model.setup)
    }

    fn begin(&mut self, loader: &mut PgLoader) -> Result<Next> {
        let is_due = !self.requests.is_empty() || !self.is_settled(loader.model());
        if !is_due {
            self.clear_failure();
            loader.set_syncing(false)?;
            return Ok(Next::Rest);
        }
        if Instant::now() < self.paused_until {
            if self.failure.is_none() {
                return Ok(Next::GoOn);
            }
            loader.release_held_changes()?;
            return Ok(Next::Rest);
        }
        loader.set_syncing(true)?;
        self.asked_at = Instant::now();
        let job = self.own_job();
        let from = self.from.clone();
        let setup = loader.model().setup.clone();
        self.stage = Stage::TakingSnapshot(Background::start(job.stop.clone(), move || {
            let mut conn = session::source(&from, &job.stop)?;
            WriteFence::of(&job.name).expect_no_cutover(&mut conn)?;
            bootstrap::published_snapshot(&job, &from, &mut conn, None, &setup)
        }));
        Ok(Next::GoOn)
    }

    /// The job's own monitor goes on showing the stream.
    fn own_job(&self) -> Job {
        Job {
            stop: self.job.stop.child(),
            monitor: Monitor::default(),
            ..self.job.clone()
        }
    }

    fn repair_and_mend(&mut self, loader: &mut PgLoader, snapshot: SlotSnapshot) -> Result<Next> {
        let position = snapshot.position;
        let model = loader.model().clone();
        let mut tables = self.tables(&model);
        let repair = Repair {
            job: self.job,
            from: self.from,
            to: self.to,
            model: &model,
            records: &snapshot.records,
            catalog: snapshot.catalog.as_ref(),
            requests: &self.requests,
            tables: &tables,
        };
        let may_wait = std::mem::take(&mut self.has_just_repaired) && !tables.is_empty();
        let is_asked_for = !self.requests.is_empty() && !self.is_repaired;
        if is_asked_for || (repair.has_unseen_ddl() && !may_wait) || repair.is_due() {
            if !loader.has_schema_of(position) {
                return Err(overtaken("the source's schema"));
            }
            let repaired = repair.run()?;
            self.is_repaired = true;
            self.watch.settle(self.asked_at);
            if repaired == Repaired::WithNewObjects
                && screening::is_needed(&model.setup, &self.job.scope)
            {
                return Err(start_over(
                    "the capture starts again, to take in the new objects",
                ));
            }
            if repaired != Repaired::Nothing {
                self.has_just_repaired = true;
                self.not_carried
                    .extend(tables.iter().filter(|id| !model.is_table(**id)));
                return Ok(Next::NewLoader);
            }
        } else if !repair.has_unseen_ddl() {
            self.watch.settle(self.asked_at);
        }
        let unpublished = tables.intersection(&snapshot.unpublished).next().copied();
        tables.retain(|id| !snapshot.unpublished.contains(id));
        if let Some(table) = unpublished.filter(|_| tables.is_empty() || !self.requests.is_empty())
        {
            return Err(bootstrap::unpublished(&model.name(table)));
        }
        if let Some(table) = tables
            .iter()
            .find(|table| !loader.can_catch_up(**table, position))
        {
            return Err(overtaken(&model.name(*table)));
        }

        const MAX_NAMED: usize = 20;
        for table in tables.iter().take(MAX_NAMED) {
            tracing::info!("syncing {}", model.name(*table));
        }
        self.close_ledger(&model);
        let conn = loader.target().conn();
        let sync = TableSync {
            job: self.own_job(),
            from: self.from.clone(),
            to: self.to.clone(),
            setup: model.setup.clone(),
            schema: model.schema.clone(),
            snapshot,
            tables: beside::locate(conn, &model.schema, &tables)?,
            views: self.views(&model, &tables),
            gives_way_to: (self.attempts < ATTEMPTS_THAT_GIVE_WAY).then(|| conn.backend_pid()),
            ledger: self.ledger.clone(),
        };
        self.stage = Stage::Mending {
            thread: Background::start(sync.job.stop.clone(), move || sync.run()),
            position,
            tables,
        };
        Ok(Next::GoOn)
    }

    /// Makes live those of the mended tables that nothing has overtaken.
    fn finish(
        &mut self,
        loader: &mut PgLoader,
        tables: &BTreeSet<ObjectId>,
        position: Position,
        missed: Result<BTreeSet<ObjectId>>,
    ) -> Result<()> {
        let is_overtaken = |table: &ObjectId| !loader.can_catch_up(*table, position);
        let overtaken_table = tables.iter().copied().find(is_overtaken);
        let missed = match (missed, overtaken_table) {
            // The change may well be what the mending has failed on.
            (Err(_), Some(table)) => return Err(overtaken(&loader.model().name(table))),
            (missed, _) => missed?,
        };
        let schema = &loader.model().schema;
        let is_ready = |table: &ObjectId| {
            let receivers = schema.receivers(*table);
            let is_mended =
                |id: &ObjectId| tables.contains(id) && !missed.contains(id) && !is_overtaken(id);
            receivers.iter().all(is_mended)
        };
        let ready: BTreeSet<ObjectId> = tables.iter().copied().filter(is_ready).collect();
        loader.catch_up(&ready, position, Instant::now())?;
        let model = loader.model();
        if let Some(table) = tables.iter().find(|table| model.needs_sync(**table)) {
            return Err(overtaken(&model.name(*table)));
        }
        self.refresh_views(model, tables);
        Ok(())
    }

    fn refresh_views(&mut self, model: &Model, tables: &BTreeSet<ObjectId>) {
        let views = self.views(model, tables);
        let (job, from, to) = (self.own_job(), self.from.clone(), self.to.clone());
        let (schema, setup) = (model.schema.clone(), model.setup.clone());
        self.stage = Stage::RefreshingViews(Background::start(job.stop.clone(), move || {
            if views.is_empty() {
                return Ok(());
            }
            let mut loader = fill::connect(&job, &to, &setup, &job.stop)?;
            views::refresh_differing([&from, &to], &mut loader, &schema, views, &job.stop)
        }));
    }

    fn answer_requests(&mut self, loader: &mut PgLoader) -> Result<()> {
        for request in self.requests.drain(..) {
            request.done(&self.job.name).run(loader.target().conn())?;
        }
        self.attempts = 0;
        // Any request that has waited is taken up at once.
        self.poll.hurry();
        Ok(())
    }

    /// A table that an attempt has written can no longer go on from where it was live.
    fn close_ledger(&mut self, model: &Model) {
        let ledger = std::mem::take(&mut self.ledger);
        for table in ledger.lock().keys() {
            for receiver in model.schema.receivers(*table) {
                self.were_live.0.remove(&receiver);
            }
        }
    }

    /// Lets the tables that the sync has not written follow again, and says why it has failed.
    fn fail(&mut self, loader: &mut PgLoader, error: Error) -> Result<()> {
        self.close_ledger(loader.model());
        let (mut untouched, position) = std::mem::take(&mut self.were_live);
        untouched.retain(|table| {
            let receivers = loader.model().schema.receivers(*table);
            receivers
                .iter()
                .all(|id| loader.can_catch_up(*id, position))
        });
        match loader.catch_up(&untouched, position, Instant::now()) {
            Err(error) if error.kind() == ErrorKind::Failed => {
                tracing::debug!("the tables of a failed sync still need one: {error}");
            }
            outcome => outcome?,
        }
        for request in self.requests.drain(..) {
            request
                .failed(&self.job.name, &error)
                .run(loader.target().conn())?;
        }
        self.attempts = 0;
        if !untouched.is_empty() {
            self.refresh_views(loader.model(), &untouched);
        }
        if self.is_settled(loader.model()) {
            tracing::warn!("a resync has failed, and all goes on as before: {error}");
            return Ok(());
        }
        if !self.job.until_caught_up {
            let help = error.help().unwrap_or("it is tried again each minute");
            tracing::warn!("a sync has failed, and the other tables go on: {error}; {help}");
        }
        self.job
            .monitor
            .update(|now| now.last_error = Some(error.to_string()));
        self.paused_until = Instant::now() + PAUSE_AFTER_FAILURE;
        self.failure = Some(error);
        Ok(())
    }

    fn clear_failure(&mut self) {
        if self.failure.take().is_some() {
            self.job.monitor.update(|now| now.last_error = None);
        }
    }
}

fn overtaken(what: &str) -> Error {
    Error::transient(format!("{what} changed while it was being synced"))
        .with_help("try again when the source's schema is at rest")
}
