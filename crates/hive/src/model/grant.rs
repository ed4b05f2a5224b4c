//! A privilege that a user, a group or a role has on a database, a table or a part of one.

use serde::{Deserialize, Serialize};

use super::names::TableName;
use crate::thrift::Struct;

const OBJECT: i16 = 1;
const GRANTEE: i16 = 2;
const GRANTEE_TYPE: i16 = 3;
const TERMS: i16 = 4;
/// The types of a grantee, beside a user.
const ROLE: u64 = 2;
const GROUP: u64 = 3;
/// In the object.
const DB: i16 = 2;
const TABLE: i16 = 3;
const PARTITION_VALUES: i16 = 4;
const COLUMN: i16 = 5;
/// In the terms.
const PRIVILEGE: i16 = 1;
const WITH_GRANT_OPTION: i16 = 5;

/// Hive's `HiveObjectPrivilege`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grant(pub Struct);

impl Grant {
    /// A grant on the whole warehouse has none.
    pub fn db(&self) -> Option<&str> {
        self.0.child(OBJECT)?.text(DB)
    }

    pub fn table(&self) -> Option<TableName> {
        let table = self.0.child(OBJECT)?.text(TABLE)?;
        Some(TableName::new(self.db()?, table))
    }

    /// The grantee's name, if that is a role.
    pub fn role(&self) -> Option<&str> {
        self.0
            .text(GRANTEE)
            .filter(|_| self.0.number(GRANTEE_TYPE) == Some(ROLE))
    }

    /// Such as `the user ann`.
    pub fn grantee(&self) -> String {
        let kind = match self.0.number(GRANTEE_TYPE) {
            Some(ROLE) => "role",
            Some(GROUP) => "group",
            _ => "user",
        };
        format!("the {kind} {}", self.0.text(GRANTEE).unwrap_or_default())
    }

    pub fn in_database(&self, db: &str) -> Self {
        let mut grant = self.clone();
        if let Some(object) = grant.0.child_mut(OBJECT) {
            object.set(DB, db);
        }
        grant
    }
}

/// All that tells one grant from another. Who gave it, and when, does not.
impl std::fmt::Display for Grant {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let none = Struct::default();
        let [object, terms] = [OBJECT, TERMS].map(|id| self.0.child(id).unwrap_or(&none));
        let names = [DB, TABLE, COLUMN]
            .into_iter()
            .filter_map(|id| object.text(id));
        let privilege = terms.text(PRIVILEGE).unwrap_or_default().to_uppercase();
        write!(f, "{privilege} on {}", Vec::from_iter(names).join("."))?;
        for value in object.texts(PARTITION_VALUES) {
            write!(f, "/{value}")?;
        }
        write!(f, " for {}", self.grantee())?;
        if terms.get(WITH_GRANT_OPTION) == Some(&true.into()) {
            write!(f, " with grant option")?;
        }
        Ok(())
    }
}
