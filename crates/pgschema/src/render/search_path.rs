//! Functions that name objects without their schema.
//!
//! From PostgreSQL 17 on, building an index, refreshing a view and ANALYZE run under a
//! `search_path` of `pg_catalog` alone, where such a function fails. The server's own remedy is to
//! give the function a `search_path`. Between an older source and a newer target txferry does that
//! where it is needed, and says so.

use txferry_pgwire::literal;

use super::{Planner, confine, sql};
use crate::Record;

const NOT_FOUND: &str = "undefined_function OR undefined_table OR undefined_object";
/// The function's own `search_path`, for a row of `pg_proc`.
const OWN_PATH: &str = "(SELECT pg_catalog.substr(setting, 13) \
    FROM pg_catalog.unnest(proconfig) setting \
    WHERE setting LIKE 'search\\_path=%')";
/// Indexes are built in parallel, and of two sessions that alter one function, one fails. So they
/// take turns, by an advisory lock of this class on the function.
const LOCK_CLASS: u32 = u32::from_be_bytes(*b"txfp");

/// PL/pgSQL that gives the users' `search_path` to the function in the variable `routine`.
fn give_users_path() -> String {
    confine::under_users_path(
        "pg_catalog.format('ALTER ROUTINE %s SET search_path FROM CURRENT', routine)",
    )
}

impl Planner<'_> {
    fn narrows_search_path(&self) -> bool {
        !self.describing && self.settings.source_version < 17 && self.settings.target_version >= 17
    }

    /// A statement that runs the functions of an index or a view. If they cannot find what they
    /// name, it gives them the `search_path` of the source's users, and tries again.
    pub(super) fn with_search_path(&self, record: &Record, statement: String) -> String {
        let statement = self.building(record, statement);
        if !self.narrows_search_path() {
            return statement;
        }
        let runs = |need: &&Record| {
            matches!(
                need.keyword.as_str(),
                "ROUTINE" | "OPERATOR" | "VIEW" | "CAST"
            )
        };
        let reached = self.after.closure(record.id, |user| {
            user.needs
                .iter()
                .filter_map(|id| self.after.get(*id))
                .filter(runs)
                .collect()
        });
        let routines: Vec<String> = reached
            .into_iter()
            .filter(|found| found.keyword == "ROUTINE")
            .map(|found| self.oid_of(found))
            .collect();
        if routines.is_empty() {
            return statement;
        }
        let advice = " needs the function %, which names objects without their schema. PostgreSQL \
            17 and later refuse that there, so the function has SET search_path on the target; do \
            the same on the source to make them equal";
        let body = format!(
            "DECLARE routine pg_catalog.regprocedure; BEGIN {run} EXCEPTION WHEN {NOT_FOUND} THEN \
             FOR routine IN SELECT oid FROM pg_catalog.pg_proc WHERE oid IN ({routines}) \
             AND prokind = 'f' AND {OWN_PATH} IS NULL ORDER BY oid LOOP \
             PERFORM pg_catalog.pg_advisory_xact_lock({LOCK_CLASS}, \
             routine::pg_catalog.oid::pg_catalog.int4); \
             CONTINUE WHEN (SELECT {OWN_PATH} FROM pg_catalog.pg_proc WHERE oid = routine) \
             IS NOT NULL; \
             {give_path} {warning} END LOOP; {run} END;",
            give_path = give_users_path(),
            run = sql::execute(&statement),
            routines = sql::list(routines),
            warning = sql::warn(&self.label(record), advice, &["routine"]),
        );
        sql::block(&body)
    }

    /// A statement that replaces a function, and keeps any `search_path` that only the target's
    /// has.
    pub(super) fn keeping_search_path(&self, routine: &Record, statement: String) -> String {
        let sets_path = |record: &Record| {
            record
                .statement()
                .is_some_and(|def| def.sql.contains("\n SET \"search_path\" TO "))
        };
        let is_the_sources = sets_path(routine) || self.old(routine.id).is_some_and(sets_path);
        if !self.narrows_search_path() || routine.keyword != "ROUTINE" || is_the_sources {
            return statement;
        }
        let body = format!(
            "DECLARE routine pg_catalog.regprocedure; BEGIN \
             SELECT oid INTO routine FROM pg_catalog.pg_proc WHERE oid = {} \
             AND {OWN_PATH} IS NOT NULL; {} \
             IF routine IS NOT NULL THEN {} END IF; END;",
            self.oid_of(routine),
            sql::execute(&statement),
            give_users_path()
        );
        sql::block(&body)
    }

    /// An SQL expression for a routine's OID on the target, or null.
    fn oid_of(&self, routine: &Record) -> String {
        format!(
            "pg_catalog.to_regprocedure({})",
            literal(&(self.name(routine) + &routine.suffix))
        )
    }
}
