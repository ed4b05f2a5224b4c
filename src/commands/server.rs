//! What the commands share under `--all-databases`.

use serde::Serialize;
use txferry_core::error::BUSY;
use txferry_core::{Error, ErrorKind, Result};
use txferry_job::{Difference, Finding, Findings, Job, State, Status, workers};
use txferry_postgres::{Database, Options, WholeServer};

use crate::backends::Engine;
use crate::cli::{DatabaseArg, Ends, ServerArgs};
use crate::output::{InDatabase, Readable};
use crate::published;

/// The whole server, if that is what the flags ask for.
pub fn open(
    args: &ServerArgs,
    job: &Job,
    (from, to): (Option<&str>, Option<&str>),
    options: &Options,
) -> Result<Option<WholeServer>> {
    if !args.all_databases {
        return Ok(None);
    }
    Engine::of(from, to)?.expect_postgres("--all-databases")?;
    WholeServer::new(job, from, to, options.clone(), &args.exclude_database).map(Some)
}

/// As [`open`], for a command that takes both ends.
pub fn of_ends(ends: &Ends, job: &Job, options: &Options) -> Result<Option<WholeServer>> {
    let (from, to) = ends.urls();
    open(&ends.server, job, (Some(from), Some(to)), options)
}

/// For a command that works on one object.
pub fn one_database(server: &WholeServer, arg: &DatabaseArg) -> Result<Database> {
    let name = arg.database.as_ref().ok_or_else(|| {
        Error::usage("with --all-databases, this command must know the object's database")
            .with_help("add --database NAME")
    })?;
    Ok(server.database(name))
}

/// Runs `work` so that its log lines name the database.
pub fn in_span<T>(database: &Database, work: impl FnOnce() -> T) -> T {
    tracing::error_span!("database", name = database.name).in_scope(work)
}

/// Runs `work` on each database, on at most `threads` threads. One's failure does not stop the others.
pub fn each<T: Send>(
    job: &Job,
    databases: &[Database],
    threads: usize,
    work: impl Fn(&Database) -> Result<T> + Sync,
) -> Result<Vec<Result<T>>> {
    let take = |(): &mut (), database: &Database| match in_span(database, || work(database)) {
        Err(error) if error.kind() == ErrorKind::Stopped || error.code() == Some(BUSY) => {
            Err(error.context(format!("database {}", database.name)))
        }
        outcome => Ok(outcome),
    };
    workers::map(&job.stop, threads, databases, |_| Ok(()), take)
}

/// Logs every failure but the first, which it returns.
pub fn expect_no_failure(failures: Vec<(String, Error)>) -> Result<()> {
    let name = |(database, error): (String, Error)| error.context(format!("database {database}"));
    let mut failures = failures.into_iter().map(name);
    let first = failures.next();
    failures.for_each(|error| crate::logging::log_error(&error));
    first.map_or(Ok(()), Err)
}

/// Splits outcomes into the values, each with its database, and the failures.
pub fn split<T>(
    databases: &[Database],
    outcomes: Vec<Result<T>>,
) -> (Vec<InDatabase<T>>, Vec<(String, Error)>) {
    let (mut values, mut failures) = (Vec::new(), Vec::new());
    for (database, outcome) in databases.iter().zip(outcomes) {
        let database = database.name.clone();
        match outcome {
            Ok(item) => values.push(InDatabase::named(database, item)),
            Err(error) => failures.push((database, error)),
        }
    }
    (values, failures)
}

/// Where a whole server's replications stand.
#[derive(Serialize)]
pub struct ServerStatus {
    /// The sums of the counts, and the worst state and lag.
    #[serde(flatten)]
    pub total: Status,
    pub databases: Vec<InDatabase<Status>>,
}

pub fn status(server: &WholeServer, job: &Job) -> Result<ServerStatus> {
    let databases = server.databases()?;
    let outcomes = each(job, &databases, workers::DEFAULT_THREADS, Database::status)?;
    let mut all = Vec::new();
    for (database, outcome) in databases.into_iter().zip(outcomes) {
        let mut status = outcome.unwrap_or_else(|error| Status {
            name: job.name.clone(),
            last_error: Some(error.to_string()),
            unfit: Some(error.to_string()),
            ..Status::default()
        });
        if let Some(process) = published::read(&database.job.state) {
            published::merge(&mut status, process);
        }
        all.push(InDatabase::named(database.name, status));
    }
    Ok(ServerStatus {
        total: total(&job.name, &all),
        databases: all,
    })
}

fn total(name: &str, databases: &[InDatabase<Status>]) -> Status {
    let all = || databases.iter().map(|one| &one.item);
    let first = |field: fn(&Status) -> &Option<String>| {
        let named = |one: &InDatabase<Status>| Some(one.prefixed(field(&one.item).as_ref()?));
        databases.iter().find_map(named)
    };
    let joined = |field: fn(&Status) -> &Vec<String>| {
        let lists = databases.iter().map(|one| (one, field(&one.item)));
        let names = lists.flat_map(|(one, names)| names.iter().map(|name| one.prefixed(name)));
        names.collect()
    };
    Status {
        name: name.to_owned(),
        state: State::worst(all().map(|status| status.state)),
        events_read: all().map(|status| status.events_read).sum(),
        events_nullified: all().map(|status| status.events_nullified).sum(),
        decodes_cut_short: all().map(|status| status.decodes_cut_short).sum(),
        lag_seconds: all().map(|status| status.lag_seconds).fold(0.0, f64::max),
        // All databases share one WAL.
        lag_bytes: all().filter_map(|status| status.lag_bytes).max(),
        wal_retained_bytes: all().filter_map(|status| status.wal_retained_bytes).max(),
        last_error: first(|status| &status.last_error),
        blocked_by: first(|status| &status.blocked_by),
        unfit: first(|status| &status.unfit),
        mixed_commits: all().any(|status| status.mixed_commits),
        txn_map: all().flat_map(|status| status.txn_map.clone()).collect(),
        skipped: joined(|status| &status.skipped),
        syncing: joined(|status| &status.syncing),
        ..Status::default()
    }
}

impl Readable for ServerStatus {
    fn lines(&self) -> Vec<String> {
        let mut lines = vec![
            format!("{:<13}{}", "name", self.total.name),
            format!("{:<13}{}", "state", self.total.state),
        ];
        for InDatabase { database, item } in &self.databases {
            let database = database.as_deref().unwrap_or_default();
            lines.extend([String::new(), format!("{:<13}{database}", "database")]);
            // The first line is the replication's name.
            lines.extend(item.lines().into_iter().skip(1));
        }
        lines
    }
}

/// A database that cannot be compared counts as different.
pub fn verify(server: &WholeServer) -> Result<Vec<InDatabase<Difference>>> {
    let mut found = Vec::new();
    for database in server.databases()? {
        let compare = || crate::watch::shown(&database.job, || database.verify());
        let differences = match in_span(&database, compare) {
            Err(error) if error.kind() != ErrorKind::Stopped => vec![Difference {
                object: database.name.clone(),
                detail: format!("it cannot be compared: {error}"),
            }],
            outcome => outcome?,
        };
        let named = |difference| InDatabase::named(database.name.clone(), difference);
        found.extend(differences.into_iter().map(named));
    }
    Ok(found)
}

/// What holds for every database is said once, of the server.
pub fn doctor(server: &WholeServer, reverse: bool) -> Result<Vec<InDatabase<Finding>>> {
    const SEE_LOG: &str = "see the server's log";
    let mut of_server = Findings::default();
    let mut databases = Vec::new();
    if let Some(findings) = of_server.attempt(SEE_LOG, |_| server.findings(reverse))? {
        of_server.0.extend(findings);
        databases = server.databases()?;
    }
    let mut lists = Vec::new();
    for database in &databases {
        let mut found = Findings::default();
        found.check(SEE_LOG, in_span(database, || database.doctor(reverse)))?;
        lists.push(found.0);
    }
    let mut common = lists.first().cloned().unwrap_or_default();
    common.retain(|finding| lists.iter().all(|list| list.contains(finding)));
    let general = of_server.0.into_iter().chain(common.iter().cloned());
    let mut all = Vec::from_iter(general.map(InDatabase::anywhere));
    for (database, list) in databases.into_iter().zip(lists) {
        let own = list.into_iter().filter(|finding| !common.contains(finding));
        all.extend(own.map(|finding| InDatabase::named(database.name.clone(), finding)));
    }
    Ok(all)
}
