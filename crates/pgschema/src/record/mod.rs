//! One object's state, as the queries of `sql/records/` read it from the catalogs.
//!
//! Definitions that the server printed hold the names of that moment, and go out of date when
//! something else is renamed. So they are run only when they arrive; whatever is rendered later (a
//! drop, a foreign key put back) is built from identities.

use serde::{Deserialize, Serialize};
use txferry_core::{Error, ObjectId, Result};

/// The version of records and notes. A newer one is refused.
pub const FORMAT: u32 = 2;

/// Every lower OID is that of a built-in object.
pub(crate) const FIRST_USER_OID: u32 = 16384;

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A struct whose JSON leaves out the fields that have their default value.
macro_rules! sparse {
    ($(#[$doc:meta])* $vis:vis struct $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(default)]
        $vis struct $name {
            $($(#[$field_doc])* #[serde(skip_serializing_if = "is_default")] pub(crate) $field: $type,)*
        }
    };
}

mod defs;
mod merge;

pub(crate) use defs::*;
use merge::Stamps;

sparse! {
    /// The whole state of one object on the source.
    pub struct Record {
        format: u32,
        /// A relation's OID. Any other object has its catalog's OID in the upper half.
        id: ObjectId,
        /// What DDL calls this kind of object.
        keyword: String,
        name: String,
        /// What follows the name to tell namesakes apart, such as a routine's argument types.
        suffix: String,
        schema: Option<ObjectId>,
        /// For a schema that has no record, such as `pg_catalog`.
        schema_name: Option<String>,
        /// The table, domain or server that this is a part of.
        parent: Option<ObjectId>,
        /// The like part of a partitioned table, which this one was cloned from or attached to.
        from: Option<ObjectId>,
        /// The extension that it is a member of.
        extension: Option<ObjectId>,
        /// A member whose owner or privileges are not those that its extension's script gave it.
        regranted: bool,
        /// A member that is in every way as its extension's script made it.
        untouched: bool,
        /// The extension that the command took it out of.
        former_extension: Option<String>,
        owner: Option<String>,
        /// `aclitem`s. `None` is the built-in default.
        acl: Option<Vec<String>>,
        comment: Option<String>,
        /// What must exist before this is created.
        needs: Vec<ObjectId>,
        /// What its defaults need, which are set afterwards.
        uses: Vec<ObjectId>,
        /// Storage parameters, as `name=value`.
        storage: Vec<String>,
        /// A foreign object's options, as `name=value`.
        options: Vec<String>,
        clauses: Vec<Clause>,
        def: Def,
        stamps: Stamps,
        /// An old snapshot shows its catalog row, although another transaction has replaced that.
        outdated: bool,
        /// It lacks the definitions that the server prints, since a lock was in the way. The command
        /// has not changed them.
        unprinted: bool,
        sent: Sent,
        /// The number of the column that a COMMENT named, or 0 for the object itself.
        commented: Option<i16>,
        /// What the objects that its definitions may name were called when those were printed.
        names: Vec<(ObjectId, String)>,
        /// The OIDs of those of an enum's labels that the command wrote, if that is known.
        written_labels: Option<Vec<u32>>,
        /// An enum's labels from before they were renamed, newest first.
        former_labels: Vec<(u32, String)>,
        /// A label was renamed while another transaction wrote to a table that has the enum.
        contested: bool,
        /// Outside the scope, and on the target only because something inside needs it.
        brought: bool,
    }
}

/// Why the source sent a record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Sent {
    #[default]
    Changed,
    /// By COMMENT, or in a reading of the whole database. No other command is believed about
    /// comments, since it may have raced one.
    Commented,
    /// In case the target lacks it. Ignored where the object is known.
    Context,
    /// In case it changed unseen. Ignored where the object is unknown, since it may just have been
    /// dropped.
    Again,
    /// By a command that ran an extension's script. The target runs it too, and may have made this
    /// change by then.
    Scripted,
}

/// What a loader must know of a table that holds rows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Table {
    pub oid: u32,
    pub logged: bool,
    /// The live columns, in attnum order.
    pub columns: Vec<Column>,
    /// The attnums that name one row. Empty if there are none that the source sends.
    pub key: Vec<i16>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    pub attnum: i16,
    pub name: String,
    pub generated: Generated,
    pub identity_always: bool,
    /// Whether its binary form means the same on another server.
    pub binary: bool,
    /// For an extension's table, a built-in type's OID and name. The target's version of the table
    /// may have another.
    pub member_type: Option<(u32, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Generated {
    No,
    Stored,
    Virtual,
}

/// Fails on the version of a record or a note that this txferry cannot read.
pub(crate) fn check_format(format: u32) -> Result<()> {
    if format <= FORMAT {
        return Ok(());
    }
    let message =
        format!("a schema record has format {format}, and this txferry reads up to {FORMAT}");
    Err(Error::failed(message).with_help("use the newer txferry that wrote it"))
}

/// Reads JSON that carries a `format`, which is checked first.
pub(crate) fn parse_versioned<T: serde::de::DeserializeOwned>(
    json: &str,
    format: impl Fn(&T) -> u32,
) -> Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u32,
    }
    match serde_json::from_str(json) {
        Ok(value) => check_format(format(&value)).map(|()| value),
        Err(error) => {
            check_format(serde_json::from_str(json).map_or(0, |found: Versioned| found.format))?;
            Err(Error::failed(format!(
                "a schema record is damaged: {error}"
            )))
        }
    }
}

impl Record {
    /// The object's identity, which outlasts renames. A relation's is its OID.
    pub fn id(&self) -> ObjectId {
        self.id
    }

    /// The role that owns the object on the source, if it is one that users make. An extension,
    /// its members and the schema `public` are made by the target's server.
    pub fn users_owner(&self) -> Option<&str> {
        let is_servers = self.extension.is_some()
            || matches!(self.def, Def::Extension { .. })
            || (self.def == Def::Schema && self.name == "public");
        self.owner.as_deref().filter(|_| !is_servers)
    }

    /// Whether it is a table whose row security holds for its owner too.
    pub fn forces_row_security(&self) -> bool {
        self.relation()
            .is_some_and(|table| table.row_security && table.force_row_security)
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a record holds only strings, numbers and lists")
    }

    pub fn from_json(json: &str) -> Result<Record> {
        parse_versioned(json, |record: &Record| record.format)
    }

    /// The record with nothing that the catalogs hide from ordinary users, which is the values of a
    /// user mapping's options.
    #[must_use]
    pub fn without_secrets(mut self) -> Record {
        if self.def == Def::UserMapping {
            for option in &mut self.options {
                option.truncate(option.find('=').unwrap_or(option.len()));
            }
        }
        self
    }

    /// Whether rows must be captured as text on its account. A composite type can gain such an
    /// attribute while tables use it, and their records are not sent again then.
    pub fn needs_text(&self) -> bool {
        let holds_values =
            self.table().is_some() || (self.relkind() == Some('c') && !self.is_member());
        holds_values
            && self
                .relation()
                .is_some_and(|relation| relation.live().any(|column| column.text_only))
    }

    /// Whether it belongs to an extension.
    pub fn is_member(&self) -> bool {
        self.extension.is_some()
    }

    /// For an ordinary table or a leaf partition whose rows are carried.
    pub fn table(&self) -> Option<Table> {
        let relation = self
            .relation()
            .filter(|relation| relation.relkind == 'r' && !self.brought)?;
        let column = |column: &Attribute| Column {
            attnum: column.attnum,
            name: column.name.clone(),
            generated: match column.generated {
                None => Generated::No,
                Some('s') => Generated::Stored,
                Some(_) => Generated::Virtual,
            },
            identity_always: column.identity == Some('a'),
            binary: !column.text_only,
            member_type: (self.extension.is_some() && column.type_key.0 < FIRST_USER_OID)
                .then(|| (column.type_key.0, column.type_name.clone())),
        };
        Some(Table {
            oid: self.id.0 as u32,
            logged: !relation.unlogged,
            columns: relation.live().map(column).collect(),
            key: relation.key.clone(),
        })
    }

    pub(crate) fn relation(&self) -> Option<&Relation> {
        if let Def::Relation(relation) = &self.def {
            Some(relation)
        } else {
            None
        }
    }

    pub(crate) fn relkind(&self) -> Option<char> {
        self.relation().map(|relation| relation.relkind)
    }

    pub(crate) fn sequence(&self) -> Option<&Sequence> {
        if let Def::Sequence(sequence) = &self.def {
            Some(sequence)
        } else {
            None
        }
    }

    pub(crate) fn index(&self) -> Option<&Index> {
        if let Def::Index(index) = &self.def {
            Some(index)
        } else {
            None
        }
    }

    pub(crate) fn check(&self) -> Option<&Check> {
        if let Def::Check(check) = &self.def {
            Some(check)
        } else {
            None
        }
    }

    pub(crate) fn foreign_key(&self) -> Option<&ForeignKey> {
        if let Def::ForeignKey(key) = &self.def {
            Some(key)
        } else {
            None
        }
    }

    pub(crate) fn statement(&self) -> Option<&Statement> {
        if let Def::Statement(statement) = &self.def {
            Some(statement)
        } else {
            None
        }
    }

    pub(crate) fn hook(&self) -> Option<&Hook> {
        if let Def::Hook(hook) = &self.def {
            Some(hook)
        } else {
            None
        }
    }

    /// Whether it has a record even as an extension's untouched member, since users' objects can
    /// lie in it.
    pub(crate) fn is_always_recorded(&self) -> bool {
        matches!(self.def, Def::Relation(_) | Def::Sequence(_) | Def::Schema)
    }

    /// Whether its owner and privileges are to be carried. Any table of an extension's may be one
    /// that a user added.
    pub(crate) fn has_users_access(&self) -> bool {
        self.extension.is_none()
            || self.regranted
            || self.format == 1
            || matches!(self.keyword.as_str(), "TABLE" | "SEQUENCE")
    }

    /// The tables that this one inherits from, or is a partition of.
    pub(crate) fn parents(&self) -> &[ObjectId] {
        self.relation().map_or(&[], |relation| &relation.parents)
    }

    /// What must exist before it.
    pub(crate) fn prerequisites(&self) -> impl Iterator<Item = ObjectId> {
        self.needs
            .iter()
            .chain(&self.parent)
            .chain(&self.schema)
            .chain(self.parents())
            .copied()
    }

    /// Everything that it refers to.
    pub(crate) fn references(&self) -> impl Iterator<Item = ObjectId> {
        let owner = self
            .sequence()
            .and_then(|sequence| sequence.owned_by)
            .map(|(table, _)| table);
        // Where the referenced table is an extension's, `needs` has only the extension.
        let referenced = self.foreign_key().map(|key| key.table);
        self.prerequisites()
            .chain(self.uses.iter().copied())
            .chain(self.from)
            .chain(owner)
            .chain(referenced)
    }
}

impl Table {
    /// The columns whose values are copied, which leaves out the generated ones.
    pub fn stored_columns(&self) -> impl Iterator<Item = &Column> {
        self.columns
            .iter()
            .filter(|column| column.generated == Generated::No)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ControlEvent;

    #[test]
    fn a_newer_format_is_refused_by_name_whatever_it_holds() {
        for error in [
            Record::from_json(r#"{"format": 1000, "id": 1}"#).unwrap_err(),
            Record::from_json(r#"{"format": 1000, "def": {"kind": "without_event_triggers_of"}}"#)
                .unwrap_err(),
            ControlEvent::parse(r#"{"format": 1000, "note": {"without_event_triggers_of": []}}"#)
                .unwrap_err(),
        ] {
            assert!(error.to_string().contains("format 1000"), "{error}");
        }
        assert!(
            Record::from_json("{")
                .unwrap_err()
                .to_string()
                .contains("damaged")
        );
    }
}
