//! Prometheus's text format. Every series has the label `name`, and counters start again with the
//! process.

use std::fmt::Display;

use txferry_core::nullify::Rule;
use txferry_job::{Activity, State, TableProgress};

use super::Remote;

pub(super) fn render(name: &str, now: &Activity, remote: &Remote) -> String {
    let mut out = Exposition {
        name,
        text: String::new(),
    };
    let states = [
        State::Copying,
        State::CatchingUp,
        State::Following,
        State::Blocked,
        State::Stopped,
    ];
    let states = states.map(|state| {
        (
            state.to_string().replace(' ', "_"),
            u8::from(state == now.state),
        )
    });
    out.labelled(
        "state",
        "1 for the state that the replication is in.",
        "state",
        states,
    );
    out.single(
        "lag_seconds",
        "How far the target is behind the source.",
        Some(now.lag_seconds),
    );
    out.single(
        "lag_bytes",
        "WAL that the target has yet to receive.",
        remote.lag_bytes,
    );
    out.single(
        "wal_retained_bytes",
        "WAL that the source keeps for this replication.",
        remote.wal_retained_bytes,
    );
    out.single(
        "open_transactions",
        "Transactions open or prepared on the target.",
        Some(now.open_txns.len()),
    );
    out.single(
        "events_read_total",
        "Events read from the source.",
        Some(now.events_read),
    );
    let by_rule = Rule::ALL.map(|rule| {
        (
            rule.name(),
            now.events_nullified.get(&rule).copied().unwrap_or(0),
        )
    });
    out.labelled(
        "events_nullified_total",
        "Events that the target was spared.",
        "rule",
        by_rule,
    );
    out.single(
        "decodes_cut_short_total",
        "Transactions that aborted while being loaded.",
        Some(now.decodes_cut_short),
    );
    let tables = |value: fn(&TableProgress) -> u64| {
        now.tables
            .values()
            .map(move |table| (&table.name, value(table)))
    };
    out.labelled(
        "table_changes_applied_total",
        "Net changes written.",
        "table",
        tables(|table| table.changes_applied),
    );
    out.labelled(
        "table_copied_bytes",
        "What the first copy has written.",
        "table",
        tables(|table| table.bytes_copied),
    );
    out.text
}

struct Exposition<'a> {
    name: &'a str,
    text: String,
}

impl Exposition<'_> {
    fn single(&mut self, metric: &str, help: &str, value: Option<impl Display>) {
        self.family(metric, help, value.map(|value| (String::new(), value)));
    }

    fn labelled(
        &mut self,
        metric: &str,
        help: &str,
        label: &str,
        series: impl IntoIterator<Item = (impl AsRef<str>, impl Display)>,
    ) {
        let escaped = |text: &str| {
            text.replace('\\', "\\\\")
                .replace('"', "\\\"")
                .replace('\n', "\\n")
        };
        let series = series
            .into_iter()
            .map(|(text, value)| (format!(",{label}=\"{}\"", escaped(text.as_ref())), value));
        self.family(metric, help, series);
    }

    fn family(
        &mut self,
        metric: &str,
        help: &str,
        series: impl IntoIterator<Item = (String, impl Display)>,
    ) {
        let kind = if metric.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        self.text += &format!("# HELP txferry_{metric} {help}\n# TYPE txferry_{metric} {kind}\n");
        for (labels, value) in series {
            self.text += &format!(
                "txferry_{metric}{{name=\"{}\"{labels}}} {value}\n",
                self.name
            );
        }
    }
}
