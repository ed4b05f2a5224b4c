//! A backlog is written while every contender is stopped, and then each catches up alone.

use txferry_test_support::{Ferry, assert_equal};

use crate::rig::{self, Cost, Subscriber, timed};
use crate::{Options, chart, quantile, table};

pub const WORKLOADS: [&str; 4] = ["queue", "oltp", "bulk", "scatter"];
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
/// [`CONTENDERS`].
fn round(options: &Options, name: &str) -> [Turn; 3] {
    let source_server = rig::cluster("off");
    let target_server = rig::cluster("off");
    let source = source_server.create("race", "");
    let theirs = target_server.create("theirs", "");
    let ours = target_server.create("ours", "");
    let setup = rig::workload(options, name, "setup.sql")
        + "create table finish_line (id int primary key);";
    source.sql(&format!("{setup} vacuum analyze"));
    theirs.sql(&format!("{setup}\n{}", rig::for_all_tables("truncate")));
    let (subscriber, _) = Subscriber::start(&source, &theirs, &source.url, "off");
    subscriber.pause();
    let ferry = Ferry::new(&source.url, &ours.url);
    let catch_up = || timed(&mut ferry.command("run", &["--until-caught-up"])).0;
    catch_up();
    theirs.sql("vacuum analyze");
    ours.sql("vacuum analyze");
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
    let txferry = turn(&catch_up);
    assert_equal(&source, &ours);
    [built_in, txferry, decode]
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
        let rounds: Vec<[Turn; 3]> = (0..options.rounds).map(|_| round(options, name)).collect();
        let median = |figure: &dyn Fn(&[Turn; 3]) -> f64| quantile(rounds.iter().map(figure), 0.5);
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
