//! Answers on standard output, for people or as JSON. A name from a server cannot send the terminal
//! a control code.

use std::io::{self, BufWriter, StdoutLock, Write};

use serde::Serialize;
use txferry_core::{Error, Result};
use txferry_job::{
    CopyPhase, CopyProgress, DetailedEvent, Difference, Finding, Severity, Status, TableProgress,
};

const CLOSED_PIPE: &str = "EPIPE";
/// `status --json` has them all.
const TABLES_SHOWN: usize = 20;

/// Whether the reader of the output has gone, as `head` does.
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

/// The text with its control characters escaped.
pub fn printable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// `1 table`, `2 tables`.
pub fn counted(count: usize, noun: &str) -> String {
    let ending = if count == 1 { "" } else { "s" };
    format!("{count} {noun}{ending}")
}

/// A key that sorts the tables being copied first, and then the others by how much they change.
pub fn busiest_first(table: &TableProgress) -> impl Ord + use<> {
    std::cmp::Reverse((table.is_copying(), table.changes_applied))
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

/// All that is known of a first copy besides its phase.
pub fn copy_details(copy: &CopyProgress) -> Option<String> {
    if let Some(transaction) = &copy.waiting_for {
        return Some(format!("waiting for the source's {transaction}"));
    }
    if matches!(copy.phase, CopyPhase::Checks | CopyPhase::Slot) {
        return None;
    }
    let mut details = format!("{} of {} tables done", copy.tables_done, copy.tables_total);
    if let Some(rate) = copy.rows_per_second.filter(|rate| *rate >= 1.0) {
        details += &format!(", {} rows a second", indicatif::HumanCount(rate as u64));
    }
    if let Some(left) = copy.seconds_left {
        details += &format!(", about {} left", seconds(left));
    }
    Some(details)
}

/// Something with a form for people, as well as one in JSON.
pub trait Readable: Serialize {
    fn lines(&self) -> Vec<String>;
}

/// Something that is of one database among a server's, or else of no particular one.
#[derive(Serialize)]
pub struct InDatabase<T> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub database: Option<String>,
    #[serde(flatten)]
    pub item: T,
}

impl<T> InDatabase<T> {
    pub fn named(database: String, item: T) -> Self {
        let database = Some(database);
        Self { database, item }
    }

    pub fn anywhere(item: T) -> Self {
        let database = None;
        Self { database, item }
    }

    /// The text, behind the database's name if there is one.
    pub fn prefixed(&self, text: &str) -> String {
        match &self.database {
            Some(database) => format!("database {database}: {text}"),
            None => text.to_owned(),
        }
    }
}

/// Whom the output is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Text,
    /// One object a line.
    Json,
}

impl Form {
    pub fn from_json_flag(json: bool) -> Self {
        if json { Form::Json } else { Form::Text }
    }
}

/// Buffered standard output.
pub struct Output {
    writer: BufWriter<StdoutLock<'static>>,
    form: Form,
}

impl Output {
    pub fn new(form: Form) -> Self {
        Output {
            writer: BufWriter::new(io::stdout().lock()),
            form,
        }
    }

    pub fn item(&mut self, item: &impl Readable) -> Result<()> {
        self.write_item(item).map_err(write_error)
    }

    /// For what has no form for people.
    pub fn json(&mut self, item: &impl Serialize) -> Result<()> {
        self.write_json(item).map_err(write_error)
    }

    pub fn finish(mut self) -> Result<()> {
        self.writer.flush().map_err(write_error)
    }

    /// Prints the items, and for people a closing line. A closed pipe is no error, so the exit code
    /// stays the verdict.
    pub fn all(mut self, items: &[impl Readable], closing: Option<&str>) -> Result<()> {
        match self.write_all(items, closing) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(write_error(error)),
            _ => Ok(()),
        }
    }

    fn write_all(&mut self, items: &[impl Readable], closing: Option<&str>) -> io::Result<()> {
        for item in items {
            self.write_item(item)?;
        }
        if self.form == Form::Text
            && let Some(line) = closing
        {
            self.write_line(line)?;
        }
        self.writer.flush()
    }

    fn write_item(&mut self, item: &impl Readable) -> io::Result<()> {
        if self.form == Form::Json {
            return self.write_json(item);
        }
        for line in item.lines() {
            self.write_line(&line)?;
        }
        Ok(())
    }

    fn write_json(&mut self, item: &impl Serialize) -> io::Result<()> {
        serde_json::to_writer(&mut self.writer, item)?;
        writeln!(self.writer)
    }

    fn write_line(&mut self, line: &str) -> io::Result<()> {
        writeln!(self.writer, "{}", printable(line))
    }
}

impl Readable for String {
    fn lines(&self) -> Vec<String> {
        vec![self.clone()]
    }
}

impl Readable for DetailedEvent {
    fn lines(&self) -> Vec<String> {
        let event = &self.event;
        let remark = match (&self.old_object, self.overwrites) {
            (Some(old), _) => format!(" (was {old})"),
            (_, Some(true)) => " (overwrites)".to_owned(),
            _ => String::new(),
        };
        let txn = event.txn.map_or(String::new(), |txn| format!("txn {txn}"));
        let objects = [
            event.object.as_slice(),
            event.objects.as_deref().unwrap_or_default(),
        ];
        let cause = event
            .nullified_by
            .map_or(String::new(), |id| format!(" by {id}"));
        let removal = event.rule.map_or(String::new(), |rule| {
            format!("  [nullified{cause}: {}]", rule.name())
        });
        let line = format!(
            "{:>8}  {:<11}  {txn:<12}  {}{remark}{removal}",
            event.id.0,
            event.kind,
            objects.concat().join(", ")
        );
        vec![line.trim_end().to_owned()]
    }
}

impl Readable for InDatabase<Difference> {
    fn lines(&self) -> Vec<String> {
        let Difference { object, detail } = &self.item;
        vec![self.prefixed(&format!("{object}: {detail}"))]
    }
}

impl Readable for InDatabase<Finding> {
    fn lines(&self) -> Vec<String> {
        let label = match self.item.severity {
            Severity::Error => "error",
            Severity::Warning => "warning",
            Severity::Note => "note",
        };
        vec![
            format!("{label:>7}: {}", self.prefixed(&self.item.problem)),
            format!(" remedy: {}", self.item.remedy),
            String::new(),
        ]
    }
}

impl Readable for Status {
    fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        let mut add = |label: &str, value: &str| lines.push(format!("{label:<13}{value}"));
        add("name", &self.name);
        add("state", &self.state.to_string());
        if let Some(copy) = &self.copy {
            add("phase", &copy.phase.to_string());
            if let Some(details) = copy_details(copy) {
                add("progress", &details);
            }
        }
        if let Some(blocker) = &self.blocked_by {
            add("blocked by", blocker);
        }
        if let Some(error) = &self.last_error {
            add("last error", error);
        }
        let mut lag = seconds(self.lag_seconds);
        if let Some(count) = self.lag_bytes {
            lag += &format!(", {}", bytes(count));
        }
        add("lag", &lag);
        if self.mixed_commits {
            add(
                "readers",
                "may see rows of different commits, until the backlog is loaded",
            );
        }
        if !self.policies.is_empty() {
            add("holds", &self.policies.join(", "));
        }
        if let Some(time) = &self.as_of {
            add("as of", time);
        }
        if let Some(count) = self.wal_retained_bytes {
            add("WAL retained", &bytes(count));
        }
        let events = format!(
            "{} read, {} nullified, last id {}",
            self.events_read, self.events_nullified, self.last_event_id
        );
        add("events", &events);
        for (label, names) in [("skipped", &self.skipped), ("syncing", &self.syncing)] {
            for name in names.iter().take(TABLES_SHOWN) {
                add(label, name);
            }
            if names.len() > TABLES_SHOWN {
                let hidden = names.len() - TABLES_SHOWN;
                add("", &format!("and {hidden} more, which --json lists"));
            }
        }
        for entry in &self.txn_map {
            let transaction = format!(
                "{} is {} on the target as {} ({})",
                entry.source_txn, entry.state, entry.target_txn, entry.policy
            );
            add("transaction", &transaction);
        }
        let mut tables = Vec::from_iter(&self.tables);
        tables.sort_by_key(|table| busiest_first(table));
        for table in tables.iter().take(TABLES_SHOWN) {
            add("table", &table_progress(table));
        }
        if tables.len() > TABLES_SHOWN {
            let hidden = tables.len() - TABLES_SHOWN;
            add("", &format!("and {hidden} more, which --json lists"));
        }
        lines
    }
}

fn table_progress(table: &TableProgress) -> String {
    let name = &table.name;
    if table.is_copying() {
        let copied = bytes(table.bytes_copied);
        let total = bytes(table.bytes_total);
        format!("{name}: {copied} of about {total} copied")
    } else if table.copied && table.changes_applied == 0 {
        format!("{name}: {} copied", bytes(table.bytes_copied))
    } else {
        format!("{name}: {} changes applied", table.changes_applied)
    }
}
