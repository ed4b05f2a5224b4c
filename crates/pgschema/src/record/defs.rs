//! What is particular to each kind of object. The fields are the keys that the queries in `sql/`
//! write.

use serde::{Deserialize, Deserializer, Serialize};
use txferry_core::ObjectId;

use super::{Stamps, is_default};

sparse! {
    /// A property that follows `ALTER keyword name`.
    pub(crate) struct Clause {
        key: String,
        set: String,
        unset: Option<String>,
        /// It cannot change while its key stays.
        fixed: bool,
        /// It is set once all objects exist.
        late: bool,
        /// The statement that makes the object says it too.
        inline: bool,
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(crate) enum Def {
    #[default]
    Schema,
    Extension {
        version: String,
        /// Its owner, if that is no superuser.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        creator: Option<String>,
    },
    Relation(Relation),
    Sequence(Sequence),
    Index(Index),
    Check(Check),
    ForeignKey(ForeignKey),
    Hook(Hook),
    Policy(Policy),
    Enum {
        /// With their OIDs, in sort order.
        labels: Vec<(u32, String)>,
        /// Whether the command added one.
        #[serde(default)]
        grew: bool,
    },
    DefaultPrivileges {
        /// `TABLES`, `FUNCTIONS` and so on.
        on: String,
    },
    UserMapping,
    Statement(Statement),
}

sparse! {
    /// A table, view, materialized view, foreign table or composite type.
    pub(crate) struct Relation {
        relkind: char,
        unlogged: bool,
        columns: Vec<Attribute>,
        key: Vec<i16>,
        /// The key or the identity is newer than the command's snapshot.
        key_unseen: bool,
        /// `relreplident` as the user left it.
        identity: char,
        /// The user's NOTHING is FULL for now. The target follows that, so that the two ends dump
        /// alike meanwhile.
        full_for_nothing: bool,
        parents: Vec<ObjectId>,
        bound: Option<String>,
        partition_key: Option<String>,
        of_type: Option<ObjectId>,
        method: Option<String>,
        server: Option<String>,
        row_security: bool,
        force_row_security: bool,
        query: Option<String>,
        populated: bool,
        refresh: Option<Refresh>,
    }
}

sparse! {
    /// What a materialized view came to hold on the source.
    pub(crate) struct Refresh {
        digest: Option<String>,
        time_zone: String,
    }
}

sparse! {
    pub(crate) struct Attribute {
        attnum: i16,
        name: String,
        dropped: bool,
        /// As for a record.
        outdated: bool,
        type_name: String,
        /// The type's OID, its modifier and the collation's OID.
        type_key: (u32, i32, u32),
        collation: Option<String>,
        /// Its values cannot cross servers in binary.
        text_only: bool,
        /// The default, or the generation expression.
        expression: Option<String>,
        expression_oid: u32,
        /// The expression is newer than the command's snapshot.
        expression_unseen: bool,
        generated: Option<char>,
        identity: Option<char>,
        /// The value of the rows that are older than the column.
        missing: Option<String>,
        not_null: Option<NotNull>,
        /// How many parents have it.
        inherited: u16,
        /// It is there only because it is inherited.
        borrowed: bool,
        statistics: Option<i32>,
        type_storage: char,
        /// Where it differs from the type's.
        storage_mode: Option<char>,
        compression: Option<char>,
        #[serde(deserialize_with = "users_options")]
        storage: Vec<String>,
        options: Vec<String>,
        acl: Vec<String>,
        comment: Option<String>,
        stamps: Stamps,
    }
}

sparse! {
    /// Before PostgreSQL 18 it has no name and no other property.
    pub(crate) struct NotNull {
        name: Option<String>,
        not_valid: bool,
        no_inherit: bool,
        inherited: u16,
        borrowed: bool,
        comment: Option<String>,
        /// As for a record.
        outdated: bool,
    }
}

sparse! {
    pub(crate) struct Sequence {
        type_name: String,
        parameters: String,
        unlogged: bool,
        owned_by: Option<(ObjectId, i16)>,
        identity: bool,
    }
}

sparse! {
    /// An index, with the primary key, unique or exclusion constraint that it backs.
    pub(crate) struct Index {
        sql: String,
        /// `p`, `u` or `x`, where `sql` is a constraint's definition.
        constraint: Option<char>,
        constraint_comment: Option<String>,
        deferrable: bool,
        deferred: bool,
        identity: bool,
        clustered: bool,
        /// Its columns and operator classes.
        shape: String,
        /// The names of all the table's indexes, where the command may have renamed this one.
        siblings: Vec<String>,
    }
}

sparse! {
    pub(crate) struct Check {
        sql: String,
        not_valid: bool,
        inherited: u16,
        borrowed: bool,
    }
}

sparse! {
    pub(crate) struct ForeignKey {
        columns: Vec<i16>,
        table: ObjectId,
        table_columns: Vec<i16>,
        period: bool,
        /// MATCH, ON UPDATE and ON DELETE.
        actions: String,
        set_columns: Vec<i16>,
        deferrable: bool,
        deferred: bool,
        not_enforced: bool,
        not_valid: bool,
    }
}

sparse! {
    /// A trigger or a rule.
    pub(crate) struct Hook {
        sql: String,
        /// Changes when it is replaced.
        shape: String,
        enabled: char,
        on_truncate: bool,
    }
}

sparse! {
    pub(crate) struct Policy {
        mode: String,
        roles: Vec<String>,
        using: Option<String>,
        check: Option<String>,
    }
}

sparse! {
    /// Any object that one statement makes.
    pub(crate) struct Statement {
        sql: String,
        /// The statement also changes an object that exists.
        replaces: bool,
        /// A type whose own functions need it as a shell first.
        shell: bool,
        /// Nothing more than a shell so far.
        unfinished: bool,
    }
}

/// The server keeps options of its own among the user's, such as `pg_attver`, and records of format
/// 1 hold those too.
fn users_options<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let mut options = Vec::<String>::deserialize(deserializer)?;
    options.retain(|option| !option.starts_with("pg_"));
    Ok(options)
}

impl Relation {
    pub(crate) fn live(&self) -> impl DoubleEndedIterator<Item = &Attribute> {
        self.columns.iter().filter(|column| !column.dropped)
    }

    pub(crate) fn column(&self, attnum: i16) -> Option<&Attribute> {
        let at = self
            .columns
            .binary_search_by_key(&attnum, |column| column.attnum)
            .ok()?;
        self.columns.get(at).filter(|column| !column.dropped)
    }

    pub(crate) fn named(&self, name: &str) -> Option<&Attribute> {
        self.live().find(|column| column.name == name)
    }

    pub(crate) fn is_table(&self) -> bool {
        matches!(self.relkind, 'r' | 'p' | 'f')
    }
}
