//! A replication's publication.

use txferry_core::{Error, Result, Scope};
use txferry_pgwire::{Conn, ident, literal};

use super::inspect::scope_json;
use super::session::holds;
use super::templates;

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

/// A table of a scope that its publication does not hold.
pub(super) struct Unpublished {
    pub oid: u32,
    pub name: String,
    /// Whether the role that installed txferry owns it, and some replica identity works for it.
    pub is_publishable: bool,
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

    pub fn is_for_all_tables(&self, conn: &mut Conn) -> Result<bool> {
        let name = literal(&self.name);
        holds(
            conn,
            &format!("(select puballtables from pg_publication where pubname = {name})"),
        )
    }

    /// The error for a publication that is not as it was made. `what` follows its name.
    pub fn tampered_error(&self, what: &str) -> Error {
        let name = &self.name;
        Error::failed(format!(
            "the publication {name} {what}, so changes may be missing"
        ))
        .with_help("`txferry run --reconcile` installs it again, and makes the target equal")
    }

    /// The ways in which it sends less than it was made to, each as a phrase.
    pub fn narrowings(&self, conn: &mut Conn, generated_columns: bool) -> Result<Vec<String>> {
        let sql = templates::NARROWINGS.render(conn.version())?;
        let rows = conn.query(&sql, &[&self.name, &generated_columns.to_string()])?;
        rows.iter()
            .map(|row| row.text(0).map(str::to_owned))
            .collect()
    }

    /// Fails if it has been dropped or narrowed.
    pub fn expect_whole(&self, conn: &mut Conn, generated_columns: bool) -> Result<()> {
        if !self.exists(conn)? {
            return Err(self.tampered_error("has been dropped"));
        }
        let narrowings = self.narrowings(conn, generated_columns)?;
        if narrowings.is_empty() {
            return Ok(());
        }
        Err(self.tampered_error(&format!("has been altered ({})", narrowings.join(", "))))
    }

    /// The tables that it lacks of a scope, which is given as JSON. A provider's do not count.
    pub fn lacks(&self, conn: &mut Conn, scope: &str) -> Result<Vec<Unpublished>> {
        let mut tables = Vec::new();
        if self.is_for_all_tables(conn)? {
            return Ok(tables);
        }
        let sql = templates::UNPUBLISHED.render(conn.version())?;
        for row in conn.query(&sql, &[&self.name, scope])? {
            tables.push(Unpublished {
                oid: row.parse(0)?,
                name: row.text(1)?.to_owned(),
                is_publishable: row.opt(2) == Some("t"),
            });
        }
        Ok(tables)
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
        let reached = match wanted {
            Reach::All => &Scope::default(),
            _ => scope,
        };
        let sql = templates::MAY_PUBLISH_WIDELY.render(conn.version())?;
        let is_safe = conn.query_one(&sql, &[&scope_json(reached)])?.bool(0)?
            && holds(conn, "current_setting('is_superuser')::boolean")?;
        Ok(if is_safe { wanted } else { Reach::Listed })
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
                let sql = format!("create publication {name} for all tables{options}");
                run_as_txferry(conn, &sql)?;
            }
            return Ok(());
        }
        if !self.exists(conn)? {
            let sql = format!("create publication {name} for table txferry.notes{options}");
            run_as_txferry(conn, &sql)?;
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
            let (name, schema) = (ident(&self.name), ident(schema));
            let sql = format!("alter publication {name} add tables in schema {schema}");
            run_as_txferry(conn, &sql)?;
        }
        Ok(())
    }

    pub fn drop_if_exists(&self, conn: &mut Conn) -> Result<()> {
        conn.execute(&format!("drop publication if exists {}", ident(&self.name)))
    }
}

/// Runs DDL that the event triggers would otherwise report as tampering.
fn run_as_txferry(conn: &mut Conn, ddl: &str) -> Result<()> {
    conn.execute(&format!("select txferry.run({})", literal(ddl)))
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
