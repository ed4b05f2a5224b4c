//! The command line. It settles the settings, hands the work to a back end, and turns the outcome
//! into an exit code.

mod backends;
mod bar;
mod cli;
mod commands;
mod demo;
mod listen;
mod logging;
mod output;
mod panics;
mod progress;
mod published;
mod signals;
mod watch;

use std::process::ExitCode;

use txferry_core::{ErrorKind, Result};

use crate::cli::{Command, LogLevel};
use crate::commands::Verdict;

const BAD_USAGE: u8 = 2;

fn main() -> ExitCode {
    panics::exit_on_panic();
    match run() {
        Ok(Verdict::Passed) => ExitCode::SUCCESS,
        Ok(Verdict::Failed) => ExitCode::FAILURE,
        Err(error) if output::is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            logging::report(&error);
            match error.kind() {
                ErrorKind::Usage => ExitCode::from(BAD_USAGE),
                _ => ExitCode::FAILURE,
            }
        }
    }
}

fn run() -> Result<Verdict> {
    let cli = cli::parse(std::env::args_os().collect())?;
    let log_level = match (&cli.command, cli.log_level) {
        // The demo prints its own account, which the usual log lines would interrupt.
        (Command::Demo, LogLevel::Info) => LogLevel::Warn,
        (_, level) => level,
    };
    logging::start(cli.log_format, log_level);
    let stop = signals::stop_on_signal()?;
    commands::perform(cli.command, &stop)
}
