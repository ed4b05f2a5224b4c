//! The rounds of a `run`. Each makes all the checks of a start, and then has one capture.

use std::collections::BTreeSet;

use txferry_core::error::BUSY;
use txferry_core::{Error, ErrorKind, Result, Scope, Stop};
use txferry_job::{Job, retry_transient};

use txferry_pgschema::{Record, Schema};
use txferry_pgwire::Conn;
use txferry_pgwire::sqlstate::UNIQUE_VIOLATION;
use txferry_stream::setup::{Setup, gone};

use super::Run;
use super::start::{Start, Started};
use super::watch::Watch;
use crate::capture::START_OVER;
use crate::commands::cutover::handover::CUT_OVER;
use crate::server::catalog::CatalogVersion;
use crate::server::session;
use crate::state::slot::GAP;
use crate::state::store::halt::{FORKED, Halt, TAMPERED};
use crate::state::store::{self, requests};

/// When a capture and its loaders end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Round {
    Follow,
    /// When the syncs are done, or have failed. A sync needs a stream that goes on.
    Sync,
    /// When all is loaded that was committed at the start. No sync is begun.
    CatchUp,
}

/// What follows a round.
pub(super) enum After {
    End,
    AnotherRound,
    AnotherScope(Scope),
    /// A cutover has put a way back in the replication's place.
    Reversed,
}

/// What the rounds so far have come to.
#[derive(Default)]
pub(super) struct Rounds {
    pub count: usize,
    failed_sync: Option<Error>,
    /// Whether the schema changes that no trigger has sent have had their round.
    has_watched: bool,
    /// The objects that were resynced after a load had failed on them, under this catalog.
    resynced: (String, BTreeSet<String>),
}

impl Run<'_> {
    pub(super) fn round(&self, rounds: &mut Rounds) -> Result<After> {
        let started = self.start_patiently().inspect_err(|error| {
            if matches!(error.code(), Some(FORKED | TAMPERED | GAP)) {
                self.note_halt(error);
            }
        });
        let mut start = match started? {
            Started::Ready(start) => *start,
            Started::WithScope(scope) => return Ok(After::AnotherScope(scope)),
            Started::Reversed => return Ok(After::Reversed),
            Started::CutOver => {
                tracing::info!("the replication has been cut over, so there is nothing to load");
                return Ok(After::End);
            }
        };
        let setup = start.setup.clone();
        let has_triggers = setup.installed.triggers;
        let _roles = self.follow_roles(&setup);
        let (round, watch) = self.choose_round(&mut start, rounds)?;
        let end = match self.replicate(start, round, watch) {
            Ok(end) => end,
            Err(error) => return self.after_failure(error, rounds, has_triggers),
        };
        if round == Round::Sync {
            rounds.failed_sync = end.failed_sync;
            rounds.has_watched = true;
            return Ok(After::AnotherRound);
        }
        // Without triggers, no object's state shows a schema change that has failed.
        match rounds.failed_sync.take() {
            Some(error) if !end.is_exact || !has_triggers => {
                Err(error.with_note("the other tables have caught up"))
            }
            _ if end.is_exact => {
                retry_transient(self.job, || self.carry_roles(&setup))?;
                Ok(After::End)
            }
            _ => Ok(After::AnotherRound),
        }
    }

    /// A new replication gives up on a server as soon as a job that ends by itself, since one that
    /// cannot be reached is more likely a typing error than an outage. Once its copy has begun, it
    /// waits out an outage like any other.
    fn start_patiently(&self) -> Result<Started> {
        if self.log.origin().is_none() && !self.job.until_caught_up {
            let impatient = Job {
                until_caught_up: true,
                ..self.job.clone()
            };
            match retry_transient(&impatient, || self.start()) {
                Err(error) if error.is_transient() && self.log.origin().is_some() => {}
                outcome => return outcome,
            }
        }
        retry_transient(self.job, || self.start())
    }

    fn choose_round(&self, start: &mut Start, rounds: &Rounds) -> Result<(Round, Watch)> {
        let Job { name, scope, .. } = self.job;
        if !self.job.until_caught_up {
            if start.setup.installed.triggers {
                return Ok((Round::Follow, Watch::of(None)));
            }
            return Ok((Round::Follow, Watch::start(self.job, self.from)));
        }
        let mut unseen = None;
        if !rounds.has_watched {
            unseen = start.unseen_catalog(name)?;
        }
        let is_sync_due = match &mut start.target {
            Some(target) if rounds.failed_sync.is_none() => {
                unseen.is_some()
                    || !target.model.is_exact(scope)
                    || requests::any_is_pending(&mut target.conn, name)?
            }
            _ => false,
        };
        let round = if is_sync_due {
            Round::Sync
        } else {
            Round::CatchUp
        };
        Ok((round, Watch::of(unseen)))
    }

    fn after_failure(
        &self,
        error: Error,
        rounds: &mut Rounds,
        has_triggers: bool,
    ) -> Result<After> {
        let is_no_failure = matches!(error.code(), Some(START_OVER | BUSY | CUT_OVER));
        if error.kind() != ErrorKind::Failed || is_no_failure {
            return Err(error);
        }
        if let Some(object) = error.object()
            && (!has_triggers || error.code() == Some(UNIQUE_VIOLATION))
            && self.resync_after_ddl(object, rounds).unwrap_or(false)
        {
            tracing::info!("{error}; the source's schema has changed, so {object} is read again");
            return Ok(After::AnotherRound);
        }
        self.note_halt(&error);
        Err(error)
    }

    /// Rows can arrive before the schema change that lets them in: any change, if no triggers send
    /// it, and otherwise a DROP INDEX CONCURRENTLY. Returns whether that may be so, and a resync has
    /// been asked for.
    fn resync_after_ddl(&self, object: &str, rounds: &mut Rounds) -> Result<bool> {
        let Job { name, stop, .. } = self.job;
        let mut source = session::source(self.from, stop)?;
        let mut target = session::target(self.to, stop)?;
        let setup = store::read(&mut target, name)?
            .ok_or_else(|| gone(name))?
            .setup;
        let digest = CatalogVersion::read(&mut source, name)?.digest;
        let has_changed = if setup.installed.triggers {
            has_lost_a_unique_index(&mut source, &mut target, name, &setup, object)?
        } else {
            setup.catalog.as_ref() != Some(&digest)
        };
        if !has_changed {
            return Ok(false);
        }
        if rounds.resynced.0 != digest {
            rounds.resynced = (digest, BTreeSet::new());
        }
        if !rounds.resynced.1.insert(object.to_owned()) {
            return Ok(false);
        }
        requests::ask(name, object).run(&mut target)?;
        // Each object has one such round, so these are bounded by themselves.
        rounds.count -= 1;
        Ok(true)
    }

    /// If the target is out of reach, the next start finds the same again.
    fn note_halt(&self, error: &Error) {
        let name = &self.job.name;
        let noted = session::target(self.to, &Stop::default()).and_then(|mut target| {
            let Some(stored) = store::read(&mut target, name)? else {
                return Ok(());
            };
            let halt = Halt::of(error, stored.progress.checkpoint.position);
            if stored.halt.is_some_and(|earlier| earlier.outlasts(&halt)) {
                return Ok(());
            }
            store::commit_durably(&mut target, &[halt.write(name)?])
        });
        if let Err(error) = noted {
            tracing::debug!("the target was not told why the replication has stopped: {error}");
        }
    }
}

/// Whether the target has a unique index on a table that the source no longer enforces.
fn has_lost_a_unique_index(
    source: &mut Conn,
    target: &mut Conn,
    name: &str,
    setup: &Setup,
    table: &str,
) -> Result<bool> {
    let schema = Schema::new(
        store::records(target, name)?,
        setup.settings(target.version()),
    );
    let tables = schema.named(table);
    let enforced = "select from pg_index where indexrelid::int8 = $1::int8 and indisvalid";
    for table in tables {
        let is_its_own =
            |record: &&Record| record.whole() == Some(table) && record.is_unique_index();
        for index in schema.records().filter(is_its_own) {
            let oid = index.id().to_string();
            if source.query(enforced, &[&oid])?.is_empty() {
                return Ok(true);
            }
        }
    }
    Ok(false)
}
