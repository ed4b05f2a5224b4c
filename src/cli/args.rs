//! Every command and flag. Help, the man page, completions, variables and the file's keys all come
//! from here. The doc comments on commands and flags are the help that users read.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};
use txferry_core::{Policy, Result, Scope};
use txferry_job::CopyLimits;

use super::endings::{CutoverArgs, DropArgs, SkipArgs};
use super::hive::{HiveCopy, HiveLoad, HiveRun};
use super::values;
use crate::backends::Engine;

const EXAMPLES: &str = "\
Examples:
  Move a database:
    txferry doctor  --from postgres://old/shop --to postgres://new/shop
    txferry run     --from postgres://old/shop --to postgres://new/shop
    txferry verify  --from postgres://old/shop --to postgres://new/shop
    txferry cutover --from postgres://old/shop --to postgres://new/shop --yes
    txferry drop    --from postgres://old/shop --to postgres://new/shop --yes

A flag that is left out is read from its variable (--from from TXFERRY_FROM), then from the \
--config file.
Exit codes: 0 done, 1 failed or differs, 2 bad usage.";

/// Exact, transactional replication for PostgreSQL and Hive
#[derive(Parser)]
#[command(name = "txferry", version, after_help = EXAMPLES, max_term_width = 120)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// A TOML file whose keys are the flags' names
    #[arg(long, global = true, value_name = "FILE", help_heading = "General")]
    pub config: Option<PathBuf>,
    /// How to write logs, which go to standard error
    #[arg(
        long,
        global = true,
        value_name = "FORMAT",
        default_value = "text",
        help_heading = "General"
    )]
    pub log_format: LogFormat,
    /// The least that is worth logging
    #[arg(
        long,
        global = true,
        value_name = "LEVEL",
        default_value = "info",
        help_heading = "General"
    )]
    pub log_level: LogLevel,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
}

#[derive(Subcommand)]
pub enum Command {
    /// Copy a database, then follow its changes
    #[command(after_help = "Examples:
  txferry run --from postgres://old/shop --to postgres://new/shop --listen 9187
  txferry run --from postgres://old/shop --to postgres://new/shop --policy 'sales.*' \
    --until-caught-up
  txferry run --from postgres://old/postgres --to postgres://new/postgres --all-databases --roles
  txferry run --from thrift://old:9083 --to thrift://new:9083 --policy 'sales.*'")]
    Run(RunArgs),
    /// Write a bootstrap, or the events since the last dump, to a folder or S3
    #[command(after_help = "Example:
  txferry dump --from postgres://old/shop --out s3://backups/shop")]
    Dump(DumpArgs),
    /// Apply what a target lacks from a dump
    #[command(after_help = "Example:
  txferry load --in s3://backups/shop --to postgres://new/shop")]
    Load(LoadArgs),
    /// List the events of a dump or a metastore
    #[command(after_help = "Examples:
  txferry events --in ./dumps --after 100 --max 50
  txferry events --from thrift://old:9083 --policy 'sales.*' --explain --json")]
    Events(EventsArgs),
    /// Print the HiveQL and the copies with which another tool can replicate a warehouse
    #[command(after_help = "Example:
  txferry tasks --from thrift://old:9083 --policy 'sales.*' --after 100 --max 1000 \\
    --staging hdfs://old/staging --target-staging hdfs://new/staging")]
    Tasks(TasksArgs),
    /// Show where a replication stands, running or not
    #[command(after_help = "Example:
  txferry status --from postgres://old/shop --to postgres://new/shop --max-lag 30s")]
    Status(StatusArgs),
    /// Compare schema and data, and name what differs
    #[command(after_help = "Example:
  txferry verify --from postgres://old/shop --to postgres://new/shop")]
    Verify(InspectArgs),
    /// List what would stop a replication, be altered or be left behind; change nothing
    #[command(after_help = "Example:
  txferry doctor --from postgres://old/shop --to postgres://new/shop")]
    Doctor(DoctorArgs),
    /// Make one object equal again, or bring back a skipped or missing one
    #[command(after_help = "Example:
  txferry resync public.orders --from postgres://old/shop --to postgres://new/shop")]
    Resync(ResyncArgs),
    /// Set an object aside, with what depends on it, so that the rest goes on
    #[command(after_help = "Example:
  txferry skip public.report --from postgres://old/shop --to postgres://new/shop --yes")]
    Skip(SkipArgs),
    /// Block writes on the source, and make the target exact and ready (PostgreSQL)
    #[command(after_help = "Examples:
  txferry cutover --from postgres://old/shop --to postgres://new/shop --timeout 10s --yes
  txferry cutover --from postgres://old/shop --to postgres://new/shop --reverse --dry-run
  txferry cutover --from postgres://old/shop --undo")]
    Cutover(CutoverArgs),
    /// Remove what txferry installed; the copied data stays
    #[command(after_help = "Example:
  txferry drop --from postgres://old/shop --to postgres://new/shop --yes")]
    Drop(DropArgs),
    /// Show a replication at work between two throwaway PostgreSQL servers
    #[command(after_help = "Examples:
  txferry demo
  PG_BIN=/usr/lib/postgresql/18/bin txferry demo")]
    Demo,
    /// Print a completion script for a shell
    #[command(after_help = "Example:
  txferry completions bash > /etc/bash_completion.d/txferry")]
    Completions { shell: clap_complete::Shell },
    /// Print the man page, or write a page for each command to a folder
    #[command(after_help = "Examples:
  txferry man | man -l -
  txferry man /usr/local/share/man/man1")]
    Man { folder: Option<PathBuf> },
}

#[derive(Args)]
pub struct SourceArg {
    /// The source: postgres://…, key=value pairs as libpq takes them, or thrift://HOST:PORT
    #[arg(long, value_name = "URL")]
    pub from: String,
}

#[derive(Args)]
pub struct TargetArg {
    /// The target: postgres://…, key=value pairs as libpq takes them, or thrift://HOST:PORT
    #[arg(long, value_name = "URL")]
    pub to: String,
}

/// Which replication.
#[derive(Args)]
pub struct Identity {
    /// The replication's name: letters, digits and _
    #[arg(long, default_value = "default", value_parser = values::name)]
    pub name: String,
    /// Where local files go, in a folder for each name [default: under ~/.local/state/txferry]
    #[arg(long, value_name = "DIR")]
    pub state: Option<PathBuf>,
}

#[derive(Args)]
pub struct ScopeArgs {
    /// Only db.* or db.table (in PostgreSQL, db is a schema; in Hive, * matches any part of a name);
    /// can be repeated
    #[arg(long, value_parser = values::policy)]
    pub policy: Vec<Policy>,
    /// Leave out db.* or db.table; can be repeated
    #[arg(long, value_name = "POLICY", value_parser = values::policy)]
    pub exclude: Vec<Policy>,
}

impl ScopeArgs {
    pub fn for_engine(self, engine: Engine) -> Result<Scope> {
        let mut all = self.policy.iter().chain(&self.exclude);
        if let Some(pattern) = all.find(|policy| policy.is_pattern) {
            engine.expect_hive(&format!("the pattern {pattern}")).map_err(|error| {
                error.with_help("write schema.* or schema.table, with double quotes around a name that holds a star")
            })?;
        }
        Ok(Scope {
            include: self.policy,
            exclude: self.exclude,
        })
    }
}

#[derive(Args, Clone, Copy)]
pub struct PolicyLockArgs {
    /// Remember the policy: later commands without --policy and --exclude keep it
    #[arg(long, help_heading = "PostgreSQL")]
    pub lock_policy: bool,
    /// Let this command change a policy that is locked
    #[arg(long, help_heading = "PostgreSQL")]
    pub unlock_policy: bool,
}

/// How the target may differ from the source.
#[derive(Args, Default)]
pub struct Mapping {
    /// Let the connecting role own everything on the target
    #[arg(long, help_heading = "PostgreSQL")]
    pub no_owner: bool,
    /// Give what role OLD owns or is granted to role NEW; can be repeated
    #[arg(long, value_name = "OLD=NEW", help_heading = "PostgreSQL")]
    #[arg(value_parser = values::role_pair)]
    pub map_role: Vec<(String, String)>,
    /// Carry the roles too, with their passwords, memberships and settings
    #[arg(long, help_heading = "PostgreSQL")]
    pub roles: bool,
    /// Leave the target's schema to its owner: match tables and columns by name, and cast values
    #[arg(long, help_heading = "PostgreSQL")]
    pub rows_only: bool,
    /// The database's name on the target, if not the source's
    #[arg(long, value_name = "NAME", help_heading = "Hive")]
    pub target_db: Option<String>,
}

/// Which of a server's databases.
#[derive(Args)]
pub struct ServerArgs {
    /// Every database of the server; the URLs then name one that both servers have
    #[arg(long, help_heading = "PostgreSQL")]
    pub all_databases: bool,
    /// Leave out this database, in whose name * matches any text; can be repeated
    #[arg(
        long,
        value_name = "NAME",
        requires = "all_databases",
        help_heading = "PostgreSQL"
    )]
    pub exclude_database: Vec<String>,
}

/// For the commands that can work on one of a server's databases alone.
#[derive(Args)]
pub struct DatabaseArg {
    /// With --all-databases, the one to work on
    #[arg(
        long,
        value_name = "NAME",
        requires = "all_databases",
        help_heading = "PostgreSQL"
    )]
    pub database: Option<String>,
}

#[derive(Args)]
pub struct CopyArgs {
    /// How many tables or files to copy at once [default: 4 for PostgreSQL, 8 for Hive]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    copy_threads: Option<u16>,
    /// Copy at most so much a second (500kB, 20MB, 1GiB); for PostgreSQL, in a copy or a sync
    #[arg(long, value_name = "SIZE", value_parser = values::rate)]
    max_bandwidth: Option<u64>,
}

impl From<CopyArgs> for CopyLimits {
    fn from(args: CopyArgs) -> Self {
        Self {
            threads: args.copy_threads.map(usize::from),
            max_bytes_per_second: args.max_bandwidth,
        }
    }
}

/// A replication with both its ends.
#[derive(Args)]
pub struct Ends {
    #[command(flatten)]
    pub source: SourceArg,
    #[command(flatten)]
    pub target: TargetArg,
    #[command(flatten)]
    pub identity: Identity,
    #[command(flatten)]
    pub mapping: Mapping,
    #[command(flatten)]
    pub server: ServerArgs,
}

impl Ends {
    /// The connection strings of the source and of the target.
    pub fn urls(&self) -> (&str, &str) {
        (&self.source.from, &self.target.to)
    }
}

#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    pub ends: Ends,
    #[command(flatten)]
    pub scope: ScopeArgs,
    #[command(flatten)]
    pub lock: PolicyLockArgs,
    /// Exit once the target holds all that was committed when the command started
    #[arg(long)]
    pub until_caught_up: bool,
    /// First make a target that already holds the objects equal, changing only what differs
    #[arg(long, conflicts_with = "bootstrap")]
    pub reconcile: bool,
    /// Reconcile this target database although it was cut over, and lose what was written there
    #[arg(
        long,
        value_name = "DATABASE",
        requires = "reconcile",
        conflicts_with = "all_databases",
        help_heading = "PostgreSQL"
    )]
    pub overwrite_target: Option<String>,
    /// Apply every event, even those that a later one undoes
    #[arg(long)]
    pub no_nullify: bool,
    /// Load a backlog over so many connections; until it ends, readers may see rows of different
    /// commits [default: 1]
    #[arg(long, value_name = "N", help_heading = "PostgreSQL")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=64))]
    pub apply_jobs: Option<u16>,
    /// Serve metrics, a health check and a status page; a port alone means loopback
    #[arg(long, value_name = "ADDRESS", value_parser = values::address)]
    pub listen: Option<SocketAddr>,
    #[command(flatten)]
    pub copy: CopyArgs,
    #[command(flatten)]
    pub hive: HiveRun,
}

#[derive(Args)]
pub struct DumpArgs {
    #[command(flatten)]
    pub source: SourceArg,
    /// A folder, or s3://BUCKET/PREFIX
    #[arg(long, value_name = "PLACE", value_parser = values::place)]
    pub out: String,
    #[command(flatten)]
    pub identity: Identity,
    #[command(flatten)]
    pub scope: ScopeArgs,
    #[command(flatten)]
    pub lock: PolicyLockArgs,
    /// Leave out what later events undo: within the new increment, or for Hive by merging all
    /// increments
    #[arg(long)]
    pub compact: bool,
    #[command(flatten)]
    pub copy: CopyArgs,
    #[command(flatten)]
    pub hive: HiveCopy,
}

#[derive(Args)]
pub struct LoadArgs {
    /// A folder, or s3://BUCKET/PREFIX
    #[arg(long = "in", value_name = "PLACE", value_parser = values::place)]
    pub place: String,
    #[command(flatten)]
    pub target: TargetArg,
    #[command(flatten)]
    pub identity: Identity,
    #[command(flatten)]
    pub mapping: Mapping,
    /// Apply every event, even those that a later one undoes
    #[arg(long)]
    pub no_nullify: bool,
    /// Then delete from the dump what this target no longer needs
    #[arg(long)]
    pub prune: bool,
    #[command(flatten)]
    pub copy: CopyArgs,
    #[command(flatten)]
    pub hive: HiveLoad,
}

#[derive(Args)]
pub struct EventsArgs {
    /// A dump: a folder, or s3://BUCKET/PREFIX
    #[arg(long = "in", value_name = "PLACE", value_parser = values::place)]
    #[arg(required_unless_present = "from")]
    pub place: Option<String>,
    /// Read a metastore instead: thrift://HOST:PORT
    #[arg(long, value_name = "URL")]
    pub from: Option<String>,
    /// Start after this event
    #[arg(long, value_name = "ID", default_value_t = 0)]
    pub after: u64,
    /// Take at most so many events
    #[arg(long, value_name = "N")]
    pub max: Option<u64>,
    #[command(flatten)]
    pub scope: ScopeArgs,
    /// Print only what survives the nullifier
    #[arg(long)]
    pub nullify: bool,
    /// Print every event, each nullified one with its rule and its cause
    #[arg(long)]
    pub explain: bool,
    /// Print one JSON object a line
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct TasksArgs {
    /// The source's metastore: thrift://HOST:PORT
    #[arg(long, value_name = "URL")]
    pub from: String,
    #[command(flatten)]
    pub scope: ScopeArgs,
    /// The database's name on the target, if not the source's
    #[arg(long, value_name = "NAME")]
    pub target_db: Option<String>,
    /// A folder that the source's Hive can export to
    #[arg(long, value_name = "URL")]
    pub staging: String,
    /// A folder that the target's Hive can import from
    #[arg(long, value_name = "URL")]
    pub target_staging: String,
    /// Start after this event: the id of the last CHECKPOINT
    #[arg(long, value_name = "ID", default_value_t = 0)]
    pub after: u64,
    /// Take at most so many events [default: 100000]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub max: Option<u64>,
    /// Copy every object; with --after, also drop those that have gone since that event
    #[arg(long, conflicts_with = "max")]
    pub bootstrap: bool,
    /// Some tasks from after this event may have been run already
    #[arg(long)]
    pub again: bool,
    /// Copy every external table too, since other programs write there and log nothing
    #[arg(long)]
    pub with_external: bool,
    /// Give each event its own tasks
    #[arg(long)]
    pub no_nullify: bool,
}

#[derive(Args)]
pub struct StatusArgs {
    /// The source; without it, a Hive target says what it holds, and as of when
    #[arg(long, value_name = "URL")]
    pub from: Option<String>,
    #[command(flatten)]
    pub target: TargetArg,
    #[command(flatten)]
    pub identity: Identity,
    #[command(flatten)]
    pub mapping: Mapping,
    #[command(flatten)]
    pub server: ServerArgs,
    /// Exit 1 if the target is further behind than this (30s, 5m), is blocked, or is still being
    /// copied
    #[arg(long, value_name = "TIME", value_parser = values::duration)]
    pub max_lag: Option<Duration>,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct InspectArgs {
    #[command(flatten)]
    pub ends: Ends,
    #[command(flatten)]
    pub scope: ScopeArgs,
    /// Print one JSON object a line
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct DoctorArgs {
    #[command(flatten)]
    pub inspect: InspectArgs,
    /// Count what would stop `cutover --reverse` as an error
    #[arg(long, help_heading = "PostgreSQL")]
    pub reverse: bool,
}

#[derive(Args)]
pub struct ResyncArgs {
    /// A table or any other object, as schema.name; in Hive, db.table or db.table/key=value
    pub object: String,
    #[command(flatten)]
    pub ends: Ends,
    #[command(flatten)]
    pub database: DatabaseArg,
    #[command(flatten)]
    pub copy: CopyArgs,
}
