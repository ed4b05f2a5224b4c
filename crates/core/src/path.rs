//! Objects' names, as users read them.

use std::fmt;

use serde::{Deserialize, Serialize};

/// `db`, `db.table` or `db.table/partition`. In PostgreSQL, `db` is a schema.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ObjectPath {
    pub db: String,
    pub table: Option<String>,
    pub partition: Option<String>,
}

impl ObjectPath {
    pub fn db(db: impl Into<String>) -> Self {
        Self {
            db: db.into(),
            table: None,
            partition: None,
        }
    }

    pub fn table(db: impl Into<String>, table: impl Into<String>) -> Self {
        Self {
            table: Some(table.into()),
            ..Self::db(db)
        }
    }

    pub fn partition(
        db: impl Into<String>,
        table: impl Into<String>,
        partition: impl Into<String>,
    ) -> Self {
        Self {
            partition: Some(partition.into()),
            ..Self::table(db, table)
        }
    }
}

impl fmt::Display for ObjectPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.db)?;
        if let Some(table) = &self.table {
            write!(f, ".{table}")?;
        }
        if let Some(partition) = &self.partition {
            write!(f, "/{partition}")?;
        }
        Ok(())
    }
}
