//! Which tables a replication carries, and what they are called on the target.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use txferry_core::{Error, ObjectPath, Policy, Result, Scope};
use wildmatch::WildMatch;

use super::grant::Grant;
use super::names::TableName;

/// What one replication carries, and where it puts it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableSelection {
    /// The policies, sorted and in lower case. No two of the included ones cover the same table.
    pub scope: Scope,
    /// The database's name on the target, if not the source's.
    pub target_db: Option<String>,
    /// Once the policies have changed: all that there have been, in the order of their coming. The
    /// txn map's entries name their policy by its index here.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    numbered: Vec<Policy>,
}

/// The databases that a pattern passes over: Hive's own, and those with txferry's checkpoints.
const NEVER_MATCHED: [&str; 3] = ["information_schema.*", "sys.*", "txferry_*.*"];

impl TableSelection {
    /// Checks the user's policies, and brings them into one standard form.
    pub fn new(scope: &Scope, target_db: Option<&str>) -> Result<Self> {
        let mut scope = lower_case(scope);
        let given = scope.include.clone();
        let is_redundant =
            |it: &Policy| given.iter().any(|wider| wider != it && wider.includes(it));
        scope.include.retain(|policy| !is_redundant(policy));
        for policy in &scope.include {
            for name in policy.table.iter().chain([&policy.db]) {
                let wildcard = if policy.is_pattern { "_" } else { "*" };
                check_name(&name.replace('*', wildcard))?;
            }
        }
        let has_open_set = scope.include.iter().any(names_many_databases);
        if has_open_set {
            for text in NEVER_MATCHED {
                let passed_over: Policy = text.parse()?;
                if !given.iter().any(|it| passed_over.reaches_into(&it.db)) {
                    scope.exclude.push(passed_over);
                }
            }
        }
        let selection = Self {
            scope: lower_case(&scope),
            target_db: target_db.map(str::to_lowercase),
            numbered: Vec::new(),
        };
        if let Some(db) = &selection.target_db {
            check_name(db)?;
        }
        if selection.scope.include.is_empty() {
            return Err(
                Error::usage("a Hive replication needs a policy").with_help("add --policy 'db.*'")
            );
        }
        if target_db.is_some() && (has_open_set || selection.named_databases().len() > 1) {
            return Err(Error::usage(
                "--target-db needs policies that name one database",
            ));
        }
        Ok(selection)
    }

    /// The selection of a command. A replication that exists keeps its `stored` one, unless the
    /// command line gives a wider one.
    pub fn resolve(stored: Option<&Self>, scope: &Scope, target_db: Option<&str>) -> Result<Self> {
        let Some(stored) = stored else {
            return Self::new(scope, target_db);
        };
        let changed = stored.changed_to(scope, target_db)?;
        if !changed.includes(stored) {
            return Err(stored.refusal_of_change());
        }
        Ok(changed)
    }

    /// This selection with any other policies, or with the same if `scope` has none.
    pub fn changed_to(&self, scope: &Scope, target_db: Option<&str>) -> Result<Self> {
        if target_db.is_some_and(|db| Some(db.to_lowercase()) != self.target_db) {
            return Err(self.refusal_of_change());
        }
        if scope.is_everything() {
            return Ok(self.clone());
        }
        let mut changed = Self::new(scope, self.target_db.as_deref())?;
        if changed.scope == self.scope {
            return Ok(self.clone());
        }
        changed.numbered = self.numbered_policies().to_vec();
        for policy in &changed.scope.include {
            if !changed.numbered.contains(policy) {
                changed.numbered.push(policy.clone());
            }
        }
        Ok(changed)
    }

    fn refusal_of_change(&self) -> Error {
        let renamed = self.target_db.as_ref().map(|db| format!(" into {db}"));
        let label = self.scope.label() + &renamed.unwrap_or_default();
        Error::failed(format!("this replication was started for {label}")).with_help(
            "give the same --target-db, and the same or wider policies; to leave a table out, \
             use `txferry skip`, or run with --reconcile and the new policies",
        )
    }

    /// Whether it is certain to cover every table that the other does.
    fn includes(&self, other: &Self) -> bool {
        let is_within =
            |policy: &Policy, wider: &[Policy]| wider.iter().any(|it| it.includes(policy));
        let takes_from_other = |excluded: &Policy| {
            !is_within(excluded, &other.scope.exclude)
                && other
                    .scope
                    .include
                    .iter()
                    .any(|it| may_overlap(it, excluded))
        };
        let mut theirs = other.scope.include.iter();
        theirs.all(|policy| is_within(policy, &self.scope.include))
            && !self.scope.exclude.iter().any(takes_from_other)
    }

    /// The databases of the source that the policies name without a pattern.
    pub fn named_databases(&self) -> BTreeSet<&str> {
        let policies = self.scope.include.iter();
        let named = policies.filter(|policy| !names_many_databases(policy));
        named.map(|policy| policy.db.as_str()).collect()
    }

    /// Whether a pattern may match databases beside the named ones.
    pub fn has_unnamed_databases(&self) -> bool {
        self.scope.include.iter().any(names_many_databases)
    }

    pub fn has_database(&self, db: &str) -> bool {
        self.scope.contains(&ObjectPath::db(db))
    }

    pub fn contains(&self, table: &TableName) -> bool {
        self.scope.contains(&table.path())
    }

    /// Whether a policy covers a whole database. Only then are its functions carried, and changes
    /// to its properties.
    pub fn has_all_of(&self, db: &str) -> bool {
        let mut policies = self.scope.include.iter();
        policies.any(|policy| policy.covers(&ObjectPath::db(db)))
    }

    /// Whether a grant of the source is on something that is carried.
    pub fn has_grant(&self, grant: &Grant) -> bool {
        match (grant.table(), grant.db()) {
            (Some(table), _) => self.contains(&table),
            (None, Some(db)) => self.has_all_of(db) && self.has_database(db),
            (None, None) => false,
        }
    }

    /// The number of the policy whose txn map serves a table.
    pub fn policy_of(&self, table: &TableName) -> usize {
        let serves = |it: &Policy| self.scope.include.contains(it) && it.covers(&table.path());
        self.numbered_policies()
            .iter()
            .position(serves)
            .unwrap_or(0)
    }

    fn numbered_policies(&self) -> &[Policy] {
        if self.numbered.is_empty() {
            &self.scope.include
        } else {
            &self.numbered
        }
    }

    /// A policy as it is written in the target's `REPL_TXN_MAP`. Hive 4 reads the database's name
    /// from there, so it must be the target's.
    pub fn map_key(&self, policy: usize) -> String {
        let Some(policy) = self.numbered_policies().get(policy) else {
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
        Some(TableName::new(self.db_on_source(&name.db)?, &name.table))
    }

    pub fn db_on_source<'a>(&'a self, db: &'a str) -> Option<&'a str> {
        match &self.target_db {
            Some(renamed) => self.named_databases().pop_first().filter(|_| renamed == db),
            None => self.has_database(db).then_some(db),
        }
    }
}

fn names_many_databases(policy: &Policy) -> bool {
    policy.is_pattern && policy.db.contains('*')
}

/// Whether some table could be covered by both policies.
fn may_overlap(a: &Policy, b: &Policy) -> bool {
    let [table_a, table_b] = [a, b].map(|policy| policy.table.as_deref().unwrap_or("*"));
    may_match_alike(&a.db, &b.db) && may_match_alike(table_a, table_b)
}

/// Two patterns share a name if their fixed starts agree, and so do their fixed ends.
fn may_match_alike(a: &str, b: &str) -> bool {
    let ends = |pattern| {
        Some((
            str::split_once(pattern, '*')?.0,
            str::rsplit_once(pattern, '*')?.1,
        ))
    };
    match (ends(a), ends(b)) {
        (Some(a), Some(b)) => {
            (a.0.starts_with(b.0) || b.0.starts_with(a.0))
                && (a.1.ends_with(b.1) || b.1.ends_with(a.1))
        }
        _ => WildMatch::new(a).matches(b) || WildMatch::new(b).matches(a),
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
            is_pattern: it.is_pattern,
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
    fn a_pattern_passes_over_the_databases_of_hive_and_of_txferry() {
        let all = selection(&["*.*"], None).unwrap();
        let has = |db| all.contains(&TableName::new(db, "t"));
        assert_eq!(
            ["sales", "sys", "txferry_default"].map(has),
            [true, false, false]
        );
        assert_eq!(TableSelection::new(&all.scope, None).unwrap(), all);
        assert!(selection(&["s*.*"], Some("c")).is_err());
    }

    #[test]
    fn policies_may_grow_and_keep_their_numbers() {
        let stored = selection(&["m.t1", "z.*"], None).unwrap();
        let resolve = |include: &[&str], exclude: &[&str]| {
            let parse = |texts: &[&str]| texts.iter().map(|it| it.parse().unwrap()).collect();
            let scope = Scope {
                include: parse(include),
                exclude: parse(exclude),
            };
            TableSelection::resolve(Some(&stored), &scope, None)
        };
        let wider = resolve(&["a*.*", "m.*", "z.*"], &["m.u*"]).unwrap();
        assert_eq!([wider.map_key(0), wider.map_key(1)], ["m.t1", "z.*"]);
        assert_eq!(
            wider.map_key(wider.policy_of(&TableName::new("m", "t1"))),
            "m.*"
        );
        assert!(resolve(&["*.*"], &[]).is_ok());
        assert!(resolve(&["z.*"], &[]).is_err());
        assert!(resolve(&["m.*", "z.*"], &["m.t*"]).is_err());
    }

    #[test]
    fn what_a_metastore_would_misread_is_refused() {
        assert!(selection(&["a'--.*"], None).is_err());
        assert!(selection(&["a.*"], Some("../b")).is_err());
        assert!(selection(&["a.*", "b.*"], Some("c")).is_err());
        assert!(selection(&[], None).is_err());
    }
}
