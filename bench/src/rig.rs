//! Servers set up for measuring, PostgreSQL's own subscriber, and the meters.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use txferry_test_support::{Cluster, Database, Version, run};

use crate::Options;

pub type Settings<'a> = &'a [(&'a str, &'a str)];

/// The servers are durable, and no checkpoint falls into one contender's turn.
const SETTINGS: [(&str, &str); 7] = [
    ("fsync", "on"),
    ("wal_init_zero", "on"),
    ("shared_buffers", "1GB"),
    ("max_wal_size", "20GB"),
    ("checkpoint_timeout", "1h"),
    ("max_logical_replication_workers", "6"),
    ("wal_retrieve_retry_interval", "50ms"),
];

/// The root of the repository.
pub fn project() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn version() -> Version {
    // 18, unless `TEST_PG=usual`.
    Version::of_turn(1)
}

/// A new server for measuring. `autovacuum` is `on` or `off`.
pub fn cluster(autovacuum: &str) -> Cluster {
    cluster_with(&[("autovacuum", autovacuum)])
}

pub fn cluster_with(settings: Settings) -> Cluster {
    Cluster::private(version(), &[&SETTINGS, settings].concat())
}

/// The value on the line `name: value` of a file in `/proc`, or nothing.
fn field(file: &str, name: &str) -> String {
    let text = fs::read_to_string(file).unwrap_or_default();
    let line = text.lines().find(|line| line.starts_with(name));
    match line.and_then(|line| line.split_once(':')) {
        Some((_, value)) => value.trim().to_owned(),
        None => String::new(),
    }
}

/// A sentence about the hardware and the server's version.
pub fn machine() -> String {
    let kilobytes: f64 = field("/proc/meminfo", "MemTotal")
        .trim_end_matches(" kB")
        .parse()
        .unwrap_or(0.0);
    let server = run(
        Command::new(version().bin().join("postgres")).arg("--version"),
        "",
    )
    .stdout;
    format!(
        "{} cores of {}, {:.0} GB of memory, PostgreSQL {}. Both servers and txferry share the \
         machine.",
        std::thread::available_parallelism().unwrap(),
        field("/proc/cpuinfo", "model name"),
        kilobytes / f64::from(1 << 20),
        server.split_whitespace().nth(2).unwrap_or_default()
    )
}

/// A workload's `setup.sql` or `work.sql`. Its numbers of six digits or more are its sizes, and are
/// scaled.
pub fn workload(options: &Options, name: &str, file: &str) -> String {
    let text = fs::read_to_string(project().join("bench/workloads").join(name).join(file)).unwrap();
    let runs = text
        .as_bytes()
        .chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit())
        .map(String::from_utf8_lossy);
    runs.map(|run| match run.parse() {
        Ok(size @ 100_000..) => options.sized(size).to_string(),
        _ => run.into_owned(),
    })
    .collect()
}

/// Runs a command, however long it takes, and gives the seconds and what it printed.
pub fn timed(command: &mut Command) -> (f64, String) {
    let started = Instant::now();
    let output = command.output().unwrap();
    let seconds = started.elapsed().as_secs_f64();
    assert!(
        output.status.success(),
        "{command:?} failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    (
        seconds,
        String::from_utf8_lossy(&output.stdout).into_owned(),
    )
}

/// SQL that returns as soon as the condition holds.
pub fn until(condition: &str) -> String {
    format!(
        "do $$ begin while not ({condition}) loop perform pg_sleep(0.001); commit; end loop; end $$"
    )
}

/// PostgreSQL's own logical replication of the schema `public`, at its fastest settings.
pub struct Subscriber<'a> {
    source: &'a Database,
    target: &'a Database,
}

impl<'a> Subscriber<'a> {
    /// The target must have the tables, empty. Gives the seconds of the first copy too.
    pub fn start(
        source: &'a Database,
        target: &'a Database,
        url: &str,
        synchronous_commit: &str,
    ) -> (Self, f64) {
        source.sql(&for_all_tables("create publication peer for table"));
        let streaming = if source.version >= 16 {
            "parallel"
        } else {
            "on"
        };
        let create = format!(
            "create subscription peer connection '{url}' publication peer
               with (binary, streaming = {streaming}, synchronous_commit = {synchronous_commit})"
        );
        let copied = until("select bool_and(srsubstate = 'r') from pg_subscription_rel");
        let (seconds, _) = timed(&mut target.psql(&["-c", &create, "-c", &copied]));
        (Self { source, target }, seconds)
    }

    pub fn pause(&self) {
        self.target.sql("alter subscription peer disable");
        self.source.wait_until(
            "the subscriber stops",
            "select not active from pg_replication_slots where slot_name = 'peer'",
        );
    }

    /// Gives the seconds until the condition holds on the target.
    pub fn resume_until(&self, condition: &str) -> f64 {
        let enable = "alter subscription peer enable";
        let (seconds, _) = timed(&mut self.target.psql(&["-c", enable, "-c", &until(condition)]));
        seconds
    }
}

/// A `psql` script that runs `start`, followed by the list of the tables in `public`.
pub fn for_all_tables(start: &str) -> String {
    format!(
        "select '{start} ' || string_agg(quote_ident(tablename), ',') from pg_tables
         where schemaname = 'public' \\gexec"
    )
}

/// What a source's sessions have used, counted as they end.
#[derive(Clone, Copy)]
pub struct Cost {
    pub cpu_seconds: f64,
    pub temporary_megabytes: f64,
}

impl Cost {
    /// Waits for the sessions of these applications to end first.
    pub fn so_far(cluster: &Cluster, applications: &str) -> Self {
        let admin = cluster.admin();
        let ended = format!(
            "select count(*) = 0 from pg_stat_activity where application_name ~ '{applications}'"
        );
        admin.wait_until("sessions end", &ended);
        let temporary = "
            select (select sum(temp_bytes) from pg_stat_database)
                 + (select coalesce(sum(spill_bytes), 0) from pg_stat_replication_slots)
            from pg_sleep(0.1)";
        let temporary_megabytes = admin.sql(temporary).parse::<f64>().unwrap() / 1e6;
        Self {
            cpu_seconds: cpu_seconds_of_ended_sessions(cluster),
            temporary_megabytes,
        }
    }

    /// What has been used since this reading was taken.
    pub fn since(self, cluster: &Cluster) -> Self {
        let now = Self::so_far(cluster, "txferry|peer");
        Self {
            cpu_seconds: now.cpu_seconds - self.cpu_seconds,
            temporary_megabytes: now.temporary_megabytes - self.temporary_megabytes,
        }
    }
}

/// The user and system time of the postmaster's children that have ended.
fn cpu_seconds_of_ended_sessions(cluster: &Cluster) -> f64 {
    const TICKS_A_SECOND: f64 = 100.0;
    let pid_file = fs::read_to_string(cluster.data().join("postmaster.pid")).unwrap();
    let pid = pid_file.lines().next().unwrap();
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    // After the process's name come 13 other fields, and then those two times.
    let (_, fields) = stat.rsplit_once(") ").unwrap();
    let times = fields.split(' ').skip(13).take(2);
    let ticks: f64 = times.map(|time| time.parse::<f64>().unwrap()).sum();
    ticks / TICKS_A_SECOND
}
