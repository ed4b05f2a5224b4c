//! From the command line, the environment and a configuration file to one checked command.
//!
//! A connection string can land on the wrong flag, or on none, so no error here repeats a word that
//! might be one.

mod args;
mod endings;
mod hive;
mod layers;
mod values;

use std::ffi::OsString;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{CommandFactory, Parser};
use txferry_core::{Error, Result};

pub use self::args::*;
pub use self::endings::{CutoverArgs, DropArgs, SkipArgs};
pub use self::hive::HiveFlags;
use self::layers::Setting;

/// Prints help or the version, and exits, if that is what was asked for.
pub fn parse(mut words: Vec<OsString>) -> Result<Cli> {
    let settings = layers::fill_in(Cli::command(), &words, &|name| std::env::var(name).ok())?;
    // After `--`, the added flags would be taken for plain arguments.
    let dashes = words.iter().position(|word| word == "--");
    let end = dashes.unwrap_or(words.len());
    let added = settings.iter().flat_map(|setting| &setting.words);
    words.splice(end..end, added.map(OsString::from));
    match Cli::try_parse_from(words) {
        Ok(cli) => Ok(cli),
        Err(error) if is_help_or_version(&error) => error.exit(),
        Err(error) => Err(usage_error(&error, &settings)),
    }
}

fn is_help_or_version(error: &clap::Error) -> bool {
    !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
}

/// If the bad flag came from a variable or from the file, the error says which.
fn usage_error(error: &clap::Error, settings: &[Setting]) -> Error {
    let usage = Error::usage(message_without_secrets(error))
        .with_help("see txferry --help, or txferry COMMAND --help");
    let argument = context(error, ContextKind::InvalidArg);
    let flag = argument.split(' ').next().unwrap_or_default();
    let is_at_fault = |setting: &&Setting| flag.strip_prefix("--") == Some(&setting.name);
    match settings.iter().find(is_at_fault) {
        Some(setting) => usage.context(&setting.origin),
        None => usage,
    }
}

/// One of the words that an error is about, or `""`.
fn context(error: &clap::Error, kind: ContextKind) -> &str {
    match error.get(kind) {
        Some(ContextValue::String(text)) => text,
        _ => "",
    }
}

/// The parser's own message, unless that would repeat a word which may be a connection string.
fn message_without_secrets(error: &clap::Error) -> String {
    let argument = context(error, ContextKind::InvalidArg);
    let may_be_secret = |kind| {
        let word = context(error, kind);
        word.contains([':', '@']) || word.contains("password")
    };
    let is_flag =
        argument.starts_with('-') && argument.chars().all(|c| c == '-' || c.is_ascii_lowercase());
    let is_stray_word = error.kind() == ErrorKind::UnknownArgument && !is_flag;
    if is_stray_word || may_be_secret(ContextKind::InvalidSubcommand) {
        return "unexpected argument: a connection string goes after --from or --to, in quotes"
            .to_owned();
    }
    if may_be_secret(ContextKind::InvalidValue) {
        return format!("invalid value for '{argument}'");
    }
    let text = error.to_string();
    let paragraphs: Vec<&str> = text
        .trim_start_matches("error: ")
        .split("\n\n")
        .take_while(|part| !part.starts_with("Usage:") && !part.starts_with("For more"))
        .collect();
    paragraphs.join("\n")
}
