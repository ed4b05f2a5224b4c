//! Logs and errors on standard error, as text or as one JSON object a line.

use std::io::{self, IsTerminal, Write};
use std::sync::OnceLock;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use txferry_core::Error;

use crate::bar;
use crate::cli::{LogFormat, LogLevel};
use crate::output::printable;

static FORMAT: OnceLock<LogFormat> = OnceLock::new();

/// Sets up the log. Call it once.
pub fn start(format: LogFormat, level: LogLevel) {
    FORMAT.get_or_init(|| format);
    let level = match level {
        LogLevel::Error => LevelFilter::ERROR,
        LogLevel::Warn => LevelFilter::WARN,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Debug => LevelFilter::DEBUG,
    };
    // Libraries' debug logs can hold credentials.
    let filter = Targets::new()
        .with_target("txferry", level)
        .with_default(level.min(LevelFilter::WARN));
    let layer = tracing_subscriber::fmt::layer()
        .with_writer(|| AboveTheBar)
        .with_target(false)
        .log_internal_errors(false);
    let layer = match format {
        LogFormat::Json => layer.json().flatten_event(true).boxed(),
        LogFormat::Text if is_for_a_person() => layer.without_time().boxed(),
        LogFormat::Text => layer.boxed(),
    };
    tracing_subscriber::registry()
        .with(layer)
        .with(filter)
        .init();
}

/// Whether standard error is a terminal, and the log is text.
pub fn is_for_a_person() -> bool {
    FORMAT.get() != Some(&LogFormat::Json) && io::stderr().is_terminal()
}

/// Prints the error that ends the process. It works before [`start`] too.
pub fn report(error: &Error) {
    if FORMAT.get() == Some(&LogFormat::Json) {
        return log_error(error);
    }
    print_labelled("error", &error.to_string());
    if let Some(note) = error.note() {
        print_labelled(" note", note);
    }
    if let Some(help) = error.help() {
        print_labelled(" help", help);
    }
}

/// Logs an error that does not end the process.
pub fn log_error(error: &Error) {
    tracing::error!(
        code = error.code(),
        note = error.note(),
        help = error.help(),
        "{error}"
    );
}

fn print_labelled(label: &str, text: &str) {
    let lines: Vec<String> = text.lines().map(printable).collect();
    writeln!(io::stderr(), "{label}: {}", lines.join("\n       ")).ok();
}

/// Writes to standard error without garbling the progress bar.
struct AboveTheBar;

impl Write for AboveTheBar {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        bar::suspend(|| io::stderr().write_all(bytes))?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
