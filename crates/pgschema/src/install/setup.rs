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
/// fails, it leaves nothing behind. It fails if the publication or a trigger has been tampered with.
pub fn install(conn: &mut Conn, name: &str, scope: &Scope) -> Result<Installed> {
    exclusively(conn, |conn| set_up(conn, name, scope))
}

/// As [`install`], and puts right whatever has been tampered with.
///
/// Changes may have gone unsent, so the caller must make the target equal by a snapshot that it
/// takes afterwards, and follow a new slot from there.
pub fn reinstall(conn: &mut Conn, name: &str, scope: &Scope) -> Result<Installed> {
    exclusively(conn, |conn| {
        step(conn, "remove what has been tampered with", |conn| {
            event_triggers::drop_disabled(conn)?;
            if !shared::is_ours(conn)? {
                return Ok(());
            }
            shared::distrust(conn)?;
            shared::install(conn)?;
            let publication = Publication::of(name);
            if !publication.narrowings(conn, true)?.is_empty() {
                publication.drop_if_exists(conn)?;
            }
            let sql = "update txferry.replications set ready = false where name = $1";
            conn.query(sql, &[name]).map(drop)
        })?;
        set_up(conn, name, scope)
    })
}

fn set_up(conn: &mut Conn, name: &str, scope: &Scope) -> Result<Installed> {
    let is_new = !shared::replications(conn)?
        .iter()
        .any(|known| known == name);
    let installed = Setup::new(name, scope).run(conn);
    if installed.is_err() && is_new {
        // The first error says more than any that the removal meets.
        let _ = uninstall::remove(conn, name);
    }
    installed
}

/// Without event triggers, publishes the tables that have been made since the installation, and
/// returns their names. It passes over a table that the role does not own or cannot give a replica
/// identity, and takes one out of the publication that has come to need such an identity.
///
/// The caller must bring them to the target, by a snapshot that it takes afterwards.
pub fn publish_new_tables(conn: &mut Conn, name: &str, scope: &Scope) -> Result<Vec<String>> {
    exclusively(conn, |conn| {
        identities::fix_all(conn)?;
        identities::unpublish_the_rest(conn)?;
        Setup::new(name, scope).publish_remaining_tables(conn, None)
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

        let former_scope = read_only(conn, |conn| self.published_scope(conn))?;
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
        // The target believes that it follows the tables of this scope already.
        let followed = former_scope.as_deref().filter(|_| has_triggers);
        if let Some(reach) = reach {
            step(conn, "create the publication", |conn| {
                self.publication.create(conn, reach, self.scope)
            })?;
            self.publish_remaining_tables(conn, followed)?;
            step(conn, "record the replication", |conn| self.make_ready(conn))?;
        }
        // Without the triggers, nothing would tell the target of a table that was published later.
        if has_triggers {
            self.publish_remaining_tables(conn, Some(&self.scope_literal))?;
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

    /// The scope that an earlier call has published, as an SQL literal. Fails if that publication
    /// has been dropped or narrowed since.
    fn published_scope(&self, conn: &mut Conn) -> Result<Option<String>> {
        let name = &self.name_literal;
        let sql = format!("select scope from txferry.replications where name = {name} and ready");
        let rows = conn.simple(&sql)?;
        let Some(row) = rows.first() else {
            return Ok(None);
        };
        self.publication.expect_whole(conn, false)?;
        Ok(Some(literal(row.text(0)?)))
    }

    /// Whether an earlier call has published this very scope.
    fn is_ready(&self, conn: &mut Conn) -> Result<bool> {
        let (name, scope) = (&self.name_literal, &self.scope_literal);
        let condition = format!(
            "(select ready and scope = {scope} from txferry.replications where name = {name})"
        );
        holds(conn, &condition)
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

    /// Lists the relations of a narrow scope, and marks the replication as ready, so that the event
    /// triggers keep that list and the publication up to date from now on.
    fn make_ready(&self, conn: &mut Conn) -> Result<()> {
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

    /// Adds to the publication each table of the scope that it does not yet reach and can, and
    /// returns their names. The loader is told to read those again that are in the scope
    /// `followed`, which is an SQL literal, since it has missed their changes.
    fn publish_remaining_tables(
        &self,
        conn: &mut Conn,
        followed: Option<&str>,
    ) -> Result<Vec<String>> {
        let name = &self.name_literal;
        let is_in_scope = templates::IS_IN_SCOPE.render(conn.version())?;
        let is_unpublished = format!(
            "case when c.relkind = 'r' and c.relpersistence = 'p' \
             and pg_has_role(c.relowner, 'usage') and exists (\
             select from txferry.replications r \
             where r.name = {name} and not txferry.publishes(r.name, c.oid) and {is_in_scope}) \
             then (txferry.identity_due(c.oid)).due is distinct from '?' end"
        );
        let replication = format!("(select r from txferry.replications r where name = {name})");
        let mut publish = format!("(txferry.follow_scope({replication}, c.oid)).unseen");
        if let Some(followed) = followed {
            publish = format!(
                "case when not {publish} then null \
                 when (select {is_in_scope} from (select {followed}::jsonb) r (scope)) \
                 then txferry.report_objects(\
                 c.oid::regclass || ' was not published', array[c.oid::int8]) end"
            );
        }
        for_each_relation(conn, "publish", &is_unpublished, &publish)
    }
}
