//! The parser and the row nullifier alone, on one core, over messages that a real server sent.

use std::hint::black_box;
use std::time::Instant;

use txferry_core::EventId;
use txferry_stream::netting::rows::NetRows;
use txferry_stream::pgoutput::{self, Content, Message};
use txferry_stream::row::RowChange;

use crate::rig::{self, timed};
use crate::{Options, quantile, table};

/// Each has one table, whose key is its first column.
const WORKLOADS: [&str; 2] = ["queue", "scatter"];
const REPEATS: usize = 9;

/// The `pgoutput` messages that a server sends for a workload.
fn messages(options: &Options, name: &str) -> Vec<Vec<u8>> {
    let cluster = rig::cluster("off");
    let source = cluster.create("parts", "");
    source.sql(&rig::workload(options, name, "setup.sql"));
    source.sql(
        "create publication every for all tables;
         select pg_create_logical_replication_slot('parts', 'pgoutput')",
    );
    source.sql(&(rig::workload(options, name, "work.sql") + "checkpoint"));
    let read =
        "select encode(data, 'hex') from pg_logical_slot_get_binary_changes('parts', null, null,
           'proto_version', '2', 'publication_names', 'every', 'binary', 'true')";
    let byte = |digits: &[u8]| u8::from_str_radix(str::from_utf8(digits).unwrap(), 16).unwrap();
    let (_, hexadecimal) = timed(&mut source.psql(&["-c", read]));
    hexadecimal
        .lines()
        .map(|line| line.as_bytes().chunks(2).map(byte).collect())
        .collect()
}

/// The median rate of `work`, which handles `count` items each time.
fn millions_a_second(count: usize, mut work: impl FnMut()) -> f64 {
    let mut rates = Vec::new();
    for _ in 0..REPEATS {
        let started = Instant::now();
        work();
        rates.push(count as f64 / started.elapsed().as_secs_f64() / 1e6);
    }
    quantile(rates, 0.5)
}

/// Parses any message, and gives the change if it is of a row.
fn parse(bytes: &[u8]) -> Option<RowChange<'_>> {
    match pgoutput::parse(bytes, false).unwrap() {
        Message::Within {
            content: Content::Row { kind, payload, .. },
            ..
        } => Some(RowChange::decode(kind, payload).unwrap()),
        other => {
            black_box(other);
            None
        }
    }
}

pub fn run(options: &Options) {
    table(
        "The parts alone",
        "Backlog | Messages | Parser, millions a second | Row changes | Nullifier, millions a \
         second | Survivors",
    );
    for name in WORKLOADS {
        let messages = messages(options, name);
        let parser = millions_a_second(messages.len(), || {
            for bytes in &messages {
                black_box(parse(bytes));
            }
        });
        let changes: Vec<RowChange> = messages.iter().filter_map(|bytes| parse(bytes)).collect();
        let mut net = NetRows::new(vec![0]);
        let mut survivors = 0;
        let nullifier = millions_a_second(changes.len(), || {
            net.clear();
            for (change, id) in changes.iter().zip(1..) {
                net.add(EventId(id), change, |_, _, _| ()).unwrap();
            }
            survivors = net.changes().count();
        });
        println!(
            "| `{name}` | {} | {parser:.1} | {} | {nullifier:.1} | {survivors} |",
            messages.len(),
            changes.len()
        );
    }
}
