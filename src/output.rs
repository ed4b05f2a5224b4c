//! Answers on standard output, for people or as JSON. A name from a server cannot send the terminal
//! a control code.

use std::io::{self, BufWriter, StdoutLock, Write};

use serde::Serialize;
use txferry_core::{Error, Result};
use txferry_job::{Difference, Finding, ListedEvent, Severity, Status};

const CLOSED_PIPE: &str = "EPIPE";
/// `status --json` has them all.
const TABLES_SHOWN: usize = 20;

pub fn is_closed_pipe(error: &Error) -> bool {
    error.code() == Some(CLOSED_PIPE)
}

pub fn write_error(error: io::Error) -> Error {
    let failure = Error::failed(format!("cannot write the output: {error}"));
    if error.kind() == io::ErrorKind::BrokenPipe {
        failure.with_code(CLOSED_PIPE)
    } else {
        failure
    }
}

pub fn printable(text: &str) -> String {
    text.chars()
        .map(|c| {
            if c.is_control() {
                c.escape_default().to_string()
            } else {
                c.to_string()
            }
        })
        .collect()
}

pub fn bytes(count: u64) -> String {
    indicatif::DecimalBytes(count).to_string()
}

pub fn seconds(seconds: f64) -> String {
    match seconds {
        ..120.0 => format!("{seconds:.1} s"),
        ..7200.0 => format!("{:.0} min", seconds / 60.0),
        _ => format!("{:.1} h", seconds / 3600.0),
    }
}

/// Something with a form for people, as well as one in JSON.
pub trait Readable: Serialize {
    fn lines(&self) -> Vec<String>;
}

pub struct Output {
    writer: BufWriter<StdoutLock<'static>>,
    json: bool,
}

impl Output {
    pub fn new(json: bool) -> Self {
        Output {
            writer: BufWriter::new(io::stdout().lock()),
            json,
        }
    }

    pub fn item(&mut self, item: &impl Readable) -> Result<()> {
        let written = if self.json {
            serde_json::to_writer(&mut self.writer, item)
                .map_err(io::Error::from)
                .and_then(|()| writeln!(self.writer))
        } else {
            item.lines()
                .iter()
                .try_for_each(|line| writeln!(self.writer, "{}", printable(line)))
        };
        written.map_err(write_error)
    }

    pub fn finish(mut self) -> Result<()> {
        self.writer.flush().map_err(write_error)
    }

    /// Prints the items, and for people a closing line. A closed pipe is no error, so the exit code
    /// stays the verdict.
    pub fn all(mut self, items: &[impl Readable], closing: Option<String>) -> Result<()> {
        let closing = closing.filter(|_| !self.json);
        let written = items.iter().try_for_each(|item| self.item(item));
        let written = written.and_then(|()| closing.iter().try_for_each(|line| self.item(line)));
        written.and_then(|()| self.finish()).or_else(|error| {
            if is_closed_pipe(&error) {
                Ok(())
            } else {
                Err(error)
            }
        })
    }
}

impl Readable for String {
    fn lines(&self) -> Vec<String> {
        vec![self.clone()]
    }
}

impl Readable for ListedEvent {
    fn lines(&self) -> Vec<String> {
        let txn = self.txn.map_or(String::new(), |txn| format!("txn {txn}"));
        let objects: Vec<&str> = self
            .object
            .iter()
            .chain(self.objects.iter().flatten())
            .map(String::as_str)
            .collect();
        let cause = self
            .nullified_by
            .map_or(String::new(), |id| format!(" by {id}"));
        let fate = self.rule.map_or(String::new(), |rule| {
            format!("  [nullified{cause}: {}]", rule.name())
        });
        let line = format!(
            "{:>8}  {:<11}  {txn:<12}  {}{fate}",
            self.id.0,
            self.kind,
            objects.join(", ")
        );
        vec![line.trim_end().to_owned()]
    }
}

impl Readable for Difference {
    fn lines(&self) -> Vec<String> {
        vec![format!("{}: {}", self.object, self.detail)]
    }
}

impl Readable for Finding {
    fn lines(&self) -> Vec<String> {
        let label = match self.severity {
            Severity::Error => "error",
            Severity::Warning => "warning",
            Severity::Note => "note",
        };
        vec![
            format!("{label:>7}: {}", self.problem),
            format!(" remedy: {}", self.remedy),
            String::new(),
        ]
    }
}

impl Readable for Status {
    fn lines(&self) -> Vec<String> {
        let lag_bytes = self
            .lag_bytes
            .map_or(String::new(), |count| format!(", {}", bytes(count)));
        let events = format!(
            "{} read, {} nullified, last id {}",
            self.events_read, self.events_nullified, self.last_event_id
        );
        let fields = [
            ("name", Some(self.name.clone())),
            ("state", Some(self.state.to_string())),
            ("blocked by", self.blocked_by.clone()),
            ("last error", self.last_error.clone()),
            ("lag", Some(seconds(self.lag_seconds) + &lag_bytes)),
            ("WAL retained", self.wal_retained_bytes.map(bytes)),
            ("events", Some(events)),
        ];
        let mut fields: Vec<(&str, String)> = fields
            .into_iter()
            .filter_map(|(label, value)| Some((label, value?)))
            .collect();
        fields.extend(self.txn_map.iter().map(|txn| {
            (
                "transaction",
                format!(
                    "{} is {} on the target as {} ({})",
                    txn.source_txn, txn.state, txn.target_txn, txn.policy
                ),
            )
        }));
        let mut tables = Vec::from_iter(&self.tables);
        tables.sort_by_key(|table| std::cmp::Reverse((table.is_copying(), table.changes_applied)));
        fields.extend(tables.iter().take(TABLES_SHOWN).map(|table| {
            let progress = match table.is_copying() {
                true => format!(
                    "{} of about {} copied",
                    bytes(table.bytes_copied),
                    bytes(table.bytes_total)
                ),
                false => format!("{} changes applied", table.changes_applied),
            };
            ("table", format!("{}: {progress}", table.name))
        }));
        if tables.len() > TABLES_SHOWN {
            fields.push((
                "",
                format!(
                    "and {} more, which --json lists",
                    tables.len() - TABLES_SHOWN
                ),
            ));
        }
        fields
            .into_iter()
            .map(|(label, value)| format!("{label:<13}{value}"))
            .collect()
    }
}
