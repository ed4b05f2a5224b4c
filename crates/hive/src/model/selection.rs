//! Which tables a replication carries, and what they are called on the target.

use serde::{Deserialize, Serialize};
use txferry_core::{Error, Policy, Result, Scope};

use super::names::TableName;

/// What one replication carries, and where it puts it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableSelection {
    /// The policies, sorted and in lower case. No two of the included ones cover the same table.
    pub scope: Scope,
    /// The database's name on the target, if not the source's.
    pub target_db: Option<String>,
}

impl TableSelection {
    /// Checks the user's policies, and brings them into one standard form.
    pub fn new(scope: &Scope, target_db: Option<&str>) -> Result<Self> {
        let mut scope = lower_case(scope);
        // A policy for a whole database makes those for its single tables redundant.
        let whole_databases: Vec<String> = scope
            .include
            .iter()
            .filter(|policy| policy.table.is_none())
            .map(|policy| policy.db.clone())
            .collect();
        scope
            .include
            .retain(|policy| policy.table.is_none() || !whole_databases.contains(&policy.db));
        let selection = Self {
            scope,
            target_db: target_db.map(str::to_lowercase),
        };
        for policy in &selection.scope.include {
            if let Some(table) = &policy.table {
                check_name(table)?;
            }
            check_name(&policy.db)?;
        }
        if let Some(db) = &selection.target_db {
            check_name(db)?;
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

    /// The selection of a command. For a replication that exists it is the `stored` one, which the
    /// command line may repeat but not contradict.
    pub fn resolve(stored: Option<&Self>, scope: &Scope, target_db: Option<&str>) -> Result<Self> {
        match stored {
            Some(stored) => stored.clone().confirm(scope, target_db),
            None => Self::new(scope, target_db),
        }
    }

    fn confirm(self, scope: &Scope, target_db: Option<&str>) -> Result<Self> {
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

    /// The names of the selected databases on the source.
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

    /// Whether a policy covers a whole database. Only then are its functions carried, and changes
    /// to its properties.
    pub fn has_all_of(&self, db: &str) -> bool {
        self.scope
            .include
            .iter()
            .any(|policy| policy.db == db && policy.table.is_none())
    }

    /// The index of the policy whose txn map serves a table.
    pub fn policy_of(&self, table: &TableName) -> usize {
        self.scope
            .include
            .iter()
            .position(|policy| policy.covers(&table.path()))
            .unwrap_or(0)
    }

    /// A policy as it is written in the target's `REPL_TXN_MAP`. Hive 4 reads the database's name
    /// from there, so it must be the target's.
    pub fn map_key(&self, policy: usize) -> String {
        let Some(policy) = self.scope.include.get(policy) else {
            return String::new();
        };
        let db = self.db_on_target(&policy.db);
        let table = policy.table.as_deref().unwrap_or("*");
        format!("{db}.{table}")
    }

    /// The target's name for a database of the source.
    pub fn db_on_target<'a>(&'a self, db: &'a str) -> &'a str {
        match &self.target_db {
            Some(renamed) if self.scope.include.iter().any(|policy| policy.db == db) => renamed,
            _ => db,
        }
    }

    /// The target's name for a table of the source.
    pub fn on_target(&self, name: &TableName) -> TableName {
        TableName::new(self.db_on_target(&name.db), &name.table)
    }

    /// The source's name for a table of the target, if its database is selected.
    pub fn on_source(&self, name: &TableName) -> Option<TableName> {
        let mut databases = self.databases().into_iter();
        let db = databases.find(|db| self.db_on_target(db) == name.db)?;
        Some(TableName::new(db, &name.table))
    }
}

/// A metastore pastes these names into its own SQL, so only plain ones are let through.
fn check_name(name: &str) -> Result<()> {
    let is_plain = |c: char| c.is_alphanumeric() || "_/".contains(c);
    if name.is_empty() || !name.chars().all(is_plain) {
        return Err(Error::usage(format!("{name:?} is not a name in Hive"))
            .with_help("use letters, digits and _"));
    }
    Ok(())
}

/// The same policies in lower case, sorted, and without repeats.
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
