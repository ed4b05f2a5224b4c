//! Sets the source up for a replication.
//!
//! Every step is a short transaction that can be repeated. A table has a working identity before it
//! is published, and keeps it until it no longer is, so the application's statements work whenever
//! a run is cut short.

use txferry_core::{Result, Scope};
use txferry_pgwire::{Conn, literal};

use super::publication::{Publication, Reach};
use super::session::{Attempt, holds, read_only};
use super::steps::{exclusively, for_each_relation, step};
use super::{Installed, event_triggers, identities, inspect, shared, templates, uninstall};

/// Sets the source up for a replication, or brings that up to date with its scope. If a first call
/// fails, it leaves nothing behind.
pub fn install(conn: &mut Conn, name: &str, scope: &Scope) -> Result<Installed> {
    exclusively(conn, |conn| {
        let is_new = !shared::replications(conn)?
            .iter()
            .any(|known| known == name);
        let installed = Setup::new(name, scope).run(conn);
        if installed.is_err() && is_new {
            // The first error says more than any that the removal meets.
            let _ = uninstall::remove(conn, name);
        }
        installed
    })
}

/// Without event triggers, publishes the tables that have been made since the installation, and
/// returns their names.
///
/// The caller must bring them to the target, by a snapshot that it takes afterwards.
pub fn publish_new_tables(conn: &mut Conn, name: &str, scope: &Scope) -> Result<Vec<String>> {
    exclusively(conn, |conn| {
        identities::fix_all(conn)?;
        Setup::new(name, scope).publish_remaining_tables(conn)
    })
}

/// The replication that is being set up.
struct Setup<'a> {
    scope: &'a Scope,
    publication: Publication,
    /// Its name, as an SQL literal.
    name_literal: String,
    /// Its scope, as an SQL literal of JSON.
    scope_literal: String,
}

impl<'a> Setup<'a> {
    fn new(name: &str, scope: &'a Scope) -> Self {
        Setup {
            scope,
            publication: Publication::of(name),
            name_literal: literal(name),
            scope_literal: literal(&inspect::scope_json(scope)),
        }
    }

    fn run(&self, conn: &mut Conn) -> Result<Installed> {
        let creating_triggers = step(conn, "install the schema txferry", |conn| {
            shared::install(conn)?;
            event_triggers::create(conn)
        })?;
        let has_triggers = creating_triggers == Attempt::Done;
        let mut warnings = Vec::new();
        if !has_triggers {
            warnings.push(inspect::NO_TRIGGERS.to_owned());
        }

        let was_ready = read_only(conn, |conn| self.is_ready(conn))?;
        let mut reach = None;
        if !was_ready {
            reach = Some(step(conn, "record the replication", |conn| {
                self.register(conn)
            })?);
        }
        if let Some(warning) = identities::warning(&identities::fix_all(conn)?) {
            warnings.push(warning);
        }
        if let Some(reach) = reach {
            step(conn, "create the publication", |conn| {
                self.publish(conn, reach)
            })?;
        }
        // Without the triggers, nothing would tell the target of a table that was published later.
        if has_triggers || !was_ready {
            self.publish_remaining_tables(conn)?;
        }

        let notes_table = read_only(conn, |conn| {
            conn.query_one("select 'txferry.notes'::regclass::oid", &[])?
                .parse(0)
        })?;
        Ok(Installed {
            triggers: has_triggers,
            generated_columns: conn.version() >= 18,
            notes_table: has_triggers.then_some(notes_table),
            warnings,
        })
    }

    /// Whether an earlier call has published this very scope. Fails if a publication that was made
    /// has been dropped since.
    fn is_ready(&self, conn: &mut Conn) -> Result<bool> {
        let row = format!(
            "from txferry.replications where name = {}",
            self.name_literal
        );
        if !holds(conn, &format!("(select ready {row})"))? {
            return Ok(false);
        }
        if !self.publication.exists(conn)? {
            return Err(self.publication.dropped_error());
        }
        holds(
            conn,
            &format!("(select scope = {} {row})", self.scope_literal),
        )
    }

    /// Records the scope as not yet ready, with the reach that its publication is to have.
    fn register(&self, conn: &mut Conn) -> Result<Reach> {
        let reach = self.publication.choose_reach(conn, self.scope)?;
        conn.execute(&format!(
            "insert into txferry.replications values ({}, {}, '{}') on conflict (name) \
             do update set (scope, reach, ready) = (excluded.scope, excluded.reach, false)",
            self.name_literal,
            self.scope_literal,
            reach.as_str()
        ))?;
        Ok(reach)
    }

    /// Makes the publication, lists the relations of a narrow scope, and marks the replication as
    /// ready, so that the event triggers keep both up to date from now on.
    fn publish(&self, conn: &mut Conn, reach: Reach) -> Result<()> {
        self.publication.create(conn, reach, self.scope)?;
        let name = &self.name_literal;
        conn.execute(&format!("delete from txferry.members where name = {name}"))?;
        if !self.scope.is_everything() {
            let is_user_relation = templates::IS_USER_RELATION.render(conn.version())?;
            let is_in_scope = templates::IS_IN_SCOPE.render(conn.version())?;
            conn.execute(&format!(
                "insert into txferry.members \
                 select c.oid, r.name from txferry.replications r, pg_class c \
                 where r.name = {name} and c.relkind in ('r', 'p', 'f', 'v', 'm', 'S') \
                 and {is_user_relation} and {is_in_scope} \
                 on conflict do nothing"
            ))?;
        }
        conn.execute(&format!(
            "update txferry.replications set ready = true where name = {name}"
        ))
    }

    /// Adds to the publication each table of the scope that it does not yet reach, and returns
    /// their names.
    fn publish_remaining_tables(&self, conn: &mut Conn) -> Result<Vec<String>> {
        let name = &self.name_literal;
        let is_in_scope = templates::IS_IN_SCOPE.render(conn.version())?;
        let is_unpublished = format!(
            "c.relkind = 'r' and c.relpersistence = 'p' and exists (\
             select from txferry.replications r \
             where r.name = {name} and not txferry.publishes(r.name, c.oid) and {is_in_scope})"
        );
        let replication = format!("(select r from txferry.replications r where name = {name})");
        let publish = format!("txferry.follow_scope({replication}, c.oid)");
        for_each_relation(conn, "publish", &is_unpublished, &publish)
    }
}
