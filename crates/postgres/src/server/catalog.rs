//! Tells that a database's schema has changed, where no event trigger says so.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use txferry_core::{ObjectId, Result};
use txferry_pgschema::install;
use txferry_pgwire::Conn;

/// For each table and materialized view, a number that changes whenever its rows may have changed
/// in a way that the stream does not show.
pub type Stamps = BTreeMap<ObjectId, i64>;

/// A database's catalog at one time.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CatalogVersion {
    /// It changes with any DDL.
    pub digest: String,
    pub stamps: Stamps,
}

impl CatalogVersion {
    /// As the session's snapshot sees it. This locks no table of a user's.
    pub fn read(conn: &mut Conn, replication: &str) -> Result<Self> {
        let mut version = Self {
            digest: install::fingerprint(conn)?,
            stamps: Stamps::new(),
        };
        let publication = format!("txferry_{replication}");
        for row in conn.query(include_str!("catalog.sql"), &[&publication])? {
            match row.parse(0)? {
                0 => version.digest += &format!(":{}", row.text(1)?),
                oid => {
                    version.stamps.insert(ObjectId(oid), row.parse(1)?);
                }
            }
        }
        Ok(version)
    }

    /// The relations that have had another stamp.
    pub fn changed_since(&self, earlier: &Stamps) -> BTreeSet<ObjectId> {
        let has_changed = |(id, stamp): &(&ObjectId, &i64)| {
            earlier.get(*id).is_some_and(|earlier| earlier != *stamp)
        };
        let changed = self.stamps.iter().filter(has_changed);
        changed.map(|(id, _)| *id).collect()
    }
}
