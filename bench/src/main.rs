//! The benchmarks. Each runs txferry and its rival on the same work, checks the result, and prints
//! a Markdown table.

mod catch_up;
mod chart;
mod hive;
mod live;
mod parts;
mod reconcile;
mod rig;

use std::process::ExitCode;

const USAGE: &str = "usage: scripts/bench [--rounds N] [--scale FRACTION] [NAME ...]

  queue, oltp, bulk, scatter, wide, sweep
                              catching up on that backlog
  catch-up                    all of those, which also draws docs/performance.svg
  jobs                        scatter with --apply-jobs, on a target in memory and on disk
  waits                       the first copy, steady lag, and a large commit
  distant                     the same, with 20 ms of round trip to the target
  flat-out                    pgbench at full speed: lag, and the cost to the source
  reconcile                   two million rows, copied and then reconciled
  hive                        a backlog of ETL, beside Hive's REPL
  hive-scale                  10,000 partitions and 100,000 events, and a tenth of each
  parts                       the pgoutput parser and the row nullifier alone

Without a name, all of them run. --rounds (3) is how often each is repeated for its medians.";

type Benchmark = fn(&Options);

const GROUPS: [(&str, Benchmark); 8] = [
    ("jobs", catch_up::over_several_connections),
    ("waits", live::near),
    ("distant", live::distant),
    ("flat-out", live::flat_out),
    ("reconcile", reconcile::run),
    ("hive", hive::race),
    ("hive-scale", hive::scale),
    ("parts", parts::run),
];

/// What the command line asks for, but for the benchmarks' names.
pub struct Options {
    /// How often each benchmark is repeated.
    rounds: usize,
    /// Shrinks every job, to try the benchmarks themselves.
    scale: f64,
}

impl Options {
    /// A job's size at the chosen scale.
    fn sized(&self, size: u64) -> u64 {
        ((size as f64 * self.scale).round() as u64).max(1)
    }
}

/// The options and the benchmarks' names, or `None` if a word is wrong.
fn parse(mut words: impl Iterator<Item = String>) -> Option<(Options, Vec<String>)> {
    let mut options = Options {
        rounds: 3,
        scale: 1.0,
    };
    let mut names = Vec::new();
    while let Some(word) = words.next() {
        match word.as_str() {
            "--rounds" => {
                options.rounds = words.next()?.parse().ok().filter(|rounds| *rounds > 0)?
            }
            "--scale" => {
                options.scale = words
                    .next()?
                    .parse()
                    .ok()
                    .filter(|scale| (0.001..=1.0).contains(scale))?
            }
            "catch-up" => names.extend(catch_up::WORKLOADS.map(str::to_owned)),
            name if catch_up::WORKLOADS.contains(&name)
                || GROUPS.iter().any(|group| group.0 == name) =>
            {
                names.push(word)
            }
            _ => return None,
        }
    }
    Some((options, names))
}

fn main() -> ExitCode {
    let Some((options, names)) = parse(std::env::args().skip(1)) else {
        eprintln!("{USAGE}");
        return ExitCode::from(2);
    };
    let is_chosen = |name: &&str| names.is_empty() || names.iter().any(|chosen| chosen == name);
    println!("{}", rig::machine());
    let workloads: Vec<&str> = catch_up::WORKLOADS.into_iter().filter(is_chosen).collect();
    if !workloads.is_empty() {
        catch_up::run(&options, &workloads);
    }
    for (name, run) in GROUPS {
        if is_chosen(&name) {
            run(&options);
        }
    }
    ExitCode::SUCCESS
}

/// Prints a heading and the top of a table. `columns` are separated by ` | `.
fn table(title: &str, columns: &str) {
    println!(
        "\n### {title}\n\n| {columns} |\n|---|{}",
        "--:|".repeat(columns.matches('|').count())
    );
}

/// A table's row: its name, and a figure for each further column.
type Figures = (String, Vec<f64>);

/// Repeats `round`, and prints the median of each figure. `decimals` has a number for each column
/// of figures.
fn table_of_medians(
    options: &Options,
    (title, columns): (&str, &str),
    decimals: &[usize],
    round: impl Fn() -> Vec<Figures>,
) {
    let rounds = Vec::from_iter((0..options.rounds).map(|_| round()));
    table(&format!("{title} (median of {})", options.rounds), columns);
    for (row, (name, figures)) in rounds[0].iter().enumerate() {
        let cell = |(column, decimals): (usize, &usize)| {
            if column >= figures.len() {
                return " |".to_owned();
            }
            let median = quantile(rounds.iter().map(|rows| rows[row].1[column]), 0.5);
            format!(" {median:.decimals$} |")
        };
        let cells: String = decimals.iter().enumerate().map(cell).collect();
        println!("| {name} |{cells}");
    }
}

/// The value that this share of them does not exceed.
fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * share).round() as usize]
}
