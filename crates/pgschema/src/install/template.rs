//! Builds SQL from the files in `sql/`.
//!
//! In braces they may have: a catalog's name, for the upper half of its objects' ids; a fragment's
//! name, with arguments; and `{since N}…{else}…{end}`, by the server's version.

use txferry_pgwire::literal;

use super::{PORTABLE_ENCODING, digest_of};
use crate::FORMAT;

const KINDS: [&str; 2] = [
    include_str!("../../sql/relations.sql"),
    include_str!("../../sql/objects.sql"),
];
const RECORD: &str = include_str!("../../sql/record.sql");
const FRAGMENTS: &str = include_str!("../../sql/fragments.sql");
const FUNCTIONS: [&str; 5] = [
    include_str!("../../sql/publishing.sql"),
    include_str!("../../sql/rows.sql"),
    include_str!("../../sql/changes.sql"),
    include_str!("../../sql/extensions.sql"),
    include_str!("../../sql/triggers.sql"),
];

/// One query for records.
pub(super) struct Kind {
    pub catalog: &'static str,
    filter: &'static str,
    body: &'static str,
}

impl Kind {
    /// Takes an array of OIDs, and whether all of an extension's objects are wanted.
    pub fn query(&self, version: u32) -> String {
        expand(&self.with("$1", "$2"), version)
    }

    fn with(&self, oids: &str, members: &str) -> String {
        let sql = RECORD
            .split_once("\nselect")
            .map_or(RECORD, |(_, rest)| rest);
        format!("select{sql}")
            .replace("$1", oids)
            .replace("$2", members)
            .replace("{kind}", self.body)
            .replace("{filter}", self.filter)
            .replace("{base}", &format!("{{{}}}", self.catalog))
            .replace("{class}", &format!("'{}'::regclass::oid", self.catalog))
            .replace("{catalog}", rows_of(self.catalog))
    }
}

/// Only a superuser may read `pg_user_mapping` itself.
fn rows_of(catalog: &str) -> &str {
    if catalog == "pg_user_mapping" {
        "{user mappings}"
    } else {
        catalog
    }
}

fn sections(
    file: &'static str,
    marker: &'static str,
) -> impl Iterator<Item = (&'static str, &'static str)> {
    file.split(marker)
        .skip(1)
        .filter_map(|section| section.split_once('\n'))
        .map(|(head, body)| (head, body.trim()))
}

pub(super) fn kinds() -> impl Iterator<Item = Kind> {
    KINDS
        .into_iter()
        .flat_map(|file| sections(file, "\n-- kind "))
        .filter_map(|(head, body)| {
            let (catalog, filter) = head.split_once(": ")?;
            Some(Kind {
                catalog,
                filter,
                body,
            })
        })
}

fn catalogs() -> Vec<&'static str> {
    let mut catalogs: Vec<&str> = kinds().map(|kind| kind.catalog).collect();
    catalogs.dedup();
    catalogs
}

/// The functions of the schema `txferry`.
pub(super) fn functions(version: u32) -> String {
    // A function for each kind, so that a session compiles only those that it uses.
    let (mut readers, mut branches) = (String::new(), String::new());
    for (number, kind) in kinds().enumerate() {
        let (catalog, rows, filter) = (kind.catalog, rows_of(kind.catalog), kind.filter);
        let reader = format!("txferry.records_{catalog}_{number}");
        readers += &format!(
            "create or replace function {reader}(wanted oid[], all_members boolean) returns setof jsonb \
             language plpgsql as $kind$ begin return query {}; end $kind$;\n",
            kind.with("wanted", "all_members")
        );
        branches += &format!(
            "if {{{catalog}}} >> 32 = any (catalogs) then\n\
             wanted := txferry.oids(ids, {{{catalog}}});\n\
             if exists (select from {rows} o where o.oid = any (wanted) and ({filter})) then\n\
             return query select {reader}(wanted, all_members);\nend if;\nend if;\n"
        );
    }
    let sql = readers + &FUNCTIONS.concat().replace("{records}", &branches);
    expand(&sql, version).replace("{digest}", &literal(&digest_of("{view}")))
}

pub(super) fn expand(template: &str, version: u32) -> String {
    let mut sql = String::with_capacity(template.len());
    let mut rest = template;
    while let Some((before, after)) = rest.split_once('{') {
        sql.push_str(before);
        let (word, beyond) = after.split_once('}').unwrap_or(("", after));
        let versioned = word.strip_prefix("since ").and_then(|since| {
            let (newer, beyond) = beyond.split_once("{else}")?;
            let (older, beyond) = beyond.split_once("{end}")?;
            Some((
                if version >= since.parse().ok()? {
                    newer
                } else {
                    older
                }
                .to_owned(),
                beyond,
            ))
        });
        match versioned.or_else(|| Some((meaning(word)?, beyond))) {
            Some((text, beyond)) => {
                sql.push_str(&expand(&text, version));
                rest = beyond;
            }
            None => {
                sql.push('{');
                rest = after;
            }
        }
    }
    sql + rest
}

fn meaning(word: &str) -> Option<String> {
    let list = |item: &dyn Fn(&str) -> String, separator| {
        catalogs()
            .into_iter()
            .map(item)
            .collect::<Vec<_>>()
            .join(separator)
    };
    Some(match word {
        "format" => FORMAT.to_string(),
        "portable encoding" => PORTABLE_ENCODING.to_owned(),
        "pg_class" => "0::int8".to_owned(),
        "catalogs" => format!(
            "array[{}]::oid[]",
            list(&|catalog| format!("'{catalog}'::regclass"), ", ")
        ),
        "every object" => list(
            &|catalog| {
                let public = if catalog == "pg_namespace" {
                    " or oid = 2200"
                } else {
                    ""
                };
                let rows = rows_of(catalog);
                format!(
                    "select '{catalog}' as catalog, oid, {{{catalog}}} + oid::int8 as id, xmin, cmin \
                     from {rows} o where oid >= 16384{public}"
                )
            },
            "\nunion all ",
        ),
        _ if word.starts_with("pg_") => format!("('{word}'::regclass::oid::int8 << 32)"),
        _ => sections(FRAGMENTS, "\n-- fragment ")
            .filter(|(name, _)| word.starts_with(name))
            .filter_map(|(name, body)| {
                let arguments = word[name.len()..]
                    .strip_prefix(' ')
                    .or((word == name).then_some(""))?;
                let mut arguments = arguments.split(' ');
                Some(
                    body.replace("$1", arguments.next()?)
                        .replace("$2", arguments.next().unwrap_or_default()),
                )
            })
            .next()?,
    })
}
