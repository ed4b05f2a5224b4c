//! Settings that the command line leaves out come from `TXFERRY_*` variables, and failing that from
//! a TOML file.
//!
//! Both take their names from the flags, and their values become flags, so all three are checked in
//! one place.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, Command};
use toml::{Table, Value};
use txferry_core::{Error, Result};

/// Flags that say what one call does, not how a replication is set up.
const NEVER_STORED: [&str; 18] = [
    "after",
    "again",
    "allow-skipped",
    "bootstrap",
    "config",
    "database",
    "dry-run",
    "explain",
    "help",
    "json",
    "max",
    "nullify",
    "overwrite-target",
    "reconcile",
    "undo",
    "unlock-policy",
    "version",
    "yes",
];

/// A flag that the command line left out, and that a variable or the file gives.
pub struct Setting {
    /// The flag's name, without its dashes.
    pub name: String,
    /// The variable or the file.
    pub origin: String,
    /// What to add to the command line.
    pub words: Vec<String>,
}

/// The settings to add to these words. There are none if the words name no command.
pub fn fill_in(
    root: Command,
    words: &[OsString],
    variable: &dyn Fn(&str) -> Option<String>,
) -> Result<Vec<Setting>> {
    let variable = |name: &str| variable(name).filter(|value| !value.is_empty());
    let mut lenient = root.ignore_errors(true);
    let Ok(matches) = lenient.try_get_matches_from_mut(words) else {
        return Ok(Vec::new());
    };
    let Some((verb, given)) = matches.subcommand() else {
        return Ok(Vec::new());
    };
    let Some(command) = lenient.find_subcommand(verb) else {
        return Ok(Vec::new());
    };
    let path = given
        .get_one::<PathBuf>("config")
        .cloned()
        .or_else(|| variable("TXFERRY_CONFIG").map(PathBuf::from));
    let file = match &path {
        Some(path) => read(path, &lenient)?,
        None => Table::new(),
    };
    let mut settings = Vec::new();
    for (name, flag) in storable(command) {
        if given.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine) {
            continue;
        }
        // `events --from` overrules `--in`, so only the command line may give it.
        if verb == "events" && name == "from" {
            continue;
        }
        let variable_name = format!("TXFERRY_{}", name.to_ascii_uppercase().replace('-', "_"));
        let (origin, value) = match (variable(&variable_name), file.get(name), &path) {
            (Some(text), ..) => (variable_name, from_variable(flag, text)),
            (None, Some(value), Some(path)) => {
                (format!("{name} in {}", path.display()), value.clone())
            }
            _ => continue,
        };
        let words = as_words(name, flag, &value)
            .map_err(|wanted| Error::usage(format!("{origin} must be {wanted}")))?;
        settings.push(Setting {
            name: name.to_owned(),
            origin,
            words,
        });
    }
    Ok(settings)
}

/// The flags of a command that a variable or the file may give, each with its name.
fn storable(command: &Command) -> impl Iterator<Item = (&str, &Arg)> {
    command
        .get_arguments()
        .filter_map(|flag| Some((flag.get_long()?, flag)))
        .filter(|(name, _)| !NEVER_STORED.contains(name))
}

/// Reads the configuration file, and checks that each key is a flag of some command.
fn read(path: &Path, root: &Command) -> Result<Table> {
    let mut shown = path.to_string_lossy();
    // A connection string may have been given to `--config` by mistake.
    if shown.contains("://") || shown.contains("password=") {
        shown = "the configuration file".into();
    }
    let text = std::fs::read_to_string(path).map_err(|error| {
        Error::usage(format!("cannot read {shown}: {error}"))
            .with_help("--config takes a TOML file in UTF-8")
    })?;
    let table = parse_toml(text.trim_start_matches('\u{feff}'), &shown)?;
    let known: Vec<&str> = root
        .get_subcommands()
        .chain([root])
        .flat_map(storable)
        .map(|(name, _)| name)
        .collect();
    for (key, value) in &table {
        if !known.contains(&key.as_str()) {
            let message = format!("{shown} has the unknown key {key:?}");
            return Err(Error::usage(message).with_help(help_for_unknown(key, value, &known)));
        }
    }
    Ok(table)
}

fn parse_toml(text: &str, file_name: &str) -> Result<Table> {
    // The parser's own rendering quotes the line, which may hold a password.
    text.parse().map_err(|error: toml::de::Error| {
        let offset = error.span().map_or(0, |span| span.start);
        let before = text.bytes().take(offset);
        let line = 1 + before.filter(|byte| *byte == b'\n').count();
        let reason = error.message().trim();
        Error::usage(format!("{file_name}, line {line}: {reason}"))
            .with_help("write one setting a line, such as: name = \"shop\"")
    })
}

fn help_for_unknown(key: &str, value: &Value, known: &[&str]) -> String {
    if value.is_table() {
        return "the file has no sections: put every key at the top".to_owned();
    }
    if NEVER_STORED.contains(&key) {
        return format!("--{key} is only taken on the command line");
    }
    let meant = match key {
        "source" => Some("from"),
        "target" => Some("to"),
        _ => most_alike(&key.to_lowercase(), known),
    };
    match meant {
        Some(name) => format!("did you mean {name:?}?"),
        None => "the keys are the flags' names, such as from, to, name and policy".to_owned(),
    }
}

fn most_alike<'a>(key: &str, names: &[&'a str]) -> Option<&'a str> {
    const LEAST_LIKENESS: f64 = 0.75;
    let (likeness, name) = names
        .iter()
        .map(|name| (strsim::jaro_winkler(key, name), *name))
        .max_by(|a, b| a.0.total_cmp(&b.0))?;
    (likeness > LEAST_LIKENESS).then_some(name)
}

/// A variable's text, as the value that the file would hold.
fn from_variable(flag: &Arg, text: String) -> Value {
    match (flag.get_action(), text.to_ascii_lowercase().as_str()) {
        (ArgAction::SetTrue, "1" | "true" | "yes" | "on") => true.into(),
        (ArgAction::SetTrue, "0" | "false" | "no" | "off") => false.into(),
        (ArgAction::Append, _) => split_list(&text).into(),
        _ => text.into(),
    }
}

/// Splits at the commas that are not in double quotes, as a name in a policy may be.
fn split_list(text: &str) -> Vec<&str> {
    let mut items = Vec::new();
    let mut start = 0;
    let mut quoted = false;
    for (at, c) in text.char_indices() {
        if c == '"' {
            quoted = !quoted;
        } else if c == ',' && !quoted {
            items.push(text[start..at].trim());
            start = at + 1;
        }
    }
    items.push(text[start..].trim());
    items
}

/// The flags that a value stands for, or what it should have been.
fn as_words(name: &str, flag: &Arg, value: &Value) -> Result<Vec<String>, &'static str> {
    let word = |value: &Value| match value {
        Value::String(text) => Ok(format!("--{name}={text}")),
        Value::Integer(number) => Ok(format!("--{name}={number}")),
        Value::Float(number) => Ok(format!("--{name}={number}")),
        _ => Err("a string or a number"),
    };
    match (flag.get_action(), value) {
        (ArgAction::SetTrue, Value::Boolean(true)) => Ok(vec![format!("--{name}")]),
        (ArgAction::SetTrue, Value::Boolean(false)) => Ok(Vec::new()),
        (ArgAction::SetTrue, _) => Err("true or false"),
        (ArgAction::Append, Value::Array(items)) => items.iter().map(word).collect(),
        (ArgAction::Append, _) => word(value)
            .map(|word| vec![word])
            .map_err(|_| "a list of strings"),
        _ => word(value).map(|word| vec![word]),
    }
}
