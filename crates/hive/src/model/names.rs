//! Hive's names for tables and partitions.

use std::fmt;

use serde::{Deserialize, Serialize};
use txferry_core::ObjectPath;

const TEMPORARY_PREFIX: &str = "txferry_moving_";

/// A table's name, in lower case as a metastore keeps it.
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

    /// Reads `db.table` or `db.table/key=value`, and returns the partition's name too.
    pub fn parse(object: &str) -> Option<(Self, Option<&str>)> {
        let (name, partition) = match object.split_once('/') {
            Some((name, partition)) => (name, Some(partition)),
            None => (object, None),
        };
        let (db, table) = name.split_once('.')?;
        let is_plain =
            |it: &str| !it.is_empty() && it.chars().all(|c| c.is_alphanumeric() || c == '_');
        (is_plain(db) && is_plain(table)).then(|| (Self::new(db, table), partition))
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

    /// The name under which a table waits on the target while names are swapped. `renamed_at` is
    /// the position of the event that gave the table its new name.
    pub fn temporary(&self, renamed_at: u64) -> Self {
        Self::new(&self.db, &format!("{TEMPORARY_PREFIX}{renamed_at}"))
    }

    pub fn is_temporary(&self) -> bool {
        self.table.starts_with(TEMPORARY_PREFIX)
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
    let mut escaped = String::new();
    for c in text.chars() {
        if c.is_ascii_control() || "\"#%'*/:=?\\{[]^".contains(c) {
            escaped += &format!("%{:02X}", u32::from(c));
        } else {
            escaped.push(c);
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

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
}
