//! Gives published tables replica identities that work, and gives the others their own back. The
//! rules are in `sql/functions/identities.sql`.

use txferry_core::Result;
use txferry_pgwire::{Conn, literal};

use super::inspect::some_of;
use super::session::holds;
use super::steps::for_each_relation;

/// Sets every identity that is not as it should be. Returns the tables that it changed.
pub(super) fn fix_all(conn: &mut Conn) -> Result<Vec<String>> {
    fix_where(conn, "c.relkind = 'r'")
}

/// As [`fix_all`], for only those tables of one replication that have no identity at all.
pub(super) fn fix_missing(conn: &mut Conn, replication: &str) -> Result<Vec<String>> {
    fix_where(conn, &lacks_identity(replication))
}

/// Takes each table that cannot be given the identity that it needs out of txferry's publications,
/// since it would refuse UPDATE and DELETE.
pub(super) fn unpublish_the_rest(conn: &mut Conn) -> Result<()> {
    let is_stuck = "case when c.relkind = 'r' and txferry.publishes(null, c.oid) \
        then (txferry.identity_due(c.oid)).due = '?' end";
    let unpublish = "txferry.give_up_on_identity(c.oid)";
    for_each_relation(conn, "unpublish", is_stuck, unpublish).map(drop)
}

/// Whether a table of the replication has no identity, and so refuses UPDATE and DELETE. This
/// happens to one that EXPLAIN ANALYZE makes, since no event trigger fires for that.
pub(super) fn any_is_missing(conn: &mut Conn, replication: &str) -> Result<bool> {
    holds(conn, &format!("exists ({})", missing(replication)))
}

/// A query for the OIDs of the tables that [`any_is_missing`] looks for.
pub(super) fn missing(replication: &str) -> String {
    let lacks_identity = lacks_identity(replication);
    format!("select c.oid::int8 from pg_class c where c.oid >= 16384 and {lacks_identity}")
}

/// What the user is told of the tables that were given an identity, if there are any.
pub(super) fn warning(changed: &[String]) -> Option<String> {
    if changed.is_empty() {
        return None;
    }
    let tables = some_of(changed);
    Some(format!(
        "set REPLICA IDENTITY FULL on {tables}, for want of a usable key; \
         `txferry drop` restores it"
    ))
}

/// The `case` makes the server test the cheap condition first.
fn fix_where(conn: &mut Conn, condition: &str) -> Result<Vec<String>> {
    let is_due = format!("case when {condition} then (txferry.identity_due(c.oid)).due <> '?' end");
    let purpose = "set the replica identity of";
    for_each_relation(conn, purpose, &is_due, "txferry.fix_identity(c.oid)")
}

/// A condition on the row `c` of `pg_class`.
fn lacks_identity(replication: &str) -> String {
    let replication = literal(replication);
    format!(
        "case when c.relkind = 'r' and c.relpersistence = 'p' and c.relreplident <> 'f' \
         and not exists (select from pg_index where indrelid = c.oid \
         and case c.relreplident when 'd' then indisprimary else indisreplident end) \
         then txferry.publishes({replication}, c.oid) end"
    )
}
