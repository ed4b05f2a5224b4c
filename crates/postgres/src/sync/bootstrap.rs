//! The source's side of a first copy: sets a replication up there, and serves the rows. Also what
//! later maintains, widens and removes that installation.

use std::collections::BTreeSet;

use txferry_core::{Error, ObjectId, Result, Scope, Stop};
use txferry_job::{CopyPhase, Finding, Job, Severity};
use txferry_pgschema::{Schema, Table, install};
use txferry_pgwire::{Conn, ConnInfo, Row};
use txferry_stream::payload::Time;
use txferry_stream::setup::Setup;

use crate::server::catalog::CatalogVersion;
use crate::server::{incarnation, session};
use crate::state::seal;
use crate::state::slot::Slot;
use crate::sync::copy_range::{self, CopyRange};
use crate::sync::fill::{Holdings, RowPlan, Rows};
use crate::sync::meter::Meter;
use crate::sync::preflight;
use crate::sync::snapshot::SlotSnapshot;

/// A replication that has just been installed on the source, with the snapshot to copy from.
pub struct Bootstrap<'a> {
    info: &'a ConnInfo,
    pub snapshot: SlotSnapshot,
    pub taken_at: Time,
    pub schema: Schema,
    /// The rows to copy.
    pub ranges: Vec<CopyRange>,
}

impl<'a> Bootstrap<'a> {
    /// Installs the triggers and the publication, and then makes the slot, which must not be older
    /// than they are. What was installed is recorded in `setup`.
    pub fn start(
        job: &Job,
        info: &'a ConnInfo,
        conn: &mut Conn,
        setup: &mut Setup,
        target_version: u32,
        meter: &Meter,
    ) -> Result<Self> {
        meter.enter(CopyPhase::Slot, 0);
        setup.installed = install::reinstall(conn, &job.name, &job.scope)?;
        for warning in setup.installed.warnings.drain(..) {
            tracing::warn!("{warning}");
        }
        setup.seal = Some(seal::read(conn, &job.name, setup)?);
        setup.incarnation = Some(incarnation::read(conn)?);
        let taken_at = Time::now();
        let slot = Slot::of(&setup.source, &job.name);
        let snapshot = published_snapshot(job, info, conn, Some(&slot), setup)?;
        let schema = Schema::new(snapshot.records.clone(), setup.settings(target_version));
        setup.catalog = snapshot
            .catalog
            .as_ref()
            .map(|catalog| catalog.digest.clone());
        if let Some(table) = snapshot.unpublished.iter().find_map(|id| schema.name(*id)) {
            return Err(unpublished(&table));
        }
        let ranges = copy_range::plan(conn, &schema, schema.tables())?;
        Ok(Self {
            info,
            snapshot,
            taken_at,
            schema,
            ranges,
        })
    }

    pub fn rows(&self) -> SnapshotRows<'_> {
        SnapshotRows {
            info: self.info,
            snapshot: &self.snapshot,
            schema: &self.schema,
            ranges: &self.ranges,
        }
    }
}

/// The rows of some of the source's tables under a snapshot.
pub struct SnapshotRows<'a> {
    pub info: &'a ConnInfo,
    pub snapshot: &'a SlotSnapshot,
    pub schema: &'a Schema,
    pub ranges: &'a [CopyRange],
}

impl Rows for SnapshotRows<'_> {
    type Reader = Conn;
    const ROWS_PER_PIECE: u64 = 1;

    fn plan(&self, schema: &Schema, holdings: &Holdings) -> RowPlan {
        RowPlan::comparing(schema, self.ranges, holdings)
    }

    fn source(&self) -> Option<(&ConnInfo, &SlotSnapshot)> {
        Some((self.info, self.snapshot))
    }

    fn open(&self, stop: &Stop) -> Result<Conn> {
        session::source(self.info, stop)
    }

    fn read(
        &self,
        conn: &mut Conn,
        range: &CopyRange,
        each: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<bool> {
        let Some(table) = self.schema.table(range.table) else {
            return Ok(false);
        };
        let copied = self.snapshot.copy(conn, &table, range, each);
        copied.map_err(|error| error.context("source"))
    }

    fn ask(&self, conn: &mut Conn, table: &Table, query: &str) -> Result<Option<Row>> {
        self.snapshot.ask(conn, table, query)
    }
}

/// A snapshot that knows which of its tables are not published, so that none is copied and then left
/// behind.
///
/// Without event triggers, nothing publishes a table as it is made.
pub fn published_snapshot(
    job: &Job,
    info: &ConnInfo,
    conn: &mut Conn,
    slot: Option<&Slot>,
    setup: &Setup,
) -> Result<SlotSnapshot> {
    let Job { name, scope, .. } = job;
    if setup.installed.triggers {
        let mut snapshot = SlotSnapshot::take(info, conn, slot, job)?;
        // Transactions that are older than the triggers have ended by now. They may have made
        // tables that are not published yet.
        if slot.is_some() {
            install::install(conn, name, scope)?;
        }
        snapshot.unpublished = unpublished_tables(conn, job)?;
        return Ok(snapshot);
    }
    install::publish_new_tables(conn, name, scope)?;
    let mut snapshot = SlotSnapshot::take(info, conn, slot, job)?;
    snapshot.begin(conn)?;
    snapshot.catalog = Some(CatalogVersion::read(conn, name)?);
    conn.execute("rollback")?;
    // A table that is made after the snapshot is left to the next one.
    let is_in_snapshot = |id: &ObjectId| snapshot.records.iter().any(|record| record.id() == *id);
    let mut unpublished = unpublished_tables(conn, job)?;
    unpublished.retain(is_in_snapshot);
    if !unpublished.is_empty() && !install::publish_new_tables(conn, name, scope)?.is_empty() {
        return Err(Error::transient(
            "a table was made while a snapshot was taken",
        ));
    }
    snapshot.unpublished = unpublished;
    Ok(snapshot)
}

pub fn unpublished_tables(conn: &mut Conn, job: &Job) -> Result<BTreeSet<ObjectId>> {
    let oids = install::unpublished_oids(conn, &job.name, &job.scope)?;
    Ok(oids.into_iter().map(|oid| ObjectId(oid.into())).collect())
}

/// The error for a table in scope that the source cannot publish.
pub fn unpublished(table: &str) -> Error {
    Error::failed(format!(
        "{table} cannot be published, so its changes are not sent"
    ))
    .with_help(format!(
        "`txferry doctor` says why: it needs a primary key, or txferry's role must own it; to \
             go on without it, run `txferry skip {}`",
        txferry_job::as_argument(table)
    ))
}

/// Describes a replication that is not installed yet.
pub fn plan(job: &Job, conn: &mut Conn) -> Result<Setup> {
    Ok(Setup {
        source: session::identity(conn)?,
        source_version: conn.version(),
        scope: job.scope.clone(),
        search_path: install::users_path(conn)?,
        time_zone: session::default_time_zone(conn)?,
        ..Setup::default()
    })
}

/// Refuses to take over the slot of a replication that goes somewhere else.
pub fn check_name_is_free(conn: &mut Conn, setup: &Setup, name: &str) -> Result<()> {
    if Slot::of(&setup.source, name).state(conn)?.is_none() {
        return Ok(());
    }
    let message =
        format!("the source already has a replication named {name:?}, to another target or dump");
    Err(Error::failed(message)
        .with_note("nothing was changed on either server")
        .with_help(
            "give this one another --name, or remove that one and its slot with \
             `txferry drop --from …`",
        ))
}

/// Says what will be altered on the source, and what will not be carried.
pub fn announce(findings: &[Finding]) {
    const MAX_SHOWN: usize = 20;
    for finding in findings.iter().take(MAX_SHOWN) {
        match finding.severity {
            Severity::Note => tracing::info!("{}", finding.problem),
            _ => tracing::warn!("{}; {}", finding.problem, finding.remedy),
        }
    }
    if findings.len() > MAX_SHOWN {
        let others = findings.len() - MAX_SHOWN;
        tracing::info!("`txferry doctor` lists {others} more such things");
    }
}

/// Refuses to go on without the publication or the event triggers, and mends what can be mended.
pub fn maintain(conn: &mut Conn, name: &str, setup: &Setup) -> Result<()> {
    let maintained = install::maintain(conn, name, &setup.installed);
    if maintained.is_err() {
        seal::expect_installed(conn, name, setup)?;
    }
    for warning in maintained? {
        tracing::warn!("{warning}");
    }
    Ok(())
}

/// Publishes the tables that a wider scope adds, and seals the source as it is then. The caller has
/// checked any earlier seal.
pub fn widen(conn: &mut Conn, name: &str, setup: &mut Setup, wanted: &Scope) -> Result<()> {
    if setup.scope != *wanted {
        expect_no_narrower(&setup.scope, wanted)?;
        preflight::refuse(&preflight::scope(conn, wanted)?)?;
        install::install(conn, name, wanted)?;
    } else if setup.seal.is_some() {
        return Ok(());
    }
    setup.seal = Some(seal::read(conn, name, setup)?);
    Ok(())
}

/// A narrower scope is refused, since the tables that it leaves out would fall behind unnoticed.
pub fn expect_no_narrower(held: &Scope, wanted: &Scope) -> Result<()> {
    if held == wanted || wanted.includes(held) {
        return Ok(());
    }
    let held = describe(held);
    let message = format!("the policy is narrower than this replication's: {held}");
    Err(Error::failed(message)
        .with_note("nothing was changed on either server")
        .with_help(
            "give the same --policy and --exclude as before, or wider ones; to narrow them, run \
             `txferry drop` and then `txferry run --reconcile`",
        ))
}

/// A scope in words.
pub fn describe(scope: &Scope) -> String {
    let mut words = scope.label();
    for policy in &scope.exclude {
        words += &format!(" without {policy}");
    }
    words
}

/// Removes the slot, so that it holds back no WAL, and then all else that was installed.
pub fn remove(conn: &mut Conn, name: &str, stop: &Stop) -> Result<()> {
    let slot = Slot::of(&session::identity(conn)?, name);
    slot.remove(conn, stop)?;
    install::uninstall(conn, name)
}

/// Cleans up after a first copy that has failed or was stopped, if the source can be reached.
/// Returns whether it could.
pub fn abandon(info: &ConnInfo, name: &str) -> bool {
    // The job's own stop may have been requested already.
    let stop = Stop::default();
    let removed = session::source(info, &stop).and_then(|mut conn| remove(&mut conn, name, &stop));
    if let Err(error) = &removed {
        tracing::warn!(
            "the source keeps the slot of the unfinished copy until the next run or \
             `txferry drop`: {error}"
        );
    }
    removed.is_ok()
}
