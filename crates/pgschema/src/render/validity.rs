//! Constraints that the source calls valid, and that some of its rows break.
//!
//! A foreign key is not checked while its triggers are off, and a CHECK can depend on the time or
//! on a session. The rows must arrive all the same. So where validation fails, the constraint is
//! added NOT VALID, and then marked as it is on the source. No DDL does that, so it takes the right
//! to write the catalog. Without that right it stays NOT VALID.

use std::collections::BTreeSet;

use txferry_core::ObjectId;
use txferry_pgwire::{ident, literal};

use super::sql::{self, RAISE_IF_PASSING};
use super::{Planner, confine};
use crate::{Record, Schema};

pub(super) const MAY_MARK: &str =
    "pg_catalog.has_table_privilege('pg_catalog.pg_constraint', 'UPDATE')";

impl Planner<'_> {
    /// Adds a check or a foreign key that is valid on the source.
    pub(super) fn add_valid(&self, constraint: &Record, definition: &str) -> String {
        let add = format!(
            "ALTER {} ADD CONSTRAINT {} {definition}",
            self.owner_of(constraint),
            ident(&constraint.name)
        );
        let table = constraint.parent.and_then(|id| self.after.get(id));
        if constraint.foreign_key().is_none()
            || table.is_none_or(|table| table.relkind() != Some('p'))
        {
            let unvalidated = format!(
                "{} {}",
                sql::execute(&self.parsing(constraint, format!("{add} NOT VALID"))),
                self.mark_valid(constraint)
            );
            return self.or_unvalidated(constraint, add, &unvalidated);
        }
        // A partitioned table takes no NOT VALID foreign key, but adopts its partitions' valid ones
        // without a scan.
        let name = literal(&constraint.name);
        let table = literal(&sql::whole(self.after, constraint));
        let each_leaf = format!(
            "DECLARE leaf pg_catalog.regclass; BEGIN FOR leaf IN SELECT relid \
             FROM pg_catalog.pg_partition_tree({table}) \
             WHERE isleaf AND NOT EXISTS (SELECT FROM pg_catalog.pg_constraint \
             WHERE conrelid = relid AND conname = {name}) \
             LOOP EXECUTE 'ALTER TABLE ' || leaf || {}; END LOOP; END;",
            literal(&format!(
                " ADD CONSTRAINT {} {definition} NOT VALID",
                ident(&constraint.name)
            ))
        );
        let unvalidated = format!(
            "{each_leaf} {} IF {MAY_MARK} THEN {} END IF;",
            self.mark_valid(constraint),
            sql::execute(&self.parsing(constraint, add.clone()))
        );
        self.or_unvalidated(constraint, add, &unvalidated)
    }

    pub(super) fn validate(&self, constraint: &Record) -> String {
        let validate = format!(
            "ALTER {} VALIDATE CONSTRAINT {}",
            self.owner_of(constraint),
            ident(&constraint.name)
        );
        self.or_unvalidated(constraint, validate, &self.mark_valid(constraint))
    }

    /// `TABLE name` or `DOMAIN name`.
    pub(super) fn owner_of(&self, constraint: &Record) -> String {
        let keyword = if sql::is_on_domain(self.after, constraint) {
            "DOMAIN"
        } else {
            "TABLE"
        };
        format!("{keyword} {}", sql::whole(self.after, constraint))
    }

    fn or_unvalidated(&self, constraint: &Record, statement: String, unvalidated: &str) -> String {
        if self.describing {
            return statement;
        }
        // A check's expression can fail with any error. If the statement itself is at fault, it
        // fails again.
        let failure = if constraint.foreign_key().is_some() {
            "foreign_key_violation"
        } else {
            "OTHERS"
        };
        let state = format!(
            "CASE WHEN {MAY_MARK} THEN 'is marked valid, as on the source' ELSE 'stays NOT VALID' \
             END"
        );
        let warning = sql::warn(
            &self.label(constraint),
            " does not hold for every row (%); on the target it %",
            &["SQLERRM", &state],
        );
        // The server cannot validate a domain that lies inside an array or a composite, which says
        // nothing about the rows.
        let unsupported = format!("WHEN feature_not_supported THEN {unvalidated}");
        let unsupported = sql::when(sql::is_on_domain(self.after, constraint), &unsupported);
        // The role that runs a table's code may lack a right on the other end of its foreign key.
        let confined = self.evaluating(constraint, statement.clone());
        let denied = format!(
            "WHEN insufficient_privilege THEN {unvalidated} IF NOT {MAY_MARK} THEN {warning} END IF;"
        );
        let denied = sql::when(confined != statement, &denied);
        sql::block(&format!(
            "{} EXCEPTION {RAISE_IF_PASSING} {unsupported} {denied} WHEN {failure} \
             THEN {unvalidated} {warning}",
            sql::execute(&confined)
        ))
    }

    /// Marks the constraint, and the copies that the server has made of it.
    fn mark_valid(&self, constraint: &Record) -> String {
        let name = literal(&constraint.name);
        let whole = literal(&sql::whole(self.after, constraint));
        let rows = if sql::is_on_domain(self.after, constraint) {
            format!(
                "SELECT oid FROM pg_catalog.pg_constraint \
                 WHERE contypid = {whole}::pg_catalog.regtype AND conname = {name}"
            )
        } else {
            let descends = constraint
                .check()
                .is_none_or(|check| !check.sql.ends_with(" NO INHERIT"));
            format!(
                "WITH RECURSIVE tables (oid) AS (SELECT \
                 {whole}::pg_catalog.regclass::pg_catalog.oid \
                 UNION SELECT inhrelid FROM pg_catalog.pg_inherits JOIN tables \
                 ON inhparent = tables.oid WHERE {descends}), \
                 copies (oid) AS (SELECT k.oid FROM pg_catalog.pg_constraint k JOIN tables \
                 ON conrelid = tables.oid \
                 WHERE conname = {name} \
                 UNION SELECT k.oid FROM pg_catalog.pg_constraint k JOIN copies \
                 ON conparentid = copies.oid) \
                 SELECT oid FROM copies"
            )
        };
        format!(
            "IF {MAY_MARK} THEN UPDATE pg_catalog.pg_constraint SET convalidated = true \
             WHERE oid IN ({rows}); END IF;"
        )
    }
}

/// A block that drops the checks which a table's rows must pass, and one that puts them back as
/// they were.
///
/// An inherited check can only be dropped where it begins, so its whole family goes. The
/// definitions are kept in a setting meanwhile, since those of the records may name what has been
/// renamed.
pub(crate) fn lift_checks(schema: &Schema, table: ObjectId) -> Option<(String, String)> {
    let mut checks = BTreeSet::new();
    for receiver in schema.receivers(table) {
        for check in schema.parts(receiver).filter(|part| part.check().is_some()) {
            let origin = schema
                .closure(check.id, |part| schema.origin(part).into_iter().collect())
                .pop()?;
            for copy in schema.copies(origin) {
                checks.insert(format!(
                    "({}::pg_catalog.regclass, 0, {})",
                    literal(&sql::whole(schema, copy)),
                    literal(&copy.name)
                ));
            }
        }
    }
    for domain in schema
        .types_within(table)
        .into_iter()
        .filter(|record| record.keyword == "DOMAIN")
    {
        // Those that are NOT VALID are lifted for every load.
        for check in schema
            .parts(domain.id)
            .filter(|part| part.check().is_some_and(|check| !check.not_valid))
        {
            checks.insert(format!(
                "(0, {}::pg_catalog.regtype, {})",
                literal(&schema.name_of(domain)),
                literal(&check.name)
            ));
        }
    }
    if checks.is_empty() {
        return None;
    }
    let setting = format!("'txferry.checks_{table}'");
    let lift = include_str!("../../sql/lift_checks.sql")
        .replace("{setting}", &setting)
        .replace("{checks}", &sql::list(checks));
    let runner = format!(
        "coalesce({}, {})",
        confine::owner_of_tables(&["k.conrelid".to_owned()]),
        confine::owner_of_type("k.contypid")
    );
    let run = match schema.get(table).filter(|_| schema.kin_holds_code(table)) {
        Some(record) => confine::confined(schema, record, "ddl", &runner, false),
        None => "execute ddl;".to_owned(),
    };
    let restore = include_str!("../../sql/restore_checks.sql")
        .replace("{setting}", &setting)
        .replace("{run}", &run);
    Some((
        format!("DO {}", literal(&lift)),
        format!("DO {}", literal(&restore)),
    ))
}
