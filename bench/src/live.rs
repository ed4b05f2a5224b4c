//! Waits while following. Each contender gets servers of its own, and both commit synchronously on
//! the target.

use std::time::Duration;

use txferry_test_support::{Background, Cluster, Database, Ferry, Proxy, Session, assert_equal};

use crate::rig::{self, Cost, Subscriber, timed};
use crate::{Figures, Options, quantile, table_of_medians};

const BEATS: &str = "create table beats (id int primary key);";
const TABLES: &str = "
    create table a (id int primary key, email text unique, n int);
    create table b (like a including all);
    create table big (id int primary key, note text);";

#[derive(Clone, Copy, PartialEq)]
enum Contender {
    BuiltIn,
    Txferry,
}

const CONTENDERS: [(&str, Contender); 2] = [
    ("built-in", Contender::BuiltIn),
    ("txferry", Contender::Txferry),
];

/// A source and a target, each on a server of its own.
struct Ends {
    source: Database,
    target: Database,
    clusters: [Cluster; 2],
}

impl Ends {
    fn new() -> Self {
        let clusters = [rig::cluster("on"), rig::cluster("on")];
        Self {
            source: clusters[0].create("live", ""),
            target: clusters[1].create("live", ""),
            clusters,
        }
    }

    /// Makes the first copy, and does `work` while following. Gives the copy's seconds, and the
    /// source's cost meanwhile.
    ///
    /// The subscriber runs inside the target, so its distance is on its link to the source.
    fn replicate<T>(
        &self,
        contender: Contender,
        round_trip: Duration,
        work: impl FnOnce(&mut Pulse) -> T,
    ) -> (f64, T, Cost) {
        let Self {
            source,
            target,
            clusters,
        } = self;
        source.sql(&format!("{BEATS} vacuum analyze; checkpoint"));
        let far_server = match contender {
            Contender::BuiltIn => &clusters[0],
            Contender::Txferry => &clusters[1],
        };
        let proxy =
            (!round_trip.is_zero()).then(|| Proxy::with_delay(far_server.port(), round_trip / 2));
        let url = |end: &Database| {
            proxy
                .as_ref()
                .map_or(end.url.clone(), |proxy| proxy.url(&end.url))
        };
        let ferry = Ferry::new(&source.url, &url(target));
        let (seconds, stop): (f64, Box<dyn FnOnce()>) = match contender {
            Contender::BuiltIn => {
                target.sql(&timed(&mut source.program("pg_dump", &["--schema-only"])).1);
                let (subscriber, seconds) = Subscriber::start(source, target, &url(source), "on");
                subscriber.pause();
                subscriber.resume_until("true");
                (seconds, Box::new(move || subscriber.pause()))
            }
            Contender::Txferry => {
                let seconds = timed(&mut ferry.command("run", &["--until-caught-up"])).0;
                let runner = ferry.follow();
                (
                    seconds,
                    Box::new(move || {
                        runner.terminate().succeeded();
                    }),
                )
            }
        };
        let mut pulse = Pulse {
            writer: source.session(),
            reader: target.session(),
            beats: 0,
        };
        pulse.reader.sql("set statement_timeout = '30min'");
        pulse.beat("");
        let outcome = work(&mut pulse);
        pulse.beat("");
        let cost = Cost::so_far(&clusters[0], "pgbench");
        stop();
        let cost = cost.since(&clusters[0]);
        assert_eq!(source.contents(), target.contents());
        if contender == Contender::Txferry {
            assert_equal(source, target);
        }
        (seconds, outcome, cost)
    }
}

/// Measures lag: it commits a row on the source, which is a beat, and waits for it on the target.
struct Pulse {
    writer: Session,
    reader: Session,
    beats: u32,
}

impl Pulse {
    /// Milliseconds from a commit on the source until its row is visible on the target. `end` is
    /// SQL that runs after the insert, to commit a transaction that is open.
    fn beat(&mut self, end: &str) -> f64 {
        const NOW: &str = "select extract(epoch from clock_timestamp()) * 1000";
        self.beats += 1;
        let sent = self.writer.sql(&format!(
            "insert into beats values ({}); {end} {NOW}",
            self.beats
        ));
        let seen = self.reader.sql(&format!(
            "{}; {NOW}",
            rig::until(&format!(
                "exists (select from beats where id = {})",
                self.beats
            ))
        ));
        seen.parse::<f64>().unwrap() - sent.parse::<f64>().unwrap()
    }

    /// Writes this many rows in twenty steps, with `pause` seconds after each, and gives the
    /// milliseconds from their commit until it is visible.
    fn large_commit(&mut self, rows: u64, pause: f64) -> f64 {
        self.writer.sql("begin");
        for step in 0..20 {
            let low = rows * step / 20;
            let high = rows * (step + 1) / 20 - 1;
            self.writer.sql(&format!(
                "insert into big select g, md5(g::text) from generate_series({low}, {high}) g;
                 select pg_sleep({pause})"
            ));
        }
        self.beat("commit;")
    }

    /// Beats for as long as the load runs, and gives the waits and what the load printed.
    fn during(&mut self, mut load: Background, pause: Duration) -> (Vec<f64>, String) {
        let mut waits = vec![self.beat("")];
        while load.is_running() {
            std::thread::sleep(pause);
            waits.push(self.beat(""));
        }
        (waits, load.wait().succeeded().stdout)
    }
}

pub fn near(options: &Options) {
    waits(options, "Waits", Duration::ZERO);
}

pub fn distant(options: &Options) {
    waits(
        options,
        "Waits, with 20 ms of round trip to the target",
        Duration::from_millis(20),
    );
}

fn waits(options: &Options, title: &str, round_trip: Duration) {
    let columns = "Contender | First copy, s | Steady lag, median, ms | 99th percentile, ms | Large commit, ms";
    table_of_medians(options, (title, columns), &[1, 1, 1, 0], || {
        round_of_waits(options, round_trip)
    });
}

/// A first copy of two million rows, then 500 transactions a second, then a million rows that take
/// ten seconds to write.
fn round_of_waits(options: &Options, round_trip: Duration) -> Vec<Figures> {
    let rows = options.sized(1_000_000);
    let script = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &script,
        format!("\\set id random(1, {rows})\nupdate a set n = n + 1 where id = :id;\n"),
    )
    .unwrap();
    let mut table = Vec::new();
    for (name, contender) in CONTENDERS {
        let ends = Ends::new();
        let fill = |table| {
            format!(
                "insert into {table} select g, md5(g::text), 0 from generate_series(1, {rows}) g;"
            )
        };
        ends.source.sql(&[TABLES, &fill("a"), &fill("b")].concat());
        let (copy, (waits, large), _) = ends.replicate(contender, round_trip, |pulse| {
            let arguments = [
                "-n",
                "-f",
                script.path().to_str().unwrap(),
                "-R",
                "500",
                "-T",
                &options.sized(10).to_string(),
            ];
            let load = Background::start(&mut ends.source.program("pgbench", &arguments));
            let (waits, _) = pulse.during(load, Duration::from_millis(13));
            (waits, pulse.large_commit(rows, 0.4 * options.scale))
        });
        let [median, tail] = [0.5, 0.99].map(|share| quantile(waits.iter().copied(), share));
        table.push((name.to_owned(), vec![copy, median, tail, large]));
    }
    table
}

pub fn flat_out(options: &Options) {
    let seconds = options.sized(30).to_string();
    let title = format!("pgbench at full speed, 4 clients for {seconds} s");
    let columns = "Follower | Transactions a second | Lag, median, ms | Worst, ms | At the end, ms | \
                   Source CPU, s | Source temporary files, MB";
    table_of_medians(options, (&title, columns), &[0, 1, 0, 0, 1, 0], || {
        round_flat_out(options, &seconds)
    });
}

/// Follows `pgbench` at full speed. The follower keeps up if its last wait is no longer than the
/// others.
fn round_flat_out(options: &Options, seconds: &str) -> Vec<Figures> {
    let prepared = || {
        let ends = Ends::new();
        timed(
            &mut ends
                .source
                .program("pgbench", &["-iq", "-s", &options.sized(10).to_string()]),
        );
        ends
    };
    let load = |ends: &Ends| {
        Background::start(&mut ends.source.program(
            "pgbench",
            &["-n", "-c", "4", "-M", "prepared", "-T", seconds],
        ))
    };
    let rate = |report: &str| -> f64 {
        let (_, rest) = report.split_once("tps = ").unwrap();
        let (number, _) = rest.split_once(' ').unwrap();
        number.parse().unwrap()
    };
    let alone = prepared();
    alone.source.sql("checkpoint");
    let unfollowed = rate(&load(&alone).wait().succeeded().stdout);
    let mut table = vec![("none".to_owned(), vec![unfollowed])];
    drop(alone);
    for (name, contender) in CONTENDERS {
        let ends = prepared();
        let work = |pulse: &mut Pulse| {
            (
                pulse.during(load(&ends), Duration::from_millis(100)),
                pulse.beat(""),
            )
        };
        let (_, ((mut waits, report), drain), cost) =
            ends.replicate(contender, Duration::ZERO, work);
        // The beat that was under way when the load stopped, and then whatever was left.
        let end = waits.pop().unwrap() + drain;
        waits.push(end);
        let [median, worst] = [0.5, 1.0].map(|share| quantile(waits.iter().copied(), share));
        let Cost {
            cpu_seconds,
            temporary_megabytes,
        } = cost;
        let figures = vec![
            rate(&report),
            median,
            worst,
            end,
            cpu_seconds,
            temporary_megabytes,
        ];
        table.push((name.to_owned(), figures));
    }
    table
}
