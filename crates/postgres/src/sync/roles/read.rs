//! A server's roles. These hold passwords' hashes, so nothing here can be printed.

use std::collections::BTreeMap;

use serde::Deserialize;
use txferry_core::Result;
use txferry_pgwire::Conn;
use txferry_stream::setup::from_json;

/// How the names start of the roles that PostgreSQL or a hosted service keeps for itself.
const RESERVED_PREFIXES: [&str; 6] = ["pg_", "rds_", "cloudsql", "alloydb", "azure_", "neon_"];
const RESERVED_NAMES: [&str; 5] = [
    "rdsadmin",
    "rdsrepladmin",
    "rdstopmgr",
    "azuresu",
    "cloud_admin",
];

#[derive(Clone, Deserialize)]
pub struct Role {
    pub oid: u32,
    pub name: String,
    /// By the words of CREATE ROLE.
    pub attributes: BTreeMap<String, bool>,
    pub connection_limit: i32,
    pub valid_until: Option<String>,
    /// It means nothing unless [`Catalog::has_passwords`] is set.
    pub password: Option<String>,
    pub comment: Option<String>,
    /// Each is `name=value`, and holds in every database.
    pub settings: Vec<String>,
    /// The roles that it is a member of.
    pub groups: BTreeMap<String, Membership>,
    /// Whether txferry is connected as this role.
    pub is_own: bool,
    pub is_expired: bool,
    /// Whether it has CONNECT on the session's database.
    pub may_connect: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
pub struct Membership {
    pub admin: bool,
    pub inherit: bool,
    pub set: bool,
}

impl Role {
    pub fn has(&self, attribute: &str) -> bool {
        self.attributes.get(attribute) == Some(&true)
    }
}

/// Whether a role is PostgreSQL's or a provider's, and so is not carried.
pub fn is_reserved(name: &str) -> bool {
    RESERVED_NAMES.contains(&name)
        || RESERVED_PREFIXES
            .iter()
            .any(|start| name.starts_with(start))
}

/// All the roles of one server.
pub struct Catalog {
    pub roles: BTreeMap<String, Role>,
    /// Whether txferry's role may read the hashes.
    pub has_passwords: bool,
    pub version: u32,
}

impl Catalog {
    pub fn read(conn: &mut Conn) -> Result<Self> {
        let may_read = "select has_table_privilege('pg_authid', 'select')";
        let has_passwords = conn.query_one(may_read, &[])?.bool(0)?;
        let catalog = if has_passwords {
            "pg_authid"
        } else {
            "pg_roles"
        };
        let mut roles = BTreeMap::new();
        let sql = include_str!("read.sql").replace("{catalog}", catalog);
        for row in conn.query(&sql, &[])? {
            let role: Role = from_json("a role", row.text(0)?.as_bytes())?;
            roles.insert(role.name.clone(), role);
        }
        Ok(Self {
            roles,
            has_passwords,
            version: conn.version(),
        })
    }

    pub fn is_superuser(&self) -> bool {
        let mut roles = self.roles.values();
        roles.any(|role| role.is_own && role.has("superuser"))
    }
}
