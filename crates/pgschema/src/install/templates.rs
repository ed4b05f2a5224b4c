//! Builds SQL from the MiniJinja templates in `sql`. A name that is not defined is an error.
//!
//! A template is given only the server's version and constants of this crate. Users' names and
//! values never pass through here: they are a query's parameters, or are quoted and added to the
//! SQL that a template has yielded.

use std::sync::LazyLock;

use minijinja::{Environment, UndefinedBehavior, Value, context};
use txferry_core::{Error, Result};
use txferry_pgwire::literal;

use super::kinds::{KINDS, Kind, catalogs};
use super::{PORTABLE_ENCODING, digest_of};
use crate::FORMAT;

/// A file in `sql`, compiled into the program.
pub(super) struct Template {
    path: &'static str,
    source: &'static str,
}

macro_rules! template {
    ($path:literal) => {
        Template {
            path: $path,
            source: include_str!(concat!("../../sql/", $path)),
        }
    };
}

pub(super) const FUNCTIONS: Template = template!("functions/all.sql");
pub(super) const FINGERPRINT: Template = template!("queries/fingerprint.sql");
pub(super) const INSPECT: Template = template!("queries/inspect.sql");
pub(super) const IS_IN_SCOPE: Template = template!("queries/is_in_scope.sql");
pub(super) const IS_USER_RELATION: Template = template!("queries/is_user_relation.sql");
pub(super) const MAY_PUBLISH_WIDELY: Template = template!("queries/may_publish_widely.sql");
pub(super) const NARROWINGS: Template = template!("queries/narrowings.sql");
pub(super) const OBJECTS: Template = template!("queries/objects.sql");
pub(super) const OMISSIONS: Template = template!("queries/omissions.sql");
pub(super) const RECORD_SETTINGS: Template = template!("queries/record_settings.sql");
pub(super) const UNPUBLISHED: Template = template!("queries/unpublished.sql");
pub(super) const USERS_PATH: Template = template!("queries/users_path.sql");
const RECORDS: Template = template!("queries/records.sql");

/// What other templates import or include, besides the queries of the [`KINDS`].
const PARTS: &[Template] = &[
    template!("functions/changes.sql"),
    template!("functions/control_events.sql"),
    template!("functions/detaching.sql"),
    template!("functions/event_triggers.sql"),
    template!("functions/extensions.sql"),
    template!("functions/identities.sql"),
    template!("functions/ids.sql"),
    template!("functions/pending.sql"),
    template!("functions/publications.sql"),
    template!("functions/records.sql"),
    template!("functions/resend.sql"),
    template!("functions/retyped.sql"),
    template!("functions/rows.sql"),
    template!("functions/scopes.sql"),
    template!("functions/send_command.sql"),
    template!("macros/identity.sql"),
    template!("macros/ids.sql"),
    template!("macros/records.sql"),
    template!("macros/scope.sql"),
    template!("macros/settings.sql"),
    template!("records/columns.sql"),
    template!("records/dependencies.sql"),
    template!("records/membership.sql"),
    template!("records/record.sql"),
];

static ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut environment = Environment::empty();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_loader(|path| Ok(source_of(path).map(str::to_owned)));

    let kinds: Value = KINDS.iter().enumerate().map(kind_with_function).collect();
    environment.add_global("kinds", kinds);
    environment.add_global("catalogs", Value::from_iter(catalogs()));
    environment.add_global("format", FORMAT);
    environment.add_global("portable_encoding", PORTABLE_ENCODING);
    // The function txferry.digest puts a view's name in place of `{view}`.
    environment.add_global("digest_query", literal(&digest_of("{view}")));
    environment
});

fn source_of(path: &str) -> Option<&'static str> {
    if let Some(part) = PARTS.iter().find(|part| part.path == path) {
        return Some(part.source);
    }
    let kind = KINDS.iter().find(|kind| kind.path == path)?;
    Some(kind.source)
}

/// A kind as the templates see it.
fn kind_value(kind: &Kind) -> Value {
    context! { catalog => kind.catalog, filter => kind.filter, path => kind.path }
}

/// The same, with the name of the function on the source that makes the kind's records.
fn kind_with_function((position, kind): (usize, &Kind)) -> Value {
    let function = format!("records_{}_{position}", kind.catalog);
    context! { function, ..kind_value(kind) }
}

impl Template {
    /// The SQL for a server of this major version.
    pub fn render(&self, version: u32) -> Result<String> {
        self.render_with(context! { version })
    }

    fn render_with(&self, values: Value) -> Result<String> {
        ENVIRONMENT
            .render_named_str(self.path, self.source, values)
            .map_err(|error| Error::failed(format!("cannot render {}: {error:#}", self.path)))
    }
}

/// The query for one kind's records. Its parameters are an array of OIDs, and whether all members
/// of extensions are wanted.
pub(super) fn records_query(kind: &Kind, version: u32) -> Result<String> {
    RECORDS.render_with(context! { version, kind => kind_value(kind) })
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::ops::RangeInclusive;
    use std::path::Path;

    use super::*;

    const VERSIONS: RangeInclusive<u32> = 14..=18;

    /// The path in `sql` and the text of each file in one of its folders.
    fn files_in(folder: &str) -> Vec<(String, String)> {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("sql");
        let mut files = Vec::new();
        for entry in fs::read_dir(root.join(folder)).unwrap() {
            let file = entry.unwrap().path();
            let path = file.strip_prefix(&root).unwrap().to_str().unwrap();
            if file.is_dir() {
                files.extend(files_in(path));
            } else {
                files.push((path.to_owned(), fs::read_to_string(&file).unwrap()));
            }
        }
        files
    }

    #[test]
    fn every_template_renders_for_every_version() {
        let queries = files_in("queries");
        for version in VERSIONS {
            FUNCTIONS.render(version).unwrap();
            for kind in KINDS {
                records_query(kind, version).unwrap();
            }
            for (path, source) in queries.iter().filter(|(path, _)| path != RECORDS.path) {
                ENVIRONMENT
                    .render_named_str(path, source, context! { version })
                    .unwrap();
            }
        }
    }

    #[test]
    fn every_part_is_used() {
        let files = files_in("");
        for (path, _) in ["functions", "macros", "records"]
            .into_iter()
            .flat_map(files_in)
        {
            let is_named = files
                .iter()
                .any(|(_, text)| text.contains(&format!("\"{path}\"")));
            let is_kind = KINDS.iter().any(|kind| kind.path == path);
            assert!(
                is_named || is_kind || path == FUNCTIONS.path,
                "nothing uses {path}"
            );
        }
    }

    #[test]
    fn an_unknown_name_is_an_error() {
        for source in [
            "{{ unknown }}",
            "{{ unknown() }}",
            "{% if unknown %}{% endif %}",
            "{% if unknown >= 15 %}{% endif %}",
            "{% for kind in kinds %}{{ kind.unknown }}{% endfor %}",
            "{% include 'unknown.sql' %}",
            "{% from 'macros/ids.sql' import unknown %}{{ unknown }}",
            "{% from 'macros/ids.sql' import oid_of %}{{ oid_of() }}",
        ] {
            let template = Template {
                path: "planted.sql",
                source,
            };
            assert!(template.render(18).is_err(), "{source}");
        }
    }

    /// The event triggers fire during an upgrade, and would stop the load if they called a function
    /// that the upgrade had not yet made.
    #[test]
    fn a_function_comes_after_all_that_it_calls() {
        let functions = FUNCTIONS.render(18).unwrap();
        let mut defined = Vec::new();
        for (start, prefix) in functions.match_indices("txferry.") {
            let rest = &functions[start + prefix.len()..];
            let name = rest
                .split(|c: char| !c.is_alphanumeric() && c != '_')
                .next()
                .unwrap();
            if functions[..start].ends_with("create or replace function ") {
                defined.push(name);
            } else if rest[name.len()..].starts_with('(') {
                assert!(
                    defined.contains(&name),
                    "{name} is called before it is made"
                );
            }
        }
    }

    /// A database may have any encoding, and only ASCII is in all of them.
    #[test]
    fn the_files_are_ascii_within_100_columns() {
        for (path, text) in files_in("") {
            for line in text.lines() {
                assert!(line.is_ascii() && line.len() <= 100, "{path}: {line}");
            }
        }
    }
}
