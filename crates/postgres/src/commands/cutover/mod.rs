//! `txferry cutover`: blocks writes on the source, and leaves the target exact and ready for the
//! application.
//!
//! All that can be done beforehand is, so that the application waits as little as possible. The
//! block only lasts once everything else has succeeded: after a failure, a timeout or a crash, the
//! source takes writes.

mod extras;
mod large_objects;

use std::time::{Duration, Instant};

use txferry_core::error::BUSY;
use txferry_core::{Error, ErrorKind, Position, Result, Stop};
use txferry_job::Job;
use txferry_pgschema::{Record, Roles, Schema, Settings};
use txferry_pgwire::{Conn, ConnInfo};
use txferry_stream::setup::{Setup, check_source, gone};

use self::large_objects::LargeObjects;
use crate::commands::run;
use crate::server::session::{self, End};
use crate::state::fence::{Obstacle, WriteFence};
use crate::state::{scheduled_jobs, slot, store};
use crate::sync::snapshot;

pub use self::large_objects::forget;

/// What a cutover did.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// From when the source refused writes until the target was ready for them.
    pub blocked: Duration,
    pub sequences: usize,
    pub unlogged_tables: usize,
    pub large_objects: usize,
    pub settings: usize,
}

/// Returns `None` if the replication was cut over already. Doing it again would undo the
/// application's work.
pub fn cutover(
    job: &Job,
    from: &ConnInfo,
    to: &ConnInfo,
    roles: &Roles,
    timeout: Duration,
) -> Result<Option<Report>> {
    let timed = Job {
        stop: job.stop.child(),
        until_caught_up: true,
        ..job.clone()
    };
    let timer = timed.stop.clone();
    std::thread::scope(|scope| {
        scope.spawn(|| timer.sleep(timeout).inspect(|()| timer.request()));
        let outcome = attempt(job, timed, from, to, roles);
        timer.request();
        outcome
    })
}

fn attempt(
    job: &Job,
    timed: Job,
    from: &ConnInfo,
    to: &ConnInfo,
    roles: &Roles,
) -> Result<Option<Report>> {
    let name_timeout = |error: Error, doing: &str| match error.kind() {
        ErrorKind::Stopped if !job.stop.is_requested() => {
            Error::failed(format!("the cutover passed its timeout while {doing}")).with_help(
                "clear what is in the way, let `txferry run` catch up first, or raise --timeout",
            )
        }
        _ => error,
    };
    let mut cutover = Cutover::connect(timed, from, to, roles)
        .map_err(|error| name_timeout(error, "connecting"))?;
    if cutover.gate.is_done(&mut cutover.source)? {
        scheduled_jobs::resume(&mut cutover.source, &mut cutover.target)?;
        return Ok(None);
    }
    let was_sealed = cutover.gate.is_sealed(&mut cutover.source)?;
    let error = match cutover.perform() {
        Ok(report) => {
            cutover.source.set_stop(job.stop.clone());
            cutover.target.set_stop(job.stop.clone());
            scheduled_jobs::resume(&mut cutover.source, &mut cutover.target).map_err(|error| {
                error
                    .context(
                        "the cutover is done, but pg_cron's jobs are still inactive on the target",
                    )
                    .with_help("run `txferry cutover` again")
            })?;
            if let Err(error) = cutover.held().and_then(|schema| {
                extras::analyze(&mut cutover.target, &schema, &cutover.setup.search_path)
            }) {
                tracing::warn!(
                    "the last changes were not analyzed: {error}; run ANALYZE on the target"
                );
            }
            return Ok(Some(report));
        }
        Err(error) => match cutover.obstacle.description.take() {
            Some(obstacle) => name_timeout(error, &format!("waiting for {obstacle}")),
            None => name_timeout(error, cutover.step),
        },
    };
    // Closing the connections is what opens the gate.
    drop(cutover);
    let outcome = match was_sealed {
        true => "the source blocks writes, as it did before".to_owned(),
        false => match undo(
            &Job {
                stop: Stop::default(),
                ..job.clone()
            },
            from,
        ) {
            Ok(_) => "the source takes writes; the application must stay there".to_owned(),
            Err(error) => format!(
                "run `txferry cutover --undo` to be sure that the source takes writes ({error})"
            ),
        },
    };
    let note = error
        .note()
        .filter(|note| !note.starts_with("nothing was changed"))
        .map_or(String::new(), |note| format!("{note}\n"));
    Err(error.with_note(note + &outcome))
}

/// Returns whether writes were blocked.
pub fn undo(job: &Job, from: &ConnInfo) -> Result<bool> {
    let (gate, mut conn) = (WriteFence::of(&job.name), session::source(from, &job.stop)?);
    gate.claim(&mut conn, &job.stop)?;
    gate.lift(&mut conn)
}

fn has_arrived(target: &mut Conn, name: &str, goal: Position) -> Result<bool> {
    let stored = store::read(target, name)?.ok_or_else(|| gone(name))?;
    Ok(stored.progress.checkpoint.position >= goal && store::stale(target, name)?.is_empty())
}

struct Cutover<'a> {
    job: Job,
    from: &'a ConnInfo,
    to: &'a ConnInfo,
    setup: Setup,
    gate: WriteFence,
    /// The session whose locks keep the gate closed.
    holder: Conn,
    source: Conn,
    target: Conn,
    /// What is being done, for the message of a timeout.
    step: &'static str,
    obstacle: Obstacle,
}

impl<'a> Cutover<'a> {
    fn connect(job: Job, from: &'a ConnInfo, to: &'a ConnInfo, roles: &Roles) -> Result<Self> {
        let (name, stop) = (&job.name, &job.stop);
        let (mut source, mut target) = (session::source(from, stop)?, session::target(to, stop)?);
        crate::sync::preflight::refuse(&crate::sync::preflight::ends(&mut source, &mut target)?)?;
        let mut setup = store::read(&mut target, name)?
            .filter(|stored| stored.copied)
            .ok_or_else(|| gone(name))?
            .setup;
        check_source(name, &setup, &session::identity(&mut source)?)?;
        setup.set_roles(roles);
        let (gate, mut holder) = (WriteFence::of(name), session::source(from, stop)?);
        gate.claim(&mut holder, stop)?;
        let job = Job {
            scope: setup.scope.clone(),
            ..job
        };
        Ok(Cutover {
            job,
            from,
            to,
            setup,
            gate,
            holder,
            source,
            target,
            step: "starting",
            obstacle: Obstacle::default(),
        })
    }

    fn begin(&mut self, step: &'static str) {
        tracing::info!("{step}");
        self.step = step;
    }

    fn perform(&mut self) -> Result<Report> {
        let (stop, roles) = (self.job.stop.clone(), self.setup.roles.clone());
        let mut report = Report::default();
        self.begin("catching up");
        self.drain()?;
        self.check_schema()?;
        self.begin("analyzing the target");
        let schema = self.held()?;
        extras::analyze(&mut self.target, &schema, &self.setup.search_path)?;

        // What this connection brings is committed last, so that a failure leaves none of it.
        let mut loader = session::target(self.to, &stop)?;
        loader.execute("set session_replication_role = replica; set synchronous_commit = on")?;
        drop(loader.execute("set client_connection_check_interval = '1s'"));
        let is_whole = self.job.scope.include.is_empty();
        let mut large_objects = is_whole
            .then(|| LargeObjects::new(&mut loader, &self.job.name, &roles))
            .transpose()?;
        loader.execute("begin")?;
        if let Some(large_objects) = &mut large_objects {
            self.begin("copying settings and large objects");
            report.settings = extras::settings(&mut self.source, &mut self.target, &roles)?;
            large_objects.bring(&mut self.source, &mut loader, false)?;
        } else {
            tracing::info!("with --policy, large objects and the database's settings stay behind");
        }
        self.begin("preparing the block");
        self.gate.install(&mut self.holder, &self.job.scope)?;
        self.guard(&schema)?;
        self.drain()?;

        self.begin("blocking writes and draining");
        let blocked_at = Instant::now();
        self.gate.close(
            &mut self.holder,
            &mut self.source,
            &mut self.obstacle,
            &stop,
        )?;
        if is_whole {
            crate::state::fence::await_writers(&mut self.source, &mut self.obstacle, &stop)?;
        }
        // The second round brings what was written meanwhile to a table made since the block was
        // prepared. It also sees out the sequence values that a runner read before the
        // block.
        let is_followed = self.drain()?;
        let schema = self.held()?;
        if self.guard(&schema)? || is_followed {
            self.drain()?;
        }
        self.step = "copying what the stream does not carry";
        report.unlogged_tables = extras::unlogged_tables(
            &mut self.source,
            &mut loader,
            &schema,
            &self.setup.search_path,
        )?;
        if let Some(large_objects) = &mut large_objects {
            report.large_objects = large_objects.bring(&mut self.source, &mut loader, true)?;
        }
        report.sequences = extras::sequences(&mut self.source, &mut loader, &schema)?;
        loader.execute("commit")?;
        self.gate.seal(&mut self.holder)?;
        Ok(Report {
            blocked: blocked_at.elapsed(),
            ..report
        })
    }

    /// The objects that the target holds.
    fn held(&mut self) -> Result<Schema> {
        let settings = self.setup.settings(self.target.version());
        Ok(Schema::new(
            store::records(&mut self.target, &self.job.name)?,
            settings,
        ))
    }

    /// Returns whether any table lacked the trigger.
    fn guard(&mut self, schema: &Schema) -> Result<bool> {
        let tables = schema
            .tables()
            .filter_map(|id| schema.table(id))
            .map(|table| table.oid)
            .collect();
        self.gate.guard(
            &mut self.holder,
            &tables,
            &mut self.obstacle,
            &self.job.stop,
        )
    }

    /// Waits until the target holds all that is committed. Returns whether another process did the
    /// work.
    fn drain(&mut self) -> Result<bool> {
        let (stop, goal) = (self.job.stop.clone(), slot::mark(&mut self.source)?);
        loop {
            let mut is_there = false;
            session::wait_until(&stop, Duration::MAX, || {
                is_there = has_arrived(&mut self.target, &self.job.name, goal)?;
                let is_starting = txferry_log::disk::is_in_use(&self.job.state.join("log"));
                Ok(is_there
                    || !(is_starting
                        || session::is_locked(&mut self.target, End::Target, &self.job.name)?))
            })?;
            if is_there {
                return Ok(true);
            }
            match self.run_alone(goal) {
                Err(error) if error.kind() == ErrorKind::Stopped || error.code() == Some(BUSY) => {
                    stop.check()?
                }
                outcome => return outcome.map(|()| false),
            }
        }
    }

    /// A `run` that starts just now may win the race for the lock. Then this one is stopped once
    /// the work is done.
    fn run_alone(&mut self, goal: Position) -> Result<()> {
        const LOOK_INTERVAL: Duration = Duration::from_millis(500);
        let job = Job {
            stop: self.job.stop.child(),
            ..self.job.clone()
        };
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while job.stop.sleep(LOOK_INTERVAL).is_ok() {
                    if matches!(has_arrived(&mut self.target, &job.name, goal), Ok(true)) {
                        drop(job.stop.sleep(LOOK_INTERVAL));
                        job.stop.request();
                    }
                }
            });
            let outcome = run::run(&job, self.from, self.to, &self.setup.roles);
            job.stop.request();
            outcome
        })
    }

    /// Names what the target could not be made to match, such as a constraint that stays NOT VALID.
    fn name_differences(&mut self, present: &Schema) -> Result<()> {
        let settings = Settings {
            source_version: self.target.version(),
            ..self.setup.settings(self.target.version())
        };
        let records = snapshot::read_present_members(&mut self.target, &self.job.stop)?;
        let target = Schema::new(records.into_iter().map(Record::without_secrets), settings);
        for (object, detail) in present.shortfalls(&target) {
            tracing::warn!("{object}: {detail}");
        }
        Ok(())
    }

    /// Carries the changes that fire no event trigger. Where the role may not have one, it can only
    /// name them.
    fn check_schema(&mut self) -> Result<()> {
        const TRIES: usize = 3;
        const SHOWN: usize = 5;
        let mut differences = Vec::new();
        for _ in 0..TRIES {
            let records = snapshot::read_present(&mut self.source, &self.job.stop)?;
            let present = Schema::new(
                records.into_iter().map(Record::without_secrets),
                self.setup.settings(self.target.version()),
            );
            differences = present.unrecorded(&self.held()?);
            if differences.is_empty() {
                return self.name_differences(&present);
            }
            txferry_pgschema::install::resend(&mut self.source)?;
            self.drain()?;
        }
        let shown: Vec<_> = differences
            .iter()
            .take(SHOWN)
            .map(|(object, detail)| format!("{object}: {detail}"))
            .collect();
        Err(Error::failed(format!("the source's schema has changes that the target lacks: {}", shown.join("; ")))
            .with_help("let any migration finish; if that is not it, `txferry resync` of any table carries them"))
    }
}
