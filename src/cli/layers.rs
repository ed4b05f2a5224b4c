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
const NEVER_STORED: [&str; 11] = [
    "after",
    "bootstrap",
    "config",
    "explain",
    "help",
    "json",
    "max",
    "nullify",
    "undo",
    "version",
    "yes",
];

pub struct Setting {
    pub name: String,
    /// The variable or the file.
    pub origin: String,
    pub words: Vec<String>,
}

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
    let path = given
        .get_one::<PathBuf>("config")
        .cloned()
        .or_else(|| variable("TXFERRY_CONFIG").map(PathBuf::from));
    let file = path
        .as_deref()
        .map(|path| read(path, &lenient))
        .transpose()?
        .unwrap_or_default();
    let mut settings = Vec::new();
    for (name, flag) in lenient.find_subcommand(verb).into_iter().flat_map(storable) {
        // `events --from` overrules `--in`, so it has to be meant.
        if given.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine)
            || (verb, name) == ("events", "from")
        {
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

fn storable(command: &Command) -> impl Iterator<Item = (&str, &Arg)> {
    command
        .get_arguments()
        .filter_map(|flag| Some((flag.get_long()?, flag)))
        .filter(|(name, _)| !NEVER_STORED.contains(name))
}

fn read(path: &Path, root: &Command) -> Result<Table> {
    let shown = path.to_string_lossy();
    let shown = if shown.contains("://") || shown.contains("password=") {
        "the configuration file".into()
    } else {
        shown
    };
    let text = std::fs::read_to_string(path).map_err(|error| {
        Error::usage(format!("cannot read {shown}: {error}"))
            .with_help("--config takes a TOML file in UTF-8")
    })?;
    let text = text.trim_start_matches('\u{feff}');
    // The parser's own rendering quotes the line, which may hold a password.
    let table: Table = text.parse().map_err(|error: toml::de::Error| {
        let line = 1 + text
            .bytes()
            .take(error.span().map_or(0, |span| span.start))
            .filter(|byte| *byte == b'\n')
            .count();
        Error::usage(format!("{shown}, line {line}: {}", error.message().trim()))
            .with_help("write one setting a line, such as: name = \"shop\"")
    })?;
    let known: Vec<&str> = root
        .get_subcommands()
        .chain([root])
        .flat_map(storable)
        .map(|(name, _)| name)
        .collect();
    let Some((key, value)) = table.iter().find(|(key, _)| !known.contains(&key.as_str())) else {
        return Ok(table);
    };
    let alias = [("source", "from"), ("target", "to")]
        .into_iter()
        .find(|(word, _)| word == key)
        .map(|(_, name)| name);
    let likeness = known
        .iter()
        .map(|name| (strsim::jaro_winkler(&key.to_lowercase(), name), *name));
    let nearest = likeness
        .filter(|(likeness, _)| *likeness > 0.75)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, name)| name);
    let help = match alias.or(nearest) {
        _ if value.is_table() => "the file has no sections: put every key at the top".to_owned(),
        _ if NEVER_STORED.contains(&key.as_str()) => {
            format!("--{key} is only taken on the command line")
        }
        Some(name) => format!("did you mean {name:?}?"),
        None => "the keys are the flags' names, such as from, to, name and policy".to_owned(),
    };
    Err(Error::usage(format!("{shown} has the unknown key {key:?}")).with_help(help))
}

fn from_variable(flag: &Arg, text: String) -> Value {
    match (flag.get_action(), text.to_ascii_lowercase().as_str()) {
        (ArgAction::SetTrue, "1" | "true" | "yes" | "on") => true.into(),
        (ArgAction::SetTrue, "0" | "false" | "no" | "off") => false.into(),
        (ArgAction::Append, _) => {
            let mut quoted = false;
            let items = text.split(|c| {
                quoted ^= c == '"';
                c == ',' && !quoted
            });
            items.map(str::trim).collect::<Vec<_>>().into()
        }
        _ => text.into(),
    }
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
        (ArgAction::SetTrue, Value::Boolean(on)) => {
            Ok(Vec::from_iter(on.then(|| format!("--{name}"))))
        }
        (ArgAction::SetTrue, _) => Err("true or false"),
        (ArgAction::Append, Value::Array(items)) => items.iter().map(word).collect(),
        (ArgAction::Append, _) => word(value)
            .map(|word| vec![word])
            .map_err(|_| "a list of strings"),
        _ => word(value).map(|word| vec![word]),
    }
}
