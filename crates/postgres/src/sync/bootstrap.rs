//! Sets a replication up on the source, and serves the rows of its first copy.

use txferry_core::{Error, Result, Scope, Stop};
use txferry_job::{Finding, Job, Severity};
use txferry_pgschema::{Schema, Table, install as catalog};
use txferry_pgwire::{Conn, ConnInfo, Row};
use txferry_stream::payload::Time;
use txferry_stream::setup::Setup;

use crate::server::session;
use crate::state::slot::Slot;
use crate::sync::first_copy::Rows;
use crate::sync::preflight;
use crate::sync::snapshot::{self, CopyRange, Snapshot};

pub struct Bootstrap<'a> {
    info: &'a ConnInfo,
    pub snapshot: Snapshot,
    pub taken_at: Time,
    pub schema: Schema,
    pub parts: Vec<CopyRange>,
}

/// Describes a replication that is not installed yet.
pub fn plan(job: &Job, conn: &mut Conn) -> Result<Setup> {
    Ok(Setup {
        source: session::identity(conn)?,
        source_version: conn.version(),
        installed: Default::default(),
        scope: job.scope.clone(),
        search_path: catalog::users_path(conn)?,
        time_zone: session::default_time_zone(conn)?,
        roles: Default::default(),
        dump: None,
    })
}

/// Refuses to take over the slot of a replication that goes somewhere else.
pub fn check_name_is_free(conn: &mut Conn, setup: &Setup, name: &str) -> Result<()> {
    if Slot::of(&setup.source, name).state(conn)?.is_none() {
        return Ok(());
    }
    Err(Error::failed(format!("the source already has a replication named {name:?}, to another target or dump"))
        .with_note("nothing was changed on either server")
        .with_help("give this one another --name, or remove that one and its slot with `txferry drop --from …`"))
}

/// Says what will be altered on the source, and what will not be carried.
pub fn announce(findings: &[Finding]) {
    const MAX_SHOWN: usize = 20;
    for Finding {
        severity,
        problem,
        remedy,
    } in findings.iter().take(MAX_SHOWN)
    {
        match severity {
            Severity::Note => tracing::info!("{problem}"),
            _ => tracing::warn!("{problem}; {remedy}"),
        }
    }
    if findings.len() > MAX_SHOWN {
        tracing::info!(
            "`txferry doctor` lists {} more such things",
            findings.len() - MAX_SHOWN
        );
    }
}

impl<'a> Bootstrap<'a> {
    /// Installs the triggers and the publication, and then makes the slot, which must not be older
    /// than they are.
    pub fn start(
        job: &Job,
        info: &'a ConnInfo,
        conn: &mut Conn,
        setup: &mut Setup,
        target_version: u32,
    ) -> Result<Self> {
        setup.installed = catalog::install(conn, &job.name, &job.scope)?;
        setup
            .installed
            .warnings
            .drain(..)
            .for_each(|warning| tracing::warn!("{warning}"));
        let taken_at = Time::now();
        let snapshot = Snapshot::take(
            info,
            conn,
            Some(&Slot::of(&setup.source, &job.name)),
            &job.stop,
        )?;
        // Transactions that are older than the triggers have ended by now, and may have made
        // tables.
        catalog::install(conn, &job.name, &job.scope)?;
        let schema = Schema::new(snapshot.records.clone(), setup.settings(target_version));
        Ok(Self {
            info,
            parts: snapshot::parts(conn, &schema)?,
            snapshot,
            taken_at,
            schema,
        })
    }
}

impl Rows for Bootstrap<'_> {
    type Reader = Conn;

    fn open(&self, stop: &Stop) -> Result<Conn> {
        session::source(self.info, stop)
    }

    fn read(
        &self,
        conn: &mut Conn,
        part: usize,
        each: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<bool> {
        let part = &self.parts[part];
        let Some(table) = self.schema.table(part.table) else {
            return Ok(false);
        };
        let path = self.schema.path(part.table).unwrap_or_default();
        self.snapshot
            .copy(conn, &table, part, each)
            .map_err(|error| error.context(format!("cannot copy {path}")))
    }

    fn ask(&self, conn: &mut Conn, table: &Table, query: &str) -> Result<Option<Row>> {
        self.snapshot.ask(conn, table, query)
    }
}

/// Refuses to go on without the publication or the event triggers, and mends what can be mended.
pub fn maintain(conn: &mut Conn, name: &str, setup: &Setup) -> Result<()> {
    catalog::maintain(conn, name, &setup.installed)?
        .iter()
        .for_each(|warning| tracing::warn!("{warning}"));
    Ok(())
}

/// Publishes what a wider scope adds. A narrower one is refused, since its tables would silently go
/// stale.
pub fn widen(conn: &mut Conn, name: &str, held: &Scope, wanted: &Scope) -> Result<()> {
    if held == wanted {
        return Ok(());
    }
    if !wanted.includes(held) {
        let excluded: Vec<_> = held
            .exclude
            .iter()
            .map(|policy| format!(" without {policy}"))
            .collect();
        return Err(Error::failed(format!(
            "the policy is narrower than this replication's: {}{}",
            held.label(),
            excluded.concat()
        ))
        .with_note("nothing was changed on either server")
        .with_help(
            "give the same --policy and --exclude as before, or wider ones; to narrow them, drop it and start afresh",
        ));
    }
    preflight::refuse(&preflight::scope(conn, wanted)?)?;
    catalog::install(conn, name, wanted).map(drop)
}

/// Removes the slot, so that it holds back no WAL, and all else that was installed.
pub fn remove(conn: &mut Conn, name: &str, stop: &Stop) -> Result<()> {
    Slot::of(&session::identity(conn)?, name).remove(conn, stop)?;
    catalog::uninstall(conn, name)
}

/// Cleans up after a first copy that has failed or was stopped, as far as the source can be
/// reached.
pub fn abandon(info: &ConnInfo, name: &str) {
    let stop = Stop::default();
    if let Err(error) =
        session::source(info, &stop).and_then(|mut conn| remove(&mut conn, name, &stop))
    {
        tracing::warn!(
            "the source keeps the slot of the unfinished copy until the next run or `txferry drop`: {error}"
        );
    }
}
