//! Prometheus's text format. Every series has the label `name`, and counters start again with the
//! process.

use std::fmt::Display;

use txferry_core::nullify::Rule;
use txferry_job::{Activity, State};

use super::ServerFigures;

/// The answer to `/metrics`, for the replication with this name.
pub(super) fn render(name: &str, now: &Activity, servers: &ServerFigures) -> String {
    let mut out = Exposition {
        name,
        text: String::new(),
    };
    add_state(&mut out, now.state);
    add_backlog(&mut out, now, servers);
    add_events(&mut out, now);
    add_tables(&mut out, now);
    out.text
}

fn add_state(out: &mut Exposition<'_>, current: State) {
    let mut family = out.family("state", "1 for the state that the replication is in.");
    for state in [
        State::Copying,
        State::CatchingUp,
        State::Following,
        State::Blocked,
        State::CutOver,
        State::Stopped,
    ] {
        let word = state.to_string().replace(' ', "_");
        family.labelled("state", &word, u8::from(state == current));
    }
}

fn add_backlog(out: &mut Exposition<'_>, now: &Activity, servers: &ServerFigures) {
    let help = "How far the target is behind the source.";
    out.family("lag_seconds", help).value(now.lag_seconds);

    let mut family = out.family("lag_bytes", "WAL that the target has yet to receive.");
    if let Some(bytes) = servers.lag_bytes {
        family.value(bytes);
    }

    let help = "WAL that the source keeps for this replication.";
    let mut family = out.family("wal_retained_bytes", help);
    if let Some(bytes) = servers.wal_retained_bytes {
        family.value(bytes);
    }

    let mut family = out.family("skipped_objects", "Objects that are skipped.");
    if let Some(count) = servers.skipped {
        family.value(count);
    }

    let help = "Objects that do not follow the source until they have been synced.";
    let mut family = out.family("syncing_objects", help);
    if let Some(count) = servers.syncing {
        family.value(count);
    }

    let help = "Transactions open or prepared on the target.";
    out.family("open_transactions", help)
        .value(now.open_txns.len());
}

fn add_events(out: &mut Exposition<'_>, now: &Activity) {
    let help = "Events read from the source.";
    out.family("events_read_total", help).value(now.events_read);

    let help = "Events that the target was spared.";
    let mut family = out.family("events_nullified_total", help);
    for rule in Rule::ALL {
        let events = now.events_nullified.get(&rule).unwrap_or(&0);
        family.labelled("rule", rule.name(), events);
    }

    let help = "Transactions that aborted while being loaded.";
    out.family("decodes_cut_short_total", help)
        .value(now.decodes_cut_short);
}

fn add_tables(out: &mut Exposition<'_>, now: &Activity) {
    let mut family = out.family("table_changes_applied_total", "Net changes written.");
    for table in now.tables.values() {
        family.labelled("table", &table.name, table.changes_applied);
    }

    let mut family = out.family("table_copied_bytes", "What the first copy has written.");
    for table in now.tables.values() {
        family.labelled("table", &table.name, table.bytes_copied);
    }
}

/// The text so far, and the name of the replication.
struct Exposition<'a> {
    name: &'a str,
    text: String,
}

impl Exposition<'_> {
    /// Starts a metric. Its name says whether it is a counter.
    fn family(&mut self, metric: &str, help: &str) -> Family<'_> {
        let kind = if metric.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        self.text += &format!("# HELP txferry_{metric} {help}\n# TYPE txferry_{metric} {kind}\n");
        Family {
            start: format!("txferry_{metric}{{name=\"{}\"", self.name),
            text: &mut self.text,
        }
    }
}

/// The series of one metric.
struct Family<'a> {
    /// What the line of each series starts with.
    start: String,
    text: &'a mut String,
}

impl Family<'_> {
    /// Adds the metric's only series.
    fn value(&mut self, value: impl Display) {
        *self.text += &format!("{}}} {value}\n", self.start);
    }

    /// Adds the series whose `label` is `word`.
    fn labelled(&mut self, label: &str, word: &str, value: impl Display) {
        let word = word
            .replace('\\', "\\\\")
            .replace('"', "\\\"")
            .replace('\n', "\\n");
        *self.text += &format!("{},{label}=\"{word}\"}} {value}\n", self.start);
    }
}
