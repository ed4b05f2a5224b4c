//! Extensions, their members, and the parts of their tables.
//!
//! The target runs an extension's script itself, so its members are the script's to make. But no
//! catalog says whether an index on a member table is the script's or the user's, nor whether a
//! table was added to the extension later. So such objects are rendered like any other, after the
//! script, and each statement passes if it finds its work done.

use txferry_pgwire::{ident, literal};

use super::sql::{self, RAISE_IF_PASSING};
use super::{Phase, Planner};
use crate::Record;
use crate::record::{Def, Relation};

/// The errors of a statement that makes what exists.
const EXISTS: &str = "duplicate_object OR duplicate_table OR duplicate_function \
    OR duplicate_schema OR duplicate_column OR invalid_table_definition \
    OR object_not_in_prerequisite_state";
/// The errors of a statement that changes what a script has renamed or dropped.
const GONE: &str = "undefined_object OR undefined_table OR undefined_function OR undefined_column \
    OR invalid_schema_name";

fn version_of(extension: &Record) -> &str {
    if let Def::Extension { version, .. } = &extension.def {
        version
    } else {
        ""
    }
}

/// An SQL condition: the target has the extension in the source's version.
fn is_same_version(extension: &Record) -> String {
    let name = literal(&extension.name);
    let version = literal(version_of(extension));
    format!(
        "EXISTS (SELECT FROM pg_catalog.pg_extension WHERE extname = {name} \
         AND extversion = {version})"
    )
}

/// An SQL condition: the target has a table of this name that belongs to no extension.
pub(super) fn is_no_member(table: &str) -> String {
    format!(
        "EXISTS (SELECT FROM pg_catalog.pg_class c WHERE c.oid = pg_catalog.to_regclass({}) \
         AND NOT EXISTS (\
         SELECT FROM pg_catalog.pg_depend WHERE classid = c.tableoid AND objid = c.oid \
         AND deptype = 'e'))",
        literal(table)
    )
}

impl Planner<'_> {
    /// The source's version is asked for where the target has it. Another major version gets its
    /// own default.
    pub(super) fn extension(
        &mut self,
        old: Option<&Record>,
        new: &Record,
        version: &str,
        creator: Option<&str>,
    ) {
        let name = ident(&new.name);
        let schema = ident(self.after.schema_name(new).unwrap_or("public"));
        let (phase, sql, word) = match old {
            None => (
                Phase::Define,
                format!("CREATE EXTENSION IF NOT EXISTS {name} SCHEMA {schema}"),
                "VERSION",
            ),
            Some(old) if version_of(old) != version => (
                Phase::Script,
                format!("ALTER EXTENSION {name} UPDATE"),
                "TO",
            ),
            Some(_) => return,
        };
        if self.describing {
            return self.emit(phase, sql);
        }
        let mut sql = if self.settings.source_version == self.settings.target_version {
            in_version(&sql, word, &new.name, version)
        } else {
            sql
        };
        // No statement changes an extension's owner, so it is made by that role, if the role may.
        if let Some(creator) = creator.filter(|_| old.is_none() && !self.settings.roles.no_owner) {
            sql = sql::as_role_if_allowed(self.settings.roles.on_target(creator), &sql);
        }
        self.emit(phase, sql);
    }

    pub(super) fn is_left_to_its_extension(&self, old: Option<&Record>, new: &Record) -> bool {
        let holds_data = matches!(new.keyword.as_str(), "TABLE" | "SEQUENCE");
        old.is_none() && new.untouched && !holds_data && !self.describing
    }

    /// Whether the target's own run of a script may have done what the statements for this record
    /// do.
    pub(super) fn may_be_done_by_script(&self, record: &Record) -> bool {
        if self.describing || record.keyword == "EXTENSION" {
            return false;
        }
        let is_unknown = self.old(record.id).is_none();
        // Format 1 took an extension's composite types for the user's.
        let may_be_member = record.format == 1 && record.relkind() == Some('c');
        let was_member = self.delta.departed.contains_key(&record.id);
        self.delta.scripted.contains(&record.id)
            || (is_unknown
                && (self.after.extension_of(record).is_some() || was_member || may_be_member))
    }

    /// The statement, passing if its work is done. Any other failure is named, since the script has
    /// the last word.
    pub(super) fn unless_done_by_script(
        &self,
        record: &Record,
        phase: Phase,
        statement: &str,
    ) -> String {
        let mut body = sql::execute(statement);
        // Another version's functions and views are left as they are. Rows need their tables and
        // types in any version.
        let is_code = !matches!(
            record.keyword.as_str(),
            "TABLE" | "SEQUENCE" | "SCHEMA" | "TYPE" | "DOMAIN"
        );
        let is_access = phase == Phase::Grants || statement.contains(" OWNER TO ");
        let extension = self.after.extension_of(record);
        let is_on_code = record
            .parent
            .and_then(|id| self.after.get(id))
            .is_none_or(|whole| whole.keyword != "TABLE");
        if let Some(extension) = extension.filter(|_| is_code && is_on_code && !is_access) {
            body = format!("IF {} THEN {body} END IF;", is_same_version(extension));
        }
        let mut done = EXISTS.to_owned();
        if self.old(record.id).is_some() {
            done += &format!(" OR {GONE}");
        }
        // Most members that have a record are as the script made them, and on a hosted server they
        // are not ours to alter.
        if !record.has_users_access() {
            done += " OR insufficient_privilege";
        }
        let advice =
            " could not be made as it is on the source (%); `txferry verify` shows what differs";
        let warning = sql::warn(&self.label(record), advice, &["SQLERRM"]);
        sql::block(&format!(
            "{body} EXCEPTION {RAISE_IF_PASSING} WHEN {done} THEN NULL; WHEN OTHERS THEN {warning}"
        ))
    }

    pub(super) fn leave_extension(&mut self, old: Option<&Record>, new: &Record) {
        let known = old
            .filter(|old| old.extension != new.extension)
            .and_then(|old| self.before.get(old.extension?));
        let Some(extension) = known
            .map(|known| &known.name)
            .or(self.delta.departed.get(&new.id))
        else {
            return;
        };
        let sql = format!(
            "ALTER EXTENSION {} DROP {}",
            ident(extension),
            self.reference(new)
        );
        self.emit(
            Phase::Define,
            sql::tolerant(&sql, &format!("object_not_in_prerequisite_state OR {GONE}")),
        );
    }

    pub(super) fn join_extension(&mut self, old: Option<&Record>, new: &Record) {
        let is_news = old.is_none_or(|old| old.extension != new.extension);
        let Some(extension) = new
            .extension
            .and_then(|id| self.after.get(id))
            .filter(|_| is_news)
        else {
            return;
        };
        let sql = format!(
            "ALTER EXTENSION {} ADD {}",
            ident(&extension.name),
            self.reference(new)
        );
        self.emit(
            Phase::Define,
            if self.describing {
                sql
            } else {
                sql::tolerant(&sql, "object_not_in_prerequisite_state")
            },
        );
    }

    /// A member that the source drops by itself has left its extension first, in a command that was
    /// nullified.
    pub(super) fn release_for_drop(&mut self, old: &Record) -> bool {
        let extension = old.extension.and_then(|id| self.after.get(id));
        let Some(extension) =
            extension.filter(|_| self.delta.scripted.is_empty() && old.format > 1)
        else {
            return false;
        };
        let sql = format!(
            "ALTER EXTENSION {} DROP {}",
            ident(&extension.name),
            sql::reference(self.before, old)
        );
        self.emit(
            Phase::Loosen,
            sql::tolerant(&sql, &format!("object_not_in_prerequisite_state OR {GONE}")),
        );
        true
    }

    /// Stops the load if a new member table has the name of one of the target's own, whose rows
    /// would be replaced.
    pub(super) fn expect_no_namesake(&mut self, new: &Record) {
        if new.is_member()
            && new.table().is_some()
            && self.before.get(new.id).is_none()
            && !self.describing
        {
            let name = self.name(new);
            let message = literal(&format!("the target has a table of its own named {name}"));
            let refuse = format!("RAISE duplicate_table USING MESSAGE = {message};");
            self.push(
                Phase::Define,
                sql::block(&format!("IF {} THEN {refuse} END IF;", is_no_member(&name))),
            );
        }
    }

    /// Readies a table that a script may have made for the source's rows, which replace the
    /// script's.
    pub(super) fn take_over_table(&mut self, new: &Record, relation: &Relation) {
        if relation.relkind != 'r' || new.brought {
            return;
        }
        let name = self.name(new);
        if self.before.get(new.id).is_none()
            && let Some(delete) = self.after.delete_rows(new.id)
        {
            self.emit(Phase::Define, delete);
        }
        for column in relation.live() {
            self.emit(
                Phase::Define,
                format!(
                    "ALTER TABLE {name} ADD COLUMN {}",
                    self.column_definition(column, true)
                ),
            );
        }
        let Some(extension) = self.after.extension_of(new) else {
            return;
        };
        // The user may have dropped or replaced a constraint of the script's. The source's checks
        // are added later.
        let kept = sql::list(self.after.parts(new.id).map(|part| literal(&part.name)));
        let body = format!(
            "DECLARE constraint_name pg_catalog.name; BEGIN FOR constraint_name IN \
             SELECT conname FROM pg_catalog.pg_constraint \
             WHERE conrelid = {table}::pg_catalog.regclass AND coninhcount = 0 \
             AND (contype = 'c' OR (contype IN ('u', 'x', 'f') \
             AND conname <> ALL (ARRAY[{kept}]::pg_catalog.name[]))) \
             AND {same} LOOP EXECUTE {drop} || pg_catalog.quote_ident(constraint_name); END LOOP; \
             END;",
            table = literal(&name),
            same = is_same_version(extension),
            drop = literal(&format!("ALTER TABLE {name} DROP CONSTRAINT ")),
        );
        // Format 1 has no records of the checks, so nothing would add them again.
        if new.format > 1 {
            self.emit(Phase::Define, sql::block(&body));
        }
    }
}

/// The statement for the exact version where the target has that, and else for its default.
fn in_version(sql: &str, word: &str, extension: &str, version: &str) -> String {
    let name = literal(extension);
    let version = literal(version);
    let exact = sql::execute(&format!("{sql} {word} {version}"));
    let default = sql::execute(sql);
    let known = format!(
        "SELECT FROM pg_catalog.pg_available_extension_versions WHERE name = {name} \
         AND version = {version}"
    );
    let usual = format!(
        "SELECT FROM pg_catalog.pg_available_extensions WHERE name = {name} \
         AND default_version = {version}"
    );
    sql::block(&format!(
        "IF EXISTS ({usual}) THEN {default} ELSIF EXISTS ({known}) THEN {exact} ELSE {default} \
         END IF;"
    ))
}
