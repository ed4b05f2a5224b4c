//! From the command line, the environment and a configuration file to one checked command.
//!
//! A connection string can land on the wrong flag, or on none, so no error here repeats a word that
//! might be one.

mod args;
mod hive;
mod layers;
mod values;

use std::ffi::OsString;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{CommandFactory, Parser};
use txferry_core::{Error, Result};

pub use self::args::*;
pub use self::hive::HiveFlags;

/// Prints help or the version, and exits, if that is what was asked for.
pub fn parse(mut words: Vec<OsString>) -> Result<Cli> {
    let filled = layers::fill_in(Cli::command(), &words, &|name| std::env::var(name).ok())?;
    let end = words
        .iter()
        .position(|word| word == "--")
        .unwrap_or(words.len());
    words.splice(
        end..end,
        filled
            .iter()
            .flat_map(|setting| &setting.words)
            .map(OsString::from),
    );
    Cli::try_parse_from(words).map_err(|error| {
        if !error.use_stderr()
            || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
        {
            error.exit();
        }
        let flag = context(&error, ContextKind::InvalidArg)
            .split(' ')
            .next()
            .unwrap_or_default();
        match filled
            .iter()
            .find(|setting| flag.strip_prefix("--") == Some(&setting.name))
        {
            Some(setting) => discreet(&error).context(&setting.origin),
            None => discreet(&error),
        }
    })
}

fn context(error: &clap::Error, kind: ContextKind) -> &str {
    match error.get(kind) {
        Some(ContextValue::String(text)) => text,
        _ => "",
    }
}

fn discreet(error: &clap::Error) -> Error {
    let argument = context(error, ContextKind::InvalidArg);
    let may_be_secret = |kind| {
        context(error, kind).contains([':', '@']) || context(error, kind).contains("password")
    };
    let is_flag =
        argument.starts_with('-') && argument.chars().all(|c| c == '-' || c.is_ascii_lowercase());
    let message = if (error.kind() == ErrorKind::UnknownArgument && !is_flag)
        || may_be_secret(ContextKind::InvalidSubcommand)
    {
        "unexpected argument: a connection string goes after --from or --to, in quotes".to_owned()
    } else if may_be_secret(ContextKind::InvalidValue) {
        format!("invalid value for '{argument}'")
    } else {
        let text = error.to_string();
        let parts = text.trim_start_matches("error: ").split("\n\n");
        parts
            .take_while(|part| !part.starts_with("Usage:") && !part.starts_with("For more"))
            .collect::<Vec<_>>()
            .join("\n")
    };
    Error::usage(message).with_help("see txferry --help, or txferry COMMAND --help")
}
