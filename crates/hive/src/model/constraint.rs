//! Hive's six kinds of constraint, handled as one.
//!
//! Each kind has its own calls and its own Thrift struct, of which a constraint has one for each of
//! its columns. Those structs are called rows here.

use super::names::TableName;
use crate::thrift::Struct;

/// The calls of one kind of constraint, and the ids of the fields in its rows.
#[derive(Debug, PartialEq, Eq)]
pub struct ConstraintKind {
    /// What HiveQL calls it.
    pub keyword: &'static str,
    pub getter: &'static str,
    pub adder: &'static str,
    pub catalog: i16,
    /// The database of the constraint's table. The table's name is in the next field.
    pub db: i16,
    pub name: i16,
    /// Whether it is enforced. The next two fields say whether it is validated, and relied on.
    pub enabled: i16,
    /// As `db`, for the table that a foreign key refers to.
    pub parent_db: Option<i16>,
}

pub const FOREIGN_KEY: ConstraintKind = ConstraintKind {
    keyword: "FOREIGN KEY",
    getter: "get_foreign_keys",
    adder: "add_foreign_key",
    catalog: 15,
    db: 4,
    name: 10,
    enabled: 12,
    parent_db: Some(1),
};

/// In the order in which they can be added. Dumps store indexes into this list, so it may not be
/// reordered.
pub const CONSTRAINT_KINDS: [ConstraintKind; 6] = [
    ConstraintKind {
        keyword: "PRIMARY KEY",
        getter: "get_primary_keys",
        adder: "add_primary_key",
        catalog: 9,
        db: 1,
        name: 5,
        enabled: 6,
        parent_db: None,
    },
    ConstraintKind {
        keyword: "UNIQUE",
        getter: "get_unique_constraints",
        adder: "add_unique_constraint",
        catalog: 1,
        db: 2,
        name: 6,
        enabled: 7,
        parent_db: None,
    },
    ConstraintKind {
        keyword: "NOT NULL",
        getter: "get_not_null_constraints",
        adder: "add_not_null_constraint",
        catalog: 1,
        db: 2,
        name: 5,
        enabled: 6,
        parent_db: None,
    },
    ConstraintKind {
        keyword: "DEFAULT",
        getter: "get_default_constraints",
        adder: "add_default_constraint",
        catalog: 1,
        db: 2,
        name: 6,
        enabled: 7,
        parent_db: None,
    },
    ConstraintKind {
        keyword: "CHECK",
        getter: "get_check_constraints",
        adder: "add_check_constraint",
        catalog: 1,
        db: 2,
        name: 6,
        enabled: 7,
        parent_db: None,
    },
    FOREIGN_KEY,
];

/// One constraint of any kind.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Constraint {
    /// An index into [`CONSTRAINT_KINDS`].
    pub kind: usize,
    pub name: String,
    pub table: TableName,
    /// The table that a foreign key refers to.
    pub parent: Option<TableName>,
    pub rows: Vec<Struct>,
}

impl Constraint {
    /// Whether its table passes a test, and so does the table that it refers to.
    pub fn all_tables(&self, passes: impl Fn(&TableName) -> bool) -> bool {
        passes(&self.table) && self.parent.as_ref().is_none_or(passes)
    }
}
