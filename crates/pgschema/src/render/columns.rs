//! Columns, which are known by attnum.
//!
//! The server passes a new column, a new name and a new type on to child tables and typed tables,
//! so those are rendered only where the column begins. Every other property is set on each table by
//! itself.

use txferry_core::ObjectId;
use txferry_pgwire::{ident, literal};

use super::sql::{self, prefixed, when};
use super::teardown::has_default;
use super::{Phase, Planner};
use crate::record::{Attribute, FIRST_USER_OID, NotNull, Relation};
use crate::{Record, Schema};

const TIMESTAMPS: [u32; 2] = [1114, 1184];

pub(super) fn identity_sequence(schema: &Schema, table: ObjectId, attnum: i16) -> Option<&Record> {
    schema.referrers(table).find(|other| {
        other
            .sequence()
            .is_some_and(|s| s.identity && s.owned_by == Some((table, attnum)))
    })
}

pub(super) fn identity_kind(column: &Attribute) -> &'static str {
    if column.identity == Some('a') {
        "ALWAYS"
    } else {
        "BY DEFAULT"
    }
}

fn begins_here(relation: &Relation, column: &Attribute) -> bool {
    column.inherited == 0 && relation.of_type.is_none()
}

/// Whether the two have one type, whatever their modifiers and collations.
fn is_same_type(one: &Attribute, other: &Attribute) -> bool {
    one.type_key.0 == other.type_key.0
}

fn type_of(column: &Attribute) -> String {
    format!(
        "{}{}",
        column.type_name,
        prefixed(" COLLATE ", column.collation.as_ref())
    )
}

impl<'a> Planner<'a> {
    pub(super) fn column_definition(&self, column: &Attribute, with_not_null: bool) -> String {
        let options = sql::initial_options(&column.options);
        let mut sql = format!(
            "{} {}{options}{}",
            ident(&column.name),
            column.type_name,
            prefixed(" COLLATE ", column.collation.as_ref())
        );
        if let (Some(kind), Some(expression)) = (column.generated, &column.expression) {
            sql += &format!(
                " GENERATED ALWAYS AS ({expression}) {}",
                if kind == 's' { "STORED" } else { "VIRTUAL" }
            );
        }
        if let Some(not_null) = column
            .not_null
            .as_ref()
            .filter(|not_null| with_not_null && !not_null.not_valid)
        {
            sql += &match self.not_null_name(not_null) {
                Some(name) => format!(
                    " CONSTRAINT {name} NOT NULL{}",
                    when(not_null.no_inherit, " NO INHERIT")
                ),
                None => " NOT NULL".to_owned(),
            };
        }
        sql
    }

    fn not_null_name(&self, not_null: &NotNull) -> Option<String> {
        not_null
            .name
            .as_deref()
            .filter(|_| self.settings.target_version >= 18)
            .map(ident)
    }

    pub(super) fn rename_columns(&mut self, new: &Record, former: &Relation, relation: &Relation) {
        let pairs = relation
            .live()
            .filter_map(|column| Some((former.column(column.attnum)?, column)));
        let renamed = pairs
            .filter(|(known, column)| known.name != column.name && begins_here(relation, column));
        let mut steps: Vec<(String, String)> = Vec::new();
        let mut last = Vec::new();
        for (known, column) in renamed {
            // Merged commands can pass names round.
            if former.named(&column.name).is_some() {
                let spare = format!("txferry_renaming_{}", column.attnum);
                steps.push((known.name.clone(), spare.clone()));
                last.push((spare, column.name.clone()));
            } else {
                steps.push((known.name.clone(), column.name.clone()));
            }
        }
        let (word, cascade) = if relation.relkind == 'c' {
            ("ATTRIBUTE", " CASCADE")
        } else {
            ("COLUMN", "")
        };
        for (from, to) in steps.into_iter().chain(last) {
            let sql = format!(
                "ALTER {} RENAME {word} {} TO {}{cascade}",
                self.reference(new),
                ident(&from),
                ident(&to)
            );
            self.emit(Phase::Rename, sql);
        }
    }

    pub(super) fn alter_columns(
        &mut self,
        new: &'a Record,
        former: &Relation,
        relation: &Relation,
    ) {
        let alter = format!("ALTER {}", self.reference(new));
        let mut retyped = Vec::new();
        for column in relation.live() {
            let (Some(known), name) = (former.column(column.attnum), ident(&column.name)) else {
                continue;
            };
            if known.generated.is_some() && column.generated.is_none() && column.inherited == 0 {
                self.emit(
                    Phase::Define,
                    format!("{alter} ALTER {name} DROP EXPRESSION"),
                );
            }
            if known.type_key != column.type_key && begins_here(relation, column) {
                retyped.push(match relation.relkind {
                    'c' => format!("ALTER ATTRIBUTE {name} TYPE {} CASCADE", type_of(column)),
                    _ => format!(
                        "ALTER {name} TYPE {}{}",
                        type_of(column),
                        self.conversion(new, known, column)
                    ),
                });
            }
        }
        // One statement, since a constraint on two columns may hold for neither's new type alone.
        if !retyped.is_empty() {
            self.emit(Phase::Define, format!("{alter} {}", sql::list(retyped)));
        }
        for column in relation
            .live()
            .filter(|column| former.column(column.attnum).is_none())
        {
            if begins_here(relation, column) {
                self.add_column(new, relation, column);
            }
        }
    }

    /// Either the source kept the stored values, or the table is empty here until they all arrive.
    fn conversion(&self, table: &Record, known: &Attribute, column: &Attribute) -> String {
        let has_rows = |member: &&Record| {
            member.table().is_some_and(|t| t.logged) && !self.after.is_held(member.id)
        };
        // The server takes no USING where the change reaches a foreign table, so the source had
        // none either.
        let has_foreign_table = self
            .after
            .family(table.id)
            .iter()
            .any(|member| member.relkind() == Some('f'));
        let name = ident(&column.name);
        match [known, column].map(|column| column.type_key.0) {
            _ if column.generated.is_some() || has_foreign_table => String::new(),
            _ if !self.after.family(table.id).iter().any(has_rows) => " USING NULL".to_owned(),
            // The source rewrites nothing only if its session's time zone is UTC.
            [from, to] if from != to && TIMESTAMPS.contains(&from) && TIMESTAMPS.contains(&to) => {
                format!(" USING {name} AT TIME ZONE 'UTC'")
            }
            // The source may have passed through other types, and any two meet in their text.
            _ if self.disposable.is_some() && !is_same_type(known, column) => {
                format!(" USING {name}::pg_catalog.text::{}", column.type_name)
            }
            _ => format!(" USING {name}::{}", column.type_name),
        }
    }

    /// Old rows get the value that they have on the source, whatever the default is by now.
    fn add_column(&mut self, new: &Record, relation: &Relation, column: &Attribute) {
        let alter = format!("ALTER {}", self.reference(new));
        if relation.relkind == 'c' {
            return self.emit(
                Phase::Define,
                format!(
                    "{alter} ADD ATTRIBUTE {} CASCADE",
                    self.column_definition(column, false)
                ),
            );
        }
        let family = self.after.family(new.id);
        // A child that has a column of this name keeps its own.
        let gained = |member: &&'a Record| {
            let copy = member.relation()?.named(&column.name)?;
            self.before
                .get(member.id)?
                .relation()?
                .column(copy.attnum)
                .is_none()
                .then_some((*member, copy))
        };
        let copies: Vec<(&Record, &Attribute)> = family.iter().filter_map(gained).collect();
        let missing = copies.iter().find_map(|(_, copy)| copy.missing.as_deref());
        let default = match missing {
            _ if column.generated.is_some() => None,
            Some(value) => Some(format!("{}::{}", literal(value), column.type_name)),
            // A domain may have a default of its own.
            None => (column.type_key.0 >= FIRST_USER_OID).then(|| "NULL".to_owned()),
        };
        let has_not_null = family.len() == 1 && !self.keeps_misfits(new);
        let definition = self.column_definition(column, has_not_null);
        self.emit(
            Phase::Define,
            format!(
                "{alter} ADD COLUMN {definition}{}",
                prefixed(" DEFAULT ", default.as_ref())
            ),
        );
        for (member, _) in copies.into_iter().filter(|_| default.is_some()) {
            self.emit(
                Phase::Define,
                format!(
                    "ALTER TABLE ONLY {} ALTER {} DROP DEFAULT",
                    self.name(member),
                    ident(&column.name)
                ),
            );
        }
    }

    pub(super) fn column_properties(
        &mut self,
        new: &'a Record,
        former: Option<&'a Relation>,
        relation: &'a Relation,
    ) {
        let name = self.name(new);
        let fresh = Attribute::default();
        for column in relation.live() {
            let known = former.and_then(|former| former.column(column.attnum));
            let quoted = ident(&column.name);
            self.comment(
                &format!("COLUMN {name}.{quoted}"),
                known.and_then(|k| k.comment.as_ref()),
                column.comment.as_ref(),
            );
            if relation.relkind == 'c' {
                continue;
            }
            let inline = || {
                former.is_none()
                    || (begins_here(relation, column)
                        && !self.keeps_misfits(new)
                        && self.after.children(new.id).next().is_none())
            };
            let not_null = match known {
                Some(known) => in_force(self.before, new.id, known),
                None => column
                    .not_null
                    .as_ref()
                    .filter(|not_null| !not_null.not_valid && inline()),
            };
            self.not_null(new, column, not_null, known.is_none());

            let alter = format!("ALTER TABLE ONLY {name} ALTER {quoted}");
            let retyped = known.is_some_and(|known| known.type_key != column.type_key);
            let was = known.unwrap_or(&fresh);
            if let Some(expression) = column
                .expression
                .as_ref()
                .filter(|_| retyped || was.expression != column.expression)
            {
                if has_default(column) {
                    // The text of an unchanged default may have names that are outdated already.
                    let is_same = was.expression.is_some()
                        && was.expression_oid == column.expression_oid
                        && was.expression_oid != 0;
                    if retyped || !is_same {
                        self.emit(Phase::Defaults, format!("{alter} SET DEFAULT {expression}"));
                    }
                } else if known.is_some_and(|k| {
                    k.expression_oid != column.expression_oid && k.expression != column.expression
                }) && self.settings.source_version >= 17
                {
                    self.emit(
                        Phase::Define,
                        format!("{alter} SET EXPRESSION AS ({expression})"),
                    );
                }
            }
            let same_sequence = identity_sequence(self.after, new.id, column.attnum)
                .is_some_and(|s| self.old(s.id).is_some());
            if same_sequence && was.identity != column.identity {
                self.emit(
                    Phase::Define,
                    format!(
                        "ALTER TABLE {name} ALTER {quoted} SET GENERATED {}",
                        identity_kind(column)
                    ),
                );
            }
            let options =
                known.and_then(|known| sql::options_clause(&known.options, &column.options));
            let clauses = tuning(was, column, retyped)
                .into_iter()
                .chain(sql::storage_clauses(&was.storage, &column.storage));
            for clause in clauses.chain(options) {
                self.emit(Phase::Define, format!("{alter} {clause}"));
            }
        }
    }

    fn not_null(
        &mut self,
        table: &'a Record,
        column: &Attribute,
        old: Option<&NotNull>,
        is_new: bool,
    ) {
        let new = in_force(self.after, table.id, column)
            .filter(|n| !n.not_valid || self.settings.target_version >= 18);
        let name = self.name(table);
        let quoted = ident(&column.name);
        let old = old.filter(|old| {
            let kept = new.is_some_and(|new| old.not_valid || !new.not_valid);
            if !kept {
                // Before 18, partitions cannot keep it when their parent loses it.
                let only = when(
                    table.relkind() != Some('p') || self.not_null_name(old).is_some(),
                    "ONLY ",
                );
                self.emit(
                    Phase::Define,
                    format!("ALTER TABLE {only}{name} ALTER {quoted} DROP NOT NULL"),
                );
            }
            kept
        });
        let Some(new) = new else { return };
        let Some(constraint) = self.not_null_name(new) else {
            if old.is_none() {
                let only = when(
                    table.relkind() != Some('p') && self.settings.target_version < 18,
                    "ONLY ",
                );
                let sql = format!("ALTER TABLE {only}{name} ALTER {quoted} SET NOT NULL");
                self.emit_once_rows_fit(table, sql);
            }
            return;
        };
        let alter = format!("ALTER TABLE {name}");
        match old {
            None if new.borrowed && !self.links_late(table) => {}
            None => {
                let flags = format!(
                    "{}{}",
                    when(new.no_inherit, " NO INHERIT"),
                    when(new.not_valid, " NOT VALID")
                );
                let sql = format!("{alter} ADD CONSTRAINT {constraint} NOT NULL {quoted}{flags}");
                if new.not_valid {
                    self.emit_after_rows(Phase::Defaults, sql)
                } else {
                    self.emit_once_rows_fit(table, sql)
                }
            }
            Some(old) => {
                if let Some(former) = self
                    .not_null_name(old)
                    .filter(|former| *former != constraint && new.inherited == 0)
                {
                    self.emit(
                        Phase::Define,
                        format!("{alter} RENAME CONSTRAINT {former} TO {constraint}"),
                    );
                }
                if old.no_inherit != new.no_inherit {
                    let sql = format!(
                        "{alter} ALTER CONSTRAINT {constraint} {}INHERIT",
                        when(new.no_inherit, "NO ")
                    );
                    self.emit(Phase::Define, sql);
                }
                if old.not_valid && !new.not_valid {
                    self.emit(
                        Phase::Define,
                        format!("{alter} VALIDATE CONSTRAINT {constraint}"),
                    );
                }
            }
        }
        let known = old.filter(|_| !is_new).and_then(|old| old.comment.as_ref());
        self.comment(
            &format!("CONSTRAINT {constraint} ON {name}"),
            known,
            new.comment.as_ref(),
        );
    }
}

/// A NOT VALID constraint is lifted while its table waits for rows that may break it.
fn in_force<'r>(schema: &Schema, table: ObjectId, column: &'r Attribute) -> Option<&'r NotNull> {
    let not_null = column.not_null.as_ref()?;
    let lifts = |above: &Record| {
        let own = above
            .relation()
            .and_then(|relation| relation.named(&column.name)?.not_null.as_ref());
        own.is_some_and(|own| own.not_valid) && schema.is_held(above.id)
    };
    (!not_null.not_valid || !schema.lineage(table).into_iter().any(lifts)).then_some(not_null)
}

/// A change of type resets the storage mode and the compression.
fn tuning(old: &Attribute, new: &Attribute, retyped: bool) -> Vec<String> {
    let mut clauses = Vec::new();
    if old.statistics != new.statistics {
        clauses.push(format!("SET STATISTICS {}", new.statistics.unwrap_or(-1)));
    }
    if old.storage_mode.filter(|_| !retyped) != new.storage_mode {
        let mode = match new.storage_mode.unwrap_or(new.type_storage) {
            'p' => "PLAIN",
            'e' => "EXTERNAL",
            'm' => "MAIN",
            _ => "EXTENDED",
        };
        clauses.push(format!("SET STORAGE {mode}"));
    }
    if old.compression.filter(|_| !retyped) != new.compression {
        let method = new.compression.map_or(
            "DEFAULT",
            |method| if method == 'l' { "lz4" } else { "pglz" },
        );
        clauses.push(format!("SET COMPRESSION {method}"));
    }
    clauses
}
