//! Statements that may run a user's code.
//!
//! The target's session has a neutral `search_path`, and often a superuser's rights. Such a
//! statement gets the `search_path` of the source's users, and runs in the loader's sandbox as the
//! owner of what it changes. The session supplies both, in the settings `txferry.users_path` and
//! `txferry.open_sandbox`. Only the target knows who the owner is there, so it decides.

use std::collections::BTreeSet;

use txferry_core::ObjectId;
use txferry_pgwire::{ident, literal};

use super::{Phase, Planner, sql};
use crate::{Record, Schema};

/// A statement that may need the users' `search_path`, and whose code the server itself runs as the
/// table's owner, as it does when it builds an index.
pub(crate) fn with_users_path(statement: &str) -> String {
    sql::block(&under_users_path(&literal(statement)))
}

/// `statement` is an SQL expression.
pub(super) fn under_users_path(statement: &str) -> String {
    format!(
        "DECLARE statement pg_catalog.text := {statement}; \
         former pg_catalog.text := pg_catalog.current_setting('search_path'); BEGIN \
         PERFORM pg_catalog.set_config('search_path', \
         pg_catalog.current_setting('txferry.users_path'), true); EXECUTE statement; \
         PERFORM pg_catalog.set_config('search_path', former, true); END;"
    )
}

/// An SQL expression for the role that alters these tables, whose OIDs are SQL expressions too.
///
/// That is the first table's owner, unless it takes another of their owners to alter them all.
pub(super) fn owner_of_tables(tables: &[String]) -> String {
    format!(
        "(WITH RECURSIVE family (oid, place) AS (\
         SELECT * FROM unnest(ARRAY[{}]::oid[]) WITH ORDINALITY UNION ALL \
         SELECT inhrelid, place + 9 FROM pg_inherits JOIN family ON inhparent = family.oid), \
         owners AS (SELECT relowner, min(place) AS place FROM family JOIN pg_class USING (oid) \
         GROUP BY relowner) \
         SELECT relowner FROM owners one ORDER BY (SELECT bool_and(\
         pg_has_role(one.relowner, relowner, 'usage')) FROM owners) DESC, place LIMIT 1)",
        tables.join(", ")
    )
}

pub(super) fn owner_of_type(oid: &str) -> String {
    format!("(SELECT typowner FROM pg_type WHERE oid = {oid})")
}

/// PL/pgSQL that runs `statement` as `runner`, which are SQL expressions. `call` is the sandbox's
/// function with its arguments, of which `$1` is the role and `$2` the statement.
fn as_runner(statement: &str, runner: &str, call: &str) -> String {
    format!(
        "DECLARE confined text := {statement}; runner regrole := {runner}; BEGIN \
         IF (SELECT rolsuper OR rolname = current_user FROM pg_roles WHERE oid = runner) THEN {} \
         ELSE EXECUTE current_setting('txferry.open_sandbox'); \
         EXECUTE 'SELECT txferry_sandbox_' || pg_current_xact_id() || {} USING runner, confined; \
         END IF; END;",
        under_users_path("confined"),
        literal(&format!(".{call}"))
    )
}

/// PL/pgSQL that runs DDL for `record` as `runner`. `statement` and `runner` are SQL expressions.
///
/// Privileges arrive last, and the source may have revoked some since. So the sandbox lends the
/// role the use of the schemas that the statement names, and if `creates`, that of making an object
/// in the record's.
pub(super) fn confined(
    schema: &Schema,
    record: &Record,
    statement: &str,
    runner: &str,
    creates: bool,
) -> String {
    let oid_of = |name: &str| format!("to_regnamespace({})", literal(&ident(name)));
    let whole = record.parent.and_then(|id| schema.get(id));
    let whole = whole.unwrap_or(record);
    let mut named = Vec::from_iter(schema.parts(whole.id).chain([whole, record]));
    named.extend(schema.types_within(whole.id));
    named.extend(
        named
            .clone()
            .into_iter()
            .flat_map(|part| schema.parts(part.id)),
    );
    let referred = named.iter().flat_map(|user| user.references());
    let referred = Vec::from_iter(referred.filter_map(|id| schema.get(id)));
    let seen: BTreeSet<&str> = (named.iter().chain(&referred))
        .filter_map(|named| schema.schema_name(named))
        .collect();
    let filled = schema.schema_name(whole).filter(|_| creates);
    let call = format!(
        "run($1, $2, ARRAY[{}]::regnamespace[], true, {})",
        sql::list(seen.into_iter().map(oid_of)),
        filled.map_or("NULL".to_owned(), oid_of)
    );
    as_runner(statement, runner, &call)
}

fn regclass(name: &str) -> String {
    format!("{}::regclass", literal(name))
}

impl Schema {
    /// The statement that deletes all rows of a table, without those of its children.
    pub fn delete_rows(&self, table: ObjectId) -> Option<String> {
        let name = self.sql_name(table)?;
        let delete = format!("DELETE FROM ONLY {name}");
        if !self.kin_holds_code(table) {
            return Some(delete);
        }
        let table = regclass(&name);
        Some(sql::block(&as_runner(
            &literal(&delete),
            &format!("(SELECT relowner FROM pg_class WHERE oid = {table})"),
            &format!("delete_all($1, {table})"),
        )))
    }

    /// The statement, under the users' `search_path` if the tables' indexes may need that.
    pub fn truncate(&self, tables: &[ObjectId]) -> Option<String> {
        let names = tables.iter().filter_map(|table| self.sql_name(*table));
        let names = sql::list(names.map(|name| format!("ONLY {name}")));
        let truncate = Some(format!("TRUNCATE {names}")).filter(|_| !names.is_empty())?;
        if tables.iter().any(|table| self.kin_holds_code(*table)) {
            return Some(with_users_path(&truncate));
        }
        Some(truncate)
    }

    /// An SQL expression for the role as which an existing table, domain or part of one is altered.
    pub(super) fn runner_of(&self, record: &Record) -> String {
        let whole = record.parent.and_then(|id| self.get(id)).unwrap_or(record);
        let name = self.name_of(whole);
        if whole.relation().is_some() {
            owner_of_tables(&[regclass(&name)])
        } else {
            owner_of_type(&format!("{}::regtype", literal(&name)))
        }
    }
}

impl Planner<'_> {
    fn reaches_code(&self, record: &Record) -> bool {
        let whole = record.parent.unwrap_or(record.id);
        let find = || self.after.reaches_code(whole) || self.before.reaches_code(whole);
        !self.describing
            && *self
                .reaching_code
                .borrow_mut()
                .entry(whole)
                .or_insert_with(find)
    }

    /// Confines a plain statement for the present subject, if it may run a user's code. Whoever
    /// makes a block must confine the statements within it.
    pub(super) fn confine(&self, phase: Phase, statement: String) -> String {
        let Some(record) = self.subject.filter(|_| !self.describing) else {
            return statement;
        };
        let schema = if phase < Phase::Schemas && self.before.get(record.id).is_some() {
            self.before
        } else {
            self.after
        };
        let begins = |words: &[&str]| words.iter().any(|word| statement.starts_with(word));
        let whole = record.parent.and_then(|id| schema.get(id));
        let table = whole.unwrap_or(record).relation();
        let runs_code = if phase == Phase::Rename || !begins(&["ALTER ", "CREATE "]) {
            false
        } else if schema.parses_code(record, &statement) {
            true
        } else if begins(&[
            "ALTER TABLE",
            "ALTER FOREIGN TABLE",
            "ALTER MAT",
            "ALTER TYPE",
        ]) {
            table.is_some() && self.reaches_code(record)
        } else if record.keyword == "TRIGGER" {
            whole.is_some_and(|table| schema.routes_by_code(table.id))
        } else {
            record.relation().is_some() && schema.calls_code(record)
        };
        if !runs_code {
            return statement;
        }
        let creates = begins(&["CREATE "]);
        let runner = if whole.is_some() || (!creates && record.keyword == "DOMAIN") {
            schema.runner_of(record)
        } else if !creates && table.is_some() {
            self.runner_with_parents(schema, record, &statement)
        } else {
            let owner = record.owner.as_deref();
            match owner.filter(|_| !self.settings.roles.no_owner) {
                Some(owner) => format!("{}::regrole", literal(&sql::role(schema, owner))),
                None => return with_users_path(&statement),
            }
        };
        let creates = creates && (whole.is_none() || record.schema.is_some());
        sql::block(&confined(
            schema,
            record,
            &literal(&statement),
            &runner,
            creates,
        ))
    }

    /// A statement that joins a table to a parent, or parts them, alters both.
    fn runner_with_parents(&self, schema: &Schema, table: &Record, statement: &str) -> String {
        let is_named = |parent: &String| {
            statement.starts_with(&format!("ALTER TABLE {parent} "))
                || statement.ends_with(&format!(" INHERIT {parent}"))
        };
        let parents = table.parents().iter().filter_map(|id| schema.sql_name(*id));
        let names = [schema.name_of(table)]
            .into_iter()
            .chain(parents.filter(is_named));
        owner_of_tables(&Vec::from_iter(names.map(|name| regclass(&name))))
    }

    /// A statement that runs the expressions of the record's table or domain, or plans a query on
    /// it.
    pub(super) fn evaluating(&self, record: &Record, statement: String) -> String {
        if !self.reaches_code(record) {
            return statement;
        }
        let mut altered = record;
        // A foreign key's other end may be the one with the code.
        if let (Some(key), Some(table)) = (record.foreign_key(), record.parent)
            && !self.after.kin_holds_code(table)
            && self.after.kin_holds_code(key.table)
        {
            altered = self.after.get(key.table).unwrap_or(record);
        }
        let runner = self.after.runner_of(altered);
        self.as_role(record, &statement, &runner, false)
    }

    /// A statement that attaches an index to that of its table's parent.
    pub(super) fn attaching(&self, index: &Record, origin: &Record, statement: String) -> String {
        if !self.reaches_code(index) {
            return statement;
        }
        let tables = [index, origin].map(|index| regclass(&sql::whole(self.after, index)));
        self.as_role(index, &statement, &owner_of_tables(&tables), false)
    }

    /// A statement that only parses the record's expressions.
    pub(super) fn parsing(&self, record: &Record, statement: String) -> String {
        let whole = record.parent.unwrap_or(record.id);
        let runs_code =
            self.after.parses_code(record, &statement) || self.after.routes_by_code(whole);
        if self.describing || !runs_code {
            return statement;
        }
        self.as_role(record, &statement, &self.after.runner_of(record), false)
    }

    /// A statement that builds an index or fills a view, which the server does as the owner.
    pub(super) fn building(&self, record: &Record, statement: String) -> String {
        if self.describing {
            statement
        } else if self.after.parses_code(record, &statement) {
            self.as_role(record, &statement, &self.after.runner_of(record), true)
        } else if record.relation().is_some() || self.reaches_code(record) {
            with_users_path(&statement)
        } else {
            statement
        }
    }

    fn as_role(&self, record: &Record, statement: &str, runner: &str, creates: bool) -> String {
        let statement = literal(statement);
        sql::block(&confined(self.after, record, &statement, runner, creates))
    }

    /// A domain can gain a check without a lock on any table. A streaming worker may be writing to
    /// one outside the sandbox, so this waits for that.
    pub(super) fn wait_for_writers(&mut self, check: &Record) {
        let is_new_code = !self.is_first_copy
            && sql::is_on_domain(self.after, check)
            && self.after.calls_code(check);
        let Some(domain) = check.parent.filter(|_| is_new_code) else {
            return;
        };
        let users = self.after.closure(domain, |used| {
            let holds_values =
                |user: &&Record| matches!(user.keyword.as_str(), "TYPE" | "DOMAIN" | "TABLE");
            self.after.referrers(used.id).filter(holds_values).collect()
        });
        let exists = |table: &&Record| table.table().is_some() && self.old(table.id).is_some();
        let tables = users.into_iter().filter(exists);
        let tables = sql::list(tables.map(|table| format!("ONLY {}", self.name(table))));
        if !tables.is_empty() {
            let lock = format!("LOCK TABLE {tables} IN SHARE MODE");
            self.emit(Phase::Define, sql::block(&sql::execute(&lock)));
        }
    }
}
