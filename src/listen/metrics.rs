//! Prometheus's text format. Every series has the label `name`, and those of a whole server have
//! `database` too. Counters start again with the process.

use std::fmt::Display;

use txferry_core::nullify::Rule;
use txferry_job::{Activity, State};

use super::observer::ServerFigures;

/// One replication at this moment.
pub struct Reading {
    pub database: Option<String>,
    pub now: Activity,
    pub servers: ServerFigures,
}

/// The answer to `/metrics`, for the replications with this name.
pub fn render(name: &str, readings: &[Reading]) -> String {
    let mut out = Exposition {
        name,
        readings,
        text: String::new(),
    };
    add_state(&mut out);
    add_backlog(&mut out);
    add_events(&mut out);
    add_tables(&mut out);
    out.text
}

fn add_state(out: &mut Exposition<'_>) {
    const STATES: [State; 6] = [
        State::Copying,
        State::CatchingUp,
        State::Following,
        State::Blocked,
        State::CutOver,
        State::Stopped,
    ];
    out.family(
        "state",
        "1 for the state that the replication is in.",
        |series, one| {
            for state in STATES {
                let word = state.to_string().replace(' ', "_");
                series.labelled("state", &word, u8::from(state == one.now.state));
            }
        },
    );
}

fn add_backlog(out: &mut Exposition<'_>) {
    let help = "How far the target is behind the source.";
    out.single("lag_seconds", help, |one| Some(one.now.lag_seconds));

    let help = "WAL that the target has yet to receive.";
    out.single("lag_bytes", help, |one| one.servers.lag_bytes);

    let help = "WAL that the source keeps for this replication.";
    out.single("wal_retained_bytes", help, |one| {
        one.servers.wal_retained_bytes
    });

    let help = "Objects that are skipped.";
    out.single("skipped_objects", help, |one| one.servers.skipped);

    let help = "Objects that do not follow the source until they have been synced.";
    out.single("syncing_objects", help, |one| one.servers.syncing);

    let help = "Transactions open or prepared on the target.";
    out.single("open_transactions", help, |one| {
        Some(one.now.open_txns.len())
    });
}

fn add_events(out: &mut Exposition<'_>) {
    let help = "Events read from the source.";
    out.single("events_read_total", help, |one| Some(one.now.events_read));

    let help = "Events that the target was spared.";
    out.family("events_nullified_total", help, |series, one| {
        for rule in Rule::ALL {
            let events = one.now.events_nullified.get(&rule).unwrap_or(&0);
            series.labelled("rule", rule.name(), events);
        }
    });

    let help = "Transactions that aborted while being loaded.";
    out.single("decodes_cut_short_total", help, |one| {
        Some(one.now.decodes_cut_short)
    });
}

fn add_tables(out: &mut Exposition<'_>) {
    out.family(
        "table_changes_applied_total",
        "Net changes written.",
        |series, one| {
            for table in one.now.tables.values() {
                series.labelled("table", &table.name, table.changes_applied);
            }
        },
    );
    out.family(
        "table_copied_bytes",
        "What the first copy has written.",
        |series, one| {
            for table in one.now.tables.values() {
                series.labelled("table", &table.name, table.bytes_copied);
            }
        },
    );
}

/// The text so far, and what it is of.
struct Exposition<'a> {
    name: &'a str,
    readings: &'a [Reading],
    text: String,
}

impl Exposition<'_> {
    /// Adds a metric, with the series that `add` gives each replication. Its name says whether it
    /// is a counter.
    fn family(&mut self, metric: &str, help: &str, add: impl Fn(&mut Series<'_>, &Reading)) {
        let kind = if metric.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        self.text += &format!("# HELP txferry_{metric} {help}\n# TYPE txferry_{metric} {kind}\n");
        for reading in self.readings {
            let mut start = format!("txferry_{metric}{{name=\"{}\"", self.name);
            start.extend(reading.database.iter().map(|name| label("database", name)));
            let text = &mut self.text;
            add(&mut Series { start, text }, reading);
        }
    }

    /// Adds a metric that has one series for each replication whose value is known.
    fn single<T: Display>(&mut self, metric: &str, help: &str, value: fn(&Reading) -> Option<T>) {
        self.family(metric, help, |series, reading| {
            if let Some(value) = value(reading) {
                *series.text += &format!("{}}} {value}\n", series.start);
            }
        });
    }
}

/// One replication's series of one metric.
struct Series<'a> {
    /// What the line of each starts with.
    start: String,
    text: &'a mut String,
}

impl Series<'_> {
    /// Adds the series whose label `name` is `word`.
    fn labelled(&mut self, name: &str, word: &str, value: impl Display) {
        *self.text += &format!("{}{}}} {value}\n", self.start, label(name, word));
    }
}

/// A label, with the comma that joins it to the one before.
fn label(name: &str, word: &str) -> String {
    let word = word
        .replace('\\', "\\\\")
        .replace('"', "\\\"")
        .replace('\n', "\\n");
    format!(",{name}=\"{word}\"")
}
