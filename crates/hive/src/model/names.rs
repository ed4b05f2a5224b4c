//! Hive's names for tables and partitions, and the policies that pick among them. All are in lower
//! case.

use std::fmt::{self, Write};

use serde::{Deserialize, Serialize};
use txferry_core::{Error, ObjectPath, Policy, Result, Scope};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TableName {
    pub db: String,
    pub table: String,
}

impl TableName {
    pub fn new(db: &str, table: &str) -> Self {
        Self {
            db: db.to_lowercase(),
            table: table.to_lowercase(),
        }
    }

    pub fn path(&self) -> ObjectPath {
        ObjectPath::table(&self.db, &self.table)
    }

    /// `db.table`, or `db.table/key=value`.
    pub fn show(&self, partition: Option<&str>) -> String {
        ObjectPath {
            partition: partition.map(str::to_owned),
            ..self.path()
        }
        .to_string()
    }

    /// Where the table that a rename gave this name can wait on the target, while names are
    /// swapped.
    pub fn while_moving(&self, rename: u64) -> Self {
        Self::new(&self.db, &format!("txferry_moving_{rename}"))
    }

    pub fn is_moving(&self) -> bool {
        self.table.starts_with("txferry_moving_")
    }

    /// The name of its folder, as Hive would choose it.
    pub fn folder(&self) -> String {
        let encode = |c: char| {
            if c.is_alphanumeric() || c == '_' {
                c.into()
            } else {
                format!("-{}-", u32::from(c))
            }
        };
        self.table.chars().map(encode).collect()
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.db, self.table)
    }
}

/// `key=value/key=value`, escaped as Hive does it. Each part holds a `=` and no `/`, so it is safe
/// as a path.
pub fn partition_name<'a>(
    keys: impl Iterator<Item = &'a str>,
    values: impl Iterator<Item = &'a str>,
) -> String {
    let parts = keys
        .zip(values)
        .map(|(key, value)| format!("{}={}", escape(&key.to_lowercase()), escape(value)));
    parts.collect::<Vec<_>>().join("/")
}

fn escape(text: &str) -> String {
    if text.is_empty() {
        return "__HIVE_DEFAULT_PARTITION__".to_owned();
    }
    text.chars().fold(String::new(), |mut out, c| {
        let is_special = c.is_ascii_control() || "\"#%'*/:=?\\{[]^".contains(c);
        let _ = if is_special {
            write!(out, "%{:02X}", u32::from(c))
        } else {
            out.write_char(c)
        };
        out
    })
}

/// What one replication carries, and where it puts it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableSelection {
    pub scope: Scope,
    pub target_db: Option<String>,
}

impl TableSelection {
    pub fn new(scope: &Scope, target_db: Option<&str>) -> Result<Self> {
        let mut scope = lower_case(scope);
        let whole: Vec<Policy> = scope
            .include
            .iter()
            .filter(|policy| policy.table.is_none())
            .cloned()
            .collect();
        scope.include.retain(|policy| {
            policy.table.is_none() || whole.iter().all(|other| other.db != policy.db)
        });
        let selection = Self {
            scope,
            target_db: target_db.map(str::to_lowercase),
        };
        // A metastore pastes these names into its own SQL.
        let is_plain = |name: &&String| {
            !name.is_empty()
                && name
                    .chars()
                    .all(|c| c.is_alphanumeric() || "_/".contains(c))
        };
        let names = selection
            .scope
            .include
            .iter()
            .flat_map(|policy| policy.table.iter().chain([&policy.db]));
        if let Some(name) = names
            .chain(&selection.target_db)
            .find(|name| !is_plain(name))
        {
            return Err(Error::usage(format!("{name:?} is not a name in Hive"))
                .with_help("use letters, digits and _"));
        }
        match selection.databases().len() {
            0 => {
                Err(Error::usage("a Hive replication needs a policy")
                    .with_help("add --policy 'db.*'"))
            }
            2.. if target_db.is_some() => Err(Error::usage(
                "--target-db needs policies that name one database",
            )),
            _ => Ok(selection),
        }
    }

    /// The selection of a replication that exists. What the command line repeats of it must agree.
    pub fn confirm(self, scope: &Scope, target_db: Option<&str>) -> Result<Self> {
        let scope = if scope.is_everything() {
            &self.scope
        } else {
            scope
        };
        if Self::new(scope, target_db.or(self.target_db.as_deref()))? == self {
            return Ok(self);
        }
        let renamed = self
            .target_db
            .map(|db| format!(" into {db}"))
            .unwrap_or_default();
        Err(Error::failed(format!(
            "this replication was started for {}{renamed}",
            self.scope.label()
        ))
        .with_help("give the same --policy, --exclude and --target-db, or another --name"))
    }

    /// On the source.
    pub fn databases(&self) -> Vec<&str> {
        let mut names: Vec<&str> = self
            .scope
            .include
            .iter()
            .map(|policy| policy.db.as_str())
            .collect();
        names.dedup();
        names
    }

    pub fn contains(&self, table: &TableName) -> bool {
        self.scope.contains(&table.path())
    }

    /// Only then are the database's functions and later properties carried.
    pub fn has_all_of(&self, db: &str) -> bool {
        self.scope
            .include
            .iter()
            .any(|policy| policy.db == db && policy.table.is_none())
    }

    /// The number of the policy whose txn map serves a table.
    pub fn policy_of(&self, table: &TableName) -> usize {
        self.scope
            .include
            .iter()
            .position(|policy| policy.covers(&table.path()))
            .unwrap_or(0)
    }

    /// A policy as the target's `REPL_TXN_MAP` has it. Hive 4 takes the database's name from there.
    pub fn map_key(&self, policy: usize) -> String {
        let key = |it: &Policy| {
            format!(
                "{}.{}",
                self.db_on_target(&it.db),
                it.table.as_deref().unwrap_or("*")
            )
        };
        self.scope.include.get(policy).map(key).unwrap_or_default()
    }

    pub fn db_on_target<'a>(&'a self, db: &'a str) -> &'a str {
        self.target_db
            .as_deref()
            .filter(|_| self.scope.include.iter().any(|policy| policy.db == db))
            .unwrap_or(db)
    }

    pub fn on_target(&self, name: &TableName) -> TableName {
        TableName::new(self.db_on_target(&name.db), &name.table)
    }
}

pub fn lower_case(scope: &Scope) -> Scope {
    let lower = |policies: &[Policy]| {
        let lower = |it: &Policy| Policy {
            db: it.db.to_lowercase(),
            table: it.table.as_deref().map(str::to_lowercase),
        };
        let mut policies: Vec<Policy> = policies.iter().map(lower).collect();
        policies.sort();
        policies.dedup();
        policies
    };
    Scope {
        include: lower(&scope.include),
        exclude: lower(&scope.exclude),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn selection(policies: &[&str], target_db: Option<&str>) -> Result<TableSelection> {
        let include = policies.iter().map(|text| text.parse().unwrap()).collect();
        TableSelection::new(
            &Scope {
                include,
                exclude: Vec::new(),
            },
            target_db,
        )
    }

    #[test]
    fn no_value_leads_out_of_its_partition() {
        let name = partition_name(
            ["Day", "k", "n"].into_iter(),
            ["../..", "50% off: é=1", ""].into_iter(),
        );
        assert_eq!(
            name,
            "day=..%2F../k=50%25 off%3A é%3D1/n=__HIVE_DEFAULT_PARTITION__"
        );
    }

    #[test]
    fn each_table_has_one_map() {
        let selection = selection(&["B.t", "a.t", "A.*"], None).unwrap();
        let key = |db, table| selection.map_key(selection.policy_of(&TableName::new(db, table)));
        assert_eq!([key("a", "t"), key("b", "T")], ["a.*", "b.t"]);
    }

    #[test]
    fn what_a_metastore_would_misread_is_refused() {
        assert!(selection(&["a'--.*"], None).is_err());
        assert!(selection(&["a.*"], Some("../b")).is_err());
        assert!(selection(&["a.*", "b.*"], Some("c")).is_err());
        assert!(selection(&[], None).is_err());
    }
}
