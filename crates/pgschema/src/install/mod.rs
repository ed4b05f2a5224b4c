//! All that touches the source: reading its catalogs, and what txferry installs there.
//! `docs/internals/triggers.md` describes the design, and the SQL is in the crate's folder `sql`.
//!
//! No statement here waits long for a lock, and none waits for one on a user's table while it holds
//! another.

mod event_triggers;
mod identities;
mod inspect;
mod kinds;
mod maintenance;
mod omissions;
mod publication;
mod quiet;
mod read;
mod session;
mod setup;
mod shared;
mod steps;
mod templates;
mod uninstall;

use serde::{Deserialize, Serialize};

pub use event_triggers::resend;
pub use inspect::{Problem, inspect, is_administrator, some_of};
pub use maintenance::{check, is_sound, maintain, unpublished, unpublished_oids};
pub use omissions::{Omission, omissions};
pub use quiet::{quiet_transaction, unrecorded, without_event_triggers};
pub use read::{fingerprint, read, read_with_members, users_path};
pub use setup::{install, publish_new_tables, reinstall};
pub use shared::replications;
pub use uninstall::uninstall;

/// What [`install`] was able to set up for a replication.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Installed {
    /// Whether schema changes are recorded.
    pub triggers: bool,
    /// Whether stored generated columns are in the rows.
    pub generated_columns: bool,
    /// The OID of the table whose rows are control events, if schema changes are recorded.
    pub notes_table: Option<u32>,
    pub warnings: Vec<String>,
}

/// The encoding in which a database's text is compared and sent: UTF-8, unless it holds bytes of no
/// known encoding.
pub const PORTABLE_ENCODING: &str =
    "CASE pg_catalog.getdatabaseencoding() WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END";

/// A query for the number of a view's rows and a sum over them, the same in any encoding.
pub fn digest_of(view: &str) -> String {
    let row = "pg_catalog.format('%s', ROW(v.*))";
    let hash = format!("pg_catalog.sha256(pg_catalog.convert_to({row}, {PORTABLE_ENCODING}))");
    let digits = format!("pg_catalog.left(pg_catalog.encode({hash}, 'hex'), 15)");
    let number = format!("('x' || {digits})::pg_catalog.bit(60)::pg_catalog.int8");
    format!(
        "SELECT pg_catalog.count(*) || ':' || coalesce(pg_catalog.sum({number}), 0) FROM {view} v"
    )
}
