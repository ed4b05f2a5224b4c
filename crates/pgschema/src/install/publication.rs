//! A replication's publication.

use txferry_core::{Error, Result, Scope};
use txferry_pgwire::{Conn, ident, literal};

use super::session::{Attempt, attempt, holds};

/// How a publication finds its tables.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reach {
    /// It is FOR ALL TABLES.
    All,
    /// It names whole schemas, and lists any other tables.
    Schemas,
    /// It lists every table, which needs no right but to own them.
    Listed,
}

impl Reach {
    /// As the table `txferry.replications` has it.
    pub fn as_str(self) -> &'static str {
        match self {
            Reach::All => "all",
            Reach::Schemas => "schemas",
            Reach::Listed => "listed",
        }
    }
}

/// The publication `txferry_NAME`, which may or may not exist.
pub(super) struct Publication {
    name: String,
}

impl Publication {
    pub fn of(replication: &str) -> Publication {
        Publication {
            name: format!("txferry_{replication}"),
        }
    }

    pub fn exists(&self, conn: &mut Conn) -> Result<bool> {
        let name = literal(&self.name);
        holds(
            conn,
            &format!("exists (select from pg_publication where pubname = {name})"),
        )
    }

    fn is_for_all_tables(&self, conn: &mut Conn) -> Result<bool> {
        let name = literal(&self.name);
        holds(
            conn,
            &format!("(select puballtables from pg_publication where pubname = {name})"),
        )
    }

    pub fn dropped_error(&self) -> Error {
        let name = &self.name;
        Error::failed(format!(
            "the publication {name} has been dropped, so changes may be missing"
        ))
        .with_help("`txferry run --reconcile` installs it again, and makes the target equal")
    }

    /// The reach that suits the scope, as far as the server's version and the role's rights allow.
    pub fn choose_reach(&self, conn: &mut Conn, scope: &Scope) -> Result<Reach> {
        if self.is_for_all_tables(conn)? {
            return Ok(Reach::All);
        }
        let wanted = if scope.include.is_empty() {
            Reach::All
        } else if whole_schemas(scope).is_empty() {
            return Ok(Reach::Listed);
        } else if conn.version() >= 15 {
            Reach::Schemas
        } else {
            Reach::All
        };
        // Both take the same right. No replication's publication can have the probe's name.
        let probe = "create publication \"txferry probe\" for all tables; \
            drop publication \"txferry probe\"";
        Ok(match attempt(conn, probe)? {
            Attempt::Done => wanted,
            Attempt::Denied => Reach::Listed,
        })
    }

    /// Creates the publication or widens it, in the caller's transaction. Tables that must be
    /// listed are added later, one at a time.
    pub fn create(&self, conn: &mut Conn, reach: Reach, scope: &Scope) -> Result<()> {
        let name = ident(&self.name);
        let options = if conn.version() >= 18 {
            " with (publish_generated_columns = stored)"
        } else {
            ""
        };
        if reach == Reach::All {
            if !self.is_for_all_tables(conn)? {
                // Both are in one transaction, so no change is ever decoded without a publication.
                self.drop_if_exists(conn)?;
                conn.execute(&format!(
                    "create publication {name} for all tables{options}"
                ))?;
            }
            return Ok(());
        }
        if !self.exists(conn)? {
            conn.execute(&format!(
                "create publication {name} for table txferry.notes{options}"
            ))?;
        }
        if reach == Reach::Schemas {
            for schema in whole_schemas(scope) {
                self.add_schema(conn, schema)?;
            }
        }
        Ok(())
    }

    /// Adds a schema, unless it is published already or does not exist.
    fn add_schema(&self, conn: &mut Conn, schema: &str) -> Result<()> {
        let is_unpublished = format!(
            "exists (select from pg_namespace n where nspname = {} and not exists (\
             select from pg_publication p join pg_publication_namespace on pnpubid = p.oid \
             where pubname = {} and pnnspid = n.oid))",
            literal(schema),
            literal(&self.name)
        );
        if holds(conn, &is_unpublished)? {
            conn.execute(&format!(
                "alter publication {} add tables in schema {}",
                ident(&self.name),
                ident(schema)
            ))?;
        }
        Ok(())
    }

    pub fn drop_if_exists(&self, conn: &mut Conn) -> Result<()> {
        conn.execute(&format!("drop publication if exists {}", ident(&self.name)))
    }
}

/// The schemas that the scope includes with all their tables.
fn whole_schemas(scope: &Scope) -> Vec<&str> {
    scope
        .include
        .iter()
        .filter(|policy| policy.table.is_none())
        .map(|policy| policy.db.as_str())
        .collect()
}
