//! A backlog is written while every contender is stopped, and then each catches up alone.

use txferry_test_support::{Ferry, assert_equal};

use crate::rig::{self, Cost, Settings, Subscriber, timed};
use crate::{Options, chart, quantile, table};

pub const WORKLOADS: [&str; 6] = ["queue", "oltp", "bulk", "scatter", "wide", "sweep"];
const CONTENDERS: [&str; 3] = ["built-in", "txferry", "decode only"];

/// Reads the backlog out of the source by the quickest way known, and applies nothing: the limit
/// for any replicator.
const DECODE: &str = "
    copy (select lsn, data
          from pg_logical_slot_peek_binary_changes('peer', null, null, 'proto_version', '2',
                 'publication_names', 'peer', 'binary', 'true', 'streaming', 'on'))
    to stdout (format binary)";

/// What one contender took to catch up.
struct Turn {
    seconds: f64,
    target_wal_megabytes: f64,
    source: Cost,
}

/// Writes one backlog and lets each contender catch up. The turns are in the order of
/// [`CONTENDERS`], with one of txferry's for each value of `--apply-jobs`.
fn round(options: &Options, name: &str, target: Settings, jobs: &[&str]) -> Vec<Turn> {
    let source_server = rig::cluster("off");
    let target_server = rig::cluster_with(&[&[("autovacuum", "off")], target].concat());
    let source = source_server.create("race", "");
    let theirs = target_server.create("theirs", "");
    let setup = rig::workload(options, name, "setup.sql")
        + "create table finish_line (id int primary key);";
    source.sql(&format!("{setup} vacuum analyze"));
    theirs.sql(&format!("{setup}\n{}", rig::for_all_tables("truncate")));
    let (subscriber, _) = Subscriber::start(&source, &theirs, &source.url, "off");
    subscriber.pause();
    theirs.sql("vacuum analyze");
    let catch_up = |ferry: &Ferry| timed(&mut ferry.command("run", &["--until-caught-up"])).0;
    let ours = Vec::from_iter(jobs.iter().map(|jobs| {
        let name = format!("ours_{jobs}");
        let database = target_server.create(&name, "");
        let mut ferry = Ferry::new(&source.url, &database.url);
        ferry.name = name;
        ferry.flags = vec![format!("--apply-jobs={jobs}")];
        catch_up(&ferry);
        database.sql("vacuum analyze");
        (ferry, database)
    }));
    source.sql(
        &(rig::workload(options, name, "work.sql")
            + "insert into finish_line values (1); checkpoint"),
    );

    let turn = |contender: &dyn Fn() -> f64| {
        target_server.admin().sql("checkpoint");
        let wal = target_server.wal_bytes();
        let cost = Cost::so_far(&source_server, "txferry|peer");
        let seconds = contender();
        Turn {
            seconds,
            target_wal_megabytes: (target_server.wal_bytes() - wal) as f64 / 1e6,
            source: cost.since(&source_server),
        }
    };
    let decode = turn(&|| timed(&mut source.psql(&["-o", "/dev/null", "-c", DECODE])).0);
    let built_in = turn(&|| {
        let seconds = subscriber.resume_until("exists (select from finish_line)");
        subscriber.pause();
        seconds
    });
    let mut turns = vec![built_in];
    for (ferry, database) in &ours {
        turns.push(turn(&|| catch_up(ferry)));
        assert_equal(&source, database);
    }
    turns.push(decode);
    turns
}

/// Prints the table for `--apply-jobs`.
pub fn over_several_connections(options: &Options) {
    const JOBS: [&str; 3] = ["1", "2", "4"];
    const UNCACHED: Settings = &[("debug_io_direct", "data"), ("shared_buffers", "16MB")];
    table(
        &format!("Several connections (median of {})", options.rounds),
        "Target's pages | Built-in, s | 1 job | 2 jobs | 4 jobs",
    );
    for (pages, target) in [("in memory", &[][..]), ("on disk", UNCACHED)] {
        let rounds =
            Vec::from_iter((0..options.rounds).map(|_| round(options, "scatter", target, &JOBS)));
        let median = |figure: &dyn Fn(&Vec<Turn>) -> f64| quantile(rounds.iter().map(figure), 0.5);
        let [one, two, four] =
            [1, 2, 3].map(|place| median(&|turns| turns[0].seconds / turns[place].seconds));
        let seconds = median(&|turns| turns[0].seconds);
        println!("| {pages} | {seconds:.2} | {one:.2}x | {two:.2}x | {four:.2}x |");
    }
}

/// Prints the table for these workloads, and draws the chart if they are all of them.
pub fn run(options: &Options, names: &[&str]) {
    let title = format!("Catching up (median of {})", options.rounds);
    table(
        &title,
        "Backlog | Contender | Seconds | Speed | Target WAL, MB | Source CPU, s | Source temporary \
         files, MB",
    );
    let mut bars = Vec::new();
    for name in names {
        let rounds = Vec::from_iter((0..options.rounds).map(|_| round(options, name, &[], &["1"])));
        let median = |figure: &dyn Fn(&Vec<Turn>) -> f64| quantile(rounds.iter().map(figure), 0.5);
        let seconds = [0, 1, 2].map(|place| median(&|turns| turns[place].seconds));
        for (place, contender) in CONTENDERS.iter().enumerate() {
            println!(
                "| {} | {contender} | {:.2} | {:.2}x | {:.0} | {:.1} | {:.0} |",
                if place == 0 {
                    format!("`{name}`")
                } else {
                    String::new()
                },
                seconds[place],
                median(&|turns| turns[0].seconds / turns[place].seconds),
                median(&|turns| turns[place].target_wal_megabytes),
                median(&|turns| turns[place].source.cpu_seconds),
                median(&|turns| turns[place].source.temporary_megabytes),
            );
        }
        bars.push((*name, seconds));
    }
    if names == WORKLOADS {
        draw(options, &bars);
    }
}

fn draw(options: &Options, bars: &[(&str, [f64; 3])]) {
    // A run at a smaller scale must not replace the chart in the docs.
    let folder = if options.scale == 1.0 {
        "docs"
    } else {
        "target"
    };
    let path = rig::project().join(folder).join("performance.svg");
    let title = "Seconds to catch up on a backlog (shorter is better)";
    std::fs::write(&path, chart::bars(title, CONTENDERS, bars)).unwrap();
    eprintln!("drew {}", path.display());
}
