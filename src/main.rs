//! The command line. It settles the settings, hands the work to a back end, and turns the outcome
//! into an exit code.

mod backends;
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

use txferry_core::ErrorKind;

use crate::cli::{Command, LogLevel};

fn main() -> ExitCode {
    panics::exit_on_panic();
    let outcome = cli::parse(std::env::args_os().collect()).and_then(|cli| {
        // The demo tells its own story.
        let is_hushed = matches!(
            (&cli.command, cli.log_level),
            (Command::Demo, LogLevel::Info)
        );
        logging::start(
            cli.log_format,
            if is_hushed {
                LogLevel::Warn
            } else {
                cli.log_level
            },
        );
        commands::perform(cli.command, &signals::stop_on_signal()?)
    });
    match outcome {
        Ok(code) => code,
        Err(error) if output::is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            logging::report(&error);
            ExitCode::from(if error.kind() == ErrorKind::Usage {
                2
            } else {
                1
            })
        }
    }
}
