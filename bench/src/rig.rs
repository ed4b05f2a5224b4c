//! Servers set up for measuring, PostgreSQL's own subscriber, and the meters.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use txferry_test_support::{Cluster, Database, Version, run, wait_for};

use crate::Options;

/// Durable, and with no checkpoint or vacuum to fall into one contender's turn.
const SETTINGS: [(&str, &str); 7] = [
    ("fsync", "on"),
    ("wal_init_zero", "on"),
    ("shared_buffers", "1GB"),
    ("max_wal_size", "20GB"),
    ("checkpoint_timeout", "1h"),
    ("max_logical_replication_workers", "6"),
    ("wal_retrieve_retry_interval", "50ms"),
];

pub fn project() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn version() -> Version {
    // 18, unless `TEST_PG=usual`.
    Version::of_turn(1)
}

pub fn cluster(autovacuum: &str) -> Cluster {
    Cluster::private(
        version(),
        &[&SETTINGS[..], &[("autovacuum", autovacuum)]].concat(),
    )
}

pub fn machine() -> String {
    let field = |file, name: &str| {
        let text = fs::read_to_string(file).unwrap_or_default();
        text.lines()
            .find_map(|line| {
                Some(
                    line.strip_prefix(name)?
                        .split_once(':')?
                        .1
                        .trim()
                        .to_owned(),
                )
            })
            .unwrap_or_default()
    };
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
        "{} cores of {}, {:.0} GB of memory, PostgreSQL {}. Both servers and txferry share the machine.",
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
    let (started, output) = (Instant::now(), command.output().unwrap());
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
        (
            Self { source, target },
            timed(&mut target.psql(&["-c", &create, "-c", &copied])).0,
        )
    }

    pub fn pause(&self) {
        self.target.sql("alter subscription peer disable");
        wait_for("the subscriber stops", || {
            self.source
                .holds("select not active from pg_replication_slots where slot_name = 'peer'")
        });
    }

    /// Gives the seconds until the condition holds on the target.
    pub fn resume_until(&self, condition: &str) -> f64 {
        timed(&mut self.target.psql(&[
            "-c",
            "alter subscription peer enable",
            "-c",
            &until(condition),
        ]))
        .0
    }
}

/// A statement that ends in the list of tables.
pub fn for_all_tables(start: &str) -> String {
    format!(
        "select '{start} ' || string_agg(quote_ident(tablename), ',') from pg_tables where schemaname = 'public' \\gexec"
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
        const TICKS_A_SECOND: f64 = 100.0;
        let (admin, sessions) = (
            cluster.admin(),
            "select count(*) = 0 from pg_stat_activity where application_name",
        );
        wait_for("sessions end", || {
            admin.holds(&format!("{sessions} ~ '{applications}'"))
        });
        let temporary = "select (select sum(temp_bytes) from pg_stat_database)
            + (select coalesce(sum(spill_bytes), 0) from pg_stat_replication_slots) from pg_sleep(0.1)";
        let temporary_megabytes = admin.sql(temporary).parse::<f64>().unwrap() / 1e6;
        let pid_file = fs::read_to_string(cluster.data().join("postmaster.pid")).unwrap();
        let stat =
            fs::read_to_string(format!("/proc/{}/stat", pid_file.lines().next().unwrap())).unwrap();
        // After the name come 13 other fields, then the user and system time of children that have
        // ended.
        let ticks = stat
            .rsplit(") ")
            .next()
            .unwrap()
            .split(' ')
            .skip(13)
            .take(2)
            .map(|it| it.parse::<f64>().unwrap());
        Self {
            cpu_seconds: ticks.sum::<f64>() / TICKS_A_SECOND,
            temporary_megabytes,
        }
    }

    pub fn since(self, cluster: &Cluster) -> Self {
        let now = Self::so_far(cluster, "txferry|peer");
        Self {
            cpu_seconds: now.cpu_seconds - self.cpu_seconds,
            temporary_megabytes: now.temporary_megabytes - self.temporary_megabytes,
        }
    }
}
