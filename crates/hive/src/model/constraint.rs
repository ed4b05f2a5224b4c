//! The six kinds of constraint, as one.

use crate::model::names::TableName;
use crate::thrift::Struct;

/// A kind of constraint: its calls, and the fields of the row that each of its columns has.
#[derive(Debug, PartialEq, Eq)]
pub struct ConstraintKind {
    pub getter: &'static str,
    pub adder: &'static str,
    pub catalog: i16,
    /// The table's name is in the next field.
    pub db: i16,
    pub name: i16,
    /// As `db`, for the table that a foreign key refers to.
    pub parent_db: Option<i16>,
}

/// In the order in which they can be added. An image holds the index of a constraint's kind.
pub const CONSTRAINT_KINDS: [ConstraintKind; 6] = {
    const fn kind(
        getter: &'static str,
        adder: &'static str,
        [catalog, db, name]: [i16; 3],
    ) -> ConstraintKind {
        ConstraintKind {
            getter,
            adder,
            catalog,
            db,
            name,
            parent_db: None,
        }
    }
    [
        kind("get_primary_keys", "add_primary_key", [9, 1, 5]),
        kind("get_unique_constraints", "add_unique_constraint", [1, 2, 6]),
        kind(
            "get_not_null_constraints",
            "add_not_null_constraint",
            [1, 2, 5],
        ),
        kind(
            "get_default_constraints",
            "add_default_constraint",
            [1, 2, 6],
        ),
        kind("get_check_constraints", "add_check_constraint", [1, 2, 6]),
        ConstraintKind {
            parent_db: Some(1),
            ..kind("get_foreign_keys", "add_foreign_key", [15, 4, 10])
        },
    ]
};

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Constraint {
    pub kind: usize,
    pub name: String,
    pub table: TableName,
    pub parent: Option<TableName>,
    pub rows: Vec<Struct>,
}
