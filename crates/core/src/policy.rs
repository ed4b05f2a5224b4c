//! Which objects a replication carries.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use wildmatch::WildMatchPattern;

use crate::{Error, ObjectPath, Result};

/// `db.*` or `db.table`. Names are taken as written; one that holds `.`, `*` or `"` goes in double
/// quotes. A star outside quotes matches any part of a name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Policy {
    pub db: String,
    /// `None` is every table.
    pub table: Option<String>,
    /// The stars in its names are wildcards.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_pattern: bool,
}

impl Policy {
    /// Whether the object is the policy's own, or part of it.
    pub fn covers(&self, path: &ObjectPath) -> bool {
        let has_table = match (&self.table, &path.table) {
            (None, _) => true,
            (Some(own), Some(table)) => self.matches(own, table),
            (Some(_), None) => false,
        };
        has_table && self.reaches_into(&path.db)
    }

    /// Whether it covers a database, or may cover a table there.
    pub fn reaches_into(&self, db: &str) -> bool {
        self.matches(&self.db, db)
    }

    /// Whether it covers all that another policy does.
    pub fn includes(&self, other: &Policy) -> bool {
        self.covers(&other.path())
    }

    fn matches(&self, own: &str, name: &str) -> bool {
        if self.is_pattern {
            WildMatchPattern::<'*', '\0'>::new(own).matches(name)
        } else {
            own == name
        }
    }

    /// The database or the table that the policy names.
    fn path(&self) -> ObjectPath {
        ObjectPath {
            db: self.db.clone(),
            table: self.table.clone(),
            partition: None,
        }
    }
}

impl FromStr for Policy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse_policy(text).ok_or_else(|| {
            Error::usage(format!("{text:?} is not a policy")).with_help(
                "write db.* or db.table, with double quotes around a name that holds a dot or a \
                 star",
            )
        })
    }
}

fn parse_policy(text: &str) -> Option<Policy> {
    if !text.contains('"') {
        return parse_unquoted(text);
    }
    let (db, rest) = take_name(text)?;
    let rest = rest.strip_prefix('.')?;
    let table = match take_name(rest) {
        Some((table, "")) => Some(table),
        None if rest == "*" => None,
        _ => return None,
    };
    Some(Policy {
        db,
        table,
        is_pattern: false,
    })
}

fn parse_unquoted(text: &str) -> Option<Policy> {
    let (db, table) = text.split_once('.')?;
    if db.is_empty() || table.is_empty() || table.contains('.') {
        return None;
    }
    let table = (table != "*").then_some(table);
    Some(Policy {
        db: db.to_owned(),
        table: table.map(str::to_owned),
        is_pattern: db.contains('*') || table.is_some_and(|table| table.contains('*')),
    })
}

/// Splits `text` into the name at its front and the rest. In a quoted name, `""` stands for `"`.
fn take_name(text: &str) -> Option<(String, &str)> {
    let Some(mut rest) = text.strip_prefix('"') else {
        let (name, rest) = text.split_at(text.find(SPECIAL).unwrap_or(text.len()));
        return (!name.is_empty()).then(|| (name.to_owned(), rest));
    };
    let mut name = String::new();
    loop {
        let (part, after) = rest.split_once('"')?;
        name.push_str(part);
        let Some(more) = after.strip_prefix('"') else {
            return (!name.is_empty()).then_some((name, after));
        };
        name.push('"');
        rest = more;
    }
}

/// The characters that a name can hold only in quotes.
const SPECIAL: [char; 3] = ['.', '*', '"'];

fn quote_if_needed(name: &str) -> String {
    if name.contains(SPECIAL) {
        format!("\"{}\"", name.replace('"', "\"\""))
    } else {
        name.to_owned()
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |name: &str| match self.is_pattern {
            true => name.to_owned(),
            false => quote_if_needed(name),
        };
        let table = self.table.as_deref().map_or("*".to_owned(), show);
        write!(f, "{}.{table}", show(&self.db))
    }
}

/// The policies of one replication, less its exclusions. Without a policy, it is everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scope {
    pub include: Vec<Policy>,
    pub exclude: Vec<Policy>,
}

impl Scope {
    pub fn is_everything(&self) -> bool {
        self.include.is_empty() && self.exclude.is_empty()
    }

    /// Whether the object is carried. A database is, if anything in it may be.
    pub fn contains(&self, path: &ObjectPath) -> bool {
        let wanted = |policy: &Policy| match path.table {
            Some(_) => policy.covers(path),
            None => policy.reaches_into(&path.db),
        };
        let is_included = self.include.is_empty() || self.include.iter().any(wanted);
        is_included && !self.exclude.iter().any(|policy| policy.covers(path))
    }

    /// Whether this scope carries all that `other` does.
    pub fn includes(&self, other: &Scope) -> bool {
        let is_covered = |theirs: &Policy| self.include.iter().any(|ours| ours.includes(theirs));
        let covers_their_policies = self.include.is_empty()
            || (!other.include.is_empty() && other.include.iter().all(is_covered));
        let excludes_some_of_theirs = self
            .exclude
            .iter()
            .any(|excluded| other.contains(&excluded.path()));
        covers_their_policies && !excludes_some_of_theirs
    }

    /// What this scope's txn map is called.
    pub fn label(&self) -> String {
        let names: Vec<String> = self.include.iter().map(Policy::to_string).collect();
        if names.is_empty() {
            "*.*".to_owned()
        } else {
            names.join(",")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn malformed_policies_are_refused() {
        for text in [
            "",
            "db",
            "db.",
            ".t",
            "*",
            "a.b.c",
            "\"db\".t*",
            "\"db.t",
            "\"\".t",
            "a.\"b\"c",
        ] {
            assert!(text.parse::<Policy>().is_err(), "{text}");
        }
    }

    #[test]
    fn exclusions_win_and_a_table_brings_its_database() {
        let policies = |texts: &[&str]| texts.iter().map(|text| text.parse().unwrap()).collect();
        let scope = Scope {
            include: policies(&["a.*", "b.t"]),
            exclude: policies(&["a.secret"]),
        };
        for (path, carried) in [
            (ObjectPath::table("a", "t"), true),
            (ObjectPath::partition("a", "secret", "k=1"), false),
            (ObjectPath::db("b"), true),
            (ObjectPath::table("b", "t2"), false),
            (ObjectPath::db("c"), false),
        ] {
            assert_eq!(scope.contains(&path), carried, "{path}");
        }
    }

    #[test]
    fn a_scope_includes_only_narrower_ones() {
        let policies = |texts: &str| {
            texts
                .split_whitespace()
                .map(|text| text.parse().unwrap())
                .collect()
        };
        let scope = |include, exclude| Scope {
            include: policies(include),
            exclude: policies(exclude),
        };
        let widening = [
            scope("a.t", ""),
            scope("a.*", "a.u"),
            scope("a.*", ""),
            scope("", "b.*"),
            scope("", ""),
        ];
        for (i, one) in widening.iter().enumerate() {
            for (j, other) in widening.iter().enumerate() {
                assert_eq!(one.includes(other), i >= j, "{one:?} and {other:?}");
            }
        }
    }

    #[test]
    fn only_a_star_outside_quotes_matches_any_part_of_a_name() {
        let covers = |policy: &str, db, table| {
            let parsed: Policy = policy.parse().unwrap();
            assert_eq!(parsed.to_string(), policy);
            parsed.covers(&ObjectPath::table(db, table))
        };
        assert!(covers("*.*", "sales", "orders"));
        assert!(covers("sales_*.o*s", "sales_", "orders"));
        assert!(!covers("sales_*.*", "sales", "orders"));
        assert!(!covers("sales.\"o*\"", "sales", "orders"));
        assert!(covers("sales.\"o*\"", "sales", "o*"));
    }

    proptest! {
        #[test]
        fn a_policy_reads_back(
            db in "[a.*\" é]{1,5}",
            table in proptest::option::of("[a.*\" é]{1,5}"),
        ) {
            let policy = Policy { db, table, is_pattern: false };
            prop_assert_eq!(policy.to_string().parse::<Policy>().unwrap(), policy);
        }
    }
}
