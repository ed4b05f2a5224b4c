//! `--all-databases`: a replication of the same name in each of a server's databases.
//!
//! The connection strings name a **maintenance database**. It is replicated like the others, comes
//! first among them, and its replication keeps the server's roles.

mod capacity;
mod database;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use txferry_core::{Error, Result};
use txferry_job::{Finding, Job, Monitor, Severity};
use txferry_pgschema::install;
use txferry_pgwire::{Conn, ConnInfo};
use wildmatch::WildMatch;

pub use self::capacity::COPIES_AT_ONCE;
pub use self::database::Database;
use crate::commands::cutover::{self, Forecast, Part, Report, Terms};
use crate::commands::run::Options;
use crate::server::both_ends::BothEnds;
use crate::server::session::{self, End};
use crate::state::store;
use crate::sync::preflight;

/// The databases that PostgreSQL or a hosted service keeps for itself.
const RESERVED: [&str; 8] = [
    "template0",
    "template1",
    "rdsadmin",
    "cloudsqladmin",
    "alloydbadmin",
    "alloydbmetadata",
    "azure_maintenance",
    "azure_sys",
];

/// The replications between two servers. Only `drop`, `skip` and `cutover --undo` may lack an end.
#[derive(Clone)]
pub struct WholeServer {
    job: Job,
    /// The maintenance databases.
    ends: BothEnds<Option<ConnInfo>>,
    maintenance: String,
    options: Options,
    excluded: Vec<WildMatch>,
}

/// A server's databases, but for those that are reserved or excluded.
#[derive(Default)]
struct Listing {
    carried: Vec<String>,
    /// Templates, which a session of txferry's would make unusable, and those that take no sessions.
    closed: Vec<String>,
}

impl WholeServer {
    /// In each of `excluded`, `*` stands for any text and `?` for one character.
    pub fn new(
        job: &Job,
        from: Option<&str>,
        to: Option<&str>,
        options: Options,
        excluded: &[String],
    ) -> Result<Self> {
        let source = from.map(ConnInfo::parse).transpose()?;
        let target = to.map(ConnInfo::parse).transpose()?;
        let mut names = source.iter().chain(&target).map(ConnInfo::database);
        let maintenance = names.next().unwrap_or_default().to_owned();
        let server = Self {
            job: job.clone(),
            maintenance,
            ends: BothEnds {
                source: source.clone(),
                target: target.clone(),
            },
            options,
            excluded: excluded.iter().map(|name| WildMatch::new(name)).collect(),
        };
        if names.any(|other| other != server.maintenance) || server.leaves_out(&server.maintenance)
        {
            return Err(Error::usage(
                "with --all-databases, --from and --to must name the same database, and one that is replicated",
            )
            .with_help("name one that both servers have, such as postgres"));
        }
        Ok(server)
    }

    fn leaves_out(&self, name: &str) -> bool {
        RESERVED.contains(&name) || self.excluded.iter().any(|pattern| pattern.matches(name))
    }

    fn info(&self, end: End) -> Result<&ConnInfo> {
        let info = self.ends[end].as_ref();
        info.ok_or_else(|| Error::usage("give --from and --to"))
    }

    fn connect(&self, end: End) -> Result<Conn> {
        session::connect(end, self.info(end)?, &self.job.stop)
    }

    fn list(&self, conn: &mut Conn) -> Result<Listing> {
        // The limit -2 marks a database whose DROP was cut short.
        let sql = "
            select datname, (datistemplate or not datallowconn) and datname <> current_database()
            from pg_database where datconnlimit <> -2
            order by datname <> current_database(), datname";
        let mut listing = Listing::default();
        for row in conn.query(sql, &[])? {
            let name = row.text(0)?.to_owned();
            if self.leaves_out(&name) {
                continue;
            }
            if row.bool(1)? {
                listing.closed.push(name);
            } else {
                listing.carried.push(name);
            }
        }
        Ok(listing)
    }

    /// The source's databases as they are now.
    pub fn databases(&self) -> Result<Vec<Database>> {
        let names = self.list(&mut self.connect(End::Source)?)?.carried;
        Ok(names.iter().map(|name| self.database(name)).collect())
    }

    /// The databases of each end that is given, since the source may have dropped some.
    pub fn databases_at_either_end(&self) -> Result<Vec<Database>> {
        let mut names = Vec::new();
        for end in End::BOTH
            .into_iter()
            .filter(|end| self.ends[*end].is_some())
        {
            let mut listed = self.list(&mut self.connect(end)?)?.carried;
            listed.retain(|name| !names.contains(name));
            names.extend(listed);
        }
        Ok(names.iter().map(|name| self.database(name)).collect())
    }

    pub fn database(&self, name: &str) -> Database {
        let is_maintenance = name == self.maintenance;
        let mut job = Job {
            monitor: Monitor::default(),
            ..self.job.clone()
        };
        if !is_maintenance {
            job.state = folder_of(&job.state, name);
        }
        Database {
            name: name.to_owned(),
            job,
            options: Options {
                leaves_roles_to_another: !is_maintenance,
                ..self.options.clone()
            },
            server: self.clone(),
        }
    }

    /// Refuses what would stop every database's replication.
    pub fn expect_fit(&self) -> Result<()> {
        let (mut source, mut target) = (self.connect(End::Source)?, self.connect(End::Target)?);
        preflight::refuse(&preflight::ends(&mut source, &mut target, &self.job.name)?)?;
        if store::read(&mut target, &self.job.name)?.is_none() {
            preflight::refuse(&preflight::decoding_prerequisites(&mut source, None)?)?;
        }
        self.warn_of_closed(&mut source)
    }

    fn closed_databases(&self, source: &mut Conn) -> Result<Option<Finding>> {
        let closed = self.list(source)?.closed;
        let problem = format!(
            "these databases are templates or take no connections, and are not carried: {}",
            closed.join(", ")
        );
        let remedy = "copy them with pg_dump --create, or name them in --exclude-database";
        Ok((!closed.is_empty()).then(|| Finding::new(Severity::Warning, problem, remedy)))
    }

    fn warn_of_closed(&self, source: &mut Conn) -> Result<()> {
        if let Some(finding) = self.closed_databases(source)? {
            tracing::warn!("{}; {}", finding.problem, finding.remedy);
        }
        Ok(())
    }

    /// What `doctor` has to say of the two servers, whatever their databases hold.
    pub fn findings(&self, reverse: bool) -> Result<Vec<Finding>> {
        let (mut source, mut target) = (self.connect(End::Source)?, self.connect(End::Target)?);
        let names = self.list(&mut source)?.carried;
        let mut findings = Vec::from_iter(self.closed_databases(&mut source)?);
        let ends = BothEnds {
            source: &mut source,
            target: &mut target,
        };
        findings.extend(capacity::check(&self.job, ends, &names, reverse)?);
        Ok(findings)
    }

    /// Cuts over every database or none. Returns `None` if that had been done already.
    pub fn cutover(&self, terms: &Terms) -> Result<Option<Report>> {
        let source = &mut self.connect(End::Source)?;
        self.warn_of_closed(source)?;
        let names = self.list(source)?.carried;
        let parts = self.copied_parts(&names, terms.timeout)?;
        let expect_no_other = || {
            let mut others = self.list(&mut self.connect(End::Source)?)?.carried;
            others.retain(|name| !names.contains(name));
            if others.is_empty() {
                return Ok(());
            }
            let message = format!(
                "the source has got a new database: {}",
                install::some_of(&others)
            );
            Err(Error::failed(message).with_help("let `txferry run` copy it, and cut over again"))
        };
        cutover::cutover(&self.job.stop, &parts, terms, &expect_no_other)
    }

    pub fn forecast(&self, terms: &Terms) -> Result<Vec<Forecast>> {
        let source = &mut self.connect(End::Source)?;
        self.warn_of_closed(source)?;
        let parts = self.copied_parts(&self.list(source)?.carried, Duration::ZERO)?;
        parts
            .iter()
            .map(|part| cutover::forecast(part, terms))
            .collect()
    }

    /// A `run` that has just found a database gets a little time to copy it.
    fn copied_parts(&self, names: &[String], timeout: Duration) -> Result<Vec<Part>> {
        const PATIENCE: Duration = Duration::from_secs(15);
        let is_followed =
            session::is_locked(&mut self.connect(End::Target)?, End::Target, &self.job.name)?;
        let deadline = Instant::now() + PATIENCE.min(timeout) * u32::from(is_followed);
        let mut parts = Vec::new();
        for database in names.iter().map(|name| self.database(name)) {
            let patience = deadline.saturating_duration_since(Instant::now());
            if !session::wait_until(&self.job.stop, patience, || database.is_copied())? {
                let message = format!("the database {} has no finished first copy", database.name);
                return Err(Error::failed(message)
                    .with_note("nothing was changed")
                    .with_help(
                        "let `txferry run --all-databases` copy it, or leave it behind with \
                     --exclude-database",
                    ));
            }
            parts.push(database.part()?);
        }
        Ok(parts)
    }
}

/// A database's own folder, within the maintenance database's.
fn folder_of(state: &Path, database: &str) -> PathBuf {
    state.join("databases").join(plain_name(database))
}

/// A name that is safe in a path and in a URL, and that no other database's shares, even where
/// letter case does not count.
pub fn plain_name(database: &str) -> String {
    let plain = |byte: &u8| match byte {
        b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-' => char::from(*byte).to_string(),
        _ => format!("~{byte:02x}"),
    };
    txferry_pgwire::encode(database).iter().map(plain).collect()
}
